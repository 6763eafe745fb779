"""Tests erasure, expiry, relations, the ranker and the warm start across crashes and rewrites."""

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events
from ripplewalk.engine.pipeline.opening import rebuild_state
from ripplewalk.engine.ranker.activity import DEGREE
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.backup import create_backup
from tests.support.states import MEMORY_LIMIT, open_test_pipeline, train_until_idle

SETTINGS = {"dimensions": 8, "deepwalk": {"walks": 4}, "line": {"samples": 40}}


def make_random_batch(rng, count, now):
    src, dst = rng.integers(90, size=(2, count)).astype(str)
    op = rng.choice([ADD, REMOVE, ERASE], count, p=[0.8, 0.17, 0.03])
    dst, relation = np.where(op == ERASE, src, dst), rng.choice(["bought", "wished"], count)
    return Batch(
        "f", Events.from_columns(src.tolist(), dst.tolist(), 1.0, now, op, relation.tolist()), None
    )


def assert_engine_is_consistent(engine):
    rows = np.arange(engine.ids.row_count)
    records = engine.ranker.activity.records[rows]
    assert (records["counts"][:, DEGREE] == engine.view.get_degrees(rows)).all()
    for row, recent_neighbours in enumerate(records["partners"]):
        assert set(recent_neighbours[recent_neighbours > 0] - 1) <= set(
            engine.view.get_neighbours(row)
        )
    assert np.isfinite(engine.ranker.parameters).all()
    for model in engine.view.widths:
        assert np.isfinite(engine.view.get_embeddings(model, rows)).all()


@pytest.mark.parametrize("seed", range(2))
def test_ranker_and_vectors_stay_consistent_with_the_graph(tmp_path, seed):
    rng, directory = np.random.default_rng(seed), tmp_path / "state"
    settings = {**SETTINGS, "graph": {"expire_after": 6, "directed": seed % 2 == 1}}
    pipeline = open_test_pipeline(directory, **settings)
    for now in range(20):
        pipeline.apply_batch(make_random_batch(rng, 400 if now == 0 else 60, float(now)))
        pipeline.store.expiry_clock.update_lags({})
        pipeline.expire_edges()
        for _ in range(rng.integers(12)):  # a warm start takes several iterations
            pipeline.engine.train_next_round()
        pipeline.store.commit_changes()
        for _ in range(rng.integers(6)):
            pipeline.store.checkpointer.run_step()
        assert_engine_is_consistent(pipeline.engine)
        if action := rng.choice(["", "kill", "backup", "rebuild"], p=[0.5, 0.3, 0.1, 0.1]):
            pipeline.close()
            if action != "kill":
                old_directory, directory = directory, tmp_path / str(now)
                if action == "backup":
                    create_backup(old_directory, directory)
                else:
                    rebuild_state(old_directory, directory, EngineSettings(threads=1), MEMORY_LIMIT)
            pipeline = open_test_pipeline(directory, **settings)
            assert_engine_is_consistent(pipeline.engine)
    with pipeline:
        train_until_idle(pipeline)
        rows = np.arange(pipeline.engine.ids.row_count)
        assert pipeline.store.counters.expired_edges
        assert pipeline.engine.view.trained_at[
            rows[pipeline.engine.view.get_degrees(rows) > 0]
        ].all()
