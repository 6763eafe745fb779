"""Fetched record batches, still compressed, with checksums verified and aborted transactions
removed. See `compat.enable_batch_polling`."""

import gzip
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lz4.frame
import zstandard
from kafka.errors import CorruptRecordError

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.kafka import compat
from ripplewalk.stream.kafka.compat import DefaultRecordBatch, snappy_decode

_DECOMPRESSORS: dict[int, Callable[[io.BytesIO], Any]] = {
    DefaultRecordBatch.CODEC_GZIP: lambda file: gzip.GzipFile(fileobj=file),
    # Snappy has no streaming decompression, but its maximum expansion ratio is about 20.
    DefaultRecordBatch.CODEC_SNAPPY: lambda file: io.BytesIO(snappy_decode(file.read())),
    DefaultRecordBatch.CODEC_LZ4: lz4.frame.open,
    DefaultRecordBatch.CODEC_ZSTD: lambda file: zstandard.open(file, "rb"),
}


class RecordBatch(NamedTuple):
    # The record count, base offset, base timestamp, and whether records' timestamp deltas apply.
    header: tuple[int, int, int, bool]
    codec: int
    payload: memoryview

    def iter_chunks(self, max_bytes: int) -> Iterator[bytes | memoryview]:
        """Yield the decompressed payload in chunks of at most `max_bytes`."""
        if not self.codec:
            yield from (
                self.payload[start : start + max_bytes]
                for start in range(0, len(self.payload), max_bytes)
            )
            return
        try:
            file = _DECOMPRESSORS[self.codec](io.BytesIO(self.payload))
            while chunk := file.read(max_bytes):
                yield chunk
        except Exception as error:  # the codecs have no common exception type
            raise CorruptRecordError(
                f"the batch at offset {self.header[1]} cannot be decompressed: {error!r}"
            ) from None


def extract_batches(polled: list[Any]) -> list[RecordBatch]:
    """Return the batches in one partition's poll result. Raise RipplewalkError if it contains a
    record in message format v0 or v1, which kafka-python returns individually."""
    for record in polled:
        if not isinstance(record.value, tuple):
            raise RipplewalkError(
                f"{record.topic}:{record.partition}: the record at offset {record.offset} has a"
                " message format older than Kafka 0.11, which is not supported. Copy the records"
                " to a topic with message format v2, and check that kafka.options.api_version is"
                " unset or at least 0.11"
            )
    return [_convert_batch(*record.value) for record in polled]


def _convert_batch(batch: Any) -> RecordBatch:
    has_create_times = batch.timestamp_type != batch.LOG_APPEND_TIME
    base_timestamp = batch.first_timestamp if has_create_times else batch.max_timestamp
    header = batch.records_count, batch.base_offset, base_timestamp, has_create_times
    return RecordBatch(header, batch.compression_type, compat.get_batch_payload(batch))
