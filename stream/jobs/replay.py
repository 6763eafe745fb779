"""A run that stops at an event time, and can write a snapshot for each interval until then."""

import logging
import math

from ripplewalk.engine.errors import RipplewalkError, ShutdownError
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.times import format_time
from ripplewalk.stream.support.cutoff import Cutoff, is_future_time

log = logging.getLogger(__name__)

STOPPED_EARLY_MESSAGE = "stopped before the end of the input. All events that were read are stored"


class Replay:
    def __init__(self, pipeline: Pipeline, cutoff: Cutoff) -> None:
        assert pipeline.schedule
        self.cutoff, self._pipeline, self._schedule = cutoff, pipeline, pipeline.schedule
        if cutoff.interval:
            self._schedule.require_single_space()
        if (event_time := pipeline.store.head.event_time) is not None:
            # The last run may have ended before it wrote the snapshot of this interval.
            cutoff.advance_to_interval(event_time)
            if event_time > cutoff.until:
                log.warning(
                    "this state has already applied events up to %s, which is after --until, and "
                    "cannot revert them. For vectors as of that time, use a new --state",
                    format_time(event_time),
                )
            elif cutoff.interval and is_future_time(event_time):
                log.warning(
                    "this state has applied an event with the future time %s, so earlier "
                    "intervals get no snapshot. To write them, use a new --state",
                    format_time(event_time),
                )

    def finish_interval(self, next_time: float) -> bool:
        """Write the interval's snapshot, and return whether reading continues. Call once every
        source has stopped or ended. `next_time` is the earliest unread event time, or infinity."""
        cutoff, event_time = self.cutoff, self._pipeline.store.head.event_time
        if event_time is None and cutoff.until < next_time < math.inf:
            cutoff.log_warnings()
            raise ShutdownError(
                f"no event was applied: --until is {format_time(cutoff.until)}, and the input "
                f"begins later, at {format_time(next_time)}"
            )
        if cutoff.interval and event_time is not None:
            self._write_snapshot(max(cutoff.time, event_time))
        has_next = bool(cutoff.interval) and next_time < math.inf and next_time <= cutoff.until
        is_in_past = event_time is not None and not is_future_time(event_time)
        if has_next and is_in_past and cutoff.until == math.inf and is_future_time(next_time):
            # Applying this event would advance event_time past the intervals of every later run.
            log.warning(
                "the replay ends before an event with the future time %s. To apply it, give an "
                "--until that includes it",
                format_time(next_time),
            )
            has_next = False
        if has_next:
            cutoff.advance_to_interval(next_time)
        else:
            cutoff.log_warnings()
        return has_next

    def _write_snapshot(self, until: float) -> None:
        self._pipeline.train_pending_vertices()
        if self._pipeline.is_stop_requested():
            raise ShutdownError(STOPPED_EARLY_MESSAGE)
        try:
            self._schedule.write_interval_snapshot(until)
        except RipplewalkError as error:
            raise ShutdownError(error) from None
