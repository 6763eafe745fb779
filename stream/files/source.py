"""The pipeline source for a file, a directory of parts or a pipe."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from ripplewalk.engine.events import Batch
from ripplewalk.engine.graph.event_clock import EventClock
from ripplewalk.engine.pipeline.source import Positions, Source
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.engine.store.base import Store
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import log, read_edges, scan_erases
from ripplewalk.stream.files.replay import replay_files
from ripplewalk.stream.files.resume import Position, add_position_counters
from ripplewalk.stream.support.cutoff import Cutoff
from ripplewalk.stream.tables.usage import UsageLog

# The training interval between polls of an idle pipe, since each poll blocks briefly.
_POLL_INTERVAL_SECONDS = 0.5


class FileSource(Source):
    def __init__(
        self,
        path: str,
        settings: InputSettings,
        graph: GraphSettings,
        columns: str | None,
        store: Store,
        cutoff: Cutoff | None,
        report_bytes: Callable[[int, int], None],
    ) -> None:
        """`report_bytes` receives the number of bytes read and the total."""
        read = partial(read_edges, usage_log=UsageLog(log))  # a replay reopens a directory's parts

        def read_batches(part: str, positions: Mapping[str, Position]) -> Iterator[Batch]:
            return read(part, settings, graph, columns, positions, report_bytes, store.counters)

        self._items: Iterator[Batch | float] = (
            replay_files(read_batches, path, store.positions, cutoff)
            if cutoff
            else read_batches(path, store.positions)
        )
        # Erases are scanned in advance, so that no snapshot contains a vertex that a later line
        # erases, and the result of an erase does not depend on the order of a directory's parts.
        if cutoff or Path(path).is_dir():
            erases = scan_erases(path, settings, graph, columns, store.positions)
            self._items = chain(erases, self._items)
        self._store, self._cutoff, self._next_poll_at = store, cutoff, 0.0
        self.is_streaming = path == "-" or Path(path).is_fifo()  # if true, train before EOF
        self.next_time = -math.inf  # time of the first event after the cutoff; infinity at EOF

    def read_batch(self, timeout: float) -> Batch | None:
        if self.is_caught_up or (not timeout and time.monotonic() < self._next_poll_at):
            return None
        item = next(self._items, math.inf)
        if not isinstance(item, Batch):
            self.next_time = item
        elif item.events or item.rejects or item.ignored_count or item.position:
            self._next_poll_at = 0.0
            return add_position_counters(item, self._store.counters, self._store.positions)
        elif self.is_streaming:
            self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
        return None

    @property
    def is_caught_up(self) -> bool:
        is_stopped = self._cutoff is not None and self.next_time > self._cutoff.time
        return is_stopped or self.next_time == math.inf

    def should_defer_training(self, is_new: bool, positions: Positions) -> bool:
        return not self.is_streaming or self.is_caught_up

    def update_expiry_clock(self, clock: EventClock, lags: dict[str, int | None]) -> None:
        clock.update_lags({})
