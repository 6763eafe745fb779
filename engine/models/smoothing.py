"""Rotates vectors towards their neighbours' mean, which removes much of the SGD noise.

A backlog ends with one pass over all vertices. In live training, each refresh also smooths a few
vertices sampled from the whole graph. Smoothing the refreshed vertices instead would oversmooth the
hubs, which are refreshed constantly.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.partition import GraphPartition
from ripplewalk.engine.models.propagation import (
    Flow,
    Neighbourhood,
    compute_neighbour_means,
    gather_vectors,
    rotate_rows_to_means,
    rotate_rows_to_neighbours,
)
from ripplewalk.engine.models.steps import MeanStep, Step, sum_array_across_shards
from ripplewalk.engine.sampling.global_samplers import GlobalSamplers
from ripplewalk.engine.vectors.table import ModelParameters

_LIVE_STRENGTH = 0.8  # live smoothing strength, before division by the square root of the degree
_LIVE_NEIGHBOURS = 32
# Raise the smoothing rate on large, sparse graphs, where it is cheap and converges slowly.
_BOOST_BELOW_DEGREE, _BOOST_ABOVE_VERTICES, _MAX_BOOST = 14, 8000, 2
_CENTROID_SAMPLE_SIZE = 256  # rows sampled to estimate the centroids
_ROWS_PER_CENTROID_UPDATE = 8192  # rows smoothed between centroid estimates


class SmoothingPlan(NamedTuple):
    """A model's smoothing parameters."""

    flows: tuple[Flow, ...]
    final_pass_strength: float  # the strength of the pass that ends a backlog
    rows_per_refresh: float  # vertices smoothed per full refresh, when the graph is idle
    live_only_flows: tuple[tuple[Flow, float], ...] = ()  # extra flows, with relative strengths


class Smoother:
    def __init__(
        self,
        weights: ModelParameters,
        plan: SmoothingPlan,
        neighbourhood: Neighbourhood,
        samplers: GlobalSamplers,
    ) -> None:
        self._weights, self._plan, self._samplers = weights, plan, samplers
        self._neighbourhood, self._live_neighbourhood = (
            neighbourhood,
            neighbourhood._replace(max_neighbours=_LIVE_NEIGHBOURS),
        )
        self._live_flows = [*((flow, 1.0) for flow in plan.flows), *plan.live_only_flows]
        self._centroids: list[np.ndarray] = []
        self._rows_until_update, self._rows_per_refresh, self._strength = 0, 0.0, _LIVE_STRENGTH

    def generate_final_pass(self, rng: np.ndarray) -> Iterator[Step]:
        for flow in self._plan.flows:
            local_centroids = self._estimate_centroids(self._neighbourhood, flow, rng)
            sums = yield from sum_array_across_shards(
                np.append(local_centroids, np.float32(local_centroids.any()))
            )
            yield self._create_smoothing_step(
                flow, sums[:-1].reshape(local_centroids.shape) / max(sums[-1], np.float32(1))
            )

    def prepare_round(
        self, partition: GraphPartition, local_vertex_count: int, rng: np.ndarray
    ) -> None:
        """Set the smoothing rate and strength. Call before each round that smooths."""
        vertex_count, edge_count = partition.get_global_size(local_vertex_count)
        sparsity = _BOOST_BELOW_DEGREE * vertex_count / (2 * edge_count)
        boost = min(sparsity, vertex_count / _BOOST_ABOVE_VERTICES)
        rate_factor, strength_factor = partition.get_smoothing_factors(local_vertex_count, sparsity)
        self._rows_per_refresh = (
            self._plan.rows_per_refresh * min(max(boost, 1), _MAX_BOOST) * rate_factor
        )
        self._strength = _LIVE_STRENGTH * strength_factor
        if self._rows_until_update <= 0:
            self._rows_until_update = min(vertex_count, _ROWS_PER_CENTROID_UPDATE)
            self._centroids = [
                self._estimate_centroids(self._live_neighbourhood, flow, rng)
                for flow, _ in self._live_flows
            ]

    def smooth_random_rows(self, refresh_count: float, rng: np.ndarray) -> np.ndarray:
        """Smooth a number of vertices proportional to `refresh_count`, and return their rows."""
        random_bits = int(rng[0]) >> 44  # 20 random bits
        rows = self._samplers.replicas.draw_rows(
            int(refresh_count * self._rows_per_refresh + random_bits / 2**20), rng
        )
        self._rows_until_update -= len(rows)
        for (flow, relative_strength), centroids in zip(
            self._live_flows, self._centroids, strict=True
        ):
            strength = self._strength * relative_strength
            rotate_rows_to_neighbours(
                self._live_neighbourhood,
                self._weights,
                rows,
                flow,
                centroids,
                strength,
                -0.5,
                random_bits,
            )
        return rows

    def _create_smoothing_step(self, flow: Flow, centroids: np.ndarray) -> MeanStep:
        neighbourhood, weights, strength = (
            self._neighbourhood,
            self._weights,
            self._plan.final_pass_strength,
        )
        return MeanStep(
            neighbourhood,
            weights,
            flow,
            lambda rows: rotate_rows_to_neighbours(
                neighbourhood, weights, rows, flow, centroids, strength, 0.0, 0
            ),
            lambda rows, neighbour_means: rotate_rows_to_means(
                weights, rows, flow.target, neighbour_means, centroids, strength
            ),
        )

    def _estimate_centroids(
        self, neighbourhood: Neighbourhood, flow: Flow, rng: np.ndarray
    ) -> np.ndarray:
        rows, weights = self._samplers.uniform.draw_rows(_CENTROID_SAMPLE_SIZE, rng), self._weights
        vectors_and_means = (
            gather_vectors(weights, rows, flow.target),
            compute_neighbour_means(neighbourhood, weights, rows, flow),
        )
        return np.sum(vectors_and_means, axis=1) / max(len(rows), 1)
