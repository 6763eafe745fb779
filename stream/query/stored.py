"""A stored state as a view for QueryService.

Vectors are read from disk one chunk at a time, so memory use does not depend on their total size.
This module does not import Numba, which keeps the start of `ripplewalk similar` fast.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ripplewalk.engine.store.reader import CHUNK_ROWS, StateReader
from ripplewalk.engine.vectors.published import Vectors
from ripplewalk.engine.vectors.scoring import LinkScorer
from ripplewalk.engine.vectors.views import compute_dot_products
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.search.nearest import NearestNeighbourSearch

if TYPE_CHECKING:
    from ripplewalk.engine.ranker.query import RankerView

_MAX_SCAN_COUNT = 32  # for more ids than this, building a hash table is faster than scanning


def create_stored_space(reader: StateReader, ranker: RankerView | None = None) -> EmbeddingSpace:
    """Return a space that is valid while `reader` is open. Recommendations need `ranker`."""
    view = StoredView(reader)
    return EmbeddingSpace(reader.space_id, view, view, ranker, _ChunkedSearch)


class StoredView:
    """The VectorView and NeighbourView of a stored state."""

    lock = nullcontext()  # a StateReader is an immutable snapshot
    compute_dot_products = compute_dot_products

    def __init__(self, reader: StateReader) -> None:
        self._reader, self.ids = reader, _StoredIds(reader)
        self.widths, self.scorer = reader.widths, LinkScorer.from_settings(reader.settings)
        self.trained_at: Any = _TrainedAtColumn(self)
        self._cache = range(0), reader.create_empty_vectors()

    def get_embeddings(self, model: str, rows: np.ndarray) -> np.ndarray:
        return self.gather_rows(rows, lambda chunk, offsets: chunk.get_embeddings(model, offsets))

    def get_context_vectors(self, model: str, rows: np.ndarray) -> np.ndarray:
        return self.gather_rows(
            rows, lambda chunk, offsets: chunk.get_context_vectors(model, offsets)
        )

    def get_changed_rows(self, mark: int) -> tuple[np.ndarray, int]:
        return np.arange(0 if mark else self.ids.row_count), 1

    def is_isolated(self, rows: np.ndarray) -> np.ndarray:
        return self.get_degrees(rows) == 0

    def is_pending(self, rows: np.ndarray) -> np.ndarray:
        """Return None for each row, as a replica does: the training queue is not loaded."""
        return np.full(len(rows), None)

    def get_degrees(self, rows: np.ndarray) -> np.ndarray:
        return self._degrees[rows]

    def get_neighbours(self, row: int, relations: Collection[str] | None = None) -> np.ndarray:
        is_neighbour = np.zeros(self.ids.row_count, np.bool_)
        for edges in self._reader.read_edges(relations):
            is_neighbour[edges["dst"][edges["src"] == row]] = True
            is_neighbour[edges["src"][edges["dst"] == row]] = True
        return np.flatnonzero(is_neighbour)

    def gather_rows(
        self, rows: np.ndarray, read_values: Callable[[Vectors, np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Call `read_values(chunk, offsets)` once per chunk. The result is in `rows` order."""
        order = np.argsort(rows, kind="stable")
        groups = np.split(rows[order], np.flatnonzero(np.diff(rows[order] // CHUNK_ROWS)) + 1)
        values = [read_values(*self._load_chunk(group)) for group in groups]
        return np.concatenate(values)[np.argsort(order)]

    def _load_chunk(self, sorted_rows: np.ndarray) -> tuple[Vectors, np.ndarray]:
        """Return the vectors of a row range that covers `sorted_rows`, and the offsets into it.

        The last range is cached, because a search reads `trained_at` and then the vectors.
        """
        span, chunk = self._cache
        if len(sorted_rows) and not span.start <= sorted_rows[0] <= sorted_rows[-1] < span.stop:
            span = range(sorted_rows[0], sorted_rows[-1] + 1)
            chunk = self._reader.read_vectors(span.start, span.stop)
            self._cache = span, chunk
        return chunk, sorted_rows - span.start

    @cached_property
    def _degrees(self) -> np.ndarray:
        return self._reader.compute_degrees()[0]


@dataclass
class _TrainedAtColumn:
    """Indexed like the `trained_at` array. Loading that array would read every stored vector."""

    view: StoredView

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return self.view.gather_rows(rows, lambda chunk, offsets: chunk.trained_at[offsets])


class _StoredIds:
    """An IdView that scans for a few ids, which saves the memory of a hash table."""

    def __init__(self, reader: StateReader) -> None:
        self.vertex_ids, self.generations, self.row_count = (
            reader.vertex_ids,
            reader.generations,
            reader.head.size,
        )
        self.last_generation = int(self.generations.max(initial=0))

    def get_rows(self, ids: list[str]) -> np.ndarray:
        find_row = self.vertex_ids.find_row if len(ids) <= _MAX_SCAN_COUNT else self._row_by_id.get
        return np.array([-1 if row is None else row for row in map(find_row, ids)], np.int32)

    @cached_property
    def _row_by_id(self) -> dict[str | None, int]:
        return {vertex_id: row for row, vertex_id in enumerate(self.vertex_ids)}


class _ChunkedSearch(NearestNeighbourSearch):
    """Scans in storage order, so that an exact search reads each chunk once."""

    def iter_row_batches(self, allowed: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(allowed), CHUNK_ROWS):
            yield start + np.flatnonzero(allowed[start : start + CHUNK_ROWS])

    def build_allowed_mask(
        self, prefix: str, excluded_rows: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Bypass the prefix cache, which costs memory for each row."""
        has_prefix = self._vectors.ids.vertex_ids.has_prefix(prefix, np.arange(row_count))
        return has_prefix & super().build_allowed_mask("", excluded_rows, row_count)
