"""Size limits and record splitting shared by the record formats."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol

import numpy as np

from ripplewalk.engine.events import Reject
from ripplewalk.stream.decode.rules import Rows

MAX_RECORD_BYTES = 16 << 20
MAX_ENTRIES_PER_RECORD = 100_000  # maximum entries per record
TOO_MANY_ENTRIES_MESSAGE = f"more than {MAX_ENTRIES_PER_RECORD:,} entries in one record"


class RecordParser(Protocol):
    def parse_records(self, values: Sequence[bytes], offsets: np.ndarray) -> Rows: ...


class InvalidRecordError(ValueError):
    """The record cannot be parsed. The exception message is the reject reason."""


def split_records(
    values: Sequence[bytes], offsets: np.ndarray, parse: Callable[[bytes], Sequence[Any]]
) -> tuple[list[Any], np.ndarray, list[Reject]]:
    """Split each record into entries with `parse`. Return them, their offsets and the rejects."""
    entry_lists, rejects = [], []
    for value, offset in zip(values, offsets.tolist(), strict=True):
        try:
            entries = parse(value)
            if len(entries) > MAX_ENTRIES_PER_RECORD:
                raise InvalidRecordError(TOO_MANY_ENTRIES_MESSAGE)
        except InvalidRecordError as error:
            entries = []
            rejects.append(Reject(offset, str(error), value))
        entry_lists.append(entries)
    return (
        list(chain.from_iterable(entry_lists)),
        np.repeat(offsets, list(map(len, entry_lists))),
        rejects,
    )


def parse_entries(
    raw_entries: list[bytes],
    offsets: np.ndarray,
    parse: Callable[[bytes], Any],
    rejects: list[Reject],
) -> tuple[list[Any], Rows]:
    """Parse each entry. Return the results, and a Rows whose columns the caller must populate."""
    results, valid_indexes = [], []
    for index, raw_entry in enumerate(raw_entries):
        try:
            results.append(parse(raw_entry))
            valid_indexes.append(index)
        except InvalidRecordError as error:
            rejects.append(Reject(int(offsets[index]), str(error), raw_entry))
    return results, Rows(
        {}, offsets[valid_indexes], lambda row: raw_entries[valid_indexes[row]], rejects
    )
