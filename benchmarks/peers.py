"""Peer systems. Each function takes edges and a seed, and returns vectors indexed by vertex and
the CPU seconds of training, excluding graph loading.

gensim, Cleora and ProNE need the environment that `make peers` creates.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

_DIMENSIONS = 128

TrainingResult = tuple[np.ndarray, float]


def train_cleora(edges: np.ndarray, seed: int) -> TrainingResult:
    """Train Cleora. Its input format has no edge weights."""
    import pycleora

    lines = map("{} {}".format, edges["src"].tolist(), edges["dst"].tolist())
    graph = pycleora.SparseMatrix.from_iterator(lines, "complex::reflexive::vertex")
    embeddings, seconds = measure_cpu_time(
        lambda: pycleora.embed(graph, _DIMENSIONS, 40, seed=seed, whiten=True)
    )
    vectors = np.zeros((_count_vertices(edges), _DIMENSIONS), np.float32)
    vectors[list(map(int, graph.entity_ids))] = embeddings
    return vectors, seconds


def train_prone(edges: np.ndarray, seed: int) -> TrainingResult:
    """Run the two steps of `ProNE.fit_transform` with its default parameters."""
    from nodevectors import ProNE

    matrix, model = _build_adjacency_matrix(edges), ProNE(_DIMENSIONS)
    np.random.seed(seed)  # ProNE's SVD draws from the global generator

    def compute_vectors() -> np.ndarray:
        initial_vectors = model.pre_factorization(matrix, _DIMENSIONS, model.exponent)
        return model.chebyshev_gaussian(
            matrix, initial_vectors, _DIMENSIONS, model.step, model.mu, model.theta
        )

    return measure_cpu_time(compute_vectors)


def train_fastrp(edges: np.ndarray, seed: int) -> TrainingResult:
    """Run FastRP (Chen et al. 2019) in SciPy, with Neo4j's default iteration weights."""
    from sklearn.preprocessing import normalize

    matrix, rng = _build_adjacency_matrix(edges), np.random.default_rng(seed)

    def compute_vectors() -> np.ndarray:
        draws = rng.integers(6, size=(matrix.shape[0], _DIMENSIONS), dtype=np.int8)
        vectors = np.array([-1, 1, 0, 0, 0, 0], np.float32)[draws]
        total = np.zeros_like(vectors)
        for weight in (0, 1, 1):
            vectors = normalize(matrix @ vectors, copy=False)
            total += weight * vectors
        return total

    return measure_cpu_time(compute_vectors)


def train_gensim(edges: np.ndarray, seed: int) -> TrainingResult:
    """Train DeepWalk with the paper's settings. Walk generation is not timed."""
    from benchmarks.retrain import PAPER_LENGTH, PAPER_WALKS, train_skip_gram
    from ripplewalk.stream.evaluate.history import History
    from ripplewalk.stream.evaluate.walks import generate_walks

    history = History(list(map(str, range(_count_vertices(edges)))), edges, directed=False)
    walks = np.concatenate(list(generate_walks(history, PAPER_WALKS, PAPER_LENGTH, seed)))
    return train_skip_gram(walks, len(history.vertex_ids))


PEERS = {
    "Cleora": train_cleora,
    "ProNE": train_prone,
    "FastRP": train_fastrp,
    "gensim": train_gensim,
}


def _count_vertices(edges: np.ndarray) -> int:
    return int(max(edges["src"].max(), edges["dst"].max())) + 1


def _build_adjacency_matrix(edges: np.ndarray) -> csr_matrix:
    shape = (_count_vertices(edges),) * 2
    matrix = csr_matrix((edges["weight"], (edges["src"], edges["dst"])), shape, np.float32)
    return matrix.maximum(matrix.T).tocsr()


def measure_cpu_time(function: Callable[[], Any]) -> tuple[Any, float]:
    """Call `function`, and return its result and the CPU seconds of the call."""
    start_time = time.process_time()
    result = function()
    return result, time.process_time() - start_time
