"""Estimates the arrival order of edges whose input order is missing or not chronological.

The ranker trains on event order. A format 1 state does not store that order, and a file sorted by
vertex is not chronological. In both cases the edges are replayed from the graph instead.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import msgspec
import numpy as np

from ripplewalk.engine.graph.bipartition import find_bipartition
from ripplewalk.engine.ranker.activity import DEGREE, LINK, NEW, TARGET_COUNTER

# Each call yields every edge of a graph as EDGE records, always in the same order.
EdgeReader = Callable[[], Iterable[np.ndarray]]

_SORT_CHUNK_EDGES = 1 << 21  # edges sorted per chunk, which bounds memory use
_MIN_CHECKED_EDGES = 1000  # minimum number of new edges for the order check


class OrderCheck(msgspec.Struct):
    """Collects statistics on a backlog to detect that its edges are not in arrival order.

    It is stored with the ranker, because the process may restart before the backlog ends.
    """

    new: int = 0  # number of new edges
    timed: int = 0  # number of events with a timestamp
    late: int = 0  # events behind the maximum timestamp by over 5% of the time range so far
    earliest: float = np.inf
    latest: float = -np.inf
    # Per endpoint: the number of runs of new edges with the same row, and the last run's row.
    runs: dict[str, int] = msgspec.field(default_factory=lambda: {"src": 0, "dst": 0})
    last: dict[str, int] = msgspec.field(default_factory=lambda: {"src": -1, "dst": -1})

    def observe_links(self, links: np.ndarray, times: np.ndarray) -> None:
        if len(times := times[~np.isnan(times)]):
            self.earliest = min(self.earliest, float(times.min()))
            latest = np.maximum(np.maximum.accumulate(times), self.latest)
            self.late += int(np.count_nonzero(latest - times > (latest - self.earliest) / 20))
            self.timed, self.latest = self.timed + len(times), float(latest[-1])
        if (is_new := links["kind"] == NEW).any():
            self.new += int(np.count_nonzero(is_new))
            for endpoint in self.runs:
                rows = links[endpoint][is_new]
                self.runs[endpoint] += int(
                    np.count_nonzero(np.diff(rows, prepend=self.last[endpoint]))
                )
                self.last[endpoint] = int(rows[-1])

    def is_out_of_order(self, records: np.ndarray, edge_count: int) -> bool:
        if self.new < max(_MIN_CHECKED_EDGES, edge_count / 2):
            return False
        if self.timed > self.new / 2 and self.latest > self.earliest:
            return self.late > self.timed / 4
        as_target, degree = records["counts"][:, TARGET_COUNTER], records["counts"][:, DEGREE]
        vertex_counts = {
            "src": np.count_nonzero(degree > as_target),
            "dst": np.count_nonzero(as_target),
        }
        # If the input is sorted by one endpoint, each vertex's edges form a single run.
        return any(
            runs < min(1.05 * vertex_counts[endpoint], self.new / 1.5)
            for endpoint, runs in self.runs.items()
        )


def iter_links_by_arrival(
    edges: EdgeReader, edge_count: int, row_count: int, directed: bool
) -> Iterator[np.ndarray]:
    """Yield LINK records for `edge_count` edges among `row_count` rows, in estimated arrival order.
    Timestamps determine the order if most edges have one."""
    rng, stride = np.random.default_rng(0), edge_count // 100_000 + 1
    sample = np.concatenate([chunk[::stride].copy() for chunk in edges()] or [np.empty(0)])
    if not len(sample):
        return
    times = sample["time"][~np.isnan(sample["time"])]
    earliest = times.min() if len(times) > len(sample) / 2 else None
    quantiles = np.linspace(0, 1, -(-edge_count // _SORT_CHUNK_EDGES) + 1)[1:-1]
    bounds = [
        -np.inf,
        *np.quantile(_estimate_arrival_times(sample, earliest, row_count, rng), quantiles),
        np.inf,
    ]
    sides = (
        None if directed else find_bipartition(edges(), row_count, max_conflicts=edge_count / 100)
    )
    for low, high in pairwise(bounds):
        link_chunks, keys, arrival_rng = [], [], np.random.default_rng(1)
        for chunk in edges():
            arrivals = _estimate_arrival_times(chunk, earliest, row_count, arrival_rng)
            in_range = (low <= arrivals) & (arrivals < high) & (chunk["src"] != chunk["dst"])
            src, dst = chunk["src"][in_range], chunk["dst"][in_range]
            links = np.zeros(len(src), LINK)
            links["src"], links["dst"], links["kind"] = src, dst, NEW
            if not directed:
                is_reversed = rng.random(len(src)) < 0.5 if sides is None else sides.opposite[src]
                links["src"][is_reversed], links["dst"][is_reversed] = (
                    dst[is_reversed],
                    src[is_reversed],
                )
            link_chunks.append(links)
            keys.append(arrivals[in_range])
        yield np.concatenate(link_chunks)[np.argsort(np.concatenate(keys))]


def _estimate_arrival_times(
    edges: np.ndarray, earliest: float | None, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    jitter = rng.random(len(edges))
    if earliest is not None:
        return np.fmax(edges["time"] - earliest, 0) + jitter / 1000  # ties are broken at random
    # Rows are allocated in arrival order, so an edge arrived after its higher-numbered endpoint.
    endpoint_arrival = np.maximum(edges["src"], edges["dst"]) / row_count
    return endpoint_arrival + (1 - endpoint_arrival) * jitter
