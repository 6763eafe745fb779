"""Nearest-neighbour search: exact in a small graph, and through an index in a large one."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ripplewalk.engine.runtime.throttle import Throttle
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.engine.vectors.views import VectorView, is_candidate
from ripplewalk.stream.search.prefixes import PrefixMaskCache
from ripplewalk.stream.search.top_k import is_in_first_half, select_top_k

if TYPE_CHECKING:
    from ripplewalk.stream.search.index import CodeIndex

log = logging.getLogger(__name__)

MIN_CANDIDATES = 512
MAX_CANDIDATES = 16_384
# Up to this number of excluded rows, filtering the candidates is faster than building a mask.
MAX_UNMASKED_EXCLUSIONS = 64
SCAN_INTERVAL_SECONDS = 0.5  # minimum interval between scans for changed rows


class SearchResult(NamedTuple):
    rows: np.ndarray
    scores: np.ndarray
    exact: bool


class NearestNeighbourSearch:
    """Builds a model's index at its first large query, and updates it on a background thread."""

    def __init__(self, vectors: VectorView, exact_below: int, index_share: float) -> None:
        self._vectors, self.exact_below, self._index_share = vectors, exact_below, index_share
        self._prefixes = PrefixMaskCache(vectors.ids)
        self._indexes: dict[str, CodeIndex] = {}
        self._build_lock = threading.Lock()
        self._closed = threading.Event()
        # The thread is created lazily: an unstarted Thread's reference cycle retains the vectors.
        self._update_thread: threading.Thread | None = None
        self._problem: str | None = None

    @property
    def error_message(self) -> str | None:
        """The index's error message, if any. While it is not None, every search is exact."""
        return self._problem

    def find_nearest_rows(
        self,
        model: str,
        query: np.ndarray,
        k: int,
        *,
        prefix: str = "",
        excluded_rows: np.ndarray | None = None,
        exact: bool = False,
    ) -> SearchResult:
        row_count, exact = self._vectors.ids.row_count, exact or self.error_message is not None
        excluded_rows = np.empty(0, np.int32) if excluded_rows is None else excluded_rows
        index_threshold, allowed = self.exact_below, None
        if (
            exact
            or prefix
            or len(excluded_rows) > MAX_UNMASKED_EXCLUSIONS
            or row_count - len(excluded_rows) < index_threshold
        ):
            allowed = self.build_allowed_mask(prefix, excluded_rows, row_count)
            if exact or np.count_nonzero(allowed) < index_threshold:
                return SearchResult(
                    *self._rank_rows(model, query, self.iter_row_batches(allowed), k), True
                )
            excluded_rows = excluded_rows[:0]
        return SearchResult(
            *self.search_index(model, query, k, excluded_rows, allowed), exact=False
        )

    def search_index(
        self,
        model: str,
        query: np.ndarray,
        k: int,
        excluded_rows: np.ndarray,
        allowed: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the top `k` rows among the index's candidates, and their cosines."""
        index = self.get_index(model)
        count = max(MIN_CANDIDATES, 8 * k)
        while True:
            rows = index.find_candidates(query, k + len(excluded_rows), count, allowed)
            top_rows, cosines = self._rank_rows(
                model, query, [rows[~np.isin(rows, excluded_rows)]], k
            )
            has_converged = len(top_rows) == k and is_in_first_half(
                top_rows, rows, count > MIN_CANDIDATES
            )
            if has_converged or len(rows) < count or count >= MAX_CANDIDATES:
                return top_rows, cosines
            count = min(4 * count, MAX_CANDIDATES)

    def build_shortlist(
        self,
        model: str,
        query: np.ndarray,
        count: int,
        subset_rows: np.ndarray,
        allowed: np.ndarray,
    ) -> np.ndarray:
        """Return the approximate top `count` of `subset_rows` and of the `allowed` rows."""
        index = self.get_index(model)
        shortlists = (
            index.find_nearest_in_subset(query, subset_rows, count),
            index.find_candidates(query, 0, count, allowed),
        )
        return np.concatenate(shortlists)

    def build_allowed_mask(
        self, prefix: str, excluded_rows: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Return a mask of the rows that match `prefix` and are not excluded."""
        allowed = self._prefixes.get_mask(prefix, row_count) if prefix else np.ones(row_count, bool)
        allowed[excluded_rows[excluded_rows < row_count]] = False
        return allowed

    def iter_row_batches(self, allowed: np.ndarray) -> Iterable[np.ndarray]:
        """Yield the rows set in `allowed`, in the batches that an exact search scores."""
        yield np.flatnonzero(allowed).astype(np.int32)

    def close(self) -> None:
        self._closed.set()
        if self._update_thread:
            self._update_thread.join()

    def _rank_rows(
        self, model: str, query: np.ndarray, batches: Iterable[np.ndarray], k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        view, query = self._vectors, l2_normalize(query).astype(np.float32)
        batches = (rows[is_candidate(view, rows)] for rows in batches)
        top_rows, cosines = select_top_k(
            ((rows, view.compute_dot_products(model, rows, query)) for rows in batches), k
        )
        return top_rows, cosines.clip(-1, 1)

    def get_index(self, model: str) -> CodeIndex:
        if model not in self._indexes:
            # Imported here so that a process with a small graph never loads faiss.
            from ripplewalk.stream.search.index import CodeIndex

            with self._build_lock:
                if model not in self._indexes:
                    self._indexes[model] = CodeIndex(self._vectors, model)
                if self._update_thread is None:
                    thread = threading.Thread(
                        target=self._run_index_updates, name="index", daemon=True
                    )
                    thread.start()
                    self._update_thread = thread
        return self._indexes[model]

    def _run_index_updates(self) -> None:
        throttle = Throttle(self._index_share)
        pause = next_scan_at = 0.0
        try:
            while not self._closed.wait(pause):
                indexes = list(self._indexes.values())
                scan_pause = 0.0
                if time.monotonic() >= next_scan_at:
                    for index in indexes:
                        index.mark_stale_blocks()
                    scan_pause = throttle.compute_sleep_seconds()
                    # The scan reads every row, so it is limited to half of `index_share`.
                    next_scan_at = time.monotonic() + max(SCAN_INTERVAL_SECONDS, 2 * scan_pause)
                updated_count = sum(index.encode_stale_blocks() for index in indexes)
                pause = max(
                    scan_pause + throttle.compute_sleep_seconds(),
                    0 if updated_count else SCAN_INTERVAL_SECONDS,
                )
        except Exception as error:
            log.exception("index update failed; falling back to exact search, which is slower")
            self._problem = f"the nearest-neighbour index failed: {error!r}"
