"""Training examples: a new edge's target and sampled negatives, with features from before the edge.

Collection reads only the activity records and fitting reads only the vectors, so the caller can
fetch the vectors of many examples in one batch between the two steps.
"""

from typing import NamedTuple, Self

import numpy as np

from ripplewalk.engine.ranker.activity import (
    COUNTER_COUNT,
    DEGREE,
    NEW,
    RECENT_LINK_COUNT,
    RECENT_NEIGHBOUR_COUNT,
    Activity,
    has_recent_neighbour,
    record_links,
)
from ripplewalk.engine.ranker.features import (
    CONTEXT_OFFSET,
    CONTEXT_SIZE,
    FEATURE_COUNT,
    HISTORY_LENGTH,
    MAX_PATHS,
    NO_SOURCE,
    PATH_SUM_COUNT,
    count_occurrences,
    find_paths,
    write_candidate_features,
    write_history_features,
    write_source_features,
)
from ripplewalk.engine.ranker.network import (
    CURRENT,
    DIRECTION_COUNT,
    FULL,
    LIGHT,
    add_scaled_vector,
    compute_directions,
    compute_dot_product,
    compute_query_vector,
    fill_zeros,
    run_forward_pass,
    update_mixing_matrices,
    update_parameters,
)
from ripplewalk.engine.runtime.jit import kernel, routine
from ripplewalk.engine.runtime.rng import draw_uniform_float
from ripplewalk.engine.runtime.simd import allocate_stack_array

CANDIDATE_COUNT = (
    31  # candidates per example: the target, then ten negatives from each of three samplers
)
FIRST_HISTORY, FIRST_CANDIDATE = 1, 1 + RECENT_NEIGHBOUR_COUNT


class Examples(NamedTuple):
    rows: np.ndarray  # per example: the source row, its history rows, then the candidate rows
    history_lengths: np.ndarray  # history length of each example
    # Unnormalized sampling probability of each candidate, or 0 if the candidate is excluded.
    probabilities: np.ndarray
    features: np.ndarray  # [example, candidate, feature]
    path_weights: np.ndarray  # scratch buffer for `find_paths`

    @classmethod
    def allocate_batch(cls, count: int) -> Self:
        return cls(
            np.zeros((count, FIRST_CANDIDATE + CANDIDATE_COUNT), np.int32),
            np.zeros(count, np.int64),
            np.zeros((count, CANDIDATE_COUNT), np.float32),
            np.zeros((count, CANDIDATE_COUNT, FEATURE_COUNT), np.float32),
            np.zeros((MAX_PATHS, PATH_SUM_COUNT), np.float32),
        )


@routine
def _build_example(
    activity: Activity,
    row_count: int,
    src: int,
    dst: int,
    rng: np.ndarray,
    out: Examples,
    example_index: int,
) -> None:
    records, clock, rows = activity.records, activity.clock[0], out.rows[example_index]
    rows[0], length = src, 0
    for slot in range(RECENT_NEIGHBOUR_COUNT):
        neighbour = records[src].partners[slot]
        rows[FIRST_HISTORY + slot] = neighbour - 1 if neighbour else src
        length += neighbour > 0
    out.history_lengths[example_index] = length
    path_ends = allocate_stack_array(MAX_PATHS, np.int32)
    path_ends = path_ends[
        : find_paths(records, rows[FIRST_HISTORY:][:length], path_ends, out.path_weights)
    ]
    recent_targets = activity.recent_links[1][: min(activity.added_count[0], RECENT_LINK_COUNT)]
    candidates = rows[FIRST_CANDIDATE:]
    # A sampler whose pool is empty falls back to uniform sampling.
    uniform_probability = (1 + (len(path_ends) == 0) + (len(recent_targets) == 0)) / row_count
    for slot in range(CANDIDATE_COUNT):
        pool = path_ends if slot % 3 == 1 else recent_targets
        if slot == 0:
            row = np.int64(dst)
        elif slot % 3 and len(pool):
            row = np.int64(pool[int(draw_uniform_float(rng) * len(pool))])
        else:
            row = np.int64(draw_uniform_float(rng) * row_count)
        probability = uniform_probability + count_occurrences(path_ends, row) / max(
            len(path_ends), 1
        )
        probability += count_occurrences(recent_targets, row) / max(len(recent_targets), 1)
        is_excluded = row in (src, dst) or has_recent_neighbour(records, src, row)
        is_excluded = is_excluded or not records[row].counts[DEGREE]
        candidates[slot], out.probabilities[example_index, slot] = (
            row,
            0 if slot and is_excluded else probability,
        )
    context = allocate_stack_array(CONTEXT_SIZE, np.float32)
    write_source_features(records, clock, np.int64(src), length, context)
    write_candidate_features(
        records,
        clock,
        context,
        path_ends,
        out.path_weights,
        candidates,
        out.features[example_index],
    )


