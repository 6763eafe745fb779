"""Logging and progress on stderr: a progress bar on a TTY, otherwise periodic log lines."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 10

# Progress callback. Takes the completed amount, and the total or None if it is unknown.
ProgressCallback = Callable[[float, float | None], None]


def escape_control_characters(text: str) -> str:
    """Escape the control characters in untrusted `text`, to prevent terminal escape injection."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "1 edge" and "1,000 edges". `plural` overrides "-s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_validation_message(message: str) -> str:
    """Shorten a pydantic error `message`, so that it can follow the name of its field."""
    return message.removeprefix("Value error, ").replace("Input should", "should")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            record.msg, record.args = escape_control_characters(record.getMessage()), None
            # Resolve sys.stderr on each call: a progress bar replaces it to print logs above it.
            sys.stderr.write(self.format(record) + "\n")
        except Exception:
            self.handleError(record)


def start_logging() -> None:
    logging.basicConfig(
        level=logging.WARNING,
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%Y-%m-%dT%H:%M:%S%z",
        handlers=[_StderrHandler()],
    )
    set_log_level("info")


def set_log_level(level: str) -> None:
    """Set the level of the ripplewalk logger only: at DEBUG, the Kafka client logs credentials."""
    logging.getLogger("ripplewalk").setLevel(level.upper())


def show_progress(task: str, unit: str) -> AbstractContextManager[ProgressCallback]:
    """Display the progress of `task`. Yields a callback that is cheap enough to call often."""
    return (_show_progress_bar if sys.stderr.isatty() else _log_progress)(task, unit)


def _format_progress(done: float, total: float | None, unit: str) -> str:
    return f"{done:,.0f} of {total:,.0f} {unit}" if total else f"{done:,.0f} {unit}"


@contextmanager
def _log_progress(task: str, unit: str) -> Iterator[ProgressCallback]:
    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

    def report_progress(done: float, total: float | None) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            log.info("%s: %s", task, _format_progress(done, total, unit))

    yield report_progress
    log.debug("%s: done", task)  # benchmarks/store.py detects the end of a phase from this line


@contextmanager
def _show_progress_bar(task: str, unit: str) -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[amount]}"),
        TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bars:
        bar = bars.add_task(escape_control_characters(task), total=None, amount="")
        yield lambda done, total: bars.update(
            bar, completed=done, total=total, amount=_format_progress(done, total, unit)
        )
