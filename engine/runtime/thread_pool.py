"""Runs kernels on the calling thread and on a pool of worker threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from ripplewalk.engine.runtime.cgroups import read_cpu_limits

Job = Callable[[int], Any]  # receives the index of the thread that runs it


def count_usable_cores() -> int:
    """Count the cores in this process's affinity mask, capped by its cgroup CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min([cores or 1, *read_cpu_limits()]))


class ThreadPool:
    def __init__(self, threads: int | None) -> None:
        self.thread_count = threads or count_usable_cores()
        self._pool = ThreadPoolExecutor(max(self.thread_count - 1, 1), "train")

    def split_items(self, items: np.ndarray, min_per_job: int) -> list[np.ndarray]:
        """Split `items` into at most one chunk per thread."""
        return np.array_split(items, min(len(items) // min_per_job, self.thread_count) or 1)

    def run_jobs(self, jobs: Sequence[Job], single_threaded: bool = False) -> list[Any]:
        """Run all jobs, and return their results. Any idle thread takes the next job, so a thread
        that the OS has descheduled does not delay the remaining jobs."""
        pending_jobs, results = enumerate(jobs), [None] * len(jobs)

        def run_pending_jobs(thread: int) -> None:
            for job_index, job in pending_jobs:
                results[job_index] = job(thread)

        thread_count = 1 if single_threaded else min(len(jobs), self.thread_count)
        futures = [self._pool.submit(run_pending_jobs, thread) for thread in range(1, thread_count)]
        try:
            run_pending_jobs(0)
        finally:
            started = [future for future in futures if not future.cancel()]
            wait(started)
        for future in started:
            future.result()
        return results

    def close(self) -> None:
        self._pool.shutdown()
