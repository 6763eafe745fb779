"""Erasure semantics under any order of partition reads, restarts, restores and failovers."""

import shutil
import time
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ripplewalk.engine.erasure.history import TimestampHistory
from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events, Reject
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    build_erase_event,
    build_test_batch,
    get_edge_map,
    open_test_pipeline,
)

VERTICES, PARTITIONS = "abcd", 3
SMALL_SETTINGS = {"dimensions": 16, "models": ["line1"]}


def make_log_batch(log, partition, start, stop, reread_before=0):
    """Build a batch from `log`, a list of (timestamp, [(op, src, dst), ...]) records."""
    rows = [
        (offset, log[offset][0], *event)
        for offset in range(start, stop)
        for event in log[offset][1]
    ]
    offsets, timestamps, ops, src, dst = map(list, zip(*rows, strict=True))
    events = replace(Events.from_columns(src, dst, op=ops), offset=np.array(offsets))
    times = np.array(timestamps, float)
    return Batch(f"t:{partition}", events, {"offset": stop}, [], 0, 0, times, reread_before)


def apply_records(pipeline, logs, partition, count):
    """Apply the next `count` records of `partition`, with any reread, as the daemon does."""
    pipeline.store.commit_changes()
    offsets = [
        pipeline.store.positions.get(f"t:{p}", {"offset": 0})["offset"] for p in range(len(logs))
    ]
    start, stop = offsets[partition], min(offsets[partition] + count, len(logs[partition]))
    if start < stop:
        batch, reread_batches = make_log_batch(logs[partition], partition, start, stop, start), []
        if reread := pipeline.store.plan_reread(batch):
            start_offsets = {int(source[2:]): offset for source, offset in reread.starts.items()}
            reread_batches = reread.filter_batches(
                make_log_batch(logs[p], p, first, offsets[p], offsets[p])
                for p, first in start_offsets.items()
            )
        pipeline.apply_batch(batch, reread_batches)


def compute_expected_graph(logs):
    events = [
        (partition, (offset, index), timestamp, *event)
        for partition, log in enumerate(logs)
        for offset, (timestamp, record) in enumerate(log)
        for index, event in enumerate(record)
    ]
    weights = Counter()
    for partition, position, timestamp, op, src, dst in events:
        is_later = all(
            position > erase_position
            if partition == erase_partition
            else timestamp > erase_timestamp
            for erase_partition, erase_position, erase_timestamp, erase_op, erased, _ in events
            if erase_op == ERASE and erased in (src, dst)
        )
        if op != ERASE and is_later:
            weights[src, dst] = weights[src, dst] + 1 if op == ADD else 0
    return +weights


def make_record_strategy(partition):
    """Return a record strategy with each pair in one partition, as if the key were the pair."""
    pairs = [(a, b) for a in VERTICES for b in VERTICES if a <= b][partition::PARTITIONS]
    change = st.tuples(st.sampled_from([ADD, ADD, ADD, REMOVE]), st.sampled_from(pairs))
    change = change.map(lambda drawn: (drawn[0], *drawn[1]))
    erase = st.sampled_from(VERTICES).map(lambda vertex: (ERASE, vertex, vertex))
    event = st.integers(0, 5).flatmap(lambda choice: change if choice else erase)
    record = st.tuples(st.integers(1, 30), st.lists(event, min_size=1, max_size=3))
    return st.lists(record, min_size=2, max_size=8)


READ = st.tuples(st.integers(0, PARTITIONS - 1), st.integers(1, 4))
STEPS = st.lists(
    st.one_of(READ, READ, st.sampled_from(["crash", "backup", "restore"])), max_size=14
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(*map(make_record_strategy, range(PARTITIONS))),
    STEPS,
    st.permutations(range(PARTITIONS)),
)
def test_only_events_later_than_every_erase_remain(tmp_path_factory, logs, steps, order):
    directory = tmp_path_factory.mktemp("erasure")
    pipeline = open_test_pipeline(directory / "state", **SMALL_SETTINGS)
    for step in steps:
        if step == "backup":
            create_backup(pipeline.store.directory, directory / "backup")
        elif isinstance(step, tuple):
            apply_records(pipeline, logs, *step)
        else:
            pipeline.close()
            if step == "restore":  # without a backup, restore creates a new state for the topic
                shutil.rmtree(pipeline.store.directory)
                if (directory / "backup").exists():
                    create_backup(directory / "backup", pipeline.store.directory)
            pipeline = open_test_pipeline(pipeline.store.directory, **SMALL_SETTINGS)
    for partition in order:
        apply_records(pipeline, logs, partition, 100)
    graph = {pair: weight for pair, (weight, _) in get_edge_map(pipeline).items()}
    pipeline.close()
    assert graph == compute_expected_graph(logs)
    assert pipeline.store.counters.applied == sum(len(record) for log in logs for _, record in log)


def test_reread_record_does_not_restore_erased_edges(tmp_path):
    log = [(50, [(ADD, "a", "b")]), (10, [(ERASE, "a", "a")]), (5, [(ADD, "a", "c")])]
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(make_log_batch(log, 0, 1, 3))
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(make_log_batch(log, 0, 0, 1, reread_before=3))
        assert (list(get_edge_map(pipeline)), pipeline.store.counters.outdated) == ([("a", "c")], 1)


def test_reread_erase_requests_the_later_records(tmp_path):
    log = [(1, [(ADD, "a", "b")]), (2, [(ERASE, "a", "a")]), (3, [(ADD, "a", "c")])]
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(make_log_batch(log, 0, 0, 1))
        pipeline.apply_batch(make_log_batch(log, 0, 2, 3))
        erase = make_log_batch(log, 0, 1, 2, reread_before=3)
        reread = pipeline.store.plan_reread(erase)
        assert reread.starts == {"t:0": 1}
        pipeline.apply_batch(
            erase, reread.filter_batches([make_log_batch(log, 0, 2, 3, reread_before=3)])
        )
        assert list(get_edge_map(pipeline)) == [("a", "c")]


