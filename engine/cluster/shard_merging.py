"""The shard service that exchanges vectors between replicas (see engine/cluster/exchange.py).

`pack_mirrors`, `merge_mirrors` and `overwrite_mirrors` each take the output of the previous one.
Batches contain whole rows or, at a `MeanStep` barrier, only the data that the step uses.
"""

from collections.abc import Callable

import numpy as np

from ripplewalk.engine.cluster.placement import get_master_shards
from ripplewalk.engine.cluster.replicas import ReplicaTable
from ripplewalk.engine.cluster.vector_batches import (
    Side,
    VectorBatch,
    combine_means,
    compute_local_means,
    interpolate_vectors,
    list_sides,
    pack_vectors,
)
from ripplewalk.engine.models.steps import MeanStep
from ripplewalk.engine.runtime.arrays import sort_unique_rows


class ShardMerger:
    def __init__(self, replicas: ReplicaTable) -> None:
        self._replicas, self._engine = replicas, replicas.engine
        self.sent_bytes = 0

    def pack_mirrors(self, rows: np.ndarray) -> list[VectorBatch | None]:
        """Return the mirrors of `rows` as one batch per master shard."""
        replicas, local_rows = self._replicas, self._replicas.get_local_rows(rows)
        if not self._mean_step:
            local_rows = local_rows[replicas.sample_counts[local_rows] > 0]
        masters = get_master_shards(self._engine.ids.generations[local_rows], replicas.shard_count)
        return self._pack_outgoing_batch(
            self._pack_means if self._mean_step else self._pack_vectors,
            [local_rows[masters == shard] for shard in range(replicas.shard_count)],
        )

    def merge_mirrors(
        self, requested_rows: list[np.ndarray], *batches: VectorBatch | None
    ) -> list[VectorBatch | None]:
        """Average `batches` into the local masters, and return each shard's `requested_rows`."""
        engine, rows = self._engine, sort_unique_rows(np.concatenate(requested_rows))
        masters, sample_counts = self._replicas.get_local_rows(rows), self._replicas.sample_counts
        indexed_batches = [(np.searchsorted(rows, batch.rows), batch) for batch in batches if batch]
        if step := self._mean_step:
            indexed_batches.append((np.arange(len(rows)), self._pack_means(masters)))
            step.apply_means(masters, combine_means(step, len(rows), indexed_batches))
        else:
            # Replicas are weighted by sample count, so an untrained one does not dilute the rest.
            totals, sample_counts[masters] = sample_counts[masters], 0
            for indices, batch in indexed_batches:
                totals[indices] += batch.weights
                fractions = batch.weights / totals[indices]
                interpolate_vectors(engine.table, self._sides, masters[indices], batch, fractions)
                engine.dirty.mark_rows_dirty(masters[indices])
        engine.dirty.advance_version()  # notify the search index even if no training round follows
        return self.pack_masters(requested_rows)

    def pack_masters(self, requested_rows: list[np.ndarray]) -> list[VectorBatch | None]:
        """Return one batch per shard, with the masters of that shard's `requested_rows`."""
        local_rows = [self._replicas.get_local_rows(rows) for rows in requested_rows]
        return self._pack_outgoing_batch(self._pack_vectors, local_rows)

    def overwrite_mirrors(self, *batches: VectorBatch | None) -> None:
        for batch in filter(None, batches):
            local_rows = self._replicas.get_local_rows(batch.rows)
            interpolate_vectors(
                self._engine.table, self._sides, local_rows, batch, np.ones(len(local_rows))
            )
            self._replicas.sample_counts[local_rows] = 0

    @property
    def _mean_step(self) -> MeanStep | None:
        barrier = self._engine.trainer.initial_backlog.barrier
        return barrier if isinstance(barrier, MeanStep) else None

    @property
    def _sides(self) -> list[Side]:
        step = self._mean_step
        return [(step.weights, step.flow.target)] if step else list_sides(self._engine.table)

    def _pack_vectors(self, local_rows: np.ndarray) -> VectorBatch:
        replicas, arrays = self._replicas, pack_vectors(self._engine.table, self._sides, local_rows)
        return VectorBatch(
            replicas.global_rows[local_rows], replicas.sample_counts[local_rows], arrays
        )

    def _pack_means(self, local_rows: np.ndarray) -> VectorBatch:
        assert self._mean_step
        graph, means = self._engine.graph, compute_local_means(self._mean_step, local_rows)
        weights = np.column_stack((graph.get_degrees(local_rows), graph.get_strengths(local_rows)))
        return VectorBatch(self._replicas.global_rows[local_rows], weights, [means])

    def _pack_outgoing_batch(
        self, pack_rows: Callable[[np.ndarray], VectorBatch], rows_by_shard: list[np.ndarray]
    ) -> list[VectorBatch | None]:
        batches = [pack_rows(rows) if len(rows) else None for rows in rows_by_shard]
        self.sent_bytes += sum(batch.nbytes for batch in batches if batch)
        return batches
