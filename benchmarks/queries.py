"""Nearest-neighbour query latency under training load, and the idle latency of every endpoint.

    python -m benchmarks.queries --vertices 1000000 --models deepwalk line

It trains a generated graph, then streams held-out edges as fast as they can be trained. Intervals
with queries from another process alternate with intervals without a server, because the training
work per edge decreases as the graph grows. Recall is measured during that stream.
Each endpoint is timed on the idle daemon, with that graph and with one of 10% of its size.
"""

import argparse
import http.client
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from prometheus_client import CollectorRegistry

from ripplewalk.engine.events import Batch
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import Daemon, open_daemon
from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model
from ripplewalk.stream.kafka.embedded import EmbeddedBroker
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.search.projection import LAYOUT_INTERVAL_SECONDS
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.schema import MAX_IDS, MAX_PAIRS, MAX_RESULTS
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings

K = 10
BATCH_SIZE = 200  # edges applied whenever no training is pending
INTERVAL_COUNT = 4
REPEATS, REPEAT_SECONDS = 20, 0.3  # an endpoint is called until either limit is reached

Call = tuple[str, Any]  # (path, POST body or None)


class LiveStream:
    def __init__(self, engine: BaseEngine, edges: BlockGraph) -> None:
        self._engine, self._edges, self._offset = engine, edges, 0
        self.latest_edges = edges[:BATCH_SIZE]

    def run_until(self, should_stop: Callable[[], bool]) -> np.ndarray:
        """Stream until `should_stop()`. Return walks per second and the mean CPU cores used."""
        walks, start_time = self._engine.stats.walk_count, _read_clocks()
        while not should_stop():
            if not self._engine.train_next_round():
                self.latest_edges = self._edges[self._offset : self._offset + BATCH_SIZE]
                self._offset = (self._offset + BATCH_SIZE) % (len(self._edges) - BATCH_SIZE)
                self._engine.apply_events(self.latest_edges.to_events())
        seconds, cpu_seconds = _read_clocks() - start_time
        return np.array([self._engine.stats.walk_count - walks, cpu_seconds]) / seconds

    def run_for(self, seconds: float) -> np.ndarray:
        deadline = time.monotonic() + seconds
        return self.run_until(lambda: time.monotonic() > deadline)


def _read_clocks() -> np.ndarray:
    return np.array([time.monotonic(), time.process_time()])


def open_connection(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port))


def send_request(connection: http.client.HTTPConnection, call: Call) -> tuple[float, bytes]:
    """Return the latency in seconds and the response body of `call`."""
    path, body = call
    method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
    start_time = time.perf_counter()
    connection.request(method, path, data, {"Content-Type": "application/json"})
    response = connection.getresponse()
    response_body = response.read()
    if response.status != 200:
        raise RuntimeError(f"{path[:50]} returned HTTP {response.status}: {response_body!r}")
    return time.perf_counter() - start_time, response_body


def query_similar_vertices(
    port: int, model: str, ids: list[int], rate: float
) -> tuple[list[float], list[list[str]]]:
    """Return the latency in seconds and the result ids of each query."""
    seconds, responses = [], []
    with open_connection(port) as connection:
        for vertex in ids:
            path = f"/v1/similar?id={vertex}&k={K}&model={model}"
            latency, response = send_request(connection, (path, None))
            seconds.append(latency)
            responses.append([match["id"] for match in json.loads(response)["similar"]])
            time.sleep(max(0, 1 / rate - latency))
    return seconds, responses


def measure_call_latencies(port: int, calls: dict[str, list[Call]]) -> dict[str, float]:
    """Return the median latency of each group of calls, excluding its first (warm-up) call."""
    medians = {}
    with open_connection(port) as connection:
        for name, group in calls.items():
            seconds: list[float] = []
            for call in group:
                if call[0] == "/v1/map":  # wait for the cached projection to expire
                    time.sleep(LAYOUT_INTERVAL_SECONDS)
                seconds.append(send_request(connection, call)[0])
                if sum(seconds[1:]) > REPEAT_SECONDS:
                    break
            medians[name] = float(np.median(seconds[1:] or seconds))
    return medians


