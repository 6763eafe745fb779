"""The in-process engine. It holds the whole graph and its vectors, or one shard's partition."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from ripplewalk.engine.events import REMOVE
from ripplewalk.engine.execution.base import BaseEngine, Changes, EngineStats
from ripplewalk.engine.graph.expiry import ExpiryIndex
from ripplewalk.engine.graph.graph import Graph, GraphDelta
from ripplewalk.engine.graph.partition import GraphPartition
from ripplewalk.engine.models.base import Model, ModelContext, TrainingState, load_model_class
from ripplewalk.engine.models.rows import initialise_rows
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.runtime.thread_pool import Job, ThreadPool
from ripplewalk.engine.sampling.global_samplers import GlobalSamplers
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.training.deferred import DeferredUpdates
from ripplewalk.engine.training.initial_backlog import Phase, infer_phase
from ripplewalk.engine.training.queue import WORK, TrainingQueue, create_work_items
from ripplewalk.engine.training.trainer import Trainer
from ripplewalk.engine.vectors.live import LiveView
from ripplewalk.engine.vectors.table import VectorTable

_MIN_ROWS_PER_JOB = 128  # rows are initialised in parallel because a page's first write is slow


class Engine(BaseEngine):
    graph: Graph

    def __init__(
        self,
        settings: EngineSettings,
        memory_limit: int,
        create_partition: Callable[[Graph], GraphPartition] = GraphPartition,
    ) -> None:
        self.table = table = VectorTable(settings, memory_limit)
        super().__init__(settings, table.dirty)
        self.row_bytes = table.row_bytes
        window = settings.graph.expire_after
        self.graph = Graph(settings.graph, table.capacity, memory_limit)
        self.partition = create_partition(self.graph)
        samplers = GlobalSamplers(self.partition, settings, table.capacity)
        context = ModelContext(settings, self.graph, self.partition, samplers, table)
        self.models = {name: load_model_class(s)(s, context) for name, s in settings.specs.items()}
        self.training_queue = TrainingQueue(table.trained_at)
        self.view = LiveView(
            settings,
            table.columns,
            table.dirty,
            self.ids,
            self.graph,
            self.training_queue.is_pending,
        )
        self.deferred = DeferredUpdates(context, self.models.values())
        self._expiry = ExpiryIndex(self.graph, self.ids, window) if window else None
        self._pool = ThreadPool(settings.threads)
        self.trainer = Trainer(context, list(self.models.values()), self.training_queue, self._pool)

    @property
    def pending_count(self) -> int:
        return self.training_queue.pending_count

    @property
    def phase(self) -> Phase:
        return self.trainer.initial_backlog.phase

    @property
    def sequence_number(self) -> int:
        return self.training_queue.sequence_number

    @property
    def trained_sequence_number(self) -> int:
        return self.training_queue.trained_sequence_number

    @property
    def stats(self) -> EngineStats:
        graph_stats = len(self.ids), self.graph.edge_count, self.graph.total_weight
        training_stats = self.trainer.walk_count, dict(self.trainer.loss)
        return EngineStats(
            *graph_stats, *training_stats, len(self.ids.free_rows), self.deferred.pending_bytes
        )

    def update_graph(self, added_rows: np.ndarray, columns: tuple[np.ndarray, ...]) -> GraphDelta:
        delta, *_ = self.reset_rows(added_rows, lambda _: self.graph.apply_events(*columns))
        self.deferred.add_rows(np.concatenate((delta.edges["src"], delta.edges["dst"])), delta)
        if self._expiry:
            self._expiry.record_changes(delta.edges)
        return delta

    def remove_expired_edges(self, now: float) -> GraphDelta | None:
        if not self._expiry or (edges := self._expiry.find_expired_edges(now)) is None:
            return None
        if not len(edges):
            return GraphDelta.allocate_delta(0, 0)
        nans, ops = np.full(len(edges), np.nan), np.full(len(edges), REMOVE, np.uint8)
        columns = edges["src"], edges["dst"], nans, nans, ops, edges["relation"]
        return self.update_graph(NO_ROWS, columns)

    def reset_recreated_rows(self, recreated_rows: np.ndarray) -> None:
        self.deferred.flush()  # a model may store other data, such as a tree node, in an erased row
        self.reset_rows(recreated_rows)

    def clear_rows(self, rows: list[int]) -> None:
        self.table.clear_rows(rows)

    def enqueue_work(self, work: np.ndarray) -> np.ndarray:
        return self.training_queue.enqueue_work(work)

    def get_pending_work_total(self) -> float:
        return self.training_queue.sum_pending_work()

    def train_round(self) -> None:
        self.deferred.flush()
        self.graph.prepare_draws(self.ids.row_count)
        self.trainer.train_round(len(self.ids), self.ids.row_count)

    def get_training_state(self) -> TrainingState:
        counts = np.array(
            [self.trainer.walk_count, self.trainer.round_count, self.ids.last_generation]
        )
        state = {"debts": self.training_queue.get_pending_work(), "counts": counts}
        state["phase"] = np.array(self.phase.value)
        for model in self.models.values():
            state |= model.get_training_state()
        return state

    def replay_changes(self, changes: Changes) -> None:
        """Replay stored edges and work, after the ids are loaded. Call `restore_state` next."""
        self.graph.replay_changes(changes.edges)
        self.training_queue.enqueue_work(changes.work)

    def restore_state(
        self, state: TrainingState, loaded: np.ndarray, columns: set[str], last_generation: int
    ) -> None:
        """Finish loading. `loaded` marks the rows that were read into the named columns of the
        table. Any other row or model is reinitialised and enqueued for a full refresh."""
        row_count = self.ids.row_count
        self.trainer.restore_counters(*map(int, state.get("counts", (0, 0))[:2]))
        present = self.restore_ids(last_generation)
        rows, stale_rows = np.flatnonzero(present), np.flatnonzero(present & ~loaded[:row_count])
        phase = infer_phase(state, self.table.trained_at[:row_count])
        # The previous run may have stopped during the warm start.
        stale_rows = rows if phase == Phase.NEW else stale_rows
        self.reset_rows(stale_rows)
        for name, model in self.models.items():
            if name not in columns:
                self.reset_rows(rows, only=model)
                stale_rows = rows
            model.restore_state(state)
        self.deferred.add_rows(rows, GraphDelta.allocate_delta(0, 0))
        self.deferred.flush()
        self.training_queue.enqueue_work(state.get("debts", np.empty(0, WORK)))
        self.training_queue.enqueue_work(
            create_work_items(stale_rows[self.graph.get_degrees(stale_rows) > 0], 1, 1)
        )
        self.trainer.initial_backlog.enter_phase(phase)
        if self._expiry:
            self._expiry.invalidate_all_blocks()
        self.dirty.advance_version()

    def close(self) -> None:
        self._pool.close()

    def reset_rows(self, rows: np.ndarray, *other_jobs: Job, only: Model | None = None) -> list:
        """Reinitialise `rows` in parallel with `other_jobs`, whose results are returned first."""
        chunks = self._pool.split_items(rows, _MIN_ROWS_PER_JOB) if len(rows) else []
        models = [only] if only else self.models.values()
        jobs = [
            partial(self._initialise_rows, model, chunk) for model in models for chunk in chunks
        ]
        results = self._pool.run_jobs(
            [*other_jobs, *jobs], single_threaded=len(rows) < _MIN_ROWS_PER_JOB
        )
        self.table.trained_at[rows] = 0
        self.dirty.mark_rows_dirty(rows)
        return results

    def _initialise_rows(self, model: Model, rows: np.ndarray, _thread: int) -> None:
        salt = np.uint64(zlib.crc32(f"{self.settings.seed} {model.spec.name}".encode()) << 32)
        seeds = self.ids.generations[rows].astype(np.uint64) + salt
        initialise_rows(model.parameters, rows, seeds, self.settings.dimensions)
