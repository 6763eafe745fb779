"""Recall@20 of the ranker and four baselines, on event streams.

    python -m benchmarks.recommend FILE ... [--step 100]

A file is read as `run --input` reads it, sorted by time, without self-loops. The last 30% is the
test set. Before each step of events, every system ranks all vertices for the sources of the step's
first-seen links between known vertices. Neighbours are excluded, as are users on a user-item
graph. The baselines are updated at each step, except that ALS is retrained ten times and has the
source folded in. Each baseline reports its best variant on the test set.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

try:
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits
except ModuleNotFoundError as error:
    raise SystemExit(
        f"{error.name} is required: run pip install 'ripplewalk[benchmarks]'"
    ) from None

from benchmarks.graphs import create_engine
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.monitor.link_auc import compute_auc
from ripplewalk.engine.monitor.live_recall import compute_hit_probability
from ripplewalk.engine.ranker.query import Query, get_unit_vectors
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.evaluate.recommenders import HALF_LIVES, NeighbourhoodRecommender
from ripplewalk.stream.files.edges import read_edges
from tests.support.engines import apply_and_train

BASELINES = ("popularity", "Adamic-Adar", "item-kNN", "ALS")
# Ranker initialization modes. The last mode has no event order, edge directions or timestamps.
START_MODES = ("live", "backlog", "migrated", "migrated, no times")
_MAX_TEST_STEPS = 300  # maximum number of test steps, evenly spaced
_ALS_SETTINGS = ((16, 10, 3), (32, 30, 10), (64, 100, 10))  # (factor count, regularization, alpha)
_ACTIVE_DEGREE = 5


def read_stream(path: Path) -> History:
    chunks = [batch.events for batch in read_edges(path, InputSettings(), GraphSettings())]
    history = History.from_events(chunks, directed=False)
    history = history[np.argsort(history.events["time"], kind="stable")]
    history = history[history.events["src"] != history.events["dst"]]
    history.events["weight"] = 1
    return history


def train_on_history(engine: Engine, history: History, step: int | None = None) -> None:
    for events in history.iterate_batches():
        if step:
            apply_and_train(engine, events, step)
        else:
            engine.apply_events(events)
    while engine.train_next_round():
        pass


def create_trained_engine(mode: str, past: History, step: int) -> Engine:
    engine = create_engine(models=["deepwalk"])
    train_on_history(engine, past, step if mode == "live" else None)
    if mode.startswith("migrated"):
        edges = engine.view.get_edges_in_range(0, engine.ids.row_count)
        if mode.endswith("no times"):
            edges["time"] = np.nan
        engine.ranker.retrain_from_edges(lambda: [edges], len(edges), engine.ids.row_count)
    return engine


def compute_ranker_scores(engine: Engine, rows: np.ndarray, sources: np.ndarray) -> np.ndarray:
    get_vectors = partial(get_unit_vectors, engine.view)
    vectors = get_vectors(rows)
    queries = (Query(engine.ranker.view, get_vectors, source) for source in sources)
    return np.array([query.score_rows(rows, vectors) for query in queries])


def compute_popularity_variants(past: History, is_new: np.ndarray) -> Iterator[np.ndarray]:
    """Yield decayed counts of events and of new links, by target and by both endpoints."""
    ages, vertex_count = np.arange(len(past), dtype=np.float32)[::-1], len(past.vertex_ids)
    for half_life in (*HALF_LIVES, np.inf):
        recent = slice(int(max(len(past) - 30 * half_life, 0)), None)
        decay = np.exp2(-ages[recent] / half_life)
        for weights in (decay, decay * is_new[recent]):
            src, dst = (
                np.bincount(past.events[e][recent], weights, vertex_count) for e in ("src", "dst")
            )
            yield from (dst, src + dst)


def build_adjacency_matrix(links: History, symmetric: bool) -> csr_matrix:
    endpoints, vertex_count = (links.events["src"], links.events["dst"]), len(links.vertex_ids)
    matrix = csr_matrix((np.ones(len(links), np.float32), endpoints), (vertex_count, vertex_count))
    return matrix + matrix.T if symmetric else matrix


def fit_als(matrix: csr_matrix) -> Iterator[AlternatingLeastSquares]:
    for factors, regularization, alpha in _ALS_SETTINGS:
        model = AlternatingLeastSquares(
            factors, regularization, alpha, iterations=10, num_threads=1, random_state=0
        )
        model.fit(matrix, show_progress=False)
        yield model


def compare_recommenders(history: History, step: int) -> tuple[dict[str, float], dict[str, float]]:
    """Return each system's recall, and two scores' AUC for new links against random pairs."""
    src, dst, vertex_count = history.events["src"], history.events["dst"], len(history.vertex_ids)
    is_new = np.zeros(len(history), np.bool_)
    is_new[np.unique(history.get_pair_keys(ordered=False), return_index=True)[1]] = True
    is_target = np.bincount(dst, minlength=vertex_count) > 0
    is_bipartite = not is_target[src].any()
    applied_count = int(0.7 * len(history))
    engines = {
        mode: create_trained_engine(mode, history[:applied_count], step) for mode in START_MODES
    }
    starts = range(applied_count, len(history), step)
    hits_by_variant: dict[tuple[str, int], list[float]] = defaultdict(list)
    surprises: dict[str, list[tuple[float, float]]] = defaultdict(list)
    rng, test_offsets = np.random.default_rng(0), starts[:: -(-len(starts) // _MAX_TEST_STEPS)]
    for step_index, offset in enumerate(test_offsets):
        for engine in engines.values():
            train_on_history(engine, history[applied_count:offset], step)
        applied_count, links = offset, history[:offset][is_new[:offset]]
        graph, training = (
            build_adjacency_matrix(links, True),
            build_adjacency_matrix(links, not is_bipartite),
        )
        if step_index % -(-len(test_offsets) // 10) == 0:
            models = list(fit_als(training))
        degree = np.diff(graph.indptr)
        test_events = offset + np.flatnonzero(is_new[offset : offset + step])
        test_events = test_events[(degree[src[test_events]] > 0) & (degree[dst[test_events]] > 0)]
        if not len(test_events):
            continue
        sources, source_indices = np.unique(src[test_events], return_inverse=True)
        allowed = (graph[sources].toarray() == 0) & (degree > 0) & (is_target | (not is_bipartite))
        allowed[np.arange(len(sources)), sources] = False

        neighbourhoods = NeighbourhoodRecommender(links, vertex_count)
        systems = {
            "popularity": [
                counts[None]
                for counts in compute_popularity_variants(history[:offset], is_new[:offset])
            ],
            "Adamic-Adar": [neighbourhoods.score_adamic_adar(sources)],
            "item-kNN": [neighbourhoods.score_item_knn(sources)],
            "ALS": [
                m.recalculate_user(sources, training[sources]) @ m.item_factors.T for m in models
            ],
        }
        rows = engines["live"].ids.get_rows(history.vertex_ids).clip(0)
        systems |= {
            mode: [compute_ranker_scores(e, rows, rows[sources])] for mode, e in engines.items()
        }
        left, right = (view := engines["live"].view).scorer.compute_factors(view, "deepwalk", rows)
        systems["cosine"] = [left[sources] @ right.T]
        for name, variants in systems.items():
            for variant, scores in enumerate(variants):
                scores = np.where(allowed, scores.astype(np.float32), -np.inf)[source_indices]
                target_scores = scores[np.arange(len(test_events)), dst[test_events], None]
                higher_count, tie_count = (
                    np.count_nonzero(mask, 1)
                    for mask in (scores > target_scores, scores == target_scores)
                )
                hits_by_variant[name, variant] += compute_hit_probability(
                    higher_count, tie_count
                ).tolist()

        active = degree >= _ACTIVE_DEGREE
        for event, source_index in zip(test_events, source_indices, strict=True):
            negatives = np.flatnonzero(allowed[source_index] & active)
            if active[src[event]] and active[dst[event]] and len(negatives):
                pair = [dst[event], rng.choice(negatives)]
                for name in ("cosine", "live"):
                    surprises[name].append(systems[name][0][source_index, pair])
    recall: dict[str, float] = {}
    for (name, _), hits in hits_by_variant.items():
        recall[name] = max(recall.get(name, 0), float(np.mean(hits)))
    return recall, {name: compute_auc(*np.transpose(pairs)) for name, pairs in surprises.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--step", type=int, default=100)
    args = parser.parse_args()
    threadpool_limits(1)
    names, ratios = ("cosine", *BASELINES, *START_MODES), []
    print("| |", " | ".join(names), "| surprise AUC: cosine, ranker |")
    for path in args.files:
        recall, aucs = compare_recommenders(read_stream(path), args.step)
        ratios.append(
            [recall[mode] / max(map(recall.__getitem__, BASELINES)) for mode in START_MODES]
        )
        cells = [f"{recall[name]:.3f}" for name in names]
        cells.append(", ".join(f"{value:.2f}" for value in aucs.values()))
        print(f"| {path} |", " | ".join(cells), "|", flush=True)
    for mode, column in zip(START_MODES, np.transpose(ratios), strict=True):
        mean = np.exp(np.log(column).mean())
        print(f"{mode}: {mean:.2f} times the best baseline, and at least {column.min():.2f}")


if __name__ == "__main__":
    main()
