"""The coordinator's graph: it stores the degrees, and reads the edges from the shards."""

from collections.abc import Collection

import numpy as np

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.messages import ShardDelta
from ripplewalk.engine.cluster.placement import get_edge_shards
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.shard_reads import ShardReader
from ripplewalk.engine.cluster.transport import Request
from ripplewalk.engine.events import ADD, ERASE
from ripplewalk.engine.graph.graph import CHANGED, CREATED, EDGE, MISSING, GraphDelta
from ripplewalk.engine.graph.relations import Relations
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.engine.runtime.arrays import reserve_array, sort_unique_rows
from ripplewalk.engine.runtime.jit import kernel


@kernel
def _update_degrees(degrees: np.ndarray, strengths: np.ndarray, delta: GraphDelta) -> None:
    """Update `degrees` and `strengths`, and compute change fractions as a local graph does."""
    for index, edge in enumerate(delta.edges):
        old_weight, new_weight = delta.old_weights[index], delta.new_weights[index]
        weight_change = abs(new_weight - old_weight) if edge.src != edge.dst else 0.0
        delta.change_fractions[index] = 0
        if weight_change:
            delta.change_fractions[index, 2] = weight_change / max(new_weight, old_weight)
            for endpoint, row in enumerate((edge.src, edge.dst)):
                max_strength, degree = (
                    strengths[row] + max(new_weight - old_weight, 0.0),
                    degrees[row],
                )
                degrees[row] += int(new_weight > 0) - int(old_weight > 0)
                strengths[row] = (
                    max(strengths[row] + new_weight - old_weight, 0.0) if degrees[row] else 0.0
                )
                # Rounding can cancel the weight of light edges, so fall back to the degree.
                max_degree = max(degree, degrees[row])
                delta.change_fractions[index, endpoint] = (
                    weight_change / max_strength if max_strength > weight_change else 1 / max_degree
                )


