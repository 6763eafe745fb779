"""Kernel throughput against gensim and sgemm, and its scaling with graph size and threads.

python -m benchmarks.kernels [--vertices 1000000]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.graphs import create_engine
from benchmarks.retrain import PAPER_LENGTH, PAPER_WINDOW, train_skip_gram
from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.models.base import WorkerState
from ripplewalk.engine.models.deepwalk import DeepWalk, NegativeDeepWalk, build_negative_sampling
from ripplewalk.engine.models.line import Line
from ripplewalk.engine.models.sgd import OptimizerParameters, allocate_scratch, train_blocks
from ripplewalk.engine.sampling.local import WalkParameters, draw_walks
from ripplewalk.engine.training.queue import create_work_items
from ripplewalk.engine.vectors.table import VERTEX
from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model
from tests.support.engines import apply_and_train

_SMALL_VERTEX_COUNT, _EDGES_PER_VERTEX = 10_000, 10
_REPETITIONS = 7  # each repetition times the two graph sizes consecutively


def measure_min_seconds(
    function: Callable[[], object], clock: Callable[[], float] = time.process_time
) -> float:
    seconds = []
    for _ in range(3):
        start_time = clock()
        function()
        seconds.append(clock() - start_time)
    return min(seconds)


def create_loaded_engine(graph: BlockGraph, **settings: object) -> Engine:
    engine = create_engine(**settings)
    for start in range(0, len(graph), 100_000):
        engine.apply_events(graph[start : start + 100_000].to_events())
    while engine.is_new:  # run the warm start
        engine.train_next_round()
    engine.train_next_round()
    return engine


def create_worker() -> WorkerState:
    return WorkerState(np.ones(16, np.uint64))


def compare_with_gensim(graph: BlockGraph) -> None:
    for objective, gensim_options in (("negative", {"hs": 0, "negative": 5}), ("hierarchical", {})):
        for window in (5, PAPER_WINDOW):
            settings = {"objective": objective, "length": PAPER_LENGTH, "window": window}
            engine, worker = (
                create_loaded_engine(graph, models=["deepwalk"], deepwalk=settings),
                create_worker(),
            )
            model, walks = (
                engine.models["deepwalk"],
                np.empty((_SMALL_VERTEX_COUNT, PAPER_LENGTH), np.int32),
            )
            assert isinstance(model, DeepWalk)
            starts = np.arange(_SMALL_VERTEX_COUNT, dtype=np.int32)
            draw_walks(engine.graph.adjacency, starts, WalkParameters(), worker.rng, walks)
            kernel_seconds = measure_min_seconds(
                partial(model.train_samples, "walk", walks, worker)
            )
            _, gensim_seconds = train_skip_gram(
                walks, _SMALL_VERTEX_COUNT, None, window=window, **gensim_options
            )
            print(
                f"{objective}, window {window}: {walks.size / kernel_seconds / 1e6:.2f}M tokens/s, "
                f"gensim {walks.size / gensim_seconds / 1e6:.2f}M: "
                f"{gensim_seconds / kernel_seconds:.1f}x"
            )


def measure_kernel_flops(engine: Engine, name: str) -> float:
    """Return floating-point operations per second, on blocks of uniformly sampled vertices."""
    model = engine.models[name]
    assert isinstance(model, NegativeDeepWalk | Line)
    sampling = (
        model.objectives[0][1]
        if isinstance(model, Line)
        else build_negative_sampling(model.layouts["walk"], VERTEX)
    )
    pattern, rates = sampling.pattern, OptimizerParameters(1.0, 0.02, 0.0, 0.001)
    shape = 50_000, int(pattern.operands[:, 0].max()) + 1
    blocks = np.random.default_rng(0).integers(engine.ids.row_count, size=shape, dtype=np.int32)
    train = partial(
        train_blocks, model.parameters, pattern, blocks, rates, allocate_scratch(pattern)
    )
    # Each pair costs one dot product and two scaled additions.
    return (
        6
        * engine.settings.dimensions
        * len(pattern.pairs)
        * len(blocks)
        / measure_min_seconds(train)
    )


def compare_with_sgemm(engine: Engine) -> None:
    matrix = np.ones((1024, 1024), np.float32)
    sgemm_rate = 2 * 1024**3 / measure_min_seconds(lambda: matrix @ matrix)
    for name in engine.models:
        rate = measure_kernel_flops(engine, name)
        print(
            f"{name}: {rate / 1e9:.0f} GFLOP/s, "
            f"{rate / sgemm_rate:.0%} of sgemm's {sgemm_rate / 1e9:.0f}"
        )


def compare_graph_sizes(small: Engine, large: Engine) -> None:
    def time_training(engine: Engine, name: str) -> float:
        rows = np.random.default_rng(0).integers(engine.ids.row_count, size=(8, 8192))
        rounds, worker = [create_work_items(chunk, 1 / 40, 0) for chunk in rows], create_worker()
        return measure_min_seconds(
            lambda: [engine.models[name].train_work_items(work, 0, worker) for work in rounds]
        )

    for name in small.models:
        kernel_ratios = [
            measure_kernel_flops(large, name) / measure_kernel_flops(small, name)
            for _ in range(_REPETITIONS)
        ]
        overall_ratio = np.median(
            [time_training(small, name) / time_training(large, name) for _ in range(_REPETITIONS)]
        )
        print(
            f"{name} at {len(large.ids):,} vertices: {np.median(kernel_ratios):.2f} "
            f"({min(kernel_ratios):.2f} to {max(kernel_ratios):.2f}), "
            f"with sampling {overall_ratio:.2f}"
        )
    for engine in (small, large):
        while engine.pending_count:  # discard the backlog, which would take minutes to train
            engine.training_queue.dequeue_work(engine.pending_count, 1.0)
        endpoints = np.random.default_rng(1).integers(len(engine.ids), size=(2, 2000)).astype(str)
        walks, start_time = engine.stats.walk_count, time.process_time()
        apply_and_train(engine, Events.from_columns(*endpoints.tolist()), 1)
        edge_seconds, walks_per_edge = (
            (time.process_time() - start_time) / 2000,
            (engine.stats.walk_count - walks) / 2000,
        )
        print(
            f"one edge, {len(engine.ids):,} vertices: {walks_per_edge:.1f} walks, "
            f"{edge_seconds * 1e6:.0f} us"
        )


def measure_thread_speedup(graph: BlockGraph) -> None:
    def measure_seconds_per_walk(threads: int) -> float:
        engine, start_time = create_loaded_engine(graph, threads=threads), time.perf_counter()
        walks = engine.stats.walk_count
        while engine.train_next_round():
            pass
        return (time.perf_counter() - start_time) / (engine.stats.walk_count - walks)

    ratios = sorted(measure_seconds_per_walk(1) / measure_seconds_per_walk(2) for _ in range(3))
    print("speedup with two threads, three runs:", *(f"{ratio:.2f}x" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=1_000_000)
    sizes = _SMALL_VERTEX_COUNT, parser.parse_args().vertices
    small, large = (
        generate_block_model(size, size * _EDGES_PER_VERTEX, 20, exponent=2.8) for size in sizes
    )
    with threadpool_limits(1):
        compare_with_gensim(small)
        compare_with_sgemm(create_loaded_engine(small))
        measure_thread_speedup(small)
        compare_graph_sizes(create_loaded_engine(small), create_loaded_engine(large))


if __name__ == "__main__":
    main()
