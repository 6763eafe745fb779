"""GraphML, GEXF, GML, Pajek and npz edge files."""

import gzip
import sys

import networkx as nx
import numpy as np
import pytest
from scipy import sparse

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.files import parquet
from ripplewalk.stream.tables.graph_files import load_graph_file
from tests.stream.files.file_io import read_edge_file, write_file

WRITERS = [nx.write_graphml, nx.write_gexf, nx.write_gml, nx.write_pajek]
EDGES = [("ann lee", "Zoë", 2.5), ("Zoë", "cy", 1.0), ("cy", "cy", 3.0)]
DIRECTED = {"directed": True}
GRAPHML = '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">{}</graphml>'
GEXF = (
    '<gexf xmlns="http://www.gexf.net/1.2draft"><graph defaultedgetype="{}">'
    "<edges>{}</edges></graph></gexf>"
)
XML_EDGE = '<edge id="0" source="a" target="b"/>'


def write_graph(path, write, graph_type=nx.Graph):
    graph = graph_type()
    graph.add_weighted_edges_from(EDGES)
    write(graph, path)
    return path


def write_matrix(path, rows):
    sparse.save_npz(path, sparse.csr_array(np.array(rows)))
    return path


@pytest.mark.parametrize("write", WRITERS)
def test_undirected_file_gives_both_directions_only_in_directed_graph(tmp_path, write):
    path = write_graph(tmp_path / "graph", write)
    assert read_edge_file(path).edges == EDGES
    reverse_edges = [(dst, src, weight) for src, dst, weight in EDGES[:2]]
    assert sorted(read_edge_file(path, graph=DIRECTED).edges) == sorted(EDGES + reverse_edges)
    assert not load_graph_file(path).is_directed()


@pytest.mark.parametrize("write", WRITERS)
def test_directed_file_gives_each_edge_once(tmp_path, write):
    path = write_graph(tmp_path / "graph", write, nx.DiGraph)
    assert read_edge_file(path).edges == read_edge_file(path, graph=DIRECTED).edges == EDGES
    assert load_graph_file(path).is_directed()


@pytest.mark.parametrize("write", WRITERS)
def test_resumes_by_row_and_skips_compressed_copy(tmp_path, monkeypatch, write):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 2)
    path, positions = write_graph(tmp_path / "graph", write), {}
    assert read_edge_file(path, positions=positions, stop_after=1).edges == EDGES[:2]
    assert read_edge_file(path, positions=positions).edges == EDGES[2:]
    assert read_edge_file(path, positions=positions).edges == []
    copy = write_file(tmp_path / "copy.gz", gzip.compress(path.read_bytes()))
    assert read_edge_file(copy, positions=positions).edges == []
    assert read_edge_file(copy).edges == EDGES


def test_edge_attributes_match_like_header_columns(tmp_path, caplog):
    graph = nx.Graph(edge_default={"Weight": 4})
    graph.add_edge("a", "b", Weight=2, timestamp=1_700_000_000)
    graph.add_edge("b", "c", timestamp=1_700_000_060)
    graph.add_node("isolated")
    nx.write_graphml(graph, path := tmp_path / "graph.graphml")
    result = read_edge_file(path)
    assert result.edges == [("a", "b", 2), ("b", "c", 4)]
    assert result.times == [1_700_000_000, 1_700_000_060]
    assert "1 vertex with no edge" in caplog.text


@pytest.mark.parametrize("labels", [("", ""), ('label "x"', 'label "x"')])
def test_gml_with_parallel_edges_and_no_distinct_labels_uses_ids(tmp_path, labels):
    nodes = "node [ id 1 {} ] node [ id 2 {} ]".format(*labels)
    edges = "edge [ source 1 target 2 value 5 ] edge [ source 1 target 2 ]"
    path = write_file(tmp_path / "g", f'Creator "me"\ngraph\n[\n{nodes}\n{edges}\n]\n')
    assert read_edge_file(path, weight="value").edges == [("1", "2", 5), ("1", "2", 1)]


