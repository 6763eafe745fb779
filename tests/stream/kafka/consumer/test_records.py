"""Compare the record parser with kafka-python's on the same bytes."""

import random
import struct
import time
from types import SimpleNamespace

import pytest
from crc32c import crc32c
from kafka import TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError
from kafka.protocol.consumer import IsolationLevel
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatchBuilder
from kafka.record.legacy_records import LegacyRecordBatchBuilder

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES
from ripplewalk.stream.kafka.compat import enable_batch_polling
from ripplewalk.stream.kafka.consumer.record_batches import extract_batches
from ripplewalk.stream.kafka.consumer.records import CHUNK_BYTES, parse_batches

HEADER_BYTES = 61
LOG_APPEND_TIME, CONTROL = 0x08, 0x20


def build_batch(base, records, codec=0, producer=-1, flags=0):
    """Encode a batch from `records`, each an (offset delta, time, key, value, headers) tuple."""
    builder = DefaultRecordBatchBuilder(2, codec, producer >= 0, producer, 0, 0, 1 << 30)
    for record in records:
        builder.append(*record)
    data = builder.build()
    data[22] |= flags
    return update_checksum(base.to_bytes(8) + data[8:])


def update_checksum(data):
    data = bytearray(data)
    data[17:21] = crc32c(data[21:]).to_bytes(4)
    return bytes(data)


def poll_records(data, as_batches, **options):
    consumer = SimpleNamespace(_fetcher=SimpleNamespace(PartitionRecords=Fetcher.PartitionRecords))
    if as_batches:
        enable_batch_polling(consumer)
    partition = TopicPartition("t", 0)
    return consumer._fetcher.PartitionRecords(0, partition, MemoryRecords(data), **options).take()


def parse_records(polled):
    return [
        record for chunk in parse_batches(extract_batches(polled)) for record in chunk.to_records()
    ]


def get_values(records):
    return [record.value for record in records]


def assert_matches_kafka_python(data, **options):
    actual, expected = (
        parse_records(poll_records(data, True, **options)),
        poll_records(data, False, **options),
    )
    assert actual == [
        (record.offset, record.timestamp, record.key, record.value, record.headers)
        for record in expected
    ]
    return actual


def generate_records(rng):
    def generate_bytes():
        return rng.choice([None, b"", rng.randbytes(5), b"x" * rng.choice([63, 64, 9000])])

    deltas = sorted(rng.sample(range(20_000), rng.randint(1, 30)))  # simulate compaction gaps
    headers = [[], [("name", b"value"), ("null", None)]]
    return [
        (
            offset_delta,
            rng.randrange(2**42),
            generate_bytes(),
            generate_bytes(),
            rng.choice(headers),
        )
        for offset_delta in deltas
    ]


@pytest.mark.parametrize("seed", range(10))
def test_random_batches_parse_identically_to_kafka_python(seed, monkeypatch):
    monkeypatch.setattr(
        "ripplewalk.stream.kafka.consumer.records.CHUNK_BYTES", [CHUNK_BYTES, 50, 5000][seed % 3]
    )
    rng = random.Random(seed)
    flags = [0, 0, LOG_APPEND_TIME]
    assert_matches_kafka_python(
        b"".join(
            build_batch(
                2**40 + 20_000 * codec, generate_records(rng), codec, flags=rng.choice(flags)
            )
            for codec in range(5)
        )
    )


def test_aborted_records_and_markers_are_omitted():
    def build_marker(base, producer, marker_type):
        records = [(0, 1, struct.pack(">hh", 0, marker_type), bytes(6), [])]
        return build_batch(base, records, producer=producer, flags=CONTROL)

    data = build_batch(0, [(0, 1, None, b"aborted", [])], producer=7)
    data += (
        build_batch(1, [(0, 1, None, b"kept", [])], producer=8)
        + build_marker(2, 7, 0)
        + build_marker(3, 8, 1)
    )
    data += build_batch(4, [(0, 1, None, b"retried", [])], producer=7) + build_marker(5, 7, 1)
    aborted = [SimpleNamespace(producer_id=7, first_offset=0)]
    committed = IsolationLevel.READ_COMMITTED
    records = assert_matches_kafka_python(
        data, isolation_level=committed, aborted_transactions=aborted
    )
    assert get_values(records) == [b"kept", b"retried"]


@pytest.mark.parametrize("flags", [0, CONTROL], ids=["data", "marker"])
def test_batch_emptied_by_compaction_is_skipped(flags):
    data = build_batch(0, [], producer=7, flags=flags) + build_batch(1, [(0, 1, None, b"kept", [])])
    fetched = poll_records(data, True, isolation_level=IsolationLevel.READ_COMMITTED)
    assert get_values(parse_records(fetched)) == [b"kept"]


