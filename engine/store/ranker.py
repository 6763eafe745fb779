"""Persists the ranker: its activity records in blocks, and its weights with each checkpoint."""

from collections.abc import Iterator

import numpy as np

from ripplewalk.engine.ranker.activity import LINK, RECORD
from ripplewalk.engine.ranker.ordering import OrderCheck
from ripplewalk.engine.ranker.ranker import Ranker
from ripplewalk.engine.store import migrations, schema
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import Pair
from ripplewalk.engine.store.schema import BLOCK_ROWS, decode_key_number, encode_key, pack, unpack


def pack_weights(ranker: Ranker, with_mixing: bool = True) -> Pair:
    mixing = ranker.mixing.astype("<f4").tobytes() if with_mixing else b""
    clock, parameters = float(ranker.activity.clock[0]), ranker.parameters.astype("<f4").tobytes()
    order = pack(ranker.order) if ranker.order else b""
    saved = schema.RankerState(clock, ranker.step_count, parameters, ranker.model, mixing, order)
    return schema.RANKER, pack(saved)


def load_ranker(reader: StateReader, ranker: Ranker | None = None) -> Ranker:
    """Load the last committed ranker state into an empty `ranker`, or into a new one."""
    row_count = reader.head.size
    ranker = ranker or Ranker(reader.settings, row_count + 1)
    links = _read_logged_links(reader, ranker)
    if saved := [
        unpack(value, type=schema.RankerState)
        for _, value in reader.rocks.scan_prefix(schema.RANKER)
    ]:
        _load_checkpoint(reader, saved[0], ranker)
        for chunk in links:
            ranker.replay_links(chunk)
    elif migrations.has_ranker_log(reader.origin) and not reader.head.checkpoint.number:
        for chunk in links:  # without a checkpoint, the log contains every event
            ranker.learn_links(chunk, row_count)
    else:
        ranker.retrain_from_edges(reader.read_edges, reader.head.edges, row_count)
    clock = ranker.activity.clock
    clock[0] = ranker.activity.records["clock"][:row_count].max(initial=clock[0])
    return ranker


def renumber_ranker(
    reader: StateReader, old_rows: np.ndarray, new_rows: np.ndarray, same_space: bool
) -> Iterator[Pair]:
    """Yield the ranker's key-value pairs for a rewritten store. Only the mixing matrices depend on
    the embedding space, so they are omitted unless `same_space`."""
    ranker = load_ranker(reader)
    yield pack_weights(ranker, with_mixing=same_space)
    new_neighbour_index = np.concatenate(([0], new_rows + 1))
    for start in range(0, len(old_rows), BLOCK_ROWS):
        records = ranker.activity.records[old_rows[start : start + BLOCK_ROWS]]
        records["partners"] = new_neighbour_index[records["partners"]]
        yield encode_key(schema.ACTIVITY, start // BLOCK_ROWS), records.tobytes()


def _read_logged_links(reader: StateReader, ranker: Ranker) -> Iterator[np.ndarray]:
    """Yield the LINK records of each log entry, after passing them to the ranker's order check."""
    for entry in reader.read_log():
        links = np.frombuffer(entry.links, LINK).copy()
        ranker.observe_order(links, reader.unpack_logged_edges(entry)["time"])
        yield links


def _load_checkpoint(reader: StateReader, saved: schema.RankerState, ranker: Ranker) -> None:
    ranker.activity.clock[0], ranker.step_count = saved.clock, saved.steps
    ranker.parameters[:] = np.frombuffer(saved.parameters, "<f4").reshape(ranker.parameters.shape)
    if saved.order:
        ranker.order = unpack(saved.order, type=OrderCheck)
    if saved.mixing and saved.model == ranker.model:
        ranker.mixing[:] = np.frombuffer(saved.mixing, "<f4").reshape(ranker.mixing.shape)
    records = ranker.activity.records.view(np.uint8)
    for stored_key, value in reader.rocks.scan_prefix(schema.ACTIVITY):
        start = decode_key_number(stored_key) * BLOCK_ROWS * RECORD.itemsize
        block = records[start : start + len(value)]
        block[:] = np.frombuffer(value, np.uint8)[: len(block)]
