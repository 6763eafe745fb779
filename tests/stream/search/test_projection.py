import numpy as np
import pytest

from ripplewalk.stream.search import projection
from tests.stream.web.spaces import FakeVectorView

pytestmark = pytest.mark.fast


@pytest.fixture(autouse=True)
def disable_layout_cache(monkeypatch):
    monkeypatch.setattr(projection, "LAYOUT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(projection, "SAMPLE_SIZE", 300)


def compute_converged_layout(projector):
    for _ in range(10):
        points = projector.get_points()
    return {int(id.split(":")[1]): np.array(position) for id, *position in points}


def find_nearest_row(positions, row):
    others = [other for other in positions if other != row]
    return min(others, key=lambda other: np.linalg.norm(positions[other] - positions[row]))


def test_clusters_are_separated_and_stable_when_one_vertex_moves():
    vectors = FakeVectorView(2000, clusters=8)
    projector = projection.Projection(vectors, "m")
    before = compute_converged_layout(projector)
    assert len(before) == 300
    assert all(find_nearest_row(before, row) % 8 == row % 8 for row in list(before)[::5])
    assert projector.get_points() == projector.get_points()

    moved_row = next(row for row in before if row % 8 == 0)
    vectors.matrix += vectors.rng.normal(0, 0.02, vectors.matrix.shape)
    vectors.move_to_clusters([moved_row], [3])
    after = compute_converged_layout(projector)
    assert find_nearest_row(after, moved_row) % 8 == 3
    shifts = [np.linalg.norm(after[row] - before[row]) for row in before if row != moved_row]
    assert np.mean(shifts) < 0.02 * np.ptp(list(before.values()))


def test_sample_is_stable_under_growth_and_omits_erased_vertices():
    vectors = FakeVectorView(2000)
    projector = projection.Projection(vectors, "m")
    before = compute_converged_layout(projector)
    vectors.add_vertices(200)
    vectors.reassign_row(erased := next(iter(before)), None)
    after = compute_converged_layout(projector)
    assert erased not in after
    assert 250 < len(before.keys() & after.keys()) < 290


def test_tiny_graphs_have_finite_coordinates():
    vectors = FakeVectorView(0)
    projector = projection.Projection(vectors, "m")
    for count in range(6):
        positions = compute_converged_layout(projector)
        assert len(positions) == count
        assert np.isfinite(list(positions.values())).all()
        vectors.add_vertices(1)
