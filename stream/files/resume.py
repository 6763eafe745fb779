"""Identifies a file by a hash of the prefix already read, so that it resumes after a rename."""

import hashlib
import logging
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from io import BufferedIOBase
from itertools import chain, count
from typing import Any, NamedTuple, Self

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Batch, Events
from ripplewalk.engine.store.schema import Counters
from ripplewalk.stream.decode.rules import DecodeResult
from ripplewalk.stream.files.blocks import InputFile
from ripplewalk.stream.support.byte_streams import read_chunks, transcode_chunks

log = logging.getLogger(__name__)

Position = dict[str, Any]
CHECKSUM_ROW_COUNT = 16
_TAIL_BYTES = 1 << 14
_HEAD_BYTES = 4096
_MAX_EARLIER_RUNS = 32
_MAX_PATHS = 32
_CHECKPOINT_KEYS = ("bytes", "lines", "sha256", "head", "open", "taken", "has_removals", "counters")
_SKIPPED_MESSAGE = (
    "%s: skipped %s bytes that were read from %s. To apply them again, pipe them to stdin."
)


class FileIdentity(NamedTuple):
    """The metadata that distinguishes a file from another with the same content."""

    mtime_ns: int
    size: int
    inode: int


def add_position_counters(
    batch: Batch, counters: Counters, positions: Mapping[str, Position]
) -> Batch:
    """Add to the batch's position the values that `counters` will have once it is applied.
    A batch without events keeps the values in `positions`, so that removals stay detectable."""
    if batch.position is None:
        return batch
    values = {
        "applied": counters.applied + len(batch.events),
        "removals": counters.removals + batch.events.removal_count,
        "expired_edges": counters.expired_edges,
    }
    if not batch.events:
        values = positions.get(batch.source, {}).get("counters", values)
    return replace(batch, position={"counters": values} | batch.position)


@dataclass
class Cursor:
    """The read position in a file, with the checksums that identify the prefix already read."""

    source: str
    path: str = ""
    first_checksums: list[int] = field(default_factory=list)  # checksums of the first rows
    earlier_positions: list[Position] = field(default_factory=list)  # end positions of earlier runs
    last_checksums: list[int] = field(default_factory=list)  # checksums of the last lines
    byte_offset: int = 0
    line_count: int = 0  # count of complete lines, or of Parquet rows
    # The bytes after the cursor that an earlier run read as an unterminated last line.
    unterminated_line: bytes = b""
    is_last_line_applied: bool = False  # whether the unterminated line produced an edge
    has_edges: bool = False  # whether the file has produced an edge
    has_removals: bool = False  # whether the file has produced a remove or erase event
    # The identity of each file that was read as this source, keyed by path.
    files: dict[str, FileIdentity] = field(default_factory=dict)
    head: bytes = b""
    digest: Any = field(default_factory=hashlib.sha256)

    def copy(self) -> Self:
        return replace(self, digest=self.digest.copy())

    def consume_bytes(self, data: bytes, lines: int = 0) -> None:
        self.head += data[: _HEAD_BYTES - len(self.head)]
        self.digest.update(data)
        self.byte_offset += len(data)
        if lines:
            self.record_lines(data[-_TAIL_BYTES:], lines)

    def record_lines(self, tail: bytes, lines: int) -> None:
        self.line_count += lines
        self.last_checksums = (
            self.last_checksums + _compute_line_checksums(tail)[-CHECKSUM_ROW_COUNT:]
        )[-CHECKSUM_ROW_COUNT:]

    def advance_to_offset(self, stream: BufferedIOBase, size: int) -> None:
        while self.byte_offset < size and (
            data := stream.read(min(1 << 20, size - self.byte_offset))
        ):
            self.consume_bytes(data)

    def build_batch(
        self, decoded: DecodeResult, unterminated_bytes: int = 0, is_last_line_applied: bool = False
    ) -> Batch:
        """Build a batch. Its position is None until the file produces an edge, so that the file
        can be retried with other settings."""
        events, rejects, ignored = decoded
        self.has_edges |= bool(self.path and len(events))
        self.has_removals |= events.removal_count > 0
        position = {
            "path": self.path,
            "bytes": self.byte_offset,
            "lines": self.line_count,
            "sha256": self.digest.hexdigest(),
            "head": _compute_head_keys(self.head)[-1] if self.head else "",
            "open": unterminated_bytes,
            "taken": is_last_line_applied,
            "opening": self.first_checksums,
            "closing": self.last_checksums,
            "earlier": self.earlier_positions,
            "has_removals": self.has_removals,
            "files": self.files,
        }
        stored = position if self.has_edges else None
        return Batch(self.source, events, stored, rejects, ignored, time.monotonic())


