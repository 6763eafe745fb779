import threading

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events
from ripplewalk.engine.models import deepwalk
from ripplewalk.engine.models.sgd import SPARSITY
from ripplewalk.engine.pipeline.opening import open_pipeline
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.states import MEMORY_LIMIT

ALL_MODELS = ["deepwalk", "line1", "line2", "line_joint"]
OPTIONS = [
    {"models": ALL_MODELS},
    {"deepwalk": {"objective": "hierarchical"}, "line": {"importance": "pagerank"}},
    {"deepwalk": {"restart": 0.2, "self_avoiding": True, "p": 2, "q": 0.5}},
]


def get_all_embeddings(engine):
    rows = np.arange(engine.ids.row_count)
    return np.hstack([engine.view.get_embeddings(name, rows) for name in engine.view.widths])


def test_walks_start_at_changed_vertices_regardless_of_graph_size(monkeypatch):
    counts, draw, starts = [], deepwalk.draw_walks, []
    monkeypatch.setattr(deepwalk, "draw_walks", lambda *a: (starts.extend(a[1]), draw(*a)))
    for size in (300, 3000):
        vertex_ids = [str(number) for number in range(size)]
        engine = apply_and_train(
            create_test_engine(models=["deepwalk"]),
            Events.from_columns(vertex_ids, np.roll(vertex_ids, 1).tolist()),
        )
        starts.clear()
        apply_and_train(
            engine,
            Events.from_columns(["10", "new", "50"], ["100", "20", "51"], op=[ADD, ADD, REMOVE]),
        )
        assert {engine.ids.vertex_ids[row] for row in starts} == {
            "10",
            "100",
            "new",
            "20",
            "50",
            "51",
        }
        counts.append(len(starts))
    assert counts[1] == pytest.approx(counts[0], abs=3)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_vectors_are_finite_and_deterministic_per_seed(options, directed):
    events = Events.from_columns(list("aabcdeg"), list("bcdddfg"), [1e-6, 1e30, 1, 5e-324, 2, 1, 1])
    first, second, other = (
        apply_and_train(
            create_test_engine(seed=seed, graph={"directed": directed}, **options), events
        )
        for seed in (1, 1, 2)
    )
    assert (
        np.isfinite(get_all_embeddings(first)).all() and get_all_embeddings(first).any(axis=1).all()
    )
    assert (
        get_all_embeddings(first).tobytes()
        == get_all_embeddings(second).tobytes()
        != get_all_embeddings(other).tobytes()
    )
    # G has only a self-loop.
    assert (first.view.trained_at[:7] > 0).tolist() == [True] * 6 + [False]


@pytest.mark.parametrize("options", OPTIONS)
def test_restart_preserves_vectors_and_resumes_training(options, tmp_path):
    settings, graph = EngineSettings(threads=2, **options), generate_block_model(200, 900)
    with open_pipeline(tmp_path / "state", settings, MEMORY_LIMIT) as pipeline:
        pipeline.apply_batch(Batch("file", graph.to_events(), None))
        pipeline.apply_batch(
            Batch("file", Events.from_columns(["0", "1"], ["0", "1"], op=ERASE), None)
        )
        apply_and_train(pipeline.engine, Events.from_columns([], []))
        vectors, training_state = (
            get_all_embeddings(pipeline.engine),
            pipeline.engine.get_training_state(),
        )
    with open_pipeline(tmp_path / "state", settings, MEMORY_LIMIT) as pipeline:
        assert not pipeline.engine.pending_count
        assert (get_all_embeddings(pipeline.engine) == vectors).all()
        if "deepwalk.parent" in training_state:
            is_equal = (
                pipeline.engine.get_training_state()["deepwalk.parent"]
                == training_state["deepwalk.parent"]
            )
            assert is_equal.mean() > 0.9
        pipeline.apply_batch(
            Batch("file", Events.from_columns(["new"] * 3, ["4", "8", "12"]), None)
        )
        apply_and_train(pipeline.engine, Events.from_columns([], []))
        new, *candidates = pipeline.engine.ids.get_rows(["new", "16", "17", "18", "19"])
        view = pipeline.engine.view
        assert view.scorer.score_links(view, "deepwalk", [new] * 4, candidates).argmax() == 0


