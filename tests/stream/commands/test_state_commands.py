"""Tests of inspect, export, backup and rebuild, run as subprocesses."""

import json

import numpy as np
import pytest

from ripplewalk.engine.events import Reject
from tests.support.states import (
    build_ring_edges,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
    write_trained_state,
)

CLEAR_SCREEN_ESCAPE = "\x1b[2J"


@pytest.fixture
def writer(tmp_path):
    """Yield a pipeline that keeps the default state open for writing during the test."""
    with open_test_pipeline(tmp_path / "state") as pipeline:
        edges = [*build_ring_edges(10), (CLEAR_SCREEN_ESCAPE, "v1", 50.0), ("v1", "v1", 4.0)]
        rejects = [Reject(12, "not JSON", CLEAR_SCREEN_ESCAPE.encode() + b"\xff")]
        pipeline.apply_batch(build_test_batch(*edges, position={"offset": 13}, rejects=rejects))
        train_until_idle(pipeline)
        pipeline.store.flush()
        yield pipeline


def test_inspect_reports_counts_and_escapes_control_characters(ripplewalk, writer):
    expected = {
        "vertices": 11,
        "edges": 12,
        "total_weight": 64,
        "events_applied": 12,
        "events_rejected": 1,
        "pending_vertices": 0,
        "positions": {"edges:0": {"offset": 13}},
        "format_version": 3,
    }
    summary = ripplewalk.inspect_state("--rejects")
    assert {name: summary[name] for name in expected} == expected
    assert summary["heaviest_vertices"][0] == {"id": "v1", "weight": 52, "degree": 3}
    assert summary["rejects"][0]["position"] == 12
    text, rejects = ripplewalk("inspect").stdout, ripplewalk("inspect", "--rejects").stdout
    assert "edges:0 at 12: not JSON" in rejects and "total weight       64\n" in text
    assert "\\x1b[2J" in text and CLEAR_SCREEN_ESCAPE not in text + rejects


def test_inspect_and_similar_read_shards(ripplewalk, tmp_path):
    write_trained_state(
        tmp_path / "state", build_ring_edges(10), cluster={"shards": 2}, dimensions=16
    )
    lines = [line.split() for line in ripplewalk("inspect").stdout.splitlines()]
    header_index = lines.index(["shard", "vertices", "copies", "edges", "disk", "bytes"])
    shards = np.array([line[:4] for line in lines[header_index + 1 : header_index + 3]], int)
    assert shards[:, [0, 1, 3]].sum(axis=0).tolist() == [1, 10, 10]
    assert len(json.loads(ripplewalk("similar", "v1", "--json").stdout)["similar"]) == 9


def test_missing_state_is_reported_and_not_created(ripplewalk, tmp_path):
    assert "no state in nowhere" in ripplewalk("inspect", "--state", "nowhere", status=1).stderr
    assert not list(tmp_path.iterdir())


def test_backup_of_rebuilt_state_can_be_exported(ripplewalk, writer, tmp_path):
    ripplewalk("rebuild", "rebuilt", settings={"dimensions": 16})
    ripplewalk("backup", "copy", "--state", "rebuilt")
    ripplewalk("export", "out", "--state", "copy", "--edges")
    assert np.load(tmp_path / "out/line.npy").shape == (11, 32)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["edges"], manifest["untrained_vertices"]) == (12, 0)
    assert manifest["space_id"] != writer.store.origin.space_id


def test_killed_export_leaves_no_snapshot_and_next_export_cleans_up(ripplewalk, tmp_path):
    with open_test_pipeline(tmp_path / "state") as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(20_000)))
    process = ripplewalk.start("export", "out/snapshot", "--format", "word2vec")
    process.wait_until(lambda: list(tmp_path.glob("out/.*/new/line.txt")), "the export to begin")
    process.kill()
    assert not list(tmp_path.glob("out/**/manifest.json"))
    assert not (tmp_path / "out/snapshot").exists()
    write_trained_state(tmp_path / "small", build_ring_edges(3))
    ripplewalk("export", "out/snapshot", "--state", "small")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["snapshot"]
