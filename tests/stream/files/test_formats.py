import gzip
import re

import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from tests.stream.files.file_io import read_edge_file, write_file

EXPECTED_EDGES = [("1", "2", 1.5), ("2", "3", 2.0), ("3", "1", 1234.5)]
ROWS = "1,2,1.5\n2,3,2\n3,1,1234.5\n"
CSV = "src,dst,weight\n" + ROWS
SPACED = ROWS.replace(",", " ")

FORMAT_VARIANTS = {
    "no header": ROWS,
    "tabs": CSV.replace(",", "\t"),
    "semicolons": CSV.replace(",", ";"),
    "bars": ROWS.replace(",", "|"),
    "aligned": "  1   2\t1.5 \n  2   3\t2\n  3   1\t1234.5",
    "padded": CSV.replace(",", " , "),
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "doubled line ends": CSV.replace("\n", "\r\r\n"),
    "empty rows": "\n" + CSV.replace("\n", ",\n,,,\n  \n"),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CSV),
    "quoted and padded": re.sub(r"[^,\n]+", r' "\g<0>" ', CSV),
    "case and order": "WEIGHT,Target,Id,Source\n1.5,2,9,1\n2,3,8,2\n1234.5,1,7,3\n",
    "title": "Edges from source to target\nExported,2024\n,,\n" + CSV,
    "markdown": re.sub(
        "(?m)^(.+)$", r"|\1|", "src|dst|weight\n---|:--|--:\n" + ROWS.replace(",", "|")
    ),
    "underlined": "src dst weight\n--- --- ------\n" + SPACED,
    "excel's hint": "sep=;\n" + CSV.replace(",", ";"),
    "joined files": "\ufeffsrc,dst,weight\n1,2,1.5\n\ufeffsrc,dst,weight\n2,3,2\n3,1,1234.5\n",
    "decimal commas": "src;dst;weight\n1;2;1,5\n2;3;2\n3;1;1.234,5\n",
    "spaces and decimal commas": SPACED.replace(".", ","),
    "pandas": ",source,target,weight\n0,1,2,1.5\n1,2,3,2\n2,3,1,1234.5\n",
    "numbered header": "node_1,node_2,weight\n" + ROWS,
    "snap": "# Nodes: 3\n# FromNodeId\tToNodeId\n" + SPACED + '# the "end\n',
    "commented header": "# target source weight\n2 1 1.5\n3 2 2\n1 3 1234.5\n",
    "konect": "%asym posweighted\n%3 3 3\n" + SPACED,
    "matrix market": "%%MatrixMarket matrix coordinate real general\n%x\n3 3 3\n" + SPACED,
    "neo4j": ":START_ID(P),role,:END_ID(P),weight:float\n1,a,2,1.5\n2,b,3,2\n3,c,1,1234.5\n",
    "networkx": "1 2 {'weight': 1.5}\n2 3 {'a': 'x, y', 'weight': 2}\n"
    "3 1 {'weight': np.float64(1234.5)}\n",
    "json lines": '\ufeff{"src":1,"dst":2,"weight":1.5}\r\n\n{"src":2,"dst":3,"weight":2}\n'
    '{"src":3,"dst":1,"weight":1234.5}',
    "gzip": gzip.compress(CSV[:20].encode()) + gzip.compress(CSV[20:].encode()),
}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_format_variants_produce_identical_edges(tmp_path, variant):
    result = read_edge_file(write_file(tmp_path / "edges", FORMAT_VARIANTS[variant]))
    assert (result.edges, result.rejects) == (EXPECTED_EDGES, [])


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize("header", ["", "src,dst\n"])
def test_ids_are_preserved_verbatim(tmp_path, separator, header):
    text = (
        header + 'NA,null\n007,1e5\na b,张三\n" x ","say ""hi"""\n5" disk,1.0\n"two\nlines",end\n'
    )
    result = read_edge_file(write_file(tmp_path / "edges", text.replace(",", separator)))
    ids = [name for edge in result.edges for name in edge[:2]]
    assert ids[:6] == ["NA", "null", "007", "1e5", "a b", "张三"]
    assert ids[6:] == [" x ", 'say "hi"', '5" disk', "1.0", "two\nlines", "end"]


