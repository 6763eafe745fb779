"""Loads GraphML, GEXF, GML and Pajek files with networkx, and npz files with SciPy."""

import io
import logging
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.support import byte_streams
from ripplewalk.stream.support.terminal import format_count
from ripplewalk.stream.tables.columns import match_columns
from ripplewalk.stream.tables.graph_parsers import parse_gexf, parse_gml, parse_graphml, parse_pajek
from ripplewalk.stream.tables.graphs import (
    GraphTable,
    convert_networkx_graph,
    convert_sparse_matrix,
)

log = logging.getLogger(__name__)
_SIGNATURES = {
    "GraphML": rb"(?s)\s*(?=<[?!g]).*?<graphml[\s>]",
    "GEXF": rb"(?s)\s*(?=<[?!g]).*?<gexf[\s>]",
    "GML": rb'(?i)(#.*\n|\s)*+(graph\s*\[|creator +")',
    "Pajek": rb"(?i)([%#].*\n|\s)*+\*(vertices|network)\b",
}


def load_graph_file(path: str | Path, encoding: str = "utf-8") -> object | None:
    """Return the networkx graph or SciPy sparse matrix in `path`, which may be compressed.

    Return None for any other path. `encoding` applies to GML and Pajek.
    """
    if not Path(path).is_file():
        return None
    try:
        with Path(path).open("rb") as file:
            name, stream = byte_streams.open_content(file, str(path))
            format_name = detect_graph_format(stream)
            return _load_graph(stream, name, format_name, encoding) if format_name else None
    except byte_streams.DECOMPRESSION_ERRORS as error:
        raise RipplewalkError(f"{path} is corrupt or truncated: {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def detect_graph_format(stream: io.BufferedIOBase) -> str | None:
    """Return npz or a key of `_SIGNATURES`, or None for other content. Rewinds `stream`."""
    if byte_streams.detect_zip_format(stream) == "npz":
        return "npz"
    head = byte_streams.read_head(stream).removeprefix(BOM_UTF8)
    return next((key for key, pattern in _SIGNATURES.items() if re.match(pattern, head)), None)


def convert_graph_file(
    stream: io.BufferedIOBase, name: str, mapping: RecordMapping, directed: bool, encoding: str
) -> pa.BufferReader | None:
    """Return the edges of a graph file as in-memory Parquet, or None for any other content.

    With `directed`, an undirected graph or a symmetric matrix has a row for each direction.
    """
    if (format_name := detect_graph_format(stream)) is None:
        return None
    graph, rule = _load_graph(stream, name, format_name, encoding), mapping.get_rules()[0]
    has_prefixes = rule.src_prefix != rule.dst_prefix
    with translate_library_errors(name, format_name):
        if format_name == "npz":
            edges = convert_sparse_matrix(graph, directed or None, has_prefixes=has_prefixes)
        else:
            edges = _convert_graph(graph, mapping, directed)
    if edges.vertex_ids is not None and not (format_name == "npz" and has_prefixes):
        endpoints = {*edges.table["src"].unique().to_pylist()}
        endpoints.update(edges.table["dst"].unique().to_pylist())
        if isolated_count := len(edges.vertex_ids) - len(endpoints):
            count = format_count(isolated_count, "vertex", "vertices")
            log.warning("%s has %s with no edge. Isolated vertices are not stored.", name, count)
    table = edges.table.rename_columns([rule.src, rule.dst, *edges.table.column_names[2:]])
    pq.write_table(table, sink := pa.BufferOutputStream(), store_schema=False)
    return pa.BufferReader(sink.getvalue())


def require_extra(module: str, extra: str, name: str, format_name: str) -> None:
    if find_spec(module) is None:
        raise UsageError(
            f"{name} is in the {format_name} format, which needs {module}: "
            f"run pip install 'ripplewalk[{extra}]'"
        )


@contextmanager
def translate_library_errors(name: str, format_name: str) -> Iterator[None]:
    """Re-raise as UsageError. The parsers raise many exception types for malformed input."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot read {name} as {format_name}: {detail}") from None


def _load_graph(stream: io.BufferedIOBase, name: str, format_name: str, encoding: str) -> Any:
    require_extra("scipy" if format_name == "npz" else "networkx", "graphs", name, format_name)
    if format_name in ("GML", "Pajek"):
        chunks = byte_streams.transcode_chunks(byte_streams.read_chunks(stream), encoding, name)
        text = b"".join(chunks).decode("utf-8-sig")
    with translate_library_errors(name, format_name):
        if format_name == "npz":
            return _load_matrix(stream)
        if format_name in ("GML", "Pajek"):
            return parse_gml(text) if format_name == "GML" else parse_pajek(text)
        return parse_gexf(stream) if format_name == "GEXF" else parse_graphml(stream)


def _load_matrix(stream: io.BufferedIOBase) -> Any:
    from scipy.sparse import load_npz

    matrix = load_npz(stream)  # passes allow_pickle=False to NumPy
    if hasattr(matrix, "check_format"):  # SciPy's kernels do not check indexes against the shape
        matrix.check_format(full_check=True)
    return matrix


def _convert_graph(graph: Any, mapping: RecordMapping, directed: bool) -> GraphTable:
    """Return src, dst and a column per edge attribute, to be matched like a header's columns."""
    if directed and not graph.is_directed():
        graph = graph.to_directed(as_view=True)
    rows = [attributes for *_, attributes in graph.edges(data=True)]
    keys, rule = list(dict.fromkeys(key for row in rows for key in row)), mapping.get_rules()[0]
    matches = match_columns(keys, mapping)
    edges = convert_networkx_graph(graph)
    table = edges.table
    for index, key in enumerate(keys):
        if index not in matches[rule.src] + matches[rule.dst]:
            default = 1 if index in matches.get(rule.weight or "", []) else None
            values = (row.get(key, default) for row in rows)
            cells = [None if value is None else str(value) for value in values]
            table = table.append_column(key, pa.array(cells, pa.string()))
    return GraphTable(table, edges.directed, edges.vertex_ids)
