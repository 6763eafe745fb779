"""The table of all per-row stored data: vectors, optimiser state and training times."""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.half import HALF
from ripplewalk.engine.runtime.simd import LANES
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.dirty_rows import DirtyRows

VECTOR_DTYPE = HALF
VERTEX, CONTEXT = 0, 1  # the sides of a row
ADAGRAD_ACCUMULATOR, SPARSITY = 0, 1  # the scalars of a side
_OTHER_ROW_BYTES = 128  # the minimum memory per vertex outside this table
MAX_ROWS = 2**27


class ModelParameters(NamedTuple):
    """One model's columns of the table, in the format that kernels take."""

    vectors: np.ndarray  # float16 bits [row, side, dimensions padded to a multiple of LANES]
    # float32[row, side, 2]: AdaGrad's sum of squared gradients, and 1 / sqrt(1 + degree) if the
    # model has a sparse decay. They are adjacent, so reading both costs one cache miss.
    scalars: np.ndarray
    row_versions: np.ndarray  # the row versions and current version are shared with DirtyRows
    current_version: np.ndarray
    lane_groups: tuple[int, ...]  # one item per LANES values of a row, for `simd.load_row`


class VectorTable:
    """The per-row columns, reserved once for the maximum row count that `memory_limit` allows."""

    def __init__(self, settings: EngineSettings, memory_limit: int) -> None:
        side_count = sum(spec.side_count for spec in settings.specs.values())
        min_row_bytes = VECTOR_DTYPE.itemsize * settings.dimensions * side_count + _OTHER_ROW_BYTES
        self.capacity = min(memory_limit // min_row_bytes, MAX_ROWS)
        self.dirty = DirtyRows(self.capacity)
        self.trained_at = reserve_array(self.capacity, np.float64)
        self.parameters: dict[str, ModelParameters] = {}
        # The store saves these columns by name, as opaque arrays.
        self.columns = {"trained_at": self.trained_at}
        lane_groups = (0,) * -(-settings.dimensions // LANES)
        for name, spec in settings.specs.items():
            vectors = reserve_array(
                (self.capacity, spec.side_count, len(lane_groups) * LANES), VECTOR_DTYPE
            )
            scalars = reserve_array((self.capacity, spec.side_count, 2), np.float32)
            self.parameters[name] = ModelParameters(
                vectors.view(np.uint16),
                scalars,
                self.dirty.row_versions,
                self.dirty.current_version,
                lane_groups,
            )
            self.columns |= {name: vectors, f"{name}.squares": scalars[..., ADAGRAD_ACCUMULATOR]}
        self.row_bytes = sum(column[:1].nbytes for column in self.columns.values())

    def clear_rows(self, rows: list[int]) -> None:
        for column in self.columns.values():
            column[rows] = 0
