"""Tracks changed rows for any number of readers that poll independently."""

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.vectors.views import IdView


class DirtyRows:
    """A changed row records the current version. A reader stores the version of its last poll.

    One thread writes, and any may read. Kernels write `row_versions` directly.
    """

    def __init__(self, capacity: int) -> None:
        self.row_versions = reserve_array(capacity, np.int64)
        self.current_version = np.ones(1, np.int64)

    def mark_rows_dirty(self, rows: np.ndarray) -> None:
        self.row_versions[rows] = self.current_version[0]

    def advance_version(self) -> None:
        """End a set of changes by incrementing the version, so that readers poll the rows again."""
        self.current_version[0] += 1

    def get_changed_rows(self, version: int, ids: IdView) -> tuple[np.ndarray, int]:
        """Return the rows changed since `version` (all rows for 0), and the version for the next
        call. A row that is being written concurrently is returned again by the next call."""
        # Read the version before the row count, so that a concurrently added row is not missed.
        current_version = int(self.current_version[0])
        return np.flatnonzero(
            self.row_versions[: ids.row_count if version != current_version else 0] >= version
        ), current_version
