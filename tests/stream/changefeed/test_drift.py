import numpy as np
import pytest

from ripplewalk.stream.changefeed.drift import VectorDriftDetector
from tests.support.feeds import compute_cosine_distances

pytestmark = pytest.mark.fast


@pytest.mark.parametrize("distance", [0, 1e-5, 1e-3, 0.01, 0.3])
@pytest.mark.parametrize("width", [2, 128])
def test_drift_beyond_distance_is_always_detected(distance, width):
    rng, rows, detector = (
        np.random.default_rng(0),
        np.arange(300),
        VectorDriftDetector(300, distance),
    )
    # Heavy tails and extreme scales are the worst case for int8 quantization.
    current = (rng.standard_t(2, (300, width)) * 10.0 ** rng.integers(-8, 8, (300, 1))).astype("f4")
    published, publish_count = current.copy(), 0
    for _ in range(100):
        step_size = np.linalg.norm(current, axis=1, keepdims=True) * np.sqrt(
            max(distance, 1e-9) / width
        )
        current += 0.3 * step_size * rng.normal(size=current.shape).astype("f4")
        moved = detector.detect_drift(rows, [current])
        detector.mark_rows_published(rows[moved], [current[moved]])
        published[moved], publish_count = current[moved], publish_count + moved.sum()
        assert compute_cosine_distances(published, current).max() <= distance + 1e-12
    if distance >= 0.01:
        assert publish_count < 0.08 * 300 * 100


def test_drift_of_any_model_vector_is_detected():
    rows, detector, ones = np.arange(3), VectorDriftDetector(3, 0.01), np.ones((3, 4), "f4")
    detector.mark_rows_published(rows, [ones, ones])
    detector.mark_rows_unpublished(rows[2:])
    assert detector.detect_drift(rows, [ones, ones * [[1.1], [-1], [1]]]).tolist() == [
        False,
        True,
        True,
    ]


def test_norm_change_is_detected():
    rows, detector, ones = np.arange(3), VectorDriftDetector(3, 0.01), np.ones((3, 4), "f4")
    detector.mark_rows_published(rows, [ones])
    assert detector.detect_drift(rows, [ones * [[0.8], [0.9], [1.2]]]).tolist() == [
        True,
        False,
        True,
    ]
