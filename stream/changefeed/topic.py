"""Creates the change feed's topic and produces records to it."""

import zlib
from collections.abc import Callable, Iterable

from kafka.errors import KafkaTimeoutError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.changefeed.messages import STATUS_KEY, StatusRecord, WriterId, encode_record
from ripplewalk.stream.kafka.cleanup_policy import read_cleanup_policy
from ripplewalk.stream.kafka.clients import (
    ClusterMonitor,
    close_producer,
    ensure_topic,
    make_producer,
)
from ripplewalk.stream.kafka.settings import KafkaSettings

_SEGMENT_SECONDS = 600
# Compaction within an hour keeps the topic small and removes erased vectors from disk.
_TOPIC_CONFIGS = {
    "cleanup.policy": "compact",
    "segment.ms": str(_SEGMENT_SECONDS * 1000),
    "max.compaction.lag.ms": "3600000",
}
# Kafka never compacts a partition's active segment, and rolls it only when a later record arrives.
# So the writer repeats its status record at this interval, even if no vector changes.
STATUS_INTERVAL_SECONDS = _SEGMENT_SECONDS / 2


def prepare_topic(kafka: KafkaSettings, topic: str, partitions: int) -> None:
    """Create `topic`, or verify that the existing topic has cleanup.policy=compact."""
    if ensure_topic(kafka, topic, partitions, _TOPIC_CONFIGS):
        return
    policy = read_cleanup_policy(kafka, topic)
    if policy not in (None, "compact"):
        raise UsageError(
            f"changes.topic: {topic} has cleanup.policy={policy}, so Kafka would delete vectors "
            "that have not changed recently. Set it to compact, or specify a new topic"
        )


class FeedProducer:
    """Produces feed records. A blocked send calls `on_blocked` every second, with the cause."""

    def __init__(
        self, kafka: KafkaSettings, topic: str, on_blocked: Callable[[str | None], None]
    ) -> None:
        self._topic, self._on_blocked = topic, on_blocked
        self._monitor = ClusterMonitor()
        self._producer = make_producer(kafka, self._monitor, linger_ms=100, max_block_ms=10_000)

    def send_records(
        self, stamp: WriterId, partitions: int, records: list[tuple[str, bytes | None]]
    ) -> None:
        """Block until the broker acknowledges all `records`. A value of None is a tombstone."""
        keyed = ((vertex.encode(), value) for vertex, value in records)
        self._deliver_records(
            stamp, ((zlib.crc32(key) % partitions, key, value) for key, value in keyed)
        )

    def send_status_record(self, stamp: WriterId, status: StatusRecord) -> None:
        value = encode_record(status)
        self._deliver_records(
            stamp, ((index, STATUS_KEY, value) for index in range(status.partitions))
        )

    def close(self) -> None:
        close_producer(self._producer)

    def _deliver_records(
        self, stamp: WriterId, records: Iterable[tuple[int, bytes, bytes | None]]
    ) -> None:
        headers = stamp.to_headers()
        futures = [
            self._producer.send(self._topic, value, key, headers=headers, partition=partition)
            for partition, key, value in records
        ]
        while futures:
            try:
                self._producer.flush(1)
                break
            except KafkaTimeoutError:
                self._on_blocked(self._monitor.get_connection_error())
        for future in futures:
            future.get()
