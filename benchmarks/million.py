"""Backlog training time and live throughput on a generated graph of a million vertices.

    python -m benchmarks.million [--vertices N] [--baseline CHECKOUT] [--retrain]

The three default models train on one thread, with default settings. The last 2% of the edges then
arrive live, and all pending work is trained after every 1,000. The live rate includes graph
updates, training and the ranker, but not decoding or storage.
Scores are computed on a sample of the vertices.

Full retraining would take hours. It is timed on a sample of walks, with every vertex in the
vocabulary, and extrapolated, so it has no score.
"""

import argparse

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.commands import (
    add_baseline_option,
    get_checkouts,
    open_work_directory,
    print_header,
    print_row,
)
from benchmarks.generated import generate_graph, sample_labels
from benchmarks.graphs import LabelledGraph
from benchmarks.retrain import PAPER_LENGTH, PAPER_WALKS, train_skip_gram
from benchmarks.trials import Trial, run_trials
from ripplewalk.stream.evaluate.classify import Labels
from ripplewalk.stream.evaluate.history import EVENT, History
from ripplewalk.stream.evaluate.walks import generate_walks

_LIVE_FRACTION, _TIMED_WALKS = 0.02, 50_000


def generate_labelled_graph(vertex_count: int) -> LabelledGraph:
    graph = generate_graph(vertex_count)
    edges = np.zeros(len(graph), EVENT)
    edges["src"], edges["dst"], edges["weight"] = graph.src, graph.dst, 1
    return LabelledGraph(
        History(graph.get_vertex_ids(), edges, False),
        Labels.from_mapping(sample_labels(vertex_count)),
    )


def estimate_retrain_seconds(history: History) -> float:
    vertex_count = len(history.vertex_ids)
    walks = next(generate_walks(history, 1, PAPER_LENGTH, 1))[:_TIMED_WALKS]
    degrees = np.bincount(np.r_[history.events["src"], history.events["dst"]])
    _, seconds = train_skip_gram(walks, vertex_count, visit_counts=degrees)
    return seconds * PAPER_WALKS * vertex_count / len(walks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vertices", type=int, default=1_000_000)
    parser.add_argument("--retrain", action="store_true", help="add gensim's DeepWalk")
    add_baseline_option(parser)
    args = parser.parse_args()
    threadpool_limits(1)
    graph = generate_labelled_graph(args.vertices)
    trial = Trial("default", 1, live_edge_count=round(_LIVE_FRACTION * len(graph.history)))
    title = f"{args.vertices:,} vertices, {len(graph.history):,} edges"
    live_columns = "live, edges a CPU second", "the ranker's share of live"
    print_header(title, "backlog, CPU s", *live_columns, "`deepwalk` F1", "`line` F1")
    for name, checkout in get_checkouts(args.baseline).items():
        with open_work_directory(None) as directory:
            [result] = run_trials(graph, [trial], directory, checkout)
            scores = (f"{result.compute_score(graph, model):.1f}" for model in ("deepwalk", "line"))
            rate = trial.live_edge_count / result["live_seconds"]
            ranker_fraction = result["live_ranker_seconds"] / result["live_seconds"]
            print_row(
                name, f"{result['seconds']:.1f}", f"{rate:,.0f}", f"{ranker_fraction:.0%}", *scores
            )
    if args.retrain:
        print_row(
            "gensim, extrapolated", f"{estimate_retrain_seconds(graph.history):,.0f}", *[""] * 4
        )


if __name__ == "__main__":
    main()
