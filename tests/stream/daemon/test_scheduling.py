"""Tests of pipeline scheduling, using a fake source with configurable lag and errors."""

import math
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from ripplewalk.engine.execution.base import IDLE_THRESHOLD_SECONDS
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import Daemon
from ripplewalk.stream.daemon.progress import Progress
from ripplewalk.stream.jobs.opening import open_configured_pipeline
from ripplewalk.stream.kafka.consumer.source import KafkaSource
from ripplewalk.stream.support.memory_guard import MemoryGuard
from tests.support.processes import wait_until
from tests.support.states import MEMORY_LIMIT, build_erase_event, build_ring_edges, build_test_batch

pytestmark = pytest.mark.fast


class FakeKafkaSource(KafkaSource):
    """Keeps the scheduling logic of KafkaSource, and replaces its reader thread."""

    lags = error_messages = None

    def __init__(self):
        self.batches, self.lags, self.error_messages = [], {}, []

    @property
    def next_batch_read_at(self):
        return self.batches[0].read_at if self.batches else math.inf

    @property
    def is_caught_up(self):
        return not self.batches

    def read_batch(self, timeout):
        return self.batches.pop(0) if self.batches else None

    def has_reached_election_offsets(self, positions):
        return True

    def set_paused(self, paused=True):
        pass

    def commit_positions(self, positions):
        pass


@contextmanager
def open_daemon(directory, **overrides):
    settings = Settings.model_validate(
        {"state": directory, "threads": 1, "memory": {"limit": 16 * MEMORY_LIMIT}, **overrides}
    )
    with open_configured_pipeline(settings) as pipeline:
        source, progress = FakeKafkaSource(), Progress(pipeline)
        pipeline.connect_source(source, [progress])
        yield Daemon("", pipeline, source, None, progress, None)


@pytest.mark.parametrize(
    ("lag", "problems", "expects_training"),
    [
        ({"edges:0": 0, "other:0": 50_000}, [], False),
        ({"edges:0": 0, "other:0": 50_000}, ["topic other is paused"], True),
        ({"edges:0": 50_000, "other:0": 50_000}, ["topic other is paused"], False),
    ],
)
def test_only_readable_backlog_defers_training(tmp_path, lag, problems, expects_training):
    with open_daemon(tmp_path) as daemon:
        daemon.source.batches, daemon.source.lags, daemon.source.error_messages = (
            [build_test_batch(*build_ring_edges(5))],
            lag,
            problems,
        )
        daemon.pipeline.run_iteration()
        assert (daemon.pipeline.engine.stats.walk_count > 0) == expects_training


def test_new_state_trains_only_after_initial_backlog(tmp_path, monkeypatch):
    monkeypatch.setattr(FakeKafkaSource, "is_caught_up", False)
    with open_daemon(tmp_path) as daemon:
        daemon.source.has_reached_election_offsets = lambda positions: (
            len(daemon.pipeline.engine.ids) == 10
        )
        for prefix, expects_training in (("v", False), ("w", True)):
            daemon.source.batches = [build_test_batch(*build_ring_edges(5, prefix))]
            daemon.pipeline.run_iteration()
            assert (daemon.pipeline.engine.stats.walk_count > 0) == expects_training


def test_batch_arriving_during_iteration_waits_for_next_iteration(tmp_path):
    with open_daemon(tmp_path) as daemon:
        later = replace(build_test_batch(("a", "b")), read_at=time.monotonic() + 600)
        daemon.source.batches = [build_test_batch(*build_ring_edges(5)), later]
        daemon.pipeline.run_iteration()
        assert (
            daemon.pipeline.engine.graph.edge_count,
            daemon.pipeline.engine.stats.walk_count > 0,
        ) == (
            5,
            True,
        )
        daemon.pipeline.run_iteration()
        assert daemon.pipeline.engine.graph.edge_count == 6


def test_pipeline_is_not_caught_up_until_last_batch_is_applied(tmp_path):
    with open_daemon(tmp_path) as daemon:
        get, observations = daemon.source.read_batch, []

        def read_and_record_status(timeout):
            next_batch = get(timeout)
            observations.append(
                (daemon.pipeline.is_caught_up, daemon.pipeline.engine.graph.edge_count)
            )
            return next_batch

        daemon.source.batches, daemon.source.read_batch = (
            [build_test_batch(*build_ring_edges(5))],
            read_and_record_status,
        )
        daemon.pipeline.run_iteration()
        assert (observations[0], daemon.pipeline.is_caught_up) == ((False, 0), True)


def test_lagging_partition_delays_expiry_immediately(tmp_path):
    with open_daemon(tmp_path, graph={"expire_after": 10}) as daemon:
        daemon.pipeline.run_iteration()
        daemon.source.lags = {"edges:0": 0, "edges:1": 5}
        daemon.source.batches = [
            build_test_batch(
                *[(*edge, 1.0, index) for index, edge in enumerate(build_ring_edges(40))]
            )
        ]
        daemon.pipeline.run_iteration()
        assert daemon.pipeline.engine.graph.edge_count == 40
        daemon.source.lags = {"edges:0": 0, "edges:1": 0}
        daemon.pipeline.run_iteration()
        daemon.pipeline.expire_edges()
        assert daemon.pipeline.engine.graph.edge_count == 11


def test_read_timeout_ends_with_checkpoint_throttling(tmp_path, monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.execution.base.IDLE_THRESHOLD_SECONDS", 600)
    with open_daemon(tmp_path) as daemon:
        monkeypatch.setattr(daemon.pipeline.store, "run_maintenance", lambda _: False)
        daemon.source.batches = [build_test_batch(("a", "b"))]
        wait_until(
            lambda: (
                daemon.pipeline.run_iteration()
                or (
                    daemon.progress.applied_and_pending_counts,
                    daemon.pipeline.seconds_until_commit,
                )
                == ((1, 0), None)
            )
        )
        timeouts = []
        daemon.source.read_batch = timeouts.append
        daemon.pipeline.run_iteration()
        monkeypatch.setattr("ripplewalk.engine.execution.base.IDLE_THRESHOLD_SECONDS", 0)
        daemon.pipeline.run_iteration()
        assert timeouts[0] == IDLE_THRESHOLD_SECONDS < timeouts[1]


def test_decreasing_offsets_within_batch_are_accepted(tmp_path):
    with open_daemon(tmp_path) as daemon:
        daemon.source.batches = [rewound := build_test_batch(*build_ring_edges(3))]
        rewound.events.offset[:] = 5, 3, 4
        daemon.pipeline.run_iteration()
        assert daemon.pipeline.engine.graph.edge_count == 3


def test_erase_is_committed_immediately_at_memory_limit(tmp_path, monkeypatch):
    with open_daemon(tmp_path) as daemon:
        daemon.source.batches = [build_test_batch(*build_ring_edges(5))]
        daemon.pipeline.run_iteration()
        monkeypatch.setattr(MemoryGuard, "headroom", -(1 << 30))
        monkeypatch.setattr(daemon.pipeline.memory_limiter, "_next_poll_time", 0)
        daemon.source.batches = [
            build_test_batch(("new", "v1")),
            build_test_batch(build_erase_event("v0")),
        ]
        daemon.pipeline.run_iteration()
        assert "memory limit" in daemon.get_health_errors()[0]
        with StateReader.open_state(tmp_path) as stored:
            assert sorted(filter(None, stored.vertex_ids)) == ["v1", "v2", "v3", "v4"]
