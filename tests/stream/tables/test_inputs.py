import math
import subprocess
import sys
from collections import namedtuple
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import duckdb
import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD, REMOVE, Events
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.tables import frame_batches
from ripplewalk.stream.tables.inputs import read_edge_input

pytestmark = pytest.mark.fast

COLUMNS = {"Source": ["a", "b"], "target": ["b", "c"], "weight": [2.0, 3.0]}
EDGES = [("a", "b", 2.0), ("b", "c", 3.0)]
NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)


def read_input(edges, /, *, graph=None, op=None, columns=None, **settings):
    return read_edge_input(
        edges, InputSettings(**settings), GraphSettings(**graph or {}), op=op, columns=columns
    )


def get_events(edge_input):
    return Events.concatenate([batch.events for batch in edge_input.batches])


def get_edges(edge_input):
    events = get_events(edge_input)
    return list(zip(events.src, events.dst, events.weight.tolist(), strict=True))


def cast_ids(dtype):
    schema = pa.schema({"Source": dtype, "target": dtype, "weight": pa.float32()})
    return pa.table(COLUMNS, schema)


EQUIVALENT_INPUTS = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas categories": lambda: pd.DataFrame(COLUMNS).astype("category"),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "pandas pyarrow": lambda: pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
    "pandas sparse": lambda: pd.DataFrame(COLUMNS).astype({"weight": "Sparse[float]"}),
    "pandas index": lambda: pd.DataFrame(COLUMNS, index=[7, 7]),
    "pandas named index": lambda: pd.DataFrame(COLUMNS).groupby(["Source", "target"]).sum(),
    "pandas default labels": lambda: pd.DataFrame(EDGES),
    "pandas mixed unused": lambda: pd.DataFrame(COLUMNS | {5: [1, "x"], "z": [1j, 2j]}),
    "pandas itertuples": lambda: pd.DataFrame(COLUMNS).itertuples(),
    "pandas values": lambda: pd.DataFrame(COLUMNS).to_numpy(),
    "pandas records": lambda: pd.DataFrame(COLUMNS).to_records(),
    "pandas series": lambda: pd.Series(EDGES),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars lazy": lambda: pl.LazyFrame(COLUMNS),
    "polars categories": lambda: pl.DataFrame(COLUMNS).cast({pl.String: pl.Categorical}),
    "polars stream": lambda: pa.table(pl.DataFrame(COLUMNS).cast({pl.String: pl.Categorical})),
    "polars columns": lambda: pl.DataFrame(COLUMNS).to_dict(),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow batch": lambda: pa.record_batch(COLUMNS),
    "arrow reader": lambda: pa.table(COLUMNS).to_reader(1),
    "arrow large_string": lambda: cast_ids(pa.large_string()),
    "arrow string_view": lambda: cast_ids(pa.string_view()),
    "arrow binary": lambda: cast_ids(pa.binary()),
    "arrow columns": lambda: {name: pa.array(values) for name, values in COLUMNS.items()},
    "duckdb": lambda: duckdb.from_arrow(pa.table(COLUMNS)),
    "columns": lambda: COLUMNS,
    "numpy columns": lambda: {name: np.array(values) for name, values in COLUMNS.items()},
    "numpy strings": lambda: np.array(EDGES),
    "generator": lambda: iter(EDGES),
    "numpy scalars": lambda: [(np.str_(a), b, np.float32(w)) for a, b, w in EDGES],
    "decimals": lambda: [(a, b, Decimal(w)) for a, b, w in EDGES],
    "named tuples": lambda: [namedtuple("Row", "dst src weight")(b, a, w) for a, b, w in EDGES],
    "attribute tuples": lambda: [(a, b, {"color": "red", "weight": w}) for a, b, w in EDGES],
    "edge view": lambda: nx.Graph([(a, b, {"weight": w}) for a, b, w in EDGES]).edges,
    "dicts": lambda: pa.table(COLUMNS).to_pylist(),
    "numbered pair": lambda: dict(
        zip(["node_1", "node_2", "weight"], COLUMNS.values(), strict=True)
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT_INPUTS)
def test_every_table_type_gives_the_same_edges(name):
    edge_input = read_input(EQUIVALENT_INPUTS[name]())
    assert get_edges(edge_input) == EDGES
    assert (edge_input.directed, edge_input.vertex_ids) == (None, None)


