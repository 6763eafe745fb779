"""The columnar encoding of edges, used in both blocks and log entries.

A value is a MessagePack array: the number of edges, and the bytes of each field of EDGE as a
column. A constant column stores a single value, so equal weights, missing times and a single
relation use no space per edge. An empty edge array is encoded as zero bytes.
"""

from collections.abc import Iterable

import msgspec
import numpy as np

# "relation" is an index into Head.relations.
EDGE = np.dtype(
    [("src", "<i4"), ("dst", "<i4"), ("weight", "<f8"), ("time", "<f8"), ("relation", "u1")]
)
_FIELDS = EDGE.names or ()
_decode = msgspec.msgpack.Decoder(tuple[int, list[memoryview]]).decode


def pack_edges(edges: np.ndarray) -> bytes:
    if not len(edges):
        return b""
    columns = []
    for name in _FIELDS:
        column = edges[name].tobytes()
        first_value = column[: EDGE[name].itemsize]
        columns.append(first_value if column == first_value * len(edges) else column)
    return msgspec.msgpack.encode((len(edges), columns))


def count_edges(value: bytes) -> int:
    return _decode(value)[0] if value else 0


def unpack_edges(values: Iterable[bytes]) -> np.ndarray:
    """Decode and concatenate `values` into one array of EDGE records."""
    blocks = [_decode(value) for value in values if value]
    edges = np.empty(sum(count for count, _ in blocks), EDGE)
    for field_index, name in enumerate(_FIELDS):
        item_bytes = EDGE[name].itemsize
        buffers = [
            bytes(columns[field_index]) * count
            if len(columns[field_index]) == item_bytes
            else columns[field_index]
            for count, columns in blocks
        ]
        edges[name] = np.frombuffer(b"".join(buffers), EDGE[name])
    return edges
