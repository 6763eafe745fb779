"""Initialises the vectors of a whole graph, so that its first training needs far fewer samples.

This is subspace iteration. Random vectors are repeatedly replaced with their neighbours' mean,
which keeps only the components that vary slowly across the graph. Whitening after each round
decorrelates them. As in Cleora (Rychalska et al., 2021), every vector is rescaled to a fixed norm
after each step.
"""

from collections.abc import Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.models.propagation import (
    Flow,
    Neighbourhood,
    compute_neighbour_means,
    gather_vectors,
    propagate_means,
    store_scaled_vectors,
)
from ripplewalk.engine.models.steps import MeanStep, Step, SumStep, sum_array_across_shards
from ripplewalk.engine.sampling.local import EITHER
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, CONTEXT, VERTEX, ModelParameters

_TARGET_NORM = 1.5
# Whitening power per round, from 0 (none) to 1 (full). The last round's power preserves more of
# the slowly varying components.
_WHITENING_POWERS = (1.0, 1.0, 0.5)
# A round's step count times the relative norm loss per step is about this value.
_TARGET_MIXING = 1.75
_MAX_STEPS, _MAX_NEIGHBOUR_READS = 16, 300  # limits per round on steps and on reads per row
_COVARIANCE_SAMPLE_SIZE, _NORM_SAMPLE_SIZE = 2048, 256  # sample sizes, in rows
_CHUNK_ROWS = 512  # rows whitened at a time, sized to fit the CPU cache


class WarmStartPlan(NamedTuple):
    """A model's warm start parameters."""

    flows: tuple[Flow, ...]  # applied in order; the last must target the vertex side
    whitened_sides: tuple[int, ...]  # the sides that receive the whitened vectors
    final_flows: tuple[Flow, ...] = ()  # applied once, after the last round


IN_PLACE = WarmStartPlan((Flow(VERTEX, VERTEX),), (VERTEX,))
# The context side is the second buffer that an exact (out-of-place) step requires.
ALTERNATING = WarmStartPlan((Flow(VERTEX, CONTEXT), Flow(CONTEXT, VERTEX)), (VERTEX, CONTEXT))


