"""One writer per snapshot format. Each writes its files one chunk of vertices at a time."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import msgspec
import numpy as np

from ripplewalk.engine.snapshot.format_names import Format

_ROW_GROUP_BYTES = 32 << 20
# Whitespace, control characters, and a % that would be decoded as a percent-escape.
_WORD2VEC_UNSAFE = re.compile(r"[\s\x00-\x1f\x7f]|%(?=[0-9A-Fa-f]{2})")
# Text that a spreadsheet evaluates as a formula. A sign before a single word (-1, @ann) is safe.
_FORMULA = re.compile(r"'*(?:[=\t\r]|[-+@].*[^\w.-])", re.DOTALL)
_MAX_CACHED_BYTES = 8 << 20


class _ChecksummedFile(io.FileIO):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "wb")
        self.checksum, self._cached_bytes = hashlib.sha256(), 0

    def seekable(self) -> bool:
        return False  # seeking back to patch a header would invalidate the running checksum

    def write(self, data: Any, /) -> int:
        written = super().write(data)
        self.checksum.update(memoryview(data).cast("B")[:written])
        self._cached_bytes += written
        # Gigabytes of cached pages would allocate new memory and delay the store's fsync calls.
        if self._cached_bytes >= _MAX_CACHED_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # fadvise is only a hint, so a failure is harmless
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._cached_bytes = 0
        return written


class SnapshotOutput:
    """Creates files that are checksummed and evicted from the page cache while written."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._files: dict[str, _ChecksummedFile] = {}

    def open_file(self, name: str) -> BinaryIO:
        """Create the file `name` for sequential writing."""
        self._files[name] = _ChecksummedFile(self._directory / name)
        return io.BufferedWriter(self._files[name])

    def get_checksums(self) -> dict[str, str]:
        files = sorted(self._files.items())
        return {name: f"sha256:{file.checksum.hexdigest()}" for name, file in files}


@dataclass(frozen=True, slots=True)
class Chunk:
    """The data of a range of consecutive vertices in a snapshot."""

    ids: list[str]
    vectors: dict[str, np.ndarray]
    degree: np.ndarray
    trained_at: np.ndarray


@dataclass(frozen=True, slots=True)
class SnapshotLayout:
    vertex_count: int
    widths: dict[str, int]
    get_event_time: Callable[[], datetime | None]  # for Parquet; call only after reading a chunk
    space_id: str = ""


def escape_word(vertex_id: str) -> str:
    """Percent-encode characters that are invalid in word2vec. `urllib.parse.unquote` decodes."""
    return _WORD2VEC_UNSAFE.sub(lambda match: quote(match[0], safe=""), vertex_id)


