"""Micro-F1 against single-threaded CPU time, for ripplewalk, the peers and a baseline checkout.

    python -m benchmarks.speed DATA [--peers] [--baseline CHECKOUT] [--chart FILE]

--peers and --retrain need the environment that `make peers` creates. Times exclude compilation,
graph loading, and the ranker's training on a backlog.
Scores are Micro-F1 with 50% of the labels, on the same splits for every system. Times and scores
are means over the seeds.

Only timing needs an idle machine. To score later, run with `--folder DIR --no-scores`, and then
again without `--no-scores`: results that are cached in DIR are not recomputed.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.commands import (
    add_baseline_option,
    get_checkouts,
    get_peers_python,
    measure_command,
    open_work_directory,
    print_header,
    print_row,
)
from benchmarks.graphs import (
    HELD_OUT_GRAPHS,
    TUNING_GRAPHS,
    LabelledGraph,
    Seeds,
    add_seed_options,
    read_labelled_graph,
)
from benchmarks.trials import Trial, TrialResult, run_trials
from ripplewalk.engine.settings import EngineSettings

_DEFAULTS = EngineSettings()
_WALK_COUNTS = 1, 3, 8, _DEFAULTS.deepwalk.walks
_FASTEST_CASE, _RANKER_COLUMN = "walks=1", "not counted: the ranker, if the file is sorted"
_PEERS = "Cleora", "ProNE", "FastRP"
_MARKERS = {
    "Cleora": ("s", "tab:orange"),
    "ProNE": ("^", "tab:green"),
    "FastRP": ("D", "tab:gray"),
    "gensim": ("X", "tab:purple"),
}
_RETRAIN_GRAPHS, _LIVE_GRAPH = ("blogcatalog", "lastfm-asia"), "blogcatalog"


class Point(NamedTuple):
    seconds: float
    score: float

    def __str__(self) -> str:
        seconds = f"{self.seconds:.{3 if self.seconds < 1 else 2 if self.seconds < 10 else 1}f} s"
        return seconds if math.isnan(self.score) else f"{self.score:.1f} in {seconds}"


Cases = dict[str, tuple[str, dict]]  # case name -> (model, settings) or (peer, {})
Points = dict[str, Point]  # trial name -> result, for one graph


def compute_mean_point(
    graph: LabelledGraph, results: list[TrialResult], model: str, time_key: str, is_scored: bool
) -> Point:
    scores = [result.compute_score(graph, model) if is_scored else math.nan for result in results]
    return Point(float(np.mean([result[time_key] for result in results])), float(np.mean(scores)))


def measure_backlog_training(name: str, args: argparse.Namespace, directory: Path) -> Points:
    graph, points = read_labelled_graph(args.data / name), {}

    def run_cases(cases: Cases, **options: Any) -> None:
        trials = [
            Trial(case, seed, "ripplewalk" if settings else model, settings)
            for seed in Seeds.from_arguments(args).select_for_graph(graph)
            for case, (model, settings) in cases.items()
        ]
        results = defaultdict(list)
        for trial, result in zip(
            trials, run_trials(graph, trials, directory, **options), strict=True
        ):
            results[trial.name].append(result)
        for case, (model, _) in cases.items():
            points[case] = compute_mean_point(graph, results[case], model, "seconds", args.scores)

    for system, checkout in get_checkouts(args.baseline).items():
        cases: Cases = {f"{system} {m}": (m, {"models": [m]}) for m in _DEFAULTS.models}
        for walks in _WALK_COUNTS[:-1] if system == "ripplewalk" else ():
            settings = {"models": ["deepwalk"], "deepwalk": {"walks": walks}}
            cases[f"walks={walks}"] = "deepwalk", settings
        run_cases(cases, checkout=checkout)
    points[f"walks={_WALK_COUNTS[-1]}"] = points["ripplewalk deepwalk"]
    ranker_seconds = TrialResult.from_trial(directory, Trial("ripplewalk deepwalk", 1))[
        "ranker_seconds"
    ]
    points[_RANKER_COLUMN] = Point(ranker_seconds, math.nan)
    if args.peers:
        run_cases({peer: (peer, {}) for peer in _PEERS}, python=get_peers_python())
    if args.retrain and name in _RETRAIN_GRAPHS:
        results = run_trials(graph, [Trial("gensim", 1, "gensim")], directory)
        points["gensim"] = compute_mean_point(graph, results, "gensim", "seconds", args.scores)
    return points


def measure_process_seconds(graph: LabelledGraph, checkout: Path, cache_path: Path) -> float:
    """Return the CPU time of single-threaded `run --step 1000`, including start-up and I/O."""
    if not cache_path.exists():
        events = graph.get_events("shuffled")
        for subset in (events[:5000], events):  # the first run compiles the kernels
            with open_work_directory(None) as temporary_directory:
                edges = temporary_directory / "edges.tsv"
                edges.write_text(
                    "".join(map("{}\t{}\n".format, subset.src, subset.dst, strict=True))
                )
                options = "--input", edges, "--step=1000", "--set=threads=1"
                cost = measure_command(temporary_directory, "run", *options, checkout=checkout)
        cache_path.write_text(str(cost.cpu_seconds))
    return float(cache_path.read_text())


def measure_live_training(name: str, args: argparse.Namespace, directory: Path) -> None:
    graph = read_labelled_graph(args.data / name)
    title = f"live on {name}: three models, shuffled, steps of 1,000"
    print_header(
        title, "`deepwalk` F1, in the engine's time", "of which the ranker", "the whole process"
    )
    for system, checkout in get_checkouts(args.baseline).items():
        trials = [
            Trial(f"{system} live", seed, order="shuffled", live_edge_count=len(graph.history))
            for seed in Seeds.from_arguments(args).select_for_graph(graph)
        ]
        results = run_trials(graph, trials, directory, checkout)
        process_cpu = measure_process_seconds(
            graph, checkout, directory / f"{system} process.seconds"
        )
        engine_point = compute_mean_point(graph, results, "deepwalk", "live_seconds", args.scores)
        ranker_seconds = np.mean([result["live_ranker_seconds"] for result in results])
        print_row(system, engine_point, f"{ranker_seconds:.1f} s", f"{process_cpu:.1f} s")


def print_peer_comparison(title: str, graphs: dict[str, Points]) -> None:
    available = {name for points in graphs.values() for name in points}
    own_cases = [f"walks={walks}" for walks in _WALK_COUNTS]
    names = own_cases + [peer for peer in (*_PEERS, "gensim", _RANKER_COLUMN) if peer in available]
    print_header(
        title, *names, f"{_FASTEST_CASE} against the better F1 and time of Cleora and ProNE"
    )
    for graph, points in graphs.items():
        comparison = ""
        if peer_points := [points[peer] for peer in ("Cleora", "ProNE") if peer in points]:
            seconds, scores = zip(*peer_points, strict=True)
            comparison = format_difference(points[_FASTEST_CASE], Point(min(seconds), max(scores)))
        print_row(graph, *(points.get(name, "") for name in names), comparison)


def print_baseline_comparison(title: str, graphs: dict[str, Points]) -> None:
    models = _DEFAULTS.models
    print_header(f"{title}: baseline → ripplewalk", *(f"`{model}`" for model in models))
    for graph, points in graphs.items():
        pairs = ((points[f"baseline {model}"], points[f"ripplewalk {model}"]) for model in models)
        print_row(graph, *(f"{old} → {new} ({format_difference(new, old)})" for old, new in pairs))


def format_difference(new: Point, old: Point) -> str:
    ratio = f"{new.seconds / old.seconds:.2f} of the time"
    return ratio if math.isnan(new.score) else f"{new.score - old.score:+.1f}, {ratio}"


def plot_chart(graphs: dict[str, Points], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    columns = min(len(graphs), 4)
    rows = math.ceil(len(graphs) / columns)
    figure = Figure((max(3 * columns, 8), 2.7 * rows + 0.6), layout="constrained")
    legend = {}
    for index, (graph, points) in enumerate(graphs.items(), 1):
        axes = figure.add_subplot(rows, columns, index, xscale="log")
        axes.set_title(graph if graph in TUNING_GRAPHS else f"{graph} (held out)", fontsize=11)
        curve = [points[f"walks={walks}"] for walks in _WALK_COUNTS]
        label = f"ripplewalk deepwalk, with {', '.join(map(str, _WALK_COUNTS))} walks"
        [legend[label]] = axes.plot(*zip(*curve, strict=True), "o-", color="tab:blue")
        for peer, (marker, colour) in _MARKERS.items():
            if peer in points:
                [legend[peer]] = axes.plot(*points[peer], marker, color=colour, markersize=8)
        axes.margins(0.12)
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel("CPU seconds on one thread (further left is faster)", fontsize=11)
    figure.supylabel("Micro-F1", fontsize=11)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--graphs", nargs="+", default=[*TUNING_GRAPHS, *HELD_OUT_GRAPHS])
    parser.add_argument(
        "--live", nargs="*", default=[_LIVE_GRAPH], help="graphs to replay as if live"
    )
    parser.add_argument("--peers", action="store_true", help="add Cleora, ProNE and FastRP")
    parser.add_argument("--retrain", action="store_true", help=f"add gensim on {_RETRAIN_GRAPHS}")
    parser.add_argument("--folder", type=Path, help="directory that caches results across runs")
    parser.add_argument("--no-scores", dest="scores", action="store_false")
    parser.add_argument("--chart", type=Path)
    add_baseline_option(parser)
    add_seed_options(parser)
    args = parser.parse_args()
    if args.chart and not args.scores:
        parser.error("--chart cannot be combined with --no-scores")
    if args.peers or args.retrain:
        get_peers_python()  # fail before the first trial if the environment is missing
    threadpool_limits(1)
    with open_work_directory(args.folder) as directory:
        graphs = {
            name: measure_backlog_training(name, args, directory / name) for name in args.graphs
        }
        for title, is_tuned in (("tuned on", True), ("held out", False)):
            if subset := {
                name: points
                for name, points in graphs.items()
                if (name in TUNING_GRAPHS) == is_tuned
            }:
                print_peer_comparison(title, subset)
                if args.baseline:
                    print_baseline_comparison(title, subset)
        for name in args.live:
            measure_live_training(name, args, directory / name)
    if args.chart:
        plot_chart(graphs, args.chart)


if __name__ == "__main__":
    main()
