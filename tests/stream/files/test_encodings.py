"""input.encoding, and files that do not decode."""

import gzip
import hashlib
import os
import zlib
from compression import zstd

import pytest
from pydantic import ValidationError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.support import byte_streams
from tests.stream.files.file_io import read_edge_file, write_file

MULTILINE_CSV = 'src,dst,note\nann,bob,hi\ncy,Zoë,"café\nsorry,dee,x"\neli,ann,ok\n'
EXPECTED_PAIRS = ["ann bob", "cy Zoë", "eli ann"]


def read_pipe(content, **settings):
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb"):
        with os.fdopen(write_descriptor, "wb") as writer:
            writer.write(content)
        return read_edge_file(f"/dev/fd/{read_descriptor}", **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "UTF-16", "utf-16-be"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress])
def test_reads_file_and_pipe_in_configured_encoding(tmp_path, encoding, compress):
    content = compress(MULTILINE_CSV.encode(encoding))
    result = read_edge_file(write_file(tmp_path / "edges", content), encoding=encoding)
    assert (result.pairs, result.lines, result.rejects) == (EXPECTED_PAIRS, [2, 3, 5], [])
    assert read_pipe(content, encoding=encoding).pairs == EXPECTED_PAIRS


def test_refuses_invalid_byte_before_first_batch(tmp_path):
    content = b"src,dst\r\n" + b"a,b\r\n" * 200_000 + b"Zo\xeb,b\r\n"
    with pytest.raises(UsageError, match=r"edges line 200002 .*0xeb.*input\.encoding"):
        read_edge_file(write_file(tmp_path / "edges", content), stop_after=1)


def test_refuses_invalid_byte_in_pipe():
    with pytest.raises(UsageError, match=r"line 3 .*input\.encoding"):
        read_pipe(MULTILINE_CSV.encode("cp1252"))


@pytest.mark.parametrize("chunk_bytes", range(1, 8))
@pytest.mark.parametrize(
    ("encoding", "invalid_bytes"),
    [("utf-8", b"\xff\n"), ("utf-8", b"\xc3"), ("utf-16", b"\0\xdc\n\0"), ("cp1252", b"\x81\n")],
)
def test_error_line_number_is_independent_of_chunk_size(encoding, invalid_bytes, chunk_bytes):
    data = "é\r\nb\rc\né".encode(encoding) + invalid_bytes
    chunks = [data[offset : offset + chunk_bytes] for offset in range(0, len(data), chunk_bytes)]
    with pytest.raises(UsageError, match="edges line 4 "):
        list(byte_streams.transcode_chunks(chunks, encoding, "edges"))


@pytest.mark.parametrize(
    ("actual", "configured", "advice"),
    [("utf-16", "utf-8", "input.encoding=utf-16"), ("utf-8-sig", "cp1252", "input.encoding=utf-8")],
)
def test_refuses_byte_order_mark_of_other_encoding(tmp_path, actual, configured, advice):
    with pytest.raises(UsageError, match=advice):
        read_edge_file(write_file(tmp_path / "e", "a,b\n".encode(actual)), encoding=configured)


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64", ""])
def test_rejects_unknown_encoding(encoding):
    with pytest.raises(ValidationError, match="expected a text encoding"):
        InputSettings(encoding=encoding)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_resumes_transcoded_file(tmp_path, encoding):
    text = "src,dst\n" + "".join(f"é{index},b\n" for index in range(60_000))
    path, positions = write_file(tmp_path / "edges", text.encode(encoding)), {}
    first = read_edge_file(path, positions=positions, stop_after=1, encoding=encoding).pairs
    rest = read_edge_file(path, positions=positions, encoding=encoding).pairs
    assert first and rest
    assert first + rest == [f"é{index} b" for index in range(60_000)]
    write_file(path, f"{text}ü,b\n".encode(encoding))
    assert read_edge_file(path, positions=positions, encoding=encoding).pairs == ["ü b"]


@pytest.mark.parametrize("last_line", [b"", b"Zo\xeb,c"])
def test_resumes_position_that_hashes_undecoded_bytes(tmp_path, last_line):
    prefix = b"src,dst\na,b\nZo\xeb,b\n" + last_line
    path = write_file(tmp_path / "edges", prefix + b"\n" * bool(last_line) + b"Ren\xe9,a\n")
    position = {
        "path": str(path),
        "bytes": len(prefix),
        "lines": 3,
        "sha256": hashlib.sha256(prefix).hexdigest(),
        "head": f"16:{zlib.crc32(prefix[:16]):08x}",
        "open": len(last_line),
        "taken": False,
        "earlier": [],
    }
    positions = {f"file:{path}": position}
    assert read_edge_file(path, positions=positions, encoding="cp1252").pairs == ["René a"]
    assert read_edge_file(path, positions=positions, encoding="cp1252").pairs == []