@pytest.mark.parametrize(
    "edges", [[], {}, pd.DataFrame(), np.empty((0, 2)), nx.Graph(), sparse.csr_array((3, 3))]
)
def test_empty_input_has_no_batches(edges):
    assert read_input(edges).batches == []


def test_batches_share_a_stream_id_and_number_rows_from_zero(monkeypatch):
    monkeypatch.setattr(frame_batches, "BATCH_ROWS", 2)
    table = pa.concat_tables([pa.table(COLUMNS).slice(1), pa.table(COLUMNS), pa.table(COLUMNS)])
    edge_input = read_input(table)
    assert get_edges(edge_input) == EDGES[1:] + EDGES * 2
    assert [batch.events.offset.tolist() for batch in edge_input.batches] == [[0, 1], [2, 3], [4]]
    (identity,) = {(batch.source, batch.position, batch.stream_id) for batch in edge_input.batches}
    assert identity[:2] == ("table", None)
    assert identity[2] != read_input(table).batches[0].stream_id


def test_rows_with_one_id_share_its_string():
    events = get_events(read_input(np.array([[1000, 1], [1000, 2]]), src_prefix="user:"))
    assert events.src[0] == "user:1000"
    assert events.src[0] is events.src[1]


@pytest.mark.parametrize(
    "times",
    [
        pd.Series([NOON, None]),
        pd.Series([NOON, None]).dt.tz_convert("Asia/Tokyo"),
        pd.Series([NOON.replace(tzinfo=None), None]),
        [NOON, None],
        [np.datetime64("2024-01-31T12:00", "ns"), None],
        ["2024-01-31T12:00:00Z", None],
        ["31/01/2024 12:00", None],
        np.array([NOON.timestamp(), np.nan]),
        pd.array([int(NOON.timestamp() * 1000), None], "Int64"),
    ],
)
def test_times_are_unix_seconds_and_may_be_missing(times):
    events = get_events(read_input(COLUMNS | {"timestamp": times}))
    np.testing.assert_array_equal(events.time, [NOON.timestamp(), np.nan])