def escape_cell(vertex_id: str) -> str:
    """Prefix `vertex_id` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + vertex_id if _FORMULA.match(vertex_id) else vertex_id


def write_edges(
    out: BinaryIO,
    vertex_ids: Sequence[str | None],
    edges: Iterable[np.ndarray],
    relations: Sequence[str] = (),
) -> None:
    """Write `edges` to `out` as CSV and close it. Add a relation column if any is named."""
    cells = np.array([vertex_id and escape_cell(vertex_id) for vertex_id in vertex_ids], object)
    with io.TextIOWrapper(out, encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["src", "dst", "weight", *(["relation"] if any(relations) else [])])
        for chunk in edges:
            columns = [cells[chunk["src"]], cells[chunk["dst"]], chunk["weight"].tolist()]
            if any(relations):
                columns.append(np.array(relations, object)[chunk["relation"]])
            writer.writerows(zip(*columns, strict=True))


def _write_npy(output: SnapshotOutput, layout: SnapshotLayout, chunks: Iterable[Chunk]) -> None:
    with ExitStack() as stack:
        files = _open_model_files(stack, output, layout, ".npy")
        for name, width in layout.widths.items():
            header = {"descr": "<f4", "fortran_order": False, "shape": (layout.vertex_count, width)}
            np.lib.format.write_array_header_1_0(files[name], header)
        for chunk in _write_ids_and_yield(stack, output, chunks):
            for name, file in files.items():
                file.write(np.ascontiguousarray(chunk.vectors[name], "<f4").data)


def _write_word2vec(
    suffix: str,
    encode: Callable[[np.ndarray], list[bytes]],
    output: SnapshotOutput,
    layout: SnapshotLayout,
    chunks: Iterable[Chunk],
) -> None:
    with ExitStack() as stack:
        files = _open_model_files(stack, output, layout, suffix)
        for name, file in files.items():
            file.write(b"%d %d\n" % (layout.vertex_count, layout.widths[name]))
        for chunk in _write_ids_and_yield(stack, output, chunks):
            words = [escape_word(vertex_id).encode() for vertex_id in chunk.ids]
            for name, file in files.items():
                lines = zip(words, encode(chunk.vectors[name]), strict=True)
                file.write(b"".join([b"%b %b\n" % line for line in lines]))


def _encode_text(vectors: np.ndarray) -> list[bytes]:
    import pyarrow as pa
    import pyarrow.compute as pc

    # Arrow formats each float32 with the fewest digits that round-trip, and releases the GIL.
    numbers = _to_list_array(vectors).cast(pa.list_(pa.string()))
    return pc.binary_join(numbers, " ").cast(pa.binary()).to_pylist()


def _encode_binary(vectors: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in vectors.astype("<f4", copy=False)]


def _write_parquet(output: SnapshotOutput, layout: SnapshotLayout, chunks: Iterable[Chunk]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(
        [
            ("id", pa.string()),
            *((name, pa.list_(pa.float32(), width)) for name, width in layout.widths.items()),
            ("degree", pa.int64()),
            ("trained_at", pa.timestamp("ms", "UTC")),
            ("event_time", pa.timestamp("us", "UTC")),
            ("space_id", pa.string()),
        ]
    )
    # Dictionary encoding and compression do not reduce the size of vector columns.
    with (
        output.open_file("vectors.parquet") as file,
        pq.ParquetWriter(
            file,
            schema,
            use_dictionary=["space_id"],
            compression="none",
            write_statistics=["id", "degree", "trained_at", "event_time", "space_id"],
        ) as writer,
    ):
        group: list[Any] = []
        for chunk in chunks:
            times = pa.array((chunk.trained_at * 1000).astype(np.int64), mask=chunk.trained_at == 0)
            vectors = (_to_list_array(chunk.vectors[name]) for name in layout.widths)
            event_time = pa.scalar(layout.get_event_time(), schema.field("event_time").type)
            constants = (
                pa.repeat(value, len(chunk.ids)) for value in (event_time, layout.space_id)
            )
            columns = [chunk.ids, *vectors, chunk.degree, times, *constants]
            group.append(pa.record_batch(columns, schema=schema))
            if len(group) * group[0].nbytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _to_list_array(vectors: np.ndarray) -> Any:
    import pyarrow as pa

    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _open_model_files(
    stack: ExitStack, output: SnapshotOutput, layout: SnapshotLayout, suffix: str
) -> dict[str, BinaryIO]:
    return {
        model: stack.enter_context(output.open_file(f"{model}{suffix}")) for model in layout.widths
    }


def _write_ids_and_yield(
    stack: ExitStack, output: SnapshotOutput, chunks: Iterable[Chunk]
) -> Iterator[Chunk]:
    """Yield `chunks`, and write their ids to three JSON arrays. `stack` closes those files."""
    file_names = "ids.json", "untrained.json", "isolated.json"
    files = [stack.enter_context(output.open_file(name)) for name in file_names]
    for file in files:
        file.write(b"[")
    for chunk in chunks:
        untrained = list(compress(chunk.ids, chunk.trained_at == 0))
        isolated = list(compress(chunk.ids, chunk.degree == 0))
        for file, ids in zip(files, (chunk.ids, untrained, isolated), strict=True):
            if ids:
                file.write((b"," if file.tell() > 1 else b"") + msgspec.json.encode(ids)[1:-1])
        yield chunk
    for file in files:
        file.write(b"]\n")


WRITERS: dict[Format, Callable[[SnapshotOutput, SnapshotLayout, Iterable[Chunk]], None]] = {
    "npy": _write_npy,
    "word2vec": partial(_write_word2vec, ".txt", _encode_text),
    "word2vec-binary": partial(_write_word2vec, ".bin", _encode_binary),
    "parquet": _write_parquet,
}
