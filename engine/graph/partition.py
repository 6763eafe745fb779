"""The graph partition of one engine. It encapsulates all shard-specific training behaviour."""

from collections.abc import Callable

import numpy as np

from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.runtime.arrays import reserve_array

# A walk on one shard cannot follow the edges of another, so updates propagate more slowly. On a
# sparse graph, shards compensate by raising the smoothing rate and strength by these fractions.
_SHARD_RATE_INCREASE, _SHARD_STRENGTH_INCREASE = 0.5, 1


class GraphPartition:
    """The partition of an engine that holds the whole graph. Shards use `ShardPartition`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def get_global_degrees(self, rows: np.ndarray) -> np.ndarray:
        return self.graph.get_degrees(rows)

    def get_edge_fractions(self, rows: np.ndarray) -> np.ndarray:
        """Return the fraction of each row's edges that is local, or 0 for a row with no edge."""
        return self.graph.get_degrees(rows) / np.maximum(self.get_global_degrees(rows), 1)

    # The sampling weight that draws all rows with a local edge equally often.
    get_replica_weight = get_edge_fractions

    def get_global_size(self, local_vertex_count: int) -> tuple[int, int]:
        """Return the vertex count and the edge count of the whole graph."""
        return local_vertex_count, self.graph.edge_count

    def get_smoothing_factors(
        self, local_vertex_count: int, sparsity: float
    ) -> tuple[float, float]:
        """Return the multipliers of the live smoothing rate and strength."""
        return 1, 1

    def get_barriers[Step](self, step: Step) -> list[Step]:
        """Return `[step]` if a pass must wait at `step` for other partitions, else `[]`."""
        return []

    def run_global_pass[Result](self, run_pass: Callable[[], Result]) -> list[Result]:
        """Run a pass over the whole graph, unless a coordinator schedules such passes."""
        return [run_pass()]


class ShardPartition(GraphPartition):
    """A replica is trained and sampled in proportion to its fraction of the vertex's edges, so all
    replicas together get the training that the vertex would get in one engine."""

    def __init__(self, graph: Graph, shard_count: int) -> None:
        super().__init__(graph)
        self._shard_count = shard_count
        self.global_size = 0, 0  # vertex count and edge count, sent by the coordinator
        self._remote_degrees = reserve_array(len(graph.present), np.int32)  # edges on other shards

    def set_global_degrees(self, rows: np.ndarray, degrees: np.ndarray) -> None:
        self._remote_degrees[rows] = degrees - self.graph.get_degrees(rows)

    def get_global_degrees(self, rows: np.ndarray) -> np.ndarray:
        return self.graph.get_degrees(rows) + self._remote_degrees[rows]

    def get_replica_weight(self, rows: np.ndarray) -> np.ndarray:
        return self.graph.get_degrees(rows) > 0

    def get_global_size(self, local_vertex_count: int) -> tuple[int, int]:
        return self.global_size

    def get_smoothing_factors(
        self, local_vertex_count: int, sparsity: float
    ) -> tuple[float, float]:
        # Each replica is smoothed in full, so the rate scales with the mean replicas per vertex.
        replication_factor = local_vertex_count * self._shard_count / max(self.global_size[0], 1)
        excess_sparsity = min(max(sparsity - 1, 0), 1)
        return (
            replication_factor * (1 + _SHARD_RATE_INCREASE * excess_sparsity),
            1 + _SHARD_STRENGTH_INCREASE * excess_sparsity,
        )

    def get_barriers[Step](self, step: Step) -> list[Step]:
        return [step]

    def run_global_pass[Result](self, run_pass: Callable[[], Result]) -> list[Result]:
        return []
