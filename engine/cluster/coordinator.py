"""The coordinator: the engine for a graph that is partitioned across shards.

It holds the small global data: vertex ids, degrees and the ranker. The shards train in lock-step,
and after each round the replicas that have reached a sample threshold are merged.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.exchange import ExchangeStep, Mirrors, ReplicaExchange
from ripplewalk.engine.cluster.graph import ShardedGraph
from ripplewalk.engine.cluster.messages import PendingUpdates, TrainingReport
from ripplewalk.engine.cluster.placement import Placement
from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.cluster.shard_training import ShardTrainer
from ripplewalk.engine.cluster.transport import Request, Transport
from ripplewalk.engine.cluster.view import ShardedView
from ripplewalk.engine.events import ERASE, Events
from ripplewalk.engine.execution.base import ApplyResult, BaseEngine, Changes, EngineStats
from ripplewalk.engine.graph.graph import GraphDelta
from ripplewalk.engine.graph.ids import RowAssignment
from ripplewalk.engine.graph.relations import merge_relations
from ripplewalk.engine.models.base import TrainingState
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.runtime.arrays import reserve_array, sort_unique_rows
from ripplewalk.engine.runtime.half import HALF
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.training.initial_backlog import Phase
from ripplewalk.engine.vectors.dirty_rows import DirtyRows
from ripplewalk.engine.vectors.table import MAX_ROWS

COORDINATOR_ROW_BYTES = 150  # approximate coordinator memory per vertex, excluding its id


class ShardedEngine(BaseEngine):
    """The shards must be started or loaded before this engine is used."""

    graph: ShardedGraph
    view: ShardedView
    can_lose_training = True

    def __init__(self, settings: EngineSettings, memory_limit: int, transport: Transport) -> None:
        settings.require_shardable_settings()
        capacity = min(memory_limit // COORDINATOR_ROW_BYTES, MAX_ROWS)
        super().__init__(settings, DirtyRows(capacity))
        self.client = client = ShardClient(
            transport, Placement(self.ids.generations, settings.cluster.shards)
        )
        client.prepare_updates = self._add_global_state
        self.graph = ShardedGraph(client, settings.graph.directed)
        self.trained_at = reserve_array(capacity, np.float64)
        self.view = ShardedView(settings, self.trained_at, self.dirty, self.ids, self.graph, client)
        self.row_bytes = self.view.row_bytes
        self._exchange = ReplicaExchange(client)
        # Changes sent to the shards since the last commit. `mark_changes_committed` clears it.
        self.uncommitted_changes: list[Changes] = []
        self._sequence_number = 0
        self._backlog_sequence_number = (
            0  # the final pass starts once this sequence number is trained
        )
        self._exchange_plan: list[
            ExchangeStep
        ] = []  # the exchange of all mirrors, cached for one pass
        self._global_sum: np.ndarray | None = None  # the result of the current sum barrier

    @property
    def pending_count(self) -> int:
        """Estimated count of replicas with pending work, capped at the vertex count."""
        unsent_count = sum(
            len(work) for updates in self.client.pending_updates for _, work in updates.work
        )
        replica_count = unsent_count + sum(status.pending_count for status in self.client.statuses)
        return min(replica_count, len(self.ids) or 1)

    @property
    def phase(self) -> Phase:
        phases = {status.phase for status in self.client.statuses}
        return Phase.NEW if Phase.NEW in phases else max(phases)

    @property
    def sequence_number(self) -> int:
        return self._sequence_number

    @property
    def trained_sequence_number(self) -> int:
        unsent_numbers = [
            updates.work[0][0] - 1 for updates in self.client.pending_updates if updates.work
        ]
        trained_numbers = [
            status.trained_sequence_number
            for status in self.client.statuses
            if status.pending_count
        ]
        return min([self._sequence_number, *unsent_numbers, *trained_numbers])

    @property
    def stats(self) -> EngineStats:
        shard_stats = [status.stats for status in self.client.statuses]
        losses = {
            name: [s.loss[name] for s in shard_stats if name in s.loss] for name in self.view.specs
        }
        loss = {name: sum(values) / len(values) for name, values in losses.items() if values}
        graph_size = len(self.ids), self.graph.edge_count, self.graph.total_weight
        return EngineStats(
            *graph_size,
            sum(stats.walk_count for stats in shard_stats),
            loss,
            len(self.ids.free_rows),
            0,
        )

    def apply_events(self, events: Events, clock: np.ndarray | None = None) -> ApplyResult:
        """Apply `events` in segments, none of which references a vertex after erasing it. A vertex
        that is added again after an erase is new, and may get a different master shard."""
        starts = [0, *_find_references_after_erase(events)]
        if len(starts) == 1:
            return super().apply_events(events, clock)
        with self.view.lock, self.pin_rows():  # no segment may reuse a row that another reports
            segment_results = [
                super(ShardedEngine, self).apply_events(
                    events[start:stop], None if clock is None else clock[start:stop]
                )
                for start, stop in zip(starts, [*starts[1:], None], strict=True)
            ]
        self._free_retired_rows()
        columns = [(result.src, result.dst, result.is_created) for result in segment_results]
        src, dst, first_seen = map(np.concatenate, zip(*columns, strict=True))
        overflowed = np.concatenate(
            [
                result.overflowed + start
                for result, start in zip(segment_results, starts, strict=True)
            ]
        )
        changes, missing_count = (
            Changes.concatenate([result.changes for result in segment_results]),
            sum(result.missing_count for result in segment_results),
        )
        return ApplyResult(
            events, changes, src, dst, first_seen, overflowed, missing_count, self._sequence_number
        )

    def update_graph(self, new: np.ndarray, columns: tuple[np.ndarray, ...]) -> GraphDelta:
        self.dirty.mark_rows_dirty(new)
        delta = self.client.run_with_retry(partial(self.graph.apply_events, columns))
        self.uncommitted_changes.append(Changes(delta.edges))
        return delta

    def remove_expired_edges(self, now: float) -> GraphDelta | None:
        delta = self.client.run_with_retry(partial(self.graph.remove_expired_edges, now))
        if delta and len(delta.edges):
            self.uncommitted_changes.append(Changes(delta.edges))
        return delta

    def clear_rows(self, rows: list[int]) -> None:
        client, cleared_rows = self.client, np.array(rows, np.int32)
        client.run_with_retry(
            lambda: client.call_shards(
                {
                    shard: Request(ReplicaTable.drop_replicas, cleared_rows[has_replica])
                    for shard, has_replica in client.iter_replica_masks(cleared_rows)
                }
            )
        )
        for shard in client.shards:
            client.placement.set_replicas(cleared_rows, shard, has_replica=False)
        self.trained_at[cleared_rows] = 0

    def enqueue_work(self, work: np.ndarray) -> np.ndarray:
        # Before the first round, a vertex's first edge already enqueues the maximum amount.
        work = work[work["stale"] >= 1 if self.is_new else work["amount"] > 0]
        if len(work):
            self.uncommitted_changes.append(Changes(work=work))
        self.send_work(work)
        return work

    def send_work(self, work: np.ndarray) -> None:
        """Queue `work` for every replica, which trains in proportion to its edge fraction."""
        self._sequence_number += 1
        self._exchange_plan = []  # invalidate the plan: the graph changed or was reloaded
        for shard, has_replica in self.client.iter_replica_masks(work["row"]):
            self.client.pending_updates[shard].work.append(
                (self._sequence_number, work[has_replica])
            )

    def get_pending_work_total(self) -> float:
        # The result is never 0, because callers divide by it.
        return max(sum(self.client.call_all_shards(Request(ShardTrainer.sum_pending_work))), 1e-9)

    def train_round(self) -> None:
        self.client.run_with_retry(self._train_round)

    def get_training_state(self) -> TrainingState:
        pending_work = _select_max_work_per_row(
            np.concatenate(self.client.call_all_shards(Request(ShardTrainer.get_pending_work)))
        )
        rounds = max(status.round_count for status in self.client.statuses)
        counts = np.array([self.stats.walk_count, rounds, self.ids.last_generation])
        return {"debts": pending_work, "counts": counts, "phase": np.array(self.phase.value)}

    def run_with_retry[Result](self, job: Callable[[], Result]) -> Result:
        return self.client.run_with_retry(job)

    def get_error_messages(self) -> list[str]:
        return list(self.client.transport.get_shard_errors().values())

    def recover_shards(self) -> None:
        self.client.reload_shards_if_needed()

    def mark_changes_committed(self) -> None:
        self.uncommitted_changes.clear()

    def is_linked(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        return self.client.run_with_retry(partial(super().is_linked, src, dst))

    def get_unit_vectors(self, rows: np.ndarray) -> np.ndarray:
        return self.client.run_with_retry(partial(super().get_unit_vectors, rows))

    def reset_shard_state(self) -> None:
        """Reset the per-shard state before a load, which reports all replicas and degrees again."""
        client = self.client
        client.pending_updates = [PendingUpdates() for _ in client.shards]
        client.placement.loads[:] = client.placement.replica_masks[: self.ids.row_count] = 0
        self.graph.new_mirrors, self._global_sum = None, None
        self._backlog_sequence_number = self._sequence_number + 1

    def close(self) -> None:
        self.client.transport.close()

    def _add_global_state(self, updates: PendingUpdates) -> None:
        updates.relations, updates.global_size = (
            self.graph.relations,
            (len(self.ids), self.graph.edge_count),
        )

    def _intern_ids(
        self, vertex_ids: list[str], create_mask: np.ndarray
    ) -> tuple[np.ndarray, list[RowAssignment]]:
        """Intern the ids, and give each new vertex a generation that encodes its master shard."""
        rows, vertices = super()._intern_ids(vertex_ids, create_mask)
        if not vertices:
            return rows, vertices
        ids, new_rows, endpoints = self.ids, [row for row, _, _ in vertices], rows[create_mask]
        ids.generations[new_rows] = 0
        self.graph.place_edges(endpoints[::2], endpoints[1::2], ids.last_generation)
        generations = ids.generations[new_rows].tolist()
        ids.last_generation = max(generations)
        return rows, list(
            zip(new_rows, generations, (vertex_id for _, _, vertex_id in vertices), strict=True)
        )

    def _iter_edges(self) -> Iterator[np.ndarray]:
        for start in range(0, self.ids.row_count, step := 4096 * len(self.client.shards)):
            yield merge_relations(
                self.client.run_with_retry(
                    partial(self.graph.get_edges_in_range, start, start + step)
                )
            )

    def _train_round(self) -> None:
        client = self.client
        if self.is_new:
            self._advance_pass()
            self._backlog_sequence_number = self._sequence_number
            return
        self._fetch_new_mirrors()
        active_shards = [
            shard
            for shard in client.shards
            if client.statuses[shard].pending_count or client.pending_updates[shard].work
        ]
        responses = list(
            client.call_shards(
                dict.fromkeys(active_shards, Request(ShardTrainer.train_round))
            ).values()
        )
        due_rows = np.concatenate([NO_ROWS, *(response.rows_to_merge for response in responses)])
        mirrors = self._exchange.find_mirrors(sort_unique_rows(due_rows))
        self._exchange.merge_replicas(self._exchange.plan_steps(mirrors, self.row_bytes))
        self._publish_updates(responses)
        while (
            self.phase == Phase.FINAL_PASS_PENDING
            and self.trained_sequence_number >= self._backlog_sequence_number
        ):
            self._advance_pass()

    def _advance_pass(self) -> None:
        """Advance all shards by one step of the warm start or the final pass."""
        responses = list(
            self.client.call_shards(
                self.client.build_broadcast_requests(
                    Request(ShardTrainer.advance_pass, self._global_sum)
                )
            ).values()
        )
        partial_sums = [
            response.partial_sum for response in responses if response.partial_sum is not None
        ]
        self._global_sum = np.sum(partial_sums, axis=0) if partial_sums else None
        if responses[0].needs_means:
            mean_bytes = HALF.itemsize * self.settings.dimensions
            self._exchange_plan = self._exchange_plan or list(
                self._exchange.plan_steps(self._find_all_mirrors(), mean_bytes)
            )
            self._exchange.merge_replicas(self._exchange_plan)
        elif not partial_sums:  # the pass has finished
            self._exchange_plan = []
        self._publish_updates(responses)

    def _publish_updates(self, responses: list[TrainingReport]) -> None:
        now = time.time()
        for response in responses:
            trained = response.updated_rows[response.is_trained]
            self.trained_at[trained] = np.maximum(now, self.trained_at[trained] + 1e-6)
            self.dirty.mark_rows_dirty(response.updated_rows)

    def _fetch_new_mirrors(self) -> None:
        """Initialise each new mirror with the vectors of its master replica."""
        exchange = self._exchange
        if (new_mirrors := self.graph.new_mirrors) is None:
            mirrors = self._find_all_mirrors()
        else:
            rows, shards = np.concatenate([np.empty((0, 2), np.int32), *new_mirrors]).T
            mirrors = {
                shard: np.intersect1d(mirror_rows, rows[shards == shard])
                for shard, mirror_rows in exchange.find_mirrors(sort_unique_rows(rows)).items()
            }
        exchange.fetch_masters(exchange.plan_steps(mirrors, self.row_bytes))
        self.graph.new_mirrors = []

    def _find_all_mirrors(self) -> Mirrors:
        return self._exchange.find_mirrors(np.arange(self.ids.row_count, dtype=np.int32))


def _find_references_after_erase(events: Events) -> Iterator[int]:
    """Yield the index of each event that references a vertex erased since the previous yield."""
    is_erase, erased_ids = events.op == ERASE, set[str]()
    for index in range(int(is_erase.argmax()), len(events)) if is_erase.any() else ():
        if events.src[index] in erased_ids or events.dst[index] in erased_ids:
            erased_ids.clear()
            yield index
        if is_erase[index]:
            erased_ids.add(events.src[index])


def _select_max_work_per_row(work: np.ndarray) -> np.ndarray:
    work = work[np.lexsort((-work["amount"], work["row"]))]
    return work[np.diff(work["row"], prepend=-1) > 0]
