import csv
import gzip
import io
import os
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files import blocks
from ripplewalk.stream.files.edges import read_edges
from tests.stream.files.file_io import read_edge_file, write_file

property_settings = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
ids = st.text('ab1 ,;\t"#\n\r张\\', min_size=1, max_size=4)


@property_settings
@given(st.lists(st.tuples(ids, ids), max_size=6), st.sampled_from(",;\t"), st.integers(1, 60))
def test_csv_module_output_round_trips_at_any_block_size(
    tmp_path, monkeypatch, pairs, separator, size
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([("src", "dst"), *pairs])
    result = read_edge_file(write_file(tmp_path / "edges", text.getvalue()))
    assert ([edge[:2] for edge in result.edges], result.rejects) == (pairs, [])


tokens = [b"a,b,2\n", b"c d 3\n", b'"e","f",4\r\n', b"src,dst,weight\n", b"\xef\xbb\xbf", b"\xff"]
tokens += [b"{'weight': 2}", b'{"src":1,"dst":2}', "é".encode()]
tokens += [bytes([byte]) for byte in b'x1,,  \t"#%\r\n\n']
random_content = st.lists(st.sampled_from(tokens), max_size=25).map(b"".join)


@property_settings
@given(random_content, st.sampled_from([b",", b" ", b"\t"]), st.integers(1, 80))
def test_fast_and_slow_paths_match_at_any_block_size(tmp_path, monkeypatch, body, separator, size):
    path = write_file(tmp_path / "edges", (b"src,dst,weight\n" + body).replace(b",", separator))

    def read_result_or_error():
        try:
            result = read_edge_file(path, header=1)
        except UsageError as error:
            return str(error)
        return result.edges, result.lines, result.rejects

    fast = read_result_or_error()
    with monkeypatch.context() as patch:
        patch.setattr("ripplewalk.stream.files.text.split_simple_lines", lambda *_: None)
        patch.setattr(blocks, "BLOCK_BYTES", size)
        assert read_result_or_error() == fast


@property_settings
@given(random_content | st.binary(max_size=40))
def test_arbitrary_bytes_produce_valid_edges_or_error(tmp_path, content):
    try:
        result = read_edge_file(write_file(tmp_path / "edges", content))
    except RipplewalkError as error:
        assert str(tmp_path / "edges") in str(error)
        return
    assert all(src and dst and weight > 0 for src, dst, weight in result.edges)
    numbers = result.lines + [reject.offset for reject in result.rejects]
    assert all(1 <= number <= len(content.splitlines()) for number in numbers)


def test_rejects_only_oversized_line(tmp_path):
    path = write_file(tmp_path / "edges", b"a b\n" + b"x" * (20 << 20) + b"\r\nc d\n")
    positions = {}
    result = read_edge_file(path, positions=positions)
    assert (result.pairs, result.lines) == (["a b", "c d"], [1, 3])
    assert [(reject.offset, reject.reason) for reject in result.rejects] == [
        (2, "the line is longer than 16 MiB")
    ]
    assert read_edge_file(path, positions=positions).edges == []


@pytest.fixture
def stdin(monkeypatch):
    readable, writable = os.pipe()
    with os.fdopen(readable) as reader, os.fdopen(writable, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


def test_stdin_streams_lines_and_stores_no_position(stdin):
    batches = read_edges("-", InputSettings(), GraphSettings())

    def read_next_edges():
        batch = next(item for _, item in zip(range(100), batches, strict=False) if len(item.events))
        assert (batch.source, batch.position) == ("stdin", None)
        return batch.events.src, batch.events.offset.tolist()

    assert len(next(batches).events) == 0  # an idle pipe yields an empty batch
    stdin.write(b"My edges\nTarget,Source\n")
    assert [len(next(batches).events) for _ in range(3)] == [0, 0, 0]
    stdin.write(b"b,a\nd,")
    assert read_next_edges() == (["a"], [3])
    stdin.write(b"c\n")
    assert read_next_edges() == (["c"], [4])
    stdin.write(b"f,e")
    stdin.close()
    assert read_next_edges() == (["e"], [5])
    assert list(batches) == []


def test_stdin_accepts_gzip(stdin):
    stdin.write(gzip.compress(b"a b\n"))
    stdin.close()
    assert read_edge_file("-").pairs == ["a b"]


TRUNCATED_MATRIX = (
    "%%MatrixMarket matrix coordinate pattern general\n%\n3 3 3\n1 2\n\n% note\n2 3\n"
)


def test_truncated_matrix_adds_no_edges(tmp_path):
    path, positions = write_file(tmp_path / "g.mtx", TRUNCATED_MATRIX), {}
    with pytest.raises(RipplewalkError, match="line 3 declares 3 entries, found 2"):
        read_edge_file(path, positions=positions)
    assert not positions
    assert read_edge_file(write_file(path, TRUNCATED_MATRIX + "3 1")).pairs == ["1 2", "2 3", "3 1"]


def test_truncated_matrix_on_stdin_fails_at_eof(stdin):
    stdin.write(TRUNCATED_MATRIX.encode())
    stdin.close()
    with pytest.raises(RipplewalkError, match="stdin is truncated"):
        read_edge_file("-")


def test_fast_path_strips_padding_and_preserves_quoted_spaces(tmp_path, monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.files.text.split_rows", None)
    rows = b' "a , ""b"" " ,  " c", 2 \r\nd   ,"e"  ,3\n'
    result = read_edge_file(write_file(tmp_path / "edges.csv", b"src, dst, weight\n" + rows))
    assert result.edges == [('a , "b" ', " c", 2), ("d", "e", 3)]
