"""Limits a background thread to a fraction of a core."""

import time

BACKGROUND_CPU_FRACTION = 0.25  # the CPU fraction for publishing vectors during training


class Throttle:
    """Measures the CPU time of the calling thread, so create and use it on one thread."""

    def __init__(self, cpu_fraction: float) -> None:
        self._pause_ratio = 1 / cpu_fraction - 1
        self._cpu_time = time.thread_time()

    def compute_sleep_seconds(self) -> float:
        """Return how many seconds to sleep, given the CPU time used since the last call."""
        previous_cpu_time, self._cpu_time = self._cpu_time, time.thread_time()
        return (self._cpu_time - previous_cpu_time) * self._pause_ratio
