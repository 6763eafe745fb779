"""The read-only shard service. Any thread may call it, also during training. A row with no local
replica reads as zeros."""

from collections.abc import Callable, Collection

import numpy as np

from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.vectors.published import Vectors

VectorGetter = Callable[[Vectors, str, np.ndarray], np.ndarray]  # an unbound method of `Vectors`


class ShardReader:
    def __init__(self, replicas: ReplicaTable) -> None:
        self._replicas, self._view = replicas, replicas.engine.view
        self._graph = replicas.engine.graph

    def get_vectors(self, getter: VectorGetter, model: str, rows: np.ndarray) -> np.ndarray:
        local_rows = self._replicas.get_local_rows(rows)
        return getter(self._view, model, local_rows) * (local_rows >= 0)[:, None]

    def compute_dot_products(self, model: str, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
        local_rows = self._replicas.get_local_rows(rows)
        return self._view.compute_dot_products(model, local_rows, vector) * (local_rows >= 0)

    def copy_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        local_rows = self._replicas.get_local_rows(rows)
        columns = dict(self._view.copy_rows(local_rows).columns)
        for column in columns.values():
            column[local_rows < 0] = 0
        return columns

    def is_pending(self, rows: np.ndarray) -> np.ndarray:
        local_rows = self._replicas.get_local_rows(rows)
        return self._view.is_pending(local_rows) & (local_rows >= 0)

    def get_weights(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        with self._view.lock:
            return self._graph.get_weights(*map(self._replicas.get_local_rows, (src, dst)))

    def get_neighbours(self, row: int, relations: Collection[str] | None) -> np.ndarray:
        with self._view.lock:
            if (local_row := self._replicas.get_local_rows(np.array([row]))[0]) < 0:
                return NO_ROWS
            if relations is not None:  # a relation that is unknown to this shard has no local edge
                relations = set(relations).intersection(self._graph.relations.names)
            return self._replicas.global_rows[self._graph.get_neighbours(local_row, relations)]

    def get_edges(self, rows: np.ndarray) -> np.ndarray:
        """Return the local edges whose `src` is in `rows`, in the order of `rows`."""
        with self._view.lock:
            local_rows = self._replicas.get_local_rows(rows)
            return self._replicas.translate_edges(
                self._graph.get_edges_for_rows(
                    local_rows[local_rows >= 0], self._replicas.global_rows
                )
            )
