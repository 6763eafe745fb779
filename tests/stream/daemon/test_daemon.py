"""Runs the daemon as a process, against a broker on a loopback socket."""

import json
import re
import resource
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import numpy as np
import psutil
import pytest

from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.evaluate.classify import compute_f1
from tests.support.processes import fetch_url, find_free_port, wait_until
from tests.support.purchases import generate_purchases

APPLIED = 'ripplewalk_events_total{result="applied"}'


def build_path_records(count, start=0):
    return [{"src": index, "dst": index + 1} for index in range(start, start + count)]


@pytest.fixture
def start_prometheus(tmp_path):
    """Return a function that starts Prometheus on a metrics port and returns a query function."""
    processes = []

    def start_server(port):
        job = {"job_name": "ripplewalk", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{find_free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        command.append(f"--web.listen-address={address}")
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))

        def run_query(expression):
            status, text = fetch_url(f"http://{address}/api/v1/query?query={quote(expression)}")
            series_list = json.loads(text)["data"]["result"] if status == 200 else []
            return [float(series["value"][1]) for series in series_list]

        return run_query

    yield start_server
    for process in processes:
        process.kill()
        process.wait()


def test_daemon_trains_topic_and_exports_snapshot(ripplewalk, broker, tmp_path):
    graph = generate_block_model(500, 5000)
    graph.write_tsv(tmp_path / "edges.tsv")
    broker.create_topic(partitions=3)
    ripplewalk.settings |= broker.get_cli_settings()
    daemon = ripplewalk.start("run").wait_until_ready()
    broker.send_records([b"not json"])
    ripplewalk("feed", "edges.tsv", "--rate", 4000)
    metrics = daemon.wait_until_trained(5000).get_metrics()

    assert metrics['ripplewalk_events_total{result="rejected"}'] == 1
    assert metrics["ripplewalk_graph_vertices"] == 500
    assert metrics["ripplewalk_consumer_lag"] == 0
    assert metrics["ripplewalk_freshness_seconds_count"] == 5000
    assert metrics["ripplewalk_walks_total"] > 500
    assert metrics['ripplewalk_loss{model="line2"}'] > 0
    assert (
        0 < metrics["ripplewalk_memory_headroom_bytes"] < metrics["ripplewalk_memory_limit_bytes"]
    )
    assert "offset 0" in daemon.log

    text = daemon.get("/metrics")[1]
    documentation = (Path(__file__).parents[3] / "docs/operations.md").read_text()
    assert not [
        name for name in re.findall(r"# TYPE (ripplewalk_\w+)", text) if name not in documentation
    ]

    snapshot = Path(json.loads(daemon.post("/v1/snapshots", {})[1])["path"])
    labels = graph.labels[np.array(json.loads((snapshot / "ids.json").read_text()), int)]
    for model in ("deepwalk", "line"):
        assert (
            compute_f1(np.load(snapshot / f"{model}.npy"), np.eye(4, dtype=bool)[labels], 0.5)[0]
            > 95
        )

    assert daemon.stop() == 0
    assert sum(broker.get_committed_offsets()) == 5001
    summary = ripplewalk.inspect_state()
    assert (summary["edges"], summary["total_weight"], summary["pending_vertices"]) == (
        5000,
        5000,
        0,
    )


@pytest.mark.needs("prometheus", "promtool")
def test_prometheus_accepts_and_scrapes_the_metrics(ripplewalk, broker, start_prometheus):
    broker.create_topic()
    broker.send_records([b"not json", *build_path_records(100)])
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings())
    run_query = start_prometheus(daemon.port)
    text = daemon.wait_until_trained(100).get("/metrics")[1]
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    wait_until(lambda: run_query("ripplewalk_graph_edges") == [100], "Prometheus to scrape")


