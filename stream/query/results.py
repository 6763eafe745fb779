"""The results of QueryService. They are also the HTTP response bodies."""

from pydantic import BaseModel, ConfigDict


class DocumentedModel(BaseModel):
    # A command uses few of these models, so each validator is built at its first use.
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)


class Freshness(DocumentedModel):
    as_of: float
    """When this response was created, in Unix seconds."""
    lag: int | None
    """Records that were not yet read."""
    pending_vertices: int | None
    """Vertices with pending training."""
    seconds: float | None
    """The recent latency from reading an edge to training on it."""


class QueryResult(DocumentedModel):
    space_id: str
    """Vectors are comparable only within one space and one model."""
    freshness: Freshness


class Vertex(DocumentedModel):
    id: str
    trained_at: float | None
    """When training last updated the vector, in Unix seconds. Null if the vertex is untrained."""
    isolated: bool
    """Whether the vertex has no edge to another. Similarity searches omit isolated vertices."""
    pending: bool | None
    """Whether the vertex has pending training. Null on a replica."""


class VertexVector(Vertex):
    vector: list[float]


class VectorsResult(QueryResult):
    model: str
    vectors: list[VertexVector]
    """The known ids, in request order."""
    unknown: list[str]


class IdsResult(QueryResult):
    ids: list[str]
    """In storage order, including untrained and isolated vertices."""
    next_cursor: str | None
    """The `cursor` of the next page, or null on the last page."""


class SimilarVertex(Vertex):
    score: float
    """Cosine similarity of the current vectors."""


class SimilarResult(QueryResult):
    model: str
    query: Vertex | None
    exact: bool
    """False if an approximate index selected the candidates."""
    similar: list[SimilarVertex]


class Recommendation(DocumentedModel):
    id: str
    score: float
    """Higher for a more probable link. Scores are comparable only within one response."""


class RecommendResult(QueryResult):
    recommended: list[Recommendation]
    """In descending order of score."""
    exact: bool
    """False when only a shortlist was scored."""
    unknown: list[str]
    """The ids in `id`, `recent` and `candidates` that are not in the graph."""


class ScoreResult(QueryResult):
    model: str
    directional: bool
    """Whether the order of a pair matters. False on an undirected graph, and for a model whose
    vectors do not encode direction."""
    scores: list[float | None]
    """One per pair, higher for a more probable link. Null if an id is unknown or untrained."""
    unknown: list[str]
    untrained: list[str]


class NeighboursResult(QueryResult):
    id: str
    degree: int
    neighbours: list[str]


class MapResult(QueryResult):
    model: str
    points: list[tuple[str, float, float]]
    """Id, x and y."""
    placed: list[tuple[str, float, float]]
    """Id, x and y of each requested `id` that is trained and is not in the sample."""
