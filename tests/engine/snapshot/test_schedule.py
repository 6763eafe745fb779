import json
import os
import threading
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.snapshot import schedule as module
from ripplewalk.engine.snapshot.schedule import SnapshotScheduler
from ripplewalk.engine.snapshot.settings import SnapshotSettings
from ripplewalk.engine.snapshot.sources import export_snapshot
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.marker import MARKER_FILE
from ripplewalk.engine.store.reader import StateReader
from tests.support.processes import wait_until
from tests.support.states import (
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
)


@pytest.fixture
def pipeline(tmp_path):
    with closing(open_test_pipeline(tmp_path / "state")) as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(20), position={"offset": 20}))
        train_until_idle(pipeline)
        yield pipeline


def open_schedule(pipeline, **settings):
    directory = pipeline.store.directory.parent / "snapshots"
    return closing(
        SnapshotScheduler(pipeline.store, SnapshotSettings(folder=directory, **settings))
    )


def take_snapshot(schedule):
    future = schedule.request_snapshot()
    wait_until(lambda: schedule.start_snapshot_if_due() or future.done())
    return future.result()


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_bytes())


def is_schedule_busy(schedule):
    return bool(schedule._job or schedule._requested)


def test_live_snapshot_equals_export(pipeline, tmp_path):
    with open_schedule(pipeline, format="parquet", context=True) as schedule:
        live = read_manifest(take_snapshot(schedule))
    pipeline.store.flush()
    stored = export_snapshot(pipeline.store.directory, tmp_path / "export", "parquet", context=True)
    assert live | {"created_at": ""} == stored | {"created_at": ""}


def test_snapshot_ids_and_positions_ignore_concurrent_graph_changes(pipeline, monkeypatch):
    resume, write = threading.Event(), module.write_snapshot
    monkeypatch.setattr(module, "write_snapshot", lambda *args: resume.wait() and write(*args))
    before = get_vectors_by_model(pipeline)["deepwalk"]
    with open_schedule(pipeline) as schedule:
        first = schedule.request_snapshot()
        schedule.start_snapshot_if_due()
        pipeline.apply_batch(build_test_batch(build_erase_event("v3")))
        pipeline.apply_batch(build_test_batch(("reuses_row", "v0"), position={"offset": 22}))
        resume.set()
        path = first.result(60)
        later = take_snapshot(schedule)
    ids = json.loads((path / "ids.json").read_bytes())
    assert dict(zip(ids, np.load(path / "deepwalk.npy").tolist(), strict=True)) == before
    assert read_manifest(path)["positions"] == {"edges:0": {"offset": 20}}
    assert "v3" not in json.loads((later / "ids.json").read_bytes())
    assert json.loads((later / "untrained.json").read_bytes()) == ["reuses_row"]


def test_retention_keeps_newest_snapshots_and_unmanaged_directories(pipeline, tmp_path):
    foreign = tmp_path / "snapshots/20000101T000000.000Z"
    foreign.mkdir(parents=True)
    exported = foreign.parent / "mine"
    export_snapshot(pipeline.store.directory, exported)
    with open_schedule(pipeline, keep=2) as schedule:
        paths = [take_snapshot(schedule) for _ in range(4)]
    latest = foreign.parent / "latest"
    assert set(foreign.parent.iterdir()) == {foreign, exported, latest, *paths[2:]}
    assert latest.resolve() == paths[-1]


def test_the_schedule_writes_snapshots_and_backups_only_after_a_change(pipeline, tmp_path):
    def wait_until_idle():
        wait_until(lambda: schedule.start_snapshot_if_due() or not is_schedule_busy(schedule))

    with open_schedule(pipeline, every=1e-9, keep=1, backups=tmp_path / "backups") as schedule:
        wait_until_idle()
        wait_until_idle()
        assert schedule.written_count == 1
        pipeline.apply_batch(build_test_batch(("v0", "v7")))
        train_until_idle(pipeline)
        wait_until_idle()
        assert (schedule.written_count, schedule.failure_count) == (2, 0)
    assert len(list((tmp_path / "backups").iterdir())) == 2
    with StateReader.open_state(tmp_path / "backups/latest") as stored:
        assert (stored.head.edges, stored.space_id) == (21, pipeline.store.origin.space_id)


