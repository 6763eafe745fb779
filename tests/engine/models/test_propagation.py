"""Compares the warm start and smoothing kernels with NumPy reference implementations."""

import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.engine.models.propagation import (
    Flow,
    Neighbourhood,
    compute_neighbour_means,
    gather_vectors,
    rotate_rows_to_neighbours,
)
from ripplewalk.engine.sampling.local import EITHER, IN, OUT
from ripplewalk.engine.vectors.published import l2_normalize
from tests.support.engines import create_test_engine

pytestmark = pytest.mark.fast

ROWS = np.arange(60, dtype=np.int32)


def create_random_graph(directed):
    """Return a graph's weights as a matrix, its Adjacency, and random vectors for it."""
    rng = np.random.default_rng(0)
    matrix = np.triu(rng.uniform(1, 9, (60, 60)) * (rng.random((60, 60)) < 0.3), 1)
    engine = create_test_engine(models=["line2"], dimensions=20, graph={"directed": directed})
    vertex_ids = np.array([str(row) for row in ROWS], object)
    engine.apply_events(
        Events.from_columns(vertex_ids.tolist(), vertex_ids.tolist())
    )  # these events assign rows in vertex id order
    src, dst = np.nonzero(matrix)
    engine.apply_events(
        Events.from_columns(vertex_ids[src].tolist(), vertex_ids[dst].tolist(), matrix[src, dst])
    )
    engine.table.columns["line2"][:60, :, :20] = rng.normal(size=(60, 2, 20))
    return matrix, engine.graph.adjacency, engine.table.parameters["line2"]


@pytest.mark.parametrize(
    ("directed", "direction"), [(False, OUT), *((True, value) for value in (OUT, IN, EITHER))]
)
def test_neighbour_mean_uses_edge_weights_and_direction(directed, direction):
    matrix, graph, parameters = create_random_graph(directed)
    matrix = {OUT: matrix, IN: matrix.T, EITHER: matrix + matrix.T}[
        direction if directed else EITHER
    ]
    by_weight, uniform = (m / np.maximum(m.sum(1, keepdims=True), 1) for m in (matrix, matrix > 0))
    expected = (0.75 * by_weight + 0.25 * uniform) @ gather_vectors(parameters, ROWS, 1)
    actual = compute_neighbour_means(
        Neighbourhood(graph, 0.25), parameters, ROWS, Flow(1, 0, direction)
    )
    assert actual == pytest.approx(expected, abs=1e-5)


def test_rotation_about_centre_preserves_norm():
    _, graph, parameters = create_random_graph(directed=False)
    neighbourhood, flow = Neighbourhood(graph, 0.0), Flow(1, 0)
    old_vectors, mean = (
        gather_vectors(parameters, ROWS, 0),
        compute_neighbour_means(neighbourhood, parameters, ROWS, flow),
    )
    centres = np.stack((old_vectors.mean(0), mean.mean(0)))
    rotate_rows_to_neighbours(neighbourhood, parameters, ROWS, flow, centres, 0.5, 0.0, 0)
    centred = old_vectors - centres[0]
    rotated = l2_normalize(l2_normalize(centred) + 0.5 * l2_normalize(mean - centres[1]))
    expected = rotated * np.linalg.norm(centred, axis=1, keepdims=True) + centres[0]
    assert gather_vectors(parameters, ROWS, 0) == pytest.approx(expected, rel=1e-3, abs=1e-4)
