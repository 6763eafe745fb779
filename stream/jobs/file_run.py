"""`run --input`: the pipeline on a file or a pipe, with no broker and no port."""

import logging
from itertools import compress
from pathlib import Path

import numpy as np

from ripplewalk.engine.erasure.tombstones import FORWARDED_SOURCE
from ripplewalk.engine.errors import ShutdownError, UsageError
from ripplewalk.engine.events import ERASE, Batch
from ripplewalk.engine.execution.base import ApplyResult
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.files.source import FileSource
from ripplewalk.stream.jobs.erase_forwarder import EraseForwarder
from ripplewalk.stream.jobs.opening import format_summary, open_configured_pipeline
from ripplewalk.stream.jobs.replay import Replay
from ripplewalk.stream.support.cutoff import Cutoff
from ripplewalk.stream.support.reject_log import RejectLog, log_outdated_events
from ripplewalk.stream.support.signals import StopSignal
from ripplewalk.stream.support.terminal import ProgressCallback, format_count, show_progress
from ripplewalk.stream.surprises.reporter import SurpriseReporter

log = logging.getLogger(__name__)

_BACKTEST_STEP_SIZE = 1000


def run_file(
    settings: Settings, path: str, columns: str | None, step_size: int | None, cutoff: Cutoff | None
) -> int:
    """Run the pipeline on the file at `path`. Return the number of rejected lines."""
    if path != "-" and not Path(path).exists():  # validate `path` before creating a state
        raise UsageError(f"cannot read {path}: there is no such file or directory")
    stop_signal, scores_path = StopSignal(), settings.surprises.file
    with open_configured_pipeline(settings) as pipeline:
        engine, store, counters = pipeline.engine, pipeline.store, pipeline.store.counters
        rejected_before, outdated_before = counters.rejected, counters.outdated
        if scores_path and not step_size and not engine.stats.vertex_count:
            step_size = _BACKTEST_STEP_SIZE
            log.info("using --step %d, since surprises.file scores trained vertices", step_size)
        replay = Replay(pipeline, cutoff) if cutoff else None
        with show_progress("reading", "bytes") as report:
            monitor = _ReadMonitor(report)
            source = FileSource(
                path, settings.input, settings.graph, columns, store, cutoff, monitor.record_bytes
            )
            source.is_streaming &= not step_size
            forwarder = EraseForwarder(settings.kafka, store, FORWARDED_SOURCE)
            observers = [monitor, RejectLog("line"), forwarder]
            if scores_path:
                space_id = store.origin.space_id
                observers.append(SurpriseReporter(settings.surprises, None, engine.view, space_id))
            pipeline.connect_source(source, observers, stop_signal.__bool__, step_size)
            pipeline.run_until(
                lambda: (
                    source.is_caught_up
                    and not (replay and replay.finish_interval(source.next_time))
                )
            )
        store.commit_changes()
        if not pipeline.is_trained():
            with show_progress("training", "vertices") as report:
                pipeline.train_pending_vertices(report)
        log_outdated_events(counters.outdated - outdated_before)
        if monitor.unknown_erase_count:
            log.warning(
                "%s found no such vertex. A file's ids get input.src_prefix, and "
                "`ripplewalk erase` expects the prefixed ids",
                format_count(monitor.unknown_erase_count, "erase"),
            )
        if scores_path and not scores_path.stat().st_size:
            log.warning(
                "nothing was written to surprises.file, as no new edge joined two trained "
                "vertices: try a smaller --step"
            )
        if stop_signal:
            raise ShutdownError(
                f"stopped before the end, with {format_summary(engine)}. The events read are stored"
                + ("" if path == "-" else ", and the same command resumes from there")
            )
        return counters.rejected - rejected_before


class _ReadMonitor(PipelineObserver):
    """Counts erases of unknown ids, and reports progress in bytes applied rather than bytes read:
    with --step, one batch can take most of the run."""

    def __init__(self, report: ProgressCallback) -> None:
        self._report = report
        # Current batch's byte range; total size.
        self._start_byte = self._stop_byte = self._total_bytes = 0
        self.unknown_erase_count = self._event_count = self._applied_count = 0

    def record_bytes(self, read_bytes: int, total_bytes: int) -> None:
        self._start_byte, self._stop_byte = self._stop_byte, read_bytes
        self._total_bytes = total_bytes

    def handle_batch_start(self, batch: Batch) -> None:
        self._event_count, self._applied_count = len(batch.events), 0

    def handle_apply_result(self, batch: Batch, result: ApplyResult) -> None:
        if batch.is_lookahead:
            return
        # Count ids, because a mapping with several edges repeats a line's erase for each.
        erases = np.flatnonzero(result.events.op == ERASE)
        ids, rows = result.events[erases].src, result.src[erases]
        self.unknown_erase_count += len(set(ids) - set(compress(ids, rows >= 0)))
        self._applied_count += len(batch.events)
        if self._total_bytes:
            fraction = self._applied_count / self._event_count if self._event_count else 1
            applied_bytes = self._start_byte + fraction * (self._stop_byte - self._start_byte)
            self._report(applied_bytes, self._total_bytes)