@pytest.mark.parametrize("magic", [0, 1])
@pytest.mark.parametrize("codec", [0, 1], ids=["uncompressed", "gzip"])
def test_legacy_message_format_raises_with_partition_and_offset(magic, codec):
    builder = LegacyRecordBatchBuilder(magic, codec, 1 << 20)
    builder.append(0, 5, b"key", b"old")
    data = bytes(builder.build()) + build_batch(1, [(0, 6, None, b"new", [])])
    with pytest.raises(RipplewalkError, match=r"t:0: .* offset 0 .* older than Kafka 0\.11"):
        extract_batches(poll_records(data, True))


def test_checksum_mismatch_raises():
    with pytest.raises(CorruptRecordError):
        poll_records(build_batch(0, [(0, 1, None, b"value", [])])[:-2] + b"X\0", True)


def test_malformed_records_raise_or_stay_within_batch_bounds():
    rng, error_count = random.Random(0), 0
    valid_batch = build_batch(0, [(index, index, b"key", b"value", []) for index in range(5)])
    for _ in range(3000):
        data = bytearray(valid_batch)
        index = rng.randrange(
            HEADER_BYTES - 4, len(data)
        )  # corrupt the record count field or any later byte
        corrupt_bytes = rng.choice(
            [rng.randbytes(1), b"\xff" * 12, b"\xfe" + b"\xff" * 8 + b"\x01"]
        )
        data[index : index + len(corrupt_bytes)] = corrupt_bytes
        try:
            records = parse_records(poll_records(update_checksum(data[: len(valid_batch)]), True))
        except CorruptRecordError:
            error_count += 1
        else:
            assert len(records) == 5
            assert all(value in data for value in filter(None, get_values(records)))
    assert error_count > 1000


def test_non_utf8_header_name_does_not_stop_parsing():
    data = build_batch(0, [(0, 5, b"key", b"bad", [("na?me", b"\xff")]), (1, 5, None, b"next", [])])
    first, second = parse_records(
        poll_records(update_checksum(data.replace(b"na?me", b"na\xffme")), True)
    )
    assert (first.key, first.value, first.headers) == (b"key", b"bad", [("na\ufffdme", b"\xff")])
    assert second.value == b"next"


def test_header_lookup_returns_last_value_for_name():
    headers = [[("id", b"1"), ("id", b"2")], [], [("other", b"3"), ("id", None)]]
    data = build_batch(
        0, [(index, 5, None, b"", record_headers) for index, record_headers in enumerate(headers)]
    )
    [records] = parse_batches(extract_batches(poll_records(data, True)))
    assert records.get_header_values("id") == [b"2", None, None]


@pytest.mark.parametrize("codec", [1, 3, 4], ids=["gzip", "lz4", "zstd"])
def test_highly_compressed_batch_is_decompressed_in_bounded_chunks(codec):
    sizes = [200_000] * 100 + [3 * MAX_RECORD_BYTES, 4]
    data = build_batch(
        0, [(index, 5, None, bytes(size), []) for index, size in enumerate(sizes)], codec
    )
    *chunks, last = parse_batches(extract_batches(poll_records(data, True)))
    *chunks, oversized = chunks
    assert max(len(chunk.data) for chunk in chunks) < 3 * CHUNK_BYTES
    assert [len(value) for chunk in chunks for value in chunk.values] == sizes[:100]
    assert MAX_RECORD_BYTES < len(oversized.values[0]) <= len(oversized.data) < 2 * MAX_RECORD_BYTES
    assert (last.offsets.tolist(), last.values) == ([101], [bytes(4)])


def test_missing_or_future_timestamp_is_replaced_by_current_time():
    start_time = time.time()
    data = build_batch(
        0, [(index, timestamp, None, b"", []) for index, timestamp in enumerate([5000, -1, 2**42])]
    )
    [records] = parse_batches(extract_batches(poll_records(data, True)))
    assert records.ordering_times[0] == 5
    assert all(start_time <= seconds <= time.time() for seconds in records.ordering_times[1:])


def test_bytes_read_is_reported_to_kafka_python_for_partition_rotation():
    consumer, byte_counts = SimpleNamespace(_fetcher=SimpleNamespace()), []
    enable_batch_polling(consumer)
    data = build_batch(0, [(0, 1, None, b"value", [])])
    consumer._fetcher.PartitionRecords(
        0,
        TopicPartition("t", 0),
        MemoryRecords(data),
        on_drain=lambda records: byte_counts.append(records.bytes_read),
    ).take()
    assert byte_counts == [len(data)]
