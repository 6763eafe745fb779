"""Row updates other than gradient steps: initialisation, shrinking of stale vectors, and the time
of the last update."""

import numpy as np

from ripplewalk.engine.runtime.jit import kernel
from ripplewalk.engine.runtime.rng import mix_bits
from ripplewalk.engine.runtime.simd import allocate_stack_array, load_row, store_row
from ripplewalk.engine.settings import MAX_DIMENSIONS
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, ModelParameters


@kernel
def initialise_rows(
    parameters: ModelParameters, rows: np.ndarray, seeds: np.ndarray, dimensions: int
) -> None:
    """Initialise each row with small random vectors that depend only on its seed."""
    scale = np.float32(2.0**-31 * 0.2 / np.sqrt(dimensions))
    vector, side_count = (
        allocate_stack_array(MAX_DIMENSIONS, np.float32),
        parameters.scalars.shape[1],
    )
    vector[:] = 0
    for index, row in enumerate(rows):
        for side in range(side_count):
            parameters.scalars[row, side, ADAGRAD_ACCUMULATOR] = 0
            side_seed = mix_bits(mix_bits(seeds[index]) + np.uint64(side))
            for column in range(dimensions):
                vector[column] = (
                    np.float32(np.int32(mix_bits(side_seed + np.uint64(column)))) * scale
                )
            store_row(
                parameters.vectors,
                np.int64(row) * side_count + side,
                load_row(vector, 0, parameters.lane_groups),
            )


@kernel
def shrink_stale_rows(parameters: ModelParameters, work: np.ndarray, side_count: int) -> None:
    """Shrink a vertex's vectors by the fraction of its neighbourhood that has changed. Its AdaGrad
    accumulator shrinks too, which raises its learning rate again."""
    for item in work:
        if item.stale > 0:
            retained = max(1 - item.stale, 0.01)
            for side in range(side_count):
                parameters.scalars[item.row, side, ADAGRAD_ACCUMULATOR] *= (
                    retained * retained * retained
                )
                slot = np.int64(item.row) * parameters.scalars.shape[1] + side
                vector = load_row(parameters.vectors, slot, parameters.lane_groups)
                store_row(parameters.vectors, slot, vector * np.sqrt(retained))


@kernel
def update_training_timestamps(trained_at: np.ndarray, rows: np.ndarray, now: float) -> None:
    """Set `trained_at` to `now` for `rows`. A row that was never trained directly keeps its 0,
    because appearing in other vertices' samples does not make its vector usable."""
    for row in rows:
        if 0 < trained_at[np.uint32(row)] < now:
            trained_at[np.uint32(row)] = now
