"""Merges partitions by record timestamp, so that an erase is ordered between the earlier and later
events, identically in every replay of a topic.

The graph is correct without this (see `engine.erasure`), at the cost of rereading records. The
merge therefore applies a short timeout to a partition that delivers no records.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ripplewalk.engine.events import ERASE, Events
from ripplewalk.stream.kafka.consumer.record_batches import RecordBatch
from ripplewalk.stream.kafka.consumer.records import CHUNK_BYTES, Records, parse_batches

_STALL_TIMEOUT_SECONDS = 2
_MAX_PENDING_BYTES = CHUNK_BYTES


class _Buffer:
    """One partition's fetched, unconsumed records. Only `head` is decompressed."""

    def __init__(self) -> None:
        self.head: Records | None = None
        self.max_timestamp = -math.inf  # the maximum timestamp of the most recent `head`
        self.is_stalled = False
        self.pending_batches: list[RecordBatch] = []
        self.pending_bytes = 0
        self._chunks: Iterator[Records] = iter(())

    def refill_head(self) -> None:
        while not self.head:
            if (head := next(self._chunks, None)) is not None:
                self.head, self.max_timestamp = head, float(head.ordering_times.max())
            elif self.pending_batches:
                self._chunks = parse_batches(self.pending_batches)
                self.pending_batches, self.pending_bytes = [], 0
            else:
                return

    def pop_records_until(self, watermark: float) -> Records | None:
        if not self.head:
            return None
        count = _count_records_until(self.head, watermark)
        popped, self.head = self.head[:count], self.head[count:]
        self.refill_head()
        return popped


class PartitionMerger[Partition]:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._buffers: dict[Partition, _Buffer] = {}
        self._clock = clock
        self._blocked_since: float | None = None

    def __bool__(self) -> bool:
        """Whether any partition has buffered records."""
        return any(buffer.head for buffer in self._buffers.values())

    def has_records(self, partition: Partition) -> bool:
        return partition in self._buffers and bool(self._buffers[partition].head)

    @property
    def full_partitions(self) -> set[Partition]:
        """The partitions whose buffers are full, so that fetching them should pause."""
        return {
            partition
            for partition, buffer in self._buffers.items()
            if buffer.pending_bytes >= _MAX_PENDING_BYTES
        }

    def add_batches(self, partition: Partition, batches: list[RecordBatch]) -> None:
        buffer = self._buffers.setdefault(partition, _Buffer())
        if not buffer.head:
            self._blocked_since = None
        buffer.pending_batches += batches
        buffer.pending_bytes += sum(len(batch.payload) for batch in batches)
        buffer.is_stalled = False
        buffer.refill_head()

    def drop_partition(self, partition: Partition) -> None:
        self._buffers.pop(partition, None)

    def pop_records(self, lagging: set[Partition]) -> dict[Partition, Records]:
        """Pop records up to the timestamp that every active partition has reached. `lagging` are
        the partitions with more records at the broker, which may have earlier timestamps."""
        buffers = [self._buffers.setdefault(partition, _Buffer()) for partition in lagging]
        awaited = [buffer for buffer in buffers if not buffer.head and not buffer.is_stalled]
        nonempty = [buffer for buffer in self._buffers.values() if buffer.head]
        watermark = min((buffer.max_timestamp for buffer in awaited + nonempty), default=math.inf)
        popped = {
            partition: records
            for partition, buffer in self._buffers.items()
            if (records := buffer.pop_records_until(watermark))
        }
        if popped or not nonempty:
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = self._clock()
        elif self._clock() > self._blocked_since + _STALL_TIMEOUT_SECONDS:
            for buffer in awaited:
                buffer.is_stalled = True
        return popped


def split_at_erases[Partition](
    decoded: Mapping[Partition, tuple[Records, Events]],
) -> Iterator[tuple[Partition, Records]]:
    """Yield the records of several partitions in apply order, given their decoded events. Records
    are split only at an erase whose vertex occurs in another partition's events."""
    remaining = {partition: records for partition, (records, _) in decoded.items()}

    def pop_records(partition: Partition, count: int) -> Iterator[tuple[Partition, Records]]:
        if count:
            yield partition, remaining[partition][:count]
            remaining[partition] = remaining[partition][count:]

    for timestamp, offset, erase_partition, other_partitions in sorted(
        _find_cross_partition_erases(decoded), key=lambda erase: erase[:2]
    ):
        for other in other_partitions:
            yield from pop_records(other, _count_records_until(remaining[other], timestamp))
        yield from pop_records(
            erase_partition,
            int(np.searchsorted(remaining[erase_partition].offsets, offset, "right")),
        )
    for partition in decoded:
        yield from pop_records(partition, len(remaining[partition]))


def _find_cross_partition_erases[Partition](
    decoded: Mapping[Partition, tuple[Records, Events]],
) -> Iterator[tuple[float, int, Partition, list[Partition]]]:
    """Yield (timestamp, offset, partition, other partitions) for each erase whose vertex also
    occurs in other partitions."""
    vertex_ids: dict[Partition, set[str]] = {}
    for erase_partition, (records, events) in decoded.items():
        for index in np.flatnonzero(events.op == ERASE).tolist():
            vertex_ids = vertex_ids or {
                key: {*edges.src, *edges.dst} for key, (_, edges) in decoded.items()
            }
            if other_partitions := [
                key
                for key in decoded
                if key != erase_partition and events.src[index] in vertex_ids[key]
            ]:
                offset = int(events.offset[index])
                timestamp = records.ordering_times[np.searchsorted(records.offsets, offset)]
                yield float(timestamp), offset, erase_partition, other_partitions


def _count_records_until(records: Records, timestamp: float) -> int:
    """Return the number of records before the first one that is later than `timestamp`."""
    later_indices = np.flatnonzero(records.ordering_times > timestamp)
    return int(later_indices[0]) if len(later_indices) else len(records)
