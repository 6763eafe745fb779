"""Edge files in zstd and zip."""

import io
import zipfile
from compression import zstd

import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from tests.stream.files.file_io import read_edge_file, write_file

CSV = b"src,dst\n" + b"".join(b"%d,hub\n" % index for index in range(60_000))


def create_zip(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def compress_zip(content):
    metadata = {"data/": "", "data/README.txt": "x", "__MACOSX/data/._e.csv": "x", ".DS_Store": ""}
    return create_zip(metadata | {"data/e.csv": content})


def store_zip(content):
    return create_zip({"e.csv": content}, zipfile.ZIP_STORED)


@pytest.mark.parametrize("compress", [zstd.compress, compress_zip, store_zip])
def test_compressed_file_resumes_like_its_content(tmp_path, compress):
    path, positions = write_file(tmp_path / "edges", compress(CSV)), {}
    first = read_edge_file(path, positions=positions, stop_after=1).pairs
    rest = read_edge_file(path, positions=positions).pairs
    assert first and rest
    assert first + rest == [f"{index} hub" for index in range(60_000)]
    assert read_edge_file(write_file(tmp_path / "plain", CSV), positions=positions).pairs == []


@pytest.mark.parametrize("compress", [zstd.compress, compress_zip])
def test_truncated_file_fails_before_first_batch(tmp_path, compress):
    with pytest.raises(RipplewalkError, match="edges is corrupt or truncated"):
        read_edge_file(write_file(tmp_path / "edges", compress(CSV)[:-9]), stop_after=1)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["edges.csv", "nodes.csv", "README"], r"2 data files.*edges\.csv, nodes\.csv\)"),
        (["README.md"], "0 data files.*README.md"),
        ([], "0 data files"),
    ],
)
def test_refuses_zip_without_exactly_one_data_file(tmp_path, members, message):
    with pytest.raises(UsageError, match=message):
        read_edge_file(write_file(tmp_path / "a.zip", create_zip(dict.fromkeys(members, "a,b"))))


def test_inner_extension_selects_adjacency_format(tmp_path):
    content = b"1 2 3\n"
    files = {"a.zip": create_zip({"g.adjlist": content}), "g.adjlist.zst": zstd.compress(content)}
    for name, data in files.items():
        assert read_edge_file(write_file(tmp_path / name, data)).pairs == ["1 2", "1 3"]


def test_directory_mixes_compressed_and_plain_parts(tmp_path):
    write_file(tmp_path / "1.csv", "src,dst\na,b\n")
    write_file(tmp_path / "2.csv.zst", zstd.compress(b"src,dst\nb,c\n"))
    write_file(tmp_path / "3.csv.zip", compress_zip("src,dst\nc,d\n"))
    assert read_edge_file(tmp_path).pairs == ["a b", "b c", "c d"]