@kernel
def collect_examples(
    activity: Activity,
    row_count: int,
    links: np.ndarray,
    boundaries: np.ndarray,
    sampled_indices: np.ndarray,
    rng: np.ndarray,
    out: Examples,
) -> int:
    """Record `links` in segments delimited by `boundaries`. Before recording a segment, write
    examples of its links in `sampled_indices` to `out`. Return the number of examples."""
    records, count, cursor = activity.records, np.int64(0), 0
    for segment in range(1, len(boundaries)):
        while cursor < len(sampled_indices) and sampled_indices[cursor] < boundaries[segment]:
            link = links[sampled_indices[cursor]]
            cursor += 1
            both_have_edges = records[link.src].counts[DEGREE] and records[link.dst].counts[DEGREE]
            if (
                link.kind == NEW
                and both_have_edges
                and not has_recent_neighbour(records, link.src, link.dst)
            ):
                _build_example(activity, row_count, link.src, link.dst, rng, out, count)
                count += 1
        record_links(activity, links, boundaries[segment - 1], boundaries[segment])
    return int(count)


@routine
def _mask_example(examples: Examples, example_index: int, rng: np.ndarray) -> tuple[np.int64, int]:
    """Mask an example's features to match a query on a replica or for an anonymous visitor.
    Return the source's index (or NO_SOURCE) and the truncated history length."""
    has_source, length = draw_uniform_float(rng) < 0.5, 0
    if draw_uniform_float(rng) < 0.6:
        length = min(
            examples.history_lengths[example_index],
            1 + int(draw_uniform_float(rng) ** 2 * 2 * RECENT_NEIGHBOUR_COUNT),
        )
    for slot in range(CANDIDATE_COUNT):
        features = examples.features[example_index, slot]
        fill_zeros(features[COUNTER_COUNT : CONTEXT_OFFSET + (0 if has_source else HISTORY_LENGTH)])
        write_history_features(length, features[CONTEXT_OFFSET:])
    return np.int64(examples.rows[example_index, 0] if has_source else NO_SOURCE), length


@routine
def _train_on_example(
    parameters: np.ndarray,
    mixing: np.ndarray,
    examples: Examples,
    example_index: int,
    query_input: tuple[int, int],
    vectors: np.ndarray,
    scratch: np.ndarray,
    step_count: int,
) -> None:
    """Take one sampled-softmax step, weighting each candidate by 1 / its sampling probability."""
    rows, features, probabilities = (
        examples.rows[example_index],
        examples.features[example_index],
        examples.probabilities[example_index],
    )
    directions, query, query_gradient = (
        scratch[:DIRECTION_COUNT],
        scratch[DIRECTION_COUNT],
        scratch[DIRECTION_COUNT + 1],
    )
    compute_directions(vectors, query_input[0], rows[FIRST_HISTORY:][: query_input[1]], directions)
    compute_query_vector(
        parameters[CURRENT], mixing, features[0][CONTEXT_OFFSET:], directions, query
    )
    errors = allocate_stack_array(CANDIDATE_COUNT, np.float32)
    run_forward_pass(parameters[CURRENT], features, errors)
    max_logit, total = -np.inf, 0.0
    for slot in range(CANDIDATE_COUNT):
        errors[slot] += compute_dot_product(query, vectors[rows[FIRST_CANDIDATE + slot]])
        errors[slot] = (
            errors[slot] - np.log(probabilities[slot]) if probabilities[slot] else -np.inf
        )
        max_logit = max(max_logit, errors[slot])
    for slot in range(CANDIDATE_COUNT):
        errors[slot] = np.exp(errors[slot] - max_logit) if errors[slot] > max_logit - 20 else 0
        total += errors[slot]
    fill_zeros(query_gradient)
    for slot in range(CANDIDATE_COUNT):
        errors[slot] = errors[slot] / total - (slot == 0)
        add_scaled_vector(query_gradient, errors[slot], vectors[rows[FIRST_CANDIDATE + slot]])
    update_parameters(parameters, features, errors, directions, query_gradient, step_count)
    update_mixing_matrices(mixing, directions, query_gradient)


@kernel
def fit_examples(
    parameters: np.ndarray,
    mixing: np.ndarray,
    examples: Examples,
    count: int,
    vectors: np.ndarray,
    scratch: np.ndarray,
    rng: np.ndarray,
    step_count: int,
) -> None:
    """Train on `count` examples whose rows index `vectors`, after `step_count` earlier steps."""
    for example_index in range(count):
        query_input = (
            np.int64(examples.rows[example_index, 0]),
            examples.history_lengths[example_index],
        )
        _train_on_example(
            parameters[FULL],
            mixing,
            examples,
            example_index,
            query_input,
            vectors,
            scratch,
            step_count + example_index,
        )
        if (step_count + example_index) % 2:
            query_input = _mask_example(examples, example_index, rng)
            _train_on_example(
                parameters[LIGHT],
                mixing[:0],
                examples,
                example_index,
                query_input,
                vectors,
                scratch,
                step_count + example_index,
            )
