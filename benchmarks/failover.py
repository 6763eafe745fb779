"""Failover time from a killed writer to a standby, as observed by a replica's client.

    python -m benchmarks.failover [--brokers HOST:PORT] [--session-timeout MS]

A writer, a standby and a replica run as separate processes under a stream of edges. An edge to a
new vertex is sent when the writer is killed. Failover ends when the replica serves that vertex.
With --brokers it leaves topics named ripplewalk-benchmark-* on that cluster.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from benchmarks.consuming import open_topic_factory
from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model
from ripplewalk.stream.kafka.clients import make_producer
from ripplewalk.stream.kafka.settings import KafkaSettings

POLL_INTERVAL_SECONDS = 0.05
TIMEOUT_SECONDS = 600


class ProcessGroup(ExitStack):
    """Runs commands with shared settings in a temporary directory, and kills them on exit."""

    def __init__(self, settings: dict[str, object]) -> None:
        super().__init__()
        self._directory = self.enter_context(tempfile.TemporaryDirectory())
        self._settings = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]

    def start_command(self, *arguments: str) -> tuple[subprocess.Popen, int]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = [sys.executable, "-m", "ripplewalk", *arguments, *self._settings]
        command += [f"--set=http.port={port}", "--set=log_level=error"]
        process = self.enter_context(subprocess.Popen(command, cwd=self._directory))
        self.callback(process.kill)
        return process, port


class LoadGenerator:
    """Sends a graph's edges cyclically at a fixed rate while polling a condition."""

    def __init__(self, kafka: KafkaSettings, graph: BlockGraph, rate: int) -> None:
        self._producer, self._topic = make_producer(kafka), kafka.topics[0]
        self._graph, self._edges_per_poll, self._offset = (
            graph,
            max(int(rate * POLL_INTERVAL_SECONDS), 1),
            0,
        )

    def send_edges(self, src: list[str], dst: list[str]) -> None:
        edges = [{"src": a, "dst": b} for a, b in zip(src, dst, strict=True)]
        self._producer.send(self._topic, json.dumps(edges).encode())

    def send_next_edges(self, count: int) -> None:
        events = self._graph[self._offset : self._offset + count].to_events()
        self._offset = self._offset + count if self._offset + count < len(self._graph) else 0
        self.send_edges(events.src, events.dst)

    def send_until(self, condition: Callable[[], bool], description: str) -> float:
        start_time = time.monotonic()
        while not condition():
            if time.monotonic() > start_time + TIMEOUT_SECONDS:
                raise SystemExit(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
            self.send_next_edges(self._edges_per_poll)
            time.sleep(POLL_INTERVAL_SECONDS)
        return time.monotonic()

    def close(self) -> None:
        self._producer.close()


def fetch_path(port: int, path: str) -> tuple[int, str]:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()
    except OSError:
        return 0, ""


def measure_failover(processes: ProcessGroup, load: LoadGenerator) -> None:
    def has_vertex(vertex: str) -> bool:
        return fetch_path(replica_port, f"/v1/vectors?id={vertex}")[0] == 200

    def wrap_with_query(condition: Callable[[], bool]) -> Callable[[], bool]:
        def query_and_check() -> bool:
            status_counts[fetch_path(replica_port, "/v1/similar?id=0")[0]] += 1
            return condition()

        return query_and_check

    (writer, _), (_, replica_port) = (
        processes.start_command("run"),
        processes.start_command("serve"),
    )
    load.send_until(lambda: has_vertex("0"), "the replica")
    backup, _ = processes.start_command("backup", "spare")
    load.send_until(lambda: backup.poll() == 0, "the backup")
    _, standby_port = processes.start_command("run", "--state", "spare")
    load.send_until(
        lambda: "\nripplewalk_standby 1" in fetch_path(standby_port, "/metrics")[1], "the standby"
    )

    start_time = time.monotonic()
    load.send_edges(["0"], ["before"])
    baseline_latency = load.send_until(lambda: has_vertex("before"), "an edge") - start_time

    status_counts = Counter[int]()
    writer.kill()
    kill_time = time.monotonic()
    load.send_edges(["0"], ["after"])
    election_time = load.send_until(
        wrap_with_query(lambda: "\nripplewalk_writer 1" in fetch_path(standby_port, "/metrics")[1]),
        "the election",
    )
    serve_time = load.send_until(wrap_with_query(lambda: has_vertex("after")), "the takeover")
    print(f"from an edge to the replica, with no fault: {baseline_latency:.1f} s")
    print(f"from the kill to the standby's election: {election_time - kill_time:.1f} s")
    print(f"from the kill to a new vertex on the replica: {serve_time - kill_time:.1f} s")
    print(f"successful queries during failover: {status_counts[200]} of {status_counts.total()}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--vertices", type=int, default=2000)
    parser.add_argument("--rate", type=int, default=200, help="edges per second")
    parser.add_argument("--session-timeout", type=int, default=10_000, metavar="MS")
    parser.add_argument("--brokers", help="a real cluster, instead of the embedded broker")
    args = parser.parse_args()
    graph = generate_block_model(args.vertices, 10 * args.vertices)
    with open_topic_factory(args.brokers) as create_topic, ExitStack() as stack:
        kafka = create_topic(8)
        # The embedded broker cannot create or compact topics, and retains 5 MiB per partition.
        changes_topic = f"{kafka.group}-changes" if args.brokers else create_topic(32).topics[0]
        options = kafka.options | {"session_timeout_ms": args.session_timeout}
        connection = kafka.model_dump(exclude_unset=True) | {"options": options}
        settings = {"kafka": connection, "changes.topic": changes_topic, "threads": 1}
        load = stack.enter_context(closing(LoadGenerator(kafka, graph, args.rate)))
        for _ in range(0, len(graph), 1000):
            load.send_next_edges(1000)
        print(f"{args.vertices:,} vertices, a session timeout of {args.session_timeout:,} ms")
        measure_failover(stack.enter_context(ProcessGroup(settings)), load)


if __name__ == "__main__":
    main()
