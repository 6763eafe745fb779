"""The settings of the snapshots and backups that the daemon writes."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.runtime.directories import require_local_path
from ripplewalk.engine.settings import Duration, LocalDirectory, Section
from ripplewalk.engine.snapshot.format_names import Format


def parse_location(text: str | Path) -> Path | str:
    """Return an S3 URL as a string, or a local directory as a Path. Reject any other URL."""
    if not (match := re.match(r"s3://([^?]+)", str(text))):
        return require_local_path(Path(text), "a local directory or s3://BUCKET/PREFIX")
    # Reject credentials in the URL: unlike the environment, it appears in logs and in `ps`.
    if re.match(r"[^/]*[@:]", match[1]):
        raise UsageError(
            "an S3 URL must start with the bucket name. Set credentials in AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, and the server address in AWS_ENDPOINT_URL"
        )
    if {"", ".", ".."} & set(match[1].rstrip("/").split("/")):
        raise UsageError(f"{match[0]} has a path segment that is empty, . or ..")
    return str(text)


def _validate_location(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError("expected a directory or s3://BUCKET/PREFIX")
    try:
        return parse_location(value)
    except UsageError as error:
        raise ValueError(str(error)) from None  # pydantic then adds the setting's name


class SnapshotSettings(Section):
    folder: Annotated[Path | str, BeforeValidator(_validate_location)] = Path("snapshots")
    """The daemon's snapshot location: a directory or s3://BUCKET/PREFIX. Its `latest` entry points
    to the newest snapshot."""
    every: Duration | None = None
    """The interval between snapshots, such as 1h. A snapshot is skipped if nothing has changed."""
    keep: int = Field(3, ge=1)
    """The number of snapshots to retain, and the number of backups."""
    format: Format = "npy"
    """The format of the daemon's snapshots."""
    context: bool = False
    """Whether snapshots include the context vectors."""
    backups: LocalDirectory | None = None
    """The directory to which a state backup is written with each scheduled snapshot."""
