"""Reads JSON Lines as a table, whose header is the fields of its first records."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.formats.json import JsonRecords
from ripplewalk.stream.decode.formats.json_fields import KeyPath, flatten_object
from ripplewalk.stream.decode.rules import Rows
from ripplewalk.stream.decode.settings import ROLES, InputSettings, RecordMapping
from ripplewalk.stream.tables.advice import format_assignment
from ripplewalk.stream.tables.columns import Columns, match_columns
from ripplewalk.stream.tables.usage import (
    ColumnUsage,
    convert_to_text,
    join_names,
)
from ripplewalk.stream.tables.values import Converters, find_converters

_MAX_SAMPLE_RECORDS = 1000  # a line can be an array of many records
_ENVELOPE_PREFIX = "payload."


class JsonLayout(NamedTuple):
    paths: dict[str, KeyPath]  # the path that each field reads, for the fields in the sample
    converters: Converters
    description: str


class JsonLinesParser:
    def __init__(self, mapping: RecordMapping, layout: JsonLayout) -> None:
        self._records, self._converters = (
            JsonRecords(mapping, None, layout.paths),
            layout.converters,
        )

    def parse_lines(self, data: bytes, first_line: int) -> Rows:
        """Parse the non-blank lines of `data`. A row's offset is its line number."""
        lines = data.splitlines()
        line_numbers = np.arange(len(lines)) + first_line
        if not all(map(bytes.strip, lines)):
            is_non_empty = [bool(line.strip()) for line in lines]
            lines, line_numbers = list(compress(lines, is_non_empty)), line_numbers[is_non_empty]
        rows = self._records.parse_records(lines, line_numbers)
        for field, convert in self._converters.items():
            rows.columns[field] = [
                convert(value) if isinstance(value, str) else value for value in rows.columns[field]
            ]
        return rows


def detect_json_layout(
    lines: Iterable[str],
    settings: InputSettings,
    location: str,
    read_blocks: Callable[[], Iterable[bytes]] | None,
) -> JsonLayout:
    """Match the mapping's fields to those in `lines`, by the rules for a CSV header.

    `read_blocks` yields the whole file. It is None for a pipe, whose sample can be a single
    atypical record, so a missing id field there rejects records instead of raising UsageError.
    """
    records = _parse_sample(lines)
    paths = list(dict.fromkeys(path for record in records for path in record))
    parents = {path[:length] for path in paths for length in range(1, len(path))}
    paths = [path for path in paths if path not in parents]  # such as Debezium's null `before`
    names = [".".join(path) for path in paths]
    indexes = _match_fields(names, settings, location)
    if read_blocks and names:
        _check_id_fields(names, indexes, settings, location)

    def get_sample(index: int) -> list[Any]:
        return [record.get(paths[index]) for record in records]

    def read_column(index: int) -> Iterator[pa.Array]:
        mapping = RecordMapping(src="value", dst="value", weight=None, time=None, op=None)
        parser = JsonLinesParser(mapping, JsonLayout({"value": paths[index]}, {}, ""))
        for block in read_blocks() if read_blocks else ():
            values = parser.parse_lines(block, 1).columns["value"]
            yield pa.array(map(convert_to_text, values), pa.string())

    usage = ColumnUsage(names, indexes, settings)
    usage.check_columns(location, get_sample, read_column)
    # A time under its exact name is validated as in a record, and one under an alias as in a CSV.
    times = {
        field: [text for text in map(convert_to_text, get_sample(index)) if text]
        for field, index in indexes.items()
        if field == "time" != names[index]
    }
    converters = find_converters(times, settings, location, read_blocks() if read_blocks else ())
    field_paths = {field: paths[index] for field, index in indexes.items()}
    return JsonLayout(field_paths, converters, f"JSON Lines: {usage.describe_columns()}")


def _parse_sample(lines: Iterable[str]) -> list[dict[KeyPath, Any]]:
    """Return the flattened objects in `lines`. The parser rejects invalid lines later."""
    entries: list[Any] = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            document = msgspec.json.decode(line)
            entries += document if isinstance(document, list) else [document]
    objects = (entry for entry in entries[:_MAX_SAMPLE_RECORDS] if isinstance(entry, dict))
    return [dict(flatten_object(entry)) for entry in objects]


def _match_fields(names: list[str], mapping: RecordMapping, location: str) -> Columns:
    """Return the index in `names` of each field that has a match. Each name is matched once."""
    fields, indexes = mapping.get_fields(), Columns()
    for field, matches in match_columns(names, mapping).items():
        candidates = [
            index
            for index in matches
            if names[index] == field
            or (names[index] not in fields and index not in indexes.values())
        ]
        if len({names[index] for index in candidates}) > 1:
            first, second = (names[index] for index in candidates[:2])
            rules = mapping.get_rules()
            role = next(role for role in ROLES for rule in rules if getattr(rule, role) == field)
            raise UsageError(
                f"{location}: both {first!r} and {second!r} could be {role}. Choose one, as in "
                f"{format_assignment(role, first)}."
            )
        if candidates:
            indexes[field] = candidates[0]
    return indexes


def _check_id_fields(
    names: list[str], indexes: Columns, mapping: RecordMapping, location: str
) -> None:
    """Raise UsageError if no sample record has an id field that every record needs."""
    rule, *other_rules = mapping.get_rules()
    required = ["src"] if rule.op in indexes else ["src", "dst"]  # an erase has no dst
    missing = [role for role in required if getattr(rule, role) not in indexes]
    if other_rules or rule.optional or not missing:
        return
    advice = "Use " + " ".join(f"--set input.{role}=NAME" for role in missing)
    payload_names = [name for name in names if name.startswith(_ENVELOPE_PREFIX)]
    inner_names = [name.removeprefix(_ENVELOPE_PREFIX) for name in payload_names]
    matches = match_columns(inner_names, mapping)
    if matches[rule.src] and matches[rule.dst]:
        advice = "For a Kafka Connect envelope, use " + " ".join(
            format_assignment(role, payload_names[matches[field][0]])
            for role in ROLES
            if matches.get(field := getattr(rule, role))
        )
    raise UsageError(
        f"{location}: {getattr(rule, missing[0])} is missing: the fields are "
        f"{join_names([repr(name[:80]) for name in names])}. {advice}."
    )
