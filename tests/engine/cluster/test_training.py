"""Compares in-process shards with a local engine on the same edges."""

import numpy as np
import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ERASE, REMOVE, Events
from ripplewalk.engine.models.steps import MeanStep
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.engine.test_quality import compute_f1_scores
from tests.support.engines import apply_and_train, create_sharded_test_engine, create_test_engine

GRAPH = generate_block_model(1500, 6000, 12, mixing=0.35, exponent=2.8)
SETTINGS = {"dimensions": 24}
MODELS = ["deepwalk", "line"]


def iter_replicas(engine):
    """Yield each shard's replicas, as coordinator rows and their deepwalk vectors."""
    for shard in engine.client.transport.shards:
        local_rows = np.flatnonzero(shard.engine.ids.generations[: shard.engine.ids.row_count])
        yield (
            shard.replicas.global_rows[local_rows],
            shard.engine.view.get_embeddings("deepwalk", local_rows),
        )


@pytest.mark.parametrize("step", [None, 100], ids=["backlog", "live"])
def test_sharded_quality_matches_local_engine_for_equal_work(step):
    local_engine = apply_and_train(create_test_engine(**SETTINGS), GRAPH.to_events(), step)
    sharded_engine = apply_and_train(
        create_sharded_test_engine(4, **SETTINGS), GRAPH.to_events(), step
    )
    assert (
        compute_f1_scores(sharded_engine, GRAPH, MODELS)
        > compute_f1_scores(local_engine, GRAPH, MODELS) - 4
    ).all()
    assert sharded_engine.stats.walk_count == pytest.approx(local_engine.stats.walk_count, rel=0.05)
    assert sharded_engine.view.trained_at[:1500].all()


def test_replicas_are_equal_after_backlog(monkeypatch):
    # A small limit forces an exchange with many steps.
    monkeypatch.setattr("ripplewalk.engine.cluster.exchange._MAX_STEP_BYTES", 40_000)
    engine = apply_and_train(create_sharded_test_engine(3, **SETTINGS), GRAPH.to_events())
    for rows, vectors in iter_replicas(engine):
        assert np.array_equal(vectors, engine.view.get_embeddings("deepwalk", rows))


def test_warm_start_step_averages_neighbours_across_shards():
    engine = create_sharded_test_engine(3, **SETTINGS)
    engine.apply_events(GRAPH.to_events())
    shard, rows = engine.client.transport.shards[0], engine.ids.get_rows(GRAPH.get_vertex_ids())
    while not isinstance(shard.engine.trainer.initial_backlog.barrier, MeanStep):
        engine.train_next_round()
    # The first step does not modify the vertex side, and writes its means to the context side.
    sides = engine.view.copy_rows(rows).columns["deepwalk"].astype(np.float32)
    sums = np.zeros_like(sides[:, 0])
    np.add.at(sums, GRAPH.src, sides[GRAPH.dst, 0])
    np.add.at(sums, GRAPH.dst, sides[GRAPH.src, 0])
    assert np.allclose(l2_normalize(sides[:, 1]), l2_normalize(sums), atol=0.005)


def test_changes_enqueue_same_work_as_local_engine():
    rng = np.random.default_rng(0)
    src, dst = (rng.integers(40, size=600).astype(str).tolist() for _ in range(2))
    events = Events.from_columns(
        src, dst, rng.integers(1, 9, 600), op=rng.choice([0, 0, REMOVE], 600)
    )
    work_amounts = []
    for engine in (create_test_engine(**SETTINGS), create_sharded_test_engine(3, **SETTINGS)):
        apply_and_train(engine, events[:580])
        work = engine.apply_events(events[580:]).changes.work
        work_amounts.append(np.bincount(work["row"], work["amount"], 40))
    assert work_amounts[0].any()
    assert np.allclose(*work_amounts, atol=1e-4)


def test_edge_is_trained_only_after_both_endpoints_are_updated():
    engine = apply_and_train(create_sharded_test_engine(3, **SETTINGS), GRAPH.to_events())
    applied = engine.apply_events(Events.from_columns(["0", "new"], ["1499", "7"]))
    rows = np.concatenate((applied.src, applied.dst))
    before = engine.view.trained_at[rows]
    assert engine.view.is_pending(rows).all()
    while engine.trained_sequence_number < applied.sequence_number:
        assert engine.train_next_round()
    assert (engine.view.trained_at[rows] > before).all()
    assert not engine.view.is_pending(rows).any()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"deepwalk": {"objective": "hierarchical"}}, "deepwalk.objective: hierarchical"),
        ({"line": {"importance": "pagerank"}}, "line.importance: pagerank"),
    ],
)
def test_unshardable_settings_are_rejected_by_name(settings, name):
    with pytest.raises(UsageError, match=name):
        create_sharded_test_engine(2, **settings)


