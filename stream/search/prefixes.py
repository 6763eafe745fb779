"""Masks of the rows whose id has a given prefix, in an LRU cache."""

import threading

import numpy as np

from ripplewalk.engine.vectors.views import IdView

MAX_CACHED_PREFIXES = 32


class PrefixMaskCache:
    def __init__(self, ids: IdView) -> None:
        self._ids = ids
        self._generations = np.zeros(0, np.int64)  # each row's generation at the last mask update
        self._masks: dict[str, np.ndarray] = {}  # masks by prefix, least recently used first
        self._lock = threading.Lock()

    def get_mask(self, prefix: str, row_count: int) -> np.ndarray:
        """Return a mask of the first `row_count` rows whose id starts with `prefix`."""
        with self._lock:
            self._update_masks(max(row_count, len(self._generations)))
            mask = self._masks.pop(prefix, None)
            if mask is None:
                mask = self._ids.vertex_ids.has_prefix(prefix, np.arange(len(self._generations)))
            self._masks[prefix] = mask
            if len(self._masks) > MAX_CACHED_PREFIXES:
                del self._masks[next(iter(self._masks))]
            return mask[:row_count].copy()

    def _update_masks(self, row_count: int) -> None:
        """Update the masks for rows that are new or were reassigned to another vertex."""
        if added_count := row_count - len(self._generations):
            self._generations = np.pad(self._generations, (0, added_count))
            self._masks = {key: np.pad(mask, (0, added_count)) for key, mask in self._masks.items()}
        rows = np.flatnonzero(self._ids.generations[:row_count] != self._generations)
        self._generations[rows] = self._ids.generations[rows]
        for prefix, mask in self._masks.items():
            mask[rows] = self._ids.vertex_ids.has_prefix(prefix, rows)
