"""Link scores. Queries, replicas, the live AUC, surprises and `evaluate` all use this scorer.

Every score is a dot product of a factor of the source with a factor of the target, so one matrix
product ranks all targets of a source. docs/method.md lists the score of each model.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ripplewalk.engine.model_specs import COMBINED, SPECS
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.published import l2_normalize

# The source and target factors of a set of vertices: a link scores left[src] . right[dst].
LinkFactors = tuple[np.ndarray, np.ndarray]

_CHUNK_PAIRS = 1024


class Scorable(Protocol):
    """The vectors of an engine, of a replica, or of a chunk of a stored state."""

    def get_embeddings(self, model: str, rows: np.ndarray, /) -> np.ndarray:
        """Return a float32 copy of the embeddings of `rows`."""

    def get_context_vectors(self, model: str, rows: np.ndarray, /) -> np.ndarray:
        """Return the context vectors of `rows`, for a model in the scorer's `context_models`."""


@dataclass(frozen=True)
class LinkScorer:
    directed: bool
    context_models: frozenset[str]  # the models whose context vectors it reads
    default_model: str

    @classmethod
    def from_settings(cls, settings: EngineSettings) -> LinkScorer:
        directed, specs = settings.graph.directed, settings.specs.values()
        contexts = (
            spec.name
            for spec in specs
            if spec.has_context and (directed or not spec.scores_by_cosine)
        )
        preferred = [
            spec.name for spec in specs if (spec.directional if directed else spec.scores_by_cosine)
        ]
        return cls(directed, frozenset(contexts), min(preferred or settings.models[:1]))

    def is_directional(self, model: str) -> bool:
        """Whether `model` scores a to b differently from b to a."""
        return self.directed and any(
            SPECS[component].directional for component in COMBINED.get(model, [model])
        )

    def score_links(
        self, vectors: Scorable, model: str, src: np.ndarray, dst: np.ndarray
    ) -> np.ndarray:
        """Score the links from `src` to `dst`. A higher score means a more probable link."""
        scores = np.empty(len(src), np.float32)
        for start in range(0, len(src), _CHUNK_PAIRS):
            chunk = slice(start, start + _CHUNK_PAIRS)
            left = self._compute_factor(vectors, model, src[chunk], is_target=False)
            right = self._compute_factor(vectors, model, dst[chunk], is_target=True)
            scores[chunk] = np.einsum("ij,ij->i", left, right)
        return scores

    def compute_factors(self, vectors: Scorable, model: str, rows: np.ndarray) -> LinkFactors:
        return (
            self._compute_factor(vectors, model, rows, is_target=False),
            self._compute_factor(vectors, model, rows, is_target=True),
        )

    def _compute_factor(
        self, vectors: Scorable, model: str, rows: np.ndarray, is_target: bool
    ) -> np.ndarray:
        """Return source or target factors. Where possible, their product is the training score."""
        if model in COMBINED:
            return np.hstack(
                [
                    self._compute_factor(vectors, component, rows, is_target)
                    for component in COMBINED[model]
                ]
            )
        is_directional = model in self.context_models and self.is_directional(model)
        if is_directional and is_target:
            return vectors.get_context_vectors(model, rows)
        vertex_vectors = vectors.get_embeddings(model, rows)
        if model not in self.context_models:
            return l2_normalize(vertex_vectors) if SPECS[model].scores_by_cosine else vertex_vectors
        context = vectors.get_context_vectors(model, rows)
        if SPECS[model].is_published_as_sum(self.directed):
            vertex_vectors = vertex_vectors - context
        if is_directional:
            return vertex_vectors
        # The mean of vertex . context over both orders of the pair.
        return (
            np.hstack((context, vertex_vectors))
            if is_target
            else np.hstack((vertex_vectors, context)) / 2
        )


def compute_cosine_factors(vectors: np.ndarray) -> LinkFactors:
    """Return the factors for external vectors, whose training objective is unknown."""
    scaled = l2_normalize(vectors)
    return scaled, scaled
