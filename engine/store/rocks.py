"""A RocksDB wrapper with sequence-numbered atomic writes, checked scans and descriptive errors.

RocksDB reports no error when a write-ahead log is missing or truncated. Each write therefore stores
its sequence number in a ring of keys, and the file SYNCED records that of the last synced write.
A gap in the ring, or a ring that ends before SYNCED, indicates lost writes.
"""

import os
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import rocksdict

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.open_files import reserve_descriptors
from ripplewalk.engine.store.marker import (
    create_corruption_error,
    get_store_directories,
    list_shard_directories,
)

# Keys with this prefix use a separate column family: their values are large and incompressible, and
# would otherwise be rewritten by every compaction of the graph.
ROW = b"v"
_RING = b"#"
_RING_SIZE = 1024
_SYNCED = "SYNCED"
_MEGABYTE = 1 << 20
_OPEN_TIMEOUT_SECONDS = 60
# Errors caused by the environment, which must not be reported as corruption of the state.
_ENVIRONMENT_ERRORS = ("Permission denied", "Too many open files", "No space left")

Pair = tuple[bytes, bytes]


class RocksStore:
    """An open store. Use `RocksStore.open_for_writing` or `RocksStore.open_for_reading`."""

    def __init__(self, directory: Path, database: rocksdict.Rdict) -> None:
        self.directory = directory
        self._database = database
        self._rows = database.get_column_family("rows")
        self._sequence_number = 0
        self._failure: RipplewalkError | None = None

    @classmethod
    @contextmanager
    def open_for_writing(cls, directory: Path, create: bool = False) -> Iterator[RocksStore]:
        """Open for writing. Recovery rewrites files, so validate with `open_for_reading` first."""
        try:
            rocks = cls(
                directory, _open_database(directory, rocksdict.AccessType.read_write(), create)
            )
        except Exception as error:  # rocksdict raises no more specific type
            raise _create_write_error(directory, error) from error
        try:
            rocks._sequence_number = max(rocks._read_sequence_numbers(), default=0)
            yield rocks
        finally:
            rocks._close()

    @classmethod
    @contextmanager
    def open_for_reading(cls, directory: Path, has_marker: bool = True) -> Iterator[RocksStore]:
        """Open a point-in-time view, without blocking a writer or modifying the directory."""
        deadline = time.monotonic() + _OPEN_TIMEOUT_SECONDS
        resolved_path = (
            directory.resolve()
        )  # a symlink such as `latest` may be retargeted concurrently
        get_directories = get_store_directories if has_marker else lambda root: [root]
        while True:
            # rocksdict writes to any directory that it opens, so open a directory of symlinks. If a
            # writer concurrently deletes a linked file, the open fails and is retried.
            with tempfile.TemporaryDirectory(prefix="ripplewalk-") as symlink_directory:
                initial_sizes = _list_file_sizes(*get_directories(resolved_path))
                for name, path in {path.name: path for path in initial_sizes}.items():
                    if name != "rocksdict-config.json":
                        Path(symlink_directory, name).symlink_to(path)
                try:
                    rocks = cls._open_and_validate(directory, Path(symlink_directory))
                    break
                except Exception as error:
                    cause = str(error).replace(symlink_directory, str(directory))
                    if (
                        any(pattern in cause for pattern in _ENVIRONMENT_ERRORS)
                        or time.monotonic() > deadline
                    ):
                        raise RipplewalkError(f"cannot read {directory}: {cause}") from error
                    if _list_file_sizes(*get_directories(resolved_path)) == initial_sizes:
                        raise create_corruption_error(directory, cause) from error
        try:
            yield rocks
        finally:
            rocks._close()

    @classmethod
    def _open_and_validate(cls, directory: Path, symlink_directory: Path) -> RocksStore:
        text = (symlink_directory / _SYNCED).read_bytes()
        last_synced = int(text[:20]) if text[:20].isdigit() else 0
        if text != _format_synced_line(last_synced):
            raise ValueError(f"{_SYNCED} is corrupt")
        rocks = cls(
            directory,
            _open_database(symlink_directory, rocksdict.AccessType.read_only(False), create=False),
        )
        sequence_numbers = rocks._read_sequence_numbers()
        last_written = max(sequence_numbers, default=0)
        if last_written < last_synced or sequence_numbers != set(
            range(max(last_written - _RING_SIZE, 0) + 1, last_written + 1)
        ):
            raise ValueError(
                "stored writes are missing, so a write-ahead log (*.log) or the MANIFEST "
                "is corrupt, truncated or deleted"
            )
        return rocks

    def scan_prefix(self, prefix: bytes, start: bytes = b"") -> Iterator[Pair]:
        """Yield the key-value pairs under `prefix` in key order. Raise if they are corrupt."""
        cursor = (self._rows if prefix.startswith(ROW) else self._database).iter()
        cursor.seek(start or prefix)
        while cursor.valid() and (key := cursor.key()).startswith(prefix):
            yield key, cursor.value()
            cursor.next()
        try:
            cursor.status()
        except Exception as error:
            raise create_corruption_error(self.directory, error) from error

    def write_batch(
        self,
        pairs: Iterable[tuple[bytes, bytes | None]],
        clear: Iterable[Pair] = (),
        sync: bool = False,
    ) -> None:
        """Atomically delete the key ranges in `clear`, then write `pairs`. None deletes a key.

        With `sync`, this write and all earlier writes survive a power failure.
        """
        if self._failure:
            raise self._failure
        batch = rocksdict.WriteBatch(raw_mode=True)
        families = {ROW: self._database.get_column_family_handle("rows")}
        try:
            for start, stop in clear:
                batch.delete_range(start, stop)
            for key, value in pairs:
                if value is None:
                    batch.delete(key, families.get(key[:1]))
                else:
                    batch.put(key, value, families.get(key[:1]))
        finally:
            families.clear()  # a handle referenced by a traceback would keep the store locked
        sequence_number = self._sequence_number + 1
        batch.put(_RING + b"%d" % (sequence_number % _RING_SIZE), b"%d" % sequence_number)
        options = rocksdict.WriteOptions()
        options.sync = sync
        with self._record_write_failure():
            self._database.write(batch, options)
            self._sequence_number = sequence_number
            if sync:
                self._write_synced_file(sequence_number)

    def flush(self) -> None:
        """Flush the write-ahead log to SST files, which open faster."""
        with self._record_write_failure():
            self._rows.flush()  # flush rows first: a flushed sequence number implies flushed rows
            self._database.flush()

    def compact_files(self) -> None:
        """Rewrite every file without deleted or overwritten values. Thread-safe."""
        self.flush()
        options = rocksdict.CompactOptions()
        options.set_exclusive_manual_compaction(False)
        options.set_bottommost_level_compaction(
            rocksdict.BottommostLevelCompaction.force_optimized()
        )
        with self._record_write_failure():
            # rocksdict discards the compaction status, so only this counter reveals a failure.
            error_count = self._database.property_int_value("rocksdb.background-errors")
            for family in (self._database, self._rows):
                family.compact_range(None, None, options)
            if self._database.property_int_value("rocksdb.background-errors") != error_count:
                raise OSError("a compaction failed; see the RocksDB file LOG for the cause")

    def _read_sequence_numbers(self) -> set[int]:
        return {int(value) for _, value in self.scan_prefix(_RING)}

    def _write_synced_file(self, sequence_number: int) -> None:
        # Only the file's creation is synced. A stale sequence number only weakens the check.
        descriptor = os.open(self.directory / _SYNCED, os.O_WRONLY | os.O_CREAT, 0o666)
        with os.fdopen(descriptor, "wb", buffering=0) as file:
            is_new = not os.fstat(descriptor).st_size
            file.write(_format_synced_line(sequence_number))
            if is_new:
                os.fsync(descriptor)

    @contextmanager
    def _record_write_failure(self) -> Iterator[None]:
        """After a failed write, memory is ahead of the disk, so every later write must fail too."""
        try:
            yield
        except Exception as error:
            self._failure = _create_write_error(self.directory, error)
            raise self._failure from error

    def _close(self) -> None:
        # Closing flushes, which fails again after a failed write. That error was already raised.
        for family in (self._rows, self._database):
            with suppress(Exception):
                family.close()


