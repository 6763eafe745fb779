"""Reads one text file or pipe into batches, resuming at the stored position."""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import numpy as np
import pyarrow as pa

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import Batch, Events, Reject
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES
from ripplewalk.stream.decode.rules import (
    DecodeResult,
    Rows,
    RuleSet,
    add_reverse_edges,
    merge_results,
)
from ripplewalk.stream.decode.settings import InputSettings, RecordMapping
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.files.blocks import (
    BOM,
    Block,
    BlockType,
    InputFile,
    read_blocks,
    reread_blocks,
)
from ripplewalk.stream.files.cells import Row, flatten_attributes, split_rows
from ripplewalk.stream.files.fast_path import split_simple_lines
from ripplewalk.stream.files.formats import FileFormat, detect_format
from ripplewalk.stream.files.resume import Cursor, FilePositionIndex
from ripplewalk.stream.support.byte_streams import count_lines
from ripplewalk.stream.support.terminal import format_count
from ripplewalk.stream.tables.json_lines import JsonLinesParser
from ripplewalk.stream.tables.values import convert_array

log = logging.getLogger(__name__)
_ISOLATED_VERTICES_MESSAGE = (
    "lines %d to %d have %s with no edge, such as %r. Isolated vertices are not stored."
)
_SAMPLE_BYTES = 1 << 16
_SAMPLE_TIMEOUT_SECONDS = 0.1  # timeout for reading more sample data from a pipe
_TOO_LONG = f"is longer than {MAX_RECORD_BYTES >> 20} MiB"


class BlockParser:
    def __init__(
        self, file_format: FileFormat, mapping: RecordMapping, rules: RuleSet, directed: bool
    ) -> None:
        self.file_format, self._mapping, self._rules = file_format, mapping, rules
        self._warned = False
        self._json = file_format.json_layout and JsonLinesParser(mapping, file_format.json_layout)
        self._adds_reverse_edges = file_format.symmetric and directed

    def parse_block(self, data: bytes, line_offset: int, final: bool) -> tuple[DecodeResult, int]:
        """Parse a block preceded by `line_offset` lines. Also return the number of trailing bytes
        to prepend to the next block, because they belong to an unclosed quoted cell."""
        data = data if line_offset else data.removeprefix(BOM)
        if (preamble_lines := self.file_format.start - line_offset) > 0:
            data = b"".join(data.splitlines(keepends=True)[preamble_lines:])
            line_offset = self.file_format.start
        if self._json:
            return self._rules.convert_rows(self._json.parse_lines(data, line_offset + 1)), 0
        parts, unconsumed_bytes = self._parse_table_rows(data, line_offset + 1, final)
        decoded = merge_results([self._rules.convert_rows(rows) for rows in parts])
        if self._adds_reverse_edges:
            decoded = decoded._replace(events=add_reverse_edges(decoded.events))
        return decoded, unconsumed_bytes

    def _parse_table_rows(
        self, data: bytes, first_line: int, final: bool
    ) -> tuple[list[Rows], int]:
        """Return the fast-path and slow-path rows, and the number of unconsumed trailing bytes."""
        file_format, mapping, text = self.file_format, self._mapping, data
        if file_format.format_name == "networkx":
            text = flatten_attributes(data, file_format.dialect.separator, mapping.get_rules()[0])
        requested = set(file_format.columns.values())
        lines = cache(lambda: data.splitlines(keepends=True))
        line_counts: dict[int, int] = {}

        def get_raw_row(start: int) -> bytes:
            return b"".join(lines()[start : start + line_counts.get(start, 1)]).rstrip(b"\r\n")

        def build_rows(by_index: dict[int, pa.Array], starts: np.ndarray) -> Rows:
            arrays = (
                (key, by_index[index])
                for key, index in file_format.columns.items()
                if index in by_index
            )
            columns = {
                key: convert_array(array, key, mapping, file_format.converters)
                for key, array in arrays
            }
            return Rows(columns, starts + first_line, lambda row: get_raw_row(starts[row]))

        fast_result = (
            None
            if file_format.format_name == "adjacency"
            else split_simple_lines(text, file_format.dialect, requested)
        )
        parts = [build_rows(*fast_result[:2])] if fast_result else []
        slow_indexes = fast_result[2] if fast_result else range(len(lines()))
        if parts and not slow_indexes:
            return parts, 0
        source_lines = lines() if text is data else text.splitlines(keepends=True)
        parsed_rows = list(
            split_rows([source_lines[index] for index in slow_indexes], file_format.dialect, final)
        )
        unconsumed_bytes = (
            sum(map(len, lines()[parsed_rows.pop().start :]))
            if parsed_rows and not parsed_rows[-1].line_count
            else 0
        )
        line_counts |= {
            slow_indexes[row.start]: row.line_count for row in parsed_rows if row.line_count > 1
        }
        valid_rows = [row for row in parsed_rows if not row.error_message]
        starts = np.array([slow_indexes[row.start] for row in valid_rows], np.int64)
        if file_format.format_name == "adjacency":
            rows = self._expand_adjacency_rows(valid_rows, starts + first_line)
        else:
            cells = (
                [row.cells[index] if index < len(row.cells) else None for row in valid_rows]
                for index in requested
            )
            rows = build_rows(dict(zip(requested, map(pa.array, cells), strict=True)), starts)
        invalid_rows = (
            (slow_indexes[row.start], row.error_message) for row in parsed_rows if row.error_message
        )
        rows.rejects += [
            Reject(first_line + start, reason, get_raw_row(start)) for start, reason in invalid_rows
        ]
        return [*parts, rows], unconsumed_bytes

    def _expand_adjacency_rows(self, rows: list[Row], line_numbers: np.ndarray) -> Rows:
        neighbours = [list(filter(None, row.cells[1:])) for row in rows]
        vertices, counts = [row.cells[0] for row in rows], list(map(len, neighbours))
        src = np.repeat(np.array(vertices, object), counts).tolist()
        dst = list(chain.from_iterable(neighbours))
        if not self._warned and 0 in counts and (isolated := set(vertices).difference(src, dst)):
            self._warned = True
            count = format_count(len(isolated), "vertex", "vertices")
            log.warning(
                _ISOLATED_VERTICES_MESSAGE, line_numbers[0], line_numbers[-1], count, min(isolated)
            )
        columns = dict(zip(self.file_format.columns, (src, dst), strict=True))
        offsets = np.repeat(line_numbers, counts)
        return Rows(columns, offsets, lambda index: f"{src[index]} {dst[index]}".encode())


