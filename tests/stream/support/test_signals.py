"""A signal during a command deletes the partial output, which would outlive an erase."""

import signal
import subprocess
import sys
import threading

import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.store.backup import create_backup_in_subprocess
from tests.support.states import build_test_batch, open_test_pipeline, train_until_idle

# Sends the signal when the output is about to be synced, and again during the cleanup.
SIGNALLED_COMMAND = """
import shutil, signal, sys
from ripplewalk.engine.runtime import directories
from ripplewalk.stream.cli import main

number, rmtree = int(sys.argv.pop(1)), shutil.rmtree
signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

def signal_and_remove(*args, **options):
    if number != signal.SIGINT:
        signal.raise_signal(number)
    rmtree(*args, **options)

def send_signal(_):
    shutil.rmtree = signal_and_remove
    signal.raise_signal(number)

directories.fsync_path = send_signal
main()
"""


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")
    with open_test_pipeline(directory) as pipeline:
        pipeline.apply_batch(build_test_batch(("ann", "bob")))
        train_until_idle(pipeline)
    return directory


@pytest.mark.parametrize(
    ("command", "number"),
    [("rebuild", signal.SIGTERM), ("backup", signal.SIGHUP), ("export", signal.SIGINT)],
)
def test_a_signal_leaves_no_partial_directory(state_directory, tmp_path, command, number):
    arguments = [str(number), command, tmp_path / "output", "--state", state_directory]
    result = subprocess.run([sys.executable, "-c", SIGNALLED_COMMAND, *arguments], cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (128 + number, [])


def test_a_killed_scheduled_backup_leaves_no_partial_directory(
    state_directory, tmp_path, monkeypatch
):
    script = (
        "import os, pathlib, sys; from ripplewalk.engine.store import backup;"
        "backup.write_phase = lambda *_: os._exit(9);"
        "backup.create_backup(*map(pathlib.Path, sys.argv[1:]))"
    )
    popen = subprocess.Popen
    monkeypatch.setattr(
        subprocess,
        "Popen",
        lambda command, **options: popen([sys.executable, "-c", script, *command[-2:]], **options),
    )
    with pytest.raises(RipplewalkError, match="code 9"):
        create_backup_in_subprocess(state_directory, tmp_path / "output", threading.Event())
    assert not list(tmp_path.iterdir())
