"""The specification of each model. No other code branches on a model's name.

The specs are separate from the training code so that exports and replicas need not load Numba.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ModelSpec:
    name: str
    trainer: str  # its subclass of `models.base.Model`, as module:class within `engine.models`
    # Negatives are drawn in proportion to degree ** negative_power. The papers use 0.75, but a
    # flatter distribution separates low-degree vertices sooner.
    negative_power: float
    side_count: int = 2  # vectors per vertex: the vertex vector, and usually a context vector
    has_context: bool = True
    publishes_sum: bool = False  # publishes vertex + context vector, which reduces noise
    directional: bool = False  # whether source vectors are trained against target context vectors
    # Whether links of an undirected graph are scored by cosine, which outperforms the dot product.
    scores_by_cosine: bool = False
    draws_by_importance: bool = False  # whether vertices are sampled according to line.importance
    # Whether only out-edges train the vertex vector, and only in-edges train the context vector.
    second_order_only: bool = False

    def is_published_as_sum(self, directed: bool) -> bool:
        """Whether the published vector is vertex + context. If `second_order_only` and `directed`,
        a sink's vertex vector and a source's context vector are noise, so neither suffices."""
        return self.publishes_sum or (directed and self.second_order_only)


_DEEPWALK = ModelSpec(
    "deepwalk", "deepwalk:NegativeDeepWalk", 0.3, publishes_sum=True, scores_by_cosine=True
)
# The hierarchical model stores the Huffman tree's inner-node vectors in side 1 of each row.
HIERARCHICAL = replace(
    _DEEPWALK, trainer="hierarchical:HierarchicalDeepWalk", has_context=False, publishes_sum=False
)
_LINE = ModelSpec("line2", "line:SecondOrder", 0.45, directional=True, draws_by_importance=True)
_LINE1 = replace(
    _LINE,
    name="line1",
    trainer="line:FirstOrder",
    side_count=1,
    has_context=False,
    directional=False,
)
_LINE2 = replace(_LINE, second_order_only=True)
_JOINT = replace(_LINE, name="line_joint", trainer="line:Joint")
SPECS = {spec.name: spec for spec in (_DEEPWALK, _LINE1, _LINE2, _JOINT)}
# Embeddings that are the concatenation of several models' L2-normalized vectors.
COMBINED = {"line": ("line1", "line2")}
