"""The durable store: commits, checkpoints and purges of one state directory, on one thread."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.execution.base import BaseEngine, Changes
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.store import migrations, opening, saved_settings, schema, sharded
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.store.checkpoint import Checkpointer, WritePairs
from ripplewalk.engine.store.edge_columns import pack_edges
from ripplewalk.engine.store.marker import read_phase, write_phase
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import RocksStore
from ripplewalk.engine.store.schema import encode_key, pack

_PURGE_TIME_FRACTION = 0.01
_MIN_PURGE_INTERVAL_SECONDS = 60


class StateStore(Store):
    def __init__(
        self,
        directory: Path,
        engine: BaseEngine,
        memory_limit: int,
        id_prefixes: Iterable[str],
        relations: Iterable[str],
    ) -> None:
        """Load the state into an empty `engine`. The caller holds the state's lock."""
        # The state is loaded and validated read-only first, so a rejected state is not modified.
        with ExitStack() as resources, StateReader.open_state(directory, shards=False) as reader:
            super().__init__(engine, id_prefixes, reader)
            self.directory = directory
            self.origin = origin = reader.origin
            self.head.relations.declare_relations(relations)
            saved_settings.update_origin(origin, engine.settings, reader.read_training_state)
            row_format = schema.get_row_format(engine.view.columns)
            if origin.row_formats[-1] != row_format:
                origin.row_formats.append(row_format)
            checkpointer_class: type[Checkpointer] = Checkpointer
            if isinstance(engine, ShardedEngine):
                is_loaded = sharded.load_sharded_engine(reader, engine, memory_limit)
                engine.client.load_shards = lambda: self._reload_shards(engine, memory_limit)
                checkpointer_class = sharded.ShardedCheckpointer
            else:
                assert isinstance(engine, Engine)
                is_loaded = opening.load_engine(reader, engine)
            if migrations.upgrade_version(origin) or read_phase(directory) == "backup":
                write_phase(directory, "live")
            self._rocks = resources.enter_context(RocksStore.open_for_writing(directory))
            self.checkpointer = checkpointer_class(
                self._rocks, engine, self.head, len(origin.row_formats) - 1, is_loaded
            )
            for entry in reader.read_log():
                self.checkpointer.mark_blocks_dirty(
                    Changes(reader.unpack_logged_edges(entry), entry.vertices)
                )
            self._rocks.write_batch([(schema.ORIGIN, pack(origin))], sync=True)
            self._purge_executor = resources.enter_context(ThreadPoolExecutor(1, "purge"))
            self._resources = resources.pop_all()
        self._changes: list[Changes] = []
        self._purge_future: Future[int] | None = None
        self._next_purge_time = 0.0

    def record_changes(self, changes: Changes) -> None:
        super().record_changes(changes)
        self._changes.append(changes)
        self.checkpointer.mark_blocks_dirty(changes)

    def commit_changes(self) -> None:
        """Store the changes, their positions and their rejects in one synced write."""
        if not self._is_dirty:
            return
        head = self.head
        pairs: WritePairs = []
        if self._changes:
            changes = Changes.concatenate(self._changes)
            work, links = changes.work.tobytes(), changes.links.tobytes()
            entry = schema.LogEntry(changes.vertices, pack_edges(changes.edges), work, links)
            pairs.append((encode_key(schema.LOG, head.log_stop), pack(entry)))
            head.log_stop += 1
        for sequence_number, reject in self.rejects.take_changes().items():
            pairs.append(
                (
                    encode_key(schema.REJECT, sequence_number),
                    None if reject is None else pack(reject),
                )
            )
        tombstones, end_positions = self.tombstones.take_changes()
        for digest, tombstone in tombstones.items():
            pairs.append((schema.TOMBSTONE + digest, pack(tombstone)))
        for erase_time, positions in end_positions.items():
            pairs.append((schema.END_POSITIONS + pack(erase_time), pack(positions)))
        for name, position in self._new_positions.items():
            times, segments = self.expiry_clock.times, self.history.segments
            source = schema.SourceState(position, times.get(name, []), segments.get(name, []))
            source.expiry_clock = self.expiry_clock.source_clocks.get(name, -math.inf)
            pairs.append((schema.SOURCE + name.encode(errors="surrogateescape"), pack(source)))
        self.update_head()
        self._rocks.write_batch([*pairs, (schema.HEAD, pack(head))], sync=True)
        self._changes = []
        super().commit_changes()

    def write_checkpoint(self) -> None:
        self.commit_changes()
        self.checkpointer.run_to_completion()

    def store_coordinates(self) -> None:
        if self.checkpointer.has_unstored_coordinates:
            self.write_checkpoint()

    def run_maintenance(self, extra_seconds: float) -> bool:
        if self.checkpointer.is_due():
            self.commit_changes()
            self.checkpointer.run_steps(extra_seconds)
        if self._purge_future and self._purge_future.done():
            self._finish_purge()
        if time.monotonic() >= self._next_purge_time:
            self._start_purge()
        return self.checkpointer.is_due()

    def flush(self) -> None:
        self.write_checkpoint()
        self._finish_purge()
        while self._start_purge():  # repeats only if a shard fails during the purge
            self._finish_purge()
        self.commit_changes()
        self.checkpointer.flush()

    def close(self) -> None:
        self._resources.close()

    def _reload_shards(self, engine: ShardedEngine, memory_limit: int) -> None:
        sharded.load_shards(StateReader(self._rocks), engine, memory_limit)

    def _start_purge(self) -> bool:
        """Compact in the background once a checkpoint has overwritten the erased data. Return
        whether a purge is in progress."""
        if self._purge_future is None and self.head.checkpoint.erasures > self.head.purged:
            compact = self.checkpointer.start_compaction()
            self._purge_future = self._purge_executor.submit(
                self._run_compaction, compact, self.head.checkpoint.erasures
            )
        return self._purge_future is not None

    def _run_compaction(self, compact: Callable[[], bool], erasure_count: int) -> int:
        start_time = time.monotonic()
        if not compact():
            return self.head.purged
        elapsed_seconds = time.monotonic() - start_time
        self._next_purge_time = start_time + max(
            _MIN_PURGE_INTERVAL_SECONDS, elapsed_seconds / _PURGE_TIME_FRACTION
        )
        return erasure_count

    def _finish_purge(self) -> None:
        if self._purge_future:
            self.head.purged, self._purge_future = self._purge_future.result(), None
            self._is_dirty = True
