"""Handles the initial backlog: the edges that a new engine reads before its first training round.

If the graph is large enough, the models are warm-started. The graph then needs only a fraction of a
refresh, followed by a final smoothing pass. This happens once per state, because the warm start
fixes the coordinate system.
"""

import math
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial

import numpy as np

from ripplewalk.engine.models.base import Model, ModelContext, TrainingState
from ripplewalk.engine.models.steps import MeanStep, RowStep, Step, SumStep
from ripplewalk.engine.runtime.thread_pool import ThreadPool
from ripplewalk.engine.training.queue import TrainingQueue
from ripplewalk.engine.training.refresh_policy import WORK_AFTER_WARM_START

_MIN_ROWS_PER_DIMENSION = 4  # with fewer rows, the covariance estimate is too noisy for whitening
_SAMPLE_SIZE = 8192
_ENDPOINTS_PER_JOB = 1 << 19  # edge endpoints per job, which take tens of milliseconds

# A pass over the graph. It yields None after each short job, and yields each barrier step.
_Pass = Iterator[MeanStep | SumStep | None]


class Phase(IntEnum):
    """The phase of initial training, which is stored in the training state."""

    COMPLETE = 0
    NEW = 1  # nothing has been trained, and the warm start is not finished
    FINAL_PASS_PENDING = 2


def infer_phase(state: TrainingState, trained_at: np.ndarray) -> Phase:
    """Infer the phase. Format 1 stores none, and stored rows can be newer than `state`."""
    phase, round_count = Phase(int(state.get("phase", Phase.NEW))), state.get("counts", (0, 0))[1]
    return Phase.COMPLETE if phase == Phase.NEW and (round_count or trained_at.any()) else phase


class InitialBacklog:
    def __init__(
        self, context: ModelContext, models: list[Model], queue: TrainingQueue, pool: ThreadPool
    ) -> None:
        self._context, self._models, self._queue, self._pool = context, models, queue, pool
        self._steps: _Pass | None = None
        self.barrier: MeanStep | SumStep | None = None  # the step at which this shard is waiting
        self.enter_phase(Phase.NEW)

    @property
    def is_trained(self) -> bool:
        """Whether the backlog is trained, and only the final pass remains."""
        return (
            self.phase == Phase.FINAL_PASS_PENDING
            and self._queue.trained_sequence_number >= self._sequence_number
        )

    def enter_phase(self, phase: Phase) -> None:
        """Enter `phase`. All work that is currently pending counts as the initial backlog."""
        self.phase, self._sequence_number = phase, self._queue.sequence_number

    def advance_warm_start(self, row_count: int) -> bool:
        """Run one short warm start step over `row_count` rows. Return False if none remains."""
        if self.phase != Phase.NEW:
            return False
        self._steps = self._steps or self._run_warm_start(row_count)
        return self._advance_pass()

    def advance_final_pass(self, row_count: int, rng: np.ndarray) -> np.ndarray:
        """Run the final pass to its end or its next barrier. Return the rows that it updates."""
        rows = self._get_connected_rows(row_count)
        self._steps = self._steps if self.barrier else self._run_final_pass(rows, rng)
        while self._advance_pass() and not self.barrier:
            pass
        return rows

    def _advance_pass(self) -> bool:
        self.barrier = None
        for barrier in self._steps or ():
            self.barrier = barrier
            return True
        return False

    def _run_warm_start(self, row_count: int) -> _Pass:
        settings, partition, rows = (
            self._context.settings,
            self._context.partition,
            self._get_connected_rows(row_count),
        )
        totals = SumStep(
            np.array([partition.get_edge_fractions(rows).sum(), 2 * self._context.graph.edge_count])
        )
        yield from partition.get_barriers(totals)
        vertex_count, endpoint_count = totals.value
        if vertex_count < _MIN_ROWS_PER_DIMENSION * settings.dimensions:
            self.enter_phase(Phase.COMPLETE)
            # A shard yields here, because each of its training rounds must be followed by a merge.
            yield from partition.get_barriers(None)
            return
        rng = np.random.default_rng(settings.seed)
        sample = rng.choice(rows, min(len(rows), _SAMPLE_SIZE), replace=False)
        # Include master rows that have no local edges, because their vectors are published.
        rows = np.flatnonzero(partition.get_global_degrees(np.arange(row_count))).astype(np.int32)
        for model in self._models:
            yield from self._run_steps(
                model.run_warm_start(sample, endpoint_count / vertex_count), rows
            )
        self._context.table.dirty.mark_rows_dirty(rows)
        self._queue.cap_work(rows, WORK_AFTER_WARM_START)
        self.enter_phase(Phase.FINAL_PASS_PENDING)
        yield None  # the caller can store the vectors before any vertex is marked as trained

    def _run_final_pass(self, rows: np.ndarray, rng: np.ndarray) -> _Pass:
        for model in self._models:
            yield from self._run_steps(model.smoother.generate_final_pass(rng), rows)
        self.phase = Phase.COMPLETE

    def _run_steps(self, steps: Iterable[Step], rows: np.ndarray) -> _Pass:
        fully_local_rows = rows[self._context.partition.get_edge_fractions(rows) == 1]
        for step in steps:
            if isinstance(step, MeanStep):
                yield from self._apply_step(step.apply_local, fully_local_rows)
            if isinstance(step, MeanStep | SumStep):
                yield from self._context.partition.get_barriers(step)
            else:
                yield from self._apply_step(step, rows)

    def _apply_step(self, step: RowStep, rows: np.ndarray) -> _Pass:
        endpoint_count, thread_count = (
            max(2 * self._context.graph.edge_count, 1),
            self._pool.thread_count,
        )
        chunks = np.array_split(
            rows, math.ceil(endpoint_count / _ENDPOINTS_PER_JOB / thread_count) * thread_count
        )
        for start in range(0, len(chunks), thread_count):
            jobs = [
                partial(lambda rows, _: step(rows), chunk)
                for chunk in chunks[start:][:thread_count]
            ]
            self._pool.run_jobs(jobs)
            yield None

    def _get_connected_rows(self, row_count: int) -> np.ndarray:
        return np.flatnonzero(self._context.graph.get_degrees(np.arange(row_count))).astype(
            np.int32
        )
