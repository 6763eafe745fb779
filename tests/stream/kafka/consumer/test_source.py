import json
from contextlib import closing

from kafka import errors
from kafka.protocol.consumer import FetchRequest

from ripplewalk.stream.kafka.clients import close_producer, make_producer
from ripplewalk.stream.kafka.consumer import batch_queue
from ripplewalk.stream.kafka.consumer import source as source_module
from ripplewalk.stream.kafka.consumer.reader import TopicReader
from ripplewalk.stream.kafka.consumer.records import CHUNK_BYTES
from tests.stream.kafka.gateway import Gateway
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.support.brokers import MockBroker
from tests.support.processes import wait_until


def test_reads_every_partition_of_every_topic_once_across_restarts(broker):
    topics = [
        broker.create_topic(partitions=3),
        broker.create_topic(broker.generate_unique_name("more"), 2),
    ]
    broker.send_records(make_edges(0, 30))
    broker.send_records(make_edges(30, 40), topics[1])
    stored = InMemoryState().read_all(broker.get_kafka_settings(topics=topics))
    assert stored.offsets == [10, 10, 10, 5, 5]
    broker.send_records(make_edges(40, 46))
    stored.read_all(broker.get_kafka_settings(topics=topics))
    assert stored.pairs == count_pairs(0, 46)
    assert broker.get_committed_offsets() == [12, 12, 12]


def test_only_stored_offsets_are_committed(broker):
    broker.create_topic()
    broker.send_records(make_edges(0, 5))
    stored = InMemoryState().read_all(broker.get_kafka_settings())
    broker.send_records(make_edges(5, 9))
    with stored.open_source(broker.get_kafka_settings()) as source:
        assert len(wait_until(lambda: source.read_batch(1)).events) == 4
        wait_until(lambda: source.epoch)
    assert broker.get_committed_offsets() == [5]


def test_dry_run_writes_no_offsets_or_dead_letters(broker):
    broker.create_topic()
    dead_letter_topic = broker.create_topic(broker.generate_unique_name("dead"))
    broker.send_records([b"bad", *make_edges(0, 3)])
    stored = InMemoryState().read_all(
        broker.get_kafka_settings(dead_letters=dead_letter_topic), dry_run=True
    )
    assert stored.pairs == count_pairs(0, 3)
    assert broker.get_committed_offsets() == [None]
    assert broker.read_records(dead_letter_topic) == []


def test_paused_source_reports_lag_without_fetching(broker, monkeypatch):
    monkeypatch.setattr(source_module, "_END_OFFSET_INTERVAL_SECONDS", 0.05)
    broker.create_topic()
    stored = InMemoryState()
    with stored.open_source(broker.get_kafka_settings()) as source:
        stored.wait_until(lambda: source.is_caught_up)
        source.set_paused()
        stored.wait_until(lambda: not source.is_caught_up)
        broker.send_records(make_edges(0, 8))
        stored.wait_until(lambda: source.lags == {f"{broker.topic}:0": 8})
        assert not stored.pairs
        source.set_paused(False)
        stored.wait_for_edge_count(8)
        assert source.lags == {f"{broker.topic}:0": 0}


