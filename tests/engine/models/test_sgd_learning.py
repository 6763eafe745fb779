"""Each model's SGD alone must learn the graph.

The warm start and smoothing recover planted communities even when the SGD kernels do nothing, so
the other quality tests cannot detect a broken kernel. These disable both.
"""

from functools import partial
from threading import get_ident

import numpy as np
import pytest

from ripplewalk.engine.models.smoothing import Smoother
from ripplewalk.engine.training.initial_backlog import Phase
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.support.engines import apply_and_train, create_test_engine

GRAPH = generate_block_model(600, 4800, 4, mixing=0.1).reorder_edges("shuffled")
# The fraction of nearest neighbours in the vertex's own community. Random vectors give 0.25.
MIN_PRECISION = 0.9
NEIGHBOUR_COUNT = 10
MIN_LINK_AUC = 0.7

pytestmark = [
    pytest.mark.fast,
    pytest.mark.parametrize(
        ("thread_count", "batch_size"),
        [(1, 100), (4, 400), (4, None)],
        ids=["live", "live-threads", "backlog-threads"],
    ),
]


@pytest.fixture(autouse=True)
def disable_smoothing(monkeypatch):
    monkeypatch.setattr(Smoother, "smooth_random_rows", lambda *_: np.empty(0, np.int32))


def create_engine(model_name, thread_count, **settings):
    engine = create_test_engine(models=[model_name], threads=thread_count, **settings)
    engine.trainer.initial_backlog.enter_phase(
        Phase.COMPLETE
    )  # the engine then skips the warm start and the final training pass
    return engine


def assert_learns_communities(engine, model_name, thread_count, batch_size):
    model, thread_ids = engine.models[model_name], set()
    train = model.train_work_items

    def record_thread_and_train(*arguments):
        thread_ids.add(get_ident())
        return train(*arguments)

    model.train_work_items = record_thread_and_train
    apply_and_train(engine, GRAPH.to_events(), batch_size)
    assert (len(thread_ids) > 1) == (thread_count > 1)

    rows = engine.ids.get_rows(GRAPH.get_vertex_ids())
    vectors = l2_normalize(engine.view.get_embeddings(model_name, rows))
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -np.inf)
    neighbours = np.argsort(-similarities, axis=1)[:, :NEIGHBOUR_COUNT]
    assert (GRAPH.labels[neighbours] == GRAPH.labels[:, None]).mean() > MIN_PRECISION

    # With the wrong sign, second-order vectors can still cluster, but edges score low.
    score_links = partial(engine.view.scorer.score_links, engine.view, model_name, rows[GRAPH.src])
    random_targets = np.random.default_rng(0).permutation(GRAPH.dst)
    assert (score_links(rows[GRAPH.dst]) > score_links(rows[random_targets])).mean() > MIN_LINK_AUC


@pytest.mark.parametrize("sample_type", ["walk", "edges"])
@pytest.mark.parametrize("objective", ["negative", "hierarchical"])
def test_deepwalk_learns_from_each_sample_type_alone(
    objective, sample_type, thread_count, batch_size
):
    """With both sample types enabled, either type could mask a defect in the other."""
    engine = create_engine("deepwalk", thread_count, deepwalk={"objective": objective})
    model = engine.models["deepwalk"]
    train_samples = model.train_samples
    model.train_samples = lambda name, *arguments: (
        train_samples(name, *arguments) if name == sample_type else np.nan
    )
    assert_learns_communities(engine, "deepwalk", thread_count, batch_size)


@pytest.mark.parametrize("model_name", ["line1", "line2", "line_joint"])
def test_line_learns_from_sgd_alone(model_name, thread_count, batch_size):
    assert_learns_communities(
        create_engine(model_name, thread_count), model_name, thread_count, batch_size
    )
