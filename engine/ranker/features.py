"""Candidate features that do not depend on vectors. docs/recommend.md has a NumPy equivalent."""

import numpy as np

from ripplewalk.engine.ranker.activity import (
    COUNTER_COUNT,
    DEGREE,
    LONG_TERM_EVENTS,
    RECENT_NEIGHBOUR_COUNT,
    SHORT_TERM_EVENTS,
    TARGET_COUNTER,
    decay_count,
)
from ripplewalk.engine.runtime.jit import inlined, kernel
from ripplewalk.engine.runtime.simd import prefetch

# Feature row layout: the candidate's decayed counts, four sums over the two-hop paths from the
# source to the candidate, then the context (the features of the source).
PATH_SUM_COUNT, CONTEXT_SIZE = 4, 7
CONTEXT_OFFSET = COUNTER_COUNT + PATH_SUM_COUNT
FEATURE_COUNT = CONTEXT_OFFSET + CONTEXT_SIZE
HISTORY_LENGTH, CONSTANT = CONTEXT_SIZE - 2, CONTEXT_SIZE - 1
MAX_PATHS = RECENT_NEIGHBOUR_COUNT * RECENT_NEIGHBOUR_COUNT
NO_SOURCE = -1
_PREFETCH_DISTANCE = 4  # count prefetch distance, in candidates


@inlined
def _compute_scaled_count(records: np.ndarray, row: int, count_index: int, clock: float) -> float:
    count = decay_count(records[row].counts[count_index], count_index, clock - records[row].clock)
    return np.log2(np.float32(1 + 10 * count)) * np.float32(0.2) - np.float32(0.7)


@inlined
def write_history_features(length: int, context: np.ndarray) -> None:
    context[HISTORY_LENGTH], context[CONSTANT] = np.log2(1 + length) / 4, 1


@kernel
def write_source_features(
    records: np.ndarray, clock: float, source: int, history_length: int, context: np.ndarray
) -> None:
    for index in range(CONTEXT_SIZE):
        context[index] = 0
    if source != NO_SOURCE:
        context[0] = _compute_scaled_count(records, source, DEGREE, clock)
        context[1] = _compute_scaled_count(records, source, SHORT_TERM_EVENTS, clock)
        context[2] = _compute_scaled_count(records, source, LONG_TERM_EVENTS, clock)
        context[3] = _compute_scaled_count(records, source, TARGET_COUNTER, clock) - context[0]
        context[4] = 1
    write_history_features(history_length, context)


@kernel
def find_paths(
    records: np.ndarray, history: np.ndarray, ends: np.ndarray, weights: np.ndarray
) -> int:
    """Write the endpoint of each two-hop path via `history` to `ends`, and its PATH_SUMS terms to
    `weights`: the Adamic-Adar weight and three recency weights. Return the number of paths."""
    count = 0
    for first_hop in range(len(history)):
        intermediate_row = history[first_hop]
        adamic_adar, recency = (
            1 / np.log(2 + records[intermediate_row].counts[DEGREE]),
            0.65**first_hop,
        )
        for second_hop in range(RECENT_NEIGHBOUR_COUNT):
            neighbour = records[intermediate_row].partners[second_hop]
            if neighbour == 0:
                break
            ends[count], inverse_rank = neighbour - 1, 1 / (1 + second_hop)
            weights[count, 0], weights[count, 1] = adamic_adar, inverse_rank
            weights[count, 2], weights[count, 3] = (
                inverse_rank * recency,
                inverse_rank * (first_hop == 0),
            )
            count += 1
    return count


@inlined
def count_occurrences(rows: np.ndarray, row: int) -> np.int32:
    count = np.int32(0)
    for index in range(len(rows)):
        count = np.int32(count + (rows[index] == np.int32(row)))
    return count


@kernel
def write_candidate_features(
    records: np.ndarray,
    clock: float,
    context: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill a row of `out` for each candidate. `ends` and `weights` come from `find_paths`."""
    for index, row in enumerate(candidates):
        prefetched_row = candidates[min(index + _PREFETCH_DISTANCE, len(candidates) - 1)]
        prefetch(records, prefetched_row)
        prefetch(records[prefetched_row].counts, COUNTER_COUNT - 1)
        for column in range(COUNTER_COUNT):
            out[index, column] = _compute_scaled_count(records, row, column, clock)
        sums = out[index, COUNTER_COUNT:CONTEXT_OFFSET]
        for column in range(PATH_SUM_COUNT):
            sums[column] = 0
        if count_occurrences(ends, row):
            for path in range(len(ends)):
                if ends[path] == row:
                    for column in range(PATH_SUM_COUNT):
                        sums[column] += weights[path, column]
            for column in range(PATH_SUM_COUNT):
                sums[column] = 0.3 * np.log2(1 + 20 * sums[column])
        for column in range(CONTEXT_SIZE):
            out[index, CONTEXT_OFFSET + column] = context[column]
