"""Decodes Avro data of one schema: a record, or an array of records."""

import json
import secrets
from collections.abc import Iterator, Sequence
from decimal import Decimal
from io import BytesIO
from typing import Any

import fastavro
import numpy as np

from ripplewalk.engine.events import Reject
from ripplewalk.stream.decode.formats.connect_types import (
    LogicalType,
    build_converters,
    convert_column,
)
from ripplewalk.stream.decode.formats.entries import InvalidRecordError, split_records
from ripplewalk.stream.decode.registry.client import Schema
from ripplewalk.stream.decode.rules import Rows
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import decode_decimal, format_value

_MAX_PRECISION = 1000


def _read_big_decimal(data: bytes, *_schemas: Any) -> Decimal | ValueError:
    """Decode Avro's `big-decimal`: the unscaled value as Avro bytes, then the scale as an int.
    An error is returned, not raised, so that the reject names the field."""
    try:
        parts = _read_datum(data, _BIG_DECIMAL)
        return decode_decimal(parts["unscaled"], parts["scale"])
    except InvalidRecordError, ValueError:
        return ValueError(f"is {format_value(data)}, which is not a big-decimal")


class AvroRecords:
    def __init__(self, mapping: RecordMapping, schema: Schema) -> None:
        self._fields = mapping.get_fields()
        mapped = {part for name in self._fields for part in name.split(".")}
        named_types: dict[str, Any] = {}
        try:
            for text in schema.references.values():
                fastavro.parse_schema(_load_schema(text, mapped), named_types)
            root = _load_schema(schema.text, mapped)
            self._map_schema = _wrap_in_record({"type": "map", "values": root}, dict(named_types))
            self._datum_schema = _wrap_in_record(root, named_types)
            root = self._datum_schema["fields"][0]["type"]
            self._converters = build_converters(
                mapping, lambda path: _find_types(root, path, named_types)
            )
        except Exception as error:  # fastavro has no common exception type for an invalid schema
            raise InvalidRecordError(f"the Avro schema is not valid: {error}") from None
        branches = root if isinstance(root, list) else [root]
        self._is_packed = any(
            isinstance(branch, dict) and branch["type"] == "array" for branch in branches
        )
        self._map_keys: list[str] = []

    def parse_records(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        rejects: list[Reject] = []
        entry_offsets = offsets
        if self._is_packed or (entries := self._decode_batch(values)) is None:
            entries, entry_offsets, rejects = split_records(values, offsets, self._decode_entries)
        columns = {name: _extract_column(entries, name) for name in self._fields}
        for name, converter in self._converters.items():
            columns[name] = convert_column(columns[name], converter)
        return Rows(
            columns,
            entry_offsets,
            lambda row: values[offsets.searchsorted(entry_offsets[row])],
            rejects,
        )

    def _decode_batch(self, values: Sequence[bytes]) -> list[Any] | None:
        """Return the datum of each record, or None if any record is invalid.

        A fastavro call costs more than decoding a small datum, so all are read as one Avro map.
        The keys are random, so they round-trip only if each datum consumes exactly its record.
        """
        self._map_keys += [secrets.token_hex(6) for _ in range(len(values) - len(self._map_keys))]
        keys = self._map_keys[: len(values)]
        body = BytesIO()
        fastavro.schemaless_writer(body, "long", len(values))
        pairs = zip(keys, values, strict=True)
        # 0x18 is the key length, 12, as a zigzag varint.
        items = [b"\x18" + key.encode() + value for key, value in pairs]
        try:
            data = _read_datum(b"".join([body.getvalue(), *items, b"\0"]), self._map_schema)
        except InvalidRecordError:
            return None
        return list(data.values()) if list(data) == keys else None

    def _decode_entries(self, value: bytes) -> list[Any]:
        datum = _read_datum(value, self._datum_schema)
        return datum if isinstance(datum, list) else [datum]


def _wrap_in_record(avro_type: Any, named_types: dict[str, Any]) -> Any:
    """Wrap `avro_type` in a single-field record schema, which has the same binary encoding.

    fastavro keeps the definitions of referenced names only for a record, not a union or array.
    """
    fields = [{"name": "data", "type": avro_type}]
    record = {"type": "record", "name": f"Holder{secrets.token_hex(6)}", "fields": fields}
    return fastavro.parse_schema(record, named_types)


_BIG_DECIMAL = _wrap_in_record(
    {
        "type": "record",
        "name": "BigDecimal",
        "fields": [{"name": "unscaled", "type": "bytes"}, {"name": "scale", "type": "int"}],
    },
    {},
)
fastavro.read.LOGICAL_READERS["bytes-big-decimal"] = _read_big_decimal


def _read_datum(data: bytes, wrapper: Any) -> Any:
    body = BytesIO(data)
    try:
        record: Any = fastavro.schemaless_reader(body, wrapper)
    except EOFError:
        raise InvalidRecordError("does not match its Avro schema: unexpected end of data") from None
    except OverflowError:
        raise InvalidRecordError("an Avro date or time is outside the years 1 to 9999") from None
    except RecursionError:
        raise InvalidRecordError("the Avro record exceeds fastavro's limit on nesting") from None
    except Exception as error:  # fastavro propagates any exception that invalid bytes cause
        raise InvalidRecordError(
            f"does not match its Avro schema: {type(error).__name__}"
        ) from None
    if body.tell() != len(data):
        raise InvalidRecordError("does not match its Avro schema: trailing bytes")
    return record["data"]


def _load_schema(text: str, mapped: set[str]) -> Any:
    """Parse a schema, dropping attributes that decoding does not need and that could fail."""

    def simplify_node(node: dict[str, Any]) -> dict[str, Any]:
        # Registries hold schemas with invalid defaults, and a writer's defaults are never used.
        node.pop("default", None)
        if node.get("logicalType") == "decimal" and node.get("type") == "bytes":
            node["precision"] = _MAX_PRECISION  # fastavro's rounding would otherwise change an id
        for field in node.get("fields", ()) if node.get("type") == "record" else ():
            if field["name"] not in mapped:
                field["type"] = _strip_logical_types(field["type"])
        return node

    return json.loads(text, object_hook=simplify_node)


def _strip_logical_types(avro_type: Any) -> Any:
    """Remove logical types from an unmapped field's type, since their conversion could fail."""
    if isinstance(avro_type, list):
        return list(map(_strip_logical_types, avro_type))
    if (
        not isinstance(avro_type, dict) or "name" in avro_type
    ):  # a mapped field may share a named type
        return avro_type
    return {
        key: _strip_logical_types(value) for key, value in avro_type.items() if key != "logicalType"
    }


def _find_types(
    avro_type: Any, path: list[str], named_types: dict[str, Any]
) -> Iterator[LogicalType]:
    """Yield the Connect types of the field at `path`, except those that fastavro converts."""
    if isinstance(avro_type, list):
        for branch in avro_type:
            yield from _find_types(branch, path, named_types)
        return
    if isinstance(avro_type, str):
        avro_type = named_types.get(avro_type, {"type": avro_type})
    if not path:
        if avro_type["type"] != "null" and "logicalType" not in avro_type:
            yield LogicalType.from_schema(
                avro_type.get("connect.name"), avro_type.get("connect.parameters")
            )
    elif avro_type["type"] == "array":
        yield from _find_types(avro_type["items"], path, named_types)
    elif avro_type["type"] == "map":
        yield from _find_types(avro_type["values"], path[1:], named_types)
    else:
        for field in avro_type.get("fields", ()):
            if field["name"] == path[0]:
                yield from _find_types(field["type"], path[1:], named_types)


def _extract_column(entries: list[Any], name: str) -> list[Any]:
    for key in name.split("."):
        entries = [entry.get(key) if type(entry) is dict else None for entry in entries]
    return entries
