"""End-to-end tests of erasure via the command, a file line and a Kafka record."""

import json
import os
import time
from collections import Counter

import pytest

from tests.stream.kafka.readers import read_stored_graph
from tests.support.states import (
    build_ring_edges,
    build_test_batch,
    open_test_pipeline,
    write_trained_state,
)

NOW = round(time.time() * 1000)


def make_star_edges(centre, leaves):
    return [{"src": centre, "dst": f"{leaves}{index}"} for index in range(8)]


def count_edge_weights(*edges):
    return Counter(tuple(sorted((edge["src"], edge["dst"]))) for edge in edges)


def test_erase_without_kafka_uses_stored_ids_and_reports_missing_ids(ripplewalk):
    with open_test_pipeline(ripplewalk.directory / "state") as pipeline:
        pipeline.apply_batch(
            build_test_batch(*build_ring_edges(5, "user:"), ("user:0", "item:é 1"), source="file")
        )
    ripplewalk.settings["input.src_prefix"] = "user:"
    result = ripplewalk("erase", "user:1", "-", input="\ufeffitem:é 1\r\n\r\n2\r\n", status=3)
    assert result.stdout == "erased 2 of 3 vertices\n"
    assert "vertex '2' not found" in result.stderr
    summary = ripplewalk.inspect_state()
    assert (summary["vertices"], summary["edges"], summary["pending_vertices"]) == (4, 3, 0)
    assert "nothing was erased" in ripplewalk("erase", "user:0", "", status=2).stderr.lower()
    duplicate_erases = "src,dst,op\n" + "item:9,,erase\n3,,erase\n" * 2
    missing_result = ripplewalk("run", "--input", "-", input=duplicate_erases)
    assert "1 erase found no such vertex" in missing_result.stderr


def test_erase_applies_to_running_daemon_standby_and_new_state(ripplewalk, broker):
    broker.create_topic(partitions=4)
    ripplewalk.settings |= broker.get_cli_settings() | {"input.dst_prefix": "item:"}
    kept = make_star_edges("kept", "")
    broker.send_records(
        [
            *make_star_edges("gone", ""),
            *make_star_edges("back", ""),
            *make_star_edges("piped", ""),
            *kept,
        ]
    )
    daemon = ripplewalk.start("run").wait_until_trained(32)
    daemon.wait_until(lambda: ripplewalk.inspect_state()["edges"] == 32)
    ripplewalk("backup", "standby")
    ripplewalk("erase", "gone", "back", "item:7")
    assert daemon.get("/v1/vectors?id=gone&id=back&id=item:7")[0] == 404
    broker.send_records(later := make_star_edges("back", "new"))
    assert daemon.wait_until_trained(43).stop() == 0
    ripplewalk("run", "--input", "-", input="src,dst,op\npiped,,erase\n")
    expected = count_edge_weights(
        *({**edge, "dst": f"item:{edge['dst']}"} for edge in kept[:7] + later)
    )
    for state in ("state", "standby", "new"):
        ripplewalk("run", "--until-idle", "--state", state)
        assert read_stored_graph(ripplewalk.directory / state) == expected


def test_late_erase_record_is_ordered_by_timestamp(ripplewalk, broker):
    broker.create_topic(partitions=4)
    ripplewalk.settings |= broker.get_cli_settings()
    broker.send_records(make_star_edges("v", "old"), timestamp_ms=NOW - 30_000)
    broker.send_records(
        later := make_star_edges("v", "new"), partition=1, timestamp_ms=NOW - 10_000
    )
    daemon = ripplewalk.start("run").wait_until_trained(16)
    broker.send_records([{"src": "v", "op": "erase"}], partition=0, timestamp_ms=NOW - 20_000)
    daemon.wait_until_trained(17)
    broker.send_records(make_star_edges("v", "straggler"), partition=2, timestamp_ms=NOW - 25_000)
    assert daemon.wait_until_trained(25).get_metrics()["ripplewalk_outdated_total"] == 8
    assert daemon.stop() == 0
    ripplewalk("run", "--until-idle", "--state", "new")
    for state in ("state", "new"):
        assert read_stored_graph(ripplewalk.directory / state) == count_edge_weights(*later)
    assert ripplewalk.inspect_state("--state", "new")["events_outdated"] == 0


def test_feed_preserves_file_order_around_erases(ripplewalk, broker):
    broker.create_topic(partitions=4)
    ripplewalk.settings |= broker.get_cli_settings()
    lines = ["src,dst,op"]
    for leaves in ("a", "b", "c"):
        lines += ["v,,erase", *(f"v,{edge['dst']},add" for edge in make_star_edges("v", leaves))]
    ripplewalk("feed", "-", "--pack", 5, input="\n".join(lines))
    ripplewalk("run", "--until-idle")
    assert read_stored_graph(ripplewalk.directory / "state") == count_edge_weights(
        *make_star_edges("v", "c")
    )


