"""Writes a new copy of a state in the current format, with its log applied and erased data omitted.
Backups, rebuilds, migrations and the reclaiming of free rows all use this module."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ripplewalk.engine.cluster.placement import Placement, get_edge_shards, get_master_shards
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.directories import fsync_path
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import migrations, schema
from ripplewalk.engine.store.edge_columns import pack_edges
from ripplewalk.engine.store.marker import STAGING_DIRECTORY, STORE_FILE, read_phase, write_phase
from ripplewalk.engine.store.ranker import renumber_ranker
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import ROW, Pair, RocksStore
from ripplewalk.engine.store.schema import (
    BLOCK_ROWS,
    PENDING_ROWS,
    WORK,
    decode_key_number,
    encode_key,
    pack,
)
from ripplewalk.engine.store.shards import generate_token, get_shard_directory

_BATCH_BYTES = 4 << 20
# All stores flush after this many bytes in total, which bounds the shards' write buffer memory.
_FLUSH_BYTES = 64 << 20
_COPIED_PREFIXES = (schema.REJECT, schema.SOURCE, schema.TOMBSTONE, schema.END_POSITIONS)

# (shard index, key, value). A shard index of None selects the state's main store.
RoutedPair = tuple[int | None, bytes, bytes]


class Renumbering:
    """Maps the rows in use to consecutive indices, preserving their order. This removes the free
    rows of erased and expired vertices."""

    def __init__(
        self,
        settings: EngineSettings,
        generations: np.ndarray,
        training_state: dict[str, np.ndarray],
    ) -> None:
        self._is_used, models = generations > 0, []
        if training_state and not self._is_used.all():
            from ripplewalk.engine.models.base import load_model_class  # lazy: imports Numba

            models = [load_model_class(spec) for spec in settings.specs.values()]
        for model in models:
            self._is_used[model.get_referenced_rows(training_state)] = True
        self.old_rows = np.flatnonzero(self._is_used)
        self.new_rows = np.cumsum(self._is_used, dtype=np.int32) - 1  # valid only for rows in use
        self.training_state = dict(training_state)
        if training_state:
            work = self.renumber_work(training_state["debts"])
            self.training_state |= {"debts": work, PENDING_ROWS: work["row"]}
        for model in models:
            self.training_state |= model.renumber_rows(training_state, self.old_rows, self.new_rows)

    def renumber_work(self, work: np.ndarray) -> np.ndarray:
        work = work[self._is_used[work["row"]]]
        work["row"] = self.new_rows[work["row"]]
        return work


def generate_state_pairs(
    reader: StateReader, new_space: schema.Origin | None = None
) -> Iterator[RoutedPair]:
    """Yield every key and value of the new state. With `new_space`, vectors and training state are
    omitted, so every vertex loads as new and is queued for a full refresh. The shard count can
    change only with `new_space`."""
    origin = migrations.upgrade_origin(
        replace(new_space or reader.origin, tombstone_key=reader.origin.tombstone_key)
    )
    training_state = {} if new_space else reader.read_training_state()
    renumbering = Renumbering(reader.settings, reader.generations, training_state)
    shard_count = EngineSettings.model_validate(origin.settings).cluster.shards
    head = replace(reader.head, size=len(renumbering.old_rows), log_stop=0, erasures=0, purged=0)
    head.event_time = reader.event_time
    checkpoint = schema.Checkpoint() if new_space else head.checkpoint
    head.checkpoint = replace(checkpoint, log_start=0, erasures=0, token=generate_token())
    if shard_count in (1, reader.settings.cluster.shards):
        generations = reader.generations[renumbering.old_rows]
    else:
        generations, head.last_serial = _assign_generations(reader, renumbering, shard_count)

    for prefix in _COPIED_PREFIXES:
        yield from _route_to_main_store(reader.rocks.scan_prefix(prefix))
    yield from _route_to_main_store(_pack_id_blocks(reader, renumbering, generations))
    yield from _pack_edge_blocks(reader, renumbering, generations, shard_count)
    yield from _route_to_main_store(
        renumber_ranker(reader, renumbering.old_rows, renumbering.new_rows, not new_space)
    )
    if not new_space:
        yield from _renumber_vectors(reader, renumbering, shard_count, origin.row_formats)
        if training_state:
            chunks = schema.pack_training_state(checkpoint.number, renumbering.training_state)
            yield from _route_to_main_store(chunks)
        for (
            entry
        ) in reader.read_log():  # ids and edges were applied above, so only work items remain
            work = renumbering.renumber_work(np.frombuffer(entry.work, WORK))
            yield (
                None,
                encode_key(schema.LOG, head.log_stop),
                pack(schema.LogEntry([], b"", work.tobytes())),
            )
            head.log_stop += 1
    yield from generate_required_pairs(origin, head)


def generate_required_pairs(origin: schema.Origin, head: schema.Head) -> Iterator[RoutedPair]:
    """Yield the keys that every state requires: the shard stamps, the head and the origin."""
    shard_count = EngineSettings.model_validate(origin.settings).cluster.shards
    for shard in range(shard_count if shard_count > 1 else 0):
        stamp = schema.Stamp(origin.space_id, shard, 0, [head.checkpoint.token])
        yield shard, schema.STAMP, pack(stamp)
    yield from _route_to_main_store([(schema.HEAD, pack(head)), (schema.ORIGIN, pack(origin))])


def write_store(
    directory: Path, items: Iterable[RoutedPair], report: Callable[[int], None] | None = None
) -> None:
    """Create a state's stores, calling `report` with the bytes written so far."""
    stores: dict[int | None, RocksStore] = {}
    batches: dict[int | None, list[Pair]] = {}
    total_bytes = written_bytes = flushed_bytes = 0
    with ExitStack() as stack:
        for shard, stored_key, value in items:
            if shard not in stores:
                store_directory = (
                    directory if shard is None else get_shard_directory(directory, shard)
                )
                stores[shard] = stack.enter_context(
                    RocksStore.open_for_writing(store_directory, create=True)
                )
            batches.setdefault(shard, []).append((stored_key, value))
            total_bytes += len(value)
            if total_bytes - written_bytes >= _BATCH_BYTES:
                for shard_index, batch in batches.items():
                    stores[shard_index].write_batch(batch)
                batches, written_bytes = {}, total_bytes
                if report:
                    report(written_bytes)
            if written_bytes - flushed_bytes >= _FLUSH_BYTES:
                for rocks in stores.values():
                    rocks.flush()
                flushed_bytes = written_bytes
        for shard_index, rocks in stores.items():
            rocks.write_batch(batches.get(shard_index, []), sync=True)
            rocks.flush()
            fsync_path(rocks.directory.parent)


