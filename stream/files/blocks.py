"""Opens a file or pipe, and splits its decompressed UTF-8 text into blocks of complete lines."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import NamedTuple

from pyarrow import ArrowException

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES
from ripplewalk.stream.support import byte_streams
from ripplewalk.stream.tables.workbooks import convert_workbook

BLOCK_BYTES = 1 << 18
BOM = b"\xef\xbb\xbf"

_UNSUPPORTED_SIGNATURES = {
    rb"\xff\xfe|\xfe\xff": "UTF-16 text: save it as UTF-8, or set input.encoding=utf-16",
    "\xef\xbb\xbf".encode(): "UTF-8 text with a byte-order mark: set input.encoding=utf-8",
    rb"PK\x03\x04": "zip, xlsx or npz data, which requires a regular file",
    rb"\xd0\xcf\x11\xe0": "an xls or encrypted workbook: save it as xlsx or CSV",
    rb'\xfd7zXZ|BZh91AY|\x04"M\x18|\x1f\x8b': "compressed, but not once with gzip, zstd or zip",
    rb"PAR1\x15": "Parquet, which requires a complete, uncompressed regular file",
    rb"<(\?xml|graphml|gexf|!DOCTYPE|html)": "XML or HTML. GraphML and GEXF require a regular file",
    rb"\s*([\[{]|\[ *\{|\[ *\{.*\} *,)\s*\n": "one JSON document: split it, as with jq -c '.[]'",
    rb"%+MatrixMarket.*(array|complex|skew|hermitian)": "a dense, complex or skew matrix",
    rb'([%#].*\n|\s)*+(\*(vertices|network)\b|graph\s*\[|creator +")': (
        "Pajek or GML, which requires a regular file"
    ),
    rb"(strict +)?(di)?graph +(\S+ *)?\{\s|nodedef>": "a Graphviz or GDF file: export its edges",
    rb"(c\b.*\n)*+p [a-z]{2,} +\d+ +\d+\s|dl\s+n *=": "DIMACS or UCINET: export its edges",
    rb"[^\0]{0,4096}+(?:[^\0]{0,19}\0){5}": "not UTF-8 (NUL bytes): check input.encoding",
    rb"version https://git-lfs\S+\s+(ext-|oid )": "a Git LFS pointer: run git lfs pull",
}


class BlockType(Enum):
    LINES = auto()  # complete lines
    IDLE = auto()  # no data: polling a pipe timed out
    OVERSIZED_START = auto()  # the start of a line longer than MAX_RECORD_BYTES
    OVERSIZED_CONTINUATION = auto()  # a continuation of the oversized line
    END = auto()  # the last block: an unterminated line, or empty


class Block(NamedTuple):
    block_type: BlockType
    data: bytes = b""


class InputFile(NamedTuple):
    name: str  # the file path used in log and error messages
    source: str  # the source id: "file:" plus the absolute path, or "stdin"
    file: BufferedReader
    stream: BufferedIOBase  # the decompressed content of the file
    is_regular: bool  # whether the file is a regular file, which is seekable and can be reread
    byte_count: int  # file size in bytes, before decompression
    encoding: str = "utf-8"  # the encoding of a pipe. `decode_input` transcodes a regular file.


@contextmanager
def open_input(path: str) -> Iterator[InputFile]:
    """Open `path`, or stdin for `-`. Read errors in the context are re-raised with the path."""
    name, file = "stdin" if path == "-" else path, None
    absolute_path = os.fsencode(os.path.normpath(Path(path).absolute()))
    source = "stdin" if path == "-" else f"file:{absolute_path.decode(errors='backslashreplace')}"
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            is_regular = path != "-" and Path(path).is_file()
            name, stream = byte_streams.open_content(file, name) if is_regular else (name, file)
            byte_count = Path(path).stat().st_size if is_regular else 0
            yield InputFile(name, source, file, stream, is_regular, byte_count)
    except (*byte_streams.DECOMPRESSION_ERRORS, ArrowException, UnicodeError) as error:
        raise RipplewalkError(f"{name} is corrupt or truncated: {error}") from None
    except OSError as error:
        error_type = RipplewalkError if file else UsageError
        raise error_type(f"cannot read {name}: {error.strerror or error}") from None


def decode_input(opened: InputFile, encoding: str = "utf-8") -> InputFile:
    """Return `opened` as UTF-8 text. A regular file is read in full, so that an invalid byte or
    compression checksum raises an error before any edge is applied."""
    if not opened.is_regular:
        return opened._replace(encoding=encoding)
    if byte_streams.detect_zip_format(opened.stream) == "xlsx":
        return opened._replace(stream=convert_workbook(opened.stream, opened.name))
    if encoding == "utf-8":  # a binary format gets a more specific message than a decoding error
        check_is_text(opened.name, byte_streams.read_head(opened.stream))
    reader = byte_streams.TranscodingReader(opened.stream, encoding, opened.name)
    deque(iter(lambda: reader.read(BLOCK_BYTES), b""), maxlen=0)
    reader.seek(0)
    return opened if encoding == "utf-8" else opened._replace(stream=BufferedReader(reader))


def check_is_text(name: str, head: bytes) -> None:
    for pattern, description in _UNSUPPORTED_SIGNATURES.items():
        if re.match(pattern, head.removeprefix(BOM), re.IGNORECASE):
            raise UsageError(f"{name} is {description}")


def read_blocks(opened: InputFile) -> Iterator[Block]:
    """Yield the bytes from the current stream position as blocks, ending with an END block."""
    remainder, in_long_line = b"", False
    if opened.is_regular:
        chunks = iter(lambda: opened.stream.read(BLOCK_BYTES), b"")
    else:
        chunks = byte_streams.transcode_chunks(
            byte_streams.read_pipe(opened.file, BLOCK_BYTES), opened.encoding, opened.name
        )
    for chunk in chunks:
        if not chunk:
            yield Block(BlockType.IDLE)
            continue
        data = remainder + chunk
        newline_offset = data.find(b"\n")
        bare_cr_offset = data.find(
            b"\r", 0, max(newline_offset - 1, 0) if newline_offset >= 0 else -1
        )
        # This is 0 if `data` has no line terminator.
        second_line_offset = (bare_cr_offset if bare_cr_offset >= 0 else newline_offset) + 1
        if in_long_line or (second_line_offset or len(data)) > MAX_RECORD_BYTES:
            split_offset = second_line_offset or len(data.removesuffix(b"\r"))
            yield Block(
                BlockType.OVERSIZED_CONTINUATION if in_long_line else BlockType.OVERSIZED_START,
                data[:split_offset],
            )
            data, in_long_line = data[split_offset:], not second_line_offset
        # A trailing CR may be the first byte of a CRLF, so it stays buffered.
        if split_offset := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:
            yield Block(BlockType.LINES, data[:split_offset])
        remainder = data[split_offset:]
    yield Block(BlockType.END, remainder)


def reread_blocks(opened: InputFile) -> Iterator[bytes]:
    """Rewind the stream and yield the data of each block. Yields nothing for a pipe."""
    if opened.is_regular:
        opened.stream.seek(0)
        yield from (block.data for block in read_blocks(opened))
