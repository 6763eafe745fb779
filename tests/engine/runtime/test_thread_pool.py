import threading
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from ripplewalk.engine.runtime.thread_pool import ThreadPool

pytestmark = pytest.mark.fast


def test_blocked_job_does_not_delay_other_jobs():
    completed, fast_jobs_done = [], threading.Event()

    def run_fast_job(number, thread):
        completed.append((number, thread))
        if len(completed) == 50:
            fast_jobs_done.set()

    def run_blocking_job(thread):
        assert fast_jobs_done.wait(60)
        assert thread not in {other_thread for _, other_thread in completed}

    with closing(ThreadPool(3)) as pool:
        pool.run_jobs([run_blocking_job, *(partial(run_fast_job, number) for number in range(50))])
    assert sorted(number for number, _ in completed) == list(range(50))


def test_worker_exception_propagates_to_caller():
    barrier = threading.Barrier(2, timeout=60)

    def fail_on_worker_thread(thread):
        barrier.wait()
        if thread:
            raise MemoryError

    with closing(ThreadPool(2)) as pool, pytest.raises(MemoryError):
        pool.run_jobs([fail_on_worker_thread, fail_on_worker_thread])


@pytest.mark.parametrize(("count", "chunk_count"), [(0, 1), (19, 1), (20, 2), (1000, 3)])
def test_split_respects_min_chunk_size_and_thread_count(count, chunk_count):
    with closing(ThreadPool(3)) as pool:
        chunks = pool.split_items(np.arange(count), 10)
    assert (len(chunks), np.concatenate(chunks).tolist()) == (chunk_count, list(range(count)))
