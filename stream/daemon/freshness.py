"""Freshness: the latency from reading an edge until the training that it queued is done."""

import time
from bisect import bisect_left
from collections import deque

BUCKETS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    300,
    1800,
)
_SMOOTHING_FACTOR = 0.1


class Freshness:
    """An edge counts as trained once the work for it and for every earlier edge is done."""

    def __init__(self) -> None:
        self.bucket_counts = [0] * (len(BUCKETS) + 1)  # events in each bucket, and beyond the last
        self.latency_sum = 0.0
        self._mean_latency: float | None = None
        self._pending_batches: deque[tuple[int, float, int]] = deque()

    def record_batch(self, sequence_number: int, read_at: float, event_count: int) -> None:
        """Record a batch that the engine applied under `sequence_number`."""
        if event_count:
            self._pending_batches.append((sequence_number, read_at, event_count))

    def record_trained_batches(self, trained_sequence_number: int) -> None:
        now = time.monotonic()
        while self._pending_batches and self._pending_batches[0][0] <= trained_sequence_number:
            _, read_at, event_count = self._pending_batches.popleft()
            latency = now - read_at
            self.bucket_counts[bisect_left(BUCKETS, latency)] += event_count
            self.latency_sum += latency * event_count
            previous_mean = latency if self._mean_latency is None else self._mean_latency
            self._mean_latency = previous_mean + _SMOOTHING_FACTOR * (latency - previous_mean)

    @property
    def oldest_pending_seconds(self) -> float:
        """The age of the oldest untrained edge, in seconds. Thread-safe."""
        try:
            return time.monotonic() - self._pending_batches[0][1]
        except IndexError:
            return 0.0

    @property
    def recent_latency_seconds(self) -> float | None:
        """The moving average of the latency, or the oldest untrained edge's age if greater."""
        return max(self._mean_latency or 0, self.oldest_pending_seconds) or None
