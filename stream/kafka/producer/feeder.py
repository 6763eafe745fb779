"""Produce events to a topic, preserving the order of each vertex pair's events."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from kafka import errors

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import ERASE, Events
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.kafka.clients import (
    UnreachableError,
    close_producer,
    describe_error,
    ensure_topic,
    make_producer,
)
from ripplewalk.stream.kafka.compat import murmur2
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.terminal import ProgressCallback

_MAX_RECORD_BYTES = 900_000  # the broker's default record size limit is about 1 MB
# The maximum number of unacknowledged bytes. kafka-python's own send buffer is unbounded.
_MAX_UNCONFIRMED_BYTES = 4 << 20
_FUTURE_OVERHEAD_BYTES = 500
_TIMESTAMP_RESOLUTION_SECONDS = 0.001
_PRODUCER_CONFIG: dict[str, Any] = {
    "max_block_ms": 10_000,
    "delivery_timeout_ms": 60_000,
    "allow_auto_create_topics": True,
}


class EventProducer(AbstractContextManager):
    """Writes to the first topic, creating it if permitted. Only `flush` guarantees delivery."""

    def __init__(
        self,
        settings: KafkaSettings,
        encoder: Encoder,
        directed: bool,
        pack: int = 1,
        rate: float | None = None,
    ) -> None:
        self.topic = settings.topics[0]
        self.delivered_count = 0  # the number of acknowledged events
        self.record_count = 0
        self._encoder, self._directed, self._pack, self._rate = encoder, directed, pack, rate
        self._producer, partitions = connect_producer(
            settings, self.topic, linger_ms=5 if rate else 100
        )
        self._packs: list[list[bytes]] = [[] for _ in range(partitions)]
        self._pack_bytes = [0] * partitions
        self._unconfirmed: list[tuple[Any, int]] = []  # each record's future and event count
        self._unconfirmed_bytes = 0
        self._submitted_count = 0
        self._is_erasing = False  # whether the last event was an erase
        self._next_send_at = time.monotonic()

    def send_events(self, events: Events, report: ProgressCallback | None = None) -> None:
        chunk_size = max(1, int(self._rate / 200)) if self._rate else 10_000
        with self._translate_errors():
            for start in range(0, len(events), chunk_size):
                chunk = events[start : start + chunk_size]
                if self._rate:
                    self._limit_rate(len(chunk) / self._rate)
                self._add_events(chunk)
                self._submitted_count += len(chunk)
                if report:
                    report(self._submitted_count, None)

    def flush(self) -> None:
        """Send all partially filled records, and block until the broker acknowledges each one."""
        with self._translate_errors():
            for partition in range(len(self._packs)):
                self._send_packed_record(partition)
            self._wait_for_acks()

    def __exit__(self, *_: object) -> None:
        close_producer(self._producer)

    def _limit_rate(self, seconds: float) -> None:
        now = time.monotonic()
        time.sleep(max(0, self._next_send_at - now))
        # Limit the accumulated rate credit to 0.25 s, so that no burst follows a long stall.
        self._next_send_at = max(self._next_send_at, now - 0.25) + seconds

    def _add_events(self, events: Events) -> None:
        values = self._encoder.encode_events(events)
        for src, dst, op, value in zip(
            events.src, events.dst, events.op.tolist(), values, strict=True
        ):
            if (op == ERASE) != self._is_erasing:
                self._advance_timestamp()
            key = (f"{src}\t{dst}" if self._directed or src <= dst else f"{dst}\t{src}").encode()
            # This hash matches the default partitioner of Kafka's Java producer and kafka-python.
            partition = (murmur2(key) & 0x7FFFFFFF) % len(self._packs)
            if self._pack == 1:
                self._send_record(partition, key, value, 1)
            else:
                self._append_to_packed_record(partition, value)

    def _advance_timestamp(self) -> None:
        """Ensure that later records get a higher timestamp than earlier ones, by the local or the
        broker's clock. That orders an erase relative to the events of other partitions."""
        self.flush()
        time.sleep(_TIMESTAMP_RESOLUTION_SECONDS)
        self._is_erasing = not self._is_erasing

    def _append_to_packed_record(self, partition: int, value: bytes) -> None:
        self._packs[partition].append(value)
        self._pack_bytes[partition] += len(value) + 1
        is_full = self._pack_bytes[partition] >= _MAX_RECORD_BYTES
        if is_full or len(self._packs[partition]) >= self._pack:
            self._send_packed_record(partition)

    def _send_packed_record(self, partition: int) -> None:
        if values := self._packs[partition]:
            self._packs[partition], self._pack_bytes[partition] = [], 0
            self._send_record(partition, None, b"\n".join(values), len(values))

    def _send_record(
        self, partition: int, key: bytes | None, value: bytes, event_count: int
    ) -> None:
        future = self._producer.send(self.topic, value, key, partition=partition)
        self._unconfirmed.append((future, event_count))
        self._unconfirmed_bytes += len(value) + _FUTURE_OVERHEAD_BYTES
        if self._unconfirmed_bytes >= _MAX_UNCONFIRMED_BYTES:
            self._wait_for_acks()

    def _wait_for_acks(self) -> None:
        self._producer.flush(self._producer.config["delivery_timeout_ms"] / 1000)
        for future, event_count in self._unconfirmed:
            future.get(0)
            self.delivered_count += event_count
            self.record_count += 1
        self._unconfirmed, self._unconfirmed_bytes = [], 0

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.KafkaError as error:
            raise RipplewalkError(
                f"cannot write to topic {self.topic}: {describe_error(error)}. At least"
                f" {self.delivered_count:,} events arrived, and feeding them again would"
                " duplicate them"
            ) from None


def connect_producer(
    settings: KafkaSettings, topic: str, linger_ms: int, **topic_options: Any
) -> tuple[Any, int]:
    """Return a producer and the partition count. `topic_options` are passed to `ensure_topic`."""
    creation_error = None
    try:
        ensure_topic(settings, topic, **topic_options)
    except UnreachableError, UsageError:
        raise
    except RipplewalkError as error:
        creation_error = error  # the broker may still create a topic on its first use
    producer = make_producer(settings, linger_ms=linger_ms, **_PRODUCER_CONFIG)
    try:
        return producer, len(producer.partitions_for(topic))
    except errors.KafkaError as error:
        close_producer(producer)
        raise creation_error or RipplewalkError(
            f"cannot find topic {topic}: {describe_error(error)}"
        ) from None
