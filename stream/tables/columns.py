"""Finds the column of each of the mapping's fields: by name, by --columns or by position."""

import re
from itertools import combinations, groupby, pairwise
from statistics import median, mode

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.settings import ROLES, InputSettings, RecordMapping
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables.values import is_number, is_time_column

Cells = list[str]
Columns = dict[str, int]  # column index by field name
# Column name aliases for each role, matched after normalization.
_ENDPOINT_SUFFIX = r"(node|vertex)?(id|name)?"
_ALIASES = re.compile(
    rf"(?P<src>(src|source|from){_ENDPOINT_SUFFIX}|startid)|(?P<weight>(edge)?weights?)|(?P<op>op)|"
    rf"(?P<dst>(dst|dest|destination|target|tgt|to){_ENDPOINT_SUFFIX}|endid)|"
    r"(?P<time>(event|unix)?(time|timestamp)|ts|date|datetime)"
)
_COLUMN_WORD = re.compile(
    r"(?i)((?P<vertex>src|dst|source|target|from|to|start|end|head|tail|node|vertex|user|item|gene|"
    r"product|buyer|follow(er|ee|ed)|sender|receiver|recipient|person|friend|parent|child|account|"
    r"author|actor|movie|subject|object|origin|destination|name|u?id|protein|customer)|col(umn)?|"
    r"(?P<value>relation|predicate|weight|count|rating|amount|value|time|timestamp|date|year|type|"
    r"labels?|class))(id|name|a|b)?|[vx]\d"
)
_WEIGHT_NAME = re.compile(r".*(rating|score|count|amount|weight|strength|quantity)s?|value")
_FRACTION, _ZERO_PADDED = re.compile(r"-?\d*\.\d*[1-9]0*"), re.compile(r"0\d+")
_PLAIN_NUMBER, _INTEGER = re.compile(r"[0-9]+(\.[0-9]+)?"), re.compile("[0-9]{1,18}")


def normalize_column_name(name: str) -> str:
    """Lowercase `name`, and strip punctuation and Neo4j annotations (:START_ID(A), weight:int)."""
    name = re.sub(r".*:(start|end)[_ ]?id.*", r"\1id", name[:200].lower())
    return re.sub(r"[\W_]", "", name.partition(":")[0])


def get_column_role(name: str) -> str | None:
    return alias.lastgroup if (alias := _ALIASES.fullmatch(normalize_column_name(name))) else None


def is_column_name(cell: str) -> bool:
    """Return whether `cell` resembles a typical column name, such as buyerId or V1."""
    return cell in ("u", "v") or (any(words := _match_column_words(cell)) and len(words) <= 3)


def _match_column_words(name: str) -> list[re.Match[str] | None]:
    return [*map(_COLUMN_WORD.fullmatch, re.findall(r"[vxVX]\d$|[A-Z]?[a-z]+|[A-Z]+", name[:100]))]


def get_column(rows: list[Cells], index: int) -> Cells:
    """Return the non-empty cells of column `index`."""
    return [row[index] for row in rows if len(row) > index and row[index]]


def get_modal_width(rows: list[Cells]) -> int:
    return mode([len(row) for row in rows if len(row) > 1] or [2])


def has_index_column(rows: list[Cells]) -> bool:
    """Return whether column 0 is a row index (R, pandas), not the vertices of a path graph."""
    first = get_column(rows, 0)
    counts = any(first == [str(start + n) for n in range(len(rows))] for start in (0, 1))
    return counts and first[1:] != get_column(rows, 1)[:-1]


def has_endpoint_columns(names: Cells, mapping: RecordMapping) -> bool:
    """Return whether `names` includes src and dst columns, by mapped field name or by alias."""
    candidates = match_columns(names[:200], mapping)
    has_aliases = {"src", "dst"} <= set(map(get_column_role, names[:200]))
    return has_aliases or any(
        candidates[rule.src] and candidates[rule.dst] for rule in mapping.get_rules()
    )


