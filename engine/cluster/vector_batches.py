"""Batches of vectors that are sent between replicas, and the kernels that average them."""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.models.propagation import compute_neighbour_means
from ripplewalk.engine.models.steps import MeanStep
from ripplewalk.engine.runtime.jit import kernel
from ripplewalk.engine.runtime.simd import load_row, prefetch_row, store_row
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, ModelParameters, VectorTable

_PREFETCH_DISTANCE = 4  # prefetch distance, in rows
Side = tuple[ModelParameters, int]  # selects a model's vertex vectors or context vectors


class VectorBatch(NamedTuple):
    rows: np.ndarray  # coordinator rows
    weights: np.ndarray  # each row's weight in the average
    arrays: list[np.ndarray]  # each array has one element per row

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.rows, self.weights, *self.arrays))


def list_sides(table: VectorTable) -> list[Side]:
    models = table.parameters.values()
    return [(model, side) for model in models for side in range(model.scalars.shape[1])]


def pack_vectors(table: VectorTable, sides: list[Side], rows: np.ndarray) -> list[np.ndarray]:
    """Copy `trained_at` of `rows`, then the vectors and AdaGrad accumulators of each side."""
    arrays = [table.trained_at[rows]]
    for model, side in sides:
        slots = rows.astype(np.int64) * model.scalars.shape[1] + side
        arrays.append(model.vectors.reshape(-1, model.vectors.shape[2]).take(slots, axis=0))
        arrays.append(model.scalars.reshape(-1).take(2 * slots + ADAGRAD_ACCUMULATOR))
    return arrays


def interpolate_vectors(
    table: VectorTable,
    sides: list[Side],
    rows: np.ndarray,
    batch: VectorBatch,
    fractions: np.ndarray,
) -> None:
    """Interpolate `rows` towards the vectors in `batch`, by one of `fractions` per row."""
    trained_at, *arrays = map(_make_read_only, batch.arrays)
    table.trained_at[rows] = np.maximum(table.trained_at[rows], trained_at)
    for (model, side), vectors, accumulators in zip(sides, arrays[::2], arrays[1::2], strict=True):
        _interpolate_rows(model, rows, side, vectors, accumulators, fractions.astype(np.float32))


def compute_local_means(step: MeanStep, rows: np.ndarray) -> np.ndarray:
    return compute_neighbour_means(step.neighbourhood, step.weights, rows, step.flow, np.uint16)


def combine_means(
    step: MeanStep, row_count: int, indexed_batches: list[tuple[np.ndarray, VectorBatch]]
) -> np.ndarray:
    """Combine per-shard neighbour means into `row_count` global means. Each batch is paired with
    its output indices, and its weights are the local degrees and strengths of its rows."""
    totals, unweighted_fraction = (
        np.full((row_count, 2), np.finfo(float).tiny),
        step.neighbourhood.unweighted,
    )
    for indices, batch in indexed_batches:
        totals[indices] += batch.weights
    out = np.zeros((row_count, step.weights.vectors.shape[2]), np.float32)
    for indices, batch in indexed_batches:
        fractions = (
            batch.weights / totals[indices] * (unweighted_fraction, 1 - unweighted_fraction)
        ).sum(1, np.float32)
        _add_scaled_vectors(
            out, indices, _make_read_only(batch.arrays[0]), fractions, step.weights.lane_groups
        )
    return out


def _make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Remote arrays are read-only, and Numba compiles per mutability."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _add_scaled_vectors(
    out: np.ndarray, indices: np.ndarray, vectors: np.ndarray, fractions: np.ndarray, lines: tuple
) -> None:
    for index, output_index in enumerate(indices):
        store_row(
            out,
            output_index,
            load_row(out, output_index, lines) + load_row(vectors, index, lines) * fractions[index],
        )


@kernel
def _interpolate_rows(
    weights: ModelParameters,
    rows: np.ndarray,
    side: int,
    vectors: np.ndarray,
    accumulators: np.ndarray,
    fractions: np.ndarray,
) -> None:
    lines, sides = weights.lane_groups, weights.scalars.shape[1]
    for index, row in enumerate(rows):
        prefetched_row = np.int64(rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)])
        prefetch_row(weights.vectors, prefetched_row * sides + side, lines)
        slot, fraction, complement = (
            np.int64(row) * sides + side,
            fractions[index],
            np.float32(1) - fractions[index],
        )
        mean = (
            load_row(weights.vectors, slot, lines) * complement
            + load_row(vectors, index, lines) * fraction
        )
        store_row(weights.vectors, slot, mean)
        scalars = weights.scalars[row, side]
        scalars[ADAGRAD_ACCUMULATOR] = (
            scalars[ADAGRAD_ACCUMULATOR] * complement + accumulators[index] * fraction
        )


@kernel
def count_rows(counts: np.ndarray, rows: np.ndarray) -> None:
    for row in rows:
        counts[np.uint32(row)] += 1
