"""The change feed's writer, which runs in the daemon.

The writer persists no state. After each start or failover, it reads the topic, claims it with a
higher epoch, publishes every vertex and tombstones every other id in the topic. It keeps reading,
to overwrite late records from a superseded writer, which compaction would otherwise retain.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from itertools import groupby

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.runtime.throttle import BACKGROUND_CPU_FRACTION, Throttle
from ripplewalk.stream.changefeed.messages import StatusRecord, WriterId
from ripplewalk.stream.changefeed.outbox import Outbox
from ripplewalk.stream.changefeed.reader import FeedReader, FeedRecord, TopicLostError
from ripplewalk.stream.changefeed.settings import ChangesSettings
from ripplewalk.stream.changefeed.topic import STATUS_INTERVAL_SECONDS, FeedProducer, prepare_topic
from ripplewalk.stream.kafka.retry import RetryingWorker
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_BATCH_SIZE = 512
_IDLE_POLL_SECONDS = 0.25
_METADATA_TIMEOUT_SECONDS = 1
_RANKER_INTERVAL_SECONDS, _MIN_RANKER_STEPS = 60, 100
# The delay before claiming a topic that has a higher epoch, which may belong to a newer writer.
_TAKEOVER_DELAY_SECONDS = 30


class ChangeFeedWriter:
    """Publishes the feed on a thread. `epoch` returns None unless this daemon is elected.

    Nothing is published until `caught_up` has returned true, because a lagging state would restore
    erased vertices and tombstone those that it has not read yet.
    """

    def __init__(
        self,
        settings: ChangesSettings,
        kafka: KafkaSettings,
        engine: BaseEngine,
        space_id: str,
        registry: CollectorRegistry,
        epoch: Callable[[], int | None],
        caught_up: Callable[[], bool],
    ) -> None:
        assert settings.topic
        self._settings, self._topic, self._kafka = settings, settings.topic, kafka
        self._engine, self._space_id = engine, space_id
        self._get_epoch, self._caught_up = epoch, caught_up
        self._outbox = Outbox(engine.view, engine.ranker.activity, space_id, settings.distance)
        self._records = Counter(
            "ripplewalk_changes_records",
            "Change feed records that the broker has acknowledged.",
            ["kind"],
            registry=registry,
        )
        self._pending_gauge = Gauge(
            "ripplewalk_changes_pending",
            "Vertices that the change feed has yet to examine in its current pass.",
            registry=registry,
        )
        self._elected_epoch: int | None = None
        self._elected_at = 0.0
        self._is_lagging = True
        self._stamp: WriterId | None = None  # None until this writer has claimed the topic
        self._last_claimed = 0
        self._partitions = 0
        self._is_complete = self._is_status_due = False
        self._is_topic_lost = False  # True from a TopicLostError until the next claim
        self._announced_at, self._announced_steps = 0.0, 0
        self._unsent = np.empty(0, np.int64)  # rows to publish before the space is complete
        # The counts of requested and completed `drain_changes` calls.
        self._drains_requested = self._drains_completed = 0
        self._worker = RetryingWorker("change feed", self._run_writer)
        self._worker.start_thread()

    @property
    def problems(self) -> list[str]:
        return [problem] if (problem := self._worker.error_message) else []

    def raise_if_failed(self) -> None:
        self._worker.raise_if_failed()

    def drain_changes(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds for all changes to be published. Return True on success."""
        self._drains_requested = drain_number = self._drains_requested + 1
        deadline = time.monotonic() + timeout
        while (
            self._drains_completed < drain_number
            and self._get_epoch()
            and time.monotonic() < deadline
        ):
            self.raise_if_failed()
            time.sleep(0.01)
        return self._drains_completed >= drain_number

    def close(self) -> None:
        self._worker.close()

    def _run_writer(self) -> None:
        try:
            self._write_feed()
        except TopicLostError:
            self._is_topic_lost = True
            raise

    def _write_feed(self) -> None:
        self._stamp = None
        prepare_topic(self._kafka, self._topic, self._settings.partitions)
        with (
            closing(FeedReader(self._kafka, self._topic)) as self._reader,
            closing(
                FeedProducer(self._kafka, self._topic, self._handle_blocked_send)
            ) as self._producer,
        ):
            due = 0.0
            while not self._worker.closing.is_set():
                if not self._prepare_writer():
                    self._poll_topic(_IDLE_POLL_SECONDS if self._elected_epoch is None else 0.02)
                elif time.monotonic() >= self._announced_at + STATUS_INTERVAL_SECONDS:
                    self._publish_status()
                elif time.monotonic() >= due or self._drains_requested > self._drains_completed:
                    due = time.monotonic() + self._settings.interval
                    try:
                        self._publish_changes()
                    except ShardUnavailableError:  # unpublished rows remain due for the next pass
                        self._poll_topic(_IDLE_POLL_SECONDS)
                else:
                    self._poll_topic(min(due - time.monotonic(), _IDLE_POLL_SECONDS))

    def _prepare_writer(self) -> bool:
        if self._elected_epoch != (elected_epoch := self._get_epoch()):
            self._elected_epoch, self._elected_at, self._is_lagging = (
                elected_epoch,
                time.monotonic(),
                True,
            )
        if elected_epoch is None:
            return False
        if self._stamp is None and self._reader.is_caught_up:
            self._claim_topic(elected_epoch)
        self._is_lagging = self._is_lagging and not self._caught_up()
        return self._stamp is not None and not self._is_lagging

    def _claim_topic(self, elected_epoch: int) -> None:
        reader = self._reader
        last = reader.latest_writer
        if last is None and reader.foreign_record_count:
            raise UsageError(f"changes.topic: {self._topic} holds other data. Specify a new topic")
        if last and last.epoch >= elected_epoch and last.epoch != self._last_claimed:
            too_soon = time.monotonic() < self._elected_at + _TAKEOVER_DELAY_SECONDS
            if too_soon or last.space_id != self._space_id:
                self._worker.report_error(
                    f"a newer writer (space {last.space_id}) owns {self._topic}"
                )
                return
        self._last_claimed = max(elected_epoch, last.epoch + 1 if last else 0)
        self._stamp = WriterId(self._space_id, self._last_claimed)
        self._partitions = reader.partition_count
        # A retried send may have written a `complete` status to a recreated, incomplete topic.
        status = None if self._is_topic_lost else reader.complete_status
        self._is_complete = self._build_status_record(complete=True).is_consistent_with(status)
        self._unsent = self._outbox.mark_all_rows_unpublished()
        self._publish_status()
        self._is_topic_lost = False
        log.info("writing the change feed to %s, with epoch %d", self._topic, self._last_claimed)

    def _publish_changes(self) -> None:
        """Publish every changed vector. A long pass also publishes new tombstones periodically."""
        drain_number = self._drains_requested
        self._send_tombstones()
        rows, deferred_rows = self._outbox.get_due_rows()
        next_scan_at = time.monotonic() + self._settings.interval
        for start in range(0, len(rows), _BATCH_SIZE):
            throttle = Throttle(BACKGROUND_CPU_FRACTION)
            self._pending_gauge.set(len(rows) - start)
            self._send_records(
                "vector", list(self._outbox.encode_changed_rows(rows[start : start + _BATCH_SIZE]))
            )
            self._poll_topic(0)
            if self._engine.is_learning and drain_number == self._drains_completed:
                self._worker.closing.wait(throttle.compute_sleep_seconds())
            if self._worker.closing.is_set() or not self._stamp or self._get_epoch() is None:
                return
            if time.monotonic() >= next_scan_at:
                next_scan_at = time.monotonic() + self._settings.interval
                self._send_tombstones()
        self._pending_gauge.set(0)
        self._unsent = np.intersect1d(self._unsent, deferred_rows, assume_unique=True)
        self._is_status_due |= self._is_ranker_update_due()
        if self._is_status_due or not (self._is_complete or len(self._unsent)):
            self._is_complete |= not len(self._unsent)
            self._publish_status()
        self._drains_completed = drain_number

    def _send_tombstones(self) -> None:
        deleted_ids = self._outbox.scan_changes()
        for start in range(0, len(deleted_ids), _BATCH_SIZE):
            self._send_records(
                "tombstone", [(vertex, None) for vertex in deleted_ids[start : start + _BATCH_SIZE]]
            )

    def _send_records(self, record_type: str, records: list) -> None:
        assert self._stamp
        self._producer.send_records(self._stamp, self._partitions, records)
        self._records.labels(record_type).inc(len(records))

    def _build_status_record(self, complete: bool) -> StatusRecord:
        view, space_id = self._engine.view, self._space_id
        link_model, directed = view.scorer.default_model, view.scorer.directed
        ranker = self._engine.ranker.view.light.astype("<f4").tobytes()
        return StatusRecord(
            space_id, self._partitions, complete, view.widths, link_model, directed, ranker
        )

    def _is_ranker_update_due(self) -> bool:
        """Return whether to republish the ranker: after 25% more steps, or after an interval."""
        new_steps = self._engine.ranker.step_count - self._announced_steps
        is_interval_over = time.monotonic() >= self._announced_at + _RANKER_INTERVAL_SECONDS
        return abs(new_steps) > (
            0 if is_interval_over else max(self._announced_steps / 4, _MIN_RANKER_STEPS)
        )

    def _publish_status(self) -> None:
        assert self._stamp
        # A `complete` status is valid only for the topic that received the vertices.
        while self._is_complete and not self._reader.refresh_metadata(_METADATA_TIMEOUT_SECONDS):
            self._handle_blocked_send(None)
            self._worker.report_error(self._reader.outage_message)
        self._reader.check_topic()
        self._announced_steps = self._engine.ranker.step_count
        self._producer.send_status_record(self._stamp, self._build_status_record(self._is_complete))
        self._is_status_due, self._announced_at = False, time.monotonic()

    def _poll_topic(self, timeout_seconds: float) -> None:
        """Poll the topic, and schedule an overwrite of each record that another writer produced."""
        changes = self._reader.poll_records(max(timeout_seconds, 0))
        latest = self._reader.latest_writer
        if self._stamp and latest and latest.epoch > self._stamp.epoch:
            self._stamp, self._elected_at = None, time.monotonic()
        others = [change for change in changes if change.writer_id != self._stamp]
        self._is_status_due |= any(not change.id for change in others)
        for deleted, run in groupby((change for change in others if change.id), _is_tombstone):
            self._outbox.schedule_overwrite([change.id for change in run], deleted)
        if self._stamp or self._elected_epoch is None:
            self._worker.report_error(self._reader.outage_message)

    def _handle_blocked_send(self, cause: str | None) -> None:
        if self._worker.closing.is_set():
            raise RipplewalkError("stopped before the broker acknowledged all records")
        self._reader.check_topic()
        if cause:
            self._worker.report_error(f"cannot reach Kafka at {cause}")


def _is_tombstone(change: FeedRecord) -> bool:
    return change.value is None and not change.is_superseded
