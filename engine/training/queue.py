"""The training queue: the pending work of each vertex, and the order in which it is trained.

A vertex's pending work is a fraction of one full refresh, capped at 1. Vertices are scheduled
round-robin in small quanta, so a backlog is trained in many interleaved passes without starvation.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel

# `amount` is in full refreshes. `stale` is the changed fraction of the vertex's neighbourhood.
WORK = np.dtype([("row", "i4"), ("amount", "f4"), ("stale", "f4")])
# The last three fields measure freshness. `oldest` is the sequence number of the oldest pending
# work, `oldest_amount` is how much of it remains, and `following` is the next sequence number, or
# `oldest` if there is none. Only the low 32 bits are stored: no work waits for 2**32 enqueues.
_ENTRY = np.dtype(
    [
        ("pending", "f4"),
        ("stale", "f4"),
        ("oldest_amount", "f4"),
        ("oldest", "u4"),
        ("following", "u4"),
    ],
    align=True,
)
_NEW, _TRAINED = 0, 1  # queue indices: vertices that have never been trained, and all others
_HEAD, _TAIL, _LENGTH = range(3)
_EPSILON = 1e-5


class _Arrays(NamedTuple):
    entries: np.ndarray
    next_rows: np.ndarray  # the next row in the same queue
    queues: np.ndarray  # [queue, (_FIRST, _LAST, _LENGTH)]


@inlined
def _push_row(arrays: _Arrays, queue: int, row: int) -> None:
    if arrays.queues[queue, _LENGTH]:
        arrays.next_rows[arrays.queues[queue, _TAIL]] = row
    else:
        arrays.queues[queue, _HEAD] = row
    arrays.queues[queue, _TAIL] = row
    arrays.queues[queue, _LENGTH] += 1


@kernel
def _enqueue_work(
    arrays: _Arrays, work: np.ndarray, trained_at: np.ndarray, sequence_number: int
) -> int:
    """Enqueue `work`. Move the items that changed an entry to its front, and return their count."""
    changed_count, current_number = 0, np.uint32(sequence_number)
    for item in work:
        entry = arrays.entries[item.row]
        if item.amount == 0:
            continue
        if entry.pending == 0:
            _push_row(arrays, _TRAINED if trained_at[item.row] else _NEW, item.row)
            entry.oldest, entry.following = current_number, current_number
        if entry.following == entry.oldest:
            entry.following = current_number
        if entry.pending < 1 or entry.stale < 1:
            entry.pending = min(entry.pending + item.amount, 1)
            entry.stale = min(entry.stale + item.stale * (1 - entry.stale), 1)
            work[changed_count] = item
            changed_count += 1
        if entry.oldest == current_number:
            entry.oldest_amount = entry.pending
    return changed_count


@kernel
def _dequeue_work(arrays: _Arrays, quantum: float, out: np.ndarray) -> int:
    queues = arrays.queues
    for index in range(len(out)):
        # New vertices have priority, but get only every second slot while others are waiting.
        has_priority = index % 2 == 0 or not queues[_TRAINED, _LENGTH]
        queue = _NEW if queues[_NEW, _LENGTH] and has_priority else _TRAINED
        if not queues[queue, _LENGTH]:
            return index
        row = queues[queue, _HEAD]
        queues[queue, _HEAD] = arrays.next_rows[row]
        queues[queue, _LENGTH] -= 1
        entry, item = arrays.entries[row], out[index]
        amount = entry.pending if entry.pending < quantum + _EPSILON else quantum
        item.row, item.amount, item.stale = row, amount, entry.stale
        entry.stale = 0
        entry.pending -= amount
        entry.oldest_amount -= amount
        if entry.pending > 0:
            _push_row(arrays, _TRAINED, row)
            if entry.oldest_amount <= 0 and entry.following != entry.oldest:
                entry.oldest, entry.oldest_amount = entry.following, entry.pending
    return len(out)


@kernel
def _find_oldest_sequence_number(arrays: _Arrays, sequence_number: int) -> int:
    """Return the sequence number of the oldest pending work."""
    age = 0
    for queue in range(len(arrays.queues)):
        row = arrays.queues[queue, _HEAD]
        for _ in range(arrays.queues[queue, _LENGTH]):
            age = max(age, (sequence_number - arrays.entries[row].oldest) & 0xFFFFFFFF)
            row = arrays.next_rows[row]
    return sequence_number - age


class TrainingQueue:
    def __init__(self, trained_at: np.ndarray) -> None:
        capacity = len(trained_at)
        self._trained_at = trained_at
        self._arrays = _Arrays(
            reserve_array(capacity, _ENTRY),
            reserve_array(capacity, np.int32),
            np.zeros((2, 3), np.int64),
        )
        self.pending_amounts = self._arrays.entries["pending"]
        self.sequence_number = 0  # incremented by each enqueue
        self.trained_sequence_number = 0  # all work up to this sequence number has been trained
        self._row_count = self._items_since_scan = 0

    @property
    def pending_count(self) -> int:
        return int(self._arrays.queues[_NEW, _LENGTH] + self._arrays.queues[_TRAINED, _LENGTH])

    def is_pending(self, rows: np.ndarray) -> np.ndarray:
        return self.pending_amounts[rows] > 0

    def sum_pending_work(self) -> float:
        """Return the total pending work, in full refreshes. This scans every row."""
        return float(self.pending_amounts[: self._row_count].sum())

    def enqueue_work(self, work: np.ndarray) -> np.ndarray:
        """Enqueue `work`. Return the items that must be replayed after a restart."""
        self.sequence_number += 1
        work = np.array(work, WORK)
        self._row_count = max(self._row_count, int(work["row"].max(initial=-1)) + 1)
        added = work[: _enqueue_work(self._arrays, work, self._trained_at, self.sequence_number)]
        if not self.pending_count:
            self.trained_sequence_number = self.sequence_number
        return added

    def cap_work(self, rows: np.ndarray, max_amount: float) -> None:
        """Cap the pending work of `rows` at `max_amount`, and reset their staleness to 0."""
        entries = self._arrays.entries
        entries["stale"][rows] = 0
        for amount in (entries["pending"], entries["oldest_amount"]):
            amount[rows] = np.minimum(amount[rows], max_amount)

    def dequeue_work(self, max_count: int, quantum: float) -> np.ndarray:
        """Dequeue up to `max_count` WORK items, each of at most `quantum` of a refresh."""
        work = np.empty(max_count, WORK)
        return work[: _dequeue_work(self._arrays, quantum, work)]

    def record_trained_items(self, item_count: int) -> None:
        """Record `item_count` dequeued items as trained, and update the trained sequence number."""
        self._items_since_scan += item_count
        if 4 * self._items_since_scan >= self.pending_count:  # amortises the scan to O(1) per item
            self._items_since_scan = 0
            self.trained_sequence_number = (
                _find_oldest_sequence_number(self._arrays, self.sequence_number + 1) - 1
            )

    def get_pending_work(self) -> np.ndarray:
        """Return all pending work, as one WORK item per vertex."""
        rows = np.flatnonzero(self.pending_amounts[: self._row_count])
        return create_work_items(
            rows, self.pending_amounts[rows], self._arrays.entries["stale"][rows]
        )


def create_work_items(
    rows: np.ndarray, amount: np.ndarray | float, stale: np.ndarray | float
) -> np.ndarray:
    work = np.empty(len(rows), WORK)
    work["row"], work["amount"], work["stale"] = rows, amount, stale
    return work
