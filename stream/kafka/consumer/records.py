"""A partition's fetched records in columnar form, parsed without per-record Python code.

With kafka-python's per-record objects, reading and decoding take three to ten times as much CPU
time. The consumer therefore returns unparsed record batches (see `record_batches.py`), and a
kernel parses them. Batches are decompressed one chunk at a time, because a small batch can expand
to gigabytes.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from kafka.errors import CorruptRecordError

from ripplewalk.engine.runtime.jit import inlined, kernel
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES
from ripplewalk.stream.kafka.compat import decode_varint
from ripplewalk.stream.kafka.consumer.record_batches import RecordBatch

CHUNK_BYTES = 1 << 20
# The maximum parsed record size. A longer record is truncated, and the decoder then rejects it.
_TRUNCATE_BYTES = MAX_RECORD_BYTES + CHUNK_BYTES
# The maximum clock skew. A timestamp further in the future is replaced by the current time.
_MAX_CLOCK_SKEW_SECONDS = 60
_MIN_RECORD_BYTES = 7
# Row indices of `Records.columns`. The last six rows hold byte offsets into `Records.data`. A null
# key or value has stop < start.
_OFFSET, _TIMESTAMP, _KEY, _KEY_STOP, _VALUE, _VALUE_STOP, _HEADERS, _STOP = range(8)

Headers = list[tuple[str, bytes | None]]


class Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


@dataclass(frozen=True)
class Records:
    data: bytes
    columns: np.ndarray  # int64, with one column for each record
    ordering_times: (
        np.ndarray
    )  # the timestamps that order records across partitions, in Unix seconds

    def __len__(self) -> int:
        return self.columns.shape[1]

    def __getitem__(self, selection: slice | np.ndarray) -> Records:
        if len(seconds := self.ordering_times[selection]) == len(self):
            return self  # reuse this instance to preserve the cached `values`
        return Records(self.data, self.columns[:, selection], seconds)

    @property
    def offsets(self) -> np.ndarray:
        return self.columns[_OFFSET]

    @property
    def timestamps(self) -> np.ndarray:
        """Unix timestamps in milliseconds, or -1 for a record without one."""
        return self.columns[_TIMESTAMP]

    @property
    def has_valid_timestamp(self) -> np.ndarray:
        """False where `ordering_times` holds the read time instead of the record's timestamp."""
        return self.ordering_times == self.timestamps / 1000

    @cached_property
    def values(self) -> list[bytes | None]:
        return self._extract_fields(_VALUE)

    def get_header_values(self, name: str) -> list[bytes | None]:
        """Return the value of each record's last header called `name`, or None if it has none."""
        encoded = self._extract_fields(_HEADERS)
        value_by_encoding = {
            encoding: dict(_parse_headers(encoding)).get(name) for encoding in set(encoded)
        }
        return list(map(value_by_encoding.__getitem__, encoded))

    def to_records(self) -> list[Record]:
        """Return a Record object for each record, including its key and headers."""
        headers = map(_parse_headers, self._extract_fields(_HEADERS))
        return list(
            map(
                Record,
                self.offsets.tolist(),
                self.timestamps.tolist(),
                self._extract_fields(_KEY),
                self.values,
                headers,
                strict=True,
            )
        )

    def _extract_fields(self, row: int) -> list[bytes | None]:
        data, (starts, stops) = self.data, self.columns[row : row + 2]
        fields: list[bytes | None] = [
            data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)
        ]
        for index in np.flatnonzero(stops < starts).tolist():
            fields[index] = None
        return fields


def parse_batches(batches: Iterable[RecordBatch]) -> Iterator[Records]:
    """Yield the records in chunks. The first batch may begin before the requested offset."""
    parser = _RecordParser()
    for batch in batches:
        parser.batch_headers.append(batch.header)
        for chunk in batch.iter_chunks(CHUNK_BYTES):
            if parser.add_chunk(chunk) and (records := parser.parse_buffered_records()):
                yield records
    records = parser.parse_buffered_records()
    parser.check_buffer_is_empty()
    if records:
        yield records


