"""Used and unused columns, in every table format. Each refusal's advice is applied and checked."""

import csv
import json
import logging
import re
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, REMOVE
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import read_edges
from ripplewalk.stream.tables.inputs import read_edge_input

TIME = 1_700_000_000
FILE_FORMATS = ["csv", "jsonl", "parquet"]
FORMATS = [*FILE_FORMATS, "frame"]


def create_table(directory, format_name, names, rows, stem="edges"):
    """Return an Arrow table for the format "frame", and otherwise the path of a new file."""
    records = [dict(zip(names.split(","), row, strict=True)) for row in rows]
    path = directory / f"{stem}.{format_name}"
    if format_name == "frame":
        return pa.Table.from_pylist(records)
    if format_name == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif format_name == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([names.split(","), *rows])
    return path


def read_batches(table, settings, columns=None):
    if isinstance(table, pa.Table):
        return iter(read_edge_input(table, settings, GraphSettings(), columns=columns).batches)
    return read_edges(table, settings, GraphSettings(), columns)


def read_graph(table, settings, columns=None):
    """Return {"src dst": (weight, seconds after TIME or None)} after all events are applied."""
    graph = {}
    for batch in read_batches(table, settings, columns):
        assert not batch.rejects
        events = batch.events
        for src, dst, weight, time, op in zip(
            events.src, events.dst, events.weight, events.time, events.op, strict=True
        ):
            if op == ADD:
                graph[f"{src} {dst}"] = weight, time - TIME if time > 0 else None
            elif op == REMOVE:
                graph.pop(f"{src} {dst}", None)
    return graph


def get_refusal(table, columns=None, **settings):
    """Return the error that is raised before the first batch."""
    with pytest.raises(UsageError) as raised:
        next(read_batches(table, InputSettings(**settings), columns))
    return str(raised.value)


def apply_advice(table, message, marker="(Use|as in)", columns=None, **settings):
    """Read `table` with the options that follow `marker` in `message`."""
    advice = re.search(rf"{marker} (?P<options>.*?)(\.$|\. [A-Z]|, or )", message)["options"]
    if isinstance(table, pa.Table):
        arguments = eval(f"dict({advice})")
        values = settings | arguments.get("input", {})
        return read_graph(table, InputSettings(**values), arguments.get("columns", columns))
    words = shlex.split(advice)
    options = list(zip(words[::2], words[1::2], strict=True))
    assignments = [f"input.{key}={value}" for key, value in settings.items()]
    assignments += [value for option, value in options if option == "--set"]
    loaded = load_settings(assignments=assignments, environment={})
    return read_graph(table, loaded.input, dict(options).get("--columns", columns))


# Each case is the header, the rows, the refused column and the expected graph.
REVERSAL_CASES = {
    "signed rating": (
        "Source,Target,Rating,Time",
        [(11, 12, 8, TIME), (12, 13, -10, TIME + 1), (13, 11, 2, TIME + 2)],
        "Rating",
        {"11 12": (8, 0), "13 11": (2, 2)},
    ),
    "name with a space": (
        "src,dst,trust score",
        [("a", "b", 0.5), ("b", "c", -0.25)],
        "trust score",
        {"a b": (0.5, None)},
    ),
    "sign beside weight": (
        "src,dst,weight,sign",
        [("a", "b", 3, 1), ("b", "c", 4, -1)],
        "sign",
        {"a b": (3, None)},
    ),
    "flattened debezium": (
        "src,dst,__deleted",
        [("a", "b", "false"), ("b", "c", "false"), ("a", "b", "true")],
        "__deleted",
        {"b c": (1, None)},
    ),
    "boolean flag with nulls": (
        "src,dst,weight,isDeleted",
        [("a", "b", 2, None), ("b", "c", 3, False), ("a", "b", 2, True)],
        "isDeleted",
        {"b c": (3, None)},
    ),
    "flag that is never set": (
        "src,dst,deleted",
        [("a", "b", 0), ("b", "c", 0)],
        "deleted",
        {"a b": (1, None), "b c": (1, None)},
    ),
    "change code and flag": (
        "src,dst,__op,__deleted",
        [("a", "b", "r", "false"), ("b", "c", "c", "false"), ("a", "b", "d", "true")],
        "__op",
        {"b c": (1, None)},
    ),
    "operation": (
        "src,dst,operation",
        [("a", "b", "I"), ("b", "c", "I"), ("a", "b", "D")],
        "operation",
        {"b c": (1, None)},
    ),
    "action": (
        "src,dst,action,ts",
        [("a", "b", "follow", TIME), ("b", "c", "follow", TIME + 1), ("a", "b", "Unfollow", TIME)],
        "action",
        {"b c": (1, 1)},
    ),
    "flag and rating": (
        "src,dst,rating,deleted",
        [("a", "b", 5, 0), ("b", "c", 2, 0), ("c", "d", -1, 0), ("a", "b", 5, 1)],
        "rating",
        {"b c": (2, None)},
    ),
}


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("case", REVERSAL_CASES)
def test_advice_for_reversing_column_produces_expected_graph(tmp_path, case, format_name):
    names, rows, column, expected = REVERSAL_CASES[case]
    table = create_table(tmp_path, format_name, names, rows)
    message = get_refusal(table)
    assert f"column {column!r}" in message
    assert apply_advice(table, message) == expected


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("case", ["signed rating", "name with a space", "flag and rating"])
def test_advice_to_ignore_column_adds_every_row(tmp_path, case, format_name):
    names, rows, *_ = REVERSAL_CASES[case]
    table = create_table(tmp_path, format_name, names, rows)
    graph = apply_advice(table, get_refusal(table), "instead, use")
    assert graph.keys() == {f"{src} {dst}" for src, dst, *_ in rows}
    assert {weight for weight, _ in graph.values()} == {1}


