"""Reads label files, in which each line contains a vertex id and its labels."""

import re
from itertools import chain
from pathlib import Path
from unicodedata import normalize

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.files.blocks import check_is_text, decode_input, open_input, read_blocks
from ripplewalk.stream.files.cells import Dialect, split_rows
from ripplewalk.stream.files.sniffer import Line, detect_table, sample_lines
from ripplewalk.stream.tables.columns import normalize_column_name

_ID = "(vertex|node)(id|name)?|id"
_OTHER_ID = "name|(user|item|paper|page)(id|name)?"
_LABEL = "(label|tag|genre|group|cluster|target|(modularity)?classe?)s?|(communit|categor)(y|ies)"


def read_labels(path: str | Path) -> dict[str, list[str]]:
    """Return the labels of each vertex in file order. Raise UsageError on a malformed line."""
    with open_input(str(path)) as opened:
        data = b"".join(block.data for block in read_blocks(decode_input(opened)))
    check_is_text(name := opened.name, data[:4096])
    start, dialect, columns = _find_dialect(sample_lines(data[: 1 << 20]), name)
    labels: dict[str, dict[str, None]] = {}
    lines = data.splitlines(keepends=True)[start:]
    for row in split_rows(lines, dialect, final=True):
        cells = [row.cells[index] for index in columns] if columns and row.cells else row.cells
        if error_message := row.error_message or (not cells[0] and "the vertex is empty"):
            text = format_value(lines[row.start].decode().rstrip())
            raise UsageError(f"{name} line {start + row.start + 1}, {text}: {error_message}")
        for label in filter(None, map(str.strip, normalize("NFC", ",".join(cells[1:])).split(","))):
            labels.setdefault(cells[0], {})[label] = None
    if not labels:
        raise UsageError(f"{name} contains no labels")
    spellings: dict[str, str] = {}  # detects variant spellings, which would split a class
    for label in dict.fromkeys(chain.from_iterable(labels.values())):
        other = spellings.setdefault(normalize("NFKC", label).casefold().rstrip("."), label)
        if other != label:
            raise UsageError(
                f"{name} has the labels {format_value(other)} and {format_value(label)}. Use one "
                "spelling if they are the same class, or more distinct names if they are different "
                "classes."
            )
    return {vertex: list(vertex_labels) for vertex, vertex_labels in labels.items()}


def _find_dialect(lines: list[Line], name: str) -> tuple[int, Dialect, list[int] | None]:
    """Return the line count before the first row, the dialect, and any named id/label columns."""
    table = detect_table(
        lines, name, lambda cells: all(_find_candidate_columns(cells)), min_fraction=0.9
    )
    if not table.header:
        return 0, Dialect(table.separator), None
    names = [""] * table.has_row_names() + table.names
    ids, labels = _find_candidate_columns(names)
    if not ids or not labels:
        raise UsageError(
            f"{name} line {table.header.number} looks like a header or a title, "
            f"{format_value(table.header.text)}. Name the columns id and label, or delete the line."
        )
    if len(ids) > 1 or len(labels) > 1:
        column_names = " and ".join(
            format_value(names[index]) for index in (ids if len(ids) > 1 else labels)[:2]
        )
        raise UsageError(f"{name} has both {column_names}: keep one, or rename the other")
    if labels == [1] and len(names) == 2:  # extra cells in a row are additional labels
        return table.start, Dialect(table.separator, header=names), None
    dialect = Dialect(table.separator, max(ids + labels) + 1, len(names), names)
    return table.start, dialect, ids + labels


def _find_candidate_columns(cells: list[str]) -> tuple[list[int], list[int]]:
    names, patterns = list(map(normalize_column_name, cells)), (_ID, _OTHER_ID, _LABEL)
    indexes = [
        [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]
        for pattern in patterns
    ]
    return indexes[0] or indexes[1], indexes[2]
