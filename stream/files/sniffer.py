"""Detects the separator and the header from a file's first lines.

Each separator produces a candidate table, and the one with the fewest inconsistent lines is used.
Ties follow the order of _SEPARATORS. A first line that resembles the following lines is a row.
"""

import re
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.formats.entries import InvalidRecordError
from ripplewalk.stream.files.cells import COMMENT_PREFIXES, split_cells
from ripplewalk.stream.tables.columns import (
    Cells,
    get_column,
    get_modal_width,
    has_index_column,
    is_column_name,
)
from ripplewalk.stream.tables.values import DATE, is_number

SAMPLE_LINES = 200
_MAX_TITLE_LINES = 50
_SEPARATORS = ("\t", ";", ",", "|", " ", "::")  # candidate separators, in priority order
_SPACED_COMMENT = re.compile(r"\s*[#%](\s|[#%]|$)")
_UNDERLINE = re.compile(r"[\s|+:]*[-=]{2}[-=\s|+:,;]*")  # header rule in Markdown or SQL output
# A first cell that indicates a wrong separator: several numbers, or the start of a tuple.
_MISSPLIT_CELL = re.compile(r"[\d.]+(( +|\||::)[\d.-]+)+|[(\[][^)\]]+")
_CODE = re.compile(r"[\d@]")  # distinguishes identifiers and email addresses from words
_ZERO = re.compile(r"0([.,]0*)?(e\+00)?")
HeaderPredicate = Callable[[Cells], bool]  # whether the cells name the required columns


class Line(NamedTuple):
    number: int
    text: str

    def get_cells(self, separator: str) -> Cells:
        """Split the line and drop trailing empty cells. Return [] if the line is malformed."""
        try:
            cells = split_cells(self.text, separator)
        except InvalidRecordError:
            return []
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def detect_separator(self) -> str | None:
        """Detect the separator from this line alone."""
        for separator in _SEPARATORS:
            row = self.get_cells(separator) if separator in self.text or separator == " " else []
            if row[1:] and not _MISSPLIT_CELL.fullmatch(row[0]):
                return separator
        return None


def sample_lines(head: bytes, comments: bool | None = None, header: int = 0) -> list[Line]:
    """Return the first non-blank, non-comment lines, starting at line `header` if it is set."""
    lines: list[Line] = []
    for number, raw in enumerate(head.splitlines(), 1):
        text = raw.decode(errors="replace").removeprefix("\ufeff")
        has_prefix = comments is not False and text.lstrip().startswith(COMMENT_PREFIXES)
        is_comment = has_prefix and (comments or _SPACED_COMMENT.match(text))
        if number == header or (number > header and text.strip("\t;,| ") and not is_comment):
            lines.append(Line(number, text))
        if len(lines) == SAMPLE_LINES:
            break
    return lines


class Table:
    """The sample lines, split into a header and rows with one candidate separator."""

    def __init__(
        self,
        lines: list[Line],
        separator: str,
        is_known_header: HeaderPredicate,
        header: int | None,
    ) -> None:
        self.separator = separator
        self.misplaced_row_number = 0  # number of a row-like line before the header, or 0
        rows = [
            [] if _UNDERLINE.fullmatch(line.text) else line.get_cells(separator) for line in lines
        ]
        index = 0 if header else None
        if header is None:
            index = self._find_header(lines, rows, is_known_header)
        self.header = None if index is None else lines[index]
        self.names = [] if index is None else rows[index]
        first = 0 if index is None else index + 1
        first += bool(first and lines[first:] and _UNDERLINE.fullmatch(lines[first].text))
        self.start = lines[first - 1].number if first else 0  # line count before the first row
        self.titles, self.lines, self.rows = lines[: index or 0], lines[first:], rows[first:]
        self.has_known_names = is_known_header(self.names)

    def _find_header(
        self, lines: list[Line], rows: list[Cells], is_known_header: HeaderPredicate
    ) -> int | None:
        width, above = get_modal_width(rows), list[int]()
        for index, cells in enumerate(rows[:_MAX_TITLE_LINES]):
            if len(cells) < 2:
                continue
            is_named = not is_number(cells[0]) and is_known_header(cells)
            is_candidate = is_named or not above
            if is_candidate and lines[index].detect_separator() in (self.separator, None):
                below = [row for row in rows[index + 1 :] if len(row) > 1 and row != cells]
                # A title such as "Edges from source to target" has column names but a wrong width.
                width_matches = [0 <= len(row) - len(cells) <= 1 for row in below] or [True]
                has_valid_width = self.separator != " " or any(width_matches)
                rows_above = [rows[row_index] for row_index in above]
                if has_valid_width and _is_header(cells, is_named, rows_above, below):
                    self.misplaced_row_number = lines[above[0]].number if above else 0
                    return index
            is_row_like = len(cells) == width or all(map(is_number, cells))
            if is_row_like and not cells[0].startswith(COMMENT_PREFIXES):
                above.append(index)
        return None

    def has_row_names(self) -> bool:
        """Return whether each row starts with an unnamed row label, as R's write.table writes."""
        first = get_column(self.rows, 0)
        quoted = all(line.text.startswith('"') for line in [self.header, *self.lines] if line)
        has_extra_cell = set(map(len, self.rows)) == {len(self.names) + 1}
        return has_extra_cell and (
            has_index_column(self.rows) or (quoted and len(set(first)) == len(first))
        )

    def is_dense_matrix(self) -> bool:
        """Return whether the rows are a matrix of numbers, with optional row and column labels."""
        for first_row, first_column in product((0, 1), repeat=2):
            rows = [row[first_column:] for row in self.rows[first_row:]]
            width = get_modal_width(rows)
            if len(rows) < 3 or any(len(row) != width for row in rows):
                continue
            if width < 3 or not all(is_number(cell) for row in rows for cell in row[:SAMPLE_LINES]):
                continue
            # The sample has only the first rows of a large matrix.
            is_square = len(rows) == width or (len(rows) < width >= SAMPLE_LINES)
            diagonal = {row[index] for index, row in enumerate(rows[:width])}
            if is_square and len(diagonal) == 1 and (width > 4 or _ZERO.fullmatch(min(diagonal))):
                return True
            # Unlike a table of edges, a sparse matrix has zeros in most cells of its first columns.
            zero_count = sum(bool(_ZERO.fullmatch(cell)) for row in rows for cell in row[:3])
            if width > 4 and zero_count > 2 * len(rows):
                return True
        return False

    def is_well_formed(self) -> bool:
        """Return whether every row is two ids containing no separator, followed by numbers."""
        separator_pattern = "[\t;,| ]|::" if get_column(self.rows, 2) else "[\t;,|]|::"
        has_separator = any(
            len(row) < 2 or re.search(separator_pattern, row[0] + row[1]) for row in self.rows
        )
        return not has_separator and all(is_number(cell) for row in self.rows for cell in row[2:])


