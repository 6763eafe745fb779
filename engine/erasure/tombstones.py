"""Tombstones record each erase under a keyed hash of the id. They never expire, because a source
with older events can be added at any time."""

import hashlib
import math
import time
from collections.abc import Iterable

import msgspec
import numpy as np

from ripplewalk.engine.events import ERASE, Batch, EndPositions
from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.engine.runtime.arrays import reserve_array

# The source of an erase that the erase command applied directly to the state.
COMMAND_SOURCE = ""
# The source of the copy that a file's erase sent to Kafka. It applies only to Kafka records.
FORWARDED_SOURCE = "forwarded"


class Tombstone(msgspec.Struct, array_like=True, gc=False):
    applied_at: float  # Unix seconds
    # For each source that erased the vertex, the highest ordering time and offset of an erase.
    erases: dict[str, tuple[float, int]]
    # By source, the offset of an erase that a lookahead applied and the source has not reached.
    lookahead_offsets: dict[str, int] = {}


class Tombstones:
    def __init__(
        self,
        hash_key: bytes,
        tombstones: dict[bytes, Tombstone],
        end_positions: dict[float, EndPositions],
        ids: IdTable,
    ) -> None:
        self._hasher = hashlib.blake2b(key=hash_key, digest_size=16)
        self._by_hash, self._ids = tombstones, ids
        self._end_positions = end_positions  # keyed by the erase's ordering time
        self._dirty_hashes: set[bytes] = set()
        self._dirty_end_positions: dict[float, EndPositions] = {}
        # An event that exceeds both bounds is later than every erase, and needs no hashing.
        self._max_time = -math.inf
        self._max_offsets: dict[str, int] = {}
        # For each row, the generation of a vertex that is known to have no tombstone.
        self._cleared_generations = reserve_array(len(ids.generations), np.int64)
        for tombstone in tombstones.values():
            self._extend_bounds(tombstone)
        for positions in end_positions.values():
            self._extend_offset_bounds(positions)

    def __bool__(self) -> bool:
        return bool(self._by_hash)

    def __contains__(self, vertex_id: object) -> bool:
        return isinstance(vertex_id, str) and self._hash_id(vertex_id) in self._by_hash

    def add_erases(self, batch: Batch) -> None:
        """Record each erase in `batch`, even of an unknown id."""
        source, erases = _get_source(batch), batch.select_events(batch.erase_indices)
        times, offsets = erases.get_ordering_times().tolist(), erases.events.offset.tolist()
        for vertex_id, erase_time, offset in zip(erases.events.src, times, offsets, strict=True):
            digest = self._hash_id(vertex_id)
            tombstone = self._by_hash.setdefault(digest, Tombstone(0.0, {}))
            max_time, max_offset = tombstone.erases.get(source, (-math.inf, -1))
            tombstone.erases[source] = max(max_time, erase_time), max(max_offset, offset)
            tombstone.applied_at = time.time()
            if batch.is_lookahead:
                tombstone.lookahead_offsets[source] = offset
            self._dirty_hashes.add(digest)
            self._extend_bounds(tombstone)
        for erase_time, positions in batch.end_positions.items():
            self._end_positions[erase_time] = self._dirty_end_positions[erase_time] = positions
            self._extend_offset_bounds(positions)

    def find_outdated_events(self, batch: Batch) -> np.ndarray:
        """Return a mask of the events that are earlier than an erase of one of their endpoints,
        and of the erases that have already been applied."""
        events, source = batch.events, _get_source(batch)
        is_outdated = np.zeros(len(events), np.bool_)
        if not self._by_hash:
            return is_outdated
        min_times, times = batch.get_min_ordering_times(), batch.get_ordering_times()
        max_offset = max(self._max_offsets.get(source, -1), batch.reread_before - 1)
        is_candidate = (min_times <= self._max_time) | (events.offset <= max_offset)
        candidates = events[is_candidate]
        if not (tombstones := self._get_tombstones({*candidates.src, *candidates.dst})):
            return is_outdated
        reached_erases = self._find_reached_erases(batch)
        for index in np.flatnonzero(is_candidate).tolist():
            for vertex_id in tombstones.keys() & (events.src[index], events.dst[index]):
                tombstone = tombstones[vertex_id]
                last_index = reached_erases.get(vertex_id, len(events))
                lookahead_offset = tombstone.lookahead_offsets.get(source, -1)
                if index <= last_index and events.offset[index] <= lookahead_offset:
                    is_outdated[index] = True
                elif events.op[index] == ERASE:
                    is_outdated[index] |= _is_forwarded_erase(batch, times[index], tombstone)
                else:
                    time_range = min_times[index], times[index]
                    is_outdated[index] |= self._is_event_before_erase(
                        batch, index, *time_range, tombstone
                    )
        return is_outdated

    def clear_lookahead(self, batch: Batch) -> None:
        """Remove the lookahead offsets of the erases that `batch` has reached."""
        for vertex_id in self._find_reached_erases(batch):
            self._dirty_hashes.add(digest := self._hash_id(vertex_id))
            del self._by_hash[digest].lookahead_offsets[_get_source(batch)]

    def take_changes(self) -> tuple[dict[bytes, Tombstone], dict[float, EndPositions]]:
        """Return the tombstones and end positions that changed since the last call."""
        tombstones = {digest: self._by_hash[digest] for digest in self._dirty_hashes}
        end_positions = self._dirty_end_positions
        self._dirty_hashes, self._dirty_end_positions = set(), {}
        return tombstones, end_positions

    def _find_reached_erases(self, batch: Batch) -> dict[str, int]:
        """Return, by id, the index in `batch` of the erase that a lookahead has applied."""
        if batch.is_lookahead or _get_source(batch) not in self._max_offsets:
            return {}
        indices, source = {}, _get_source(batch)
        for index in batch.erase_indices.tolist():
            tombstone = self._by_hash.get(self._hash_id(vertex_id := batch.events.src[index]))
            if tombstone and tombstone.lookahead_offsets.get(source) == batch.events.offset[index]:
                indices[vertex_id] = index
        return indices

    def _is_event_before_erase(
        self, batch: Batch, index: int, min_time: float, max_time: float, tombstone: Tombstone
    ) -> bool:
        """Return whether event `index` precedes one of the erases in `tombstone`."""
        source, offset = _get_source(batch), batch.events.offset[index]
        for erase_time, _ in tombstone.erases.values():
            end_position = self._end_positions.get(erase_time, {}).get(source)
            if end_position and _is_same_log(end_position, batch.position):
                if offset < end_position["offset"]:
                    return True
                min_time = max(min_time, min(math.nextafter(erase_time, math.inf), max_time))
        # A record that is read for the first time follows every erase of its own partition. Offsets
        # alone would not show that, since they restart when a topic is recreated.
        return any(
            offset < min(erase_offset, batch.reread_before)
            if erase_source == source
            else min_time <= erase_time
            for erase_source, (erase_time, erase_offset) in tombstone.erases.items()
            if erase_source != FORWARDED_SOURCE or batch.timestamps is not None
        )

    def _get_tombstones(self, vertex_ids: Iterable[str]) -> dict[str, Tombstone]:
        """Return the tombstones of `vertex_ids`. An erase changes a vertex's generation, so a
        vertex without a tombstone is not hashed again until it is erased."""
        rows = self._ids.get_rows(id_list := list(vertex_ids))
        generations = np.where(rows >= 0, self._ids.generations[rows], -1)
        is_cleared, tombstones = rows >= 0, {}
        for index in np.flatnonzero(self._cleared_generations[rows] != generations).tolist():
            if tombstone := self._by_hash.get(self._hash_id(id_list[index])):
                tombstones[id_list[index]], is_cleared[index] = tombstone, False
        self._cleared_generations[rows[is_cleared]] = generations[is_cleared]
        return tombstones

    def _extend_bounds(self, tombstone: Tombstone) -> None:
        self._max_time = max(self._max_time, *(erase[0] for erase in tombstone.erases.values()))
        for source, offset in tombstone.lookahead_offsets.items():
            self._max_offsets[source] = max(self._max_offsets.get(source, -1), offset)

    def _extend_offset_bounds(self, positions: EndPositions) -> None:
        for source, position in positions.items():
            last_offset = position["offset"] - 1
            self._max_offsets[source] = max(self._max_offsets.get(source, -1), last_offset)

    def _hash_id(self, vertex_id: str) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(vertex_id.encode(errors="surrogatepass"))
        return hasher.digest()


def _get_source(batch: Batch) -> str:
    """Return the name of the sequence in which the offsets of `batch` are comparable."""
    return batch.stream_id or batch.source


def _is_forwarded_erase(batch: Batch, timestamp: float, tombstone: Tombstone) -> bool:
    """Return whether a Kafka record is the copy of an erase that this state itself sent."""
    return batch.timestamps is not None and any(
        source in tombstone.erases and tombstone.erases[source][0] == timestamp
        for source in (COMMAND_SOURCE, FORWARDED_SOURCE)
    )


def _is_same_log(end_position: dict[str, object], position: dict[str, object] | None) -> bool:
    """Return False if the identifiers beside the offsets show that the topic was recreated."""
    return position is None or all(
        position.get(key, value) == value for key, value in end_position.items() if key != "offset"
    )
