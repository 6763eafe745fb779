"""Checks that shards with injected failures build the same graph as a local engine."""

import copy
import random

import numpy as np
import pytest
from msgspec.structs import replace

from ripplewalk.engine.events import ADD, ERASE
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    build_test_batch,
    get_edge_map,
    open_test_pipeline,
    train_until_idle,
)
from tests.support.streams import ReferenceGraph, generate_random_events
from tests.support.unreliable import UnreliableTransport


def generate_events(rng, reference, relations):
    events = list(generate_random_events(rng, reference, relations))
    if rng.random() < 0.3:  # erase a vertex and add it again in the same batch
        src, dst, weight, time, _, relation = rng.choice(events)[:3] + events[-1][3:]
        events += [(src, src, 1.0, time, ERASE, ""), (dst, src, weight, time, ADD, relation)]
    return events


def assert_same_graph(sharded, local, relations):
    graph = get_edge_map(local)
    assert get_edge_map(sharded) == graph
    # With expiry, the `missing` count depends on batch boundaries, and shards split batches.
    ignored_counters = {"missing": 0} if local.engine.settings.graph.expire_after else {}
    assert replace(sharded.store.counters, **ignored_counters) == replace(
        local.store.counters, **ignored_counters
    )
    assert sharded.engine.stats[:3] == local.engine.stats[:3]
    vertex_ids = sorted(set(local.engine.ids.vertex_ids) - {None})
    assert sorted(set(sharded.engine.ids.vertex_ids) - {None}) == vertex_ids

    def query_view(view):
        rows, endpoints = (
            view.ids.get_rows(vertex_ids),
            [view.ids.get_rows([e[index] for e in graph]) for index in (0, 1)],
        )
        neighbours = [
            set(view.ids.vertex_ids[view.get_neighbours(row, relations[-1:])]) for row in rows[:3]
        ]
        return view.get_degrees(rows).tolist(), view.get_weights(*endpoints).tolist(), neighbours

    assert query_view(sharded.engine.view) == query_view(local.engine.view)


@pytest.mark.parametrize("seed", [0, 5, 7, 14])
def test_sharded_graph_matches_local_engine_under_failures(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("ripplewalk.engine.store.sharded._BLOCKS_PER_STEP", 1)
    monkeypatch.setattr("ripplewalk.engine.store.sharded._BYTES_PER_STEP", 4096)
    monkeypatch.setattr("ripplewalk.engine.store.sharded._LOG_CHUNK_EDGES", 200)
    # Garbage collection dominates the load time.
    monkeypatch.setattr("ripplewalk.engine.store.stored_shard.gc.collect", lambda: 0)
    rng, shards, reload_count = random.Random(seed), 2 + seed % 4, 0
    graph_settings = {"directed": seed % 3 == 1, "repeats": "replace" if seed % 5 > 2 else "sum"}
    relations = ["", "bought", "wished"] if seed % 8 >= 4 else [""]
    settings = {"graph": {**graph_settings, "expire_after": None if seed % 3 == 2 else 300}}
    settings |= {"models": ["line1" if seed % 2 else "deepwalk"], "dimensions": 8}

    def open_both_states():
        def create_transport(_, create_shard):
            return UnreliableTransport(shards, create_shard, rng)

        cluster = {"shards": shards}
        return (
            open_test_pipeline(
                directory, (), relations, create_transport, cluster=cluster, **settings
            ),
            open_test_pipeline(tmp_path / "one", (), relations, **settings),
        )

    directory = tmp_path / "shards"
    reference = durable = ReferenceGraph(**graph_settings)
    sharded, local = open_both_states()
    for iteration in range(100):
        actions = {"apply": 20, "expire": 5, "train": 8, "checkpoint": 16, "crash": 2, "stop": 1}
        [action] = rng.choices([*actions, "lose"], [*actions.values(), 1])
        transport = sharded.engine.client.transport
        transport.failure_probability = 0.02 / shards
        if action == "apply":
            reference = copy.deepcopy(reference) if reference is durable else reference
            events = build_test_batch(*generate_events(rng, reference, relations))
            assert np.array_equal(
                sharded.apply_batch(events).is_created, local.apply_batch(events).is_created
            )
        elif action == "expire":
            sharded.expire_edges(), local.expire_edges()
        elif action == "train":
            for _ in range(rng.choice([1, 1, 10])):
                sharded.engine.train_next_round()
        elif action == "lose":
            transport.restart_shard(rng.randrange(shards))
        elif action != "crash":
            sharded.store.commit_changes(), local.store.commit_changes()
            durable = reference
            for _ in range(rng.randint(0, 12)):
                sharded.store.checkpointer.run_step()
        if action == "stop":
            sharded.store.flush()
        if action in ("crash", "stop"):
            reload_count += sharded.engine.client.load_count - 1
            sharded.close(), local.close()
            if rng.random() < 0.3:
                create_backup(directory, directory := tmp_path / f"backup {iteration}")
            with StateReader.open_state(directory) as stored:
                graph, reference = get_edge_map(stored), durable
            sharded, local = open_both_states()
            assert graph == get_edge_map(local)
        transport.failure_probability = 0
        sharded.engine.client.reload_shards_if_needed()
        assert_same_graph(sharded, local, relations)

    graph = get_edge_map(local)
    with sharded, local:
        train_until_idle(sharded)
    assert (
        reload_count + sharded.engine.client.load_count > 1
        and sharded.store.head.checkpoint.number > 1
    )
    with StateReader.open_state(directory) as stored:
        ids, _, trained = stored.read_embeddings(settings["models"][0])
        assert get_edge_map(stored) == graph and stored.count_pending_vertices() == 0
    connected_ids = {vertex for edge in graph if edge[0] != edge[1] for vertex in edge[:2]}
    assert connected_ids <= {
        vertex for vertex, is_trained in zip(ids, trained, strict=True) if is_trained
    }
