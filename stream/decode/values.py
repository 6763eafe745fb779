"""Converts columns of raw values to ids, weights and times.

Each reader first tries a vectorized conversion of the whole column. If that fails, it converts
one value at a time and records each invalid value in `errors`.
"""

import base64
import math
import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from ripplewalk.engine.events import MAX_ID_BYTES, MAX_WEIGHT
from ripplewalk.engine.times import to_seconds

# A list of raw values, with None for a missing value. Weights and times may also be a numeric
# array, and times a datetime64 array, with NaN or NaT for a missing time. A ValueError in a list
# marks a value that the format could not parse, and its message is the reject reason.
Column = list[Any] | np.ndarray
RowErrors = dict[int, str]  # the first reject reason for each row index

UNITS_PER_SECOND = {None: 1.0, "s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_EPOCH = datetime(1970, 1, 1)
_MAX_EXACT_INTEGER = 2**53  # float64 cannot represent every integer at or above this value
# The maximum byte length and scale of a decimal. Larger values are slow to convert to digits.
_MAX_DECIMAL_BYTES = 256
# A date with a UTC offset, such as Debezium's IsoDate. `fromisoformat` rejects 2024-01-31Z, and
# parses the offset of 2024-01-31+01:00 as a time of day.
_OFFSET_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(Z|[+-][\d:]+)")
_WRAPPERS = frozenset((ValueError, dict))


class ValidatedIds(list[str]):
    """Ids that `read_ids` has already accepted, so that it need not check each row again."""


def format_value(value: Any) -> str:
    """Format `value` for an error message: truncated, with control characters escaped."""
    return reprlib.repr(value)


def decode_decimal(unscaled: Any, scale: Any) -> Decimal:
    """Decode a Kafka Connect decimal: big-endian two's complement bytes, or base64 in JSON."""
    with suppress(ValueError, TypeError):
        data = unscaled if type(unscaled) is bytes else base64.b64decode(unscaled, validate=True)
        if (
            0 < len(data) <= _MAX_DECIMAL_BYTES
            and type(scale) is int
            and abs(scale) <= _MAX_DECIMAL_BYTES
        ):
            return Decimal(f"{int.from_bytes(data, signed=True)}E{-scale}")
    raise ValueError(
        f"is {format_value(unscaled)} with scale {format_value(scale)}, which is not a decimal"
    )


def read_ids(values: list[Any], name: str, prefix: str, errors: RowErrors) -> list[str]:
    if type(values) is ValidatedIds and not prefix:
        return values
    types = set(map(type, values))
    ids = list(map(str, values)) if types <= {int, str} and int in types else values
    if not (types <= {int, str} and all(ids)):
        ids = _parse_each_value(_parse_id, values, "", name, errors)
    if prefix:
        ids = list(map(prefix.__add__, ids))
    if max(map(len, ids), default=0) > MAX_ID_BYTES // 4:
        sizes = np.fromiter(map(len, map(str.encode, ids)), np.int64, len(ids))
        for row in np.flatnonzero(sizes > MAX_ID_BYTES).tolist():
            reason = f"{name} has {sizes[row]:,} bytes, above the id limit of {MAX_ID_BYTES:,}"
            errors.setdefault(row, reason)
    return ids


def read_weights(values: Column, name: str, errors: RowErrors) -> np.ndarray:
    weights = _parse_numeric_column(values, 1.0)
    if weights is None:
        weights = np.array(_parse_each_value(_parse_weight, values, 1.0, name, errors), np.float64)
    for row in np.flatnonzero(~((weights > 0) & (weights <= MAX_WEIGHT))).tolist():
        reason = f"{name} is {weights[row]:g}, and must be above 0 and at most {MAX_WEIGHT:g}"
        errors.setdefault(row, reason)
    return weights


def read_times(values: Column, name: str, unit: str | None, errors: RowErrors) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    scale = UNITS_PER_SECOND[unit]
    numbers = _parse_numeric_column(values, math.nan)
    times = _parse_datetime_column(values) if numbers is None else numbers / scale
    if times is None:
        times = np.array(
            _parse_each_value(
                lambda value: _parse_time(value, scale), values, math.nan, name, errors
            )
        )
    for row in np.flatnonzero(np.isinf(times)).tolist():
        errors.setdefault(row, f"{name} is infinite")
    # `to_seconds` does not rescale parsed dates, so a column may mix dates and numeric times.
    return times if unit else to_seconds(times)


def _parse_each_value(
    parse: Callable[[Any], Any], values: Column, fallback: Any, name: str, errors: RowErrors
) -> list[Any]:
    results = []
    for row, value in enumerate(values):
        try:
            results.append(parse(_unwrap_value(value) if type(value) in _WRAPPERS else value))
        except ValueError as error:
            results.append(fallback)
            errors.setdefault(row, f"{name} {error}")
    return results


def _unwrap_value(value: ValueError | dict[str, Any]) -> Any:
    """Raise a format's error, or decode a Debezium VariableScaleDecimal (keys scale and value)."""
    if isinstance(value, ValueError):
        raise ValueError(*value.args)
    if value.keys() == {"scale", "value"}:
        return decode_decimal(value["value"], value["scale"])
    return value


def _parse_numeric_column(values: Column, default: float) -> np.ndarray | None:
    if isinstance(values, np.ndarray):
        return values.astype(np.float64)
    types = set(map(type, values))
    if types == {NoneType}:
        return np.full(len(values), default)
    if types <= {int, float, NoneType} or types == {str}:
        with suppress(OverflowError, ValueError):
            numbers = np.array(list(map(float, values)) if str in types else values, np.float64)
            is_nan = np.isnan(numbers)
            if not is_nan.any() or is_nan.sum() == values.count(None):
                numbers[is_nan] = default
                return numbers
    return None


def _parse_datetime_column(values: Column) -> np.ndarray | None:
    try:
        timestamps = msgspec.convert(values, list[datetime])
        epoch = _EPOCH.replace(tzinfo=UTC) if timestamps[0].tzinfo else _EPOCH
        return np.array([(timestamp - epoch).total_seconds() for timestamp in timestamps])
    except msgspec.ValidationError, TypeError:  # TypeError: mixed naive and aware datetimes
        return None


def _parse_id(value: Any) -> str:
    if value is None:
        raise ValueError("is missing")
    if value in ("", b""):
        raise ValueError("is empty")
    if type(value) in (str, int, UUID):
        return str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value):
        if isinstance(value, float) and abs(value) >= _MAX_EXACT_INTEGER:
            raise ValueError(f"is {value!r}, too large to be exact: write the id as text")
        return str(int(value))
    raise ValueError(f"is {format_value(value)}, and must be text or an integer")


def _parse_number(value: Any) -> float | None:
    if type(value) in (int, float, str, Decimal):
        with suppress(ValueError, OverflowError):
            return float(value)
    return None


def _parse_weight(value: Any) -> float:
    if value is None or value == "":
        return 1.0
    if (number := _parse_number(value)) is None:
        raise ValueError(f"is {format_value(value)}, and must be a number such as 1234.5")
    return number


def _parse_time(value: Any, scale: float) -> float:
    if value is None or value == "":
        return math.nan
    if (number := _parse_number(value)) is not None and not math.isnan(number):
        return number / scale
    if isinstance(value, str | date):
        with suppress(ValueError):
            text = str(value).removesuffix(" UTC")
            if match := _OFFSET_DATE.fullmatch(text):
                text = f"{match[1]}T00:00{match[2]}"
            timestamp = datetime.fromisoformat(text)
            return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
    raise ValueError(
        f"is {format_value(value)}, and must be Unix time or ISO 8601 (2024-01-31T09:30:00Z)"
    )