def test_tuples_may_omit_the_weight_and_time():
    events = get_events(read_input([(1, 2), (2, 3, 0.5), (3, 4, None, date(2024, 1, 31))]))
    assert events.weight.tolist() == [1, 0.5, 1]
    np.testing.assert_array_equal(events.time, [np.nan, np.nan, NOON.timestamp() - 12 * 3600])


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("weight", math.nan, "nan: weight is nan"),
        ("weight", None, "(None|nan): weight is nan"),
        ("weight", math.inf, "inf: weight is inf"),
        ("weight", -1.0, "-1.0: weight is -1"),
        ("Source", None, "None: src is missing"),
        ("target", "", "'': dst is empty"),
        ("target", "x" * 2000, "'xxx.*: dst has 2,000 bytes"),
    ],
    ids=range(7),
)
def test_bad_row_error_names_row_column_and_value(create_frame, column, value, expected):
    frame = create_frame(COLUMNS | {column: [COLUMNS[column][0], value]})
    with pytest.raises(UsageError, match=f"^row 1, column '{column}', value {expected}"):
        read_input(frame)


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([(1, 2), (True, 3)], "row 1, column '0', value True"),
        ([(1, 2), ([1], 3)], r"row 1, column '0', value \[1\]"),
        ([(1, 2, 1), (1, 2, "heavy")], "row 1, column '2', value 'heavy'"),
        ([(1, 2, math.nan)], "row 0, column '2', value nan"),
        ([("a\ud800", "b")], "row 0, column '0'.*Unicode"),
        (np.array([[1, 2], [1.5, 2]]), "row 1, column '0', value 1.5"),
        (pd.DataFrame({"src": pd.array([1, None], "Int64"), "dst": 2}), "row 1.*src is missing"),
        (pd.DataFrame({"src": [NOON], "dst": 2}), "row 0, column 'src'"),
        (pd.DataFrame({"src": [1, "1"], "dst": 2}), "1 and '1' would both have the id '1'"),
        (pd.DataFrame([[1, 2, 3]], columns=["src", "dst", "dst"]), "both 'dst' and 'dst'"),
        ([(1, 2), "ab"], "row 1 is 'ab'"),
        ([(1, 2), (3,)], r"row 1 is \(3,\)"),
        ([{"src": 1, "dst": 2}, (1, 2)], "row 1 .* must be a dict"),
        ({"src": [1], "dst": [1, 2]}, "'dst' has 2 values"),
        ({"src": "a", "dst": "b"}, "list of dicts"),
        (np.zeros((2, 9), int), r"edges\.T"),
        (np.ones((5, 5)), "dense adjacency matrix"),
        (np.roll(np.eye(3), 1, axis=1), "dense adjacency matrix"),
        (np.arange(4), r"shape \(4,\)"),
        (None, "type NoneType"),
        (nx.Graph([(1, "1")]), "nodes 1 and '1'"),
        (nx.Graph([("a", "")]), "node '': its id is empty"),
        (nx.Graph([(1, 2, {"weight": math.nan})]), "from 1 to 2, column 'weight', value nan"),
        (sparse.csr_array([[0, -1], [0, 0]]), "from 0 to 1, column 'weight', value -1"),
        (sparse.csr_array([[0, 1j], [0, 0]]), "complex"),
    ],
)
def test_invalid_input_is_refused(edges, expected):
    with pytest.raises(UsageError, match=expected):
        read_input(edges)


def test_unrecognised_names_are_refused_with_advice_that_works():
    frame = pd.DataFrame({"buyer": ["a"], "seller": ["b"], "note": ["x"]})
    with pytest.raises(UsageError, match=r'columns="src,dst,-".*input=\{"src": "NAME", "dst"'):
        read_input(frame)
    for options in ({"columns": "src,dst,-"}, {"src": "buyer", "dst": "seller"}):
        edge_input = read_input(frame, **options)
        assert get_edges(edge_input) == [("a", "b", 1)]
        assert edge_input.description == "src='buyer', dst='seller'; unused: 'note'"


def test_unused_column_of_negative_ratings_is_refused():
    frame = pd.DataFrame({"src": [1, 2], "dst": [2, 3], "rating": [4, -2]})
    with pytest.raises(UsageError, match=r'{"weight": "rating", "nonpositive_weights": "skip"}'):
        read_input(frame)
    edge_input = read_input(frame, weight="rating", nonpositive_weights="skip")
    assert get_edges(edge_input) == [("1", "2", 4)]
    assert len(get_edges(read_input(frame, unused=["rating"]))) == 2


def test_overlapping_user_and_item_ids_need_prefixes():
    frame = pl.DataFrame({"user_id": [1, 2], "item_id": [2, 3]})
    with pytest.raises(UsageError, match='"src_prefix": "user:", "dst_prefix": "item:"'):
        read_input(frame, src="user_id", dst="item_id")
    edge_input = read_input(frame, src="user_id", dst="item_id", src_prefix="u", dst_prefix="i")
    assert get_edges(edge_input) == [("u1", "i2", 1), ("u2", "i3", 1)]
    assert edge_input.restore_ids(["u1"]) == ["u1"]


