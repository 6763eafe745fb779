"""Locates and validates the shards' stores, and reads them as one. A missing or mismatched store
raises an error, and is never treated as empty."""

import fcntl
import heapq
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.directories import hold_flock, list_content_names
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.marker import MARKER_FILE, SHARDS_DIRECTORY
from ripplewalk.engine.store.rocks import Pair, RocksStore

_RESTORE_ADVICE = "Restore the matching shard directory, or restore the whole state from one backup"


class InvalidShardError(RipplewalkError):
    """A shard's store is missing, or does not match the coordinator's."""


def get_shard_directory(state_directory: Path, shard: int) -> Path:
    return state_directory / SHARDS_DIRECTORY / str(shard)


def generate_token() -> int:
    """Return a random checkpoint id, which is unique even across copies of the state."""
    return secrets.randbits(63)


def check_stamp(rocks: RocksStore, shard: int, space_id: str, head: schema.Head) -> schema.Stamp:
    """Return the shard's stamp. Raise unless its store and the log are consistent with `head`."""
    stamps = [
        schema.unpack(value, type=schema.Stamp) for _, value in rocks.scan_prefix(schema.STAMP)
    ]
    if not stamps:
        cause = "is not a shard store"
    elif (stamp := stamps[0]).space_id != space_id:
        cause = f"belongs to another state: space id is {stamp.space_id}, expected {space_id}"
    elif stamp.shard != shard:
        cause = f"contains shard {stamp.shard}"
    elif stamp.log_stop > head.log_stop:
        cause = "is newer than the rest of the state"
    elif head.checkpoint.token in stamp.tokens:
        return stamp
    elif stamp.log_stop < head.checkpoint.log_start:
        cause = "is older than the rest of the state"
    else:
        cause = "is from a different checkpoint, or from a copy of the state"
    raise InvalidShardError(
        f"shard {shard} is invalid: {rocks.directory} {cause}. {_RESTORE_ADVICE}"
    )


@contextmanager
def open_shard_unchecked(state_directory: Path, shard: int) -> Iterator[RocksStore]:
    """Open a shard's store read-only. The caller must validate it with `check_stamp`."""
    directory = get_shard_directory(state_directory, shard)
    try:
        exists = directory.is_dir() and bool(list_content_names(directory))
    except OSError as error:
        raise RipplewalkError(f"cannot read shard {shard} in {directory}: {error}") from error
    if not exists:
        raise InvalidShardError(
            f"shard {shard} is invalid: {directory} is missing or empty. Every node must mount the "
            f"state at {state_directory}. If the shard is lost, restore the whole state "
            "from a backup"
        )
    with RocksStore.open_for_reading(directory, has_marker=False) as rocks:
        yield rocks


@contextmanager
def open_shard(
    state_directory: Path, shard: int, space_id: str, head: schema.Head
) -> Iterator[RocksStore]:
    """Open a shard's store read-only, and validate its stamp."""
    with open_shard_unchecked(state_directory, shard) as rocks:
        check_stamp(rocks, shard, space_id, head)
        yield rocks


@contextmanager
def hold_reader_lock(state_directory: Path) -> Iterator[None]:
    """Take an advisory lock that delays the writer's next checkpoint. Failure is ignored."""
    with ExitStack() as stack:
        with suppress(OSError):
            # MARKER is a regular file, so NFS shares its lock, and the reader creates nothing.
            stack.enter_context(
                hold_flock(state_directory / MARKER_FILE, os.O_RDONLY, fcntl.LOCK_SH)
            )
        yield


def is_being_opened(state_directory: Path) -> bool:
    try:
        with hold_flock(state_directory / MARKER_FILE, os.O_RDWR, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError)


class MergedStores:
    """Scans several stores in key order. A key is yielded once per store that contains it."""

    def __init__(self, stores: Sequence[RocksStore]) -> None:
        self._stores = stores

    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[Pair]:
        assert self._stores, "the state was opened without its shards"
        return heapq.merge(*(rocks.scan_prefix(prefix, start) for rocks in self._stores))
