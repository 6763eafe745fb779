"""Converts frames, arrays and iterables of rows to columns, in Arrow where their types allow."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables.arrow import flatten_structs

# A list holds values that Arrow would refuse or coerce, such as a mix of integers and strings.
type FrameColumn = pa.ChunkedArray | list[Any]
MAX_POSITIONAL_COLUMNS = 4  # src, dst, weight, time
SAMPLE_ROWS = 1000
_ARROW_TYPES = ({str}, {int}, {float}, {date})


@dataclass(frozen=True)
class Frame:
    names: list[str]  # may repeat
    columns: list[FrameColumn]
    positional_count: int = 0  # the leading columns that are src, dst, weight, time by position
    has_optional_weights: bool = False  # a null weight is 1, as in a record, and not an error

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def get_sample(self, index: int) -> list[Any]:
        """Return the first values of the column at `index`, with None for NaN."""
        column = replace_nan_with_null(self.columns[index][:SAMPLE_ROWS])
        return column if isinstance(column, list) else column.to_pylist()

    def read_chunks(self, index: int) -> list[pa.Array]:
        """Return the column at `index` as Arrow arrays, with the values of a list as text."""
        column = replace_nan_with_null(self.columns[index])
        if not isinstance(column, list):
            return column.chunks
        cells = (None if cell is None else str(cell).encode(errors="replace") for cell in column)
        return [pa.array(cells, pa.string())]


def replace_nan_with_null(column: FrameColumn) -> FrameColumn:
    """NumPy and pandas mark a missing float with NaN, which the edge rules reject."""
    if isinstance(column, list) or not pa.types.is_floating(column.type):
        return column
    return pc.if_else(pc.is_nan(column), None, column)


def is_instance_of(value: object, module_name: str, class_name: str) -> bool:
    """Like `isinstance`, but without importing an optional library."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def convert_to_frame(edges: Any) -> Frame:
    if is_instance_of(edges, "pandas", "DataFrame"):
        return _convert_pandas_frame(edges)
    if is_instance_of(edges, "polars", "LazyFrame"):
        edges = edges.collect()
    if is_instance_of(edges, "polars", "DataFrame"):
        # Arrow has no 128-bit integers. Unlike the frame's stream, `to_arrow` has no string_view.
        wide_names = [name for name, dtype in edges.schema.items() if str(dtype).endswith("Int128")]
        return _convert_arrow_table(edges.cast(dict.fromkeys(wide_names, str)).to_arrow())
    if is_instance_of(edges, "pandas", "Series") or is_instance_of(edges, "polars", "Series"):
        return _convert_rows(edges.to_list())
    if is_instance_of(edges, "pandas", "MultiIndex"):
        return _convert_rows(edges)
    if hasattr(edges, "__arrow_c_stream__") or hasattr(edges, "__arrow_c_array__"):
        try:
            return _convert_arrow_table(pa.table(edges))
        except (pa.ArrowException, TypeError) as error:
            raise UsageError(f"edges cannot be read as an Arrow table: {error}") from error
    if isinstance(edges, np.ma.MaskedArray) and np.ma.is_masked(edges):
        raise UsageError("edges has masked values. Pass numpy.ma.compress_rows(edges).")
    if hasattr(edges, "__array__"):
        return _convert_numpy_array(np.asarray(edges))
    if is_instance_of(edges, "networkx.classes.reportviews", "OutEdgeView"):  # also a Mapping
        return _convert_rows(edges(data=True))
    if isinstance(edges, Mapping):
        return _convert_column_mapping(edges)
    if isinstance(edges, Iterable) and not isinstance(edges, str | bytes):
        return _convert_rows(edges)
    raise UsageError(
        "edges must be a frame, an Arrow table, a graph, a sparse matrix, an array of pairs, an "
        f"iterable of tuples or a path, and has the type {type(edges).__name__}"
    )


