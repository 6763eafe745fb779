import zlib
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.files import parquet
from tests.stream.files.file_io import read_edge_file, write_file

NEW_YEAR = datetime(2024, 1, 1, tzinfo=UTC)


def write_parquet(path, **columns):
    pq.write_table(pa.table(columns), path, row_group_size=4)
    return path


@pytest.mark.parametrize(
    "time",
    [
        pa.array([NEW_YEAR], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([NEW_YEAR], pa.timestamp("ms")),
        [NEW_YEAR.date()],
        [1704067200],
        [1704067200_000],
        [Decimal(1704067200_000)],
        ["1704067200000"],
        pa.array(["1704067200000"]).dictionary_encode(),
        ["2024-01-01"],
    ],
)
def test_parses_time_column_of_each_type(tmp_path, time):
    assert read_edge_file(write_parquet(tmp_path / "t", src=[1], dst=[2], time=time)).times == [
        1704067200
    ]


def test_matches_columns_by_name_and_rejects_rows_by_number(tmp_path):
    path = write_parquet(
        tmp_path / "t",
        Weight=[Decimal("2.5"), None, Decimal(-1), Decimal(1)],
        Target=pa.array(["007", "NA", "c", None]).dictionary_encode(),
        other=[[1]] * 4,
        Source=[42.0, 7.0, 1.0, 1.0],
    )
    result = read_edge_file(path)
    assert result.edges == [("42", "007", 2.5), ("7", "NA", 1)]
    assert [reject.offset for reject in result.rejects] == [3, 4]


def test_reads_nested_fields_and_explicit_columns(tmp_path):
    path = write_parquet(tmp_path / "t", user=[{"x": 0, "id": 2**62}, None], item=["a", "b"])
    assert read_edge_file(path, src="user.id", dst="item").pairs == [f"{2**62} a"]
    assert read_edge_file(path, "dst,-,src").pairs == ["a 0"]
    with pytest.raises(UsageError, match="no column is named 'src'"):
        read_edge_file(path)


def test_unsupported_column_type_raises_usage_error(tmp_path):
    with pytest.raises(UsageError, match="dst cannot be read from a column of type list"):
        read_edge_file(write_parquet(tmp_path / "t", src=[1], dst=[[2, 3]]))


def test_resumes_within_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_ROWS", 3)
    path, positions = write_parquet(tmp_path / "t", src=range(11), dst=range(11)), {}
    runs = [read_edge_file(path, None, positions, stop_after=1) for _ in range(6)]
    assert [pair for run in runs for pair in run.pairs] == [f"{n} {n}" for n in range(11)]
    assert [line for run in runs for line in run.lines] == list(range(1, 12))
    with pytest.raises(UsageError, match="was edited"):
        read_edge_file(write_parquet(path, src=range(12), dst=range(12)), None, positions)


def test_empty_table_produces_no_edges(tmp_path):
    empty = pa.array([], pa.string())
    assert read_edge_file(write_parquet(tmp_path / "t", src=empty, dst=empty)).edges == []


def test_truncated_file_raises_error(tmp_path):
    path = write_parquet(tmp_path / "t", src=[1], dst=[2])
    with pytest.raises(RipplewalkError, match="corrupt or truncated: Parquet"):
        read_edge_file(write_file(path, path.read_bytes()[:-9]))


@pytest.mark.parametrize(
    "rows", [range(99, -1, -1), [*range(500, 540), *range(100)], range(40, 100)]
)
def test_rewritten_file_is_rejected(tmp_path, rows):
    path, positions = write_parquet(tmp_path / "t", src=range(100), dst=range(100)), {}
    read_edge_file(path, None, positions)
    with pytest.raises(UsageError, match="was edited"):
        read_edge_file(write_parquet(path, src=rows, dst=rows), None, positions)
    assert (
        len(read_edge_file(write_parquet(path, src=[700], dst=[701]), None, positions).edges) == 1
    )


@pytest.mark.parametrize(
    "change",
    [
        {"time": pa.timestamp("ms")},
        {"time": pa.string()},
        {"weight": pa.float32()},
        {"src": pa.float64(), "dst": pa.string()},
        {},
    ],
)
def test_changed_types_or_compression_do_not_duplicate_rows(tmp_path, change):
    times = pa.array([NEW_YEAR.replace(second=n, tzinfo=None) for n in range(40)])
    columns = {"src": range(40), "dst": range(40), "weight": [0.1] * 40, "time": times}
    path, positions = write_parquet(tmp_path / "t", **columns), {}
    read_edge_file(path, None, positions)
    recast = {key: pa.array(columns[key]).cast(dtype) for key, dtype in change.items()}
    pq.write_table(pa.table(columns | recast), path, compression="zstd")
    with pytest.raises(UsageError, match="was edited"):
        read_edge_file(path, None, positions)
    shifted_times = [timestamp.replace(year=2025) for timestamp in times.to_pylist()]
    assert (
        len(
            read_edge_file(
                write_parquet(path, **columns | {"time": shifted_times}), None, positions
            ).edges
        )
        == 40
    )


def test_edit_is_detected_with_either_checksum_format(tmp_path):
    columns = {"src": ["a"], "dst": [2], "weight": [1.5], "time": [NEW_YEAR]}
    read_edge_file(path := write_parquet(tmp_path / "t", **columns), None, positions := {})
    write_parquet(path, **columns, other=[0])
    for line in (b"a,2,1.5,1704067200000000", b"a,2,1.5,1704067200.0,0"):
        positions[f"file:{path}"] |= {"opening": [zlib.crc32(line)], "closing": []}
        with pytest.raises(UsageError, match="was edited"):
            read_edge_file(path, None, positions)