class FilePositionIndex:
    """The stored file positions. Each matches at most one file per run, so that two identical
    parts of a directory are both applied.

    `repeated_lines` is input.repeated_lines. `counters` are the state's counters, which change as
    batches are applied. If `counters` is None, no file is rejected as ambiguous.
    """

    def __init__(
        self,
        positions: Mapping[str, Position],
        repeated_lines: str | None = None,
        counters: Counters | None = None,
    ) -> None:
        self._stored = {key: value for key, value in positions.items() if key.startswith("file:/")}
        self._repeated_lines, self._counters = repeated_lines, counters
        self._source_count = len(positions)
        self._claimed: set[str] = set()
        self._by_head: dict[str, list[tuple[str, Position]]] = defaultdict(list)
        self._by_path: dict[str, set[str]] = defaultdict(set)
        self._identities_by_path: dict[str, list[FileIdentity]] = defaultdict(list)
        for source, position in self._stored.items():
            self._by_path[position["path"]].add(source)
            for checkpoint in (position, *position["earlier"]):
                self._by_head[checkpoint["head"]].append((source, checkpoint))
            for path, identity in self._get_files(source).items():
                self._identities_by_path[path].append(identity)

    def transcode_positions(self, opened: InputFile, encoding: str) -> None:
        """Convert this path's positions that hash undecoded bytes, as releases before 0.3.0 did
        for a file in another encoding, to positions in the file's UTF-8 form."""
        for source in self._by_path[opened.source.removeprefix("file:")]:
            position, raw, decoded = self._stored[source], Cursor(""), Cursor("")
            opened.stream.seek(0)
            raw.advance_to_offset(opened.stream, position["bytes"])
            if raw.digest.hexdigest() != position["sha256"]:
                continue
            opened.stream.seek(0)
            chunks = read_chunks(opened.stream, raw.byte_offset)
            for data in transcode_chunks(chunks, encoding, opened.name):
                decoded.consume_bytes(data)
            opened.stream.seek(raw.byte_offset - position["open"])
            position = self._stored[source] = position | {
                "bytes": decoded.byte_offset,
                "sha256": decoded.digest.hexdigest(),
                "head": _compute_head_keys(decoded.head)[-1],
                "open": len(opened.stream.read(position["open"]).decode(encoding).encode()),
            }
            self._by_head[position["head"]].append((source, position))

    def resume_file(
        self, opened: InputFile, first_rows: bytes, text: Iterable[bytes]
    ) -> Generator[tuple[Batch, float], None, Cursor]:
        """Seek past the prefix of the file that is already in the graph, and return its cursor.

        `text` yields all rows as lines. It is read only to check for an edit of a known file.
        A file with no new bytes may yield an empty batch, whose position records its identity.
        """
        path, stream = opened.source.removeprefix("file:"), opened.stream
        status = os.fstat(opened.file.fileno())
        identity = FileIdentity(status.st_mtime_ns, status.st_size, status.st_ino)
        names = (opened.source + (f" ({n})" if n > 1 else "") for n in count(1))
        cursor = Cursor(next(name for name in names if name not in self._stored), path)
        cursor.first_checksums, cursor.files = (
            _compute_line_checksums(first_rows)[:CHECKSUM_ROW_COUNT],
            {path: identity},
        )
        source, checkpoint = self._select_match(path, identity, stream)
        stream.seek(checkpoint.get("bytes", 0))
        has_new_bytes = not checkpoint or bool(stream.read(1))
        known_files = self._get_files(source) if checkpoint else {}
        other_files = [item for item in known_files.items() if item[0] != path]
        files = dict([*other_files, (path, identity)][-_MAX_PATHS:])
        if checkpoint is self._stored.get(source):
            cursor.source, cursor.last_checksums, cursor.files = (
                source,
                checkpoint.get("closing", []),
                files,
            )
            previous_checkpoint = {
                key: checkpoint[key] for key in _CHECKPOINT_KEYS if key in checkpoint
            }
            cursor.earlier_positions = [*checkpoint["earlier"], previous_checkpoint][
                -_MAX_EARLIER_RUNS:
            ]
        elif has_new_bytes and self._repeated_lines != "apply":
            self._check_prefix_is_unmodified(path, chain([first_rows], text))
        self._claimed.add(cursor.source)
        if not has_new_bytes and known_files.get(path) != identity:
            position = self._stored[source] = self._stored[source] | {"files": files}
            yield Batch(source, Events.from_columns([], []), position), 0
        stream.seek(0)
        if checkpoint:
            log.info(
                _SKIPPED_MESSAGE, path, f"{checkpoint['bytes']:,}", self._stored[source]["path"]
            )
            cursor.advance_to_offset(stream, checkpoint["bytes"] - checkpoint["open"])
            cursor.line_count, cursor.is_last_line_applied, cursor.has_edges = (
                checkpoint["lines"],
                checkpoint["taken"],
                True,
            )
            cursor.has_removals = checkpoint.get("has_removals", False)
            cursor.unterminated_line = stream.read(checkpoint["open"])
            stream.seek(cursor.byte_offset)
        return cursor

    def _select_match(
        self, path: str, identity: FileIdentity, stream: BufferedIOBase
    ) -> tuple[str, Position]:
        """Return the source and checkpoint to resume from: the longest match of the same file,
        or else of any file. Both are empty if the file must be read from its start."""
        matches = self._find_matches(path, stream)
        for source, checkpoint in reversed(matches):
            if self._is_same_file(source, path, identity):
                return source, checkpoint
        if not matches or self._repeated_lines == "apply":
            return "", {}
        source, checkpoint = matches[-1]
        if self._repeated_lines is None and self._is_skip_ambiguous(checkpoint):
            raise UsageError(
                f"{path} begins with the {checkpoint['bytes']:,} bytes that an earlier run read "
                f"from {self._stored[source]['path']}. With removals, erases or expiry in this "
                "state, skipping those lines and applying them again can produce different graphs. "
                "If they are new events, as in a daily change file, use "
                "--set input.repeated_lines=apply. "
                "If the file is a copy or a rotated log, use --set input.repeated_lines=skip."
            )
        return source, checkpoint

    def _find_matches(self, path: str, stream: BufferedIOBase) -> list[tuple[str, Position]]:
        """Return each unclaimed (source, checkpoint) that matches a prefix, shortest first."""
        stream.seek(0)
        checkpoints = (
            entry
            for key in _compute_head_keys(stream.read(_HEAD_BYTES))
            for entry in self._by_head[key]
        )
        candidates = [entry for entry in checkpoints if entry[0] not in self._claimed]
        # The last entry has priority. Ties prefer a file's latest checkpoint, then the same `path`.
        candidates.sort(
            key=lambda entry: (entry[1]["bytes"], "path" in entry[1], entry[1].get("path") == path)
        )
        stream.seek(0)
        probe, matches = Cursor(""), []
        for source, checkpoint in candidates:
            probe.advance_to_offset(stream, checkpoint["bytes"])
            if probe.digest.hexdigest() == checkpoint["sha256"]:
                matches.append((source, checkpoint))
        return matches

    def _get_files(self, source: str) -> dict[str, FileIdentity]:
        files = self._stored[source].get("files", {})
        return {path: FileIdentity(*values) for path, values in files.items()}

    def _is_same_file(self, source: str, path: str, current: FileIdentity) -> bool:
        """Whether the file was read as `source`, and has since only been renamed or appended to."""
        if not (files := self._get_files(source)):  # the position predates state format 3
            return path == self._stored[source]["path"] and len(self._by_path[path]) == 1
        if current in files.values():
            return True
        # If the path has contained other content since then, the file was overwritten.
        if (stored := files.get(path)) is None or stored != max(self._identities_by_path[path]):
            return False
        if current.size == stored.size:  # a remount can change the inode
            return current.mtime_ns == stored.mtime_ns
        return current.size > stored.size and current.inode == stored.inode

    def _is_skip_ambiguous(self, checkpoint: Position) -> bool:
        """Return whether events since `checkpoint` may have undone the lines that it covers."""
        if (counters := self._counters) is None:
            return False
        if (
            stored_counters := checkpoint.get("counters")
        ) is None:  # the position predates state format 3
            return self._source_count > 1 or counters.removals > 0
        if counters.removals > stored_counters["removals"]:
            return True
        # A later add can undo a removal. Expiry with no later event was caused by these lines.
        has_expired = counters.expired_edges > stored_counters["expired_edges"]
        return bool(
            counters.applied > stored_counters["applied"]
            and (checkpoint["has_removals"] or has_expired)
        )

    def _check_prefix_is_unmodified(self, path: str, text: Iterable[bytes]) -> None:
        """Raise UsageError if `text` contains most of the first or last rows previously read from
        `path`. All of `text` is searched, since rows may have been sorted, prepended or removed."""
        positions = [self._stored[source] for source in self._by_path[path] - self._claimed]
        samples = [
            set(position.get(key, [])) for position in positions for key in ("opening", "closing")
        ]
        expected = set().union(*samples)
        matched = expected and expected.intersection(
            chain.from_iterable(map(_compute_line_checksums, text))
        )
        if any(2 * len(sample & matched) > len(sample) for sample in samples):
            raise UsageError(
                f"{path} was edited within the rows that this state has read, so reading it again "
                "would add those edges twice. Put the new or corrected rows in a separate file, "
                "or start a new state. To add all rows anyway, rename the file."
            )


def _compute_line_checksums(text: bytes) -> list[int]:
    return list(map(zlib.crc32, filter(None, text.splitlines())))


def _compute_head_keys(head: bytes) -> list[str]:
    """Return checksums of the first 1, 2, 4... bytes, used as index keys for stored positions."""
    sizes = (1 << power for power in range(len(head).bit_length()))
    return [f"{size}:{zlib.crc32(head[:size]):08x}" for size in sizes]
