"""Quality thresholds on graphs with planted communities."""

from dataclasses import replace
from threading import get_ident

import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.stream.demo.block_model import ORDERS, generate_block_model
from ripplewalk.stream.evaluate.classify import compute_f1
from tests.support.engines import apply_and_train, create_test_engine

GRAPH = generate_block_model(800, 4000, 8, mixing=0.3, exponent=2.8)
EASY = generate_block_model(600, 4800, 4, mixing=0.1)
RNG = np.random.default_rng(0)


def compute_f1_scores(engine, graph, model_names=("deepwalk", "line")):
    label_matrix = graph.labels[:, None] == np.unique(graph.labels)
    rows = engine.ids.get_rows(graph.get_vertex_ids())
    return np.array(
        [
            compute_f1(engine.view.get_embeddings(name, rows), label_matrix, 0.5)[0]
            for name in model_names
        ]
    )


@pytest.fixture(scope="module")
def backlog_scores():
    return compute_f1_scores(apply_and_train(create_test_engine(), GRAPH.to_events()), GRAPH)


@pytest.mark.parametrize("order", ORDERS)
def test_streaming_quality_matches_backlog_quality(order, backlog_scores):
    assert backlog_scores.min() > 85
    assert (
        compute_f1_scores(
            apply_and_train(create_test_engine(), GRAPH.reorder_edges(order).to_events(), 40), GRAPH
        )
        > backlog_scores - 3
    ).all()


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("deepwalk", {"deepwalk": {"objective": "hierarchical"}}),
        ("deepwalk", {"deepwalk": {"restart": 0.1}}),
        ("deepwalk", {"deepwalk": {"self_avoiding": True}}),
        ("deepwalk", {"deepwalk": {"p": 2, "q": 0.5}}),
        ("line_joint", {}),
        ("line1", {}),
        ("line2", {"line": {"importance": "pagerank"}}),
    ],
)
def test_every_method_learns_from_streamed_edges(model, settings):
    engine = apply_and_train(
        create_test_engine(models=[model], **settings),
        EASY.reorder_edges("community").to_events(),
        100,
    )
    assert compute_f1_scores(engine, EASY, [model]) > 97


@pytest.mark.parametrize("batch_size", [None, 400])
@pytest.mark.parametrize("objective", ["negative", "hierarchical"])
def test_multithreaded_quality_matches_single_thread(objective, batch_size, monkeypatch):
    settings, events = {"deepwalk": {"objective": objective}}, GRAPH.to_events()
    single_thread_scores = compute_f1_scores(
        apply_and_train(create_test_engine(**settings), events, batch_size), GRAPH
    )
    engine, threads = create_test_engine(threads=4, **settings), set()
    model, train = engine.models["deepwalk"], engine.models["deepwalk"].train_work_items
    monkeypatch.setattr(model, "train_work_items", lambda *a: threads.add(get_ident()) or train(*a))
    assert (
        compute_f1_scores(apply_and_train(engine, events, batch_size), GRAPH)
        > single_thread_scores - 4
    ).all()
    assert len(threads) > 1 and single_thread_scores.min() > 80


def build_weighted_events(weights):
    return replace(EASY.to_events(), weight=weights)


def build_noisy_hub_events():
    events, linked = (
        EASY.to_events(),
        RNG.choice(EASY.get_vertex_ids(), 120, replace=False).tolist(),
    )
    return Events.from_columns(events.src + linked, events.dst + ["junk"] * len(linked))


def build_bipartite_events():
    """Keep only the edges between odd and even members of the communities."""
    return EASY[(EASY.src // 4 + EASY.dst // 4) % 2 == 1].to_events()


def build_acyclic_events():
    """Direct edges from higher to lower vertices, and make the first fifth of them sinks."""
    high, low = np.maximum(EASY.src, EASY.dst), np.minimum(EASY.src, EASY.dst)
    return replace(EASY, src=high, dst=low)[high >= 120].to_events()


@pytest.mark.parametrize(
    ("events", "directed"),
    [
        pytest.param(
            build_weighted_events(10.0 ** (5 * EASY.labels[EASY.src] - 6)),
            False,
            id="per community",
        ),
        pytest.param(
            build_weighted_events(10 ** RNG.uniform(-6, 9, len(EASY))), False, id="random scale"
        ),
        pytest.param(build_noisy_hub_events(), False, id="noisy hub"),
        pytest.param(build_bipartite_events(), False, id="bipartite"),
        pytest.param(build_bipartite_events(), True, id="bipartite, directed"),
        pytest.param(build_acyclic_events(), True, id="sinks"),
    ],
)
@pytest.mark.parametrize("batch_size", [100, 10_000])
def test_communities_are_separated_on_pathological_graphs(events, directed, batch_size):
    engine = apply_and_train(create_test_engine(graph={"directed": directed}), events, batch_size)
    assert compute_f1_scores(engine, EASY).min() > 90


def test_communities_are_recovered_from_weights_alone():
    graph = generate_block_model(400, 12_000, 4, mixing=0.75)
    is_intra_community = graph.labels[graph.src] == graph.labels[graph.dst]
    events = replace(graph.to_events(), weight=np.where(is_intra_community, 10.0, 1.0))
    assert compute_f1_scores(apply_and_train(create_test_engine(), events), graph).min() > 97
