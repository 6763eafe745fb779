"""Lists the fields of JSON objects, and explains a reject for a field that is not among them."""

from collections.abc import Iterator
from typing import Any

import msgspec

from ripplewalk.stream.decode.settings import InputSettings, RecordMapping

KeyPath = tuple[str, ...]  # the keys that lead from a JSON object to one of its values

_MAX_DEPTH = 8  # objects that are nested more deeply are listed as one field
_MAX_LISTED_FIELDS = 12


def flatten_object(record: dict[str, Any], parent: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf value with its path. The schema of a Kafka Connect envelope is omitted."""
    for key, value in record.items():
        if key == "schema" and "payload" in record and not parent:
            continue
        # An object with the keys scale and value is a Debezium decimal.
        is_object = isinstance(value, dict) and value and value.keys() != {"scale", "value"}
        if is_object and len(parent) < _MAX_DEPTH:
            yield from flatten_object(value, (*parent, key))
        else:
            yield (*parent, key), value


def explain_missing_field(mapping: RecordMapping, role: str, field: str, raw_entry: bytes) -> str:
    """Return the reject reason for a JSON object that has no value for `field`."""
    reason = f"{field} is missing"
    try:
        record = msgspec.json.decode(raw_entry, type=dict[str, Any])
    except ValueError, RecursionError:
        return reason
    names = [".".join(path) for path, _ in flatten_object(record)]
    if not names or any(f"{field}.".startswith(f"{name}.") for name in names):
        return reason  # the field or its parent is null, so the mapping is not the cause
    section = "input" if isinstance(mapping, InputSettings) else "input.topics.NAME"
    listed = ", ".join(repr(name[:80]) for name in names[:_MAX_LISTED_FIELDS])
    listed += ", ..." if names[_MAX_LISTED_FIELDS:] else ""
    advice = f"Set {section}.{role} to one of them"
    if f"payload.{field}" in names:
        fields = (name for name in mapping.get_fields() if f"payload.{name}" in names)
        advice = (
            f"For a Kafka Connect envelope, set {section}.{role} and the other fields to "
            + ", ".join(f"payload.{name}" for name in fields)
        )
    return f"{reason}: the fields are {listed}. {advice}"