def _create_empty_batch(source: str, *rejects: Reject) -> Batch:
    return Batch(source, Events.from_columns([], []), None, list(rejects), 0, time.monotonic())


def read_format(
    opened: InputFile, settings: InputSettings, columns_option: str | None
) -> Generator[Batch, None, tuple[FileFormat | None, Iterator[Block]]]:
    """Read until the format is detected. Return it with an iterator over all blocks."""
    blocks, buffered = read_blocks(opened), list[Block]()
    head, started_at, tried_bytes, file_format, final = b"", 0.0, 0, None, False
    while not file_format and not final:
        block = next(blocks)
        if block.block_type is BlockType.IDLE:
            yield _create_empty_batch(opened.source)
        else:
            buffered.append(block)
            head += b"\n" if block.block_type is BlockType.OVERSIZED_START else block.data
            started_at = started_at or time.monotonic()
        final = (
            block.block_type in (BlockType.END, BlockType.OVERSIZED_START)
            or len(head) > MAX_RECORD_BYTES
        )
        has_timed_out = (
            not opened.is_regular and time.monotonic() - started_at >= _SAMPLE_TIMEOUT_SECONDS
        )
        if final or (len(head) > tried_bytes and (has_timed_out or len(head) >= _SAMPLE_BYTES)):
            file_format = detect_format(opened, settings, columns_option, head, final)
            tried_bytes = len(head)
    if not file_format and block.block_type is not BlockType.END:
        raise UsageError(f"{opened.name}: the first row, or the text before it, {_TOO_LONG}")
    return file_format, chain(buffered, blocks)


def _validate_row_count(
    blocks: Iterator[Block], file_format: FileFormat, name: str
) -> Iterator[Block]:
    """Yield `blocks`, but raise before the END block if there are fewer rows than declared."""
    row_count = -1  # starts at -1 to exclude the Matrix Market size line
    for block in blocks:
        row_count += sum(line.lstrip()[:1].isdigit() for line in block.data.splitlines())
        if block.block_type is BlockType.END and row_count < file_format.declared_row_count:
            raise RipplewalkError(
                f"{name} is truncated: line {file_format.start} declares "
                f"{file_format.declared_row_count:,} entries, found {row_count:,}. "
                "Download the file again, or correct that line."
            )
        yield block


