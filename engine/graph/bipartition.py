"""Finds the two sides of a bipartite graph, such as users and items, from its edges alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.jit import inlined, kernel


class Bipartition(NamedTuple):
    root: np.ndarray  # for each row, the lowest row of its component
    # Whether a row is on the opposite side from its root. The root was allocated first, so it was
    # a source, and these rows are the targets.
    opposite: np.ndarray


def find_bipartition(
    edges: Iterable[np.ndarray], row_count: int, max_conflicts: float = math.inf
) -> Bipartition | None:
    """Two-colour the graph. Return None if more than `max_conflicts` edges lie within a side."""
    parents, opposite, conflicts = (
        np.arange(row_count, dtype=np.int32),
        np.zeros(row_count, np.bool_),
        0,
    )
    for chunk in edges:
        conflicts += _union_edges(parents, opposite, chunk["src"].copy(), chunk["dst"].copy())
        if conflicts > max_conflicts:
            return None
    while (parents != parents[parents]).any():
        opposite, parents = opposite ^ opposite[parents], parents[parents]
    return Bipartition(parents, opposite)


@inlined
def _find_root(parents: np.ndarray, opposite: np.ndarray, row: int) -> tuple[int, bool]:
    """Find a row's root, and whether the two are on opposite sides, with path halving."""
    differs = False
    while parents[row] != row:
        parent = parents[row]
        opposite[row] ^= opposite[parent]
        parents[row] = parents[parent]
        differs ^= opposite[row]
        row = parents[row]
    return row, differs


@kernel
def _union_edges(
    parents: np.ndarray, opposite: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> int:
    """Put each edge's endpoints on opposite sides by union-find. Return the conflict count."""
    conflicts = 0
    for index in range(len(src)):
        src_root, src_differs = _find_root(parents, opposite, src[index])
        dst_root, dst_differs = _find_root(parents, opposite, dst[index])
        if src_root == dst_root:
            conflicts += src_differs == dst_differs and src[index] != dst[index]
        else:
            parents[max(src_root, dst_root)] = min(src_root, dst_root)
            opposite[max(src_root, dst_root)] = src_differs == dst_differs
    return conflicts
