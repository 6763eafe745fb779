"""Describes which columns of a table are used, and refuses a mapping that would misread its rows.

The checks depend only on column names and values, so every table format shares them.
"""

import logging
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.settings import ROLES, EdgeRule, InputSettings, normalize_op_value
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables.advice import format_assignment, format_list_assignment
from ripplewalk.stream.tables.columns import Columns, parse_columns_option

ColumnReader = Callable[[int], Iterable[pa.Array]]  # yields the chunks of the column at an index

_MAX_LISTED_NAMES = 20
_SAMPLE_ROWS = 200
# The name patterns match the output of `_normalize_name`.
_DELETE_FLAG = re.compile(r"((is|was|row|cdc|soft|fivetran|sdc) )*(deleted?|removed)( flag)?")
_DELETE_TIME = re.compile(r"(\w+ )*(deleted|removed) (at|on|date|time)")
_CHANGE_CODE = re.compile(r"((cdc|row|metadata) )?(op|operation|change)( type| code)?")
_ACTION = re.compile(r"(metadata )?(action|event)( type| name)?")
_SIGNED = re.compile(r"(?!z )(\w+ )*(rating|score|sign|vote|trust|sentiment|polarity)s?( value)?")
_USER = re.compile(r"(user|customer)s? ?(id|idx|index|key|no|number)?")
_ITEM = re.compile(r"(item|product|movie)s? ?(id|idx|index|key|no|number)?")
_REMOVAL = re.compile(r"(delete|remove|unfollow|unfriend|unlike|unlink|unsubscribe)(e?d)?")
_NEGATIVE_NUMBER = r"^\s*-[0.,]*[1-9][\d.,]*([eE][+-]?\d+)?\s*$"
_FLAG_VALUES = (("false", "true"), ("0", "1"), ("f", "t"), ("no", "yes"), ("n", "y"))


class _Conflict(NamedTuple):
    message: str
    options: list[str]  # the --set options that resolve the conflict, apart from `role`
    column: int | None = None  # the index of the unused column, if one causes the conflict
    role: str | None = None  # the role that should read the unused column


