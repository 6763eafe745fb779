"""Reads, decompresses and transcodes files and pipes."""

import codecs
import gzip
import io
import re
import select
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from pathlib import PurePosixPath
from typing import cast

from ripplewalk.engine.errors import UsageError

CHUNK_BYTES = 1 << 18
POLL_TIMEOUT_SECONDS = 0.1
DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, zstd.ZstdError)
# Metadata and documentation files in archives and in Spark, Hive and Redshift exports.
METADATA_FILE_NAME = re.compile(
    r"[._].*|.*\.(crc|md)|(readme|licen[cs]e)(\.(txt|rst|html|pdf))?|.*manifest(\.json)?", re.I
)
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_ZSTD_SIGNATURES = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd starts with a skippable frame
_MAX_LISTED_MEMBERS = 10


def open_decompressed(file: io.BufferedReader) -> io.BufferedIOBase:
    """Return the content of a gzip or zstd `file`, or else `file`, which may be a pipe."""
    signature = file.peek(4)
    if signature.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    return zstd.ZstdFile(file) if signature.startswith(_ZSTD_SIGNATURES) else file


def open_content(file: io.BufferedReader, name: str) -> tuple[str, io.BufferedIOBase]:
    """Return the name and decompressed content of a seekable `file`.

    For a zip archive these are `name`/member and the content of its only data file. Workbooks and
    npz files are also zip archives, and are returned unchanged.
    """
    if detect_zip_format(file) != "zip":
        return name, open_decompressed(file)
    archive = zipfile.ZipFile(file)
    members = [
        member.filename
        for member in archive.infolist()
        if not member.is_dir()
        and not member.filename.startswith("__MACOSX/")
        and not METADATA_FILE_NAME.fullmatch(PurePosixPath(member.filename).name)
    ]
    if len(members) != 1:
        listed = members or archive.namelist() or ["none"]
        ellipsis = ", ..." if len(listed) > _MAX_LISTED_MEMBERS else ""
        raise UsageError(
            f"{name} is a zip archive with {len(members)} data files, expected 1 (members: "
            f"{', '.join(listed[:_MAX_LISTED_MEMBERS])}{ellipsis}). Extract it, and read the edge "
            "file or the directory of its parts."
        )
    try:
        return f"{name}/{members[0]}", cast(io.BufferedIOBase, archive.open(members[0]))
    except RuntimeError as error:  # encryption, or an unsupported compression method
        raise UsageError(f"cannot read {name}: {error}. Extract it first.") from None


def detect_zip_format(stream: io.BufferedIOBase) -> str | None:
    """Return xlsx, npz or zip, or None if `stream` is not a zip archive. Rewinds `stream`."""
    if not read_head(stream, 4).startswith(_ZIP_SIGNATURES):
        return None
    members = zipfile.ZipFile(stream).namelist()
    stream.seek(0)
    if "xl/workbook.xml" in members:
        return "xlsx"
    return "npz" if members and all(name.endswith(".npy") for name in members) else "zip"


def read_head(stream: io.BufferedIOBase, byte_count: int = 1 << 16) -> bytes:
    """Return the first `byte_count` bytes of `stream`, and rewind it."""
    stream.seek(0)
    head = stream.read(byte_count)
    stream.seek(0)
    return head


def read_chunks(stream: io.BufferedIOBase, max_bytes: int = sys.maxsize) -> Iterator[bytes]:
    while chunk := stream.read(min(CHUNK_BYTES, max_bytes)):
        max_bytes -= len(chunk)
        yield chunk


def read_pipe(file: io.BufferedReader, chunk_bytes: int) -> Iterator[bytes]:
    """Yield decompressed data as it arrives, and b"" on each poll timeout."""
    while not _wait_for_input(file, POLL_TIMEOUT_SECONDS):
        yield b""
    if (stream := open_decompressed(file)) is not file:
        yield from iter(lambda: stream.read(chunk_bytes), b"")
        return
    chunk = b""
    # read1 drains the buffer and then bypasses it, so poll detects all unread data.
    while data := file.read1(chunk_bytes):
        chunk += data
        while len(chunk) >= chunk_bytes or not _wait_for_input(
            file, 0 if chunk else POLL_TIMEOUT_SECONDS
        ):
            yield chunk
            chunk = b""
    yield chunk


def _wait_for_input(file: io.IOBase, timeout: float) -> bool:
    """Wait up to `timeout` seconds. Unlike `select`, `poll` accepts descriptors above 1,023."""
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def count_lines(data: bytes) -> int:
    """Count the line terminators (LF, CR or CRLF) in `data`."""
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def transcode_chunks(chunks: Iterable[bytes], encoding: str, name: str) -> Iterator[bytes]:
    """Yield each chunk as UTF-8. Raise UsageError at the first byte invalid in `encoding`."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line_number, ends_with_cr = 1, False
    try:
        for chunk in chunks:
            state = decoder.getstate()
            data = decoder.decode(chunk).encode()
            line_number += count_lines(data) - (ends_with_cr and data.startswith(b"\n"))
            ends_with_cr = data.endswith(b"\r") if data else ends_with_cr
            yield data
        chunk, state = b"", decoder.getstate()
        yield decoder.decode(chunk, final=True).encode()
    except UnicodeDecodeError as error:
        decoder.setstate(state)
        decoder.errors = "ignore"
        valid_bytes = max(len(chunk) - len(error.object) + error.start, 0)
        data = decoder.decode(chunk[:valid_bytes]).encode()
        line_number += count_lines(data) - (ends_with_cr and data.startswith(b"\n"))
        raise UsageError(
            f"{name} line {line_number} is not {encoding.upper()} text: byte "
            f"0x{error.object[error.start]:02x}, {error.reason}. Save the file as UTF-8 or, for an "
            "edge file, set input.encoding to its encoding, such as cp1252."
        ) from None


class TranscodingReader(io.RawIOBase):
    """The UTF-8 form of a seekable stream. Like GzipFile, it rewinds in order to seek backwards."""

    def __init__(self, source: io.BufferedIOBase, encoding: str, name: str) -> None:
        self._source, self._encoding, self._name = source, encoding, name
        self._rewind()

    def _rewind(self) -> None:
        self._source.seek(0)
        chunks = transcode_chunks(read_chunks(self._source), self._encoding, self._name)
        self._chunks, self._pending, self._offset = filter(None, chunks), b"", 0

    def _read_bytes(self, max_bytes: int) -> bytes:
        pending = self._pending or next(self._chunks, b"")
        data, self._pending = pending[:max_bytes], pending[max_bytes:]
        self._offset += len(data)
        return data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._read_bytes(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET:
            raise io.UnsupportedOperation(f"whence must be SEEK_SET, got {whence}")
        if offset < self._offset:
            self._rewind()
        while self._offset < offset and self._read_bytes(offset - self._offset):
            pass
        return self._offset