@pytest.mark.parametrize("format_name", ["csv", "parquet", "frame"])
def test_columns_option_dismisses_only_listed_columns(tmp_path, format_name):
    names, rows, _, expected = REVERSAL_CASES["signed rating"]
    table = create_table(tmp_path, format_name, names, rows)
    assert len(read_graph(table, InputSettings(), "src,dst,-,time")) == 3
    graph = apply_advice(table, get_refusal(table, "src,dst"))
    assert graph == {pair: (weight, None) for pair, (weight, _) in expected.items()}


@pytest.mark.parametrize("format_name", ["csv", "frame"])
@pytest.mark.parametrize("ids", ["node_1,node_2", "follower,followee"])
def test_suggested_columns_do_not_dismiss_reversing_columns(tmp_path, ids, format_name):
    _, rows, _, expected = REVERSAL_CASES["flag and rating"]
    table = create_table(tmp_path, format_name, f"{ids},rating,deleted", rows)
    assert apply_advice(table, get_refusal(table)) == expected


@pytest.mark.parametrize("format_name", FORMATS)
def test_negative_value_after_sample_is_refused(tmp_path, format_name):
    rows = [(f"a{index}", f"b{index}", 1) for index in range(80_000)] + [("a", "b", -2)]
    table = create_table(tmp_path, format_name, "src,dst,score", rows)
    assert "'score' has negative values such as -2," in get_refusal(table)


@pytest.mark.parametrize("format_name", FORMATS)
def test_deletion_time_is_refused_only_if_set(tmp_path, format_name):
    rows = [("a", "b", None), ("b", "c", None), ("c", "d", "2024-01-31")]
    table = create_table(tmp_path, format_name, "src,dst,deleted_at", rows)
    assert "Filter those rows out" in get_refusal(table)
    table = create_table(tmp_path, format_name, "src,dst,deleted_at", rows[:2])
    assert len(read_graph(table, InputSettings())) == 2


@pytest.mark.parametrize("format_name", FORMATS)
def test_columns_that_reverse_no_row_are_accepted(tmp_path, format_name):
    names = "src,dst,longitude,z_score,design,rating,action"
    rows = [("a", "b", -73.9, -1.5, -1, 5, "view"), ("b", "c", -0.1, 0.3, 2, 0, "d")]
    table = create_table(tmp_path, format_name, names, rows)
    assert read_graph(table, InputSettings()) == {"a b": (1, None), "b c": (1, None)}


@pytest.mark.parametrize("format_name", FORMATS)
def test_overlapping_user_and_item_ids_require_prefix(tmp_path, format_name):
    rows = [(1, 2, 4, TIME), (2, 1, 5, TIME + 1)]
    table = create_table(tmp_path, format_name, "user_id,item_id,weight,time", rows)
    fields = {"src": "user_id", "dst": "item_id"}
    message = get_refusal(table, **fields)
    expected = {"user:1 item:2": (4, 0), "user:2 item:1": (5, 1)}
    assert apply_advice(table, message, **fields) == expected
    assert apply_advice(table, message, "one vertex, use", **fields).keys() == {"1 2", "2 1"}


@pytest.mark.parametrize("format_name", FORMATS)
def test_id_overlap_is_searched_after_sample(tmp_path, format_name):
    rows = [(index, 5000 + index) for index in range(1500)]
    fields = {"src": "movieId", "dst": "CustomerID"}
    table = create_table(tmp_path, format_name, "movieId,CustomerID", rows)
    assert len(read_graph(table, InputSettings(**fields))) == 1500
    table = create_table(tmp_path, format_name, "movieId,CustomerID", [*rows, (5700, 9000)])
    assert "'5700' is in both" in get_refusal(table, **fields)


