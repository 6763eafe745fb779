"""Draws rows in proportion to masses that keep changing, in constant time, by rejection sampling.

Each row fills enough slots of a table to cover its mass. A draw picks a slot, and accepts its row
with the probability that makes the draw exact. A falling mass only lowers that probability. The
table is rebuilt when it is full, or when half of the draws would be rejected.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import kernel
from ripplewalk.engine.runtime.rng import (
    RANDOM_BATCH_SIZE,
    fill_uniform_samples,
    get_reserved_draw,
    reserve_draws,
    shuffle_array,
)
from ripplewalk.engine.runtime.simd import allocate_stack_array, prefetch

_MEAN_SLOTS = 3  # slots that a row of mean mass needs, just after a rebuild
_MAX_SLOTS = 5  # the table is full at this many slots per row. A rebuild fills at most 4.
_UNIFORM_THRESHOLD = (
    0.9  # masses are nearly uniform if their mean exceeds this fraction of the maximum
)
_CHUNK_ROWS = 1 << 16  # bounds the temporary arrays of a rebuild
_USED, _UNIT, _ACCEPTED = range(3)


class _Table(NamedTuple):
    slots: np.ndarray  # the row in each slot
    acceptance: np.ndarray  # per row, the probability that a draw of it is accepted
    slot_count: np.ndarray  # per row, how many slots it fills
    sums: np.ndarray  # slots in use, the mass that one slot covers, and the slots' total acceptance


@kernel
def _allocate_slots(table: _Table, rows: np.ndarray, masses: np.ndarray, max_slots: int) -> bool:
    """Allocate enough slots for the masses of `rows`. Return False if a rebuild is needed."""
    sums, counts = table.sums, table.slot_count
    for index, row in enumerate(rows):
        needed = masses[index] / sums[_UNIT]
        if sums[_USED] + needed - counts[row] > max_slots - 1:
            return False
        sums[_ACCEPTED] -= np.float64(table.acceptance[row]) * counts[row]
        while counts[row] < needed:
            table.slots[int(sums[_USED])] = row
            sums[_USED] += 1
            counts[row] += 1
        table.acceptance[row] = needed / max(counts[row], 1)
        sums[_ACCEPTED] += np.float64(table.acceptance[row]) * counts[row]
    return 2 * sums[_ACCEPTED] >= sums[_USED]


@kernel
def _draw_rows(table: _Table, rng: np.ndarray, out: np.ndarray) -> None:
    accepted_count, uniform = np.uint64(0), allocate_stack_array(RANDOM_BATCH_SIZE, np.float64)
    while accepted_count < len(out):
        # Stratified sampling: one slot comes from each equal interval of the table. That lowers the
        # variance, and reads memory in order. Short loops let the cache misses overlap.
        remaining = out[accepted_count:]
        start, interval = reserve_draws(rng, len(remaining)), table.sums[_USED] / len(remaining)
        for index in range(len(remaining)):
            remaining[index] = min(
                (index + get_reserved_draw(start, index)) * interval, table.sums[_USED] - 1
            )
        for index in range(len(remaining)):
            remaining[index] = table.slots[np.uint32(remaining[index])]
            prefetch(table.acceptance, remaining[index])
        for first in range(0, len(remaining), RANDOM_BATCH_SIZE):
            chunk = remaining[first : first + RANDOM_BATCH_SIZE]
            fill_uniform_samples(rng, uniform[: len(chunk)])
            for index in range(len(chunk)):
                row = out[accepted_count] = chunk[index]
                accepted_count += np.uint64(uniform[index] < table.acceptance[np.uint32(row)])
    shuffle_array(rng, out)


class WeightedSampler:
    def __init__(self, capacity: int, get_masses: Callable[[np.ndarray], np.ndarray]) -> None:
        """`get_masses` returns the current masses of given rows, so no copy is stored here."""
        self._get_masses = get_masses
        self._table = _Table(
            reserve_array(_MAX_SLOTS * capacity, np.int32),
            reserve_array(capacity, np.float32),
            reserve_array(capacity, np.int32),
            np.zeros(3),
        )
        self._row_count = 0

    def update_masses(self, rows: np.ndarray) -> None:
        """Update the table for `rows`, whose masses have changed."""
        self._row_count = max(self._row_count, int(rows.max(initial=-1)) + 1)
        if not (self._table.sums[_USED] and self._allocate_slots(rows)):
            self._rebuild_table()

    def draw_rows(self, count: int, rng: np.ndarray) -> np.ndarray:
        """Draw `count` rows, or none if no row has any mass."""
        out = np.empty(count if self._table.sums[_USED] else 0, np.int32)
        _draw_rows(self._table, rng, out)
        return out

    def _allocate_slots(self, rows: np.ndarray) -> bool:
        masses = np.asarray(self._get_masses(rows), np.float64)
        return _allocate_slots(
            self._table, np.array(rows, np.int32), masses, _MAX_SLOTS * self._row_count
        )

    def _rebuild_table(self) -> None:
        chunks = np.array_split(
            np.arange(self._row_count, dtype=np.int32), self._row_count // _CHUNK_ROWS + 1
        )
        total = max_mass = 0.0
        for masses in map(self._get_masses, chunks):
            total, max_mass = (
                total + float(masses.sum()),
                max(max_mass, float(masses.max(initial=0))),
            )
        self._table.slot_count[: self._row_count] = self._table.sums[:] = 0
        if total > 0:
            # If the masses are nearly uniform, each row needs only one slot.
            is_uniform = total > _UNIFORM_THRESHOLD * max_mass * self._row_count
            self._table.sums[_UNIT] = (
                max_mass if is_uniform else total / (_MEAN_SLOTS * self._row_count)
            )
            for rows in chunks:
                self._allocate_slots(rows)
