"""The vectors that the Python API returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ripplewalk.engine.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

type IdType = type[str] | type[int]


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings(Mapping[Any, np.ndarray]):
    """A copy of one model's vectors, as a matrix and as a mapping from id to vector.

    >>> embeddings = ripplewalk.embed_graph([("ann", "bob"), ("bob", "cy")], dimensions=8)
    >>> embeddings.ids, embeddings.vectors.shape
    (['ann', 'bob', 'cy'], (3, 8))
    >>> embeddings["bob"].shape, embeddings[["cy", "ann"]].shape
    ((8,), (2, 8))
    >>> embeddings.to_pandas().index.name
    'id'
    """

    ids: list[Any]
    vectors: np.ndarray
    """A float32 matrix with one row for each of `ids`."""
    model: str
    space_id: str
    """Vectors are comparable only within one space and one model."""
    isolated: Sequence[Any] = ()
    """The ids that have no edge to another vertex."""
    untrained: Sequence[Any] = ()
    """The ids whose vectors still have their random initial values."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping's would fail on array values

    def __getitem__(self, key: Any) -> np.ndarray:
        """Return the vector of one id, or a matrix for a list, an array or a Series of ids."""
        if isinstance(key, list) or len(getattr(key, "shape", ())):
            return self.vectors[[self._get_row(vertex_id) for vertex_id in key]]
        return self.vectors[self._get_row(key)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.vectors, dtype, copy=copy)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        vertex_count, dimensions = self.vectors.shape
        return f"<Embeddings of {self.model}: {vertex_count:,} vertices, {dimensions} dimensions>"

    def to_pandas(self) -> pd.DataFrame:
        """Return a frame that is indexed by id, with one column for each dimension."""
        import pandas as pd

        return pd.DataFrame(self.vectors, pd.Index(self.ids, name="id", tupleize_cols=False))

    def _get_row(self, vertex_id: Any) -> int:
        if (row := self._row_by_id.get(vertex_id)) is None:
            error = KeyError(vertex_id)
            if str(vertex_id) in self._row_by_id:
                error.add_note("The ids are strings. For integers, pass id_type=int.")
            raise error
        return row

    @cached_property
    def _row_by_id(self) -> dict[Any, int]:
        return {vertex_id: row for row, vertex_id in enumerate(self.ids)}


def map_ids(embeddings: Embeddings, convert: Callable[[list[str]], list[Any]]) -> Embeddings:
    """Return `embeddings` with `convert` applied to each of its lists of ids."""
    return replace(
        embeddings,
        ids=convert(embeddings.ids),
        isolated=convert(list(embeddings.isolated)),
        untrained=convert(list(embeddings.untrained)),
    )


def validate_id_type(id_type: IdType) -> IdType:
    if id_type not in (str, int):
        raise UsageError(f"id_type must be str or int, not {id_type!r}")
    return id_type


def convert_ids(ids: list[str], id_type: IdType) -> list[Any]:
    """Convert stored ids to `id_type`. Refuse an id such as 007, which would equal the id 7."""
    return ids if id_type is str else list(map(_parse_integer_id, ids))


def _parse_integer_id(text: str) -> int:
    if text.removeprefix("-").isdecimal() and str(number := int(text)) == text:
        return number
    raise UsageError(f"id_type is int, but the id {text!r} is not a canonical integer")
