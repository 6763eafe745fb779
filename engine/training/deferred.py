"""Defers sampler and model updates for rows whose edges have changed.

While a backlog is read, a row changes many times and nothing is sampled. So each row is updated
once, before the next training round.
"""

from collections.abc import Iterable

import numpy as np

from ripplewalk.engine.graph.graph import GraphDelta
from ripplewalk.engine.models.base import Model, ModelContext
from ripplewalk.engine.runtime.arrays import reserve_array, sort_unique_rows

_ROW_BYTES = 180  # upper bound on sampler and model memory per row


class DeferredUpdates:
    def __init__(self, context: ModelContext, models: Iterable[Model]) -> None:
        self._context, self._models = context, list(models)
        self._is_deferred = reserve_array(context.table.capacity, np.bool_)
        self._rows = reserve_array(context.table.capacity, np.int32)
        self._deferred_count = 0
        self._row_count = self._flushed_row_count = (
            0  # highest added row + 1, now and at the last flush
        )

    @property
    def pending_bytes(self) -> int:
        """The memory that the next `flush` may allocate, which the memory guard must reserve."""
        return (self._row_count - self._flushed_row_count) * _ROW_BYTES

    def add_rows(self, rows: np.ndarray, delta: GraphDelta) -> None:
        """Record `rows`, the endpoints of the changes in `delta`. Duplicates are allowed."""
        self._context.samplers.update_pagerank(rows, delta)
        new_rows = sort_unique_rows(rows[~self._is_deferred[rows]])
        self._is_deferred[new_rows] = True
        self._rows[self._deferred_count : self._deferred_count + len(new_rows)] = new_rows
        self._deferred_count += len(new_rows)
        self._row_count = max(self._row_count, int(new_rows.max(initial=-1)) + 1)

    def flush(self) -> None:
        if not self._deferred_count:
            return
        rows, self._deferred_count = np.sort(self._rows[: self._deferred_count]), 0
        self._is_deferred[rows], self._flushed_row_count = False, self._row_count
        degrees = self._context.partition.get_global_degrees(rows)
        self._context.samplers.update_rows(rows)
        for model in self._models:
            model.update_degrees(rows, degrees)
