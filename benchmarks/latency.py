"""Start-up time, idle CPU usage and latency of the daemon.

    python -m benchmarks.latency --edges DATA/sx-mathoverflow/edges.tsv.gz

The broker is librdkafka's mock cluster, or the one that TEST_KAFKA_BROKERS names.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from confluent_kafka import Producer

from ripplewalk.engine.events import Batch
from ripplewalk.engine.execution.base import ApplyResult
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import open_daemon
from ripplewalk.stream.daemon.freshness import Freshness
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.files.edges import read_edges
from ripplewalk.stream.kafka.clients import make_producer
from tests.support.brokers import Broker, MockBroker, get_external_cluster
from tests.support.processes import Process, Ripplewalk

_PARTITION_COUNT = 2


def print_result(label: str, summary: str) -> None:
    print(f"{label:<44}{summary}", flush=True)


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def open_broker(partitions: int, **options: Any) -> Broker:
    """Open a broker with the daemon's default heartbeat and fetch timeouts, not the tests'."""
    broker = get_external_cluster()
    if not broker:
        broker = MockBroker()
        broker.options = {"api_version": broker.options["api_version"], **options}
    broker.create_topic(partitions=partitions)
    return broker


def measure_startup(command: Ripplewalk) -> None:
    help_call = [*command.program, "--help"]
    seconds = min(measure_seconds(lambda: subprocess.check_output(help_call)) for _ in range(5))
    print_result("--help", f"{seconds:.2f} s")
    (command.directory / "one.tsv").write_text("a\tb\n")
    runs = [
        measure_seconds(lambda: command("run", "--input", "one.tsv", "--state", "one"))
        for _ in range(3)
    ]
    print_result("a run of a one-line file, warm cache", f"{min(runs):.2f} s")


def measure_idle_daemon(
    command: Ripplewalk, edges_path: Path, probe_count: int, idle_seconds: float
) -> None:
    """Measure start-up, idle CPU and single-edge latency on the state that the replay wrote."""
    ids = edges_path.read_text().split()
    with closing(open_broker(1)) as broker:
        settings = broker.get_cli_settings(start="earliest")
        start_time, daemon = time.monotonic(), command.start("run", settings=settings)
        daemon.wait_until_ready()
        print_result("start until /readyz, warm cache", f"{time.monotonic() - start_time:.2f} s")
        time.sleep(3)
        process = psutil.Process(daemon.popen.pid)
        start_cpu = sum(process.cpu_times()[:2])
        time.sleep(idle_seconds)
        cpu_fraction = (sum(process.cpu_times()[:2]) - start_cpu) / idle_seconds
        print_result("idle", f"{cpu_fraction:.2%} of a core")

        rng = np.random.default_rng(0)
        with closing(make_producer(broker.get_kafka_settings())) as producer:
            cumulative_latencies = []
            for probe in range(probe_count):
                src = f"new-{probe}" if probe % 2 else ids[rng.integers(len(ids))]
                edge = {"src": src, "dst": ids[rng.integers(len(ids))]}
                producer.send(broker.topic, json.dumps(edge).encode()).get(60)
                cumulative_latencies.append(_wait_for_latency_sum(daemon, probe + 1))
        latencies_ms = 1000 * np.diff(cumulative_latencies, prepend=0)
        summary = (
            f"median {np.median(latencies_ms):.1f} ms, "
            f"worst of {probe_count} {latencies_ms.max():.1f} ms"
        )
        print_result("one edge, from read to trained", summary)
        daemon.stop()


def _wait_for_latency_sum(daemon: Process, events: int) -> float:
    while True:
        time.sleep(0.6)  # longer than the fetch timeout, so that the scrape does not delay the edge
        metrics = daemon.get_metrics()
        if metrics["ripplewalk_freshness_seconds_count"] >= events:
            return metrics["ripplewalk_freshness_seconds_sum"]


def measure_replay_rate(command: Ripplewalk, edges_path: Path, edge_count: int) -> float:
    overhead = measure_seconds(lambda: command("run", "--input", "one.tsv", "--state", "one"))
    seconds = measure_seconds(lambda: command("run", "--input", edges_path, "--step", 1000))
    return edge_count / max(seconds - overhead, 1e-3)


class _LatencyRecorder(Freshness):
    """Measures each edge's latency from its record's timestamp, which the producer sets."""

    def __init__(self) -> None:
        super().__init__()
        self.produced: deque[tuple[int, np.ndarray]] = deque()
        self.waits: list[np.ndarray] = []

    def record_trained_batches(self, settled: int) -> None:
        super().record_trained_batches(settled)
        while self.produced and self.produced[0][0] <= settled:
            self.waits.append(time.time() - self.produced.popleft()[1])


def produce_edges(
    brokers: list[str], topic: str, edges_path: Path, rate: float, edges_per_record: int
) -> None:
    """Produce with minimal CPU usage, because production producers run on separate machines."""
    endpoints = map(str.split, edges_path.read_text().splitlines())
    lines = [json.dumps({"src": src, "dst": dst}) for src, dst in endpoints]
    records = [
        "\n".join(lines[offset : offset + edges_per_record]).encode()
        for offset in range(0, len(lines), edges_per_record)
    ]
    # The mock returns one batch per fetch, so a batch must span more time than a fetch takes.
    producer = Producer({"bootstrap.servers": ",".join(brokers), "linger.ms": 15, "log_level": 3})
    producer.list_topics(topic)
    start_time = time.monotonic()
    for index, record in enumerate(records):
        if (delay := start_time + index * edges_per_record / rate - time.monotonic()) > 0:
            time.sleep(delay + 0.002)
            producer.poll(0)
        producer.produce(topic, record, partition=index % _PARTITION_COUNT)
    producer.flush()


def measure_latency_under_load(
    command: Ripplewalk, edges_path: Path, edge_count: int, rate: float, edges_per_record: int
) -> None:
    """Run the daemon in this process to time each edge, with the producer in a subprocess."""
    # The mock blocks an empty fetch until its timeout. A real broker responds on a new record.
    with closing(open_broker(_PARTITION_COUNT, fetch_max_wait_ms=5)) as broker:
        directory = command.directory
        overrides = [
            f"snapshots.folder={directory / 'snapshots'}",
            "snapshots.every=5s",
            "http.port=0",
        ]
        overrides += [f"{key}={value}" for key, value in command.settings.items()]
        settings = load_settings(None, overrides, directory / "live", {})
        with open_daemon(
            settings.model_copy(update={"kafka": broker.get_kafka_settings()})
        ) as daemon:
            recorder = daemon.progress.freshness = _LatencyRecorder()
            apply = daemon.pipeline.apply_batch

            def apply_and_record(batch: Batch, reread: Iterable[Batch] = ()) -> ApplyResult:
                applied = apply(batch, reread)
                recorder.produced.append((applied.sequence_number, batch.events.time))
                return applied

            daemon.pipeline.apply_batch = apply_and_record  # type: ignore[method-assign]
            arguments = (
                broker.get_kafka_settings().brokers,
                broker.topic,
                edges_path,
                rate,
                edges_per_record,
            )
            producer = get_context("spawn").Process(
                target=produce_edges, args=arguments, daemon=True
            )
            producer.start()
            while daemon.progress.applied_and_pending_counts != (edge_count, 0):
                assert not producer.exitcode
                daemon.pipeline.run_iteration()
            assert daemon.pipeline.schedule
            snapshots = daemon.pipeline.schedule.written_count
    median, p99, worst = 1000 * np.percentile(np.concatenate(recorder.waits), [50, 99, 100])
    print(f"at {rate:,.0f} edges/s, {edges_per_record} to a record, through {snapshots} snapshots:")
    summary = f"p50 {median:.0f} ms, p99 {p99:.0f} ms, worst {worst:.0f} ms"
    print_result("from produced to trained", summary)


def write_pairs(edges: Path | None, max_edges: int | None, edges_path: Path) -> int:
    """Write the edges without times, so that each edge uses its record's timestamp."""
    if not edges:
        edge_count = max_edges or 100_000
        generate_block_model(edge_count // 10, edge_count, 10, exponent=2.5).reorder_edges(
            "arrival"
        ).write_tsv(edges_path)
        return edge_count
    defaults = Settings()
    batches = read_edges(edges, defaults.input, defaults.graph)
    endpoints = (zip(batch.events.src, batch.events.dst, strict=True) for batch in batches)
    lines = [f"{src}\t{dst}\n" for chunk in endpoints for src, dst in chunk][:max_edges]
    edges_path.write_text("".join(lines))
    return len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=Path, help="an edge file; by default a generated graph")
    parser.add_argument("--most", type=int, help="maximum number of edges to use")
    parser.add_argument("--rate", type=float, help="by default, half the rate of --step 1000")
    parser.add_argument("--pack", type=int, default=10, help="edges per record")
    parser.add_argument("--probes", type=int, default=20, help="number of single edges to time")
    parser.add_argument("--idle", type=float, default=10, help="idle measurement time, in seconds")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--shards", type=int, default=1)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Ripplewalk(Path(directory))) as command,
    ):
        command.settings = {"threads": arguments.threads} if arguments.threads else {}
        command.settings["cluster.shards"] = arguments.shards
        edges_path = Path(directory, "pairs.tsv")
        edge_count = write_pairs(arguments.edges, arguments.most, edges_path)
        measure_startup(command)
        replay = measure_replay_rate(command, edges_path, edge_count)
        print(f"--step 1000 replays {edge_count:,} edges at {replay:,.0f} a second")
        if arguments.probes:
            measure_idle_daemon(command, edges_path, arguments.probes, arguments.idle)
        measure_latency_under_load(
            command, edges_path, edge_count, arguments.rate or replay / 2, arguments.pack
        )


if __name__ == "__main__":
    main()
