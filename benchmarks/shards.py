"""Quality, memory and speed of a sharded engine against a single engine.

    python -m benchmarks.shards DATA quality [--graphs NAME ...] [--runs RUN ...] [--seeds N]
    python -m benchmarks.shards DATA copies|memory|speed [--graphs NAME ...]

`quality` and `memory` run the shards in this process. `speed` runs the CLI on a private Ray
cluster and measures system-wide CPU time, so the machine must be otherwise idle.
"""

import argparse
import ctypes
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numpy as np
import psutil

from benchmarks.commands import measure_command, print_header, print_row, run_in_subprocess
from benchmarks.graphs import (
    HELD_OUT_GRAPHS,
    TUNING_GRAPHS,
    LabelledGraph,
    Seeds,
    add_seed_options,
    choose_live_step,
    compute_micro_f1,
    count_predictions,
    create_engine,
    read_history,
    read_labelled_graph,
)
from ripplewalk.engine.cluster.placement import Placement
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.demo.block_model import Order, generate_block_model
from ripplewalk.stream.files.edges import read_edges
from tests.support.engines import apply_and_train, create_sharded_test_engine

MODELS = "deepwalk", "line"
# Shard counts for each run. "on-top" is a shuffled stream whose first half is a backlog.
RUNS = {"backlog": (4, 8)} | dict.fromkeys((*get_args(Order), "on-top"), (4,))
_LARGE_GRAPHS = "com-dblp", "cnr-2000"
_PR_SET_THP_DISABLE = 41  # from linux/prctl.h
_SHORT_TRAINING_SETTINGS: dict[str, Any] = {"deepwalk": {"walks": 1}, "line": {"samples": 20}}


def build_engine(shard_count: int, **settings: Any) -> Any:
    if shard_count == 1:
        return create_engine(**settings)
    return create_sharded_test_engine(shard_count, 4 << 30, **settings)


