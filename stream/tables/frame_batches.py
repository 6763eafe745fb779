"""Decodes a frame to batches with the edge rules, and raises UsageError at the first bad row."""

import math
import re
import time
import uuid
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, Batch, Reject
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.rules import RuleSet
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables.arrow import BATCH_ROWS, ArrowDecoder
from ripplewalk.stream.tables.columns import Columns
from ripplewalk.stream.tables.frames import SAMPLE_ROWS, Frame, FrameColumn, replace_nan_with_null
from ripplewalk.stream.tables.ids import IdColumn, IdRestorer

SOURCE_NAME = "table"
LOCATION = "edges"  # the argument's name, which error messages use in place of a file's name


def decode_frame(
    frame: Frame,
    indexes: Columns,
    mapping: InputSettings,
    graph: GraphSettings,
    op: int | None,
    describe_row: Callable[[int], str],
) -> tuple[list[Batch], IdRestorer]:
    rules = mapping.get_rules()
    has_prefixes = any(rule.src_prefix or rule.dst_prefix for rule in rules)
    has_op_column = any(rule.op in indexes for rule in rules)
    if op is not None and not has_op_column:
        mapping = _update_rules(mapping, op=None, **({} if op == ADD else {"weight": None}))
    prefixes = {}
    if len(rules) == 1 and rules[0].src != rules[0].dst and not graph.ignore_ids:
        # Prefixing distinct ids, and not rows, avoids a new string for each row.
        prefixes = {rules[0].src: rules[0].src_prefix, rules[0].dst: rules[0].dst_prefix}
        mapping = _update_rules(mapping, src_prefix="", dst_prefix="")

    id_columns, arrays, lists = {}, {}, {}
    for field, index in indexes.items():
        column, is_weight = frame.columns[index], any(field == rule.weight for rule in rules)
        column = column if is_weight else replace_nan_with_null(column)
        if any(field in (rule.src, rule.dst) for rule in rules):
            id_columns[field] = IdColumn(column, prefixes.get(field, ""))
            continue
        if is_weight and not frame.has_optional_weights:
            column = _replace_nulls_with_nan(column)
        if isinstance(column, list):
            lists[field] = column
        else:
            arrays[field] = column
    restorer = IdRestorer(list(id_columns.values()))

    def slice_arrays(start: int, stop: int) -> pa.RecordBatch:
        return pa.record_batch({key: a[start:stop].combine_chunks() for key, a in arrays.items()})

    starts = range(0, len(frame), BATCH_ROWS)
    decoder = ArrowDecoder(
        slice_arrays(0, SAMPLE_ROWS),
        mapping,
        RuleSet(mapping, graph.ignore_ids),
        LOCATION,
        (slice_arrays(start, start + BATCH_ROWS) for start in starts),
    )
    batches, stream_id = [], uuid.uuid4().hex
    for start in starts:
        stop = start + BATCH_ROWS
        converted = {field: column.get_ids(start, stop) for field, column in id_columns.items()}
        converted |= {field: column[start:stop] for field, column in lists.items()}
        events, rejects, ignored_count = decoder.decode_batch(
            slice_arrays(start, stop), start, converted
        )
        if op is not None and not has_op_column:
            events.op[:] = op
        elif op is not None and len(conflicts := events.offset[events.op != op]):
            field = next(rule.op for rule in rules if rule.op in indexes)
            reason = f"{field} conflicts with the operation of this call. Drop the column."
            rejects = [*rejects, Reject(int(conflicts[0]), reason, b"")]
        if rejects:
            raise UsageError(_describe_reject(rejects[0], frame, indexes, describe_row))
        batches.append(
            Batch(
                SOURCE_NAME,
                events,
                None,
                ignored_count=ignored_count,
                read_at=time.monotonic(),
                stream_id=stream_id,
            )
        )
    return batches, IdRestorer([]) if has_prefixes else restorer


def _update_rules(mapping: InputSettings, **changes: Any) -> InputSettings:
    edges = [rule.model_copy(update=changes) for rule in mapping.edges]
    return mapping.model_copy(update=changes | {"edges": edges})


def _replace_nulls_with_nan(column: FrameColumn) -> FrameColumn:
    """The edge rules read a null weight as 1, and reject NaN."""
    if not isinstance(column, list):
        if not column.null_count:
            return column
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return column.cast(pa.float64(), safe=False).fill_null(math.nan)
        column = column.to_pylist()
    return [math.nan if value is None else value for value in column]


def _describe_reject(
    reject: Reject, frame: Frame, indexes: Columns, describe_row: Callable[[int], str]
) -> str:
    """Name the row, and the column and value of the field that the reason names first."""
    matches = (
        re.search(rf"(?<!\S){re.escape(field)}(?![^\s:])", reject.reason) for field in indexes
    )
    match = min(
        filter(None, matches), key=lambda match: (match.start(), -match.end()), default=None
    )
    if match is None:
        return f"{describe_row(reject.offset)}: {reject.reason}"
    value = frame.columns[indexes[match[0]]][reject.offset]
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    return (
        f"{describe_row(reject.offset)}, column {frame.names[indexes[match[0]]]!r}, "
        f"value {format_value(value)}: {reject.reason}"
    )