def test_erase_is_stored_and_reports_error_when_kafka_is_unreachable(ripplewalk, faulty_broker):
    write_trained_state(ripplewalk.directory / "state", build_ring_edges(5))
    faulty_broker.stop_broker()
    options = faulty_broker.options | {"bootstrap_timeout_ms": 200, "max_block_ms": 200}
    failed = ripplewalk(
        "erase", "v0", settings=faulty_broker.get_cli_settings(options=options), status=1
    )
    assert "a standby or a new state would undo it" in failed.stderr
    assert ripplewalk.inspect_state()["vertices"] == 4


def read_snapshot_ids(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("until-*/ids.json"))]


def test_file_events_earlier_than_the_erase_command_are_dropped(ripplewalk):
    directory = ripplewalk.directory
    (directory / "f.csv").write_text("src,dst,time\nann,b,2020-01-01\nann,c,2020-03-01\n")
    (parts := directory / "parts").mkdir()
    (parts / "1.csv").write_text("src,dst\nann,unmodified\nx,y\n")
    (parts / "0.csv").write_text("src,dst,time\nann,future,2142-01-01\n")
    ripplewalk("run", "--input", "f.csv", "--until", "2020-02-01")
    ripplewalk("erase", "ann")
    assert "dropped 1 event earlier" in ripplewalk("run", "--input", "f.csv").stderr
    (parts / "2.csv").write_text("src,dst,time\nann,backfill,2020-05-05\n")
    (parts / "3.csv").write_text("src,dst\nann,later\n")
    # An erase line has a timestamp like any event, but within one file the line order applies.
    (parts / "4.csv").write_text("src,dst,op\nx,,erase\nx,same-file,add\n")
    (parts / "5.csv").write_text("src,dst\nx,older-file\n")
    os.utime(parts / "5.csv", (1e9, 1e9))
    (parts / "6.csv").write_text("src,dst,time,op\np,new,2020-01-09,\np,old,2020-01-01,\n")
    (parts / "7.csv").write_text("src,dst,time,op\np,,2020-01-05,erase\n")
    assert "dropped 6 events" in ripplewalk("run", "--input", "parts", "--step", 2).stderr
    assert set(read_stored_graph(directory / "state")) == {
        ("ann", "later"),
        ("same-file", "x"),
        ("new", "p"),
    }


ERASED_LATER = [
    {"src": "ann", "dst": "b", "time": "2020-01-01T12:00"},
    {"src": "b", "dst": "c", "time": "2020-01-02T12:00"},
    {"src": "ann", "op": "erase", "time": "2020-01-03T12:00"},
    {"src": "ann", "dst": "d", "time": "2020-01-04T12:00"},
]


@pytest.mark.parametrize("source", ["file", "kafka"])
def test_replay_applies_erases_beyond_its_cutoff(ripplewalk, broker, source):
    command = ["run", "--snapshot-every", "1d"]
    if source == "file":
        (ripplewalk.directory / "f.jsonl").write_text("\n".join(map(json.dumps, ERASED_LATER)))
        command += ["--input", "f.jsonl"]
    else:
        broker.create_topic()
        broker.send_records(ERASED_LATER)
        ripplewalk.settings |= broker.get_cli_settings()
    ripplewalk(*command, "--until", "2020-01-03")
    assert read_snapshot_ids(ripplewalk.directory / "snapshots") == [["b", "c"]]
    ripplewalk(*command)
    assert read_snapshot_ids(ripplewalk.directory / "snapshots")[-1] == ["b", "c", "ann", "d"]
    assert set(read_stored_graph(ripplewalk.directory / "state")) == {("b", "c"), ("ann", "d")}


def test_record_with_future_timestamp_does_not_outlive_an_erase(ripplewalk, broker):
    broker.create_topic(partitions=2)
    ripplewalk.settings |= broker.get_cli_settings()
    future_ms = round(time.time() * 1000) + 600_000
    edges = [{"src": src, "dst": "x"} for src in ("by-command", "by-record", "kept")]
    broker.send_records(edges, partition=0, timestamp_ms=future_ms)
    ripplewalk("run", "--until-idle")
    broker.send_records([{"src": "by-record", "op": "erase"}], partition=1)
    ripplewalk("erase", "by-command")
    broker.send_records(
        [{"src": "by-command", "dst": "later"}], partition=0, timestamp_ms=future_ms
    )
    for state in ("state", "new"):
        ripplewalk("run", "--until-idle", "--state", state)
        graph = read_stored_graph(ripplewalk.directory / state)
        assert set(graph) == {("kept", "x"), ("by-command", "later")}
