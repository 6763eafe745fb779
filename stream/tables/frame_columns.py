"""Finds the column of each of the mapping's fields in a frame."""

import re

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables import columns
from ripplewalk.stream.tables.frames import MAX_POSITIONAL_COLUMNS, Frame
from ripplewalk.stream.tables.usage import complete_suggestion

_NUMBERED_PAIR = re.compile(r"(\w\w+)1,\1[2]\b(?!,\1[3])")  # names such as node_1,node_2


def find_frame_columns(
    frame: Frame, mapping: InputSettings, columns_option: str | None, location: str
) -> columns.Columns:
    """Return each field's column index, from `columns_option`, the names, or the positions."""
    names, (rule, *other_rules) = frame.names, mapping.get_rules()
    if columns_option:
        return columns.parse_columns_option(columns_option, mapping, len(names), location)
    if columns.has_endpoint_columns(names, mapping):
        return columns.find_columns(names, mapping, location)
    if 0 < frame.positional_count <= MAX_POSITIONAL_COLUMNS and not other_rules:
        fields = (rule.src, rule.dst, rule.weight, rule.time)[: frame.positional_count]
        named_columns = {
            field: indexes[0]
            for field, indexes in columns.match_columns(names, mapping).items()
            if indexes
        }
        return {
            field: index
            for index, field in enumerate(fields)
            if field and index not in named_columns.values()
        } | named_columns
    if len(names) < 2 or (rule.src, rule.dst) != ("src", "dst"):
        return columns.find_columns(names, mapping, location)  # raises for the missing field
    is_numbered_pair = _NUMBERED_PAIR.match(",".join(map(columns.normalize_column_name, names)))
    suggestion = columns.suggest_columns_option(
        names, _get_sample_rows(frame), (0, 1) if is_numbered_pair else None
    )
    if is_numbered_pair:
        return columns.parse_columns_option(suggestion, mapping, len(names), location)
    suggestion = complete_suggestion(names, _get_sample_rows(frame), suggestion, mapping)
    raise UsageError(
        f"{location}: src and dst are not among the columns "
        f"{', '.join(map(format_value, names[:20]))}. Name the columns in order, as in --columns "
        f"{suggestion}, or use --set input.src=NAME --set input.dst=NAME. Ids of two types, such "
        "as users and items, need input.src_prefix and input.dst_prefix."
    )


def _get_sample_rows(frame: Frame) -> list[columns.Cells]:
    """Return the first rows as the cells of a CSV file."""
    cells = map(frame.get_sample, range(len(frame.names)))
    return [["" if cell is None else str(cell) for cell in row] for row in zip(*cells, strict=True)]