class _RecordParser:
    """Buffers decompressed bytes, and parses the complete records at the start of the buffer."""

    def __init__(self) -> None:
        self.batch_headers: list[
            tuple[int, ...]
        ] = []  # headers of the batches with unparsed records
        self._chunks: list[bytes | memoryview] = []
        self._buffered_bytes = 0  # negative while the remainder of an oversized record is skipped

    def add_chunk(self, chunk: bytes | memoryview) -> bool:
        """Buffer `chunk`, and return whether at least CHUNK_BYTES are buffered."""
        self._chunks.append(chunk[max(-self._buffered_bytes, 0) :])
        self._buffered_bytes += len(chunk)
        return self._buffered_bytes >= CHUNK_BYTES

    def parse_buffered_records(self) -> Records:
        data, batch_headers = (
            b"".join(self._chunks),
            np.array(self.batch_headers, np.int64).reshape(-1, 4),
        )
        max_records = min(len(data) // _MIN_RECORD_BYTES + 1, int(abs(batch_headers[:, 0]).sum()))
        columns = np.empty((max_records, 8), np.int64)
        record_count, consumed_bytes = _parse_records(
            np.frombuffer(data, np.uint8), batch_headers, _TRUNCATE_BYTES, columns
        )
        if record_count < 0:
            raise self._create_corruption_error()
        self.batch_headers = batch_headers[batch_headers[:, 0] != 0].tolist()
        self._chunks, self._buffered_bytes = (
            [data[consumed_bytes:]],
            self._buffered_bytes - consumed_bytes,
        )
        columns, now = columns[:record_count].T.copy(), time.time()
        seconds = columns[_TIMESTAMP] / 1000
        seconds[(seconds < 0) | (seconds > now + _MAX_CLOCK_SKEW_SECONDS)] = now
        return Records(data, columns, seconds)

    def check_buffer_is_empty(self) -> None:
        if self.batch_headers or self._buffered_bytes:
            raise self._create_corruption_error()

    def _create_corruption_error(self) -> CorruptRecordError:
        location = f" at or after offset {self.batch_headers[0][1]}" if self.batch_headers else ""
        return CorruptRecordError(f"a malformed record{location}")


def _parse_headers(encoded: bytes | None) -> Headers:
    """Parse record headers, tolerating malformed or non-UTF-8 ones: brokers may not validate."""
    data, position, fields = encoded or b"\0", 0, []
    try:
        _, position = decode_varint(data, position)
        while position < len(data):
            size, position = decode_varint(data, position)
            fields.append(None if size < 0 else data[position : position + size])
            position += max(size, 0)
    except IndexError, ValueError:
        pass
    names = ((name or b"").decode(errors="replace") for name in fields[::2])
    return list(zip(names, fields[1::2], strict=False))


@inlined
def _read_varint(data: np.ndarray, position: int) -> tuple[int, int]:
    """Return a zigzag varint and the position after it, which exceeds len(data) on failure."""
    bits = np.uint64(0)
    for shift in range(0, 70, 7):
        if not 0 <= position < len(data):
            break
        bits |= np.uint64(data[position] & 0x7F) << np.uint64(shift)
        position += 1
        if data[position - 1] < 0x80:
            return int(np.int64(bits >> np.uint64(1)) ^ -np.int64(bits & np.uint64(1))), position
    return 0, len(data) + 1


@kernel
def _parse_records(
    data: np.ndarray, batch_headers: np.ndarray, max_bytes: int, out: np.ndarray
) -> tuple[int, int]:
    """Fill a row of `out` for each complete record, and decrement its batch header's record count.
    Return the number of records, or -1 if one is malformed, and the position after the last.

    A record is: length, attributes, time delta, offset delta, key size, key, value size, value,
    headers. A size of -1 means null. A record longer than `max_bytes` is complete once that many
    bytes are available, and those bytes become its value.
    """
    stop = count = 0
    for header in batch_headers:
        while header[0] > 0:
            length, start = _read_varint(data, stop)
            if start > len(data) or min(length, max_bytes) > len(data) - start:
                return count, stop
            if not _MIN_RECORD_BYTES - 1 <= length < 2**31:
                return -1, stop
            stop, row = start + length, out[count]
            timestamp_delta, position = _read_varint(data, start + 1)
            offset_delta, position = _read_varint(data, position)
            row[_OFFSET], row[_TIMESTAMP] = (
                header[1] + offset_delta,
                header[2] + timestamp_delta * header[3],
            )
            if length > max_bytes:
                row[_KEY] = row[_KEY_STOP] = row[_HEADERS] = row[_STOP] = start
                row[_VALUE], row[_VALUE_STOP] = start, start + max_bytes
            else:
                for field in (_KEY, _VALUE):
                    size, position = _read_varint(data, position)
                    if max(size, 0) >= stop - position:
                        return -1, stop
                    row[field], row[field + 1] = position, position + size
                    position += max(size, 0)
                row[_HEADERS], row[_STOP] = position, stop
            header[0] -= 1
            count += 1
    return count, stop