def train_engine(graph: LabelledGraph, run: Any, shard_count: int, seed: int) -> BaseEngine:
    events = graph.get_events({"backlog": None, "on-top": "shuffled"}.get(run, run), seed)
    backlog = {"backlog": len(events), "on-top": len(events) // 2}.get(run, 0)
    engine = apply_and_train(build_engine(shard_count, seed=seed), events[:backlog])
    return apply_and_train(engine, events[backlog:], choose_live_step(events))


def compute_scores(graph: LabelledGraph, run: str, shard_count: int, seed: int) -> list[float]:
    """Return each model's Micro-F1, the replication factor, and the kB sent per vertex."""
    engine: Any = train_engine(graph, run, shard_count, seed)
    f1 = [
        float(
            compute_micro_f1(
                count_predictions(graph.get_features(engine, m), graph.labels.indicator_matrix)
            )
        )
        for m in MODELS
    ]
    statuses = engine.client.statuses if shard_count > 1 else []
    replicas, sent = (
        sum(s.stats.vertex_count for s in statuses),
        sum(s.sent_bytes for s in statuses),
    )
    return [*f1, replicas / len(engine.ids), sent / 1000 / len(engine.ids)]


def measure_quality(args: argparse.Namespace) -> None:
    print_header(
        "graph", "run", "shards", *(f"{m}: one engine, gap" for m in MODELS), "copies", "kB"
    )
    for name in args.graphs or (*TUNING_GRAPHS, *HELD_OUT_GRAPHS):
        graph = read_labelled_graph(args.data / name)
        for run in args.runs:
            single_scores, *sharded_scores = (
                np.mean(
                    [
                        compute_scores(graph, run, shard_count, seed)
                        for seed in Seeds.from_arguments(args).select_for_graph(graph)
                    ],
                    0,
                )
                for shard_count in (1, *RUNS[run])
            )
            for shard_count, (*f1, replicas, sent) in zip(RUNS[run], sharded_scores, strict=True):
                gaps = (
                    f"{single_scores[index]:.1f}, {f1[index] - single_scores[index]:+.1f}"
                    for index in range(len(MODELS))
                )
                print_row(name, run, shard_count, *gaps, f"{replicas:.2f}", f"{sent:.0f}")


def measure_replication(args: argparse.Namespace) -> None:
    """Partition the edges without training, and print the replication factor."""
    counts = 2, 4, 8, 16, 32, 64
    print_header("graph", "order", *(f"{count} shards" for count in counts))
    for name in args.graphs or _LARGE_GRAPHS:
        history = read_history(args.data / name)
        vertex_count, shuffled = (
            len(history.vertex_ids),
            np.random.default_rng(0).permutation(history.events),
        )
        for order, edges in (("the file's", history.events), ("shuffled", shuffled)):
            placements = [Placement(np.zeros(vertex_count, np.int64), count) for count in counts]
            replica_counts = (
                len(partitioner.add_edges(edges["src"], edges["dst"], 0))
                for partitioner in placements
            )
            print_row(name, order, *(f"{count / vertex_count:.2f}" for count in replica_counts))


def measure_freed_bytes(release: Callable[[], object]) -> int:
    """Return the resident bytes that calling `release` frees."""
    gc.collect()
    initial_rss = psutil.Process().memory_info().rss
    release()
    gc.collect()
    return initial_rss - psutil.Process().memory_info().rss


def measure_footprints(path: Path, shard_count: int) -> tuple[int, list[int], int]:
    """Return the vertex count, the bytes of each engine's graph and vectors, and the
    coordinator's bytes excluding its vertex ids."""
    # Huge pages would round each array up to 2 MiB.
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    engines = [build_engine(shard_count, **_SHORT_TRAINING_SETTINGS)]
    for batch in read_edges(path, InputSettings(), GraphSettings()):
        engines[0].apply_events(batch.events)
    apply_and_train(engines[0], batch.events[:0])
    ids = engines[0].ids
    if shard_count == 1:
        _ranker = engines[0].ranker
        return len(ids), [measure_freed_bytes(engines.clear)], 0
    engines[0].uncommitted_changes.clear()  # a commit would clear this buffer
    shard_bytes = [
        measure_freed_bytes(engines[0].client.transport.shards.pop) for _ in range(shard_count)
    ]
    return (
        len(ids),
        shard_bytes,
        measure_freed_bytes(engines.clear) + ids.generations[: ids.row_count].nbytes,
    )


def measure_memory(args: argparse.Namespace) -> None:
    print_header(
        "graph", "one engine, MB", "the largest of 8 shards", "coordinator, bytes a vertex"
    )
    for name in args.graphs or _LARGE_GRAPHS:
        path = args.data / name / "edges.tsv.gz"
        _, [single_bytes], _ = run_in_subprocess(measure_footprints, path, 1)
        vertex_count, shard_bytes, coordinator_bytes = run_in_subprocess(
            measure_footprints, path, 8
        )
        print_row(
            name,
            f"{single_bytes / 1e6:.0f}",
            f"{max(shard_bytes) / single_bytes:.3f}",
            f"{coordinator_bytes / vertex_count:.0f}",
        )


def measure_wall_and_cpu(path: Path, shard_count: int) -> np.ndarray:
    def read_clocks() -> np.ndarray:
        times = psutil.cpu_times()
        return np.array([time.perf_counter(), times.user + times.nice + times.system])

    with tempfile.TemporaryDirectory() as directory:
        start_clocks = read_clocks()
        options = "--set=threads=1", f"--set=cluster.shards={shard_count}"
        measure_command(Path(directory), "run", "--input", path.resolve(), *options)
        return read_clocks() - start_clocks


def measure_speed(args: argparse.Namespace) -> None:
    """Start-up time is the run time of a graph that is just large enough for a warm start."""
    print_header("graph", "shards", "start-up, s", "wall, s", "CPU, s", "speed", "CPU against one")
    with tempfile.TemporaryDirectory() as directory:
        generate_block_model(600, 2000, 4).write_tsv(tiny := Path(directory, "tiny.tsv"))
        measure_wall_and_cpu(tiny, 2)  # populate the kernel cache
        for name in args.graphs or ("com-dblp",):
            for shard_count in (1, 2):
                startup_times = measure_wall_and_cpu(tiny, shard_count)
                wall, cpu = (
                    measure_wall_and_cpu(args.data / name / "edges.tsv.gz", shard_count)
                    - startup_times
                )
                if shard_count == 1:
                    single_times = wall, cpu
                times = (f"{seconds:.1f}" for seconds in (startup_times[0], wall, cpu))
                print_row(
                    name,
                    shard_count,
                    *times,
                    f"{single_times[0] / wall:.2f}",
                    f"{cpu / single_times[1]:.2f}",
                )


def main() -> None:
    parts = {
        "quality": measure_quality,
        "copies": measure_replication,
        "memory": measure_memory,
        "speed": measure_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--graphs", nargs="+")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    add_seed_options(parser)
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    main()
