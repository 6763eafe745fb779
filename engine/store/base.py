"""A pipeline's metadata, separate from its engine: positions, counters, rejects and tombstones."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ripplewalk.engine.erasure.history import RereadPlan, TimestampHistory
from ripplewalk.engine.erasure.tombstones import Tombstones
from ripplewalk.engine.events import Batch
from ripplewalk.engine.execution.base import BaseEngine, Changes
from ripplewalk.engine.graph.event_clock import EventClock
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rejects import RejectBuffer


class Store:
    """Holds the metadata in memory only. `StateStore` also persists it and the engine."""

    directory: Path  # set only by `StateStore`
    origin: schema.Origin  # set by `StateStore` and by `open_memory_pipeline`

    def __init__(
        self, engine: BaseEngine, id_prefixes: Iterable[str] = (), reader: StateReader | None = None
    ) -> None:
        self.engine, sources = engine, reader.sources if reader else {}
        self.head = reader.head if reader else schema.Head()
        # The graph shares the relation names of `head`, so that each commit stores them.
        self.counters, engine.graph.relations = self.head.counters, self.head.relations
        # Last committed positions.
        self.positions: dict[str, Any] = reader.positions if reader else {}
        self.rejects = RejectBuffer(reader.read_rejects() if reader else {}, id_prefixes)
        self.tombstones = (
            Tombstones(
                reader.origin.tombstone_key,
                reader.read_tombstones(),
                reader.read_end_positions(),
                engine.ids,
            )
            if reader
            else Tombstones(b"", {}, {}, engine.ids)
        )
        self.expiry_clock = EventClock(
            engine.settings.graph.expire_after,
            {name: source.times for name, source in sources.items()},
            {name: source.expiry_clock for name, source in sources.items()},
            self.head.expiry_clock,
        )
        segments = {name: source.segments for name, source in sources.items()}
        self.history = TimestampHistory(segments, len(engine.ids.generations))
        self._is_dirty = False  # whether anything was recorded since the last commit
        self._new_positions: dict[str, dict[str, Any] | None] = {}

    def plan_reread(self, batch: Batch) -> RereadPlan | None:
        """Return the events to read again, if an erase in `batch` predates applied events."""
        if not len(indices := batch.erase_indices):
            return None
        erases = batch.select_events(indices)
        erases = erases.select_events(~self.tombstones.find_outdated_events(erases))
        return self.history.plan_reread(erases, self.engine.ids.get_rows(erases.events.src))

    def record_changes(self, changes: Changes) -> None:
        self._is_dirty = True

    def record_erases(self, erases: Batch) -> None:
        self.rejects.delete_matching_rejects(erases.events.src)
        self.tombstones.add_erases(erases)
        self.head.erasures += 1
        self.head.erased_at, self._is_dirty = time.time(), True

    def record_position(self, batch: Batch) -> None:
        self.history.record_segment(batch)
        if batch.position is not None:
            self._new_positions[batch.source] = batch.position
        self._new_positions.setdefault(batch.source, self.positions.get(batch.source))
        self._is_dirty = True

    def update_head(self) -> None:
        """Copy the engine's current counts into `head`."""
        head, ids, stats = self.head, self.engine.view.ids, self.engine.stats
        head.size, head.last_serial = ids.row_count, ids.last_generation
        head.vertices, head.edges = stats.vertex_count, stats.edge_count
        head.total_weight, head.expiry_clock = stats.total_weight, self.expiry_clock.current_time

    def commit_changes(self) -> None:
        """Atomically commit everything recorded since the last commit."""
        self.positions.update(item for item in self._new_positions.items() if item[1] is not None)
        self._new_positions, self._is_dirty = {}, False
        self.engine.mark_changes_committed()

    def write_checkpoint(self) -> None:
        """Commit pending changes and store the vectors."""
        self.commit_changes()

    def store_coordinates(self) -> None:
        """Checkpoint the initial coordinates; call this before publishing vectors. Until then, a
        restart would repeat the warm start and compute new coordinates under the same space_id."""

    def run_maintenance(self, extra_seconds: float) -> bool:
        """Run one step of background work, and up to `extra_seconds` more if there is a backlog.
        Return whether more work is due."""
        return False

    def flush(self) -> None:
        """Store all changes and vectors, and purge erased data from the store's files."""
        self.write_checkpoint()
