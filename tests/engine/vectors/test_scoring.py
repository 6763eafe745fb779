import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.engine.monitor.link_auc import compute_auc
from tests.support.engines import apply_and_train, create_test_engine

pytestmark = pytest.mark.fast

MODELS = ["deepwalk", "line1", "line2", "line_joint"]
# Users link to items of their own group, which is their number modulo 4.
RNG = np.random.default_rng(0)
USERS = RNG.integers(200, size=1500)
ITEMS = 4 * RNG.integers(25, size=1500) + USERS % 4
SRC, DST = [f"user{n}" for n in USERS], [f"item{n}" for n in ITEMS]


def train_and_create_scorer(**settings):
    vectors = apply_and_train(
        create_test_engine(dimensions=32, **settings), Events.from_columns(SRC[300:], DST[300:])
    ).view
    rows = vectors.ids.get_rows
    return vectors, lambda model, a, b: vectors.scorer.score_links(vectors, model, rows(a), rows(b))


def test_undirected_line2_scores_links_above_similar_vertices():
    vectors, score = train_and_create_scorer(models=MODELS)
    similar_users = [f"user{(n + 4) % 200}" for n in USERS[:300]]
    for model in ("line2", "line"):
        assert (
            compute_auc(score(model, SRC[:300], DST[:300]), score(model, SRC[:300], similar_users))
            > 0.8
        )
    for model in vectors.widths:
        assert not vectors.scorer.is_directional(model)
        assert score(model, SRC, DST) == pytest.approx(score(model, DST, SRC), abs=1e-4)


@pytest.mark.parametrize("objective", ["negative", "hierarchical"])
def test_scores_are_asymmetric_only_for_directional_models(objective):
    settings = {"graph": {"directed": True}, "deepwalk": {"objective": objective}}
    vectors, score = train_and_create_scorer(models=MODELS, **settings)
    other_group_items = [f"item{(n + 1) % 100}" for n in ITEMS[:300]]
    directional = set(filter(vectors.scorer.is_directional, vectors.widths))
    assert directional == {"line", "line2", "line_joint"}
    for model in vectors.widths:
        forward, backward = score(model, SRC[:300], DST[:300]), score(model, DST[:300], SRC[:300])
        assert compute_auc(forward, score(model, SRC[:300], other_group_items)) > 0.9
        if model in directional:
            assert (forward > backward).mean() > 0.9
        else:
            assert forward == pytest.approx(backward, abs=1e-4)