def test_star_graph_vectors_stay_bounded():
    leaves = [str(number) for number in range(5000)]
    engine = apply_and_train(
        create_test_engine(models=ALL_MODELS), Events.from_columns(["hub"] * len(leaves), leaves)
    )
    assert abs(get_all_embeddings(engine)).max() < 10


def test_erased_row_is_not_reused_while_pinned():
    engine = apply_and_train(create_test_engine(), Events.from_columns(["a", "b"], ["b", "c"]))
    old_vectors = get_all_embeddings(engine)[0]
    with engine.pin_rows():
        engine.apply_events(Events.from_columns(["a"], ["a"], op=ERASE))
        engine.apply_events(Events.from_columns(["d"], ["b"]))
        assert (get_all_embeddings(engine)[0] == old_vectors).all()
    engine.apply_events(Events.from_columns([], []))
    assert not get_all_embeddings(engine)[0].any()
    engine.apply_events(Events.from_columns(["e"], ["b"]))
    assert engine.ids.get_rows(["a", "d", "e"]).tolist() == [-1, 3, 0]
    assert engine.view.trained_at[0] == 0


def test_training_thread_exception_propagates_to_caller(monkeypatch):
    engine = create_test_engine(threads=2)
    engine.apply_events(generate_block_model(200, 900).to_events())
    caller, failed = threading.current_thread(), threading.Event()

    def fail_on_worker_thread(*_):
        if threading.current_thread() is caller:
            assert failed.wait(60)  # blocks, so that the worker thread takes the remaining jobs
            return np.nan
        failed.set()
        raise ZeroDivisionError

    for model in engine.models.values():
        monkeypatch.setattr(model, "train_work_items", fail_on_worker_thread)
    with pytest.raises(ZeroDivisionError):
        engine.train_next_round()


@pytest.mark.parametrize(
    ("vertices", "new"), [(300, 80), (4000, 1)], ids=["most updated", "few updated"]
)
@pytest.mark.parametrize("options", OPTIONS[:2])
def test_trained_at_advances_in_every_round_that_updates_a_vector(
    options, vertices, new, monkeypatch
):
    engine = create_test_engine(threads=2, dimensions=8, **options)
    apply_and_train(engine, generate_block_model(vertices, 4 * vertices).to_events())
    monkeypatch.setattr("time.time", lambda: 1e9)  # simulate a backward jump of the system clock
    engine.apply_events(Events.from_columns([f"new{n}" for n in range(new)], ["1"] * new))
    trained_at = engine.view.trained_at[: engine.ids.row_count]
    while engine.pending_count:
        vectors, times = get_all_embeddings(engine), trained_at.copy()
        engine.train_next_round()
        is_updated = (get_all_embeddings(engine) != vectors).any(axis=1)
        assert is_updated.sum() > new + 1
        assert (trained_at > times)[is_updated & (trained_at > 0)].all()


def test_indirectly_sampled_vertex_stays_untrained():
    engine = create_test_engine(dimensions=8)
    engine.apply_events(generate_block_model(10_000, 40_000).to_events())
    old_vectors = get_all_embeddings(engine)
    engine.train_next_round()
    is_pending = engine.training_queue.pending_amounts[: engine.ids.row_count] == 1
    assert (get_all_embeddings(engine) != old_vectors).any(axis=1)[is_pending].sum() > 1000
    assert ((engine.view.trained_at[: engine.ids.row_count] == 0) == is_pending).all()


def test_is_learning_stays_true_during_short_idle_period(monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.execution.base.IDLE_THRESHOLD_SECONDS", 600)
    engine = create_test_engine()
    assert not engine.is_learning
    assert apply_and_train(engine, Events.from_columns(["a"], ["b"])).is_learning
    monkeypatch.setattr("ripplewalk.engine.execution.base.IDLE_THRESHOLD_SECONDS", 0)
    assert not engine.is_learning


def test_line_sparse_decay_uses_current_degree():
    engine = apply_and_train(create_test_engine(), Events.from_columns(["a", "a"], ["b", "c"]))
    apply_and_train(engine, Events.from_columns(["a"], ["d"]))
    for name in ("line1", "line2"):
        sparsity = engine.models[name].parameters.scalars[:4, -1, SPARSITY]
        assert sparsity == pytest.approx([4**-0.5, 2**-0.5, 2**-0.5, 2**-0.5])
