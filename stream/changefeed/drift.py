"""Detects vectors and activity counts that have changed since they were published."""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.ranker.activity import HALF_LIVES, SUMMARY, compute_decayed_counts
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.vectors.published import l2_normalize

# Tolerance for float32 rounding in a cosine, here and in a consumer's check.
_COSINE_TOLERANCE = 2e-6
# Records are large, so small count changes and counts with shorter half-lives cause no republish.
_SMOOTHING_COUNT, _MIN_HALF_LIFE = 8, 512


class _Published(NamedTuple):
    quantized: np.ndarray
    min_cosines: np.ndarray  # a row has drifted if its cosine to the int8 vector is below this
    norms: np.ndarray


class VectorDriftDetector:
    """Detects rows that may have drifted beyond a cosine distance, with no false negatives.
    Link scores also depend on norms, so a relative change of norm counts as an equal angle.
    The detector stores an int8 quantization of each published vector.

    Angles obey the triangle inequality. So a vector is within the limit of the published one if
    its angle to the quantized vector is within the limit minus the quantization error.
    """

    def __init__(self, capacity: int, distance: float) -> None:
        self._capacity = capacity
        self._max_angle = np.arccos(1 - distance)
        self._tables: list[_Published] = []
        self._is_published = reserve_array(capacity, np.bool_)

    def mark_rows_unpublished(self, rows: np.ndarray | slice) -> None:
        self._is_published[rows] = False

    def detect_drift(self, rows: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
        """Return a mask of drifted `rows`. `matrices` has one entry per vector, in fixed order."""
        moved = ~self._is_published[rows]
        for (quantized, min_cosines, norms), current in zip(self._tables, matrices, strict=False):
            moved |= _compute_cosines(quantized[rows], current) < min_cosines[rows]
            moved |= (
                abs(np.linalg.norm(current, axis=1) - norms[rows]) > self._max_angle * norms[rows]
            )
        return moved

    def mark_rows_published(self, rows: np.ndarray, matrices: list[np.ndarray]) -> None:
        """Record `matrices` as the published vectors of `rows`."""
        capacity = self._capacity
        for matrix in matrices[len(self._tables) :]:
            table = reserve_array((capacity, matrix.shape[1]), np.int8)
            self._tables.append(
                _Published(table, reserve_array(capacity, "f4"), reserve_array(capacity, "f4"))
            )
        for (quantized, min_cosines, norms), vectors in zip(self._tables, matrices, strict=True):
            norms[rows] = np.linalg.norm(vectors, axis=1)
            max_magnitude = np.abs(vectors).max(axis=1, keepdims=True).clip(min=1e-30)
            quantized[rows] = rounded = np.rint(vectors / max_magnitude * 127)
            angle_margin = self._max_angle - np.arccos(
                (_compute_cosines(rounded, vectors) - _COSINE_TOLERANCE).clip(-1, 1)
            )
            # If the rounding error alone exceeds the limit, every change is published.
            min_cosines[rows] = np.where(
                angle_margin > 0, np.cos(angle_margin) + _COSINE_TOLERANCE, np.inf
            )
        self._is_published[rows] = True


class PopularityDriftDetector:
    """Detects rows whose counts differ from the published counts as a replica decays them."""

    def __init__(self, capacity: int) -> None:
        self._published = reserve_array(capacity, SUMMARY)

    def detect_drift(self, rows: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        published = compute_decayed_counts(self._published[rows], summaries["clock"])
        ratios = (summaries["counts"] + _SMOOTHING_COUNT) / (published + _SMOOTHING_COUNT)
        return (abs(np.log2(ratios[:, HALF_LIVES >= _MIN_HALF_LIFE])) > 0.5).any(axis=1)

    def mark_rows_published(self, rows: np.ndarray, summaries: np.ndarray) -> None:
        self._published[rows] = summaries


def _compute_cosines(quantized: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", l2_normalize(quantized.astype(np.float32)), l2_normalize(vectors))