def test_full_queue_applies_backpressure(broker, monkeypatch):
    monkeypatch.setattr(source_module, "_END_OFFSET_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(batch_queue, "MAX_BUFFERED_SIZE", 10)
    partition = f"{broker.create_topic()}:0"
    broker.send_records(make_edges(0, 20))
    with InMemoryState().open_source(broker.get_kafka_settings(), dry_run=True) as source:
        wait_until(lambda: source._queue.is_full)
        broker.send_records(make_edges(20, 40))
        wait_until(lambda: source.lags[partition] == 40)
        assert [len(source.read_batch(60).events) for _ in range(2)] == [20, 20]


def test_source_switches_to_new_leader_while_old_broker_is_down():
    broker = MockBroker(brokers=2)
    broker.create_topic(partitions=2)
    broker.set_leader(0, 1)
    broker.set_leader(1, 2)
    broker.send_records(make_edges(0, 10))
    stored = InMemoryState()
    try:
        with stored.open_source(broker.get_kafka_settings(), dry_run=True) as source:
            stored.wait_for_edge_count(10)
            broker.stop_broker(2)
            stored.wait_for_error(f"cannot reach Kafka at {broker.brokers[1]}")
            broker.set_leader(1, 1)
            broker.send_records(make_edges(10, 20))
            stored.wait_for_edge_count(20)
            assert source.is_connected
    finally:
        broker.close()
    assert stored.pairs == count_pairs(0, 20)


def test_failed_fetch_is_reported_and_retried(faulty_broker):
    error = errors.UnknownError
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    faulty_broker.inject_errors(FetchRequest, *[error] * 1000)
    stored = InMemoryState()
    kafka = faulty_broker.get_kafka_settings(
        options=faulty_broker.options | {"enable_incremental_fetch_sessions": False}
    )
    with stored.open_source(kafka, dry_run=True):
        stored.wait_for_error(error.__name__)
        faulty_broker.clear_errors(FetchRequest)
        stored.wait_for_edge_count(5)
    assert stored.pairs == count_pairs(0, 5)


def test_reads_past_transaction_markers(admin_broker):
    topic = admin_broker.create_topic()
    producer = make_producer(
        admin_broker.get_kafka_settings(), transactional_id=admin_broker.generate_unique_name("t")
    )
    producer.init_transactions()
    producer.begin_transaction()
    producer.send(topic, b'{"src": "a0", "dst": "b0"}')
    producer.commit_transaction()
    close_producer(producer)
    stored = InMemoryState()
    with stored.open_source(admin_broker.get_kafka_settings(), dry_run=True) as source:
        stored.wait_until(lambda: stored.offsets == [2] and source.is_caught_up)
    assert stored.pairs == count_pairs(0, 1)


def test_open_transaction_counts_as_lag_but_does_not_block_caught_up(faulty_broker):
    topic = faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    stored = InMemoryState()
    with Gateway(faulty_broker) as gateway:
        gateway.uncommitted = 3
        with stored.open_source(faulty_broker.get_kafka_settings(), dry_run=True) as source:
            stored.wait_for_edge_count(5)
            assert source.lags == {f"{topic}:0": 3}


def test_no_records_are_skipped_when_suspension_ends_during_read(broker, monkeypatch):
    broker.create_topic()
    broker.send_records(make_edges(0, 5))
    yield_batches = TopicReader._yield_batches

    def yield_batches_as_suspension_ends(reader: TopicReader, *arguments):
        monkeypatch.undo()
        results = iter([True])
        reader._is_suspended = lambda topic: next(results, False)
        return yield_batches(reader, *arguments)

    monkeypatch.setattr(TopicReader, "_yield_batches", yield_batches_as_suspension_ends)
    assert InMemoryState().read_all(broker.get_kafka_settings(), dry_run=True).pairs == count_pairs(
        0, 5
    )


def test_unauthorized_topic_is_reported_while_others_are_read(faulty_broker):
    topics = [faulty_broker.create_topic(), faulty_broker.create_topic("forbidden")]
    faulty_broker.send_records(make_edges(0, 5))
    faulty_broker.send_records(make_edges(5, 8), "forbidden")
    faulty_broker.deny_topic_access("forbidden")
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings(topics=topics)):
        stored.wait_for_error("not authorized to read topic forbidden")
        stored.wait_until(lambda: stored.pairs == count_pairs(0, 5))
        faulty_broker.deny_topic_access("forbidden", False)
        stored.wait_for_edge_count(8)


def test_election_end_offsets_stay_fixed_as_records_arrive(broker):
    broker.create_topic(partitions=2)
    broker.send_records(make_edges(0, 6))
    stored = InMemoryState()
    with stored.open_source(broker.get_kafka_settings()) as source:
        stored.wait_until(lambda: source.has_reached_election_offsets(stored.positions))
        assert stored.offsets == [3, 3]
        broker.send_records(make_edges(6, 12))
        wait_until(lambda: all(source.lags.values()), "the lag")
        assert source.has_reached_election_offsets(stored.positions) and not source.is_caught_up
        assert not source.has_reached_election_offsets(
            stored.positions | {f"{broker.topic}:1": {"offset": 2}}
        )


