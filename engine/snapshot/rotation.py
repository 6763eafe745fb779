"""Rotation of snapshots and backups: each is named by its timestamp, `latest` points to the
newest, and the oldest are deleted."""

import json
import logging
import re
import time
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.runtime.directories import delete_directory, fsync_path
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.writer import MANIFEST, parse_manifest_files

log = logging.getLogger(__name__)

LATEST = "latest"
INTERVAL_PREFIX = "until-"
_TIMESTAMP_NAME = re.compile(r"\d{8}T\d{6}\.\d{3}Z")

WriteCallback = Callable[[Path], None]


def format_timestamp_name(timestamp: datetime) -> str:
    return re.sub("[-:]", "", timestamp.replace(tzinfo=None).isoformat("T", "milliseconds")) + "Z"


def add_local_directory(
    parent: Path, name: str, write: WriteCallback, is_managed: Callable[[Path], bool], keep: int
) -> tuple[Path, str]:
    """Write `parent / name` and rotate. Only directories that match `is_managed` are deleted.
    Return the new path and the oldest name that `keep` retains."""
    latest, new_link = parent / LATEST, parent / f".{LATEST}.new"
    if latest.exists() and not latest.is_symlink():
        raise RipplewalkError(f"{latest} exists and is not a symbolic link; move or delete it")
    write(parent / name)
    try:
        new_link.unlink(missing_ok=True)
        new_link.symlink_to(name)
        new_link.replace(latest)
        fsync_path(parent)
        candidates = (path for path in parent.iterdir() if _is_rotation_candidate(name, path.name))
        newest_first = sorted(filter(is_managed, candidates), reverse=True)
        for expired_path in newest_first[keep - 1 :]:
            delete_directory(expired_path)
    except OSError as error:
        raise RipplewalkError(f"cannot update {parent}: {error}") from error
    log.info("wrote %s", parent / name)
    oldest_name = min([name, *(path.name for path in newest_first[: keep - 1])])
    return (parent / name).absolute(), oldest_name


def add_upload(
    parent: S3Path, name: str, write: WriteCallback, pause: Callable[[], None], keep: int
) -> tuple[S3Path, str]:
    """Upload `parent / name` and rotate. Return the same values as `add_local_directory`."""
    with (parent / name).stage_upload(pause, exclusive=True) as target:
        write(target)
    parent.set_latest_pointer(LATEST, name)
    oldest_name = parent.prune_snapshots(partial(_is_rotation_candidate, name), keep - 1, name)
    log.info("wrote %s", parent / name)
    return parent / name, oldest_name


def list_intervals(parent: Path | S3Path) -> set[str]:
    """Return the names of the replay snapshots in `parent`."""
    if isinstance(parent, Path):
        return {path.name for path in parent.glob(f"{INTERVAL_PREFIX}*/")}
    return {name for name in parent.list_directories() if name.startswith(INTERVAL_PREFIX)}


def require_space_id(path: Path | S3Path, space_id: str) -> None:
    """Raise UsageError if `path` is a snapshot whose manifest has a different `space_id`."""
    try:
        manifest = (
            (path / MANIFEST).read_bytes() if isinstance(path, Path) else path.read_manifest()
        )
    except FileNotFoundError:
        return
    except OSError as error:
        raise RipplewalkError(f"cannot read {path}: {error}") from error
    if (
        parse_manifest_files(manifest)
        and (stored_id := json.loads(manifest).get("space_id")) != space_id
    ):
        raise UsageError(
            f"{path} has space_id {stored_id}, but this state has space_id {space_id}, so their "
            "vectors cannot be joined. Set another snapshots.folder, delete the "
            f"{INTERVAL_PREFIX}* snapshots, or resume with the --state that wrote them"
        )


def get_age_seconds(path: Path | S3Path) -> float:
    """Return the seconds since `path` was last modified, or 0 if that is unknown."""
    if isinstance(path, S3Path):
        return path.get_age_seconds()
    try:
        return max(time.time() - path.lstat().st_mtime, 0.0)
    except OSError:
        return 0.0


def _is_rotation_candidate(new_name: str, old_name: str) -> bool:
    """Return whether the names are of distinct snapshots that both count towards `keep`."""
    return new_name != old_name and bool(
        _TIMESTAMP_NAME.fullmatch(new_name) and _TIMESTAMP_NAME.fullmatch(old_name)
    )
