"""The shard service for RocksDB. It has no log: the coordinator's log covers unwritten changes."""

import gc
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.cluster.placement import get_master_shards
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.graph.graph import EDGE
from ripplewalk.engine.models.base import TrainingState
from ripplewalk.engine.runtime.directories import lock_directory
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.checkpoint import WritePairs, pack_rows
from ripplewalk.engine.store.edge_columns import pack_edges
from ripplewalk.engine.store.opening import StateLockedError
from ripplewalk.engine.store.rocks import ROW, RocksStore
from ripplewalk.engine.store.scans import (
    apply_logged_edges,
    compute_edge_keys,
    scan_edge_blocks,
    scan_rows,
)
from ripplewalk.engine.store.schema import BLOCK_ROWS, encode_key, pack
from ripplewalk.engine.store.shards import get_shard_directory, open_shard

_ROWS_PER_CHUNK = 8192


class LoadOptions(NamedTuple):
    """The parameters of the state that every shard needs in order to load."""

    directory: Path
    settings: EngineSettings
    memory_limit: int
    space_id: str
    row_formats: list[schema.RowFormat]
    valid_tables: set[str]
    head: schema.Head


class LoadResult(NamedTuple):
    """The result of a shard's load. Each array has one element per replica."""

    rows: np.ndarray
    degrees: np.ndarray
    strengths: np.ndarray
    has_vectors: np.ndarray  # false for every mirror
    trained_at: np.ndarray


def create_stored_shard() -> Shard:
    return Shard(ShardStore)