def detect_table(
    lines: list[Line],
    name: str,
    is_known_header: HeaderPredicate,
    separator: str | None = None,
    header: int | None = None,
    min_fraction: float = 0.5,
) -> Table:
    """Return the best candidate table. `separator` and `header` override detection.

    A separator is preferred if it splits at least `min_fraction` of the rows.
    """
    suggested = {line: line.detect_separator() for line in lines}

    def score_mismatches(table: Table) -> tuple[bool, int, int]:
        if table.has_known_names and not table.titles and table.separator != " ":
            return False, 0, -1  # best score: only a space splits a title into column names
        # A title line is free text, so it may contain lower-priority separators.
        higher_priority = _SEPARATORS[: _SEPARATORS.index(table.separator)]
        count = sum(suggested[line] in higher_priority for line in table.titles)
        for line, row in zip(table.lines, table.rows, strict=True):
            matches_header = table.has_known_names and len(row) == len(table.names)
            count += suggested[line] != table.separator and not matches_header
        unsplit_count = sum(len(row) < 2 for row in table.rows)
        return unsplit_count > (1 - min_fraction) * len(table.rows), count, unsplit_count

    text = "\n".join(line.text for line in lines)
    candidates = [candidate for candidate in _SEPARATORS if candidate in text] or [" "]
    separators = [separator] if separator else candidates
    tables = [Table(lines, candidate, is_known_header, header) for candidate in separators]
    best, *others = tables if separator else sorted(tables, key=score_mismatches)
    if best.header and best.misplaced_row_number:
        raise UsageError(
            f"{name} line {best.header.number} looks like a header, but line "
            f"{best.misplaced_row_number} above it looks like a row. "
            "Delete the lines above the header, or use "
            f"--set input.header={best.header.number}, or 0 if there is no header."
        )
    alternative = next((table for table in others if table.rows and table.is_well_formed()), None)
    if alternative and not best.header and "\t" not in (best.separator, alternative.separator):
        choices = f"{best.separator!r} or {alternative.separator!r}"
        raise UsageError(f"{name}: ambiguous separator, {choices}: set input.separator")
    return best


def _is_header(cells: Cells, is_named: bool, above: list[Cells], below: list[Cells]) -> bool:
    """Return whether `cells` is a header, by comparison with the rows `above` and `below` it.
    `is_named` is true if `cells` contains known column names."""
    if not above and not cells[0] and len(set(get_column(below, 0))) == len(below) > 0:
        return True  # pandas leaves its index unnamed, and may number the other columns
    ids = {cell for row in below for cell in row[:2]}
    has_no_ids, numeric = ids.isdisjoint(cells[:2]), any(map(is_number, cells))
    if is_named and {"from", "to"}.isdisjoint(map(str.lower, cells)):
        return has_no_ids or not (numeric or above)
    has_type_mismatch, name_count = False, 0
    for index, cell in enumerate([] if numeric else cells[:50]):
        values = get_column(below, index)
        numeric_count = sum(bool(is_number(value) or DATE.match(value)) for value in values)
        is_text = bool(cell) and not DATE.match(cell)
        has_type_mismatch |= is_text and numeric_count > 0.9 * len(values)
        is_code = bool(_CODE.search(cell))
        mismatch_count = sum(bool(_CODE.search(value)) != is_code for value in values)
        if index < 2 and mismatch_count > max(0.9 * len(values), 4):
            name_count += 1
        elif is_column_name(cell) and cell not in values and (values or not cell[-1].isdigit()):
            name_count += 2 * sum(map(is_column_name, values)) < max(len(values), 1)
    if not is_named:
        return has_no_ids + has_type_mismatch + (name_count >= 2) >= 2
    # "from" and "to" can be vertex ids in a word graph, so they require additional evidence.
    has_only_titles_above = not numeric and len(above) < 3 and all(map(ids.isdisjoint, above))
    return has_type_mismatch or (has_no_ids and has_only_titles_above)
