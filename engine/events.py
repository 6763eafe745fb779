"""The engine's input: batches of validated events, held as columns, and rejected records."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from typing import Any

import numpy as np

from ripplewalk.engine.times import get_max_valid_time

ADD, REMOVE, ERASE = 0, 1, 2
UNNAMED = ""  # the relation name used when a mapping specifies no relation

MAX_ID_BYTES = 1024
# MAX_WEIGHT also bounds the sum of an edge's repeated weights, so every total is finite.
MAX_WEIGHT = 1e30


@dataclass(frozen=True, slots=True)
class Events:
    """Changes to the graph, in order. All columns have the same length."""

    src: list[str]
    dst: list[str]  # equal to src for ERASE
    weight: np.ndarray  # float64 in (0, MAX_WEIGHT]
    time: np.ndarray  # float64 Unix seconds; NaN where the source gives none
    op: np.ndarray  # uint8: ADD, REMOVE or ERASE
    relation: np.ndarray  # object: a name, or UNNAMED
    offset: np.ndarray  # int64: the Kafka offset or line number that the event came from

    def __len__(self) -> int:
        return len(self.src)

    @property
    def removal_count(self) -> int:
        """The number of REMOVE and ERASE events."""
        return int(np.count_nonzero(self.op != ADD))

    def __getitem__(self, selection: slice | np.ndarray) -> Events:
        """Select events by a slice, a mask or an array of indices."""
        return Events(*(_select_column(getattr(self, name), selection) for name in self.__slots__))

    @classmethod
    def concatenate(cls, chunks: Sequence[Events]) -> Events:
        return cls(
            *(
                _concatenate_columns([getattr(chunk, name) for chunk in chunks])
                for name in cls.__slots__
            )
        )

    @classmethod
    def from_columns(
        cls,
        src: list[str],
        dst: list[str],
        weight: Any = 1.0,
        time: Any = np.nan,
        op: Any = ADD,
        relation: Any = UNNAMED,
    ) -> Events:
        """Build events from ids, and a scalar or a sequence for each other column."""
        count = len(src)
        return cls(
            src,
            dst,
            np.full(count, weight, np.float64),
            np.full(count, time, np.float64),
            np.full(count, op, np.uint8),
            np.full(count, np.array(relation, object)),
            np.arange(count),
        )


def _select_column(column: Any, selection: slice | np.ndarray) -> Any:
    if isinstance(selection, slice) or isinstance(column, np.ndarray):
        return column[selection]
    if selection.dtype == bool:
        return list(compress(column, selection.tolist()))
    return list(map(column.__getitem__, selection.tolist()))


def _concatenate_columns(chunks: list[Any]) -> Any:
    return (
        list(chain.from_iterable(chunks)) if isinstance(chunks[0], list) else np.concatenate(chunks)
    )


@dataclass(frozen=True, slots=True)
class Reject:
    """A record, line or single edge that failed decoding or validation."""

    offset: int
    reason: str
    raw: bytes  # the undecoded input


# Maps each partition to a position whose "offset" is its end offset when an erase was issued.
EndPositions = dict[str, dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Batch:
    """Consecutive records of one source. They and their position are committed atomically."""

    source: str  # a partition ("edges:0") or a file
    events: Events
    # Where the source resumes after this batch, as JSON values that only the source reads.
    # None for a source that never resumes.
    position: dict[str, Any] | None
    rejects: list[Reject] = field(default_factory=list)
    ignored_count: int = 0  # events dropped by graph.ignore_ids
    read_at: float = 0.0  # time.monotonic() when the batch was read
    # The Kafka record timestamp of each event, in Unix seconds, or None for a file source.
    timestamps: np.ndarray | None = None
    # Events before this offset come from records that are being read a second time.
    reread_before: int = 0
    # For a file: returns the prefix of this batch before a line or Parquet row, with the position
    # at that point. A replay uses it to stop inside a batch.
    truncate_before: Callable[[int], Batch] | None = None
    # For each event, a lower bound on when its record was produced. It is below `timestamps` only
    # if the record's timestamp is missing or in the future. None if that applies to no record.
    min_timestamps: np.ndarray | None = None
    # Maps a record timestamp to the end positions that the erase command attached to its erases.
    end_positions: dict[float, EndPositions] = field(default_factory=dict)
    modified_at: float | None = None  # a regular file's modification time, in Unix seconds
    stream_id: str | None = None  # distinguishes pipes, which reuse a `source` name and offsets
    # The batch holds only erases that a replay found by scanning ahead of the source's position.
    is_lookahead: bool = False

    @property
    def erase_indices(self) -> np.ndarray:
        """The indices of the events that erase a vertex."""
        return np.flatnonzero(self.events.op == ERASE)

    def select_events(self, selection: slice | np.ndarray) -> Batch:
        """Return a copy of the batch with only the selected events."""
        return replace(
            self,
            events=self.events[selection],
            timestamps=None if self.timestamps is None else self.timestamps[selection],
            min_timestamps=None if self.min_timestamps is None else self.min_timestamps[selection],
        )

    def to_lookahead(self) -> Batch:
        """Return only the erases, in a batch that does not advance the source's position."""
        erases = self.select_events(self.erase_indices)
        return replace(erases, position=None, rejects=[], ignored_count=0, is_lookahead=True)

    def get_ordering_times(self) -> np.ndarray:
        """Return the time that orders each event against an erase from another source: its record
        timestamp, else its event time unless that is in the future, else `modified_at`, else
        the current time."""
        if self.timestamps is not None:
            return self.timestamps
        default_time = time.time() if self.modified_at is None else self.modified_at
        is_valid = self.events.time <= get_max_valid_time()  # false for NaN
        return np.where(is_valid, self.events.time, default_time)

    def get_min_ordering_times(self) -> np.ndarray:
        """Return a lower bound on each of `get_ordering_times`."""
        return self.get_ordering_times() if self.min_timestamps is None else self.min_timestamps
