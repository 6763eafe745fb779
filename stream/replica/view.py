"""A read replica's in-memory VectorView of one embedding space."""

import numpy as np

from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.engine.model_specs import COMBINED
from ripplewalk.engine.ranker.activity import RECORD, SUMMARY, create_activity, import_summaries
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.vectors.dirty_rows import DirtyRows
from ripplewalk.engine.vectors.published import concatenate_normalized_vectors
from ripplewalk.engine.vectors.scoring import LinkScorer
from ripplewalk.engine.vectors.views import compute_dot_products
from ripplewalk.stream.changefeed.messages import VertexRecord

_ROW_OVERHEAD_BYTES = 200 + RECORD.itemsize  # per-row memory for the id and the activity record


class ReplicaView:
    """A view for one writer thread and concurrent readers. Its arrays are never reallocated."""

    scorer: LinkScorer  # set from the writer's status record, before this view is served

    def __init__(self, widths: dict[str, int], max_bytes: int) -> None:
        """`widths` has the vector length of each model in the change feed."""
        capacity = max_bytes // (4 * sum(widths.values()) + _ROW_OVERHEAD_BYTES)
        self.epoch = 0  # the highest writer epoch among the applied records
        self.ids = IdTable(capacity)
        self.widths = widths
        self.trained_at = reserve_array(capacity, np.float64)
        self._published = {name: reserve_array((capacity, widths[name]), "<f4") for name in widths}
        self._context: dict[str, np.ndarray] = {}
        self._isolated = reserve_array(capacity, np.bool_)
        self.activity = create_activity(capacity)
        self._dirty = DirtyRows(capacity)

    @property
    def contexts(self) -> frozenset[str]:
        """The models whose context vectors have been received."""
        return frozenset(self._context)

    def estimate_memory_bytes(self, vertices: dict[str, VertexRecord]) -> int:
        """Return the memory use in bytes after a `put_vertices` of `vertices`."""
        new = int(np.count_nonzero(self.ids.get_rows(list(vertices)) < 0))
        rows = self.ids.row_count + max(new - len(self.ids.free_rows), 0)
        contexts = self.contexts.union(*(vertex.context for vertex in vertices.values()))
        vector_bytes = sum(
            table[:1].nbytes * (1 + (model in contexts)) for model, table in self._published.items()
        )
        return rows * (vector_bytes + _ROW_OVERHEAD_BYTES)

    def put_vertices(self, vertices: dict[str, VertexRecord]) -> None:
        vertex_ids, values = list(vertices), list(vertices.values())
        rows = self.ids.get_rows(vertex_ids)
        new = np.flatnonzero(rows < 0)
        rows[new] = self.ids.allocate_rows(len(new))
        for model, table in self._published.items():
            table[rows] = _decode_matrix([value.vectors[model] for value in values])
            if indices := [index for index, value in enumerate(values) if model in value.context]:
                if model not in self._context:
                    self._context[model] = reserve_array(table.shape, table.dtype)
                contexts = [values[index].context[model] for index in indices]
                self._context[model][rows[indices]] = _decode_matrix(contexts)
        self._isolated[rows] = [value.isolated for value in values]
        self.trained_at[rows] = [value.trained_at or 0 for value in values]
        import_summaries(
            self.activity, rows, np.frombuffer(b"".join(v.activity for v in values), SUMMARY)
        )
        # Ids are assigned last, so that no reader finds an id before its vectors are written.
        self.ids.assign_new_generations(
            rows[new].tolist(), [vertex_ids[index] for index in new.tolist()]
        )
        self._mark_rows_dirty(rows)

    def erase_vertices(self, vertex_ids: list[str]) -> None:
        rows = self.ids.get_rows(vertex_ids)
        rows = rows[rows >= 0]
        self.ids.assign_new_generations(rows.tolist(), [None] * len(rows))
        for table in (self.trained_at, *self._published.values(), *self._context.values()):
            table[rows] = 0
        self.activity.records[rows] = 0
        self.ids.free_rows += rows.tolist()
        self._mark_rows_dirty(rows)

    def get_embeddings(self, model: str, rows: np.ndarray) -> np.ndarray:
        if model in COMBINED:
            return concatenate_normalized_vectors(
                self.get_embeddings(part, rows) for part in COMBINED[model]
            )
        return self._published[model][rows]

    def get_context_vectors(self, model: str, rows: np.ndarray) -> np.ndarray:
        return self._context[model][rows]

    compute_dot_products = compute_dot_products

    def is_isolated(self, rows: np.ndarray) -> np.ndarray:
        return self._isolated[rows]

    def get_changed_rows(self, mark: int) -> tuple[np.ndarray, int]:
        return self._dirty.get_changed_rows(mark, self.ids)

    def _mark_rows_dirty(self, rows: np.ndarray) -> None:
        if len(rows):
            self._dirty.mark_rows_dirty(rows)
            self._dirty.advance_version()


def _decode_matrix(vectors: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(vectors), "<f4").reshape(len(vectors), -1)
