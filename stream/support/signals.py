"""Graceful shutdown on SIGTERM, SIGHUP or SIGINT."""

import signal
import sys
from collections.abc import Callable
from types import FrameType

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

type Handler = Callable[[int, FrameType | None], None]


class SignalExit(SystemExit):
    """Raised on the main thread by SIGTERM or SIGHUP. Its code is 128 plus the signal number."""

    last_code: int | None = None  # remains set if a ctypes callback discards the exception


def install_exit_handlers() -> None:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that `finally` blocks delete
    partial output. A command that creates a StopSignal replaces these handlers."""
    signal.signal(signal.SIGTERM, _raise_signal_exit)
    _set_hangup_handler(_raise_signal_exit)


def _raise_signal_exit(signal_number: int, frame: FrameType | None) -> None:
    StopSignal.is_requested = True
    # `timeout` and a closing terminal send their signal twice. The second must not abort cleanup.
    error = sys.exception()
    while error and not isinstance(error, SignalExit):
        error = error.__context__
    if error is None:
        SignalExit.last_code = 128 + signal_number
        raise SignalExit(SignalExit.last_code)


def _set_hangup_handler(handler: Handler) -> None:
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` sets SIG_IGN
        signal.signal(signal.SIGHUP, handler)


class StopSignal:
    """Truthy once shutdown is requested. A later SIGTERM or SIGINT terminates the process.

    Callers poll this flag, because a signal handler must not acquire a lock.
    """

    # This is a class attribute, because signals are process-wide and every wait loop polls it.
    is_requested = False

    def __init__(self) -> None:
        StopSignal.is_requested = False
        for signal_number in _SIGNALS:
            signal.signal(signal_number, self._request_stop)
        _set_hangup_handler(self._request_stop)

    def __bool__(self) -> bool:
        return StopSignal.is_requested

    def _request_stop(self, signal_number: int, frame: FrameType | None) -> None:
        StopSignal.is_requested = True
        for stop_signal in _SIGNALS:
            signal.signal(stop_signal, signal.SIG_DFL)
