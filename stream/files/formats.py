"""Detects an edge file's format from its first lines. Errors name the setting to specify."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.files.blocks import InputFile, check_is_text, reread_blocks
from ripplewalk.stream.files.cells import ATTRIBUTES, COMMENT_PREFIXES, Dialect, split_rows
from ripplewalk.stream.files.fast_path import split_simple_lines
from ripplewalk.stream.files.first_row import describe_first_row
from ripplewalk.stream.files.sniffer import Line, Table, detect_table, sample_lines
from ripplewalk.stream.files.unsupported_formats import reject_unsupported_formats
from ripplewalk.stream.tables import columns
from ripplewalk.stream.tables.edge_attributes import check_edge_attributes, parse_attributes
from ripplewalk.stream.tables.json_lines import JsonLayout, detect_json_layout
from ripplewalk.stream.tables.usage import (
    ColumnUsage,
    check_declared_id_spaces,
    complete_suggestion,
    get_cells,
)
from ripplewalk.stream.tables.values import Converters, find_converters, is_number

_FORMAT_TITLES = {"networkx": "a networkx edge list", "adjacency": "an adjacency list"}
_MATRIX = re.compile(rb"(?i)\W*%MatrixMarket\s+matrix\s+coordinate\s+\w+\s+(general|sym)")
_KONECT = re.compile(rb"\W*% *(sym|asym|bip)\b")
_NUMBERED_PAIR = re.compile(r",?(\w\w+)1,\1[2]\b(?!,\1[3])")  # a header such as node_1,node_2
# Matches a bracketed value that was split across cells. The input has one cell per line.
_SPLIT_BRACKETS = re.compile(r"[(\[][^)\]\n]+\n(.*\n)*?[^(\[\n]+[)\]]")
_DENSE_MATRIX_MESSAGE = (
    "looks like a dense matrix. Convert its values to one edge per line with "
    "`networkx.write_weighted_edgelist(networkx.from_numpy_array(matrix), path)`. from_numpy_array "
    "takes the labels as nodelist, and needs create_using=networkx.DiGraph for an asymmetric "
    "matrix. Read the result with --columns src,dst,weight. If this file is already an edge list, "
    "name its columns with --columns."
)


class FileFormat(NamedTuple):
    format_name: str  # json, table, networkx or adjacency
    lines: list[Line]  # the file's first rows, which identify the file after an edit
    start: int = 0  # number of lines before the first row
    dialect: Dialect = Dialect(" ")
    columns: dict[str, int] = {}  # noqa: RUF012
    converters: Converters = {}  # noqa: RUF012
    symmetric: bool = False  # each row represents an edge in both directions
    declared_row_count: int = 0  # row count declared by a Matrix Market size line
    description: str = ""  # the format, and the columns that are used and unused
    json_layout: JsonLayout | None = None


def detect_format(
    opened: InputFile, settings: InputSettings, columns_option: str | None, head: bytes, final: bool
) -> FileFormat | None:
    """Detect the format of `head`, or return None if it contains no row.

    `columns_option` is the --columns value. `final` is true if no lines follow `head`.
    """
    name, rule = opened.name, settings.get_rules()[0]
    check_is_text(name, head)
    matrix, konect = _MATRIX.match(head), _KONECT.match(head)
    lines = sample_lines(head, bool(matrix or konect) or settings.comments, settings.header or 0)
    while (
        lines
        and settings.comments is None
        and not settings.header
        and _is_leading_comment(lines[0])
    ):
        del lines[0]
    if not lines:
        return None
    format_name = _detect_format_name(lines, name, settings)
    start, declared_row_count = lines[0].number - 1, 0
    if (columns_option and format_name != "table") or (
        format_name == "adjacency" and len(settings.get_rules()) > 1
    ):
        raise UsageError(f"{name} is in the {format_name} format, which has no columns to name")
    if format_name == "json":
        read_all = partial(reread_blocks, opened) if opened.is_regular else None
        layout = detect_json_layout((line.text for line in lines), settings, name, read_all)
        return FileFormat(format_name, lines, description=layout.description, json_layout=layout)
    is_bipartite = bool(konect and konect[1] == b"bip")
    if matrix:
        if not (sizes := re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\d{1,18})\s*", lines[0].text)):
            raise UsageError(f"{name} line {lines[0].number}: expected three sizes")
        start, declared_row_count = lines.pop(0).number, int(sizes[3])
        is_bipartite = sizes[1] != sizes[2]
    attribute_usage = None
    if format_name == "networkx":
        attributes = parse_attributes(line.text for line in lines)
        attribute_usage = check_edge_attributes(name, attributes, settings)
        lines = [Line(item.number, item.text.partition("{")[0]) for item in lines]
    header = 0 if matrix else settings.header if format_name == "table" else settings.header or 0
    is_known_header = partial(columns.has_endpoint_columns, mapping=settings)
    should_detect = header is None and not konect
    if should_detect:
        reject_unsupported_formats(name, head, final)
    table = detect_table(lines, name, is_known_header, settings.separator, header)
    if should_detect and format_name == "table" and not columns_option and table.is_dense_matrix():
        raise UsageError(f"{name} {_DENSE_MATRIX_MESSAGE}")
    has_columns = (
        table.header or format_name == "adjacency" or any(len(row) > 1 for row in table.rows)
    )
    if not table.rows or (not has_columns and not final and len(lines) < 50):
        return None
    if not has_columns or (should_detect and lines[0].text.lower() in ("src", "source")):
        raise UsageError(
            f"{name} line {lines[0].number} has one column, {format_value(lines[0].text)}, and an "
            "edge needs two. If the file uses another separator, set input.separator."
        )
    if format_name == "adjacency":
        usage = ColumnUsage(["", ""], {rule.src: 0, rule.dst: 1}, settings)
        dialect = _detect_adjacency_dialect(table, name, settings)
    else:
        usage, dialect = _find_columns(table, head, opened, settings, columns_option, should_detect)
    indexes = usage.indexes
    for line, row in zip(table.lines, table.rows, strict=True):
        tails = ("\n".join(row[indexes[field] :][:20]) for field in (rule.src, rule.dst))
        if settings.header != 0 and any(map(_SPLIT_BRACKETS.match, tails)):
            raise UsageError(
                f"{name} line {line.number} has text in brackets that would be split across cells, "
                f"{format_value(line.text)}. Quote ids that contain brackets, and remove brackets "
                "that enclose a row. If the brackets belong to different ids, use "
                "--set input.header=0."
            )
    samples = {key: columns.get_column(table.rows, index) for key, index in indexes.items()}
    check_declared_id_spaces(name, table.names, samples, rule, is_bipartite)
    start = table.start or start
    usage.check_columns(
        name, partial(get_cells, table.rows), partial(_read_column, opened, dialect, start)
    )
    converters = find_converters(samples, settings, name, chain([head], reread_blocks(opened)))
    symmetric = any(item and item[1].lower() == b"sym" for item in (matrix, konect))
    title = _FORMAT_TITLES.get(format_name, f"a table with {'a' if table.header else 'no'} header")
    description = f"{title}: {(attribute_usage or usage).describe_columns()}"
    return FileFormat(
        format_name,
        table.lines,
        start,
        dialect,
        indexes,
        converters,
        symmetric,
        declared_row_count,
        description,
    )


def _read_column(opened: InputFile, dialect: Dialect, start: int, index: int) -> Iterator[pa.Array]:
    """Yield the chunks of column `index` after line `start`. Yields nothing for a pipe."""
    for data in filter(None, reread_blocks(opened)):
        data, start = b"".join(data.splitlines(keepends=True)[start:]) if start else data, 0
        if (result := split_simple_lines(data, dialect, {index})) and index in result[0]:
            yield result[0][index]
        if not result or result[2]:
            lines = data.splitlines(keepends=True)
            rows = split_rows([lines[row] for row in result[2]] if result else lines, dialect, True)
            yield pa.array(get_cells([row.cells for row in rows], index), pa.string())


def _is_leading_comment(line: Line) -> bool:
    """Return whether a leading line starts with # or % and cannot be an edge from a hashtag id."""
    cells = line.get_cells(line.detect_separator() or " ")
    is_edge = len(cells) == 2 and not all(map(columns.is_column_name, cells))
    return (
        line.text.startswith(COMMENT_PREFIXES)
        and not is_edge
        and not any(map(is_number, cells[2:3]))
    )