def match_columns(names: list[str], mapping: RecordMapping) -> dict[str, list[int]]:
    """Return each field's candidate column indexes. Default field names also match aliases."""
    lowered = [name.strip("#% ").lower() for name in names]
    roles = list(map(get_column_role, names))
    return {
        field: [index for index, name in enumerate(names) if name == field]
        or [index for index, name in enumerate(lowered) if name == field.lstrip("#").lower()]
        or [index for index, role in enumerate(roles) if role == field]
        for field in mapping.get_fields()
    }


def find_columns(names: list[str], mapping: RecordMapping, location: str) -> Columns:
    """Return each field's column index. Only fields named weight, time or op are optional."""
    columns = match_columns(names, mapping)
    for field, indexes in columns.items():
        role = next(r for rule in mapping.get_rules() for r in ROLES if getattr(rule, r) == field)
        if len(indexes) > 1:
            candidate_names = " and ".join(format_value(names[index]) for index in indexes[:2])
            raise UsageError(
                f"{location}: both {candidate_names} could be {role}. Choose with --columns."
            )
        if not indexes and field not in ("weight", "time", "op"):
            raise UsageError(
                f"{location}: no column is named {field!r} among "
                f"{', '.join(map(format_value, names[:20]))}. "
                f"Use --set input.{role}=NAME, or name the columns with --columns."
            )
    return {field: indexes[0] for field, indexes in columns.items() if indexes}


def parse_columns_option(text: str, mapping: RecordMapping, width: int, location: str) -> Columns:
    """Parse the --columns value `text`: roles or mapped field names, in column order."""
    fields = {field.lower(): field for field in mapping.get_fields()}
    columns: Columns = {}
    for index, name in enumerate(map(str.strip, text.split(","))):
        field = fields.get(name.lower()) or getattr(
            mapping.get_rules()[0], get_column_role(name) or "", None
        )
        if field in columns:
            raise UsageError(f"--columns names {field} twice")
        if field:
            columns[field] = index
        elif name.lower() not in ("-", "_", "", "skip", "ignore"):
            raise UsageError(f"--columns: {name!r} is not one of {', '.join(fields.values())} or -")
    endpoint_fields = {field for rule in mapping.get_rules() for field in (rule.src, rule.dst)}
    if missing := endpoint_fields - columns.keys():
        raise UsageError(f"--columns does not name {min(missing)}")
    if max(columns.values()) >= width:
        raise UsageError(
            f"--columns names {text.count(',') + 1} columns, and {location} has {width}"
        )
    return columns


def infer_endpoint_columns(names: Cells, rows: list[Cells]) -> tuple[int, int]:
    """Return the indexes of the two most id-like columns. Ties resolve to the leftmost pair."""
    column_count = min(max(len(names) or get_modal_width(rows), 2), 20)
    values = [get_column(rows, index) for index in range(column_count)]
    numeric, distinct = [all(map(is_number, items)) for items in values], list(map(set, values))
    # Ids can also have ten digits or a decimal point. In the first two columns, numeric timestamps
    # are therefore excluded only if sorted, and fractions are not excluded.
    is_excluded = [
        is_time_column(items) and (items == sorted(items) or not is_number(items[0]))
        for items in values
    ]
    is_excluded[2:] = [
        is_time_column(items) or any(map(_FRACTION.fullmatch, items)) for items in values[2:]
    ]
    is_excluded[0] |= len(rows) > 2 and has_index_column(rows)
    category_index = _find_category_column(*values[:3]) if values[2:] and not names else None

    def score_pair(pair: tuple[int, int]) -> int:
        (a, b), titles = pair, [names[index] for index in pair if index < len(names)]
        # Small numbers such as ratings can equal ids coincidentally. Zero-padded numbers are ids.
        overlap_threshold = max(10, len(distinct[b]) / 2) if numeric[b] and rows[10:] else 2
        is_padded = all(any(map(_ZERO_PADDED.fullmatch, values[index])) for index in pair)
        has_shared_ids = is_padded or len(distinct[a] & distinct[b]) > overlap_threshold
        is_default_layout = pair == (0, 1) and not names and len(values) in (3, 4) and numeric[2]
        words = [[*filter(None, _match_column_words(title))] for title in titles]
        name_score = sum(
            any(word["vertex"] for word in items) - any(word["value"] for word in items)
            for items in words
        )
        # The names differ only in the last character, as in "Gene A" and "Gene B".
        has_paired_names = len(titles) == 2 and titles[0][:-1] == titles[1][:-1] != ""
        id_score = -1 if is_excluded[a] or is_excluded[b] else has_shared_ids
        return 2 * (is_default_layout + id_score) + name_score + has_paired_names

    indexes = (index for index in range(column_count) if index != category_index)
    return max(combinations(indexes, 2), key=score_pair)


