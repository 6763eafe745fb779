import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events
from ripplewalk.engine.monitor.live_recall import TOP_K, LiveRecall
from ripplewalk.engine.pipeline.opening import rebuild_state
from ripplewalk.engine.ranker.activity import DEGREE, TARGET_COUNTER, compute_decayed_counts
from ripplewalk.engine.ranker.query import Query, get_unit_vectors
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import StateReader
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.purchases import generate_purchases
from tests.support.states import (
    MEMORY_LIMIT,
    build_erase_event,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)

SMALL_SETTINGS = {"models": ["deepwalk"], "dimensions": 32}
TRAIN_EVENTS, TEST_EVENTS = (
    generate_purchases(8000, with_timestamps=True)[:7700],
    generate_purchases(8000)[7700:],
)


def measure_recall(engine, events=TEST_EVENTS):
    """Return recall@20 of the ranker and a degree baseline on new edges between known vertices."""
    rows, hits = np.flatnonzero(engine.ids.generations[: engine.ids.row_count]), []
    is_item = np.array([name.startswith("item:") for name in engine.ids.vertex_ids[rows]])
    for src, dst in zip(
        engine.ids.get_rows(events.src), engine.ids.get_rows(events.dst), strict=True
    ):
        if min(src, dst) >= 0 and dst not in (neighbours := engine.view.get_neighbours(src)):
            ranker_scores = Query(
                engine.ranker.view, partial(get_unit_vectors, engine.view), src
            ).score_rows(rows)
            scores = np.stack((ranker_scores, engine.view.get_degrees(rows) * is_item))
            is_higher = scores[:, ~np.isin(rows, [*neighbours, src])] > scores[:, rows == dst]
            hits.append(is_higher.sum(axis=1) < TOP_K)
    return np.mean(hits, axis=0)


def get_activity_by_id(ranker, vertex_ids):
    """Return the decayed counts and recent neighbours, keyed by vertex id."""
    records = ranker.activity.records[: len(vertex_ids)]
    counts = compute_decayed_counts(records, ranker.activity.clock[0]).round(3).tolist()
    assert not any(
        counts[row][DEGREE] for row, vertex_id in enumerate(vertex_ids) if vertex_id is None
    )
    return {
        vertex_id: (counts[row], [vertex_ids[p - 1] for p in records["partners"][row] if p])
        for row, vertex_id in enumerate(vertex_ids)
        if vertex_id is not None
    }


def get_pipeline_activity(pipeline):
    return get_activity_by_id(
        pipeline.engine.ranker,
        list(pipeline.engine.ids.vertex_ids[: pipeline.engine.ids.row_count]),
    )


def generate_mixed_events(count, seed=0):
    rng = np.random.default_rng(seed)
    src, dst = rng.integers(40, size=(2, count)).astype(str)
    op = rng.choice([ADD, REMOVE, ERASE], count, p=[0.78, 0.2, 0.02])
    return Events.from_columns(src.tolist(), np.where(op == ERASE, src, dst).tolist(), op=op)


@pytest.mark.parametrize("step", [None, 100], ids=["backlog", "live"])
def test_ranker_learns_user_preferences_and_item_trends(step):
    ranker, degree = measure_recall(
        apply_and_train(create_test_engine(**SMALL_SETTINGS), TRAIN_EVENTS, step)
    )
    assert ranker > 0.6 and degree < 0.1


def test_ranker_learns_pattern_opposite_to_initial_weights():
    """Each target gets exactly two edges, so the most probable target has degree 1."""
    rng = np.random.default_rng(0)
    items = np.argsort(np.argsort(np.arange(6000) + rng.uniform(0, 25, 6000))) // 2
    events = Events.from_columns(
        [f"u{n}" for n in rng.integers(50, size=6000)], [f"item:{n}" for n in items]
    )
    engine = apply_and_train(create_test_engine(**SMALL_SETTINGS), events[:5000])
    scores = Query(engine.ranker.view, partial(get_unit_vectors, engine.view)).score_rows
    rows = engine.ids.get_rows([f"item:{n}" for n in np.unique(items[4960:5000])])
    has_degree_one = engine.view.get_degrees(rows) == 1
    assert scores(rows[has_degree_one]).mean() > scores(rows[~has_degree_one]).mean() + 1


