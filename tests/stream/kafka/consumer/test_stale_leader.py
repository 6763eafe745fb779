"""A leader that is partitioned from the controller still responds as the leader."""

import time
import uuid
from contextlib import closing

import pytest
from kafka import TopicPartition

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.kafka.clients import ClusterMonitor, make_consumer
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.stream.kafka.scripted import TOPIC, ScriptedBroker

PARTITION = TopicPartition(TOPIC, 0)


@pytest.fixture
def brokers(monkeypatch):
    """Start an old leader with 100 records and a new leader with 150. The new leader's metadata
    omits the old leader."""
    # kafka-python requests metadata from a random broker. Force the first, the old leader.
    monkeypatch.setattr("random.shuffle", lambda nodes: None)
    with ScriptedBroker(1) as old, ScriptedBroker(2) as new:
        old.peers, old.log = [old, new], make_edges(0, 100)
        new.epoch, new.log = 1, make_edges(0, 150)
        yield old, new


def test_older_leader_epoch_is_ignored_unless_topic_id_changes(brokers):
    _, new = brokers
    monitor = ClusterMonitor()

    def fetch_leader():
        for _ in range(2):  # the first response may have been in flight already
            monitor.refresh_metadata(time.monotonic(), 60)
        return monitor.cluster.leader_for_partition(PARTITION)

    with closing(make_consumer(new.make_settings(), monitor)):
        monitor.get_partitions([TOPIC])
        assert fetch_leader() == 2
        new.leader, new.epoch = 1, 0
        assert fetch_leader() == 2
        new.leader, new.epoch = 3, 2
        assert fetch_leader() == 3
        new.leader, new.epoch, new.topic_id = 1, 0, uuid.UUID(int=8)
        assert fetch_leader() == 1


@pytest.mark.parametrize("on_gap", ["stop", "skip"])
def test_restart_at_stale_leader_resumes_from_new_leader(brokers, on_gap):
    old, new = brokers
    stored = InMemoryState().read_all(new.make_settings(), dry_run=True)
    new.log = make_edges(0, 160)
    assert stored.read_all(old.make_settings(on_gap=on_gap), dry_run=True).pairs == count_pairs(
        0, 160
    )


def test_stale_end_offset_is_retried_while_other_brokers_are_unreachable(brokers):
    old, new = brokers
    stored = InMemoryState().read_all(new.make_settings(), dry_run=True)
    new.log, new.is_down = make_edges(0, 160), True
    with stored.open_source(old.make_settings(on_gap="skip"), dry_run=True):
        stored.wait_for_error("may be stale: broker 2 does not respond")
        new.is_down = False
        stored.wait_for_edge_count(160)
    assert stored.pairs == count_pairs(0, 160)


def test_truncation_is_reported_once_all_brokers_agree_on_leader(brokers):
    old, new = brokers
    stored = InMemoryState().read_all(new.make_settings(), dry_run=True)
    new.peers, new.leader = old.peers, old.node
    old.epoch = new.epoch = 2
    with pytest.raises(RipplewalkError, match="ends at 100, as if"):
        stored.read_all(old.make_settings(), dry_run=True)
