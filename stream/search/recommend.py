"""Top-k recommendations: every vertex is scored in a small graph, and a shortlist in a large one.

A score is a base score plus a dot product, so the shortlist has the vertices that rank highest in
either term, and those that rank fairly high in both. It also has the few whose base score depends
on the request: the endpoints of its paths, and the most recently active vertices.
"""

import threading
import time
from collections.abc import Iterable
from functools import partial

import numpy as np

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.ranker.features import NO_SOURCE
from ripplewalk.engine.ranker.query import (
    NO_ROWS,
    Query,
    RankerView,
    get_unit_vectors,
    select_ranking_model,
)
from ripplewalk.engine.runtime.arrays import sort_unique_rows
from ripplewalk.engine.runtime.throttle import Throttle
from ripplewalk.engine.vectors.views import VectorView
from ripplewalk.stream.search.nearest import NearestNeighbourSearch, SearchResult
from ripplewalk.stream.search.top_k import select_top_k

_POPULAR_COUNT = 384  # the number of shortlist rows selected by base score
_SIMILAR_COUNT = 300  # the number of shortlist rows selected by vector similarity
_POPULAR_POOL_SIZE = 8192  # the top rows by base score, which get a separate similarity search
_SORT_CPU_FRACTION = 0.02  # the fraction of one core that popularity sorts may use
_MIN_SORT_INTERVAL = 1.0  # the minimum interval between popularity sorts, in seconds
_CHUNK_ROWS = 1 << 14


class Recommender:
    def __init__(
        self, vectors: VectorView, ranker: RankerView, nearest: NearestNeighbourSearch
    ) -> None:
        self._vectors, self._ranker, self._nearest = vectors, ranker, nearest
        self._get_unit_vectors = partial(get_unit_vectors, vectors)
        self._rows_by_popularity = NO_ROWS
        self._sorted_clock = self._next_sort_at = 0.0
        self._sort_lock = threading.Lock()

    def build_query(self, source: int | None, recent: np.ndarray) -> Query:
        return Query(
            self._ranker, self._get_unit_vectors, NO_SOURCE if source is None else source, recent
        )

    def find_top_k(
        self,
        query: Query,
        k: int,
        prefix: str,
        excluded_rows: np.ndarray,
        candidate_rows: np.ndarray | None = None,
        exact: bool = False,
    ) -> SearchResult:
        row_count = self._vectors.ids.row_count
        allowed = self._nearest.build_allowed_mask(prefix, excluded_rows, row_count)
        batches: Iterable[np.ndarray]
        if candidate_rows is not None:
            batches, exact = [np.unique(candidate_rows[allowed[candidate_rows]])], True
        elif (
            exact
            or self._nearest.error_message
            or np.count_nonzero(allowed) < self._nearest.exact_below
        ):
            batches, exact = self._nearest.iter_row_batches(allowed), True
        else:
            batches = [self._build_shortlist(query, k, allowed)]
        batches = (rows[self._ranker.has_edges(rows)] for rows in batches)
        return SearchResult(
            *select_top_k(
                ((rows, query.score_view_rows(self._vectors, rows)) for rows in batches), k
            ),
            exact,
        )

    def _build_shortlist(self, query: Query, k: int, allowed: np.ndarray) -> np.ndarray:
        popular = np.concatenate([NO_ROWS, *self._iter_popular_rows(_POPULAR_POOL_SIZE, allowed)])
        shortlists = [query.path_ends, self._ranker.activity.recent_links.ravel()]
        shortlists.append(popular[: max(_POPULAR_COUNT, 4 * k)])
        if query.vector.any():
            model, count = select_ranking_model(self._vectors.widths), max(_SIMILAR_COUNT, 4 * k)
            shortlists.append(
                self._nearest.build_shortlist(model, query.vector, count, popular, allowed)
            )
        rows = sort_unique_rows(np.concatenate(shortlists))
        rows = rows[rows < len(allowed)]
        return rows[allowed[rows]]

    def _iter_popular_rows(self, count: int, allowed: np.ndarray) -> Iterable[np.ndarray]:
        order = self._get_popularity_order()
        for start in range(0, len(order), _CHUNK_ROWS):
            rows = order[start : start + _CHUNK_ROWS]
            rows = rows[rows < len(allowed)]
            yield (rows := rows[allowed[rows]][:count])
            if (count := count - len(rows)) == 0:
                return

    def _get_popularity_order(self) -> np.ndarray:
        """Return the cached order, and start a background sort if one is due. Sort synchronously
        only if the event count has grown by 25% since the last sort, as on the first call."""
        clock = self._ranker.activity.clock[0]
        with self._sort_lock:
            if clock > 1.25 * self._sorted_clock:
                self._sort_by_popularity()
            elif clock != self._sorted_clock and time.monotonic() >= self._next_sort_at:
                self._next_sort_at = np.inf
                threading.Thread(target=self._refresh_order, name="popularity", daemon=True).start()
        return self._rows_by_popularity

    def _refresh_order(self) -> None:
        try:
            self._sort_by_popularity()
        except ShardUnavailableError:  # keep the previous order, and let the next request retry
            self._next_sort_at = 0.0

    def _sort_by_popularity(self) -> None:
        throttle, query = Throttle(_SORT_CPU_FRACTION), Query(self._ranker, self._get_unit_vectors)
        has_edges = self._ranker.has_edges(slice(self._vectors.ids.row_count))
        rows = np.flatnonzero(has_edges).astype(np.int32)
        chunks = np.array_split(rows, len(rows) // _CHUNK_ROWS + 1)
        order = np.argsort(-np.concatenate([query.compute_base_scores(chunk) for chunk in chunks]))
        self._rows_by_popularity, self._sorted_clock = rows[order], query.clock
        self._next_sort_at = time.monotonic() + max(
            throttle.compute_sleep_seconds(), _MIN_SORT_INTERVAL
        )
