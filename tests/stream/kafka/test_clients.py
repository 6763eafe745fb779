import threading
import time
from contextlib import closing

import pytest
from kafka import TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.kafka import clients
from ripplewalk.stream.kafka.clients import (
    ClusterMonitor,
    UnreachableError,
    close_producer,
    ensure_topic,
    make_admin_client,
    make_consumer,
    make_producer,
)
from ripplewalk.stream.kafka.compat import fetch_leader_by_broker
from tests.stream.kafka.gateway import Gateway, create_certificate
from tests.stream.kafka.scripted import TOPIC, ScriptedBroker
from tests.support.processes import wait_until

SHORT_TIMEOUT_OPTIONS = {"bootstrap_timeout_ms": 500}


def test_failed_connection_reports_cause_and_leaks_no_thread(faulty_broker):
    faulty_broker.stop_broker()
    initial_threads = set(threading.enumerate())
    with pytest.raises(UnreachableError, match=f"{faulty_broker.brokers[0]}.*REFUSED"):
        make_consumer(faulty_broker.get_kafka_settings(options=SHORT_TIMEOUT_OPTIONS))
    assert set(threading.enumerate()) <= initial_threads


def test_missing_optional_topic_triggers_no_extra_metadata_refresh(broker):
    topic, optional, monitor = (
        broker.create_topic(),
        broker.generate_unique_name("optional"),
        ClusterMonitor(),
    )
    with closing(make_consumer(broker.get_kafka_settings(), monitor, metadata_max_age_ms=300_000)):
        wait_until(lambda: monitor.get_partitions([topic], optional))
        wait_until(
            lambda: monitor.cluster.ttl() > 200_000, "no early refresh to be due", timeout=10
        )
        broker.create_topic(optional)
        monitor.cluster.request_update()
        wait_until(lambda: len(monitor.get_partitions([topic], optional)) == 2)


@pytest.mark.needs("openssl")
@pytest.mark.parametrize(
    ("trusted", "password", "cause"),
    [("broker", "wrong", "SaslAuthenticationFailed"), ("other", "right", "CERTIFICATE_VERIFY")],
)
def test_invalid_password_or_certificate_is_reported(
    faulty_broker, tmp_path, trusted, password, cause
):
    create_certificate(tmp_path, "other")
    options = {
        "security_protocol": "SASL_SSL",
        "ssl_cafile": str(tmp_path / f"{trusted}.pem"),
        "sasl_mechanism": "PLAIN",
        "sasl_plain_username": "me",
        "sasl_plain_password": password,
    }
    monitor = ClusterMonitor()
    with Gateway(faulty_broker, create_certificate(tmp_path), "right"):
        kafka = faulty_broker.get_kafka_settings(options=faulty_broker.options | options)
        with closing(make_consumer(kafka, monitor)):
            assert cause in wait_until(monitor.get_connection_error)


def test_failure_of_unused_broker_is_not_an_outage(monkeypatch):
    monkeypatch.setattr(clients, "_RETRIED_WITHIN_SECONDS", 0)
    with ScriptedBroker(1) as live, ScriptedBroker(2) as dead:
        live.peers, dead.is_down = [live, dead], True
        with closing(make_consumer(live.make_settings(), monitor := ClusterMonitor())) as consumer:
            wait_until(monitor.cluster.brokers)
            fetch_leader_by_broker(consumer, TopicPartition(TOPIC, 0), 60_000)
            monitor.refresh_metadata(time.monotonic(), 60)
            assert monitor.get_connection_error([dead.node])
            assert not monitor.get_connection_error()


def test_consumer_does_not_auto_create_topics(broker):
    monitor = ClusterMonitor()
    with closing(make_consumer(broker.get_kafka_settings(), monitor)) as consumer:
        future = monitor.cluster.set_topics([broker.topic])
        wait_until(lambda: future.is_done and monitor.cluster.brokers())
        assert broker.topic not in consumer.topics()


def test_producer_closes_while_broker_is_down(faulty_broker):
    topic = faulty_broker.create_topic()
    initial_threads = set(threading.enumerate())
    producer = make_producer(faulty_broker.get_kafka_settings())
    producer.send(topic, b"arrives").get(60)
    faulty_broker.stop_broker()
    producer.send(topic, b"cannot")
    close_producer(producer)
    wait_until(
        lambda: set(threading.enumerate()) <= initial_threads, "the producer's thread to end", 30
    )


def test_ensure_topic_is_idempotent(admin_broker):
    kafka, topic = admin_broker.get_kafka_settings(), admin_broker.topic
    assert ensure_topic(kafka, topic, 5, {"cleanup.policy": "compact"})
    assert not ensure_topic(kafka, topic, 2)
    with closing(make_admin_client(kafka)) as admin:
        assert len(admin.describe_topics([topic])[0]["partitions"]) == 5
    admin_broker.delete_topic()


def test_topic_creation_error_includes_topic_name(faulty_broker):
    with pytest.raises(RipplewalkError, match="topic absent does not exist"):
        ensure_topic(faulty_broker.get_kafka_settings(), "absent")


def test_topic_creation_error_includes_broker_message():
    reason = "Topic replication factor must be 3"
    with ScriptedBroker(1) as broker:
        broker.topic_error = errors.UnknownTopicOrPartitionError
        broker.create_error = (errors.PolicyViolationError, reason)
        with pytest.raises(RipplewalkError, match=f"PolicyViolationError: {reason}"):
            ensure_topic(broker.make_settings(), TOPIC)


def test_unauthorized_topic_is_not_reported_as_missing(faulty_broker):
    faulty_broker.deny_topic_access(topic := faulty_broker.create_topic())
    with pytest.raises(
        RipplewalkError, match=f"^this client is not authorized to use topic {topic}"
    ):
        ensure_topic(faulty_broker.get_kafka_settings(), topic)