def read_text(
    opened: InputFile, blocks: Iterator[Block], parser: BlockParser, known_files: FilePositionIndex
) -> Iterator[tuple[Batch, float]]:
    """Yield each batch with the fraction of the file read so far."""
    file_format, cursor, buffered = parser.file_format, Cursor(opened.source), b""
    if file_format.declared_row_count:
        blocks = _validate_row_count(blocks, file_format, opened.name)
    if opened.is_regular:
        if file_format.declared_row_count:  # validate first, so a truncated file adds no edges
            deque(blocks, maxlen=0)
        first_rows = "\n".join(line.text for line in file_format.lines).encode()
        cursor = yield from known_files.resume_file(opened, first_rows, reread_blocks(opened))
        blocks = read_blocks(opened)
    for block_type, block_data in blocks:
        fraction = opened.file.tell() / opened.byte_count if opened.byte_count else 0
        is_oversized = block_type in (BlockType.OVERSIZED_START, BlockType.OVERSIZED_CONTINUATION)
        long_line = block_data if is_oversized else b""
        data, buffered = buffered + (b"" if long_line else block_data), b""
        if block_type is BlockType.END and data == cursor.unterminated_line:
            return
        if block_type is BlockType.IDLE or (
            block_type is BlockType.LINES and len(data) < len(cursor.unterminated_line)
        ):
            buffered = data
            yield _create_empty_batch(cursor.source), fraction
        elif data:
            skipped_bytes, rejects = _skip_unterminated_line(cursor, data)
            line_offset = cursor.line_count + count_lines(data[:skipped_bytes])
            decoded, unconsumed_bytes = parser.parse_block(
                data[skipped_bytes:], line_offset, block_type is not BlockType.LINES
            )
            decoded.rejects[:0] = rejects
            consumed_bytes = len(data) - unconsumed_bytes
            data, buffered = data[:consumed_bytes], data[consumed_bytes:]
            # An unterminated last line may be appended to, so the position stores its length.
            unterminated_bytes = len(data) if block_type is BlockType.END and block_data else 0
            get_prefix = partial(_parse_prefix, cursor.copy(), data, parser)
            cursor.consume_bytes(data, 0 if unterminated_bytes else count_lines(data))
            has_edge = bool(unterminated_bytes and (skipped_bytes or len(decoded.events)))
            batch = cursor.build_batch(decoded, unterminated_bytes, has_edge)
            yield replace(batch, truncate_before=get_prefix), fraction
        if block_type is BlockType.OVERSIZED_START:
            reject = Reject(cursor.line_count + 1, f"the line {_TOO_LONG}", long_line[:1024])
            yield _create_empty_batch(cursor.source, reject), fraction
        cursor.consume_bytes(long_line, count_lines(long_line))


def _parse_prefix(start: Cursor, data: bytes, parser: BlockParser, line: int) -> Batch:
    """Implement `Batch.truncate_before` for `line`. `start` is the cursor before `data`."""
    cursor = start.copy()
    text = b"".join(data.splitlines(keepends=True)[: line - 1 - start.line_count])
    cursor.consume_bytes(text, count_lines(text))
    return cursor.build_batch(parser.parse_block(text, start.line_count, final=True)[0])


def _skip_unterminated_line(cursor: Cursor, data: bytes) -> tuple[int, list[Reject]]:
    """Return the byte count to skip, and any reject, for a previously unterminated last line."""
    previous_line, cursor.unterminated_line = cursor.unterminated_line.rstrip(b"\r"), b""
    suffix = (
        b"".join(data[len(previous_line) :].splitlines(keepends=True)[:1]) if previous_line else b""
    )
    end = len(previous_line) + len(suffix)
    if not suffix.strip() or not cursor.is_last_line_applied:
        return 0 if suffix.strip() else end, []
    start = format_value(previous_line.decode(errors="replace"))
    reason = f"the unterminated line {start} was extended after an earlier run read it as an edge"
    return end, [Reject(cursor.line_count + 1, reason, data[:end].rstrip(b"\r\n"))]