def _detect_format_name(lines: list[Line], name: str, settings: InputSettings) -> str:
    suffix = name.lower().removesuffix(".gz").removesuffix(".zst").rpartition(".")[2]
    object_count = sum(bool(re.match(r'\s*(\[\s*)?\{\s*"', line.text)) for line in lines)
    if 2 * object_count >= len(lines) or (object_count and suffix in ("jsonl", "ndjson", "json")):
        return "json"
    if settings.adjacency or (settings.adjacency is None and suffix in ("adjlist", "adj")):
        return "adjacency"
    brace_terminated = (line.text.encode() for line in lines if line.text.rstrip().endswith("}"))
    attribute_count = sum(bool(ATTRIBUTES.search(text)) for text in brace_terminated)
    return "networkx" if 2 * attribute_count >= len(lines) else "table"


def _detect_adjacency_dialect(table: Table, name: str, settings: InputSettings) -> Dialect:
    vertices = columns.get_column(table.rows, 0)
    if vertices and all(vertex.endswith(":") for vertex in vertices):
        raise UsageError(f"{name}: remove the colon after each line's first vertex")
    # The first vertex may be followed by a tab while its neighbours are separated by spaces.
    may_use_spaces = table.separator == "\t" and " " not in "".join(vertices)
    separator = " " if may_use_spaces and not columns.get_column(table.rows, 2) else table.separator
    return Dialect(settings.separator or separator, 1, comments=settings.comments is not False)


