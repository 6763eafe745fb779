"""Takes a snapshot's contents from a running engine, or exports them from a stored state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np

from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.writer import RankerContents, SnapshotContents, write_snapshot
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import CHUNK_ROWS, StateReader
from ripplewalk.engine.vectors.published import Vectors


def capture_contents(store: Store) -> SnapshotContents:
    """Copy the ids and positions of a committed state. Call on the engine's thread. While the
    engine is pinned, any thread may iterate the chunks, which copy rows during training."""
    view = store.engine.view
    live_rows = np.flatnonzero(view.ids.generations[: view.ids.row_count])

    def iter_chunks() -> Iterator[tuple[np.ndarray, Vectors]]:
        for start in range(0, len(live_rows), CHUNK_ROWS):
            rows = live_rows[start : start + CHUNK_ROWS]
            # All files share one copy, so `line` matches line1 and line2.
            yield rows, view.copy_rows(rows)

    return SnapshotContents(
        store.origin,
        deepcopy(store.head),
        dict(store.positions),
        store.engine.pending_count,
        view.ids.vertex_ids.copy(),
        view.get_degrees(np.arange(view.ids.row_count)),
        view,
        iter_chunks(),
        RankerContents.from_ranker(store.engine.ranker),
        lambda: store.head.event_time,
        is_live=True,
    )


def open_output_directory(target: Path | str) -> AbstractContextManager[Path]:
    """Yield a local `target` itself. For an S3 URL, yield a directory that is uploaded on exit."""
    return S3Path(target).stage_upload() if isinstance(target, str) else nullcontext(target)


def export_snapshot(
    state: Path,
    target: Path | str,
    file_format: Format = "npy",
    context: bool = False,
    edges: bool = False,
    report: Callable[[float, float | None], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Write a snapshot of the stored state, even while a daemon runs. Return its manifest.

    A `target` of type str is an S3 URL.
    """
    with open_output_directory(target) as directory, StateReader.open_state(state) as reader:
        reader.require_external_path(directory)
        contents = SnapshotContents(
            reader.origin,
            reader.head,
            reader.positions,
            reader.count_pending_vertices(),
            reader.vertex_ids,
            reader.compute_degrees()[0],
            reader.create_empty_vectors(),
            reader.read_vector_chunks(),
            RankerContents.from_ranker(load_ranker(reader)),
            lambda: reader.event_time,
            reader.read_edges_by_relation() if edges else None,
        )
        return write_snapshot(directory, contents, file_format, context, report)
