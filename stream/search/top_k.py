"""Top-k selection, and the stopping test of approximate searches."""

from collections.abc import Iterable

import numpy as np


def select_top_k(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and scores of the top `k` in (keys, scores) `chunks`, highest first."""
    top_keys, scores = np.empty(0, np.int64), np.empty(0, np.float32)
    for keys, chunk_scores in chunks:
        top_keys, scores = np.concatenate([top_keys, keys]), np.concatenate([scores, chunk_scores])
        if len(top_keys) > k:
            top_indices = np.argpartition(-scores, k)[:k]
            top_keys, scores = top_keys[top_indices], scores[top_indices]
    order = np.lexsort((top_keys, -scores))
    return top_keys[order], scores[order]


def is_in_first_half(top_rows: np.ndarray, candidates: np.ndarray, is_expanded: bool) -> bool:
    """Return whether all `top_rows` are in the first half of the approximately ranked `candidates`.
    If not, the approximation is poor for this query, and the caller should get more candidates.

    If `is_expanded` is true, 10% may be in the second half. Those are usually vectors that changed
    after they were indexed, and a still longer candidate list would add little recall.
    """
    second_half_rows = set(top_rows.tolist()).intersection(
        candidates[len(candidates) // 2 :].tolist()
    )
    return len(second_half_rows) <= is_expanded * len(top_rows) // 10
