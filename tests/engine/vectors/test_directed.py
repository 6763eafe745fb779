"""On a directed graph, sinks and sources have meaningful vectors in every model."""

from dataclasses import replace

import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.engine.vectors.table import CONTEXT, VERTEX
from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model
from tests.support.engines import apply_and_train, create_sharded_test_engine, create_test_engine

SETTINGS = {"dimensions": 16, "graph": {"directed": True}}
MODELS = ["deepwalk", "line1", "line2", "line_joint"]
MIN_PRECISION = 0.9  # random vectors score 0.25
UNDIRECTED = generate_block_model(400, 4000, 4, mixing=0.05).reorder_edges("shuffled")
IS_ITEM = np.arange(400) // 4 % 2 == 1


def create_graph(is_bipartite: bool) -> BlockGraph:
    """Make every item a sink. Unless `is_bipartite`, users also have edges to other users."""
    graph, is_reversed = UNDIRECTED, IS_ITEM[UNDIRECTED.src]
    src = np.where(is_reversed, graph.dst, graph.src)
    dst = np.where(is_reversed, graph.src, graph.dst)
    return replace(graph, src=src, dst=dst)[~IS_ITEM[src] & (IS_ITEM[dst] | (not is_bipartite))]


def assert_neighbours_share_community(engine: BaseEngine) -> None:
    rows, labels = engine.ids.get_rows(UNDIRECTED.get_vertex_ids()), UNDIRECTED.labels
    for model in engine.view.widths:
        for subset in (IS_ITEM & (rows >= 0), ~IS_ITEM & (rows >= 0)):
            vectors = l2_normalize(engine.view.get_embeddings(model, rows[subset]))
            similarities = vectors @ vectors.T
            np.fill_diagonal(similarities, -np.inf)
            nearest = np.argsort(-similarities, axis=1)[:, :10]
            assert (labels[subset][nearest] == labels[subset, None]).mean() > MIN_PRECISION, model


@pytest.mark.parametrize("is_bipartite", [True, False], ids=["bipartite", "general"])
@pytest.mark.parametrize("schedule", ["warm_start", "cold_backlog", "live"])
@pytest.mark.parametrize("variant", ["negative", "hierarchical", "shards"])
def test_sinks_and_sources_are_nearest_to_their_community(
    variant: str, schedule: str, is_bipartite: bool
) -> None:
    engine: BaseEngine
    if variant == "shards":
        engine = create_sharded_test_engine(2, models=MODELS, **SETTINGS)
    else:
        models = MODELS if variant == "negative" else ["deepwalk"]
        engine = create_test_engine(models=models, deepwalk={"objective": variant}, **SETTINGS)
    events = create_graph(is_bipartite).to_events()
    if schedule != "warm_start":
        apply_and_train(engine, events[:5])  # too few vertices for a warm start
        events = events[5:]
    apply_and_train(engine, events, 200 if schedule == "live" else None)
    assert_neighbours_share_community(engine)


def test_sinks_that_gain_out_edges_stay_in_their_community() -> None:
    graph = create_graph(is_bipartite=True)
    engine = apply_and_train(create_test_engine(models=MODELS, **SETTINGS), graph.to_events())
    apply_and_train(engine, replace(graph, src=graph.dst, dst=graph.src)[:300].to_events(), 30)
    assert_neighbours_share_community(engine)


@pytest.mark.parametrize("shard_count", [1, 3])
def test_warm_start_zeroes_only_the_line2_vertex_vectors_of_sinks(shard_count: int) -> None:
    settings = {"models": ["line2"], **SETTINGS}
    engine = (
        create_sharded_test_engine(3, **settings)
        if shard_count > 1
        else create_test_engine(**settings)
    )
    graph = create_graph(is_bipartite=False)
    engine.apply_events(graph.to_events())
    while engine.is_new:
        engine.train_next_round()
    vertices = np.union1d(graph.src, graph.dst)
    rows = engine.ids.get_rows(graph.get_vertex_ids())[vertices]
    vertex_vectors = engine.view.copy_rows(rows).columns["line2"][:, VERTEX]
    np.testing.assert_array_equal(vertex_vectors.any(axis=1), np.isin(vertices, graph.src))


@pytest.mark.parametrize("directed", [True, False])
def test_line2_publishes_the_sum_only_if_directed(directed: bool) -> None:
    engine = create_test_engine(models=["line2"], dimensions=16, graph={"directed": directed})
    view = apply_and_train(engine, Events.from_columns(["a", "a", "b"], ["b", "c", "c"])).view
    rows = np.arange(3)
    stored = view.columns["line2"][rows].astype(np.float32)
    vertex, context = stored[:, VERTEX], stored[:, CONTEXT]
    expected_scores = vertex @ context.T
    np.testing.assert_array_equal(
        view.get_embeddings("line2", rows), vertex + context if directed else vertex
    )
    if not directed:
        expected_scores = (expected_scores + expected_scores.T) / 2
    left, right = view.scorer.compute_factors(view, "line2", rows)
    np.testing.assert_allclose(left @ right.T, expected_scores, atol=1e-5)