def _convert_arrow_table(table: pa.Table) -> Frame:
    table = flatten_structs(table)
    return Frame(table.column_names, list(map(_remove_string_views, table.columns)))


def _remove_string_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast string_view values, for which many compute functions have no kernel."""
    if pa.types.is_dictionary(column.type) and pa.types.is_string_view(column.type.value_type):
        return column.cast(pa.dictionary(pa.int64(), pa.large_string()))
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def convert_records(rows: list[Any]) -> Frame:
    """Convert dicts to a frame with a column for each key."""
    columns = _transpose_mappings(rows)
    return Frame(
        list(columns), [*map(_convert_column, columns.values())], has_optional_weights=True
    )


def _convert_pandas_frame(frame: Any) -> Frame:
    """Named index levels, such as the keys of a groupby, follow the columns."""
    labels, values = list(frame.columns), [series for _, series in frame.items()]
    has_default_labels = labels == list(range(len(labels)))
    is_positional = has_default_labels and 2 <= len(labels) <= MAX_POSITIONAL_COLUMNS
    positional_count = len(labels) if is_positional else 0
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in labels:
            labels.append(name)
            values.append(frame.index.get_level_values(level))
    return Frame(list(map(str, labels)), list(map(_convert_column, values)), positional_count)


def _convert_column_mapping(columns: Mapping[Any, Any]) -> Frame:
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise UsageError(
                f"a dict must map column names to sequences, and {format_value(name)} maps to "
                f"{format_value(values)}. Pass a list of dicts for rows, or networkx.Graph(edges) "
                "for an adjacency dict."
            )
    frame = Frame(list(map(str, columns)), list(map(_convert_column, columns.values())))
    for name, column in zip(frame.names, frame.columns, strict=True):
        if len(column) != len(frame):
            raise UsageError(
                f"column {name!r} has {len(column):,} values, and column {frame.names[0]!r} has "
                f"{len(frame):,}. For an adjacency dict, pass networkx.Graph(edges)."
            )
    return frame


def _convert_numpy_array(array: np.ndarray) -> Frame:
    if array.dtype.names:
        return _convert_column_mapping({name: array[name] for name in array.dtype.names})
    if array.ndim == 1 and (array.dtype == object or not array.size):
        return _convert_rows(array)
    if _is_dense_adjacency_matrix(array):
        raise UsageError(
            f"an array of shape {array.shape} looks like a dense adjacency matrix. Pass "
            "scipy.sparse.csr_array(edges), or edges.tolist() if each row is an edge."
        )
    is_wide = array.ndim == 2 and len(array) == 2 < array.shape[1]
    if is_wide and (array.shape[1] > MAX_POSITIONAL_COLUMNS or array.dtype.kind in "iu"):
        raise UsageError(
            f"an array of shape {array.shape} looks like an edge_index, with one column per edge. "
            "Pass its transpose, edges.T, or edges.tolist() if each row is an edge."
        )
    if array.ndim != 2 or not 2 <= array.shape[1] <= MAX_POSITIONAL_COLUMNS:
        raise UsageError(
            "an array must have one row per edge and 2 to 4 columns (src, dst, weight, time), and "
            f"this one has shape {array.shape}. For a matrix, pass scipy.sparse.csr_array(edges)."
        )
    names = list(map(str, range(array.shape[1])))
    return Frame(names, list(map(_convert_column, array.T)), len(names))


def _is_dense_adjacency_matrix(array: np.ndarray) -> bool:
    if array.ndim != 2 or not 2 < len(array) == array.shape[1] or array.dtype.kind not in "biuf":
        return False
    # Three or four rows may also be edges, but 0 in column 2 is then an invalid weight.
    is_symmetric = np.array_equal(array, array.T)
    return len(array) > MAX_POSITIONAL_COLUMNS or is_symmetric or not array[:, 2].all()


def _convert_rows(edges: Iterable[Any]) -> Frame:
    rows = list(edges)
    if not rows:
        return Frame([], [])
    if hasattr(rows[0], "_asdict") and rows[0]._fields[0] == "Index":  # DataFrame.itertuples()
        rows = [dict(zip(rows[0]._fields[1:], row[1:], strict=False)) for row in rows]
    is_mapping = isinstance(rows[0], Mapping)
    expected_types = Mapping if is_mapping else tuple | list | np.ndarray
    if not all(issubclass(row_type, expected_types) for row_type in set(map(type, rows))):
        index = next(index for index, row in enumerate(rows) if not isinstance(row, expected_types))
        raise UsageError(
            f"row {index} is {format_value(rows[index])}, and must be "
            + ("a dict, as row 0 is" if is_mapping else "a tuple such as (src, dst)")
        )
    if is_mapping:
        return convert_records(rows)
    widths = set(map(len, rows))
    if min(widths) < 2 or (max(widths) > MAX_POSITIONAL_COLUMNS and len(widths) > 1):
        index = next(i for i, row in enumerate(rows) if not 2 <= len(row) <= MAX_POSITIONAL_COLUMNS)
        raise UsageError(
            f"row {index} is {format_value(rows[index])}, and must have 2 to 4 values: "
            "src, dst, weight, time"
        )
    columns = [
        [row[index] for row in rows]
        if index < min(widths)
        else [row[index] if index < len(row) else None for row in rows]
        for index in range(max(widths))
    ]
    names = list(getattr(rows[0], "_fields", ())) if len(widths) == 1 else []
    names, positional_count = names or list(map(str, range(len(columns)))), len(columns)
    if len(columns) == 3 and set(map(type, columns[2])) - {NoneType} == {dict}:
        attributes = _transpose_mappings([value or {} for value in columns.pop()])
        names, positional_count = names[:2] + list(attributes), 2
        columns += attributes.values()
    return Frame(names, list(map(_convert_column, columns)), positional_count, True)


def _transpose_mappings(rows: list[Any]) -> dict[str, list[Any]]:
    """Return a column for each key. The keys of nested dicts become dotted names."""
    columns: dict[str, list[Any]] = {}
    for key in dict.fromkeys(chain.from_iterable(rows)):
        values = [row.get(key) for row in rows]
        if set(map(type, values)) - {NoneType} == {dict}:
            nested_columns = _transpose_mappings([value or {} for value in values])
            columns |= {f"{key}.{name}": column for name, column in nested_columns.items()}
        else:
            columns[str(key)] = values
    return columns


def _convert_column(values: Any) -> FrameColumn:
    if isinstance(values, pa.Array | pa.ChunkedArray) or is_instance_of(values, "polars", "Series"):
        return _remove_string_views(
            pa.chunked_array(values if hasattr(values, "chunks") else [values])
        )
    is_pandas = hasattr(values, "isna")
    if is_instance_of(getattr(values, "dtype", None), "pandas", "PeriodDtype"):
        values = values.array.to_timestamp()  # Arrow would store the period's ordinal number
    if hasattr(values, "dtype") and values.dtype != object:
        with suppress(pa.ArrowException, TypeError, UnicodeError):
            # A float NaN stays NaN, so that an error shows it. Other missing values become null.
            is_float = isinstance(values.dtype, np.dtype) and values.dtype.kind == "f"
            array = pa.array(values, from_pandas=is_pandas and not is_float)
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    cells = values.to_numpy(object, na_value=None).tolist() if is_pandas else list(values)
    cell_types = set(map(type, cells))
    if any(issubclass(cell_type, np.generic) for cell_type in cell_types):
        cells = list(map(_convert_numpy_scalar, cells))
        cell_types = set(map(type, cells))
    if cell_types - {NoneType} in _ARROW_TYPES:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.chunked_array([pa.array(cells)])
    return cells


def _convert_numpy_scalar(value: Any) -> Any:
    if isinstance(value, np.datetime64):  # `item` returns an integer for nanoseconds
        return value.astype("datetime64[us]").item()
    return value.item() if isinstance(value, np.generic) else value
