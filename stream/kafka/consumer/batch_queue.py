"""The queue of decoded batches between the reader thread and the pipeline thread."""

import math
import threading
from collections import ChainMap, deque
from dataclasses import replace

import numpy as np

from ripplewalk.engine.events import Batch, Events

# Both limits apply to the total number of events, rejects and batches.
MAX_BUFFERED_SIZE = 100_000
_MAX_COALESCED_SIZE = 20_000


class BatchQueue:
    """A queue that coalesces each partition's batches, because applying a batch has a fixed cost.

    Coalescing can reorder batches of different partitions, but never across a batch that contains
    an erase, in either direction.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._groups: deque[list[Batch]] = deque()  # each group has one source, and is coalesced
        # Maps each source to the group that accepts its next batch, and that group's size.
        self._open_groups: dict[str, tuple[list[Batch], int]] = {}
        self._buffered_size = 0
        self._is_woken = False
        self._condition = threading.Condition()

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def is_full(self) -> bool:
        """Whether the reader should stop fetching. `put_batch` itself never blocks or fails."""
        return self._buffered_size >= MAX_BUFFERED_SIZE

    @property
    def next_batch_read_at(self) -> float:
        """The `read_at` of the next batch, or infinity if the queue is empty."""
        with self._condition:
            return self._groups[0][0].read_at if self._groups else math.inf

    def put_batch(self, batch: Batch) -> None:
        with self._condition:
            group, size = self._open_groups.get(batch.source, ([], 0))
            has_erases = len(batch.erase_indices) > 0
            can_append = (
                group
                and size < _MAX_COALESCED_SIZE
                and not (has_erases and group is not self._groups[-1])
                and batch.is_lookahead == group[0].is_lookahead
            )
            # A lower `reread_before` means that the log was replaced.
            if not can_append or batch.reread_before < group[0].reread_before:
                group, size = [], 0
                self._groups.append(group)
            if has_erases:
                self._open_groups.clear()
            group.append(batch)
            self._open_groups[batch.source] = group, size + _get_batch_size(batch)
            self._buffered_size += _get_batch_size(batch)
            self._condition.notify_all()

    def get_batch(self, timeout: float, topic: str | None = None) -> Batch | None:
        """Return the next batch, of `topic` if it is set, or None on a timeout or interrupt."""

        def find_group_index() -> int | None:
            matches = (topic in (None, group[0].source.partition(":")[0]) for group in self._groups)
            return next((index for index, is_match in enumerate(matches) if is_match), None)

        with self._condition:
            self._condition.wait_for(
                lambda: find_group_index() is not None or self.error or self._is_woken, timeout
            )
            self._is_woken = False
            if (index := find_group_index()) is None:
                if self.error:
                    raise self.error
                return None
            group = self._groups[index]
            del self._groups[index]
            if self._open_groups.get(group[0].source, (None,))[0] is group:
                del self._open_groups[group[0].source]
            self._buffered_size -= sum(map(_get_batch_size, group))
            self._condition.notify_all()
        return group[0] if len(group) == 1 else _concatenate_batches(group)

    def wait_for_capacity(self, timeout: float) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self.is_full, timeout)

    def wait_until_empty(self, timeout: float) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._groups, timeout)

    def interrupt_get(self) -> None:
        with self._condition:
            self._is_woken = True
            self._condition.notify_all()


def _get_batch_size(batch: Batch) -> int:
    return 1 + len(batch.events) + len(batch.rejects)


def _concatenate_batches(batches: list[Batch]) -> Batch:
    timestamps = [batch.timestamps for batch in batches if batch.timestamps is not None]
    min_timestamps = None
    if any(batch.min_timestamps is not None for batch in batches):
        min_timestamps = np.concatenate([batch.get_min_ordering_times() for batch in batches])
    return replace(
        batches[0],
        events=Events.concatenate([batch.events for batch in batches]),
        position=batches[-1].position,
        rejects=[reject for batch in batches for reject in batch.rejects],
        ignored_count=sum(batch.ignored_count for batch in batches),
        timestamps=np.concatenate(timestamps) if timestamps else None,
        min_timestamps=min_timestamps,
        end_positions=dict(ChainMap(*(batch.end_positions for batch in batches))),
    )