@pytest.mark.parametrize(("vertex", "rereads"), [("quiet", False), ("busy", True)])
def test_erase_triggers_reread_only_if_its_vertex_has_later_events(tmp_path, vertex, rereads):
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(
            make_log_batch([(1, [(ADD, "quiet", "x")]), (9, [(ADD, "busy", "x")])], 0, 0, 2)
        )
        assert (
            bool(
                pipeline.store.plan_reread(
                    make_log_batch([(5, [(ERASE, vertex, vertex)])], 1, 0, 1)
                )
            )
            == rereads
        )


def test_history_is_bounded_and_rereads_at_most_twice_the_minimum():
    history, log = TimestampHistory({}, 1), [(offset, [(ADD, "a", "b")]) for offset in range(5000)]
    for offset in range(len(log)):
        history.record_segment(make_log_batch(log, 0, offset, offset + 1))
    assert len(history.segments["t:0"]) < 100
    history = TimestampHistory(history.segments, 1)
    for lag in (1, 7, 300, 2000):
        erase = make_log_batch([(4999 - lag, [(ERASE, "a", "a")])], 1, 0, 1)
        start = history.plan_reread(erase, np.zeros(1, int)).starts["t:0"]
        assert lag <= 5000 - start <= 2 * lag + 1


def test_tombstone_contains_no_id_and_never_expires(tmp_path, monkeypatch):
    secret = "Zq8#kW2!pL5@xN9$"
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(make_log_batch([(5, [(ERASE, secret, secret)])], 0, 0, 1))
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.iterdir())
    with StateReader.open_state(tmp_path) as reader:
        assert len(reader.read_tombstones()) == 1
    later = time.time() + 3650 * 86400
    monkeypatch.setattr("time.time", lambda: later)
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(make_log_batch([(9, [(ADD, "a", "b")])], 1, 0, 1))
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(make_log_batch([(4, [(ADD, secret, "b")])], 2, 0, 1))
        assert list(get_edge_map(pipeline)) == [("a", "b")]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.tuples(*map(make_record_strategy, range(PARTITIONS))), st.lists(READ, max_size=8))
def test_lookahead_never_applies_an_event_that_is_erased_later(tmp_path_factory, logs, steps):
    directory, expected = tmp_path_factory.mktemp("lookahead"), compute_expected_graph(logs)
    with open_test_pipeline(directory, **SMALL_SETTINGS) as pipeline:
        for partition, log in enumerate(logs):
            pipeline.apply_batch(make_log_batch(log, partition, 0, len(log)).to_lookahead())
    with open_test_pipeline(directory) as pipeline:
        for step in [*steps, *((partition, 100) for partition in range(PARTITIONS))]:
            apply_records(pipeline, logs, *step)
        assert {pair: weight for pair, (weight, _) in get_edge_map(pipeline).items()} == expected
        assert (
            pipeline.store.head.erasures <= PARTITIONS
        )  # the erase events must not be applied twice


@pytest.mark.parametrize(("topic_id", "expected"), [("old", ["d"]), ("new", ["b", "c", "d"])])
def test_end_positions_order_records_with_future_timestamps(tmp_path, topic_id, expected):
    end_positions = {10.0: {"t:0": {"offset": 2, "topic_id": "old"}}}
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        erase = make_log_batch([(10, [(ERASE, "a", "a")])], 1, 0, 1)
        pipeline.apply_batch(replace(erase, end_positions=end_positions))
    create_backup(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    with open_test_pipeline(copy) as pipeline:
        edges = make_log_batch([(600, [(ADD, "a", dst)]) for dst in "bcd"], 0, 0, 3)
        pipeline.apply_batch(replace(edges, position={"offset": 3, "topic_id": topic_id}))
        assert sorted(dst for _, dst in get_edge_map(pipeline)) == expected


ERASED_ID = "+1 555/é😀"


@pytest.mark.parametrize("is_erased_first", [True, False])
@pytest.mark.parametrize(
    "raw",
    [
        b'{"src": "%s", "dst": }' % ERASED_ID.encode(),
        rb'{"src": "\u002B1\u0020555\/\u00E9\ud83d\ude00"}',
        b'{"dst: 1, "src": "%s' % ERASED_ID.encode(),
        b"x, %s ,heavy" % ERASED_ID.encode(),
        b"%s\tx\theavy" % ERASED_ID.encode(),
        b"\0\0\0\0\1%c%s\2x" % (2 * len(ERASED_ID.encode()), ERASED_ID.encode()),
    ],
    ids=["json", "json escapes", "stray quote", "csv", "tsv", "avro"],
)
def test_no_stored_reject_contains_an_erased_id(tmp_path, raw, is_erased_first):
    rejects = build_test_batch(
        rejects=[Reject(1, "invalid", raw), Reject(2, "invalid", b'{"src": "bob"}')]
    )
    batches = [rejects, build_test_batch(build_erase_event(f"user:{ERASED_ID}"), source="edges:1")]
    for next_batch in reversed(batches) if is_erased_first else batches:
        with open_test_pipeline(tmp_path, ["user:"], **SMALL_SETTINGS) as pipeline:
            pipeline.apply_batch(next_batch)
    with StateReader.open_state(tmp_path) as reader:
        assert [r.raw for r in reader.read_rejects().values() if r.raw] == [b'{"src": "bob"}']
        assert reader.counters.rejected == 2
