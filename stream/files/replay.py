"""Splits file batches at a replay's cutoff, so that a later run resumes from that position."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ERASE, Batch
from ripplewalk.stream.files.resume import Position
from ripplewalk.stream.support.cutoff import Cutoff, is_future_time, is_past_time

BatchReader = Callable[[str, Mapping[str, Position]], Iterator[Batch]]
# Each open part holds up to two file descriptors and one decoded batch.
MAX_OPEN_PARTS = 256


def replay_files(
    read: BatchReader, path: str, positions: Mapping[str, Position], cutoff: Cutoff
) -> Iterator[Batch | float]:
    """Yield the batches of `read(path, positions)`. At each cutoff, yield the next event's time.
    The caller must advance the cutoff past that time before it resumes the iterator."""
    batches = _validate_batches(_validate_times(read(path, positions), cutoff), cutoff)
    if path != "-" and Path(path).is_dir():
        return _replay_directory(batches, read, cutoff)
    return _replay_file(batches, cutoff)


def _replay_file(batches: Iterator[Batch], cutoff: Cutoff) -> Iterator[Batch | float]:
    for full_batch in batches:
        remainder = full_batch
        while split := _split_at_cutoff(remainder, full_batch, cutoff):
            before, remainder, next_time = split
            yield before
            if next_time > cutoff.until and full_batch.position:
                # Read the remaining batches only to validate their order. A pipe may never end.
                yield from map(_create_placeholder_batch, batches)
            yield next_time
        yield remainder


@dataclass
class _StoppedPart:
    """A part file of a directory that has events after the cutoff."""

    path: str
    position: Position | None
    next_time: float
    reader: Generator[Batch | None] | None = None  # None unless the part file is open


def _replay_directory(
    batches: Iterator[Batch], read: BatchReader, cutoff: Cutoff
) -> Iterator[Batch | float]:
    """Replay each part as a separate source. A first pass finds each part's stop position. A part
    is reopened when the cutoff reaches it, and stays open because resuming rereads its prefix."""
    stopped: dict[str, _StoppedPart] = {}

    def read_intervals(source: str, part: _StoppedPart) -> Generator[Batch | None]:
        """Yield the part's remaining batches, with None at each cutoff."""
        for batch in read(part.path, {source: part.position} if part.position else {}):
            remainder = full_batch = cutoff.clear_invalid_times(replace(batch, source=source))
            while split := _split_at_cutoff(remainder, full_batch, cutoff):
                before, remainder, part.next_time = split
                part.position = before.position
                yield before
                yield None
            yield remainder
        del stopped[source]

    for batch in batches:
        if batch.source in stopped:
            yield _create_placeholder_batch(batch)
        elif split := _split_at_cutoff(batch, batch, cutoff):
            if not batch.position:
                raise UsageError(f"{batch.source} is a pipe in a directory: replay it separately")
            before, _, next_time = split
            stopped[batch.source] = _StoppedPart(batch.position["path"], before.position, next_time)
            yield before
        else:
            yield batch
    open_count = 0
    while stopped:
        yield min(part.next_time for part in stopped.values())
        for source, part in [item for item in stopped.items() if item[1].next_time <= cutoff.time]:
            if part.reader is None:
                part.reader, open_count = read_intervals(source, part), open_count + 1
            yield from iter(partial(next, part.reader, None), None)
            if source not in stopped or open_count > MAX_OPEN_PARTS:
                part.reader.close()
                part.reader, open_count = None, open_count - 1


def _validate_times(batches: Iterator[Batch], cutoff: Cutoff) -> Iterator[Batch]:
    """Clear invalid times. A batch ending in the future is buffered until the next one is read."""
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None) if is_future_time(batch.events.time[-1:]).any() else None
        is_followed = (
            following is not None
            and following.source == batch.source
            and is_past_time(following.events.time).any()
        )
        cutoff.find_invalid_times(batch, is_followed=bool(is_followed))
        yield cutoff.clear_invalid_times(batch)
        batch = following or next(batches, None)


def _validate_batches(batches: Iterator[Batch], cutoff: Cutoff) -> Iterator[Batch]:
    """Validate the event order, and raise UsageError for a source without event times."""
    validated_sources: set[str] = set()
    for batch in batches:
        events = batch.events
        if batch.source not in validated_sources and (events.op != ERASE).any():
            if np.isnan(events.time).all() and not _is_resumed(batch):
                raise UsageError(
                    f"{batch.source.removeprefix('file:')} begins with edges that have no time, "
                    "so a cutoff cannot be applied. Specify its time column with --columns or "
                    "input.time"
                )
            validated_sources.add(batch.source)
        cutoff.check_order(batch.source, events)
        yield batch


def _is_resumed(batch: Batch) -> bool:
    """Return whether an earlier run read edges from the batch's file."""
    assert batch.truncate_before
    return batch.truncate_before(int(batch.events.offset[0])).position is not None


def _split_at_cutoff(
    batch: Batch, full_batch: Batch, cutoff: Cutoff
) -> tuple[Batch, Batch, float] | None:
    """Split `batch`, a suffix of `full_batch`, before the line of its first event after `cutoff`.
    Return both halves and that event's time, or None if there is no such event."""
    if (event_index := cutoff.find_first_later_event(batch.events)) is None:
        return None
    line = int(batch.events.offset[event_index])
    assert full_batch.truncate_before
    prefix, count = (
        full_batch.truncate_before(line),
        int(np.searchsorted(batch.events.offset, line)),
    )
    ignored = full_batch.ignored_count - prefix.ignored_count  # ignored events at or after `line`
    before = replace(
        batch.select_events(slice(count)),
        position=prefix.position,
        rejects=[reject for reject in batch.rejects if reject.offset < line],
        ignored_count=batch.ignored_count - ignored,
    )
    rejects = batch.rejects[len(before.rejects) :]
    remainder = replace(
        batch.select_events(slice(count, None)), rejects=rejects, ignored_count=ignored
    )
    return before, remainder, float(batch.events.time[event_index])


def _create_placeholder_batch(batch: Batch) -> Batch:
    """Return an empty placeholder for an unapplied batch, so the caller can handle signals."""
    return Batch(batch.source, batch.events[:0], None)
