"""The main loop of every run: read, filter by tombstones, apply, expire, train, commit, publish."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from ripplewalk.engine.errors import ShutdownError
from ripplewalk.engine.events import MAX_WEIGHT, Batch, Events, Reject
from ripplewalk.engine.execution.base import IDLE_THRESHOLD_SECONDS, ApplyResult, BaseEngine
from ripplewalk.engine.pipeline.admission import AdmissionController, MemoryLimiter, count_records
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.pipeline.scheduler import TrainingScheduler
from ripplewalk.engine.pipeline.source import Source, TableSource
from ripplewalk.engine.pipeline.training_progress import ProgressCallback, TrainingProgress
from ripplewalk.engine.snapshot.schedule import SnapshotScheduler
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.times import get_latest_time

# A commit waits for the disk, so several batches share one, and training does not wait for it.
# After a crash, the uncommitted batches are read again from the source.
COMMIT_SECONDS = 0.25
_IDLE_TIMEOUT_SECONDS = 0.25
# Time limits for the phases of an iteration, which bound the delay of signals and commits.
_READ_SECONDS, _TRAIN_SECONDS, _EXPIRY_SECONDS = 0.05, 0.1, 0.002
_MAINTENANCE_SECONDS_PER_EVENT = 5e-6  # exceeds the time to expire or checkpoint one edge
# Reading takes priority over training from the first count of unread events, until fewer than
# the second are left.
_BACKLOG_START_EVENTS, _BACKLOG_END_EVENTS = 10_000, 2000
_BACKLOG_TIMEOUT_SECONDS = 0.5  # read timeout during a backlog, before training resumes


class Pipeline:
    """Not thread-safe. Run modes differ only in their source and their stop condition."""

    def __init__(self, engine: BaseEngine, store: Store) -> None:
        self.engine, self.store = engine, store
        self.resources = ExitStack()  # resources that `Pipeline.close` releases
        self.schedule: SnapshotScheduler | None = None
        self.memory_limiter: MemoryLimiter | None = None
        self._commit_deadline: float | None = None
        self._events_since_maintenance = 0
        self._uncommitted_erased_ids: list[str] = []
        self.connect_source(TableSource())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Flush, unless an error may have left a batch partly applied."""
        with self.resources:
            if error_type is None or issubclass(error_type, ShutdownError):
                self.store.flush()

    def close(self) -> None:
        """Release all resources. Uncommitted changes are dropped, as in a crash."""
        self.resources.close()

    def connect_source(
        self,
        source: Source,
        observers: Sequence[PipelineObserver] = (),
        is_stop_requested: Callable[[], bool] = lambda: False,
        step_size: int | None = None,
    ) -> None:
        """With `step_size`, all pending work is trained after every `step_size` events."""
        self.source, self.observers, self.is_stop_requested = source, observers, is_stop_requested
        self.admission = AdmissionController(source, self.store, self.memory_limiter)
        self.is_caught_up = False  # whether every available batch is applied; thread-safe
        self.is_busy = True  # whether training or maintenance is pending
        self.has_timed_out = False  # whether the last iteration's read timed out
        self._step_size, self._events_in_step = step_size, 0
        self._scheduler, self._has_backlog = TrainingScheduler(), False
        self._events_per_record, self._next_acknowledgement_at = 1.0, 0.0
        self._update_expiry_clock()

    @property
    def seconds_until_commit(self) -> float | None:
        """Seconds until the next commit is due, or None if every applied batch is committed."""
        deadline = self._commit_deadline
        return None if deadline is None else max(0, deadline - time.monotonic())

    def run_until(self, is_finished: Callable[[], bool]) -> None:
        """Run iterations until `is_finished` returns true after one, or a stop is requested."""
        while not self.is_stop_requested():
            self.run_iteration()
            if is_finished():
                return

    def run_iteration(self) -> None:
        self._read_batches()
        if not self.admission.buffered_batches and self.source.should_defer_training(
            self.engine.is_new, self.store.positions
        ):
            self._has_backlog = True
            self._scheduler.record_training_time()
        if not (self._scheduler.can_defer_training() and self._has_backlog):
            self._train_time_slice()
        self._update_expiry_clock()
        if time.monotonic() >= self._next_acknowledgement_at:
            self._next_acknowledgement_at = time.monotonic() + _IDLE_TIMEOUT_SECONDS
            self.acknowledge_positions()
        self.is_busy = self.run_maintenance() or self.engine.pending_count > 0
        self.is_caught_up = self.source.is_caught_up and not self.admission.buffered_batches
        for observer in self.observers:
            observer.handle_iteration_end()

    def train_pending_vertices(self, report: ProgressCallback = lambda done, total: None) -> None:
        """Train until `is_trained` or a stop request, without reading or expiring."""
        progress = TrainingProgress(self.engine, report)
        while not (self.is_stop_requested() or self.is_trained()):
            self._train_round()
            progress.report_progress()
            self.run_maintenance(includes_expiry=False)

    def is_trained(self) -> bool:
        """Return whether no training is pending, or can become pending again after a failure."""
        if self.engine.can_lose_training and not self.engine.pending_count:
            self.store.write_checkpoint()
        return not self.engine.pending_count

    def is_idle(self) -> bool:
        """Return whether no reading, edge expiry or training is pending."""
        if self.engine.pending_count or not self.is_caught_up:
            return False
        self._update_expiry_clock()
        self.expire_edges()
        return self.is_trained()

    def acknowledge_positions(self) -> None:
        if not self.engine.get_error_messages():
            self.source.commit_positions(self.store.positions)

    def apply_batch(self, batch: Batch, reread: Iterable[Batch] = ()) -> ApplyResult:
        """Change the graph. `reread` has the events that `Store.plan_reread` requested. Nothing
        is durable until the next commit."""
        result = self._apply_and_record(batch, reread)
        self._notify_observers(batch, result)
        return result

    def _apply_and_record(self, batch: Batch, reread: Iterable[Batch]) -> ApplyResult:
        store, counters = self.store, self.store.counters
        current = self._drop_outdated_events(batch)
        store.tombstones.clear_lookahead(batch)
        clock = None if batch.is_lookahead else store.expiry_clock.observe_batch(current)
        events, result = current.events, self._apply_graph_changes(current, clock)
        rejects = batch.rejects + [_reject_overflow(events, index) for index in result.overflowed]
        store.rejects.add_rejects(batch.source, self._redact_rejects(rejects))
        if len(erases := current.erase_indices):
            store.record_erases(current.select_events(erases))
            self._uncommitted_erased_ids += events[erases].src
        for reread_batch in reread:
            self._apply_graph_changes(self._drop_outdated_events(reread_batch))
        if not batch.is_lookahead:  # lookahead erases are counted when they are redelivered
            store.record_position(current)
            store.head.event_time = get_latest_time(events.time, store.head.event_time)
            counters.applied += len(batch.events) - len(result.overflowed)
            repeated_erase_count = len(batch.erase_indices) - len(erases)
            counters.outdated += len(batch.events) - len(events) - repeated_erase_count
            counters.rejected += len(rejects)
            counters.ignored += batch.ignored_count
            counters.removals += batch.events.removal_count
            counters.missing += result.missing_count
        if self._commit_deadline is None:
            self._commit_deadline = time.monotonic() + COMMIT_SECONDS
        return result

    def _notify_observers(self, batch: Batch, result: ApplyResult) -> None:
        if batch.rejects:
            batch = replace(batch, rejects=self._redact_rejects(batch.rejects))
        for observer in self.observers:
            self.engine.run_with_retry(partial(observer.handle_apply_result, batch, result))

    def _redact_rejects(self, rejects: list[Reject]) -> list[Reject]:
        tombstones = self.store.tombstones
        return self.store.rejects.redact_erased_ids(rejects, tombstones) if tombstones else rejects

    def expire_edges(self, max_seconds: float = math.inf) -> bool:
        """Delete expired edges for up to about `max_seconds`. Return whether any may be left."""
        if not self.engine.settings.graph.expire_after:
            return False
        deadline, now = time.monotonic() + max_seconds, self.store.expiry_clock.advance_time()
        while (changes := self.engine.expire_edges(now)) is not None:
            if len(changes.edges):
                self.store.counters.expired_edges += len(changes.edges)
                self.store.counters.expired_vertices += len(changes.vertices)
                self.store.record_changes(changes)
            if time.monotonic() >= deadline:
                return True
        return False

    def run_maintenance(self, includes_expiry: bool = True) -> bool:
        """Do a few milliseconds of commit, snapshot, expiry and checkpoint work. Return whether
        more is due. This may commit, so no batch may be partly applied."""
        if self.seconds_until_commit == 0:
            self.store.commit_changes()
            self._commit_deadline = None
        if self.schedule:
            self.schedule.start_snapshot_if_due()
        self.engine.recover_shards()
        extra_seconds = self._events_since_maintenance * _MAINTENANCE_SECONDS_PER_EVENT
        self._events_since_maintenance = 0
        is_expiring = includes_expiry and self.expire_edges(_EXPIRY_SECONDS + extra_seconds)
        return self.store.run_maintenance(extra_seconds) or is_expiring

    def _read_batches(self) -> None:
        timeout = self._get_read_timeout()
        admitted = self._take_batch(timeout)
        self.has_timed_out = admitted is None and timeout >= _IDLE_TIMEOUT_SECONDS
        threshold = _BACKLOG_END_EVENTS if self._has_backlog else _BACKLOG_START_EVENTS
        self._has_backlog, started_at = False, time.monotonic()
        while admitted:
            batch, reread = admitted
            self._process_batch(batch, reread)
            unread = self.source.count_readable_records(batch.source) * self._events_per_record
            # At a low rate, take only batches read before this iteration, or training would starve.
            is_low_rate = unread + len(batch.events) < _BACKLOG_END_EVENTS
            continues = not is_low_rate or self.source.next_batch_read_at < started_at
            continues &= time.monotonic() < started_at + _READ_SECONDS
            admitted = self._take_batch(0) if continues and not self.is_stop_requested() else None
            self._has_backlog = unread >= threshold and not admitted
        if not self.source.is_live and self.source.is_caught_up:
            self.expire_edges()  # edges expire even if the source returned no batch

    def _get_read_timeout(self) -> float:
        if self._has_backlog and not self._scheduler.is_overdue:
            return _BACKLOG_TIMEOUT_SECONDS
        if self.is_busy:
            return 0
        commit_delay = self.seconds_until_commit
        timeout = _IDLE_TIMEOUT_SECONDS if commit_delay is None else commit_delay
        # Checkpoints are throttled for IDLE_THRESHOLD_SECONDS after training, so wake then.
        return min(timeout, IDLE_THRESHOLD_SECONDS) if self.engine.is_learning else timeout

    def _take_batch(self, timeout: float) -> tuple[Batch, list[Batch]] | None:
        admitted = self.admission.take_batch(timeout)
        if not self.engine.pending_count:
            self._scheduler.record_training_time()
        return admitted

    def _process_batch(self, batch: Batch, reread: list[Batch]) -> None:
        for observer in self.observers:
            observer.handle_batch_start(batch)
        if batch.events:
            self._events_per_record = len(batch.events) / count_records(batch.events)
        if self._step_size and not batch.is_lookahead:
            batch = self._apply_whole_steps(batch, self._step_size)
        # A query for an unknown id waits for this lock. Committing an erase under it means that no
        # restart or backup can restore a vertex that a query has reported as unknown.
        has_erases = len(batch.erase_indices) > 0
        with self.engine.view.lock if has_erases else nullcontext():
            result = self._apply_and_record(batch, reread)
            if erased_ids := self._uncommitted_erased_ids:
                self._uncommitted_erased_ids = []
                for observer in self.observers:
                    observer.handle_erases(erased_ids)
                self.store.commit_changes()
        self._notify_observers(batch, result)
        if not self.source.is_live:
            self.expire_edges()  # no time limit, so that the result is deterministic

    def _apply_whole_steps(self, batch: Batch, step_size: int) -> Batch:
        """Apply and train each step that ends in `batch`. Return the remainder, which carries the
        position. Nothing may be committed until that is applied."""
        start, event_count = 0, len(batch.events)
        while (stop := start + step_size - self._events_in_step) <= event_count:
            if self.is_stop_requested():
                break
            step = batch.select_events(slice(start, stop))
            self.apply_batch(replace(step, position=None, rejects=[], ignored_count=0))
            self.expire_edges()
            while self._train_round():
                pass
            start, self._events_in_step = stop, 0
        self._events_in_step += event_count - start
        return batch.select_events(slice(start, None))

    def _train_time_slice(self) -> None:
        # New edges accumulate during training. Larger batches cost less per edge, so throughput
        # rises with load.
        deadline = time.monotonic() + _TRAIN_SECONDS
        while self._train_round():
            self._scheduler.record_training_time()
            if not self._scheduler.is_overdue and (
                self._has_backlog or time.monotonic() >= deadline
            ):
                break

    def _train_round(self) -> bool:
        """Train one round. Return False if no work is pending or a stop is requested."""
        if self.is_stop_requested() or not self.engine.train_next_round():
            return False
        for observer in self.observers:
            observer.handle_round_end()
        return True

    def _update_expiry_clock(self) -> None:
        # With stale lags, the expiry clock could run ahead of a slow partition.
        if self.engine.settings.graph.expire_after:
            self.source.update_expiry_clock(self.store.expiry_clock, self.admission.lags)

    def _drop_outdated_events(self, batch: Batch) -> Batch:
        is_outdated = self.store.tombstones.find_outdated_events(batch)
        return batch.select_events(~is_outdated) if is_outdated.any() else batch

    def _apply_graph_changes(self, batch: Batch, clock: np.ndarray | None = None) -> ApplyResult:
        result = self.engine.apply_events(batch.events, clock)
        if len(batch.events):
            self.store.record_changes(result.changes)
            self.store.history.record_vertex_timestamps(batch, result.src, result.dst)
            self._events_since_maintenance += len(batch.events)
        return result


def _reject_overflow(events: Events, index: int) -> Reject:
    text = f"{events.src[index]} {events.dst[index]} {events.weight[index]}"
    reason = f"the edge's weights would sum to more than {MAX_WEIGHT:g}"
    return Reject(int(events.offset[index]), reason, text.encode())
