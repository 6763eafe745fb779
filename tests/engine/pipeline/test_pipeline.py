"""Tests of the pipeline with an in-memory source and store."""

import pytest

from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.pipeline.source import TableSource
from ripplewalk.engine.store.base import Store
from tests.support.engines import create_test_engine
from tests.support.states import build_erase_event, build_ring_edges, build_test_batch, get_edge_map

pytestmark = pytest.mark.fast


class WalkCountRecorder(PipelineObserver):
    def __init__(self, engine):
        self.engine, self.event_counts, self.walk_counts = engine, [], []

    def handle_apply_result(self, batch, result):
        self.event_counts.append(len(batch.events))
        self.walk_counts.append(self.engine.stats.walk_count)


def run_batches(batches, step_size=None):
    engine = create_test_engine(models=["deepwalk"], dimensions=16)
    pipeline, recorder = Pipeline(engine, Store(engine)), WalkCountRecorder(engine)
    pipeline.connect_source(TableSource(batches), [recorder], step_size=step_size)
    pipeline.run_until(lambda: pipeline.is_caught_up)
    return pipeline, recorder


def test_finite_source_is_read_completely_before_training():
    pipeline, recorder = run_batches(
        [build_test_batch(*build_ring_edges(5)), build_test_batch(*build_ring_edges(4, "w"))]
    )
    assert (recorder.walk_counts, pipeline.engine.pending_count) == ([0, 0], 9)
    pipeline.train_pending_vertices()
    assert pipeline.engine.stats.walk_count > 0 and pipeline.is_idle()


def test_steps_span_batches():
    _, recorder = run_batches(
        [build_test_batch(*build_ring_edges(5)), build_test_batch(*build_ring_edges(5, "w"))],
        step_size=3,
    )
    assert recorder.event_counts == [3, 2, 1, 3, 1]
    first, second, third, fourth, fifth = recorder.walk_counts
    assert 0 == first < second == third < fourth < fifth


def test_memory_store_applies_tombstones_and_commits_positions():
    backfill = build_test_batch(
        ("a", "c", 1.0, 1000.0), ("b", "c"), source="backfill", position={"line": 2}
    )
    pipeline, _ = run_batches([build_test_batch(("a", "b"), build_erase_event("a")), backfill])
    pipeline.store.commit_changes()
    assert list(get_edge_map(pipeline)) == [("b", "c")]
    assert pipeline.store.positions == {"backfill": {"line": 2}}
    assert pipeline.store.counters.outdated == 1