@pytest.mark.parametrize("restart", [False, True])
def test_an_idle_schedule_rotates_out_an_erased_vertex(pipeline, tmp_path, monkeypatch, restart):
    def run_intervals(schedule, interval_count):
        for _ in range(interval_count):
            schedule.start_snapshot_if_due()
            if schedule._job:
                schedule._job.result()

    monkeypatch.setattr(
        module, "create_backup_in_subprocess", lambda *paths, stop: create_backup(*paths)
    )
    settings = {"every": 1e-9, "keep": 3, "backups": tmp_path / "backups"}
    with ExitStack() as stack:
        schedule = stack.enter_context(open_schedule(pipeline, **settings))
        run_intervals(schedule, 1)
        pipeline.apply_batch(build_test_batch(build_erase_event("v3")))
        train_until_idle(pipeline)
        pipeline.store.flush()
        if restart:
            stack.close()
            pipeline.close()
            pipeline = stack.enter_context(open_test_pipeline(pipeline.store.directory))
            schedule = stack.enter_context(open_schedule(pipeline, **settings))
        take_snapshot(schedule)  # a requested snapshot has no backup, so the two series differ
        run_intervals(schedule, 5)
        snapshot_count = schedule.written_count
        run_intervals(schedule, 2)
        assert (schedule.written_count, schedule.failure_count) == (snapshot_count, 0)
    for path in (tmp_path / "snapshots").iterdir():
        assert "v3" not in json.loads((path / "ids.json").read_bytes())
    for path in (tmp_path / "backups").iterdir():
        with StateReader.open_state(path) as stored:
            assert "v3" not in set(stored.vertex_ids)


def test_failure_is_counted_and_latest_is_unchanged(pipeline, tmp_path):
    with open_schedule(pipeline) as schedule:
        valid_snapshot = take_snapshot(schedule)
        pipeline.engine.table.columns["deepwalk"][4, 0, 0] = np.nan
        with pytest.raises(RipplewalkError, match="'v4' is not finite"):
            take_snapshot(schedule)
        assert (schedule.written_count, schedule.failure_count) == (1, 1)
    assert set(valid_snapshot.parent.iterdir()) == {
        valid_snapshot,
        valid_snapshot.parent / "latest",
    }


def test_pending_request_fails_on_shutdown(pipeline):
    with open_schedule(pipeline) as schedule:
        pending_request = schedule.request_snapshot()
    for future in (pending_request, schedule.request_snapshot()):
        with pytest.raises(RipplewalkError, match="stopping"):
            future.result(0)


def test_restarts_do_not_delay_first_snapshot(pipeline):
    created_at = time.time() - 7200
    with open_schedule(pipeline, every="1h") as schedule:
        schedule.start_snapshot_if_due()
        assert not is_schedule_busy(schedule)
    os.utime(pipeline.store.directory / MARKER_FILE, (created_at, created_at))
    for written in (1, 0):
        with open_schedule(pipeline, every="1h") as schedule:
            wait_until(lambda: schedule.start_snapshot_if_due() or not is_schedule_busy(schedule))
            assert schedule.written_count == written


def test_backup_start_failure_is_counted(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing-python"))
    with open_schedule(pipeline, every=1e-9, backups=tmp_path / "backups") as schedule:
        wait_until(lambda: schedule.start_snapshot_if_due() or schedule.failure_count > 1)


def test_snapshot_is_throttled_during_training_and_shutdown_interrupts_it(pipeline, monkeypatch):
    monkeypatch.setattr(module.Throttle, "compute_sleep_seconds", lambda _: 600)
    wait_until(lambda: not pipeline.engine.is_learning)
    with open_schedule(pipeline) as schedule:
        take_snapshot(schedule)
        pipeline.apply_batch(build_test_batch(("new", "v0")))
        throttled_request = schedule.request_snapshot()
        schedule.start_snapshot_if_due()
        with pytest.raises(TimeoutError):
            throttled_request.result(0.2)
    with pytest.raises(RipplewalkError, match="stopping"):
        throttled_request.result()


def test_snapshot_start_failure_fails_request_and_unpins_rows(pipeline, monkeypatch):
    with open_schedule(pipeline) as schedule:
        with monkeypatch.context() as patch, pytest.raises(RipplewalkError, match="ZeroDivision"):
            patch.setattr(module, "capture_contents", lambda _: 1 / 0)
            take_snapshot(schedule)
        pipeline.apply_batch(build_test_batch(build_erase_event("v3")))
        assert pipeline.engine.ids.free_rows and schedule.failure_count == 1
        assert read_manifest(take_snapshot(schedule))["vertices"] == 19


def test_pending_request_fails_after_commit_error(pipeline, monkeypatch):
    monkeypatch.setattr(pipeline.store, "commit_changes", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), open_schedule(pipeline) as schedule:
        request = schedule.request_snapshot()
        schedule.start_snapshot_if_due()
    assert "stopping" in str(request.exception(0))


@pytest.mark.parametrize("replayed", [False, True])
def test_kill_after_first_snapshot_preserves_coordinates(tmp_path, replayed):
    pipeline = open_test_pipeline(tmp_path / "state", dimensions=24)
    pipeline.apply_batch(build_test_batch(*build_ring_edges(200)))
    train_until_idle(pipeline)
    before = get_vectors_by_model(pipeline)
    with open_schedule(pipeline) as schedule:
        schedule.write_interval_snapshot(0) if replayed else take_snapshot(schedule)
    pipeline.close()
    with open_test_pipeline(tmp_path / "state") as pipeline:
        assert not pipeline.engine.is_new and get_vectors_by_model(pipeline) == before
