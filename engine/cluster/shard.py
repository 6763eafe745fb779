"""One shard: an `Engine` on a subset of the edges, and the services that operate on it.

The coordinator sends a `Request` for a method of a service, and the shard calls that method on its
own instance of the service.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ripplewalk.engine.cluster.messages import PendingUpdates, ShardDelta, ShardStatus
from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.cluster.shard_merging import ShardMerger
from ripplewalk.engine.cluster.shard_reads import ShardReader
from ripplewalk.engine.cluster.shard_training import ShardTrainer
from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.events import ERASE
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.graph.graph import GraphDelta
from ripplewalk.engine.graph.partition import ShardPartition
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.training.queue import create_work_items


class Shard:
    """`start_engine` creates or replaces the engine and its services. An extension is
    a service that outlives the engine: it is constructed from the shard, and has a `close`."""

    def __init__(
        self,
        *extension_types: Callable[[Shard], Any],
        create_engine: Callable[..., Engine] = Engine,
    ) -> None:
        self._create_engine = create_engine
        self.services: dict[Callable[..., Any], object] = {}  # the receiver of each method
        self._closeables = [extension_type(self) for extension_type in extension_types]
        self.register_services(self, *self._closeables)

    def register_services(self, *services: object) -> None:
        for service in services:
            self.services |= dict.fromkeys(filter(callable, vars(type(service)).values()), service)

    def start_engine(self, shard_index: int, settings: EngineSettings, memory_limit: int) -> None:
        self.close()
        create_partition = partial(ShardPartition, shard_count=settings.cluster.shards)
        self.engine = self._create_engine(settings, memory_limit, create_partition)
        self.replicas = replicas = ReplicaTable(shard_index, self.engine)
        self.trainer, self.reader = ShardTrainer(replicas), ShardReader(replicas)
        self._merger = ShardMerger(replicas)
        self.register_services(replicas, self.trainer, self.reader, self._merger)

    def close(self) -> None:
        for extension in self._closeables:
            extension.close()
        if hasattr(self, "engine"):
            self.engine.close()

    def execute_request[Result](self, request: Request[Result]) -> Result:
        return request.method(self.services[request.method], *request.args)

    def execute_after_updates[Result](
        self, updates: PendingUpdates, method: Callable[..., Result], *args: Any
    ) -> tuple[Result, ShardStatus]:
        """Apply `updates`, call a mutating method, and return its result and the shard's status."""
        engine = self.engine
        with engine.view.lock:
            self._apply_updates(updates)
        result = self.execute_request(Request(method, *args))
        progress = (
            engine.pending_count,
            engine.trained_sequence_number,
            engine.phase,
            engine.trainer.round_count,
        )
        return result, ShardStatus(engine.stats, *progress, self._merger.sent_bytes)

    def apply_events(self, columns: tuple[np.ndarray, ...], erased_rows: np.ndarray) -> ShardDelta:
        """Apply `columns` (the arguments of `Graph.apply_events`, without erases), then erase."""
        erase_values = erased_rows, erased_rows, 1, np.nan, ERASE, 0, -np.inf
        src, dst, weight, time, op, relation, clock = (
            np.concatenate((column, np.full(len(erased_rows), value, column.dtype)))
            for column, value in zip(columns, erase_values, strict=True)
        )
        with self.engine.view.lock:
            endpoints = map(self.replicas.get_local_rows, (src, dst))
            columns = *endpoints, weight, time, op, relation, clock
            delta = self.engine.update_graph(NO_ROWS, columns)
            return self._finish_change(delta._replace(results=delta.results[op != ERASE]))

    def remove_expired_edges(self, now: float) -> ShardDelta | None:
        with self.engine.view.lock:
            delta = self.engine.remove_expired_edges(now)
            return delta and self._finish_change(delta)

    def _apply_updates(self, updates: PendingUpdates) -> None:
        engine, replicas = self.engine, self.replicas
        engine.graph.relations = updates.relations
        replicas.partition.global_size = updates.global_size
        for rows, degrees in updates.degrees:
            local_rows = replicas.get_local_rows(rows)
            replicas.partition.set_global_degrees(local_rows, degrees)
            engine.deferred.add_rows(local_rows, GraphDelta.allocate_delta(0, 0))
        for sequence_number, work in updates.work:
            work = work.copy()
            work["row"] = replicas.get_local_rows(work["row"])
            # Local work also consumes sequence numbers, so the queue's counter may be ahead.
            engine.training_queue.sequence_number = sequence_number - 1
            engine.training_queue.trained_sequence_number = min(
                engine.training_queue.trained_sequence_number, sequence_number - 1
            )
            engine.enqueue_work(work)
        for rows, generations in updates.new_replicas:
            local_rows = replicas.add_replicas(rows, generations)
            engine.reset_rows(local_rows)
            # A new mirror of a vertex with pending work must train its fraction of that work.
            is_master = replicas.is_master(local_rows)
            pending_fraction = min((engine.pending_count + is_master.sum()) / len(engine.ids), 1)
            engine.enqueue_work(create_work_items(local_rows[~is_master], pending_fraction, 0))

    def _finish_change(self, delta: GraphDelta) -> ShardDelta:
        """Drop the mirrors that lost their last edge, and convert `delta` to coordinator rows."""
        replicas, endpoints = self.replicas, delta.get_removed_endpoints()
        is_unused = (self.engine.graph.get_degrees(endpoints) == 0) & ~replicas.is_master(endpoints)
        dropped_rows = replicas.global_rows[endpoints[is_unused]]
        edges = replicas.translate_edges(delta.edges.copy())
        replicas.drop_replicas(dropped_rows)
        return ShardDelta(delta.results, edges, delta.old_weights, delta.new_weights, dropped_rows)
