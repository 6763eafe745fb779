"""Resolve a partition's start offset when it has no position, or its position is invalid."""

import logging
from collections.abc import Callable
from datetime import datetime
from typing import Any

from kafka import TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.kafka import compat
from ripplewalk.stream.kafka.consumer.cursor import Cursor, format_source
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

TIMEOUT_MS = 5000


def query_offsets(
    query: Callable[..., Any], partitions: list[TopicPartition], timeout_ms: int = TIMEOUT_MS
) -> dict[TopicPartition, int]:
    """Call `query`, a consumer's beginning_offsets or end_offsets, for `partitions`."""
    try:
        return query(partitions, timeout_ms) if partitions else {}
    except KeyError as error:  # kafka-python raises this if some partitions have no leader
        raise errors.LeaderNotAvailableError(format_source(error.args[0])) from None


def _fetch_confirmed_end(consumer: Any, cursor: Cursor) -> int:
    """Return the end offset. If it is below the cursor, all brokers must agree on the leader.

    A replaced leader that is partitioned from the controller still returns its stale end offset.
    That is indistinguishable from truncation without querying the other brokers.
    """
    partition = cursor.partition
    end = query_offsets(consumer.end_offsets, [partition])[partition]
    if end >= cursor.read_offset:
        return end
    leaders = compat.fetch_leader_by_broker(consumer, partition, TIMEOUT_MS)
    end = query_offsets(consumer.end_offsets, [partition])[partition]
    leader_ids = set(leaders.values())
    if end < cursor.read_offset and (len(leader_ids) != 1 or None in leader_ids):
        unresponsive_ids = ", ".join(str(node) for node in sorted(leaders) if leaders[node] is None)
        cause = (
            f"broker {unresponsive_ids} does not respond"
            if unresponsive_ids
            else "brokers report different leaders"
        )
        raise errors.LeaderNotAvailableError(
            f"{cursor.source} ends at {end}, before offset {cursor.read_offset}, but its leader"
            f" may be stale: {cause}"
        )
    return end


class OffsetResolver:
    """Each handle_ method resets the cursor or raises RipplewalkError. Offset queries may raise
    KafkaError."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._start = settings.start
        self._skips_gaps = settings.on_gap == "skip"

    def resolve_start_offsets(
        self, consumer: Any, partitions: list[TopicPartition], has_other_partitions: bool
    ) -> dict[TopicPartition, int]:
        """Return the offsets that kafka.start selects for `partitions`.

        `has_other_partitions` is whether the topic's other partitions have positions.
        """
        earliest = query_offsets(consumer.beginning_offsets, partitions)
        if isinstance(start := self._start, datetime):
            return self._fetch_offsets_at_time(consumer, earliest, start)
        if not isinstance(start, dict):
            return earliest
        if not has_other_partitions and (
            missing := [source for source in map(format_source, partitions) if source not in start]
        ):
            raise UsageError(f"kafka.start has no offset for {', '.join(missing)}")
        return {
            partition: start.get(format_source(partition), earliest[partition])
            for partition in partitions
        }

    def handle_replaced_log(self, consumer: Any, cursor: Cursor, identity: dict[str, str]) -> None:
        """Handle a cursor whose offsets belong to another cluster or to a deleted topic."""
        stored_id, current_id = cursor.identity.get("cluster"), identity.get("cluster")
        self._report_gap(
            f"{cursor.source}: its position is in cluster {stored_id}, but this is another cluster,"
            f" {current_id}"
            if stored_id and current_id and stored_id != current_id
            else f"{cursor.source}: the topic was deleted and recreated after it was last read",
            "Check kafka.brokers and kafka.topics",
        )
        earliest = query_offsets(consumer.beginning_offsets, [cursor.partition])
        if isinstance(self._start, datetime):  # unlike an offset, a time is valid in any log
            earliest = self._fetch_offsets_at_time(consumer, earliest, self._start)
        cursor.reset_offset(earliest[cursor.partition])
        cursor.identity = identity

    def handle_offset_out_of_range(self, consumer: Any, cursor: Cursor) -> bool:
        """Return False if the position is in range, as it may be after a leader election."""
        earliest = query_offsets(consumer.beginning_offsets, [cursor.partition])[cursor.partition]
        end = _fetch_confirmed_end(consumer, cursor)
        position = "the stored position" if cursor.is_stored else "kafka.start"
        if cursor.read_offset > end:
            self._report_gap(
                f"{cursor.source}: {position} is offset {cursor.read_offset}, but the partition"
                f" ends at {end}, as if the topic had been recreated or truncated",
                "Check kafka.brokers and kafka.topics",
            )
            # The same topic id means the same log, whose earlier records are already applied.
            cursor.reset_offset(end if "topic_id" in cursor.identity else earliest)
            return True
        if cursor.next_offset >= earliest:
            return False
        if cursor.offset < earliest:
            self._report_gap(
                f"{cursor.source}: {position} is offset {cursor.offset}, but retention has deleted"
                f" all before {earliest}, so the graph would lack up to"
                f" {earliest - cursor.offset:,} records",
                "Seed a new state from a dump",
            )
        cursor.skip_deleted_offsets(earliest)
        return True

    def handle_truncation(self, cursor: Cursor, divergent: Any) -> None:
        offset = divergent.offset if divergent else cursor.next_offset
        self._report_gap(
            f"{cursor.source}: a new leader truncated the log, and the graph may contain records"
            f" from offset {offset} onwards that Kafka has lost",
            "Restore an earlier backup",
        )
        cursor.reset_offset(offset)

    def handle_checksum_mismatch(self, consumer: Any, cursor: Cursor, offset: int) -> None:
        """Handle a record at `offset` that differs from the one previously read there."""
        self._report_gap(
            f"{cursor.source}: the record at offset {offset} differs from the one previously read,"
            " so the log was truncated or recreated and then appended to. The graph may contain"
            " records that Kafka has lost, and lack those that replaced them",
            "Restore an earlier backup",
        )
        if "topic_id" not in cursor.identity:  # topic recreation cannot be ruled out
            offset = query_offsets(consumer.beginning_offsets, [cursor.partition])[cursor.partition]
        cursor.reset_offset(offset)

    def _fetch_offsets_at_time(
        self, consumer: Any, earliest: dict[TopicPartition, int], start: datetime
    ) -> dict[TopicPartition, int]:
        # Query the end offsets first, so that a record produced between the queries is not missed.
        offsets = query_offsets(consumer.end_offsets, list(earliest))
        timestamp_ms = round(start.timestamp() * 1000)
        for partition in earliest:
            # In a multi-partition query, a leaderless partition would appear to have no match.
            record = consumer.offsets_for_times({partition: timestamp_ms}, TIMEOUT_MS)[partition]
            if record is None:
                continue
            offsets[partition] = record.offset
            if 0 < record.offset == earliest[partition] and record.timestamp > timestamp_ms:
                self._report_gap(
                    f"{format_source(partition)}: kafka.start is before its oldest record, and"
                    " retention has deleted earlier ones, which the graph may lack",
                    "Seed a new state from a newer dump",
                )
        return offsets

    def _report_gap(self, description: str, remedy: str) -> None:
        if not self._skips_gaps:
            raise RipplewalkError(
                f"{description}. {remedy}, or skip the gap with --set kafka.on_gap=skip"
            )
        log.warning("%s. Continuing because kafka.on_gap is skip", description)
