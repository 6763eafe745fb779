"""Divides time between reading and training while the source has a backlog."""

import time
from collections.abc import Callable

GRACE_SECONDS = 30.0
TRAINING_FRACTION = 0.25


class TrainingScheduler:
    """Reading a backlog before training costs one refresh per vertex instead of many. A backlog
    may never end, so training is deferred only for a grace period, then gets a fixed fraction.

    This is a token bucket: time spent reading drains it, and training or idling refills it.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._credit_seconds = GRACE_SECONDS
        self._last_call_time = clock()

    def can_defer_training(self) -> bool:
        """Charge the time since the last call to reading. Return whether training can wait."""
        self._credit_seconds = max(self._credit_seconds - self._measure_elapsed_time(), -1)
        return self._credit_seconds > 0

    def record_training_time(self) -> None:
        """Credit the time since the last call as training or idle time."""
        earned_credit = self._measure_elapsed_time() * (1 - TRAINING_FRACTION) / TRAINING_FRACTION
        self._credit_seconds = min(self._credit_seconds + earned_credit, GRACE_SECONDS)

    @property
    def is_overdue(self) -> bool:
        """Whether training has had less than its fraction of the time."""
        return self._credit_seconds < 0

    def _measure_elapsed_time(self) -> float:
        start_time, self._last_call_time = self._last_call_time, self._clock()
        return self._last_call_time - start_time
