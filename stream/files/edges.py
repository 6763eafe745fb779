"""Reads a file, a directory of part files or stdin into batches of events."""

import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pyarrow import BufferReader

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.engine.store.schema import Counters
from ripplewalk.stream.decode.rules import RuleSet
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.blocks import InputFile, decode_input, open_input
from ripplewalk.stream.files.parquet import read_parquet
from ripplewalk.stream.files.resume import FilePositionIndex, Position
from ripplewalk.stream.files.text import BlockParser, read_format, read_text
from ripplewalk.stream.support.byte_streams import METADATA_FILE_NAME
from ripplewalk.stream.tables.graph_files import convert_graph_file
from ripplewalk.stream.tables.usage import UsageLog

log = logging.getLogger(__name__)


def read_edges(
    path: str | Path,
    settings: InputSettings,
    graph: GraphSettings,
    columns: str | None = None,
    positions: Mapping[str, Position] | None = None,
    progress: Callable[[int, int], None] | None = None,
    counters: Counters | None = None,
    requires_op: bool = False,
    usage_log: UsageLog | None = None,
) -> Iterator[Batch]:
    """Yield batches of the edges after `positions`. An event's offset is its line number.

    `columns` is the --columns value. `progress` receives the bytes read and the total bytes,
    except for a pipe. An idle pipe periodically yields an empty batch, so the caller never blocks.
    With `requires_op`, a text table that has no op column is skipped.
    """
    parts = _list_parts(Path(path)) if str(path) != "-" and Path(path).is_dir() else [path]
    known_files = FilePositionIndex(positions or {}, settings.repeated_lines, counters)
    rules = RuleSet(settings, graph.ignore_ids)
    bytes_read = 0
    total_bytes = sum(part.stat().st_size for part in map(Path, parts) if part.is_file())
    op_fields = {rule.op for rule in settings.get_rules()}
    usage_log = usage_log or UsageLog(log)
    part_with_header = None  # name of the latest part that had a header
    for part in parts:
        with open_input(str(part)) as opened:
            if (parquet := _open_parquet(opened, settings, graph.directed)) is not None:
                batches = read_parquet(
                    opened, parquet, settings, rules, columns, known_files, usage_log
                )
            else:
                if opened.is_regular and settings.encoding != "utf-8":
                    known_files.transcode_positions(opened, settings.encoding)
                opened = decode_input(opened, settings.encoding)
                file_format, blocks = yield from read_format(opened, settings, columns)
                if file_format is None:
                    log.warning("%s contains no edges", opened.name)
                    continue
                if part_with_header and not (file_format.dialect.header or columns):
                    raise UsageError(
                        f"{part_with_header} has a header and {opened.name} has none. "
                        "Name the columns of all parts with --columns."
                    )
                part_with_header = opened.name if file_format.dialect.header else part_with_header
                if (
                    requires_op
                    and file_format.format_name != "json"
                    and op_fields.isdisjoint(file_format.columns)
                ):
                    continue
                usage_log.log_description(opened.name, file_format.description)
                parser = BlockParser(file_format, settings, rules, graph.directed)
                batches = read_text(opened, blocks, parser, known_files)
            stream_id = uuid.uuid4().hex
            for batch, fraction in batches:
                if progress and total_bytes:
                    progress(bytes_read + int(min(fraction, 1) * opened.byte_count), total_bytes)
                if opened.is_regular:
                    yield replace(batch, modified_at=os.fstat(opened.file.fileno()).st_mtime)
                else:
                    yield replace(batch, stream_id=stream_id)
            bytes_read += opened.byte_count


def scan_erases(
    path: str,
    settings: InputSettings,
    graph: GraphSettings,
    columns: str | None,
    positions: Mapping[str, Position],
) -> Iterator[Batch]:
    """Yield a lookahead batch for each batch of `read_edges`, unless the input includes a pipe,
    which can be read only once."""
    parts = _list_parts(Path(path)) if path != "-" and Path(path).is_dir() else [Path(path)]
    if path == "-" or not all(part.is_file() for part in parts):
        return
    with suppress_reader_logs():
        for batch in read_edges(path, settings, graph, columns, positions, requires_op=True):
            yield batch.to_lookahead()


@contextmanager
def suppress_reader_logs() -> Iterator[None]:
    """Silence a preliminary pass over a file, since the main pass logs the same messages."""
    package_log = logging.getLogger(__package__)
    level = package_log.level
    package_log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package_log.setLevel(level)


def _open_parquet(
    opened: InputFile, settings: InputSettings, directed: bool
) -> str | BufferReader | None:
    """Return a Parquet file's path, a graph file's edges as Parquet, or None for other input."""
    if not opened.is_regular:
        return None
    # 0x15 starts the first page or the footer. It distinguishes Parquet from the id PAR1.
    if opened.stream is opened.file and opened.file.peek(5).startswith(b"PAR1\x15"):
        return opened.name
    return convert_graph_file(opened.stream, opened.name, settings, directed, settings.encoding)


def _list_parts(directory: Path) -> list[Path]:
    if (directory / "_delta_log").is_dir():
        raise UsageError(
            f"{directory} is a Delta table, whose files retain deleted rows: export it"
        )

    def raise_read_error(error: OSError) -> None:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}")

    parts = []
    for root, subdirectories, files in os.walk(directory, onerror=raise_read_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "_"))]
        if link := next((name for name in subdirectories if Path(root, name).is_symlink()), None):
            raise UsageError(f"{Path(root, link)} is a symlink to a directory: read it separately")
        parts += [Path(root, name) for name in files if not METADATA_FILE_NAME.fullmatch(name)]
    if not parts:
        raise UsageError(f"{directory} contains no files to read")
    # Natural sort: zero-pad numbers so that part-2 precedes part-10.
    parts.sort(key=lambda path: re.sub("[0-9]+", lambda match: match[0].zfill(30), str(path)))
    stems = (
        re.sub(r"(\.\d+)?(\.gz|\.zst|\.zip)?$", "", part.name.lower(), count=1) for part in parts
    )
    suffixes = [re.split("[-_]", Path(stem).suffix)[0] for stem in stems]
    pairs = zip(parts, suffixes, strict=True)
    if outlier := next((part for part, suffix in pairs if suffix != suffixes[0]), None):
        raise UsageError(
            f"{directory} contains multiple file types, such as {parts[0].name} and "
            f"{outlier.name}. Keep only the parts of the edge table in it."
        )
    return parts
