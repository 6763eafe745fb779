import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from ripplewalk.engine.events import Events
from ripplewalk.engine.monitor.link_auc import (
    LinkAuc,
    NegativeSampler,
    compute_auc,
    find_predictable_events,
)
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.states import build_erase_event, build_ring_edges, build_test_batch

pytestmark = pytest.mark.fast


def measure_live_auc(events, initial_count, batch_size=200, **settings):
    engine = apply_and_train(create_test_engine(**settings), events[:initial_count])
    monitor = LinkAuc(engine.view, time_fraction=1)
    for start in range(initial_count, len(events), batch_size):
        monitor.observe_edges(engine.apply_events(events[start : start + batch_size]))
        while engine.train_next_round():
            pass
    return monitor.get_auc_by_model()


def test_auc_matches_scikit_learn_with_ties():
    rng = np.random.default_rng(0)
    positive, negative = rng.integers(2, 9, 300), rng.integers(0, 7, 200)
    expected = roc_auc_score([1] * 300 + [0] * 200, np.concatenate([positive, negative]))
    assert compute_auc(positive, negative) == pytest.approx(expected)


def test_negatives_are_non_edges_with_similar_degree():
    rng = np.random.default_rng(0)
    degrees = np.append(rng.integers(1, 100, 500), 10_000)
    src, requested_degrees = (
        rng.integers(500, size=1000),
        np.append(rng.choice(degrees[:-1], 999), 1000),
    )
    negatives = NegativeSampler(np.arange(501), degrees).sample_negatives(
        src, requested_degrees, lambda a, b: (a + b) % 3 == 0, rng
    )
    is_sampled = negatives >= 0
    assert is_sampled.mean() > 0.95 and not is_sampled[-1]
    assert ((src + negatives)[is_sampled] % 3 != 0).all() and (src != negatives).all()
    assert np.abs(
        np.log(degrees[negatives[is_sampled]] / requested_degrees[is_sampled])
    ).max() <= np.log(1.2501)


def test_only_new_edges_between_trained_vertices_are_predictable():
    engine = apply_and_train(create_test_engine(), build_test_batch(*build_ring_edges(8)).events)
    pairs = [("v0", "v1"), ("v0", "v4"), ("v4", "v0"), ("v0", "new"), ("v2", "v2"), ("v1", "v5")]
    assert find_predictable_events(
        engine.view, engine.apply_events(build_test_batch(*pairs, build_erase_event("v5")).events)
    ).tolist() == [1]


@pytest.mark.parametrize("directed", [False, True])
def test_auc_is_high_on_graph_with_communities(directed):
    graph = generate_block_model(600, 7000, 10, mixing=0.02)
    values = measure_live_auc(graph.to_events(), 6000, graph={"directed": directed})
    assert set(values) == {"deepwalk", "line1", "line2", "line"}
    assert min(values.values()) > 0.8


def test_auc_is_near_half_on_bipartite_graph_without_communities():
    """Scoring after training, or against uniform negatives, would give an AUC far above 0.5."""
    graph = generate_block_model(600, 6000, 1, exponent=2.3)
    events = Events.from_columns(graph.to_events("user").src, graph.to_events("item").dst)
    assert all(0.42 < value < 0.58 for value in measure_live_auc(events, 4000).values())


def test_auc_is_empty_below_min_scored_edges():
    assert measure_live_auc(generate_block_model(100, 510).to_events(), 500) == {}