def _find_category_column(first: Cells, second: Cells, third: Cells) -> int | None:
    """Return 0 for rows of (event type, id, id), 1 for (id, relation, id), and otherwise None."""
    columns = first, second, third
    counts = [len(set(cells)) for cells in columns]
    numeric = [all(map(is_number, cells)) for cells in columns]
    is_measurement = is_time_column(third) or not all(map(_INTEGER.fullmatch, third))
    if numeric[1] and numeric[2] and (is_measurement or _is_increasing(third)):
        return None
    # A sorted id column also has few distinct values in the sample, but each in one run.
    is_grouped = [len(list(groupby(cells))) == len(set(cells)) for cells in columns]
    if all(map(_INTEGER.fullmatch, first + second + third)) and counts[2] > max(counts[1], 7):
        first_max, second_max, third_max = (max(map(int, cells)) for cells in columns)
        # Triples sorted by head repeat (head, relation). Weighted edges rarely repeat (src, dst).
        has_repeats = len(set(zip(first, second, strict=False))) < 0.8 * len(first)
        if is_grouped[:2] == [True, False] and has_repeats and 3 * counts[1] <= counts[2]:
            return 1
        is_small = 3 * counts[1] <= min(counts[::2]) or 3 * second_max < min(first_max, third_max)
        is_relation = is_small and counts[0] > max(counts[1], 7)
        has_similar_range = 0.9 < first_max / third_max < 1.1
        return 1 if is_relation and (has_similar_range or not is_grouped[1]) else None
    if numeric[2] != numeric[1] == numeric[0] or set(first) & set(second):
        return None
    has_digits = [all(re.search("[0-9]", cell) for cell in cells) for cells in columns]
    is_rare = 3 * counts[0] <= min(counts[1:]) and not (is_grouped[0] or has_digits[0])
    if is_rare or (has_digits == [False, True, True] and not (numeric[1] or numeric[2])):
        return 0
    return 1 if not numeric[1] and numeric[0] == numeric[2] and counts[1] < counts[2] else None


def suggest_columns_option(
    names: Cells, rows: list[Cells], ends: tuple[int, int] | None = None
) -> str:
    """Return the most likely --columns value. With `names` and `ends`, only aliases get a role."""
    src, dst = ends or infer_endpoint_columns(names, rows)
    width = max(len(names) or get_modal_width(rows), dst + 1)
    roles = dict(enumerate(map(get_column_role, names)))
    for index in range(0 if names and ends else width):
        cells, name = get_column(rows, index), normalize_column_name("".join(names[index:][:1]))
        # A weight is positive, so a column of integers from 0 is a relation id or a label.
        is_weight = (
            _WEIGHT_NAME.fullmatch(name)
            if names
            else index == dst + 1 and width <= 4 and "0" not in cells
        )
        if is_time_column(cells) and not name.endswith("id"):
            roles[width + index] = "time"
        elif is_weight and all(map(is_number, cells)):
            roles[width + index] = "weight"
    # For each role, the first alias takes precedence over the first inferred column.
    indexes = {
        role: key % width for key, role in reversed(roles.items()) if key % width not in (src, dst)
    }
    selected = {index: role for role, index in (indexes | {"src": src, "dst": dst}).items() if role}
    return ",".join(selected.get(index, "-") for index in range(width))