@pytest.mark.parametrize(
    "text",
    [
        "from to 3\nto be 1\n",
        "from to\nto be\n",
        "node1 node2\nnode2 node3\n",
        "{a},{b}\n{b},{c}\n",
    ],
)
def test_first_edge_is_not_detected_as_header(tmp_path, text):
    assert read_edge_file(write_file(tmp_path / "edges", text)).lines == [1, 2]


@pytest.mark.parametrize("first", ["Ann Bob", "dan eve", "graph ann"])
def test_isolated_first_edge_is_not_detected_as_title(tmp_path, first):
    text = f"{first}\nCat Dora\n" + WORDS
    assert read_edge_file(write_file(tmp_path / "edges", text)).pairs[0] == first


WORDS = "ann bob\nbob cat\ncat ann\n"
TIMESTAMPED_ROWS = "1,2,1084585996\n2,3,1084586048\n"
ADJACENCY = "1 2 3 4\n2 1\n3 1 4\n4 1 3\n5\n"
AMBIGUOUS_INPUTS = [
    (TIMESTAMPED_ROWS, "--columns src,dst,time"),
    ("a b 2024-01-02\n", "--columns src,dst,time"),
    ("a likes b\nb likes c\nc knows a\n", "not weights"),
    ("user,item\nalice,hat\n", "looks like a header"),
    ("payer,payee\n1,2\n2,3\n3,4\n", "looks like a header"),
    (",0,1\n0,5,6\n1,6,7\n", "looks like a header"),
    ("friendship network\n" + WORDS, "looks like a title"),
    ("Karate club\n" + WORDS, "looks like a title"),
    ("Karate Club\n\n" + WORDS.title(), "looks like a title"),
    ("Karate Club\n" + WORDS.title().replace("\n", " 2\n"), "looks like a title"),
    ("karate club\n===========\n" + WORDS, "looks like a title"),
    ("(1, 2)\n(2, 3)\n", "in brackets"),
    ("Source\nAda Byron\n", "one column"),
    ("a:b\n", "input.separator"),
    ("a b 1,5\n", "ambiguous separator, .,. or . .:"),
    ("source_id,source_name,target\n1,a,2\n", "could be src"),
    ("1,2\nsrc,dst\n3,4\n", "input.header=2"),
    ("1 2 3 4 5\n1 3 3 4 5\n", "5 columns"),
    (ADJACENCY, "adjacency"),
    ("src,dst,date\n" + "a,b,01/02/2024\n" * 3, "ISO 8601"),
    ("src,dst,date\na,b,45293.5\n", "spreadsheet"),
    ("src,dst,date\na,b,20240131\n", "spreadsheet"),
    ("% bip unweighted\n1 1\n", "src_prefix"),
    (":START_ID(A),:END_ID(B)\n1,1\n", "src_prefix"),
    ("%%MatrixMarket matrix coordinate pattern general\n2 9 1\n1 1\n", "src_prefix"),
    ("%%MatrixMarket matrix array real general\n1 1\n5\n", "dense"),
    ("c roads\np sp 3 1\na 1 2 5\n", "DIMACS"),
    ('[\n  {"src": 1, "dst": 2}\n]\n', "one JSON document"),
    (CSV.encode("utf-16"), "UTF-16"),
    (CSV.encode("utf-16-le"), "not UTF-8"),
    (b"\xd0\xcf\x11\xe0 a b", "workbook"),
]


@pytest.mark.parametrize(("content", "message"), AMBIGUOUS_INPUTS)
def test_ambiguous_input_error_names_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read_edge_file(write_file(tmp_path / "edges", content))


