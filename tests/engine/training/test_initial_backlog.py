"""Tests of the warm start: its quality, its preconditions, and recovery from an interruption."""

import numpy as np
import pytest

from ripplewalk.engine.events import Batch, Events
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.engine.test_quality import compute_f1_scores
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.states import open_test_pipeline, train_until_idle

GRAPH = generate_block_model(1000, 5000, 8, mixing=0.3, exponent=2.8)
SETTINGS = {"dimensions": 24}


def get_embeddings(engine, model="deepwalk"):
    return engine.view.get_embeddings(model, engine.ids.get_rows(GRAPH.get_vertex_ids()))


def finish_warm_start(engine):
    while engine.is_new:
        engine.train_next_round()


def test_warm_start_finds_communities_without_marking_vertices_trained():
    engine = create_test_engine(**SETTINGS)
    engine.apply_events(GRAPH.to_events())
    finish_warm_start(engine)
    assert compute_f1_scores(engine, GRAPH, ["deepwalk", "line1", "line2"]).min() > 80
    assert not engine.view.trained_at[:1000].any()
    assert engine.training_queue.sum_pending_work() < 0.4 * engine.pending_count
    assert not engine.table.columns["deepwalk"][:1000, :, 24:].any()


def test_later_backlog_preserves_coordinates():
    engine = apply_and_train(create_test_engine(**SETTINGS), GRAPH.to_events())
    before = get_embeddings(engine)
    apply_and_train(engine, generate_block_model(4000, 20_000).to_events("other"))
    assert (l2_normalize(before) * l2_normalize(get_embeddings(engine))).sum(
        1
    ).mean() > 0.4  # reinitialised vectors would have a mean cosine similarity of 0


@pytest.mark.parametrize("steps", [1, 8, 25])
def test_interrupted_warm_start_restarts(tmp_path, steps):
    def open_with_backlog(directory):
        state = open_test_pipeline(directory, **SETTINGS)
        state.apply_batch(Batch("edges", GRAPH.to_events(), None))
        state.store.commit_changes()
        return state

    with open_with_backlog(tmp_path / "whole") as state:
        finish_warm_start(state.engine)
        expected = get_embeddings(state.engine)
    state = open_with_backlog(tmp_path / "killed")
    for _ in range(steps):
        state.engine.train_next_round()
    state.store.checkpointer.run_to_completion()
    assert state.engine.is_new
    state.close()
    with open_test_pipeline(tmp_path / "killed") as state:
        finish_warm_start(state.engine)
        assert (l2_normalize(get_embeddings(state.engine)) * l2_normalize(expected)).sum(
            1
        ).mean() > 0.99


def test_reopen_skips_finished_warm_start_and_runs_final_pass(tmp_path):
    with open_test_pipeline(tmp_path, **SETTINGS) as state:
        state.apply_batch(Batch("edges", GRAPH.to_events(), None))
        finish_warm_start(state.engine)
        expected = get_embeddings(state.engine)
    with open_test_pipeline(tmp_path) as state:
        assert not state.engine.is_new
        assert np.array_equal(get_embeddings(state.engine), expected)
        initial_phase = state.engine.get_training_state()["phase"]
        train_until_idle(state)
        assert (initial_phase, state.engine.get_training_state()["phase"]) == (2, 0)


def test_rows_from_incomplete_checkpoint_keep_coordinates(tmp_path):
    state = open_test_pipeline(tmp_path, **SETTINGS)
    state.apply_batch(Batch("edges", GRAPH.to_events(), None))
    state.store.flush()
    train_until_idle(state)
    expected = get_embeddings(state.engine)
    with pytest.MonkeyPatch.context() as patch:
        # Fail in the last step of the checkpoint.
        patch.setattr("ripplewalk.engine.store.checkpoint.time.time", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            state.store.checkpointer.run_to_completion()
    state.close()
    with open_test_pipeline(tmp_path) as state:
        assert not state.engine.is_new
        assert np.array_equal(get_embeddings(state.engine), expected)


@pytest.mark.parametrize(
    "pairs",
    [
        pytest.param([(0, leaf) for leaf in range(1, 500)], id="star"),
        pytest.param([(index, index + 1) for index in range(500)], id="path"),
        pytest.param([(2 * index, 2 * index + 1) for index in range(250)], id="pairs"),
        pytest.param([(a, b) for a in range(2) for b in range(2, 500)], id="two hubs"),
        pytest.param([(a, b) for a in range(120) for b in range(a)], id="clique"),
    ],
)
@pytest.mark.parametrize("directed", [False, True])
def test_degenerate_graphs_get_bounded_nonzero_vectors(pairs, directed):
    events = Events.from_columns(*([str(pair[end]) for pair in pairs] for end in (0, 1)))
    engine = apply_and_train(create_test_engine(graph={"directed": directed}, **SETTINGS), events)
    for model in engine.view.widths:
        norms = np.linalg.norm(
            engine.view.get_embeddings(model, np.arange(len(engine.ids))), axis=1
        )
        assert norms.min() > 1e-3 and norms.max() < 100
