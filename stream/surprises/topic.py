"""Produces surprising edges on a background thread, so that a slow broker blocks no caller."""

import logging
import queue
import threading

from ripplewalk.stream.kafka.clients import (
    close_producer,
    describe_error,
    ensure_topic,
    make_producer,
)
from ripplewalk.stream.kafka.retry import call_with_retries
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_MAX_QUEUE_SIZE = 50_000
_BATCH_SIZE = 1000
_CLOSE_TIMEOUT_SECONDS = 10.0


class SurpriseProducer:
    """A producer that retries until delivery, and drops new records while its queue is full."""

    def __init__(self, kafka: KafkaSettings, topic: str) -> None:
        self._kafka, self._topic = kafka, topic
        self._queue: queue.Queue[bytes | None] = queue.Queue()
        # The records to resend after a failure. None is the stop sentinel.
        self._in_flight: list[bytes | None] = []
        self._last_failure = ""
        self._dropped_count = 0
        self._closing = threading.Event()
        retry_arguments = self._produce_records, self._closing, self._log_failure
        self._thread = threading.Thread(
            target=call_with_retries, args=retry_arguments, name="surprises", daemon=True
        )
        self._thread.start()

    def enqueue_record(self, value: bytes) -> None:
        if self._queue.qsize() < _MAX_QUEUE_SIZE:
            self._queue.put(value)
        else:
            self._dropped_count += 1
            if self._dropped_count.bit_count() == 1:  # log when the count is a power of two
                log.warning(
                    "queue for topic %s is full: %d records dropped",
                    self._topic,
                    self._dropped_count,
                )

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _produce_records(self) -> None:
        # The topic is created before the first record, so that consumers can subscribe to it.
        ensure_topic(self._kafka, self._topic)
        producer = make_producer(self._kafka, linger_ms=20)
        try:
            while True:
                values = filter(None, self._in_flight)
                for future in [producer.send(self._topic, value) for value in values]:
                    future.get()
                if None in self._in_flight:
                    return
                self._last_failure, count = "", min(self._queue.qsize(), _BATCH_SIZE) or 1
                self._in_flight = [self._queue.get() for _ in range(count)]
        finally:
            close_producer(producer)

    def _log_failure(self, error: Exception) -> None:
        if (cause := describe_error(error)) != self._last_failure:
            log.warning("cannot send surprises to topic %s: %s", self._topic, cause)
        self._last_failure = cause
