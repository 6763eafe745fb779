"""Plain text records: one `src dst [weight [time]]` on each line."""

import re
from collections.abc import Iterable, Sequence
from itertools import repeat, zip_longest

import numpy as np

from ripplewalk.stream.decode.formats.entries import (
    MAX_ENTRIES_PER_RECORD,
    TOO_MANY_ENTRIES_MESSAGE,
    InvalidRecordError,
    parse_entries,
    split_records,
)
from ripplewalk.stream.decode.rules import Rows
from ripplewalk.stream.decode.settings import RecordMapping

_SPACES = re.compile(r"[ \t]+")


class TextRecords:
    """Parses lines whose columns are the mapping's src, dst, weight and time, in that order."""

    def __init__(self, mapping: RecordMapping) -> None:
        self._field_names = [mapping.src, mapping.dst, mapping.weight, mapping.time]
        self._separator = mapping.separator

    def parse_records(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows:
        if columns := self._split_uniform_lines(values):
            return Rows(self._map_fields_to_columns(columns), offsets, values.__getitem__)
        lines, offsets, rejects = split_records(values, offsets, _split_lines)
        if columns := self._split_uniform_lines(lines):
            return Rows(self._map_fields_to_columns(columns), offsets, lines.__getitem__, rejects)
        cells, rows = parse_entries(lines, offsets, self._split_cells, rejects)
        rows.columns = self._map_fields_to_columns(map(list, zip_longest(*cells)))
        return rows

    def _map_fields_to_columns(self, columns: Iterable[list[str]]) -> dict[str, list[str]]:
        return {
            name: column for name, column in zip(self._field_names, columns, strict=False) if name
        }

    def _split_uniform_lines(self, lines: Sequence[bytes]) -> list[list[str]] | None:
        """Split `lines` in bulk. Return None unless all are single, unpadded and equal in width."""
        data = b"".join(lines)
        separator = (self._separator or ("\t" if b"\t" in data else " ")).encode()
        special_bytes = {b"\n", b"\r", b"\t", b" ", b"\v", b"\f", b"{", b"\xef\xbb\xbf"} - {
            separator
        }
        counts = set(map(bytes.count, lines, repeat(separator)))
        if counts not in ({1}, {2}, {3}) or any(sequence in data for sequence in special_bytes):
            return None
        joined = separator.join(lines)
        if separator == b"::" and b":::" in joined:  # a trailing colon would merge with "::"
            return None
        try:
            cells = joined.decode().split(separator.decode())
        except UnicodeDecodeError:
            return None
        width = counts.pop() + 1
        return [cells[column::width] for column in range(width)] if all(cells) else None

    def _split_cells(self, line: bytes) -> list[str]:
        try:
            text = line.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidRecordError("not UTF-8 text") from None
        if text.startswith(('{"', '[{"')):
            raise InvalidRecordError("looks like JSON, and the topic's format is text")
        separator = self._separator or ("\t" if "\t" in text else " ")
        if separator == " ":
            cells = _SPACES.split(text.strip(" \t"), 4)
        else:
            cells = [cell.strip(" \t") for cell in text.split(separator, 4)]
        if not 2 <= len(cells) <= 4:
            raise InvalidRecordError("expected two to four columns: src dst [weight [time]]")
        return cells


def _split_lines(value: bytes) -> list[bytes]:
    if value.count(b"\n") > MAX_ENTRIES_PER_RECORD or value.count(b"\r") > MAX_ENTRIES_PER_RECORD:
        raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
    # A tab at the start of a line is an empty src, so only spaces are stripped there.
    lines = [line.lstrip(b" ") for line in map(bytes.rstrip, value.splitlines()) if line]
    if not lines:
        raise InvalidRecordError("the record is empty")
    return lines
