import json
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, ERASE, MAX_ID_BYTES, MAX_WEIGHT, REMOVE, Events
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.decode.formats.entries import MAX_ENTRIES_PER_RECORD, MAX_RECORD_BYTES
from ripplewalk.stream.decode.settings import InputSettings

property_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def decode_records(*records, ignore=(), topic=None, **mapping):
    values = [
        record if isinstance(record, bytes | None) else json.dumps(record).encode()
        for record in records
    ]
    offsets = [10 * index for index in range(len(values))]
    timestamps = [1000 * (index + 1) for index in range(len(values))]
    return Decoder(InputSettings(**mapping), ignore, topic).decode_records(
        values, offsets, timestamps
    )


def get_pairs(events):
    return list(zip(events.src, events.dst, strict=True))


AB, CD = b'{"src":"a","dst":"b"}', b'{"src":"c","dst":"d"}'


@pytest.mark.parametrize(
    ("records", "offsets"),
    [
        ([AB, CD], [0, 10]),
        ([b"[%s,%s]" % (AB, CD)], [0, 0]),
        ([b"[]", b"[%s]" % AB, CD], [10, 20]),
        ([b"%s\r\n\n%s\n" % (AB, CD)], [0, 0]),
        ([b"\xef\xbb\xbf" + AB, json.dumps([json.loads(CD)], indent=2).encode()], [0, 10]),
    ],
)
def test_decodes_objects_arrays_and_json_lines(records, offsets):
    events, rejects, _ = decode_records(*records)
    assert (get_pairs(events), rejects) == ([("a", "b"), ("c", "d")], [])
    assert events.offset.tolist() == offsets
    assert events.time.tolist() == [offset / 10 + 1 for offset in offsets]
    assert events.weight.tolist() == [1, 1]


def test_integer_and_its_string_are_the_same_id():
    ids = [42, 42.0, "42", "042", 2**70, " a ", "é" * 512]
    events, _, _ = decode_records(
        *({"src": vertex_id, "dst": 1, "more": [{}]} for vertex_id in ids)
    )
    assert events.src == ["42", "42", "42", "042", str(2**70), " a ", "é" * 512]


@pytest.mark.parametrize(
    "time",
    [
        1704164645,
        "1704164645",
        "2024-01-02T03:04:05Z",
        "2024-01-02 03:04:05",
        "2024-01-02T04:04:05+0100",
        "2024-01-02T08:34:05.000+05:30",
        "2024-01-02 03:04:05 UTC",
    ],
)
def test_parses_unix_and_iso_times(time):
    record = {"src": 1, "dst": 2, "time": time}
    assert decode_records(record).events.time.tolist() == [1704164645]
    assert decode_records(record, AB).events.time.tolist() == [1704164645, 2]


def test_record_without_timestamp_has_nan_time():
    assert math.isnan(Decoder(InputSettings()).decode_records([AB], [0], [-1]).events.time[0])


def test_decodes_add_remove_and_erase_ops():
    events, rejects, _ = decode_records(
        {"src": "a", "dst": "b", "op": "REMOVE", "weight": 0}, {"src": "a", "op": "erase"}, AB
    )
    assert events.op.tolist() == [REMOVE, ERASE, ADD]
    assert (get_pairs(events), rejects) == ([("a", "b"), ("a", "a"), ("a", "b")], [])


INVALID_RECORDS = [
    (b"oops", "not JSON"),
    (b"3", "Expected `object`"),
    (b"null", "Expected `object`"),
    (b'{"src":"a"}', "dst is missing"),
    (b'{"src":null,"dst":1}', "src is missing"),
    (b'{"src":"","dst":1}', "src is empty"),
    (b'{"src":true,"dst":1}', "text or an integer"),
    (b'{"src":[1],"dst":1}', "text or an integer"),
    (b'{"src":1.5,"dst":1}', "text or an integer"),
    (b'{"src":1e17,"dst":1}', "too large to be exact"),
    (b'{"src":"%s","dst":1}' % ("é" * 513).encode(), "1,026 bytes"),
    (b'{"src":"\\ud800","dst":1}', "not JSON"),
    (b'{"src":"\xff,]","dst":1}', "UTF-8"),
    (b'{"src":1,"dst":2,"weight":NaN}', "NaN"),
    (b'{"src":1,"dst":2,"weight":"nan"}', "above 0"),
    (b'{"src":1,"dst":2,"weight":0}', "above 0"),
    (b'{"src":1,"dst":2,"weight":-1}', "above 0"),
    (b'{"src":1,"dst":2,"weight":1e300}', "at most 1e+30"),
    (b'{"src":1,"dst":2,"weight":1e999}', "out of range"),
    (b'{"src":1,"dst":2,"weight":1%s}' % (b"0" * 400), "must be a number"),
    (b'{"src":1,"dst":2,"weight":true}', "must be a number"),
    (b'{"src":1,"dst":2,"time":"noon"}', "ISO 8601"),
    (b'{"src":1,"dst":2,"time":"inf"}', "infinite"),
    (b'{"src":1,"dst":2,"op":"drop"}', "one of add, remove, erase"),
    (b'{"src":1,"dst":2,"op":{}}', "one of add, remove, erase"),
    (b'{"src":1,"dst":2,"op":"erase"}', "takes no dst"),
    (b'{"src":1,"dst":2,"x":%s}' % (b"[" * 100_000 + b"]" * 100_000), "nested too deeply"),
]


