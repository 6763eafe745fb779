"""The published vectors: the one definition used by snapshots, queries and the change feed.

A vertex's published vector depends on its own row alone, so any chunk of rows can be published.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ripplewalk.engine.model_specs import COMBINED
from ripplewalk.engine.runtime.half import to_float32
from ripplewalk.engine.settings import EngineSettings


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A zero row stays zero."""
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]
    return vectors / np.maximum(lengths, np.float32(1e-30))


def concatenate_normalized_vectors(components: Iterable[np.ndarray]) -> np.ndarray:
    """Build the vectors of a COMBINED model from those of its component models."""
    return np.concatenate([l2_normalize(component) for component in components], axis=-1)


class Vectors:
    """A thread-safe reader of the columns of a vector table, or of a chunk of its rows."""

    def __init__(self, settings: EngineSettings, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns
        self.specs, self._dimensions = settings.specs, settings.dimensions
        self._directed = settings.graph.directed
        self.widths = dict.fromkeys(self.specs, settings.dimensions) | {
            name: len(components) * settings.dimensions
            for name, components in COMBINED.items()
            if self.specs.keys() >= set(components)
        }
        # When training last updated each row, in Unix seconds, or 0 if it is untrained.
        self.trained_at = columns["trained_at"]

    def has_context(self, model: str) -> bool:
        return model in self.specs and self.specs[model].has_context

    def get_embeddings(self, model: str, rows: Any) -> np.ndarray:
        if model in COMBINED:
            return concatenate_normalized_vectors(
                self.get_embeddings(component, rows) for component in COMBINED[model]
            )
        vertex_vectors = self._read_side(model, rows, 0)
        if self.specs[model].is_published_as_sum(self._directed):
            return vertex_vectors + self.get_context_vectors(model, rows)
        return vertex_vectors

    def get_all_embeddings(self, rows: Any) -> dict[str, np.ndarray]:
        """Return every model's embeddings. A combined model's components are converted once."""
        embeddings = {model: self.get_embeddings(model, rows) for model in self.specs}
        combined = (name for name in self.widths if name in COMBINED)
        return embeddings | {
            name: concatenate_normalized_vectors(
                embeddings[component] for component in COMBINED[name]
            )
            for name in combined
        }

    def get_context_vectors(self, model: str, rows: Any) -> np.ndarray:
        """Return the context vectors of `rows`. `model` must have context vectors."""
        return self._read_side(model, rows, 1)

    def _read_side(self, model: str, rows: Any, side: int) -> np.ndarray:
        return to_float32(self.columns[model][rows, side, : self._dimensions])
