"""Parses Confluent's wire format, which identifies the schema that a record was written with.

A frame is a zero byte and a signed four-byte schema id, or a one byte and a 16-byte GUID. For
Protobuf, the indexes of a message within the schema follow. The frame is the record's header
`__value_schema_id` if it has one, and otherwise the start of its value.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple
from uuid import UUID

import numpy as np

from ripplewalk.engine.events import Reject
from ripplewalk.stream.decode.formats.entries import InvalidRecordError, RecordParser
from ripplewalk.stream.decode.rules import Rows

SCHEMA_ID_HEADER = "__value_schema_id"
_ID_END_OFFSETS = {b"\0": 5, b"\1": 17}  # end offset of the schema id, by magic byte
_MAX_MESSAGE_DEPTH = 100


class Frame(NamedTuple):
    schema_id: int | UUID
    indexes: tuple[int, ...]  # Protobuf message path: index in the file, then in each parent
    size: int  # frame length in bytes


class FramedRecords:
    """Groups records by frame, and parses each group with the parser for its schema."""

    def __init__(
        self,
        get_parser: Callable[[Frame], RecordParser],
        has_indexes: bool,
        unframed: RecordParser | None = None,
    ) -> None:
        self._get_parser = get_parser
        self._has_indexes = has_indexes
        self._unframed = unframed

    def parse_records(
        self, values: Sequence[bytes], offsets: np.ndarray, headers: Sequence[bytes | None]
    ) -> list[Rows]:
        """Parse records. `headers` has each record's HEADER value, or is empty if none has one."""
        headers = headers or [None] * len(values)
        groups, rejects = self._group_by_frame(values, offsets, headers)
        parts = []
        for frame, members in groups.items():
            is_only_group = len(members) == len(values)
            records = values if is_only_group else [values[index] for index in members]
            group_offsets = offsets if is_only_group else offsets[members]
            try:
                parts.append(self._parse_group(frame, records, group_offsets))
            except InvalidRecordError as error:
                reason = f"{error} (id {frame.schema_id})" if frame else str(error)
                rejects += map(Reject, group_offsets.tolist(), repeat(reason), records)
        if not parts:
            parts.append(Rows({}, offsets[:0], values.__getitem__))
        parts[0].rejects += rejects
        return parts

    def _group_by_frame(
        self, values: Sequence[bytes], offsets: np.ndarray, headers: Sequence[bytes | None]
    ) -> tuple[dict[Frame | None, list[int]], list[Reject]]:
        groups: dict[Frame | None, list[int]] = defaultdict(list)
        rejects = []
        # Frames are prefix-free, so a record that starts with the previous frame has that frame.
        frame, last_header, prefix = None, None, None
        for index, (value, header) in enumerate(zip(values, headers, strict=True)):
            if prefix is None or header != last_header or not value.startswith(prefix):
                try:
                    frame = self._get_frame(value, header)
                except InvalidRecordError as error:
                    rejects.append(Reject(int(offsets[index]), str(error), value))
                    continue
                last_header, prefix = header, value[: frame.size] if frame else None
                members = groups[frame]
                if index == 0 and prefix is not None and _has_single_frame(values, prefix, headers):
                    return {frame: list(range(len(values)))}, []
            members.append(index)
        return groups, rejects

    def _get_frame(self, value: bytes, header: bytes | None) -> Frame | None:
        """Return a record's frame. Its `size` is the number of bytes it occupies in `value`."""
        if header is not None:
            frame = _read_frame(header, self._has_indexes)
            if frame is None or frame.size != len(header):
                raise InvalidRecordError(
                    f"header {SCHEMA_ID_HEADER} is not a schema id for this topic's format"
                )
            return frame._replace(size=0)
        return _read_frame(value, self._has_indexes)

    def _parse_group(
        self, frame: Frame | None, records: Sequence[bytes], offsets: np.ndarray
    ) -> Rows:
        if frame is None:
            if self._unframed is None:
                raise InvalidRecordError(
                    f"no schema id: expected a five-byte header or {SCHEMA_ID_HEADER}"
                )
            return self._unframed.parse_records(records, offsets)
        if isinstance(frame.schema_id, int) and frame.schema_id < 0:
            raise InvalidRecordError("the schema id is negative")
        size = frame.size
        rows = self._get_parser(frame).parse_records([record[size:] for record in records], offsets)

        def get_record(offset: int) -> bytes:
            return records[int(np.searchsorted(offsets, offset))]

        rows.get_raw = lambda row: get_record(rows.offset[row])
        rows.rejects = [replace(reject, raw=get_record(reject.offset)) for reject in rows.rejects]
        return rows


def _has_single_frame(
    values: Sequence[bytes], prefix: bytes, headers: Sequence[bytes | None]
) -> bool:
    same_header = headers.count(headers[0]) == len(headers)
    return same_header and all(map(bytes.startswith, values, repeat(prefix)))


def _read_frame(data: bytes, indexed: bool) -> Frame | None:
    """Parse the frame at the start of `data`. Return None if the magic byte is unknown."""
    if (end := _ID_END_OFFSETS.get(data[:1])) is None:
        return None
    if len(data) < end:
        raise InvalidRecordError("the schema id is truncated")
    schema_id = UUID(bytes=data[1:end]) if data[0] else int.from_bytes(data[1:end], signed=True)
    indexes = []
    if indexed:
        count, end = _read_index(data, end)
        if count > _MAX_MESSAGE_DEPTH:
            raise InvalidRecordError("the Protobuf message indexes are not valid")
        for _ in range(count):
            index, end = _read_index(data, end)
            indexes.append(index)
        indexes = indexes or [0]  # the first message is written as an empty list
    return Frame(schema_id, tuple(indexes), end)


def _read_index(data: bytes, start: int) -> tuple[int, int]:
    """Read a non-negative zigzag varint at `start`. Return its value and end offset."""
    number = 0
    for index, byte in enumerate(data[start : start + 5]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            if number & 1:
                break
            return number >> 1, start + index + 1
    raise InvalidRecordError("the Protobuf message indexes are not valid")
