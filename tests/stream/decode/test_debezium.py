import base64
import json
import re
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from ripplewalk.engine.events import ADD, REMOVE
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.decode.decoder import Decoder
from tests.stream.decode.protos import compile_protos
from tests.stream.decode.registries import create_reader, get_pairs
from tests.stream.decode.registry.test_avro import build_record_schema, encode_framed
from tests.support.engines import create_test_engine

pytestmark = pytest.mark.fast

DECIMAL = "org.apache.kafka.connect.data.Decimal"
NEW_YEAR = 1704067200
TIMES = [
    ("io.debezium.time.Date", NEW_YEAR // 86400),
    ("io.debezium.time.Timestamp", NEW_YEAR * 10**3),
    ("io.debezium.time.MicroTimestamp", NEW_YEAR * 10**6),
    ("io.debezium.time.NanoTimestamp", NEW_YEAR * 10**9),
]
COLUMNS = {"src": "a", "dst": "b", "weight": "w", "time": "t"}
# Encoded decimals: a = 12345, b = 7 (variable scale), w = 2.50.
ROW = {"a": b"\x30\x39", "b": {"scale": 1, "value": b"\x46"}, "w": b"\0\xfa"}


def encode_json(value):
    return json.dumps(value, default=lambda data: base64.b64encode(data).decode()).encode()


def build_row_mapping(parent="after"):
    return {role: f"{parent}.{column}" for role, column in COLUMNS.items()}


def encode_with_schema(row, time_type="", scale="0"):
    fields = [
        {"field": "a", "type": "bytes", "name": DECIMAL, "parameters": {"scale": scale}},
        {"field": "b", "type": "struct", "name": "io.debezium.data.VariableScaleDecimal"},
        {"field": "w", "type": "bytes", "name": DECIMAL, "parameters": {"scale": "2"}},
        {"field": "t", "type": "int64", "name": time_type},
    ]
    schema = {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": fields}]}
    return encode_json({"schema": schema, "payload": {"after": row}})


def build_json_case(_, time_type, row):
    return encode_with_schema(row, time_type), build_row_mapping("payload.after")


def build_json_schema_case(registry, time_type, row):
    def build_decimal(scale):
        return {"type": "number", "title": DECIMAL, "connect.parameters": {"scale": scale}}

    columns = {
        "a": {"oneOf": [{"type": "null"}, build_decimal("0")]},
        "w": {"$ref": "#/definitions/money"},
        "t": {"type": "integer", "title": time_type},
    }
    schema = {"properties": columns, "definitions": {"money": build_decimal("2")}}
    registry.add_schema("row", schema, "JSON")
    after = {"oneOf": [{"type": "null"}, {"$ref": "row.json"}, {"$ref": "#/properties/after"}]}
    to_row = [{"name": "row.json", "subject": "row", "version": 1}]
    frame = registry.add_schema("edges-value", {"properties": {"after": after}}, "JSON", to_row)
    return frame + encode_json({"after": row}), build_row_mapping() | {"format": "json_schema"}


def build_avro_case(registry, time_type, row):
    def build_decimal(scale):
        return {"type": "bytes", "connect.name": DECIMAL, "connect.parameters": {"scale": scale}}

    value = build_record_schema(
        "Value",
        a=build_decimal("0"),
        b=build_record_schema("VariableScaleDecimal", scale="int", value="bytes"),
        w=["null", build_decimal("2") | {"logicalType": "decimal", "scale": 2, "precision": 64}],
        t=["null", {"type": "long", "connect.name": time_type}],
    )
    schema = build_record_schema("Envelope", before=["null", value], after=["null", "Value"])
    schema["namespace"] = "app.public.follows"
    registry.add_schema("edges-value", schema)
    return encode_framed(1, schema, {"after": row}), build_row_mapping() | {"format": "avro"}


@pytest.mark.parametrize("write", [build_json_case, build_json_schema_case, build_avro_case])
@pytest.mark.parametrize(("time_type", "time"), TIMES)
def test_schema_determines_field_types(empty_registry, write, time_type, time):
    value, mapping = write(empty_registry, time_type, ROW | {"t": time})
    events, rejects, _ = create_reader(empty_registry, **mapping, time_unit="ms")(value)
    assert (get_pairs(events), rejects) == ([("12345", "7")], [])
    assert (events.weight[0], events.time[0]) == (2.5, NEW_YEAR)


def test_each_json_record_uses_its_embedded_schema():
    events, rejects, _ = create_reader(**build_row_mapping("payload.after"))(
        encode_with_schema(ROW),
        encode_with_schema(ROW, scale="-1"),
        encode_with_schema(ROW | {"a": 5}),
        encode_json({"payload": {"after": {"a": "ann", "b": "bob"}}}),
        encode_with_schema(ROW, scale="1"),
        encode_with_schema(ROW | {"a": "not base64"}),
        encode_with_schema(ROW, scale=None),
    )
    assert events.src == ["12345", "123450", "5", "ann"]
    for reject, reason in zip(rejects, ["an integer", "not a decimal", "no scale"], strict=True):
        assert reason in reject.reason


def test_decodes_protobuf_decimals_and_times(tmp_path):
    source = """import "confluent/type/decimal.proto";
    message Envelope {
      message VariableScaleDecimal { int32 scale = 1; bytes value = 2; }
      message Value {
        confluent.type.Decimal a = 1; VariableScaleDecimal b = 2; int64 t = 3; int32 day = 4;
      }
      Value after = 1;
    }"""
    row = {"a": {"value": ROW["a"]}, "b": ROW["b"], "t": NEW_YEAR * 10**6, "day": TIMES[0][1]}
    value = compile_protos(tmp_path, row=source)["Envelope"](after=row).SerializeToString()
    file = {"descriptor_file": str(tmp_path / "all.desc"), "message": "Envelope"}
    for time in ({}, {"time": "after.day", "field_types": {"after.day": "date"}}):
        events = create_reader(format="protobuf", **file, **build_row_mapping() | time)(
            value
        ).events
        assert (get_pairs(events), events.time[0]) == ([("12345", "7")], NEW_YEAR)


def encode_schemaless(*ids):
    return [
        encode_json({"after": {"a": vertex_id, "b": 1, "t": NEW_YEAR * 10**6}}) for vertex_id in ids
    ]


@pytest.mark.parametrize("first", [1, 12345, 100_000, 10**9, 10**13, 2**63])
def test_schemaless_decimal_requires_declared_scale(first):
    ids = range(first, first + 300)
    values = encode_schemaless(
        *(vertex_id.to_bytes(vertex_id.bit_length() // 8 + 1) for vertex_id in ids)
    )
    events, rejects, _ = create_reader(**build_row_mapping())(*values)
    assert (len(events), len(rejects)) == (0, 300)
    assert "field_types" in rejects[0].reason
    events = create_reader(**build_row_mapping(), field_types={"after.a": "decimal(0)"})(
        *values
    ).events
    assert (events.src, set(events.time)) == (list(map(str, ids)), {NEW_YEAR})


def test_one_non_base64_value_does_not_disable_decimal_detection():
    read = create_reader(**build_row_mapping())
    read(*encode_schemaless(7, "not base64"))
    assert len(read(*encode_schemaless(b"\1", b"\2", "Abcd")).rejects) == 3


def test_schemaless_text_ids_are_preserved():
    for ids in (["dave", "John", "AB12", "1234", "deadbeef"], ["McDo", "alice"]):
        assert create_reader(**build_row_mapping())(*encode_schemaless(*ids)).events.src == ids
    declared = create_reader(**build_row_mapping(), field_types={"after.a": "text"})
    assert declared(*encode_schemaless("MDk=")).events.src == ["MDk="]
    assert create_reader()(encode_json({"src": "MDk=", "dst": 1})).events.src == ["MDk="]


def read_documented_config():
    page = (Path(__file__).parents[3] / "docs" / "input.md").read_text()
    return re.search(r"### Debezium.*?```yaml\n(.*?)```", page, re.DOTALL)[1]


def encode_change_event(op, before=None, after=None):
    rows = [row and {"follower": row[0], "followee": row[1]} for row in (before, after)]
    return encode_json({"before": rows[0], "after": rows[1], "op": op, "ts_ms": NEW_YEAR * 1000})


def test_documented_config_decodes_every_change_type():
    (mapping,) = yaml.safe_load(read_documented_config())["input"]["topics"].values()
    events, rejects, _ = create_reader(**mapping)(
        encode_change_event("r", after="ab"),
        encode_change_event("u", "ab", "ac"),
        encode_change_event("d", "ac"),
        None,
        encode_change_event("t"),
        encode_change_event(None, "xy"),
    )
    assert get_pairs(events) == [("a", "b"), ("a", "b"), ("a", "c"), ("a", "c")]
    assert events.op.tolist() == [ADD, REMOVE, ADD, REMOVE]
    assert set(events.time) == {NEW_YEAR}
    assert {(reject.offset, reject.reason[:13]) for reject in rejects} == {(5, "op is missing")}


def test_documented_config_keeps_graph_equal_to_table(tmp_path):
    (tmp_path / "config.yaml").write_text(read_documented_config())
    settings = load_settings(tmp_path / "config.yaml")
    decoder = Decoder(settings.input, topic="app.public.follows")
    redelivered = [
        encode_change_event("c", after="ac"),
        encode_change_event("u", "ac", "ad"),
        encode_change_event("c", after="cd"),
    ]
    mutual = [
        encode_change_event("r", after="ab"),
        encode_change_event("c", after="ba"),
        encode_change_event("d", "ab"),
        None,
    ]
    values = [*mutual, *redelivered, *redelivered, encode_change_event("r", after="ba")]
    events, rejects, _ = decoder.decode_records(values, range(len(values)), [0] * len(values))
    with closing(create_test_engine(graph=settings.graph)) as engine:
        engine.apply_events(events)
        vertex_ids, edges = engine.ids.vertex_ids, engine.graph.get_edges_in_range(0, 4).tolist()
        actual = {vertex_ids[src] + vertex_ids[dst]: weight for src, dst, weight, *_ in edges}
    assert (actual, rejects) == ({"ba": 1, "ad": 1, "cd": 1}, [])


@pytest.mark.parametrize(
    ("text", "expected_offset"),
    [
        ("2024-01-31Z", 0),
        ("2024-01-31+01:00", -3600),
        ("2024-01-31-05:00", 18_000),
        ("2024-01-31T00:00:01.500000000Z", 1.5),
    ],
)
def test_parses_isostring_times(text, expected_offset):
    events = create_reader()(
        json.dumps({"src": "a", "dst": "b", "time": text}).encode(),
    ).events
    assert events.time.tolist() == [1_706_659_200 + expected_offset]
