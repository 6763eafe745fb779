import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.store.marker import MARKER_FILE, write_phase
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import RocksStore
from tests.support.processes import wait_until
from tests.support.states import (
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_edge_map,
    get_vectors_by_model,
    open_test_pipeline,
    write_trained_state,
)

# Commits a path graph, in which edge i joins i and i + 1, and prints each committed offset.
WRITER = """
import sys
from tests.support.states import build_test_batch, open_test_pipeline
pipeline = open_test_pipeline(sys.argv[1], models=["line1"])
for start in range(0, 10**9, 20):
    edges = [(str(index), str(index + 1)) for index in range(start, start + 20)]
    pipeline.apply_batch(build_test_batch(*edges, position={"offset": start + 20}))
    pipeline.store.commit_changes()
    print(start + 20, flush=True)
    pipeline.store.checkpointer.run_step()
    if start % 100 == 0:
        pipeline.store._rocks.compact_files()
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def verify_path_graph(directory, min_length):
    with StateReader.open_state(directory) as reader:
        length = reader.positions["edges:0"]["offset"]
        assert length >= min_length
        assert get_edge_map(reader).keys() == {
            tuple(sorted((str(index), str(index + 1)))) for index in range(length)
        }
        assert len(reader.read_embeddings("line1")[0]) == length + 1
    return length


@pytest.fixture(scope="module")
def crashed_state(tmp_path_factory):
    """Create a crashed state with SST files and commits that are only in the write-ahead log."""
    directory = tmp_path_factory.mktemp("killed")
    write_trained_state(directory / "live", build_ring_edges(100))
    with open_test_pipeline(directory / "live") as pipeline:
        vectors = get_vectors_by_model(pipeline)
        for index in range(20):
            pipeline.apply_batch(build_test_batch(("v0", f"v{index + 2}")))
            pipeline.store.commit_changes()
        shutil.copytree(directory / "live", directory / "copy")
        return directory / "copy", get_edge_map(pipeline), vectors


def flip_bits(path):
    data = bytearray(path.read_bytes())
    if data:
        data[len(data) // 3] ^= 0x55
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    "corrupt", [flip_bits, truncate_file, lambda p: p.write_bytes(b""), lambda p: p.unlink()]
)
def test_corrupt_file_is_reported_unless_unused(crashed_state, tmp_path, corrupt):
    source, graph, vectors = crashed_state
    reported = set()
    for path in source.iterdir():
        directory = shutil.copytree(source, tmp_path / path.name)
        corrupt(directory / path.name)
        before = read_files(directory)
        try:
            pipeline = open_test_pipeline(directory)
        except RipplewalkError as error:
            assert f"{directory} is damaged" in str(error)
            assert read_files(directory) == before
            reported.add(path.suffix or path.name.split("-")[0])
        else:
            assert (get_edge_map(pipeline), get_vectors_by_model(pipeline)) == (graph, vectors)
            pipeline.close()
    assert reported >= {".log", ".sst", ".json", "CURRENT", "MANIFEST", "SYNCED"}


def test_lost_older_write_ahead_log_is_detected(tmp_path):
    write_phase(tmp_path, "live")
    with RocksStore.open_for_writing(tmp_path, create=True) as rocks:
        for _ in range(5):
            rocks.write_batch([(b"a", b"b")], sync=True)
        del rocks._database[b"#3"]
    with (
        pytest.raises(RipplewalkError, match="writes are missing"),
        RocksStore.open_for_reading(tmp_path),
    ):
        pass


def test_second_writer_is_rejected_without_modifying_files(tmp_path):
    with open_test_pipeline(tmp_path):
        before = read_files(tmp_path)
        with pytest.raises(RipplewalkError, match="in use by another"):
            open_test_pipeline(tmp_path)
        assert read_files(tmp_path).keys() == before.keys()


def test_newer_format_is_rejected_without_modifying_files(tmp_path):
    write_trained_state(tmp_path, build_ring_edges(3))
    (tmp_path / MARKER_FILE).write_text(json.dumps({"format_version": 4, "phase": "unheard of"}))
    before = read_files(tmp_path)
    with pytest.raises(RipplewalkError, match="format 4, newer"):
        open_test_pipeline(tmp_path)
    assert read_files(tmp_path) == before


def test_non_state_directory_is_rejected_without_modifying_files(tmp_path):
    (tmp_path / "CURRENT").write_text("someone else's")
    with pytest.raises(UsageError, match="not a ripplewalk state"):
        open_test_pipeline(tmp_path)
    with pytest.raises(UsageError, match="is a file"):
        open_test_pipeline(tmp_path / "CURRENT")
    assert read_files(tmp_path) == {"CURRENT": b"someone else's"}


def test_reader_modifies_and_creates_no_files(crashed_state, tmp_path):
    with (
        pytest.raises(RipplewalkError, match="no state in"),
        StateReader.open_state(tmp_path / "typo"),
    ):
        pass
    assert not list(tmp_path.iterdir())
    before = {path: path.stat().st_mtime_ns for path in crashed_state[0].iterdir()}
    with StateReader.open_state(crashed_state[0]) as reader:
        assert get_edge_map(reader) == crashed_state[1]
    assert {path: path.stat().st_mtime_ns for path in crashed_state[0].iterdir()} == before


def test_interrupted_creation_is_repeated(tmp_path):
    write_phase(tmp_path, "new")
    with RocksStore.open_for_writing(tmp_path, create=True):
        pass
    assert len(write_trained_state(tmp_path, build_ring_edges(3))["line"]) == 3


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_failed_compaction_is_not_recorded_as_a_purge(tmp_path):
    write_trained_state(tmp_path, build_ring_edges(500))
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(build_erase_event("v0")))
    with limit_file_size(500_000), pytest.raises(RipplewalkError, match="cannot write"), pipeline:
        pass
    with StateReader.open_state(tmp_path) as reader:
        assert (reader.head.checkpoint.erasures, reader.head.purged) == (1, 0)


def test_failed_write_reports_its_cause_and_blocks_later_writes(tmp_path):
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(("a", "b"), position={"offset": 1}))
    pipeline.store.commit_changes()
    pipeline.apply_batch(build_test_batch(*build_ring_edges(5000), position={"offset": 5001}))
    with limit_file_size(100_000), pytest.raises(RipplewalkError, match="cannot write to the"):
        pipeline.store.commit_changes()
    with pytest.raises(RipplewalkError, match="too large"), pipeline:
        assert pipeline.store.positions == {"edges:0": {"offset": 1}}
    with open_test_pipeline(tmp_path) as pipeline:
        assert get_edge_map(pipeline).keys() == {("a", "b")}
        assert pipeline.store.positions == {"edges:0": {"offset": 1}}


def test_readers_see_atomic_commits_during_checkpoints_and_compactions(tmp_path, pytestconfig):
    progress = tmp_path / "progress"

    def read_committed_offset():
        return int(["0", *progress.read_text().split("\n")][-2])

    command = [sys.executable, "-c", WRITER, tmp_path / "state"]
    with progress.open("w") as output:
        writer = subprocess.Popen(command, stdout=output, cwd=pytestconfig.rootpath)
    try:
        last_length = 0
        for _ in range(25):
            wait_until(
                lambda last_length=last_length: (
                    read_committed_offset() > last_length or writer.poll()
                )
            )
            last_length = verify_path_graph(tmp_path / "state", read_committed_offset())
        assert writer.poll() is None
    finally:
        writer.kill()
        writer.wait()
    verify_path_graph(tmp_path / "state", read_committed_offset())
