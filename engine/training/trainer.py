"""Executes the work in the training queue, in short rounds on all training threads."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from ripplewalk.engine.models.base import Model, ModelContext, WorkerState
from ripplewalk.engine.models.rows import update_training_timestamps
from ripplewalk.engine.runtime.thread_pool import ThreadPool
from ripplewalk.engine.training.initial_backlog import InitialBacklog, Phase
from ripplewalk.engine.training.queue import TrainingQueue

_QUANTUM = 1 / 40  # maximum fraction of a full refresh per work item
# Work items per thread and round. Long rounds improve each model's CPU cache locality. Between
# these bounds a round has one item per vertex, so that passes stay interleaved.
_MIN_ROUND_ITEMS, _MAX_ROUND_ITEMS = 1024, 8192
_MIN_PARALLEL_ITEMS, _MIN_CHUNK_ITEMS = 64, 256


class Trainer:
    def __init__(
        self, context: ModelContext, models: list[Model], queue: TrainingQueue, pool: ThreadPool
    ) -> None:
        self._context, self._models, self._queue, self._pool = context, models, queue, pool
        # Each generator is padded to a cache line, to avoid false sharing.
        self._rngs = np.zeros((pool.thread_count, 16), np.uint64)
        self._workers = [WorkerState(rng) for rng in self._rngs]
        self.initial_backlog = InitialBacklog(context, models, queue, pool)
        self.thread_count = pool.thread_count
        self.loss: dict[str, float] = {}
        # This callback receives each round's trained rows and a list of arrays of updated rows.
        self.round_callback: Callable[[np.ndarray, list[np.ndarray]], None] | None = None
        self._round_ended_at = 0.0
        self.restore_counters(0, 0)

    @property
    def walk_count(self) -> int:
        return sum(worker.walk_count for worker in self._workers)

    def restore_counters(self, walk_count: int, round_count: int) -> None:
        """Restore the counters, and reseed the generators so that no random sequence repeats."""
        seeds = np.random.SeedSequence([self._context.settings.seed, round_count])
        self._rngs[:, 0] = seeds.generate_state(len(self._rngs), np.uint64)
        self._workers[0].walk_count, self.round_count = walk_count, round_count

    def train_round(self, vertex_count: int, row_count: int) -> None:
        """Train one round. `row_count` includes free rows."""
        if self.initial_backlog.advance_warm_start(row_count):
            return
        idle_fraction = max(1 - self._queue.pending_count / max(vertex_count, 1), 0)
        items_per_thread = min(
            max(vertex_count // self._pool.thread_count, _MIN_ROUND_ITEMS), _MAX_ROUND_ITEMS
        )
        dequeued = self._queue.dequeue_work(items_per_thread * self._pool.thread_count, _QUANTUM)
        graph, partition = self._context.graph, self._context.partition
        work = dequeued[
            graph.get_degrees(dequeued["row"]) > 0
        ]  # the samplers require at least one edge
        work["amount"] *= partition.get_edge_fractions(work["row"])
        first_worker, should_smooth = (
            self._workers[0],
            len(work) > 0 and self.initial_backlog.phase == Phase.COMPLETE,
        )
        for model in self._models:
            model.prepare_round(work, first_worker.rng)
            if should_smooth:
                model.smoother.prepare_round(partition, vertex_count, first_worker.rng)
        # Consecutive jobs use different models, so threads rarely contend for cache lines.
        chunks = self._pool.split_items(work, _MIN_CHUNK_ITEMS)
        train = partial(self._train_model, idle_fraction, should_smooth)
        jobs = [partial(train, model, chunk) for chunk in chunks for model in self._models]
        self._pool.run_jobs(jobs, single_threaded=len(work) < _MIN_PARALLEL_ITEMS)
        self._queue.record_trained_items(len(dequeued))
        if self.initial_backlog.is_trained:
            first_worker.updated_rows += partition.run_global_pass(
                partial(self.advance_final_pass, row_count)
            )
        self._update_timestamps(work["row"], row_count)
        self.round_count += 1

    def advance_final_pass(self, row_count: int) -> np.ndarray:
        return self.initial_backlog.advance_final_pass(row_count, self._workers[0].rng)

    def _update_timestamps(self, trained_rows: np.ndarray, row_count: int) -> None:
        """Advance `trained_at` of every updated row. This runs after the round's last write, so a
        reader that saw a vector during the round sees a later timestamp afterwards."""
        now = self._round_ended_at = max(time.time(), self._round_ended_at + 1e-6)
        trained_at, dirty = self._context.table.trained_at, self._context.table.dirty
        trained_at[trained_rows] = now
        dirty.mark_rows_dirty(trained_rows)
        updated_rows = [rows.ravel() for worker in self._workers for rows in worker.updated_rows]
        if self.round_callback:
            self.round_callback(trained_rows, updated_rows)
        if (
            sum(map(len, updated_rows)) > row_count // 4
        ):  # a scan of all rows is cheaper in this case
            updated_rows = [
                np.flatnonzero(dirty.row_versions[:row_count] == dirty.current_version[0]).astype(
                    np.int32
                )
            ]
        for rows in updated_rows:
            update_training_timestamps(trained_at, rows, now)
        for worker in self._workers:
            worker.updated_rows.clear()

    def _train_model(
        self, idle_fraction: float, should_smooth: bool, model: Model, work: np.ndarray, thread: int
    ) -> None:
        worker = self._workers[thread]
        name, loss = model.spec.name, model.train_work_items(work, idle_fraction, worker)
        if should_smooth:
            refreshes = float(work["amount"].sum()) * idle_fraction
            worker.updated_rows.append(model.smoother.smooth_random_rows(refreshes, worker.rng))
        if math.isfinite(loss):
            self.loss[name] = 0.98 * self.loss.get(name, loss) + 0.02 * loss
