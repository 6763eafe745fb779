import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.engine.graph.graph import EDGE
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.evaluate.embedding import get_engine_embeddings
from ripplewalk.stream.evaluate.history import History, split_latest_events, split_random_pairs
from ripplewalk.stream.evaluate.links import TOP_K, LinkTest
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.states import build_erase_event, build_remove_event, build_test_batch

pytestmark = pytest.mark.fast


def build_history(*edges, directed=False):
    return History.from_events([build_test_batch(*edges).events], directed)


def get_pairs(history):
    return [
        (history.vertex_ids[src], history.vertex_ids[dst])
        for src, dst, *_ in history.events.tolist()
    ]


def test_links_are_edges_of_final_graph():
    events = [
        "ab",
        "ba",
        "cc",
        "cd",
        build_remove_event("d", "c"),
        "ef",
        "eg",
        build_erase_event("e"),
        "ge",
    ]
    assert sorted(get_pairs(build_history(*events).select_final_links())) == [
        ("b", "a"),
        ("g", "e"),
    ]
    directed = sorted(get_pairs(build_history(*events, directed=True).select_final_links()))
    assert directed == [("a", "b"), ("b", "a"), ("c", "d"), ("g", "e")]


def test_stored_edges_are_oriented_in_bipartite_components():
    vertex_ids = ["u", "i", None, "v", "j", "x", "y", "z"]
    rows = [(0, 1), (1, 1), (1, 3), (3, 4), (5, 6), (5, 7), (6, 7)]
    edges = np.array([(*pair, 1, 0, 0) for pair in rows], EDGE)
    oriented = map("".join, get_pairs(History.from_edges(vertex_ids, [edges], False)))
    assert list(oriented) == ["ui", "ii", "vi", "vj", "xy", "xz", "yz"]
    assert ("i", "v") in get_pairs(History.from_edges(vertex_ids, [edges], True))
    assert not History.from_edges([], [], False)


@pytest.mark.parametrize("directed", [False, True])
def test_held_out_split_excludes_repeated_and_reverse_edges_from_training(directed):
    events = generate_block_model(100, 500).to_events()
    history = History.from_events(
        [events, events, Events.from_columns(events.dst, events.src)], directed
    )
    past, future = split_random_pairs(history, 0.2, seed=1)
    trained, tested = (set(map(frozenset, get_pairs(subset))) for subset in (past, future))
    assert (len(past), len(trained), len(tested)) == (1200, 400, 100)
    assert not trained & tested


def test_later_split_uses_timestamps_or_input_order():
    timed = build_history(*((src, dst, 1.0, time) for src, dst, time in ("ab3", "cd1", "ef2")))
    assert get_pairs(split_latest_events(timed, 0.34)[1]) == [("a", "b")]
    assert get_pairs(split_latest_events(build_history("ab", "cd", "ef"), 0.34)[1]) == [("e", "f")]


def test_only_first_seen_links_between_known_vertices_are_tested():
    history = build_history("ab", "bc", "cd", "de", "ba", "ac", "ac", "az", "dd")
    test = LinkTest(history[:4], history[4:], seed=0)
    assert (test.src.tolist(), test.dst.tolist(), test.cold_start_count) == ([0], [2], 1)


@pytest.fixture(scope="module")
def power_law_case():
    history = History.from_events(
        [generate_block_model(500, 5000, 1, exponent=2.3).to_events()], False
    )
    return history, LinkTest(history[:4000], history[4000:], seed=0)


def test_negatives_are_non_edges_and_popularity_auc_is_chance(power_law_case):
    history, test = power_law_case
    edges = {frozenset(event[:2]) for event in history.events.tolist()}
    negative_pairs = zip(
        test.src[test.matched_indices].tolist(),
        test.negative_dst[test.matched_indices].tolist(),
        strict=True,
    )
    assert len(test.matched_indices) > 800 and not edges & set(map(frozenset, negative_pairs))
    scores = test.evaluate_factors(test.get_popularity_factors()).compute_metrics()
    assert scores["auc"] == pytest.approx(0.5, abs=0.02)
    assert scores["recall_at_20"] > 3 * TOP_K / 500


def test_recall_matches_reference_ranking_and_ties_score_at_chance(power_law_case):
    history, test = power_law_case
    left, right = np.random.default_rng(0).normal(size=(2, 500, 4))
    known = [event[:2] for event in history[:4000].events.tolist()]
    neighbours = {vertex: {vertex} for pair in known for vertex in pair}
    for src, dst in known:
        neighbours[src].add(dst)
        neighbours[dst].add(src)
    expected = [
        dst
        in sorted(neighbours.keys() - neighbours[src], key=(-right @ left[src]).__getitem__)[:TOP_K]
        for src, dst in zip(test.src.tolist(), test.dst.tolist(), strict=True)
    ]
    assert test.evaluate_factors((left, right)).hits.tolist() == expected
    chance = [TOP_K / (len(neighbours) - len(neighbours[src])) for src in test.src.tolist()]
    assert test.evaluate_factors((0 * left, right)).hits == pytest.approx(chance)


@pytest.mark.parametrize("directed", [False, True])
def test_link_scores_match_daemon_scorer(directed):
    engine = apply_and_train(
        create_test_engine(graph={"directed": directed}), generate_block_model(40, 120).to_events()
    )
    src, dst = np.arange(20), np.arange(20, 40)
    for embedding in get_engine_embeddings(engine):
        left, right = embedding.get_link_factors(embedding.find_rows(engine.ids.vertex_ids))
        expected = engine.view.scorer.score_links(engine.view, embedding.name, src, dst)
        assert (left[src] * right[dst]).sum(axis=1) == pytest.approx(expected, abs=1e-5)