def test_mapping_rules_apply_to_nested_rows():
    rows = [{"user": {"id": 1}, "card": "c", "ip": None}, {"user": {"id": 0}, "card": "d"}]
    rules = [{"dst": "card"}, {"dst": "ip", "optional": True}]
    edge_input = read_input(
        rows, graph={"ignore_ids": ["0"]}, src="user.id", src_prefix="u", edges=rules
    )
    assert get_edges(edge_input) == [("u1", "c", 1)]
    assert edge_input.batches[0].ignored_count == 1


def test_remove_applies_to_every_row_and_ignores_weights():
    edge_input = read_input(COLUMNS | {"weight": [0, None]}, op=REMOVE)
    assert get_events(edge_input).op.tolist() == [REMOVE, REMOVE]


def test_op_column_must_agree_with_the_requested_op():
    columns = COLUMNS | {"op": ["remove", "add"]}
    assert get_events(read_input(columns)).op.tolist() == [REMOVE, ADD]
    with pytest.raises(UsageError, match=r"row 1, column 'op', value 'add'"):
        read_input(columns, op=REMOVE)


@pytest.mark.parametrize(
    ("edges", "dtype"),
    [
        (np.array([[1, 2]], np.int32), np.int32),
        (np.array([[1, 2**64 - 1]], np.uint64), np.uint64),
        (pd.DataFrame({"src": [1], "dst": [2]}, dtype="Int16"), np.int16),
        (pd.DataFrame({"src": [1], "dst": [2]}, dtype="category"), np.int64),
        ({"src": np.int8([1]), "dst": np.int32([2])}, np.int32),
        (nx.path_graph([1, 2]), np.int64),
    ],
)
def test_integer_ids_are_restored_with_their_dtype(edges, dtype):
    edge_input = read_input(edges)
    ids = [*get_edges(edge_input)[0][:2]]
    restored = edge_input.restore_ids(ids)
    assert (restored.dtype, restored.tolist()) == (dtype, list(map(int, ids)))


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([("1", "2")], ["1", "2"]),
        ([(1, "a")], ["1", "a"]),
        ([(1, "a"), ("a", 2)], [1, "a"]),
        ([(2**70, 1)], [2**70, 1]),
        ([(UUID(int=1), UUID(int=2))], [UUID(int=1), UUID(int=2)]),
        (pa.table({"src": [UUID(int=1)], "dst": [UUID(int=2)]}), [UUID(int=1), UUID(int=2)]),
        (nx.grid_2d_graph(1, 2), [(0, 0), (0, 1)]),
    ],
)
def test_other_ids_are_restored_as_the_original_objects(edges, expected):
    edge_input = read_input(edges)
    assert edge_input.restore_ids([*get_edges(edge_input)[0][:2]]) == expected


def test_integral_floats_are_integer_ids():
    assert get_edges(read_input(np.array([[1.0, 2.0, 0.5]]))) == [("1", "2", 0.5)]


def test_directed_multigraph_keeps_parallel_edges_and_isolated_nodes():
    graph = nx.MultiDiGraph()
    graph.add_node(("isolated", 1))
    graph.add_edges_from([("b", "a", {"cost": 2, "color": "red"}), ("b", "a")])
    edge_input = read_input(graph, weight="cost")
    assert get_edges(edge_input) == [("b", "a", 2), ("b", "a", 1)]
    assert edge_input.directed is True
    assert edge_input.restore_ids(edge_input.vertex_ids) == list(graph)
    assert edge_input.description.endswith("unused: 'color'")


def test_unused_edge_attribute_of_negative_signs_is_refused():
    graph = nx.Graph([(1, 2, {"sign": 1}), (2, 3, {"sign": -1})])
    with pytest.raises(UsageError, match="'sign' has negative values"):
        read_input(graph)
    edge_input = read_input(graph, weight="sign", nonpositive_weights="skip")
    assert get_edges(edge_input) == [("1", "2", 1)]