@dataclass(frozen=True, slots=True)
class ColumnUsage:
    """A table's columns, and the mapping fields that read them."""

    names: Sequence[str]  # "" for a column that has no name
    indexes: Columns
    settings: InputSettings
    columns_option: str | None = None  # the --columns value
    is_positional: bool = False  # whether `indexes` ignores the mapping's names without --columns
    supports_op: bool = True  # whether the format can read a column as the op

    def describe_columns(self) -> str:
        """Return a summary such as "src='from', dst='to'; unused: 'note'"."""
        roles = {
            getattr(rule, role): role for role in ROLES for rule in self.settings.get_rules()[::-1]
        }
        used = (
            f"{roles[field]}={self._format_column(index)}"
            for field, index in self.indexes.items()
            if index < len(self.names)
        )
        unused = [*map(self._format_column, self._get_unused_indexes())]
        return f"{', '.join(used) or 'no known column'}; unused: {join_names(unused) or 'none'}"

    def check_columns(
        self,
        location: str,
        get_sample: Callable[[int], Sequence[Any]],
        read_column: ColumnReader = lambda index: (),
    ) -> None:
        """Raise UsageError if an unused column reverses rows, or if two id spaces overlap.

        `get_sample` returns the first values of the column at an index. `read_column` yields all
        of them. It is called only if the column's name is suspect and the sample is inconclusive.
        """
        if not (conflicts := self._find_conflicts(_ColumnValues(get_sample, read_column))):
            return
        sentences = [conflict.message for conflict in conflicts]
        if options := self._format_options(conflicts):
            sentences.append(f"Use {options}.")
        if names := [self.names[item.column] for item in conflicts if item.column is not None]:
            unused = format_list_assignment("unused", [*self.settings.unused, *names])
            sentences.append(f"To ignore {' and '.join(map(repr, names))} instead, use {unused}.")
        if any("input.src_prefix" in option for option in conflicts[-1].options):
            sentences.append("If they are one vertex, use --set input.src_prefix=''.")
        raise UsageError(f"{location}: {' '.join(sentences)}")

    def _find_conflicts(self, values: _ColumnValues) -> list[_Conflict]:
        """Return the first conflict of each type: deletions, signs and overlapping ids."""
        ignored_names = {name.lower() for name in self.settings.unused}
        if self.settings.op is None:
            ignored_names.add("op")
        listed_count = self.columns_option.count(",") + 1 if self.columns_option else 0
        candidates = [
            index
            for index in self._get_unused_indexes()
            if index >= listed_count and self.names[index].lower() not in ignored_names
        ]
        flags = (self._find_deletions(index, values) for index in candidates)
        deletions = self._find_unmapped_change_codes(values) or next(filter(None, flags), None)
        signs = (self._find_signs(index, values, not deletions) for index in candidates)
        overlaps = (self._find_id_overlap(rule, values) for rule in self.settings.get_rules())
        conflicts = deletions, next(filter(None, signs), None), next(filter(None, overlaps), None)
        return [conflict for conflict in conflicts if conflict]

    def _format_options(self, conflicts: list[_Conflict]) -> str:
        """Return the options that resolve `conflicts`, and keep the columns that are used."""
        rule, indexes = self.settings.get_rules()[0], dict(self.indexes)
        roles = {
            item.role: item.column for item in conflicts if item.role and item.column is not None
        }
        uses_positions = self.is_positional or bool(self.columns_option and roles)
        options = []
        for role, index in roles.items():
            field = getattr(rule, role)
            indexes[field or self.names[index]] = index
            if not (uses_positions and field):
                options.append(format_assignment(role, self.names[index]))
        if uses_positions:
            fields = {index: field for field, index in indexes.items()}
            columns = ",".join(fields.get(index, "-") for index in range(max(fields) + 1))
            options.insert(0, f"--columns {shlex.quote(columns)}")
        return " ".join(chain(options, *(conflict.options for conflict in conflicts)))

    def _format_column(self, index: int) -> str:
        return repr(self.names[index][:80]) if self.names[index] else f"column {index + 1}"

    def _get_unused_indexes(self) -> list[int]:
        return sorted(set(range(len(self.names))) - set(self.indexes.values()))

    def _get_column_name(self, field: str | None) -> str:
        """Return the name of the column that `field` reads, or "" if there is none."""
        index = self.indexes.get(field or "", len(self.names))
        return self.names[index] if index < len(self.names) else ""

    def _find_unmapped_change_codes(self, values: _ColumnValues) -> _Conflict | None:
        """Detect Debezium's codes in the op column, such as __op, if no setting lists them."""
        settings, name = self.settings, self._get_column_name(self.settings.op)
        if not name or settings.edges or {"add", "remove", "skip"} & settings.model_fields_set:
            return None
        codes = values.get_sample_values(self.indexes[str(settings.op)])
        if not codes or not codes <= set("crud"):
            return None
        message = f"The column {name!r} has Debezium's change codes, which input.add does not list."
        return _Conflict(
            message,
            [format_list_assignment("add", [*"cru"]), format_list_assignment("remove", ["d"])],
        )

    def _find_deletions(self, index: int, values: _ColumnValues) -> _Conflict | None:
        name = _normalize_name(self.names[index])
        op_names = [self._get_column_name(rule.op) for rule in self.settings.get_rules()]
        # Change data capture can report one delete in several columns, such as __op and __deleted.
        if any(
            _DELETE_FLAG.fullmatch(op_name) or _CHANGE_CODE.fullmatch(op_name)
            for op_name in map(_normalize_name, op_names)
        ):
            return None
        add = remove = list[str]()
        if _DELETE_FLAG.fullmatch(name):
            distinct = values.get_sample_values(index)
            pairs = [pair for pair in _FLAG_VALUES if distinct & set(pair)] or _FLAG_VALUES[:1]
            add, remove = ([pair[side] for pair in pairs] for side in (0, 1))
            add += ["add"] * ("" in distinct)  # an empty op has the value add
        elif (is_code := _CHANGE_CODE.fullmatch(name)) or _ACTION.fullmatch(name):
            pattern = rf"(?i)^\s*({_REMOVAL.pattern}{'|d' if is_code else ''})\s*$"
            if values.find_match(index, pattern) is None:
                return None
            distinct = {value or "add" for value in values.read_distinct_values(index)}
            remove = sorted(value for value in distinct if re.match(pattern, value))
            add = sorted(distinct - {*remove, *self.settings.erase, *self.settings.skip})
        elif not (_DELETE_TIME.fullmatch(name) and values.find_match(index, "[1-9]")):
            return None
        message = (
            f"The unused column {self._format_column(index)} marks deleted rows, which would be "
            "added as edges."
        )
        if any(op_names) or not (remove and self.supports_op):  # a rule has only one op column
            return _Conflict(f"{message} Filter those rows out of the input.", [], index)
        options = [
            format_list_assignment("add", add[:_MAX_LISTED_NAMES]),
            format_list_assignment("remove", remove),
        ]
        return _Conflict(message, options, index, "op")

    def _find_signs(self, index: int, values: _ColumnValues, can_be_op: bool) -> _Conflict | None:
        if not _SIGNED.fullmatch(_normalize_name(self.names[index])):
            return None
        if (example := values.find_match(index, _NEGATIVE_NUMBER)) is None:
            return None
        message = (
            f"The unused column {self._format_column(index)} has negative values such as "
            f"{example.strip()}, whose rows would be added as positive edges."
        )
        rule = self.settings.get_rules()[0]
        # A sign beside a weight column selects rows as the op, so that the weights are kept.
        if (
            can_be_op
            and self.supports_op
            and self._get_column_name(rule.weight)
            and not self._get_column_name(rule.op)
            and (signs := values.read_distinct_values(index)) <= {"1", "+1", "0", "-1"}
        ):
            skip = signs & {"0", "-1"}
            options = [
                format_list_assignment("add", sorted(signs - skip)),
                format_list_assignment("skip", sorted(skip)),
            ]
            return _Conflict(message, options, index, "op")
        return _Conflict(message, ["--set input.nonpositive_weights=skip"], index, "weight")

    def _find_id_overlap(self, rule: EdgeRule, values: _ColumnValues) -> _Conflict | None:
        if {"src_prefix", "dst_prefix"} & rule.model_fields_set:
            return None
        names = [self._get_column_name(field) for field in (rule.src, rule.dst)]
        src, dst = (_normalize_name(re.sub(r"\.(?=(?i:id)$)", " ", name)) for name in names)
        src_type, dst_type = _USER.fullmatch(src), _ITEM.fullmatch(dst)
        if not src_type:
            src_type, dst_type = _ITEM.fullmatch(src), _USER.fullmatch(dst)
        if not (src_type and dst_type):
            return None
        if not (shared_id := values.find_shared_id(self.indexes[rule.src], self.indexes[rule.dst])):
            return None
        return _Conflict(
            f"The id {format_value(shared_id)} is in both {names[0]!r} and {names[1]!r}, so that "
            f"{src_type[1]} and that {dst_type[1]} would be one vertex.",
            [f"--set input.src_prefix={src_type[1]}:", f"--set input.dst_prefix={dst_type[1]}:"],
        )


