"""A checkpoint stores changed blocks and rows in small steps, then deletes the log that it covers.

It captures the training state and the log end position at its start, and commits them only in its
last write. After a crash before that, the previous checkpoint and the log define the pending work.
"""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ripplewalk.engine.execution.base import BaseEngine, Changes
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.edge_columns import pack_edges
from ripplewalk.engine.store.ranker import pack_weights
from ripplewalk.engine.store.rocks import ROW, RocksStore
from ripplewalk.engine.store.schema import BLOCK_ROWS, encode_key, pack

# RocksDB holds the GIL while it writes, so a step is limited to a few milliseconds.
_STEP_BYTES = 1 << 19
_BLOCKS_PER_STEP = 32
_TIME_FRACTION = 0.1
_BYTES_PER_SECOND = 8 << 20  # caps the average write rate, to limit wear on the disk
_IDLE_INTERVAL_SECONDS, _BUSY_INTERVAL_SECONDS = 1.0, 10.0
_MIN_LOG_EDGES = 1 << 20

WritePairs = list[tuple[bytes, bytes | None]]


class Checkpointer:
    """Writes checkpoints incrementally. The caller must commit before each step, or a stored block
    could contain a change that is missing from the log."""

    def __init__(
        self,
        rocks: RocksStore,
        engine: BaseEngine,
        head: schema.Head,
        format_index: int,
        is_loaded: np.ndarray,
    ) -> None:
        self._rocks, self._engine, self._head, self._format_index = (
            rocks,
            engine,
            head,
            format_index,
        )
        self._row_type = schema.get_row_dtype(schema.get_row_format(engine.view.columns))
        capacity = len(engine.view.ids.generations)
        # Dirty flag per block.
        self._id_blocks = reserve_array(capacity // BLOCK_ROWS + 1, np.bool_)
        self._edge_blocks = reserve_array(capacity // BLOCK_ROWS + 1, np.bool_)
        self._dirty_rows = reserve_array(capacity, np.bool_)
        self._dirty_rows[: len(is_loaded)] = ~is_loaded | (
            format_index != head.checkpoint.row_format
        )
        self._change_cursor = engine.view.get_changed_rows(0)[1]
        is_unstored = self._dirty_rows[: len(is_loaded)] & (
            engine.view.ids.generations[: len(is_loaded)] > 0
        )
        self._activity = engine.ranker.activity
        self._has_changes = bool(
            engine.pending_count or is_unstored.any() or self._activity.dirty.any()
        )
        self._is_stored_as_new = engine.is_new
        self._log_edge_count = 0
        self._steps: Iterator[WritePairs] | None = None
        self._start_time = self._next_step_time = time.monotonic()
        self._elapsed_seconds = self._written_bytes = (
            0.0  # time spent and bytes written by the latest checkpoint
        )

    @property
    def has_unstored_coordinates(self) -> bool:
        """Whether the engine's coordinates were initialized after the last finished checkpoint."""
        return self._is_stored_as_new and not self._engine.is_new

    def mark_blocks_dirty(self, changes: Changes) -> None:
        """Mark as dirty the blocks touched by changes that are, or will be, in the log."""
        self._edge_blocks[changes.edges["src"] // BLOCK_ROWS] = True
        self._id_blocks[[row // BLOCK_ROWS for row, _, _ in changes.vertices]] = True
        self._log_edge_count += len(changes.edges)
        self._has_changes = True

    def is_due(self) -> bool:
        """Return whether a checkpoint step is due."""
        now, is_training = time.monotonic(), self._engine.is_learning
        if self._steps is not None:
            return not is_training or now >= self._next_step_time or self._is_log_over_limit()
        interval = max(
            _BUSY_INTERVAL_SECONDS if is_training else _IDLE_INTERVAL_SECONDS,
            self._elapsed_seconds / _TIME_FRACTION,
            self._written_bytes / _BYTES_PER_SECOND,
        )
        return self._has_changes and (
            now >= self._start_time + interval or self._is_log_over_limit()
        )

    def run_steps(self, seconds: float) -> None:
        """Run one step. While the log exceeds its limit, continue for up to `seconds`."""
        deadline = time.monotonic() + seconds
        self.run_step()
        while self._steps is not None and self._is_log_over_limit() and time.monotonic() < deadline:
            self.run_step()

    def run_step(self) -> None:
        start_time = time.monotonic()
        if self._steps is None:
            self._start_time, self._elapsed_seconds, self._written_bytes = start_time, 0.0, 0.0
            self._steps = self._generate_steps()
        if (pairs := next(self._steps, None)) is None:
            self._steps = None
        elif pairs:
            self._rocks.write_batch(pairs)
            self._written_bytes += sum(len(value or b"") for _, value in pairs)
        elapsed_seconds = time.monotonic() - start_time
        self._elapsed_seconds += elapsed_seconds
        self._next_step_time = start_time + elapsed_seconds / _TIME_FRACTION

    def run_to_completion(self) -> None:
        """Store all changes now. A new checkpoint replaces a running one and its dirty blocks."""
        if self._has_changes or self._steps is not None:
            self._steps = None
            self.run_step()
            while self._steps is not None:
                self.run_step()

    def flush(self) -> None:
        """Flush the write-ahead log to SST files, which open faster."""
        self._rocks.flush()

    def start_compaction(self) -> Callable[[], bool]:
        """Return a function, callable from any thread, that compacts deleted data out of the files
        and returns whether it completed."""

        def compact() -> bool:
            self._rocks.compact_files()
            return True

        return compact

    def _is_log_over_limit(self) -> bool:
        """Limit the log to twice the edge count, which bounds disk usage and recovery time."""
        return self._log_edge_count > max(2 * self._engine.stats.edge_count, _MIN_LOG_EDGES)

    def _generate_steps(self) -> Iterator[WritePairs]:
        engine, head = self._engine, self._head
        training_state = engine.get_training_state()
        row_count, previous = engine.view.ids.row_count, head.checkpoint
        checkpoint = schema.Checkpoint(
            previous.number + 1, self._format_index, head.log_stop, head.erasures
        )
        covered_edges, is_new = self._log_edge_count, engine.is_new
        self._has_changes = engine.pending_count > 0
        changed_rows, self._change_cursor = engine.view.get_changed_rows(self._change_cursor)
        self._dirty_rows[changed_rows] = True
        block_count = row_count // BLOCK_ROWS + 1
        id_blocks = np.flatnonzero(self._id_blocks[:block_count])
        edge_blocks = np.flatnonzero(self._edge_blocks[:block_count])
        activity_blocks = np.flatnonzero(self._activity.dirty[:block_count])
        ranker_weights = pack_weights(engine.ranker)
        training_state[schema.PENDING_ROWS] = training_state["debts"]["row"]
        yield []

        # Delete any chunks written by an interrupted checkpoint with the same number.
        self._rocks.write_batch([], [_get_training_state_range(checkpoint.number)])
        for chunk in schema.pack_training_state(checkpoint.number, training_state):
            yield [chunk]
        del training_state
        yield from self._pack_blocks(id_blocks, self._id_blocks, schema.IDS, self._pack_ids)
        yield from self._pack_blocks(
            activity_blocks, self._activity.dirty, schema.ACTIVITY, self._pack_activity
        )
        # A new engine's rows are not stored, since a restart would reset them.
        rows = np.flatnonzero(self._dirty_rows[: 0 if is_new else row_count])
        yield from self._pack_edges_and_rows(edge_blocks, rows, checkpoint)

        checkpoint.finished_at = time.time()
        head.checkpoint = checkpoint
        covered_log = (
            encode_key(schema.LOG, previous.log_start),
            encode_key(schema.LOG, checkpoint.log_start),
        )
        obsolete_ranges = covered_log, _get_training_state_range(previous.number)
        self._rocks.write_batch(
            [(schema.HEAD, pack(head)), ranker_weights], obsolete_ranges, sync=True
        )
        self._log_edge_count -= covered_edges
        self._is_stored_as_new = is_new

    def _pack_edges_and_rows(
        self, blocks: np.ndarray, rows: np.ndarray, checkpoint: schema.Checkpoint
    ) -> Iterator[WritePairs]:
        yield from self._pack_blocks(blocks, self._edge_blocks, schema.EDGES, self._pack_edges)
        rows_per_step = max(_STEP_BYTES // self._row_type.itemsize, 1)
        for start in range(0, len(rows), rows_per_step):
            yield self._pack_rows(rows[start : start + rows_per_step])

    def _pack_blocks(
        self,
        blocks: np.ndarray,
        is_dirty: np.ndarray,
        prefix: bytes,
        pack_block: Callable[[int], bytes],
    ) -> Iterator[WritePairs]:
        pairs: WritePairs = []
        byte_count = 0
        for block in blocks.tolist():
            value = pack_block(block * BLOCK_ROWS)
            is_dirty[block] = False
            pairs.append((encode_key(prefix, block), value or None))
            byte_count += len(value)
            if byte_count >= _STEP_BYTES or len(pairs) == _BLOCKS_PER_STEP:
                yield pairs
                pairs, byte_count = [], 0
        yield pairs

    def _pack_ids(self, start: int) -> bytes:
        vertex_ids = self._engine.view.ids.vertex_ids[start : start + BLOCK_ROWS].tolist()
        generations = self._engine.view.ids.generations[start : start + len(vertex_ids)].tolist()
        return pack(schema.IdBlock(vertex_ids, generations))

    def _pack_activity(self, start: int) -> bytes:
        return self._activity.records[start : start + BLOCK_ROWS].tobytes()

    def _pack_edges(self, start: int) -> bytes:
        return pack_edges(self._engine.view.get_edges_in_range(start, start + BLOCK_ROWS))

    def _pack_rows(self, rows: np.ndarray) -> WritePairs:
        ids = self._engine.view.ids
        live_rows = rows[ids.generations[rows] > 0]
        tables = self._engine.view.copy_rows(live_rows).columns
        schema.require_finite(tables, ids.vertex_ids[live_rows].tolist())
        records = pack_rows(tables, ids.generations[live_rows], self._format_index)
        values = dict(zip(live_rows.tolist(), records, strict=True))
        self._dirty_rows[rows] = False
        return [(encode_key(ROW, row), values.get(row)) for row in rows.tolist()]


def pack_rows(
    tables: Mapping[str, np.ndarray], generations: np.ndarray, format_index: int
) -> list[bytes]:
    records = np.empty(len(generations), schema.get_row_dtype(schema.get_row_format(tables)))
    records["#format"], records["#serial"] = format_index, generations
    for name, table in tables.items():
        records[name] = table
    return records.view(f"V{records.itemsize}").tolist()


def _get_training_state_range(checkpoint_number: int) -> tuple[bytes, bytes]:
    return encode_key(schema.TRAINING_STATE, checkpoint_number), encode_key(
        schema.TRAINING_STATE, checkpoint_number + 1
    )
