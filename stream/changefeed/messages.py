"""The records of the change feed. docs/scaling.md describes them for other consumers."""

from typing import Annotated, Any, NamedTuple

import msgspec

from ripplewalk.engine.ranker.activity import SUMMARY
from ripplewalk.engine.ranker.network import PARAMETER_COUNT

# Vertex ids are never empty, so the empty key is reserved for the writer's status record.
STATUS_KEY = b""
_ACTIVITY_LENGTH = msgspec.Meta(min_length=SUMMARY.itemsize, max_length=SUMMARY.itemsize)
_RANKER_LENGTH = msgspec.Meta(min_length=4 * PARAMETER_COUNT, max_length=4 * PARAMETER_COUNT)


class WriterId(NamedTuple):
    """Identifies a record's writer. It is stored in headers, because a tombstone has no value."""

    space_id: str
    epoch: int

    def to_headers(self) -> list[tuple[str, bytes]]:
        return [("space_id", self.space_id.encode()), ("epoch", b"%d" % self.epoch)]

    @classmethod
    def from_record(cls, record: Any) -> WriterId | None:
        """Parse the headers of `record`. Return None if a ripplewalk writer did not produce it."""
        headers = dict(record.headers)
        try:
            return cls(headers["space_id"].decode(), int(headers["epoch"]))
        except KeyError, AttributeError, ValueError:
            return None


class VertexRecord(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A vertex's vectors by model: little-endian float32, base64-encoded in JSON."""

    space_id: str
    trained_at: float | None
    vectors: dict[str, bytes]
    context: dict[str, bytes] = {}  # only for models whose link scores use context vectors
    isolated: bool = False  # true if the vertex has no edge to another vertex
    # One SUMMARY record of activity counts, which replicas use for recommendations.
    activity: Annotated[bytes, _ACTIVITY_LENGTH]


class StatusHeader(msgspec.Struct, frozen=True):
    """The fields that a status record has in every version of the feed."""

    space_id: str
    # Keys are hashed over this many partitions, so that adding partitions later moves no key.
    partitions: Annotated[int, msgspec.Meta(ge=1)]


class StatusRecord(StatusHeader, frozen=True):
    """The writer's status record. Sent to every partition, as Kafka orders only within one."""

    # True if the partition, up to this offset, has every vertex of this space and no other space.
    complete: bool
    widths: dict[str, int]
    link_model: str
    directed: bool
    # The weights of the ranker's light network as float32, which replicas use.
    ranker: Annotated[bytes, _RANKER_LENGTH]

    def is_consistent_with(self, other: StatusHeader | None) -> bool:
        """Return whether `other` is equal except for `ranker`, which changes during training."""
        return (
            isinstance(other, StatusRecord)
            and msgspec.structs.replace(other, ranker=self.ranker) == self
        )


encode_record = msgspec.json.Encoder().encode
decode_vertex = msgspec.json.Decoder(VertexRecord).decode


def decode_status_record(value: bytes) -> StatusHeader:
    """Decode a StatusRecord, or only the header of a status record in another version's format.

    A feed in such a format is never complete, so the writer republishes it. The header's partition
    count sends each key to the same partition as before, where it replaces the old record.
    """
    try:
        return msgspec.json.decode(value, type=StatusRecord)
    except msgspec.ValidationError:
        return msgspec.json.decode(value, type=StatusHeader)
