"""The coordinator's client for its shards, including recovery from a shard failure."""

import logging
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ripplewalk.engine.cluster.messages import PendingUpdates, ShardStatus
from ripplewalk.engine.cluster.placement import Placement
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError, Transport

log = logging.getLogger(__name__)


class ShardClient:
    """`read_shards` is thread-safe. All other methods must be called on the engine's thread."""

    def __init__(self, transport: Transport, placement: Placement) -> None:
        self.transport, self.placement = transport, placement
        self.shards = range(placement.shard_count)
        self.pending_updates = [PendingUpdates() for _ in self.shards]
        self.statuses = [ShardStatus() for _ in self.shards]
        self.load_count = 0  # number of shard loads, including the initial load
        self._is_loading = False
        self.load_shards: Callable[[], None] = lambda: None  # reloads every shard's partition
        self.prepare_updates: Callable[[PendingUpdates], None] = lambda updates: (
            None
        )  # called immediately before pending updates are sent

    def build_broadcast_requests[Result](
        self, request: Request[Result]
    ) -> dict[int, Request[Result]]:
        return dict.fromkeys(self.shards, request)

    def iter_replica_masks(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each shard that has a replica of any of `rows`, with a mask of those rows."""
        replica_masks = self.placement.replica_masks[rows]
        for shard in self.shards:
            if (has_replica := replica_masks >> shard & 1 > 0).any():
                yield shard, has_replica

    def call_shards[Result](self, requests: Mapping[int, Request[Result]]) -> dict[int, Result]:
        """Execute mutating requests concurrently, each after its shard's pending updates."""
        handles = []
        for shard, request in requests.items():
            updates, self.pending_updates[shard] = self.pending_updates[shard], PendingUpdates()
            self.prepare_updates(updates)
            envelope = Request(Shard.execute_after_updates, updates, request.method, *request.args)
            handles.append(self.transport.submit_request(shard, envelope))
        results: dict[int, Result] = {}
        for shard, response in zip(requests, self.transport.gather_results(handles), strict=True):
            results[shard], self.statuses[shard] = response
        return results

    def call_all_shards[Result](self, request: Request[Result]) -> list[Result]:
        """Execute `request` on every shard, and retry if a shard is unavailable."""
        return list(
            self.run_with_retry(
                lambda: self.call_shards(self.build_broadcast_requests(request))
            ).values()
        )

    def read_shards[Result](self, requests: Mapping[int, Request[Result]]) -> list[Result]:
        transport = self.transport
        if self._is_loading:  # the placement is incomplete, so `requests` may omit a shard
            raise ShardUnavailableError(
                "; ".join(transport.get_shard_errors().values()) or "the shards are loading"
            )
        return transport.gather_results([transport.submit_read(*item) for item in requests.items()])

    def read_by_owner[Result](
        self, owners: np.ndarray, create_request: Callable[[np.ndarray], Request[Result]]
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Send each shard `create_request(indices)`, for the indices at which it is in `owners`.
        Yield each shard's indices and result."""
        indices = {shard: np.flatnonzero(owners == shard) for shard in self.shards}
        requests = {shard: create_request(group) for shard, group in indices.items() if len(group)}
        return zip((indices[shard] for shard in requests), self.read_shards(requests), strict=True)

    def run_with_retry[Result](self, job: Callable[[], Result]) -> Result:
        """Run `job`. If a shard is unavailable, reload all shards and run it again.

        A reload restores the graph to its state before `job`, so each change is applied once.
        """
        while True:
            try:
                return job()
            except ShardUnavailableError as error:
                log.warning("%s. Waiting for the shard, then reloading all shards", error)
                self.reload_shards(self.load_shards)

    def reload_shards_if_needed(self) -> None:
        """Reload if a shard has restarted. Call while idle, when no request would detect that."""
        if self.transport.is_reload_required():
            self.reload_shards(self.load_shards)

    def reload_shards[Result](self, load: Callable[[], Result]) -> Result:
        self._is_loading = True
        while True:
            try:
                self.transport.reconnect_shards()
                self.load_count += 1
                result = load()
                self.transport.mark_shards_loaded()
                self._is_loading = False
                return result
            except ShardUnavailableError as error:
                log.warning("%s. Waiting for the shard", error)
