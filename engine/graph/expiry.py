"""Finds the edges whose last event is older than the expiry window."""

import heapq
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.graph.ids import IdTable

_BLOCK_ROWS = 256
_EDGES_PER_STEP = 2048
_LARGE_BLOCK = 8192  # the sum of degrees above which a block gets a candidate heap
_SCANNED_PER_CANDIDATE = 64


class _CandidateHeap(NamedTuple):
    """The oldest edges of a large block, so that each can expire without a scan of the block.

    Every edge older than the block's time threshold has an entry. An entry may be stale: its edge
    may have been removed or updated since.
    """

    heap: list[tuple[float, int, int]]  # time, src and dst
    max_entries: int  # the heap size above which rescanning the block is cheaper


class ExpiryIndex:
    """Finds the edges that are older than the window. An edge that has no time never expires."""

    def __init__(self, graph: Graph, ids: IdTable, window: float) -> None:
        self.window = window
        self._graph, self._ids = graph, ids
        # For each block of rows, a lower bound on the times of its edges.
        self._min_times = np.full(len(ids.generations) // _BLOCK_ROWS + 1, np.inf)
        self._candidate_heaps: dict[int, _CandidateHeap] = {}
        self._thresholds = np.full(len(self._min_times), -np.inf)  # -inf if a block has no heap
        self._cursor = 0

    def invalidate_all_blocks(self) -> None:
        """Mark every block for a scan. Call after a load, which bypasses `record_changes`."""
        self._min_times[: -(-self._ids.row_count // _BLOCK_ROWS)] = -np.inf

    def record_changes(self, edges: np.ndarray) -> None:
        """Update the lower bounds and candidate heaps for the changed `edges`."""
        blocks = edges["src"] // _BLOCK_ROWS
        np.fmin.at(self._min_times, blocks, np.array(edges["time"]))
        candidates = edges[edges["time"] < self._thresholds[blocks]]
        for src, dst, edge_time in candidates[["src", "dst", "time"]].tolist():
            if candidate_heap := self._candidate_heaps.get(block := src // _BLOCK_ROWS):
                heapq.heappush(candidate_heap.heap, (edge_time, src, dst))
                if len(candidate_heap.heap) > candidate_heap.max_entries:
                    self._drop_candidate_heap(block)

    def find_expired_edges(self, now: float) -> np.ndarray | None:
        """Return one block's expired edges for the caller to remove, or None if no block is due."""
        cutoff = now - self.window
        blocks = np.flatnonzero(self._min_times[: self._ids.row_count // _BLOCK_ROWS + 1] < cutoff)
        if not len(blocks):
            return None
        # Blocks are selected round-robin, so a block that is always due cannot starve the others.
        block = int(blocks[np.searchsorted(blocks, self._cursor) % len(blocks)])
        self._cursor = block + 1
        search = self._pop_candidates if cutoff <= self._thresholds[block] else self._scan_block
        return search(block, cutoff)

    def _pop_candidates(self, block: int, cutoff: float) -> np.ndarray:
        heap, pairs = self._candidate_heaps[block].heap, []
        while heap and heap[0][0] < cutoff:
            pairs.append(heapq.heappop(heap)[1:])
        self._min_times[block] = heap[0][0] if heap else self._thresholds[block]
        edges = self._graph.find_edges(*np.reshape(pairs, (-1, 2)).T)
        return edges[edges["time"] < cutoff]

    def _scan_block(self, block: int, cutoff: float) -> np.ndarray:
        graph, start = self._graph, block * _BLOCK_ROWS
        stop = min(start + _BLOCK_ROWS, self._ids.row_count)
        edges = graph.get_edges_in_range(start, stop)
        # Collecting at least 1/16 of the edges per scan avoids quadratic time on high-degree rows.
        expired = np.flatnonzero(edges["time"] < cutoff)[: max(_EDGES_PER_STEP, len(edges) // 16)]
        times = np.array(edges["time"])
        times[expired] = np.nan
        self._min_times[block] = np.fmin.reduce(times, initial=np.inf)
        self._drop_candidate_heap(block)
        # A scan reads every neighbour, including those whose edge belongs to another block.
        scanned_count = int(graph.get_degrees(np.arange(start, stop)).sum())
        if scanned_count > _LARGE_BLOCK and self._min_times[block] >= cutoff:
            self._build_candidate_heap(block, edges, times, scanned_count // _SCANNED_PER_CANDIDATE)
        return edges[expired]

    def _build_candidate_heap(
        self, block: int, edges: np.ndarray, times: np.ndarray, count: int
    ) -> None:
        """Build a heap of up to `count` of a block's oldest edges, excluding NaN `times`."""
        valid_times = times[~np.isnan(times)]
        threshold = np.partition(valid_times, count)[count] if count < len(valid_times) else np.inf
        heap = sorted(edges[times < threshold][["time", "src", "dst"]].tolist())
        self._candidate_heaps[block], self._thresholds[block] = (
            _CandidateHeap(heap, 2 * count),
            threshold,
        )

    def _drop_candidate_heap(self, block: int) -> None:
        self._candidate_heaps.pop(block, None)
        self._thresholds[block] = -np.inf
