"""Build record batches without a broker."""

from types import SimpleNamespace

from kafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from ripplewalk.stream.kafka.consumer.record_batches import extract_batches


def build_batches(records):
    """Return a list of one RecordBatch. `records` have an offset, timestamp, key and value."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**31)
    base_offset = records[0].offset
    for record in records:
        builder.append(record.offset - base_offset, record.timestamp, record.key, record.value, [])
    batch = DefaultRecordBatch(base_offset.to_bytes(8) + builder.build()[8:])
    return extract_batches([SimpleNamespace(value=(batch,))])
