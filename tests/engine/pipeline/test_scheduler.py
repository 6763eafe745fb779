import pytest

from ripplewalk.engine.pipeline.scheduler import GRACE_SECONDS, TRAINING_FRACTION, TrainingScheduler
from ripplewalk.stream.daemon.freshness import BUCKETS, Freshness

pytestmark = pytest.mark.fast


class OverloadSimulation:
    """Simulates a source that always has a backlog, and an engine that always has pending work."""

    def __init__(self):
        self.now = 0.0
        self.pace = TrainingScheduler(lambda: self.now)

    def simulate_load(self, seconds):
        """Return the fraction of `seconds` that was spent training."""
        end, training_seconds = self.now + seconds, 0
        while self.now < end:
            self.now += 0.05
            if not self.pace.can_defer_training():
                while self.pace.is_overdue:
                    self.now += 0.004
                    training_seconds += 0.004
                    self.pace.record_training_time()
        return training_seconds / seconds


def test_backlog_is_read_first_without_starving_training():
    simulation = OverloadSimulation()
    assert simulation.simulate_load(GRACE_SECONDS - 1) == 0
    simulation.simulate_load(2)
    assert [simulation.simulate_load(10) for _ in range(5)] == pytest.approx(
        [TRAINING_FRACTION] * 5, abs=0.01
    )


@pytest.mark.parametrize(("idle_seconds", "grace"), [(3600, GRACE_SECONDS), (1, 3)])
def test_grace_period_refills_in_proportion_to_idle_time(idle_seconds, grace):
    simulation = OverloadSimulation()
    simulation.simulate_load(100)
    simulation.now += idle_seconds
    simulation.pace.record_training_time()
    assert simulation.simulate_load(grace - 0.5) == 0
    assert simulation.simulate_load(1) > 0


def test_freshness_counts_each_edge_once_trained(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 10.0)
    freshness = Freshness()
    freshness.record_batch(1, 9.996, 3)
    freshness.record_batch(2, 8.0, 5)
    freshness.record_trained_batches(1)
    assert sum(freshness.bucket_counts) == freshness.bucket_counts[BUCKETS.index(0.005)] == 3
    assert freshness.oldest_pending_seconds == freshness.recent_latency_seconds == 2
    freshness.record_trained_batches(2)
    assert (sum(freshness.bucket_counts), freshness.oldest_pending_seconds) == (8, 0)
    assert freshness.latency_sum == pytest.approx(3 * 0.004 + 5 * 2)
