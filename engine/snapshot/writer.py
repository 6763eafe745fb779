"""Writes a snapshot atomically: a directory of vector files and a manifest."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Self
from zipfile import ZipFile

import numpy as np

from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.ranker.activity import (
    COUNTER_COUNT,
    RECENT_NEIGHBOUR_COUNT,
    compute_decayed_counts,
)
from ripplewalk.engine.ranker.network import get_named_layers
from ripplewalk.engine.ranker.ranker import Ranker
from ripplewalk.engine.runtime.directories import write_directory_atomically
from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.engine.snapshot.formats import (
    WRITERS,
    Chunk,
    SnapshotLayout,
    SnapshotOutput,
    write_edges,
)
from ripplewalk.engine.store import schema
from ripplewalk.engine.store.saved_settings import describe_training
from ripplewalk.engine.times import to_datetime
from ripplewalk.engine.vectors.published import Vectors

MANIFEST = "manifest.json"
_MANIFEST_KIND = "ripplewalk snapshot"
_ALL_ROWS = slice(None)  # selects all rows of a chunk; unlike an index array, a slice makes no copy
_RANKER_CHUNK_ROWS = 1 << 14


@dataclass(frozen=True)
class RankerContents:
    """A point-in-time copy of the weights. `records`, like the vectors, is read when written."""

    arrays: dict[str, np.ndarray]
    records: np.ndarray
    clock: float

    @classmethod
    def from_ranker(cls, ranker: Ranker) -> Self:
        arrays = {"model": np.array(ranker.model), "mixing": ranker.mixing.copy()}
        for network, parameters in ranker.get_networks().items():
            arrays |= {
                f"{network}_{name}": weights
                for name, weights in get_named_layers(parameters.copy()).items()
            }
        return cls(arrays, ranker.activity.records, float(ranker.activity.clock[0]))


def write_ranker(out: BinaryIO, contents: RankerContents, rows: np.ndarray) -> None:
    """Write `contents` to `out` sequentially and close it. `rows` are the snapshot's vertices.

    A batch job uses the file, `ranker.npz`, with the vectors to reproduce /v1/recommend.
    """
    # Recent neighbours are stored as row + 1. One added after the ids were copied maps to -1.
    index_by_row = np.full(rows.max(initial=0) + 3, -1, "<i4")
    index_by_row[rows + 1] = np.arange(len(rows))
    columns: dict[str, Any] = {
        "counts": (
            "<f4",
            COUNTER_COUNT,
            lambda records: compute_decayed_counts(records, contents.clock),
        ),
        "partners": (
            "<i4",
            RECENT_NEIGHBOUR_COUNT,
            lambda records: index_by_row.take(records["partners"], mode="clip"),
        ),
    }
    with out, ZipFile(out, "w") as archive:
        for name, array in contents.arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
        for name, (dtype, width, get_column) in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                header = {"descr": dtype, "fortran_order": False, "shape": (len(rows), width)}
                np.lib.format.write_array_header_1_0(file, header)
                for start in range(0, len(rows), _RANKER_CHUNK_ROWS):
                    records = contents.records[rows[start : start + _RANKER_CHUNK_ROWS]]
                    file.write(get_column(records).astype(dtype).tobytes())


@dataclass(frozen=True)
class SnapshotContents:
    """The input of `write_snapshot`. Ids, degrees and counts are from the same point in time."""

    origin: schema.Origin
    head: schema.Head
    positions: dict[str, Any]
    pending_count: int
    vertex_ids: VertexIdArray  # vertex ids, indexed by row
    degree: np.ndarray  # vertex degrees, indexed by row
    models: Vectors  # used only for the names and widths of the models
    chunks: Iterable[tuple[np.ndarray, Vectors]]  # pairs of rows and the vectors of those rows
    ranker: RankerContents
    get_event_time: Callable[[], float | None]  # upper bound on the event times in the chunks read
    edges: Iterable[np.ndarray] | None = None
    is_live: bool = (
        False  # True if training continues, so `get_event_time` may increase with each chunk
    )


def write_snapshot(
    target: Path,
    contents: SnapshotContents,
    file_format: Format,
    context: bool,
    report: Callable[[float, float | None], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write a snapshot to `target`, replacing any existing one. Return its manifest."""
    head, widths = contents.head, dict(contents.models.widths)
    context_models = [name for name in widths if context and contents.models.has_context(name)]

    @cache
    def get_event_time() -> datetime | None:
        seconds = contents.get_event_time()
        return None if seconds is None else to_datetime(seconds)

    context_widths = {f"{name}_context": widths[name] for name in context_models}
    layout = SnapshotLayout(
        head.vertices, widths | context_widths, get_event_time, contents.origin.space_id
    )
    manifest: dict[str, Any] = {
        "kind": _MANIFEST_KIND,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "event_time": None,
        "format": file_format,
        "space_id": contents.origin.space_id,
        "models": layout.widths,
        "vertices": head.vertices,
        "edges": head.edges,
        "total_weight": head.total_weight,
        **({"relations": head.relations.names} if head.relations.has_named_relations else {}),
        "events_applied": head.counters.applied,
        "pending_vertices": contents.pending_count,
        "untrained_vertices": 0,
        "positions": contents.positions,
        **describe_training(contents.origin),
    }

    def iter_chunks() -> Iterator[Chunk]:
        done = 0
        for rows, vectors in contents.chunks:
            ids: list[Any] = contents.vertex_ids[rows].tolist()
            columns = vectors.get_all_embeddings(_ALL_ROWS)
            columns |= {
                f"{name}_context": vectors.get_context_vectors(name, _ALL_ROWS)
                for name in context_models
            }
            schema.require_finite(columns, ids)
            yield Chunk(ids, columns, contents.degree[rows], vectors.trained_at)
            manifest["untrained_vertices"] += int(np.count_nonzero(vectors.trained_at == 0))
            done += len(rows)
            report(done, head.vertices)

    with write_directory_atomically(target, "snapshot", is_snapshot) as directory:
        output, source = SnapshotOutput(directory), iter_chunks()
        # Write the ranker first, so that `get_event_time` also covers the events in its records.
        write_ranker(
            output.open_file("ranker.npz"), contents.ranker, contents.vertex_ids.get_used_rows()
        )
        if (
            contents.is_live and file_format == "parquet"
        ):  # the first row needs the final event_time
            source = spool_chunks(source, directory, lambda: report(head.vertices, head.vertices))
        WRITERS[file_format](output, layout, source)
        if final_event_time := get_event_time():
            manifest["event_time"] = final_event_time.isoformat()
        if contents.edges is not None:
            write_edges(
                output.open_file("edges.csv"),
                contents.vertex_ids,
                contents.edges,
                head.relations.names,
            )
        manifest["checksums"] = output.get_checksums()
        (directory / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="ascii")
    return manifest


