"""The GraphView of a running engine."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.dirty_rows import DirtyRows
from ripplewalk.engine.vectors.published import Vectors
from ripplewalk.engine.vectors.scoring import LinkScorer
from ripplewalk.engine.vectors.views import compute_dot_products


class LiveView(Vectors):
    def __init__(
        self,
        settings: EngineSettings,
        columns: Mapping[str, np.ndarray],
        dirty: DirtyRows,
        ids: IdTable,
        graph: Any,
        is_pending: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(settings, columns)
        self._settings, self._dirty, self.is_pending = settings, dirty, is_pending
        self.ids, self.lock, self.scorer = (
            ids,
            threading.RLock(),
            LinkScorer.from_settings(settings),
        )
        self.get_degrees, self.get_neighbours, self.get_weights = (
            graph.get_degrees,
            graph.get_neighbours,
            graph.get_weights,
        )
        self.get_edges_in_range = graph.get_edges_in_range

    def compute_dot_products(self, model: str, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return compute_dot_products(self, model, rows, vector)

    def is_isolated(self, rows: np.ndarray) -> np.ndarray:
        return self.get_degrees(rows) == 0

    def get_changed_rows(self, version: int) -> tuple[np.ndarray, int]:
        return self._dirty.get_changed_rows(version, self.ids)

    def copy_rows(self, rows: np.ndarray) -> Vectors:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Vectors(self._settings, columns)
