"""A shard's engine, and the mapping between its local rows and the coordinator's rows.

The engine has a local row for each replica. Requests and responses use the coordinator's rows, so
a shard never sees a vertex id. A replica outside the vertex's master shard is a mirror, and exists
only while it has a local edge.
"""

from typing import cast

import numpy as np

from ripplewalk.engine.cluster.placement import get_master_shards
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.graph.partition import ShardPartition
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.vectors.table import MAX_ROWS


class ReplicaTable:
    def __init__(self, shard_index: int, engine: Engine) -> None:
        self.shard_index, self.shard_count = shard_index, engine.settings.cluster.shards
        self.engine, self.partition = engine, cast(ShardPartition, engine.partition)
        self._local_rows = reserve_array(MAX_ROWS, np.int32)  # local row + 1, by coordinator row
        self.global_rows = reserve_array(engine.table.capacity, np.int32)  # indexed by local row
        self.sample_counts = reserve_array(
            engine.table.capacity, np.float32
        )  # per-replica counts since the last merge

    def get_local_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the local row for each coordinator row, or -1 if it has no replica here."""
        return np.where(rows >= 0, self._local_rows[rows], 0) - 1

    def is_master(self, local_rows: np.ndarray) -> np.ndarray:
        generations = self.engine.ids.generations[local_rows]
        return (generations > 0) & (
            get_master_shards(generations, self.shard_count) == self.shard_index
        )

    def add_replicas(self, rows: np.ndarray, generations: np.ndarray) -> np.ndarray:
        """Allocate and return a local row for each of the coordinator's `rows`."""
        local_rows = np.array(self.engine.ids.allocate_rows(len(rows)), np.int32)
        if len(rows):
            self.engine.ids.assign_rows(local_rows, generations, [None] * len(rows))
            self.global_rows[local_rows], self._local_rows[rows] = rows, local_rows + 1
        return local_rows

    def drop_replicas(self, rows: np.ndarray) -> None:
        """Clear and free the replicas of `rows`, which must have no local edges."""
        engine, local_rows = self.engine, self.get_local_rows(rows)
        if len(local_rows := local_rows[local_rows >= 0]):
            self._local_rows[self.global_rows[local_rows]] = 0
            engine.ids.assign_new_generations(local_rows.tolist(), [None] * len(local_rows))
            engine.graph.present[local_rows] = self.sample_counts[local_rows] = 0
            self.partition.set_global_degrees(local_rows, np.zeros_like(local_rows))
            engine.clear_rows(local_rows.tolist())
            engine.dirty.mark_rows_dirty(local_rows)
            engine.ids.free_rows += local_rows.tolist()

    def translate_edges(self, edges: np.ndarray) -> np.ndarray:
        """Convert the endpoints of `edges`, in place, from local rows to coordinator rows."""
        src, dst = self.global_rows[edges["src"]], self.global_rows[edges["dst"]]
        if not self.engine.graph.directed:
            src, dst = np.minimum(src, dst), np.maximum(src, dst)
        edges["src"], edges["dst"] = src, dst
        return edges
