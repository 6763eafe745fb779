"""Decodes Protobuf messages of one type."""

from collections.abc import Callable, Sequence
from datetime import date
from operator import attrgetter
from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from ripplewalk.stream.decode.formats.connect_types import (
    Converter,
    build_converters,
    convert_column,
    convert_epoch_time,
)
from ripplewalk.stream.decode.formats.entries import InvalidRecordError, parse_entries
from ripplewalk.stream.decode.rules import Rows
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import decode_decimal

_Step = Callable[[list[Any]], list[Any]]  # maps a column of messages to a column of one field


class ProtobufRecords:
    def __init__(self, mapping: RecordMapping, message: Descriptor) -> None:
        self._name = message.full_name
        self._parse = GetMessageClass(message).FromString
        self._declared_converters = build_converters(mapping)
        # A proto3 number without presence is 0 when unset. Treat 0 as missing where it is not
        # meaningful: in a time, and in a weight that would otherwise be rejected.
        rules = mapping.get_rules()
        zero_is_absent = {rule.time for rule in rules} | {rule.weight for rule in rules}
        zero_is_absent -= {rule.weight for rule in rules if rule.nonpositive_weights != "reject"}
        zero_is_absent -= {name for rule in rules for name in (rule.src, rule.dst, rule.op)}
        self._steps = {
            name: steps
            for name in mapping.get_fields()
            if (steps := _build_steps(message, name.split("."), name in zero_is_absent))
        }

    def parse_records(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        try:
            messages, rows = list(map(self._parse, values)), Rows({}, offsets, values.__getitem__)
        except DecodeError:
            messages, rows = parse_entries(list(values), offsets, self._parse_message, [])
        for name, steps in self._steps.items():
            column = messages
            for step in steps:
                column = step(column)
            declared = self._declared_converters.get(name)
            rows.columns[name] = convert_column(column, declared) if declared else column
        return rows

    def _parse_message(self, value: bytes) -> Any:
        try:
            return self._parse(value)
        except DecodeError:
            raise InvalidRecordError(f"does not match the Protobuf message {self._name}") from None


def _build_steps(message: Descriptor, path: list[str], zero_is_absent: bool) -> list[_Step] | None:
    """Return the steps that extract the field at `path`, or None if `message` lacks it."""
    field = message.fields_by_name.get(path[0])
    if field is None:
        return None
    inner, steps = field.message_type, [_build_getter(field)]
    if inner and inner.GetOptions().map_entry and len(path) == 2:
        if inner.fields_by_name["key"].type != FieldDescriptor.TYPE_STRING:
            return None
        return [*steps, lambda maps: convert_column(maps, lambda entries: entries.get(path[1]))]
    if field.is_repeated:
        return [*steps, lambda lists: convert_column(lists, _reject_repeated)]
    if path[1:]:
        nested_steps = _build_steps(inner, path[1:], zero_is_absent) if inner else None
        return steps + nested_steps if nested_steps else None
    if converter := _build_converter(field):
        steps.append(lambda values: convert_column(values, converter))
    elif zero_is_absent and not field.has_presence:
        steps.append(lambda values: values if all(values) else [value or None for value in values])
    return steps


def _build_getter(field: FieldDescriptor) -> _Step:
    name, get = field.name, attrgetter(field.name)

    def get_optional_values(messages: list[Any]) -> list[Any]:
        return [
            get(message) if message is not None and message.HasField(name) else None
            for message in messages
        ]

    def get_values(messages: list[Any]) -> list[Any]:
        try:
            return list(map(get, messages))
        except AttributeError:  # a parent message is not set
            return [None if message is None else get(message) for message in messages]

    return get_optional_values if field.has_presence else get_values


def _build_converter(field: FieldDescriptor) -> Converter | None:
    """Return a converter from an enum or well-known message to a scalar, or None for a scalar."""
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if (message := field.message_type) is None:
        return None
    if message.file.name == "google/protobuf/wrappers.proto":
        return attrgetter("value")
    if message.full_name == "google.protobuf.Timestamp":
        return lambda time: convert_epoch_time(1, time.seconds * 10**9 + time.nanos)
    if message.full_name == "google.type.Date":
        return _convert_date
    if message.full_name == "google.type.Money":
        return lambda money: money.units + money.nanos / 1e9
    # Match VariableScaleDecimal by its fields: its package and name depend on Debezium's settings.
    field_types = {
        member.name: member.type for member in message.fields if member.name != "precision"
    }
    if field_types == {"value": FieldDescriptor.TYPE_BYTES, "scale": FieldDescriptor.TYPE_INT32}:
        return lambda decimal: decode_decimal(decimal.value, decimal.scale)

    def reject_message(_: Any) -> None:
        raise ValueError(f"is a message {message.full_name}: map one of its fields")

    return reject_message


def _convert_date(day: Any) -> date:
    try:
        return date(day.year, day.month, day.day)
    except ValueError:
        raise ValueError(f"is {day.year}-{day.month}-{day.day}, which is not a date") from None


def _reject_repeated(_: Any) -> None:
    raise ValueError("is in a repeated field, and must be a single value")
