"""PageRank of the unweighted graph, updated incrementally by local pushes.

Each vertex records the rank that it last pushed along each out-link, and the sum that it receives,
so a new or removed link corrects one sum exactly. A vertex pushes again only when its rank per
link has drifted by more than _DRIFT, which is rare for a hub.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.adjacency import get_entries
from ripplewalk.engine.graph.graph import Adjacency
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import kernel

DAMPING = 0.85
_DRIFT = 0.01
_QUEUED, _CHANGED = 1, 2


class _Flows(NamedTuple):
    pushed: np.ndarray  # the rank last pushed along each of a row's out-links
    received: np.ndarray
    flags: np.ndarray
    queue: np.ndarray  # a ring buffer of the rows to check for drift
    changed: np.ndarray  # the rows whose rank may have changed


@kernel
def _push_ranks(
    flows: _Flows, graph: Adjacency, rows: np.ndarray, links: np.ndarray, row_count: int
) -> int:
    lists = graph.lists
    for link in links:
        flows.received[link[1]] += link[2] * flows.pushed[link[0]]
        if not graph.directed:
            flows.received[link[0]] += link[2] * flows.pushed[link[1]]
    for index, row in enumerate(rows):
        flows.queue[index] = flows.changed[index] = row
        flows.flags[row] = _QUEUED | _CHANGED
    first, last, changed_count = 0, len(rows), len(rows)
    while first < last:
        row = flows.queue[first % row_count]
        first += 1
        flows.flags[row] = _CHANGED
        neighbours = get_entries(lists, row << graph.directed)[0]
        rank_per_link = (1 - DAMPING + DAMPING * flows.received[row]) / max(len(neighbours), 1)
        change = rank_per_link - flows.pushed[row]
        if abs(change) <= _DRIFT * rank_per_link:
            continue
        flows.pushed[row] = rank_per_link
        for neighbour in neighbours:
            flows.received[neighbour] += change
            if not flows.flags[neighbour]:
                flows.changed[changed_count] = neighbour
                changed_count += 1
            if not flows.flags[neighbour] & _QUEUED:
                flows.queue[last % row_count] = neighbour
                last += 1
            flows.flags[neighbour] = _QUEUED | _CHANGED
    for row in flows.changed[:changed_count]:
        flows.flags[row] = 0
    return changed_count


class PageRank:
    def __init__(self, graph: Adjacency, capacity: int) -> None:
        dtypes = np.float64, np.float64, np.uint8, np.int32, np.int32
        self._graph, self._flows = (
            graph,
            _Flows(*(reserve_array(capacity, dtype) for dtype in dtypes)),
        )
        self._row_count = 1

    def update_ranks(self, rows: np.ndarray, links: np.ndarray) -> np.ndarray:
        """Update ranks from the distinct `rows` whose edges changed, and from `links`: (src, dst,
        1 or -1) for each added or removed link. Return the rows whose rank changed."""
        self._row_count = max(self._row_count, int(rows.max(initial=0)) + 1)
        flows = self._flows
        return flows.changed[: _push_ranks(flows, self._graph, rows, links, self._row_count)].copy()

    def get_ranks(self, rows: np.ndarray) -> np.ndarray:
        """Return the ranks of `rows`. They are not normalized to sum to 1."""
        return 1 - DAMPING + DAMPING * self._flows.received[rows]
