"""Rejects METIS and TGF files, which have no signature and would be misparsed as edge lists."""

import re

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.files.blocks import BOM
from ripplewalk.stream.files.sniffer import SAMPLE_LINES

_METIS_HEADER = re.compile(rb"\s*(\d{1,18})\s+(\d{1,18})(?:\s+([01]{1,3})(?:\s+(\d\d?))?)?\s*")


def reject_unsupported_formats(name: str, head: bytes, final: bool) -> None:
    """Raise UsageError for METIS or TGF input. `final` is true if `head` is the entire file."""
    lines = head.removeprefix(BOM).splitlines()
    if _is_metis([line for line in lines if not line.startswith(b"%")], final):
        description = "METIS, with counts and then each vertex's neighbours on a line"
    elif name.lower().removesuffix(".gz").removesuffix(".zst").endswith(".tgf") or _is_tgf(lines):
        description = "TGF, with vertices above the line # and edges below it"
    else:
        return
    raise UsageError(
        f"{name} looks like {description}. Convert it to one edge per line. If it is already an "
        "edge list, set input.header=0."
    )


def _is_metis(lines: list[bytes], final: bool) -> bool:
    """Return whether `lines` is a METIS header followed by symmetric adjacency lists."""
    if not lines or not (header := _METIS_HEADER.fullmatch(lines[0])):
        return False
    vertex_count, rows = int(header[1]), [line.split() for line in lines[1 : 10 * SAMPLE_LINES]]
    if any(rows[vertex_count:]) or not all(
        cell.isdigit() and len(cell) < 19 for r in rows for cell in r
    ):
        return False
    # The format flags indicate the presence of vertex sizes, vertex weights and edge weights.
    sizes, vertex_weights, edge_weights = map(int, (header[3] or b"").decode().zfill(3))
    start = sizes + vertex_weights * int(header[4] or 1)
    adjacency = {
        vertex: {*map(int, row[start :: 1 + edge_weights])} for vertex, row in enumerate(rows, 1)
    }
    arcs = [(src, dst) for src, neighbours in adjacency.items() for dst in neighbours]
    if not all(0 < dst <= vertex_count and dst != src for src, dst in arcs):
        return False
    mutual = [src in adjacency[dst] for src, dst in arcs if dst in adjacency]
    if final and len(rows) == len(lines) - 1:
        return all(mutual) and len(mutual) == len(arcs) == 2 * int(header[2]) > 0
    return all(mutual) and len(mutual) >= 10


def _is_tgf(lines: list[bytes]) -> bool:
    """Return whether a `#` line separates a list of distinct vertices from edges between them."""
    rows = list(filter(None, map(bytes.strip, lines)))
    if b"#" not in rows or rows[0].startswith(b"#"):
        return False
    separator_index = rows.index(b"#")
    vertex_rows, edges = (
        [line.split() for line in rows[:separator_index]],
        [line.split() for line in rows[separator_index + 1 :]],
    )
    vertices = {row[0] for row in vertex_rows}
    # In an edge list with an empty comment line, the rows before `#` would also be valid edges.
    is_edge_list = all(
        len(row) > 1 and row[1] in vertices and row[1] != row[0] for row in vertex_rows
    )
    has_known_endpoints = all(len(row) > 1 and vertices.issuperset(row[:2]) for row in edges)
    return (
        bool(edges)
        and len(vertices) == len(vertex_rows)
        and has_known_endpoints
        and not is_edge_list
    )
