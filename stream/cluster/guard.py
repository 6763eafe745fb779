"""The memory guard of a sharded engine. The limit applies to the coordinator and to each shard."""

import time

import numpy as np

from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.placement import get_edge_shards
from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.events import ADD, Events
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.stream.cluster.shard import MemoryUsage, ShardProcess
from ripplewalk.stream.support.memory_guard import (
    EVENT_BYTES,
    POLL_INTERVAL_SECONDS,
    VERTEX_BYTES,
    MemoryGuard,
    compute_reserve_bytes,
    format_limit_error,
)


class ClusterMemoryGuard(MemoryGuard):
    def __init__(self, limit: int, engine: ShardedEngine) -> None:
        super().__init__(limit, engine)
        self._client, self._row_bytes = (
            engine.client,
            VERTEX_BYTES,
        )  # the coordinator has no vectors
        self._replica_bytes = VERTEX_BYTES + engine.row_bytes
        self._shard_usages: list[MemoryUsage] = []
        self._shard_headroom = np.zeros(len(engine.client.shards), np.int64)
        self._next_poll_at = 0.0

    def _try_reserve_memory(self, events: Events) -> str | None:
        return super()._try_reserve_memory(events) or self._check_shard_limits(events)

    def _check_shard_limits(self, events: Events) -> str | None:
        client = self._client
        max_bytes = len(events) * (EVENT_BYTES + 2 * self._replica_bytes)
        if max_bytes > self._shard_headroom.min() or time.monotonic() >= self._next_poll_at:
            self._shard_usages = client.call_all_shards(Request(ShardProcess.get_memory_usage))
            self._shard_headroom[:] = [memory.headroom for memory in self._shard_usages]
            self._next_poll_at = time.monotonic() + POLL_INTERVAL_SECONDS
        for shard in np.flatnonzero(max_bytes > self._shard_headroom).tolist():
            memory, free_row_count = (
                self._shard_usages[shard],
                client.statuses[shard].stats.free_row_count,
            )
            edge_count, replica_count = self._estimate_max_growth(events, shard)
            required_bytes = (
                edge_count * EVENT_BYTES
                + max(replica_count - free_row_count, 0) * self._replica_bytes
            )
            is_reusing_rows = (
                free_row_count and replica_count <= free_row_count
            )  # reused rows may use half of the reserve
            if required_bytes > memory.headroom + (
                compute_reserve_bytes(memory.limit) // 2 if is_reusing_rows else 0
            ):
                return format_limit_error(
                    f"the memory limit of shard {shard}", *memory, required_bytes
                )
        self._shard_headroom -= max_bytes
        return None

    def _estimate_max_growth(self, events: Events, shard: int) -> tuple[int, int]:
        """Return upper bounds on the edges and replicas that `events` add to `shard`. An edge with
        a new endpoint may be placed on any shard."""
        placement, ids = self._client.placement, self._engine.view.ids
        adds = events[events.op == ADD]
        src, dst = ids.get_rows(adds.src), ids.get_rows(adds.dst)
        owners = get_edge_shards(placement.generations, src, dst, placement.shard_count)
        may_be_local = (src < 0) | (dst < 0) | (owners == shard)
        rows = np.concatenate((src[may_be_local], dst[may_be_local]))
        new_ids = {
            vertex_id
            for vertex_id, row in zip([*adds.src, *adds.dst], [*src, *dst], strict=True)
            if row < 0
        }
        needs_mirror = ~placement.has_replica(np.unique(rows[rows >= 0]), shard)
        return int(may_be_local.sum()), len(new_ids) + int(needs_mirror.sum())


def create_memory_guard(limit: int, engine: BaseEngine) -> MemoryGuard:
    if isinstance(engine, ShardedEngine):
        return ClusterMemoryGuard(limit, engine)
    return MemoryGuard(limit, engine)
