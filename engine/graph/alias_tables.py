"""Alias tables (Walker's method), which make a weighted draw from a list take constant time.

They are only a cache. A change to a list invalidates its table, and draws use its sum tree until
all tables are rebuilt. A large graph has no tables, because they would take 16 bytes per edge.
"""

import numpy as np

from ripplewalk.engine.graph.adjacency import NeighbourLists, get_entries, get_list_weight
from ripplewalk.engine.runtime.jit import inlined, kernel

# Tables are rebuilt once the work since the last build far exceeds the cost of a build. These are
# the cell budgets added per changed edge and per training round.
_CELLS_PER_CHANGE, _CELLS_PER_ROUND = 16, 4096


@inlined
def _fill_table(cells: np.ndarray, weights: np.ndarray, total: float) -> None:
    """Fill the cell of each below-average weight from an above-average one, in a single pass."""
    count = len(cells)
    for position, cell in enumerate(cells):
        cell.threshold, cell.alias = weights[position] / total * count, position
    large, small, surplus = -1, -1, 0.0
    while surplus < 0 or small < count - 1:
        if surplus < 0 or large < 0:  # the large entry's remaining weight is now below average
            next_large = large + 1
            while next_large < count and weights[next_large] / total * count < 1:
                next_large += 1
            if next_large == count:  # the remaining surplus is only rounding error
                return
            if large >= 0:
                cells[large].threshold, cells[large].alias = 1 + surplus, next_large
            large, surplus = next_large, surplus + weights[next_large] / total * count - 1
            continue
        small += 1
        scaled_weight = weights[small] / total * count
        if scaled_weight < 1:
            cells[small].alias, surplus = large, surplus - (1 - scaled_weight)


@kernel
def _build_tables(lists: NeighbourLists, count: int) -> None:
    offset = 1
    for list_index in range(count):
        neighbours, weights, weights_differ = get_entries(lists, list_index)
        if weights_differ:
            cells = lists.alias_cells[offset : offset + len(neighbours)]
            _fill_table(cells, weights, get_list_weight(lists, list_index))
            lists.alias_offsets[list_index] = offset
            offset += len(cells)


class AliasTables:
    def __init__(self, lists: NeighbourLists, directed: int) -> None:
        self._lists, self._directed = lists, directed
        self._is_built = False
        self._cell_budget = 0  # cells that may be built; 0 while no table is stale

    def invalidate_tables(self, edges: np.ndarray) -> None:
        """Invalidate the tables at both endpoints of the changed `edges`."""
        self._cell_budget += _CELLS_PER_CHANGE * len(edges)
        if self._is_built:
            self._lists.alias_offsets[edges["src"] << self._directed] = 0
            self._lists.alias_offsets[(edges["dst"] << self._directed) + self._directed] = 0

    def rebuild_tables_if_due(self, row_count: int, edge_count: int) -> None:
        """Rebuild all tables if the graph is small enough and the budget covers the cost."""
        if not self._cell_budget or 2 * edge_count >= len(self._lists.alias_cells):
            return
        self._cell_budget += _CELLS_PER_ROUND
        if self._cell_budget >= row_count + 2 * edge_count:
            _build_tables(self._lists, row_count << self._directed)
            self._is_built, self._cell_budget = True, 0
