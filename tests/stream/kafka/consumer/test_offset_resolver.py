import pytest
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.kafka.consumer import source as source_module
from tests.stream.kafka.gateway import Gateway
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.stream.kafka.scripted import ScriptedBroker

NOON_MS = 1_767_268_800_000  # 2026-01-01T12:00Z


def test_start_offsets_apply_only_without_stored_position(broker):
    topic = broker.create_topic(partitions=2)
    broker.send_records(make_edges(0, 10))
    kafka = broker.get_kafka_settings(start={f"{topic}:0": 3, f"{topic}:1": 3})
    stored = InMemoryState().read_all(kafka, dry_run=True)
    assert stored.pairs == count_pairs(6, 10)
    broker.send_records(make_edges(10, 12))
    assert stored.read_all(kafka, dry_run=True).pairs == count_pairs(6, 12)


@pytest.mark.parametrize(
    ("offsets", "error", "expected"),
    [([3], UsageError, "no offset for edges-.*:1"), ([99, 0], RipplewalkError, "ends at 5")],
)
def test_invalid_start_offsets_raise_and_are_not_stored(broker, offsets, error, expected):
    topic = broker.create_topic(partitions=2)
    broker.send_records(make_edges(0, 10))
    stored = InMemoryState()
    start = {f"{topic}:{partition_id}": offset for partition_id, offset in enumerate(offsets)}
    with pytest.raises(error, match=expected):
        stored.read_all(broker.get_kafka_settings(start=start), dry_run=True)
    assert f"{topic}:0" not in stored.positions


def test_start_time_resolves_to_first_record_at_or_after_it(faulty_broker):
    faulty_broker.create_topic(partitions=2)
    faulty_broker.send_records(make_edges(0, 4), timestamp_ms=NOON_MS - 1)
    faulty_broker.send_records(make_edges(4, 7), partition=0, timestamp_ms=NOON_MS)
    with Gateway(faulty_broker) as gateway:
        gateway.timestamps = {0: dict(enumerate([NOON_MS - 1] * 2 + [NOON_MS] * 3))}
        kafka = faulty_broker.get_kafka_settings(start="2026-01-01T13:00+01:00")
        stored = InMemoryState().read_all(kafka, dry_run=True)
    assert stored.pairs == count_pairs(4, 7)
    assert stored.offsets == [5, 2]


def test_start_time_before_retained_records_raises(faulty_broker):
    faulty_broker.create_topic()
    for index in range(2):
        faulty_broker.send_records(make_edges(index, index + 1), timestamp_ms=NOON_MS + 1 + index)
    faulty_broker.delete_records(1)
    with Gateway(faulty_broker) as gateway, pytest.raises(RipplewalkError, match="retention"):
        gateway.timestamps = {0: {1: NOON_MS + 2}}
        InMemoryState().read_all(
            faulty_broker.get_kafka_settings(start="2026-01-01T12:00Z"), dry_run=True
        )


def test_empty_state_starts_at_earliest_retained_offset(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 3))
    faulty_broker.send_records(make_edges(3, 5))
    faulty_broker.delete_records(3)
    assert InMemoryState().read_all(
        faulty_broker.get_kafka_settings(), dry_run=True
    ).pairs == count_pairs(3, 5)


def test_expired_rejected_record_is_not_a_gap(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.send_records([b"bad", *make_edges(0, 2)])
    stored = InMemoryState().read_all(faulty_broker.get_kafka_settings(), dry_run=True)
    faulty_broker.send_records(make_edges(2, 4))
    faulty_broker.delete_records(3)
    assert stored.read_all(faulty_broker.get_kafka_settings(), dry_run=True).pairs == count_pairs(
        0, 4
    )


@pytest.mark.parametrize("prefix", [[], [b"bad"]], ids=["no rejects", "reject to reread"])
def test_shorter_recreated_topic_is_detected_without_topic_id(faulty_broker, prefix):
    faulty_broker.create_topic()
    faulty_broker.send_records([*prefix, *make_edges(0, 5)])
    stored = InMemoryState().read_all(faulty_broker.get_kafka_settings(), dry_run=True)
    faulty_broker.delete_topic()
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(5, 7))
    with pytest.raises(RipplewalkError, match="ends at 2, as if the topic had been recreated"):
        stored.read_all(faulty_broker.get_kafka_settings(), dry_run=True)
    assert stored.pairs == count_pairs(0, 5)
    assert stored.read_all(
        faulty_broker.get_kafka_settings(on_gap="skip"), dry_run=True
    ).pairs == count_pairs(0, 7)


def test_on_gap_skip_reads_recreated_topic_from_start(admin_broker):
    admin_broker.create_topic()
    admin_broker.send_records(make_edges(0, 2))
    stored = InMemoryState().read_all(admin_broker.get_kafka_settings(), dry_run=True)
    admin_broker.delete_topic()
    admin_broker.create_topic()
    admin_broker.send_records(make_edges(2, 9))
    assert stored.read_all(
        admin_broker.get_kafka_settings(on_gap="skip"), dry_run=True
    ).pairs == count_pairs(0, 9)
    assert stored.read_all(admin_broker.get_kafka_settings(), dry_run=True).offsets == [7]


