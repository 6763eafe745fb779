import json
from collections import namedtuple
from itertools import count

import pytest
from kafka import TopicPartition

from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.consumer.batcher import decode_records
from ripplewalk.stream.kafka.consumer.cursor import Cursor
from ripplewalk.stream.kafka.consumer.merge import PartitionMerger, split_at_erases
from ripplewalk.stream.kafka.consumer.records import parse_batches
from tests.stream.kafka.record_builder import build_batches

pytestmark = pytest.mark.fast

Record = namedtuple("Polled", "offset timestamp key value")


def make_batches(*timestamps, values=None):
    """Build record batches in which each record's offset equals its timestamp."""
    values = values or {}
    edge = {"src": "x", "dst": "y"}
    return build_batches(
        [
            Record(timestamp, timestamp, None, json.dumps(values.get(timestamp, edge)).encode())
            for timestamp in timestamps
        ]
    )


def get_offsets(merged):
    return {partition: records.offsets.tolist() for partition, records in merged.items()}


def test_merge_waits_for_earlier_records_of_lagging_partition():
    merge = PartitionMerger()
    merge.add_batches("a", make_batches(10, 30, 50))
    assert merge.pop_records({"b"}) == {}
    merge.add_batches("b", make_batches(20, 35))
    assert get_offsets(merge.pop_records({"b"})) == {"a": [10, 30], "b": [20, 35]}
    assert merge.pop_records({"b"}) == {}
    assert get_offsets(merge.pop_records(set())) == {"a": [50]}
    assert not merge


def test_stalled_partition_times_out_only_once():
    merge = PartitionMerger(count().__next__)
    merge.add_batches("a", make_batches(10))
    assert [len(merge.pop_records({"b"})) for _ in range(5)] == [0, 0, 0, 0, 1]
    merge.add_batches("a", make_batches(20))
    assert get_offsets(merge.pop_records({"b"})) == {"a": [20]}


def test_partitions_are_split_only_at_erase_of_shared_vertex():
    def decode_partition(*timestamps, values):
        [records] = parse_batches(make_batches(*timestamps, values=values))
        cursor = Cursor(TopicPartition("edges", 0), {"offset": 0}, is_stored=True)
        return records, decode_records(Decoder(InputSettings()), cursor, records).events

    edge = {"src": "v", "dst": "w"}
    decoded_records = {
        "a": decode_partition(10, 30, 50, values={10: edge, 50: edge}),
        "b": decode_partition(20, 40, 60, values={40: {"src": "v", "op": "erase"}}),
        "c": decode_partition(15, 55, values={55: {"src": "nobody", "op": "erase"}}),
    }
    order = [(name, records.offsets.tolist()) for name, records in split_at_erases(decoded_records)]
    assert order == [("a", [10, 30]), ("b", [20, 40]), ("a", [50]), ("b", [60]), ("c", [15, 55])]