@pytest.mark.parametrize(("bad", "reason"), INVALID_RECORDS, ids=range(len(INVALID_RECORDS)))
def test_rejects_only_invalid_edge(bad, reason):
    for records, offset in (
        ([AB, bad, CD], 10),
        ([b"[]", b"[%s,%s,%s]" % (AB, bad, CD)], 10),
        ([b"[\n  %s,\n  %s,\n  %s\n]" % (AB, bad, CD)], 0),
        ([b"\n".join([bad, AB, CD])], 0),
    ):
        events, (reject,), _ = decode_records(*records)
        assert get_pairs(events) == [("a", "b"), ("c", "d")]
        assert (reject.offset, reject.raw) == (offset, bad)
        assert reason in reject.reason


@pytest.mark.parametrize("prefix", [b"", b'"y":"\\\\","z":"\\"%s",' % (b"]" * 2000)])
@pytest.mark.parametrize("template", [b"%s", b"[%s]", b"%s\n\n"])
def test_nesting_limit_is_exactly_1000_levels(prefix, template):
    def decode_nested(depth):
        value = b"[" * (depth - 1) + b"]" * (depth - 1)
        return decode_records(template % (b'{"src":"a","dst":"b",%s"x":%s}' % (prefix, value)))

    events, rejects, _ = decode_nested(1000)
    assert (get_pairs(events), rejects) == ([("a", "b")], [])
    events, [reject], _ = decode_nested(1001)
    assert not len(events) and "more than 1,000 levels" in reject.reason


def test_brackets_in_strings_do_not_count_as_nesting():
    events, rejects, _ = decode_records({"src": "a", "dst": "b", "x": '"\\' + "[{" * 2000})
    assert (get_pairs(events), rejects) == ([("a", "b")], [])


@pytest.mark.parametrize("field", ["src", "weight", "time", "op"])
def test_mapped_field_at_nesting_limit_is_rejected_by_type(field):
    record = b'{"src":1,"dst":2,"%s":%s}' % (field.encode(), b"[" * 999 + b"]" * 999)
    events, [reject], _ = decode_records(record)
    assert not len(events) and reject.reason.startswith(field)


def test_rejects_null_empty_and_truncated_records():
    events, rejects, _ = decode_records(None, b"", b'[%s,{"src":' % AB, b'{"src":"x\n' + CD)
    assert get_pairs(events) == [("a", "b"), ("c", "d")]
    assert [reject.offset for reject in rejects] == [0, 10, 20, 30]


def test_accepts_record_with_max_entry_count():
    events, rejects, _ = decode_records(b"[%s]" % b",".join([AB] * MAX_ENTRIES_PER_RECORD))
    assert (len(events), rejects) == (MAX_ENTRIES_PER_RECORD, [])


