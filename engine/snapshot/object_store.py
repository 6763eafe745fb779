"""Snapshots in S3 or an S3-compatible object store.

A snapshot is written to local disk and then uploaded. Writing `manifest.json` commits it, and no
data object is overwritten, so concurrent uploads to one prefix need no lock:

1. An upload writes a lease object and then lists the prefix. If the listing has only that lease,
   its files go directly under the prefix. Otherwise they go under its own `version-ID/`. Listings
   are strongly consistent, so at most one of several uploads takes the first branch.
2. It writes the manifest, whose `checksums` has the keys of its files, and deletes its lease.
3. It deletes the files that neither an unexpired lease nor the current manifest references. The
   manifest is read after the leases, so no upload can still commit those files.
"""

import json
import logging
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.runtime.directories import create_scratch_directory
from ripplewalk.engine.snapshot.writer import MANIFEST, parse_manifest_files

log = logging.getLogger(__name__)

_LEASE_PREFIX = "_ripplewalk-partial"
_LEASE_TIMEOUT_SECONDS = 3600
_LEASE_RENEWAL_SECONDS = 60
_VERSION_PREFIX = "version"
_VERSION_DIRECTORY = re.compile(_VERSION_PREFIX + "-[0-9a-f]{16}")
_BLOCK_BYTES = 8 << 20
_MAX_QUEUED_BYTES = 32 << 20
_REQUEST_TIMEOUT_SECONDS = 30
# URL options that from_uri parses but the S3FileSystem constructor lacks, with their alternatives.
_UNSUPPORTED_OPTIONS = {
    "tls_verify_certificates": "set tls_ca_file_path to a PEM file with the CA certificate",
    "tls_ca_dir_path": "set tls_ca_file_path to a PEM file with the CA certificates",
    "smart_defaults": "remove it; the client uses fixed timeouts and retry settings",
}


@dataclass(frozen=True)
class _Listing:
    """The direct children of a prefix, by name."""

    entries: dict[str, Any]  # pyarrow's FileInfo
    owned: set[str]  # names that an upload has written or may write
    referenced: set[str]  # names referenced by the manifest or by an unexpired lease

    @property
    def foreign(self) -> set[str]:
        return self.entries.keys() - self.owned


