"""Looks up ids without a dict, which takes 130 bytes per id and cannot overlap its cache misses.

The index is a hash table with linear probing. A slot holds 31 bits of an id's hash and then its
row plus one, or 0 if it is empty. The id itself is stored only in `VertexIdArray`.
"""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.events import MAX_ID_BYTES
from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.engine.graph.vertex_ids import EncodedIds, encode_ids
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel
from ripplewalk.engine.runtime.rng import mix_bits
from ripplewalk.engine.runtime.simd import allocate_stack_array, prefetch

_MAX_LOAD = 0.65
_BATCH_SIZE = 64  # the number of ids whose cache misses overlap
_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1


class _HashIndex(NamedTuple):
    slots: np.ndarray  # the length is a power of two
    key: np.ndarray  # a secret random number for each position in an id


@inlined
def _hash_id(index: _HashIndex, ids: EncodedIds, id_index: int) -> np.int64:
    """Hash an id. Multilinear hashing is universal, so forcing collisions requires the key."""
    span, bits = ids.spans[id_index], np.uint64(0)
    for offset in range(min(span.length, len(index.key))):
        bits += index.key[offset] * np.uint64(ids.data[np.uint64(span.start + offset)] + 1)
    return np.int64(mix_bits(bits) >> np.uint64(_ROW_BITS + 1))


@inlined
def _probe_slots(slots: np.ndarray, hash_value: int, start: int) -> int:
    """Find the first slot from `start` on that is empty or holds `hash_value`."""
    slot = start & (len(slots) - 1)
    while slots[slot] and slots[slot] >> _ROW_BITS != hash_value:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@inlined
def _is_same_id(left: EncodedIds, left_index: int, right: EncodedIds, right_index: int) -> bool:
    left_span, right_span = left.spans[left_index], right.spans[right_index]
    if left_span.length != right_span.length:
        return False
    is_equal = True
    for offset in range(left_span.length):
        is_equal &= (
            left.data[np.uint64(left_span.start + offset)]
            == right.data[np.uint64(right_span.start + offset)]
        )
    return is_equal


@kernel
def _look_up_rows(index: _HashIndex, stored: EncodedIds, ids: EncodedIds, rows: np.ndarray) -> None:
    slots, hashes, slot_indices = (
        index.slots,
        allocate_stack_array(_BATCH_SIZE, np.int64),
        allocate_stack_array(_BATCH_SIZE, np.int64),
    )
    for first in range(0, len(rows), _BATCH_SIZE):
        # A look-up reads a slot, a span and the bytes. Each loop prefetches for the next one.
        count = min(_BATCH_SIZE, len(rows) - first)
        for item in range(count):
            hashes[item] = _hash_id(index, ids, first + item)
            prefetch(slots, hashes[item] & (len(slots) - 1))
        for item in range(count):
            slot_indices[item] = _probe_slots(slots, hashes[item], hashes[item])
            rows[first + item] = (slots[slot_indices[item]] & _ROW_MASK) - 1
            prefetch(stored.spans, rows[first + item])
        for item in range(count):
            prefetch(stored.data, stored.spans[max(rows[first + item], 0)].start)
        for item in range(count):
            row, slot = rows[first + item], slot_indices[item]
            while row >= 0 and not _is_same_id(stored, row, ids, first + item):
                slot = _probe_slots(slots, hashes[item], slot + 1)
                row = (slots[slot] & _ROW_MASK) - 1
            rows[first + item] = row


@kernel
def _compute_entries(
    index: _HashIndex, stored: EncodedIds, rows: np.ndarray, out: np.ndarray
) -> None:
    """Compute the slot value of each of `rows`: 0 for a row with no id."""
    for position, row in enumerate(rows):
        has_id = stored.spans[row].length > 0
        out[position] = _hash_id(index, stored, row) << _ROW_BITS | (row + 1) if has_id else 0


@inlined
def _find_slot(slots: np.ndarray, entry: int, content: int) -> int:
    """Find the first slot that equals `content` in the probe sequence of `entry`."""
    slot = (entry >> _ROW_BITS) & (len(slots) - 1)
    while slots[slot] != content:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _update_slots(slots: np.ndarray, old_entries: np.ndarray, new_entries: np.ndarray) -> None:
    """Remove `old_entries` and insert `new_entries`. Zeros are skipped."""
    mask = len(slots) - 1
    for entry in old_entries:
        if entry:
            # Backward-shift deletion prevents repeated removals from leaving tombstones.
            gap = _find_slot(slots, entry, entry)
            slot = (gap + 1) & mask
            while slots[slot]:
                if (slot - (slots[slot] >> _ROW_BITS)) & mask >= (slot - gap) & mask:
                    slots[gap], gap = slots[slot], slot
                slot = (slot + 1) & mask
            slots[gap] = 0
    for entry in new_entries:
        if entry:
            slots[_find_slot(slots, entry, 0)] = entry


class CompactIdTable(IdTable):
    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        key = np.frombuffer(secrets.token_bytes(8 * MAX_ID_BYTES), np.uint64)
        self._index = _HashIndex(np.zeros(1, np.int64), key)

    def get_rows(self, vertex_ids: Sequence[str] | np.ndarray) -> np.ndarray:
        ids, rows = encode_ids(vertex_ids), np.empty(len(vertex_ids), np.int32)
        with self.vertex_ids.lock:
            _look_up_rows(self._index, self.vertex_ids.encoded, ids, rows)
        return rows

    def _replace_ids(self, rows: np.ndarray, vertex_ids: Sequence[str | None]) -> None:
        if len(self) > _MAX_LOAD * len(old_slots := self._index.slots):
            slots = reserve_array(1 << int(len(self) / _MAX_LOAD).bit_length(), np.int64)
            _update_slots(slots, old_slots[:0], old_slots)
            self._index = _HashIndex(slots, self._index.key)
        old_entries, new_entries = np.empty((2, len(rows)), np.int64)
        _compute_entries(self._index, self.vertex_ids.encoded, rows, old_entries)
        with self.vertex_ids.lock:
            self.vertex_ids.assign_ids(rows, vertex_ids)
            _compute_entries(self._index, self.vertex_ids.encoded, rows, new_entries)
            _update_slots(self._index.slots, old_entries, new_entries)
