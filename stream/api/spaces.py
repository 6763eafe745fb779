"""Reads an embedding space into the API's `Embeddings`."""

import numpy as np

from ripplewalk.stream.api.embeddings import Embeddings
from ripplewalk.stream.query.errors import UnknownVertexError
from ripplewalk.stream.query.space import EmbeddingSpace

_CHUNK_ROWS = 1 << 14


def read_embeddings(space: EmbeddingSpace, ids: list[str] | None, model: str) -> Embeddings:
    """Copy the vectors of `ids`, or of all vertices. `space` must not change during the call."""
    view = space.vectors
    if ids is None:
        rows = np.flatnonzero(view.ids.generations[: view.ids.row_count])
        ids = view.ids.vertex_ids[rows].tolist()
    elif ((rows := view.ids.get_rows(ids)) < 0).any():
        raise UnknownVertexError(list(dict.fromkeys(_select_ids(ids, rows < 0))))
    vectors = np.empty((len(rows), view.widths[model]), np.float32)
    is_untrained = np.empty(len(rows), np.bool_)
    order = np.argsort(rows, kind="stable")  # a stored state is then read once
    for start in range(0, len(rows), _CHUNK_ROWS):
        indices = order[start : start + _CHUNK_ROWS]
        vectors[indices] = view.get_embeddings(model, rows[indices])
        is_untrained[indices] = view.trained_at[rows[indices]] == 0
    isolated_ids = _select_ids(ids, view.is_isolated(rows))
    return Embeddings(ids, vectors, model, space.id, isolated_ids, _select_ids(ids, is_untrained))


def _select_ids(ids: list[str], mask: np.ndarray) -> list[str]:
    return [ids[index] for index in np.flatnonzero(mask).tolist()]