@pytest.mark.parametrize("format_name", ["csv", "frame"])
def test_suggested_columns_include_prefixes(tmp_path, format_name):
    table = create_table(tmp_path, format_name, "userId,movieId", [(1, 2), (2, 1), (1, 3)])
    graph = apply_advice(table, get_refusal(table))
    assert graph.keys() == {"user:1 movie:2", "user:2 movie:1", "user:1 movie:3"}


def test_frame_of_removals_is_not_refused(tmp_path):
    table = create_table(tmp_path, "frame", *REVERSAL_CASES["signed rating"][:2])
    edge_input = read_edge_input(table, InputSettings(), GraphSettings(), op=REMOVE)
    assert edge_input.batches[0].events.op.tolist() == [REMOVE] * 3


@pytest.mark.parametrize(
    ("format_name", "title"),
    [("csv", "a table with a header"), ("jsonl", "JSON Lines"), ("parquet", "Parquet")],
)
def test_usage_is_logged_once_for_like_parts(tmp_path, caplog, format_name, title):
    first, _ = (
        create_table(tmp_path, format_name, "from,to,note", [("a", stem, "x")], stem)
        for stem in ("part1", "part2")
    )
    with caplog.at_level(logging.INFO, "ripplewalk"):
        assert len(read_graph(tmp_path, InputSettings())) == 2
    assert caplog.messages == [f"reading {first} as {title}: src='from', dst='to'; unused: 'note'"]


def test_usage_of_headerless_table_is_logged_by_position(tmp_path, caplog):
    (path := tmp_path / "edges").write_text("1 2 7\n2 3 4\n")
    with caplog.at_level(logging.INFO, "ripplewalk"):
        read_graph(path, InputSettings(weight=None))
    description = "a table with no header: src=column 1, dst=column 2; unused: column 3"
    assert caplog.messages == [f"reading {path} as {description}"]


@pytest.mark.parametrize(
    "names", ["source,target,Weight,timestamp", "SRC,DST,weight,date", "from.id,to.id,weights,ts"]
)
@pytest.mark.parametrize("time", [TIME, "14 Nov 2023 22:13:20"])
def test_json_lines_accepts_csv_column_names(tmp_path, names, time):
    for format_name in ("csv", "jsonl"):
        table = create_table(tmp_path, format_name, names, [("a", "b", 3, time)])
        assert read_graph(table, InputSettings()) == {"a b": (3, 0)}


def test_exact_json_field_has_priority_over_alias(tmp_path):
    table = create_table(tmp_path, "jsonl", "source,src,dst", [("web", "a", "b")])
    assert read_graph(table, InputSettings()) == {"a b": (1, None)}


def test_ambiguous_json_fields_are_refused(tmp_path):
    table = create_table(tmp_path, "jsonl", "src,dst,ts,date", [("a", "b", TIME, "2020-01-01")])
    assert apply_advice(table, get_refusal(table)) == {"a b": (1, 0)}


def test_missing_json_ids_name_existing_fields(tmp_path):
    table = create_table(tmp_path, "jsonl", "buyer,shop", [("a", {"id": "b"})])
    message = get_refusal(table)
    assert "src is missing: the fields are 'buyer', 'shop.id'" in message
    assert "input.src=NAME" in message


def test_advice_for_connect_envelope_produces_expected_graph(tmp_path):
    schema = {"type": "struct", "fields": [{"type": "string", "field": "src"}]}
    payload = {"src": "a", "dst": "b", "weight": 2, "timestamp": TIME}
    table = create_table(tmp_path, "jsonl", "schema,payload", [(schema, payload)])
    message = get_refusal(table)
    assert "--set input.src=payload.src --set input.dst=payload.dst" in message
    assert apply_advice(table, message, "envelope, use") == {"a b": (2, 0)}


def test_signed_edge_attribute_is_refused(tmp_path, caplog):
    nx = pytest.importorskip("networkx")
    graph = nx.Graph([("a", "b", {"rating": 4, "note": "x"}), ("b", "c", {"rating": -1})])
    with pytest.raises(UsageError, match="'rating' has negative values"):
        read_edge_input(graph, InputSettings(), GraphSettings())
    nx.write_edgelist(graph, path := tmp_path / "edges")
    with caplog.at_level(logging.INFO, "ripplewalk"):
        assert apply_advice(path, get_refusal(path)) == {"a b": (4, None)}
    assert "weight='rating'; unused: 'note'" in caplog.text