def test_topic_recreated_with_fewer_partitions_is_read_and_committed(admin_broker, monkeypatch):
    topic = admin_broker.create_topic(partitions=2)
    admin_broker.send_records(make_edges(0, 2))
    stored = InMemoryState().read_all(admin_broker.get_kafka_settings(), dry_run=True)
    admin_broker.delete_topic()
    admin_broker.create_topic()
    admin_broker.send_records(make_edges(2, 9))
    commit = KafkaConsumer.commit

    def commit_existing_partitions(consumer, offsets, *args):
        if TopicPartition(topic, 1) in offsets:
            raise errors.UnknownTopicOrPartitionError
        commit(consumer, offsets, *args)

    monkeypatch.setattr(KafkaConsumer, "commit", commit_existing_partitions)
    with stored.open_source(admin_broker.get_kafka_settings(on_gap="skip")) as source:
        stored.wait_for_edge_count(9)
        stored.wait_until(lambda: source.epoch and admin_broker.get_committed_offsets() == [7])
        assert source.lags == {f"{topic}:0": 0}


def test_truncation_detected_between_polls_raises(faulty_broker, monkeypatch):
    partition = TopicPartition(faulty_broker.create_topic(), 0)

    def raise_truncation(*_):
        monkeypatch.undo()
        raise errors.LogTruncationError({partition: OffsetAndMetadata(0)})

    monkeypatch.setattr(KafkaConsumer, "position", raise_truncation)
    with Gateway(faulty_broker) as gateway, pytest.raises(RipplewalkError, match="truncated"):
        gateway.uncommitted = 1  # the position is queried only while there is lag
        InMemoryState().read_all(faulty_broker.get_kafka_settings(), dry_run=True)


@pytest.mark.parametrize("on_gap", ["stop", "skip"])
def test_log_truncation_raises_or_rewinds_according_to_on_gap(broker, monkeypatch, on_gap):
    """No test broker truncates its log, so the test injects the client's error."""
    partition = TopicPartition(broker.create_topic(), 0)
    broker.send_records(make_edges(0, 5))
    stored = InMemoryState().read_all(broker.get_kafka_settings(), dry_run=True)

    def raise_truncation(*_):
        monkeypatch.undo()
        raise errors.LogTruncationError({partition: OffsetAndMetadata(3)})

    monkeypatch.setattr(KafkaConsumer, "poll", raise_truncation)
    if on_gap == "stop":
        with pytest.raises(RipplewalkError, match=r"truncated the log.*offset 3"):
            stored.read_all(broker.get_kafka_settings(), dry_run=True)
    else:
        stored.read_all(broker.get_kafka_settings(on_gap="skip"), dry_run=True)
        assert stored.pairs == count_pairs(0, 5) + count_pairs(3, 5)


@pytest.mark.parametrize(
    ("appended_count", "expected"),
    [(4, "offset 4 differs from"), (2, "offset 4 differs"), (1, "ends at 4")],
)
def test_log_truncated_and_appended_to_between_runs_is_detected(appended_count, expected):
    with ScriptedBroker(1) as broker:
        broker.log = make_edges(0, 5)
        stored = InMemoryState().read_all(broker.make_settings(), dry_run=True)
        broker.log = make_edges(0, 3) + make_edges(10, 10 + appended_count)
        with pytest.raises(RipplewalkError, match=expected):
            stored.read_all(broker.make_settings(), dry_run=True)
        assert stored.pairs == count_pairs(0, 5)
        stored.read_all(broker.make_settings(on_gap="skip"), dry_run=True)
        assert stored.pairs == count_pairs(0, 5) + count_pairs(11, 10 + appended_count)
        assert stored.read_all(broker.make_settings(), dry_run=True).offsets == [3 + appended_count]


def test_position_without_checksum_is_resumed():
    with ScriptedBroker(1) as broker:
        broker.log, stored = make_edges(0, 5), InMemoryState()
        stored.positions["edges:0"] = {"offset": 3}
        assert stored.read_all(broker.make_settings(), dry_run=True).pairs == count_pairs(3, 5)


def test_paused_source_detects_retention_gap(faulty_broker, monkeypatch):
    monkeypatch.setattr(source_module, "_END_OFFSET_INTERVAL_SECONDS", 0.05)
    faulty_broker.create_topic()
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings(), dry_run=True) as source:
        stored.wait_until(lambda: source.is_caught_up)
        source.set_paused()
        stored.wait_until(lambda: not source.is_caught_up)
        faulty_broker.send_records(make_edges(0, 3))
        faulty_broker.delete_records(3)
        with pytest.raises(RipplewalkError, match="retention"):
            stored.wait_until(lambda: False)


def test_source_waits_for_leaderless_partition_at_startup(faulty_broker):
    faulty_broker.create_topic(partitions=2)
    faulty_broker.send_records(make_edges(0, 6))
    faulty_broker.set_leader(1, -1)
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings(), dry_run=True):
        stored.wait_for_error("LeaderNotAvailable")
        faulty_broker.set_leader(1, 1)
        stored.wait_until(lambda: stored.pairs == count_pairs(0, 6))