class ShardedGraph:
    def __init__(self, client: ShardClient, directed: bool) -> None:
        self.directed, self.relations = directed, Relations()
        self._client, self._placement = client, client.placement
        capacity = len(client.placement.generations)
        self.present = reserve_array(capacity, np.bool_)
        self.degrees, self.strengths = (
            reserve_array(capacity, np.int32),
            reserve_array(capacity, np.float32),
        )
        # The replicas created since the last round, as (row, shard) pairs. None means all replicas.
        self.new_mirrors: list[np.ndarray] | None = None

    @property
    def edge_count(self) -> int:
        return sum(status.stats.edge_count for status in self._client.statuses)

    @property
    def total_weight(self) -> float:
        return sum(status.stats.total_weight for status in self._client.statuses)

    def get_degrees(self, rows: np.ndarray) -> np.ndarray:
        return self.degrees[rows].astype(np.int64)

    def place_edges(self, src: np.ndarray, dst: np.ndarray, last_generation: int) -> None:
        """Assign master shards to new vertices, and queue the replicas that the edges require."""
        new_replicas = self._placement.add_edges(src, dst, last_generation)
        for shard in self._client.shards:
            if len(rows := new_replicas[new_replicas[:, 1] == shard, 0]):
                self._client.pending_updates[shard].new_replicas.append(
                    (rows, self._placement.generations[rows])
                )
        if self.new_mirrors is not None and len(new_replicas):
            self.new_mirrors.append(
                new_replicas.copy()
            )  # copy the slice so that its larger base array can be freed

    def apply_events(self, columns: tuple[np.ndarray, ...]) -> GraphDelta:
        """Apply event columns on the shards. No event may reference a vertex after its erase."""
        src, dst, _, _, op, *_ = columns
        # All endpoints have masters. This queues any missing mirror, for example after a reload.
        self.place_edges(src[op == ADD], dst[op == ADD], 0)
        is_erase = (op == ERASE) & (src >= 0)
        owners = np.where(op == ERASE, -1, self._find_edge_shards(src, dst))
        event_indices = {shard: np.flatnonzero(owners == shard) for shard in self._client.shards}
        erased_rows = {
            shard: src[is_erase][has_replica]
            for shard, has_replica in self._client.iter_replica_masks(src[is_erase])
        }
        requests = {
            shard: Request(
                Shard.apply_events,
                tuple(column[indices] for column in columns),
                erased_rows.get(shard, NO_ROWS),
            )
            for shard, indices in event_indices.items()
            if len(indices) or shard in erased_rows
        }
        responses = self._client.call_shards(requests)
        results = np.where(is_erase, CHANGED, MISSING).astype(np.uint8)
        order: list[np.ndarray] = [NO_ROWS]
        for shard, response in responses.items():
            results[event_indices[shard]] = response.results
            applied_indices = event_indices[shard][
                response.results <= CREATED
            ]  # one edge change per event
            order += applied_indices, np.full(len(response.edges) - len(applied_indices), len(op))
        self.present[src[op == ADD]] = self.present[dst[op == ADD]] = True
        self.present[src[is_erase]] = False
        return self._merge_deltas(
            results, responses, np.argsort(np.concatenate(order), kind="stable")
        )

    def remove_expired_edges(self, now: float) -> GraphDelta | None:
        results = self._client.call_shards(
            self._client.build_broadcast_requests(Request(Shard.remove_expired_edges, now))
        )
        if not (responses := {shard: response for shard, response in results.items() if response}):
            return None
        return self._merge_deltas(np.empty(0, np.uint8), responses, slice(None))

    def get_weights(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        src, dst = np.asarray(src, np.int32), np.asarray(dst, np.int32)
        weights = np.zeros(len(src))
        for shard_indices, shard_weights in self._client.read_by_owner(
            self._find_edge_shards(src, dst),
            lambda indices: Request(ShardReader.get_weights, src[indices], dst[indices]),
        ):
            weights[shard_indices] = shard_weights
        return weights

    def get_neighbours(self, row: int, relations: Collection[str] | None = None) -> np.ndarray:
        self.relations.get_relation_mask(relations or ())  # raises for an unknown relation name
        requests = {
            shard: Request(ShardReader.get_neighbours, row, relations)
            for shard, _ in self._client.iter_replica_masks(np.array([row]))
        }
        return np.concatenate([NO_ROWS, *self._client.read_shards(requests)])

    def get_edges_in_range(self, start: int, stop: int) -> np.ndarray:
        rows = np.arange(start, min(stop, len(self.present)), dtype=np.int32)
        requests = {
            shard: Request(ShardReader.get_edges, rows[has_replica])
            for shard, has_replica in self._client.iter_replica_masks(rows)
        }
        return np.concatenate([np.empty(0, EDGE), *self._client.read_shards(requests)])

    def _find_edge_shards(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Return the shard that would store each (src, dst) edge, or -1 if it cannot exist."""
        placement = self._placement
        owners = get_edge_shards(placement.generations, src, dst, placement.shard_count)
        common_shards = placement.replica_masks[src] & placement.replica_masks[dst]
        return np.where((src >= 0) & (dst >= 0) & (common_shards >> owners & 1 > 0), owners, -1)

    def _merge_deltas(
        self, results: np.ndarray, responses: dict[int, ShardDelta], order: np.ndarray | slice
    ) -> GraphDelta:
        """Merge the shards' changes in `order`, and queue new degrees for endpoint replicas."""
        delta = GraphDelta.allocate_delta(
            0, sum(len(response.edges) for response in responses.values())
        )
        shard_arrays = [(item.edges, item.before, item.after) for item in responses.values()]
        for target, *arrays in zip(
            (delta.edges, delta.old_weights, delta.new_weights), *shard_arrays, strict=True
        ):
            target[:] = np.concatenate([target[:0], *arrays])[order]
        _update_degrees(self.degrees, self.strengths, delta)
        for shard, response in responses.items():
            self._placement.set_replicas(response.dropped_rows, shard, has_replica=False)
        endpoints = sort_unique_rows(delta.get_link_changes()[:, :2])
        for shard, has_replica in self._client.iter_replica_masks(endpoints):
            self._client.pending_updates[shard].degrees.append(
                (endpoints[has_replica], self.degrees[endpoints[has_replica]])
            )
        return delta._replace(results=results)