def test_new_edges_are_scored_before_training(ripplewalk, broker):
    graph = generate_block_model(400, 6000, mixing=0.02)
    pairs = zip(graph.src.tolist(), graph.dst.tolist(), strict=True)
    records = [{"src": src, "dst": dst} for src, dst in pairs]
    broker.create_topic()
    broker.send_records([records[:3000]])
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings()).wait_until_trained(3000)
    assert 'ripplewalk_link_auc{model="deepwalk"}' not in daemon.get_metrics()
    for sent_count in range(3500, 6001, 500):
        broker.send_records([records[sent_count - 500 : sent_count]])
        daemon.wait_until_trained(sent_count)
    # 75% of negatives are in another community, so community labels alone give an AUC of 0.875.
    assert 0.7 < daemon.get_metrics()['ripplewalk_link_auc{model="deepwalk"}'] < 0.95
    assert '"src"' in daemon.get("/v1/surprises")[1]


def test_status_reports_ranker_and_popularity_recall(ripplewalk, broker):
    events = generate_purchases(40_000)
    records = [{"src": src, "dst": dst} for src, dst in zip(events.src, events.dst, strict=True)]
    broker.create_topic()
    broker.send_records([records[: (sent_count := 5000)]])
    daemon = ripplewalk.start("run", settings=broker.get_cli_settings()).wait_until_trained(
        sent_count
    )
    while not (recall := json.loads(daemon.get("/v1/status")[1])["figures"]["recommend_recall"]):
        broker.send_records([records[sent_count : (sent_count := sent_count + 50)]])
        daemon.wait_until_trained(sent_count)
    assert recall["ranker"] > recall["popularity"]
    for method in recall:
        assert 0 <= daemon.get_metrics()[f'ripplewalk_recommend_recall{{method="{method}"}}'] <= 1


def test_backlog_is_trained_once_and_restart_resumes(ripplewalk, broker, tmp_path):
    graph = generate_block_model(1000, 30_000, 2)
    graph.write_tsv(tmp_path / "edges.tsv")
    broker.create_topic(partitions=2)
    ripplewalk.settings |= broker.get_cli_settings() | {"http.port": 0}
    ripplewalk("feed", "edges.tsv", "--pack", 100)
    daemon = ripplewalk.start("run", settings={"http.port": find_free_port()}).wait_until_trained(
        30_000
    )
    walks = daemon.get_metrics()["ripplewalk_walks_total"]
    assert daemon.stop() == 0
    with closing(Engine(EngineSettings(threads=1), 1 << 28)) as reference_engine:
        reference_engine.apply_events(graph.to_events())
        while reference_engine.train_next_round():
            pass
        assert walks < 1.5 * reference_engine.stats.walk_count

    broker.send_records([{"src": "new", "dst": 1}])
    ripplewalk("run", "--until-idle")
    summary = ripplewalk.inspect_state()
    assert (summary["total_weight"], summary["pending_vertices"]) == (30_001, 0)


def test_old_edges_expire_as_event_time_advances(ripplewalk, broker):
    broker.create_topic()
    settings = broker.get_cli_settings() | {"graph.expire_after": "1000s"}
    daemon = ripplewalk.start("run", settings=settings)
    broker.send_records(
        [edge | {"time": 1_700_000_000 + edge["src"]} for edge in build_path_records(3000)]
    )

    def get_expired_count():
        return daemon.get_metrics().get('ripplewalk_expired_total{kind="edge"}', 0)

    daemon.wait_until(lambda: get_expired_count() > 1500, "expiry")
    assert daemon.get("/v1/vectors?id=0")[0] == 404
    assert daemon.wait_until_trained(3000).get("/v1/vectors?id=2000")[0] == 200
    assert daemon.stop() == 0
    summary = ripplewalk.inspect_state()
    assert 1000 <= summary["edges"] == 3000 - summary["expired_edges"]


def test_dry_run_reads_topic_and_stores_nothing(ripplewalk, broker, tmp_path):
    broker.create_topic()
    broker.send_records([b"{", *build_path_records(3)])
    result = ripplewalk("run", "--dry-run", 10, settings=broker.get_cli_settings())
    assert [json.loads(line)["src"] for line in result.stdout.splitlines()] == ["0", "1", "2"]
    assert "offset 0" in result.stderr
    assert not (tmp_path / "state").exists()
    assert broker.get_committed_offsets() == [None]


