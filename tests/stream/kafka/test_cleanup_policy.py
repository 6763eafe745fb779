"""Compacted edge topics are rejected."""

from unittest.mock import Mock

import pytest
from kafka.errors import KafkaTimeoutError, UnknownTopicOrPartitionError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import open_daemon
from ripplewalk.stream.kafka import cleanup_policy
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.support.processes import wait_until


@pytest.mark.parametrize("policy", ["compact", "compact,delete"])
def test_compacted_edge_topic_is_rejected_unless_allow_compacted_is_set(admin_broker, policy):
    admin_broker.create_topic(cleanup_policy=policy)
    admin_broker.send_records(make_edges(0, 1), key=b"a0")
    stored = InMemoryState()
    with pytest.raises(UsageError, match=rf"cleanup\.policy={policy}\..*kafka\.allow_compacted"):
        stored.read_all(admin_broker.get_kafka_settings(), dry_run=True)
    assert not stored.positions
    stored.read_all(admin_broker.get_kafka_settings(allow_compacted=True), dry_run=True)
    assert stored.pairs == count_pairs(0, 1)


def test_compacted_topic_created_after_startup_is_rejected(admin_broker):
    stored = InMemoryState()
    with stored.open_source(admin_broker.get_kafka_settings(), dry_run=True):
        stored.wait_for_error("does not exist")
        admin_broker.create_topic(cleanup_policy="compact")
        with pytest.raises(UsageError, match=r"cleanup\.policy=compact"):
            stored.wait_until(lambda: False, "the UsageError")


def test_repeats_replace_allows_compacted_topic(admin_broker, tmp_path):
    admin_broker.create_topic(cleanup_policy="compact")
    admin_broker.send_records(make_edges(0, 1), key=b"a0")
    values = {
        "state": tmp_path,
        "threads": 1,
        "http": {"port": 0},
        "kafka": admin_broker.get_kafka_settings(),
    }
    settings = Settings.model_validate(values | {"graph": {"repeats": "replace"}})
    with open_daemon(settings) as daemon:
        wait_until(
            lambda: daemon.pipeline.run_iteration() or daemon.pipeline.engine.stats.edge_count,
            "the edge",
        )


def test_unreadable_policy_is_logged_once_and_topic_is_read(faulty_broker, caplog):
    faulty_broker.create_topic()  # the mock cluster does not implement DescribeConfigs
    faulty_broker.send_records(make_edges(0, 3))
    assert InMemoryState().read_all(
        faulty_broker.get_kafka_settings(), dry_run=True
    ).pairs == count_pairs(0, 3)
    assert caplog.text.count(f"cannot read cleanup.policy of topic {faulty_broker.topic}") == 1


def test_transient_error_is_logged_once_and_retried_with_backoff(monkeypatch, caplog):
    fetch_policy = Mock(
        side_effect=[KafkaTimeoutError(), UnknownTopicOrPartitionError(), "compact"]
    )
    clock = Mock()
    monkeypatch.setattr(cleanup_policy, "_fetch_policy", fetch_policy)
    monkeypatch.setattr(cleanup_policy, "time", clock)
    check = cleanup_policy.CompactionCheck(Mock(allow_compacted=False, topics=["edges"]))
    for seconds, expected_call_count in [(0, 1), (0.5, 1), (1, 2), (2.5, 2)]:
        clock.monotonic.return_value = seconds
        check.check_topic("edges", None)
        assert fetch_policy.call_count == expected_call_count
    clock.monotonic.return_value = 3
    with pytest.raises(UsageError, match=r"cleanup\.policy=compact"):
        check.check_topic("edges", None)
    assert caplog.text.count("cannot read cleanup.policy") == 1
    assert "DescribeConfigs" not in caplog.text
