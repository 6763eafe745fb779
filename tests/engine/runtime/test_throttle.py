import pytest

from ripplewalk.engine.runtime import throttle

pytestmark = pytest.mark.fast


def test_sleep_time_is_proportional_to_cpu_time_since_last_call(monkeypatch):
    monkeypatch.setattr(throttle.time, "thread_time", iter([10, 12, 12, 13]).__next__)
    limiter = throttle.Throttle(0.25)
    assert [limiter.compute_sleep_seconds() for _ in range(3)] == [6, 0, 3]
