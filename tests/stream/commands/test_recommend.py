"""The command, the batch job of docs/recommend.md and the daemon give the same scores."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ripplewalk.engine.events import Batch
from ripplewalk.engine.ranker.query import Query, get_unit_vectors
from ripplewalk.engine.snapshot.sources import capture_contents, export_snapshot
from ripplewalk.engine.snapshot.writer import write_snapshot
from tests.support.purchases import generate_purchases
from tests.support.states import (
    build_erase_event,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)

DOC_PATH = Path(__file__).parents[3] / "docs" / "recommend.md"


@pytest.fixture
def expected(tmp_path):
    """Create a state with a free row and an untrained vertex, and return user:3's scores."""
    with open_test_pipeline(tmp_path / "state", dimensions=24) as state:
        for start in range(0, 3000, 500):
            state.apply_batch(Batch("f", generate_purchases(3000)[start : start + 500], None))
            train_until_idle(state)
        state.apply_batch(build_test_batch(("user:3", "item:new"), build_erase_event("user:0")))
        state.store.commit_changes()
        write_snapshot(tmp_path / "live", capture_contents(state.store), "npy", context=False)
        engine = state.engine
        rows = np.flatnonzero(engine.ranker.view.has_edges(slice(engine.ids.row_count)))
        [source] = engine.ids.get_rows(["user:3"])
        scores = Query(
            engine.ranker.view, partial(get_unit_vectors, engine.view), source
        ).score_rows(rows)
        excluded = {"user:3", *engine.ids.vertex_ids[engine.view.get_neighbours(source)]}
        return dict(zip(engine.ids.vertex_ids[rows], scores.tolist(), strict=True)), excluded


@pytest.mark.parametrize("directory", ["live", "exported"])
def test_documented_batch_job_matches_daemon_scores(tmp_path, expected, directory):
    export_snapshot(tmp_path / "state", tmp_path / "exported")
    [code], job = re.findall(r"```python\n(.*?)```", DOC_PATH.read_text(), re.DOTALL), {}
    exec(code.replace('"out/', f'"{tmp_path / directory}/'), job)
    scores = dict(zip(job["ids"], job["scores"](job["ids"].index("user:3")), strict=True))
    assert {id: s for id, s in scores.items() if s > -np.inf} == pytest.approx(
        expected[0], abs=1e-3
    )


def test_command_lists_top_scores_excluding_neighbours(ripplewalk, expected):
    scores, excluded = expected
    output = json.loads(
        ripplewalk("recommend", "user:3", "-k", "5", "--prefix=item:1", "--json").stdout
    )
    allowed = [id for id in scores if id.startswith("item:1") and id not in excluded]
    top_ids = sorted(allowed, key=scores.get, reverse=True)[:5]
    assert output["recommended"] == [
        {"id": id, "score": pytest.approx(scores[id], abs=1e-4)} for id in top_ids
    ]

    unknown_result = ripplewalk("recommend", "nobody", "-k", "3")
    assert re.fullmatch(r"(item:\w+\t-?\d+\.\d{4}\n){3}", unknown_result.stdout)
    assert "unknown id 'nobody'" in unknown_result.stderr