LIMITS_SCRIPT = f"""
import resource
from ripplewalk.stream.decode.decoder import Decoder, InputSettings
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
size = {MAX_RECORD_BYTES}
for kind, value in [
    ("json", b" " * (size + 1)),
    ("json", b'{{"x":' + b"[" * (size - 5)),
    ("json", b"[" + b"{{}}," * (size // 4) + b"{{}}]"),
    ("json", b"[" + b"{{}}," * {MAX_ENTRIES_PER_RECORD} + b"{{}}]"),
    ("json", b"0\\n" * (size // 2)),
    ("json", b'{{"dst":1,"src":"' + b"x" * (size - 20) + b'"}}'),
    ("text", b"a b\\n" * (size // 4)),
    ("text", b"ab " * (size // 3)),
]:
    events, rejects, _ = Decoder(InputSettings(format=kind)).decode_records([value], [0], [0])
    print(len(events), len(rejects), rejects[0].reason)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_records_are_rejected_within_memory_and_cpu_limits():
    run = subprocess.run([sys.executable, "-c", LIMITS_SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    too_many = "100,000 entries"
    reasons = ["16 MiB", "nested", too_many, too_many, too_many, "id limit", too_many, "columns"]
    for line, reason in zip(run.stdout.splitlines(), reasons, strict=True):
        assert line.startswith("0 1 ") and reason in line


PAYMENT = {
    "src": "payer.id",
    "src_prefix": "user:",
    "time": "at",
    "time_unit": "ms",
    "edges": [
        {"dst": "card", "dst_prefix": "card:", "weight": "amount"},
        {"dst": "device.id", "dst_prefix": "device:", "optional": True},
    ],
}


def test_record_produces_multiple_edges_in_order():
    events, rejects, _ = decode_records(
        {"payer": {"id": 1}, "card": 1, "device": {"id": "x"}, "amount": 2.5, "at": 5500},
        {"payer": {"id": 2}, "card": 7, "device": None},
        {"payer": {"id": 3}, "device": {"id": "y"}},
        topics={"payments": PAYMENT},
        topic="payments",
    )
    assert get_pairs(events) == [
        ("user:1", "card:1"),
        ("user:1", "device:x"),
        ("user:2", "card:7"),
        ("user:3", "device:y"),
    ]
    assert events.weight.tolist() == [2.5, 1, 1, 1]
    assert events.time.tolist() == [5.5, 5.5, 2, 3]
    assert [reject.offset for reject in rejects] == [20]
    assert rejects[0].reason == (
        "card is missing: the fields are 'payer.id', 'device.id'. "
        "Set input.topics.NAME.dst to one of them"
    )


def test_op_values_may_be_numbers_and_booleans():
    records = ({"src": 1, "dst": 2, "on": value} for value in (True, False, 0.0))
    events, _, _ = decode_records(*records, op="on", add=True, remove=[False, 0])
    assert events.op.tolist() == [ADD, REMOVE, REMOVE]


@pytest.mark.parametrize("other_op", ["remove", 1, ["add"]])
def test_whitespace_op_is_rejected_regardless_of_other_rows(other_op):
    record = {"src": 1, "dst": 2, "op": " "}
    [expected] = decode_records(record).rejects
    events, rejects, _ = decode_records(record, {"src": 3, "dst": 4, "op": other_op})
    assert "1" not in events.src
    assert rejects[0] == expected


def test_ignored_ids_are_dropped_and_counted_but_can_be_erased():
    events, rejects, ignored = decode_records(
        {"src": "unknown", "dst": 1},
        {"src": 1, "dst": 0},
        {"src": 2, "dst": 1},
        {"src": "unknown", "op": "erase"},
        AB,
        ignore=["unknown", "0", "u:2"],
        src_prefix="u:",
    )
    assert (events.src, rejects, ignored) == (["u:unknown", "u:a"], [], 3)


def test_id_length_limit_includes_prefix():
    assert decode_records({"src": "x" * MAX_ID_BYTES, "dst": 1}, src_prefix="u").rejects


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"format": "avro"}, "registry.url"),
        ({"topics": {"a": {"format": "json_schema"}}}, "registry.url"),
        ({"format": "protobuf"}, "or descriptor_file"),
        ({"format": "protobuf", "descriptor_file": "a"}, "together"),
        ({"descriptor_file": "a", "message": "A"}, "needs the format protobuf"),
        ({"field_types": {"src": "decimal"}}, "decimal.SCALE"),
        ({"field_types": {"scr": "text"}}, "does not read"),
        ({"registry": {"user": "a", "token": "b"}}, "only one"),
        ({"add": ["x"], "remove": ["X"]}, "more than one"),
        ({"src": "user", "dst": "user.id"}, "cannot be a value"),
        ({"edges": [{"scr": "a"}]}, "scr"),
    ],
)
def test_invalid_mapping_fails_validation(mapping, message):
    with pytest.raises(ValidationError, match=message):
        InputSettings(**mapping)


def test_decodes_text_format():
    good = [b"007 NA 2", b" a  b \r\n\nc d 1e1 50\n", "a b\t张三".encode()]
    bad = [b"a", b"a b c", b"a b 1 2 3", b"\xff b", b"\tb\t1", b'{"src":1, "dst":2}', b" "]
    events, rejects, _ = decode_records(*good, *bad, format="text")
    assert get_pairs(events) == [("007", "NA"), ("a", "b"), ("c", "d"), ("a b", "张三")]
    assert events.weight.tolist() == [2, 1, 10, 1]
    assert events.time.tolist() == [1, 2, 50, 3]
    assert [reject.raw for reject in rejects] == bad
    assert get_pairs(decode_records(b"a b,c", format="text", separator="comma").events) == [
        ("a b", "c")
    ]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2), max_leaves=3)
ids = st.sampled_from(["a", 'q"],', "\\", 7]) | values
objects = st.fixed_dictionaries(
    {"src": ids, "dst": ids},
    optional={
        "weight": values,
        "time": values,
        "op": st.sampled_from(["remove", "erase"]) | values,
    },
)


def get_edges_and_rejects(decoded):
    events = decoded.events
    edges = zip(events.src, events.dst, events.weight, events.op, strict=True)
    return list(edges), sorted((reject.raw, reject.reason) for reject in decoded.rejects)


def assert_matches_individual_decoding(batched, entries, **mapping):
    individual = [get_edges_and_rejects(decode_records(entry, **mapping)) for entry in entries]
    assert get_edges_and_rejects(batched) == (
        [edge for edges, _ in individual for edge in edges],
        sorted(reject for _, rejects in individual for reject in rejects),
    )


@property_settings
@given(st.lists(objects, min_size=1, max_size=5))
def test_decoding_is_independent_of_packing(records):
    entries = [json.dumps(record).encode() for record in records]
    for packed in (entries, [b"[%s]" % b",".join(entries)], [b"\n".join(entries)]):
        assert_matches_individual_decoding(decode_records(*packed), entries)


tokens = [AB, b'"src":', b'"\\ud83d"', b"\xef\xbb\xbf", b"a b", b"1", b"\xff", b"NaN"]
tokens += [bytes([byte]) for byte in b'[]{},"\\ \t\r\n\0']
random_content = st.lists(st.sampled_from(tokens), max_size=12).map(b"".join)


@pytest.mark.parametrize("kind", ["json", "text"])
@property_settings
@given(st.lists(random_content | st.binary(max_size=20), max_size=4))
def test_arbitrary_bytes_produce_valid_events_and_do_not_affect_other_records(kind, records):
    decoded = decode_records(*records, format=kind)
    assert_matches_individual_decoding(decoded, records, format=kind)
    events = decoded.events
    assert all(0 < len(name.encode()) <= MAX_ID_BYTES for name in events.src + events.dst)
    assert all(0 < weight <= MAX_WEIGHT for weight in events.weight)
    assert all(map(math.isfinite, events.time))


@pytest.mark.parametrize(
    "mapping",
    [
        {},
        {"src": "a.user", "dst": "a.item", "src_prefix": "u:", "time_unit": "ms", "add": "like"},
        {"format": "text", "src_prefix": "u:"},
    ],
)
def test_encoded_events_round_trip(mapping):
    ops = [ADD] * 3 if mapping.get("format") else [ADD, REMOVE, ERASE]
    sent = Events.from_columns(
        ["u:007", "u:a b", "u:c"], ["张", "d", "u:c"], [2.5, 1, 1], 1.7e9, ops
    )
    events, rejects, _ = decode_records(
        b"\n".join(Encoder(InputSettings(**mapping)).encode_events(sent)), **mapping
    )
    assert (get_pairs(events), rejects) == (get_pairs(sent), [])
    for column in ("weight", "time", "op"):
        assert getattr(events, column).tolist() == getattr(sent, column).tolist()


def test_encoder_rejects_multi_edge_mapping():
    with pytest.raises(UsageError, match="several edges"):
        Encoder(InputSettings(**PAYMENT), "payments")


def test_double_colon_separates_columns():
    for first, dst in ((b"1::2::5", "2"), (b"1::2:", "2:")):
        second = b"3::4::1" if dst == "2" else b"3::4"
        decoded = decode_records(first, second, format="text", separator="::")
        assert get_pairs(decoded.events) == [("1", dst), ("3", "4")]


@pytest.mark.parametrize("last_time", [1.7e9, "1700000000000", "2023-11-14T22:13:20Z"])
def test_time_unit_is_inferred_from_magnitude(last_time):
    times = [1_700_000_000_000, 1_700_000_000_000_000, 1_700_000_000_000_000_000, last_time]
    records = [json.dumps({"src": 1, "dst": 2, "time": time}).encode() for time in times]
    assert decode_records(*records).events.time.tolist() == [1.7e9] * 4
    assert decode_records(*records, time_unit="s").events.time[0] == 1.7e12


@pytest.mark.parametrize(
    ("meaning", "ops", "rejected"),
    [("reject", [ADD], 4), ("skip", [ADD], 2), ("remove", [ADD, REMOVE, REMOVE], 2)],
)
def test_nonpositive_weights_setting_selects_action(meaning, ops, rejected):
    lines = b"a b 2\na c 0\na d -3\na e nan\na f much"
    decoded = decode_records(lines, format="text", nonpositive_weights=meaning)
    assert (decoded.events.op.tolist(), len(decoded.rejects)) == (ops, rejected)
    assert (decoded.events.weight > 0).all()
