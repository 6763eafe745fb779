"""Assigns vertices and edges to shards.

A new vertex gets the master shard of its first neighbour, unless that shard is overloaded. An edge
is stored on the master shard of its newer endpoint, and a shard has a replica of every endpoint of
its edges.

A vertex's generation encodes its age and its master shard: generations increase with each new
vertex, and `generation % shard_count` is the master shard. So a repeated or removed edge is located
without a search, and the store does not record the placement.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel

_MAX_IMBALANCE = 1.05  # a shard above this multiple of the mean load gets no new vertices


def get_master_shards(generations: np.ndarray, shard_count: int) -> np.ndarray:
    return generations % shard_count


def get_edge_shards(
    generations: np.ndarray, src: np.ndarray, dst: np.ndarray, shard_count: int
) -> np.ndarray:
    """Return the shard of each edge. `generations` is indexed by row."""
    return get_master_shards(np.maximum(generations[src], generations[dst]), shard_count)


class _Arrays(NamedTuple):
    generations: np.ndarray
    replica_masks: np.ndarray
    loads: np.ndarray


@inlined
def _choose_master(loads: np.ndarray, neighbour_generation: int) -> int:
    least_loaded, total_load = 0, 0
    for shard in range(len(loads)):
        total_load += loads[shard]
        least_loaded = shard if loads[shard] < loads[least_loaded] else least_loaded
    master = neighbour_generation % len(loads)
    has_capacity = loads[master] * len(loads) <= _MAX_IMBALANCE * total_load
    return master if neighbour_generation and has_capacity else least_loaded


@kernel
def _place_edges(
    arrays: _Arrays,
    src: np.ndarray,
    dst: np.ndarray,
    last_generation: int,
    new_replicas: np.ndarray,
) -> int:
    generations, replica_masks, loads = arrays
    shard_count, age, new_count = len(loads), last_generation // len(loads), 0
    for index in range(len(src)):
        for row, neighbour in ((src[index], dst[index]), (dst[index], src[index])):
            if not generations[row]:
                age += 1
                generations[row] = age * shard_count + _choose_master(loads, generations[neighbour])
        for row, neighbour in (
            (src[index], src[index]),
            (dst[index], dst[index]),
            (src[index], dst[index]),
            (dst[index], src[index]),
        ):
            shard = max(generations[row], generations[neighbour]) % shard_count
            if not replica_masks[row] >> shard & 1:
                replica_masks[row] |= 1 << shard
                loads[shard] += 1
                new_replicas[new_count, 0], new_replicas[new_count, 1] = row, shard
                new_count += 1
    return new_count


class Placement:
    """Writes the generations of new vertices into `generations`, where their entries are 0."""

    def __init__(self, generations: np.ndarray, shard_count: int) -> None:
        self.generations, self.shard_count = generations, shard_count
        # For each row, a bitmask of the shards that have a replica.
        self.replica_masks = reserve_array(
            max(len(generations), 1), np.min_scalar_type(-(1 << shard_count - 1))
        )
        self.loads = np.zeros(shard_count, np.int64)  # replica count per shard

    def add_edges(self, src: np.ndarray, dst: np.ndarray, last_generation: int) -> np.ndarray:
        """Place edges, and give new endpoints generations above `last_generation`. Return the
        replicas to create, as (row, shard) pairs. A self-loop places an isolated vertex."""
        new_replicas = np.empty((3 * len(src), 2), np.int32)
        arrays = _Arrays(self.generations, self.replica_masks, self.loads)
        endpoints = np.array(src, np.int32), np.array(dst, np.int32)
        return new_replicas[: _place_edges(arrays, *endpoints, last_generation, new_replicas)]

    def get_masters(self, rows: np.ndarray) -> np.ndarray:
        return get_master_shards(self.generations[rows], self.shard_count)

    def has_replica(self, rows: np.ndarray, shard: int) -> np.ndarray:
        return self.replica_masks[rows] >> shard & 1 > 0

    def set_replicas(self, rows: np.ndarray, shard: int, has_replica: bool) -> None:
        """Record that `shard` has loaded or dropped its replicas of the distinct `rows`."""
        rows = rows[self.has_replica(rows, shard) != has_replica]
        self.replica_masks[rows] ^= self.replica_masks.dtype.type(1) << shard
        self.loads[shard] += len(rows) if has_replica else -len(rows)
