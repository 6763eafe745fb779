"""Files exported by other programs either parse correctly or fail with a valid suggestion."""

import re

import pytest

from ripplewalk.engine.errors import UsageError
from tests.stream.files.file_io import read_edge_file, write_file

pytestmark = pytest.mark.fast

TRIANGLE = ["10 20", "20 30", "30 10"]
NAMED_EDGES = ["ann bob", "bob cy", "cy ann"]
RING = [f"{n * 7 % 500} {n * 11 % 499}" for n in range(1, 30_000)]
CODES = [f"p{n % 7} p{n % 5}" for n in range(30)]
PADDED = [f"{n * 7:05} {n * 11 + 900:05}" for n in range(30)]
DENSE = [f"{n * 7 % 23} {n * 5 % 19}" for n in range(60)]

WORDS = [f"{a}{b} {b}{a}{a}" for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrst"]
SPARSE = [f"{n * 7919 % 10007 + 500} {n * 104729 % 10009 + 500}" for n in range(1, 40)]
CLIQUE = [f"{a} {b}" for a in range(1, 6) for b in range(a + 1, 6)]
CONTACTS = [f"{n * 7 % 23 + 400} {n * 5 % 19 + 400}" for n in range(60)]


def format_table(header, row, pairs=TRIANGLE):
    """Format `pairs` with the template `row`: {0} is src, {1} is dst and {n} is the row number."""
    rows = (row.format(*pair.split(), n=n) for n, pair in enumerate(pairs, 1))
    return "\n".join([*filter(None, [header]), *rows]) + "\n"


AUTO_DETECTED_CASES = {
    "write.table": (format_table('"from" "to"', '"{n}" {0} {1}'), TRIANGLE),
    "write.table, filtered": (format_table('"from" "to"', '"{n}7" {0} {1}'), TRIANGLE),
    "write.csv": (format_table('"","from","to"', '"{n}",{0},{1}'), TRIANGLE),
    "a list under the last name": (
        format_table("src,dst,features", "{0},{1},0.1,0.2,0.3"),
        TRIANGLE,
    ),
    "a header behind #": (format_table("#time\tdst\tsrc", "17\t{1}\t{0}"), TRIANGLE),
    "a comment with no space": (format_table("#node1 node2", "{0} {1}"), TRIANGLE),
    "numbered names": (
        format_table("protein1 protein2 score", "{0} {1} 900", NAMED_EDGES),
        NAMED_EDGES,
    ),
    "floats for dst": (format_table("src,dst", "{0},{1}.0"), TRIANGLE),
    "floats for src": (format_table("", "{0}.0 {1}"), TRIANGLE),
    "floats for both": ("1.0,2.0\n2.0,1.0\n", ["1.0 2.0", "2.0 1.0"]),
    "double colons": (format_table("", "{0}::{1}::1::978300760"), TRIANGLE),
    "double colons in ids": ("a::f b::g\nb::g main\n", ["a::f b::g", "b::g main"]),
    "ipv6": ("fe80::1 fe80::2\n", None),
    "tuples between tabs": ("(0, 0)\t(0, 1)\n", ["(0, 0) (0, 1)"]),
    "tuples with no space": ("(0,0) (0,1)\n(0,1) (1,1)\n", ["(0,0) (0,1)", "(0,1) (1,1)"]),
    "from and to in a row": ("go to\ncome from\nfrom to\nto go\n", None),
    "from and to in a sentence": ("a,b\nc,move it from x to y\nd,put some oil on every link\n", 3),
    "ids that hold column words": ("user_1 item_1\nuser_2 item_2\n", None),
    "isolated pair in a space-separated file": ("\n".join(["cat dog", *NAMED_EDGES]), None),
    "first dst equals the row count": ("\n".join(["900 40", "40 1", *DENSE[:39]]), None),
    "first edge 0,1 in an unsorted file": (format_table("0,1", "{0},{1}", DENSE), 61),
    "numbered names over words": (
        format_table("hero1,hero2", "{0},{1}", NAMED_EDGES * 2),
        NAMED_EDGES * 2,
    ),
    "a tree in the order of its vertices": (format_table("", "{n} {1} 1", DENSE), 60),
    "a path from 0": ("0,1\n1,2\n2,3\n3,4\n4,5\n", ["0 1", "1 2", "2 3", "3 4", "4 5"]),
    "vertices numbered as they appear": ("0 1\n2 3\n4 1\n5 0\n", None),
    "a first edge whose ids come again late": (format_table("", "{0} {1}", [*WORDS, "aa z"]), 401),
    "a lone pair before a star": ("x y\nann bob\nann cy\nann dee\n", None),
    "an empty comment among edges": ("1 2\n2 3\n3 1\n#\n1 3\n", ["1 2", "2 3", "3 1", "1 3"]),
    "a first edge of large ids": ("500 499\n" + format_table("", "{0} {1}", RING), 30_000),
}


@pytest.mark.parametrize("form", AUTO_DETECTED_CASES)
def test_format_is_detected_without_settings(tmp_path, form):
    content, pairs = AUTO_DETECTED_CASES[form]
    result = read_edge_file(write_file(tmp_path / "edges", content))
    assert not result.rejects
    if isinstance(pairs, int):
        assert len(result.pairs) == pairs
    else:
        assert result.pairs == (pairs or content.splitlines())
    assert {weight for *_, weight in result.edges} == {1}


SUGGESTION_CASES = {
    "counts": (format_table("3 3", "{0} {1}"), TRIANGLE, "count"),
    "counts of a matrix": (format_table("30 30 3", "{0} {1}"), TRIANGLE, "count"),
    "counts of a long file": (format_table("500 29999", "{0} {1}", RING), RING, "count"),
    "counts that are also an edge": ("3 3\n1 2\n3 3\n2 3\n", ["1 2", "3 3", "2 3"], "count"),
    "a title": (format_table("Friendship network", "{0} {1}", NAMED_EDGES), NAMED_EDGES, "title"),
    "write.csv": (format_table('"","V1","V2"', '"{n}",{0},{1}'), TRIANGLE, "header"),
    "write.table": (
        format_table('"V1" "V2"', '"{n}" "{0}" "{1}"', NAMED_EDGES),
        NAMED_EDGES,
        "header",
    ),
    "pandas": (",0,1\n0,10,20\n1,20,30\n2,30,10\n", TRIANGLE, "header"),
    "pandas with no index": (format_table("0,1", "{0},{1}", NAMED_EDGES), NAMED_EDGES, "header"),
    "pandas over sparse ids": (format_table("0,1", "{0},{1}", SPARSE), SPARSE, "header"),
    "pandas over ids from 1": (format_table("0,1", "{0},{1}", CLIQUE), CLIQUE, "header"),
    "pandas over its twin": ("0,1\n0,1\n0,2\n1,2\n", ["0 1", "0 2", "1 2"], "header"),
    "pandas with weights": ("0,1,2\n0,2,1.0\n1,2,1.0\n2,3,1.0\n", ["0 2", "1 2", "2 3"], "header"),
    "words over words": (format_table("cat,dog", "{0},{1}", NAMED_EDGES), NAMED_EDGES, "header"),
    "words over a long file": (format_table("cat,dog", "{0},{1}", WORDS * 2), WORDS * 2, "header"),
    "row numbers before sparse ids": (
        format_table("", "{n},{0},{1}", SPARSE),
        SPARSE,
        "row numbers",
    ),
    "relative times": (format_table("", "{0} {1} {n}0", DENSE), DENSE, "times"),
    "relative times in front": (format_table("", "{n}20 {0} {1}", CONTACTS), CONTACTS, "times"),
    "row names alone": (format_table("", "{n},{0},{1}"), TRIANGLE, "row names"),
    "unknown words": (
        format_table("from_uid,to_uid,relation", "{0},{1},x", NAMED_EDGES),
        NAMED_EDGES,
        "header",
    ),
    "another language": (
        format_table("von,nach,art", "{0},{1},x", NAMED_EDGES),
        NAMED_EDGES,
        "header",
    ),
    "pandas, filtered": (format_table(",u,v", "{n}7,{0},{1}", NAMED_EDGES), NAMED_EDGES, "header"),
    "triples": (
        format_table("subject,relation,object", "{0},knows,{1}", NAMED_EDGES),
        NAMED_EDGES,
        "header",
    ),
    "triples alone": (format_table("", "{0}\tknows\t{1}", NAMED_EDGES), NAMED_EDGES, "not weights"),
    "jodie": (format_table("user_id,page_id,timestamp,x", "{0},{1},{n}.0,0,1"), TRIANGLE, "header"),
    "string": (
        format_table("#node1\tnode2\ta\tb\tc", "{0}\t{1}\tP\t0\t1", NAMED_EDGES),
        NAMED_EDGES,
        "5 columns",
    ),
    "times for weights": (format_table("", "{0},{1},1084585996"), TRIANGLE, "not weights"),
    "a short header": (format_table("src,dst", "{0},{1},7"), TRIANGLE, "most rows have 3"),
    "bipartite": (
        format_table("% bip", "{0} {1}"),
        ["a10 b20", "a20 b30", "a30 b10"],
        "two vertex types",
    ),
    "a short header over a path": ("src,dst\n1,2,7\n2,3,7\n", ["1 2", "2 3"], "most rows have 3"),
    "a row above the header": (
        "1,2\n" + format_table("src,dst", "{0},{1}"),
        TRIANGLE,
        "like a row",
    ),
    "words over codes": (format_table("citing,cited", "{0},{1}", CODES), CODES, "header"),
    "a key in front": (format_table("ACTIONID,USERID,TARGETID", "{n},{0},{1}"), TRIANGLE, "header"),
    "named ends come last": (
        format_table("year,type,origin,dest", "1,x,{0},{1}"),
        TRIANGLE,
        "header",
    ),
    "shared ids come last": (format_table("", "2B,410,{0},{1},0", CODES), CODES, "5 columns"),
    "biogrid": (
        format_table("#Pair ID,Gene A,Gene B,x,y", "{n}7,{0},{1},-,-"),
        TRIANGLE,
        "5 columns",
    ),
    "check-ins": (format_table("", "{0},2010-10-19,30.2,-97.7,{1}"), TRIANGLE, "5 columns"),
    "times in front": (format_table("", "1246262420 {0} {1}", DENSE), DENSE, "times"),
    "triples of numbers": (format_table("", "{0} pp {1}", DENSE), DENSE, "relations"),
    "triples of padded numbers": (
        format_table("", "{0} _part_of {1}", PADDED),
        PADDED,
        "relations",
    ),
    "unquoted row names": (
        format_table("from to", "{n}77 {0} {1}", DENSE),
        DENSE,
        "most rows have 3",
    ),
    "neighbours": ("1 2 3 4\n2 1\n3 4 1\n", ["1 2", "1 3", "1 4", "2 1", "3 4", "3 1"], "adjac"),
}


@pytest.mark.parametrize("form", SUGGESTION_CASES)
def test_first_suggestion_in_error_produces_expected_graph(tmp_path, form):
    content, pairs, cause = SUGGESTION_CASES[form]
    path = write_file(tmp_path / "edges", content)
    with pytest.raises(UsageError, match=cause) as raised:
        read_edge_file(path)
    suggestion = re.search(r"(--(columns|set) \S+ ?)+", str(raised.value))[0].rstrip("., ")
    options = dict(re.findall(r"(?:--|input\.)(columns|\w+(?==))[ =](\S+)", suggestion))
    result = read_edge_file(path, **options)
    assert (result.pairs, result.rejects) == (pairs, [])
    assert {weight for *_, weight in result.edges} == {1}


@pytest.mark.parametrize("form", ["unknown words", "triples", "write.table", "jodie"])
def test_columns_option_alone_skips_header(tmp_path, form):
    content, pairs, _ = SUGGESTION_CASES[form]
    columns = "src,-,dst" if form == "triples" else "src,dst"
    assert read_edge_file(write_file(tmp_path / "edges", content), columns).pairs == pairs


@pytest.mark.parametrize(("name", "end"), [("g.adjlist", ""), ("g.edgelist", " {}"), ("g", "")])
def test_bracketed_ids_require_quotes(tmp_path, name, end):
    content = f"(0, 0) (0, 1){end}\n(0, 1) (1, 1){end}\n"
    with pytest.raises(UsageError, match="brackets"):
        read_edge_file(write_file(tmp_path / name, content))
    result = read_edge_file(write_file(tmp_path / name, re.sub(r"\(.*?\)", r'"\g<0>"', content)))
    assert result.edges == [("(0, 0)", "(0, 1)", 1), ("(0, 1)", "(1, 1)", 1)]


@pytest.mark.parametrize("top", ["% by hand\n*Vertices 3\n*Edges", "DL n=3\ndata:"])
def test_error_names_pajek_or_ucinet_format(tmp_path, top):
    with pytest.raises(UsageError, match=r"Pajek|UCINET"):
        read_edge_file(write_file(tmp_path / "edges", format_table(top, "{0} {1}")))


@pytest.mark.parametrize(
    ("form", "content"),
    [
        ("METIS", "4 4\n2 4\n1 3\n2 4\n1 3\n"),
        ("METIS", "% a path, and a lone vertex\n4 2\n2\n1 3\n2\n\n"),
        ("METIS", "3 2 011\n9 2 5\n9 1 5 3 7\n9 2 7\n"),
        ("METIS", "30000 29999\n2\n" + "".join(f"{n - 1} {n + 1}\n" for n in range(2, 30_000))),
        ("TGF", "1 Ann\n2 Bob\n3 Cy\n#\n1 2\n2 3\n"),
        ("TGF", "1\n2\n#\n1 2 knows\n"),
    ],
    ids=["ring", "lone vertex", "weights", "long", "labels", "no labels"],
)
def test_error_names_metis_or_tgf_format(tmp_path, form, content):
    with pytest.raises(UsageError, match=form):
        read_edge_file(write_file(tmp_path / "edges", content))


@pytest.mark.parametrize("content", ["0,1\n0,2\n1,2\n", "cat,dog\na,b\nb,c\nc,a\nx,y\n"])
def test_ambiguous_first_row_logs_warning(tmp_path, caplog, content):
    caplog.set_level("WARNING")
    path = write_file(tmp_path / "edges", content)
    assert len(read_edge_file(path, header=0).pairs) == content.count("\n")
    assert not caplog.text
    assert len(read_edge_file(path).pairs) == content.count("\n")
    assert "line 1" in caplog.text and "could be a header" in caplog.text


def test_only_isolated_vertices_log_warning(tmp_path, caplog):
    caplog.set_level("WARNING")
    read_edge_file(write_file(tmp_path / "g.adjlist", "1 2\n2\n"))
    assert not caplog.text
    read_edge_file(write_file(tmp_path / "g.adjlist", "1 2\n2\n3\n"))
    assert "'3'" in caplog.text


def test_signed_ratings_are_validated_as_weights(tmp_path):
    result = read_edge_file(
        write_file(tmp_path / "edges", "6,2,4,1289241911.7\n6,5,-2,1289241941.5\n")
    )
    assert result.edges == [("6", "2", 4)]
    assert "weight is -2" in result.rejects[0].reason
