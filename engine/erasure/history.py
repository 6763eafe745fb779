"""Detects erases that arrive after later events of their vertex, and locates those events.

The graph stores summed weights, not events, so an erase removes all of a vertex's edges.
The events that should have survived it are then read again from Kafka and applied after it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ripplewalk.engine.events import ERASE, Batch
from ripplewalk.engine.runtime.arrays import reserve_array

# A range of applied records: (first offset, maximum record timestamp).
Segment = tuple[int, float]
_MAX_SEGMENTS = 96


@dataclass(frozen=True)
class RereadPlan:
    """The events that must be read again before a batch's erases can be applied."""

    ids: frozenset[str]
    starts: dict[str, int]  # by source, the offset from which to read

    def filter_batches(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the events that have an endpoint in `ids` and precede no erase of an endpoint in
        the same batch. Tombstones handle the erases in other batches."""
        for batch in batches:
            events, erased_ids = batch.events, set()
            if self.ids.isdisjoint(events.src) and self.ids.isdisjoint(events.dst):
                continue
            is_selected = np.zeros(len(events), np.bool_)
            for index in reversed(range(len(events))):
                endpoints = events.src[index], events.dst[index]
                if events.op[index] == ERASE:
                    erased_ids.add(endpoints[0])
                elif not self.ids.isdisjoint(endpoints):
                    is_selected[index] = erased_ids.isdisjoint(endpoints)
            if is_selected.any():
                yield batch.select_events(is_selected)


class TimestampHistory:
    """The record timestamps that have been applied, by partition and by vertex."""

    def __init__(self, segments: dict[str, list[Segment]], capacity: int) -> None:
        self.segments = segments  # segments keyed by source, oldest first
        self._max_timestamps = reserve_array(capacity, np.float64)  # by row, since process start
        self._initial_max_timestamp = self.max_timestamp

    @property
    def max_timestamp(self) -> float:
        return get_max_timestamp(self.segments.values())

    def record_vertex_timestamps(self, batch: Batch, src: np.ndarray, dst: np.ndarray) -> None:
        """Record each vertex's newest timestamp. `src` and `dst` are the rows of the events."""
        if batch.timestamps is not None:
            for rows in (src, dst):
                np.maximum.at(self._max_timestamps, rows[rows >= 0], batch.timestamps[rows >= 0])

    def record_segment(self, batch: Batch) -> None:
        """Record the batch as a new segment of its partition."""
        if batch.timestamps is None or not len(batch.events):
            return
        first_offset, max_timestamp = int(batch.events.offset[0]), float(batch.timestamps.max())
        segments = self.segments.setdefault(batch.source, [])
        # Offsets decrease when rejected records are read again, or the topic was recreated.
        while segments and segments[-1][0] >= first_offset:
            max_timestamp = max(max_timestamp, segments.pop()[1])
        segments.append((first_offset, max_timestamp))
        if len(segments) > _MAX_SEGMENTS:
            segments[:] = _merge_segments(segments)

    def plan_reread(self, erases: Batch, rows: np.ndarray) -> RereadPlan | None:
        """Locate the later events that `erases` would remove. A row of -1 is an unknown id."""
        if erases.timestamps is None:
            return None
        max_timestamp = np.maximum(self._max_timestamps[rows], self._initial_max_timestamp)
        is_reread = erases.events.offset < erases.reread_before
        is_late = (rows >= 0) & (is_reread | (max_timestamp > erases.timestamps))
        if not is_late.any():
            return None
        min_timestamp, starts = erases.timestamps[is_late].min(), {}
        for source, segments in self.segments.items():
            later_offsets = [offset for offset, timestamp in segments if timestamp > min_timestamp]
            if later_offsets and source != erases.source:
                starts[source] = later_offsets[0]
        if (is_late & is_reread).any():
            starts[erases.source] = int(erases.events.offset[is_late][0])
        return RereadPlan(frozenset(erases.events[is_late].src), starts) if starts else None


def get_max_timestamp(sources: Iterable[list[Segment]]) -> float:
    return max((timestamp for segments in sources for _, timestamp in segments), default=0)


def _merge_segments(segments: list[Segment]) -> list[Segment]:
    """Merge adjacent segments while they span no more offsets than have followed them. This keeps
    the list short, and a reread covers at most twice the necessary records."""
    last_offset, merged = segments[-1][0], [segments[0]]
    for (first_offset, max_timestamp), (stop, _) in zip(
        segments[1:], [*segments[2:], (None, 0)], strict=True
    ):
        if stop is not None and stop - merged[-1][0] <= last_offset - stop:
            merged[-1] = merged[-1][0], max(merged[-1][1], max_timestamp)
        else:
            merged.append((first_offset, max_timestamp))
    return merged
