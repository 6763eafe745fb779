"""Allocates blocks of any size from one heap, for the neighbour lists.

Free blocks are kept in linked lists by size class, as in the TLSF allocator. A freed block is
coalesced with adjacent free blocks, so memory released by short lists can be reused by long lists.
An allocated block has no overhead, because its owner stores its size.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, routine

UNIT_BYTES = 16  # the size of the unit in which blocks are measured and addressed
_MAX_UNITS = 2**32 - 1
_PADDING = 16  # units after the last block, which a vector load may read
_SIZE_CLASSES = 256
# The first unit of a free block holds all three fields, and its last unit holds the size.
_TAG = np.dtype([("size", "u4"), ("previous", "u4"), ("next", "u4"), ("unused", "u4")])
_STATE = np.dtype(
    [
        ("top", "i8"),  # all units from this address on are unallocated
        ("occupied", "i8", _SIZE_CLASSES // 64),  # a bit for each size class with a free block
        ("first", "u4", _SIZE_CLASSES),  # the first free block of each size class, or 0
    ]
)


class BlockPool(NamedTuple):
    heap: np.ndarray  # unit 0 is never allocated, so the address 0 can mean "no block"
    is_tag: np.ndarray  # a bit for each unit, set at both ends of a free block
    state: np.ndarray  # one _STATE record


def create_pool(memory_limit: int) -> BlockPool:
    # `memory_limit` may equal the machine's total memory, and Linux rejects a larger mapping.
    unit_count = min(memory_limit * 63 // 64 // UNIT_BYTES, _MAX_UNITS) + _PADDING
    pool = BlockPool(
        reserve_array(unit_count, _TAG),
        reserve_array(unit_count // 8 + 1, np.uint8),
        np.zeros(1, _STATE),
    )
    pool.state["top"] = 1
    return pool


@inlined
def get_bit_length(number: int) -> int:
    return 64 - leading_zeros(np.int64(number))  # type: ignore[call-arg]


@inlined
def _get_size_class(size: int) -> int:
    """Return the size class of `size`: one class per size up to 15, then 8 per power of two."""
    shift = max(get_bit_length(size) - 4, 0)
    return 8 * shift + (size >> shift)


@inlined
def _is_tag(pool: BlockPool, unit: int) -> bool:
    return bool(pool.is_tag[unit >> 3] >> (unit & 7) & 1)


@inlined
def _link_block(pool: BlockPool, block: int, size: int) -> None:
    state, size_class = pool.state[0], _get_size_class(size)
    next_block = state.first[size_class]
    for unit in (block, block + size - 1):
        pool.heap[unit].size = size
        pool.is_tag[unit >> 3] |= 1 << (unit & 7)
    pool.heap[block].previous, pool.heap[block].next = 0, next_block
    if next_block:
        pool.heap[next_block].previous = block
    state.first[size_class] = block
    state.occupied[size_class >> 6] |= 1 << (size_class & 63)


@inlined
def _unlink_block(pool: BlockPool, block: int) -> int:
    """Remove a block from the free list of its size class, and return its size."""
    state, tag = pool.state[0], pool.heap[block]
    size = np.int64(tag.size)
    size_class = _get_size_class(size)
    for unit in (block, block + size - 1):
        pool.is_tag[unit >> 3] &= ~(1 << (unit & 7))
    if tag.next:
        pool.heap[tag.next].previous = tag.previous
    if tag.previous:
        pool.heap[tag.previous].next = tag.next
    else:
        state.first[size_class] = tag.next
        if not tag.next:
            state.occupied[size_class >> 6] &= ~(1 << (size_class & 63))
    return int(size)


@inlined
def _find_free_block(pool: BlockPool, size: int) -> int:
    """Find a free block of at least `size` units in the smallest possible class, or return 0."""
    state, size_class = pool.state[0], _get_size_class(size)
    block = np.int64(state.first[size_class])
    if block and pool.heap[block].size >= size:
        return int(block)
    for word in range(size_class >> 6, _SIZE_CLASSES // 64):
        class_bits = state.occupied[word]
        if word == size_class >> 6:
            class_bits &= -2 << (size_class & 63)
        if class_bits:
            return state.first[64 * word + get_bit_length(class_bits & -class_bits) - 1]
    return 0


@routine
def allocate_block(pool: BlockPool, size: int) -> int:
    """Return the address of a new block of `size` units. Its contents are uninitialized."""
    state, block = pool.state[0], _find_free_block(pool, size)
    if block:
        remainder = _unlink_block(pool, block) - size
        if remainder:
            _link_block(pool, block + size, remainder)
        return block
    if state.top + size > len(pool.heap) - _PADDING:
        raise MemoryError("edge storage exceeds the memory limit; increase memory.limit")
    state.top += size
    return state.top - size


@routine
def release_block(pool: BlockPool, block: int, size: int) -> None:
    stop = block + size
    if _is_tag(pool, block - 1):
        block -= pool.heap[block - 1].size
        _unlink_block(pool, block)
    if _is_tag(pool, stop):
        stop += _unlink_block(pool, stop)
    if stop == pool.state[0].top:
        pool.state[0].top = block
    else:
        _link_block(pool, block, stop - block)
