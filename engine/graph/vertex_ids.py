"""The vertex id of each row, as UTF-8 in one buffer. A Python string would take 60 bytes more.

This module does not load Numba, so commands that only read a state start quickly.
"""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array

# The location of an id's bytes. `length` includes a terminating zero byte, so a length
# of 0 means that the row has no id.
SPAN = np.dtype([("start", "i8"), ("length", "i4")])
_DELETED_BYTE = b"\xff"  # overwrites the bytes of a removed id; never occurs in valid UTF-8
_CHUNK_ROWS = 1 << 12  # a reader holds the lock for this many rows at a time
_CHUNK_BYTES = 1 << 20


class EncodedIds(NamedTuple):
    """A batch of ids in the format that kernels take."""

    data: bytearray
    spans: np.ndarray


def encode_ids(vertex_ids: Sequence[str] | np.ndarray) -> EncodedIds:
    data = bytearray(_encode_utf8("\0".join(vertex_ids)))
    data += b"\0" if len(vertex_ids) else b""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0) + 1
    if len(ends) != len(vertex_ids):  # an id contains a zero byte
        ends = np.cumsum([len(_encode_utf8(vertex_id)) + 1 for vertex_id in vertex_ids])
    spans = np.zeros(len(vertex_ids), SPAN)
    spans["start"][1:] = ends[:-1]
    spans["length"] = ends - spans["start"]
    return EncodedIds(data, spans)


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class VertexIdArray(Sequence[str | None]):
    """A sequence of ids or None, with NumPy indexing. Supports one writer and many readers."""

    def __init__(self, capacity: int) -> None:
        self.lock = threading.RLock()  # guards `encoded`, whose buffer can be reallocated
        self.encoded = EncodedIds(bytearray(), reserve_array(max(capacity, 1), SPAN))
        self._row_count = self._deleted_bytes = 0

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self._decode_rows([rows])[0]
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self._row_count))
        vertex_ids = np.empty(len(rows), object)
        for offset in range(0, len(rows), _CHUNK_ROWS):
            vertex_ids[offset : offset + _CHUNK_ROWS] = self._decode_rows(
                rows[offset : offset + _CHUNK_ROWS]
            )
        return vertex_ids

    def __iter__(self) -> Iterator[str | None]:
        for offset in range(0, self._row_count, _CHUNK_ROWS):
            yield from self._decode_rows(slice(offset, offset + _CHUNK_ROWS))

    def assign_ids(self, rows: np.ndarray, vertex_ids: Sequence[str | None]) -> None:
        """Replace the ids of `rows`, which must be distinct. The old ids' bytes are overwritten."""
        present_ids = [vertex_id for vertex_id in vertex_ids if vertex_id is not None]
        assigned_rows = (
            rows
            if len(present_ids) == len(rows)
            else rows[[vertex_id is not None for vertex_id in vertex_ids]]
        )
        (data, spans), new_ids = self.encoded, encode_ids(present_ids)
        with self.lock:
            old_spans = spans[rows]
            for start, length in old_spans[old_spans["length"] > 0].tolist():
                data[start : start + length] = _DELETED_BYTE * length
                self._deleted_bytes += length
            spans[rows] = 0, 0
            # Compaction reads every byte and row, so it is deferred until its cost is amortized.
            if 3 * self._deleted_bytes > len(data) + self._row_count:
                self._compact_buffer()
            new_ids.spans["start"] += len(data)
            data += new_ids.data
            spans[assigned_rows] = new_ids.spans
            self._row_count = max(self._row_count, int(rows.max(initial=-1)) + 1)

    def get_used_rows(self) -> np.ndarray:
        """Return the rows that have an id."""
        return np.flatnonzero(self.encoded.spans["length"][: self._row_count])

    def copy(self) -> VertexIdArray:
        with self.lock:
            copy = VertexIdArray(self._row_count)
            copy.encoded.data.extend(self.encoded.data)
            copy.encoded.spans[: self._row_count] = self.encoded.spans[: self._row_count]
            copy._row_count, copy._deleted_bytes = self._row_count, self._deleted_bytes
        return copy

    def has_prefix(self, prefix: str, rows: np.ndarray) -> np.ndarray:
        """Return, for each of `rows`, whether its id starts with `prefix`."""
        prefix_bytes, matches = _encode_utf8(prefix), np.zeros(len(rows), np.bool_)
        for offset in range(0, len(rows), _CHUNK_ROWS):
            with self.lock:
                matches[
                    offset
                    + self._find_prefix_matches(prefix_bytes, rows[offset : offset + _CHUNK_ROWS])
                ] = True
        return matches

    def find_row(self, vertex_id: str) -> int | None:
        """Find the row of `vertex_id` by a linear scan. Use `IdTable` for bulk look-ups."""
        rows = np.flatnonzero(
            self.encoded.spans["length"][: self._row_count] == len(_encode_utf8(vertex_id)) + 1
        )
        return next(iter(rows[self.has_prefix(vertex_id, rows)].tolist()), None)

    def _find_prefix_matches(self, prefix: bytes, rows: np.ndarray) -> np.ndarray:
        # The buffer cannot be resized while an array views it, so the view must not escape.
        data, spans = np.frombuffer(self.encoded.data, np.uint8), self.encoded.spans
        indices, starts = np.flatnonzero(spans["length"][rows] > len(prefix)), spans["start"][rows]
        for offset, byte in enumerate(prefix):
            if not len(indices := indices[data[starts[indices] + offset] == byte]):
                break
        return indices

    def _decode_rows(self, rows: Any) -> list[str | None]:
        data, spans = self.encoded
        with self.lock:
            selected_spans = spans[: self._row_count][rows]
            pairs = zip(
                selected_spans["start"].tolist(), selected_spans["length"].tolist(), strict=True
            )
            chunks = [
                data[start : start + length - 1] if length else None for start, length in pairs
            ]
        return [
            None if chunk is None else chunk.decode("utf-8", "surrogatepass") for chunk in chunks
        ]

    def _compact_buffer(self) -> None:
        """Remove the bytes of deleted ids from the buffer, in place."""
        (data, spans), end = self.encoded, 0
        for offset in range(0, len(data), _CHUNK_BYTES):
            live = data[offset : offset + _CHUNK_BYTES].translate(None, _DELETED_BYTE)
            data[end : end + len(live)] = live
            end += len(live)
        np.frombuffer(data, np.uint8)[end:] = 0  # erase the stale copies of the moved ids
        del data[end:]
        order = np.argsort(spans["start"][: self._row_count])
        lengths = spans["length"][order]
        spans["start"][order] = np.cumsum(lengths) - lengths
        self._deleted_bytes = 0
