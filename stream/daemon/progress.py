"""The daemon's progress. The pipeline's thread writes it, and metrics and queries read it."""

import logging
import time
from contextlib import suppress

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.execution.base import ApplyResult
from ripplewalk.engine.monitor.link_auc import LinkAuc
from ripplewalk.engine.monitor.live_recall import LiveRecall
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.stream.daemon.freshness import Freshness
from ripplewalk.stream.jobs.opening import format_summary

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60
_SKIP_IF_UNAVAILABLE = suppress(ShardUnavailableError)  # monitors may skip a sample


class Progress(PipelineObserver):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._engine = pipeline, pipeline.engine
        view = self._engine.view
        self.freshness, self.link_auc = Freshness(), LinkAuc(view)
        self.recall = LiveRecall(view, self._engine.ranker.view)
        self.last_iteration_at = time.monotonic()
        self._update_counts()
        self._logged_counts, self._next_log_at = (
            self.applied_and_pending_counts,
            self.last_iteration_at + _LOG_INTERVAL_SECONDS,
        )

    @property
    def lag(self) -> int | None:
        """The number of unread records. None until every partition's end offset is known."""
        lags = list(self._pipeline.admission.lags.values())
        return None if not lags or None in lags else sum(filter(None, lags))

    def handle_batch_start(self, batch: Batch) -> None:
        with _SKIP_IF_UNAVAILABLE:
            self.recall.observe_events(batch.events)

    def handle_apply_result(self, batch: Batch, result: ApplyResult) -> None:
        if batch.events:
            with _SKIP_IF_UNAVAILABLE:
                self.link_auc.observe_edges(result)
            self.freshness.record_batch(result.sequence_number, batch.read_at, len(batch.events))
        self._update_counts()

    def handle_round_end(self) -> None:
        self._pipeline.store.store_coordinates()  # the vectors are now visible to queries
        self._update_counts()

    def handle_iteration_end(self) -> None:
        self._update_counts()
        with _SKIP_IF_UNAVAILABLE:
            self.recall.resume_ranking()
        self.last_iteration_at = time.monotonic()
        if (
            self.last_iteration_at >= self._next_log_at
            and self.applied_and_pending_counts != self._logged_counts
        ):
            self._logged_counts = self.applied_and_pending_counts
            self._next_log_at = self.last_iteration_at + _LOG_INTERVAL_SECONDS
            log.info("%s, lag %s", format_summary(self._engine), f"{self.lag or 0:,}")

    def _update_counts(self) -> None:
        self.freshness.record_trained_batches(self._engine.trained_sequence_number)
        # (events applied, vertices pending), replaced as a pair between steps. Read midway through
        # a step, the engine's own counters could wrongly show that no work is left.
        self.applied_and_pending_counts = (
            self._pipeline.store.counters.applied,
            self._engine.pending_count,
        )
