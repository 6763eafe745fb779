"""JSON records: one object, an array of them, or JSON Lines."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from ripplewalk.stream.decode.formats.connect_json import ConnectJson
from ripplewalk.stream.decode.formats.connect_types import Converter, convert_column
from ripplewalk.stream.decode.formats.entries import (
    MAX_ENTRIES_PER_RECORD,
    TOO_MANY_ENTRIES_MESSAGE,
    InvalidRecordError,
    parse_entries,
    split_records,
)
from ripplewalk.stream.decode.formats.json_fields import KeyPath, explain_missing_field
from ripplewalk.stream.decode.formats.nesting import MAX_NESTING_DEPTH, exceeds_nesting_limit
from ripplewalk.stream.decode.rules import Rows
from ripplewalk.stream.decode.settings import RecordMapping

_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)
_BOM = b"\xef\xbb\xbf"
# Matches a string, consecutive brackets, or a comma. An unterminated string ends at a newline.
_TOKEN = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?|[\[{]++|[\]}]++|,')
_RAW_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])


class JsonRecords:
    def __init__(
        self,
        mapping: RecordMapping,
        converters: dict[str, Converter] | None = None,
        paths: dict[str, KeyPath] | None = None,
    ) -> None:
        """`converters` come from a registry schema. If None, records may embed a Connect schema.

        `paths` overrides the path of a field, which by default is its name split at each dot.
        """
        self._explain_missing = partial(explain_missing_field, mapping)
        self._converters = converters or {}
        self._connect = ConnectJson(mapping) if converters is None else None
        self._needs_schemas = bool(self._connect and self._connect.needs_schemas)
        self._getters: dict[str, attrgetter[Any]] = {}
        self._entry_type = self._build_struct_type(
            [
                (name, list((paths or {}).get(name) or name.split(".")))
                for name in mapping.get_fields()
            ],
            "",
        )
        self._object_decoder = msgspec.json.Decoder(self._entry_type)
        self._array_decoder = msgspec.json.Decoder(list[self._entry_type])  # type: ignore[name-defined]

    def parse_records(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        rows = self._parse_rows(values, offsets)
        rows.explain_missing = self._explain_missing
        return rows

    def _parse_rows(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        """Try two fast paths (all objects, all arrays), and then split each record separately."""
        if _is_within_nesting_limit(values):
            with suppress(*_DECODE_ERRORS):
                columns = self._extract_columns(map(self._object_decoder.decode, values))
                return Rows(columns, offsets, values.__getitem__)
            with suppress(*_DECODE_ERRORS, InvalidRecordError):
                return self._parse_arrays(values, offsets)
        raw_entries, offsets, rejects = split_records(values, offsets, _split_record)
        if _is_within_nesting_limit(raw_entries):
            with suppress(*_DECODE_ERRORS):
                columns = self._extract_columns(map(self._object_decoder.decode, raw_entries))
                return Rows(columns, offsets, raw_entries.__getitem__, rejects)
        entries, rows = parse_entries(raw_entries, offsets, self._decode_entry, rejects)
        rows.columns = self._extract_columns(entries)
        return rows

    def _parse_arrays(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        if any(map(_may_exceed_entry_limit, values)):
            raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
        entries, record_indexes, oversized = split_records(
            values, np.arange(len(values)), self._array_decoder.decode
        )
        if oversized:
            raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
        split_cached = lru_cache(1)(lambda index: _split_record(values[index]))

        def get_raw_entry(row: int) -> bytes:
            return split_cached(record_indexes[row])[
                row - np.searchsorted(record_indexes, record_indexes[row])
            ]

        return Rows(self._extract_columns(entries), offsets[record_indexes], get_raw_entry)

    def _decode_entry(self, raw_entry: bytes) -> Any:
        if exceeds_nesting_limit(raw_entry):
            raise InvalidRecordError(
                f"JSON is nested too deeply: more than {MAX_NESTING_DEPTH:,} levels"
            )
        try:
            return self._object_decoder.decode(raw_entry)
        except _DECODE_ERRORS as error:
            if self._connect and raw_entry.startswith((b"\0", b"\1")):
                raise InvalidRecordError(
                    "not JSON: if the topic uses a schema registry, set the topic's format to "
                    "avro, json_schema or protobuf"
                ) from None
            error_message = str(error).removeprefix("JSON is malformed: ")
            if re.search(rb":\s*+-?(NaN|Infinity)\b", raw_entry):
                error_message = "NaN and Infinity are not JSON numbers"
            category = (
                "unexpected JSON type" if isinstance(error, msgspec.ValidationError) else "not JSON"
            )
            raise InvalidRecordError(f"{category}: {error_message}") from None

    def _build_struct_type(self, paths: list[tuple[str, list[str]]], prefix: str) -> Any:
        """Build a Struct type with only the mapped fields, so that the parser skips all others.

        Leaf fields accept any value, so that a wrong type rejects one edge and not the whole array.
        """
        fields: list[tuple[str, Any, Any]] = []
        keys = {}
        for key in dict.fromkeys(path[0] for _, path in paths):
            slot = f"f{len(fields)}"
            keys[slot] = key
            children = [(name, path[1:]) for name, path in paths if path[0] == key]
            field_type: Any = Any
            if children[0][1]:
                field_type = self._build_struct_type(children, f"{prefix}{slot}.") | None
            else:
                self._getters[children[0][0]] = attrgetter(prefix + slot)
            fields.append((slot, field_type, None))
        if self._needs_schemas and not prefix:
            fields.append(("schema", msgspec.Raw, msgspec.Raw()))
        return msgspec.defstruct("Entry", fields, rename=keys, gc=False)

    def _extract_columns(self, entries: Iterable[Any]) -> dict[str, list[Any]]:
        entries = list(entries)
        columns = {}
        for name, getter in self._getters.items():
            try:
                columns[name] = list(map(getter, entries))
            except AttributeError:  # a parent object of the field is null
                columns[name] = [_get_optional_field(getter, entry) for entry in entries]
        for name, converter in self._converters.items():
            columns[name] = convert_column(columns[name], converter)
        if self._connect:
            schemas = [entry.schema for entry in entries] if self._needs_schemas else []
            self._connect.convert_columns(columns, schemas)
        return columns


def _is_within_nesting_limit(documents: Sequence[bytes]) -> bool:
    max_length = max(map(len, documents), default=0)
    return max_length <= MAX_NESTING_DEPTH or not any(map(exceeds_nesting_limit, documents))


def _get_optional_field(getter: Any, entry: Any) -> Any:
    try:
        return getter(entry)
    except AttributeError:
        return None


def _split_record(value: bytes) -> list[bytes]:
    """Split a record into the raw bytes of its entries, without validating them."""
    value = value.removeprefix(_BOM).strip()
    if not value:
        raise InvalidRecordError("the record is empty")
    if b"\n" not in value or _is_document(value):
        return _split_document(value)
    if value.count(b"\n") >= MAX_ENTRIES_PER_RECORD:
        raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
    lines = list(filter(None, map(bytes.strip, value.split(b"\n"))))
    if b"[" not in value:
        return lines
    return list(
        islice(chain.from_iterable(map(_split_document, lines)), MAX_ENTRIES_PER_RECORD + 1)
    )


def _may_exceed_entry_limit(value: bytes) -> bool:
    """Return whether `value` could contain far more than MAX_ENTRIES_PER_RECORD entries."""
    return (
        len(value) > 20 * MAX_ENTRIES_PER_RECORD and value.count(b",") > 10 * MAX_ENTRIES_PER_RECORD
    )


def _split_document(document: bytes) -> list[bytes]:
    if not document.startswith(b"["):
        return [document]
    if _may_exceed_entry_limit(document):
        return _split_array_leniently(document)[0]
    try:
        entries = _RAW_ARRAY.decode(document)
    except _DECODE_ERRORS:
        return _split_array_leniently(document)[0]
    if len(entries) > MAX_ENTRIES_PER_RECORD:
        raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
    return list(map(bytes, entries))


def _is_document(value: bytes) -> bool:
    """Return whether `value` is one multiline object or array, rather than JSON Lines."""
    try:
        msgspec.json.decode(value, type=msgspec.Raw)
    except _DECODE_ERRORS:
        return value.startswith((b"[", b"{")) and _split_array_leniently(value)[1]
    return True


def _split_array_leniently(document: bytes) -> tuple[list[bytes], bool]:
    """Split at top-level commas. Also return whether the outer bracket closes at the last byte.

    A JSON parser rejects a whole array for one NaN or lone surrogate. This keeps the other entries.
    """
    entries, depth, start = [], 0, 1
    for token in _TOKEN.finditer(document):
        first = document[token.start()]
        if first in b"[{":
            depth += token.end() - token.start()
        elif first in b"]}":
            depth -= token.end() - token.start()
            if depth <= 0:
                end = token.end() + depth - 1
                entries += [document[start:end], document[end + 1 :]]
                return list(filter(None, map(bytes.strip, entries))), end + 1 == len(document)
        elif first == ord(",") and depth == 1:
            entries.append(document[start : token.start()])
            start = token.end()
        if len(entries) > MAX_ENTRIES_PER_RECORD:
            raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
    return list(filter(None, map(bytes.strip, [*entries, document[start:]]))) or [document], False
