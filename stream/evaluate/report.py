"""Run the requested evaluations, and collect their results as JSON values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.snapshot.formats import write_edges
from ripplewalk.stream.evaluate.classify import Labels, compute_f1
from ripplewalk.stream.evaluate.embedding import Embedding
from ripplewalk.stream.evaluate.external_vectors import read_external_vectors
from ripplewalk.stream.evaluate.history import History, split_latest_events, split_random_pairs
from ripplewalk.stream.evaluate.links import LinkTest, LinkTestResult
from ripplewalk.stream.evaluate.plots import PlotWriter
from ripplewalk.stream.evaluate.recommenders import (
    HALF_LIVES,
    NeighbourhoodRecommender,
    ScoreFunction,
    build_ranker_scorer,
    build_recent_popularity_scorer,
)
from ripplewalk.stream.evaluate.target import EvaluationTarget
from ripplewalk.stream.files.labels import read_labels
from ripplewalk.stream.support.terminal import show_progress

_MAX_TEST_LINKS = 200_000


@dataclass(frozen=True)
class EvaluationRequest:
    labels: Path | None
    shares: list[float]
    split: str | None  # the split method: "held-out" or "later"
    test_share: float
    test: Path | None
    vectors: list[Path]
    save_training: Path | None
    plots: Path | None


def build_report(target: EvaluationTarget, request: EvaluationRequest) -> dict[str, Any]:
    external = [embedding for path in request.vectors for embedding in read_external_vectors(path)]
    labels = Labels.from_mapping(read_labels(request.labels)) if request.labels else None
    plots = PlotWriter(request.plots) if request.plots else None
    report = {}
    if labels:
        section = _evaluate_classification(
            chain(target.load_embeddings(), external), labels, request.shares, plots
        )
        report["classification"] = section
        if plots:
            plots.plot_f1_curves(section["results"])
    if request.split or request.test:
        past, future = _split_history(target, request)
        if request.save_training:
            write_edges(
                request.save_training.open("wb"),
                past.vertex_ids,
                [past.select_surviving_adds().events],
            )
        ignore_order = request.split == "held-out"
        embeddings = (
            target.load_embeddings()
            if request.test
            else target.train_on_history(past, ignore_order)
        )
        section = _evaluate_link_prediction(
            chain(embeddings, external), past, future, target.settings.seed, ignore_order
        )
        report["link_prediction"] = {"split": request.split or "given", **section}
        if plots:
            plots.plot_link_scores(section["results"])
    if plots:
        plots.plot_visit_counts(target.history, target.settings)
    return report


def _split_history(target: EvaluationTarget, request: EvaluationRequest) -> tuple[History, History]:
    history = target.history
    if request.test:
        return history, target.read_history(request.test, history.vertex_ids)
    if request.split == "held-out":
        return split_random_pairs(history, request.test_share, target.settings.seed)
    if not target.has_event_order and np.isnan(history.events["time"]).any():
        raise UsageError(
            "--links later needs timestamps, but some of the state's edges have no time: "
            "pass the edges in order with --input, or use --links held-out"
        )
    return split_latest_events(history, request.test_share)


def _evaluate_classification(
    embeddings: Iterable[Embedding],
    labels: Labels,
    train_fractions: Sequence[float],
    plots: PlotWriter | None,
) -> dict[str, Any]:
    results = []
    for embedding in embeddings:
        rows = _find_rows(embedding, labels.ids, "labelled vertices")
        vectors = embedding.get_vectors(rows)
        with show_progress(f"classifying with {embedding.name}", "shares") as report:
            for index, train_fraction in enumerate(train_fractions):
                report(index, len(train_fractions))
                micro, macro = compute_f1(vectors, labels.indicator_matrix, train_fraction)
                results.append(
                    {
                        "vectors": embedding.name,
                        "share": train_fraction,
                        "micro_f1": round(micro, 2),
                        "macro_f1": round(macro, 2),
                        "missing": int((rows < 0).sum()),
                    }
                )
        if plots:
            plots.plot_tsne(labels, embedding.name, vectors)
    return {"vertices": len(labels.ids), "labels": len(labels.names), "results": results}


def _evaluate_link_prediction(
    embeddings: Iterable[Embedding], past: History, future: History, seed: int, ignore_order: bool
) -> dict[str, Any]:
    test = LinkTest(past, future, seed, max_links=_MAX_TEST_LINKS)
    if not len(test.matched_indices):
        raise RipplewalkError(
            f"no link can be tested: of {len(future):,} test events, "
            f"{test.cold_start_count + len(test.src):,} "
            f"are new links, {len(test.src):,} of those connect known vertices, and none has a "
            "degree-matched non-edge"
        )
    results, rankers = [], []
    tested = np.union1d(test.src, test.dst)
    for embedding in embeddings:
        rows = _find_rows(embedding, future.vertex_ids, "graph's vertices")
        missing_count = int((rows[tested] < 0).sum())
        outcome = test.evaluate_factors(embedding.get_link_factors(rows))
        results.append(_build_result(embedding.name, outcome, missing_count, embedding.is_external))
        if embedding.ranking:
            rankers.append(
                _build_result("recommend", _evaluate_ranker(test, embedding, rows), missing_count)
            )
    results += rankers
    results += (
        _build_result(*baseline)
        for baseline in _evaluate_baselines(test, past, len(future.vertex_ids), ignore_order)
    )
    return {"links": len(test.src), "left_out": test.cold_start_count, "results": results}


def _evaluate_ranker(test: LinkTest, embedding: Embedding, rows: np.ndarray) -> LinkTestResult:
    scores = build_ranker_scorer(embedding, rows)
    return test.evaluate_ranking(
        lambda chunk: scores(test.src[chunk], test.dst[chunk], test.negative_dst[chunk])
    )


def _evaluate_baselines(
    test: LinkTest, past: History, vertex_count: int, ignore_order: bool
) -> Iterator[tuple[str, LinkTestResult]]:
    def evaluate_baseline(scores: ScoreFunction) -> LinkTestResult:
        return test.evaluate_ranking(lambda chunk: scores(test.src[chunk]))

    yield "popularity", test.evaluate_factors(test.get_popularity_factors())
    if not np.isnan(times := past.events["time"]).any():
        past = past[np.argsort(times, kind="stable")]
    if not ignore_order:
        outcomes = (
            evaluate_baseline(build_recent_popularity_scorer(past, vertex_count, half_life))
            for half_life in HALF_LIVES
        )
        yield "recent-popularity", max(outcomes, key=lambda outcome: outcome.hits.mean())
    neighbourhoods = NeighbourhoodRecommender(past, vertex_count)
    yield "adamic-adar", evaluate_baseline(neighbourhoods.score_adamic_adar)
    yield "item-knn", evaluate_baseline(neighbourhoods.score_item_knn)


def _build_result(
    name: str, outcome: LinkTestResult, missing_count: int = 0, is_external: bool = False
) -> dict[str, Any]:
    scores = {key: round(value, 4) for key, value in outcome.compute_metrics().items()}
    return {
        "vectors": name,
        **scores,
        "missing": missing_count,
        "may_have_seen_test_links": is_external,
    }


def _find_rows(embedding: Embedding, ids: list[str], description: str) -> np.ndarray:
    rows = embedding.find_rows(ids)
    if (rows < 0).all():
        example = f", and its ids look like {embedding.ids[0]!r}" if embedding.ids else ""
        raise UsageError(
            f"{embedding.name} has a vector for none of the {description}, "
            f"such as {ids[0]!r}{example}"
        )
    return rows
