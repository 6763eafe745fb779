"""Splits text into cells line by line, so that a malformed line does not affect other lines."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES, InvalidRecordError
from ripplewalk.stream.decode.settings import EdgeRule
from ripplewalk.stream.files.blocks import BOM
from ripplewalk.stream.tables.edge_attributes import DICT_ITEM

COMMENT_PREFIXES = ("#", "%")
# Size limits of a multiline quoted cell. If one is exceeded, the opening quote counts as unmatched.
_MAX_QUOTED_LINES = 100
_MAX_QUOTED_BYTES = 1 << 20
_UNCLOSED_QUOTE_MESSAGE = "a quote is never closed"
# networkx ends each line in a dictionary: a b {'weight': 2}.
ATTRIBUTES = re.compile(rb"""(?<=[ \t,;|])\{(?:['"][^\r\n]*+|\}[ \t]*(?![^\r\n]))""")
# Matches a key and its value. The value may be wrapped in a call such as np.float64(1.5).


class Dialect(NamedTuple):
    separator: str  # a space matches any sequence of spaces and tabs
    min_cells: int = 2  # minimum cell count per row
    max_cells: int = MAX_RECORD_BYTES
    header: list[str] | None = None
    comments: bool | None = None


class Row(NamedTuple):
    start: int  # index of the row's first line in the block
    line_count: int  # number of lines in the row
    cells: list[str]
    error_message: str | None = None


def split_cells(text: str, separator: str) -> list[str]:
    """Split one row into cells, stripping whitespace that is outside quotes."""
    if '"' not in text:
        if separator == " ":
            return list(filter(None, text.replace("\t", " ").split(" ")))
        cells = text.split(separator)
        return [cell.strip(" \t") for cell in cells] if " " in text or "\t" in text else cells
    cells = []
    text = text.strip(" \t") if separator == " " else text
    for opening, quoted, closing, unquoted, next_separator in _compile_cell_pattern(
        separator
    ).findall(text):
        if opening and not closing:
            raise InvalidRecordError(_UNCLOSED_QUOTE_MESSAGE)
        if opening and unquoted:
            raise InvalidRecordError('text follows a closing quote (inside quotes, write " as "")')
        cells.append(quoted.replace('""', '"') if opening else unquoted.rstrip(" \t"))
        if not next_separator:
            break
    return cells


def split_rows(lines: list[bytes], dialect: Dialect, final: bool) -> Iterator[Row]:
    """Yield valid and invalid rows from terminated `lines`, skipping blank lines and comments.

    If `final` is false and a quote is unclosed at the end, the last row has a line count of 0.
    The caller must then pass the lines from that row onwards again, with the next block.
    """
    separator, min_cells, max_cells, header, _ = dialect
    stop, width = 0, len(header or [])
    for start, line in enumerate(lines):
        if start < stop:
            continue
        try:
            text = line.removeprefix(BOM).rstrip(b"\r\n").decode()
            if text.lstrip(" ").startswith(COMMENT_PREFIXES) and _is_comment(text, dialect):
                continue
            cells = split_cells(text, separator)
            # Concatenated files repeat the header, which is skipped.
            if any(cells) and not (header and cells[0] == header[0] and cells[:width] == header):
                has_valid_width = min_cells <= len(cells) <= max_cells
                yield Row(
                    start, 1, cells if has_valid_width else _validate_cell_count(cells, dialect)
                )
        except InvalidRecordError as error:
            may_be_multiline = str(error) == _UNCLOSED_QUOTE_MESSAGE and separator != " "
            row = _join_lines(lines, start, dialect, final) if may_be_multiline else None
            yield row or Row(start, 1, [], str(error))
            stop = (start + row.line_count if row.line_count else len(lines)) if row else 0


def _validate_cell_count(cells: list[str], dialect: Dialect) -> list[str]:
    if len(cells) < dialect.min_cells or any(cells[dialect.max_cells :]):
        limit = dialect.min_cells if len(cells) < dialect.min_cells else dialect.max_cells
        separator_name = {" ": "spaces", "\t": "tabs"}.get(
            dialect.separator, repr(dialect.separator)
        )
        raise InvalidRecordError(
            f"expected {limit} columns separated by {separator_name}, found {len(cells):,}"
        )
    return cells


def _is_comment(text: str, dialect: Dialect) -> bool:
    """Return whether a line starting with # or % is a comment, not an edge from a hashtag id."""
    if dialect.comments is not None:
        return dialect.comments
    try:
        _validate_cell_count(split_cells(text, dialect.separator), dialect)
    except InvalidRecordError:
        return True
    has_comment_spacing = text.lstrip(" ")[1:2] in " \t#%"
    if has_comment_spacing != bool(dialect.header) or (
        has_comment_spacing and dialect.separator == " "
    ):
        return has_comment_spacing
    raise InvalidRecordError(
        "may be a comment or a row: put an id that starts with # or % in quotes, or, for an edge "
        "file, set input.comments to true or false"
    )


def _join_lines(lines: list[bytes], start: int, dialect: Dialect, final: bool) -> Row | None:
    """Parse a row whose quoted cell spans lines. Return None if the quote is unmatched."""
    data = lines[start].removeprefix(BOM)
    for line_count, line in enumerate(lines[start + 1 : start + _MAX_QUOTED_LINES], 2):
        if len(data := data + line) > _MAX_QUOTED_BYTES:
            return None
        try:
            if b'"' in line:
                cells = split_cells(data.rstrip(b"\r\n").decode(), dialect.separator)
                return Row(start, line_count, _validate_cell_count(cells, dialect))
        except InvalidRecordError as error:
            if str(error) != _UNCLOSED_QUOTE_MESSAGE:
                return None
    return None if final or len(lines) >= start + _MAX_QUOTED_LINES else Row(start, 0, [])


@cache
def _compile_cell_pattern(separator: str) -> re.Pattern[str]:
    """Compile a cell regex. Groups: opening quote, quoted text, closing quote, rest, separator."""
    separator_pattern = r"[ \t]+" if separator == " " else re.escape(separator)
    padding = {" ": "", "\t": " *+"}.get(separator, r"[ \t]*+")
    quoted = rf'(?:(")([^"]*+(?:""[^"]*+)*+)("?){padding})?'
    return re.compile(rf"{padding}{quoted}(.*?)({separator_pattern}|\Z)", re.DOTALL)


def flatten_attributes(data: bytes, separator: str, rule: EdgeRule) -> bytes:
    """Replace each networkx attribute dictionary with weight and time columns."""
    keys = [(key or "").lower().encode() for key in (rule.weight, rule.time)]

    @lru_cache(1024)
    def convert_to_columns(text: bytes) -> bytes:
        if not text.rstrip().endswith(b"}"):
            return text  # the value is not numeric, so validation rejects the line later
        attributes = {
            key.lower(): value.replace(b"'", b'"') for key, value in DICT_ITEM.findall(text)
        }
        cells = attributes.get(keys[0], b"1"), attributes.get(keys[1])
        return separator.encode().join(filter(None, cells))

    return ATTRIBUTES.sub(lambda match: convert_to_columns(match[0]), data)
