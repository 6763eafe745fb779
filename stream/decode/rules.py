"""Applies a mapping to rows of raw values, validating the edges of every input format."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ripplewalk.engine.events import ADD, ERASE, MAX_WEIGHT, REMOVE, UNNAMED, Events, Reject
from ripplewalk.stream.decode.settings import EdgeRule, RecordMapping, normalize_op_value
from ripplewalk.stream.decode.values import (
    Column,
    RowErrors,
    format_value,
    read_ids,
    read_times,
    read_weights,
)

_SKIP, _UNKNOWN = 254, 255


@dataclass(slots=True)
class Rows:
    """The output of a format's parser: one row per successfully parsed object or line."""

    columns: dict[str, Any]  # Column by field name; a field absent from all rows may be omitted
    offset: np.ndarray  # int64 source offset of each row
    get_raw: Callable[[int], bytes]  # returns a row's original bytes; called only for rejected rows
    rejects: list[Reject] = field(default_factory=list)
    # Returns the reject reason for a missing id, from its role, its field and the row's bytes.
    explain_missing: Callable[[str, str, bytes], str] | None = None


class DecodeResult(NamedTuple):
    events: Events
    rejects: list[Reject]
    ignored_count: int


class RuleSet:
    """A compiled mapping that converts rows to validated events."""

    def __init__(self, mapping: RecordMapping, ignore_ids: Iterable[str]) -> None:
        self._rules = mapping.get_rules()
        self._ignore_ids = frozenset(ignore_ids)
        self._ops = [_build_op_codes(rule, self._rules) for rule in self._rules]

    def convert_rows(self, rows: Rows) -> DecodeResult:
        parts, rejects, ignored = [], list(rows.rejects), 0
        for rule, ops in zip(self._rules, self._ops, strict=True):
            events, errors, ignored_count = self._apply_rule(rule, ops, rows)
            parts.append(events)
            ignored += ignored_count
            rejects += [
                _create_reject(rows, row, reason, rule) for row, reason in sorted(errors.items())
            ]
        events = merge_events_by_offset(parts)
        events.offset[:] = rows.offset[events.offset]
        return DecodeResult(events, sorted(rejects, key=attrgetter("offset")), ignored)

    def _apply_rule(
        self, rule: EdgeRule, ops: dict[str, int], rows: Rows
    ) -> tuple[Events, RowErrors, int]:
        """Return the events (offsets are row indexes), the row errors and the ignored count."""
        row_count = len(rows.offset)
        src_values, dst_values, weights, times, op_values = (
            rows.columns.get(name or "")
            for name in (rule.src, rule.dst, rule.weight, rule.time, rule.op)
        )
        src_values, dst_values = src_values or [None] * row_count, dst_values or [None] * row_count
        errors: RowErrors = {}
        dst_errors: RowErrors = {}
        weight_errors: RowErrors = {}
        op = _read_ops(op_values or [None] * row_count, rule, ops, errors)
        src = read_ids(src_values, rule.src, rule.src_prefix, errors)
        dst = read_ids(dst_values, rule.dst, rule.dst_prefix, dst_errors)
        weight, time = np.ones(row_count), np.full(row_count, np.nan)
        if weights is not None:
            weight = read_weights(weights, str(rule.weight), weight_errors)
        if times is not None:
            time = read_times(times, str(rule.time), rule.time_unit, errors)

        if rule.nonpositive_weights != "reject":
            nonpositive = (op == ADD) & (weight <= 0) & np.isfinite(weight)
            op[nonpositive] = REMOVE if rule.nonpositive_weights == "remove" else _SKIP

        is_erase = op == ERASE
        if is_erase.any():
            dst = list(dst)
            for row in np.flatnonzero(is_erase).tolist():
                dst[row] = src[row]
                dst_errors.pop(row, None)
                if dst_values[row] not in (None, ""):
                    dst_errors[row] = f"an erase takes no {rule.dst}: use remove for one edge"
        if rule.weight_scale != 1:
            weight = _scale_weights(weight, rule.weight_scale, weight_errors)
        weight[op != ADD] = 1.0
        weight_errors = {row: reason for row, reason in weight_errors.items() if op[row] == ADD}
        errors = weight_errors | dst_errors | errors

        keep = op != _SKIP
        if rule.optional:
            absent = _get_missing_mask(src_values) | (_get_missing_mask(dst_values) & ~is_erase)
            keep &= ~absent | (op == _UNKNOWN)
        ignored = 0
        if self._ignore_ids:
            # Erases are not ignored, so that an ignored id that is already stored can be deleted.
            is_ignored = self._get_ignored_mask(src, rule.src_prefix) | self._get_ignored_mask(
                dst, rule.dst_prefix
            )
            is_ignored &= keep & ~is_erase
            ignored = int(is_ignored.sum())
            keep &= ~is_ignored
        errors = {row: reason for row, reason in errors.items() if keep[row]}
        keep[list(errors)] = False
        events = Events.from_columns(src, dst, weight, time, op, rule.relation or UNNAMED)
        return (events if keep.all() else events[keep]), errors, ignored

    def _get_ignored_mask(self, ids: list[str], prefix: str) -> np.ndarray:
        """Return a mask of the `ids` that are in `ignore_ids`, with or without `prefix`."""
        ignored_ids = self._ignore_ids | {prefix + vertex_id for vertex_id in self._ignore_ids}
        return np.fromiter(map(ignored_ids.__contains__, ids), bool, len(ids))


