"""Converts a file's columns to values for the edge rules, inferring formats from a sample."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.settings import RecordMapping
from ripplewalk.stream.decode.values import Column, RowErrors, format_value, read_times

# Converters by field name. An unparsable cell is returned unchanged, and the edge rules reject it.
Converters = dict[str, Callable[[str], object]]

_ZONES = {None: 0, "UTC": 0, "GMT": 0}  # other abbreviations, such as CST, are ambiguous
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FLOAT_ID = re.compile(r"-?\d+\.0+|\d(\.\d+)?e\+\d\d")
_SAVETXT_NUMBER = re.compile(r"\d\.\d{18}e\+(0\d|1[0-4])")  # numpy.savetxt's default format, %.18e
_COMMA_NUMBER = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([. \xa0\u202f]\d{3})+)(,\d+)?([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Matches a Unix timestamp in the years 1979 to 2096, in units from seconds to nanoseconds.
_UNIX = re.compile(r"([3-9]|[1-3]\d)\d{8}(\d{3}){0,3}(\.\d+)?")
# Matches a date such as 20240131, or a day count since 1900 for the years 1982 to 2064.
_SPREADSHEET = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{6})?|[345]\d{4}(\.\d+)?")
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?![\d.])")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MONTH_NAME_DATE = rf"([a-z]+,? )?(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?[a-z]*)\W+\d\d"
DATE = re.compile(
    rf"(?i){_YEAR_LAST.pattern}|{_MONTH_NAME_DATE}|\d{{4}}[./-]\d\d?[./-]\d\d?(?![\d.])"
)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or ("," in cell and _COMMA_NUMBER.fullmatch(cell)))


def is_time_column(cells: list[str]) -> bool:
    return (
        sum(bool(DATE.match(cell) or _UNIX.fullmatch(cell)) for cell in cells)
        >= 0.9 * len(cells)
        > 0
    )


def find_converters(
    samples: dict[str, list[str]], mapping: RecordMapping, name: str, text: Iterable[bytes]
) -> Converters:
    """Choose a converter per field. `text`, the whole file, is read only for ambiguous dates."""
    converters: Converters = {}
    for rule in mapping.get_rules():
        for field, other_field in ((rule.src, rule.dst), (rule.dst, rule.src)):
            has_float_ids = all(map(_FLOAT_ID.fullmatch, samples.get(field) or [""]))
            is_savetxt = all(map(_is_savetxt_integer, samples.get(field) or [""]))
            if is_savetxt or (
                has_float_ids and any(map(str.isdigit, samples.get(other_field, [])))
            ):
                converters[field] = lambda cell: float(cell) if _FLOAT_ID.fullmatch(cell) else cell
        if rule.weight and _has_decimal_commas(samples.get(rule.weight, [])):
            converters[rule.weight] = _convert_decimal_comma
        if rule.time and (cells := samples.get(rule.time)):
            errors: RowErrors = {}
            read_times(list(cells), "the time", None, errors)
            if dates := [cells[row] for row in errors if DATE.match(cells[row])]:
                day_first = _is_day_first(dates, name, text)
                converters[rule.time] = lru_cache(1 << 14)(
                    partial(_convert_date_to_iso, day_first=day_first)
                )
            elif len(errors) == len(cells) >= 3:
                raise UsageError(f"{name}: {errors[0]}. Rewrite it, or --set input.time=null.")
            elif rule.time_unit is None and all(map(_SPREADSHEET.fullmatch, cells)):
                raise UsageError(
                    f"{name}: times such as {format_value(cells[0])} look like a spreadsheet's "
                    "dates, not Unix time. Write them as 2024-01-31, "
                    "or --set input.time_unit=s if they are "
                    "seconds, or input.time=null to ignore them."
                )
    return converters


def _is_savetxt_integer(cell: str) -> bool:
    return bool(_SAVETXT_NUMBER.fullmatch(cell)) and float(cell).is_integer()


def _has_decimal_commas(cells: list[str]) -> bool:
    """Return whether a cell has an unambiguous decimal comma (1,5) and none has a decimal point."""
    numbers = [cell for cell in cells if _COMMA_NUMBER.fullmatch(cell)]
    has_decimal_comma = any("," in cell and not _THOUSANDS.fullmatch(cell) for cell in numbers)
    return has_decimal_comma and not any(
        re.fullmatch(r"\d*\.\d+", cell) for cell in set(cells) - set(numbers)
    )


def _convert_decimal_comma(cell: str) -> str:
    normalized = re.sub(r"[. \xa0\u202f]", "", cell).replace(",", ".")
    return normalized if _COMMA_NUMBER.fullmatch(cell) else cell


def _is_day_first(dates: list[str], name: str, text: Iterable[bytes]) -> bool:
    """Return whether the day comes first in dates such as 01/02/2024, using any value above 12."""
    if not (example := next(filter(None, map(_YEAR_LAST.match, dates)), None)):
        return False
    separator, year_digits = re.escape(example[2]), len(example[4])
    pattern = re.compile(
        rf"(?<![\d./-])(\d\d?){separator}(\d\d?){separator}\d{{{year_digits}}}(?![\d.])".encode()
    )
    for block in chain(["\n".join(dates).encode()], text):
        orders = {int(a) > 12 for a, b in pattern.findall(block) if (int(a) > 12) != (int(b) > 12)}
        if len(orders) == 1 and (year_digits == 4 or True not in orders):  # 15/03/24 may be in 2015
            return orders.pop()
    raise UsageError(
        f"{name}: dates such as {format_value(example.string)} have an ambiguous day/month order. "
        "Rewrite them as ISO 8601 (2024-01-31), or --set input.time=null to ignore them."
    )


def _convert_date_to_iso(cell: str, day_first: bool) -> str:
    parts = _YEAR_LAST.match(cell)
    text = re.sub(r"(GMT|UTC)(?=[+-])", "", cell)  # dateutil parses GMT+1 as UTC-1
    with suppress(ValueError, OverflowError, KeyError):
        options: dict[str, Any] = {"default": datetime.min, "dayfirst": day_first and bool(parts)}
        timestamp = parse(
            text, tzinfos=lambda zone, utc_offset: utc_offset or _ZONES[zone], **options
        )
        # dateutil swaps day and month if the requested order produces an invalid date.
        is_swapped = parts and timestamp.day != int(parts[1 if day_first else 3])
        if DATE.match(cell) and timestamp.year > 1 and not is_swapped:
            return timestamp.isoformat()
    return cell


def convert_array(
    array: pa.Array, field: str, mapping: RecordMapping, converters: Converters
) -> Column:
    """Return an array if all weights or times are numbers or timestamps, and otherwise a list."""
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if convert := converters.get(field):
        return [cell and convert(cell) for cell in array.to_pylist()]
    if pa.types.is_temporal(array.type):
        return array.to_numpy(zero_copy_only=False)
    is_text = any(field in (rule.src, rule.dst, rule.op) for rule in mapping.get_rules())
    if not is_text and not pa.types.is_boolean(array.type):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            # Cast one value first, because a cast that fails on every value is slow.
            pc.cast(array[:1], pa.float64(), safe=False)
            numbers = pc.cast(array, pa.float64(), safe=False)
            if not pc.any(pc.is_nan(numbers)).as_py():
                is_weight = any(field == rule.weight for rule in mapping.get_rules())
                return numbers.fill_null(1.0 if is_weight else np.nan).to_numpy()
    array = array.cast(pa.string()) if pa.types.is_integer(array.type) else array
    return (
        array.to_numpy(False).tolist() if str(array.type).endswith("string") else array.to_pylist()
    )