def build_endpoint_calls(engine: BaseEngine) -> dict[str, list[Call]]:
    rng = np.random.default_rng(0)
    width = next(iter(engine.view.widths.values()))
    hub = engine.ids.vertex_ids[engine.graph.get_degrees(np.arange(engine.ids.row_count)).argmax()]

    def sample_ids(count: int) -> list[int]:
        return sample_trained_ids(engine, rng, count)

    def build_get_calls(path: str, count: int = REPEATS) -> list[Call]:
        return [(path.format(vertex), None) for vertex in sample_ids(count)]

    def build_post_calls(path: str, field: str, value: Any) -> list[Call]:
        return [(path, {field: value})] * REPEATS

    return {
        "vectors, 1 id": build_get_calls("/v1/vectors?id={}"),
        "vectors, 1,000 ids": build_post_calls("/v1/vectors", "ids", sample_ids(MAX_IDS)),
        "score, 1 pair": build_post_calls("/v1/score", "pairs", [sample_ids(2)]),
        "score, 10,000 pairs": build_post_calls(
            "/v1/score", "pairs", np.reshape(sample_ids(2 * MAX_PAIRS), (-1, 2)).tolist()
        ),
        "similar, building the index": build_get_calls("/v1/similar?id={}", 1),
        "similar": build_get_calls("/v1/similar?id={}"),
        "similar, k=1,000": build_get_calls(f"/v1/similar?id={{}}&k={MAX_RESULTS}"),
        "similar, by vector": build_post_calls(
            "/v1/similar", "vector", rng.normal(size=width).tolist()
        ),
        "similar, a prefix in use": build_get_calls("/v1/similar?id={}&prefix=1"),
        "similar, a new prefix": build_get_calls("/v1/similar?id={0}&prefix={0}"),
        "similar, without neighbours": build_get_calls("/v1/similar?id={}&exclude_neighbours=true"),
        "similar, without a hub's": build_get_calls(
            f"/v1/similar?id={hub}&exclude_neighbours=true"
        ),
        "similar, exact": build_get_calls("/v1/similar?id={}&exact=true"),
        "neighbours of a hub": build_get_calls(f"/v1/neighbours?id={hub}"),
        "surprises": build_get_calls("/v1/surprises"),
        "status": build_get_calls("/v1/status"),
        "map, the first": build_get_calls("/v1/map", 1),
        "map, again": build_get_calls("/v1/map", 2),
        "snapshot": [("/v1/snapshots", {})],
        **{path: build_get_calls(path) for path in ("/", "/metrics", "/healthz", "/readyz")},
    }


def time_endpoints(daemon: Daemon, port: int, client: Executor) -> dict[str, float]:
    while daemon.pipeline.engine.train_next_round():
        pass
    timing = client.submit(
        measure_call_latencies, port, build_endpoint_calls(daemon.pipeline.engine)
    )
    while wait([timing], 0.01).not_done:
        daemon.pipeline.run_maintenance()  # starts a requested snapshot
    return timing.result()


def sample_trained_ids(engine: BaseEngine, rng: np.random.Generator, count: int) -> list[int]:
    trained = np.flatnonzero(engine.view.trained_at[: engine.ids.row_count])
    return [int(engine.ids.vertex_ids[row] or 0) for row in rng.choice(trained, count)]