@pytest.mark.parametrize("timed", [True, False])
def test_backlog_sorted_by_user_is_replayed_in_estimated_arrival_order(timed):
    order = np.argsort(TRAIN_EVENTS.src, kind="stable")
    endpoints = (np.array(end)[order].tolist() for end in (TRAIN_EVENTS.src, TRAIN_EVENTS.dst))
    engine = apply_and_train(
        create_test_engine(**SMALL_SETTINGS),
        Events.from_columns(*endpoints, time=TRAIN_EVENTS.time[order] if timed else np.nan),
    )
    assert measure_recall(engine)[0] > (0.6 if timed else 0.25)
    activity = get_activity_by_id(
        engine.ranker, list(engine.ids.vertex_ids[: engine.ids.row_count])
    )
    assert all(
        vertex_id.startswith("item:") == (c[TARGET_COUNTER] > 0)
        for vertex_id, (c, _) in activity.items()
    )
    latest = max(activity, key=lambda vertex_id: activity[vertex_id][0][0])
    assert len(set(activity[latest][1]) & set(np.array(TRAIN_EVENTS.src)[order[-300:]])) < 8


@pytest.mark.parametrize("checkpointed", [False, True])
def test_sorted_backlog_is_detected_after_restart(tmp_path, checkpointed):
    events = TRAIN_EVENTS[np.argsort(TRAIN_EVENTS.src, kind="stable")]
    pipeline = open_test_pipeline(tmp_path, **SMALL_SETTINGS)
    pipeline.apply_batch(Batch("f", events[:7000], None))
    pipeline.store.flush() if checkpointed else pipeline.store.commit_changes()
    pipeline.close()
    with open_test_pipeline(tmp_path) as pipeline:
        assert measure_recall(apply_and_train(pipeline.engine, events[7000:]))[0] > 0.6


@pytest.mark.parametrize("directed", [False, True])
def test_degrees_and_recent_neighbours_match_graph_for_any_batch_size(directed):
    events, activities = generate_mixed_events(2000), []
    for step in (1, 64, 2000):
        engine = create_test_engine(graph={"directed": directed}, **SMALL_SETTINGS)
        for start in range(0, len(events), step):
            engine.apply_events(events[start : start + step])
        records = engine.ranker.activity.records[: engine.ids.row_count]
        assert (
            records["counts"][:, DEGREE] == engine.view.get_degrees(np.arange(len(records)))
        ).all()
        for row, recent_neighbours in enumerate(records["partners"]):
            assert set(recent_neighbours[recent_neighbours > 0] - 1) <= set(
                engine.view.get_neighbours(row)
            )
        activities.append(
            get_activity_by_id(engine.ranker, list(engine.ids.vertex_ids[: engine.ids.row_count]))
        )
    for vertex_id, (counts, recent_neighbours) in activities[0].items():
        for other in activities[1:]:
            assert other[vertex_id] == (pytest.approx(counts, abs=0.002), recent_neighbours)


def test_erase_clears_activity_in_memory_and_store(tmp_path):
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(Batch("f", TRAIN_EVENTS, None))
        [row] = pipeline.engine.ids.get_rows(["user:3"])
        pipeline.store.flush()
        pipeline.apply_batch(build_test_batch(build_erase_event("user:3")))
        pipeline.store.commit_changes()
        with StateReader.open_state(tmp_path) as stored:
            for ranker in (pipeline.engine.ranker, load_ranker(stored)):
                records = ranker.activity.records[: stored.head.size]
                assert not records["counts"][row].any() and not records["partners"][row].any()
                assert row + 1 not in records["partners"]


