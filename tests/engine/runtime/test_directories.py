import subprocess
import sys
from pathlib import Path

import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.runtime.directories import write_directory_atomically
from ripplewalk.stream.config.loader import load_settings

KILLED_WRITER_SCRIPT = """
import os, pathlib, sys
from ripplewalk.engine.runtime.directories import write_directory_atomically

rename = pathlib.Path.rename
pathlib.Path.rename = lambda a, b: os._exit(9) if a.name == sys.argv[2] else rename(a, b)
with write_directory_atomically(pathlib.Path(sys.argv[1]), "backup", lambda _: True) as path:
    (path / "data").write_text("new")
"""


def write_backup(target, text):
    with write_directory_atomically(target, "backup", lambda _: True) as directory:
        (directory / "data").write_text(text)


def read_backups(parent):
    return {path.parent.name: path.read_text() for path in parent.glob("[!.]*/data")}


@pytest.mark.parametrize("failing", ["out", "new"])
def test_failed_rename_preserves_old_directory(tmp_path, monkeypatch, failing):
    write_backup(tmp_path / "out", "old")
    rename = Path.rename
    monkeypatch.setattr(
        Path, "rename", lambda a, b: rename(a, b / "x/y" if a.name == failing else b)
    )
    with pytest.raises(RipplewalkError, match="cannot write the backup"):
        write_backup(tmp_path / "out", "new")
    assert read_backups(tmp_path) == {"out": "old"}


@pytest.mark.parametrize(
    ("before_renaming", "expected_text"), [("new", "old"), ("out.ripplewalk-previous", "new")]
)
def test_kill_between_renames_loses_no_data(tmp_path, before_renaming, expected_text):
    write_backup(out := tmp_path / "out", "old")
    assert (
        subprocess.run(
            [sys.executable, "-c", KILLED_WRITER_SCRIPT, out, before_renaming]
        ).returncode
        == 9
    )
    write_backup(tmp_path / "other", "other")  # deletes the killed writer's temporary directory
    assert read_backups(tmp_path)["out.ripplewalk-previous"] == "old"
    with pytest.raises(TypeError):
        write_backup(out, None)
    assert read_backups(tmp_path)["out"] == expected_text
    write_backup(out, "newest")
    assert read_backups(tmp_path) == {"other": "other", "out": "newest"}


@pytest.mark.parametrize("url", ["demo://bucket/x", "s3://", "file:///x", "zip::gs://b"])
def test_url_is_rejected_as_directory_path(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="begins a URL"):
        write_backup(Path(url), "data")
    with pytest.raises(UsageError, match=r"state: .* begins a URL"):
        load_settings(state=Path(url))
    for key in ("state", "snapshots.folder", "snapshots.backups"):
        with pytest.raises(UsageError, match=f"{key}: .* begins a URL"):
            load_settings(assignments=[f"{key}={url}"])
    assert not list(tmp_path.iterdir())
    write_backup(Path("at-12:30/x"), "a colon alone is no URL")
