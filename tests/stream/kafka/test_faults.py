"""A hung broker blocks only its own partitions, and each fault is reported with its root cause."""

import select
import socket
import time
import uuid
from contextlib import closing

import pytest
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.net.transport import KafkaTCPTransport

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.changefeed.reader import FeedReader
from ripplewalk.stream.kafka import compat
from ripplewalk.stream.kafka.clients import (
    ClusterMonitor,
    ensure_topic,
    make_consumer,
)
from ripplewalk.stream.kafka.consumer import reader
from ripplewalk.stream.kafka.settings import KafkaSettings
from tests.stream.kafka import gateway
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.stream.kafka.scripted import TOPIC, ScriptedBroker
from tests.support.processes import wait_until

# The request timeout exceeds every test's timeout, so no test passes because a request timed out.
LONG_TIMEOUTS = {"request_timeout_ms": 300_000}


@pytest.fixture
def brokers(monkeypatch):
    """Start three brokers. The first is the partition leader, and random choices select it."""
    monkeypatch.setattr("random.shuffle", lambda nodes: None)
    monkeypatch.setattr("random.choice", lambda nodes: nodes[0])
    for name, seconds in {"HEDGE": 0.2, "UNRESPONSIVE": 0.5, "CHECK_INTERVAL": 0.1}.items():
        monkeypatch.setattr(compat, f"_{name}_SECONDS", seconds, raising=False)
    with ScriptedBroker(1) as first, ScriptedBroker(2) as second, ScriptedBroker(3) as third:
        cluster, log = [first, second, third], make_edges(0, 5)
        for broker in cluster:
            broker.peers, broker.leader, broker.log = cluster, first.node, log
        yield cluster


def get_address(broker):
    return broker.make_settings().brokers[0]


def replace_first_broker(brokers):
    for broker in brokers[1:]:
        broker.peers, broker.leader, broker.epoch = brokers[1:], brokers[1].node, 1


def test_client_starts_while_bootstrap_broker_is_hung(brokers):
    brokers[0].is_hung = True
    assert not ensure_topic(KafkaSettings(brokers=list(map(get_address, brokers))), TOPIC)


def test_hung_leader_is_reported_with_unknown_lag_until_failover(brokers):
    stored = InMemoryState()
    with stored.open_source(
        brokers[0].make_settings(options=LONG_TIMEOUTS), dry_run=True
    ) as source:
        stored.wait_for_edge_count(5)
        brokers[0].is_hung = True
        stored.wait_for_error(f"cannot reach Kafka at {get_address(brokers[0])}: ")
        stored.wait_until(lambda: source.lags == {f"{TOPIC}:0": None} and not source.is_caught_up)
        brokers[1].log += make_edges(5, 9)
        replace_first_broker(brokers)
        stored.wait_for_edge_count(9)
        stored.wait_until(lambda: source.lags == {f"{TOPIC}:0": 0} and source.is_connected)
    assert stored.pairs == count_pairs(0, 9)


def test_paused_source_detects_leader_recovery(brokers, monkeypatch):
    monkeypatch.setattr(
        "ripplewalk.stream.kafka.consumer.source._END_OFFSET_INTERVAL_SECONDS", 0.05
    )
    stored = InMemoryState()
    with stored.open_source(brokers[1].make_settings(), dry_run=True) as source:
        stored.wait_for_edge_count(5)
        source.set_paused()
        brokers[0].is_down = True
        stored.wait_for_error(get_address(brokers[0]))
        brokers[0].is_down = False
        stored.wait_until(lambda: source.is_connected and source.lags == {f"{TOPIC}:0": 0})


def test_request_to_hung_broker_fails_over_once_metadata_omits_it(brokers):
    """The next metadata refresh is not due for five minutes, as in a producer or a replica."""
    monitor, partition = ClusterMonitor(), TopicPartition(TOPIC, 0)
    with closing(
        make_consumer(brokers[0].make_settings(options=LONG_TIMEOUTS), monitor)
    ) as consumer:
        assert monitor.fetch_partitions(TOPIC) == [partition]
        brokers[0].is_hung = True
        replace_first_broker(brokers)
        assert consumer.end_offsets([partition], 30_000) == {partition: 5}


