"""Parses GraphML, GEXF, GML and Pajek with networkx, normalizing the input that it misreads.

Each parser returns a networkx graph. networkx is an optional dependency, imported on first use.
"""

import io
import re
import shlex
from typing import Any
from xml.etree import ElementTree

# Strings and comments are matched so that their content is not rewritten.
_GML_TOKEN = re.compile(
    r'"[^"]*"|#.*|(?P<graph>\bgraph\s*\[)|(?<![\w.])(?P<mantissa>[0-9]+)(?=[Ee][+-]?[0-9])'
)
# Drawing parameters, which may follow the endpoints of an edge that has no weight.
_PAJEK_EDGE_PARAMETERS = frozenset(
    "w c p s a ap l lp lr lphi lc la fos font h1 h2 a1 a2 k1 k2".split()  # noqa: SIM905
)


def parse_graphml(stream: io.BufferedIOBase) -> Any:
    """Return a multigraph that includes the nodes and edges of nested graphs."""
    import networkx as nx

    root = ElementTree.parse(stream).getroot()
    namespace = root.tag.removesuffix("graphml")
    graph_elements = root.findall(f"{namespace}graph")
    if len(graph_elements) != 1:
        raise ValueError(f"expected 1 top-level <graph> element, found {len(graph_elements)}")
    _flatten_nested_graphs(graph_elements[0], namespace)
    for key in root.iterfind(f"{namespace}key"):
        if key.get("for", "all") == "all":  # networkx ignores the default value of such a key
            key.set("for", "edge")
    edges = list(root.iter(f"{namespace}edge"))
    for index, edge in enumerate(edges):
        edge.set("id", str(index))  # networkx merges parallel edges with an equal id or `key`
    graph = nx.parse_graphml(ElementTree.tostring(root, "unicode"), force_multigraph=True)
    _validate_edge_count(graph, len(edges))
    _apply_edge_defaults(graph)
    return graph


def _flatten_nested_graphs(top_graph: ElementTree.Element, namespace: str) -> None:
    """Move nested nodes and edges to `top_graph`. Each edge keeps its direction."""
    tags = {f"{namespace}{name}" for name in ("node", "edge", "hyperedge")}
    for nested_graph in top_graph.findall(f".//{namespace}graph"):
        if edge_default := nested_graph.get("edgedefault"):
            for edge in nested_graph.iterfind(f"{namespace}edge"):
                edge.attrib.setdefault("directed", str(edge_default == "directed").lower())
        top_graph.extend([child for child in nested_graph if child.tag in tags])
        nested_graph.clear()


def parse_gexf(stream: io.BufferedIOBase) -> Any:
    """A mutual edge gives both directions in a directed graph, and otherwise one edge."""
    import networkx as nx

    root = ElementTree.parse(stream).getroot()
    namespace = root.tag.removesuffix("gexf")
    is_directed = root.find(f"{namespace}graph[@defaultedgetype='directed']") is not None
    edge_count = 0
    for edge in root.iter(f"{namespace}edge"):
        edge_count += 1
        if edge.get("type") == "mutual":
            if is_directed and edge.get("source") != edge.get("target"):
                edge_count += 1
            else:
                del edge.attrib["type"]
    graph = nx.read_gexf(io.BytesIO(ElementTree.tostring(root)))
    _validate_edge_count(graph, edge_count)
    _apply_edge_defaults(graph)
    return graph


def _validate_edge_count(graph: Any, expected_count: int) -> None:
    if (loaded_count := graph.number_of_edges()) != expected_count:
        raise ValueError(
            f"its <edge> elements define {expected_count} edges, but networkx loaded "
            f"{loaded_count}. Check for duplicate edges or edge ids, and for edges outside "
            "the first edge list."
        )


def _apply_edge_defaults(graph: Any) -> None:
    defaults = graph.graph.get("edge_default")
    for *_, attributes in graph.edges(data=True) if isinstance(defaults, dict) else ():
        attributes.update(defaults | attributes)


def parse_gml(text: str) -> Any:
    """Vertex ids are the labels if each node has a distinct one, and otherwise the GML ids."""
    import networkx as nx

    graph = nx.parse_gml(_GML_TOKEN.sub(_normalize_gml_token, text), label=None)
    labels = nx.get_node_attributes(graph, "label")
    has_distinct_labels = len(set(map(str, labels.values()))) == len(graph)
    return nx.relabel_nodes(graph, labels) if has_distinct_labels else graph


