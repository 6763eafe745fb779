"""Read the external vector files that --vectors specifies."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.snapshot.writer import MANIFEST
from ripplewalk.stream.evaluate.embedding import Embedding
from ripplewalk.stream.support.vector_files import (
    convert_list_column,
    read_json_ids,
    read_word2vec_binary,
    read_word2vec_text,
)

VectorTable = tuple[str, list[str], np.ndarray]  # (name, ids, vectors)


def read_external_vectors(path: Path) -> list[Embedding]:
    """Read .npy (with ids.json), .parquet or word2vec .bin. Other suffixes are word2vec text."""
    if path.is_dir():
        raise UsageError(f"--vectors must be a file, such as {path / 'deepwalk.npy'}")
    reader = {".npy": _read_npy, ".parquet": _read_parquet}.get(path.suffix.lower(), _read_word2vec)
    try:
        return [_validate_embedding(*table) for table in reader(path)]
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise UsageError(f"cannot read vectors from {path}: {error}") from None


def _validate_embedding(name: str, ids: list[str], vectors: np.ndarray) -> Embedding:
    if vectors.ndim != 2 or len(vectors) != len(ids) or not vectors.size:
        raise ValueError(
            f"expected a non-empty matrix with one row per id ({len(ids):,}), "
            f"got shape {vectors.shape}"
        )
    vectors = vectors.astype(np.float32, copy=False)
    if len(invalid_rows := np.flatnonzero(~np.isfinite(vectors).all(axis=1))):
        raise ValueError(f"the vector of {ids[invalid_rows[0]]!r} is not finite")
    if len(set(ids)) < len(ids):
        raise ValueError("the file contains duplicate ids")
    return Embedding(name, ids, vectors, is_external=True)


def _read_npy(path: Path) -> Iterator[VectorTable]:
    vectors = np.load(path)
    with path.with_name("ids.json").open("rb") as file:
        yield str(path), read_json_ids(file), vectors


def _read_parquet(path: Path) -> Iterator[VectorTable]:
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    columns = [field.name for field in table.schema if "list" in str(field.type)]
    if "id" not in table.column_names or not columns:
        raise ValueError("expected an id column and at least one column of numeric lists")
    ids = [str(vertex) for vertex in table["id"].to_pylist()]
    for column in columns:
        yield f"{path}:{column}", ids, convert_list_column(table[column])


def _read_word2vec(path: Path) -> Iterator[VectorTable]:
    read_vectors = read_word2vec_binary if path.suffix.lower() == ".bin" else read_word2vec_text
    with path.open("rb") as file:
        words, vectors = read_vectors(file)
    # Only ripplewalk snapshots, which have a manifest, percent-encode their ids.
    is_escaped = path.with_name(MANIFEST).exists()
    yield str(path), list(map(unquote, words)) if is_escaped else words, vectors
