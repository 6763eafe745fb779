"""Creates, replaces and deletes directories atomically, even if the process is killed."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError, UsageError

LOCK_FILE = ".ripplewalk-lock"
_PARTIAL_PREFIX = ".ripplewalk-partial-"
_PREVIOUS_SUFFIX = ".ripplewalk-previous"  # the suffix of a directory while it is being replaced
_URL_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*:")


def require_local_path(directory: Path, allowed: str = "a local directory") -> Path:
    """Reject a URL. As a path, s3://bucket/x would name a local directory called `s3:`."""
    if directory.parts and _URL_SCHEME.fullmatch(scheme := directory.parts[0]):
        raise UsageError(
            f"{scheme}// begins a URL, but the path must be {allowed}. Specify a directory, "
            "and copy it to remote storage with another tool"
        )
    return directory


def fsync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def hold_flock(path: Path, flags: int, operation: int) -> Iterator[None]:
    """Open `path` with `flags` and apply `flock`. On NFS, LOCK_EX on a file needs O_RDWR."""
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path, create: bool = True) -> Iterator[None]:
    """Lock a directory and its LOCK_FILE exclusively, or raise BlockingIOError.

    NFS shares only the locks of regular files between hosts. LOCK_FILE is never unlinked on
    release, because two processes could then lock different inodes. With `create=False`, a
    directory without LOCK_FILE is not modified, and is locked on this host only.
    """
    operation = fcntl.LOCK_EX | fcntl.LOCK_NB
    with ExitStack() as stack:
        stack.enter_context(hold_flock(directory, os.O_RDONLY | os.O_DIRECTORY, operation))
        if create or (directory / LOCK_FILE).exists():
            stack.enter_context(
                hold_flock(directory / LOCK_FILE, os.O_RDWR | os.O_CREAT, operation)
            )
        yield


def list_content_names(directory: Path) -> set[str]:
    """Return the names in `directory`, except LOCK_FILE and the file system's `lost+found`."""
    return {path.name for path in directory.iterdir()} - {LOCK_FILE, "lost+found"}


def delete_directory(directory: Path) -> None:
    """Rename `directory` and then delete it, so a killed process leaves no partial directory."""
    shutil.rmtree(directory.rename(_generate_partial_path(directory.parent)), ignore_errors=True)


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory that is deleted on exit. If the process is killed, the next call
    deletes the directory."""
    delete_abandoned_directories(parent)
    container = _generate_partial_path(parent)
    try:
        container.mkdir(0o700)
        with lock_directory(container):
            # Use a subdirectory, so a killed process's files are not read as a snapshot or state.
            (container / "new").mkdir()
            yield container / "new"
    finally:
        try:
            shutil.rmtree(container, ignore_errors=True)
        finally:  # a signal may have interrupted `rmtree`, or the caller's `delete_directory`
            delete_abandoned_directories(parent)


@contextmanager
def write_directory_atomically(
    target: Path, description: str, is_replaceable: Callable[[Path], bool]
) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `target` if the block raises no error.

    `target` must be missing, empty, or a directory that `is_replaceable` accepts.
    """
    try:
        target = require_local_path(target).resolve()
        _restore_previous_directory(target)
        _check_target(target, description, is_replaceable)
        target.parent.mkdir(parents=True, exist_ok=True)
        with create_scratch_directory(target.parent) as staging:
            yield staging
            for path in (*staging.rglob("*"), staging):
                fsync_path(path)
            _check_target(target, description, is_replaceable)
            _replace_directory(staging, target)
    except OSError as error:
        raise RipplewalkError(f"cannot write the {description} {target}: {error}") from error


def _replace_directory(staging: Path, target: Path) -> None:
    """Rename `staging` to `target`. A rename cannot replace a non-empty directory, so the old one
    is renamed first. It stays complete and visible until the end, in case the process is killed."""
    if not target.exists():
        staging.rename(target)
        fsync_path(target.parent)
        return
    previous = _get_previous_path(target)
    shutil.copymode(target, staging)
    try:
        # The lock excludes a state's writer and a local `_restore_previous_directory` call. A call
        # on another host can only fail the second rename, leaving the old directory at `target`.
        with lock_directory(target, create=False):
            if previous.exists():
                delete_directory(previous)
            target.rename(previous)
            staging.rename(target)
            try:
                fsync_path(target.parent)
            finally:
                with suppress(OSError):  # the replacement succeeded; the next writer retries this
                    delete_directory(previous)
    finally:
        _restore_previous_directory(target)


def _restore_previous_directory(target: Path) -> None:
    """Roll back an interrupted replacement of `target`. A completed replacement is unaffected."""
    with suppress(OSError), lock_directory(previous := _get_previous_path(target), create=False):
        previous.rename(target)


def _get_previous_path(target: Path) -> Path:
    return target.parent / f"{target.name}{_PREVIOUS_SUFFIX}"


def _check_target(target: Path, description: str, is_replaceable: Callable[[Path], bool]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise UsageError(f"output path {target} is a file, but a {description} must be a directory")
    if any(path.name != LOCK_FILE for path in target.iterdir()) and not is_replaceable(target):
        raise UsageError(
            f"{target} holds files that a new {description} may not replace: "
            "specify a new or empty directory"
        )
    if os.path.ismount(target) or target == Path.cwd():
        raise UsageError(
            f"a {description} is written by an atomic rename, which cannot replace a mount "
            f"point or the current directory: specify a directory inside {target}"
        )


def _generate_partial_path(parent: Path) -> Path:
    return parent / f"{_PARTIAL_PREFIX}{uuid.uuid4().hex}"


def delete_abandoned_directories(parent: Path) -> None:
    """Delete the directories of killed writers. Locked or empty directories may be in use."""
    for directory in parent.glob(f"{_PARTIAL_PREFIX}*"):
        with suppress(OSError):
            if list_content_names(directory):
                with lock_directory(directory, create=False):
                    pass  # NFS cannot remove a directory while its lock file is open
                shutil.rmtree(directory)
