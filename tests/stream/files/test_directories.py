import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.errors import UsageError
from tests.stream.files.file_io import read_edge_file, write_file

pytestmark = pytest.mark.fast


def test_parts_are_read_once_in_order_even_if_identical(tmp_path):
    dump, positions = tmp_path / "dump", {}
    write_file(dump / "day=1/part-10.csv", "dst,src\nd,c\n")
    write_file(dump / "day=1/part-2.csv", "src,dst\na,b\n")
    write_file(dump / "day=2/licenses-0.csv", "src,dst\na,b\n")
    write_file(dump / "day=2/part-1.csv", "")
    for other in ("_SUCCESS", ".part-0.csv.crc", "_temporary/part-3.csv", "README.txt"):
        write_file(dump / other, "x y\n")
    assert read_edge_file(dump, None, positions, stop_after=1).pairs == ["a b"]
    assert read_edge_file(dump, None, positions).pairs == ["c d", "a b"]
    write_file(dump / "day=3/part-0.csv", "src,dst\na,b\n")
    assert read_edge_file(dump, None, positions).pairs == ["a b"]
    write_file(dump / "day=0/part-0.csv", "src,dst\na,b\n")
    assert read_edge_file(dump, None, positions).pairs == ["a b"]
    assert read_edge_file(dump.rename(tmp_path / "moved"), None, positions).pairs == []


def test_reads_directory_of_parquet_parts(tmp_path):
    for part in range(3):
        pq.write_table(pa.table({"src": [part], "dst": ["x"]}), tmp_path / f"{part}.snappy.parquet")
    assert read_edge_file(tmp_path).pairs == ["0 x", "1 x", "2 x"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"_SUCCESS": ""}, "no files"),
        ({"a.csv": "a,b\n", "notes.txt": "see also\n"}, "multiple file types"),
        ({"a.csv": "dst,src\na,b\n", "b.csv": "c,d\n"}, "has none"),
        ({"a.parquet": "", "_delta_log/0.json": ""}, "Delta"),
    ],
)
def test_invalid_directory_raises_usage_error(tmp_path, files, message):
    for name, content in files.items():
        write_file(tmp_path / name, content)
    with pytest.raises(UsageError, match=message):
        read_edge_file(tmp_path)
