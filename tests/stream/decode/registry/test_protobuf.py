import base64

import pytest
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessageClass

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, REMOVE
from ripplewalk.stream.decode.registry import RegistryUnavailable
from tests.stream.decode.protos import compile_protos
from tests.stream.decode.registries import create_reader, create_writer, get_pairs

pytestmark = pytest.mark.fast

USER = "package people; message User { uint64 id = 1; }"
SHOP = """package shop;
import "user.proto";
import "confluent/meta.proto";
import "confluent/type/decimal.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/date.proto";
import "google/type/money.proto";
message Edge { string src = 1; int64 dst = 2; double weight = 3; int64 time = 4; }
message Payment {
  map<string, string> labels = 1;
  message Refund { string src = 1; string dst = 2; }
  enum Kind { ADD = 0; REMOVE = 1; }
  people.User user = 2;
  google.protobuf.StringValue card = 3;
  confluent.type.Decimal amount = 4 [(confluent.field_meta) = {doc: "paid"}];
  google.protobuf.Timestamp at = 5;
  Kind op = 6;
  google.type.Date day = 7;
  google.type.Money price = 8;
  repeated string tags = 9;
  optional double weight = 10;
}"""
PAYMENT = {"user": {"id": 2**64 - 1}, "card": {"value": "007"}}


@pytest.fixture
def message_types(tmp_path):
    types = compile_protos(tmp_path, user=USER, shop=SHOP)
    refund = types["shop.Payment"].DESCRIPTOR.nested_types_by_name["Refund"]
    return types | {"shop.Payment.Refund": GetMessageClass(refund)}


@pytest.fixture
def serialize_proto(empty_registry, message_types):
    def serialize_message(name, **fields):
        message_type = message_types[f"shop.{name}"]
        serialize = create_writer(
            empty_registry, lambda client, conf: ProtobufSerializer(message_type, client, conf)
        )
        return serialize(message_type(**fields))[0]

    return serialize_message


def create_payment_decoder(registry, **mapping):
    return create_reader(
        registry, **{"format": "protobuf", "src": "user.id", "dst": "card"} | mapping
    )


def test_message_indexes_select_type(empty_registry, serialize_proto):
    values = (
        serialize_proto("Edge", src="a", dst=1),
        serialize_proto("Payment.Refund", src="b", dst="c"),
    )
    assert (values[0][5:6], values[1][5:8]) == (b"\0", b"\4\2\2")
    invalid_index = values[0][:5] + b"\2\x12"
    events, (reject,), _ = create_reader(empty_registry, format="protobuf")(*values, invalid_index)
    assert get_pairs(events) == [("a", "1"), ("b", "c")]
    assert "no message at the indexes [9]" in reject.reason


def test_decodes_references_and_well_known_types(empty_registry, serialize_proto):
    value = serialize_proto(
        "Payment",
        **PAYMENT,
        amount={"value": b"\0\xfa", "scale": 2},
        at={"seconds": 1_700_000_000, "nanos": 500_000_000},
        day={"year": 2024, "month": 1, "day": 1},
        price={"units": 3, "nanos": 250_000_000},
        labels={"shop": "s1"},
    )
    removal = serialize_proto("Payment", **PAYMENT, op="REMOVE")
    events = create_payment_decoder(empty_registry, weight="amount", time="at", time_unit="ms")(
        value, removal
    )[0]
    assert get_pairs(events) == [(str(2**64 - 1), "007")] * 2
    assert (events.weight.tolist(), events.time.tolist()) == ([2.5, 1], [1_700_000_000.5, 1])
    assert events.op.tolist() == [ADD, REMOVE]
    events = create_payment_decoder(empty_registry, dst="labels.shop", weight="price", time="day")(
        value
    ).events
    assert (events.dst, events.weight[0], events.time[0]) == (["s1"], 3.25, 1704067200)


def test_implicit_zero_is_valid_id_but_missing_time_or_weight(empty_registry, serialize_proto):
    value = serialize_proto("Edge", src="a")
    events = create_reader(empty_registry, format="protobuf")(value).events
    assert (get_pairs(events), events.weight[0], events.time[0]) == ([("a", "0")], 1, 1)
    signed = create_reader(empty_registry, format="protobuf", nonpositive_weights="remove")
    assert signed(value).events.op.tolist() == [REMOVE]


