import json

import pytest
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from hypothesis import given, settings
from hypothesis import strategies as st

from ripplewalk.stream.decode.registry import RegistryUnavailable
from tests.stream.decode.protos import compile_protos
from tests.stream.decode.registries import create_reader, create_writer, get_pairs
from tests.stream.decode.registry.test_avro import build_record_schema

pytestmark = pytest.mark.fast

HEADER = "__value_schema_id"
AVRO = json.dumps(build_record_schema("Edge", src="long", dst="string"))
JSON = json.dumps({"title": "Edge", "type": "object", "properties": {"src": {"type": "integer"}}})


@pytest.fixture(params=["avro", "json_schema", "protobuf"])
def topic(request, empty_registry, tmp_path):
    """Return a topic's decoder, and a function that encodes an edge with Confluent's serializer."""
    edge = dict
    if request.param == "protobuf":
        source = "message Other {} message Edge { int64 src = 1; string dst = 2; }"
        edge = compile_protos(tmp_path, edge=source)["Edge"]

    def create_serializer(client, conf):
        if request.param == "avro":
            return AvroSerializer(client, AVRO, conf=conf)
        if request.param == "protobuf":
            return ProtobufSerializer(edge, client, conf)
        return JSONSerializer(JSON, client, conf=conf)

    writers = [
        create_writer(empty_registry, create_serializer, in_header) for in_header in (False, True)
    ]

    def serialize_edge(src, dst, in_header=False):
        return writers[in_header](edge(src=src, dst=dst))

    return create_reader(empty_registry, format=request.param, tombstones="skip"), serialize_edge


@pytest.mark.parametrize("in_header", [[0, 0, 0], [1, 1, 1], [0, 1, 0], [1, 0, 1]])
def test_reads_schema_id_from_value_or_header(topic, in_header):
    read, write = topic
    # An Avro datum whose src is 0 starts with a zero byte, as a frame does.
    first, *others = (write(src, "b", flag) for src, flag in enumerate(in_header))
    events, rejects, _ = read(first, None, *others)
    assert (get_pairs(events), rejects) == ([("0", "b"), ("1", "b"), ("2", "b")], [])
    assert events.offset.tolist() == [0, 2, 3]


def test_accepts_id_in_header_and_guid_in_value(topic):
    read, write = topic
    (framed, _), (body, headers) = write(1, "b"), write(1, "b", in_header=True)
    decoded = read((body, {HEADER: framed.removesuffix(body)}), headers[HEADER] + body)
    assert (get_pairs(decoded.events), decoded.rejects) == ([("1", "b")] * 2, [])


def test_rejects_only_invalid_record(topic):
    read, write = topic
    good, (body, headers) = write(1, "b")[0], write(1, "b", in_header=True)
    bad = [
        (b"", {}, "no schema id"),
        (b"\0\0\0", {}, "truncated"),
        (b"\0\x90" + good[2:], {}, "negative"),
        (b"\0\x10" + good[2:], {}, "did not find the record's schema id"),
        (b"\1" + b"\7" * 16 + good[5:], {}, "did not find the record's schema id"),
        (good[:-1], {}, "not"),
        (write(1, "")[0], {}, "dst is empty"),
        (body, {HEADER: b"17"}, "is not a schema id"),
        (body, {HEADER: headers[HEADER] + b"x"}, "is not a schema id"),
    ]
    for value, headers, reason in bad:
        for before in ([], [good]):
            events, (reject,), _ = read(*before, (value, headers), good)
            assert get_pairs(events) == [("1", "b")] * (len(before) + 1)
            assert (reject.offset, reject.raw) == (len(before), value)
            assert reason in reject.reason
        assert len(read((value, headers)).rejects) == 1
    assert not len(read(None).events)


def test_arbitrary_bytes_after_schema_id_do_not_raise(topic):
    read, write = topic
    good = write(1, "b")[0]

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.integers(5, len(good)), st.binary(max_size=20))
    def check_suffix(prefix_length, tail):
        assert get_pairs(read(good[:prefix_length] + tail, good).events)[-1] == ("1", "b")

    check_suffix()


def test_unsupported_guid_is_rejected_but_wrong_url_raises(empty_registry):
    read, value = create_reader(empty_registry, format="avro"), b"\1" + b"x" * 20
    empty_registry.has_guids = False
    assert "GUID" in read(value).rejects[0].reason
    empty_registry.fault = 404, "no such page"
    with pytest.raises(RegistryUnavailable):
        read(value)


def test_reject_reason_for_framed_json_suggests_json_schema(empty_registry):
    value = empty_registry.add_schema("edges-value", JSON, "JSON") + b'{"src":1,"dst":2}'
    for wrong in ("json", "avro", "protobuf"):
        assert create_reader(empty_registry, format=wrong)(value).rejects
    assert "json_schema" in create_reader()(value).rejects[0].reason
    assert "to json_schema" in create_reader(empty_registry, format="avro")(value).rejects[0].reason
    assert get_pairs(create_reader(empty_registry, format="json_schema")(value).events) == [
        ("1", "2")
    ]
