"""Live link-prediction AUC: scores new edges against sampled non-edges before training on them."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ripplewalk.engine.vectors.views import GraphView, is_candidate, is_trained

if TYPE_CHECKING:  # avoids importing Numba, which `evaluate` loads only for training
    from ripplewalk.engine.execution.base import ApplyResult

# Takes source and target rows, and returns whether each pair is linked.
LinkPredicate = Callable[[np.ndarray, np.ndarray], np.ndarray]

_DEGREE_RATIO = 1.25
_MAX_SAMPLE_SIZE = 256  # maximum number of edges scored per batch
_WINDOW_SIZE = 4096  # the AUC is computed over this many scored edges
_MIN_SCORED = 50
_POOL_SIZE = 16384  # number of recent targets from which negatives are sampled
_MAX_PAUSE = 1.0


def compute_auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """Return the probability that a positive scores above a negative. A tie counts as 0.5."""
    sorted_negative = np.sort(negative)
    rank_sums = np.searchsorted(sorted_negative, positive, "left") + np.searchsorted(
        sorted_negative, positive, "right"
    )
    return float(rank_sums.mean() / (2 * len(sorted_negative)))


def find_predictable_events(view: GraphView, applied: ApplyResult) -> np.ndarray:
    """Return the indices of the events that created an edge between two trained vertices."""
    new_edges = np.flatnonzero(applied.is_created & (applied.src != applied.dst))
    return new_edges[
        is_trained(view, applied.src[new_edges]) & is_trained(view, applied.dst[new_edges])
    ]


class NegativeSampler:
    """Samples negative targets that match the true target's degree, so degree alone has AUC 0.5."""

    def __init__(self, vertices: np.ndarray, degrees: np.ndarray) -> None:
        order = np.argsort(degrees, kind="stable")
        self._vertices, self._degrees = vertices[order], degrees[order].astype(np.float64)

    def sample_negatives(
        self,
        src: np.ndarray,
        degrees: np.ndarray,
        is_linked: LinkPredicate,
        rng: np.random.Generator,
        max_attempts: int = 20,
    ) -> np.ndarray:
        """Sample one non-neighbour per source with a degree close to `degrees`; -1 on failure."""
        low = np.searchsorted(self._degrees, degrees / _DEGREE_RATIO, "left")
        high = np.searchsorted(self._degrees, degrees * _DEGREE_RATIO, "right")
        negatives = np.full(len(src), -1, self._vertices.dtype)
        pending = np.flatnonzero(high > low)
        for _ in range(max_attempts):
            if not len(pending):
                break
            sampled = self._vertices[rng.integers(low[pending], high[pending])]
            is_valid = (sampled != src[pending]) & ~is_linked(src[pending], sampled)
            negatives[pending[is_valid]] = sampled[is_valid]
            pending = pending[~is_valid]
        return negatives


class LinkAuc:
    """Tracks each model's AUC over a sliding window of sampled new edges.

    Negatives are sampled from the targets of recent edges, not from all vertices. On a user-item
    graph they are therefore items, so separating users from items does not raise a model's AUC.
    `time_fraction` is the maximum fraction of wall time spent on scoring.
    """

    def __init__(self, view: GraphView, time_fraction: float = 0.03) -> None:
        self._view = view
        self._pause_ratio = 1 / time_fraction - 1
        self._next_sample_time = 0.0
        self._rng = np.random.default_rng(0)
        self._targets: deque[int] = deque(maxlen=_POOL_SIZE)
        self._new_target_count = 0
        self._negative_sampler = NegativeSampler(np.empty(0, np.int32), np.empty(0))
        self._models = list(view.widths)
        self._scores = np.zeros((len(self._models), 2, _WINDOW_SIZE), np.float32)
        self._scored_count = 0

    def observe_edges(self, applied: ApplyResult) -> None:
        """Score a sample of the new edges. Call after `Engine.apply_events` and before training."""
        start_time = time.monotonic()
        if start_time < self._next_sample_time:
            return
        targets = self._subsample_items(applied.dst[applied.is_created], 8 * _MAX_SAMPLE_SIZE)
        self._targets.extend(targets.tolist())
        self._new_target_count += len(targets)
        events = self._subsample_items(
            find_predictable_events(self._view, applied), _MAX_SAMPLE_SIZE
        )
        if len(events):
            self._score_edges(applied.src[events], applied.dst[events])
        end_time = time.monotonic()
        self._next_sample_time = end_time + min(
            (end_time - start_time) * self._pause_ratio, _MAX_PAUSE
        )

    def get_auc_by_model(self) -> dict[str, float]:
        """Return the AUC by model; empty until `_MIN_SCORED` edges are scored. Thread-safe."""
        scores = self._scores[:, :, : self._scored_count].copy()
        if scores.shape[2] < _MIN_SCORED:
            return {}
        return {model: compute_auc(*pair) for model, pair in zip(self._models, scores, strict=True)}

    def _subsample_items(self, items: np.ndarray, max_count: int) -> np.ndarray:
        return (
            items if len(items) <= max_count else self._rng.choice(items, max_count, replace=False)
        )

    def _score_edges(self, src: np.ndarray, dst: np.ndarray) -> None:
        view = self._view
        if self._new_target_count * 32 > len(self._targets):
            pool = np.unique(np.array(self._targets, np.int32))
            self._negative_sampler, self._new_target_count = (
                NegativeSampler(pool, view.get_degrees(pool)),
                0,
            )

        def is_invalid_negative(src: np.ndarray, negative: np.ndarray) -> np.ndarray:
            return ~is_candidate(view, negative) | (view.get_weights(src, negative) > 0)

        # A negative's degree includes the edge that added it to the pool, as the target's does.
        negative = self._negative_sampler.sample_negatives(
            src, view.get_degrees(dst), is_invalid_negative, self._rng, max_attempts=3
        )
        src, dst, negative = (rows[negative >= 0] for rows in (src, dst, negative))
        slots = (self._scored_count + np.arange(len(src))) % _WINDOW_SIZE
        endpoints = np.concatenate([src, src]), np.concatenate([dst, negative])
        for scores, model in zip(self._scores, self._models, strict=True):
            scores[:, slots] = view.scorer.score_links(view, model, *endpoints).reshape(2, len(src))
        self._scored_count += len(src)
