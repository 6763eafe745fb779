import copy
import threading
from contextlib import closing, contextmanager

import pytest
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition, errors
from kafka.cluster import ClusterMetadata
from kafka.protocol.consumer import JoinGroupRequest, SyncGroupRequest
from kafka.protocol.consumer.metadata import ConsumerProtocolAssignment

from ripplewalk.stream.kafka.clients import make_consumer
from ripplewalk.stream.kafka.election import member as election
from ripplewalk.stream.kafka.election.assignor import WriterAssignor
from tests.stream.kafka.gateway import Gateway
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.support.processes import wait_until


def run_until_elected(stored, kafka):
    with stored.open_source(kafka) as source:
        return stored.wait_until(lambda: source.epoch, "the election")


def test_writer_is_unchanged_when_standby_joins_and_leaves(admin_broker):
    admin_broker.create_topic(partitions=2)
    admin_broker.send_records(make_edges(0, 10))
    writer, standby = InMemoryState(), InMemoryState()
    with writer.open_source(admin_broker.get_kafka_settings()) as source:
        epoch = writer.wait_until(lambda: source.epoch)
        writer.wait_until(lambda: admin_broker.get_committed_offsets() == [5, 5])
        with standby.open_source(admin_broker.get_kafka_settings()) as other:
            standby.wait_for_error("standby")
            admin_broker.send_records(make_edges(10, 20))
            writer.wait_for_edge_count(20)
            assert (other.epoch, other.is_standby) == (None, True)
        admin_broker.send_records(make_edges(20, 30))
        writer.wait_until(lambda: admin_broker.get_committed_offsets() == [15, 15])
        assert source.epoch == epoch
    assert writer.pairs == count_pairs(0, 30)
    assert not standby.pairs


def test_daemons_with_disjoint_topics_are_both_writers(admin_broker):
    other_topic = admin_broker.create_topic(admin_broker.generate_unique_name("other"))
    admin_broker.create_topic()
    one, other = InMemoryState(), InMemoryState()
    with one.open_source(admin_broker.get_kafka_settings()) as first:
        wait_until(lambda: first.epoch)
        with other.open_source(admin_broker.get_kafka_settings(topics=[other_topic])) as second:
            other.wait_until(lambda: second.epoch)
            assert first.epoch


def test_epoch_increases_with_old_backup_and_slow_clock(broker, monkeypatch):
    broker.create_topic()
    stored = InMemoryState()
    backup = copy.deepcopy(stored)
    broker.send_records(make_edges(0, 5))
    first = run_until_elected(stored, broker.get_kafka_settings())
    monkeypatch.setattr(election.time, "time_ns", lambda: 0)
    assert run_until_elected(backup, broker.get_kafka_settings()) == first + 1


def test_epoch_increases_after_group_is_deleted(broker):
    broker.create_topic()
    first = run_until_elected(InMemoryState(), broker.get_kafka_settings())
    assert (
        run_until_elected(
            InMemoryState(),
            broker.get_kafka_settings(group=broker.generate_unique_name("new-group")),
        )
        > first
    )


def test_restart_reads_while_election_is_pending(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    stored = InMemoryState().read_all(faulty_broker.get_kafka_settings())
    faulty_broker.send_records(make_edges(5, 9))
    faulty_broker.stall_joins()
    with stored.open_source(faulty_broker.get_kafka_settings()) as source:
        stored.wait_for_edge_count(9)
        assert source.epoch is None
        faulty_broker.stall_joins(False)
        stored.wait_until(lambda: source.epoch)
    assert faulty_broker.get_committed_offsets() == [9]


def test_state_behind_committed_offsets_reads_only_after_election(faulty_broker):
    topic = faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    with closing(
        make_consumer(faulty_broker.get_kafka_settings(), group_id=faulty_broker.group)
    ) as consumer:
        consumer.commit({TopicPartition(topic, 0): OffsetAndMetadata(5)})
    faulty_broker.stall_joins()
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings()) as source:
        stored.wait_until(lambda: source.lags == {f"{topic}:0": 5})
        assert "elect" in source.error_messages[0]
        assert not stored.pairs
        faulty_broker.stall_joins(False)
        stored.wait_for_edge_count(5)


def test_inconsistent_group_protocol_is_reported(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.inject_errors(JoinGroupRequest, *[errors.InconsistentGroupProtocolError] * 100)
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings()) as source:
        stored.wait_for_error("Set kafka.group")
        assert source.epoch is None


def test_broker_side_assignment_is_reported(broker, monkeypatch):
    """Kafka 4 assigns on the broker once a member uses its newer group protocol."""
    broker_assignment = ConsumerProtocolAssignment(0, [(broker.create_topic(), [0])], b"")
    monkeypatch.setattr(
        WriterAssignor, "assign", lambda _, __, members: {members[0].member_id: broker_assignment}
    )
    stored = InMemoryState()
    with stored.open_source(broker.get_kafka_settings()) as source:
        stored.wait_for_error("Set kafka.group")
        assert (source.epoch, source.is_standby) == (None, False)


