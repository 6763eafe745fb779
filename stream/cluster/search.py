"""Nearest-neighbour search over shards. Each shard indexes its master replicas. The coordinator,
which has the vertex ids, computes the allowed rows and merges the results."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.vectors.views import VectorView, is_candidate
from ripplewalk.stream.search.nearest import NearestNeighbourSearch
from ripplewalk.stream.search.top_k import select_top_k


class ShardedNearestSearch(NearestNeighbourSearch):
    """The coordinator's side of a search. Exact search needs no override, because the view
    already distributes dot products across the shards."""

    def __init__(
        self, client: ShardClient, vectors: VectorView, exact_below: int, index_share: float
    ) -> None:
        super().__init__(vectors, exact_below, index_share)
        self._client = client
        self._failure: tuple[int, str | None] = (client.load_count, None)

    @property
    def error_message(self) -> str | None:
        """A reload discards every shard's index, and so clears a failure reported before it."""
        reload_count, error_message = self._failure
        return error_message if reload_count == self._client.load_count else None

    def search_index(
        self,
        model: str,
        query: np.ndarray,
        k: int,
        excluded_rows: np.ndarray,
        allowed: np.ndarray | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        bitmap = None if allowed is None else _pack_bitmap(allowed)
        results = []
        for rows, cosines in self._query_indexes(
            Request(
                ShardSearch.search_index, self._index_share, model, query, k, excluded_rows, bitmap
            )
        ):
            is_connected = is_candidate(self._vectors, rows)  # a shard's degrees lag by one round
            results.append((rows[is_connected], cosines[is_connected]))
        return select_top_k(results, k)

    def build_shortlist(
        self, model: str, query: np.ndarray, count: int, some: np.ndarray, allowed: np.ndarray
    ) -> np.ndarray:
        request = Request(
            ShardSearch.build_shortlist,
            self._index_share,
            model,
            query,
            count,
            some,
            _pack_bitmap(allowed),
        )
        return np.concatenate(self._query_indexes(request))

    def _query_indexes[Result](self, request: Request[tuple[Result, str | None]]) -> list[Result]:
        """Return each shard's result of `request`, and record any index failure that it reports."""
        reload_count = self._client.load_count
        responses = self._client.read_shards(self._client.build_broadcast_requests(request))
        for shard, (_, error_message) in enumerate(responses):
            if error_message:
                self._failure = reload_count, f"shard {shard}: {error_message}"
        return [result for result, _ in responses]


class ShardSearch:
    """The shard service for index searches. It is thread-safe, and uses coordinator rows."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._search: tuple[_MasterView, NearestNeighbourSearch] | None = None
        self._search_lock = threading.RLock()

    def close(self) -> None:
        with self._search_lock:
            if self._search:
                self._search[1].close()
            self._search = None

    def search_index(
        self,
        index_fraction: float,
        model: str,
        query: np.ndarray,
        k: int,
        excluded_rows: np.ndarray,
        bitmap: np.ndarray | None,
    ) -> tuple[tuple[np.ndarray, np.ndarray], str | None]:
        master_view, nearest = self._get_searcher(index_fraction)
        allowed = None if bitmap is None else self._unpack_bitmap(bitmap)
        local_rows, cosines = nearest.search_index(
            model, query, k, self._get_master_rows(excluded_rows), allowed
        )
        rows = self._shard.replicas.global_rows[local_rows]
        is_current = is_candidate(
            master_view, local_rows
        )  # false if a row was reassigned during the search
        return (rows[is_current], cosines[is_current]), nearest.error_message

    def build_shortlist(
        self,
        index_fraction: float,
        model: str,
        query: np.ndarray,
        count: int,
        sample_rows: np.ndarray,
        bitmap: np.ndarray,
    ) -> tuple[np.ndarray, str | None]:
        _, nearest = self._get_searcher(index_fraction)
        local_rows = nearest.build_shortlist(
            model, query, count, self._get_master_rows(sample_rows), self._unpack_bitmap(bitmap)
        )
        return self._shard.replicas.global_rows[local_rows], nearest.error_message

    def _get_master_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the local row of each of `rows` whose master replica is on this shard."""
        local_rows = self._shard.replicas.get_local_rows(rows)
        return local_rows[(local_rows >= 0) & self._shard.replicas.is_master(local_rows)]

    def _unpack_bitmap(self, bitmap: np.ndarray) -> np.ndarray:
        rows = self._shard.replicas.global_rows[: self._shard.engine.ids.row_count]
        return bitmap.take(rows >> 3, mode="clip") >> (rows & 7) & 1 > 0

    def _get_searcher(self, index_fraction: float) -> tuple[_MasterView, NearestNeighbourSearch]:
        with self._search_lock:
            # A search that overlapped a reload may have left an index of the previous engine.
            if not self._search or self._search[0].replicas is not self._shard.replicas:
                self.close()
                master_view = _MasterView(self._shard.replicas)
                self._search = master_view, NearestNeighbourSearch(master_view, 0, index_fraction)
            return self._search


class _MasterView:
    """A `VectorView` of local rows. Mirrors are reported as isolated, so searches skip them."""

    def __init__(self, replicas: ReplicaTable) -> None:
        self.replicas, view = replicas, replicas.engine.view
        self.ids, self.widths, self.scorer = view.ids, view.widths, view.scorer
        self.trained_at, self.get_changed_rows = view.trained_at, view.get_changed_rows
        self.get_embeddings, self.get_context_vectors = (
            view.get_embeddings,
            view.get_context_vectors,
        )
        self.compute_dot_products = view.compute_dot_products

    def is_isolated(self, rows: np.ndarray) -> np.ndarray:
        return ~self.replicas.is_master(rows) | (
            self.replicas.partition.get_global_degrees(rows) == 0
        )


def _pack_bitmap(allowed: np.ndarray) -> np.ndarray:
    """Pack `allowed` into a bitmap. A trailing zero byte covers all rows that are added later."""
    return np.append(np.packbits(allowed, bitorder="little"), np.uint8(0))


def select_nearest_search(engine: BaseEngine) -> Callable[..., Any]:
    """Return the constructor of the nearest-neighbour search that suits `engine`."""
    return (
        partial(ShardedNearestSearch, engine.client)
        if isinstance(engine, ShardedEngine)
        else NearestNeighbourSearch
    )
