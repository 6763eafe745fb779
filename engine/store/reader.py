"""Reads a point-in-time view of a stored state in chunks, concurrently with its writer."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ripplewalk.engine.erasure.history import get_max_timestamp
from ripplewalk.engine.erasure.tombstones import Tombstone
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import EndPositions
from ripplewalk.engine.graph.relations import find_pair_starts, merge_relations
from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import migrations, schema
from ripplewalk.engine.store.edge_columns import unpack_edges
from ripplewalk.engine.store.marker import create_corruption_error, read_phase
from ripplewalk.engine.store.rejects import StoredReject
from ripplewalk.engine.store.rocks import RocksStore, get_disk_bytes
from ripplewalk.engine.store.scans import (
    CHUNK_EDGES,
    Scannable,
    apply_logged_edges,
    compute_edge_keys,
    scan_edge_blocks,
    scan_rows,
)
from ripplewalk.engine.store.schema import BLOCK_ROWS, WORK, decode_key_number, encode_key, unpack
from ripplewalk.engine.store.shards import (
    InvalidShardError,
    MergedStores,
    check_stamp,
    hold_reader_lock,
    open_shard_unchecked,
)
from ripplewalk.engine.vectors.published import Vectors

CHUNK_ROWS = 1024
_CHUNK_ID_BLOCKS = 256
_OPEN_ATTEMPTS = 20


class StateReader:
    def __init__(self, rocks: RocksStore, shards: Sequence[RocksStore] = ()) -> None:
        self.rocks, self.shards = rocks, shards
        self.directory = rocks.directory
        self.origin = unpack(self._read_required_value(schema.ORIGIN), type=schema.Origin)
        self.head = unpack(self._read_required_value(schema.HEAD), type=schema.Head)
        self._records = migrations.adapt_store(rocks, self.origin, self.head)
        self.space_id = self.origin.space_id
        self.counters = self.head.counters
        self.settings = EngineSettings.model_validate(self.origin.settings)
        self.is_sharded = self.settings.cluster.shards > 1
        self.edges_and_rows: Scannable = MergedStores(shards) if self.is_sharded else self._records
        self.sources = {
            source_name[1:].decode(errors="surrogateescape"): unpack(value, type=schema.SourceState)
            for source_name, value in rocks.scan_prefix(schema.SOURCE)
        }
        self.positions: dict[str, Any] = {
            source_name: source.position
            for source_name, source in self.sources.items()
            if source.position is not None
        }

    @classmethod
    @contextmanager
    def open_state(cls, directory: Path, shards: bool = True) -> Iterator[StateReader]:
        """Open the state read-only. `shards=False` omits a sharded state's edges and rows."""
        if read_phase(directory) == "new":
            raise RipplewalkError(
                f"there is no state in {directory}: create one with `ripplewalk run`, "
                "or pass another directory as --state"
            )
        with RocksStore.open_for_reading(directory) as rocks:
            reader = cls(rocks)
            if not (shards and reader.is_sharded):
                yield reader
                return
        with ExitStack() as stack:
            with hold_reader_lock(directory):
                reader = reader._reopen_with_shards(stack)
            yield reader

    def _reopen_with_shards(self, stack: ExitStack) -> StateReader:
        """Reopen the state with its shards, and register the stores with `stack` for closing.

        A shard may lag the coordinator, whose log has the missing changes, but must not be ahead of
        it, so the shards are opened first. If a checkpoint finishes in between, it truncates the
        log, the shard stamps do not match, and the open is retried.
        """
        directory, reader = self.directory, self
        for _ in range(_OPEN_ATTEMPTS):
            previous_checkpoint, shard_indices = (
                reader.head.checkpoint,
                range(reader.settings.cluster.shards),
            )
            stores = [
                stack.enter_context(open_shard_unchecked(directory, shard))
                for shard in shard_indices
            ]
            reader = StateReader(
                stack.enter_context(RocksStore.open_for_reading(directory)), stores
            )
            try:
                for shard in shard_indices:
                    check_stamp(stores[shard], shard, reader.space_id, reader.head)
                return reader
            except InvalidShardError:
                if reader.head.checkpoint == previous_checkpoint:
                    raise
                stack.close()
        raise RipplewalkError(
            f"cannot read {directory}: its writer finished a checkpoint during each of "
            f"{_OPEN_ATTEMPTS} attempts to open the shards. Retry on the writer's host"
        )

    @property
    def vertex_ids(self) -> VertexIdArray:
        """The vertex id of each row, or None for a free row."""
        return self._ids_and_generations[0]

    @property
    def generations(self) -> np.ndarray:
        return self._ids_and_generations[1]

    @property
    def max_timestamp(self) -> float:
        """The highest timestamp of any Kafka record that has been applied, or 0."""
        return get_max_timestamp(source.segments for source in self.sources.values())

    @cached_property
    def event_time(self) -> float | None:
        """The latest event time that may have affected the vectors; None if no event had one."""
        return migrations.get_event_time(self.origin, self.head, self.read_edges)

    @cached_property
    def widths(self) -> dict[str, int]:
        """The embedding dimension of each model. The first entry is the default model."""
        return self.create_empty_vectors().widths

    def require_external_path(self, target: Path) -> None:
        if target.resolve().is_relative_to(self.directory.resolve()):
            raise UsageError(f"{target} is inside the state directory: use a path outside it")

    def require_model(self, model: str) -> None:
        if model not in self.widths:
            models = ", ".join(self.widths)
            raise UsageError(f"the state has no model {model!r}; available models: {models}")

    def read_log(self) -> Iterator[schema.LogEntry]:
        """Yield the log entries that follow the last finished checkpoint."""
        expected = self.head.checkpoint.log_start
        for stored_key, value in self._records.scan_prefix(
            schema.LOG, encode_key(schema.LOG, expected)
        ):
            self._require_equal(
                "the next log sequence number", decode_key_number(stored_key), expected
            )
            expected += 1
            yield unpack(value, type=schema.LogEntry)
        self._require_equal("the log end position", expected, self.head.log_stop)

    def read_edges(self, relations: Collection[str] | None = None) -> Iterator[np.ndarray]:
        """Yield each connected pair once, in arrays of EDGE records, with the sum of its weights
        and its latest time over `relations` (default: all)."""
        mask = -1 if relations is None else self.head.relations.get_relation_mask(relations)
        for chunk in self.read_edges_by_block():
            if relations is not None:
                chunk = chunk[mask >> chunk["relation"].astype(np.int64) & 1 > 0]
            yield from _split_into_chunks(merge_relations(chunk))

    def read_edges_by_relation(self) -> Iterator[np.ndarray]:
        """Yield each relation of each pair once, in arrays of EDGE records."""
        for chunk in self.read_edges_by_block():
            yield from _split_into_chunks(chunk)

    def read_edges_by_block(self) -> Iterator[np.ndarray]:
        """Yield each relation of each pair once, in arrays of EDGE records that contain complete
        blocks. The relations of a pair are consecutive."""
        pair_count = 0
        for chunk in apply_logged_edges(
            self.read_edge_blocks(), self.unpack_logged_edges(*self.read_log())
        ):
            if chunk["relation"].any():
                chunk = chunk[np.argsort(compute_edge_keys(chunk))]
                pair_count -= len(chunk) - len(find_pair_starts(chunk))
            pair_count += len(chunk)
            yield chunk
        self.check_edge_count(pair_count)

    def compute_relation_totals(self) -> dict[str, dict[str, float]]:
        """Count the edges of each relation, and sum their weights."""
        relation_names = self.head.relations.names
        counts, weights = np.zeros((2, len(relation_names)))
        for chunk in self.read_edges_by_block():
            counts += np.bincount(chunk["relation"], minlength=len(relation_names))
            weights += np.bincount(chunk["relation"], chunk["weight"], len(relation_names))
        return {
            name: {"edges": int(count), "total_weight": float(weight)}
            for name, count, weight in zip(relation_names, counts, weights, strict=True)
        }

    def compute_shard_totals(self) -> list[dict[str, int]]:
        """Return each shard's count of master vertices, of replicas (including the masters) and of
        edges, and its size on disk."""
        from ripplewalk.engine.cluster.placement import (  # lazy: imports Numba
            get_edge_shards,
            get_master_shards,
        )

        shard_count, is_live = len(self.shards), self.generations > 0
        master_shards, edge_counts = (
            get_master_shards(self.generations, shard_count),
            np.zeros(shard_count, np.int64),
        )
        replica_masks = is_live * (
            1 << master_shards
        )  # for each row, a bitmask of the shards that have a replica
        for chunk in self.read_edges():
            edge_shards = get_edge_shards(self.generations, chunk["src"], chunk["dst"], shard_count)
            edge_counts += np.bincount(edge_shards, minlength=shard_count)
            for endpoint in ("src", "dst"):
                np.bitwise_or.at(replica_masks, chunk[endpoint], 1 << edge_shards)
        return [
            {
                "vertices": int(np.count_nonzero(is_live & (master_shards == shard))),
                "copies": int(np.count_nonzero(replica_masks >> shard & 1)),
                "edges": int(edge_counts[shard]),
                "disk_bytes": get_disk_bytes(rocks.directory),
            }
            for shard, rocks in enumerate(self.shards)
        ]

    def read_edge_blocks(self) -> Iterator[np.ndarray]:
        """Yield the checkpointed edges, without the changes in the log."""
        return scan_edge_blocks(self.edges_and_rows)

    def unpack_logged_edges(self, *entries: schema.LogEntry) -> np.ndarray:
        return unpack_edges(entry.edges for entry in entries)

    def check_edge_count(self, edge_count: int) -> None:
        self._require_equal("the edge count", edge_count, self.head.edges)

    def compute_degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's degree and weighted degree, in both directions, without self-loops."""
        degree, strength = np.zeros(self.head.size, np.int64), np.zeros(self.head.size)
        for chunk in self.read_edges():
            links = chunk[chunk["src"] != chunk["dst"]]
            for endpoint in ("src", "dst"):
                np.add.at(degree, links[endpoint], 1)
                np.add.at(strength, links[endpoint], np.array(links["weight"]))
        return degree, strength

    def read_training_state(self) -> dict[str, np.ndarray]:
        """Return the training state at the start of the last finished checkpoint, or {}."""
        chunks = self.rocks.scan_prefix(
            encode_key(schema.TRAINING_STATE, self.head.checkpoint.number)
        )
        data = b"".join(chunk for _, chunk in chunks)
        self._require_equal(
            "the training state count", int(bool(data)), min(self.head.checkpoint.number, 1)
        )
        return dict(np.load(io.BytesIO(data))) if data else {}

    def count_pending_vertices(self) -> int:
        """Count the vertices whose stored rows have pending training work."""
        if len(self.get_valid_tables()) < len(self.origin.row_formats[-1]):
            return self.head.vertices
        is_pending = np.zeros(self.head.size, np.bool_)
        is_pending[self.read_training_state().get(schema.PENDING_ROWS, [])] = True
        for entry in self.read_log():
            is_pending[np.frombuffer(entry.work, WORK)["row"]] = True
        return int(np.count_nonzero(is_pending & (self.generations > 0)))

    def get_valid_tables(self) -> set[str]:
        """Return the names of the tables whose stored values are usable. Every run since the last
        finished checkpoint has trained these tables, so they have missed no graph change."""
        row_formats = map(set, self.origin.row_formats[self.head.checkpoint.row_format :])
        return {name for name, _, _ in set.intersection(*row_formats)}

    def read_rows(self, start: int, stop: int, output_tables: dict[str, np.ndarray]) -> np.ndarray:
        """Copy rows `start:stop` to the start of `output_tables`. Return a mask of rows read."""
        is_loaded = np.zeros(stop - start, np.bool_)
        for rows, records in scan_rows(self.edges_and_rows, self.origin.row_formats, start, stop):
            if not (is_current := records["#serial"] == self.generations[rows]).all():
                rows, records = rows[is_current], records[is_current]
            offsets = rows - start
            is_loaded[offsets] = True
            for table, array in output_tables.items():
                array[offsets] = records[table]
        return is_loaded

    def read_vector_chunks(self) -> Iterator[tuple[np.ndarray, Vectors]]:
        """Yield the live row indices in ascending chunks, each with its vectors.

        A row that has not been stored yet is all zeros, which marks its vertex as untrained.
        """
        for start in range(0, self.head.size, CHUNK_ROWS):
            if len(live_offsets := np.flatnonzero(self.generations[start : start + CHUNK_ROWS])):
                tables = self.read_vectors(start, start + int(live_offsets[-1]) + 1).columns
                if len(live_offsets) <= live_offsets[-1]:
                    tables = {name: table[live_offsets] for name, table in tables.items()}
                yield start + live_offsets, Vectors(self.settings, tables)

    def read_vectors(self, start: int, stop: int) -> Vectors:
        """Read a range of rows, renumbered from 0. Free and unstored rows are all zeros."""
        valid_tables = self.get_valid_tables()
        if len(valid_tables) < len(self.origin.row_formats[-1]):  # a new model is untrained
            valid_tables.discard("trained_at")
        tables = self._allocate_tables(stop - start)
        self.read_rows(start, stop, {name: tables[name] for name in valid_tables})
        return Vectors(self.settings, tables)

    def read_embeddings(self, model: str) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Return the vertex ids, the embeddings of `model`, and a mask of the trained vertices."""
        self.require_model(model)
        matrix = np.empty((self.head.vertices, self.widths[model]), np.float32)
        is_trained = np.empty(len(matrix), np.bool_)
        offset = 0
        for rows, vectors in self.read_vector_chunks():
            matrix[offset : offset + len(rows)] = vectors.get_embeddings(
                model, np.arange(len(rows))
            )
            is_trained[offset : offset + len(rows)] = vectors.trained_at > 0
            offset += len(rows)
        return (
            [vertex_id for vertex_id in self.vertex_ids if vertex_id is not None],
            matrix,
            is_trained,
        )

    def create_empty_vectors(self) -> Vectors:
        """Return an empty `Vectors`, for callers that need only the models and their dimensions."""
        return Vectors(self.settings, self._allocate_tables(0))

    def read_rejects(self) -> dict[int, StoredReject]:
        pairs = self.rocks.scan_prefix(schema.REJECT)
        return {
            decode_key_number(stored_key): unpack(value, type=StoredReject)
            for stored_key, value in pairs
        }

    def read_tombstones(self) -> dict[bytes, Tombstone]:
        pairs = self.rocks.scan_prefix(schema.TOMBSTONE)
        return {stored_key[1:]: unpack(value, type=Tombstone) for stored_key, value in pairs}

    def read_end_positions(self) -> dict[float, EndPositions]:
        pairs = self.rocks.scan_prefix(schema.END_POSITIONS)
        return {unpack(stored_key[1:]): unpack(value) for stored_key, value in pairs}

    @cached_property
    def _ids_and_generations(self) -> tuple[VertexIdArray, np.ndarray]:
        vertex_ids, row_generations = (
            VertexIdArray(self.head.size),
            np.zeros(self.head.size, np.int64),
        )
        for rows, generations, ids in self._read_id_changes():
            row_indices = np.array(rows, np.int64)
            vertex_ids.assign_ids(row_indices, ids)
            row_generations[row_indices] = generations
        self._require_equal(
            "the vertex count", int(np.count_nonzero(row_generations)), self.head.vertices
        )
        return vertex_ids, row_generations

    def _read_id_changes(self) -> Iterator[tuple[list[int], list[int], list[str | None]]]:
        """Yield distinct rows with their generations and ids, from the blocks and then the log."""
        id_blocks = self.rocks.scan_prefix(schema.IDS)
        while blocks := list(islice(id_blocks, _CHUNK_ID_BLOCKS)):
            rows: list[int] = []
            generations, ids = [], []
            for stored_key, value in blocks:
                block, start = (
                    unpack(value, type=schema.IdBlock),
                    decode_key_number(stored_key) * BLOCK_ROWS,
                )
                rows += range(start, start + len(block.names))
                generations += block.serials
                ids += block.names
            yield rows, generations, ids
        for entry in self.read_log():
            if last_changes := {vertex[0]: vertex for vertex in entry.vertices}:
                rows, generations, ids = map(list, zip(*last_changes.values(), strict=True))
                yield rows, generations, ids

    def _allocate_tables(self, row_count: int) -> dict[str, np.ndarray]:
        row_format = self.origin.row_formats[-1]
        return {name: np.zeros((row_count, *shape), dtype) for name, dtype, shape in row_format}

    def _read_required_value(self, stored_key: bytes) -> bytes:
        for _, value in self.rocks.scan_prefix(stored_key):
            return value
        raise create_corruption_error(self.directory, f"the required key {stored_key!r} is missing")

    def _require_equal(self, description: str, actual: int, expected: int) -> None:
        if actual != expected:
            raise create_corruption_error(
                self.directory, f"{description} is {actual}, expected {expected}"
            )


def _split_into_chunks(edges: np.ndarray) -> list[np.ndarray]:
    return np.array_split(edges, len(edges) // (2 * CHUNK_EDGES) + 1)
