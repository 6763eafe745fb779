"""The fast path for splitting cells: parses simple lines in bulk with pyarrow's CSV parser.

A line is simple if it is one valid row with no whitespace to strip. It produces the same cells
here as in cells.py, which parses all other lines.
"""

import re
from itertools import compress
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ripplewalk.stream.files.blocks import BOM
from ripplewalk.stream.files.cells import Dialect

_MAX_COLUMNS = 200  # RE2 fails to compile the line pattern for much larger column counts
# The requested columns, the line index of each of their rows, and the indexes of unparsed lines.
SplitResult = tuple[dict[int, pa.Array], np.ndarray, list[int]]


def split_simple_lines(data: bytes, dialect: Dialect, requested: set[int]) -> SplitResult | None:
    """Parse the simple lines in `data`. Return None if every line needs the slow path."""
    if not data.isascii() and (BOM in data or data.decode(errors="ignore").encode() != data):
        return None
    data = data if data.endswith(b"\n") else data + b"\n"
    delimiter = dialect.separator
    # pyarrow requires a single-byte delimiter.
    if len(delimiter) > 1 and b'"' not in data and b"\x1f" not in data:
        data, delimiter = data.replace(delimiter.encode(), b"\x1f"), "\x1f"
    sample = [re.sub(rb'"[^"]*"', b"quoted", line) for line in data[: 1 << 14].splitlines()[:20]]
    width = mode(
        len(line.split(None if delimiter == " " else delimiter.encode())) for line in sample
    )
    if len(delimiter) > 1 or not dialect.min_cells <= width <= _MAX_COLUMNS:
        return None
    pattern, is_simple = (
        _build_line_pattern(delimiter, width, dialect.max_cells, dialect.comments is False),
        None,
    )
    if not pc.match_substring_regex(pa.scalar(data), pattern).as_py():
        # Odd-indexed pieces are quoted. A line with an unmatched quote fails the pattern anyway.
        pieces = data.split(b'"')
        unquoted = _strip_padding(b'"'.join(pieces[::2]), delimiter.encode())
        pieces[::2] = unquoted.split(b'"')
        data = b'"'.join(pieces)
        if not pc.match_substring_regex(pa.scalar(data), pattern).as_py():
            lines = data.splitlines(keepends=True)
            is_simple = pc.match_substring_regex(pa.array(lines), pattern).to_numpy(False)
            # A quote in a non-simple line may open a cell that spans the following lines.
            if not is_simple.any() or b'"' in b"".join(compress(lines, (~is_simple).tolist())):
                return None
            data = b"".join(compress(lines, is_simple.tolist()))
    names = [str(index) for index in range(width)]
    column_types = {names[index]: pa.string() for index in requested | {0} if index < width}
    read_options = csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1)
    convert_options = csv.ConvertOptions(
        column_types=column_types, include_columns=[*column_types], check_utf8=False
    )
    table = csv.read_csv(
        pa.py_buffer(data), read_options, csv.ParseOptions(delimiter=delimiter), convert_options
    )
    columns = {int(name): table[name].combine_chunks() for name in column_types}
    if dialect.header and pc.any(pc.equal(columns[0], dialect.header[0])).as_py():
        return None  # the block may contain a repeated header, as in concatenated files
    if is_simple is None:
        return columns, np.arange(len(columns[0])), []
    return columns, np.flatnonzero(is_simple), np.flatnonzero(~is_simple).tolist()


def _build_line_pattern(separator: str, width: int, max_cells: int, allow_hashtags: bool) -> str:
    """Build a regex that matches one or more simple lines of `width` cells."""
    delimiter = f"\\x{ord(separator):02x}"
    special = rf'{delimiter}"\r\n\t'
    tail = rf"(?:[^{special}]*[^{special} ])?"
    quoted_character = r'(?:[^"\r\n]|"")'
    first = rf'(?:[^{special} {"" if allow_hashtags else "#%"}]{tail}|"{quoted_character}+")'
    other = rf'(?:[^{special} ]{tail}|"{quoted_character}*"){"" if separator == " " else "?"}'
    empty = "" if separator != " " else '""'
    used_width = min(width, max_cells)
    row = (
        rf"{first}(?:{delimiter}{other}){{{used_width - 1}}}"
        rf"(?:{delimiter}{empty}){{{width - used_width}}}"
    )
    return rf"^(?:{row}\r?\n)+$"


def _strip_padding(data: bytes, separator: bytes) -> bytes:
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    data = data.replace(b"\t", b" ") if separator == b" " else data
    while separator == b" " and b"  " in data:
        data = data.replace(b"  ", b" ")
    for padding in (b" " * 8, b" " * 4, b" " * 2, b" ") if separator != b" " else ():
        if padding in data:
            data = data.replace(separator + padding, separator).replace(
                padding + separator, separator
            )
    return data.replace(b" \n", b"\n").replace(b"\n ", b"\n").lstrip(b" ")
