"""The event time at which a replay stops reading: `run --until` and `--snapshot-every`."""

import logging
import math
from dataclasses import replace

import numpy as np

from ripplewalk.engine.events import ERASE, Batch, Events
from ripplewalk.engine.times import format_time, get_max_valid_time
from ripplewalk.stream.support.terminal import format_count

log = logging.getLogger(__name__)


def is_future_time(times: np.ndarray | float) -> np.ndarray:
    """Return a mask of the `times` beyond the maximum valid time. False for NaN."""
    return np.asarray(times) > get_max_valid_time()


def is_past_time(times: np.ndarray | float) -> np.ndarray:
    """Return a mask of the `times` that are neither in the future nor NaN."""
    return ~is_future_time(times) & ~np.isnan(times)


class Cutoff:
    """Each source stops before its first event that is later than `time`.

    With an `interval`, `time` advances in multiples of it, up to `until`. It starts at minus
    infinity, so that the first cutoff can be chosen from the first event of every source.
    """

    def __init__(self, until: float = math.inf, interval: float | None = None) -> None:
        self.until, self.interval = until, interval
        self.time = -math.inf if interval else until
        # The last offset and the latest event time of each source.
        self._progress_by_source: dict[str, tuple[int, float]] = {}
        self._first_out_of_order: str | None = None  # describes the first out-of-order event
        self._unread_count = self._untimed_count = 0
        # Maps each source to the offset up to which every future timestamp is invalid.
        self._invalid_up_to: dict[str, int] = {}

    def find_invalid_times(self, batch: Batch, *, is_followed: bool) -> None:
        """Mark as invalid each future timestamp that precedes a past one in its source, because it
        would block the source for all remaining intervals. `is_followed` is True if a past
        timestamp follows `batch`."""
        events = batch.events
        invalid = np.flatnonzero(is_future_time(events.time))
        if len(invalid) and not is_followed:
            invalid = invalid[invalid < np.flatnonzero(is_past_time(events.time)).max(initial=-1)]
        if not len(invalid):
            return
        if batch.source not in self._invalid_up_to:
            log.warning(
                "source %s has the future timestamp %s at offset %d, before events with past "
                "timestamps. The replay treats each such event as having no time",
                batch.source,
                format_time(events.time[invalid[0]]),
                events.offset[invalid[0]],
            )
        last_offset = int(events.offset[invalid[-1]])
        self._invalid_up_to[batch.source] = max(last_offset, self._get_invalid_limit(batch))

    def clear_invalid_times(self, batch: Batch) -> Batch:
        """Return `batch` with NaN for the timestamps that `find_invalid_times` has marked."""
        events = batch.events
        invalid = is_future_time(events.time) & (events.offset <= self._get_invalid_limit(batch))
        if not invalid.any():
            return batch
        return replace(batch, events=replace(events, time=np.where(invalid, np.nan, events.time)))

    def _get_invalid_limit(self, batch: Batch) -> int:
        return self._invalid_up_to.get(batch.source, -1)

    def is_first_future_record_last(self, batch: Batch) -> bool:
        """Return whether only the last record of `batch` is in the future, after past records."""
        events = batch.events
        future_offsets = events.offset[is_future_time(events.time)]
        if not len(future_offsets) or future_offsets[0] != events.offset[-1]:
            return False
        _, latest = self._progress_by_source.get(batch.source, (-1, math.nan))
        return bool(is_past_time(latest) or is_past_time(events.time).any())

    def find_first_later_event(self, events: Events) -> int | None:
        """Return the index of the first event after the cutoff, or None. NaN times are ignored."""
        later = np.flatnonzero(events.time > self.time)
        return int(later[0]) if len(later) else None

    def advance_to_interval(self, event_time: float) -> None:
        """Set `time` to the end of the interval that contains `event_time`, at most `until`."""
        if self.interval:
            end = math.ceil(event_time / self.interval) * self.interval
            self.time = min(max(end, event_time), self.until)  # rounding can make end < event_time

    def check_order(self, source: str, events: Events) -> None:
        """Track out-of-order and untimed `events` of `source`, including those past the cutoff."""
        checked_offset, latest = self._progress_by_source.get(source, (-1, -math.inf))
        is_unchecked = events.offset > checked_offset  # a stopped partition is fetched again
        if not is_unchecked.any():
            return
        times, offsets = events.time[is_unchecked], events.offset[is_unchecked]
        running_max = np.fmax(np.fmax.accumulate(times), latest)
        self._progress_by_source[source] = int(offsets[-1]), float(running_max[-1])
        is_requested, unread = times <= self.until, running_max > self.until
        self._unread_count += int(np.count_nonzero(is_requested & unread))
        untimed = np.isnan(times) & (events.op[is_unchecked] != ERASE)
        self._untimed_count += int(np.count_nonzero(untimed & ~unread))
        if not self._first_out_of_order and len(
            late := np.flatnonzero(is_requested & (times < running_max))
        ):
            late_time, preceding_time = (
                format_time(times[late[0]]),
                format_time(running_max[late[0]]),
            )
            self._first_out_of_order = (
                f"{source} has {late_time} at {offsets[late[0]]}, after {preceding_time}"
            )

    def log_warnings(self) -> None:
        """Log warnings for the out-of-order and untimed events, which make snapshots inexact."""
        if self._first_out_of_order:
            effect = "A snapshot may lack events of its interval"
            if self._unread_count:
                unread_text = format_count(
                    self._unread_count, "event up to --until is", "events up to --until are"
                )
                effect = f"At least {unread_text} left unread"
            elif not self.interval:
                effect = "Events up to --until may be left unread"
            log.warning(
                "the input is out of order: %s. %s, since a source stops at its first later "
                "event. Sort the input by time to include them",
                self._first_out_of_order,
                effect,
            )
        if self._untimed_count:
            log.warning(
                "%s no time. Such an event is applied in input order, and event_time does not "
                "cover it",
                format_count(self._untimed_count, "event has", "events have"),
            )
