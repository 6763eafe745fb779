"""Run the daemon on an unbounded stream of new vertices, with edge expiry.

    python -m benchmarks.soak --minutes 30
    python -m benchmarks.soak --rate 60000 --expire 3     # overload: exceeds training throughput

Memory, disk usage, throughput and live AUC should stay constant across windows.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.latency import open_broker
from ripplewalk.stream.kafka.clients import make_producer
from tests.support.processes import Process, Ripplewalk

_COMMUNITIES, _MIXING, _EDGES_PER_VERTEX = 8, 0.1, 10
_PARTITION_COUNT = 16  # the mock broker retains 5 MiB per partition
_MAX_LAG_EDGES = 800_000  # above this lag the producer waits, or the mock would drop records
_SAMPLES_PER_WINDOW = 3
_COLUMNS = {
    "vertices": "{:,.0f}",
    "edges": "{:,.0f}",
    "memory MB": "{:,.0f}",
    "disk MB": "{:,.0f}",
    "edges/s": "{:,.0f}",
    "CPU us/edge": "{:,.1f}",
    "live AUC": "{:.3f}",
    "lag": "{:,.0f}",
    "oldest s": "{:.2f}",
}


def generate_records(edges_per_record: int, active_count: int) -> Iterator[bytes]:
    """Yield records of `edges_per_record` edges among the `active_count` newest vertices."""
    rng = np.random.default_rng(0)
    community_size = max(active_count // _COMMUNITIES, 2)
    for sent in count(0, edges_per_record):
        oldest = sent // (_EDGES_PER_VERTEX * _COMMUNITIES)
        src_community = rng.integers(_COMMUNITIES, size=edges_per_record)
        dst_community = np.where(
            rng.random(edges_per_record) < _MIXING,
            rng.integers(_COMMUNITIES, size=edges_per_record),
            src_community,
        )
        endpoints = (
            oldest + rng.integers(community_size, size=(2, edges_per_record))
        ) * _COMMUNITIES + [src_community, dst_community]
        yield "\n".join(
            [f'{{"src":{src},"dst":{dst}}}' for src, dst in endpoints.T.tolist()]
        ).encode()


def sample_metrics(daemon: Process) -> dict[str, float]:
    assert daemon.popen.poll() is None, daemon.log
    metrics = daemon.get_metrics()
    return {
        "time": time.monotonic(),
        "events": metrics['ripplewalk_events_total{result="applied"}'],
        "cpu": metrics["process_cpu_seconds_total"],
        "vertices": metrics["ripplewalk_graph_vertices"],
        "edges": metrics["ripplewalk_graph_edges"],
        "memory MB": metrics["process_resident_memory_bytes"] / 1e6,
        "disk MB": metrics["ripplewalk_state_bytes"] / 1e6,
        "live AUC": metrics.get('ripplewalk_link_auc{model="deepwalk"}', np.nan),
        "lag": metrics.get("ripplewalk_consumer_lag", np.nan),
        "oldest s": metrics["ripplewalk_oldest_untrained_seconds"],
    }


def summarise_window(before: dict[str, float], samples: list[dict[str, float]]) -> dict[str, float]:
    window = {
        name: float(np.mean([measurement[name] for measurement in samples])) for name in before
    }
    events, seconds, cpu = (samples[-1][name] - before[name] for name in ("events", "time", "cpu"))
    return window | {"edges/s": events / seconds, "CPU us/edge": 1e6 * cpu / max(events, 1)}


def print_table_row(title: object, cells: list[str]) -> None:
    print(f"{title!s:<14}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


def run_soak_test(
    daemon: Process,
    send_record: Any,
    rate: float,
    ttl_seconds: float,
    seconds: float,
    window_count: int,
) -> list[dict]:
    edges_per_record = int(min(max(rate / 100, 1), 2000))
    records = generate_records(edges_per_record, int(rate * ttl_seconds / _EDGES_PER_VERTEX / 2))
    previous_sample, summaries = sample_metrics(daemon), []
    sent_records, applied_count = 0, 0.0
    start_time = time.monotonic()
    for window in range(window_count):
        samples = []
        for sample_index in range(1, _SAMPLES_PER_WINDOW + 1):
            while (
                time.monotonic() - start_time
                < (window + sample_index / _SAMPLES_PER_WINDOW) * seconds
            ):
                if sent_records * edges_per_record - applied_count > _MAX_LAG_EDGES:
                    time.sleep(0.1)
                    applied_count = sample_metrics(daemon)["events"]
                    continue
                send_record(next(records), sent_records % _PARTITION_COUNT)
                sent_records += 1
                time.sleep(
                    max(0, start_time + sent_records * edges_per_record / rate - time.monotonic())
                )
            samples.append(sample_metrics(daemon))
            applied_count = samples[-1]["events"]
        summaries.append(summarise_window(previous_sample, samples))
        previous_sample = samples[-1]
        print_table_row(
            window + 1,
            [template.format(summaries[-1][name]) for name, template in _COLUMNS.items()],
        )
    return summaries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--rate", type=float, default=5000, help="edges per second")
    parser.add_argument("--windows", type=int, default=20, help="number of measurement windows")
    parser.add_argument("--expire", type=float, help="edge TTL in seconds (default: one window)")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes / arguments.windows
    ttl_seconds = arguments.expire or seconds
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(open_broker(_PARTITION_COUNT, fetch_max_wait_ms=20)) as broker,
        closing(Ripplewalk(Path(directory))) as command,
        closing(make_producer(broker.get_kafka_settings())) as producer,
    ):
        command.settings = {
            "threads": arguments.threads,
            "graph.expire_after": f"{ttl_seconds:.3f}s",
        }
        daemon = command.start("run", settings=broker.get_cli_settings()).wait_until_ready()
        print_table_row("window", list(_COLUMNS))

        def send_record(value: bytes, partition: int) -> None:
            producer.send(broker.topic, value, partition=partition)

        windows = run_soak_test(
            daemon, send_record, arguments.rate, ttl_seconds, seconds, arguments.windows
        )
        assert daemon.stop() == 0, daemon.log
    # Exclude the first quarter, during which the graph is still growing.
    _, early, _, late = np.array_split([[w[name] for name in _COLUMNS] for w in windows], 4)
    ratios = zip(late.mean(axis=0), early.mean(axis=0), strict=True)
    print_table_row(
        "4th/2nd qtr", [f"{now / before:.2f}" if before else "" for now, before in ratios]
    )


if __name__ == "__main__":
    main()
