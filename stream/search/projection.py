"""A 2-D projection of a sample of the vertices that stays stable during training.

It is t-SNE (van der Maaten and Hinton, 2008), initialised from the previous layout. Each point has
a step size that decays with every layout update and increases when its vector changes.
"""

import threading
import time

import numpy as np

from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.engine.vectors.views import VectorView, is_candidate, is_trained

SAMPLE_SIZE = 700
NEIGHBOUR_COUNT = 12
# The number of sampled neighbours that determine the position of an unsampled vertex.
INTERPOLATION_NEIGHBOURS = 3
# The strength of the attraction to the origin, which prevents clusters from diverging.
CENTRING_STRENGTH = 0.01
GRADIENT_STEPS = 40  # gradient steps per layout update
STEP_DECAY, MIN_STEP_SIZE = (
    0.6,
    0.02,
)  # step size decay per update, and the size at which a point is fixed
LAYOUT_INTERVAL_SECONDS = 1.0  # minimum interval between layout updates, for any number of clients


class Projection:
    def __init__(self, vectors: VectorView, model: str) -> None:
        self._vectors, self._model = vectors, model
        self._rows = np.zeros(0, np.int32)
        self._generations = np.zeros(0, np.int64)
        self._unit_vectors = np.zeros((0, vectors.widths[model]), np.float32)
        self._positions = np.zeros((0, 2), np.float32)
        self._step_sizes = np.zeros(0, np.float32)
        self._updated_at = -np.inf
        self._lock = threading.Lock()

    def get_points(self) -> list[tuple[str, float, float]]:
        """Return (id, x, y) for each sampled vertex."""
        ids = self._vectors.ids
        with self._lock:
            if time.monotonic() - self._updated_at >= LAYOUT_INTERVAL_SECONDS:
                self._update_layout()
                self._updated_at = time.monotonic()
            vertex_ids = ids.vertex_ids[self._rows].tolist()
            valid = ids.generations[self._rows] == self._generations
            valid &= is_candidate(self._vectors, self._rows)
            return [
                (vertex_id, round(x, 3), round(y, 3))
                for vertex_id, (x, y), is_valid in zip(
                    vertex_ids, self._positions.tolist(), valid, strict=True
                )
                if is_valid and vertex_id is not None
            ]

    def interpolate_points(self, ids: list[str]) -> list[tuple[str, float, float]]:
        """Return (id, x, y) for unsampled `ids`, each positioned at its nearest sampled vertices.

        Unknown and untrained ids are omitted. The layout of the sample does not change.
        """
        with self._lock:
            unit_vectors, positions = self._unit_vectors, self._positions
        if not ids or not len(unit_vectors):
            return []
        rows = self._vectors.ids.get_rows(ids)
        known = np.flatnonzero(rows >= 0)
        known = known[is_trained(self._vectors, rows[known])]
        cosines = (
            l2_normalize(self._vectors.get_embeddings(self._model, rows[known])) @ unit_vectors.T
        )
        nearest = positions[np.argsort(-cosines)[:, :INTERPOLATION_NEIGHBOURS]]
        # The median stays within the majority's cluster; a mean could fall between two clusters.
        medians = np.median(nearest, axis=1).tolist()
        return [
            (ids[index], round(x, 3), round(y, 3))
            for index, (x, y) in zip(known, medians, strict=True)
        ]

    def _update_layout(self) -> None:
        rows, generations = self._select_sample()
        unit_vectors = l2_normalize(self._vectors.get_embeddings(self._model, rows))
        _, retained, previous = np.intersect1d(generations, self._generations, return_indices=True)
        step_sizes = np.ones(len(rows), np.float32)
        displacement = np.linalg.norm(unit_vectors[retained] - self._unit_vectors[previous], axis=1)
        step_sizes[retained] = np.minimum(STEP_DECAY * self._step_sizes[previous] + displacement, 1)
        cosines = unit_vectors @ unit_vectors.T
        positions = np.random.default_rng(0).normal(0, 0.1, (len(rows), 2)).astype(np.float32)
        if len(retained):
            # A new point is initialised next to the most similar point of the previous layout.
            positions += self._positions[previous][cosines[:, retained].argmax(1)]
            positions[retained] = self._positions[previous]
        if len(rows) > 1 and step_sizes.max() > MIN_STEP_SIZE:
            positions = _run_gradient_descent(
                positions, _compute_affinities(cosines), step_sizes * (step_sizes > MIN_STEP_SIZE)
            )
        self._rows, self._generations, self._unit_vectors = rows, generations, unit_vectors
        self._positions, self._step_sizes = positions, step_sizes

    def _select_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Select the candidates with the lowest hashes: a uniform sample that changes slowly."""
        row_count = self._vectors.ids.row_count
        generations = self._vectors.ids.generations[:row_count].copy()
        rows = np.flatnonzero(is_candidate(self._vectors, np.arange(row_count)))
        if len(rows) > SAMPLE_SIZE:
            hashes = generations[rows].astype(np.uint32) * np.uint32(0x9E3779B1)
            rows = np.sort(rows[np.argpartition(hashes, SAMPLE_SIZE)[:SAMPLE_SIZE]])
        return rows.astype(np.int32), generations[rows]


def _compute_affinities(cosines: np.ndarray) -> np.ndarray:
    """Return symmetric weights between nearest neighbours, normalised to sum to 1."""
    np.fill_diagonal(cosines, -np.inf)
    count = min(NEIGHBOUR_COUNT, len(cosines) // 2)
    weights = np.zeros_like(cosines)
    np.put_along_axis(weights, np.argpartition(-cosines, count - 1)[:, :count], 1, axis=1)
    weights = weights + weights.T
    return weights / weights.sum()


def _run_gradient_descent(
    positions: np.ndarray, affinities: np.ndarray, step_sizes: np.ndarray
) -> np.ndarray:
    rate = 0.5 * step_sizes[:, None] / affinities.sum(1, keepdims=True)
    velocity = np.zeros_like(positions)
    for _ in range(GRADIENT_STEPS):
        squared_norms = (positions**2).sum(1, keepdims=True)
        ones = np.ones_like(squared_norms)
        # One matrix product computes 1 + the squared distance of every pair.
        kernel = (
            np.hstack([-2 * positions, squared_norms + 1, ones])
            @ np.hstack([positions, ones, squared_norms]).T
        )
        np.reciprocal(kernel, out=kernel)
        np.fill_diagonal(kernel, 0)
        force = kernel * (-1 / kernel.sum())
        force += affinities
        force *= kernel
        sums = force @ np.hstack([positions, ones])
        gradient = sums[:, :2] - (sums[:, 2:] + CENTRING_STRENGTH / len(positions)) * positions
        velocity = 0.8 * velocity + rate * gradient
        positions = positions + velocity
    return positions
