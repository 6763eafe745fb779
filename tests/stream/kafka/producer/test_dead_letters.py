import json
from contextlib import closing

from kafka import errors
from kafka.protocol.producer import ProduceRequest

from ripplewalk.stream.kafka.clients import make_producer
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges


def test_rejected_records_are_copied_once_and_unchanged(broker):
    broker.create_topic()
    dead_letter_topic = broker.create_topic(broker.generate_unique_name("dead"))
    packed = json.dumps([{"src": "x"}, *make_edges(1, 2), {"dst": "y"}]).encode()
    broker.send_records([*make_edges(0, 1), b"\xff\x00 not JSON", None, packed], key=b"key")
    stored = InMemoryState().read_all(broker.get_kafka_settings(dead_letters=dead_letter_topic))
    stored.read_all(broker.get_kafka_settings(dead_letters=dead_letter_topic))
    dead_letters = broker.read_records(dead_letter_topic)
    assert [dead_letter.value for dead_letter in dead_letters] == [
        b"\xff\x00 not JSON",
        None,
        packed,
    ]
    assert {dead_letter.key for dead_letter in dead_letters} == {b"key"}
    headers = [dict(dead_letter.headers) for dead_letter in dead_letters]
    assert [header["ripplewalk.offset"] for header in headers] == [b"1", b"2", b"3"]
    assert [header["ripplewalk.rejected"] for header in headers] == [b"all", b"all", b"part"]
    assert b"null" in headers[1]["ripplewalk.reason"]
    assert stored.pairs == count_pairs(0, 2)


def test_non_utf8_header_name_is_copied_with_replacement_character(broker):
    class Latin1(str):
        def encode(self, *_):
            return super().encode("latin-1")

    broker.create_topic()
    dead_letter_topic = broker.create_topic(broker.generate_unique_name("dead"))
    with closing(make_producer(broker.get_kafka_settings())) as producer:
        producer.send(broker.topic, b"bad", headers=[(Latin1("café"), b"1")]).get(60)
    broker.send_records(make_edges(0, 3))
    assert InMemoryState().read_all(
        broker.get_kafka_settings(dead_letters=dead_letter_topic)
    ).pairs == count_pairs(0, 3)
    [dead_letter] = broker.read_records(dead_letter_topic)
    assert (dead_letter.value, dead_letter.headers[0]) == (b"bad", ("caf\ufffd", b"1"))


def test_position_does_not_advance_until_dead_letter_is_acknowledged(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.send_records([b"bad", *make_edges(0, 3)])
    stored = InMemoryState()
    with stored.open_source(faulty_broker.get_kafka_settings(dead_letters="dead")):
        stored.wait_for_error("cannot write to the dead-letter topic dead")
        assert stored.offsets in ([], [0])
        faulty_broker.create_topic("dead")
        stored.wait_for_edge_count(3)
    assert [dead_letter.value for dead_letter in faulty_broker.read_records("dead")] == [b"bad"]


def test_topic_is_created_and_oversized_dead_letter_is_marked_omitted(admin_broker):
    admin_broker.create_topic()
    admin_broker.send_records([b"x" * 5000])
    dead_letter_topic = admin_broker.generate_unique_name("dead")
    options = admin_broker.options | {"max_request_size": 2000}
    stored = InMemoryState()
    with stored.open_source(
        admin_broker.get_kafka_settings(dead_letters=dead_letter_topic, options=options)
    ):
        stored.wait_until(lambda: stored.rejects)
    (dead_letter,) = admin_broker.read_records(dead_letter_topic)
    assert (dead_letter.value, dict(dead_letter.headers)["ripplewalk.omitted"]) == (
        b"",
        b"too large",
    )


def test_dead_letter_over_broker_size_limit_does_not_block_topic(faulty_broker):
    faulty_broker.create_topic()
    faulty_broker.create_topic("dead")
    faulty_broker.send_records([b"bad", *make_edges(0, 3)])
    faulty_broker.inject_errors(ProduceRequest, errors.MessageSizeTooLargeError)
    assert InMemoryState().read_all(
        faulty_broker.get_kafka_settings(dead_letters="dead")
    ).pairs == count_pairs(0, 3)
    assert "ripplewalk.omitted" in dict(faulty_broker.read_records("dead")[0].headers)
