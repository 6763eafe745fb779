"""Reads the change feed from its first offset, and flags the records of superseded writers."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from kafka import TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.changefeed.messages import (
    StatusHeader,
    StatusRecord,
    WriterId,
    decode_status_record,
)
from ripplewalk.stream.kafka.clients import ClusterMonitor, make_consumer
from ripplewalk.stream.kafka.settings import KafkaSettings

_MAX_POLL_RECORDS = 1000
_METADATA_MAX_AGE_MS = 5000  # bounds the delay in detecting a topic deletion if no fetch fails


class TopicLostError(RipplewalkError):
    """The topic is missing or was recreated, so the records read from it no longer exist."""


class FeedRecord(NamedTuple):
    id: str  # empty for a status record
    value: bytes | None
    writer_id: WriterId
    is_superseded: bool  # a writer with a higher epoch had already written to this partition


class FeedReader:
    """Consumes the feed. Not thread-safe, and unusable after a KafkaError or RipplewalkError."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self._monitor = ClusterMonitor()
        self._topic = topic
        self._consumer = make_consumer(
            kafka,
            self._monitor,
            isolation_level="read_uncommitted",
            metadata_max_age_ms=_METADATA_MAX_AGE_MS,
        )
        self._monitor.cluster.set_topics([topic])
        self.topic_id: object = None  # None until the first poll, and before Kafka 2.8
        self._partitions: list[TopicPartition] = []
        self._lagging_partitions: set[TopicPartition] = set()
        # The highest epoch is tracked per partition. A topic-wide maximum would discard an earlier
        # writer's valid records in any partition that is read later.
        self._latest_writers: dict[int, WriterId] = {}
        self._status_records: dict[int, StatusHeader] = {}
        self.foreign_record_count = 0  # the count of records that are not change feed records
        self.lag: int | None = None

    @property
    def is_caught_up(self) -> bool:
        """Whether the reader has reached the end of every partition at least once."""
        return bool(self._partitions) and not self._lagging_partitions

    @property
    def outage_message(self) -> str | None:
        """An error message if a broker is unreachable, in which case polls return no records."""
        leaders = {self._monitor.cluster.leader_for_partition(entry) for entry in self._partitions}
        cause = self._monitor.get_connection_error(leaders - {None} or None)
        return cause and f"cannot reach Kafka at {cause}"

    @property
    def latest_writer(self) -> WriterId | None:
        """The writer with the highest epoch."""
        return max(self._latest_writers.values(), key=lambda stamp: stamp.epoch, default=None)

    @property
    def partition_count(self) -> int:
        """The number of partitions that the feed uses."""
        return next(
            (entry.partitions for entry in self._status_records.values()), len(self._partitions)
        )

    @property
    def complete_status(self) -> StatusRecord | None:
        """The latest status record, if all partitions agree on it and `complete` is true."""
        first = self._status_records.get(0)
        if not isinstance(first, StatusRecord) or not first.complete:
            return None
        is_consistent = all(
            first.is_consistent_with(self._status_records.get(partition_index))
            and self._latest_writers[partition_index].space_id == first.space_id
            for partition_index in range(first.partitions)
        )
        return first if is_consistent else None

    def poll_records(self, timeout_seconds: float) -> list[FeedRecord]:
        if not self._partitions:
            self._assign_partitions()
        try:
            polled = self._consumer.poll(timeout_seconds * 1000, _MAX_POLL_RECORDS)
        except errors.OffsetOutOfRangeError:
            # Without topic ids, this error is the only way to detect a recreated topic.
            if not self.topic_id:
                raise TopicLostError(f"topic {self._topic} was recreated or truncated") from None
            self.check_topic()
            raise
        self.check_topic()
        changes = [
            change for records in polled.values() for change in self._decode_changes(records)
        ]
        lags = {partition: self._get_partition_lag(partition) for partition in self._partitions}
        self._lagging_partitions -= {partition for partition, lag in lags.items() if lag == 0}
        known = [lag for lag in lags.values() if lag is not None]
        self.lag = sum(known) if len(known) == len(lags) else None
        return changes

    def check_topic(self) -> None:
        """Raise TopicLostError if the cached metadata shows that the topic was deleted.
        kafka-python retries fetches and sends to a missing topic without raising."""
        cluster, topic = self._monitor.cluster, self._topic
        if topic in cluster.unauthorized_topics:
            raise RipplewalkError(f"this client is not authorized to read topic {topic}")
        if cluster.brokers() and not cluster.partitions_for_topic(topic):
            raise TopicLostError(f"topic {topic} does not exist")
        if self.topic_id and cluster.topic_id(topic) not in (None, self.topic_id):
            raise TopicLostError(f"topic {topic} was deleted and recreated")

    def refresh_metadata(self, timeout_seconds: float) -> bool:
        """Request metadata, and return whether it arrived within `timeout_seconds`."""
        try:
            self._monitor.refresh_metadata(time.monotonic(), timeout_seconds)
        except errors.KafkaTimeoutError:
            return False
        return True

    def close(self) -> None:
        self._consumer.close()

    def _assign_partitions(self) -> None:
        partition_indices = [
            entry.partition for entry in self._monitor.fetch_partitions(self._topic)
        ]
        self.check_topic()
        if not partition_indices:
            raise RipplewalkError(self.outage_message or f"no metadata for topic {self._topic}")
        self.topic_id = self._monitor.cluster.topic_id(self._topic)
        self._partitions = [
            TopicPartition(self._topic, partition_index)
            for partition_index in sorted(partition_indices)
        ]
        self._lagging_partitions = set(self._partitions)
        self._consumer.assign(self._partitions)
        self._consumer.seek_to_beginning()

    def _get_partition_lag(self, partition: TopicPartition) -> int | None:
        end = self._consumer.highwater(partition)
        # Without a timeout, position() blocks for as long as the partition has no leader.
        position = None if end is None else self._consumer.position(partition, 0)
        return None if position is None else max(end - position, 0)

    def _decode_changes(self, records: list) -> Iterator[FeedRecord]:
        for record in records:
            stamp, partition_index = WriterId.from_record(record), record.partition
            try:
                vertex = (record.key or b"").decode()
                status = None if vertex else decode_status_record(record.value or b"")
            except ValueError:
                stamp = None
            if stamp is None:
                self.foreign_record_count += 1
                continue
            deposed = stamp.epoch < self._latest_writers.get(partition_index, stamp).epoch
            if not deposed:
                self._latest_writers[partition_index] = stamp
                if status:
                    self._status_records[partition_index] = status
            yield FeedRecord(vertex, record.value, stamp, deposed)
