"""Writes the daemon's snapshots and backups in the background, on a schedule or on request."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.runtime.throttle import BACKGROUND_CPU_FRACTION, Throttle
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.rotation import (
    INTERVAL_PREFIX,
    LATEST,
    add_local_directory,
    add_upload,
    format_timestamp_name,
    get_age_seconds,
    list_intervals,
    require_space_id,
)
from ripplewalk.engine.snapshot.settings import SnapshotSettings
from ripplewalk.engine.snapshot.sources import capture_contents
from ripplewalk.engine.snapshot.writer import SnapshotContents, is_snapshot, write_snapshot
from ripplewalk.engine.store.backup import create_backup_in_subprocess
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.store.marker import MARKER_FILE, is_backup
from ripplewalk.engine.times import to_datetime

log = logging.getLogger(__name__)

_SHUTDOWN_MESSAGE = "the daemon is stopping"


class SnapshotScheduler:
    """`request_snapshot` is thread-safe. Only the pipeline's thread may call the other methods."""

    def __init__(self, store: Store, settings: SnapshotSettings) -> None:
        self._store, self._settings = store, settings
        if settings.backups and not settings.every:
            raise UsageError("snapshots.backups requires snapshots.every to be set")
        directory = settings.folder
        self._directory = S3Path(directory) if isinstance(directory, str) else directory
        if (
            isinstance(directory, Path)
            and settings.backups
            and settings.backups.resolve() == directory.resolve()
        ):
            raise UsageError("snapshots.backups and snapshots.folder must be different directories")
        self.written_count = self.failure_count = 0
        self.last_written_at = 0.0
        self._lock = threading.Lock()
        self._requested: Future[Path | S3Path] | None = None
        self._closing = threading.Event()
        self._worker = ThreadPoolExecutor(1, "snapshot")
        self._job: Future[None] | None = None
        self._written_version: tuple[object, ...] | None = None
        # Name of the oldest snapshot and backup that `keep` retains. The first scheduled job after
        # startup is never skipped, so it initializes `_oldest_names`.
        self._oldest_names: dict[str, str] = {}  # keyed by "snapshot" or "backup"
        self._checked_intervals: set[str] = set()
        # Count the interval from the last snapshot, or from the state's creation if there is none,
        # so that a daemon that restarts more often than the interval still writes snapshots.
        self._next_run_time = float("inf")
        if settings.every:
            age = get_age_seconds(self._directory / LATEST) or get_age_seconds(
                store.directory / MARKER_FILE
            )
            self._next_run_time = time.monotonic() + settings.every - age

    def request_snapshot(self) -> Future[Path | S3Path]:
        """Request a snapshot that starts after this call. Concurrent callers share one future."""
        with self._lock:
            if self._requested is None:
                self._requested = Future()
                # Prevent cancellation of the shared future.
                self._requested.set_running_or_notify_cancel()
                if self._closing.is_set():
                    self._requested.set_exception(RipplewalkError(_SHUTDOWN_MESSAGE))
            return self._requested

    def start_snapshot_if_due(self) -> None:
        """Start a snapshot if one is due or requested and none is in progress."""
        if self._job:
            if not self._job.done():
                return
            self._job.result()
            self._job = None
        engine, is_scheduled = self._store.engine, False
        if self._settings.every and time.monotonic() >= self._next_run_time:
            self._next_run_time = time.monotonic() + self._settings.every
            self._commit_state()
            # A backup reads the store, so a new checkpoint also counts as a change.
            head = self._store.head
            version = (head.log_stop, self._settings.backups and head.checkpoint.number)
            is_scheduled = version != self._written_version or self._retains_erased_data()
            self._written_version = None if engine.pending_count else version
        if not is_scheduled and not self._requested:
            return
        # Commit before taking the request: if this raises, `close` can still fail the request.
        self._commit_state()
        with self._lock:
            future, self._requested = self._requested or Future(), None
        try:
            with ExitStack() as pin:
                pin.enter_context(engine.pin_rows())
                contents = capture_contents(self._store)
                # Generate the name on this thread, so all erases before its time are committed.
                name = format_timestamp_name(datetime.now(UTC))
                self._job = self._worker.submit(
                    self._run_job, name, contents, pin.pop_all(), future, is_scheduled
                )
        except Exception as error:
            self._record_failure("snapshot", error)
            future.set_exception(RipplewalkError(f"cannot start a snapshot: {error!r}"))

    def require_single_space(self) -> None:
        """Raise UsageError if `snapshots.folder` has a replay snapshot of another space_id."""
        for name in sorted(list_intervals(self._directory) - self._checked_intervals):
            require_space_id(self._directory / name, self._store.origin.space_id)
            self._checked_intervals.add(name)

    def write_interval_snapshot(self, until: float) -> None:
        """Write a replay's snapshot for the event time `until`, and block until it is complete.
        Its name exempts it from rotation, because a point-in-time join needs every interval."""
        self.require_single_space()  # another replay may have started since the last call
        self._commit_state()
        contents = replace(capture_contents(self._store), is_live=False)
        name = INTERVAL_PREFIX + format_timestamp_name(to_datetime(until))
        # Run on the worker thread, so that two snapshots never update `latest` concurrently.
        self._worker.submit(self._add_snapshot, name, contents, lambda *_: None).result()

    def close(self) -> None:
        """Abort the snapshot in progress. Existing snapshots and `latest` are unchanged."""
        with self._lock:
            self._closing.set()
            if self._requested and not self._requested.done():
                self._requested.set_exception(RipplewalkError(_SHUTDOWN_MESSAGE))
        self._worker.shutdown()

    def _retains_erased_data(self) -> bool:
        """Return whether a snapshot or backup that `keep` retains predates the last erase."""
        erase_name = format_timestamp_name(to_datetime(self._store.head.erased_at))
        return any(name <= erase_name for name in self._oldest_names.values())

    def _commit_state(self) -> None:
        """Persist the positions and coordinates, so that a restart matches the snapshot."""
        self._store.commit_changes()
        self._store.store_coordinates()

    def _run_job(
        self,
        name: str,
        contents: SnapshotContents,
        pin: ExitStack,
        future: Future[Path | S3Path],
        with_backup: bool,
    ) -> None:
        settings, throttle, engine = (
            self._settings,
            Throttle(BACKGROUND_CPU_FRACTION),
            self._store.engine,
        )

        def throttle_or_abort_job(*_: object) -> None:
            if self._closing.wait(throttle.compute_sleep_seconds() * engine.is_learning):
                raise RipplewalkError(_SHUTDOWN_MESSAGE)

        try:
            with pin:
                path, oldest_name = self._add_snapshot(name, contents, throttle_or_abort_job)
        except Exception as error:
            self._record_failure("snapshot", error)
            future.set_exception(error)
        else:
            self._oldest_names["snapshot"] = oldest_name
            future.set_result(path)
        if with_backup and settings.backups:
            try:
                write = partial(
                    create_backup_in_subprocess, self._store.directory, stop=self._closing
                )
                _, oldest_name = add_local_directory(
                    settings.backups, name, write, is_backup, settings.keep
                )
                self._oldest_names["backup"] = oldest_name
            except (RipplewalkError, OSError) as error:
                self._record_failure("backup", error)

    def _record_failure(self, job_type: str, error: Exception) -> None:
        """Log and count a failure. The state is intact, so retry at the next interval."""
        if not self._closing.is_set():
            log.error("%s failed: %s", job_type, error)
            self._written_version = None
            self.failure_count += 1

    def _add_snapshot(
        self, name: str, contents: SnapshotContents, pause: Callable[..., None]
    ) -> tuple[Path | S3Path, str]:
        settings, directory = self._settings, self._directory

        def write_contents(target: Path) -> None:
            write_snapshot(target, contents, settings.format, settings.context, pause)

        result = (
            add_local_directory(directory, name, write_contents, is_snapshot, settings.keep)
            if isinstance(directory, Path)
            else add_upload(directory, name, write_contents, pause, settings.keep)
        )
        self.written_count += 1
        self.last_written_at = time.time()
        return result
