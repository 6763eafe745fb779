import json
from collections import defaultdict

import pytest
from kafka import errors
from kafka.partitioner.default import murmur2
from kafka.protocol.producer import ProduceRequest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import ADD, ERASE, REMOVE, Events
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.producer import feeder as feeder_module
from ripplewalk.stream.kafka.producer.feeder import EventProducer
from tests.stream.kafka.readers import InMemoryState


def feed_events(broker, events, directed=False, **options):
    with EventProducer(
        broker.get_kafka_settings(), Encoder(InputSettings()), directed, **options
    ) as feeder:
        feeder.send_events(events)
        feeder.flush()
    return feeder


def read_unpacked_events(broker):
    return [
        (record.partition, json.loads(line))
        for record in broker.read_records()
        for line in record.value.splitlines()
    ]


def test_feed_creates_topic_and_reports_invalid_lines(ripplewalk, admin_broker, tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst,weight\n007,张三,2\na,b,-1\nb,c,1\n", "utf-8")
    result = ripplewalk("feed", "edges.csv", settings=admin_broker.get_cli_settings(), status=3)
    assert result.stdout == f"sent 2 edges in 2 records to topic {admin_broker.topic}\n"
    assert "line 3" in result.stderr
    stored = InMemoryState().read_all(admin_broker.get_kafka_settings(), dry_run=True)
    assert set(stored.pairs) == {("007", "张三"), ("b", "c")}
    admin_broker.delete_topic()


def test_feed_packs_stdin_and_reports_unreachable_broker(ripplewalk, faulty_broker):
    lines = "".join(f"a{index} b\n" for index in range(10))
    faulty_broker.create_topic()
    ripplewalk("feed", "-", "--pack", 4, settings=faulty_broker.get_cli_settings(), input=lines)
    assert [len(record.value.splitlines()) for record in faulty_broker.read_records()] == [4, 4, 2]
    faulty_broker.stop_broker()
    settings = faulty_broker.get_cli_settings(options={"bootstrap_timeout_ms": 200})
    result = ripplewalk("feed", "-", settings=settings, input=lines, status=1)
    assert f"cannot reach Kafka at {faulty_broker.brokers[0]}" in result.stderr


@pytest.mark.parametrize("pack", [1, 7])
def test_undirected_pair_stays_ordered_in_one_partition(broker, pack):
    broker.create_topic(partitions=5)
    left, right = ([f"{side}{index}" for index in range(40)] for side in "ab")
    ops = [ADD] * 40 + [REMOVE] * 40
    assert (
        feed_events(
            broker, Events.from_columns(left + right, right + left, op=ops), pack=pack
        ).delivered_count
        == 80
    )
    histories = defaultdict(list)
    for partition, event in read_unpacked_events(broker):
        key = "\t".join(sorted((event["src"], event["dst"]))).encode()
        assert partition == (murmur2(key) & 0x7FFFFFFF) % 5
        histories[key].append(event.get("op", "add"))
    assert list(histories.values()) == [["add", "remove"]] * 40


def test_directed_pair_key_preserves_endpoint_order(broker):
    broker.create_topic()
    feed_events(broker, Events.from_columns(["b"], ["a"]), directed=True)
    assert [record.key for record in broker.read_records()] == [b"b\ta"]


def test_erase_is_sent_once_with_timestamp_between_adjacent_events(broker):
    broker.create_topic(partitions=3)
    others = [f"b{index}" for index in range(30)]
    ops = [ADD] * 30 + [ERASE] + [ADD] * 30
    feed_events(broker, Events.from_columns(["a"] * 61, [*others, "a", *others], op=ops))
    records = broker.read_records()
    [erased_at] = [record.timestamp for record in records if b"erase" in record.value]
    assert sum(record.timestamp < erased_at for record in records) == 30
    assert sum(record.timestamp > erased_at for record in records) == 30


def test_packed_record_is_below_broker_size_limit(broker):
    broker.create_topic()
    feed_events(broker, Events.from_columns(["a" * 1000] * 1000, ["b" * 1000] * 1000), pack=1000)
    assert max(len(record.value) for record in broker.read_records()) < 1_000_000
    assert len(read_unpacked_events(broker)) == 1000


def test_rate_limit_throttles_edges(broker, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(feeder_module, "time", clock := Clock())
    broker.create_topic()
    feed_events(broker, Events.from_columns(["a"] * 101, ["b"] * 101), rate=50)
    assert clock.now == pytest.approx(2)


def test_feed_retries_transient_error_and_raises_on_permanent_error(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.inject_errors(ProduceRequest, errors.NotLeaderForPartitionError)
    assert feed_events(faulty_broker, Events.from_columns(["a"], ["b"])).delivered_count == 1
    faulty_broker.inject_errors(ProduceRequest, errors.TopicAuthorizationFailedError)
    with pytest.raises(RipplewalkError, match="TopicAuthorizationFailed"):
        feed_events(faulty_broker, Events.from_columns(["c"], ["d"]))
    assert len(faulty_broker.read_records()) == 1


def test_empty_file_argument_is_rejected(ripplewalk, broker):
    assert (
        "FILE is empty"
        in ripplewalk("feed", "", settings=broker.get_cli_settings(), status=2).stderr
    )