def rewrite_in_place(reader: StateReader) -> None:
    """Replace a state's store. After a crash at any point, the old or the new store is complete.

    The state directory may be a mount point, which cannot be renamed, so its files are moved.
    """
    directory, staging_directory = reader.directory, reader.directory / STAGING_DIRECTORY
    try:
        staging_directory.mkdir()
        write_store(staging_directory, generate_state_pairs(reader))
        for path in (*staging_directory.iterdir(), staging_directory):
            fsync_path(path)
        write_phase(directory, "deleting")
    except OSError as error:
        raise RipplewalkError(f"cannot write to the state in {directory}: {error}") from error
    finally:
        finish_rewrite(directory)


def finish_rewrite(directory: Path) -> None:
    """Complete a rewrite if its new store was fully written. Otherwise delete the partial store."""
    staging_directory = directory / STAGING_DIRECTORY
    if read_phase(directory) == "deleting":
        for path in directory.iterdir():
            if STORE_FILE.fullmatch(path.name):
                path.unlink()
        fsync_path(directory)
        write_phase(directory, "moving")
    if read_phase(directory) == "moving":
        for path in staging_directory.iterdir():
            path.rename(directory / path.name)
        fsync_path(directory)
        write_phase(directory, "live")
    shutil.rmtree(staging_directory, ignore_errors=True)


