"""Vectors adapt to the current graph after the edges that trained them are removed."""

from dataclasses import replace

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, REMOVE, Events
from ripplewalk.stream.demo.block_model import BlockGraph, generate_block_model
from tests.engine.test_quality import compute_f1_scores
from tests.support.engines import apply_and_train, create_test_engine

SEEDS = range(3)


def generate_migration(graph, seed):
    """Move a tenth of the vertices to other communities. Return the events and the final graph.

    Each migrating vertex takes over the edges of one from a different community, so the final
    graph is isomorphic to the initial graph.
    """
    rng = np.random.default_rng(seed)
    count = len(graph.labels)
    migrating = rng.choice(count, count // 10, replace=False)
    grouped = migrating[np.argsort(graph.labels[migrating], kind="stable")]
    permutation = np.arange(count)
    permutation[grouped] = np.roll(grouped, len(migrating) // 2)
    final = BlockGraph(
        permutation[graph.src], permutation[graph.dst], graph.labels[np.argsort(permutation)]
    )
    assert (final.labels != graph.labels).sum() == count // 10

    old_pairs, new_pairs = get_edge_pairs(graph), get_edge_pairs(final)
    migration_order = {vertex: index for index, vertex in enumerate(migrating.tolist())}
    changes = [(*pair, REMOVE) for pair in sorted(old_pairs - new_pairs)]
    changes += [(*pair, ADD) for pair in sorted(new_pairs - old_pairs)]
    changes.sort(
        key=lambda change: min(migration_order.get(endpoint, count) for endpoint in change[:2])
    )
    src, dst, ops = zip(*changes, strict=True)
    return Events.from_columns(list(map(str, src)), list(map(str, dst)), op=ops), final


def get_edge_pairs(graph):
    return {(min(pair), max(pair)) for pair in np.column_stack((graph.src, graph.dst)).tolist()}


@pytest.mark.parametrize("order", ["one by one", "shuffled"])
def test_quality_after_community_migration_matches_fresh_run(order):
    results = []
    for seed in SEEDS:
        graph = generate_block_model(1000, 6000, 8, mixing=0.45, exponent=2.8, seed=seed)
        events, final = generate_migration(graph, seed)
        if order == "shuffled":
            permutation = np.random.default_rng(seed).permutation(len(events))
            src, dst = ([ids[index] for index in permutation] for ids in (events.src, events.dst))
            events = replace(events, src=src, dst=dst, op=events.op[permutation])
        engine = apply_and_train(create_test_engine(seed=seed), graph.to_events())
        stale = compute_f1_scores(engine, final)
        apply_and_train(engine, events, len(graph) // 100)
        assert engine.graph.edge_count == len(final)
        fresh = apply_and_train(create_test_engine(seed=seed), final.to_events())
        results.append((stale, compute_f1_scores(engine, final), compute_f1_scores(fresh, final)))
    stale, followed, fresh = np.mean(results, axis=0)
    print(f"Micro-F1 of deepwalk and line: {stale=} {followed=} {fresh=}")
    assert (stale < fresh - 5).all()
    assert (followed > fresh - 1.5).all()
