"""The Kafka implementation of `Source`: decoded batches, lag and connection status."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from kafka import TopicPartition, errors

from ripplewalk.engine.erasure.history import RereadPlan
from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.graph.event_clock import EventClock
from ripplewalk.engine.pipeline.source import Source
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.rules import DecodeResult
from ripplewalk.stream.kafka.clients import UnreachableError, describe_error
from ripplewalk.stream.kafka.consumer.batch_queue import BatchQueue
from ripplewalk.stream.kafka.consumer.cursor import Position, index_by_partition
from ripplewalk.stream.kafka.consumer.reader import TopicReader
from ripplewalk.stream.kafka.consumer.reread import Rereader
from ripplewalk.stream.kafka.election.member import Election
from ripplewalk.stream.kafka.options import resolve_options
from ripplewalk.stream.kafka.producer.erasures import MAPPING
from ripplewalk.stream.kafka.retry import call_with_retries
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.cutoff import Cutoff

log = logging.getLogger(__name__)

# The interval at which cluster metadata and the election are polled, since neither signals a
# change. Records are delivered as they arrive, regardless of this interval.
_POLL_INTERVAL_SECONDS = 0.25
_STARTUP_POLL_INTERVAL_SECONDS, _STARTUP_SECONDS = 0.02, 1
_IDLE_POLL_INTERVAL_SECONDS, _IDLE_AFTER_SECONDS = 1, 2
_END_OFFSET_INTERVAL_SECONDS = 5
# A fetch has a fixed cost regardless of size, so fetching is delayed while the daemon is busy.
_LINGER_SECONDS = 0.015


class _ErasureDecoder(Decoder):
    """An erase on the erasures topic applies retroactively, so it has no event time: it neither
    stops a replay nor sets the vectors' event time. Its record's timestamp still orders it."""

    def decode_records(self, *args: Any, **kwargs: Any) -> DecodeResult:
        decoded = super().decode_records(*args, **kwargs)
        decoded.events.time[:] = math.nan
        return decoded


class _EndOffsetPoller:
    """Queries the end offsets of partitions that are not being fetched, to keep their lag accurate.
    It runs periodically, and immediately when a standby takes over with stale end offsets."""

    def __init__(self, reader: TopicReader) -> None:
        self.is_stale = False  # set in standby; cleared by the first query after a takeover
        self._reader = reader
        self._was_reading = False
        self._next_poll_at = 0.0

    def poll_offsets_if_due(self, now: float, *, is_standby: bool, is_reading: bool) -> None:
        self.is_stale = self.is_stale or is_standby
        is_takeover = self.is_stale and is_reading and not self._was_reading
        self._was_reading = is_reading
        if (is_takeover or now >= self._next_poll_at) and self._reader.has_partitions:
            if self._reader.refresh_idle_offsets(is_reading and not self.is_stale) and is_reading:
                self.is_stale = False
            self._next_poll_at = now + _END_OFFSET_INTERVAL_SECONDS


class KafkaSource(Source, AbstractContextManager):
    """Reads and decodes on a background thread, and retries transient failures.

    `positions` are the stored positions, and `is_seeded` is whether the state contains events. A
    `dry_run` reads the same records, but joins no group and writes nothing to Kafka. A partition
    that has reached `cutoff` counts as fully read.
    """

    is_live = True

    def __init__(
        self,
        settings: KafkaSettings,
        create_decoder: Callable[[str], Decoder],
        positions: Mapping[str, Position],
        is_seeded: bool = False,
        dry_run: bool = False,
        cutoff: Cutoff | None = None,
    ) -> None:
        resolve_options(settings)
        if is_seeded and settings.start is None and not index_by_partition(positions):
            raise UsageError(
                "this state was seeded from a file or from Python, so kafka.start must be set to "
                "earliest, a time or offsets. Records in the seed would be applied twice"
            )
        if dry_run:
            settings = settings.model_copy(update={"dead_letters": None, "on_flood": "skip"})
        self.is_connected = False
        self._topics, self._erasures_topic = settings.topics, settings.erasures_topic

        def create_topic_decoder(topic: str) -> Decoder:
            return create_decoder(topic) if topic in settings.topics else _ErasureDecoder(MAPPING)

        self._reader = TopicReader(
            settings, create_topic_decoder, self._get_partition_positions(positions), cutoff
        )
        self._cutoff = cutoff
        self._checked_cutoff: float | None = None  # the cutoff's time for which `_is_at_end` holds
        self._election = Election(
            settings, self._get_partition_offsets(positions), self._reader.has_cursor
        )
        self._election.may_read = dry_run
        self._delivered_offsets: dict[
            str, int
        ] = {}  # by source: the offset of the last batch from `read_batch`
        self._error_messages = [f"connecting to Kafka at {', '.join(settings.brokers)}"]
        self._logged_messages: set[str] = set()
        self._unreachable_sources: set[str] = set()
        self._scanned_sources: set[str] = set()
        self._is_at_end = self._has_failed = False
        # The writer epoch, and the first end offsets that were queried in it.
        self._election_end_offsets: tuple[int, dict[str, int]] | None = None
        self._needs_end_offsets = False
        self._next_end_query_at = 0.0
        self._queue = BatchQueue()
        self._enqueued_at = time.monotonic()
        self._closing = threading.Event()
        self._rereader = Rereader(settings, create_decoder, self._closing)
        read = partial(
            call_with_retries, self._connect_and_read_topics, self._closing, self._handle_read_error
        )
        self._reader_thread = self._start_thread("kafka-reader", read)
        self._election_thread = (
            None
            if dry_run
            else self._start_thread("kafka-election", self._election.run_election_loop)
        )

    def read_batch(self, timeout: float) -> Batch | None:
        """Return the next batch. Once the queue is empty, raise any background thread's error."""
        batch = self._queue.get_batch(
            timeout, self._erasures_topic if self._reader.erasures_only else None
        )
        if batch and batch.position:
            self._delivered_offsets[batch.source] = batch.position["offset"]
        return batch

    def reread_events(
        self, request: RereadPlan, positions: Mapping[str, Position]
    ) -> Future[list[Batch]]:
        """Start rereading, up to `positions`, the events that a late erase must preserve."""
        return self._rereader.start_reread(request, positions)

    def count_readable_records(self, last_source: str) -> float:
        """Return the number of readable records. During an error only `last_source` is counted,
        because a paused topic's lag cannot be consumed."""
        lags = self.lags
        return sum(filter(None, [lags.get(last_source)] if self.error_messages else lags.values()))

    def should_defer_training(self, is_new: bool, positions: Mapping[str, Position]) -> bool:
        """Return whether to defer the warm start, which lasts only until `positions` reach the end
        offsets recorded at the election."""
        return is_new and not (
            self.has_reached_election_offsets(positions) or self.is_caught_up or self.error_messages
        )

    def update_expiry_clock(self, clock: EventClock, lags: dict[str, int | None]) -> None:
        clock.update_lags(lags, self.is_caught_up)

    def interrupt_read(self) -> None:
        """Make the current or next `read_batch` return immediately."""
        self._queue.interrupt_get()

    def commit_positions(self, positions: Mapping[str, Position]) -> None:
        """Commit `positions`, which must be all stored positions, to Kafka in the background."""
        self._election.commit_offsets(self._get_partition_offsets(positions))

    def set_paused(self, paused: bool = True) -> None:
        """Pause or resume the edge topics. The erasures topic is still read while they are paused,
        and the daemon remains the writer."""
        self._reader.erasures_only = paused

    @property
    def lags(self) -> dict[str, int | None]:
        """The number of records per partition that are not yet returned. None until it is known,
        and while the leader is unreachable. A partition that has reached the cutoff is omitted
        once its batches are consumed."""
        return {
            cursor.source: None
            if cursor.end_offset is None or cursor.source in self._unreachable_sources
            else max(
                0, cursor.end_offset - self._delivered_offsets.get(cursor.source, cursor.offset)
            )
            for cursor in self._reader.cursors
            if not self._reader.is_stopped(cursor)
            or self._delivered_offsets.get(cursor.source) != cursor.offset
        }

    @property
    def next_time(self) -> float:
        """The earliest event time at which the cutoff has stopped a partition, or infinity."""
        stopped = filter(self._reader.is_stopped, self._reader.cursors)
        return min((cursor.stopped_at for cursor in stopped), default=math.inf)

    @property
    def next_batch_read_at(self) -> float:
        return self._queue.next_batch_read_at

    @property
    def is_caught_up(self) -> bool:
        """Whether every record that the topics held at the last fetch has been returned."""
        if self._cutoff and self._cutoff.time != self._checked_cutoff:
            return False
        return self._is_at_end and not self._queue and not self._queue.error

    def has_reached_election_offsets(self, positions: Mapping[str, Position]) -> bool:
        """Whether `positions` have reached the end offsets at this daemon's election, and so cover
        everything that earlier writers read. The end offsets are queried lazily, after the first
        call, so that call returns False."""
        self._needs_end_offsets = True
        if not (ends := self._election_end_offsets) or ends[0] != self.epoch:
            return False
        return all(
            positions.get(source, {}).get("offset", 0) >= end for source, end in ends[1].items()
        )

    @property
    def error_messages(self) -> list[str]:
        """Error messages that explain why some or all records are not being read."""
        return [*self._error_messages, *filter(None, [self._rereader.error_message])]

    @property
    def paused_topics(self) -> list[str]:
        """A message for each topic that the circuit breaker has paused until a restart."""
        return self._reader.paused_topics

    @property
    def epoch(self) -> int | None:
        """The writer epoch, or None unless this daemon is elected. Each takeover increases it."""
        return self._election.epoch

    @property
    def is_standby(self) -> bool:
        return self._election.is_standby

    @property
    def failed_commits(self) -> int:
        return self._election.failed_commits

    def close(self) -> None:
        """Commit the latest positions and leave the group. Blocks for a few seconds at most."""
        self._closing.set()
        if self._election_thread:
            leave_timeout = self._election.leave_group()
            self._election_thread.join(leave_timeout if self.is_connected else 1)
        self._reader_thread.join(1)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_partition_positions(
        self, positions: Mapping[str, Position]
    ) -> dict[TopicPartition, Position]:
        return index_by_partition(positions, [*self._topics, self._erasures_topic])

    def _get_partition_offsets(
        self, positions: Mapping[str, Position]
    ) -> dict[TopicPartition, int]:
        return {
            partition: position["offset"]
            for partition, position in self._get_partition_positions(positions).items()
        }

    def _start_thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                self._queue.error = error
                self.interrupt_read()

        thread = threading.Thread(target=run_target, name=name, daemon=True)
        thread.start()
        return thread

    def _connect_and_read_topics(self) -> None:
        try:
            self._reader.connect_consumer()
            self._run_read_loop()
        finally:
            self.is_connected = (
                self.is_connected and self._closing.is_set()
            )  # `close` still needs it
            self._is_at_end = False
            if not self._closing.is_set():
                self._unreachable_sources = {cursor.source for cursor in self._reader.cursors}
            self._reader.disconnect_consumer()

    def _handle_read_error(self, error: Exception) -> None:
        if not isinstance(error, errors.KafkaError | UnreachableError):
            raise error
        self._has_failed = not isinstance(error, UnreachableError)
        self._error_messages = [
            f"{'cannot read: ' if self._has_failed else ''}{describe_error(error)}"
        ]
        self._log_errors()

    def _run_read_loop(self) -> None:
        reader, end_offsets = self._reader, _EndOffsetPoller(self._reader)
        next_check_at = 0.0
        startup_ends_at = time.monotonic() + _STARTUP_SECONDS
        while not self._closing.is_set():
            now = time.monotonic()
            poll_interval = (
                _STARTUP_POLL_INTERVAL_SECONDS
                if now < startup_ends_at
                else self._get_poll_interval(now)
            )
            if now >= next_check_at:
                error_messages = self._check_cluster()
                # Keep reporting the previous failure until the new connection completes startup.
                if now >= startup_ends_at or not self._has_failed:
                    self._error_messages, self._has_failed = error_messages, False
                if now >= startup_ends_at:
                    self._log_errors()
                next_check_at = now + poll_interval
            is_standby = self.is_standby  # read before `may_read`, to detect a takeover in between
            is_reading = self._election.may_read and (
                reader.erasures_only or not self._queue.is_full
            )
            end_offsets.poll_offsets_if_due(now, is_standby=is_standby, is_reading=is_reading)
            if is_reading and reader.has_partitions:
                cutoff = self._cutoff.time if self._cutoff else None
                if self._cutoff:
                    self._scan_erases()
                self._enqueue_batches(reader.read_batches(poll_interval))
                is_end_reliable = not end_offsets.is_stale and not self._error_messages
                self._is_at_end = is_end_reliable and not reader.erasures_only and reader.is_at_end
                self._checked_cutoff = cutoff
                if is_end_reliable and self._needs_end_offsets:
                    self._record_election_end_offsets()
                if self._is_at_end:
                    self._queue.wait_until_empty(_LINGER_SECONDS)
            else:
                self._is_at_end = False
                (self._queue.wait_for_capacity if self._queue.is_full else self._closing.wait)(
                    poll_interval
                )

    def _scan_erases(self) -> None:
        """Deliver each partition's erases before its records, so that no snapshot of a replay
        contains a vertex that is erased later."""
        cursors = [
            cursor
            for cursor in self._reader.cursors
            if cursor.partition.topic in self._topics and cursor.source not in self._scanned_sources
        ]
        if cursors:
            self._enqueue_batches(self._rereader.scan_erases(cursors))
            self._scanned_sources.update(cursor.source for cursor in cursors)

    def _record_election_end_offsets(self) -> None:
        epoch, recorded_epoch = (
            self.epoch,
            self._election_end_offsets and self._election_end_offsets[0],
        )
        if (
            epoch
            and epoch != recorded_epoch
            and (self._is_at_end or time.monotonic() >= self._next_end_query_at)
        ):
            if ends := self._reader.fetch_end_offsets():
                self._election_end_offsets = epoch, ends
            else:  # delay the retry, because an offset query that times out blocks reading
                self._next_end_query_at = time.monotonic() + _END_OFFSET_INTERVAL_SECONDS

    def _get_poll_interval(self, now: float) -> float:
        is_idle = self._is_at_end and now - self._enqueued_at > _IDLE_AFTER_SECONDS
        return _IDLE_POLL_INTERVAL_SECONDS if is_idle else _POLL_INTERVAL_SECONDS

    def _check_cluster(self) -> list[str]:
        """Synchronize with the cluster metadata, and return the current error messages."""
        outage = self._reader.check_outage()
        if not outage:
            self._reader.update_assignment()
            for cursor in self._reader.cursors:
                self._delivered_offsets.setdefault(cursor.source, cursor.offset)
            self._enqueue_batches(self._reader.sync_positions())
        self._unreachable_sources = self._reader.get_unreachable_sources()
        self.is_connected = not outage
        error_messages = [outage] if outage else self._reader.get_error_messages()
        if not error_messages or self._election.is_standby:
            error_messages += filter(None, [self._election.error_message])
        return error_messages

    def _enqueue_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self._is_at_end, self._enqueued_at = False, time.monotonic()
            self._queue.put_batch(batch)

    def _log_errors(self) -> None:
        """Log each error message once, until it is cleared."""
        error_messages = self._error_messages
        for message in error_messages:
            if message not in self._logged_messages:
                log.warning("%s", message)
        if self._logged_messages and not error_messages:
            log.info("reading %s", ", ".join(self._topics))
        self._logged_messages = set(error_messages)
