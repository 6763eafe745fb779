"""Read every partition of the topics from stored positions, without joining a consumer group."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from kafka import TopicPartition, errors

from ripplewalk.engine.events import Batch
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.registry import RegistryUnavailable
from ripplewalk.stream.kafka.cleanup_policy import CompactionCheck
from ripplewalk.stream.kafka.clients import ClusterMonitor, UnreachableError, make_consumer
from ripplewalk.stream.kafka.compat import enable_batch_polling, track_open_transactions
from ripplewalk.stream.kafka.consumer.batcher import Batcher, create_position_batch
from ripplewalk.stream.kafka.consumer.cursor import Cursor, Position
from ripplewalk.stream.kafka.consumer.merge import PartitionMerger, split_at_erases
from ripplewalk.stream.kafka.consumer.offset_resolver import (
    TIMEOUT_MS,
    OffsetResolver,
    query_offsets,
)
from ripplewalk.stream.kafka.consumer.record_batches import extract_batches
from ripplewalk.stream.kafka.consumer.records import Records, parse_batches
from ripplewalk.stream.kafka.producer.dead_letters import (
    DeadLetterDeliveryError,
    DeadLetterProducer,
)
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.cutoff import Cutoff

log = logging.getLogger(__name__)

CONSUMER_CONFIG: dict[str, Any] = {
    # Each poll returns all fetched records. Otherwise the next fetch omits the partition that still
    # has buffered records, which then stalls while the broker long-polls the idle partitions.
    "max_poll_records": sys.maxsize,
    "fetch_max_bytes": 2 << 20,
    # This option also bounds the discovery delay for new topics and partitions.
    "metadata_max_age_ms": 5000,
}
_RETRY_SECONDS = 1
# The retry delay for fetching a topic after an authorization error.
_AUTHORIZATION_RETRY_SECONDS = 2
# The timeout after which a reported authorization error is cleared unless it recurs.
_AUTHORIZATION_ERROR_TTL_SECONDS = 5
_STALL_SECONDS = 0.5
# The metadata delays after which an outage is reported and a new client is bootstrapped.
_OUTAGE_TIMEOUT_SECONDS = 10
_RECONNECT_SECONDS = 30
# The minimum throttle duration that is reported. Shorter throttles are normal rate limiting.
_LONG_THROTTLE_SECONDS = 10


class TopicReader:
    """Reads batches from all partitions. This class is not thread-safe. After a KafkaError,
    disconnecting and reconnecting resumes reading without data loss."""

    def __init__(
        self,
        settings: KafkaSettings,
        create_decoder: Callable[[str], Decoder],
        positions: Mapping[TopicPartition, Position],
        cutoff: Cutoff | None,
    ) -> None:
        self._settings, self._cutoff = settings, cutoff
        self._starting = OffsetResolver(settings)
        self._compaction = CompactionCheck(settings)
        topic = settings.dead_letters
        self._dead_letters = DeadLetterProducer(settings, topic) if topic else None
        pauses_on_flood = settings.on_flood == "pause"
        self._topics = {
            topic: Batcher(create_decoder(topic), self._dead_letters, pauses_on_flood, cutoff)
            for topic in (*settings.topics, settings.erasures_topic)
        }
        for partition, position in positions.items():
            self._add_cursor(Cursor(partition, position, is_stored=True))
        self._topic_retries: dict[
            str, tuple[float, str]
        ] = {}  # the retry time and error message of each suspended topic
        self._unauthorized_at: dict[str, float] = {}  # time of each topic's authorization error
        self.erasures_only = False
        self._merge = PartitionMerger[TopicPartition]()
        self._assigned: dict[TopicPartition, Cursor] = {}
        self._monitor = ClusterMonitor()
        self._consumer: Any = None
        self._polled_at, self._stalled_at = time.monotonic(), 0.0

    def connect_consumer(self) -> None:
        self._monitor = ClusterMonitor()
        self._consumer = make_consumer(self._settings, self._monitor, **CONSUMER_CONFIG)
        self._monitor.cluster.set_topics(list(self._topics))
        enable_batch_polling(self._consumer)
        self._unstable_offsets = track_open_transactions(self._consumer)
        list(parse_batches([]))  # preload the parser kernel to avoid latency on the first record

    def disconnect_consumer(self) -> None:
        self._assigned, self._merge = {}, PartitionMerger()
        if self._consumer:
            self._consumer.close()
            self._consumer = None
        if self._dead_letters:
            self._dead_letters.close()

    @property
    def cursors(self) -> list[Cursor]:
        """The cursors of all topics. Thread-safe: each topic's cursors are copied atomically."""
        return [
            cursor for topic in self._topics.values() for cursor in list(topic.cursors.values())
        ]

    def has_cursor(self, partition: TopicPartition) -> bool:
        return partition.partition in self._topics[partition.topic].cursors

    def is_stopped(self, cursor: Cursor) -> bool:
        """Whether the partition's next event is after the cutoff. Thread-safe."""
        return self._cutoff is not None and cursor.stopped_at > self._cutoff.time

    @property
    def _has_every_topic(self) -> bool:
        """Whether every edge topic has cursors. The erasures topic is optional."""
        return all(self._topics[topic].cursors for topic in self._settings.topics)

    @property
    def has_partitions(self) -> bool:
        return bool(self._assigned)

    @property
    def paused_topics(self) -> list[str]:
        return [topic.pause_reason for topic in self._topics.values() if topic.pause_reason]

    @property
    def is_at_end(self) -> bool:
        """Whether every partition has been read to its end or its first open transaction. An active
        transactional producer always has an open transaction."""
        return self._has_every_topic and all(
            cursor.is_stored
            and cursor.end_offset is not None
            and cursor.next_offset >= self._get_readable_end(cursor.partition, cursor.end_offset)
            for cursor in self.cursors
            if not self.is_stopped(cursor)
        )

    def fetch_end_offsets(self) -> dict[str, int] | None:
        """Return the current readable end offset of each source, or None if they are unknown."""
        cursors = self.cursors
        if self.is_at_end:  # a ListOffsets request would queue behind a long-polling fetch
            return {cursor.source: cursor.next_offset for cursor in cursors}
        if self._has_every_topic:
            with suppress(errors.KafkaTimeoutError, errors.LeaderNotAvailableError):
                partitions = [cursor.partition for cursor in cursors]
                ends = query_offsets(self._consumer.end_offsets, partitions, 1000)
                return {cursor.source: ends[cursor.partition] for cursor in cursors}
        return None

    def check_outage(self) -> str | None:
        """Return an error message if the cluster is unreachable, and otherwise None."""
        monitor, cluster = self._monitor, self._monitor.cluster
        overdue_seconds = self._get_overdue_seconds()
        if overdue_seconds > _OUTAGE_TIMEOUT_SECONDS or not cluster.brokers():
            cause = (
                monitor.get_connection_error()
                or f"{', '.join(self._settings.brokers)}: no response"
            )
        else:
            leaders = {cluster.leader_for_partition(partition) for partition in self._assigned}
            cause = monitor.get_connection_error(leaders - {None} or None) or ""
        outage = f"cannot reach Kafka at {cause}" if cause else None
        if overdue_seconds > _RECONNECT_SECONDS:
            raise UnreachableError(outage)
        return outage

    def get_unreachable_sources(self) -> set[str]:
        """Return the sources whose leader is missing or unreachable, so their end is unknown."""
        monitor, is_silent = self._monitor, self._get_overdue_seconds() > _OUTAGE_TIMEOUT_SECONDS
        return {
            cursor.source
            for cursor in self.cursors
            if is_silent
            or (leader := monitor.cluster.leader_for_partition(cursor.partition)) in (None, -1)
            or monitor.get_connection_error([leader])
        }

    def _get_overdue_seconds(self) -> float:
        return (
            self._monitor.metadata_age_seconds - self._consumer.config["metadata_max_age_ms"] / 1000
        )

    def get_error_messages(self) -> list[str]:
        """Return the errors that block a topic or partition while the cluster is reachable."""
        cluster, error_messages = self._monitor.cluster, self.paused_topics
        for topic, batcher in self._topics.items():
            if topic not in self._settings.topics and not batcher.cursors:
                continue
            if topic in cluster.unauthorized_topics or self._is_unauthorized(
                topic, _AUTHORIZATION_ERROR_TTL_SECONDS
            ):
                error_messages.append(f"this client is not authorized to read topic {topic}")
            elif not cluster.partitions_for_topic(topic):
                error_messages.append(self._monitor.describe_missing_topic(topic))
            elif topic in self._topic_retries:
                error_messages.append(f"topic {topic} is waiting: {self._topic_retries[topic][1]}")
        if any(cluster.leader_for_partition(partition) == -1 for partition in self._assigned):
            error_messages.append("a partition has no leader")
        if address := self._monitor.get_throttling_address(_LONG_THROTTLE_SECONDS):
            error_messages.append(
                f"the broker at {address} throttles this client: it exceeds a quota"
            )
        return error_messages

    def update_assignment(self) -> None:
        """Assign new topics and partitions, and detect those that were recreated."""
        known_partitions = self._monitor.get_partitions(
            self._settings.topics, self._settings.erasures_topic
        )
        for name, topic in self._topics.items():
            partitions = [partition for partition in known_partitions if partition.topic == name]
            if partitions:
                self._compaction.check_topic(name, self._monitor.cluster.topic_id(name))
            if new_partitions := [key for key in partitions if key.partition not in topic.cursors]:
                if name in self._settings.topics:
                    offsets = self._starting.resolve_start_offsets(
                        self._consumer, new_partitions, has_other_partitions=bool(topic.cursors)
                    )
                else:  # a dump does not reflect these erasures, so kafka.start must not skip any
                    offsets = query_offsets(self._consumer.beginning_offsets, new_partitions)
                for partition, offset in offsets.items():
                    self._add_cursor(Cursor(partition, {"offset": offset}, is_stored=False))
                log.info(
                    "topic %s: partitions with no stored position: %d", name, len(new_partitions)
                )
            cursors = [topic.cursors[partition.partition] for partition in partitions]
            for cursor in cursors:
                self._check_identity(cursor)
            if cursors:
                self._remove_deleted_partitions(topic, cursors)
            if unassigned := [
                cursor for cursor in cursors if cursor.partition not in self._assigned
            ]:
                self._assigned |= {cursor.partition: cursor for cursor in unassigned}
                self._consumer.assign(list(self._assigned))
                for cursor in unassigned:
                    cursor.rewind_to_last_record()
                    self._consumer.seek(cursor.partition, cursor.next_offset)
        self._update_paused_partitions()

    def read_batches(self, timeout: float) -> Iterator[Batch]:
        """Yield the next batches of all partitions, in record timestamp order."""
        if self._cutoff:  # the cutoff time may have advanced
            self._update_paused_partitions()
        try:
            if not (merged := self._pop_merged_records()):
                self._fetch_records(timeout)
                merged = self._pop_merged_records()
        except errors.OffsetOutOfRangeError as error:
            for partition in error.args[0]:
                self._handle_offset_out_of_range(self._assigned[partition])
        except errors.LogTruncationError as error:
            self._handle_truncation(error)
        except errors.TopicAuthorizationFailedError as error:
            for topic in error.args[0]:
                self._unauthorized_at[topic] = time.monotonic()
        else:
            yield from self._yield_batches(
                {
                    partition: records
                    for partition, records in merged.items()
                    if self._is_same_log(partition, records)
                }
            )
        self._update_paused_partitions()

    def sync_positions(self) -> Iterator[Batch]:
        """Update end offsets, and yield positions that advanced without a record, such as past a
        transaction marker."""
        for partition, cursor in self._assigned.items():
            end = self._consumer.highwater(partition)
            if (
                end is None
                or self._is_suspended(partition.topic)
                or self._merge.has_records(partition)
            ):
                continue
            if (
                end <= cursor.next_offset < cursor.read_offset
            ):  # the log ends before a record to be refetched
                if self._handle_offset_out_of_range(cursor):
                    return
                continue
            cursor.update_end_offset(end)
            try:
                fetch_offset = (
                    self._consumer.position(partition, 0) if cursor.next_offset < end else None
                )
            except errors.LogTruncationError as error:  # raised once, by the next consumer call
                self._handle_truncation(error)
                return
            if fetch_offset is not None and fetch_offset > cursor.next_offset:
                cursor.advance_offset(fetch_offset)
                yield create_position_batch(cursor)
            elif not cursor.is_stored:  # the fetch has confirmed that kafka.start is in range
                yield create_position_batch(cursor)

    def refresh_idle_offsets(self, is_reading: bool) -> bool:
        """Query the offsets of partitions that are not being fetched, to update their lag and
        detect gaps. Return whether the cluster responded."""
        idle_partitions = [
            partition
            for partition in self._assigned
            if not is_reading or self._is_suspended(partition.topic)
        ]
        with suppress(errors.KafkaTimeoutError, errors.LeaderNotAvailableError):
            ends = query_offsets(self._consumer.end_offsets, idle_partitions, 1000)
            for partition, start_offset in query_offsets(
                self._consumer.beginning_offsets, idle_partitions, 1000
            ).items():
                cursor = self._assigned[partition]
                cursor.update_end_offset(ends[partition])
                if cursor.is_stored and cursor.next_offset < start_offset:
                    self._handle_offset_out_of_range(cursor)
            return True
        return False

    def _fetch_records(self, timeout: float) -> None:
        polled = self._consumer.poll(timeout * 1000)
        now = time.monotonic()
        if now - self._polled_at > timeout + _STALL_SECONDS:
            self._stalled_at = now
        self._polled_at = now
        if polled:
            # Fetches carry no topic id, so only metadata shows that a topic was recreated. Normally
            # a failed fetch triggers a refresh, but none fails during a stall or a disconnection.
            self._monitor.refresh_metadata(self._stalled_at, TIMEOUT_MS / 1000)
        for partition, records in polled.items():
            cursor = self._assigned[partition]
            cursor.update_end_offset(end := self._consumer.highwater(partition) or 0)
            # Refetching from before the position bypasses the broker's range check of the position.
            needs_range_check = cursor.next_offset < cursor.read_offset and end < cursor.read_offset
            if not self._check_identity(cursor) and not (
                needs_range_check and self._handle_offset_out_of_range(cursor)
            ):
                self._merge.add_batches(partition, extract_batches(records))

    def _get_readable_end(self, partition: TopicPartition, end: int) -> int:
        """Return the last stable offset if the last fetch covered `end`, and otherwise `end`."""
        unstable_offsets = self._unstable_offsets.get(partition)
        return unstable_offsets.start if unstable_offsets and unstable_offsets.stop >= end else end

    def _pop_merged_records(self) -> dict[TopicPartition, Records]:
        if not self._merge:
            return {}
        return self._merge.pop_records(set(filter(self._is_lagging, self._assigned)))

    def _is_lagging(self, partition: TopicPartition) -> bool:
        """Whether `partition` may have more records that can be fetched immediately."""
        if self.is_stopped(self._assigned[partition]):
            return False
        if self._is_suspended(partition.topic) or self._is_unauthorized(
            partition.topic, _AUTHORIZATION_ERROR_TTL_SECONDS
        ):
            return False
        if (end := self._consumer.highwater(partition)) is None:
            return True
        end = self._get_readable_end(partition, end)
        if self._assigned[partition].next_offset >= end:
            return False
        return (self._consumer.position(partition, 0) or 0) < end

    def _yield_batches(self, merged: dict[TopicPartition, Records]) -> Iterator[Batch]:
        decoded: dict[TopicPartition, Batch] = {}
        for partition, records in merged.items():
            with self._suspend_topic_on_failure(partition.topic) as topic:
                if not self._is_suspended(partition.topic):
                    decoded[partition] = topic.decode_unapplied_records(
                        self._assigned[partition], records
                    )
        stopped = merged.keys() - decoded.keys()
        decoded_records = {
            partition: (merged[partition], batch.events) for partition, batch in decoded.items()
        }
        for partition, records in split_at_erases(decoded_records):
            cursor, batches = self._assigned[partition], []
            with self._suspend_topic_on_failure(partition.topic) as topic:
                if partition not in stopped and not self._is_suspended(partition.topic):
                    is_split = records is not merged[partition]
                    batch = (
                        topic.decode_unapplied_records(cursor, records)
                        if is_split
                        else decoded[partition]
                    )
                    batches = topic.build_batches(cursor, records, batch)
                    self._topic_retries.pop(partition.topic, None)
            if cursor.next_offset <= records.offsets[-1]:
                stopped.add(partition)
            yield from batches
        for partition in stopped:
            self._rewind_partition(partition)

    @contextmanager
    def _suspend_topic_on_failure(self, topic: str) -> Iterator[Batcher]:
        try:
            yield self._topics[topic]
        except (RegistryUnavailable, DeadLetterDeliveryError) as error:
            self._topic_retries[topic] = (time.monotonic() + _RETRY_SECONDS, str(error))

    def _rewind_partition(self, partition: TopicPartition) -> None:
        """Discard records fetched past the cursor, and seek back so that they are refetched."""
        self._merge.drop_partition(partition)
        self._consumer.seek(partition, self._assigned[partition].next_offset)

    def _update_paused_partitions(self) -> None:
        suspended_topics = set(filter(self._is_suspended, self._topics))
        to_pause = self._merge.full_partitions | {
            partition
            for partition, cursor in self._assigned.items()
            if partition.topic in suspended_topics or self.is_stopped(cursor)
        }
        if to_pause != (paused := self._consumer.paused()):
            self._consumer.pause(*to_pause)
            self._consumer.resume(*paused - to_pause)

    def _is_suspended(self, topic: str) -> bool:
        retry_at, _ = self._topic_retries.get(topic, (-math.inf, ""))
        return (
            bool(self._topics[topic].pause_reason)
            or time.monotonic() < retry_at
            or self._is_unauthorized(topic, _AUTHORIZATION_RETRY_SECONDS)
            or (self.erasures_only and topic in self._settings.topics)
        )

    def _is_unauthorized(self, topic: str, within_seconds: float) -> bool:
        return time.monotonic() < self._unauthorized_at.get(topic, -math.inf) + within_seconds

    def _check_identity(self, cursor: Cursor) -> bool:
        """Reset `cursor` if its cluster id or topic id has changed, and return whether it has."""
        identity = self._monitor.get_identity(cursor.partition.topic)
        if all(cursor.identity.setdefault(key, value) == value for key, value in identity.items()):
            return False
        self._starting.handle_replaced_log(self._consumer, cursor, identity)
        self._unassign_partition(cursor)
        return True

    def _recheck_identity(self, cursor: Cursor) -> bool:
        """Refresh metadata, then check the ids: a fetch reports a recreated topic as truncated."""
        self._monitor.refresh_metadata(time.monotonic(), TIMEOUT_MS / 1000)
        return self._check_identity(cursor)

    def _is_same_log(self, partition: TopicPartition, records: Records) -> bool:
        """Return False, after resetting the cursor, if `records` show that the log was replaced."""
        cursor = self._assigned[partition]
        offset = cursor.find_replaced_offset(records)
        if offset is not None and not self._recheck_identity(cursor):
            self._starting.handle_checksum_mismatch(self._consumer, cursor, offset)
            self._unassign_partition(cursor)
        return offset is None

    def _remove_deleted_partitions(self, topic: Batcher, current_cursors: list[Cursor]) -> None:
        """Remove cursors of partitions that a recreated topic lacks. Only the ids distinguish that
        case from stale metadata."""
        current_identity = current_cursors[0].identity
        for cursor in set(topic.cursors.values()).difference(current_cursors):
            if any(
                current_identity.get(key, value) != value for key, value in cursor.identity.items()
            ):
                self._unassign_partition(cursor)
                del topic.cursors[cursor.partition.partition]

    def _handle_truncation(self, error: Any) -> None:
        for partition, divergent in error.divergent_offsets.items():
            cursor = self._assigned[partition]
            if not self._recheck_identity(cursor):
                self._starting.handle_truncation(cursor, divergent)
                self._unassign_partition(cursor)

    def _handle_offset_out_of_range(self, cursor: Cursor) -> bool:
        """Handle an out-of-range offset, and return whether `cursor` was reset."""
        if self._recheck_identity(cursor):
            return True
        is_reset = self._starting.handle_offset_out_of_range(self._consumer, cursor)
        if is_reset:
            self._unassign_partition(cursor)
        return is_reset

    def _unassign_partition(self, cursor: Cursor) -> None:
        """Remove the partition from the assignment until `update_assignment` adds it again."""
        self._merge.drop_partition(cursor.partition)
        if self._assigned.pop(cursor.partition, None):
            self._consumer.assign(list(self._assigned))

    def _add_cursor(self, cursor: Cursor) -> None:
        self._topics[cursor.partition.topic].cursors[cursor.partition.partition] = cursor
