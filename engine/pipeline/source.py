"""The interface through which the pipeline reads Kafka, files and in-memory tables."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from ripplewalk.engine.erasure.history import RereadPlan
from ripplewalk.engine.events import Batch
from ripplewalk.engine.graph.event_clock import EventClock

Positions = Mapping[str, dict[str, Any]]


class Source(ABC):
    """Yields validated batches with their positions. Default methods assume a finite source."""

    # A live source never ends, can be paused, and delivers batches in an unrepeatable order.
    is_live = False

    @abstractmethod
    def read_batch(self, timeout: float) -> Batch | None:
        """Return the next batch, or None if none is available within about `timeout` seconds."""

    @property
    @abstractmethod
    def is_caught_up(self) -> bool:
        """Whether `read_batch` has returned every batch that is available before the cutoff."""

    @property
    def lags(self) -> dict[str, int | None]:
        """The number of unread records in each partition, or None where that is unknown."""
        return {}

    @property
    def next_batch_read_at(self) -> float:
        """The `read_at` of the next batch if it has been prefetched, and otherwise infinity."""
        return math.inf

    def count_readable_records(self, last_source: str) -> float:
        """Return how many records could be read now, after a batch from `last_source`."""
        return math.inf

    def should_defer_training(self, is_new: bool, positions: Positions) -> bool:
        """Return whether training must wait, however long reading takes. `is_new` says that the
        engine has not trained yet. Deferring all training makes a run reproducible."""
        return not self.is_caught_up

    def update_expiry_clock(self, clock: EventClock, lags: dict[str, int | None]) -> None:  # noqa: B027
        """Update `clock` with the partitions that can still deliver older events."""

    def commit_positions(self, positions: Positions) -> None:  # noqa: B027
        """Acknowledge `positions`, which are durable in the store."""

    def set_paused(self, paused: bool = True) -> None:
        """Make `read_batch` return only erases while `paused`. Called only on a live source."""
        raise NotImplementedError

    def reread_events(self, request: RereadPlan, positions: Positions) -> Future[list[Batch]]:
        """Read the events of `request` again. Called only if batches have `timestamps`."""
        raise NotImplementedError


class TableSource(Source):
    """A source of batches that are already in memory."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._batches = deque(batches)

    def read_batch(self, timeout: float) -> Batch | None:
        return self._batches.popleft() if self._batches else None

    @property
    def is_caught_up(self) -> bool:
        return not self._batches