def _route_to_main_store(pairs: Iterable[Pair]) -> Iterator[RoutedPair]:
    return ((None, stored_key, value) for stored_key, value in pairs)


def _assign_generations(
    reader: StateReader, renumbering: Renumbering, shard_count: int
) -> tuple[np.ndarray, int]:
    """Assign each new row a generation, which determines its master shard, as if the edges arrived
    in stored order. Return the generations and their maximum."""
    generations, last_generation = np.zeros(len(renumbering.old_rows), np.int64), 0
    placement = Placement(generations, shard_count)
    for edges in reader.read_edges():
        src, dst = renumbering.new_rows[edges["src"]], renumbering.new_rows[edges["dst"]]
        placement.add_edges(src, dst, last_generation)
        last_generation = int(
            np.maximum(generations[src], generations[dst]).max(initial=last_generation)
        )
    isolated_rows = np.flatnonzero(generations == 0)
    placement.add_edges(isolated_rows, isolated_rows, last_generation)
    return generations, int(generations.max(initial=0))


def _pack_id_blocks(
    reader: StateReader, renumbering: Renumbering, generations: np.ndarray
) -> Iterator[Pair]:
    for start in range(0, len(generations), BLOCK_ROWS):
        chunk = slice(start, start + BLOCK_ROWS)
        block = schema.IdBlock(
            reader.vertex_ids[renumbering.old_rows[chunk]].tolist(), generations[chunk].tolist()
        )
        yield encode_key(schema.IDS, start // BLOCK_ROWS), pack(block)


def _pack_edge_blocks(
    reader: StateReader, renumbering: Renumbering, generations: np.ndarray, shard_count: int
) -> Iterator[RoutedPair]:
    # A new block can contain edges from several old blocks, which are read consecutively.
    for block, chunks in groupby(_renumber_edges(reader, renumbering), key=lambda chunk: chunk[0]):
        stored_key, edges = (
            encode_key(schema.EDGES, block),
            np.concatenate([edges for _, edges in chunks]),
        )
        if shard_count == 1:
            yield None, stored_key, pack_edges(edges)
        else:
            edge_shards = get_edge_shards(generations, edges["src"], edges["dst"], shard_count)
            for shard in np.unique(edge_shards).tolist():
                yield shard, stored_key, pack_edges(edges[edge_shards == shard])


def _renumber_edges(
    reader: StateReader, renumbering: Renumbering
) -> Iterator[tuple[int, np.ndarray]]:
    for edges in reader.read_edges_by_block():
        edges["src"], edges["dst"] = (
            renumbering.new_rows[edges["src"]],
            renumbering.new_rows[edges["dst"]],
        )
        edges = edges[np.argsort(edges["src"], kind="stable")]
        blocks, starts = np.unique(edges["src"] // BLOCK_ROWS, return_index=True)
        yield from zip(blocks.tolist(), np.split(edges, starts)[1:], strict=True)


def _renumber_vectors(
    reader: StateReader,
    renumbering: Renumbering,
    shard_count: int,
    new_formats: list[schema.RowFormat],
) -> Iterator[RoutedPair]:
    master_shards = get_master_shards(reader.generations, shard_count)
    formats = zip(reader.origin.row_formats, new_formats, strict=True)
    row_types = [
        (schema.get_row_dtype(old_type), schema.get_row_dtype(new_type))
        for old_type, new_type in formats
    ]
    for stored_key, value in reader.edges_and_rows.scan_prefix(ROW):
        row = decode_key_number(stored_key)
        if (
            schema.decode_generation(value) == reader.generations[row]
        ):  # a generation mismatch means that the row's vertex was removed
            old_type, new_type = row_types[int.from_bytes(value[:4], "little")]
            value = (
                value
                if old_type == new_type
                else np.frombuffer(value, old_type).astype(new_type).tobytes()
            )
            yield (
                int(master_shards[row]) if shard_count > 1 else None,
                encode_key(ROW, int(renumbering.new_rows[row])),
                value,
            )