def merge_results(parts: list[DecodeResult]) -> DecodeResult:
    """Combine the results for several groups of rows, in the order of their offsets."""
    return DecodeResult(
        merge_events_by_offset([part.events for part in parts]),
        sorted((reject for part in parts for reject in part.rejects), key=attrgetter("offset")),
        sum(part.ignored_count for part in parts),
    )


def merge_events_by_offset(parts: list[Events]) -> Events:
    """Merge parts that are each sorted by offset. Equal offsets keep the order of the parts."""
    non_empty = [part for part in parts if len(part)] or parts[:1]
    if len(non_empty) == 1:
        return non_empty[0]
    events = Events.concatenate(non_empty)
    return events[np.argsort(events.offset, kind="stable")]


def add_reverse_edges(events: Events) -> Events:
    """Add the reverse of each edge, for a symmetric file read into a directed graph."""
    is_non_loop = np.fromiter(
        map(str.__ne__, events.src, events.dst, strict=True), bool, len(events)
    )
    return merge_events_by_offset(
        [events, replace(events, src=events.dst, dst=events.src)[is_non_loop]]
    )


def _create_reject(rows: Rows, row: int, reason: str, rule: EdgeRule) -> Reject:
    raw = rows.get_raw(row)
    for role, name in (("src", rule.src), ("dst", rule.dst)):
        if rows.explain_missing and reason == f"{name} is missing":
            reason = rows.explain_missing(role, name, raw)
    return Reject(int(rows.offset[row]), reason, raw)


def _scale_weights(weights: np.ndarray, scale: float, errors: RowErrors) -> np.ndarray:
    with np.errstate(over="ignore"):
        scaled = weights * scale
    for row in np.flatnonzero((scaled == 0) | (scaled > MAX_WEIGHT)).tolist():
        product = f"the weight {weights[row]:g} times weight_scale is {scaled[row]:g}"
        errors.setdefault(row, f"{product}, and must be above 0 and at most {MAX_WEIGHT:g}")
    return scaled


def _build_op_codes(rule: EdgeRule, rules: list[EdgeRule]) -> dict[str, int]:
    """Map each op value to its code. A value that only other rules list is skipped."""
    codes = {
        op_value: _SKIP
        for other in rules
        for op_value in other.add + other.remove + other.erase + other.skip
    }
    for code, op_values in ((ADD, rule.add), (REMOVE, rule.remove), (ERASE, rule.erase)):
        codes |= dict.fromkeys(op_values, code)
    return codes


def _read_ops(
    values: list[Any], rule: EdgeRule, ops: dict[str, int], errors: RowErrors
) -> np.ndarray:
    if rule.op is None or (values.count(None) == len(values) and ops.get("add") == ADD):
        return np.full(len(values), ADD, np.uint8)
    if not set(map(type, values)) <= {str, type(None)}:
        # Strings are not normalized here, so that a row's result does not depend on other rows.
        values = [
            value
            if value is None or type(value) is str
            else normalize_op_value(
                format_value(value) if isinstance(value, list | dict) else value
            )
            for value in values
        ]
    codes = {value: ops.get(normalize_op_value(value or "add"), _UNKNOWN) for value in set(values)}
    op = np.fromiter(map(codes.__getitem__, values), np.uint8, len(values))
    for row in np.flatnonzero(op == _UNKNOWN).tolist():
        actual = format_value(values[row]) if values[row] else "missing"
        errors[row] = f"{rule.op} is {actual}, and must be one of {', '.join(ops)}"
    return op


def _get_missing_mask(values: Column) -> np.ndarray:
    return np.fromiter(map((None, "").__contains__, values), bool, len(values))
