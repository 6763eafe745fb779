"""Tests that run the daemon in the test process."""

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import open_daemon
from ripplewalk.stream.kafka.consumer.reader import TopicReader
from tests.support.feeds import rebuild_vectors
from tests.support.processes import wait_until


def create_settings(directory, **overrides):
    return Settings.model_validate(
        {"state": directory, "threads": 1, "http": {"port": 0}, **overrides}
    )


def test_invalid_kafka_option_is_reported_before_state_is_created(tmp_path):
    settings = create_settings(tmp_path / "state", kafka={"options": {"sasl_mechansim": "PLAIN"}})
    with pytest.raises(UsageError, match="Try sasl_mechanism"), open_daemon(settings):
        pass
    assert not (tmp_path / "state").exists()


def test_feed_starts_when_lag_never_reaches_zero(tmp_path, broker, monkeypatch):
    monkeypatch.setattr(TopicReader, "is_at_end", False)
    broker.create_topic()
    broker.send_records([{"src": index, "dst": index + 1} for index in range(9)])
    topic = broker.create_topic(broker.generate_unique_name("changes"), cleanup_policy="compact")
    changes = {"topic": topic, "interval": 0.02}
    with open_daemon(
        create_settings(tmp_path, kafka=broker.get_kafka_settings(), changes=changes)
    ) as daemon:

        def is_feed_complete():
            daemon.pipeline.run_iteration()
            return len(rebuild_vectors(broker.read_records(changes["topic"]))) == 10

        wait_until(is_feed_complete, "the feed", timeout=60)