@pytest.mark.parametrize(
    ("content", "options", "pairs"),
    [
        ("a likes b\n", {"columns": "src,-,dst"}, ["a b"]),
        ("user,item\nalice,hat\n", {"columns": "dst,src"}, ["hat alice"]),
        ("user,item\nalice,hat\n", {"src": "Item", "dst": "user"}, ["hat alice"]),
        ("user,item\nalice,hat\n", {"header": 0}, ["user item", "alice hat"]),
        ("1,2\nsrc,dst\n3,4\n", {"header": 2}, ["3 4"]),
        ("My club\n" + WORDS, {"header": 0}, ["My club", *WORDS.splitlines()]),
        ("(a),(b)\n", {}, ["(a) (b)"]),
        ("a:b\n", {"separator": ":"}, ["a b"]),
        ("% bip\n1 1\n", {"src_prefix": "u", "dst_prefix": "i"}, ["u1 i1"]),
        ("1 2 3\n2 3\n4\n", {"adjacency": True}, ["1 2", "1 3", "2 3"]),
        ("#a #b\nc d\n", {"comments": False}, ["#a #b", "c d"]),
        ("#a #b\nc d\n", {"comments": True}, ["c d"]),
        ("src,dst\n#a,#b\n# a note\n", {}, ["#a #b"]),
        ("a unknown\na b\n", {"graph": {"ignore_ids": ["unknown"]}}, ["a b"]),
        ("% sym\n1 2\n3 3\n", {"graph": {"directed": True}}, ["1 2", "2 1", "3 3"]),
        ("u,c,d\n1,2,3\n", {"src": "u", "edges": [{"dst": "c"}, {"dst": "d"}]}, ["1 2", "1 3"]),
        ("src,dst,op\na,b\na,,erase\n", {}, ["a b", "a a"]),
    ],
)
def test_options_resolve_ambiguous_input(tmp_path, content, options, pairs):
    result = read_edge_file(write_file(tmp_path / "edges", content), **options)
    assert (result.pairs, result.rejects) == (pairs, [])


def test_adjacency_list_is_detected_by_file_extension(tmp_path):
    assert read_edge_file(write_file(tmp_path / "g.ADJLIST", ADJACENCY)).lines == [
        1,
        1,
        1,
        2,
        3,
        3,
        4,
        4,
    ]
    with pytest.raises(UsageError, match="colon"):
        read_edge_file(write_file(tmp_path / "g.adjlist", "1: 2 3\n2: 3\n"))


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (TIMESTAMPED_ROWS, "src,dst,time"),
        (TIMESTAMPED_ROWS.replace("\n", "000\n"), "Source, Target, Time"),
        ("# src dst time\n" + TIMESTAMPED_ROWS, None),
        ("src,dst,Timestamp\n1,2,2004-05-15T01:53:16Z\n2,3,2004-05-15 01:54:08\n", None),
    ],
)
def test_parses_time_column(tmp_path, content, columns):
    result = read_edge_file(write_file(tmp_path / "edges", content), columns)
    assert result.times == [1084585996, 1084586048]
    assert result.edges == [("1", "2", 1), ("2", "3", 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "src,dst,wieght"}, "wieght"),
        ({"columns": "src,weight"}, "does not name dst"),
        ({"columns": "src,dst,dst"}, "twice"),
        ({"columns": "src,dst,weight,time"}, "has 3"),
        ({"weight": "amount"}, "no column is named 'amount'"),
        ({"src": "user"}, "no column is named 'user'"),
    ],
)
def test_invalid_column_names_raise_usage_error(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        read_edge_file(write_file(tmp_path / "edges", CSV), **options)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b"a,b,-1", "above 0"),
        (b"a,b,NaN", "above 0"),
        (b'a,b,"1,234"', "must be a number"),
        (b"a,b", "expected 3 columns"),
        (b"a,b,1,5", "expected 3 columns"),
        (b"Total,,9", "dst is empty"),
        (b'"a,b,1', "never closed"),
        (b'"a"b,c,1', "closing quote"),
        (b"# a,b,1", "comment"),
        (b"x" * 1025 + b",b,1", "1,025 bytes"),
    ],
)
def test_rejects_only_invalid_line_and_reports_line_number(tmp_path, bad, reason):
    content = b"src,dst,weight\n\n1,2,1.5\n%s\n2,3,2\n3,1,1234.5\n" % bad
    result = read_edge_file(write_file(tmp_path / "edges", content))
    assert (result.edges, result.lines) == (EXPECTED_EDGES, [3, 5, 6])
    (reject,) = result.rejects
    assert (reject.offset, reject.raw) == (4, bad)
    assert reason in reject.reason


@pytest.mark.parametrize("content", ["", "\n\n", "# nothing\n", "src,dst"])
def test_file_without_rows_logs_warning(tmp_path, caplog, content):
    assert read_edge_file(write_file(tmp_path / "edges", content)).edges == []
    assert "contains no edges" in caplog.text


def test_error_names_missing_or_corrupt_file(tmp_path):
    with pytest.raises(UsageError, match="absent: No such file"):
        read_edge_file(tmp_path / "absent")
    with pytest.raises(RipplewalkError, match="cut is corrupt or truncated"):
        read_edge_file(write_file(tmp_path / "cut", gzip.compress(CSV.encode())[:-5]), stop_after=1)
