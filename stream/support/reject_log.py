"""Logging of input that was not applied: rejected records, rate-limited, and outdated events."""

import logging
import time

from ripplewalk.engine.events import Batch
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.stream.support.terminal import format_count

log = logging.getLogger(__name__)

_BURST_LIMIT = 20
_LOG_INTERVAL_SECONDS = 60


class RejectLog(PipelineObserver):
    """Logs each of the first `_BURST_LIMIT` rejected records, then at most one per minute."""

    def __init__(self, unit: str) -> None:
        self.count = 0
        self._unit = unit  # label of a record's position: "line" or "offset"
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def handle_apply_result(self, batch: Batch, result: object) -> None:
        self.log_rejects(batch)

    def log_rejects(self, batch: Batch) -> None:
        if not batch.rejects:
            return
        to_log = batch.rejects[: max(0, _BURST_LIMIT - self.count)]
        self.count += len(batch.rejects)
        suffix = ""
        if not to_log and time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            to_log, suffix = batch.rejects[-1:], f" ({self.count:,} rejected since the start)"
        source = batch.source.removeprefix("file:")
        for reject in to_log:
            log.warning("%s, %s %d: %s%s", source, self._unit, reject.offset, reject.reason, suffix)


def log_outdated_events(event_count: int) -> None:
    if event_count:
        events = format_count(event_count, "event")
        log.warning("dropped %s earlier than an erase of src or dst", events)
