"""Decodes the edges and rows in the store of a state or of one shard."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from ripplewalk.engine.graph.relations import RELATION_BITS
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.edge_columns import count_edges, unpack_edges
from ripplewalk.engine.store.rocks import ROW, Pair
from ripplewalk.engine.store.schema import BLOCK_ROWS, encode_key

CHUNK_EDGES = 1 << 16


class Scannable(Protocol):
    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[Pair]: ...


def scan_edge_blocks(rocks: Scannable) -> Iterator[np.ndarray]:
    """Yield the checkpointed edges, in arrays that each contain complete blocks."""
    values: list[bytes] = []
    edge_count, previous_key = 0, b""
    for stored_key, value in rocks.scan_prefix(schema.EDGES):
        if (
            edge_count >= CHUNK_EDGES and stored_key != previous_key
        ):  # a block's key can repeat, once per shard
            yield unpack_edges(values)
            values, edge_count = [], 0
        values.append(value)
        edge_count, previous_key = edge_count + count_edges(value), stored_key
    yield unpack_edges(values)


def apply_logged_edges(blocks: Iterable[np.ndarray], logged: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the edges of `blocks`, each replaced or removed by its last record in `logged`, and
    the edges that are only in `logged`. Each array still contains complete blocks."""
    logged_keys, last_indices = np.unique(compute_edge_keys(logged[::-1]), return_index=True)
    logged = logged[::-1][last_indices]  # sorted by src
    for edges in blocks:
        if len(logged_keys) and len(edges):
            next_block = (int(edges["src"].max()) // BLOCK_ROWS + 1) * BLOCK_ROWS
            logged_chunk, logged = np.split(logged, [bisect_left(logged["src"], next_block)])
            block_keys = compute_edge_keys(edges)
            edges = edges[
                logged_keys.take(np.searchsorted(logged_keys, block_keys), mode="clip")
                != block_keys
            ]
            edges = np.concatenate((edges, logged_chunk[logged_chunk["weight"] > 0]))
        yield edges
    yield logged[logged["weight"] > 0]


def scan_rows(
    rocks: Scannable, row_formats: Sequence[schema.RowFormat], start: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and records of rows `start:stop`, grouped by row format. A record whose
    "#serial" differs from its row's current generation belongs to a removed vertex."""
    values: dict[bytes, list[bytes]] = defaultdict(list)
    stop_key = encode_key(ROW, stop)
    for stored_key, value in rocks.scan_prefix(ROW, encode_key(ROW, start)):
        if stored_key >= stop_key:
            break
        values[value[:4]] += (stored_key[1:], value)
    for format_index, buffers in values.items():
        row_type = schema.get_row_dtype(row_formats[int.from_bytes(format_index, "little")])
        keyed_records = np.frombuffer(b"".join(buffers), [("row", ">i8"), ("record", row_type)])
        yield keyed_records["row"].astype(np.int64), keyed_records["record"]


def compute_edge_keys(edges: np.ndarray) -> np.ndarray:
    """Return an int64 key for each edge, which sorts by src, dst and relation."""
    targets = edges["dst"].astype(np.int64) << RELATION_BITS | edges["relation"]
    return edges["src"].astype(np.int64) << 32 | targets
