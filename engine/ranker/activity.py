"""Per-vertex ranker state: exponentially decayed event counts and the most recent neighbours.

The clock is an event counter, not wall time, so streams without timestamps need no special case.
A record's `partners` field lists only current neighbours, so removing a vertex's edges removes
every reference to that vertex.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import BLOCK_ROWS, reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.simd import prefetch

# Half-lives, in events, of the decayed counts. Counts 0-4 are of new edges that target the vertex,
# counts 5-6 are of all its events, and count 7 is its degree.
HALF_LIVES = np.array([64, 512, 4096, 65536, np.inf, 48, 512, np.inf], np.float32)
COUNTER_COUNT = len(HALF_LIVES)
TARGET_COUNTER, SHORT_TERM_EVENTS, LONG_TERM_EVENTS, DEGREE = range(4, COUNTER_COUNT)
RECENT_NEIGHBOUR_COUNT = 16
# `clock` is the clock value at the last update of `counts`. A summary references no other vertex.
SUMMARY = np.dtype([("clock", "<f8"), ("counts", "<f4", COUNTER_COUNT)])
# `partners` holds the recent neighbours as row + 1, newest first; 0 marks an empty slot.
RECORD = np.dtype([*SUMMARY.descr, ("partners", "<i4", RECENT_NEIGHBOUR_COUNT)])

# An edge change. `src` and `dst` keep the event's direction, even on an undirected graph.
LINK = np.dtype([("src", "<i4"), ("dst", "<i4"), ("kind", "u1")])
NEW, REPEATED, REMOVED = range(3)

RECENT_LINK_COUNT = 256
# Each link needs a unique clock value. A removal advances the clock by this small step, so that
# erasing a high-degree vertex does not decay the counts of all other vertices.
_REMOVAL_TICK = 2.0**-10
_PREFETCH_DISTANCE = 8  # record prefetch distance, in links


class Activity(NamedTuple):
    records: np.ndarray  # one RECORD per row
    clock: np.ndarray  # the event clock, as a one-element float64 array
    dirty: np.ndarray  # per block of rows: True if modified since it was last stored
    recent_links: (
        np.ndarray
    )  # ring buffer of the sources and targets of the last `RECENT_LINK_COUNT` links
    added_count: (
        np.ndarray
    )  # number of links written to the ring buffer, as a one-element int64 array


def create_activity(capacity: int) -> Activity:
    dirty = reserve_array(capacity // BLOCK_ROWS + 1, np.bool_)
    latest = np.zeros((2, RECENT_LINK_COUNT), np.int32)
    return Activity(
        reserve_array(capacity, RECORD), np.zeros(1), dirty, latest, np.zeros(1, np.int64)
    )


def get_summaries(activity: Activity, rows: np.ndarray) -> np.ndarray:
    return activity.records[rows][["clock", "counts"]].astype(SUMMARY)


def compute_decayed_counts(records: np.ndarray, clock: float | np.ndarray) -> np.ndarray:
    """Return the counts of `records`, decayed to the clock value `clock`."""
    age = np.maximum(clock - records["clock"], 0).astype(np.float32)
    return records["counts"] * np.exp2(-age[:, None] / HALF_LIVES)


@inlined
def decay_count(count: float, count_index: int, age: float) -> float | np.float32:
    halvings = np.float32(age) / HALF_LIVES[count_index]
    if halvings <= 0:
        return count
    # Flush tiny values to zero, because arithmetic on subnormal floats is slow.
    return count * np.exp2(-halvings) if halvings < 40 and count > 1e-12 else np.float32(0)


@inlined
def has_recent_neighbour(records: np.ndarray, row: int, neighbour_row: int) -> bool:
    match_count, neighbours = 0, records[row].partners
    for slot in range(RECENT_NEIGHBOUR_COUNT):
        match_count += neighbours[slot] == neighbour_row + 1
    return match_count > 0


@inlined
def _move_to_front(neighbours: np.ndarray, neighbour_row: int) -> None:
    displaced = neighbour_row + 1
    for slot in range(RECENT_NEIGHBOUR_COUNT):
        neighbours[slot], displaced = displaced, neighbours[slot]
        if displaced in (0, neighbour_row + 1):
            return


@inlined
def _remove_neighbour(neighbours: np.ndarray, neighbour_row: int) -> None:
    kept_count = 0
    for slot in range(RECENT_NEIGHBOUR_COUNT):
        neighbour, neighbours[slot] = neighbours[slot], 0
        if neighbour != neighbour_row + 1:
            neighbours[kept_count] = neighbour
            kept_count += 1


@inlined
def _decay_counts(records: np.ndarray, row: int, clock: float) -> None:
    vertex_record = records[row]
    for count_index in range(DEGREE):
        vertex_record.counts[count_index] = decay_count(
            vertex_record.counts[count_index], count_index, clock - vertex_record.clock
        )
    vertex_record.clock = clock


@routine
def _update_record(
    activity: Activity, row: int, neighbour_row: int, kind: int, is_target: bool
) -> None:
    vertex_record, clock = activity.records[row], activity.clock[0]
    activity.dirty[row // BLOCK_ROWS] = True
    if vertex_record.clock >= clock:  # log replay: the stored record already includes this link
        return
    _decay_counts(activity.records, row, clock)
    counts, degree = vertex_record.counts, vertex_record.counts[DEGREE]
    if kind == REMOVED:
        _remove_neighbour(vertex_record.partners, neighbour_row)
        # The edge's contribution to each count is unknown, so subtract the mean per edge.
        counts[DEGREE] = max(degree - 1, 0)
        for count_index in range(DEGREE):
            counts[count_index] *= counts[DEGREE] / max(degree, 1)
        return
    _move_to_front(vertex_record.partners, neighbour_row)
    counts[SHORT_TERM_EVENTS] += 1
    counts[LONG_TERM_EVENTS] += 1
    if kind == NEW:
        counts[DEGREE] += 1
        for count_index in range(TARGET_COUNTER + 1):
            counts[count_index] += is_target


@kernel
def record_links(activity: Activity, links: np.ndarray, start: int, stop: int) -> None:
    for index in range(start, stop):
        prefetched_link = links[min(index + _PREFETCH_DISTANCE, len(links) - 1)]
        for row in (
            prefetched_link.src,
            prefetched_link.dst,
        ):  # a record spans two or three cache lines
            prefetch(activity.records, row)
            prefetch(activity.records[row].partners, RECENT_NEIGHBOUR_COUNT // 2)
            prefetch(activity.records[row].partners, RECENT_NEIGHBOUR_COUNT - 1)
        src, dst, kind = links[index].src, links[index].dst, links[index].kind
        activity.clock[0] += _REMOVAL_TICK if kind == REMOVED else 1
        _update_record(activity, src, dst, kind, np.bool_(False))
        _update_record(activity, dst, src, kind, np.bool_(True))
        if kind != REMOVED:
            slot = activity.added_count[0] % RECENT_LINK_COUNT
            activity.recent_links[0, slot], activity.recent_links[1, slot] = src, dst
            activity.added_count[0] += 1


def import_summaries(activity: Activity, rows: np.ndarray, summaries: np.ndarray) -> None:
    """Copy `summaries`, the SUMMARY records that another process computed, into `rows`."""
    for field_name in ("counts", "clock"):
        activity.records[field_name][rows] = summaries[field_name]
    activity.clock[0] = summaries["clock"].max(initial=activity.clock[0])
    rows = np.union1d(rows, activity.recent_links)
    newest = rows[np.argsort(activity.records["clock"][rows])[-activity.recent_links.size :]]
    activity.recent_links.flat[: len(newest)] = newest


@kernel
def rebase_clock(activity: Activity, row_count: int, clock: float) -> None:
    """Decay the first `row_count` records to the current clock, then set all clocks to `clock`."""
    for row in range(row_count):
        _decay_counts(activity.records, row, activity.clock[0])
        activity.records[row].clock, activity.dirty[row // BLOCK_ROWS] = clock, True
    activity.clock[0] = clock


@kernel
def _match_events_to_edges(
    edges: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    src: np.ndarray,
    dst: np.ndarray,
    out: np.ndarray,
) -> int:
    count = event = 0
    for index, edge in enumerate(edges):
        link = out[count]
        if edge.weight == 0:
            if after[index]:  # another relation still links the pair
                continue
            link.src, link.dst, link.kind = edge.src, edge.dst, REMOVED
        elif event < len(src) and (
            (src[event] == edge.src and dst[event] == edge.dst)
            or (src[event] == edge.dst and dst[event] == edge.src)
        ):
            link.src, link.dst, link.kind = (
                src[event],
                dst[event],
                REPEATED if before[index] else NEW,
            )
            event += 1
        else:
            continue
        count += edge.src != edge.dst
    return count


def build_links(
    edges: np.ndarray, before: np.ndarray, after: np.ndarray, src: np.ndarray, dst: np.ndarray
) -> np.ndarray:
    """Build LINK records from the changed `edges` and each pair's weight `before` and `after`.
    `src` and `dst` are the endpoints of the add events, in order. Self-loops are omitted."""
    out = np.empty(len(edges), LINK)
    return out[: _match_events_to_edges(edges, before, after, src, dst, out)]