def is_snapshot(directory: Path) -> bool:
    """Return whether `directory` is a snapshot that contains only the files in its manifest."""
    try:
        return {path.name for path in directory.iterdir()} <= parse_manifest_files(
            (directory / MANIFEST).read_bytes()
        )
    except OSError:
        return False


def parse_manifest_files(manifest: bytes) -> set[str]:
    """Return the file names in `manifest`, or an empty set if it is not a snapshot manifest."""
    try:
        fields = json.loads(manifest)
        return {MANIFEST, *fields["checksums"]} if fields["kind"] == _MANIFEST_KIND else set()
    except ValueError, KeyError, TypeError:
        return set()


def spool_chunks(
    chunks: Iterable[Chunk], directory: Path, pause: Callable[[], None]
) -> Iterator[Chunk]:
    """Consume all `chunks` before yielding the first. `pause` is called after each yield.

    The vectors are spooled to disk for Parquet, whose first row needs the event time after the
    last copy.
    """
    with TemporaryFile(dir=directory) as file:
        buffered = []
        for chunk in chunks:
            for vectors in chunk.vectors.values():
                np.save(file, vectors)
            buffered.append((replace(chunk, vectors={}), list(chunk.vectors)))
        file.seek(0)
        for chunk, model_names in buffered:
            yield replace(chunk, vectors={name: np.load(file) for name in model_names})
            pause()
