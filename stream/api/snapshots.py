"""Reads the vectors of a snapshot, in any export format."""

import hashlib
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.rotation import INTERVAL_PREFIX, LATEST, list_intervals
from ripplewalk.engine.snapshot.settings import parse_location
from ripplewalk.engine.snapshot.writer import MANIFEST, parse_manifest_files
from ripplewalk.stream.api.embeddings import (
    Embeddings,
    IdType,
    convert_ids,
    map_ids,
    validate_id_type,
)
from ripplewalk.stream.query.models import select_model
from ripplewalk.stream.support import vector_files

# The suffix and the parser of a model's file. Every one of these formats has its ids in ids.json.
_MATRIX_READERS: dict[Format, tuple[str, Callable[[BinaryIO], np.ndarray]]] = {
    "npy": (".npy", np.load),
    "word2vec": (".txt", lambda file: vector_files.read_word2vec_text(file)[1]),
    "word2vec-binary": (".bin", lambda file: vector_files.read_word2vec_binary(file)[1]),
}


def load_snapshot(
    path: str | os.PathLike[str], model: str | None = None, *, id_type: IdType = str
) -> Embeddings:
    """Return one model's vectors from a snapshot in any format, after verifying its checksums.

    `path` is a directory or s3://BUCKET/PREFIX. For a daemon's `snapshots.folder`, the snapshot
    that `latest` names is read. `model` defaults to the first one, and a name such as
    deepwalk_context selects context vectors. `id_type` is the type of the ids: str or int.

    Raises UsageError if `path` is not a snapshot or lacks `model`, and RipplewalkError if a file
    is missing or corrupt.

    >>> with ripplewalk.Embedder(dimensions=8) as embedder:
    ...     embedder.add_edges([(1, 2), (2, 3)])
    ...     embedder.train_pending()
    ...     embedder.export_snapshot("out")
    >>> embeddings = ripplewalk.load_snapshot("out", model="deepwalk", id_type=int)
    >>> embeddings.ids, embeddings.vectors.shape
    ([1, 2, 3], (3, 8))
    """
    validate_id_type(id_type)
    location = parse_location(os.fspath(path))
    try:
        snapshot = _open_snapshot(location if isinstance(location, Path) else S3Path(location))
        embeddings = snapshot.read_embeddings(select_model(model, snapshot.manifest.models))
    except (OSError, ValueError) as error:
        raise RipplewalkError(f"cannot read the snapshot {path}: {error}") from None
    return map_ids(embeddings, partial(convert_ids, id_type=id_type))


class _Manifest(msgspec.Struct):
    format: Format
    space_id: str
    models: dict[str, int]
    vertices: int
    checksums: dict[str, str]


@dataclass(frozen=True)
class _Snapshot:
    directory: Path | S3Path
    manifest: _Manifest

    def read_embeddings(self, model: str) -> Embeddings:
        space_id = self.manifest.space_id
        shape = self.manifest.vertices, self.manifest.models[model]
        if not self.manifest.vertices:
            return Embeddings([], np.empty(shape, np.float32), model, space_id, [], [])
        is_parquet = self.manifest.format == "parquet"
        read_columns = self._read_parquet if is_parquet else self._read_model_file
        vectors, ids, isolated_ids, untrained_ids = read_columns(model)
        if vectors.shape != shape or len(ids) != len(vectors):
            raise ValueError(
                f"{MANIFEST} declares shape {shape}, but the files have {len(ids):,} ids and "
                f"shape {vectors.shape}"
            )
        return Embeddings(ids, vectors, model, space_id, isolated_ids, untrained_ids)

    def _read_parquet(self, model: str) -> tuple[np.ndarray, list[str], list[str], list[str]]:
        import pyarrow.parquet as pq

        with self._open_file("vectors.parquet") as file:
            table = pq.ParquetFile(file).read(["id", model, "degree", "trained_at"])
        ids = table["id"].to_pylist()
        return (
            vector_files.convert_list_column(table[model]),
            ids,
            list(compress(ids, table["degree"].to_numpy() == 0)),
            list(compress(ids, table["trained_at"].is_null().to_numpy())),
        )

    def _read_model_file(self, model: str) -> tuple[np.ndarray, list[str], list[str], list[str]]:
        suffix, read_matrix = _MATRIX_READERS[self.manifest.format]
        with self._open_file(model + suffix) as file:
            vectors = read_matrix(file)
        ids, isolated_ids, untrained_ids = map(self._read_id_file, ("ids", "isolated", "untrained"))
        return vectors, ids, isolated_ids, untrained_ids

    def _read_id_file(self, stem: str) -> list[str]:
        with self._open_file(f"{stem}.json") as file:
            return vector_files.read_json_ids(file)

    @contextmanager
    def _open_file(self, name: str) -> Iterator[BinaryIO]:
        """Open `name` and verify its checksum. In S3, its key can have a version directory."""
        checksums = self.manifest.checksums
        key = next((key for key in checksums if posixpath.basename(key) == name), None)
        if key is None:
            raise ValueError(f"{MANIFEST} does not list {name}")
        path = self.directory / key
        file: Any = path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes())
        with file:
            if f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}" != checksums[key]:
                raise ValueError(
                    f"{name} does not match its checksum in {MANIFEST}: it is truncated or "
                    "modified, or the snapshot was replaced while it was read"
                )
            file.seek(0)
            yield file


def _open_snapshot(location: Path | S3Path) -> _Snapshot:
    if isinstance(location, Path) and not location.is_dir():
        cause = "is not a directory" if location.exists() else "does not exist"
        raise UsageError(f"{location} {cause}: pass the directory that contains {MANIFEST}")
    # Links are resolved once, so that all files come from one snapshot if `latest` changes.
    directory = location.resolve() if isinstance(location, Path) else location
    if not (manifest := _read_manifest(directory)) and (latest := _resolve_latest(directory)):
        directory, manifest = latest, _read_manifest(latest)
    if parse_manifest_files(manifest):
        return _Snapshot(directory, msgspec.json.decode(manifest, type=_Manifest))
    if manifest:
        raise UsageError(
            f"{location} is not a snapshot: its {MANIFEST} is truncated, or was not written by "
            "ripplewalk"
        )
    if intervals := list_intervals(location):
        raise UsageError(
            f"{location} contains {INTERVAL_PREFIX}* snapshots: pass one, such as "
            f"{location / max(intervals)}"
        )
    raise UsageError(
        f"{location} is not a snapshot: it has no {MANIFEST}. Write one with `ripplewalk export` "
        "or Embedder.export_snapshot"
    )


def _read_manifest(directory: Path | S3Path) -> bytes:
    """Return the manifest of `directory`, or empty bytes if it has none."""
    if isinstance(directory, S3Path):
        return directory.read_manifest()
    return (directory / MANIFEST).read_bytes() if (directory / MANIFEST).exists() else b""


def _resolve_latest(directory: Path | S3Path) -> Path | S3Path | None:
    """Return the target of `latest`: a symbolic link, or in S3 an object that contains a name."""
    if isinstance(directory, Path):
        return (directory / LATEST).resolve() if (directory / LATEST).is_dir() else None
    try:
        return directory / (directory / LATEST).read_bytes().decode()
    except RipplewalkError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