def test_election_end_offsets_are_queried_lazily(broker, monkeypatch):
    calls, fetch_end_offsets = [], TopicReader.fetch_end_offsets
    monkeypatch.setattr(
        TopicReader,
        "fetch_end_offsets",
        lambda reader: calls.append(1) or fetch_end_offsets(reader),
    )
    broker.create_topic()
    stored = InMemoryState()
    with stored.open_source(broker.get_kafka_settings()) as source:
        stored.wait_until(lambda: source.epoch and source.is_caught_up)
        broker.send_records(make_edges(0, 3))
        stored.wait_for_edge_count(3)
        assert not calls
        stored.wait_until(lambda: source.has_reached_election_offsets(stored.positions))


def test_standby_refreshes_end_offsets_on_takeover(monkeypatch):
    monkeypatch.setattr(source_module, "_END_OFFSET_INTERVAL_SECONDS", 600)
    with closing(MockBroker(2)) as broker:
        broker.create_topic()
        broker.set_leader(0, 1)
        broker.set_coordinator(2)
        broker.send_records(make_edges(0, 4))
        first, second = InMemoryState(), InMemoryState()
        with first.open_source(broker.get_kafka_settings()) as writer:
            first.wait_until(lambda: writer.epoch and writer.is_caught_up and first.pairs)
            second.positions = dict(first.positions)
            with second.open_source(broker.get_kafka_settings()) as standby:
                wait_until(
                    lambda: standby.is_standby and list(standby.lags.values()) == [0], "standby"
                )
                broker.send_records(make_edges(4, 10))
                first.wait_for_edge_count(10)
                broker.set_latency(1, 400)  # 400 ms exceeds the poll timeout
                writer.close()
                wait_until(
                    lambda: standby.has_reached_election_offsets(first.positions), "the election"
                )
                assert (
                    not standby.has_reached_election_offsets(second.positions)
                    and not standby.is_caught_up
                )


def test_topic_without_read_permission_does_not_block_others(faulty_broker, monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.kafka.consumer.reader._AUTHORIZATION_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(
        "ripplewalk.stream.kafka.consumer.reader._AUTHORIZATION_ERROR_TTL_SECONDS", 1
    )
    connections, connect = [], TopicReader.connect_consumer
    monkeypatch.setattr(
        TopicReader, "connect_consumer", lambda reader: connections.append(1) or connect(reader)
    )
    topics = [faulty_broker.create_topic(), faulty_broker.create_topic("unreadable")]
    faulty_broker.send_records(make_edges(0, 5))
    faulty_broker.send_records(make_edges(5, 8), "unreadable")
    stored = InMemoryState()
    with Gateway(faulty_broker) as gateway:
        gateway.unreadable = {"unreadable"}
        options = faulty_broker.options | {"enable_incremental_fetch_sessions": False}
        with stored.open_source(
            faulty_broker.get_kafka_settings(topics=topics, options=options)
        ) as source:
            stored.wait_for_error("not authorized to read topic unreadable")
            stored.wait_until(lambda: stored.pairs == count_pairs(0, 5) and source.epoch)
            gateway.unreadable = set()
            stored.wait_for_edge_count(8)
    assert len(connections) == 1


def test_unauthorized_erasures_topic_does_not_block_reading(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    faulty_broker.deny_topic_access(faulty_broker.get_kafka_settings().erasures_topic)
    assert InMemoryState().read_all(faulty_broker.get_kafka_settings()).pairs == count_pairs(0, 5)


def test_compressed_batch_with_many_edges_is_delivered_in_chunks(broker):
    broker.create_topic()
    packed = [[{"src": "a", "dst": "b"}] * 10_000] * 40
    large_batch_options = {"batch_size": 64 << 20, "max_request_size": 64 << 20}
    for records in (packed[:4], packed[4:]):  # the first batch is just below CHUNK_BYTES
        broker.send_records(records, compression_type="gzip", **large_batch_options)
    sizes = []
    with InMemoryState().open_source(broker.get_kafka_settings(), dry_run=True) as source:
        while sum(sizes) < 400_000:
            sizes.append(len(source.read_batch(60).events))
    # For any producer batching, a chunk is under CHUNK_BYTES plus one decompressed chunk.
    assert max(sizes) <= 2 * CHUNK_BYTES // len(json.dumps(packed[0])) * 10_000
