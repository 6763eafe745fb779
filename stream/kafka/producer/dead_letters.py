"""Copy rejected records, byte for byte, to the dead-letter topic."""

from typing import Any

from kafka import TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import Reject
from ripplewalk.stream.kafka.clients import (
    close_producer,
    describe_error,
    ensure_topic,
    make_producer,
)
from ripplewalk.stream.kafka.settings import KafkaSettings

_TIMEOUT_SECONDS = 10
_SIZE_ERRORS = (errors.MessageSizeTooLargeError, errors.RecordListTooLargeError)


class DeadLetterDeliveryError(RipplewalkError):
    """Delivery of the dead letters is unconfirmed. A retry may succeed."""


class DeadLetterProducer:
    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._producer: Any = None

    def send_rejects(
        self,
        origin: TopicPartition,
        records: list[Any],
        rejects: list[Reject],
        applied_offsets: set[int],
    ) -> None:
        """Block until the broker acknowledges the copies. `applied_offsets` are the offsets of the
        records that produced an event."""
        reasons = {reject.offset: reject.reason for reject in reversed(rejects)}
        dead_letters = [
            (
                record,
                _build_headers(
                    origin, record, reasons[record.offset], record.offset in applied_offsets
                ),
            )
            for record in records
            if record.offset in reasons
        ]
        try:
            if not self._producer:
                ensure_topic(self._settings, self._topic)
                # An idempotent producer fails permanently after the broker rejects one record.
                self._producer = make_producer(
                    self._settings, enable_idempotence=False, max_block_ms=_TIMEOUT_SECONDS * 1000
                )
            self._deliver_dead_letters(dead_letters)
        except UsageError:
            raise
        except (errors.KafkaError, RipplewalkError) as error:
            self.close()
            raise DeadLetterDeliveryError(
                f"cannot write to the dead-letter topic {self._topic}: {describe_error(error)}"
            ) from None

    def close(self) -> None:
        if self._producer:
            close_producer(self._producer)
            self._producer = None

    def _deliver_dead_letters(
        self, dead_letters: list[tuple[Any, list[tuple[str, bytes]]]]
    ) -> None:
        futures = [self._send_record_copy(record, headers) for record, headers in dead_letters]
        for future, (_, headers) in zip(futures, dead_letters, strict=True):
            try:
                if future:
                    future.get(_TIMEOUT_SECONDS)
                    continue
            except _SIZE_ERRORS:
                pass
            # An oversized record must not block its topic, so send only headers that locate it.
            headers = [*headers, ("ripplewalk.omitted", b"too large")]
            self._producer.send(self._topic, b"", headers=headers).get(_TIMEOUT_SECONDS)

    def _send_record_copy(self, record: Any, headers: list[tuple[str, bytes]]) -> Any:
        """Send a copy of `record`. Return its future, or None if it exceeds the client's limit."""
        # kafka-python sends neither a null header, nor a record with no key and no value.
        key = b"" if record.key is None and record.value is None else record.key
        original_headers = [(name, value or b"") for name, value in record.headers]
        try:
            return self._producer.send(self._topic, record.value, key, original_headers + headers)
        except _SIZE_ERRORS:
            return None


def _build_headers(
    origin: TopicPartition, record: Any, reason: str, is_partial: bool
) -> list[tuple[str, bytes]]:
    fields = {
        "reason": reason,
        "topic": origin.topic,
        "partition": origin.partition,
        "offset": record.offset,
        "timestamp": record.timestamp,
        "rejected": "part" if is_partial else "all",
    }
    return [
        (f"ripplewalk.{name}", str(value).encode(errors="replace"))
        for name, value in fields.items()
    ]
