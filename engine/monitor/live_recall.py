"""Live recall@20 on new edges, for the ranker and for a popularity baseline."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from ripplewalk.engine.events import ADD, Events
from ripplewalk.engine.ranker.activity import TARGET_COUNTER, compute_decayed_counts
from ripplewalk.engine.ranker.query import Query, RankerView, get_unit_vectors
from ripplewalk.engine.vectors.views import GraphView

TOP_K = 20
_WINDOW_SIZE, _MIN_EVALUATED = (
    2048,
    50,
)  # maximum and minimum number of edges in the recall estimate
_MAX_BATCH_EVENTS = 1024  # later events of a batch would be predicted from stale state
_CHUNK_ROWS = 8192
_MAX_BUDGET_SECONDS = 0.01  # maximum accumulated time budget


def compute_hit_probability(higher_count: np.ndarray, tie_count: np.ndarray) -> np.ndarray:
    """Return the probability that the target ranks within `TOP_K`, with ties broken at random.
    `higher_count` counts higher scores; `tie_count` counts equal scores, including the target's."""
    return ((TOP_K - higher_count) / tie_count).clip(0, 1)


class LiveRecall:
    """Ranks a sample of new edges' targets among all vertices, before the edges are applied.

    On a large graph one ranking spans many calls. `time_fraction` is the maximum fraction of wall
    time spent on ranking.
    """

    def __init__(self, view: GraphView, ranker: RankerView, time_fraction: float = 0.02) -> None:
        self._view, self._ranker, self._time_fraction = view, ranker, time_fraction
        self._rng = np.random.default_rng(0)
        self._budget_seconds, self._budget_updated_at = _MAX_BUDGET_SECONDS, time.monotonic()
        self._pending_ranking: Iterator[None] | None = None
        # Per evaluated edge: the ranker's hit probability, then popularity's at each half-life.
        self._results: deque[np.ndarray] = deque(maxlen=_WINDOW_SIZE)
        self._values: dict[str, float] = {}
        self._sums = np.zeros(TARGET_COUNTER + 2)

    def observe_events(self, events: Events) -> None:
        """Evaluate a sample of the new edges in `events`. Call before `Engine.apply_events`."""
        if not self.resume_ranking():
            return
        start_time, events = time.monotonic(), events[:_MAX_BATCH_EVENTS]
        src, dst = self._view.ids.get_rows(events.src), self._view.ids.get_rows(events.dst)
        is_known = (events.op == ADD) & (src >= 0) & (dst >= 0) & (src != dst)
        src, dst = src[is_known], dst[is_known]
        is_new = self._view.get_weights(src, dst) + self._view.get_weights(dst, src) == 0
        is_new &= (self._view.trained_at[src] > 0) & self._ranker.has_edges(dst)
        pairs = self._rng.permutation(
            np.unique(np.stack((src[is_new], dst[is_new]), axis=1), axis=0)
        )
        self._budget_seconds -= time.monotonic() - start_time
        for source, target in pairs.tolist():
            self._pending_ranking = self._rank_target(source, target)
            # The first step computes the query and the target's score before the edge is applied.
            self._run_ranking_step()
            if not self.resume_ranking():
                break

    def resume_ranking(self) -> bool:
        """Resume the pending ranking, if any. Return whether time budget remains for another."""
        previous_time, self._budget_updated_at = self._budget_updated_at, time.monotonic()
        self._budget_seconds = min(
            self._budget_seconds + self._time_fraction * (self._budget_updated_at - previous_time),
            _MAX_BUDGET_SECONDS,
        )
        while self._pending_ranking and self._budget_seconds > 0:
            self._run_ranking_step()
        return self._budget_seconds > 0

    def get_recall_by_method(self) -> dict[str, float]:
        """Return recall by method; empty below `_MIN_EVALUATED` evaluated edges. Thread-safe."""
        return self._values

    def _run_ranking_step(self) -> None:
        start_time = time.monotonic()
        if self._pending_ranking and next(self._pending_ranking, True):
            self._pending_ranking = None
        self._budget_seconds -= time.monotonic() - start_time

    def _rank_target(self, source: int, target: int) -> Iterator[None]:
        view, ranker, row_count = self._view, self._ranker, self._view.ids.row_count
        query = Query(ranker, partial(get_unit_vectors, view), source)
        allowed = np.ones(row_count, np.bool_)
        allowed[[source, target]] = allowed[view.get_neighbours(source)] = False
        higher_count, tie_count = np.zeros(len(self._sums)), np.ones(len(self._sums))

        def score_rows(rows: np.ndarray) -> np.ndarray:
            counts = compute_decayed_counts(ranker.activity.records[rows], query.clock)[
                :, : TARGET_COUNTER + 1
            ]
            ranker_scores = (
                query.score_view_rows(view, rows)
                if higher_count[0] < TOP_K
                else np.zeros(len(rows))
            )
            return np.column_stack((ranker_scores, counts))

        target_scores = score_rows(np.array([target]))
        for start in range(0, row_count, _CHUNK_ROWS):
            if start:
                yield
            rows = start + np.flatnonzero(allowed[start : start + _CHUNK_ROWS])
            candidate_scores = score_rows(rows[ranker.has_edges(rows)])
            higher_count += (candidate_scores > target_scores).sum(axis=0)
            tie_count += (candidate_scores == target_scores).sum(axis=0)
            if (higher_count >= TOP_K).all():
                break
        self._record_result(compute_hit_probability(higher_count, tie_count))

    def _record_result(self, result: np.ndarray) -> None:
        self._sums += result - (self._results[0] if len(self._results) == _WINDOW_SIZE else 0)
        self._results.append(result)
        if len(self._results) >= _MIN_EVALUATED:
            recall = (self._sums / len(self._results)).clip(0, 1)
            self._values = {"ranker": float(recall[0]), "popularity": float(recall[1:].max())}