def generate_warm_start_steps(
    weights: ModelParameters,
    plan: WarmStartPlan,
    initial_accumulator: float,
    neighbourhood: Neighbourhood,
    sample: np.ndarray,
    mean_degree: float,
) -> Iterator[Step]:
    """Yield the warm start's steps. `sample` is a shuffled subset of the rows. AdaGrad accumulators
    start at `initial_accumulator`, or the first gradient steps would undo the initialisation.
    """
    flows = plan.flows
    sample = sample[: max(_COVARIANCE_SAMPLE_SIZE, 8 * weights.vectors.shape[2])]
    for round_number, power in enumerate(_WHITENING_POWERS, 1):
        norm_loss = yield from _estimate_norm_loss(
            neighbourhood, weights, sample[:_NORM_SAMPLE_SIZE], flows[0]
        )
        step_pair_count = round(
            min(_TARGET_MIXING / norm_loss, _MAX_STEPS, _MAX_NEIGHBOUR_READS / mean_degree) / 2
        )
        # An in-place step reads rows that it has already updated, so it counts as two steps.
        for flow in flows * max(step_pair_count, 2 // len(flows)):
            yield _create_propagation_step(neighbourhood, weights, flow)
        sides = plan.whitened_sides if round_number == len(_WHITENING_POWERS) else (VERTEX,)
        mean, matrix = yield from _compute_whitening(weights, sample, power)
        yield partial(_whiten_rows, weights, sides, mean, matrix)
    for flow in plan.final_flows:
        yield _create_propagation_step(neighbourhood, weights, flow)
    if neighbourhood.graph.directed and flows[-1].direction != EITHER:
        yield _create_clearing_step(neighbourhood, weights, flows[-1])
    yield partial(_set_accumulators, weights, [flow.target for flow in flows], initial_accumulator)


def _estimate_norm_loss(
    neighbourhood: Neighbourhood, weights: ModelParameters, rows: np.ndarray, flow: Flow
) -> Generator[SumStep, None, float]:
    """Return the fraction of their norm that `rows` lose when replaced with neighbour means."""
    norm_before = np.linalg.norm(gather_vectors(weights, rows, VERTEX), axis=1).sum()
    norm_after = np.linalg.norm(
        compute_neighbour_means(neighbourhood, weights, rows, flow), axis=1
    ).sum()
    norm_before, norm_after = yield from sum_array_across_shards(
        np.array([norm_before, norm_after])
    )
    return max(1 - float(norm_after) / max(float(norm_before), 1e-9), 1e-3)


def _compute_whitening(
    weights: ModelParameters, sample: np.ndarray, power: float
) -> Generator[SumStep, None, tuple[np.ndarray, np.ndarray]]:
    """Return the rows' mean, and their covariance to the power `-power / 2`."""
    vectors = gather_vectors(weights, sample, VERTEX)
    sums = yield from sum_array_across_shards(
        np.append(vectors.sum(axis=0), np.float32(len(vectors)))
    )
    mean = sums[:-1] / sums[-1]
    vectors -= mean
    products = yield from sum_array_across_shards(vectors.T @ vectors)
    variances, axes = np.linalg.eigh(products.astype(np.float64) / sums[-1])
    variances = np.maximum(variances, 1e-4 * variances.mean() + 1e-12)
    matrix = (axes * variances ** (-power / 2)) @ axes.T
    matrix[:, ~products.any(axis=0)] = 0  # keeps the padding dimensions at zero
    return mean, matrix.astype(np.float32)


def _create_propagation_step(
    neighbourhood: Neighbourhood, weights: ModelParameters, flow: Flow
) -> MeanStep:
    return MeanStep(
        neighbourhood,
        weights,
        flow,
        lambda rows: propagate_means(neighbourhood, weights, rows, flow, _TARGET_NORM),
        lambda rows, neighbour_means: store_scaled_vectors(
            weights, rows, flow.target, neighbour_means, _TARGET_NORM
        ),
    )


def _create_clearing_step(
    neighbourhood: Neighbourhood, weights: ModelParameters, flow: Flow
) -> MeanStep:
    """Zero side `flow.target` of the rows that have no edge in direction `flow.direction`.

    Propagation skips those rows, so whitening has scaled their random values to `_TARGET_NORM`.
    A zero mean also identifies them on shards, where a replica has only some of a vertex's edges.
    """
    neighbourhood = neighbourhood._replace(max_neighbours=1)

    def clear_by_means(rows: np.ndarray, neighbour_means: np.ndarray) -> None:
        weights.vectors[rows[~neighbour_means.any(axis=1)], flow.target] = 0

    def clear_rows(rows: np.ndarray) -> None:
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows[start : start + _CHUNK_ROWS]
            clear_by_means(chunk, compute_neighbour_means(neighbourhood, weights, chunk, flow))

    return MeanStep(neighbourhood, weights, flow, clear_rows, clear_by_means)


def _whiten_rows(
    weights: ModelParameters,
    sides: tuple[int, ...],
    mean: np.ndarray,
    matrix: np.ndarray,
    rows: np.ndarray,
) -> None:
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = rows[start : start + _CHUNK_ROWS]
        vectors = gather_vectors(weights, chunk, VERTEX)
        vectors -= mean
        vectors = vectors @ matrix
        for side in sides:
            store_scaled_vectors(weights, chunk, side, vectors, _TARGET_NORM)


def _set_accumulators(
    weights: ModelParameters, sides: list[int], initial_accumulator: float, rows: np.ndarray
) -> None:
    weights.scalars[rows[:, None], sides, ADAGRAD_ACCUMULATOR] = initial_accumulator
