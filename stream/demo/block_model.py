"""Stochastic block model graphs, and the orders in which a graph can arrive as a stream."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Events

Order = Literal["shuffled", "arrival", "community"]
ORDERS: tuple[Order, ...] = get_args(Order)

_MAX_ROUNDS = 200
_MAX_EDGES_PER_ROUND = 1 << 23  # bounds the memory usage of a sampling round


@dataclass(frozen=True, slots=True)
class BlockGraph:
    """A simple graph in which vertex v has the id str(v) and the community labels[v]."""

    src: np.ndarray
    dst: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.src)

    def __getitem__(self, selection: slice | np.ndarray) -> BlockGraph:
        """Return the edges in `selection`, with the labels of all vertices."""
        return replace(self, src=self.src[selection], dst=self.dst[selection])

    def reorder_edges(self, order: Order, seed: int = 0) -> BlockGraph:
        return self[compute_stream_order(self.src, self.dst, self.labels, order, seed)]

    def get_vertex_ids(self, prefix: str = "") -> list[str]:
        """Return every vertex id, in the order of `labels`."""
        return _format_ids(np.arange(len(self.labels)), prefix)

    def to_events(self, prefix: str = "") -> Events:
        """Convert the edges to events. String ids use much memory, so slice a large graph first."""
        return Events.from_columns(_format_ids(self.src, prefix), _format_ids(self.dst, prefix))

    def write_tsv(self, edges: Path, labels: Path | None = None) -> None:
        """Write `src<TAB>dst` lines to `edges`, and `vertex<TAB>label` lines to `labels` if set."""
        _write_columns(edges, self.src, self.dst)
        if labels:
            _write_columns(labels, np.arange(len(self.labels)), self.labels)


def generate_block_model(
    vertex_count: int,
    edge_count: int,
    community_count: int = 4,
    *,
    mixing: float = 0.1,
    exponent: float | None = None,
    seed: int = 0,
) -> BlockGraph:
    """Sample exactly `edge_count` edges, in shuffled order. Each community is connected.

    `mixing` is the approximate fraction of inter-community edges. With an `exponent` above 2,
    degrees follow that power law, and the vertices with the lowest indices are the hubs.
    """
    if (
        community_count < 1
        or vertex_count < 2 * community_count
        or edge_count < vertex_count - community_count
    ):
        raise UsageError(
            "a block model needs at least two vertices per community and one edge per vertex"
        )
    if exponent is not None and exponent <= 2:
        raise UsageError(f"the degree exponent of a block model must be above 2, got {exponent}")
    rng = np.random.default_rng(seed)
    # Vertex v is member v // community_count of community v % community_count.
    labels = (np.arange(vertex_count) % community_count).astype(np.int32)
    sizes = np.bincount(labels)
    skew = 1.0 if exponent is None else (exponent - 1) / (exponent - 2)

    def sample_members(community: np.ndarray, member_counts: np.ndarray) -> np.ndarray:
        return (member_counts * rng.random(len(member_counts)) ** skew).astype(
            np.int64
        ) * community_count + community

    # A random spanning tree in each community guarantees that no vertex is isolated.
    child = np.arange(community_count, vertex_count)
    tree = sample_members(labels[child], child // community_count) * vertex_count + child
    pairs = np.sort(tree)
    crossing_count = (
        min(round(mixing * edge_count), edge_count - len(tree)) if community_count > 1 else 0
    )
    for target_count, is_crossing in ((edge_count - crossing_count, False), (edge_count, True)):
        for _ in range(_MAX_ROUNDS):
            count = min(target_count - len(pairs), _MAX_EDGES_PER_ROUND)
            if not count:
                break
            src_community = rng.integers(community_count, size=count)
            dst_community = (
                (src_community + rng.integers(1, community_count, count)) % community_count
                if is_crossing
                else src_community
            )
            a, b = (
                sample_members(src_community, sizes[src_community]),
                sample_members(dst_community, sizes[dst_community]),
            )
            sampled = (np.minimum(a, b) * vertex_count + np.maximum(a, b))[a != b]
            pairs = _merge_pairs(pairs, sampled)
        else:
            raise UsageError(
                f"cannot sample {edge_count:,} distinct edges among {vertex_count:,} vertices"
            )
    rng.shuffle(pairs)
    low, high = (end.astype(np.int32) for end in np.divmod(pairs, vertex_count))
    flip = rng.random(edge_count) < 0.5
    return BlockGraph(np.where(flip, high, low), np.where(flip, low, high), labels)


def compute_stream_order(
    src: np.ndarray, dst: np.ndarray, labels: np.ndarray, order: Order, seed: int = 0
) -> np.ndarray:
    """Return the permutation that sorts the edges into `order`. labels[v] is v's community.

    shuffled: every vertex gains edges throughout the stream.
    arrival: vertices join in random order, and each links to the vertices that joined earlier.
    community: like arrival, but one community at a time, which causes distribution drift.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(src))
    if order == "shuffled":
        return shuffled
    arrival_order = rng.permutation(len(labels))
    if order == "community":
        arrival_order = arrival_order[np.argsort(labels[arrival_order], kind="stable")]
    arrival_rank = np.argsort(arrival_order)
    # One sort of unique keys is several times faster than a stable argsort.
    keys = np.maximum(arrival_rank[src], arrival_rank[dst])[shuffled] * len(src) + np.arange(
        len(src)
    )
    return shuffled[np.sort(keys) % len(src)]


def _merge_pairs(pairs: np.ndarray, sampled: np.ndarray) -> np.ndarray:
    """Insert into the sorted `pairs` the elements of `sampled` that it does not contain."""
    sampled = np.sort(sampled)
    indices = np.searchsorted(pairs, sampled)
    is_new = (pairs[np.minimum(indices, len(pairs) - 1)] != sampled) & (
        np.diff(sampled, prepend=-1) != 0
    )
    return np.insert(pairs, indices[is_new], sampled[is_new])


def _format_ids(vertices: np.ndarray, prefix: str) -> list[str]:
    return [f"{prefix}{number}" for number in vertices.tolist()]


def _write_columns(path: Path, left: np.ndarray, right: np.ndarray) -> None:
    import pyarrow as pa
    from pyarrow import csv

    options = csv.WriteOptions(include_header=False, delimiter="\t")
    with pa.output_stream(path) as output:  # compresses by the file's suffix
        csv.write_csv(pa.table([left, right], ["left", "right"]), output, options)
