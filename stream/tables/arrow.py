"""Decodes Arrow record batches, from a Parquet file or a frame, with the edge rules."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from pyarrow.types import is_date, is_nested, is_struct, is_temporal, is_timestamp

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.rules import DecodeResult, Rows, RuleSet
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import Column
from ripplewalk.stream.tables.values import convert_array, find_converters

BATCH_ROWS = 1 << 16


class ArrowDecoder:
    """Converts record batches, whose columns have the mapping's field names, to events."""

    def __init__(
        self,
        sample: pa.RecordBatch,
        mapping: RecordMapping,
        rules: RuleSet,
        name: str,
        batches: Iterable[pa.RecordBatch],
    ) -> None:
        """Infer formats from `sample`. `batches`, the whole table, is read for ambiguous dates."""
        time_fields, samples = {rule.time for rule in mapping.get_rules()}, {}
        for field, dtype in zip(sample.schema.names, sample.schema.types, strict=True):
            is_timestamp_column = field in time_fields and (is_timestamp(dtype) or is_date(dtype))
            if not is_timestamp_column and (is_nested(dtype) or is_temporal(dtype)):
                raise UsageError(f"{name}: {field} cannot be read from a column of type {dtype}")
            if not is_timestamp_column and field in time_fields:
                samples[field] = [
                    str(cell) for cell in sample[field].to_pylist() if cell not in (None, "")
                ]
        self._mapping, self._rules = mapping, rules
        self._converters = find_converters(samples, mapping, name, map(serialize_rows, batches))

    def decode_batch(
        self,
        batch: pa.RecordBatch,
        first_offset: int,
        converted_columns: Mapping[str, Column] | None = None,
    ) -> DecodeResult:
        """Decode `batch`. `converted_columns` has further fields, already as Python values."""
        columns = {
            field: convert_array(batch[field], field, self._mapping, self._converters)
            for field in batch.schema.names
        } | dict(converted_columns or {})
        offsets = np.arange(max(map(len, columns.values()))) + first_offset
        return self._rules.convert_rows(
            Rows(columns, offsets, lambda row: serialize_rows(batch.slice(row, 1)))
        )


def flatten_structs(table: pa.Table) -> pa.Table:
    """Flatten struct columns recursively into dotted columns such as user.id."""
    return flatten_structs(table.flatten()) if any(map(is_struct, table.schema.types)) else table


def serialize_rows(batch: pa.RecordBatch) -> bytes:
    """Serialize one comma-separated line per row. Checksums of state format 1 depend on this."""
    raw = [a.view(f"int{a.type.bit_width}") if is_temporal(a.type) else a for a in batch.columns]
    rows = zip(*(map(str, array.to_pylist()) for array in raw), strict=True)
    return "\n".join(map(",".join, rows)).encode()