@pytest.mark.parametrize(
    "edges",
    [
        sparse.csr_matrix([[5, 2, 0], [2, 0, 0], [0, 0, 0]]),
        nx.from_numpy_array(np.array([[5, 2, 0], [2, 0, 0], [0, 0, 0]])),
    ],
)
def test_undirected_edges_count_once_unless_the_graph_setting_is_directed(edges):
    edge_input = read_input(edges)
    assert get_edges(edge_input) == [("0", "0", 5), ("0", "1", 2)]
    assert (edge_input.directed, edge_input.vertex_ids) == (False, ["0", "1", "2"])
    edge_input = read_input(edges, graph={"directed": True})
    assert get_edges(edge_input) == [("0", "0", 5), ("0", "1", 2), ("1", "0", 2)]


def test_matrix_sums_duplicates_drops_zeros_and_is_not_modified():
    matrix = sparse.coo_array((np.uint8([200, 200, 0]), ([0, 0, 1], [1, 1, 0])))
    edge_input = read_input(matrix)
    assert (get_edges(edge_input), edge_input.directed) == ([("0", "1", 400)], True)
    assert matrix.data.tolist() == [200, 200, 0]


def test_rectangular_matrix_is_bipartite():
    edge_input = read_input(sparse.csr_array([[3, 0]]))
    assert get_edges(edge_input) == [("row:0", "column:0", 3)]
    assert edge_input.vertex_ids == ["row:0", "column:0", "column:1"]


def test_prefixes_make_a_symmetric_matrix_bipartite():
    edge_input = read_input(sparse.csr_array([[0, 1], [1, 0]]), src_prefix="u", dst_prefix="i")
    assert get_edges(edge_input) == [("u0", "i1", 1), ("u1", "i0", 1)]
    assert (edge_input.directed, edge_input.vertex_ids) == (None, ["u0", "u1", "i0", "i1"])


def test_optional_libraries_are_not_imported():
    code = (
        "import sys, ripplewalk.stream.tables.inputs;"
        "print([*{'pandas', 'polars', 'networkx', 'scipy.sparse'} & sys.modules.keys()])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"


def test_rows_keep_their_order_in_a_large_frame():
    pairs = np.random.default_rng(0).integers(0, 5000, (70_000, 2))
    edge_input = read_input(pairs)
    events = get_events(edge_input)
    assert len(edge_input.batches) == 2
    np.testing.assert_array_equal(edge_input.restore_ids(events.src), pairs[:, 0])
    np.testing.assert_array_equal(edge_input.restore_ids(events.dst), pairs[:, 1])


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT])
def test_missing_value_in_an_object_column_is_refused_and_kept(missing):
    frame = pd.DataFrame({"src": ["a", 1, missing], "dst": "b"})
    with pytest.raises(UsageError, match=r"row 2, column 'src'.*src is missing"):
        read_input(frame)
    assert frame["src"][2] is missing


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (np.ma.masked_equal([[1, 2], [3, -1], [2, 5]], -1), "masked"),
        (np.array([[0, 1, 2, 3], [1, 2, 3, 4]]), "edge_index"),
    ],
)
def test_ambiguous_array_is_refused(edges, message):
    with pytest.raises(UsageError, match=message):
        read_input(edges)


def test_pandas_period_is_read_as_its_start():
    frame = pd.DataFrame({"src": [1], "dst": [2], "time": pd.PeriodIndex(["2024-01"], freq="M")})
    expected = datetime(2024, 1, 1, tzinfo=UTC).timestamp()
    assert get_events(read_input(frame)).time.tolist() == [expected]


def test_polars_128_bit_ids_are_exact():
    frame = pl.DataFrame({"src": pl.Series([2**100], dtype=pl.Int128), "dst": [1]})
    assert get_edges(read_input(frame)) == [(str(2**100), "1", 1)]


def test_integer_and_float_id_columns_restore_numbers():
    edge_input = read_input(pd.DataFrame({"src": [1], "dst": [2.0]}))
    assert edge_input.restore_ids(["1", "2"]) == [1, 2]
