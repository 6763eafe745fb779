"""The inputs of QueryService: the views of one embedding space, and the process's statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ripplewalk.engine.vectors.views import NeighbourView, VectorView
from ripplewalk.stream.search.nearest import NearestNeighbourSearch

if TYPE_CHECKING:
    from ripplewalk.engine.ranker.query import RankerView


@dataclass(frozen=True, eq=False)
class EmbeddingSpace:
    """One embedding space. The server rebuilds its indexes when this object is replaced."""

    id: str
    vectors: VectorView
    graph: NeighbourView | None = None  # None on a replica
    ranker: RankerView | None = None  # required only for recommendations
    create_search: Callable[[VectorView, int, float], NearestNeighbourSearch] = (
        NearestNeighbourSearch  # shards use a subclass
    )


@dataclass(frozen=True)
class ServerStatistics:
    """Statistics for the page and for `Freshness`. None means unknown to this process."""

    role: str = "writer"  # "writer", "standby" or "replica"
    vertices: int = 0
    edges: int | None = None
    events: int | None = None  # the count of applied events, or of feed records on a replica
    rejected: int | None = None
    walks: int | None = None
    lag: int | None = None  # the consumer lag in records
    pending_vertices: int | None = None
    freshness_seconds: float | None = None  # recent delay from reading an edge to training it
    link_auc: Mapping[str, float] = field(default_factory=dict)
    # Recall@20 of recent new edges, for "ranker" and "popularity". Empty until enough are tested.
    recommend_recall: Mapping[str, float] = field(default_factory=dict)
