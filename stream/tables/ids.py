"""Converts a column of ids to strings once per distinct value, and strings back to its type."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.values import RowErrors, ValidatedIds, format_value, read_ids
from ripplewalk.stream.tables.frames import FrameColumn

# Small enough that the strings stay in the CPU cache while copies update their reference counts.
_LOOKUP_ROWS = 512
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class IdColumn:
    """A dictionary-encoded column. Rows with the same id share one string object."""

    def __init__(self, column: FrameColumn, prefix: str = "") -> None:
        self.arrow_type = None if isinstance(column, list) else _get_value_type(column.type)
        self.values, self._indexes = (
            _encode_list(column) if isinstance(column, list) else _encode_array(column)
        )
        errors: RowErrors = {}
        values = _mark_invalid_text(self.values) if isinstance(column, list) else self.values
        self.ids: list[Any] = list(read_ids(values, "", prefix, errors))
        # An invalid value is kept as it is, so that the edge rules reject its rows.
        for index in errors:
            is_text = isinstance(values[index], str) and values[index]
            self.ids[index] = self.ids[index] if is_text else values[index]
        self._is_valid = not errors and self._indexes.min(initial=0) >= 0
        self._dictionary = np.fromiter([*self.ids, None], object, len(self.ids) + 1)

    def get_ids(self, start: int, stop: int) -> list[Any]:
        indexes, ids = self._indexes[start:stop], ValidatedIds() if self._is_valid else []
        for offset in range(0, len(indexes), _LOOKUP_ROWS):
            ids += self._dictionary.take(indexes[offset : offset + _LOOKUP_ROWS]).tolist()
        return ids


class IdRestorer:
    """Converts engine ids to the type that they have in `columns`."""

    def __init__(self, columns: list[IdColumn]) -> None:
        types = {column.arrow_type for column in columns}
        string_types = {pa.string(), pa.large_string()}
        self._dtype: np.dtype | None = None
        self._values_by_id: dict[str, Any] = {}
        if types and all(dtype is not None and pa.types.is_integer(dtype) for dtype in types):
            dtype = np.result_type(*(pa.array([], dtype).to_numpy().dtype for dtype in types))
            self._dtype = dtype if dtype.kind in "iu" else None  # uint64 with int64 gives float64
        elif None in types or not types & string_types:
            for column in columns:
                self.add_values(column.ids, column.values)

    def add_values(self, ids: list[Any], values: list[Any]) -> None:
        """Record the original value of each id. Raise UsageError if two values have one id."""
        for vertex_id, value in zip(ids, values, strict=True):
            if type(vertex_id) is not str:
                continue
            previous = self._values_by_id.setdefault(vertex_id, value)
            if previous is not value and previous != value:
                raise UsageError(
                    f"the values {format_value(previous)} and {format_value(value)} would both "
                    f"have the id {format_value(vertex_id)}. Convert all ids to one type."
                )

    def restore_ids(self, ids: list[str]) -> Sequence[Any] | np.ndarray:
        if self._dtype is not None:
            return np.fromiter(map(int, ids), self._dtype, len(ids))
        return [self._values_by_id.get(vertex_id, vertex_id) for vertex_id in ids]


def _mark_invalid_text(values: list[Any]) -> list[Any]:
    """Replace each string that UTF-8 cannot encode with an error, which the edge rules report."""
    error = ValueError("is not valid Unicode")
    return [error if type(v) is str and _SURROGATE.search(v) else v for v in values]


def _get_value_type(dtype: pa.DataType) -> pa.DataType:
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def _encode_array(column: pa.ChunkedArray) -> tuple[list[Any], np.ndarray]:
    """Return the distinct values, and each row's index in them, which is -1 for a null."""
    if pa.types.is_dictionary(column.type):
        encoded = column.unify_dictionaries().combine_chunks()
    else:
        try:
            encoded = column.dictionary_encode().combine_chunks()
        except pa.ArrowNotImplementedError:  # extension types such as uuid, and nested types
            return _encode_list(column.to_pylist())
    indexes = encoded.indices
    indexes = indexes.cast(pa.int64()).fill_null(-1) if indexes.null_count else indexes
    return encoded.dictionary.to_pylist(), indexes.to_numpy()


def _encode_list(cells: list[Any]) -> tuple[list[Any], np.ndarray]:
    # The key includes the type, because True equals 1 and is not a valid id.
    indexes_by_key: dict[tuple[type, Any], int] = {}
    try:
        indexes = [indexes_by_key.setdefault((type(c), c), len(indexes_by_key)) for c in cells]
    except TypeError:  # an unhashable value, which the edge rules reject
        return cells, np.arange(len(cells))
    return [value for _, value in indexes_by_key], np.array(indexes, np.int64)