@dataclass(frozen=True, slots=True)
class _ColumnValues:
    """Searches a column's sample, and then the whole column. Values are compared as text."""

    get_sample: Callable[[int], Sequence[Any]]
    read_column: ColumnReader

    def get_sample_values(self, index: int) -> set[str]:
        """Return the distinct normalized values in the sample, with "" for a missing value."""
        return {_normalize_value(value) for value in self.get_sample(index)}

    def read_distinct_values(self, index: int) -> set[str]:
        """Return the distinct normalized values in the column, with "" for a missing value."""
        chunks = (chunk.to_pylist() for chunk in self._read_distinct_chunks(index))
        return set(map(_normalize_value, chain.from_iterable(chunks)))

    def find_match(self, index: int, pattern: str) -> str | None:
        """Return a value in which the RE2 `pattern` matches, or None."""
        for chunk in self._read_distinct_chunks(index):
            if len(matches := chunk.filter(pc.match_substring_regex(chunk, pattern))):
                return str(matches[0])
        return None

    def find_shared_id(self, src_index: int, dst_index: int) -> str | None:
        """Return an id that is in both columns. Only numeric ids are searched beyond the sample."""
        src, dst = (
            set(map(convert_to_text, self.get_sample(index))) - {""}
            for index in (src_index, dst_index)
        )
        if src & dst or not all(map(str.isdigit, src | dst)):
            return min(src & dst, default=None)
        src_ids = pc.unique(pa.chunked_array(self._read_distinct_chunks(src_index))).drop_null()
        dst_ids = pa.chunked_array(self._read_distinct_chunks(dst_index))
        shared_ids = pc.unique(dst_ids.filter(pc.is_in(dst_ids, src_ids)))
        return next(filter(None, shared_ids[:2].to_pylist()), None)

    def _read_distinct_chunks(self, index: int) -> Iterator[pa.Array]:
        yield pa.array(map(convert_to_text, self.get_sample(index)), pa.string())
        for chunk in self.read_column(index):
            try:
                yield pc.unique(chunk).cast(pa.string())
            except pa.ArrowInvalid, pa.ArrowNotImplementedError:  # a nested or binary column
                return


