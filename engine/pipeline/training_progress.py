"""Reports how much of the pending training is done."""

import time
from collections.abc import Callable

from ripplewalk.engine.execution.base import BaseEngine

ProgressCallback = Callable[[float, float], None]
_REPORT_INTERVAL_SECONDS = 0.25  # each report sums the whole training queue


class TrainingProgress:
    """Reports progress as a fraction of the initially pending vertex count."""

    def __init__(self, engine: BaseEngine, report: ProgressCallback) -> None:
        self._engine, self._report = engine, report
        self._vertex_count = engine.pending_count
        self._initial_work = None if engine.is_new else engine.get_pending_work_total()
        self._next_report_at = 0.0

    def report_progress(self) -> None:
        """Report the current progress. Call after each training round."""
        engine, vertex_count = self._engine, self._vertex_count
        if engine.is_new:
            return
        # The warm start reduces the queued work, so the total is measured after it.
        self._initial_work = self._initial_work or engine.get_pending_work_total() or 1.0
        if time.monotonic() >= self._next_report_at or not engine.pending_count:
            fraction = max(1 - engine.get_pending_work_total() / self._initial_work, 0)
            self._report(vertex_count * fraction, vertex_count)
            self._next_report_at = time.monotonic() + _REPORT_INTERVAL_SECONDS
