"""The coordinator's side of a sharded state: it loads the shards and drives their checkpoints."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.placement import get_edge_shards
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError, Transport
from ripplewalk.engine.execution.base import BaseEngine, Changes
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.checkpoint import Checkpointer, WritePairs
from ripplewalk.engine.store.opening import load_ids
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import RocksStore
from ripplewalk.engine.store.schema import WORK
from ripplewalk.engine.store.shards import generate_token, is_being_opened
from ripplewalk.engine.store.stored_shard import LoadOptions, ShardStore
from ripplewalk.engine.training.initial_backlog import Phase, infer_phase
from ripplewalk.engine.training.queue import create_work_items

# Starts `cluster.shards` shards. The second argument is a factory, called in each shard's process.
Connect = Callable[[EngineSettings, Callable[[], Shard]], Transport]

# The data that each shard writes per checkpoint step. A step costs one request and one sync.
_BLOCKS_PER_STEP, _BYTES_PER_STEP = 256, 4 << 20
_LOG_CHUNK_EDGES = 1 << 17
_MAX_READER_DELAY_SECONDS = (
    120  # readers may delay a checkpoint this long after the previous one started
)
_COMPACTION_POLL_SECONDS = 0.5  # timeout of one request that waits for a compaction


def load_sharded_engine(
    reader: StateReader, engine: ShardedEngine, memory_limit: int
) -> np.ndarray:
    """Load an empty coordinator and its shards. Return a mask of the rows with stored vectors."""
    load_ids(reader, engine)
    load_ranker(reader, engine.ranker)
    engine.restore_ids(reader.head.last_serial)
    has_vectors = engine.client.reload_shards(lambda: load_shards(reader, engine, memory_limit))
    reader.check_edge_count(engine.graph.edge_count)
    return has_vectors


def load_shards(reader: StateReader, engine: ShardedEngine, memory_limit: int) -> np.ndarray:
    """Load each shard's current edges and checkpointed vectors, and enqueue the training since
    that checkpoint again. Return a mask of the rows with stored vectors."""
    client, graph, row_count = engine.client, engine.graph, engine.ids.row_count
    engine.reset_shard_state()
    work = _send_log(reader, engine)
    origin, valid_tables = reader.origin, reader.get_valid_tables() & engine.view.columns.keys()
    common_options = reader.directory.resolve(), engine.settings, memory_limit, origin.space_id
    load_options = LoadOptions(*common_options, origin.row_formats, valid_tables, reader.head)
    generations = engine.ids.generations[:row_count]
    handles = [
        client.transport.submit_request(
            shard, Request(ShardStore.load_shard, shard, load_options, generations)
        )
        for shard in client.shards
    ]
    load_results = client.transport.gather_results(handles)

    has_vectors = np.zeros(row_count, np.bool_)
    graph.degrees[:row_count] = graph.strengths[:row_count] = engine.trained_at[:row_count] = 0
    for shard_index, result in enumerate(load_results):
        client.placement.set_replicas(result.rows, shard_index, has_replica=True)
        graph.degrees[result.rows] += result.degrees
        graph.strengths[result.rows] += result.strengths
        has_vectors[result.rows] |= result.has_vectors
        engine.trained_at[result.rows] += result.trained_at
    for updates, result in zip(client.pending_updates, load_results, strict=True):
        updates.degrees.append((result.rows, graph.degrees[result.rows]))

    training_state = reader.read_training_state()
    phase, counts = (
        infer_phase(training_state, engine.trained_at[:row_count]),
        training_state.get("counts", (0, 0)),
    )
    is_complete = phase != Phase.NEW and valid_tables >= engine.view.specs.keys()
    if not is_complete:
        engine.trained_at[:row_count] = 0
    untrained_rows = np.flatnonzero(~(has_vectors & is_complete) & (graph.degrees[:row_count] > 0))
    engine.send_work(
        np.concatenate(
            (training_state.get("debts", work[:0]), work, create_work_items(untrained_rows, 1, 1))
        )
    )
    # Shard 0 continues the total walk count, and the others start from 0.
    states = [
        {"phase": np.array(phase.value), "counts": np.array([counts[0] * (shard == 0), counts[1]])}
        for shard in client.shards
    ]
    client.call_shards(
        {shard: Request(ShardStore.resume_training, states[shard]) for shard in client.shards}
    )
    engine.dirty.mark_rows_dirty(np.arange(row_count))
    engine.dirty.advance_version()
    return has_vectors


def _send_log(reader: StateReader, engine: ShardedEngine) -> np.ndarray:
    """Send each shard its edge changes since the last checkpoint, including uncommitted ones.
    Return the associated work, as one item per vertex.

    The log can be larger than the graph, so it is processed in chunks.
    """
    logged_changes = (
        Changes(reader.unpack_logged_edges(entry), work=np.frombuffer(entry.work, WORK))
        for entry in reader.read_log()
    )
    client, row_count = engine.client, engine.ids.row_count
    pending_amounts, unchanged_fractions = (
        np.zeros(row_count, np.float32),
        np.ones(row_count, np.float32),
    )
    for chunk_index, changes in enumerate(
        _chunk_changes(chain(logged_changes, engine.uncommitted_changes))
    ):
        edges, work = changes.edges, changes.work
        owners = get_edge_shards(
            engine.ids.generations, edges["src"], edges["dst"], len(client.shards)
        )
        # Removals go to every shard, because the generations that placed the edge may be lost.
        edges_by_shard = (
            edges[(owners == shard) | (edges["weight"] == 0)] for shard in client.shards
        )
        submit = client.transport.submit_request
        client.transport.gather_results(
            [
                submit(shard, Request(ShardStore.buffer_log_chunk, chunk_index, shard_edges))
                for shard, shard_edges in enumerate(edges_by_shard)
            ]
        )
        np.add.at(pending_amounts, work["row"], work["amount"])
        np.multiply.at(unchanged_fractions, work["row"], 1 - work["stale"])
    rows = np.flatnonzero(pending_amounts)
    return create_work_items(
        rows, np.minimum(pending_amounts[rows], 1), 1 - unchanged_fractions[rows]
    )


def _chunk_changes(entries: Iterable[Changes]) -> Iterator[Changes]:
    """Concatenate `entries` into chunks, to reduce the request count. Yield at least one."""
    buffered, edge_count = [Changes()], 0
    for changes in entries:
        buffered.append(changes)
        if (edge_count := edge_count + len(changes.edges)) >= _LOG_CHUNK_EDGES:
            yield Changes.concatenate(buffered)
            buffered, edge_count = [Changes()], 0
    yield Changes.concatenate(buffered)


class ShardedCheckpointer(Checkpointer):
    """The shards write edges and rows. The coordinator's final write commits the checkpoint."""

    _engine: ShardedEngine

    def __init__(self, rocks: RocksStore, engine: BaseEngine, *args: Any) -> None:
        super().__init__(rocks, engine, *args)
        self._client, self._load_count = self._engine.client, self._engine.client.load_count
        self._is_freed = reserve_array(
            len(engine.ids.generations), np.bool_
        )  # true for rows freed since they were last written

    def mark_blocks_dirty(self, changes: Changes) -> None:
        super().mark_blocks_dirty(changes)
        self._is_freed[[row for row, generation, _ in changes.vertices if not generation]] = True

    def is_due(self) -> bool:
        self._has_changes |= self._load_count != self._client.load_count
        if not super().is_due():
            return False
        # A reader must open every shard between the ends of two checkpoints.
        can_delay = (
            self._steps is None and time.monotonic() < self._start_time + _MAX_READER_DELAY_SECONDS
        )
        return not (can_delay and is_being_opened(self._rocks.directory))

    def run_step(self) -> None:
        if self._load_count != self._client.load_count:
            # A reload reverted the vectors, so this checkpoint's pending work is an underestimate.
            self._load_count, self._steps = self._client.load_count, None
        super().run_step()

    def flush(self) -> None:
        super().flush()
        self._client.call_all_shards(Request(ShardStore.flush))

    def start_compaction(self) -> Callable[[], bool]:
        client, wait_for_local_compaction = self._client, super().start_compaction()
        client.call_all_shards(Request(ShardStore.start_compaction))

        def wait_for_compaction() -> bool:
            wait_for_local_compaction()
            try:
                while False in (
                    results := client.read_shards(
                        client.build_broadcast_requests(
                            Request(ShardStore.poll_compaction, _COMPACTION_POLL_SECONDS)
                        )
                    )
                ):
                    pass
            except ShardUnavailableError:
                return False
            return all(results)

        return wait_for_compaction

    def _pack_edges_and_rows(
        self, blocks: np.ndarray, rows: np.ndarray, checkpoint: schema.Checkpoint
    ) -> Iterator[WritePairs]:
        engine, to_all = self._engine, self._client.build_broadcast_requests
        for start in range(0, len(blocks), _BLOCKS_PER_STEP):
            chunk = blocks[start : start + _BLOCKS_PER_STEP]
            self._write_on_shards(
                to_all(Request(ShardStore.store_edges, chunk, self._head.log_stop))
            )
            self._edge_blocks[chunk] = False
            yield []
        # A freed row may have been reused by a vertex with a different master shard.
        if len(freed_rows := np.flatnonzero(self._is_freed[: engine.ids.row_count])):
            self._write_on_shards(
                to_all(Request(ShardStore.delete_rows, freed_rows, self._head.log_stop))
            )
            self._is_freed[freed_rows], self._dirty_rows[freed_rows] = False, True
            rows = rows if engine.is_new else np.union1d(rows, freed_rows)
            yield []
        rows_per_step = max(_BYTES_PER_STEP // engine.row_bytes, 1) * len(self._client.shards)
        for start in range(0, len(rows), rows_per_step):
            chunk = rows[start : start + rows_per_step]
            live_rows = chunk[engine.ids.generations[chunk] > 0]
            masters = engine.view.get_master_shards(live_rows)
            self._write_on_shards(
                {
                    shard: Request(
                        ShardStore.store_rows, live_rows[masters == shard], self._head.log_stop
                    )
                    for shard in np.unique(masters).tolist()
                }
            )
            self._dirty_rows[chunk] = False
            yield []
        checkpoint.token = generate_token()
        tokens = [self._head.checkpoint.token, checkpoint.token]
        self._write_on_shards(
            to_all(Request(ShardStore.finalize_checkpoint, tokens, self._head.log_stop))
        )
        yield []  # an empty step, to detect a shard reload before the final write

    def _write_on_shards(self, requests: Mapping[int, Request[int]]) -> None:
        self._written_bytes += sum(
            self._client.run_with_retry(lambda: self._client.call_shards(requests)).values()
        )