@pytest.mark.parametrize(
    ("content", "expected_pairs"),
    [
        ("% note\r\n*Vertices 3\r\n*Arcs\r\n*Edges\r\n1 2\r\n% 1 3\r\n2 3\r\n", ["1 2", "2 3"]),
        ('*Vertices 3\n1 "a b"\n2 o\'c\n*Arcslist\n1 2 3\n', ["a b o'c", "a b 3"]),
        ('*Vertices 2 1\n1 "x"\n2 "x"\n*Edges\n1 2\n', ["1 2"]),
        ("*Vertices 2\n1 a\n2 b\n*Matrix\n0 1\n0 0\n", ["a b"]),
    ],
)
def test_reads_pajek_variants(tmp_path, content, expected_pairs):
    assert read_edge_file(write_file(tmp_path / "g.net", content)).pairs == expected_pairs


@pytest.mark.parametrize("weight", ["1e-05", "2e+06", "+3E2", "1.25e2", ".5e1"])
def test_gml_reads_exponent_and_preserves_strings(tmp_path, weight):
    nodes = 'node [ id 1 label "1e5" ] node [ id 2 label "# graph [" ]'
    content = f"graph [ {nodes} edge [ source 1 target 2 weight {weight} ] ]"
    edges = read_edge_file(write_file(tmp_path / "g", content)).edges
    assert edges == [("1e5", "# graph [", pytest.approx(float(weight)))]


def test_single_line_gml_keeps_parallel_edges(tmp_path):
    edges = "edge [ source 1 target 2 ] " * 2
    content = f'Creator "graph [" graph [ node [ id 1 ] node [ id 2 ] {edges}]'
    assert read_edge_file(write_file(tmp_path / "g", content)).pairs == ["1 2", "1 2"]


def test_two_mode_pajek_matrix_connects_first_mode_to_second(tmp_path):
    content = "*Vertices 5 2\n1 a\n2 b\n3 x\n4 y\n5 z\n*Matrix\n1 1 0\n0 1 2.5\n"
    path = write_file(tmp_path / "g", content)
    expected_edges = [("a", "x", 1), ("a", "y", 1), ("b", "y", 1), ("b", "z", 2.5)]
    assert read_edge_file(path).edges == expected_edges
    assert not load_graph_file(path).is_directed()


def test_pajek_weight_is_optional_before_drawing_parameters(tmp_path):
    path = write_file(tmp_path / "g", "*Vertices 3\n*Arcs\n1 2 c Blue\n2 3 4 c Red\n")
    assert read_edge_file(path).edges == [("1", "2", 1), ("2", "3", 4)]


@pytest.mark.parametrize("attribute", ["", 'yfiles.foldertype="group"'])
def test_graphml_reads_nested_graphs(tmp_path, attribute):
    content = ""
    for src in "abc":
        edge = f'<edge source="{src}" target="z"/>'
        node = f'<node id="{src}" {attribute}>{content}</node>' if content else ""
        content = f'<graph edgedefault="directed">{node}{edge}</graph>'
    path = write_file(tmp_path / "g", GRAPHML.format(content))
    assert sorted(read_edge_file(path).pairs) == ["a z", "b z", "c z"]


@pytest.mark.parametrize("domain", ['for="all"', ""])
def test_graphml_applies_default_of_key_for_all_elements(tmp_path, domain):
    key = f'<key id="w" {domain} attr.name="weight" attr.type="double"><default>5</default></key>'
    content = f"<graphml>{key}<graph>{XML_EDGE}</graph></graphml>"
    assert read_edge_file(write_file(tmp_path / "g", content)).edges == [("a", "b", 5)]


@pytest.mark.parametrize(
    "edge", [XML_EDGE, '<edge source="a" target="b"><data key="k">x</data></edge>']
)
def test_graphml_keeps_parallel_edges_with_equal_id_or_key(tmp_path, edge):
    key = '<key id="k" for="edge" attr.name="key" attr.type="string"/>'
    path = write_file(tmp_path / "g", GRAPHML.format(f"{key}<graph>{edge * 2}</graph>"))
    assert read_edge_file(path).pairs == ["a b", "a b"]


@pytest.mark.parametrize(
    ("edge_type", "expected_pairs"), [("directed", ["a b", "b a"]), ("undirected", ["a b"])]
)
def test_gexf_reads_mutual_edge(tmp_path, edge_type, expected_pairs):
    content = GEXF.format(edge_type, '<edge source="a" target="b" type="mutual"/>')
    assert read_edge_file(write_file(tmp_path / "g", content)).pairs == expected_pairs


