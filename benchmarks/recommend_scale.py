"""The ranker's CPU and memory cost on a large graph, and its shortlist's latency and recall.

    python -m benchmarks.recommend_scale [--vertices N]

It trains a generated power-law graph as a backlog, and then streams more edges. Another process
sends requests while that stream saturates training. CPU percentages are relative to the engine
only, so they are smaller in a daemon, which also decodes and stores events.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry
from threadpoolctl import threadpool_limits

from benchmarks.graphs import create_engine
from benchmarks.queries import LiveStream, open_connection, sample_trained_ids, send_request
from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.ranker.query import Query, get_unit_vectors
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.support.gil import SWITCH_INTERVAL_SECONDS
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings
from tests.support.engines import apply_and_train

K = 20
_EDGES_PER_VERTEX, _BATCH_SIZE, _REQUEST_RATE = 10, 10_000, 30
_LATENCY_REQUESTS, _RECALL_REQUESTS = 500, 50


class RankerTimer:
    """Accumulates the CPU time of an engine's calls to its ranker."""

    def __init__(self, engine: Engine) -> None:
        self._seconds = 0.0
        for method in (engine.ranker.learn_links, engine.ranker.observe_order):
            setattr(engine.ranker, method.__name__, partial(self._time_call, method))

    def report_overhead(self, label: str, function: Callable[[], object]) -> None:
        self._seconds, start_time = 0.0, time.process_time()
        function()
        engine_seconds = time.process_time() - start_time - self._seconds
        print(
            f"{label}: {engine_seconds:.1f} s of CPU, "
            f"and {self._seconds / engine_seconds:.1%} more for the ranker"
        )

    def _time_call(self, method: Callable[..., None], *arguments: Any) -> None:
        start_time = time.thread_time()
        method(*arguments)
        self._seconds += time.thread_time() - start_time


def request_recommendations(port: int, ids: list[int]) -> tuple[list[float], list[list[str]]]:
    """Return the latency in seconds and the recommended ids of each request."""
    seconds, responses = [], []
    with open_connection(port) as connection:
        for vertex in ids:
            latency, response = send_request(connection, (f"/v1/recommend?id={vertex}&k={K}", None))
            seconds.append(latency)
            responses.append([item["id"] for item in json.loads(response)["recommended"]])
            time.sleep(max(0, 1 / _REQUEST_RATE - latency))
    return seconds, responses


def compute_recall(engine: Engine, ids: list[int], responses: list[list[str]]) -> float:
    """Return the fraction of the exact top `K` that `responses` contain."""
    sources, rows = engine.ids.get_rows(list(map(str, ids))), np.arange(engine.ids.row_count)
    get_vectors = partial(get_unit_vectors, engine.view)
    queries = [Query(engine.ranker.view, get_vectors, source) for source in sources]
    scores = np.empty((len(queries), len(rows)), np.float32)
    for chunk in np.array_split(rows, len(rows) // 4096 + 1):
        vectors = get_vectors(chunk)
        scores[:, chunk] = [query.score_rows(chunk, vectors) for query in queries]
    recalls = []
    for source_scores, source, response in zip(scores, sources, responses, strict=True):
        source_scores[source] = source_scores[engine.view.get_neighbours(source)] = -np.inf
        recalls.append(
            np.isin(np.argpartition(-source_scores, K)[:K], engine.ids.get_rows(response)).mean()
        )
    return float(np.mean(recalls))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=1_000_000)
    parser.add_argument("--communities", type=int, default=100)
    args = parser.parse_args()
    threadpool_limits(1)
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    edge_count = args.vertices * _EDGES_PER_VERTEX
    graph = generate_block_model(
        args.vertices, edge_count + 400_000, args.communities, exponent=2.8
    )
    apply_and_train(
        create_engine(), Events.from_columns(list("abca"), list("bcdd")), 1
    )  # this warm-up run compiles the kernels
    engine, rng = create_engine(), np.random.default_rng(0)
    stream, ranker_time = LiveStream(engine, graph[edge_count:]), RankerTimer(engine)

    def train_backlog() -> None:
        for start in range(0, edge_count, _BATCH_SIZE):
            engine.apply_events(graph[start : min(start + _BATCH_SIZE, edge_count)].to_events())
        while engine.train_next_round():
            pass

    ranker_time.report_overhead("backlog", train_backlog)
    ranker_time.report_overhead("live", lambda: stream.run_for(5))
    ranker_mib = engine.ranker.activity.records[: engine.ids.row_count].nbytes / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"memory: {ranker_mib:,.0f} MiB of a peak of {peak:,.0f} MiB")

    space = EmbeddingSpace("benchmark", engine.view, engine.view, engine.ranker.view)
    backend = Backend(CollectorRegistry(), list, ServerStatistics, lambda: space)
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
        WebServer(HttpSettings(port=0), backend) as server,
    ):
        [first_latency], _ = client.submit(
            request_recommendations, server.port, sample_trained_ids(engine, rng, 1)
        ).result()
        future = client.submit(
            request_recommendations, server.port, sample_trained_ids(engine, rng, _LATENCY_REQUESTS)
        )
        stream.run_until(future.done)
        p50, p99 = np.percentile(future.result()[0], [50, 99]) * 1000
        print(
            f"requests: p50 {p50:.1f} ms, p99 {p99:.1f} ms, and {first_latency:.1f} s for the first"
        )
        ids = (
            sample_trained_ids(engine, rng, _RECALL_REQUESTS // 2)
            + stream.latest_edges.src[: _RECALL_REQUESTS // 2].tolist()
        )
        _, responses = client.submit(request_recommendations, server.port, ids).result()
    print(f"recall against the exact ranking: {compute_recall(engine, ids, responses):.3f}")


if __name__ == "__main__":
    main()
