"""The `GraphView` of a sharded engine. A vertex's vectors are read from its master replica."""

import threading
from typing import Any

import numpy as np

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.graph import ShardedGraph
from ripplewalk.engine.cluster.shard_reads import ShardReader, VectorGetter
from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError, Transport
from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.dirty_rows import DirtyRows
from ripplewalk.engine.vectors.live import LiveView
from ripplewalk.engine.vectors.published import Vectors
from ripplewalk.engine.vectors.table import VectorTable

_POLL_SECONDS = 0.1


class ViewLock:
    """The engine's thread, which creates this lock, may hold it while a shard is unavailable.
    Other threads then get an error instead of blocking."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._lock = transport, threading.RLock()
        self._engine_thread = threading.get_ident()

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if threading.get_ident() != self._engine_thread and (
                errors := self._transport.get_shard_errors()
            ):
                raise ShardUnavailableError("; ".join(errors.values()))

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class ShardedView(LiveView):
    """`columns` have the correct dtypes and shapes but no rows, except for `trained_at`."""

    lock: Any

    def __init__(
        self,
        settings: EngineSettings,
        trained_at: np.ndarray,
        dirty: DirtyRows,
        ids: IdTable,
        graph: ShardedGraph,
        client: ShardClient,
    ) -> None:
        table = VectorTable(settings, 1 << 20)
        self.row_bytes = table.row_bytes  # bytes per replica on a shard
        columns = {name: column[:0] for name, column in table.columns.items()}
        columns["trained_at"] = trained_at
        super().__init__(settings, columns, dirty, ids, graph, self._is_pending)
        self._client, self.lock = client, ViewLock(client.transport)

    def get_embeddings(self, model: str, rows: Any) -> np.ndarray:
        return self._read_vectors(Vectors.get_embeddings, model, rows)

    def get_context_vectors(self, model: str, rows: Any) -> np.ndarray:
        return self._read_vectors(Vectors.get_context_vectors, model, rows)

    def compute_dot_products(self, model: str, rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
        products, masters = np.zeros(len(rows), np.float32), self.get_master_shards(rows)
        for shard_indices, shard_result in self._client.read_by_owner(
            masters,
            lambda indices: Request(ShardReader.compute_dot_products, model, rows[indices], vector),
        ):
            products[shard_indices] = shard_result
        return products

    def copy_rows(self, rows: np.ndarray) -> Vectors:
        if ((masters := self.get_master_shards(rows)) < 0).any():
            raise ShardUnavailableError(
                "the shards were reloaded, and no longer have the vectors of an erased vertex"
            )
        columns = {
            name: np.zeros((len(rows), *column.shape[1:]), column.dtype)
            for name, column in self.columns.items()
        }
        trained_at = self.trained_at[rows]  # read first, so a stale vector never gets a new time
        for shard_indices, shard_result in self._client.read_by_owner(
            masters, lambda indices: Request(ShardReader.copy_columns, rows[indices])
        ):
            for name, column in shard_result.items():
                columns[name][shard_indices] = column
        return Vectors(self._settings, columns | {"trained_at": trained_at})

    def get_master_shards(self, rows: np.ndarray) -> np.ndarray:
        """Return the shard that has each row's master replica, or -1."""
        generations = self._client.placement.generations[rows]
        masters = np.where(generations > 0, self._client.placement.get_masters(rows), -1)
        # An erased vertex that is pinned for a snapshot has generation 0 and no mirrors.
        erased = np.flatnonzero(generations == 0)
        for shard, has_replica in (
            self._client.iter_replica_masks(rows[erased]) if len(erased) else ()
        ):
            masters[erased[has_replica]] = shard
        return masters

    def _read_vectors(self, getter: VectorGetter, model: str, rows: Any) -> np.ndarray:
        rows = np.asarray(rows)
        vectors = np.zeros((len(rows), self.widths[model]), np.float32)
        for shard_indices, shard_result in self._client.read_by_owner(
            self.get_master_shards(rows),
            lambda indices: Request(ShardReader.get_vectors, getter, model, rows[indices]),
        ):
            vectors[shard_indices] = shard_result
        return vectors

    def _is_pending(self, rows: np.ndarray) -> np.ndarray:
        client, pending = self._client, np.zeros(len(rows), np.bool_)
        for updates in client.pending_updates:  # work that has not been sent to its shard yet
            for _, work in list(updates.work):
                pending |= np.isin(rows, work["row"])
        masks = {
            shard: mask
            for shard, mask in client.iter_replica_masks(rows)
            if client.statuses[shard].pending_count
        }
        requests = {
            shard: Request(ShardReader.is_pending, rows[mask]) for shard, mask in masks.items()
        }
        for mask, shard_result in zip(masks.values(), client.read_shards(requests), strict=True):
            pending[mask] |= shard_result
        return pending
