"""Predict a stream's new links before training on them: live vectors against periodic retraining.

    python -m benchmarks.links DATA --graph sx-mathoverflow --walks 80

DATA/GRAPH/edges.tsv.gz is replayed in windows. Each window's first-seen links are scored by the
live vectors, by the latest gensim model (retrained at ten points), and by popularity. All use the
same links and non-edges, restricted to gensim's vocabulary, so new vertices give no advantage.
"""

import argparse
from collections import defaultdict
from contextlib import closing
from dataclasses import astuple
from pathlib import Path

import numpy as np

from benchmarks.graphs import read_history
from benchmarks.retrain import PAPER_LENGTH, PAPER_WALKS, train_skip_gram
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.settings import EngineSettings, GraphSettings
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.evaluate.embedding import get_engine_embeddings
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.evaluate.links import TOP_K, LinkTest, LinkTestResult
from ripplewalk.stream.evaluate.walks import generate_walks

RETRAIN_COUNT = 10
RANKED_LINK_COUNT = 20_000  # number of links used for recall, over all windows


def retrain_gensim(past: History, args: argparse.Namespace) -> np.ndarray:
    """Return gensim's vectors indexed by vertex, with zeros for unvisited vertices."""
    walks = np.concatenate(list(generate_walks(past, args.walks, PAPER_LENGTH, args.seed)))
    return train_skip_gram(walks, len(past.vertex_ids), seed=args.seed, workers=args.threads)[0]


def concatenate_results(results: list[LinkTestResult]) -> LinkTestResult:
    return LinkTestResult(*map(np.concatenate, zip(*map(astuple, results), strict=True)))


def replay_stream(
    history: History, engine: Engine, args: argparse.Namespace
) -> dict[str, LinkTestResult]:
    starts = range(0, len(history), args.step or max(min(1000, len(history) // 100), 1))
    retrain_offsets = [
        starts[len(starts) * n // (RETRAIN_COUNT + 1)] for n in range(1, RETRAIN_COUNT + 1)
    ]
    ranked_count = -(-RANKED_LINK_COUNT * args.every // len(starts))
    outcomes = defaultdict(list)
    for window_index, start in enumerate(starts):
        past, window = history[:start], history[start : start + starts.step]
        if start in retrain_offsets:
            peer_vectors = retrain_gensim(past, args)
        if start >= retrain_offsets[0] and window_index % args.every == 0:
            test = LinkTest(
                past,
                window,
                window_index,
                ranked_count=ranked_count,
                vertex_mask=np.any(peer_vectors, axis=1),
            )
            scorers = {
                **{
                    embedding.name: embedding.get_link_factors(
                        embedding.find_rows(history.vertex_ids)
                    )
                    for embedding in get_engine_embeddings(engine)
                },
                "gensim, cosine": (l2_normalize(peer_vectors),) * 2,
                "gensim, dot": (peer_vectors, peer_vectors),
                "popularity": test.get_popularity_factors(),
            }
            for name, factors in scorers.items():
                outcomes[name].append(test.evaluate_factors(factors))
        for events in window.iterate_batches():
            engine.apply_events(events)
        while engine.train_next_round():
            pass
    return {name: concatenate_results(results) for name, results in outcomes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--graph", default="collegemsg")
    parser.add_argument("--directed", action="store_true")
    parser.add_argument("--walks", type=int, default=10, help="gensim walks per vertex (paper: 80)")
    parser.add_argument("--step", type=int, help="events per window (default: min(1,000, 1%%))")
    parser.add_argument("--every", type=int, default=1, help="test only every Nth window")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    graph = GraphSettings(directed=args.directed)
    history = read_history(args.data / args.graph, args.directed)
    settings = EngineSettings(seed=args.seed, threads=args.threads, graph=graph)
    with closing(Engine(settings, 1 << 32)) as engine:
        outcomes, model = replay_stream(history, engine, args), engine.view.scorer.default_model

    scores = {name: list(outcome.compute_metrics().values()) for name, outcome in outcomes.items()}
    links, ranked_count = len(outcomes[model].positive_scores), len(outcomes[model].hits)
    print(f"{args.graph}: AUC over {links:,} links, recall over {ranked_count:,}")
    print(f"gensim: {args.walks} walks per vertex (the paper uses {PAPER_WALKS})")
    print(f"{'':16}{'AUC':>8}{f'recall@{TOP_K}':>11}")
    for name, (auc, recall) in scores.items():
        print(f"{name:16}{auc:8.3f}{recall:11.4f}")


if __name__ == "__main__":
    main()
