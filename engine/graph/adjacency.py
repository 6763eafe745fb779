"""Neighbour lists with insertion, look-up, removal and a weighted draw in O(log degree) or better.

A list is one heap block, which contains only the sections that the list needs:

    weights | sums | header | neighbours | hash index | times
                     ^ head.start

- Weights and sums exist once the list's weights differ. They are the levels of a sum tree, in which
  each sum covers 16 values of the level to its left. A sum is always recomputed from those values,
  so rounding errors cannot accumulate.
- Only a long list has the hash index, from neighbour to position. A short list is scanned linearly.
- Entries that have a timestamp come first in the list, and only they have a slot in `times`.

Other modules' kernels read lists through `get_entries`, `get_list_weight`, `find_neighbour` and
`draw_neighbours`.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.allocator import (
    BlockPool,
    allocate_block,
    create_pool,
    get_bit_length,
    release_block,
)
from ripplewalk.engine.graph.scans import find_first_equal_lane, select_lane_by_weight, sum_lanes
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.rng import fill_uniform_samples
from ripplewalk.engine.runtime.simd import LANES, allocate_stack_array, prefetch

DRAW_BATCH_SIZE = 128  # the number of draws that are interleaved
_PADDED_BATCH_SIZE = DRAW_BATCH_SIZE + 1  # a branchless loop writes one element past the end
_LEVEL_BITS = 4  # a sum covers 2**4 values, which is LANES
_MAX_SCAN_CAPACITY = 128  # the capacity up to which a list has no hash index
# `levels` is the height of the tree, or 0 while all weights are equal. An empty list has no block:
# its start is 0, where the heap holds a header of zeros.
_HEAD = np.dtype([("start", "u4"), ("degree", "i4"), ("capacity", "i4"), ("levels", "i4")])
# `weight` is the weight of each entry while all weights are equal, and otherwise their total.
_HEADER = np.dtype([("weight", "f8"), ("timed", "i4"), ("time_capacity", "i4")])
# Per-list totals from the counting pass of `load_entry`. `weight` is NaN if the weights differ.
LOAD_PLAN = np.dtype([("weight", "f8"), ("degree", "i4"), ("timed", "i4")])
# A draw that selects a cell returns its position with probability `threshold`, or else `alias`.
_ALIAS_CELL = np.dtype([("threshold", "f4"), ("alias", "i4")])
_ALIAS_CELLS = 1 << 22

ListHead = np.record


class NeighbourLists(NamedTuple):
    heads: np.ndarray  # one _HEAD record per list
    # Three views of the heap. One heap unit is one header, two floats or four ints.
    headers: np.ndarray
    floats: np.ndarray
    ints: np.ndarray
    # See alias_tables.py. A list with no table has the address 0, where the cell has no alias.
    alias_offsets: np.ndarray  # per list, the offset of its table in `alias_cells`
    alias_cells: np.ndarray


def create_lists(count: int, memory_limit: int) -> tuple[NeighbourLists, BlockPool]:
    pool = create_pool(memory_limit)
    views = pool.heap.view(_HEADER), pool.heap.view(np.float64), pool.heap.view(np.int32)
    alias_at, alias_cells = reserve_array(count, np.int32), reserve_array(_ALIAS_CELLS, _ALIAS_CELL)
    alias_cells["threshold"][0] = np.inf
    return NeighbourLists(reserve_array(count, _HEAD), *views, alias_at, alias_cells), pool


# The following functions compute the offsets and sizes of a block's sections.


@inlined
def _get_level_size(count: int, level: int) -> int:
    """Return the value count at `level` of the tree over `count` weights, which are level 0."""
    return ((count - 1) >> (_LEVEL_BITS * level)) + 1


@inlined
def _get_tree_size(capacity: int, levels: int) -> int:
    size = 0
    for level in range(levels):
        size += _get_level_size(capacity, level)
    return size


@inlined
def _get_index_size(capacity: int) -> int:
    """Return the hash index's cell count: a power of two, for a load factor of at most 2/3."""
    return 1 << get_bit_length(capacity + capacity // 2) if capacity > _MAX_SCAN_CAPACITY else 0


@inlined
def _get_weights_offset(head: ListHead) -> int:
    """Return the offset of the weights in `floats`. With no tree, it is the header's weight."""
    return 2 * head.start - _get_tree_size(head.capacity, head.levels)


@inlined
def _get_neighbours_offset(head: ListHead) -> int:
    return 4 * head.start + 4


@inlined
def _get_index_offset(head: ListHead) -> int:
    return _get_neighbours_offset(head) + head.capacity


@inlined
def _get_times_offset(head: ListHead) -> int:
    return (_get_index_offset(head) + _get_index_size(head.capacity) + 1) >> 1


@inlined
def _get_block_extent(head: ListHead, time_capacity: int) -> tuple[int, int]:
    """Return the address and the size of a list's block."""
    first = _get_weights_offset(head) >> 1
    return first, ((_get_times_offset(head) + time_capacity + 1) >> 1) - first


# The following functions read neighbour lists.


@inlined
def get_entries(lists: NeighbourLists, list_index: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return a list's neighbours, its weights and the weights' stride, for a loop such as this:

    neighbours, weights, stride = get_entries(lists, list_index)
    for position, neighbour in enumerate(neighbours):
        total += weights[stride * position] * values[neighbour]
    """
    head = lists.heads[list_index]
    neighbours = lists.ints[
        _get_neighbours_offset(head) : _get_neighbours_offset(head) + head.degree
    ]
    return neighbours, lists.floats[_get_weights_offset(head) :], int(head.levels > 0)


def get_neighbour_view(lists: NeighbourLists, list_index: int) -> np.ndarray:
    """Return a view of a list's neighbours to Python code. It is valid until the graph changes."""
    start, degree, *_ = lists.heads[list_index].item()
    return lists.ints[4 * start + 4 :][:degree]


@inlined
def get_list_weight(lists: NeighbourLists, list_index: int) -> float:
    head = lists.heads[list_index]
    return lists.headers[head.start].weight * (1 if head.levels else head.degree)


@inlined
def get_weight_and_time(
    lists: NeighbourLists, list_index: int, position: int
) -> tuple[float, float]:
    """Read an entry. The position -1 gives a weight of 0, and a missing time is NaN."""
    if position < 0:
        return 0.0, np.nan
    head = lists.heads[list_index]
    weight = lists.floats[_get_weights_offset(head) + position * (head.levels > 0)]
    has_time = position < lists.headers[head.start].timed
    return weight, lists.floats[_get_times_offset(head) + position] if has_time else np.nan


@inlined
def _hash_neighbour(neighbour: int, cells: int) -> int:
    return (neighbour * 0x9E3779B1 & 0xFFFFFFFF) * cells >> 32


@inlined
def _find_cell(lists: NeighbourLists, head: ListHead, neighbour: int) -> int:
    """Return the hash cell that holds a neighbour's position + 1, or else its empty cell."""
    cells = _get_index_size(head.capacity)
    cell = _hash_neighbour(neighbour, cells)
    while True:
        entry = lists.ints[_get_index_offset(head) + cell]
        if entry == 0 or lists.ints[_get_neighbours_offset(head) + entry - 1] == neighbour:
            return _get_index_offset(head) + cell
        cell = (cell + 1) & (cells - 1)


@inlined
def find_neighbour(lists: NeighbourLists, list_index: int, neighbour: int) -> int:
    """Return a neighbour's position in a list, or -1."""
    head = lists.heads[list_index]
    if head.capacity > _MAX_SCAN_CAPACITY:
        return lists.ints[_find_cell(lists, head, neighbour)] - 1
    for first in range(0, head.degree, LANES):
        lane = find_first_equal_lane(lists.ints, _get_neighbours_offset(head) + first, neighbour)
        if lane < LANES:
            return first + lane if first + lane < head.degree else -1
    return -1


@routine
def draw_neighbours(
    lists: NeighbourLists, selections: np.ndarray, uniform_fraction: float, rng: np.ndarray
) -> None:
    """Replace each of up to DRAW_BATCH_SIZE indices of non-empty lists with a random neighbour.

    Draws are weighted, except for the fraction `uniform_fraction` of them, which are uniform.
    They are interleaved, so that their cache misses overlap and no branch depends on them.
    """
    randoms = allocate_stack_array(DRAW_BATCH_SIZE, np.float64)
    slots = allocate_stack_array(
        DRAW_BATCH_SIZE, np.uint64
    )  # the offset of each drawn neighbour in `lists.ints`
    heights = allocate_stack_array(DRAW_BATCH_SIZE, np.int32)
    max_height = np.int32(0)
    fill_uniform_samples(rng, randoms[: len(selections)])
    for draw in range(len(selections)):
        head = lists.heads[np.uint32(selections[draw])]
        slots[draw] = _get_neighbours_offset(head) + np.int64(randoms[draw] * head.degree)
        heights[draw], max_height = head.levels, max(max_height, head.levels)
    if max_height:
        max_height = _draw_from_tables(lists, selections, heights, uniform_fraction, rng, slots)
    if max_height:
        _draw_from_trees(lists, selections, heights, max_height, rng, slots)
    for draw in range(len(selections)):
        selections[draw] = lists.ints[slots[draw]]


@inlined
def _draw_from_tables(
    lists: NeighbourLists,
    selections: np.ndarray,
    heights: np.ndarray,
    uniform_fraction: float,
    rng: np.ndarray,
    slots: np.ndarray,
) -> int:
    """Convert uniform draws to weighted draws for the lists that have an alias table. Set `heights`
    to 0 for each completed draw, and return the maximum remaining height."""
    randoms, max_height = allocate_stack_array(DRAW_BATCH_SIZE, np.float64), np.int32(0)
    cells = allocate_stack_array(DRAW_BATCH_SIZE, np.uint64)
    positions = allocate_stack_array(DRAW_BATCH_SIZE, np.int64)
    fill_uniform_samples(rng, randoms[: len(selections)])
    for draw in range(len(selections)):
        list_index = np.uint32(selections[draw])
        table = lists.alias_offsets[list_index]
        positions[draw] = np.int64(slots[draw]) - _get_neighbours_offset(lists.heads[list_index])
        cells[draw] = table + positions[draw] * (table > 0)
        prefetch(lists.alias_cells, cells[draw])
        heights[draw] *= (table == 0) & (randoms[draw] >= uniform_fraction)
        max_height = max(max_height, heights[draw])
    for draw in range(len(selections)):
        cell = lists.alias_cells[cells[draw]]
        to_alias = randoms[draw] - uniform_fraction >= (1 - uniform_fraction) * cell.threshold
        slots[draw] += np.uint64(to_alias * (cell.alias - positions[draw]))
    return int(max_height)


@inlined
def _draw_from_trees(
    lists: NeighbourLists,
    selections: np.ndarray,
    heights: np.ndarray,
    max_height: int,
    rng: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Descend the sum trees of the draws with a non-zero height, one level at a time for all."""
    randoms = allocate_stack_array(DRAW_BATCH_SIZE, np.float64)
    active_draws = allocate_stack_array(
        _PADDED_BATCH_SIZE, np.uint32
    )  # the draws whose trees have this level
    # Per active draw: the level's offset, the node selected at the parent level, and the number of
    # values from that node's first child to the end of the level.
    bases = allocate_stack_array(DRAW_BATCH_SIZE, np.int64)
    nodes = allocate_stack_array(DRAW_BATCH_SIZE, np.int64)
    counts = allocate_stack_array(DRAW_BATCH_SIZE, np.int64)
    count = np.uint64(0)
    for level in range(max_height - 1, -1, -1):
        first = count
        for draw in range(len(selections)):
            active_draws[count] = draw
            count += np.uint64(heights[draw] == level + 1)
        for active_index in range(first, count):
            bases[active_index], nodes[active_index] = (
                2 * lists.heads[np.uint32(selections[active_draws[active_index]])].start,
                0,
            )
        for active_index in range(count):
            head, child = (
                lists.heads[np.uint32(selections[active_draws[active_index]])],
                LANES * nodes[active_index],
            )
            bases[active_index] -= _get_level_size(head.capacity, level)
            counts[active_index] = _get_level_size(head.degree, level) - child
            for offset in (0, LANES // 2, LANES - 1):
                prefetch(lists.floats, bases[active_index] + child + offset)
        fill_uniform_samples(rng, randoms[:count])
        for active_index in range(count):
            child = LANES * nodes[active_index]
            nodes[active_index] = child + select_lane_by_weight(
                lists.floats,
                bases[active_index] + child,
                counts[active_index],
                randoms[active_index],
            )
    for active_index in range(count):
        head = lists.heads[np.uint32(selections[active_draws[active_index]])]
        slots[active_draws[active_index]] = _get_neighbours_offset(head) + nodes[active_index]


@inlined
def prefetch_header(lists: NeighbourLists, list_index: int) -> None:
    prefetch(lists.headers, lists.heads[list_index].start)


@inlined
def prefetch_list(lists: NeighbourLists, list_index: int, neighbour: int) -> None:
    """Prefetch the memory that the look-up and insertion of `neighbour` will access."""
    head = lists.heads[list_index]
    prefetch_header(lists, list_index)
    if head.capacity > _MAX_SCAN_CAPACITY:
        prefetch(
            lists.ints,
            _get_index_offset(head) + _hash_neighbour(neighbour, _get_index_size(head.capacity)),
        )
    else:
        for position in range(LANES - 4, head.degree, LANES):
            prefetch(lists.ints, _get_neighbours_offset(head) + position)
    prefetch(lists.ints, _get_neighbours_offset(head) + head.degree)
    if head.levels:
        prefetch(lists.floats, _get_weights_offset(head) + (head.degree & -LANES))
        prefetch(lists.floats, _get_weights_offset(head) + head.degree)


# The following functions modify neighbour lists.


@inlined
def _update_sums(lists: NeighbourLists, head: ListHead, first: int, last: int) -> None:
    """Recompute the tree's sums over positions `first` to `last`. The root is in the header."""
    base = _get_weights_offset(head)
    for level in range(head.levels):
        parent_base, count = (
            base + _get_level_size(head.capacity, level),
            _get_level_size(head.degree, level),
        )
        first, last = first >> _LEVEL_BITS, last >> _LEVEL_BITS
        for node in range(first, last + 1):
            child = LANES * node
            lists.floats[parent_base + node] = sum_lanes(lists.floats, base + child, count - child)
        base = parent_base


@inlined
def _copy_range(array: np.ndarray, source: int, target: int, count: int) -> None:
    for offset in range(count):
        array[np.uint64(target + offset)] = array[np.uint64(source + offset)]


@inlined
def _build_index(lists: NeighbourLists, head: ListHead) -> None:
    cells = _get_index_size(head.capacity)
    if cells:
        lists.ints[_get_index_offset(head) : _get_index_offset(head) + cells] = 0
        for position in range(head.degree):
            neighbour = lists.ints[_get_neighbours_offset(head) + position]
            lists.ints[_find_cell(lists, head, neighbour)] = position + 1


@inlined
def _allocate_list_block(
    lists: NeighbourLists,
    pool: BlockPool,
    head: ListHead,
    capacity: int,
    has_tree: bool,
    time_capacity: int,
) -> None:
    levels = (get_bit_length((capacity - 1) | 1) + _LEVEL_BITS - 1) // _LEVEL_BITS
    head.start, head.capacity, head.levels = 0, capacity, levels if has_tree else 0
    offset, size = _get_block_extent(head, time_capacity)
    head.start = allocate_block(pool, size) - offset
    lists.headers[head.start].time_capacity = time_capacity


@inlined
def _get_spare_capacity(degree: int) -> int:
    """Return a reallocated list's spare capacity, which trades memory for fewer reallocations."""
    return 4 + degree // 8


@routine
def _reallocate_list(
    lists: NeighbourLists, pool: BlockPool, list_index: int, has_tree: bool, has_times: bool
) -> None:
    """Move a list to a new block with spare capacity, and with a tree and times if requested."""
    head = lists.heads[list_index]
    old_header, spare_capacity = lists.headers[head.start], _get_spare_capacity(head.degree)
    old_block, old_size = _get_block_extent(head, old_header.time_capacity)
    neighbours, index, times = (
        _get_neighbours_offset(head),
        _get_index_offset(head),
        _get_times_offset(head),
    )
    weights, had_tree, cells = (
        _get_weights_offset(head),
        head.levels > 0,
        _get_index_size(head.capacity),
    )

    time_capacity = old_header.timed + spare_capacity * 2 // 3 if has_times else 0
    _allocate_list_block(lists, pool, head, head.degree + spare_capacity, has_tree, time_capacity)
    lists.headers[head.start].weight, lists.headers[head.start].timed = (
        old_header.weight,
        old_header.timed,
    )
    _copy_range(lists.ints, neighbours, _get_neighbours_offset(head), head.degree)
    _copy_range(lists.floats, times, _get_times_offset(head), old_header.timed)
    if cells == _get_index_size(head.capacity):
        _copy_range(lists.ints, index, _get_index_offset(head), cells)
    else:
        _build_index(lists, head)
    if had_tree:
        _copy_range(lists.floats, weights, _get_weights_offset(head), head.degree)
    elif has_tree:
        lists.floats[_get_weights_offset(head) : _get_weights_offset(head) + head.degree] = (
            old_header.weight
        )
    _update_sums(lists, head, 0, head.degree - 1)
    if old_block:
        release_block(pool, old_block, old_size)


@inlined
def _swap_entries(
    lists: NeighbourLists, head: ListHead, first_position: int, second_position: int
) -> None:
    """Swap two entries, but not their timestamps."""
    if first_position == second_position:
        return
    ints, a, b = (
        lists.ints,
        _get_neighbours_offset(head) + first_position,
        _get_neighbours_offset(head) + second_position,
    )
    if head.capacity > _MAX_SCAN_CAPACITY:
        cell_a, cell_b = _find_cell(lists, head, ints[a]), _find_cell(lists, head, ints[b])
        ints[cell_a], ints[cell_b] = second_position + 1, first_position + 1
    ints[a], ints[b] = ints[b], ints[a]
    if head.levels:
        floats, a, b = (
            lists.floats,
            _get_weights_offset(head) + first_position,
            _get_weights_offset(head) + second_position,
        )
        floats[a], floats[b] = floats[b], floats[a]
        for position in (first_position, second_position):
            _update_sums(lists, head, position, position)


@inlined
def _set_time(lists: NeighbourLists, head: ListHead, position: int, time: float) -> int:
    """Set or clear a timestamp, keeping timed entries first. Return the entry's new position."""
    header, times, new_position = lists.headers[head.start], _get_times_offset(head), position
    if not np.isnan(time):
        if position >= header.timed:
            new_position = header.timed
            header.timed += 1
        lists.floats[times + new_position] = time
    elif position < header.timed:
        header.timed -= 1
        new_position = header.timed
        lists.floats[times + position] = lists.floats[times + new_position]
    _swap_entries(lists, head, position, new_position)
    return new_position


@inlined
def _remove_from_index(lists: NeighbourLists, head: ListHead, neighbour: int) -> None:
    """Clear a neighbour's hash cell, and shift later entries back so that probes reach them."""
    ints, base, cells = lists.ints, _get_index_offset(head), _get_index_size(head.capacity)
    gap, mask = _find_cell(lists, head, neighbour) - base, cells - 1
    cell = (gap + 1) & mask
    while ints[base + cell]:
        initial_cell = _hash_neighbour(
            ints[_get_neighbours_offset(head) + ints[base + cell] - 1], cells
        )
        if (cell - initial_cell) & mask >= (cell - gap) & mask:
            ints[base + gap] = ints[base + cell]
            gap = cell
        cell = (cell + 1) & mask
    ints[base + gap] = 0


@routine
def _delete_entry(lists: NeighbourLists, pool: BlockPool, head: ListHead, position: int) -> None:
    header, last = lists.headers[head.start], head.degree - 1
    if not last:
        release_block(pool, *_get_block_extent(head, header.time_capacity))
        head.start = head.degree = head.capacity = head.levels = 0
        return
    _swap_entries(lists, head, _set_time(lists, head, position, np.nan), last)
    if head.capacity > _MAX_SCAN_CAPACITY:
        _remove_from_index(lists, head, lists.ints[_get_neighbours_offset(head) + last])
    head.degree = last
    _update_sums(lists, head, last - 1, last - 1)


@routine
def put_entry(
    lists: NeighbourLists,
    pool: BlockPool,
    list_index: int,
    neighbour: int,
    weight: float,
    time: float,
) -> None:
    """Insert or update an entry. A weight of 0 deletes it, and a time of NaN takes no memory."""
    head, position = lists.heads[list_index], find_neighbour(lists, list_index, neighbour)
    if weight == 0:
        if position >= 0:
            _delete_entry(lists, pool, head, position)
        if head.capacity > head.degree + 3 * _get_spare_capacity(head.degree):
            _reallocate_list(
                lists, pool, list_index, head.levels > 0, lists.headers[head.start].timed > 0
            )
        return
    header, is_new = lists.headers[head.start], position < 0
    needs_tree = not head.levels and head.degree + is_new > 1 and weight != header.weight
    needs_time = not np.isnan(time) and not 0 <= position < header.timed
    if (
        needs_tree
        or (is_new and head.degree == head.capacity)
        or (needs_time and header.timed == header.time_capacity)
    ):
        _reallocate_list(
            lists, pool, list_index, needs_tree or head.levels > 0, needs_time or header.timed > 0
        )
    if is_new:
        position = np.int64(head.degree)
        head.degree += 1
        if head.capacity > _MAX_SCAN_CAPACITY:
            lists.ints[_find_cell(lists, head, neighbour)] = head.degree
        lists.ints[_get_neighbours_offset(head) + position] = neighbour
    lists.floats[_get_weights_offset(head) + position * (head.levels > 0)] = weight
    _update_sums(lists, head, position, position)
    _set_time(lists, head, position, time)


# Loading builds each list at its final size: count every entry with `load_entry`, call
# `allocate_lists`, write every entry with `load_entry`, and call `finalize_lists`.


@inlined
def load_entry(
    lists: NeighbourLists,
    plans: np.ndarray,
    is_write_pass: bool,
    list_index: int,
    neighbour: int,
    weight: float,
    time: float,
) -> None:
    if not is_write_pass:
        plan = plans[list_index]
        plan.weight = weight if weight == plan.weight or not plan.degree else np.nan
        plan.degree += 1
        plan.timed += not np.isnan(time)
        return
    head = lists.heads[list_index]
    if np.isnan(time):  # untimed entries fill the list backwards, with `degree` as the cursor
        head.degree -= 1
        position = head.degree
    else:
        position = lists.headers[head.start].timed
        lists.headers[head.start].timed += 1
        lists.floats[_get_times_offset(head) + position] = time
    lists.ints[_get_neighbours_offset(head) + position] = neighbour
    lists.floats[_get_weights_offset(head) + position * (head.levels > 0)] = weight


@inlined
def prefetch_load_position(lists: NeighbourLists, list_index: int) -> None:
    """Prefetch the memory that `load_entry` writes for an entry with no timestamp."""
    head = lists.heads[list_index]
    prefetch(lists.ints, _get_neighbours_offset(head) + head.degree - 1)
    prefetch(lists.floats, _get_weights_offset(head) + (head.degree - 1) * (head.levels > 0))


@kernel
def allocate_lists(
    lists: NeighbourLists, pool: BlockPool, plans: np.ndarray, start: int, stop: int
) -> None:
    for list_index in range(start, stop):
        head, plan = lists.heads[list_index], plans[list_index]
        if plan.degree:
            degree, timed = np.int64(plan.degree), np.int64(plan.timed)
            _allocate_list_block(lists, pool, head, degree, np.isnan(plan.weight), timed)
            head.degree, lists.headers[head.start].timed = degree, 0


@kernel
def finalize_lists(lists: NeighbourLists, plans: np.ndarray, start: int, stop: int) -> None:
    for list_index in range(start, stop):
        head = lists.heads[list_index]
        if plans[list_index].degree:
            head.degree = plans[list_index].degree
            _build_index(lists, head)
            _update_sums(lists, head, 0, head.degree - 1)
