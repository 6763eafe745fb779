"""The expiry clock: event time, filtered so that one outlier record cannot advance it.

The graph does not depend on batch size, or on when expiry runs, because of two invariants. No clock
decreases. And each event is applied with a clock that is at least every earlier result of
`EventClock.advance_time`, so `Graph.apply_events` treats as absent any edge that expiry could have
removed.
"""

import logging
import math
import time
from collections.abc import Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ripplewalk.engine.events import ADD, Batch
from ripplewalk.engine.times import get_max_valid_time

log = logging.getLogger(__name__)

_RECENT_RECORDS = 15
_MIN_RECORDS = 3  # records that a source needs before its time may drive the clock
_MAX_GAP = 0.1  # how far one record may advance its source's time, as a fraction of the window
_ACTIVE_SECONDS = 60


class EventClock:
    """The event time of the slowest source that is active or lagging.

    `times`, `source_clocks` and `current_time` are stored with each commit. `window` is
    graph.expire_after. If it is None, only `times` is updated.
    """

    def __init__(
        self,
        window: float | None,
        times: dict[str, list[float]],
        source_clocks: dict[str, float],
        current_time: float,
    ) -> None:
        self.times = times  # the times of each source's latest records
        self.source_clocks = source_clocks  # -inf for a source with fewer than _MIN_RECORDS records
        self.current_time = current_time
        self._window = window
        self._lags: Mapping[str, int | None] | None = None
        self._is_paused = False
        self._last_event_at: dict[str, float] = {}
        self._last_records: dict[str, tuple[str | None, int]] = {}  # stream id and offset
        self._warned: set[str] = set()
        self._estimates: dict[str, float] = {}  # time estimates from `times`; they can decrease
        for source, record_times in times.items():  # an earlier run may have had no window
            self._update_source_clock(source, np.array(record_times), len(record_times) - 1)

    def update_lags(self, lags: Mapping[str, int | None], is_caught_up: bool = True) -> None:
        """Set the sources that may still deliver events, each with its lag, or None if unknown.

        Until this is called, every source counts as lagging. With `is_caught_up` false and no
        known lag, the partitions are still being discovered, so the clock does not advance.
        """
        self._is_paused = not is_caught_up and all(lag is None for lag in lags.values())
        self._lags = dict(lags)
        self.advance_time()

    def observe_batch(self, batch: Batch) -> np.ndarray:
        """Record the times of a batch that is about to be applied. Return each event's clock."""
        source, events = batch.source, batch.events
        if not len(events):
            return np.empty(0)
        # Advance the clock only for a file source, because Kafka partition lags may be stale here.
        if batch.timestamps is None:
            self.advance_time()
        self._last_event_at[source] = time.monotonic()
        is_future = events.time > get_max_valid_time()
        if is_future.any() and source not in self._warned:
            self._warned.add(source)
            log.warning(
                "source %s has event time %s at offset %d, which is in the future. The edge is "
                "kept until that event time expires, and does not advance the expiry clock",
                source,
                events.time[is_future][0],
                events.offset[is_future][0],
            )
        # Each record contributes its first time, even if it spans two batches. Future times are
        # ignored, and so are removals, which often have no time of their own and get the broker's.
        indices = np.flatnonzero((events.op == ADD) & np.isfinite(events.time) & ~is_future)
        offsets = events.offset[indices]
        stream_id, last_offset = self._last_records.get(source, (None, -1))
        last_offset = last_offset if stream_id == batch.stream_id else -1
        indices = indices[np.diff(offsets, prepend=last_offset) != 0]
        clocks = np.full(len(events), self.source_clocks.get(source, -math.inf))
        if len(indices):
            self._last_records[source] = batch.stream_id, int(offsets[-1])
            previous_times = self.times.get(source, [])
            record_times = np.concatenate((previous_times, events.time[indices]))
            self.times[source] = record_times[-_RECENT_RECORDS:].tolist()
            clocks[indices] = self._update_source_clock(source, record_times, len(previous_times))
        return np.maximum(np.maximum.accumulate(clocks), self.current_time)

    def advance_time(self) -> float:
        """Advance `current_time` as far as the lags allow, and return it."""
        if self._is_paused:
            return self.current_time
        source_times = {
            source: max(estimate, self.source_clocks[source])
            for source, estimate in self._estimates.items()
        }
        if self._lags is None:
            limits = list(source_times.values())
        else:
            active_since = time.monotonic() - _ACTIVE_SECONDS
            limits = [
                source_times.get(source, -math.inf)
                for source, lag in self._lags.items()
                if lag != 0
                or (
                    source in source_times
                    and self._last_event_at.get(source, -math.inf) > active_since
                )
            ]
        newest = max(self.source_clocks.values(), default=-math.inf)
        self.current_time = max(self.current_time, min([newest, *limits]))
        return self.current_time

    def _update_source_clock(
        self, source: str, record_times: np.ndarray, start: int
    ) -> np.ndarray | float:
        """Return the source's clock after each record from the index `start` on."""
        if not self._window or not len(record_times):
            return -math.inf
        estimates = _estimate_times(record_times, start, _MAX_GAP * self._window)
        self._estimates[source] = float(estimates[-1])
        estimates[: max(_MIN_RECORDS - 1 - start, 0)] = -np.inf
        previous_clock = self.source_clocks.get(source, -math.inf)
        clocks = np.maximum(np.maximum.accumulate(estimates), previous_clock)
        self.source_clocks[source] = float(clocks[-1])
        return clocks


def _estimate_times(record_times: np.ndarray, start: int, max_gap: float) -> np.ndarray:
    """Estimate a source's time after each record from the index `start` on.

    Start at the median of the last _RECENT_RECORDS times, and advance through later ones until a
    gap exceeds `max_gap`. So a large jump counts only once most of those records have made it.
    """
    padded = np.concatenate((np.full(_RECENT_RECORDS - 1, np.nan), record_times))
    sorted_times = np.sort(sliding_window_view(padded, _RECENT_RECORDS)[start:])  # NaN sorts last
    counts = np.minimum(np.arange(start, len(record_times)) + 1, _RECENT_RECORDS)
    estimates = sorted_times[np.arange(len(counts)), (counts - 1) // 2]
    for column in sorted_times.T[(counts[0] + 1) // 2 :]:
        np.maximum(estimates, column, out=estimates, where=column <= estimates + max_gap)
    return estimates
