"""The training subprocess of `benchmarks.trials`. It reads a JSON list of jobs from stdin.

It may run under the peers' Python, which lacks ripplewalk, so it imports each system lazily.
A baseline checkout runs its own copy of this module, so the JSON job keys and the npz keys must
stay compatible with version 0.2.0.
"""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import PEERS, measure_cpu_time

_MEMORY_LIMIT, _BATCH_SIZE = 12 << 30, 100_000


@contextmanager
def time_ranker_calls(method: Any) -> Iterator[list[float]]:
    """Collect the CPU seconds of each call to `method`, a bound method of the ranker."""
    seconds: list[float] = []
    ranker, name = method.__self__, method.__name__
    setattr(
        ranker,
        name,
        lambda *arguments: seconds.append(measure_cpu_time(lambda: method(*arguments))[1]),
    )
    yield seconds
    delattr(ranker, name)


def train_ripplewalk(
    edges: np.ndarray, vertices: np.ndarray, seed: int, settings: dict, backlog: int, step: int
) -> dict[str, Any]:
    """Train on the first `backlog` edges as one batch, then after every `step` remaining edges.

    The ranker trains on a backlog during ingestion or, if the edges are sorted, just before the
    first round. That produces no vectors, so `seconds` excludes it. `live_seconds` includes it.
    """
    from ripplewalk.engine.events import Events
    from ripplewalk.engine.execution.local import Engine
    from ripplewalk.engine.settings import EngineSettings

    engine = Engine(EngineSettings(threads=1, seed=seed, **settings), _MEMORY_LIMIT)

    def build_events(chunk: np.ndarray) -> Events:
        src, dst = (list(map(str, chunk[column].tolist())) for column in ("src", "dst"))
        return Events.from_columns(src, dst, chunk["weight"])

    def apply_and_train(*batches: Events) -> None:
        for batch in batches:
            engine.apply_events(batch)
        while engine.train_next_round():
            pass

    for start in range(0, backlog, _BATCH_SIZE):
        engine.apply_events(build_events(edges[:backlog][start : start + _BATCH_SIZE]))
    with time_ranker_calls(engine.ranker.end_backlog) as ranker_seconds:
        _, seconds = measure_cpu_time(apply_and_train)
    result: dict[str, Any] = {
        "seconds": seconds - sum(ranker_seconds),
        "ranker_seconds": sum(ranker_seconds),
    }
    steps = (edges[start : start + step] for start in range(backlog, len(edges), step))
    with time_ranker_calls(engine.ranker.learn_links) as ranker_seconds:
        result["live_seconds"] = sum(
            measure_cpu_time(partial(apply_and_train, build_events(chunk)))[1] for chunk in steps
        )
    result["live_ranker_seconds"] = sum(ranker_seconds)
    rows = engine.ids.get_rows(list(map(str, vertices.tolist())))
    for model in engine.view.widths:
        result[model] = engine.view.get_embeddings(model, rows) * (rows >= 0)[:, None]
    engine.close()
    return result


def train_system(
    system: str, edges: np.ndarray, vertices: np.ndarray, **job: Any
) -> dict[str, Any]:
    """Return the CPU seconds and the vectors of `vertices`. An index of -1 gets a zero vector."""
    if system == "ripplewalk":
        return train_ripplewalk(edges, vertices, **job)
    vectors, seconds = PEERS[system](edges, job["seed"])
    return {"seconds": seconds, system: vectors[vertices] * (vertices >= 0)[:, None]}


def warm_up_system(system: str) -> None:
    """Import and compile before timing, on a graph that is large enough for a warm start."""
    rng = np.random.default_rng(0)
    columns = [*rng.integers(600, size=(2, 6000)), rng.choice([1.0, 2.0], 6000)]
    columns[0].sort()  # the ranker uses separate kernels for sorted input
    edges = np.rec.fromarrays(columns, names="src,dst,weight")
    train_system(system, edges, np.arange(1), seed=0, settings={}, backlog=5000, step=100)


def main() -> None:
    jobs = json.load(sys.stdin)
    for system in {job["system"] for job in jobs} - {"gensim"}:  # gensim needs no compilation
        warm_up_system(system)
    for job in jobs:
        gc.collect()  # free the previous job's engine
        output_path = Path(job.pop("out"))
        partial_path = output_path.with_name("partial.npz")
        with np.load(job.pop("graph")) as graph:
            np.savez(
                partial_path, **train_system(edges=graph["edges"], vertices=graph["wanted"], **job)
            )
        partial_path.rename(output_path)


if __name__ == "__main__":
    main()
