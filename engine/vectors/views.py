"""Read-only interfaces to the engine, usable from any thread while it is being updated.

Each call takes a batch of rows, so that a view can also be served over a network.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.vectors.published import Vectors, l2_normalize
from ripplewalk.engine.vectors.scoring import LinkScorer, Scorable

_CHUNK_ROWS = 2048


class IdView(Protocol):
    generations: (
        np.ndarray
    )  # per row, a number that changes with its vertex, or 0 if the row is free
    last_generation: int  # the highest generation assigned

    @property
    def row_count(self) -> int:
        """The number of allocated rows, including free rows. It never decreases."""

    @property
    def vertex_ids(self) -> VertexIdArray:
        """The id of each row, or None for a free row."""

    def get_rows(self, ids: list[str], /) -> np.ndarray:
        """The row of each id, or -1 where it is unknown."""


class VectorView(Scorable, Protocol):
    """The vectors of an engine or of a replica."""

    widths: dict[str, int]  # published vector length by model; the first model is the default
    trained_at: np.ndarray  # when training last updated each row, in Unix seconds, or 0 if never
    scorer: LinkScorer

    @property
    def ids(self) -> IdView: ...

    def compute_dot_products(
        self, model: str, rows: np.ndarray, vector: np.ndarray, /
    ) -> np.ndarray:
        """Run the module-level `compute_dot_products` in the process that holds the vectors."""

    def is_isolated(self, rows: np.ndarray, /) -> np.ndarray:
        """Return, for each of `rows`, whether it has no edge to another vertex."""

    def get_changed_rows(self, version: int, /) -> tuple[np.ndarray, int]:
        """Return the rows updated, created, isolated or erased since `version` (initially 0), and
        the version for the next call."""


class NeighbourView(Protocol):
    """The graph reads that queries need. An engine and a stored state provide them."""

    @property
    def lock(self) -> AbstractContextManager[Any]:
        """The lock that non-engine threads hold to call `get_neighbours` or `get_weights`."""

    def is_pending(self, rows: np.ndarray, /) -> np.ndarray:
        """Return, for each of `rows`, whether it has pending training."""

    def get_degrees(self, rows: np.ndarray, /) -> np.ndarray: ...

    def get_neighbours(self, row: int, relations: Collection[str] | None = None, /) -> np.ndarray:
        """Return neighbours under `relations` (all if None). An unknown one raises UsageError."""


class GraphView(VectorView, NeighbourView, Protocol):
    """The view of a live engine."""

    def get_weights(self, src: np.ndarray, dst: np.ndarray, /) -> np.ndarray: ...

    def copy_rows(self, rows: np.ndarray, /) -> Vectors:
        """Copy all stored columns of `rows`, renumbered from 0."""


def compute_dot_products(
    vectors: Scorable, model: str, rows: np.ndarray, vector: np.ndarray
) -> np.ndarray:
    """Return the dot product of a float32 `vector` with each row's L2-normalized embedding."""
    products = np.empty(len(rows), np.float32)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        # einsum, unlike BLAS, starts no threads that would compete with the training threads.
        products[chunk] = np.einsum(
            "ij,j->i", l2_normalize(vectors.get_embeddings(model, rows[chunk])), vector
        )
    return products


def is_trained(vectors: VectorView, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, whether it holds a trained vertex. Only those get link scores.

    An erased vertex keeps its `trained_at` while a snapshot is copied, so check the generation too.
    """
    return (vectors.trained_at[rows] > 0) & (vectors.ids.generations[rows] != 0)


def is_candidate(vectors: VectorView, rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, whether it may appear in query results. An isolated vertex may
    not: it is never sampled for training, so its vector still reflects removed edges."""
    return is_trained(vectors, rows) & ~vectors.is_isolated(rows)