def test_slow_rebalance_completes_after_partition_is_added(faulty_broker, monkeypatch):
    poll, polled, synced = KafkaConsumer.poll, threading.Event(), threading.Event()

    def poll_and_notify(consumer, *arguments):
        records = poll(consumer, *arguments)
        if consumer.config["group_id"]:
            polled.set()
        return records

    def delay_sync_until_poll_returns(key):
        if key == SyncGroupRequest.API_KEY and not synced.is_set():
            polled.clear()
            assert polled.wait(60)
            synced.set()

    monkeypatch.setattr(KafkaConsumer, "poll", poll_and_notify)
    faulty_broker.create_topic(partitions=2)
    stored = InMemoryState()
    with Gateway(faulty_broker) as gateway:
        gateway.partitions = 1
        options = faulty_broker.options | {"metadata_max_age_ms": 300}
        with stored.open_source(faulty_broker.get_kafka_settings(options=options)) as source:
            stored.wait_until(lambda: source.epoch)
            gateway.on_response = delay_sync_until_poll_returns
            gateway.partitions = 2
            stored.wait_until(synced.is_set)
            faulty_broker.send_records(make_edges(0, 4))
            stored.wait_until(lambda: faulty_broker.get_committed_offsets() == [2, 2])


@contextmanager
def run_election(kafka, offsets):
    """Run an election without a reader."""
    member = election.Election(kafka, offsets, lambda partition: True)
    thread = threading.Thread(target=member.run_election_loop, daemon=True)
    thread.start()
    try:
        yield member
    finally:
        thread.join(member.leave_group())


@pytest.mark.parametrize("describable", [True, False])
def test_unauthorized_topic_does_not_block_other_commits(faulty_broker, monkeypatch, describable):
    monkeypatch.setattr(election, "_RECOMMIT_SECONDS", 0)
    forbidden, allowed = faulty_broker.create_topic("secret"), faulty_broker.create_topic()
    offsets = {TopicPartition(forbidden, 0): 3, TopicPartition(allowed, 0): 5}
    with Gateway(faulty_broker) as gateway:
        gateway.unreadable = {forbidden}
        gateway.undescribable = set() if describable else {forbidden}
        with run_election(
            faulty_broker.get_kafka_settings(topics=[forbidden, allowed]), offsets
        ) as member:
            wait_until(lambda: member.epoch, "an epoch", 30)
            assert (member.error_message, member.failed_commits) == (None, 0)
            gateway.undescribable = set()
            assert faulty_broker.get_committed_offsets(allowed) == [5]
            assert faulty_broker.get_committed_offsets(forbidden) == [None]
            gateway.unreadable = set()
            wait_until(
                lambda: faulty_broker.get_committed_offsets(forbidden) == [3],
                "the granted topic",
                30,
            )


def test_no_epoch_is_claimed_while_all_topics_are_unauthorized(faulty_broker):
    with Gateway(faulty_broker) as gateway:
        gateway.unreadable = {faulty_broker.create_topic()}
        with run_election(faulty_broker.get_kafka_settings(), {}) as member:
            wait_until(
                lambda: "TopicAuthorizationFailed" in (member.error_message or ""), "the cause", 30
            )
            assert member.epoch is None


def test_offsets_of_other_topics_are_committed_without_their_metadata(faulty_broker, monkeypatch):
    topics = faulty_broker.create_topic(), faulty_broker.create_topic("erasures"), "deleted"
    build_request, requested_topics = ClusterMetadata.metadata_request, set()

    def record_topics(cluster):
        requested_topics.update(topic.name for topic in build_request(cluster).topics or ())
        return build_request(cluster)

    offsets = {TopicPartition(topic, 0): 4 for topic in topics}
    with monkeypatch.context() as patch:
        patch.setattr(ClusterMetadata, "metadata_request", record_topics)
        with run_election(faulty_broker.get_kafka_settings(), offsets) as member:
            wait_until(lambda: member.epoch, "an epoch", 30)
    assert requested_topics == {faulty_broker.topic}
    assert (
        faulty_broker.get_committed_offsets()
        == faulty_broker.get_committed_offsets("erasures")
        == [4]
    )
    assert not member.failed_commits


def test_gateway_rejects_fetch_of_unauthorized_topic_only(faulty_broker):
    partitions = [
        TopicPartition(faulty_broker.create_topic(name), 0) for name in ("secret", "allowed")
    ]
    faulty_broker.send_records([b"record"], "allowed")
    with (
        Gateway(faulty_broker) as gateway,
        closing(make_consumer(faulty_broker.get_kafka_settings())) as client,
    ):
        gateway.unreadable = {"secret"}
        client.assign(partitions)
        client.seek_to_beginning()
        with pytest.raises(errors.TopicAuthorizationFailedError, match="secret"):
            wait_until(lambda: client.poll(100) and False, "the authorization error", 30)
        assert client.position(partitions[1]) == 1
