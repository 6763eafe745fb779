"""Generate random walks as in the DeepWalk paper, without training."""

from collections.abc import Iterator

import numpy as np

from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.sampling.local import WalkParameters, draw_walks
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.evaluate.history import EVENT, History

_WALKS_PER_CHUNK = 1 << 16
_BYTES_PER_EVENT = 1024  # virtual memory reserved for the graph; only touched pages are resident


def generate_walks(
    history: History, walks_per_vertex: int, length: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield matrices of vertex indices, in `walks_per_vertex` shuffled passes over the vertices."""
    vertex_count = max(len(history.vertex_ids), 1)
    memory_limit = (1 << 28) + _BYTES_PER_EVENT * len(history)
    graph = Graph(GraphSettings(directed=history.directed), vertex_count, memory_limit)
    graph.apply_events(*(history.events[name] for name in EVENT.names or ()))
    connected_vertices = np.flatnonzero(graph.get_degrees(np.arange(vertex_count))).astype(np.int32)
    rng = np.random.default_rng(seed)
    rng_state = rng.integers(2**63, size=16, dtype=np.uint64)
    for _ in range(walks_per_vertex):
        starts = rng.permutation(connected_vertices)
        for chunk in np.split(starts, range(_WALKS_PER_CHUNK, len(starts), _WALKS_PER_CHUNK)):
            walks = np.empty((len(chunk), length), np.int32)
            draw_walks(graph.adjacency, chunk, WalkParameters(), rng_state, walks)
            yield walks
