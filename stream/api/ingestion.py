"""Validates the edges of one Python call, and applies them through the pipeline."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ripplewalk.engine.erasure.tombstones import COMMAND_SOURCE, FORWARDED_SOURCE
from ripplewalk.engine.errors import ShutdownError, UsageError
from ripplewalk.engine.events import ADD, ERASE, Batch, Events
from ripplewalk.engine.graph.event_clock import EventClock
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.pipeline.source import Positions, Source, TableSource
from ripplewalk.stream.api.worker import Task
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.files.edges import read_edges, suppress_reader_logs
from ripplewalk.stream.files.source import FileSource
from ripplewalk.stream.jobs.erase_forwarder import EraseForwarder
from ripplewalk.stream.support.reject_log import log_outdated_events
from ripplewalk.stream.support.terminal import format_count
from ripplewalk.stream.tables.advice import to_python_advice

log = logging.getLogger(__name__)


class _DeferredTableSource(TableSource):
    """Leaves all training to `train_pending`, and lets edges expire as a file does."""

    def should_defer_training(self, is_new: bool, positions: Positions) -> bool:
        return True

    def update_expiry_clock(self, clock: EventClock, lags: dict[str, int | None]) -> None:
        clock.update_lags({})


class _ProgressObserver(PipelineObserver):
    def __init__(self, task: Task) -> None:
        self._task = task

    def handle_batch_start(self, batch: Batch) -> None:
        if not batch.is_lookahead:
            self._task.completed_count += len(batch.events)


def apply_table(
    pipeline: Pipeline, settings: Settings, batches: Sequence[Batch], task: Task
) -> None:
    task.report_progress(0, sum(len(batch.events) for batch in batches))
    _apply_source(pipeline, settings, _DeferredTableSource(batches), task)


def apply_erases(pipeline: Pipeline, settings: Settings, ids: list[str], task: Task) -> None:
    batch = Batch(COMMAND_SOURCE, Events.from_columns(ids, ids, op=ERASE), None)
    forwarder = EraseForwarder(
        settings.kafka, pipeline.store, COMMAND_SOURCE, bool(settings.kafka.model_fields_set)
    )
    _apply_source(pipeline, settings, _DeferredTableSource([batch]), task, forwarder)


def validate_file(path: Path, settings: Settings, columns: str | None, task: Task) -> int:
    """Read all of `path`, unless a stop is requested, and return its number of events."""
    with suppress_reader_logs():
        return sum(len(batch.events) for batch in _read_file(path, settings, columns, task))


def read_file_as_op(
    path: Path, settings: Settings, columns: str | None, op: int, task: Task
) -> list[Batch]:
    """Return the edges of `path` as events of type `op`, without positions."""
    batches = []
    for batch in _read_file(path, settings, columns, task):
        if not np.isin(batch.events.op, (ADD, op)).all():
            raise UsageError(f"{path} contains erases: pass it to add_edges")
        events = replace(batch.events, op=np.full_like(batch.events.op, op))
        batches.append(replace(batch, events=events, position=None))
    return batches


def apply_file(
    pipeline: Pipeline, settings: Settings, path: Path, columns: str | None, task: Task
) -> None:
    """Apply the lines of `path` after its stored position, as `ripplewalk run --input` does.
    `task.total_count` is the number of events in the whole file."""
    source = FileSource(
        os.fspath(path.absolute()),
        settings.input,
        settings.graph,
        columns,
        pipeline.store,
        None,
        lambda done, total: None,
    )
    with _translate_advice():
        _apply_source(pipeline, settings, source, task)
    if (skipped_count := int((task.total_count or 0) - task.completed_count)) > 0:
        log.warning(
            "skipped %s of %s that an earlier call has read. To apply them again, pass a frame",
            format_count(skipped_count, "event"),
            path,
        )


def _read_file(path: Path, settings: Settings, columns: str | None, task: Task) -> Iterator[Batch]:
    if not (path.is_file() or path.is_dir()):
        raise UsageError(f"cannot read {path}: it is not an existing regular file or directory")
    with _translate_advice():
        for batch in read_edges(path.absolute(), settings.input, settings.graph, columns):
            if batch.rejects:
                location, reject = batch.source.removeprefix("file:"), batch.rejects[0]
                raise UsageError(f"{location}, line {reject.offset}: {reject.reason}")
            if task.is_stop_requested:
                return
            yield batch


@contextmanager
def _translate_advice() -> Iterator[None]:
    try:
        yield
    except (UsageError, ShutdownError) as error:
        raise type(error)(to_python_advice(str(error))) from None


def _apply_source(
    pipeline: Pipeline,
    settings: Settings,
    source: Source,
    task: Task,
    forwarder: EraseForwarder | None = None,
) -> None:
    """Apply and commit all of `source`. A stop request is ignored, because a caller could not
    repeat a partly applied call without adding some weights twice."""
    store, counters = pipeline.store, pipeline.store.counters
    outdated_before, rejected_before = counters.outdated, counters.rejected
    forwarder = forwarder or EraseForwarder(settings.kafka, store, FORWARDED_SOURCE)
    pipeline.connect_source(source, [_ProgressObserver(task), forwarder])
    applied_before, erasures_before = counters.applied, store.head.erasures
    try:
        pipeline.run_until(lambda: pipeline.is_caught_up)
    except ShutdownError as error:
        error.add_note(f"The first {counters.applied - applied_before:,} events were applied.")
        store.commit_changes()
        raise
    store.commit_changes()
    if store.head.erasures > erasures_before:
        store.flush()  # purges the erased data now, because a notebook may never call `close`
    log_outdated_events(counters.outdated - outdated_before)
    if rejected_count := counters.rejected - rejected_before:
        events = format_count(rejected_count, "event")
        log.warning("rejected %s that would overflow the weight of an edge", events)
