"""Backups: a consistent copy of a state, verified by checksums as it is read."""

import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.directories import (
    delete_abandoned_directories,
    write_directory_atomically,
)
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.marker import is_backup, write_phase
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rewrite import generate_state_pairs, write_store


def create_backup(
    state_directory: Path, target: Path, report: Callable[[int], None] | None = None
) -> schema.Head:
    """Copy a state to `target`, concurrently with any writer. Return the copied state's head."""
    with StateReader.open_state(state_directory) as reader:
        reader.require_external_path(target)
        with write_directory_atomically(target, "backup", is_backup) as staging_directory:
            write_store(staging_directory, generate_state_pairs(reader), report)
            write_phase(staging_directory, "backup")
        return reader.head


def create_backup_in_subprocess(state_directory: Path, target: Path, stop: threading.Event) -> None:
    """Back up without competing for the daemon's GIL. The process is killed if `stop` is set."""
    command = [sys.executable, "-P", "-m", __name__, str(state_directory), str(target)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while True:
            try:
                message = process.communicate(timeout=0.2)[1].strip()
                break
            except subprocess.TimeoutExpired:
                if stop.is_set():
                    process.kill()
    if process.returncode:
        delete_abandoned_directories(target.resolve().parent)
        raise RipplewalkError(
            message or f"the backup process exited with code {process.returncode}"
        )


if __name__ == "__main__":
    try:
        create_backup(Path(sys.argv[1]), Path(sys.argv[2]))
    except RipplewalkError as error:
        sys.exit(str(error))
