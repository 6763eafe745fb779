"""The ranker and its baseline recommenders. Each scores every vertex."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, diags_array

from ripplewalk.engine.events import ADD
from ripplewalk.engine.ranker.query import Query
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.evaluate.embedding import Embedding
from ripplewalk.stream.evaluate.history import History

# Maps source vertices to a score matrix with one row per source and one column per vertex.
ScoreFunction = Callable[[np.ndarray], np.ndarray]

HALF_LIVES = (30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)  # measured in events
_RECENT_NEIGHBOUR_COUNT = 10
_SHORTLIST_SIZE = 8192


def build_recent_popularity_scorer(
    past: History, vertex_count: int, half_life: float
) -> ScoreFunction:
    """Score each vertex by the exponentially decayed count of events that target it."""
    targets = past.events["dst"][past.events["op"] == ADD]
    counts = np.bincount(targets, np.exp2(-np.arange(len(targets))[::-1] / half_life), vertex_count)
    return lambda src: np.tile(counts, (len(src), 1))


class NeighbourhoodRecommender:
    """Recommenders that count common neighbours, ignoring edge direction."""

    def __init__(self, past: History, vertex_count: int) -> None:
        adds = past.select_surviving_adds()
        first = np.sort(np.unique(adds.get_pair_keys(ordered=False), return_index=True)[1])
        src, dst = (adds.events[end][first] for end in ("src", "dst"))
        src, dst, first = src[src != dst], dst[src != dst], first[src != dst]
        endpoints = np.concatenate((src, dst)), np.concatenate((dst, src))
        self._arrivals = csr_array((np.tile(first + 1, 2), endpoints), (vertex_count, vertex_count))
        self._graph = (self._arrivals > 0).astype(np.float32)
        self._degree = np.diff(self._graph.indptr)

    def score_adamic_adar(self, src: np.ndarray) -> np.ndarray:
        """Sum 1 / log(degree) over the common neighbours of a source and a candidate."""
        weights = diags_array(1 / np.log(np.maximum(self._degree, 2), dtype=np.float32))
        return (self._graph[src] @ weights @ self._graph).toarray()

    def score_item_knn(self, src: np.ndarray) -> np.ndarray:
        """Sum the cosine similarities between a candidate's neighbour set and the neighbour sets
        of the source's last ten neighbours."""
        last = self._arrivals[src].astype(np.float64)
        for arrivals in np.split(last.data, last.indptr[1:-1]):
            arrivals[:] = arrivals >= np.sort(arrivals)[-_RECENT_NEIGHBOUR_COUNT:].min(
                initial=np.inf
            )
        last.eliminate_zeros()
        scale = 1 / np.sqrt(np.maximum(self._degree, 1))
        return (last @ diags_array(scale) @ self._graph @ self._graph).toarray() * scale


def build_ranker_scorer(embedding: Embedding, rows: np.ndarray) -> Callable[..., np.ndarray]:
    """Return the scoring function of /v1/recommend. `rows` maps vertices to embedding rows or -1.

    The function also takes the target vertices that must be scored for each source. On a large
    graph, other vertices are scored only if they are on a shortlist, as in the daemon.
    """
    assert embedding.ranking
    view, ranker_rows, trained = embedding.ranking
    vectors = l2_normalize(embedding.vectors) * trained[:, None]
    vertex_by_row = np.zeros(len(vectors), np.int64)
    vertex_by_row[rows[rows >= 0]] = np.flatnonzero(rows >= 0)

    def get_vectors(requested_rows: np.ndarray) -> np.ndarray:
        return vectors[np.searchsorted(ranker_rows, requested_rows)]

    popularity = Query(view, get_vectors).compute_base_scores(ranker_rows)

    def compute_scores(src: np.ndarray, *required_targets: np.ndarray) -> np.ndarray:
        queries = [Query(view, get_vectors, ranker_rows[row]) for row in rows[src]]
        dots = np.array([query.vector for query in queries]) @ vectors.T
        # Row -1 selects the extra last column.
        matrix = np.full((len(src), len(vectors) + 1), -np.inf, np.float32)
        for index, query in enumerate(queries):
            candidates = np.arange(len(vectors))
            if len(candidates) > _SHORTLIST_SIZE:
                top_rows = np.argpartition(dots[index] + popularity, -_SHORTLIST_SIZE)[
                    -_SHORTLIST_SIZE:
                ]
                path_rows = np.searchsorted(ranker_rows, query.path_ends)
                candidates = np.concatenate(
                    (top_rows, path_rows, [rows[targets[index]] for targets in required_targets])
                )
            matrix[index, candidates] = dots[index, candidates] + query.compute_base_scores(
                ranker_rows[candidates]
            )
        return matrix[:, rows]

    return compute_scores
