"""Types for the output of Kafka Connect's JSON converter, which writes decimals as base64."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

import msgspec

from ripplewalk.stream.decode.formats.connect_types import (
    Converter,
    LogicalType,
    build_converters,
    convert_column,
)
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import format_value

_BASE64 = re.compile(r"(?=[A-Za-z0-9+/]*=*$)(....)*(.[AQgw]==|..[AEIMQUYcgkosw048]=)?")
# Base64 of up to 17 bytes with padding (38 digits), or of a positive number of 3, 6 or 9 bytes.
_DECIMAL = re.compile(r".{3,23}=|[A-Za-f]...(....){0,2}")
_WORD_OR_CODE = re.compile(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+")
_MAX_DECIMAL_LENGTH = 64  # maximum character count of a base64 decimal
_SAMPLE_SIZE = 1000  # maximum number of values checked in a text column


class ConnectJson:
    """Converts columns using the optional `schema` that accompanies each record's `payload`."""

    def __init__(self, mapping: RecordMapping) -> None:
        self._mapping = mapping
        self._declared_converters = build_converters(mapping)
        # The cache is small, because schemas rarely change and each can be as large as a record.
        self._converters = lru_cache(4)(self._read_schema)
        roots = {field.split(".")[0] for field in mapping.get_fields()}
        self.needs_schemas = "payload" in roots and "schema" not in roots
        # Check the id and weight fields of Debezium rows, unless `field_types` declares them.
        self._guards = {
            field: _Base64Guard()
            for rule in mapping.get_rules()
            for field in (rule.src, rule.dst, rule.weight)
            if field and {"before", "after"} & set(field.split(".")[:-1])
            if field not in mapping.field_types
        }

    def convert_columns(self, columns: dict[str, list[Any]], schemas: list[msgspec.Raw]) -> None:
        """Convert `columns` in place. `schemas` has one entry per row, or is empty if unused."""
        if not schemas or schemas.count(schemas[0]) == len(schemas):
            self._convert_rows_with_schema(columns, bytes(schemas[0]) if schemas else b"")
            return
        stop = 0
        for schema, rows in groupby(schemas):
            start, stop = stop, stop + len(list(rows))
            run = {field: values[start:stop] for field, values in columns.items()}
            self._convert_rows_with_schema(run, bytes(schema))
            for field, values in run.items():
                columns[field][start:stop] = values

    def _convert_rows_with_schema(self, columns: dict[str, list[Any]], schema: bytes) -> None:
        field_converters = self._converters(schema)
        if field_converters is None:
            field_converters = self._declared_converters
            for field, guard in self._guards.items():
                columns[field] = guard.check_values(columns[field])
        for field, converter in field_converters.items():
            columns[field] = convert_column(columns[field], converter)

    def _read_schema(self, text: bytes) -> dict[str, Converter] | None:
        """Return the converters for the Connect schema `text`, or None if `text` is invalid."""
        try:
            schema = msgspec.json.decode(text, type=_Schema)
        except ValueError, RecursionError:
            return None
        schema.field = "payload"
        return build_converters(self._mapping, lambda path: _find_types([schema], path))


class _Base64Guard:
    """Detects schemaless base64 decimals, so that they are not read as text.

    A value such as "dave" is valid as both, so detection uses all values seen in the column.
    """

    def __init__(self) -> None:
        self._value_count = self._decimal_like_count = self._non_base64_count = 0

    def _is_likely_decimal(self) -> bool:
        return self._decimal_like_count > max(self._non_base64_count, self._value_count / 4)

    def check_values(self, values: list[Any]) -> list[Any]:
        """Return `values`, with each string replaced by an error if the column looks decimal."""
        if (self._value_count >= _SAMPLE_SIZE and not self._is_likely_decimal()) or str not in set(
            map(type, values)
        ):
            return values
        for text in (value for value in values if type(value) is str):
            self._value_count += 1
            if len(text) > _MAX_DECIMAL_LENGTH or not _BASE64.fullmatch(text):
                self._non_base64_count += 1
            elif _DECIMAL.fullmatch(text) and not _WORD_OR_CODE.fullmatch(text):
                self._decimal_like_count += 1
        if not self._is_likely_decimal():
            return values
        hint = "may be a base64 decimal: declare it as decimal(SCALE) or text in field_types"
        return [
            ValueError(f"is {format_value(value)}, which {hint}") if type(value) is str else value
            for value in values
        ]


class _Schema(msgspec.Struct):
    type: str
    name: str | None = None
    field: str | None = None
    parameters: Any = None
    fields: list[_Schema] = []


def _find_types(fields: list[_Schema], path: list[str]) -> Iterator[LogicalType]:
    for schema in fields:
        if schema.field == path[0]:
            if path[1:]:
                yield from _find_types(schema.fields, path[1:])
            else:
                yield LogicalType.from_schema(schema.name, schema.parameters)
