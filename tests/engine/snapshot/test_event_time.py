import json
import shutil
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.snapshot import sources
from ripplewalk.engine.snapshot.sources import export_snapshot
from ripplewalk.engine.snapshot.writer import write_snapshot
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    REMOVE,
    build_ring_edges,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)

pytestmark = pytest.mark.fast

BASE_TIME = 1_700_000_000


def read_event_time(directory):
    """Return the manifest's event_time, after asserting that every Parquet row has that value."""
    text = json.loads((directory / "manifest.json").read_bytes())["event_time"]
    event_time = text and datetime.fromisoformat(text)
    assert set(pq.read_table(directory / "vectors.parquet")["event_time"].to_pylist()) == {
        event_time
    }
    return event_time and event_time.timestamp()


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (BASE_TIME - 5, BASE_TIME),
        (BASE_TIME + 0.123, BASE_TIME + 0.123),
        (BASE_TIME + 3e-7, BASE_TIME + 1e-6),
        (1e300, 253402300799),
    ],
)
def test_event_time_is_max_of_all_events_and_persists_across_restart(tmp_path, last, expected):
    for event in (("a", "b", 1.0, BASE_TIME), ("v0", "v1", 1.0, last, REMOVE), ("c", "d")):
        with open_test_pipeline(tmp_path / "state") as pipeline:
            pipeline.apply_batch(build_test_batch(*build_ring_edges(3), event))
    export_snapshot(tmp_path / "state", tmp_path / "out", "parquet")
    assert read_event_time(tmp_path / "out") == expected


def test_live_snapshot_event_time_covers_events_applied_during_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_ROWS", 4)

    def apply_and_train(done, total):
        if done < total:
            pipeline.apply_batch(build_test_batch(("v0", "v9", 1.0, BASE_TIME + done)))
            train_until_idle(pipeline)

    with closing(open_test_pipeline(tmp_path / "state")) as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(10)))
        pipeline.store.commit_changes()
        write_snapshot(
            tmp_path / "untimed", sources.capture_contents(pipeline.store), "parquet", False
        )
        write_snapshot(
            tmp_path / "live",
            sources.capture_contents(pipeline.store),
            "parquet",
            False,
            apply_and_train,
        )
    assert read_event_time(tmp_path / "untimed") is None
    assert read_event_time(tmp_path / "live") == BASE_TIME + 8


def test_format_1_event_time_is_its_migration_time(tmp_path):
    fixture, start_time = (
        Path(__file__).parents[1] / "store/fixtures/format-1-times.tar.gz",
        time.time(),
    )
    shutil.unpack_archive(fixture, tmp_path / "state", filter="data")
    export_snapshot(tmp_path / "state", tmp_path / "out", "parquet")
    assert read_event_time(tmp_path / "out") >= start_time
    with open_test_pipeline(tmp_path / "state") as pipeline:
        pipeline.apply_batch(build_test_batch(("a", "b", 1.0, BASE_TIME)))
    end_time = time.time()
    with StateReader.open_state(tmp_path / "state") as reader:
        assert start_time <= reader.event_time <= end_time