class ShardStore:
    """The coordinator sends the log, then calls `load_shard` and `resume_training`."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._resources = ExitStack()
        self._rocks: RocksStore | None = None
        self._log_chunks: list[np.ndarray] = []
        self._compaction_executor = ThreadPoolExecutor(1, "purge")
        self._compaction: Future[None] | None = None

    def close(self) -> None:
        if self._compaction:
            wait([self._compaction])
        self._resources.close()

    def buffer_log_chunk(self, chunk_index: int, edges: np.ndarray) -> None:
        """Buffer one chunk of this shard's edge changes since the last checkpoint. Chunk 0 discards
        any chunks left by an interrupted load."""
        self._log_chunks[chunk_index:] = [
            edges.copy()
        ]  # copy `edges` so that the transport's shared memory can be freed

    def load_shard(
        self, shard_index: int, options: LoadOptions, generations: np.ndarray
    ) -> LoadResult:
        """Restart the shard from its store and the buffered log. `generations` is indexed by
        coordinator row."""
        self._shard.start_engine(shard_index, options.settings, options.memory_limit)
        gc.collect()  # frees the memory of the previous engine
        self._options, self._rocks, self._compaction = options, None, None
        self._tokens = [options.head.checkpoint.token]
        self._lock_directory(get_shard_directory(options.directory, shard_index))
        with open_shard(options.directory, shard_index, options.space_id, options.head) as rocks:
            logged_edges, self._log_chunks = np.concatenate(self._log_chunks), []
            self._load_graph(rocks, generations, logged_edges)
            local_rows = np.arange(self._shard.engine.ids.row_count)
            self._has_vectors = self._load_rows(rocks, len(generations))
        graph, trained_at = self._shard.engine.graph, self._shard.engine.table.trained_at
        degrees_and_strengths = graph.get_degrees(local_rows), graph.get_strengths(local_rows)
        return LoadResult(
            self._shard.replicas.global_rows[local_rows],
            *degrees_and_strengths,
            self._has_vectors,
            trained_at[local_rows],
        )

    def resume_training(self, training_state: TrainingState) -> None:
        """Restore `training_state`. Pending work and mirror vectors arrive in later requests."""
        engine, is_mirror = (
            self._shard.engine,
            ~self._shard.replicas.is_master(np.arange(self._shard.engine.ids.row_count)),
        )
        engine.restore_state(
            training_state, self._has_vectors | is_mirror, self._options.valid_tables, 0
        )
        self._shard.trainer.skip_changes()

    def store_edges(self, blocks: np.ndarray, log_stop: int) -> int:
        """Write the edges of `blocks`, which must be ascending. Return the bytes written."""
        edges = self._shard.reader.get_edges(
            (blocks[:, None] * BLOCK_ROWS + np.arange(BLOCK_ROWS)).ravel()
        )
        bounds = np.searchsorted(edges["src"] // BLOCK_ROWS, [*blocks, blocks[-1] + 1])
        values = (pack_edges(edges[start:stop]) or None for start, stop in pairwise(bounds))
        keys = (encode_key(schema.EDGES, block) for block in blocks.tolist())
        return self._write_pairs(list(zip(keys, values, strict=True)), log_stop)

    def store_rows(self, rows: np.ndarray, log_stop: int) -> int:
        local_rows, formats = self._shard.replicas.get_local_rows(rows), self._options.row_formats
        tables, generations = (
            self._shard.engine.view.copy_rows(local_rows).columns,
            self._shard.engine.ids.generations[local_rows],
        )
        schema.require_finite(tables, [f"in row {row}" for row in rows.tolist()])
        values = pack_rows(tables, generations, len(formats) - 1)
        pairs: WritePairs = [
            (encode_key(ROW, row), value) for row, value in zip(rows.tolist(), values, strict=True)
        ]
        return self._write_pairs(pairs, log_stop)

    def delete_rows(self, rows: np.ndarray, log_stop: int) -> int:
        return self._write_pairs([(encode_key(ROW, row), None) for row in rows.tolist()], log_stop)

    def finalize_checkpoint(self, tokens: list[int], log_stop: int) -> int:
        """Record that the store fully contains the checkpoints identified by `tokens`."""
        self._tokens = tokens
        return self._write_pairs([], log_stop)

    def flush(self) -> None:
        self._get_writer().flush()

    def start_compaction(self) -> None:
        """Queue a new compaction. One that is already running would miss the later deletes."""
        self._compaction = self._compaction_executor.submit(self._get_writer().compact_files)

    def poll_compaction(self, timeout: float) -> bool | None:
        """Wait `timeout` seconds for the compaction. Return None if `load_shard` discarded it."""
        if not (compaction := self._compaction):
            return None
        return bool(wait([compaction], timeout).done) and compaction.result() is None

    def _lock_directory(self, directory: Path) -> None:
        try:
            self._resources.enter_context(lock_directory(directory))
        except BlockingIOError:
            raise StateLockedError(f"{directory} is in use by another process") from None
        except FileNotFoundError:
            pass  # `load_shard` then fails to open the store, with recovery instructions

    def _load_graph(
        self, rocks: RocksStore, generations: np.ndarray, logged_edges: np.ndarray
    ) -> None:
        def iter_stored_edges() -> Iterator[np.ndarray]:
            return apply_logged_edges(scan_edge_blocks(rocks), logged_edges)

        def iter_local_edges() -> Iterator[np.ndarray]:
            for edges in iter_stored_edges():
                edges = (
                    edges[np.argsort(compute_edge_keys(edges))]
                    if edges["relation"].any()
                    else edges
                )
                edges["src"], edges["dst"] = (
                    self._shard.replicas.get_local_rows(edges["src"]),
                    self._shard.replicas.get_local_rows(edges["dst"]),
                )
                yield edges.astype(EDGE, copy=False)

        has_replica = (generations > 0) & (
            get_master_shards(generations, self._shard.replicas.shard_count)
            == self._shard.replicas.shard_index
        )
        for edges in iter_stored_edges():
            has_replica[edges["src"]] = has_replica[edges["dst"]] = True
        rows = np.flatnonzero(has_replica)  # ascending, so undirected edges keep their orientation
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = rows[start : start + _ROWS_PER_CHUNK]
            self._shard.replicas.add_replicas(chunk, generations[chunk])
        self._shard.engine.graph.load_edges(len(rows), iter_local_edges)

    def _load_rows(self, rocks: RocksStore, row_count: int) -> np.ndarray:
        ids, columns = self._shard.engine.ids, self._shard.engine.view.columns
        has_vectors = np.zeros(ids.row_count, np.bool_)
        for start in range(0, row_count, _ROWS_PER_CHUNK):
            stop = start + _ROWS_PER_CHUNK
            for rows, records in scan_rows(rocks, self._options.row_formats, start, stop):
                local_rows = self._shard.replicas.get_local_rows(rows)
                is_current = (local_rows >= 0) & (records["#serial"] == ids.generations[local_rows])
                has_vectors[local_rows[is_current]] = True
                for name in self._options.valid_tables:
                    columns[name][local_rows[is_current]] = records[name][is_current]
        return has_vectors

    def _get_writer(self) -> RocksStore:
        """Open the store lazily, so that it is unmodified if another shard fails validation."""
        directory = get_shard_directory(self._options.directory, self._shard.replicas.shard_index)
        self._rocks = self._rocks or self._resources.enter_context(
            RocksStore.open_for_writing(directory)
        )
        return self._rocks

    def _write_pairs(self, pairs: WritePairs, log_stop: int) -> int:
        stamp = schema.Stamp(
            self._options.space_id, self._shard.replicas.shard_index, log_stop, self._tokens
        )
        # Sync, because this machine can lose power independently of the coordinator's.
        self._get_writer().write_batch([*pairs, (schema.STAMP, pack(stamp))], sync=True)
        return sum(len(value or b"") for _, value in pairs)
