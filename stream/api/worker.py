"""Runs an Embedder's operations in order on one thread.

Python raises KeyboardInterrupt only in the main thread, so Ctrl-C cannot leave a batch or a
training round partly applied, and no signal handler is needed.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from tqdm import tqdm

from ripplewalk.engine.errors import UsageError

_POLL_SECONDS = 0.2
_BAR_DELAY_SECONDS = 1.0  # a shorter operation shows no progress bar


@dataclass
class Task:
    """The state that an operation shares with the thread that waits for it."""

    label: str
    unit: str
    completed_count: float = 0
    total_count: float | None = None
    is_stop_requested: bool = False

    def report_progress(self, done: float, total: float | None) -> None:
        self.completed_count, self.total_count = done, total


class _ProgressBar(tqdm):
    # By default, tqdm starts a monitor thread, and its lock fixes multiprocessing's start method.
    monitor_interval, _lock = 0, threading.RLock()


class SerialExecutor:
    def __init__(self) -> None:
        self._executor, self._process_id = ThreadPoolExecutor(1, "embedder"), os.getpid()

    def run_task[Result](
        self, operation: Callable[[Task], Result], label: str = "working", unit: str = ""
    ) -> Result:
        """Return the result of `operation`. If the wait is interrupted, request a stop and raise
        at once. The next operation starts when this one has returned."""
        if os.getpid() != self._process_id:
            raise UsageError("an Embedder cannot be used after a fork: open one in this process")
        task = Task(label, unit)
        if not threading.main_thread().is_alive():  # at exit, executors accept no more work
            self._executor.shutdown()
            return operation(task)
        try:
            future = self._executor.submit(operation, task)
            if not wait([future], _BAR_DELAY_SECONDS).done and _is_interactive():
                _show_progress(task, future)
            return future.result()
        finally:
            task.is_stop_requested = True

    def submit_cleanup(self, cleanup: Callable[[], None]) -> None:
        """Run `cleanup` after any interrupted operation, without waiting for it."""
        self._executor.submit(cleanup)

    def close(self) -> None:
        self._executor.shutdown(wait=False)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def _show_progress(task: Task, future: Future) -> None:
    with _ProgressBar(desc=task.label, unit=task.unit, unit_scale=True, miniters=0) as bar:
        while not future.done():
            wait([future], _POLL_SECONDS)
            bar.total = task.total_count
            bar.update(task.completed_count - bar.n)
