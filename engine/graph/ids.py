"""Maps vertex ids to rows, and rows back to ids.

Read replicas use `IdTable` directly, which saves the 120 MiB that importing Numba takes. The engine
already imports Numba, and uses the subclass `CompactIdTable`.
"""

from collections.abc import Sequence
from itertools import compress, repeat

import numpy as np

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.runtime.arrays import reserve_array

# A row, the generation of its vertex, and the vertex id. An id of None frees the row.
RowAssignment = tuple[int, int, str | None]


class IdTable:
    """Maps vertex ids to rows. One thread writes, and any thread may call `get_rows` or read the
    ids, row count and generations."""

    def __init__(self, capacity: int) -> None:
        self.vertex_ids = VertexIdArray(capacity)
        # Rows are reused and generations are not, so a reader can detect a reassigned row.
        self.generations = reserve_array(capacity, np.int64)
        self.last_generation = 0
        self.free_rows: list[int] = []  # rows available for reuse
        self._rows: dict[str, int] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def row_count(self) -> int:
        """The number of allocated rows, including free rows."""
        return len(self.vertex_ids)

    def get_rows(self, vertex_ids: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return the row of each of `vertex_ids`, or -1 for an unknown id."""
        return np.fromiter(map(self._rows.get, vertex_ids, repeat(-1)), np.int32, len(vertex_ids))

    def intern_ids(
        self, vertex_ids: list[str], create_mask: np.ndarray
    ) -> tuple[np.ndarray, list[RowAssignment]]:
        """Look up rows, first allocating one for each unknown id where `create_mask` is true."""
        rows = self.get_rows(vertex_ids)
        unknown = np.flatnonzero(rows < 0)
        unknown_ids = [vertex_ids[index] for index in unknown.tolist()]
        new_ids = list(dict.fromkeys(compress(unknown_ids, create_mask[unknown].tolist())))
        if not new_ids:
            return rows, []
        assignments = self.assign_new_generations(self.allocate_rows(len(new_ids)), new_ids)
        rows[unknown] = self.get_rows(unknown_ids)
        return rows, assignments

    def allocate_rows(self, count: int) -> list[int]:
        """Allocate `count` rows for new vertices, reusing free rows first."""
        reused = [self.free_rows.pop() for _ in range(min(count, len(self.free_rows)))]
        return [*reused, *range(self.row_count, self.row_count + count - len(reused))]

    def assign_new_generations(self, rows: list[int], vertex_ids: list) -> list[RowAssignment]:
        """Assign an id and a new generation to each of `rows`, which must be distinct. An id of
        None clears the row."""
        numbered = enumerate(vertex_ids, self.last_generation + 1)
        generations = [0 if vertex_id is None else generation for generation, vertex_id in numbered]
        if rows:
            self.assign_rows(np.array(rows), np.array(generations), vertex_ids)
        return list(zip(rows, generations, vertex_ids, strict=True))

    def assign_rows(
        self, rows: np.ndarray, generations: np.ndarray, vertex_ids: Sequence[str | None]
    ) -> None:
        """Set the generations and ids of `rows`, which must be distinct."""
        if rows.max() >= len(self.generations):
            raise RipplewalkError(
                f"vertex count exceeds capacity {len(self.generations):,}; increase memory.limit"
            )
        self._count += int(np.count_nonzero(generations) - np.count_nonzero(self.generations[rows]))
        self._replace_ids(rows, vertex_ids)
        self.generations[rows] = generations  # written last, so a new generation implies the new id
        self.last_generation = max(self.last_generation, int(generations.max()))

    def _replace_ids(self, rows: np.ndarray, vertex_ids: Sequence[str | None]) -> None:
        """Update the id array and the id-to-row index."""
        for old_id in self.vertex_ids[rows[self.generations[rows] > 0]]:
            del self._rows[old_id]
        self.vertex_ids.assign_ids(rows, vertex_ids)
        pairs = zip(vertex_ids, rows.tolist(), strict=True)
        self._rows.update((vertex_id, row) for vertex_id, row in pairs if vertex_id is not None)