def _normalize_gml_token(token: re.Match[str]) -> str:
    if token["graph"]:  # networkx refuses parallel edges without this key, which other writers omit
        return f"{token[0]} multigraph 1 "
    if token["mantissa"]:  # without a decimal point, networkx reads the exponent as another key
        return f"{token[0]}.0"
    return token[0]


def parse_pajek(text: str) -> Any:
    """Vertex ids are the labels if they are distinct, and otherwise the vertex numbers.

    networkx misreads comments, omitted vertex lines, repeated labels, adjacency lists, matrices and
    a second edge section, so it is given one numbered vertex section and one edge section.
    """
    import networkx as nx

    labels: dict[str, str] = {}
    edge_lines: dict[str, list[str]] = {"*arcs": [], "*edges": [], "*matrix": []}
    section, first_mode_size = "", 0
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        cells = line.split()
        if not cells or cells[0].startswith(("%", "#")):
            continue
        if cells[0].startswith("*"):
            section = cells[0].lower()
            if section == "*vertices" and not labels and cells[1:]:
                labels = {str(number): str(number) for number in range(1, int(cells[1]) + 1)}
                first_mode_size = int(cells[2]) if cells[2:] and cells[2].isdecimal() else 0
            elif section != "*network" and section.removesuffix("list") not in edge_lines:
                raise ValueError(f"line {line_number}: unsupported section {line.strip()!r}")
        elif section == "*matrix":
            for cell in cells:
                _validate_weight(cell, line_number)
            edge_lines[section].append(line)
        elif section == "*vertices" and cells[0] in labels:
            labels[cells[0]] = shlex.split(line)[:2][-1] if '"' in line else cells[:2][-1]
        elif section.endswith("list") and all(cell in labels for cell in cells):
            edge_lines[section.removesuffix("list")] += (f"{cells[0]} {dst}" for dst in cells[1:])
        elif section in edge_lines and cells[1:] and cells[0] in labels and cells[1] in labels:
            if cells[2:] and cells[2].lower() in _PAJEK_EDGE_PARAMETERS:
                line = f"{cells[0]} {cells[1]} 1 {line.split(maxsplit=2)[2]}"
            elif cells[2:] and not cells[2].startswith(("%", "#")):
                _validate_weight(cells[2].strip('"'), line_number)
            edge_lines[section].append(line)
        else:
            raise ValueError(f"line {line_number}: expected vertex numbers from 1 to {len(labels)}")
    sections = [section for section, lines in edge_lines.items() if lines] or ["*edges"]
    if len(sections) > 1:
        raise ValueError(f"it mixes {' and '.join(sections)}. Write all edges in one section.")
    vertex_lines = [f"*vertices {len(labels)}", *(f"{number} {number}" for number in labels)]
    section_lines = [sections[0], *edge_lines[sections[0]]]
    if sections == ["*matrix"]:
        section_lines = _convert_pajek_matrix(edge_lines["*matrix"], len(labels), first_mode_size)
    graph = nx.parse_pajek([*vertex_lines, *section_lines])
    return nx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(labels) else graph


def _validate_weight(cell: str, line_number: int) -> None:
    try:
        float(cell)
    except ValueError:
        raise ValueError(f"line {line_number}: weight {cell!r} is not a number") from None


def _convert_pajek_matrix(lines: list[str], vertex_count: int, first_mode_size: int) -> list[str]:
    """Return an *arcs section for an adjacency matrix, or *edges for a two-mode matrix.

    A two-mode matrix has a row for each of the first `first_mode_size` vertices and a column for
    each remaining vertex.
    """
    is_two_mode = 0 < first_mode_size < vertex_count and len(lines) != vertex_count
    column_offset = first_mode_size if is_two_mode else 0
    row_count, column_count = column_offset or vertex_count, vertex_count - column_offset
    if len(lines) != row_count:
        raise ValueError(f"*Matrix has row count {len(lines)}, expected {row_count}")
    section_lines = ["*edges" if is_two_mode else "*arcs"]
    for src, line in enumerate(lines, 1):
        if len(cells := line.split()) != column_count:
            raise ValueError(
                f"*Matrix row {src} has column count {len(cells)}, expected {column_count}"
            )
        columns = enumerate(cells, column_offset + 1)
        section_lines += (f"{src} {dst} {cell}" for dst, cell in columns if float(cell))
    return section_lines
