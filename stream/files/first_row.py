"""Detects whether the first row of a table with no recognised header is an edge."""

import logging
import re
from collections.abc import Callable, Iterable
from itertools import islice, pairwise

from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.files.sniffer import Table
from ripplewalk.stream.support.byte_streams import count_lines
from ripplewalk.stream.tables.columns import Cells, get_column
from ripplewalk.stream.tables.values import is_number

log = logging.getLogger(__name__)
_TITLE_WORD = re.compile(r"(?i)\b(graph|network|edges|edge ?list|links|data ?set)\b")
# Maximum number of later rows whose ids are counted in the whole file, as a baseline for row 1.
_MAX_COMPARED_ROWS = 50
BlockReader = Callable[[], Iterable[bytes]]  # returns a file's blocks, or a pipe's first lines


def describe_first_row(table: Table, line_count: int, name: str, text: BlockReader) -> str | None:
    """Describe the first row, or return None if it is an edge. `line_count` lines follow it.

    A row that is ambiguous between a header and an edge is treated as an edge, with a warning.
    """
    first_row, later_rows = table.rows[0], [row for row in table.rows[1:] if len(row) > 1]
    if len(later_rows) < 2:
        return None
    if _is_count_row(table, later_rows, line_count, text):
        return "a count of vertices or edges"
    if _is_title(table, later_rows):
        return "a title"
    if len(first_row) < 2:
        return None
    if first_row == [str(index) for index in range(len(first_row))]:  # pandas' default column names
        if _is_default_pandas_header(first_row, later_rows, text):
            return "a header"
        is_ambiguous = table.separator == ","
    elif (
        later_rows[2:]
        and not any(map(is_number, first_row))
        and _is_disjoint(first_row, later_rows)
    ):
        if len(first_row) > 2 and not any(_is_disjoint(row, table.rows) for row in later_rows):
            return "a header"
        if re.search(r"[\d@]", first_row[0] + first_row[1]) or not _is_isolated(first_row, text):
            return None
        # In a sorted file, a source's second row is never isolated, so each source counts once.
        compared = list({row[0]: row for row in later_rows}.values())[:_MAX_COMPARED_ROWS]
        isolated_count = sum(_is_isolated(row, text) for row in compared)
        # Space-separated edge lists rarely have a header, unlike CSV and TSV files.
        if not isolated_count and len(compared) > 2 and table.separator != " ":
            return "a header"
        is_ambiguous = 2 * isolated_count < len(compared)
    else:
        return None
    if is_ambiguous:
        number, line = table.lines[0]
        log.warning(
            "%s line %d, %s, could be a header, and is read as an edge. If it is a header, use "
            "--columns and --set input.header=%d. Set input.header=0 to suppress this warning",
            *(name, number, format_value(line), number),
        )
    return None


def _get_ids(rows: list[Cells]) -> set[str]:
    return {cell for row in rows for cell in row[:2]}


def _get_integer_ids(rows: list[Cells]) -> list[int]:
    return [int(cell) for cell in _get_ids(rows) if re.fullmatch("[0-9]{1,18}", cell)]


def _is_count_row(
    table: Table, later_rows: list[Cells], line_count: int, text: BlockReader
) -> bool:
    """Return whether the first row is one count, or a vertex count followed by the row count."""
    first = table.rows[0]
    if not 0 < len(first) <= 3 or not all(re.fullmatch("[0-9]{1,18}", cell) for cell in first):
        return False
    if len(first) == 1:
        return True
    vertex_count, edge_count, ids = int(first[0]), int(first[-1]), _get_ids(later_rows)
    numbers = _get_integer_ids(later_rows) or [0]
    has_count_shape = len(first) == 2 or first[0] == first[1] or len(later_rows[0]) == 2
    if not has_count_shape or vertex_count < len(ids) or edge_count < line_count:
        return False
    if edge_count == line_count < 50:
        # In a short file, an id can equal the row count by chance, so vertex_count must match too.
        is_plausible = first[-1] not in ids or vertex_count <= 1.5 * max(numbers)
        return vertex_count == len(ids) or (line_count > 2 and is_plausible)
    # A pipe or a truncated file has no exact row count. Both counts must then differ from the ids.
    is_id = any(min(numbers) / 2 <= count < max(numbers) for count in (vertex_count, edge_count))
    if line_count >= 50 and not is_id and first[-1] not in ids:
        return True
    remaining_count = table.lines[0].number + edge_count
    for block in filter(None, map(bytes.rstrip, text())):
        if (remaining_count := remaining_count - count_lines(block + b"\n")) < 0:
            break
    return remaining_count == 0


def _is_title(table: Table, later_rows: list[Cells]) -> bool:
    first, ids = table.rows[0], _get_ids(later_rows)
    if len(first) != 2 or len(later_rows) < 3 or ids & set(first) or "".join(first).isdigit():
        return False
    gaps = [lower.number - upper.number > 1 for upper, lower in pairwise(table.lines)]
    is_separated = (gaps[0] and not any(gaps[1:])) or all(len(row) > 2 for row in later_rows)
    has_other_case = not {cell[:1].isupper() for cell in first} <= {c[:1].isupper() for c in ids}
    is_heading = first[0].isalpha() and first[0].istitle() and (is_separated or has_other_case)
    has_title_word = any(map(_TITLE_WORD.search, first)) and not any(map(_TITLE_WORD.search, ids))
    return not table.rows[1] or has_title_word or is_heading


def _is_default_pandas_header(first: Cells, later_rows: list[Cells], text: BlockReader) -> bool:
    """Return whether a first row such as 0,1 or 0,1,2 is inconsistent with the following rows."""
    if not (numbers := _get_integer_ids(later_rows)) or len(later_rows) < 3:
        return not numbers
    pairs = [row[:2] for row in later_rows]
    is_repeated = pairs[0] == first[:2] and len(set(map(tuple, pairs))) == len(pairs)
    if is_repeated or min(numbers) > 9:
        return True
    if len(first) > 2 and all(len(row) == len(first) for row in later_rows):
        last_values = set(get_column(later_rows, len(first) - 1))
        # The last column of the other rows is constant, fractional or a timestamp.
        has_small_integer = any(re.fullmatch("[0-9]{1,3}", cell) for cell in last_values)
        if (len(last_values) == 1 or not has_small_integer) and first[-1] not in last_values:
            return True
    # With 1-based ids, no other row contains 0. Trees and paths are exempt: a leaf occurs once too.
    return min(numbers) == 1 and len(later_rows) > len(numbers) and _is_unique("0", text)


def _is_disjoint(row: Cells, rows: list[Cells]) -> bool:
    return all(set(row).isdisjoint(other) for other in rows if other is not row)


def _is_isolated(row: Cells, text: BlockReader) -> bool:
    return _is_unique(row[0], text) and _is_unique(row[1], text)


def _is_unique(cell: str, text: BlockReader) -> bool:
    """Return whether `cell` occurs at most once in `text` as a whole word."""
    # The pattern starts with the literal, because a literal prefix makes the search much faster.
    pattern = re.compile(rb"%b(?![\w.])(?<![\w.]%b)" % ((re.escape(cell.encode()),) * 2))
    matches = (match for block in text() for match in pattern.finditer(block))
    return not any(islice(matches, 1, 2))
