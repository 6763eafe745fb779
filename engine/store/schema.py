"""Format 3: every key of the store and the type of its value. Small values are MessagePack.

Each vertex has a row index. Ids and edges are stored in blocks of rows, and changes since the
last checkpoint in a sequence-numbered log. A log entry contains absolute values, not deltas, so it
is safe to replay over a block that was written after it.

A sharded state has an additional store per shard, with a STAMP and the EDGES and ROW keys under the
coordinator's row indices. All other keys, including the single log, are in the coordinator's store.

Earlier formats lack some of the fields that have a default here: see migrations.py.
"""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.graph.relations import Relations
from ripplewalk.engine.runtime.arrays import BLOCK_ROWS as BLOCK_ROWS
from ripplewalk.engine.runtime.half import is_all_finite

ORIGIN = b"o"  # Origin
HEAD = b"h"  # Head
SOURCE = b"s"  # + name: Source
LOG = b"l"  # + sequence number: Entry
IDS = b"i"  # + block: IdBlock
EDGES = b"e"  # + block: the edges whose src is in the block, as in edge_columns.py
TRAINING_STATE = b"c"  # + checkpoint + offset: one chunk of the training state, an .npz file
REJECT = b"r"  # + sequence number: StoredReject
TOMBSTONE = b"t"  # + the keyed hash of an erased id: Tombstone
END_POSITIONS = b"f"  # + the MessagePack timestamp of an erase command: events.EndPositions
RANKER = b"k"  # Ranker
ACTIVITY = b"a"  # + block: the ranker's record of each row, as in engine/ranker/activity.py
STAMP = b"p"  # Stamp, in a shard's store
# rocks.ROW + row: the row's vectors and other values, as a `get_row_dtype` record

_CHUNK_BYTES = 1 << 19
WORK = np.dtype([("row", "<i4"), ("amount", "<f4"), ("stale", "<f4")])
PENDING_ROWS = "#owed"  # an extra array in the training state: the rows with pending training work

# The name, dtype and per-row shape of each of the engine's tables.
RowFormat = list[tuple[str, str, tuple[int, ...]]]


class Origin(msgspec.Struct):
    """Metadata that changes only when a writer opens the state."""

    space_id: str
    settings: dict[str, Any]
    # The last format is current. A row keeps an earlier format until a checkpoint rewrites it.
    row_formats: list[RowFormat] = msgspec.field(name="layouts")
    format_version: int = 1
    tombstone_key: bytes = b""
    # By dotted key, the earlier values of each setting that changed after training began, oldest
    # first. Each has the number of training rounds at which it was replaced.
    setting_history: dict[str, list[tuple[Any, int]]] = {}


class Counters(msgspec.Struct):
    applied: int = 0
    rejected: int = 0
    ignored: int = 0
    missing: int = 0  # remove and erase events whose edge or vertex did not exist
    removals: int = 0  # remove and erase events, whether or not they changed the graph
    expired_edges: int = 0
    expired_vertices: int = 0
    outdated: int = 0  # events that were dropped because they are earlier than an erase


class Checkpoint(msgspec.Struct):
    """The last finished checkpoint."""

    number: int = 0
    row_format: int = msgspec.field(default=0, name="layout")  # an index into Origin.row_formats
    log_start: int = 0  # the sequence number of the first log entry after the checkpoint
    erasures: int = 0  # Head.erasures at the start of the checkpoint
    finished_at: float = 0.0
    token: int = 0  # a random checkpoint id, which each shard's stamp must contain


class Head(msgspec.Struct):
    """Metadata that every commit rewrites."""

    counters: Counters = msgspec.field(default_factory=Counters)
    size: int = 0  # the row count, including free rows
    last_serial: int = 0
    vertices: int = 0
    edges: int = 0
    total_weight: float = 0.0
    log_stop: int = 0
    checkpoint: Checkpoint = msgspec.field(default_factory=Checkpoint, name="swept")
    erasures: int = 0  # the number of batches that contained an erase
    relations: Relations = msgspec.field(default_factory=Relations)
    purged: int = 0  # the number of `erasures` whose data a compaction has removed from the files
    # The latest time of any applied event. It is committed before any vector trained on that event.
    event_time: float | None = None
    expiry_clock: float = -math.inf  # Clock.current_time
    erased_at: float = 0.0  # Unix time at which the last erase was applied


class Stamp(msgspec.Struct):
    """Identifies the state and log position of a shard's store. Every write updates it."""

    space_id: str
    shard: int
    log_stop: int  # the shard's blocks contain no change from this log entry or a later one
    # The tokens of the checkpoints that the shard has completed. There are two when it has
    # completed one that the coordinator may not have.
    tokens: list[int]


class SourceState(msgspec.Struct):
    position: dict[str, Any] | None = None
    times: list[float] = []  # the times of the source's latest records, for the expiry clock
    segments: list[tuple[int, float]] = []  # (first offset, max timestamp): see erasure/history.py
    expiry_clock: float = -math.inf  # the source's entry in Clock.source_clocks


class LogEntry(msgspec.Struct, array_like=True):
    vertices: list[tuple[int, int, str | None]]  # (row, generation, id); None frees the row
    edges: bytes  # encoded by edge_columns.py; a weight of 0 removes the edge
    work: bytes  # WORK records
    links: bytes = b""  # the ranker's LINK records


class RankerState(msgspec.Struct):
    """The ranker state at the start of the last finished checkpoint. Arrays are float32."""

    clock: float
    steps: int
    parameters: bytes
    model: str  # the model on whose vectors `mixing` was trained
    mixing: bytes
    order: bytes = b""  # an OrderCheck of engine/ranker/ordering.py, unless training had begun


class IdBlock(msgspec.Struct, array_like=True):
    names: list[str | None]
    serials: list[int]


def encode_key(prefix: bytes, number: int) -> bytes:
    return prefix + number.to_bytes(8, "big")


def decode_key_number(stored_key: bytes) -> int:
    return int.from_bytes(stored_key[-8:], "big")


pack = msgspec.msgpack.encode
unpack = msgspec.msgpack.decode


def pack_training_state(checkpoint: int, arrays: dict[str, Any]) -> Iterator[tuple[bytes, bytes]]:
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES):
        yield encode_key(encode_key(TRAINING_STATE, checkpoint), file.tell()), chunk


def get_row_format(tables: Mapping[str, np.ndarray]) -> RowFormat:
    return [(name, table.dtype.str, table.shape[1:]) for name, table in sorted(tables.items())]


def require_finite(arrays: Mapping[str, np.ndarray], vertex_ids: Sequence[str | None]) -> None:
    """Raise if an array contains NaN or infinity. `vertex_ids` has the vertex id of each row."""
    for table_name, array in arrays.items():
        if array.dtype.kind == "f" and not is_all_finite(array):
            vertex_id = vertex_ids[int(np.argwhere(~np.isfinite(array))[0, 0])]
            raise RipplewalkError(
                f"{table_name} of the vertex {vertex_id!r} is not finite, so it was not written. "
                "A restart resumes from the last stored vectors"
            )


def get_row_dtype(row_format: RowFormat) -> np.dtype:
    """Return the dtype of a stored row. Its generation distinguishes vertices that reuse a row."""
    return np.dtype([("#format", "<u4"), ("#serial", "<i8"), *row_format])


def decode_generation(stored_row: bytes) -> int:
    return int.from_bytes(stored_row[4:12], "little")
