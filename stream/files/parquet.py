"""Reads one Parquet file into batches. An event's offset is its 1-based row number."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ripplewalk.engine.events import Batch
from ripplewalk.stream.decode.rules import DecodeResult, RuleSet
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.blocks import BLOCK_BYTES, InputFile
from ripplewalk.stream.files.resume import CHECKSUM_ROW_COUNT, Cursor, FilePositionIndex
from ripplewalk.stream.files.sniffer import SAMPLE_LINES
from ripplewalk.stream.tables.arrow import BATCH_ROWS, ArrowDecoder, flatten_structs, serialize_rows
from ripplewalk.stream.tables.columns import find_columns, parse_columns_option
from ripplewalk.stream.tables.usage import ColumnUsage, UsageLog, check_arrow_columns


def read_parquet(
    opened: InputFile,
    parquet: str | pa.BufferReader,
    mapping: InputSettings,
    rules: RuleSet,
    columns_option: str | None,
    known_files: FilePositionIndex,
    usage_log: UsageLog,
) -> Iterator[tuple[Batch, float]]:
    """Yield each batch with the fraction of the rows read so far. `parquet` has the rows, and
    the content of `opened` identifies the file when it is resumed."""
    name = opened.name
    options = {"buffer_size": BLOCK_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with pq.ParquetFile(parquet, **options) as file:
        leaves = flatten_structs(file.schema_arrow.empty_table()).column_names
        indexes = (
            parse_columns_option(columns_option, mapping, len(leaves), name)
            if columns_option
            else find_columns(leaves, mapping, name)
        )
        paths = {key: leaves[index] for key, index in indexes.items()}

        def read_column(index: int) -> Iterator[pa.Array]:
            for batch in file.iter_batches(BATCH_ROWS, None, [leaves[index]], False):
                yield from flatten_structs(pa.table(batch))[leaves[index]].chunks

        usage = ColumnUsage(leaves, indexes, mapping, columns_option)
        check_arrow_columns(name, usage, read_column)
        title = "Parquet" if isinstance(parquet, str) else "a graph file"
        usage_log.log_description(name, f"{title}: {usage.describe_columns()}")

        def read_batches(batch_size: int) -> Iterator[pa.RecordBatch]:
            for batch in file.iter_batches(batch_size, None, list(set(paths.values())), False):
                flat = flatten_structs(pa.table(batch))
                yield pa.record_batch({key: flat[path].chunk(0) for key, path in paths.items()})

        if (first_batch := next(read_batches(SAMPLE_LINES), None)) is None:
            return
        decoder = ArrowDecoder(first_batch, mapping, rules, name, read_batches(BATCH_ROWS))

        def decode_batch(batch: pa.RecordBatch, row_offset: int) -> DecodeResult:
            return decoder.decode_batch(batch, row_offset + 1)

        def decode_prefix(start: Cursor, batch: pa.RecordBatch, row: int) -> Batch:
            """Implement `Batch.truncate_before` for `row`. `start` is the cursor before `batch`."""
            decoded = decode_batch(batch[: row - 1 - start.line_count], start.line_count)
            return replace(start, line_count=row - 1).build_batch(decoded)

        # State format 1 stored checksums of `serialize_rows`, so edit detection checks both forms.
        text = (
            _serialize_edges(decode_batch(batch, 0)) + b"\n" + serialize_rows(batch)
            for batch in read_batches(BATCH_ROWS)
        )
        cursor = yield from known_files.resume_file(
            opened, _serialize_edges(decode_batch(first_batch, 0)), text
        )
        cursor.advance_to_offset(opened.stream, sys.maxsize)
        rows_read, row_count = 0, file.metadata.num_rows
        for full_batch in read_batches(BATCH_ROWS) if cursor.line_count < row_count else []:
            batch, rows_read = (
                full_batch[cursor.line_count - rows_read :],
                rows_read + len(full_batch),
            )
            if len(batch):
                decoded = decode_batch(batch, cursor.line_count)
                get_prefix = partial(decode_prefix, cursor.copy(), batch)
                cursor.record_lines(
                    _serialize_edges(decoded, slice(-CHECKSUM_ROW_COUNT, None)), len(batch)
                )
                yield (
                    replace(cursor.build_batch(decoded), truncate_before=get_prefix),
                    rows_read / row_count,
                )


def _serialize_edges(decoded: DecodeResult, rows: slice = slice(None)) -> bytes:
    """Serialize one line per edge, independent of column types. Stored checksums depend on this."""
    events = decoded.events
    fields = (
        events.src[rows],
        events.dst[rows],
        events.weight[rows],
        np.floor(events.time[rows]),
        events.op[rows],
    )
    return "\n".join(map("{},{},{:.4g},{},{}".format, *fields, strict=True)).encode()
