"""Compares adds, removes, erases, expiry, partial checkpoints and crashes with a dict model."""

import copy
import random
from collections import Counter

import pytest

from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    build_test_batch,
    get_edge_map,
    open_test_pipeline,
    train_until_idle,
)
from tests.support.streams import ReferenceGraph, generate_random_events

WINDOW = 400


def assert_training_and_queries_agree(pipeline, reference, relations):
    """Training uses each pair once with its summed weight, and a query can filter by relation."""
    graph, ids, weight_sums = pipeline.engine.graph, pipeline.engine.ids, Counter()
    for (src, dst, *_), (weight, _) in reference.edges.items():
        weight_sums[src, dst] += weight
    assert graph.edge_count == len(weight_sums)
    if weight_sums:
        sources, targets = (
            ids.get_rows(list(endpoints)) for endpoints in zip(*weight_sums, strict=True)
        )
        assert graph.get_weights(sources, targets).tolist() == list(weight_sums.values())
        vertex = next(iter(weight_sums))[0]
        incident_weights = [
            weight for pair, weight in weight_sums.items() if pair.count(vertex) == 1
        ]
        assert graph.get_strengths(sources[:1]) == sum(incident_weights)
        for relation in relations:
            edges = [
                key for key in reference.edges if vertex in key and "".join(key[2:]) == relation
            ]
            expected = {endpoint for key in edges for endpoint in key[:2]} - {vertex}
            assert set(ids.vertex_ids[graph.get_neighbours(sources[0], [relation])]) == expected


@pytest.mark.parametrize("seed", range(8))
def test_state_matches_reference_model(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._STEP_BYTES", 16384)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._BLOCKS_PER_STEP", 1)
    rng = random.Random(seed)
    graph_settings = {"directed": bool(seed % 2), "repeats": "replace" if seed % 4 > 1 else "sum"}
    settings = {"graph": {**graph_settings, "expire_after": WINDOW}, "models": ["deepwalk"]}
    settings["relations"] = relations = ["", "bought", "wished"] if seed >= 4 else [""]
    reference, committed = (
        ReferenceGraph(**graph_settings, window=WINDOW),
        ReferenceGraph(**graph_settings, window=WINDOW),
    )
    pipeline = open_test_pipeline(tmp_path, **settings)
    for _ in range(250):
        action = rng.choices(
            ["apply", "expire", "train", "checkpoint", "flush", "crash"], [20, 5, 4, 16, 0.5, 2]
        )[0]
        if action == "apply":
            events = list(generate_random_events(rng, reference, relations))
            pipeline.apply_batch(
                build_test_batch(*events, position={"offset": reference.event_count})
            )
        elif action == "expire":
            pipeline.expire_edges()
            reference.expire_edges(reference.clock - WINDOW)
        elif action == "train":
            pipeline.engine.train_next_round()
        elif action == "crash":
            pipeline.close()
            reference = copy.deepcopy(committed)
            with StateReader.open_state(tmp_path) as reader:
                assert get_edge_map(reader) == reference.edges
                assert sum(map(len, reader.read_edges())) == len(
                    {key[:2] for key in reference.edges}
                )
            pipeline = open_test_pipeline(tmp_path, **settings)
            assert pipeline.store.positions.get("edges:0", {"offset": 0}) == {
                "offset": reference.event_count
            }
        else:
            pipeline.store.commit_changes()
            committed = copy.deepcopy(reference)
            for _ in range(rng.randint(0, 5)):
                if action == "checkpoint":
                    pipeline.store.checkpointer.run_step()
                else:
                    pipeline.store.flush()
        assert get_edge_map(pipeline) == reference.edges
        assert set(pipeline.engine.ids.vertex_ids) - {None} == reference.vertices
        assert_training_and_queries_agree(pipeline, reference, relations)
        assert pipeline.store.counters.applied == reference.event_count
        assert pipeline.engine.graph.total_weight == sum(w for w, _ in reference.edges.values())
    with pipeline:
        train_until_idle(pipeline)
    assert pipeline.store.counters.expired_vertices and pipeline.store.head.checkpoint.number > 3
    with StateReader.open_state(tmp_path) as reader:
        ids, _, trained = reader.read_embeddings("deepwalk")
        assert reader.count_pending_vertices() == 0
    linked = {vertex for pair in reference.edges if pair[0] != pair[1] for vertex in pair[:2]}
    assert linked <= {vertex for vertex, is_trained in zip(ids, trained, strict=True) if is_trained}
