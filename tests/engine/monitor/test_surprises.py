import time

import numpy as np
import pytest

from ripplewalk.engine.events import Batch
from ripplewalk.engine.monitor.link_auc import compute_auc
from ripplewalk.engine.monitor.surprises import (
    MAX_LISTED,
    SCORED_EDGE,
    LowestScores,
    QuantileFilter,
    score_new_edges,
    serialize_scored_edges,
)
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.states import build_erase_event, build_ring_edges, build_test_batch

pytestmark = pytest.mark.fast


def make_scored_records(scores):
    records = np.zeros(len(scores), SCORED_EDGE)
    records["score"] = scores
    return records


@pytest.mark.parametrize("directed", [False, True])
def test_cross_community_edges_score_lower(directed):
    graph = generate_block_model(600, 7000, 5, mixing=0.05, exponent=2.8)
    engine = apply_and_train(
        create_test_engine(graph={"directed": directed}), graph[:5000].to_events()
    )
    edges = []
    for start in range(5000, len(graph), 250):
        next_batch = Batch("edges:0", graph[start : start + 250].to_events(), None)
        edges += serialize_scored_edges(
            engine,
            score_new_edges(engine.view, next_batch.source, engine.apply_events(next_batch.events)),
        )
        while engine.train_next_round():
            pass
    scores = np.array([edge["score"] for edge in edges])
    src, dst = (graph.labels[[int(edge[end]) for edge in edges]] for end in ("src", "dst"))
    assert len(edges) > 1900
    assert compute_auc(scores[src == dst], scores[src != dst]) >= 0.9


def test_edge_reports_offset_and_degrees_and_is_omitted_after_erase():
    engine = apply_and_train(
        create_test_engine(), build_test_batch(*build_ring_edges(8), ("v4", "v6")).events
    )
    next_batch = build_test_batch(
        ("v0", "v1"), ("v0", "v4", 1.0, 77.0), ("v2", "v7"), source="edges:3"
    )
    records = score_new_edges(
        engine.view, next_batch.source, engine.apply_events(next_batch.events)
    )
    first, second = serialize_scored_edges(engine.view, records)
    assert second["time"] is None
    assert -1 <= first.pop("score") <= 1
    degrees = {"src_degree": 3, "dst_degree": 4}
    assert (
        first == {"src": "v0", "dst": "v4", "source": "edges:3", "offset": 1, "time": 77} | degrees
    )
    apply_and_train(engine, build_test_batch(build_erase_event("v4")).events)
    apply_and_train(engine, build_test_batch(("reuses the row", "v1")).events)
    assert serialize_scored_edges(engine.view, records) == [second]


def test_list_keeps_lowest_scores_of_last_two_windows(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: now)
    lowest, now = LowestScores(10), 0
    for chunk in np.split(np.random.default_rng(0).permutation(5000), 10):
        lowest.add_records(make_scored_records(chunk))
    assert lowest.get_records()["score"].tolist() == list(range(MAX_LISTED))
    now = 15
    lowest.add_records(make_scored_records([9000, -1]))
    assert lowest.get_records()["score"][:2].tolist() == [-1, 0]
    now = 25
    assert lowest.get_records()["score"].tolist() == [-1, 9000]
    now = 35
    assert not len(lowest.get_records())


def test_quantile_filter_selects_requested_fraction_of_single_edges():
    tail = QuantileFilter(0.05)
    selected = np.concatenate(
        [
            tail.select_records(make_scored_records([s]))
            for s in np.random.default_rng(0).random(4000)
        ]
    )
    assert 150 < len(selected) < 250 and np.quantile(selected["score"], 0.95) < 0.06