def test_tls_handshake_with_hung_broker_times_out(monkeypatch):
    defaults = compat.ConnectionManager.DEFAULT_CONFIG
    monkeypatch.setitem(defaults, "socket_connection_setup_timeout_ms", 100)
    options = {"security_protocol": "SSL", "api_version": [2, 3]}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, monitor = f"127.0.0.1:{listener.getsockname()[1]}", ClusterMonitor()
        settings = KafkaSettings(brokers=[address], options=options)
        with closing(make_consumer(settings, monitor)):
            monitor.get_partitions([TOPIC])
            wait_until(
                lambda: "KafkaTimeoutError" in (monitor.get_connection_error() or ""), "the timeout"
            )


def test_authentication_error_received_with_disconnect_is_reported(faulty_broker, monkeypatch):
    write_message, receive = gateway.write_message, KafkaTCPTransport._sock_recv
    is_rejected = False

    def reject_login(_):
        nonlocal is_rejected
        is_rejected = True
        return False

    def write_and_disconnect(connection, message):
        write_message(connection, message)
        if is_rejected:
            connection.shutdown(socket.SHUT_WR)

    def receive_after_disconnect(transport):
        if is_rejected:
            poller = select.poll()
            poller.register(transport._sock, getattr(select, "POLLRDHUP", select.POLLHUP))
            poller.poll(1000)
        return receive(transport)

    monkeypatch.setattr(gateway, "write_message", write_and_disconnect)
    monkeypatch.setattr(KafkaTCPTransport, "_sock_recv", receive_after_disconnect)
    options = {
        "security_protocol": "SASL_PLAINTEXT",
        "sasl_mechanism": "SCRAM-SHA-512",
        "sasl_plain_username": "user",
        "sasl_plain_password": "wrong",
        "reconnect_backoff_ms": 300_000,  # allow only one connection attempt
        "reconnect_backoff_max_ms": 300_000,
    }
    with gateway.Gateway(faulty_broker, accepts=reject_login):
        settings = faulty_broker.get_kafka_settings(options=faulty_broker.options | options)
        with closing(make_consumer(settings, monitor := ClusterMonitor())):
            assert "SaslAuthenticationFailed" in wait_until(monitor.get_connection_error)


def test_throttling_is_not_an_outage(monkeypatch):
    monkeypatch.setattr(reader, "_OUTAGE_TIMEOUT_SECONDS", 1)
    with ScriptedBroker(1) as broker:
        stored = InMemoryState()
        with stored.open_source(
            broker.make_settings(options={"metadata_max_age_ms": 100}), dry_run=True
        ) as source:
            stored.wait_until(lambda: source.is_caught_up)
            broker.throttle_ms = 300_000
            stored.wait_until(lambda: any("quota" in message for message in source.error_messages))
            time.sleep(2)  # metadata is overdue by more than _SILENT_SECONDS
            assert source.is_connected and "exceeds a quota" in source.error_messages[0]


def test_recreated_topic_is_not_reported_as_truncated(monkeypatch):
    def poll_recreated_topic(*_):
        broker.topic_id = uuid.UUID(int=8)
        raise errors.LogTruncationError({TopicPartition(TOPIC, 0): OffsetAndMetadata(0)})

    with ScriptedBroker(1) as broker:
        broker.log, stored = make_edges(0, 5), InMemoryState()
        with stored.open_source(broker.make_settings(), dry_run=True):
            stored.wait_for_edge_count(5)
            monkeypatch.setattr(KafkaConsumer, "poll", poll_recreated_topic)
            with pytest.raises(RipplewalkError, match="deleted and recreated"):
                stored.wait_until(lambda: False)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (errors.TopicAuthorizationFailedError, "not authorized to read topic edges"),
        (errors.UnknownTopicOrPartitionError, "topic edges does not exist"),
        (errors.LeaderNotAvailableError, "topic edges is unavailable: LeaderNotAvailableError"),
    ],
)
def test_topic_error_during_run_is_reported_with_cause(error, expected):
    with ScriptedBroker(1) as broker:
        stored = InMemoryState()
        with stored.open_source(
            broker.make_settings(options={"metadata_max_age_ms": 100}), dry_run=True
        ) as source:
            stored.wait_until(lambda: source.is_caught_up)
            broker.topic_error = error
            stored.wait_for_error(expected)


def test_unauthorized_change_feed_is_not_reported_as_missing():
    with ScriptedBroker(1) as broker:
        broker.topic_error = errors.TopicAuthorizationFailedError
        with (
            closing(FeedReader(broker.make_settings(), TOPIC)) as feed_reader,
            pytest.raises(RipplewalkError, match="not authorized to read topic edges"),
        ):
            feed_reader.poll_records(0)
