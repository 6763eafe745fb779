"""Unix timestamps: unit detection by magnitude, and conversion to dates."""

import time
from datetime import UTC, datetime, timedelta

import numpy as np

_MAX_CLOCK_SKEW_SECONDS = 300

PLAUSIBLE_SECONDS = (3e8, 4.2e9)  # the range of Unix times from 1979 to 2103
_DATE_SECONDS = (-62135596800, 253402300799)  # the range of Unix times from year 1 to year 9999


def to_seconds(times: np.ndarray) -> np.ndarray:
    """Return a float64 copy with milliseconds, microseconds and nanoseconds converted to seconds.

    A value is converted if that puts it between 1979 and 2103, which at most one unit does.
    Every other value, NaN included, is unchanged, so a second call changes nothing.
    """
    seconds = np.array(times, np.float64)
    min_seconds, max_seconds = PLAUSIBLE_SECONDS
    if np.count_nonzero(seconds > max_seconds):
        for per_second in (1e3, 1e6, 1e9):
            scaled = seconds / per_second
            np.copyto(seconds, scaled, where=(scaled >= min_seconds) & (scaled <= max_seconds))
    return seconds


def get_latest_time(times: np.ndarray, previous: float | None) -> float | None:
    """Return the maximum of `times` and `previous`, ignoring NaN, or None if there is no value."""
    max_time = float(np.fmax.reduce(times, initial=np.nan if previous is None else previous))
    return None if np.isnan(max_time) else max_time


def to_datetime(seconds: float) -> datetime:
    """Convert Unix `seconds` to a datetime, rounding up to a microsecond to preserve upper bounds.
    The year is clamped to the range 1 to 9999."""
    seconds = min(max(float(seconds), _DATE_SECONDS[0]), _DATE_SECONDS[1])
    result = datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
    return result + timedelta(microseconds=result.timestamp() < seconds)


def format_time(seconds: float) -> str:
    return to_datetime(seconds).isoformat()


def get_max_valid_time() -> float:
    """Return the Unix time above which an event time counts as being in the future."""
    return time.time() + _MAX_CLOCK_SKEW_SECONDS