def compute_recalls(engine: BaseEngine, port: int, model: str, ids: list[int]) -> np.ndarray:
    """Return each query's recall of its exact neighbours. Training must be paused."""
    _, responses = query_similar_vertices(port, model, ids, np.inf)
    rows = engine.ids.get_rows([str(vertex) for vertex in ids])
    queries = l2_normalize(engine.view.get_embeddings(model, rows))
    all_rows = np.arange(engine.ids.row_count, dtype=np.int32)
    chunks = np.array_split(all_rows, len(all_rows) // 4096 + 1)
    cosines = np.hstack(
        [queries @ l2_normalize(engine.view.get_embeddings(model, p)).T for p in chunks]
    )
    cosines[:, engine.view.trained_at[all_rows] == 0] = -2
    cosines[np.arange(len(rows)), rows] = -2
    exact_rows = np.argpartition(-cosines, K)[:, :K]
    return np.array(
        [
            np.isin(t, engine.ids.get_rows(a)).mean()
            for t, a in zip(exact_rows, responses, strict=True)
        ]
    )


def measure_queries(
    engine: BaseEngine, stream: LiveStream, model: str, client: Executor, args: argparse.Namespace
) -> None:
    rng = np.random.default_rng(0)
    space = EmbeddingSpace("benchmark", engine.view)
    backend = Backend(CollectorRegistry(), list, ServerStatistics, lambda: space)

    @contextmanager
    def start_server() -> Iterator[int]:
        with WebServer(HttpSettings(port=0), backend) as server:
            client.submit(
                query_similar_vertices,
                server.port,
                model,
                sample_trained_ids(engine, rng, 1),
                np.inf,
            ).result()
            yield server.port

    interval, rates_without_queries, rates_with_queries, seconds, recall_samples = (
        args.seconds / INTERVAL_COUNT,
        [],
        [],
        [],
        [],
    )
    for _ in range(INTERVAL_COUNT):
        rates_without_queries.append(stream.run_for(interval / 2))
        with start_server() as port:
            ids = sample_trained_ids(engine, rng, round(interval * args.rate))
            future = client.submit(query_similar_vertices, port, model, ids, args.rate)
            rates_with_queries.append(stream.run_until(future.done))
            seconds += future.result()[0]
        rates_without_queries.append(stream.run_for(interval / 2))
    with start_server() as port:
        for _ in range(3):
            stream.run_for(interval / 2)
            rows = engine.ids.get_rows(stream.latest_edges.to_events().src)
            touched = stream.latest_edges.src[engine.view.trained_at[rows] > 0][:20].tolist()
            recall_samples.append(
                compute_recalls(engine, port, model, touched + sample_trained_ids(engine, rng, 20))
            )
    baseline, loaded = np.mean(rates_without_queries, 0), np.mean(rates_with_queries, 0)
    slowdown = 1 - loaded[0] / baseline[0]
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    just_changed, others = np.reshape(recall_samples, (-1, 2, 20)).mean((0, 2))
    print(f"{model}: {len(seconds)} queries at {args.rate:g} a second")
    print(f"  recall@{K}      {others:.3f}, just changed {just_changed:.3f}")
    print(f"  p99            {p99:.1f} ms, median {p50:.1f} ms")
    print(f"  training lost  {slowdown:.1%}")
    print(f"  cores in use   {loaded[1]:.2f}, and {baseline[1]:.2f} without queries", flush=True)


@contextmanager
def open_trained_daemon(
    vertex_count: int, args: argparse.Namespace
) -> Iterator[tuple[Daemon, int, BlockGraph]]:
    """Yield a daemon trained on directly applied edges, its port, and held-out edges."""
    edge_count = vertex_count * args.degree // 2
    graph = generate_block_model(vertex_count, 2 * edge_count, args.communities, exponent=2.5)
    backlog, held_out = (
        graph[:edge_count],
        graph[edge_count:],
    )  # the held-out edge count is large enough to make repeated edges rare
    model_groups = [("line1", "line2") if model == "line" else (model,) for model in args.models]
    with tempfile.TemporaryDirectory() as directory, EmbeddedBroker() as broker:
        broker.create_topic("edges")
        settings = {
            "state": Path(directory, "state"),
            "snapshots": {"folder": Path(directory, "snapshots")},
            "kafka": broker.make_settings(),
            "http": {"port": 0},
            "models": list(dict.fromkeys(name for group in model_groups for name in group)),
            "threads": args.threads,
            "deepwalk": {"walks": args.walks},
            "line": {"samples": args.samples},
        }
        with open_daemon(Settings.model_validate(settings)) as daemon:
            engine = daemon.pipeline.engine
            for start in range(0, len(backlog), 100_000):
                daemon.pipeline.apply_batch(
                    Batch("planted", backlog[start : start + 100_000].to_events(), None)
                )
                daemon.pipeline.store.commit_changes()
            while engine.train_next_round():
                pass
            print(f"{len(engine.ids):,} vertices and {engine.graph.edge_count:,} edges are trained")
            count = min(10_000, len(held_out) // 2)
            surprising = Batch("planted", held_out[:count].to_events(), None)
            daemon.surprises.handle_apply_result(
                surprising, daemon.pipeline.apply_batch(surprising)
            )
            yield daemon, urlsplit(daemon.url).port or 0, held_out[count:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=50_000)
    parser.add_argument("--degree", type=int, default=9, help="mean degree before the stream")
    parser.add_argument("--communities", type=int, default=100)
    parser.add_argument("--models", nargs="+", default=["deepwalk"], help="deepwalk, line, ...")
    parser.add_argument("--walks", type=int, default=4, help="deepwalk.walks, low for fast set-up")
    parser.add_argument("--samples", type=int, default=80, help="line.samples, low for fast set-up")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rate", type=float, default=25, help="queries per second")
    parser.add_argument(
        "--seconds", type=float, default=16, help="duration with queries, and again without"
    )
    args = parser.parse_args()

    small_vertex_count = args.vertices // 10
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        with open_trained_daemon(small_vertex_count, args) as (daemon, port, _):
            small = time_endpoints(daemon, port, client)
        with open_trained_daemon(args.vertices, args) as (daemon, port, held_out):
            stream = LiveStream(daemon.pipeline.engine, held_out)
            for model in args.models:
                measure_queries(daemon.pipeline.engine, stream, model, client, args)
            large = time_endpoints(daemon, port, client)
    print(f"{'milliseconds, by vertices':30}{small_vertex_count:>10,}{args.vertices:>12,}   growth")
    for name, seconds in large.items():
        print(
            f"{name:30}{small[name] * 1e3:10.1f}{seconds * 1e3:12.1f}{seconds / small[name]:9.1f}"
        )


if __name__ == "__main__":
    main()