def test_daemon_pauses_reading_near_memory_limit(ripplewalk, broker):
    broker.create_topic()
    ripplewalk.settings |= broker.get_cli_settings() | {"deepwalk.walks": 1, "line.samples": 1}
    daemon = ripplewalk.start("run", settings={"memory.limit": "448MiB"}).wait_until_ready()
    headroom = daemon.get_metrics()["ripplewalk_memory_headroom_bytes"]
    sent_count = 0
    while daemon.get("/readyz")[0] == 200:
        assert sent_count < 150_000, "300,000 vertices cannot fit"
        broker.send_records(
            [[{"src": index, "dst": -index - 1} for index in range(sent_count, sent_count + 5000)]]
        )
        sent_count += 5000
        daemon.wait_until(
            lambda index=sent_count: daemon.get_metrics()[APPLIED] == index or "limit" in daemon.log
        )

    assert "memory.limit" in daemon.get("/readyz")[1]
    assert daemon.get("/healthz")[0] == daemon.get("/v1/vectors?id=0")[0] == 200
    metrics = daemon.wait_until_trained(1).get_metrics()
    assert 0 < metrics[APPLIED] < sent_count
    assert metrics["ripplewalk_consumer_lag"] > 0
    assert metrics["ripplewalk_memory_headroom_bytes"] < headroom / 2
    assert psutil.Process(daemon.popen.pid).memory_info().rss < 448 << 20
    assert daemon.stop() == 0
    assert daemon.log.count("near the memory limit") == 1

    ripplewalk("run", "--until-idle", settings={"http.port": 0})
    assert ripplewalk.inspect_state()["total_weight"] == sent_count


def test_failed_write_exits_without_committing_unstored_offsets(ripplewalk, broker):
    broker.create_topic()
    ripplewalk.settings |= broker.get_cli_settings()
    broker.send_records(build_path_records(100))
    daemon = ripplewalk.start("run").wait_until_trained(100)
    daemon.wait_until(lambda: broker.get_committed_offsets() == [100], "a commit")
    # Simulate a full disk: no store file can grow. The process log is below the file size limit.
    psutil.Process(daemon.popen.pid).rlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    broker.send_records(build_path_records(100, 100))
    assert daemon.wait() == 1
    assert "too large" in daemon.log
    assert "Traceback" not in daemon.log
    assert broker.get_committed_offsets() == [100] == [ripplewalk.inspect_state()["events_applied"]]

    ripplewalk("run", "--until-idle", settings={"http.port": 0})
    summary = ripplewalk.inspect_state()
    assert (summary["total_weight"], summary["pending_vertices"]) == (200, 0)


# Runs the real command. The named thread raises once the file `fail` exists.
FAILING_THREAD_SCRIPT = """
import os, sys, threading
from ripplewalk.stream.cli import main

def raise_fault(frame, event, _):
    matches = frame.f_globals.get("__name__", "").startswith({module!r})
    if matches and threading.current_thread().name.startswith({name!r}) and os.path.exists("fail"):
        raise RuntimeError("a fault for the test")

threading.setprofile(raise_fault)
main()
"""


# An exception inside one HTTP request fails only that request, so it is not tested here.
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("train", "ripplewalk.engine."),
        ("kafka-reader", "ripplewalk.stream."),
        ("http", "uvicorn.server"),
    ],
)
def test_uncaught_thread_exception_exits_process(ripplewalk, broker, tmp_path, name, module):
    broker.create_topic()
    ripplewalk.program = (
        sys.executable,
        "-c",
        FAILING_THREAD_SCRIPT.format(name=name, module=module),
    )
    daemon = ripplewalk.start(
        "run", settings=broker.get_cli_settings() | {"threads": 2}
    ).wait_until_ready()
    (tmp_path / "fail").touch()
    broker.send_records([build_path_records(2000)])
    assert daemon.wait() == 1
    assert "a fault for the test" in daemon.log
