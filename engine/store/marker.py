"""The marker file identifies a state directory and its format before RocksDB is opened."""

import re
from pathlib import Path
from typing import Literal

import msgspec

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.runtime.directories import LOCK_FILE, fsync_path, list_content_names

FORMAT_VERSION = 3
MARKER_FILE = "ripplewalk.json"
STAGING_DIRECTORY = (
    "staged"  # the subdirectory in which a store is written before it replaces the old one
)
SHARDS_DIRECTORY = "shards"  # the subdirectory with one store per shard, named by the shard index
_TEMPORARY_MARKER = "ripplewalk.json.new"
STORE_FILE = re.compile(
    r"SYNCED|CURRENT|IDENTITY|LOCK|LOG(\.old\.\d+)?|(MANIFEST|OPTIONS)-\d+"
    r"|\d+\.(sst|log)|rocksdict-config\.json"
)

# new       The state's creation has not finished.
# backup    The state is a backup that no writer has opened. A writer sets the phase to "live".
# deleting  A rewrite has finished the new store in STAGED, and is deleting the old store's files.
# moving    A rewrite is moving the files out of STAGED, so both directories contain store files.
Phase = Literal["new", "live", "backup", "deleting", "moving"]


class _Version(msgspec.Struct):
    format_version: int


class _Marker(_Version):
    phase: Phase


def create_corruption_error(directory: Path, cause: object) -> RipplewalkError:
    return RipplewalkError(
        f"the state in {directory} is damaged, and nothing was loaded: {cause}. "
        "Restore a backup, or move the directory elsewhere and ingest the edges again"
    )


def read_phase(directory: Path) -> Phase:
    """Return the phase, which is "new" for a missing or empty directory. Raise if the directory is
    not a state, or has a newer format."""
    if not directory.exists():
        return "new"
    if not directory.is_dir():
        raise UsageError(f"the state path {directory} is a file; expected a directory")
    file_names = list_content_names(directory) - {_TEMPORARY_MARKER}
    if not file_names:
        return "new"
    if MARKER_FILE not in file_names:
        if (shards_directory := directory.resolve().parent).name == SHARDS_DIRECTORY and (
            shards_directory.parent / MARKER_FILE
        ).exists():
            raise UsageError(
                f"{directory} is one shard of a state: pass --state {shards_directory.parent}"
            )
        if "SYNCED" in file_names:
            raise create_corruption_error(directory, f"{MARKER_FILE} is missing")
        raise UsageError(
            f"{directory} is not a ripplewalk state: it contains other files, such as "
            f"{min(file_names)!r}. Set --state to a new or empty directory, or to an existing state"
        )
    text = (directory / MARKER_FILE).read_bytes()
    try:
        version = msgspec.json.decode(text, type=_Version).format_version
        if version > FORMAT_VERSION:
            raise RipplewalkError(
                f"the state in {directory} has format {version}, newer than the format "
                f"{FORMAT_VERSION} that this release reads: upgrade ripplewalk"
            )
        return msgspec.json.decode(text, type=_Marker).phase
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise create_corruption_error(directory, f"{MARKER_FILE}: {error}") from error


def write_phase(directory: Path, phase: Phase) -> None:
    temporary_path = directory / _TEMPORARY_MARKER
    try:
        temporary_path.write_bytes(msgspec.json.encode(_Marker(FORMAT_VERSION, phase)) + b"\n")
        fsync_path(temporary_path)
        temporary_path.replace(directory / MARKER_FILE)
        fsync_path(directory)
    except OSError as error:
        raise RipplewalkError(f"cannot write to the state in {directory}: {error}") from error


def get_store_directories(directory: Path) -> list[Path]:
    """Return the directories that contain the store's files in the current phase."""
    staging_directory = directory / STAGING_DIRECTORY
    return {"deleting": [staging_directory], "moving": [staging_directory, directory]}.get(
        read_phase(directory), [directory]
    )


def list_shard_directories(directory: Path) -> list[Path]:
    """Return the entries of the state's SHARDS directory, or [] if it does not exist."""
    return (
        list((directory / SHARDS_DIRECTORY).iterdir())
        if (directory / SHARDS_DIRECTORY).exists()
        else []
    )


def is_backup(directory: Path) -> bool:
    """Return whether `directory` is a backup with no extra files that no writer has opened."""
    try:
        if read_phase(directory) != "backup":
            return False
        paths = [
            path for path in directory.iterdir() if path.name not in (MARKER_FILE, SHARDS_DIRECTORY)
        ]
        for shard_directory in list_shard_directories(directory):
            paths += (
                shard_directory.iterdir() if shard_directory.name.isdigit() else [shard_directory]
            )
        return all(path.name == LOCK_FILE or STORE_FILE.fullmatch(path.name) for path in paths)
    except RipplewalkError, NotADirectoryError:
        return False
