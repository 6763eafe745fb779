import gzip

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.files import blocks
from tests.stream.files.file_io import read_edge_file, write_file


def format_edges(start, stop):
    return "".join(f"{n} {n + 1}\n" for n in range(start, stop))


@settings(
    max_examples=80,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    runs=st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(1, 8), st.booleans())),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_each_edge_is_read_once_across_crashes_appends_and_renames(
    tmp_path, monkeypatch, runs, end, pack
):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
    positions, count, actual, name = {"edges:0": {"offset": 3}}, 0, [], 0
    for added, is_terminated, stop_after, renamed in [
        *runs,
        (1, False, None, False),
        (0, True, None, True),
    ]:
        count, name = count + added, name + renamed
        text = end.join(["dst,src", *(f"x,{n}" for n in range(count))])
        is_terminated = is_terminated or (
            not added and actual
        )  # a written line terminator is never removed
        content = pack((text + end * bool(is_terminated)).encode())
        result = read_edge_file(
            write_file(tmp_path / str(name), content), None, positions, stop_after
        )
        assert result.rejects == []
        actual += zip(result.pairs, result.lines, strict=True)
    assert actual == [(f"{n} x", n + 2) for n in range(count)]
    assert len(positions) == 2


def test_truncated_last_line_is_read_when_completed(tmp_path):
    path, positions = tmp_path / "edges", {}
    text = '{"src":1,"dst":2}\n{"src":3,"dst":4}\n'
    assert len(read_edge_file(write_file(path, text[:-5]), positions=positions).rejects) == 1
    assert read_edge_file(path, positions=positions).rejects == []
    result = read_edge_file(write_file(path, text), positions=positions)
    assert (result.pairs, result.lines, result.rejects) == (["3 4"], [2], [])


def test_last_line_extended_after_producing_edge_is_rejected(tmp_path):
    path, positions = tmp_path / "edges", {}
    read_edge_file(write_file(path, "1 2\n3 4"), positions=positions)
    result = read_edge_file(write_file(path, "1 2\n3 45\n6 7\n"), positions=positions)
    assert (result.pairs, result.lines) == (["6 7"], [3])
    assert [(reject.offset, reject.raw) for reject in result.rejects] == [(2, b"3 45")]


def test_older_copy_adds_no_edges(tmp_path):
    positions = {}
    old = write_file(tmp_path / "monday", format_edges(0, 5))
    read_edge_file(old, positions=positions)
    newer = write_file(tmp_path / "tuesday", format_edges(0, 8))
    assert len(read_edge_file(newer, positions=positions).edges) == 3
    assert read_edge_file(old, positions=positions).edges == []


def test_new_content_at_known_path_is_read(tmp_path):
    path, positions = tmp_path / "edges", {}
    for start, expected in ((0, 5), (10, 5), (0, 0), (10, 0)):
        write_file(path, "src dst\n" + format_edges(start, start + 5))
        assert len(read_edge_file(path, positions=positions).edges) == expected


def test_different_file_with_common_prefix_is_read_in_full(tmp_path):
    positions = {}
    read_edge_file(write_file(tmp_path / "one", format_edges(0, 2000)), positions=positions)
    other = write_file(tmp_path / "two", format_edges(0, 1999) + format_edges(5000, 5002))
    assert len(read_edge_file(other, positions=positions).edges) == 2001


@pytest.mark.parametrize(("old", "new"), [("0 1\n", "0 9\n"), ("70 71", "70 72"), ("\n", "\r\n")])
def test_edited_file_is_rejected(tmp_path, old, new):
    path, positions = write_file(tmp_path / "edges", format_edges(0, 100)), {}
    read_edge_file(path, positions=positions)
    with pytest.raises(UsageError, match="was edited"):
        read_edge_file(
            write_file(path, format_edges(0, 100).replace(old, new)), positions=positions
        )


def test_file_without_valid_edges_can_be_retried_with_other_settings(tmp_path):
    path, positions = write_file(tmp_path / "edges.jsonl", '{"a":1,"b":2}\n'), {}
    assert len(read_edge_file(path, positions=positions, src="a", dst="b", op="a").rejects) == 1
    assert read_edge_file(path, positions=positions, src="a", dst="b").pairs == ["1 2"]


@pytest.mark.parametrize(
    "edited",
    [
        format_edges(40, 100),
        format_edges(500, 540) + format_edges(0, 100),
        "".join(reversed(format_edges(0, 100).splitlines(keepends=True))),
    ],
    ids=["leading rows removed", "rows prepended", "sorted"],
)
def test_file_with_changed_leading_rows_is_rejected(tmp_path, edited):
    path, positions = write_file(tmp_path / "edges", format_edges(0, 99)), {}
    read_edge_file(path, positions=positions)
    read_edge_file(write_file(path, format_edges(0, 100)), positions=positions)
    with pytest.raises(UsageError, match="was edited"):
        read_edge_file(write_file(path, edited), positions=positions)
