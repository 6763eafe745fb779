"""Tests of state backups and rebuilds."""

from itertools import count
from types import SimpleNamespace

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Reject
from ripplewalk.engine.pipeline.opening import rebuild_state
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    MEMORY_LIMIT,
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_edge_map,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
)

pytestmark = pytest.mark.fast


@pytest.fixture
def live_pipeline(tmp_path):
    """Provide an open pipeline whose latest changes are stored only in the state's log."""
    with open_test_pipeline(tmp_path / "live", deepwalk={"walks": 11}) as pipeline:
        pipeline.apply_batch(
            build_test_batch(*((*pair, 2.5, 100.0) for pair in build_ring_edges(100)))
        )
        train_until_idle(pipeline)
        pipeline.store.flush()
        rejects = [Reject(3, "bad", b"")]
        pipeline.apply_batch(
            build_test_batch(
                build_erase_event("v5"), ("v0", "v50"), position={"offset": 7}, rejects=rejects
            )
        )
        pipeline.store.commit_changes()
        yield pipeline


def get_pending_work(pipeline):
    amounts = zip(
        pipeline.engine.ids.vertex_ids, pipeline.engine.training_queue.pending_amounts, strict=False
    )
    return {label: amount for label, amount in amounts if label and amount}


def test_backup_equals_its_source_state(live_pipeline, tmp_path):
    create_backup(live_pipeline.store.directory, tmp_path / "copy")
    with open_test_pipeline(tmp_path / "copy") as copy:
        assert (get_edge_map(copy), get_vectors_by_model(copy)) == (
            get_edge_map(live_pipeline),
            get_vectors_by_model(live_pipeline),
        )
        assert (copy.store.origin.space_id, copy.store.positions) == (
            live_pipeline.store.origin.space_id,
            live_pipeline.store.positions,
        )
        assert copy.store.counters == live_pipeline.store.counters
        assert get_pending_work(copy) == get_pending_work(live_pipeline) != {}


def test_backup_replaces_only_an_unused_backup(live_pipeline, tmp_path):
    target = tmp_path / "copy"
    create_backup(live_pipeline.store.directory, target)
    with StateReader.open_state(target):
        create_backup(live_pipeline.store.directory, target)
    (target / "notes").write_text("mine")
    with pytest.raises(UsageError, match="may not replace"):
        create_backup(live_pipeline.store.directory, target)
    (target / "notes").unlink()
    open_test_pipeline(target).close()
    for invalid_target in (target, live_pipeline.store.directory, tmp_path):
        with pytest.raises(UsageError):
            create_backup(live_pipeline.store.directory, invalid_target)


def test_rebuild_keeps_graph_times_and_positions_in_a_new_space(live_pipeline, tmp_path):
    settings = EngineSettings(threads=1, dimensions=16, models=["deepwalk", "line2"])
    rebuild_state(live_pipeline.store.directory, tmp_path / "new", settings, MEMORY_LIMIT)
    with StateReader.open_state(tmp_path / "new") as reader:
        assert (get_edge_map(reader), reader.positions) == (
            get_edge_map(live_pipeline),
            live_pipeline.store.positions,
        )
        assert reader.space_id != live_pipeline.store.origin.space_id
        assert (
            reader.settings.deepwalk.walks,
            reader.count_pending_vertices(),
            len(reader.read_rejects()),
        ) == (
            11,
            0,
            1,
        )
        _, vectors, trained = reader.read_embeddings("line2")
        assert vectors.shape == (99, 16) and trained.all()
    with pytest.raises(UsageError, match="may not replace"):
        rebuild_state(live_pipeline.store.directory, tmp_path / "new", settings, MEMORY_LIMIT)


def test_rebuild_reports_progress_by_elapsed_time(live_pipeline, tmp_path, monkeypatch):
    def collect_reports(label, monotonic):
        monkeypatch.setattr(
            "ripplewalk.engine.pipeline.training_progress.time",
            SimpleNamespace(monotonic=monotonic),
        )
        progress = []
        settings = EngineSettings(threads=1)
        rebuild_state(
            live_pipeline.store.directory,
            tmp_path / label,
            settings,
            MEMORY_LIMIT,
            lambda completed, _: progress.append(completed),
        )
        return progress

    fast_reports, slow_reports = (
        collect_reports("quick", lambda: 1),
        collect_reports("slow", count().__next__),
    )
    assert len(fast_reports) == 2 < len(slow_reports)
    assert (
        slow_reports == sorted(slow_reports)
        and slow_reports[0] < slow_reports[-1] == fast_reports[-1]
    )


def test_rebuild_rejects_a_change_of_graph_directed(live_pipeline, tmp_path):
    with pytest.raises(UsageError, match=r"graph\.directed"):
        rebuild_state(
            live_pipeline.store.directory,
            tmp_path / "new",
            EngineSettings(graph={"directed": True}),
            MEMORY_LIMIT,
        )
    assert not (tmp_path / "new").exists()
