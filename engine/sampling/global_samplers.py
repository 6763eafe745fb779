"""The samplers of vertices from the whole graph, which the models share."""

from functools import cache, partial

import numpy as np

from ripplewalk.engine.graph.graph import Graph, GraphDelta
from ripplewalk.engine.graph.pagerank import PageRank
from ripplewalk.engine.graph.partition import GraphPartition
from ripplewalk.engine.sampling.weighted import WeightedSampler
from ripplewalk.engine.settings import EngineSettings

# The fractions of importance samples drawn by edge weight, and uniformly. The remainder is drawn by
# degree, so that skewed weights cannot leave part of the graph untrained.
WEIGHTED_FRACTION, UNIFORM_FRACTION = 0.8, 0.06


class GlobalSamplers:
    def __init__(self, partition: GraphPartition, settings: EngineSettings, capacity: int) -> None:
        graph = partition.graph
        self._graph, specs, degree = graph, settings.specs.values(), graph.get_degrees
        # Samplers are keyed by degree exponent. They ignore weights, so no edge can dominate.
        powers = {spec.negative_power for spec in specs}
        self.negatives = {
            power: WeightedSampler(capacity, partial(_compute_negative_masses, power, partition))
            for power in powers
        }
        # `uniform` weights a replica by its fraction of the vertex's edges, and `replicas` weights
        # all replicas equally. For a whole graph the functions are equal, so one sampler is shared.
        create_sampler = cache(partial(WeightedSampler, capacity))
        self.uniform = create_sampler(partition.get_edge_fractions)
        self.replicas = create_sampler(partition.get_replica_weight)
        needed = any(spec.draws_by_importance for spec in specs)
        self._importance = settings.line.importance if needed else None
        ranked = self._importance == "pagerank"
        self._pagerank = PageRank(graph.adjacency, capacity) if ranked else None
        by_links = (
            partial(_compute_pagerank_masses, self._pagerank, graph) if self._pagerank else degree
        )
        self._by_links = WeightedSampler(capacity, by_links)
        self._by_weight = WeightedSampler(capacity, graph.get_strengths)
        # While all weights are 1, the degree sampler is equivalent to the weight sampler.
        self._degree_is_weight = self._importance == "degree"
        self._last_row = 0

    def update_pagerank(self, rows: np.ndarray, delta: GraphDelta) -> None:
        """Pass every added or removed link to PageRank. `rows` are the changed endpoints."""
        if self._pagerank:
            self._by_links.update_masses(
                self._pagerank.update_ranks(np.unique(rows), delta.get_link_changes())
            )

    def update_rows(self, rows: np.ndarray) -> None:
        """Update the samplers for `rows`, which are distinct and have had edge changes."""
        for sampler in {self.uniform, self.replicas, *self.negatives.values()}:
            sampler.update_masses(rows)
        if self._importance == "degree":
            self._by_links.update_masses(rows)
            if self._degree_is_weight:
                self._last_row = rows.max(initial=self._last_row)
                if np.array_equal(self._graph.get_strengths(rows), self._graph.get_degrees(rows)):
                    return
                self._degree_is_weight, rows = False, np.arange(self._last_row + 1)
            self._by_weight.update_masses(rows)

    def draw_rows_by_importance(self, count: int, rng: np.ndarray) -> np.ndarray:
        """Draw vertices by their importance to LINE."""
        by_weight = self._by_links if self._degree_is_weight else self._by_weight
        weighted_rows = by_weight.draw_rows(int(count * WEIGHTED_FRACTION), rng)
        uniform_rows = self.uniform.draw_rows(int(count * UNIFORM_FRACTION), rng)
        remaining_rows = self._by_links.draw_rows(
            count - len(weighted_rows) - len(uniform_rows), rng
        )
        return np.concatenate((weighted_rows, remaining_rows, uniform_rows))


def _compute_negative_masses(
    power: float, partition: GraphPartition, rows: np.ndarray
) -> np.ndarray:
    return partition.get_global_degrees(rows) ** power * partition.get_edge_fractions(rows)


def _compute_pagerank_masses(pagerank: PageRank, graph: Graph, rows: np.ndarray) -> np.ndarray:
    return pagerank.get_ranks(rows) * (graph.get_degrees(rows) > 0)
