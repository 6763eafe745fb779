"""Determines which records the change feed must publish: changed vectors, and tombstones."""

from collections.abc import Iterator
from itertools import compress

import numpy as np

from ripplewalk.engine.graph.vertex_ids import VertexIdArray
from ripplewalk.engine.model_specs import COMBINED
from ripplewalk.engine.ranker.activity import Activity, get_summaries
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.vectors.views import GraphView
from ripplewalk.stream.changefeed.drift import PopularityDriftDetector, VectorDriftDetector
from ripplewalk.stream.changefeed.messages import VertexRecord, encode_record

_UNCHECKED = -1
_CHUNK_ROWS = 1 << 16  # limits the number of ids decoded to Python strings at once


class Outbox:
    """Tracks unpublished rows. One background thread reads the running engine without a lock.

    Every id that the topic may hold is in `_vertex_ids` (by row) or in `_unmapped_ids`.
    Each unmapped id gets a row again or a tombstone, so no deleted vertex remains in the topic.
    """

    def __init__(self, view: GraphView, activity: Activity, space_id: str, distance: float) -> None:
        self._view, self._activity, self._space_id = view, activity, space_id
        capacity = len(view.ids.generations)
        self._drift = VectorDriftDetector(capacity, distance)
        self._popularity = PopularityDriftDetector(capacity)
        self._due = reserve_array(capacity, np.bool_)
        self._was_isolated = reserve_array(capacity, np.bool_)
        self._generations = reserve_array(capacity, np.int64)
        self._vertex_ids = VertexIdArray(capacity)
        self._unmapped_ids: set[str] = set()
        self._change_cursor = 0

    def mark_all_rows_unpublished(self) -> np.ndarray:
        """Mark every row as unpublished, and return the rows."""
        rows = np.arange(self._view.ids.row_count)
        self._due[rows] = True
        self._drift.mark_rows_unpublished(rows)
        return rows

    def schedule_overwrite(self, ids: list[str], deleted: bool) -> None:
        """Republish ids whose latest record, a tombstone if `deleted`, came from another writer."""
        absent = self._map_to_rows(ids)
        if deleted:
            self._unmapped_ids.difference_update(absent)
        else:
            self._unmapped_ids.update(absent)

    def scan_changes(self) -> list[str]:
        """Mark changed rows as due, and return the ids that need a tombstone."""
        ids = self._view.ids
        changed, self._change_cursor = self._view.get_changed_rows(self._change_cursor)
        self._due[changed] = True
        deleted_ids: list[str] = []
        while True:
            rows = np.flatnonzero(self._due[: ids.row_count])
            # Generations are read before ids, so the next call detects a reassignment in between.
            generations = ids.generations[rows]
            differs = generations != self._generations[rows]
            rows, generations = rows[differs], generations[differs]
            for start in range(0, len(rows), _CHUNK_ROWS):
                chunk = slice(start, start + _CHUNK_ROWS)
                self._assign_rows(
                    rows[chunk], ids.vertex_ids[rows[chunk]].tolist(), generations[chunk]
                )
            if not self._unmapped_ids:
                return deleted_ids
            unmapped_ids, self._unmapped_ids = list(self._unmapped_ids), set()
            deleted_ids += self._map_to_rows(unmapped_ids)

    def get_due_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows to examine now, and the rows whose first training is pending."""
        rows = np.flatnonzero(self._due[: self._view.ids.row_count])
        untrained = self._view.trained_at[rows] == 0
        is_deferred = untrained & self._view.is_pending(rows)
        is_deferred &= self._generations[rows] > 0
        return rows[~is_deferred], rows[is_deferred]

    def encode_changed_rows(self, rows: np.ndarray) -> Iterator[tuple[str, bytes]]:
        """Yield (id, value) for each of `rows` that has changed, and mark it as published."""
        vectors = self._view
        trained_at, isolated = vectors.trained_at[rows], vectors.is_isolated(rows)
        models, contexts = (
            [name for name in vectors.widths if name not in COMBINED],
            vectors.scorer.context_models,
        )
        published = {model: vectors.get_embeddings(model, rows) for model in models}
        context = {
            model: vectors.get_context_vectors(model, rows) for model in models if model in contexts
        }
        all_vectors = [*published.values(), *context.values()]
        summaries = get_summaries(self._activity, rows)
        # Generations are checked after the vectors are read, so the vectors match the cached ids.
        is_current = self._view.ids.generations[rows] == self._generations[rows]
        self._due[rows[is_current]] = False
        changed = self._drift.detect_drift(rows, all_vectors) | (
            isolated != self._was_isolated[rows]
        )
        changed |= self._popularity.detect_drift(rows, summaries)
        send = is_current & (self._generations[rows] > 0) & changed
        send &= np.all([np.isfinite(matrix).all(axis=1) for matrix in all_vectors], axis=0)
        self._drift.mark_rows_published(rows[send], [matrix[send] for matrix in all_vectors])
        self._popularity.mark_rows_published(rows[send], summaries[send])
        self._was_isolated[rows[send]] = isolated[send]
        self._drift.mark_rows_unpublished(
            rows[trained_at == 0]
        )  # always publish the first training
        for index, vertex_id in zip(
            np.flatnonzero(send).tolist(), self._vertex_ids[rows[send]], strict=True
        ):
            if vertex_id:
                vertex = VertexRecord(
                    space_id=self._space_id,
                    trained_at=float(trained_at[index]) or None,
                    vectors=_serialize_row(published, index),
                    context=_serialize_row(context, index),
                    isolated=bool(isolated[index]),
                    activity=summaries[index].tobytes(),
                )
                yield vertex_id, encode_record(vertex)

    def _map_to_rows(self, vertex_ids: list[str]) -> list[str]:
        """Mark the `vertex_ids` that the engine has as unpublished, and return the others."""
        vertex_ids = list(dict.fromkeys(vertex_ids))
        rows = self._view.ids.get_rows(vertex_ids)
        known = (rows >= 0).tolist()
        known_ids = [
            vertex_id for vertex_id, is_known in zip(vertex_ids, known, strict=True) if is_known
        ]
        self._assign_rows(rows[rows >= 0], known_ids, _UNCHECKED)
        return [
            vertex_id for vertex_id, is_known in zip(vertex_ids, known, strict=True) if not is_known
        ]

    def _assign_rows(
        self, rows: np.ndarray, vertex_ids: list, generations: np.ndarray | int
    ) -> None:
        is_assigned = rows < len(self._vertex_ids)
        pairs = zip(
            self._vertex_ids[rows[is_assigned]], compress(vertex_ids, is_assigned), strict=True
        )
        self._unmapped_ids.update(
            previous for previous, vertex_id in pairs if previous not in (None, vertex_id)
        )
        self._vertex_ids.assign_ids(rows, vertex_ids)
        self._generations[rows] = generations
        self._due[rows] = True
        self._drift.mark_rows_unpublished(rows)


def _serialize_row(matrices: dict[str, np.ndarray], index: int) -> dict[str, bytes]:
    return {model: matrix[index].astype("<f4").tobytes() for model, matrix in matrices.items()}
