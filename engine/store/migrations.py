"""Everything that depends on the format version of a stored state.

Read-only commands use an old state unchanged, so old records are converted as they are read. The
first writer then migrates the state: it rewrites format 1, and only updates the version number of
format 2, because format 3 adds only END_POSITIONS and fields that have defaults.

Format 1 has no shards, relations, tombstones or ranker. It stores edges as plain records, with
times in any unit, and vectors as float32.
"""

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ripplewalk.engine.events import UNNAMED
from ripplewalk.engine.model_specs import SPECS
from ripplewalk.engine.runtime.half import HALF
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.edge_columns import EDGE, pack_edges
from ripplewalk.engine.store.marker import FORMAT_VERSION
from ripplewalk.engine.store.rocks import Pair
from ripplewalk.engine.store.scans import Scannable
from ripplewalk.engine.times import get_latest_time, to_seconds

log = logging.getLogger(__name__)

_FORMAT_1_EDGE = np.dtype([("src", "<i4"), ("dst", "<i4"), ("weight", "<f8"), ("time", "<f8")])


def adapt_store(store: Scannable, origin: schema.Origin, head: schema.Head) -> Scannable:
    """Return a view of `store` with edges in the current encoding, and update `head` to match."""
    if origin.format_version > 1:
        return store
    head.relations.names = [UNNAMED]
    return _Format1Store(store)


def get_event_time(
    origin: schema.Origin, head: schema.Head, read_edges: Callable[[], Iterable[np.ndarray]]
) -> float | None:
    """Return an upper bound on the times of the applied events, or None if none had a time."""
    if origin.format_version > 1 or not head.counters.applied:
        return head.event_time
    # Format 1 stores no times for removals or removed edges, so only the current time bounds them.
    event_time: float | None = time.time()
    for edges in read_edges():
        event_time = get_latest_time(edges["time"], event_time)
    return event_time


def has_ranker_log(origin: schema.Origin) -> bool:
    """Return whether the log entries contain the ranker's LINK records."""
    return origin.format_version > 1


def start_migration(origin: schema.Origin, directory: Path) -> bool:
    """Log the migration of an old state. Return whether it requires a rewrite of the store."""
    if (version := origin.format_version) < FORMAT_VERSION:
        log.info("migrating %s from format %d to format %d", directory, version, FORMAT_VERSION)
    return version == 1


def upgrade_version(origin: schema.Origin) -> bool:
    """Set the current version in `origin`, after any rewrite. Return whether it changed."""
    previous_version, origin.format_version = origin.format_version, FORMAT_VERSION
    return previous_version < FORMAT_VERSION


def upgrade_origin(origin: schema.Origin) -> schema.Origin:
    """Return a copy of `origin` for a store that is rewritten in the current format."""
    return replace(
        origin,
        format_version=FORMAT_VERSION,
        tombstone_key=origin.tombstone_key or secrets.token_bytes(32),
        # Weight decay keeps the float32 vectors of format 1 well within the range of float16.
        row_formats=[
            [(name, HALF.str if name in SPECS else dtype, shape) for name, dtype, shape in tables]
            for tables in origin.row_formats
        ],
    )


class _Format1Store:
    """Converts the edges in the blocks and log entries of a format 1 store during a scan."""

    def __init__(self, store: Scannable) -> None:
        self._store = store

    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[Pair]:
        for key, value in self._store.scan_prefix(prefix, start):
            if prefix == schema.EDGES:
                value = _convert_format_1_edges(value)
            elif prefix == schema.LOG:
                entry = schema.unpack(value, type=schema.LogEntry)
                value = schema.pack(replace(entry, edges=_convert_format_1_edges(entry.edges)))
            yield key, value


def _convert_format_1_edges(value: bytes) -> bytes:
    records = np.frombuffer(value, _FORMAT_1_EDGE)
    edges = np.zeros(len(records), EDGE)
    edges[list(_FORMAT_1_EDGE.names or ())] = records
    edges["time"] = to_seconds(edges["time"])
    return pack_edges(edges)
