"""Identifies the installed build, to detect a mismatch between nodes."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from ripplewalk import engine, stream


def get_build_id() -> str:
    """Return the version and a source hash. The version alone is the same for all builds between
    two releases."""
    digest = hashlib.sha256()
    for package in (*engine.__path__, *stream.__path__):
        for path in sorted(Path(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{version('ripplewalk')} (source {digest.hexdigest()[:8]})"