@pytest.mark.parametrize("steps", range(0, 9, 2))
@pytest.mark.parametrize("checkpointed", [False, True])
def test_crash_during_checkpoint_neither_loses_nor_duplicates_events(tmp_path, steps, checkpointed):
    pipeline = open_test_pipeline(tmp_path, **SMALL_SETTINGS)
    pipeline.apply_batch(Batch("f", generate_mixed_events(500), None))
    if checkpointed:
        pipeline.store.flush()
    for step in range(steps + 1):
        pipeline.apply_batch(Batch("f", generate_mixed_events(60, step + 1), None))
        pipeline.store.commit_changes()
        pipeline.store.checkpointer.run_step()
    expected = get_pipeline_activity(pipeline)
    pipeline.close()
    with open_test_pipeline(tmp_path) as pipeline:
        assert get_pipeline_activity(pipeline) == expected


def test_restart_backup_and_rebuild_preserve_ranker(tmp_path):
    with open_test_pipeline(tmp_path / "state", **SMALL_SETTINGS) as pipeline:
        for chunk in (
            TRAIN_EVENTS[:7000],
            TRAIN_EVENTS[7000:],
            build_test_batch(build_erase_event("user:0"), build_erase_event("item:5")).events,
        ):
            pipeline.apply_batch(Batch("f", chunk, None))
            train_until_idle(pipeline)
        expected, ranker = get_pipeline_activity(pipeline), pipeline.engine.ranker
    assert ranker.mixing.any()
    create_backup(tmp_path / "state", tmp_path / "backup")
    rebuild_state(
        tmp_path / "state", tmp_path / "rebuilt", EngineSettings(dimensions=24), MEMORY_LIMIT
    )
    for name in ("state", "backup", "rebuilt"):
        with open_test_pipeline(tmp_path / name) as pipeline:
            loaded = pipeline.engine.ranker
            assert (
                get_pipeline_activity(pipeline) == expected
                and (loaded.parameters == ranker.parameters).all()
            )
            assert np.array_equal(loaded.mixing, ranker.mixing) == (name != "rebuilt")
            assert measure_recall(pipeline.engine)[0] > 0.6


def test_format_1_state_builds_ranker_from_graph(tmp_path):
    with tarfile.open(Path(__file__).parent / "store/fixtures/format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    [directory] = (path.parent for path in tmp_path.rglob("ripplewalk.json"))
    with StateReader.open_state(directory) as stored:
        before = get_activity_by_id(load_ranker(stored), stored.vertex_ids)
    with open_test_pipeline(directory) as pipeline:
        activity, view = get_pipeline_activity(pipeline), pipeline.engine.view
        assert activity == before and activity
        for vertex_id, (counts, recent_neighbours) in activity.items():
            neighbours = view.ids.vertex_ids[view.get_neighbours(view.ids.get_rows([vertex_id])[0])]
            assert counts[DEGREE] == len(neighbours) and set(recent_neighbours) == set(neighbours)


@pytest.mark.parametrize("chunk_rows", [8192, 100])
def test_live_recall_matches_brute_force_ranking(chunk_rows, monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.monitor.live_recall._CHUNK_ROWS", chunk_rows)
    monkeypatch.setattr("ripplewalk.engine.monitor.live_recall._MAX_BUDGET_SECONDS", 1000)
    engine = apply_and_train(create_test_engine(**SMALL_SETTINGS), TRAIN_EVENTS)
    live = LiveRecall(engine.view, engine.ranker.view)
    live.observe_events(TEST_EVENTS[:20])
    assert live.get_recall_by_method() == {}
    live.observe_events(TEST_EVENTS[20:])
    assert live.get_recall_by_method()["ranker"] == pytest.approx(
        measure_recall(engine)[0], abs=0.01
    )
    assert 0.1 < live.get_recall_by_method()["popularity"] < 0.3
