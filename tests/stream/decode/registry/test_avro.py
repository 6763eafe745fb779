import io
from datetime import UTC, datetime
from decimal import Decimal

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ripplewalk.stream.decode.registry import RegistryUnavailable
from tests.stream.decode.registries import create_reader, serve_registry

pytestmark = pytest.mark.fast


def build_record_schema(name, **fields):
    fields = [{"name": key, "type": avro_type} for key, avro_type in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


USER = build_record_schema("User", id="long")
SCHEMA_V1 = build_record_schema("Payment", user=USER, card="string")
SCHEMA_V2 = build_record_schema(
    "Payment",
    card=["null", "string"],
    user=USER,
    weight={"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2},
    time={"type": "long", "logicalType": "timestamp-millis"},
)
UNMAPPED_TIME_SCHEMA = build_record_schema(
    "Payment", user=USER, card="string", ends=["null", SCHEMA_V2["fields"][-1]["type"]]
)
PACKED = {"type": "array", "items": SCHEMA_V1}
USER_REFERENCES = [{"name": "User", "subject": "a/user", "version": 1}]


@pytest.fixture
def registry():
    with serve_registry() as server:
        for schema in (SCHEMA_V1, SCHEMA_V2, PACKED):
            server.add_schema("edges-value", schema)
        server.add_schema(
            "edges-value",
            build_record_schema("Payment", user="User", card="string"),
            "AVRO",
            USER_REFERENCES,
        )
        server.add_schema("edges-value", "", "PROTOBUF")
        server.add_schema("a/user", USER, deleted=True)
        yield server


def create_decoder(registry, **access):
    return create_reader(registry, access, format="avro", src="user.id", dst="card")


def encode_framed(schema_id, schema, datum):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, datum)
    return b"\0" + schema_id.to_bytes(4) + body.getvalue()


PAYMENT = {"user": {"id": 7}, "card": "007"}
VALID_RECORD = encode_framed(1, SCHEMA_V1, PAYMENT)


def test_each_record_uses_its_schema_and_schemas_are_cached(registry):
    decode = create_decoder(registry, user="key", password="secret")
    later = PAYMENT | {"weight": Decimal("2.50"), "time": datetime(2024, 1, 1, tzinfo=UTC)}
    values = (
        VALID_RECORD,
        encode_framed(2, SCHEMA_V2, later),
        encode_framed(3, PACKED, [PAYMENT] * 2),
        encode_framed(4, SCHEMA_V1, PAYMENT),
    )
    decode(*values)
    events, rejects, _ = decode(*values)
    assert (events.src, events.dst, rejects) == (["7"] * 5, ["007"] * 5, [])
    assert events.weight.tolist() == [1, 2.5, 1, 1, 1]
    assert events.time.tolist() == [1, 1704067200, 1, 1, 1]
    paths = [
        *(f"/schemas/ids/{schema_id}" for schema_id in (1, 2, 3, 4)),
        "/subjects/a%2Fuser/versions/1",
    ]
    assert registry.requests == [(path, "Basic a2V5OnNlY3JldA==") for path in paths]


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (b'{"src":1,"dst":2}', "five-byte header"),
        (VALID_RECORD[:-1], "does not match"),
        (VALID_RECORD + b"x", "trailing bytes"),
        (encode_framed(99, SCHEMA_V1, PAYMENT), "did not find the record's schema id"),
        (encode_framed(5, SCHEMA_V1, PAYMENT), "set the topic's format to protobuf"),
        (encode_framed(1, SCHEMA_V1, PAYMENT | {"card": ""}), "card is empty"),
    ],
)
def test_invalid_record_is_rejected(registry, bad, reason):
    events, (reject,), _ = create_decoder(registry)(VALID_RECORD, bad, VALID_RECORD)
    assert events.offset.tolist() == [0, 2]
    assert (reject.offset, reject.raw) == (1, bad)
    assert reason in reject.reason


@pytest.mark.parametrize(
    "fault", [(500, {"error_code": 50001}), (401, {}), (404, "no such page"), (200, "a login page")]
)
def test_registry_error_raises_retryable_exception(registry, fault):
    decode = create_decoder(registry, user="key", password="secret")
    registry.fault = fault
    with pytest.raises(RegistryUnavailable, match="schema registry at") as raised:
        decode(VALID_RECORD)
    assert "secret" not in str(raised.value)
    registry.fault = None
    assert decode(VALID_RECORD).events.src == ["7"]


def test_registry_outage_blocks_only_uncached_schemas(registry):
    decode = create_decoder(registry)
    decode(VALID_RECORD)
    registry.shutdown()
    registry.server_close()
    assert len(decode(VALID_RECORD).events) == 1
    with pytest.raises(RegistryUnavailable, match="cannot be reached"):
        decode(encode_framed(4, SCHEMA_V1, PAYMENT))


def test_arbitrary_bytes_produce_edge_or_reject(registry):
    decode = create_decoder(registry)

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 2), st.binary(max_size=30))
    def check_body(schema_id, body):
        events, rejects, _ = decode(b"\0" + schema_id.to_bytes(4) + body)
        assert len(events) + len(rejects) == 1

    check_body()


