"""Reread records for erasure with a separate consumer: earlier records, to recover the events
that follow a late erase, and later records, to find the erases that a replay will reach."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

from kafka import TopicPartition

from ripplewalk.engine.erasure.history import RereadPlan
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import Batch
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.registry import RegistryUnavailable
from ripplewalk.stream.kafka.clients import UnreachableError, describe_error, make_consumer
from ripplewalk.stream.kafka.compat import enable_batch_polling
from ripplewalk.stream.kafka.consumer.batcher import decode_records
from ripplewalk.stream.kafka.consumer.cursor import (
    Cursor,
    Position,
    format_source,
    index_by_partition,
)
from ripplewalk.stream.kafka.consumer.offset_resolver import query_offsets
from ripplewalk.stream.kafka.consumer.reader import CONSUMER_CONFIG
from ripplewalk.stream.kafka.consumer.record_batches import extract_batches
from ripplewalk.stream.kafka.consumer.records import Records, parse_batches
from ripplewalk.stream.kafka.retry import call_with_retries
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_POLL_MS = 250
_FETCH_TIMEOUT_SECONDS = 10


class Rereader:
    """Rereads records on a dedicated thread and consumer, retrying until `closed` is set."""

    def __init__(
        self,
        settings: KafkaSettings,
        create_decoder: Callable[[str], Decoder],
        closed: threading.Event,
    ) -> None:
        self.error_message: str | None = None
        self._settings, self._create_decoder, self._closed = settings, create_decoder, closed
        self._executor = ThreadPoolExecutor(1, "kafka-reread")
        self._scan_offsets: dict[TopicPartition, int] = {}  # resume offsets for `scan_erases`

    def start_reread(
        self, request: RereadPlan, positions: Mapping[str, Position]
    ) -> Future[list[Batch]]:
        """Start reading the events of `request` from the records before `positions`."""
        cursors = [
            Cursor(partition, position, is_stored=True)
            for partition, position in index_by_partition(positions, self._settings.topics).items()
            if format_source(partition) in request.starts
        ]
        return self._executor.submit(self._reread_with_retries, request, cursors)

    def _reread_with_retries(self, request: RereadPlan, cursors: list[Cursor]) -> list[Batch]:
        def reread_events() -> list[Batch]:
            with closing(make_consumer(self._settings, **CONSUMER_CONFIG)) as consumer:
                return list(
                    request.filter_batches(
                        self._read_applied_batches(consumer, request.starts, cursors)
                    )
                )

        def record_error(error: Exception) -> None:
            self.error_message = (
                f"an erase is blocked on rereading records: {describe_error(error)}"
            )

        if (
            batches := call_with_retries(reread_events, self._closed, record_error)
            if cursors
            else []
        ) is None:
            raise RipplewalkError("stopped while an erase was blocked on rereading records")
        self.error_message = None
        return batches

    def scan_erases(self, cursors: list[Cursor]) -> Iterator[Batch]:
        """Yield the erases from each cursor to the end of its partition, as lookahead batches.
        Runs on the caller's thread. After a connection error, the next call resumes."""
        with closing(make_consumer(self._settings, **CONSUMER_CONFIG)) as consumer:
            cursors_by_partition = {cursor.partition: cursor for cursor in cursors}
            ends = query_offsets(consumer.end_offsets, list(cursors_by_partition))
            ranges = {
                partition: range(
                    self._scan_offsets.get(partition, cursor.next_offset), ends[partition]
                )
                for partition, cursor in cursors_by_partition.items()
            }
            decoders = self._create_decoders(ranges)
            for partition, records in self._read_ranges(consumer, ranges):
                cursor = cursors_by_partition[partition]
                try:
                    batch = decode_records(
                        decoders[partition.topic], cursor, cursor.select_unapplied_records(records)
                    )
                except RegistryUnavailable as error:
                    raise UnreachableError(str(error)) from None
                if len(batch.erase_indices):
                    yield batch.select_events(
                        ~cursor.get_split_masks(batch.events)[0]
                    ).to_lookahead()
                if records:
                    self._scan_offsets[partition] = int(records.offsets[-1]) + 1

    def _read_applied_batches(
        self, consumer: Any, start_offsets: dict[str, int], end_cursors: list[Cursor]
    ) -> Iterator[Batch]:
        cursors = {cursor.partition: cursor for cursor in end_cursors}
        ranges = {
            cursor.partition: range(start_offsets[cursor.source], cursor.applied_end_offset)
            for cursor in end_cursors
        }
        for partition, oldest in query_offsets(consumer.beginning_offsets, list(cursors)).items():
            if oldest > (start := ranges[partition].start):
                log.warning(
                    "%s: retention has deleted offsets %d to %d, which a late erase must reread. "
                    "Any later events of the erased vertex in that range are erased too",
                    *(format_source(partition), start, oldest - 1),
                )
        decoders = self._create_decoders(ranges)
        for partition, records in self._read_ranges(consumer, ranges):
            cursor = cursors[partition]
            batch = decode_records(
                decoders[partition.topic], cursor, cursor.select_applied_records(records)
            )
            if cursor.split:
                batch = batch.select_events(~cursor.get_split_masks(batch.events)[1])
            yield replace(batch, reread_before=cursor.read_offset)

    def _create_decoders(self, partitions: Iterable[TopicPartition]) -> dict[str, Decoder]:
        return {topic: self._create_decoder(topic) for topic in {key.topic for key in partitions}}

    def _read_ranges(
        self, consumer: Any, ranges: Mapping[TopicPartition, range]
    ) -> Iterator[tuple[TopicPartition, Records]]:
        """Yield the retained records in each offset range. Some may exceed the range's end."""
        enable_batch_polling(consumer)
        consumer.assign(list(ranges))
        for partition, oldest in query_offsets(consumer.beginning_offsets, list(ranges)).items():
            consumer.seek(partition, max(ranges[partition].start, oldest))
        last_fetch_at = time.monotonic()
        while _pause_finished_partitions(consumer, ranges):
            if self._closed.is_set() or time.monotonic() > last_fetch_at + _FETCH_TIMEOUT_SECONDS:
                raise UnreachableError(f"no records in {_FETCH_TIMEOUT_SECONDS} s")
            for partition, polled in consumer.poll(_POLL_MS).items():
                for records in parse_batches(extract_batches(polled)):
                    yield partition, records[records.offsets >= ranges[partition].start]
                last_fetch_at = time.monotonic()


def _pause_finished_partitions(consumer: Any, ranges: Mapping[TopicPartition, range]) -> bool:
    """Pause the partitions that have reached the end of their range. Return whether any has not."""
    finished = [key for key in ranges if (consumer.position(key, 0) or 0) >= ranges[key].stop]
    consumer.pause(*finished)
    return len(finished) < len(ranges)
