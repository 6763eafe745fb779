"""Classification quality after backlog and live training, with drift, ageing and edge removal.

    python -m benchmarks.quality DATA [--graphs cora wiki] [--parts orders ageing]
                                      [--baseline CHECKOUT]

Scores are Micro-F1 with 50% of the labels, as the mean over the seeds and its standard error.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.commands import add_baseline_option, open_work_directory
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
    read_labelled_graph,
)
from benchmarks.trials import Trial, run_trials
from ripplewalk.engine.events import REMOVE, Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.stream.demo.block_model import ORDERS
from ripplewalk.stream.evaluate.classify import compute_f1
from tests.support.engines import apply_and_train

MODELS = ("deepwalk", "line")
_COPIES = 50


@dataclass(frozen=True)
class BenchmarkConfig:
    data: Path
    graphs: list[str]
    seeds: Seeds
    baseline: Path | None


def count_predictions_by_model(
    graph: LabelledGraph, engine: Engine, prefix: str = ""
) -> np.ndarray:
    return np.stack(
        [
            count_predictions(graph.get_features(engine, m, prefix), graph.labels.indicator_matrix)
            for m in MODELS
        ]
    )


def print_scores(title: str, runs: Iterable[np.ndarray], names: Iterable[str] = MODELS) -> None:
    values = np.array(list(runs))
    errors = values.std(0) / np.sqrt(max(len(values) - 1, 1))
    margins = [f"±{error:.2f}" if len(values) > 1 else "" for error in errors]
    cells = zip(names, values.mean(0), margins, strict=True)
    print(f"{title:44}", *(f"{n} {m:6.2f} {e:7}" for n, m, e in cells), flush=True)


def compute_baseline_scores(
    graph: LabelledGraph, seed: int, checkout: Path
) -> dict[str, np.ndarray]:
    """Return the scores of `checkout` after backlog training and live training in each order."""
    live, step = len(graph.history), choose_live_step(graph.get_events())
    trials = [Trial("backlog", seed)]
    trials += [Trial(order, seed, order=order, live_edge_count=live, step=step) for order in ORDERS]
    with open_work_directory(None) as directory:
        return {
            trial.name: np.array([result.compute_score(graph, model) for model in MODELS])
            for trial, result in zip(
                trials, run_trials(graph, trials, directory, checkout), strict=True
            )
        }


def measure_stream_orders(plan: BenchmarkConfig) -> None:
    """Compare stream orders. The scores by vertex age pool the graphs that use every seed."""
    seeds = plan.seeds.small
    ages: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(seeds), 2, 2, 1, 2)))
    for name in plan.graphs:
        graph, rows = read_labelled_graph(plan.data / name), defaultdict(list)
        for seed_index, seed in enumerate(plan.seeds.select_for_graph(graph)):
            engine = apply_and_train(create_engine(seed=seed), graph.get_events())
            backlog, walks = count_predictions_by_model(graph, engine), engine.stats.walk_count
            rows["backlog"].append(compute_micro_f1(backlog))
            for order in ORDERS:
                events, engine = graph.get_events(order, seed), create_engine(seed=seed)
                step = choose_live_step(events)
                early, late = (
                    round(len(events) * fraction / step) * step for fraction in (0.8, 0.99)
                )
                apply_and_train(engine, events[:early], step)
                before = [graph.get_features(engine, model) for model in MODELS]
                walk_count = apply_and_train(engine, events[early:late], step).stats.walk_count
                live = count_predictions_by_model(
                    graph, apply_and_train(engine, events[late:], step)
                )
                rows[order].append(compute_micro_f1(live))
                rows[f"{order}, less backlog"].append(
                    compute_micro_f1(live) - compute_micro_f1(backlog)
                )
                age = engine.ids.get_rows(graph.labels.ids) / engine.ids.row_count
                deciles = {"oldest": (age >= 0) & (age < 0.1), "newest": age >= 0.9}
                for decile, members in (
                    deciles.items() if plan.seeds.select_for_graph(graph) == seeds else ()
                ):
                    paired_counts = np.stack((live, backlog))[:, :, members]
                    ages[f"{order}, {decile} tenth"][seed_index] += paired_counts.sum(
                        2, keepdims=True
                    )
                if order == "shuffled":
                    walk_percentage = (
                        (engine.stats.walk_count - walk_count)
                        / walks
                        * len(events)
                        / (len(events) - late)
                    )
                    rows["last 1%"].append(np.array([walk_percentage]))
                    rows["fitted at 80%, less at the end"].append(
                        measure_drift(graph, engine, before)
                    )
            if plan.baseline:
                for title, scores in compute_baseline_scores(graph, seed, plan.baseline).items():
                    rows[f"{title}, baseline"].append(scores)
                    rows[f"{title}, less baseline"].append(rows[title][-1] - scores)
        for title, runs in rows.items():
            print_scores(f"{name}: {title}", runs, ["% of walks"] if title == "last 1%" else MODELS)
    for title, counts in ages.items():
        print_scores(
            f"pooled: {title}, less backlog",
            compute_micro_f1(counts[:, 0]) - compute_micro_f1(counts[:, 1]),
        )


def measure_drift(graph: LabelledGraph, engine: Engine, before: list[np.ndarray]) -> np.ndarray:
    known, losses = before[0].any(axis=1), []
    for model, early in zip(MODELS, before, strict=True):
        final, truth = (
            graph.get_features(engine, model)[known],
            graph.labels.indicator_matrix[known],
        )
        old, new = (
            compute_micro_f1(count_predictions(fit, truth, final, 2))
            for fit in (early[known], final)
        )
        losses.append(old - new)
    return np.array(losses)


def measure_label_fractions(plan: BenchmarkConfig) -> None:
    graph, seeds = read_labelled_graph(plan.data / "blogcatalog"), plan.seeds.small
    engines = (
        apply_and_train(create_engine(seed=seed, models=["deepwalk"]), graph.get_events())
        for seed in seeds
    )
    features = [graph.get_features(engine, "deepwalk") for engine in engines]
    for fraction in (0.1, 0.5, 0.9):
        runs = (
            np.array(compute_f1(vectors, graph.labels.indicator_matrix, fraction))
            for vectors in features
        )
        print_scores(f"blogcatalog: deepwalk, {fraction:.0%} of labels", runs, ("micro", "macro"))


def measure_single_edge_steps(plan: BenchmarkConfig) -> None:
    graph, seeds = read_labelled_graph(plan.data / "cora"), plan.seeds.small
    backlog = [
        compute_micro_f1(
            count_predictions_by_model(
                graph, apply_and_train(create_engine(seed=s), graph.get_events())
            )
        )
        for s in seeds
    ]
    for order in ORDERS:
        engines = (
            apply_and_train(create_engine(seed=seed), graph.get_events(order, seed), 1)
            for seed in seeds
        )
        live = np.array(
            [compute_micro_f1(count_predictions_by_model(graph, engine)) for engine in engines]
        )
        print_scores(f"cora: {order}, step 1, less backlog", live - backlog)


def measure_ageing(plan: BenchmarkConfig) -> None:
    """Train on Cora without its largest class, once or `_COPIES` times, then add that class."""
    graph, seeds = read_labelled_graph(plan.data / "cora"), plan.seeds.small
    is_new_class = graph.labels.indicator_matrix[:, graph.labels.indicator_matrix.sum(0).argmax()]
    new_vertices = set(compress(graph.labels.ids, is_new_class))

    def train_and_score(prefixes: list[str], seed: int) -> np.ndarray:
        events, engine = graph.get_events("shuffled", seed), create_engine(seed=seed)
        pairs = list(zip(events.src, events.dst, strict=True))
        old = [pair for pair in pairs if not new_vertices.intersection(pair)]
        remaining = [pair for pair in pairs if new_vertices.intersection(pair)]
        for prefix, edges in [*((prefix, old) for prefix in prefixes), ("", remaining)]:
            copy = Events.from_columns(*([prefix + pair[end] for pair in edges] for end in (0, 1)))
            apply_and_train(engine, copy, 1000 if prefix else choose_live_step(events))
        counts = count_predictions_by_model(graph, engine)
        return np.r_[
            compute_micro_f1(counts[:, is_new_class]), compute_micro_f1(counts[:, ~is_new_class])
        ]

    fresh = np.array([train_and_score([""], seed) for seed in seeds])
    names = [f"{age} {model}" for age in ("new", "old") for model in MODELS]
    distinct_prefixes = ["", *(f"{copy}/" for copy in range(1, _COPIES))]
    for scenario, prefixes in (("repeats", [""] * _COPIES), ("separate copies", distinct_prefixes)):
        aged = np.array([train_and_score(prefixes, seed) for seed in seeds])
        print_scores(f"cora: {_COPIES} {scenario}, less fresh", aged - fresh, names)


def measure_edge_removal(plan: BenchmarkConfig) -> None:
    graph, runs = read_labelled_graph(plan.data / "lastfm-asia"), []
    for seed in plan.seeds.small:
        events = graph.get_events("shuffled", seed)
        removed, retained = events[: len(events) * 3 // 10], events[len(events) * 3 // 10 :]
        engine = apply_and_train(create_engine(seed=seed), events)
        apply_and_train(
            engine, replace(removed, op=np.full_like(removed.op, REMOVE)), choose_live_step(events)
        )
        fresh = apply_and_train(create_engine(seed=seed), retained)
        # Exclude isolated vertices, whose vectors from before the removal would inflate the score.
        has_edges = fresh.ids.get_rows(graph.labels.ids) >= 0
        score_after_removal, fresh_score = (
            compute_micro_f1(count_predictions_by_model(graph, candidate)[:, has_edges])
            for candidate in (engine, fresh)
        )
        runs.append(score_after_removal - fresh_score)
    print_scores("lastfm-asia: 30% removed, less fresh", runs)


def measure_alternative_objectives(plan: BenchmarkConfig) -> None:
    names = {"hierarchical": "deepwalk", "line_joint": "line_joint"}
    settings = {"models": list(names.values()), "deepwalk": {"objective": "hierarchical"}}
    for name in plan.graphs:
        graph, runs = read_labelled_graph(plan.data / name), []
        for seed in plan.seeds.select_for_graph(graph):
            engine = apply_and_train(create_engine(seed=seed, **settings), graph.get_events())
            features = (graph.get_features(engine, model) for model in names.values())
            runs.append(
                np.array(
                    [
                        compute_micro_f1(count_predictions(vectors, graph.labels.indicator_matrix))
                        for vectors in features
                    ]
                )
            )
        print_scores(f"{name}: backlog", runs, names)


PARTS: dict[str, Callable[[BenchmarkConfig], None]] = {
    "orders": measure_stream_orders,
    "shares": measure_label_fractions,
    "single_edges": measure_single_edge_steps,
    "ageing": measure_ageing,
    "removal": measure_edge_removal,
    "methods": measure_alternative_objectives,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--graphs", nargs="+", default=[*TUNING_GRAPHS, *HELD_OUT_GRAPHS])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add_seed_options(parser)
    add_baseline_option(parser)
    args = parser.parse_args()
    with threadpool_limits(1):
        for part in args.parts:
            PARTS[part](
                BenchmarkConfig(args.data, args.graphs, Seeds.from_arguments(args), args.baseline)
            )


if __name__ == "__main__":
    main()