def _find_columns(
    table: Table,
    head: bytes,
    opened: InputFile,
    settings: InputSettings,
    columns_option: str | None,
    should_detect: bool,
) -> tuple[ColumnUsage, Dialect]:
    """Return each field's column index, and a dialect that accepts rows with those columns."""
    rows, rule, width = table.rows, settings.get_rules()[0], columns.get_modal_width(table.rows)
    name, first_line, text = opened.name, table.header or table.lines[0], head.splitlines()
    names = [""] * table.has_row_names() + table.names if table.header else []
    # A numeric header could equal a valid edge, so repeats of it are not skipped.
    header = None if all(map(is_number, table.names)) else table.names
    dialect = Dialect(table.separator, 2, 4, header, settings.comments)
    line_count = len(text) - first_line.number - text[first_line.number :].count(b"")
    read_all = partial(reread_blocks, opened) if opened.is_regular else lambda: [head]
    non_edge_type = (
        should_detect and not table.header and describe_first_row(table, line_count, name, read_all)
    )
    hints = names if header else rows[0] if non_edge_type and not is_number(rows[0][0]) else []
    if (
        not table.header and not non_edge_type
    ):  # try a commented header: SNAP's "# FromNodeId ToNodeId"
        comment = b"".join(
            [raw_line for raw_line in text[: first_line.number - 1] if raw_line.strip()][-1:]
        )
        line = Line(0, comment.decode("utf-8-sig", "replace").lstrip("#% \t"))
        hints = (
            cells if len(cells := line.get_cells(line.detect_separator() or " ")) == width else []
        )
        candidates = columns.match_columns(hints, settings)
        names = hints if len(candidates[rule.src]) == len(candidates[rule.dst]) == 1 else []
    explicit_option = columns_option
    if not table.has_known_names and _NUMBERED_PAIR.match(
        ",".join(map(columns.normalize_column_name, table.names))
    ):
        src_index = int(not columns.normalize_column_name(names[0]))
        columns_option = columns_option or columns.suggest_columns_option(
            names, rows, (src_index, src_index + 1)
        )
    suggestion = columns_option or columns.suggest_columns_option(
        hints, rows[1:] if non_edge_type else rows
    )
    if non_edge_type or (table.header and not table.has_known_names and not columns_option):
        suggestion = complete_suggestion(hints, rows, suggestion, settings)
        raise UsageError(
            f"{name} line {first_line.number} looks like {non_edge_type or 'a header'}, "
            f"{format_value(first_line.text)}, and no column is named {rule.src!r} or "
            f"{rule.dst!r}. Name them in order, as in --columns {suggestion} "
            f"--set input.header={first_line.number}. Ids of two types, such as users and items, "
            "need input.src_prefix and input.dst_prefix. If it is an edge, set input.header=0."
        )
    if columns_option:
        if len(names) > len(table.names) == columns_option.count(",") + 1:
            # --columns matches the header, which omits the row name column.
            columns_option = f"-,{columns_option}"
            explicit_option = explicit_option and columns_option
        indexes = columns.parse_columns_option(
            columns_option, settings, max(map(len, [names, *rows])), name
        )
        max_cells = max(len(names), width, columns_option.count(",") + 1)
    elif names:
        indexes, max_cells = columns.find_columns(names, settings, name), len(names)
    else:
        location = f"{name} line {first_line.number}"
        indexes = columns.assign_columns_by_position(rows, settings, location, suggestion)
        return ColumnUsage([""] * width, indexes, settings), dialect
    if header and width > len(names):
        maybe_row_names = width == len(names) + 1 and len(set(columns.get_column(rows, 0))) == len(
            rows
        )
        if not maybe_row_names and max(indexes.values()) < len(names) - 1:
            max_cells = MAX_RECORD_BYTES  # the last column is a variable-length list, as in JODIE
        elif not columns_option and sum(map(bool, rows)) > 1:  # a malformed line has no cells
            is_shifted = (
                columns.infer_endpoint_columns([""] * width, rows)[0] > 0
            )  # column 0 may be row names
            options = [f"{suggestion},-", f"-,{suggestion}"][:: -1 if is_shifted else 1]
            raise UsageError(
                f"{name}: the header has {len(names)} columns, and most rows have {width}. Use "
                f"--columns {options[0]}, or else --columns {options[1]}, where - skips a column."
            )
    # The op column is optional: manually written rows omit it for an add. An erase has no dst.
    ops = {rule.op for rule in settings.get_rules()}
    min_cells = max(index for key, index in indexes.items() if key not in ops) + 1
    names = names + [""] * (width - len(names))
    usage = ColumnUsage(names, indexes, settings, explicit_option, bool(columns_option))
    return usage, dialect._replace(min_cells=max(min_cells, 2), max_cells=max_cells)
