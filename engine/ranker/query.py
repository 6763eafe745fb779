"""Scores candidates for one request. Used by the daemon, replicas, commands and monitors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from ripplewalk.engine.model_specs import SPECS
from ripplewalk.engine.ranker import features, network
from ripplewalk.engine.ranker.activity import DEGREE, RECENT_NEIGHBOUR_COUNT, Activity
from ripplewalk.engine.ranker.features import NO_SOURCE
from ripplewalk.engine.vectors.published import Vectors, l2_normalize
from ripplewalk.engine.vectors.views import VectorView

_CHUNK_ROWS = 2048
NO_ROWS = np.empty(0, np.int32)
# Returns the unit vectors of the given rows, with zeros for untrained rows.
VectorGetter = Callable[[np.ndarray], np.ndarray]


def select_ranking_model(models: Iterable[str]) -> str:
    """Return the name of the model whose vectors the ranker reads. The ranker compares unit
    vectors, so a model that scores links by cosine similarity is preferred."""
    model_names = [name for name in models if name in SPECS]
    return next((name for name in model_names if SPECS[name].scores_by_cosine), model_names[0])


def get_unit_vectors(view: VectorView | Vectors, rows: np.ndarray) -> np.ndarray:
    vectors = l2_normalize(view.get_embeddings(select_ranking_model(view.widths), rows))
    vectors[view.trained_at[rows] == 0] = 0
    return vectors


@dataclass
class RankerView:
    """The ranker state that queries read. Any thread may read it during training."""

    activity: Activity
    light: np.ndarray  # parameters of the LIGHT network
    full: np.ndarray | None = None  # parameters of the FULL network; None on a read replica
    mixing: np.ndarray | None = None

    def has_edges(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return a mask of the `rows` with nonzero degree; only those can be recommended."""
        return self.activity.records["counts"][rows, DEGREE] > 0


class Query:
    """Scores candidates for `source`. `recent` lists its latest interactions, newest first."""

    def __init__(
        self,
        ranker: RankerView,
        get_vectors: VectorGetter,
        source: int = NO_SOURCE,
        recent: np.ndarray = NO_ROWS,
    ) -> None:
        records = self._records = ranker.activity.records
        self._get_vectors, self.clock = get_vectors, float(ranker.activity.clock[0])
        if source != NO_SOURCE and not records["counts"][source, DEGREE]:
            source = NO_SOURCE
        neighbours = [] if source == NO_SOURCE else (records["partners"][source] - 1).tolist()
        rows = dict.fromkeys(row for row in (*recent.tolist(), *neighbours) if row >= 0)
        history = np.array(list(rows)[:RECENT_NEIGHBOUR_COUNT], np.int32)

        self._context = np.empty(features.CONTEXT_SIZE, np.float32)
        features.write_source_features(
            records, self.clock, int(source), len(history), self._context
        )
        path_ends = np.empty(features.MAX_PATHS, np.int32)
        self._path_weights = np.empty((features.MAX_PATHS, features.PATH_SUM_COUNT), np.float32)
        if source == NO_SOURCE or ranker.full is None or ranker.mixing is None:
            parameters, mixing, path_count = ranker.light, np.zeros((0, 0, 0), np.float32), 0
        else:
            parameters, mixing = ranker.full, ranker.mixing
            path_count = features.find_paths(records, history, path_ends, self._path_weights)
        self._parameters = parameters.copy()
        self.path_ends = path_ends[:path_count]

        vectors = get_vectors(history if source == NO_SOURCE else np.append(history, source))
        source_index = NO_SOURCE if source == NO_SOURCE else len(history)
        directions = np.empty((network.DIRECTION_COUNT, vectors.shape[1]), np.float32)
        network.compute_directions(
            vectors, source_index, np.arange(len(history), dtype=np.int32), directions
        )
        self.vector = np.empty(vectors.shape[1], np.float32)
        network.compute_query_vector(
            self._parameters, mixing, self._context, directions, self.vector
        )

    def score_rows(self, rows: np.ndarray, vectors: np.ndarray | None = None) -> np.ndarray:
        """Score `rows`. Pass their unit vectors as `vectors` if they are already loaded."""
        return self.compute_base_scores(rows) + self.compute_vector_scores(rows, vectors)

    def score_view_rows(self, view: VectorView, rows: np.ndarray) -> np.ndarray:
        """Score any number of `rows` of `view`, without copying their vectors."""
        chunks = np.array_split(rows, len(rows) // _CHUNK_ROWS + 1)
        scores = np.concatenate([self.compute_base_scores(chunk) for chunk in chunks])
        if self.vector.any():
            products = view.compute_dot_products(
                select_ranking_model(view.widths), rows, self.vector
            )
            scores += np.where(view.trained_at[rows] > 0, products, 0)
        return scores

    def compute_base_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return the vector-independent term of the score of each of `rows`."""
        rows = np.array(rows, np.int32)
        feature_rows = np.empty((len(rows), features.FEATURE_COUNT), np.float32)
        paths = self.path_ends, self._path_weights
        features.write_candidate_features(
            self._records, self.clock, self._context, *paths, rows, feature_rows
        )
        scores = np.empty(len(rows), np.float32)
        network.run_forward_pass(self._parameters, feature_rows, scores)
        return scores

    def compute_vector_scores(
        self, rows: np.ndarray, vectors: np.ndarray | None = None
    ) -> np.ndarray:
        if not self.vector.any():
            return np.zeros(len(rows), np.float32)
        # Unlike BLAS, einsum starts no threads that would compete with the training threads.
        return np.einsum(
            "ij,j->i", self._get_vectors(rows) if vectors is None else vectors, self.vector
        )
