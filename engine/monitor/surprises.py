"""Scores each new edge between trained vertices before training, and keeps the lowest scores."""

import time
from typing import Any

import numpy as np

from ripplewalk.engine.execution.base import ApplyResult
from ripplewalk.engine.monitor.link_auc import find_predictable_events
from ripplewalk.engine.vectors.views import GraphView

MAX_LISTED = 1000
_HISTORY_SIZE = 10_000

SCORED_EDGE = np.dtype(
    [
        ("score", "f4"),
        ("rows", "i4", 2),
        ("serials", "i8", 2),
        ("degrees", "i8", 2),
        ("source", "O"),
        ("offset", "i8"),
        ("time", "f8"),
    ]
)


def score_new_edges(view: GraphView, source: str, applied: ApplyResult) -> np.ndarray:
    """Return SCORED records for the new edges; lower is more surprising. Call before training."""
    events = find_predictable_events(view, applied)
    scored = np.empty(len(events), SCORED_EDGE)
    if not len(events):
        return scored
    src, dst = applied.src[events], applied.dst[events]
    scored["score"] = view.scorer.score_links(view, view.scorer.default_model, src, dst)
    rows = np.column_stack([src, dst])
    scored["rows"], scored["serials"] = rows, view.ids.generations[rows]
    scored["degrees"] = view.get_degrees(rows.ravel()).reshape(-1, 2)
    scored["source"] = source
    scored["offset"], scored["time"] = applied.events.offset[events], applied.events.time[events]
    return scored


def serialize_scored_edges(view: GraphView, scored: np.ndarray) -> list[dict[str, Any]]:
    """Convert SCORED records to JSON objects, omitting edges with an endpoint erased since."""
    vertex_ids = view.ids.vertex_ids
    endpoint_ids = [(vertex_ids[src], vertex_ids[dst]) for src, dst in scored["rows"].tolist()]
    # Check generations after reading the ids, because another thread may be reusing a row.
    alive = (view.ids.generations[scored["rows"]] == scored["serials"]).all(axis=1).tolist()
    columns = (scored[name].tolist() for name in ("score", "degrees", "source", "offset", "time"))
    return [
        {
            "src": src,
            "dst": dst,
            "score": round(score, 6),
            "src_degree": degrees[0],
            "dst_degree": degrees[1],
            "source": source,
            "offset": offset,
            "time": seconds if seconds == seconds else None,
        }
        for (src, dst), is_alive, score, degrees, source, offset, seconds in zip(
            endpoint_ids, alive, *columns, strict=True
        )
        if is_alive and src is not None and dst is not None
    ]


class LowestScores:
    """Keeps the `MAX_LISTED` lowest scores of the current and previous periods of `window` seconds.

    Single writer. Any thread may read, because `_periods` is replaced and never mutated in place.
    """

    def __init__(self, window: float) -> None:
        self._window = window
        self._periods: dict[int, np.ndarray] = {}  # the lowest scores, by period number

    def add_records(self, scored: np.ndarray) -> None:
        period = self._get_current_period()
        lowest = self._periods.get(period, scored[:0])
        if len(lowest) == MAX_LISTED:
            scored = scored[scored["score"] < lowest["score"][-1]]
        if len(scored):
            previous = self._periods.get(period - 1, scored[:0].copy())
            self._periods = {period - 1: previous, period: _merge_lowest_scores([lowest, scored])}

    def get_records(self) -> np.ndarray:
        """Return the retained records in ascending order of score."""
        chunks = [
            lowest
            for period, lowest in self._periods.items()
            if period >= self._get_current_period() - 1
        ]
        return _merge_lowest_scores([np.empty(0, SCORED_EDGE), *chunks])

    def _get_current_period(self) -> int:
        return int(time.monotonic() / self._window)


class QuantileFilter:
    """Selects the records whose score is in the lowest `fraction` of the last 10,000 scores."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._recent = np.empty(0, np.float32)

    def select_records(self, scored: np.ndarray) -> np.ndarray:
        scores = np.concatenate([self._recent, scored["score"]])
        self._recent = scores[-_HISTORY_SIZE:]
        rank = int(self._fraction * len(scores)) - 1
        if rank < 0:
            return scored[:0]
        return scored[scored["score"] <= np.partition(scores, rank)[rank]]


def _merge_lowest_scores(chunks: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(chunks)
    return joined[np.argsort(joined["score"], kind="stable")[:MAX_LISTED]]