class S3Path:
    """An S3 object key or key prefix. The URL's query string holds pyarrow options."""

    def __init__(self, url: str) -> None:
        path, _, self._options = url.removeprefix("s3://").partition("?")
        self._path = path.rstrip("/")

    def __str__(self) -> str:
        return f"s3://{self._path}"

    def __truediv__(self, name: str) -> Self:
        child = copy(self)  # shares the client if it has been created
        child._path = f"{self._path}/{name}"
        return child

    def read_bytes(self) -> bytes:
        with (
            self._wrap_errors("read"),
            self._filesystem.open_input_stream(self._path, None) as file,
        ):
            return file.read()

    def read_manifest(self) -> bytes:
        """Return the manifest under this prefix, or empty bytes if it does not exist."""
        with self._wrap_errors("read"):
            return self._read_optional_object(MANIFEST)

    def list_directories(self) -> list[str]:
        with self._wrap_errors("list"):
            return [entry.base_name for entry in self._list_entries() if not entry.is_file]

    def get_age_seconds(self) -> float:
        """Return the seconds since the object was last modified, or 0 if that is unknown."""
        with suppress(RipplewalkError), self._wrap_errors("read"):
            if modified_at := self._filesystem.get_file_info(self._path).mtime:
                return max(time.time() - modified_at.timestamp(), 0.0)
        return 0.0

    @contextmanager
    def stage_upload(
        self, pause: Callable[[], None] = lambda: None, exclusive: bool = False
    ) -> Iterator[Path]:
        """Yield a local path to write a snapshot to, then upload it, replacing any existing one.
        `pause` is called between blocks, and may raise to abort. `exclusive` asserts that the
        prefix has no other writer: it is emptied first, so the files get no version directory."""
        with self._wrap_errors("write the snapshot"):
            self._require_no_foreign_objects()  # fail early, before the local snapshot is written
            with create_scratch_directory(Path(tempfile.gettempdir())) as scratch:
                yield scratch / "snapshot"
                listing = self._require_no_foreign_objects()
                if exclusive and listing.entries:
                    self._delete_snapshot(listing)
                else:
                    self._delete_unreferenced_objects(listing)
                self._upload_snapshot(scratch / "snapshot", pause)

    def set_latest_pointer(self, pointer_name: str, name: str) -> None:
        with self._wrap_errors("update"):
            self._put_object(pointer_name, name.encode())

    def prune_snapshots(
        self, is_candidate: Callable[[str], bool], keep_count: int, newest_name: str
    ) -> str:
        """Of the snapshots whose names match `is_candidate`, delete all but the newest
        `keep_count`. Also delete incomplete uploads older than every retained snapshot. Return the
        name of the oldest retained snapshot."""
        with self._wrap_errors("update"):
            oldest_kept = newest_name
            for name in sorted(filter(is_candidate, self.list_directories()), reverse=True):
                if (listing := (self / name)._read_listing()).foreign:
                    continue
                if MANIFEST in listing.entries and keep_count:
                    keep_count, oldest_kept = keep_count - 1, min(name, oldest_kept)
                elif MANIFEST in listing.entries or name < oldest_kept:
                    (self / name)._delete_snapshot(listing)
            return oldest_kept

    @cached_property
    def _filesystem(self) -> Any:
        from pyarrow.fs import FileSystem, S3FileSystem

        for name, _ in parse_qsl(self._options, keep_blank_values=True):
            if alternative := _UNSUPPORTED_OPTIONS.get(name):
                raise UsageError(f"cannot use {self}: option {name} is unsupported: {alternative}")
        try:
            parsed = FileSystem.from_uri(f"s3://{self._path.partition('/')[0]}?{self._options}")[0]
        except ValueError as error:
            raise UsageError(f"cannot use {self}: {error}") from None
        # Only from_uri resolves the region and AWS_ENDPOINT_URL, but its client times out after
        # 3 s and retries 30 times. The constructor takes a timeout, and makes 3 attempts.
        _, (options,) = parsed.__reduce__()
        overrides = {"request_timeout": _REQUEST_TIMEOUT_SECONDS, "allow_delayed_open": True}
        return S3FileSystem(**options | overrides)

    @contextmanager
    def _wrap_errors(self, action: str) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (OSError, ArrowException) as error:
            raise RipplewalkError(f"cannot {action} {self}: {error}") from error

    def _upload_snapshot(self, directory: Path, pause: Callable[[], None]) -> None:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        upload_id = uuid.uuid4().hex[:16]
        lease, key_prefix = f"{_LEASE_PREFIX}-{upload_id}", ""
        leased_names, renewed_at = list(manifest["checksums"]), time.time()

        def renew_lease() -> None:
            nonlocal renewed_at
            elapsed = time.time() - renewed_at
            # Half of the lease timeout is a clock skew margin.
            if elapsed > _LEASE_TIMEOUT_SECONDS / 2:
                raise RipplewalkError(f"the upload to {self} timed out after {elapsed:.0f} s")
            if elapsed > _LEASE_RENEWAL_SECONDS:
                renewed_at = time.time()
                self._write_lease(lease, leased_names)

        self._write_lease(lease, leased_names)
        try:
            listing = self._read_listing()
            if listing.entries.keys() != {lease}:
                key_prefix, leased_names = f"{_VERSION_PREFIX}-{upload_id}/", []
                self._write_lease(lease, leased_names)
                # List the unversioned files, so that they can be identified until deleted.
                listing = self._read_listing()
                object_names = listing.owned & (listing.entries.keys() | listing.referenced)
                manifest["superseded"] = sorted(filter(_is_data_file, object_names))
            for name in manifest["checksums"]:
                self._upload_file(directory / name, key_prefix + name, pause, renew_lease)
            renew_lease()
            checksums = manifest["checksums"].items()
            manifest["checksums"] = {key_prefix + name: digest for name, digest in checksums}
            self._put_object(MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
        finally:
            try:
                self._delete_unreferenced_objects(self._read_listing(released_lease=lease))
                # An upload that committed during that call skipped the files of this lease.
                self._delete_unreferenced_objects(self._read_listing())
            except OSError as error:
                log.warning("cannot delete the unreferenced objects in %s: %s", self, error)
        if key_prefix:
            log.info("%s was not empty, so its manifest lists files under %s", self, key_prefix)

    def _upload_file(self, file: Path, name: str, *block_callbacks: Callable[[], None]) -> None:
        with file.open("rb") as source, self._open_output_stream(name) as upload:
            while block := source.read(_BLOCK_BYTES):
                upload.write(block)
                if source.tell() % _MAX_QUEUED_BYTES == 0:
                    upload.flush()  # wait for queued parts: pyarrow's queue is unbounded
                for callback in block_callbacks:
                    callback()

    def _read_listing(self, released_lease: str | None = None) -> _Listing:
        entries = {entry.base_name: entry for entry in self._list_entries()}
        owned = set(filter(_VERSION_DIRECTORY.fullmatch, entries))
        referenced: set[str] = set()
        for name, entry in entries.items():
            if entry.is_file and name.startswith(_LEASE_PREFIX):
                leased_names = {name, *_parse_name_list(self._read_optional_object(name), "files")}
                owned |= leased_names
                age = time.time() - entry.mtime.timestamp()
                if name != released_lease and age < _LEASE_TIMEOUT_SECONDS:
                    referenced |= {*leased_names, name.replace(_LEASE_PREFIX, _VERSION_PREFIX)}
        manifest = self._read_optional_object(MANIFEST)
        if committed := {key.partition("/")[0] for key in parse_manifest_files(manifest)}:
            owned |= committed | _parse_name_list(manifest, "superseded")
        elif manifest:  # an unparsable manifest may reference any entry
            # pyarrow reads the size and then the body, so a concurrent commit can truncate it.
            referenced |= entries.keys() - {released_lease}
        return _Listing(entries, owned, referenced | committed)

    def _require_no_foreign_objects(self) -> _Listing:
        if (listing := self._read_listing()).foreign:
            raise UsageError(
                f"{self} contains objects that are not part of a snapshot, such as "
                f"{min(listing.foreign)!r}; specify a new prefix"
            )
        return listing

    def _write_lease(self, lease: str, object_names: Iterable[str]) -> None:
        self._put_object(lease, json.dumps({"files": sorted(object_names)}).encode())

    def _delete_unreferenced_objects(self, listing: _Listing) -> None:
        """Leases are deleted last, because they identify the other objects after a crash."""
        object_names = (listing.entries.keys() & listing.owned) - listing.referenced
        for name in sorted(object_names, key=lambda name: name.startswith(_LEASE_PREFIX)):
            is_file = listing.entries[name].is_file
            with suppress(FileNotFoundError):  # a concurrent upload deleted it
                delete = self._filesystem.delete_file if is_file else self._filesystem.delete_dir
                delete(f"{self._path}/{name}")

    def _delete_snapshot(self, listing: _Listing) -> None:
        """The manifest is deleted first, so that it never references missing files."""
        if MANIFEST in listing.entries:
            self._write_lease(_LEASE_PREFIX, listing.entries)
            self._filesystem.delete_file(f"{self._path}/{MANIFEST}")
        self._filesystem.delete_dir(self._path)

    def _read_optional_object(self, name: str) -> bytes:
        try:
            with self._filesystem.open_input_stream(f"{self._path}/{name}", None) as file:
                return file.read()
        except FileNotFoundError:
            return b""

    def _list_entries(self) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self._filesystem.get_file_info(FileSelector(self._path, allow_not_found=True))

    def _open_output_stream(self, name: str) -> Any:
        return self._filesystem.open_output_stream(f"{self._path}/{name}", compression=None)

    def _put_object(self, name: str, data: bytes) -> None:
        with self._open_output_stream(name) as upload:
            upload.write(data)


def _is_data_file(name: str) -> bool:
    return not (
        name == MANIFEST or name.startswith(_LEASE_PREFIX) or _VERSION_DIRECTORY.fullmatch(name)
    )


def _parse_name_list(document: bytes, field: str) -> set[str]:
    """Return a list field of a JSON object, or an empty set if it is missing or malformed."""
    try:
        return set(json.loads(document)[field])
    except ValueError, KeyError, TypeError:
        return set()
