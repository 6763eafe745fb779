"""Reads edges that are in memory into batches, validating every row before any is returned."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, Batch
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.decode.values import RowErrors, format_value, read_ids
from ripplewalk.stream.tables.advice import to_python_advice
from ripplewalk.stream.tables.columns import find_columns, has_endpoint_columns
from ripplewalk.stream.tables.frame_batches import LOCATION, decode_frame
from ripplewalk.stream.tables.frame_columns import find_frame_columns
from ripplewalk.stream.tables.frames import Frame, convert_records, convert_to_frame, is_instance_of
from ripplewalk.stream.tables.graphs import convert_networkx_graph, convert_sparse_matrix
from ripplewalk.stream.tables.usage import ColumnUsage


@dataclass(frozen=True)
class EdgeInput:
    batches: list[Batch]  # an event's offset is its 0-based row position
    directed: bool | None  # None if the input implies neither
    vertex_ids: list[str] | None  # all vertices of a graph or matrix, including isolated ones
    restore_ids: Callable[[list[str]], Sequence[Any] | np.ndarray]  # to the input's own type
    description: str  # one line: the columns used and those left unused


def read_edge_input(
    edges: object,
    settings: InputSettings,
    graph: GraphSettings,
    *,
    op: int | None = None,
    columns: str | None = None,
) -> EdgeInput:
    """Read a frame, graph, sparse matrix, array or iterable. Raise UsageError for any bad row.

    `op` is the operation of every row. `columns` has the syntax of --columns.
    """
    try:
        if is_instance_of(edges, "networkx", "Graph") or _is_sparse_matrix(edges):
            if columns or settings.edges:
                raise UsageError(
                    f"{'--columns' if columns else 'input.edges'} does not apply to a "
                    f"{type(edges).__name__}, which has no columns"
                )
            read_graph = _read_matrix if _is_sparse_matrix(edges) else _read_networkx_graph
            return read_graph(edges, settings, graph, op)
        frame = convert_to_frame(edges)
        if not len(frame):
            return EdgeInput([], None, None, list, "no rows")
        indexes = find_frame_columns(frame, settings, columns, LOCATION)
        is_positional = not columns and not has_endpoint_columns(frame.names, settings)
        usage = ColumnUsage(frame.names, indexes, settings, columns, is_positional)
        description = _validate_and_describe_columns(frame, usage, op)
        batches, restorer = decode_frame(frame, indexes, settings, graph, op, "row {}".format)
        return EdgeInput(batches, None, None, restorer.restore_ids, description)
    except UsageError as error:
        raise UsageError(to_python_advice(str(error))) from None


def _is_sparse_matrix(edges: object) -> bool:
    return any(is_instance_of(edges, "scipy.sparse", name) for name in ("sparray", "spmatrix"))


def _validate_and_describe_columns(frame: Frame, usage: ColumnUsage, op: int | None) -> str:
    """Raise UsageError if `usage` would misread `frame`, and otherwise return its description."""
    if op in (None, ADD):  # the rows to remove may be those with a delete flag or a negative rating
        usage.check_columns(LOCATION, frame.get_sample, frame.read_chunks)
    return usage.describe_columns()


def _read_matrix(
    matrix: Any, settings: InputSettings, graph: GraphSettings, op: int | None
) -> EdgeInput:
    has_prefixes = settings.src_prefix != settings.dst_prefix
    graph_table = convert_sparse_matrix(matrix, graph.directed or None, has_prefixes=has_prefixes)
    assert graph_table.vertex_ids is not None
    src_count = matrix.shape[0] if has_prefixes else len(graph_table.vertex_ids)
    vertex_ids = [
        *_read_vertex_ids(graph_table.vertex_ids[:src_count], settings.src_prefix),
        *_read_vertex_ids(graph_table.vertex_ids[src_count:], settings.dst_prefix),
    ]
    frame = Frame(graph_table.table.column_names, graph_table.table.columns)
    fields = {"src": "src", "dst": "dst", "weight": settings.weight and "weight"}
    mapping = settings.model_copy(update=fields | {"time": None, "op": None})
    indexes = find_columns(frame.names, mapping, LOCATION)
    batches, restorer = decode_frame(
        frame, indexes, mapping, graph, op, partial(_describe_edge, frame)
    )
    description = (
        f"a {matrix.shape[0]:,} by {matrix.shape[1]:,} matrix, "
        f"{'with' if settings.weight else 'without'} its entries as weights"
    )
    return EdgeInput(batches, graph_table.directed, vertex_ids, restorer.restore_ids, description)


def _read_networkx_graph(
    edges: Any, settings: InputSettings, graph: GraphSettings, op: int | None
) -> EdgeInput:
    """Edge attributes are columns, and are found by the same names."""
    if settings.src_prefix != settings.dst_prefix:
        raise UsageError(
            "input.src_prefix and input.dst_prefix differ, which would split each node of a "
            "networkx graph in two. Remove them, or pass list(graph.edges(data=True))."
        )
    if graph.directed and not edges.is_directed():
        edges = edges.to_directed(as_view=True)
    graph_table = convert_networkx_graph(edges)
    assert graph_table.vertex_ids is not None
    vertex_ids = _read_vertex_ids(graph_table.vertex_ids, settings.src_prefix)
    attributes = convert_records([values for _, _, values in edges.edges(data=True)])
    names = [f"edge.{name}" if name in ("src", "dst") else name for name in attributes.names]
    frame = Frame(
        ["src", "dst", *names],
        [*graph_table.table.columns, *attributes.columns],
        has_optional_weights=True,
    )
    mapping = settings.model_copy(update={"src": "src", "dst": "dst"})
    indexes = find_columns(frame.names, mapping, LOCATION) if len(frame) else {"src": 0, "dst": 1}
    description = _validate_and_describe_columns(
        frame, ColumnUsage(frame.names, indexes, mapping), op
    )
    batches, restorer = decode_frame(
        frame, indexes, mapping, graph, op, partial(_describe_edge, frame)
    )
    if pa.types.is_string(graph_table.vertex_ids.type) and not settings.src_prefix:
        restorer.add_values(vertex_ids, list(edges))
    description = f"a networkx {type(edges).__name__} with {description}"
    return EdgeInput(batches, graph_table.directed, vertex_ids, restorer.restore_ids, description)


def _read_vertex_ids(vertices: pa.Array, prefix: str) -> list[str]:
    """Validate every vertex, because the edge rules do not see an isolated one."""
    values, errors = vertices.to_pylist(), RowErrors()
    vertex_ids = read_ids(values, "its id", prefix, errors)
    if errors:
        raise UsageError(f"node {format_value(values[min(errors)])}: {errors[min(errors)]}")
    return vertex_ids


def _describe_edge(frame: Frame, row: int) -> str:
    src, dst = (format_value(column[row].as_py()) for column in frame.columns[:2])
    return f"row {row}, the edge from {src} to {dst}"
