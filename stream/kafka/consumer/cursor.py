"""The read progress of one partition, and its stored position.

A position is a JSON object:

offset    The offset at which reading resumes. It is also committed to Kafka.
cluster   The cluster id, if the broker provides one.
topic_id  The topic id, if provided. An offset is valid only for the same cluster id and topic id.
last      The offset and checksum of the last record before `read`. That record is refetched on
          each new connection: a mismatch means that the log was truncated and then appended to.
rejected  The first and last offset of each run of rejected records in the circuit breaker's
          window. They are reread after a restart, so none is lost before the breaker trips.
read      Present only if `offset` was rewound. Below this offset, only `rejected` is reread.
split     Present only if a replay stopped inside a record: the record's offset, and the number of
          its events that were applied.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from kafka import TopicPartition

from ripplewalk.engine.events import Events
from ripplewalk.stream.kafka.consumer.circuit_breaker import WINDOW_SIZE
from ripplewalk.stream.kafka.consumer.records import Records

Position = dict[str, Any]


def format_source(partition: TopicPartition) -> str:
    return f"{partition.topic}:{partition.partition}"


def index_by_partition(
    positions: Mapping[str, Position], topics: Sequence[str] | None = None
) -> dict[TopicPartition, Position]:
    """Return the positions of `topics` (default: all) by partition, omitting file positions."""
    partition_positions = {}
    for source, position in positions.items():
        topic, _, partition_id = source.partition(":")
        if partition_id.isdecimal() and (topics is None or topic in topics):
            partition_positions[TopicPartition(topic, int(partition_id))] = position
    return partition_positions


def _compute_checksum(record: Records) -> int:
    return zlib.crc32(record.values[0] or b"", zlib.crc32(b"%d" % record.timestamps[0]))


class Cursor:
    def __init__(self, partition: TopicPartition, position: Position, is_stored: bool) -> None:
        self.partition = partition
        self.source = format_source(partition)
        self.is_stored = is_stored  # False until a position is emitted, and again after a reset
        self.identity: Position = {
            key: position[key] for key in ("cluster", "topic_id") if key in position
        }
        self.offset: int = position["offset"]
        self.read_offset: int = position.get("read") or self.offset
        # Maps each rejected offset to the number of records that this process had read before it.
        self._rejected = {
            offset: math.inf
            for first, last in position.get("rejected", [])
            for offset in range(first, last + 1)
        }
        self._record_count = 0
        self.next_offset = min([self.offset, *self._rejected])  # the next fetch offset
        self._last_record: list[int] | None = position.get("last")
        self.end_offset: int | None = None  # the broker's end offset, once known
        self._initial_end: float = math.inf  # the first known value of `end_offset`
        self._max_timestamp = 0.0  # the highest valid record timestamp read, in Unix seconds
        self.split: list[int] | None = position.get("split")
        self.stopped_at = -math.inf  # the time of the next event, once a cutoff has stopped it

    def rewind_to_last_record(self) -> None:
        """Rewind to the last record read, so that `find_replaced_offset` can verify it."""
        if self._last_record:
            self.next_offset = min(self.next_offset, self._last_record[0])

    def find_replaced_offset(self, records: Records) -> int | None:
        """Return the offset of the last record read, if its checksum differs in `records`."""
        if not self._last_record or self.next_offset > self._last_record[0]:
            return None
        offset, checksum = self._last_record
        refetched = records[records.offsets == offset]
        return offset if refetched and _compute_checksum(refetched) != checksum else None

    def record_checksum(self, records: Records) -> None:
        """Store the checksum of the last of `records`. Call this before `advance_offset`."""
        if records and (offset := int(records.offsets[-1])) >= self.read_offset:
            self._last_record = [offset, _compute_checksum(records[-1:])]
        valid_timestamps = records.ordering_times[records.has_valid_timestamp]
        self._max_timestamp = valid_timestamps.max(initial=self._max_timestamp)

    def get_min_timestamps(self, records: Records) -> np.ndarray | None:
        """Return a lower bound on when each record was produced, or None if all times are exact.

        The time of reading replaces an invalid timestamp, but is only accurate for a record that
        arrived while this process was reading. An older one is bounded by its predecessors.
        """
        is_accurate = records.has_valid_timestamp | (records.offsets >= self._initial_end)
        if is_accurate.all():
            return None
        lower_bounds = np.where(is_accurate, records.ordering_times, self._max_timestamp)
        return np.where(is_accurate, records.ordering_times, np.maximum.accumulate(lower_bounds))

    def is_applied_before(self, offset: int) -> bool:
        """Whether reading up to `offset` would apply no record and not change the position."""
        return self.is_stored and offset <= self.offset and not self._rejected

    def select_unapplied_records(self, records: Records) -> Records:
        """Return the records that were never applied: new ones and previously rejected ones."""
        if self.next_offset >= self.read_offset:
            return records
        offsets = records.offsets
        return records[(offsets >= self.read_offset) | np.isin(offsets, list(self._rejected))]

    @property
    def applied_end_offset(self) -> int:
        """The offset after the last record that was fully or partially applied."""
        return self.split[0] + 1 if self.split else self.read_offset

    def select_applied_records(self, records: Records) -> Records:
        """Return the fully or partially applied records. Valid only before `advance_offset`."""
        offsets = records.offsets
        return records[
            (offsets < self.applied_end_offset) & ~np.isin(offsets, list(self._rejected))
        ]

    def get_split_masks(self, events: Events) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks over `events`: the split record's applied and unapplied events."""
        offset, applied_count = self.split or (-1, 0)
        is_in_record = events.offset == offset
        applied = is_in_record & (np.cumsum(is_in_record) <= applied_count)
        return applied, is_in_record & ~applied

    def advance_offset(
        self, next_offset: int, record_count: int = 0, rejected: Mapping[int, int] | None = None
    ) -> None:
        """Advance past `record_count` records to `next_offset`. `rejected` maps the index of each
        rejected record to its offset."""
        start, self.next_offset = self.next_offset, next_offset
        self.offset, self.read_offset = (
            max(self.offset, next_offset),
            max(self.read_offset, next_offset),
        )
        if self.split and self.split[0] < next_offset:
            self.split = None
        if self._rejected or rejected:
            retained = {
                offset: sequence_number
                for offset, sequence_number in self._rejected.items()
                if not start <= offset < next_offset
            }
            added = {
                offset: self._record_count + index for index, offset in (rejected or {}).items()
            }
            min_sequence_number = self._record_count + record_count - WINDOW_SIZE
            self._rejected = {
                offset: sequence_number
                for offset, sequence_number in (retained | added).items()
                if sequence_number >= min_sequence_number
            }
        self._record_count += record_count

    def skip_deleted_offsets(self, earliest: int) -> None:
        """Advance to `earliest`, the oldest offset that retention has not deleted."""
        self.advance_offset(earliest)
        self.is_stored = False
        if self._last_record and self._last_record[0] < earliest:
            self._last_record = None

    def update_end_offset(self, end: int) -> None:
        """Record that the partition's end offset is at least `end`."""
        if self.end_offset is None:
            self._initial_end = end
        self.end_offset = max(end, self.end_offset or 0)

    def reset_offset(self, offset: int) -> None:
        """Reset the cursor to `offset`, after the log was recreated or truncated."""
        self.next_offset = self.offset = self.read_offset = offset
        self.is_stored, self.end_offset, self._rejected = False, None, {}
        self.split, self._last_record, self.stopped_at = None, None, -math.inf

    def get_position(self) -> Position:
        position: Position = {"offset": self.offset, **self.identity}
        if self.read_offset > self.offset:
            position["read"] = self.read_offset
        if self._last_record:
            position["last"] = self._last_record
        if self.split:
            position["split"] = self.split
        if self._rejected:
            offsets = sorted(self._rejected)
            run_starts = [offset for offset in offsets if offset - 1 not in self._rejected]
            run_ends = [offset for offset in offsets if offset + 1 not in self._rejected]
            position["rejected"] = [list(run) for run in zip(run_starts, run_ends, strict=True)]
        return position
