"""The shard service that trains, and reports the replicas that changed or need a merge."""

import numpy as np

from ripplewalk.engine.cluster.messages import TrainingReport
from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.cluster.vector_batches import count_rows
from ripplewalk.engine.models.steps import SumStep
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.runtime.arrays import sort_unique_rows

_MAX_ITEMS_PER_THREAD = 32_768  # work items per request: about 0.1 s of training
# Replicas are merged once one has been in this many samples, because until then the master is
# biased towards its local edges. A backlog ends with a full merge, so its threshold is higher.
_LIVE_MERGE_SAMPLES, _BACKLOG_MERGE_SAMPLES = 50, 200
_SORT_COST = 8  # sorting one row number takes about as long as scanning this many rows


class ShardTrainer:
    def __init__(self, replicas: ReplicaTable) -> None:
        self._replicas, self._engine = replicas, replicas.engine
        self._engine.trainer.round_callback = self._record_round
        self._change_cursor = 0  # the argument of the next `get_changed_rows`
        self._reset_counters()

    def train_round(self) -> TrainingReport:
        """Train about one work item per replica, and report the replicas that need a merge."""
        engine, replicas = self._engine, self._replicas
        self._reset_counters()
        max_items = min(len(engine.ids) or 1, _MAX_ITEMS_PER_THREAD * engine.trainer.thread_count)
        pending_fraction = min(engine.pending_count / (len(engine.ids) or 1), 1)
        while engine.pending_count and self._item_count < max_items:
            engine.train_round()
        changed = self._collect_updated_rows()
        threshold = _LIVE_MERGE_SAMPLES + pending_fraction * (
            _BACKLOG_MERGE_SAMPLES - _LIVE_MERGE_SAMPLES
        )
        due_rows = np.concatenate(
            (changed[replicas.sample_counts[changed] >= threshold], *self._finished_rows)
        )
        is_replicated = (replicas.partition.get_edge_fractions(due_rows) < 1) | ~replicas.is_master(
            due_rows
        )
        return self._build_report(changed, due_rows[is_replicated])

    def advance_pass(self, global_sum: np.ndarray | None) -> TrainingReport:
        """Run the warm start or the final pass to its next barrier or its end. `global_sum` is the
        result of the previous barrier, if that was a `SumStep`."""
        engine, backlog = self._engine, self._engine.trainer.initial_backlog
        if isinstance(backlog.barrier, SumStep) and global_sum is not None:
            backlog.barrier.value = global_sum
        if engine.is_new:
            engine.train_round()
            while engine.is_new and not backlog.barrier:
                engine.train_round()
        else:
            engine.trainer.advance_final_pass(engine.ids.row_count)
        if isinstance(barrier := backlog.barrier, SumStep):
            return TrainingReport(partial_sum=barrier.value)
        return (
            TrainingReport(needs_means=True)
            if barrier
            else self._build_report(self._scan_changed_rows(), NO_ROWS)
        )

    def skip_changes(self) -> None:
        """Exclude the rows that have changed so far from the next report."""
        self._engine.dirty.advance_version()
        self._change_cursor = int(self._engine.dirty.current_version[0])

    def get_pending_work(self) -> np.ndarray:
        work = self._engine.training_queue.get_pending_work()
        work = work[self._engine.ids.generations[work["row"]] > 0]
        work["row"] = self._replicas.global_rows[work["row"]]
        return work

    def sum_pending_work(self) -> float:
        amounts = self._engine.training_queue.pending_amounts[: self._engine.ids.row_count]
        return float(amounts @ self._replicas.partition.get_edge_fractions(np.arange(len(amounts))))

    def _reset_counters(self) -> None:
        self._item_count = self._update_count = 0  # work items trained, and row updates
        self._finished_rows: list[np.ndarray] = []  # rows with no pending work left
        self._updated_rows: list[np.ndarray] = []  # valid only while `_has_few_updates` is true

    @property
    def _has_few_updates(self) -> bool:
        """Whether sorting the updated rows is cheaper than a full scan, as for a live edge."""
        return self._update_count * _SORT_COST < self._engine.ids.row_count

    def _record_round(self, trained_rows: np.ndarray, updated_rows: list[np.ndarray]) -> None:
        self._item_count += len(trained_rows)
        self._update_count += len(trained_rows) + sum(map(len, updated_rows))
        self._finished_rows.append(
            trained_rows[~self._engine.training_queue.is_pending(trained_rows)]
        )
        for rows in updated_rows:
            count_rows(self._replicas.sample_counts, rows)
        if self._has_few_updates:
            self._updated_rows.append(np.concatenate((trained_rows, *updated_rows)))

    def _collect_updated_rows(self) -> np.ndarray:
        if not self._has_few_updates:
            return self._scan_changed_rows()
        self.skip_changes()
        return sort_unique_rows(np.concatenate((NO_ROWS, *self._updated_rows)))

    def _scan_changed_rows(self) -> np.ndarray:
        self._engine.dirty.advance_version()
        changed, self._change_cursor = self._engine.view.get_changed_rows(self._change_cursor)
        return changed[self._engine.ids.generations[changed] > 0]

    def _build_report(self, changed: np.ndarray, due_rows: np.ndarray) -> TrainingReport:
        updated = np.concatenate((changed[self._replicas.is_master(changed)], due_rows))
        global_rows, trained_at = self._replicas.global_rows, self._engine.table.trained_at
        return TrainingReport(global_rows[due_rows], global_rows[updated], trained_at[updated] > 0)
