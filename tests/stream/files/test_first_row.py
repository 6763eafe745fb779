"""The options suggested for an ambiguous file produce its graph, with its weights and times."""

import gzip
import random
import re

import networkx
import numpy as np
import pytest

from ripplewalk.engine.errors import UsageError
from tests.stream.files.file_io import read_edge_file, write_file

pytestmark = pytest.mark.fast

START_TIME = 1_700_000_000
# Each case has the first line, the row template, the row count and the expected error.
AMBIGUOUS_CASES = {
    "integer triples": ("", "{src}\t{relation}\t{dst}", 60, "relations"),
    "triples with many relations": ("", "{src} {large_relation} {dst}", 900, "relations"),
    "triples sorted by head": ("", "{sorted_src} {relation} {dst}", 300, "relations"),
    "triples with times": ("", "{src} {relation} {dst} {time}", 60, "relations"),
    "triples with zero columns": ("", "{src} {relation} {dst} 0 0", 60, "5 columns"),
    "openke": ("300", "{src} {dst} {relation}", 300, "count"),
    "one count above weights": ("30", "{src} {dst} {weight}", 30, "count"),
    "counts within the id range": ("1000 3000", "{src} {dst}", 3000, "count"),
    "counts of a multi-block file": ("1000 150000", "{src} {dst} {weight}", 150_000, "count"),
    "event type and header": ("like,UserId,ItemId,Time", "like,{src},{dst},{time}", 5, "header"),
    "event type and text ids": ("", "{event},u{src},i{dst},{time}", 40, "not weights"),
    "constant event type": ("", "like,u{src},i{dst},{time}", 40, "not weights"),
    "event type and integer ids": ("", "{event},{src},{dst},{time}", 40, "event types"),
    "recbole": (
        "user_id:token\titem_id:token\trating:float\ttimestamp:float",
        "{src}\t{dst}\t{weight}\t{time}",
        4,
        "header",
    ),
    "ldbc": ("Person.id|Person.id|creationDate", "{src}|{dst}|{time}000", 3, "header"),
    "time before ids": (
        "paidAt,sender,receiver,amount",
        "{time},{src},{dst},{weight}",
        9,
        "header",
    ),
}


def generate_rows(row_count, seed):
    generator = random.Random(seed)
    return [
        {
            "src": generator.randrange(5000),
            "sorted_src": index // 30,
            "dst": generator.randrange(5000),
            "relation": index % 4,
            "large_relation": generator.randrange(237),
            "event": generator.choice(["like", "read", "star"]),
            "weight": generator.randint(1, 5),
            "time": START_TIME + generator.randrange(10**6),
        }
        for index in range(row_count)
    ]


def parse_suggested_options(message):
    suggestion = re.search(r"(--(columns|set) \S+ ?)+", message)[0].rstrip("., ")
    return dict(re.findall(r"(?:--|input\.)(columns|\w+(?==))[ =](\S+)", suggestion))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", AMBIGUOUS_CASES)
def test_suggested_options_preserve_weights_and_times(tmp_path, case, seed):
    first_line, template, row_count, cause = AMBIGUOUS_CASES[case]
    rows = generate_rows(row_count, seed)
    text = "\n".join([*filter(None, [first_line]), *(template.format(**row) for row in rows)])
    path = write_file(tmp_path / "edges.gz", gzip.compress((text + "\n\n" * seed).encode(), 1))
    with pytest.raises(UsageError, match=cause) as raised:
        read_edge_file(path)
    result = read_edge_file(path, **parse_suggested_options(str(raised.value)))
    src, dst = (re.search(rf"\w?\{{\w*{role}\}}", template)[0] for role in ("src", "dst"))
    assert result.edges == [
        (src.format(**row), dst.format(**row), row["weight"] if "{weight}" in template else 1)
        for row in rows
    ]
    assert not result.rejects
    if "{time}" in template:
        assert result.times == [row["time"] for row in rows]


@pytest.mark.parametrize("sort_key", [None, "src", "dst"])
def test_large_integer_weights_are_not_detected_as_triples(tmp_path, sort_key):
    generator = random.Random(0)
    edges = [(*generator.sample(range(300), 2), generator.randint(1, 900)) for _ in range(5000)]
    if sort_key:
        edges.sort(key=lambda edge: edge[sort_key == "dst"])
    path = write_file(tmp_path / "edges", "".join(f"{a} {b} {weight}\n" for a, b, weight in edges))
    assert read_edge_file(path).edges == [(str(a), str(b), weight) for a, b, weight in edges]


@pytest.mark.parametrize("has_row_labels", [False, True])
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("vertex_count", [4, 12, 250])
def test_dense_matrix_error_gives_conversion(tmp_path, vertex_count, has_header, has_row_labels):
    weights = np.arange(1, vertex_count) / 4
    matrix = np.diag(weights, 1) + np.diag(weights, -1)
    rows = [[index] * has_row_labels + row for index, row in enumerate(matrix.tolist())]
    rows[:0] = [[""] * has_row_labels + list(range(vertex_count))] * has_header
    path = write_file(tmp_path / "g.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))
    with pytest.raises(UsageError, match="dense matrix") as raised:
        read_edge_file(path)
    conversion = re.search("`(.*)`", str(raised.value))[1]
    eval(conversion, {"networkx": networkx, "matrix": matrix, "path": path})
    expected = [(str(index), str(index + 1), weight) for index, weight in enumerate(weights)]
    assert read_edge_file(path, **parse_suggested_options(str(raised.value))).edges == expected


@pytest.mark.parametrize("name", ["edges.csv", "edges.parquet", "edges.txt.gz"])
def test_git_lfs_pointer_raises_usage_error(tmp_path, name):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 512\n"
    with pytest.raises(UsageError, match="Git LFS pointer: run git lfs pull"):
        read_edge_file(write_file(tmp_path / name, pointer), header=0)


def test_savetxt_ids_are_read_as_integers(tmp_path):
    np.savetxt(tmp_path / "edges", [[0, 12, 0.5], [12, 123456789, 2], [7, 0, 1]])
    expected = [("0", "12", 0.5), ("12", "123456789", 2), ("7", "0", 1)]
    assert read_edge_file(tmp_path / "edges").edges == expected


def test_sorted_weights_are_read_with_alternative_suggestion(tmp_path):
    edges = [(str(n * 7 % 23), str(n * 5 % 19), 3 * n) for n in range(1, 40)]
    path = write_file(tmp_path / "edges", "".join(f"{a} {b} {weight}\n" for a, b, weight in edges))
    with pytest.raises(UsageError, match="non-decreasing") as raised:
        read_edge_file(path)
    columns = re.search(r"--columns (\S+) for weights", str(raised.value))[1]
    assert read_edge_file(path, columns).edges == edges
