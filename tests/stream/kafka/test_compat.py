import time
from contextlib import closing

from kafka import TopicPartition

from ripplewalk.stream.kafka import compat
from ripplewalk.stream.kafka.clients import (
    ClusterMonitor,
    close_producer,
    make_consumer,
    make_producer,
)
from ripplewalk.stream.kafka.compat import track_open_transactions
from tests.support.processes import wait_until


def test_empty_fetch_preserves_leader_epoch(broker):
    partition = TopicPartition(broker.create_topic(), 0)
    with closing(make_consumer(broker.get_kafka_settings())) as consumer:
        track_open_transactions(consumer)
        consumer.assign([partition])
        consumer.seek(partition, 0)
        broker.send_records([b"record"])
        [record] = wait_until(lambda: consumer.poll(100))[partition]
        state = consumer._subscription.assignment[partition]
        assert not consumer.poll(500)
        assert state.position.leader_epoch == record.leader_epoch >= 0


def test_delayed_produce_response_is_not_a_connection_failure(broker, monkeypatch):
    monkeypatch.setattr(compat, "_UNRESPONSIVE_SECONDS", 0.5)
    topic, monitor = broker.create_topic(), ClusterMonitor()
    producer = make_producer(broker.get_kafka_settings(), monitor)
    try:
        producer.send(topic, b"first", partition=0).get(10)
        leader_id = monitor.cluster.leader_for_partition(TopicPartition(topic, 0))
        connection = monitor._connections._conns[leader_id]
        monkeypatch.setattr(connection, "data_received", lambda data: None)
        future = producer.send(topic, b"second", partition=0)
        time.sleep(2.5)
        assert not future.is_done
        assert monitor.get_connection_error([leader_id]) is None
    finally:
        close_producer(producer)