def get_disk_bytes(directory: Path) -> int:
    """Return the size in bytes of a store, including its shards."""
    return sum(_list_file_sizes(directory, *list_shard_directories(directory)).values())


def _list_file_sizes(*directories: Path) -> dict[Path, int]:
    """Return the size of each file, omitting files and directories deleted concurrently."""
    sizes = {}
    for directory in directories:
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in directory.iterdir():
                with suppress(FileNotFoundError):
                    sizes[path] = path.stat().st_size
    return sizes


def _format_synced_line(sequence_number: int) -> bytes:
    return b"%020d %08x\n" % (sequence_number, zlib.crc32(b"%d" % sequence_number))


def _create_write_error(directory: Path, cause: Exception) -> RipplewalkError:
    return RipplewalkError(
        f"cannot write to the state in {directory}: {cause}. Previously stored data is intact"
    )


def _open_database(directory: Path, access: rocksdict.AccessType, create: bool) -> rocksdict.Rdict:
    reserve_descriptors(directory)
    options = _create_options(rocksdict.DBCompressionType.lz4())
    options.create_if_missing(create)
    options.create_missing_column_families(create)
    # Both column families flush together, so that only one short write-ahead log is live.
    options.set_atomic_flush(True)
    options.set_max_total_wal_size(64 * _MEGABYTE)
    # With every file held open, a reader can still read those that a compaction deletes.
    options.set_max_open_files(-1)
    options.set_wal_recovery_mode(rocksdict.DBRecoveryMode.point_in_time())
    # Incremental syncing shortens the fsync of a commit, which holds the GIL.
    options.set_wal_bytes_per_sync(_MEGABYTE)
    options.set_bytes_per_sync(_MEGABYTE)
    options.set_keep_log_file_num(2)
    options.set_max_log_file_size(_MEGABYTE)
    options.set_max_manifest_file_size(4 * _MEGABYTE)
    options.set_stats_dump_period_sec(0)
    options.set_stats_persist_period_sec(0)
    families = {"default": options, "rows": _create_options(rocksdict.DBCompressionType.none())}
    return rocksdict.Rdict(str(directory), options, families, access)


def _create_options(compression: rocksdict.DBCompressionType) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_block_size(64 * 1024)
    table.disable_cache()  # all reads are sequential scans, which need no block cache
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(compression)
    options.set_write_buffer_size(32 * _MEGABYTE)
    options.set_max_write_buffer_number(3)
    return options