def test_pajek_uses_configured_encoding(tmp_path):
    path = write_file(tmp_path / "g.net", b"*Vertices 2\n1 Zo\xeb\n2 b\n*Arcs\n1 2\n")
    assert read_edge_file(path, encoding="cp1252").pairs == ["Zoë b"]
    with pytest.raises(UsageError, match=r"line 2 .*input\.encoding"):
        read_edge_file(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<graphml><graph>", "GraphML"),
        ('<?xml version="1.0"?>\n<gexf></gexf>', "GEXF"),
        ("graph [ edge [ source 1 target 2 ] ]", "GML"),
        ("*Vertices 2\n*Arcs\n1 2\n*Edges\n1 2\n", "Pajek: it mixes"),
        ("*Vertices 2\n*Arcs\n1 3\n", "Pajek: line 3"),
        ("*Vertices 2\n*Partition x\n1\n", "Pajek: line 2"),
        ("*Vertices 2\n*Edges\n1 2 2,5\n", "Pajek: line 3: weight '2,5'"),
        ("*Vertices 2\n*Matrix\n0 2,5\n0 0\n", "Pajek: line 3: weight '2,5'"),
        ("*Vertices 2\n*Matrix\n0 1\n", "Pajek: .*row count 1, expected 2"),
        ("*Vertices 3 1\n*Matrix\n1\n", "Pajek: .*column count 1, expected 2"),
        (GRAPHML.format(f"<graph>{XML_EDGE}</graph>" * 2), "GraphML: .*<graph> element, found 2"),
        (GRAPHML.format(f"<graph>{XML_EDGE}</graph>{XML_EDGE}"), "GraphML: .*2 edges.*loaded 1"),
        (
            GRAPHML.format(
                f'<graph><node id="g"><graph edgedefault="directed">{XML_EDGE}</graph></node>'
                "</graph>"
            ),
            "GraphML: directed=true edge",
        ),
        (GEXF.format("directed", XML_EDGE * 2), "GEXF: .*2 edges.*loaded 1"),
    ],
)
def test_parse_error_names_file_and_format(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"broken as {message}"):
        read_edge_file(write_file(tmp_path / "broken", content))


def test_symmetric_matrix_is_counted_once_unless_graph_is_directed(tmp_path):
    path = write_matrix(tmp_path / "m.npz", [[0, 2], [2, 0]])
    assert read_edge_file(path).edges == [("0", "1", 2)]
    assert read_edge_file(path, graph=DIRECTED).edges == [("0", "1", 2), ("1", "0", 2)]
    assert load_graph_file(path).toarray().tolist() == [[0, 2], [2, 0]]


def test_rectangular_matrix_is_bipartite(tmp_path):
    path = write_matrix(tmp_path / "m.npz", [[1, 0, 3]])
    assert read_edge_file(path).pairs == ["row:0 column:0", "row:0 column:2"]
    assert read_edge_file(path, src_prefix="u", dst_prefix="i").pairs == ["u0 i0", "u0 i2"]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [({"data": np.array([1], object)}, "allow_pickle"), ({"indices": np.array([7])}, "indices")],
)
def test_refuses_npz_with_pickle_or_index_out_of_range(tmp_path, replacement, message):
    with np.load(path := write_matrix(tmp_path / "m.npz", [[0, 1], [0, 0]])) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | replacement)
    with pytest.raises(UsageError, match=rf"m\.npz as npz: .*{message}"):
        read_edge_file(path)


def test_missing_library_names_extra(tmp_path, monkeypatch):
    path = write_graph(tmp_path / "graph", nx.write_gml)
    monkeypatch.setitem(sys.modules, "networkx", None)
    with pytest.raises(UsageError, match=r"ripplewalk\[graphs\]"):
        read_edge_file(path)


def test_load_graph_file_returns_none_for_other_paths(tmp_path):
    paths = [write_file(tmp_path / "e.csv", "graph,b\n"), tmp_path, tmp_path / "missing"]
    assert list(map(load_graph_file, paths)) == [None] * 3