@pytest.mark.parametrize(
    ("mapping", "fields", "reason"),
    [
        ({}, {"user": None}, "user.id is missing"),
        ({}, {"weight": 0}, "weight is 0"),
        ({"src": "user"}, {}, "map one of its fields"),
        ({"src": "user.name"}, {}, "user.name is missing"),
        ({"src": "tags"}, {"tags": ["a"]}, "repeated"),
        ({"src": "amount"}, {"amount": {"value": b"\1", "scale": 1}}, "an integer"),
        ({"src": "amount"}, {"amount": {"value": b"\1", "scale": -(2**31)}}, "not a decimal"),
        ({"time": "at"}, {"at": {"seconds": 2**62}}, "outside the years"),
        ({"time": "day"}, {"day": {"year": 2024}}, "not a date"),
    ],
)
def test_reject_reason_describes_invalid_value(
    empty_registry, serialize_proto, mapping, fields, reason
):
    (reject,) = create_payment_decoder(empty_registry, **mapping)(
        serialize_proto("Payment", **PAYMENT | fields)
    ).rejects
    assert reason in reject.reason


def test_a_descriptor_file_needs_no_registry(tmp_path, serialize_proto, message_types):
    read = create_payment_decoder(
        None, descriptor_file=str(tmp_path / "all.desc"), message="shop.Payment"
    )
    unframed = message_types["shop.Payment"](**PAYMENT).SerializeToString()
    events, rejects, _ = read(
        unframed,
        serialize_proto("Payment", **PAYMENT),
        unframed[:-1],
        serialize_proto("Edge"),
        unframed,
    )
    assert (events.dst, events.offset.tolist()) == (["007"] * 3, [0, 1, 4])
    assert "does not match the Protobuf message shop.Payment" in rejects[0].reason
    assert "message type is shop.Edge" in rejects[1].reason


@pytest.mark.parametrize(
    ("file", "message", "expected_error"),
    [
        ("none.desc", "shop.Edge", "No such file"),
        ("shop.proto", "shop.Edge", "descriptor_set_out"),
        ("all.desc", "Edge", "no message Edge.*shop.Edge"),
    ],
)
@pytest.mark.usefixtures("message_types")
def test_invalid_descriptor_file_fails_at_startup(tmp_path, file, message, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        create_payment_decoder(None, descriptor_file=str(tmp_path / file), message=message)


def test_registry_without_descriptors_raises_instead_of_rejecting(empty_registry, serialize_proto):
    value = serialize_proto("Payment", **PAYMENT)
    empty_registry.has_descriptors = False
    with pytest.raises(RegistryUnavailable, match="descriptor_file"):
        create_payment_decoder(empty_registry)(value)


def test_resolves_relative_type_names_and_rejects_missing_imports(empty_registry):
    def register_schema(imported):
        file = FileDescriptorProto(name="default", syntax="proto3", dependency=[imported])
        fields = file.message_type.add(name="Edge").field
        fields.add(name="src", number=1, type_name="confluent.type.Decimal")
        fields.add(name="dst", number=2, type="TYPE_STRING")
        text = base64.b64encode(file.SerializeToString()).decode()
        return empty_registry.add_schema("edges-value", text, "PROTOBUF") + b"\0\n\3\n\1\7\x12\1b"

    values = map(register_schema, ["confluent/types/decimal.proto", "lost.proto"])
    events, (reject,), _ = create_reader(empty_registry, format="protobuf")(*values)
    assert get_pairs(events) == [("7", "b")]
    assert "imports lost.proto, which is missing" in reject.reason


def test_message_indexes_follow_public_imports(empty_registry, tmp_path):
    edge_source = "package shop; message Other {} message Edge { string src = 1; string dst = 2; }"
    edge_type = compile_protos(tmp_path, edge=edge_source)["shop.Edge"]
    serialized, references = edge_type.DESCRIPTOR.file.serialized_pb, []
    for name in ("edge.proto", "alias.proto"):
        empty_registry.add_schema(
            name, base64.b64encode(serialized).decode(), "PROTOBUF", references
        )
        references = [{"name": name, "subject": name, "version": 1}]
        wrapper = FileDescriptorProto(syntax="proto3", dependency=[name], public_dependency=[0])
        serialized = wrapper.SerializeToString()
    text = base64.b64encode(serialized).decode()
    frame = (
        empty_registry.add_schema("edges-value", text, "PROTOBUF", references) + b"\2\2"
    )  # the suffix encodes the message index list [1], which selects Edge
    value = frame + edge_type(src="a", dst="b").SerializeToString()
    assert get_pairs(create_reader(empty_registry, format="protobuf")(value).events) == [("a", "b")]
