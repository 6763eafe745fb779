"""In-process tests of `run --until` and `--snapshot-every`, with real readers and a real state."""

import gzip
import json
import os
import threading
from collections import Counter
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.times import format_time
from ripplewalk.stream.commands.run import _parse_until
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon import daemon
from ripplewalk.stream.files import blocks, edges, parquet
from ripplewalk.stream.files import replay as file_replay
from ripplewalk.stream.jobs import file_run
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.cutoff import Cutoff
from tests.support.states import MEMORY_LIMIT, get_edge_map

T = 1_700_000_000
# Pairs repeat, so an event that is lost or applied twice changes a weight.
EVENTS = [{"src": f"a{at % 7}", "dst": f"b{at % 5}", "time": T + at} for at in range(1, 61)]


@pytest.fixture
def run_replay(tmp_path, monkeypatch):
    """Return a function that runs on a file or a broker and returns the stored weights."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300)
    monkeypatch.setattr(parquet, "BATCH_ROWS", 16)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    for module in (daemon, file_run):
        monkeypatch.setattr(module, "StopSignal", bool)

    def run_replay(source, until=float("inf"), every=None, **overrides):
        cutoff = Cutoff(until, every) if every or until < float("inf") else None
        overrides |= {
            "state": tmp_path / "state",
            "threads": 1,
            "memory": {"limit": 16 * MEMORY_LIMIT},
        }
        overrides |= {"snapshots": {"folder": tmp_path / "out", "keep": 1}, "http": {"port": 0}}
        if hasattr(source, "get_kafka_settings"):
            daemon.run_daemon(
                Settings(**overrides, kafka=source.get_kafka_settings()), True, cutoff
            )
        else:
            file_run.run_file(Settings(**overrides), str(source), None, None, cutoff)
        with StateReader.open_state(tmp_path / "state") as reader:
            run_replay.head = reader.head
            return {pair: weight for pair, (weight, _) in get_edge_map(reader).items()}

    return run_replay


def count_events_until(time, events=EVENTS):
    return Counter((item["src"], item["dst"]) for item in events if item["time"] <= time)


def encode_csv(events):
    rows = (f'{item["src"]},{item["dst"]},{item["time"]},"two\nlines"' for item in events)
    return "\r\n".join(["src,dst,time,note", *rows]).encode()


def write_input(file_format, directory):
    path = directory / f"edges.{file_format}"
    if file_format == "parquet":
        pq.write_table(pa.Table.from_pylist(EVENTS), path)
    elif file_format == "parts":
        path.mkdir()
        for part, events in enumerate((EVENTS[:40:2], EVENTS[1:40:2], EVENTS[40:])):
            (path / f"part-{part}.csv").write_bytes(encode_csv(events))
    elif file_format == "jsonl.gz":
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, EVENTS)).encode()))
    else:
        path.write_bytes(encode_csv(EVENTS))
    return path


def read_snapshot_history(directory):
    manifests = {
        item.name: json.loads((item / "manifest.json").read_text())
        for item in directory.glob("until*")
    }
    return [(item["event_time"], item["total_weight"]) for _, item in sorted(manifests.items())]


def build_expected_history(*counts):
    return [(format_time(T + count), count) for count in counts]


@pytest.mark.parametrize("file_format", ["csv", "jsonl.gz", "parquet", "parts"])
def test_file_stops_at_until_and_later_run_resumes(run_replay, tmp_path, file_format, caplog):
    path = write_input(file_format, tmp_path)
    with pytest.raises(RipplewalkError, match="no event was applied"):
        run_replay(path, T)
    for count in (1, 23, 23, 59):
        assert run_replay(path, T + count) == count_events_until(T + count)
        assert run_replay.head.event_time == T + count
    assert run_replay(path) == count_events_until(T + 60)
    assert "out of order" not in caplog.text


@pytest.mark.parametrize("file_format", ["csv", "parquet", "parts"])
def test_interval_snapshots_are_exempt_from_rotation(run_replay, tmp_path, file_format):
    path = write_input(file_format, tmp_path)
    run_replay(path, T + 25, 10)
    assert read_snapshot_history(tmp_path / "out") == build_expected_history(10, 20, 25)
    run_replay(path, every=10)
    assert read_snapshot_history(tmp_path / "out") == build_expected_history(
        10, 20, 25, 30, 40, 50, 60
    )
    latest = json.loads((tmp_path / "out/latest/manifest.json").read_text())
    assert (latest["total_weight"], latest["pending_vertices"]) == (60, 0)


def test_open_pipe_stops_at_until(run_replay, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 18)  # must be >= the file's buffer size
    os.mkfifo(pipe := tmp_path / "pipe")
    with pipe.open("r+b", 0) as writer:
        writer.write(encode_csv(EVENTS))
        assert run_replay(pipe, T + 15, 10) == count_events_until(T + 15)
    assert read_snapshot_history(tmp_path / "out") == build_expected_history(10, 15)


def test_out_of_order_events_after_cutoff_are_reported_and_kept(run_replay, tmp_path, caplog):
    events = EVENTS[2:] + EVENTS[:2]
    (path := tmp_path / "edges.csv").write_bytes(encode_csv(events))
    assert run_replay(path, T + 10) == count_events_until(T + 10, EVENTS[2:])
    assert "out of order" in caplog.text and "At least 2 events" in caplog.text
    assert run_replay(path) == count_events_until(T + 60)
    run_replay(path, T + 10)
    assert "has already applied events" in caplog.text


def test_lines_that_are_untimed_rejected_or_ignored_count_once(run_replay, tmp_path, caplog):
    lines = [f"a,b,{T}", "b,c,", "c,d,soon", f"x,d,{T}", f"d,e,{T + 9}", "e,f,soon", f"x,f,{T + 9}"]
    (path := tmp_path / "edges.csv").write_text("\n".join(["src,dst,time", *lines, ""]))
    for until, counts in ((T, (2, 1, 1)), (T + 9, (3, 2, 2))):
        run_replay(path, until, graph={"ignore_ids": ["x"]})
        counters = run_replay.head.counters
        assert (counters.applied, counters.rejected, counters.ignored) == counts
    assert "1 event has no time" in caplog.text


def test_file_without_times_is_refused(run_replay, tmp_path):
    (path := tmp_path / "edges.txt").write_text("a b\nb c\n")
    with pytest.raises(RipplewalkError, match="have no time"):
        run_replay(path, T)
    assert len(run_replay(path)) == 2 and run_replay.head.event_time is None


def test_expiry_uses_only_events_before_cutoff(run_replay, tmp_path):
    graph = run_replay(write_input("csv", tmp_path), T + 30, graph={"expire_after": 20})
    assert graph == count_events_until(T + 30, EVENTS[9:])


def test_partitions_stop_inside_packed_records_and_resume(run_replay, broker, tmp_path, caplog):
    broker.create_topic(partitions=3)
    broker.send_records(
        [EVENTS[:40:2][index : index + 8] for index in range(0, 20, 8)], partition=0
    )
    broker.send_records(EVENTS[1:40:2] + EVENTS[40:], partition=1)
    assert run_replay(broker, T + 5) == count_events_until(T + 5)
    assert run_replay(broker, T + 45, 20) == count_events_until(T + 45)
    assert read_snapshot_history(tmp_path / "out") == build_expected_history(20, 40, 45)
    assert run_replay(broker) == count_events_until(T + 60)
    assert "out of order" not in caplog.text


def test_erase_applies_to_replay_and_keeps_later_events_of_split_record(run_replay, broker):
    broker.create_topic()
    broker.send_records([EVENTS[:20]], timestamp_ms=(T + 200) * 1000)
    run_replay(broker, T + 5)
    erasures = broker.create_topic(broker.get_kafka_settings().erasures_topic)
    for vertex, timestamp in (("a1", T + 100), ("a2", T + 300)):
        broker.send_records(
            [{"src": vertex, "op": "erase"}], erasures, timestamp_ms=timestamp * 1000
        )
    assert run_replay(broker, T + 5) == count_events_until(
        T + 5, [item for item in EVENTS if item["src"] != "a2"]
    )
    assert run_replay.head.event_time == T + 5


@pytest.mark.parametrize("text", ["2024", "202403", "20240301", "2024030112", "20240301120000"])
def test_compact_date_is_not_parsed_as_unix_time(text):
    with pytest.raises(RipplewalkError, match=f"ISO 8601.*@{text}"):
        _parse_until(text)
    for value in (text, int(text)):
        with pytest.raises(ValueError, match="start"):
            KafkaSettings(start=value)


def test_unambiguous_until_is_parsed():
    texts = ["@2024", "500", "1709251200", "1709251200000", "2024-03-01", "20240301T000000Z"]
    assert list(map(_parse_until, texts)) == [2024, 500, *[1709251200] * 4]


FUTURE_EVENT = {"src": "x", "dst": "y", "time": 4_100_000_000}


@pytest.mark.parametrize(
    ("file_format", "block_bytes"), [("file", 300), ("file", 1), ("directory", 300)]
)
def test_future_time_does_not_end_file_snapshots(
    run_replay, tmp_path, monkeypatch, caplog, file_format, block_bytes
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    (path := tmp_path / "parts/edges.jsonl").parent.mkdir()
    source = path if file_format == "file" else path.parent
    events = [*EVENTS[:15], FUTURE_EVENT, *EVENTS[15:30], FUTURE_EVENT]
    for content in (events, events + EVENTS[30:40]):
        path.write_text("".join(json.dumps(event) + "\n" for event in content))
        graph = run_replay(source, every=10)
    assert graph == count_events_until(T + 40) + Counter({("x", "y"): 2})
    assert [time for time, _ in read_snapshot_history(tmp_path / "out")] == [
        format_time(T + seconds) for seconds in (10, 20, 30, 40)
    ]
    assert "ends before an event with the future time" in caplog.text


def test_future_time_does_not_end_kafka_snapshots(run_replay, broker, tmp_path):
    broker.create_topic()
    broker.send_records([*EVENTS[:5], FUTURE_EVENT, *EVENTS[5:12], [FUTURE_EVENT, *EVENTS[12:30]]])
    with pytest.raises(RipplewalkError, match="no event was applied"):
        run_replay(broker, T)
    run_replay(broker, every=10)
    expected = [(format_time(T + 10), 11), (format_time(T + 20), 22), (format_time(T + 30), 32)]
    assert read_snapshot_history(tmp_path / "out") == expected


@pytest.mark.parametrize(("max_open_parts", "expected_open_count"), [(2, 6), (1, 9)])
def test_parts_stay_open_between_intervals(
    run_replay, tmp_path, monkeypatch, max_open_parts, expected_open_count
):
    monkeypatch.setattr(file_replay, "MAX_OPEN_PARTS", max_open_parts)
    monkeypatch.setattr(edges, "open_input", open_input := Mock(wraps=edges.open_input))
    batches = file_replay.replay_files(
        lambda path, positions: edges.read_edges(
            path, Settings().input, Settings().graph, None, positions
        ),
        str(write_input("parts", tmp_path)),
        {},
        cutoff := Cutoff(interval=10),
    )
    times = []
    for item in batches:
        if isinstance(item, float):
            cutoff.advance_to_interval(item)
        else:
            times.extend(item.events.time)
    assert sorted(times) == [event["time"] for event in EVENTS]
    assert open_input.call_count == expected_open_count
