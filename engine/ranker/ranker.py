"""Trains the ranker on a sample of new edges, each before it is added to the activity records."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ripplewalk.engine.ranker import network
from ripplewalk.engine.ranker.activity import create_activity, rebase_clock, record_links
from ripplewalk.engine.ranker.examples import (
    FIRST_CANDIDATE,
    Examples,
    collect_examples,
    fit_examples,
)
from ripplewalk.engine.ranker.network import AVERAGE, DIRECTION_COUNT, FULL, LIGHT
from ripplewalk.engine.ranker.ordering import EdgeReader, OrderCheck, iter_links_by_arrival
from ripplewalk.engine.ranker.query import RankerView, VectorGetter, select_ranking_model
from ripplewalk.engine.settings import EngineSettings

# Returns, for each pair of rows, whether an edge connects them in either direction.
LinkPredicate = Callable[[np.ndarray, np.ndarray], np.ndarray]

_EXAMPLE_BATCH_SIZE = 256
# No query sees a partly applied batch, so all examples of a live batch use the state before that
# batch. A backlog is split into segments of random length, up to this maximum.
_MAX_SEGMENT_LENGTH = 1024
# Parameters of the fraction of backlog edges sampled, which halves when the edge count doubles.
_BACKLOG_EDGES, _MIN_SAMPLE_FRACTION = 4096, 1 / 1024
# On a live stream every edge is sampled until the event count or batch size exceeds these limits.
_LIVE_EDGES, _SMALL_BATCH = 100_000, 128


class Ranker:
    def __init__(self, settings: EngineSettings, capacity: int) -> None:
        self.model, self._directed = select_ranking_model(settings.models), settings.graph.directed
        self.activity = create_activity(capacity)
        self._rng = np.random.default_rng(settings.seed)
        self._kernel_rng = self._rng.integers(2**63, size=1, dtype=np.uint64)
        self.parameters = network.initialize_parameters(self._rng)
        self.mixing = network.create_mixing_matrices(settings.dimensions)
        self.step_count = 0
        self.view = RankerView(self.activity, **self.get_networks(), mixing=self.mixing)
        self._examples = Examples.allocate_batch(_EXAMPLE_BATCH_SIZE)
        self.order: OrderCheck | None = OrderCheck()  # None after the first backlog ends
        self._is_enabled = True

    def get_networks(self) -> dict[str, np.ndarray]:
        """Return the averaged parameters that queries use, by network name."""
        return {"full": self.parameters[FULL, AVERAGE], "light": self.parameters[LIGHT, AVERAGE]}

    def disable_training(self) -> None:
        """Ignore all later links. For an engine that will serve no recommendations."""
        self._is_enabled, self.order = False, None

    def learn_links(
        self,
        links: np.ndarray,
        row_count: int,
        is_linked: LinkPredicate | None = None,
        get_vectors: VectorGetter | None = None,
    ) -> None:
        """Train on and record `links`, LINK records among `row_count` rows.
        The vectors must not have been trained on these links yet."""
        if not (self._is_enabled and (link_count := len(links))):
            return
        clock = self.activity.clock[0]
        sample_fraction = max(
            _BACKLOG_EDGES / (_BACKLOG_EDGES + clock + link_count / 2), _MIN_SAMPLE_FRACTION
        )
        if get_vectors:
            live_fraction = min(_LIVE_EDGES / (clock + 1), (_SMALL_BATCH / link_count) ** 1.5)
            sample_fraction = max(sample_fraction, live_fraction, 1 / link_count)
        self._train_on_sample(links, row_count, sample_fraction, is_linked, get_vectors)

    def replay_links(self, links: np.ndarray) -> None:
        """Add `links` to the activity records without training on them."""
        record_links(self.activity, np.array(links), 0, len(links))

    def observe_order(self, links: np.ndarray, times: np.ndarray) -> None:
        if self.order:
            self.order.observe_links(links, times)

    def end_backlog(
        self, edges: EdgeReader, edge_count: int, row_count: int, is_linked: LinkPredicate
    ) -> None:
        """Call before training vectors. The first call retrains the ranker from `edges` if the
        backlog was not in arrival order and is at least half of the graph's `edge_count` edges."""
        order, self.order = self.order, None
        if order and order.is_out_of_order(self.activity.records[:row_count], edge_count):
            self.retrain_from_edges(edges, edge_count, row_count, is_linked)

    def retrain_from_edges(
        self,
        edges: EdgeReader,
        edge_count: int,
        row_count: int,
        is_linked: LinkPredicate | None = None,
    ) -> None:
        """Reset the ranker and retrain it on `edges`, in their estimated arrival order."""
        clock, self.activity.clock[0] = self.activity.clock[0], 0
        self.activity.records[:row_count] = 0
        self.parameters[:], self.step_count = network.initialize_parameters(self._rng), 0
        for links in iter_links_by_arrival(edges, edge_count, row_count, self._directed):
            # Train only on the second half, which is closer to the graph that queries will see.
            early, late = np.split(links, [max(edge_count // 2 - int(self.activity.clock[0]), 0)])
            self.replay_links(early)
            self._train_on_sample(
                late,
                row_count,
                max(2 * _BACKLOG_EDGES / edge_count, _MIN_SAMPLE_FRACTION),
                is_linked,
            )
        # Keep the clock monotonic, so that log replay skips links that these records include.
        rebase_clock(self.activity, row_count, max(clock, self.activity.clock[0]))

    def _train_on_sample(
        self,
        links: np.ndarray,
        row_count: int,
        sample_fraction: float,
        is_linked: LinkPredicate | None,
        get_vectors: VectorGetter | None = None,
    ) -> None:
        link_count = len(links)
        sampled_indices = np.flatnonzero(self._rng.random(link_count, np.float32) < sample_fraction)
        chunk_boundaries = boundaries = np.array([0, link_count])
        if not get_vectors or link_count > _MAX_SEGMENT_LENGTH:
            chunk_boundaries = np.array(
                [0, *sampled_indices[_EXAMPLE_BATCH_SIZE::_EXAMPLE_BATCH_SIZE], link_count]
            )
            max_length = min(_MAX_SEGMENT_LENGTH, 1 + (self.activity.clock[0] + link_count) / 32)
            boundaries = np.cumsum(max_length ** self._rng.random(link_count // 16 + 1)).astype(
                np.int64
            )
            boundaries = np.union1d(boundaries[boundaries < link_count], chunk_boundaries)
        for start, stop in pairwise(chunk_boundaries):
            chunk_segments = boundaries[(start <= boundaries) & (boundaries <= stop)]
            chunk_samples = sampled_indices[np.searchsorted(sampled_indices, start) :][
                :_EXAMPLE_BATCH_SIZE
            ]
            rng, examples = self._kernel_rng, self._examples
            if example_count := collect_examples(
                self.activity, row_count, links, chunk_segments, chunk_samples, rng, examples
            ):
                self._fit_examples(example_count, is_linked, get_vectors)

    def _fit_examples(
        self, example_count: int, is_linked: LinkPredicate | None, get_vectors: VectorGetter | None
    ) -> None:
        rows, probabilities = (
            self._examples.rows[:example_count],
            self._examples.probabilities[:example_count],
        )
        if is_linked:  # neighbours are never recommended, so exclude them from the negatives
            negatives = rows[:, FIRST_CANDIDATE + 1 :]
            is_neighbour = is_linked(np.repeat(rows[:, 0], negatives.shape[1]), negatives.ravel())
            probabilities[:, 1:] *= ~is_neighbour.reshape(negatives.shape)
        if get_vectors:
            unique_rows, inverse = np.unique(rows, return_inverse=True)
            rows[:], vectors, mixing = (
                inverse.reshape(rows.shape),
                get_vectors(unique_rows),
                self.mixing,
            )
        else:
            rows[:], vectors, mixing = 0, np.zeros((1, 0), np.float32), self.mixing[:0]
        scratch = np.empty((DIRECTION_COUNT + 2, vectors.shape[1]), np.float32)
        fit_examples(
            self.parameters,
            mixing,
            self._examples,
            example_count,
            vectors,
            scratch,
            self._kernel_rng,
            self.step_count,
        )
        self.step_count += example_count
