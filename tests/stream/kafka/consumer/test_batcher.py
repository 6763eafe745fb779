"""Tests of the circuit breaker. They use real decoding and no broker, to allow any poll order."""

import json
import random
from collections import Counter, namedtuple
from unittest.mock import ANY

import pytest
from kafka import TopicPartition

from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.consumer.batcher import Batcher
from ripplewalk.stream.kafka.consumer.cursor import Cursor
from ripplewalk.stream.kafka.consumer.records import parse_batches
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.stream.kafka.record_builder import build_batches

Record = namedtuple("Record", "offset key value timestamp")


def read_partitions(stored, logs, src="src", poll=10_000, pause=True, stop_after=None, step=1):
    """Read the partitions round-robin, `poll` records at a time. Return any pause reason."""
    batcher = Batcher(Decoder(InputSettings(src=src)), None, pause)
    for partition_id in range(len(logs)):
        position = stored.positions.get(f"t:{partition_id}", {"offset": 0})
        batcher.cursors[partition_id] = Cursor(
            TopicPartition("t", partition_id), position, is_stored=True
        )
    records = [
        [
            Record(index * step, None, json.dumps(value).encode(), -1)
            for index, value in enumerate(log)
        ]
        for log in logs
    ]
    for _ in range(stop_after or max(map(len, logs)) // poll + 1):
        for cursor, log in zip(batcher.cursors.values(), records, strict=True):
            start_index = -(-cursor.next_offset // step)
            if (polled := log[start_index : start_index + poll]) and not batcher.pause_reason:
                [chunk] = parse_batches(build_batches(polled))
                for batch in batcher.build_batches(
                    cursor, chunk, batcher.decode_unapplied_records(cursor, chunk)
                ):
                    stored.apply_batch(batch)
    return batcher.pause_reason


@pytest.mark.parametrize("step", [1, 2], ids=["dense offsets", "transaction markers between"])
@pytest.mark.parametrize("poll", [3, 250, 10_000])
def test_renamed_field_loses_no_edges_for_any_poll_size(poll, step):
    logs = [
        make_edges(start, start + 500) + make_edges(start + 500, start + 1000, "from")
        for start in (0, 1000, 2000)
    ]
    stored = InMemoryState()
    if poll == 10_000:  # another partition's valid records follow each run of rejected records
        assert not read_partitions(stored, logs, poll=poll, step=step)
    else:
        assert "is paused" in read_partitions(stored, logs, poll=poll, step=step)
        assert max(stored.offsets) <= 500 * step
    assert not read_partitions(stored, logs, "from", poll, step=step)
    assert stored.pairs == count_pairs(0, 3000)


def test_position_stops_at_first_reject_when_breaker_trips():
    stored = InMemoryState()
    reason = read_partitions(stored, [make_edges(0, 50) + make_edges(50, 3000, "from")])
    assert "t:0 at offset 50" in reason
    assert "src" in reason
    assert (stored.positions, stored.rejects) == ({"t:0": {"offset": 50, "last": [49, ANY]}}, [])


def test_valid_records_among_rejects_are_applied_once():
    log = [
        make_edges(start, start + 1, "from" if start % 30 else "src")[0] for start in range(1500)
    ]
    stored = InMemoryState()
    assert read_partitions(stored, [log], poll=7)
    read_partitions(stored, [[{"from": edge.get("src"), **edge} for edge in log]], "from", poll=7)
    assert stored.pairs == count_pairs(0, 1500)


def test_restart_preserves_breaker_state_and_reject_count():
    stored, log = InMemoryState(), make_edges(0, 1200, "from")
    reasons = [read_partitions(stored, [log[:end]], poll=50) for end in (300, 600, 900, 1200, 1200)]
    assert [bool(reason) for reason in reasons] == [False, False, False, True, True]
    assert stored.offsets == [0]
    assert [reject.offset for reject in stored.rejects] == list(range(900))


def test_skip_mode_records_all_rejects_and_keeps_position_compact():
    stored, log = InMemoryState(), make_edges(0, 5000, "from") + make_edges(0, 1000)
    assert read_partitions(stored, [log], poll=100)
    assert not read_partitions(stored, [log], poll=100, pause=False)
    assert stored.pairs == count_pairs(0, 1000)
    assert [reject.offset for reject in stored.rejects] == list(range(5000))
    assert stored.positions == {"t:0": {"offset": 6000, "last": [5999, ANY]}}


def test_partially_rejected_records_do_not_trip_breaker_and_are_not_reread():
    stored, log = InMemoryState(), [[edge, {"src": "alone"}] for edge in make_edges(0, 1500)]
    assert not read_partitions(stored, [log])
    assert not read_partitions(stored, [log])
    assert (stored.pairs, len(stored.rejects)) == (count_pairs(0, 1500), 1500)


@pytest.mark.parametrize("seed", range(5))
def test_rejects_below_threshold_are_counted_once_across_restarts(seed):
    rng = random.Random(seed)
    logs = [
        [edge if rng.random() < 0.2 else {} for edge in make_edges(start, start + 1500)]
        for start in range(0, 4500, 1500)
    ]
    stored = InMemoryState()
    for _ in range(8):
        assert not read_partitions(
            stored, logs, poll=rng.randint(1, 400), stop_after=rng.randint(1, 5)
        )
    read_partitions(stored, logs, poll=500)
    valid_pairs = Counter((edge["src"], edge["dst"]) for log in logs for edge in log if edge)
    assert (stored.pairs, len(stored.rejects)) == (valid_pairs, 4500 - valid_pairs.total())
