"""Converts networkx graphs and SciPy sparse matrices to edge tables."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.values import format_value

ROW_PREFIX, COLUMN_PREFIX = "row:", "column:"


@dataclass(frozen=True)
class GraphTable:
    """The edges of a graph. Its ids are integers or strings, and may be dictionary-encoded."""

    table: pa.Table  # src, dst, and optionally weight and time
    directed: bool | None  # None if the input implies neither
    vertex_ids: pa.Array | None  # every vertex in input order, including isolated ones


def convert_networkx_graph(graph: Any) -> GraphTable:
    """Return the src and dst of each edge, in the order of `graph.edges()`."""
    vertex_ids = _convert_nodes(list(graph))
    node_indexes = {node: index for index, node in enumerate(graph)}
    indexes = np.fromiter((node_indexes[node] for edge in graph.edges() for node in edge), np.int64)
    table = pa.table({"src": vertex_ids.take(indexes[::2]), "dst": vertex_ids.take(indexes[1::2])})
    return GraphTable(table, graph.is_directed(), vertex_ids)


def convert_sparse_matrix(
    matrix: Any, directed: bool | None = None, *, has_prefixes: bool = False
) -> GraphTable:
    """Return one row per nonzero entry, or per entry of the upper triangle if `matrix` is
    symmetric and `directed` is not True.

    A rectangular matrix is bipartite, with ids such as row:0 and column:0. `has_prefixes` states
    that the caller adds different prefixes to src and dst. Any matrix is then bipartite, its ids
    are plain indexes, and `vertex_ids` lists the row indexes and then the column indexes.
    """
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise UsageError(
            "a sparse matrix must have two dimensions and real values, and this one has shape "
            f"{matrix.shape} and dtype {matrix.dtype}"
        )
    # The cast precedes the sum, which would overflow a small integer dtype. It copies `matrix`.
    entries = matrix.tocoo()
    matrix = type(entries)((entries.data.astype(np.float64), entries.coords), entries.shape).tocsr()
    matrix.eliminate_zeros()
    row_count, column_count = matrix.shape
    is_bipartite = has_prefixes or row_count != column_count
    is_symmetric = not (is_bipartite or directed or (matrix != matrix.T).nnz)
    entries = matrix.tocoo()
    selection = entries.row <= entries.col if is_symmetric else slice(None)
    src, dst = (pa.array(indexes[selection], pa.int64()) for indexes in entries.coords)
    row_ids, column_ids = pa.array(np.arange(row_count)), pa.array(np.arange(column_count))
    if is_bipartite and not has_prefixes:
        row_ids = pa.array([f"{ROW_PREFIX}{index}" for index in range(row_count)], pa.string())
        column_ids = pa.array(
            [f"{COLUMN_PREFIX}{index}" for index in range(column_count)], pa.string()
        )
        src = pa.DictionaryArray.from_arrays(src, row_ids)
        dst = pa.DictionaryArray.from_arrays(dst, column_ids)
    table = pa.table({"src": src, "dst": dst, "weight": entries.data[selection]})
    if is_bipartite:
        return GraphTable(table, directed, pa.concat_arrays([row_ids, column_ids]))
    return GraphTable(table, not is_symmetric if directed is None else directed, row_ids)


def _convert_nodes(nodes: list[Any]) -> pa.Array:
    """Return int64 ids if every node is such an integer, and otherwise each node's text."""
    if all(
        isinstance(node, int | np.integer) and type(node) is not bool and abs(int(node)) < 2**63
        for node in nodes
    ):
        return pa.array(map(int, nodes), pa.int64())
    nodes_by_id: dict[str, Any] = {}
    for node in nodes:
        vertex_id = str(int(node) if isinstance(node, float) and node.is_integer() else node)
        if vertex_id in nodes_by_id:
            raise UsageError(
                f"the nodes {format_value(nodes_by_id[vertex_id])} and {format_value(node)} "
                f"would both have the id {format_value(vertex_id)}. Relabel one of them."
            )
        nodes_by_id[vertex_id] = node
    return pa.array(list(nodes_by_id), pa.string())