def assign_columns_by_position(
    rows: list[Cells], settings: InputSettings, location: str, suggestion: str
) -> Columns:
    """Assign src, dst, weight and time by position. Raise UsageError if the values conflict."""
    (rule, *other_rules), width = settings.get_rules(), get_modal_width(rows)
    third_column = get_column(rows, 2) if rule.weight and width > 2 else []
    # In an adjacency list, row widths vary, first cells are distinct, and all cells are vertex ids.
    vertices = {cell for row in rows for cell in row[:2]}
    extra_cells = [cell for row in rows for cell in row[2:]]
    has_unique_sources = len(set(get_column(rows, 0))) == len(rows)
    is_ragged = has_unique_sources and len({max(len(row), 2) for row in rows}) > 2
    has_only_ids = sum(cell in vertices for cell in extra_cells) >= 0.7 * len(extra_cells)
    is_wide = 2 * len(get_column(rows, 4)) > len(rows)
    if settings.adjacency is None and is_ragged and (has_only_ids or is_wide):
        raise UsageError(
            f"{location} looks like the start of an adjacency list. Name the file *.adjlist, or "
            "use --set input.adjacency=true, or false if its lines are src dst weight time."
        )
    if other_rules or width > 4:
        reason = f"there are {width} columns and no header that names them"
    elif is_time_column(third_column) or (
        third_column[2:] and not any(map(is_number, third_column))
    ):
        example = format_value(third_column[0])
        reason = f"the third column has values such as {example}, which are not weights"
    elif third_column and infer_endpoint_columns([], [row[:3] for row in rows]) != (0, 1):
        reason = "an id column appears to contain row names, times, event types or relations"
    elif third_column and _has_leading_key_column(rows):
        reason = "column 1 increases like row numbers or times, and columns 2 and 3 look like ids"
        suggestion = suggest_columns_option([], rows, (1, 2))
    elif width == 3 and _is_increasing(third_column):
        reason = "the third column is non-decreasing, so it may contain times instead of weights"
        suggestion = "src,dst,time for times, or --columns src,dst,weight for weights"
    else:
        fields = rule.src, rule.dst, rule.weight, rule.time
        return {field: index for index, field in enumerate(fields) if field}
    raise UsageError(
        f"{location}: {reason}. Name the columns in order, as in --columns {suggestion}. "
        "If this line is a header, also set input.header to its number."
    )


def _is_increasing(cells: Cells) -> bool:
    """Return whether `cells` is non-decreasing, with enough distinct values to be significant.

    A median increment of 1 is excluded, because sorted ids and ranks also have it.
    """
    if not all(map(_PLAIN_NUMBER.fullmatch, cells)):
        return False
    differences = [float(later) - float(earlier) for earlier, later in pairwise(cells)]
    increments = [step for step in differences if step]
    is_significant = len(differences) >= 7 and len(increments) >= 5
    return is_significant and min(increments) > 0 and median(increments) != 1


def _has_leading_key_column(rows: list[Cells]) -> bool:
    """Return whether column 0 holds row numbers or timestamps, and column 2 is distributed like
    the ids in column 1 rather than like weights."""
    first, second, third = (get_column(rows, index) for index in range(3))
    if len(rows) < 3 or not all(re.fullmatch("[0-9]{1,40}", cell) for cell in second + third):
        return False
    # A tree's first column may also be sorted, but its second column then repeats those ids.
    if 2 * sum(cell in first for cell in second) > len(second):
        return False
    is_varied = len(set(third)) > max(2, len(set(second)) / 4)
    third_median, second_median = median(map(int, third)), median(map(int, second))
    if has_index_column(rows):
        return is_varied and third_median > min(second_median / 4, 100) and third_median > 10
    has_overlap = len(set(second) & set(third)) >= len(set(third)) / 4
    has_similar_range = second_median / 4 < third_median < second_median * 4
    return _is_increasing(first) and is_varied and has_overlap and has_similar_range