def test_delivering_work_does_not_advance_trained_sequence_number():
    engine = apply_and_train(create_sharded_test_engine(2, **SETTINGS), GRAPH.to_events()[:50])
    applied = engine.apply_events(Events.from_columns(["new"], ["newer"]))
    engine.get_training_state()  # delivers the pending updates, as a checkpoint does
    assert engine.trained_sequence_number < applied.sequence_number


def test_events_without_work_leave_no_pending_updates():
    engine = create_sharded_test_engine(2, graph={"repeats": "replace"}, **SETTINGS)
    apply_and_train(engine, events := GRAPH.to_events()[:50])
    apply_and_train(engine, events, step=1)
    assert not engine.graph.new_mirrors
    assert not any(
        updates.work or updates.degrees or updates.new_replicas
        for updates in engine.client.pending_updates
    )


@pytest.mark.parametrize(("shards", "directed"), [(8, False), (64, True)])
def test_hub_is_replicated_on_all_shards_and_empty_shards_are_supported(shards, directed):
    settings = {"dimensions": 5, "models": ["deepwalk"], "graph": {"directed": directed}}
    leaves = [str(leaf) for leaf in range(8 * shards)]
    star = Events.from_columns(["hub"] * len(leaves), leaves)
    engine = create_sharded_test_engine(shards, 1 << 24, **settings)
    engine.apply_events(Events.from_columns(["hub"], ["hub"]))
    apply_and_train(engine, star)
    assert engine.client.placement.replica_masks[0] == -1
    assert len(engine.view.get_neighbours(0)) == len(leaves)
    assert engine.view.get_weights(np.zeros(len(leaves), int), engine.ids.get_rows(leaves)).all()
    apply_and_train(engine, Events.from_columns(["hub"], ["hub"], op=[ERASE]))
    assert engine.stats.edge_count == 0 and engine.client.placement.loads.sum() == len(leaves)

    # 24 vertices trigger a warm start.
    clique = np.array(np.triu_indices(24, 1)).astype(str).tolist()
    engine = apply_and_train(
        create_sharded_test_engine(shards, 1 << 24, **settings), Events.from_columns(*clique)
    )
    vectors = engine.view.get_embeddings("deepwalk", np.arange(24))
    assert np.isfinite(vectors).all() and engine.view.trained_at[:24].all()


def test_every_updated_vector_is_reported():
    engine, rows = create_sharded_test_engine(3, **SETTINGS), np.arange(1500)
    engine.apply_events(GRAPH.to_events())
    while engine.is_new:
        engine.train_next_round()
    for events in (Events.from_columns([], []), Events.from_columns(["0", "5"], ["1499", "7"])):
        engine.apply_events(events)
        while engine.pending_count:
            before, cursor = engine.view.copy_rows(rows), engine.view.get_changed_rows(0)[1]
            engine.train_next_round()
            after = engine.view.copy_rows(rows)
            is_updated = (
                before.get_embeddings("line", rows) != after.get_embeddings("line", rows)
            ).any(axis=1)
            assert np.isin(rows[is_updated], engine.view.get_changed_rows(cursor)[0]).all()
            assert (after.trained_at > before.trained_at)[is_updated & (after.trained_at > 0)].all()


def test_warm_start_includes_master_without_local_edges():
    engine, vertex_ids = create_sharded_test_engine(5, **SETTINGS), GRAPH.get_vertex_ids()[::-1]
    engine.apply_events(
        Events.from_columns(vertex_ids, vertex_ids)
    )  # self-loops make the placement of masters independent of their neighbours
    engine.apply_events(GRAPH.to_events())
    while engine.is_new:
        engine.train_next_round()
    accumulators = engine.view.copy_rows(engine.ids.get_rows(GRAPH.get_vertex_ids())).columns[
        "deepwalk.squares"
    ]
    assert (accumulators == accumulators[-1]).all()