@pytest.mark.parametrize("schema_id", [1, 4])
def test_records_of_a_known_schema_are_read_in_one_call(registry, monkeypatch, schema_id):
    decode, read, calls = create_decoder(registry), fastavro.schemaless_reader, []
    values = [
        encode_framed(schema_id, SCHEMA_V1, PAYMENT | {"card": str(index)}) for index in range(100)
    ]
    decode(values[0])
    monkeypatch.setattr(fastavro, "schemaless_reader", lambda *args: calls.append(1) or read(*args))
    assert (decode(*values).events.dst, len(calls)) == (list(map(str, range(100))), 1)


@pytest.mark.parametrize(
    "bad",
    [
        [VALID_RECORD[:-1], VALID_RECORD + b"7"],
        [VALID_RECORD + b"\0"],
        [VALID_RECORD[:-1]],
        [VALID_RECORD + b"\2k" + VALID_RECORD[5:]],
    ],
)
def test_batch_decoding_respects_record_boundaries(registry, bad):
    decode = create_decoder(registry)
    decode(VALID_RECORD)
    for after in ([], [VALID_RECORD]):
        events, rejects, _ = decode(VALID_RECORD, *bad, *after)
        assert events.dst == ["007"] * (1 + len(after))
        assert [reject.raw for reject in rejects] == bad


def test_out_of_range_time_in_unmapped_field_is_ignored(registry):
    frame = registry.add_schema("edges-value", UNMAPPED_TIME_SCHEMA)
    body = io.BytesIO()
    fastavro.schemaless_writer(
        body, UNMAPPED_TIME_SCHEMA, {"user": {"id": 1}, "card": "c", "ends": 2**63 - 1}
    )
    events, rejects, _ = create_decoder(registry)(frame + body.getvalue())
    assert (events.src, events.dst, rejects) == (["1"], ["c"], [])


@pytest.mark.parametrize(
    ("top", "prefix", "suffix"),
    [(["null", "Payment"], b"\2", b""), ({"type": "array", "items": "Payment"}, b"\2", b"\0")],
)
def test_resolves_references_in_union_or_array(registry, top, prefix, suffix):
    to_payment = [{"name": "Payment", "subject": "edges-value", "version": 4}]
    value = (
        registry.add_schema("edges-value", top, "AVRO", to_payment)
        + prefix
        + VALID_RECORD[5:]
        + suffix
    )
    events, rejects, _ = create_decoder(registry)(value, value)
    assert (events.src, events.dst, rejects) == (["7"] * 2, ["007"] * 2, [])


def test_a_stored_schema_with_invalid_defaults_is_read(registry):
    schema = build_record_schema("Payment", user=USER, card="string")
    schema["fields"] = [field | {"default": None} for field in schema["fields"]]
    assert create_decoder(registry)(
        registry.add_schema("edges-value", schema) + VALID_RECORD[5:]
    ).events.src == ["7"]


@pytest.mark.parametrize("subject", [None, ":.eu:edges-value"])
def test_schema_id_and_references_resolve_in_topic_context(empty_registry, subject):
    registry = empty_registry
    registry.add_schema("a/user", build_record_schema("User", id="string"))
    registry.add_schema("other-value", build_record_schema("Other", x="long"))
    registry.add_schema(":.eu:a/user", USER)
    payment = build_record_schema("Payment", user="User", card="string")
    value = (
        registry.add_schema(":.eu:edges-value", payment, "AVRO", USER_REFERENCES) + VALID_RECORD[5:]
    )
    read = create_reader(registry, format="avro", src="user.id", dst="card", subject=subject)
    assert read(value).events.src == ["7"]


def test_a_decimal_id_is_not_rounded_to_its_declared_precision(registry):
    narrow = {"type": "bytes", "logicalType": "decimal", "precision": 2, "scale": 0}
    frame = registry.add_schema(
        "edges-value", build_record_schema("Payment", user=USER, card=narrow)
    )
    assert create_decoder(registry)(frame + b"\x0e\x04\x30\x39").events.dst == ["12345"]


@pytest.mark.parametrize(
    ("schema", "references", "reason"),
    [
        (build_record_schema("Payment", user="Nobody"), [], "schema is not valid"),
        (SCHEMA_V1, [USER_REFERENCES[0] | {"version": 2}], "did not find version 2 of a/user"),
    ],
)
def test_invalid_schema_rejects_only_its_records(registry, schema, references, reason):
    bad = registry.add_schema("edges-value", schema, "AVRO", references) + VALID_RECORD[5:]
    events, (reject,), _ = create_decoder(registry)(bad, VALID_RECORD)
    assert (events.offset.tolist(), reject.raw) == ([1], bad)
    assert reason in reject.reason


def test_decodes_big_decimal_ids_and_weights(empty_registry):
    big_decimal = {"type": "bytes", "logicalType": "big-decimal"}
    schema = build_record_schema(
        "Edge", src=big_decimal, dst="string", weight=["null", big_decimal]
    )
    empty_registry.add_schema("edges-value", schema)
    # The decimals encode 12345 with scale 0, 250 with scale 2, and a truncated value.
    edge = {"src": b"\x04\x30\x39\x00", "dst": "b", "weight": b"\x04\x00\xfa\x04"}
    values = encode_framed(1, schema, edge), encode_framed(1, schema, edge | {"src": b"\x04\x30"})
    batch = create_reader(empty_registry, format="avro")(*values)
    assert (batch.events.src, batch.events.weight.tolist()) == (["12345"], [2.5])
    assert "not a big-decimal" in batch.rejects[0].reason