class UsageLog:
    """Logs how each input is read, once for all inputs that are read in the same way."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger, self._descriptions = logger, set[str]()

    def log_description(self, name: str, description: str) -> None:
        if description not in self._descriptions:
            self._descriptions.add(description)
            self._logger.info("reading %s as %s", name, description)


def check_declared_id_spaces(
    location: str,
    names: Sequence[str],
    samples: dict[str, list[str]],
    rule: EdgeRule,
    is_bipartite: bool,
) -> None:
    """Raise UsageError if the format or a Neo4j header declares two id spaces, with one prefix."""
    id_spaces = set(re.findall(r"(?i):(?:start|end)_id\((.*?)\)", " ".join(names)))
    has_id_collision = len(id_spaces) > 1 and set(samples[rule.src]) & set(samples[rule.dst])
    if (is_bipartite or has_id_collision) and rule.src_prefix == rule.dst_prefix:
        raise UsageError(
            f"{location} has two vertex types with separate id spaces, so id 1 in one column is "
            "not id 1 in the other. Use --set input.src_prefix=a --set input.dst_prefix=b."
        )


def complete_suggestion(
    names: list[str], rows: list[list[str]], suggestion: str, settings: InputSettings
) -> str:
    """Return the --columns value `suggestion`, with the options that its columns require.

    A suggested `-` would otherwise dismiss a column that reverses rows.
    """
    try:
        indexes = parse_columns_option(suggestion, settings, len(names), "")
    except UsageError:  # the mapping has fields that the suggestion does not cover
        return suggestion
    usage = ColumnUsage(names, indexes, settings, is_positional=True)
    conflicts = usage._find_conflicts(_ColumnValues(partial(get_cells, rows), lambda index: ()))
    rule = settings.get_rules()[0]
    # A suggested weight column is not a conflict, but its negative values would be rejected.
    if not any(conflict.role == "weight" for conflict in conflicts) and rule.weight in indexes:
        weights = get_cells(rows, indexes[rule.weight])
        if rule.nonpositive_weights == "reject" and any(
            re.match(_NEGATIVE_NUMBER, cell) for cell in weights
        ):
            conflicts.append(_Conflict("", ["--set input.nonpositive_weights=skip"]))
    return usage._format_options(conflicts).removeprefix("--columns ") if conflicts else suggestion


def get_cells(rows: Iterable[list[str]], index: int) -> list[str]:
    """Return column `index` of the rows that have cells, with "" where a row is too short."""
    return [row[index] if index < len(row) else "" for row in rows if row]


def check_arrow_columns(location: str, usage: ColumnUsage, read_column: ColumnReader) -> None:
    """Run `ColumnUsage.check_columns` on an Arrow table. The sample is the start of a column."""

    def get_sample(index: int) -> list[Any]:
        chunk = next(filter(len, read_column(index)), pa.array([]))
        return list(chunk[:_SAMPLE_ROWS].to_pylist())

    usage.check_columns(location, get_sample, read_column)


def join_names(names: Sequence[str]) -> str:
    """Join `names` with commas, and replace those beyond _MAX_LISTED_NAMES with their count."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def _normalize_name(name: str) -> str:
    """Return the lowercase words of a name, without its parent path or a type suffix (:float)."""
    leaf = name[:200].partition(":")[0].rpartition(".")[2]
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", leaf)).lower()


def convert_to_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _normalize_value(value: Any) -> str:
    return normalize_op_value(convert_to_text(value))
