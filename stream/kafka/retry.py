"""Retry Kafka operations after transient failures."""

import logging
import threading
from collections.abc import Callable

from kafka.errors import KafkaError

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.kafka.clients import describe_error

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_CLOSE_SECONDS = 3.0


def call_with_retries[T](
    operation: Callable[[], T], stop: threading.Event, on_error: Callable[[Exception], None]
) -> T | None:
    """Call `operation` until it succeeds, or return None if it fails after `stop` is set.
    `on_error` receives each error, and may raise it to abort."""
    while True:
        try:
            return operation()
        except (KafkaError, RipplewalkError) as error:
            on_error(error)
        if stop.wait(_RETRY_SECONDS):
            return None


class RetryingWorker:
    """A thread that calls `operation` until `closing` is set. A UsageError or an unexpected
    exception terminates it."""

    def __init__(self, name: str, operation: Callable[[], None]) -> None:
        self.closing = threading.Event()
        self.error_message: str | None = None
        self._name, self._operation = name, operation
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def start_thread(self) -> None:
        self._thread.start()

    def report_error(self, cause: str | None) -> None:
        """Set or clear the error message. A message is logged only when it changes."""
        message = cause and f"{self._name}: {cause}"
        if message and message != self.error_message:
            log.warning("%s", message)
        self.error_message = message

    def raise_if_failed(self) -> None:
        """Raise the exception that terminated the thread, if any."""
        if self._error:
            raise self._error

    def close(self) -> None:
        self.closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run_loop(self) -> None:
        try:
            while not self.closing.is_set():
                call_with_retries(self._operation, self.closing, self._handle_error)
        except Exception as error:
            self._error = error

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, UsageError):
            raise error
        self.report_error(describe_error(error))
