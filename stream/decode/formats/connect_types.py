"""Kafka Connect's logical types, in which Debezium writes decimals and times.

A converter turns one raw value into a Decimal or a datetime. Values that need no conversion,
such as None or a decimal that was written as a number, pass through.
"""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import decode_decimal, format_value

Converter = Callable[[Any], Any]

DECIMAL = "org.apache.kafka.connect.data.Decimal"
DATE = "org.apache.kafka.connect.data.Date"
_NANOSECONDS = {
    DATE: 86_400 * 10**9,
    "org.apache.kafka.connect.data.Timestamp": 10**6,
    "io.debezium.time.Date": 86_400 * 10**9,
    "io.debezium.time.Timestamp": 10**6,
    "io.debezium.time.MicroTimestamp": 10**3,
    "io.debezium.time.NanoTimestamp": 1,
}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class LogicalType(NamedTuple):
    name: str
    scale: str = ""  # a decimal's scale, as a string like all Connect parameters

    @classmethod
    def from_schema(cls, name: Any, parameters: Any) -> LogicalType:
        scale = parameters.get("scale", "") if isinstance(parameters, dict) else ""
        return cls(str(name), str(scale))


def build_converters(
    mapping: RecordMapping, get_types: Callable[[list[str]], Iterable[LogicalType]] = lambda _: ()
) -> dict[str, Converter]:
    """Return a converter for each mapped field that needs one.

    `get_types` returns the types that a schema allows at a field's path, several for a union.
    The mapping's `field_types` take precedence.
    """
    time_fields = {rule.time for rule in mapping.get_rules()}
    field_converters: dict[str, Converter] = {}
    for field in mapping.get_fields():
        declared = mapping.field_types.get(field)
        types = {_parse_declared_type(declared)} if declared else set(get_types(field.split(".")))
        if any(logical_type.name == DECIMAL for logical_type in types):
            field_converters[field] = (
                partial(_convert_decimal, types.pop().scale)
                if len(types) == 1
                else _reject_ambiguous_value
            )
        elif (
            field in time_fields
            and len(types) == 1
            and (unit := _NANOSECONDS.get(types.pop().name))
        ):
            field_converters[field] = partial(convert_epoch_time, unit)
    return field_converters


def convert_column(values: list[Any], converter: Converter) -> list[Any]:
    """Apply `converter` to each value. A value that fails is replaced by its ValueError."""
    results = []
    for value in values:
        try:
            results.append(None if value is None else converter(value))
        except ValueError as error:
            results.append(ValueError(str(error)))
    return results


def convert_epoch_time(nanoseconds: int, count: Any) -> Any:
    """Return the datetime `count` units after the epoch, where one unit is `nanoseconds` ns."""
    if type(count) is not int:
        return count
    try:
        return _EPOCH + timedelta(0, 0, count * nanoseconds // 1000)
    except OverflowError:
        raise ValueError("is outside the years 1 to 9999") from None


def _parse_declared_type(text: str) -> LogicalType:
    if text.startswith("decimal"):
        return LogicalType(DECIMAL, text.removeprefix("decimal").strip("()"))
    return LogicalType(DATE if text == "date" else text)


def _convert_decimal(scale: str, value: Any) -> Any:
    if not isinstance(value, str | bytes):
        return value
    if not scale.removeprefix("-").isdecimal():
        raise ValueError("is a decimal whose schema has no scale")
    return decode_decimal(value, int(scale))


def _reject_ambiguous_value(value: Any) -> Any:
    if isinstance(value, str | bytes):
        raise ValueError(
            f"is {format_value(value)}, and its schema allows both a decimal and other types"
        )
    return value
