"""Tests of cross-host locking. On NFS, `flock` on a directory excludes only local processes."""

import fcntl
import os
import resource
import stat
from contextlib import closing
from pathlib import Path

import pytest

from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.runtime.directories import write_directory_atomically
from ripplewalk.engine.store.marker import read_phase
from ripplewalk.engine.store.opening import StateLockedError, lock_state
from ripplewalk.engine.store.shards import get_shard_directory, hold_reader_lock, is_being_opened
from ripplewalk.engine.store.stored_shard import ShardStore
from tests.support.states import open_test_pipeline


@pytest.fixture(autouse=True)
def simulate_nfs(monkeypatch):
    """Make each `flock` call behave as if it came from a different NFS client."""
    local_flock = fcntl.flock

    def flock(descriptor, operation):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            return
        if operation & fcntl.LOCK_EX:
            assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        local_flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)


def test_second_writer_is_rejected(tmp_path):
    with lock_state(tmp_path), pytest.raises(StateLockedError), lock_state(tmp_path):
        pass
    with lock_state(tmp_path):
        assert read_phase(tmp_path) == "new"


def test_shard_and_reader_locks_are_visible_across_hosts(tmp_path):
    with closing(open_test_pipeline(tmp_path, cluster={"shards": 2})):
        with pytest.raises(StateLockedError):
            ShardStore(Shard())._lock_directory(get_shard_directory(tmp_path, 0))
        with hold_reader_lock(tmp_path):
            assert is_being_opened(tmp_path)
        assert not is_being_opened(tmp_path)


def test_a_concurrent_writer_keeps_its_partial_directory(tmp_path):
    with write_directory_atomically(tmp_path / "first", "backup", lambda _: True) as staging:
        (staging / "data").touch()
        with write_directory_atomically(tmp_path / "second", "backup", lambda _: True):
            pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "first", "second"]


@pytest.mark.parametrize(("file_count", "is_raised"), [(0, False), (600, True)])
def test_only_a_store_of_many_files_raises_the_open_file_limit(tmp_path, file_count, is_raised):
    open_test_pipeline(tmp_path).close()
    for index in range(file_count):
        (tmp_path / f"file-{index}").touch()
    soft_limit = 1024 + 2 * len(list(Path("/dev/fd").iterdir()))
    original_limits = _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    try:
        open_test_pipeline(tmp_path).close()
        assert (resource.getrlimit(resource.RLIMIT_NOFILE)[0] > soft_limit) == is_raised
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, original_limits)
