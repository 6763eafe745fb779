"""Request models and HTTP-only response models. They also generate the OpenAPI document."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ripplewalk.engine.events import MAX_ID_BYTES
from ripplewalk.engine.settings import Section
from ripplewalk.stream.decode.values import RowErrors, read_ids
from ripplewalk.stream.query.results import DocumentedModel, QueryResult
from ripplewalk.stream.query.space import ServerStatistics

MAX_BODY_BYTES = 2 << 20
MAX_IDS = 1000
MAX_PAGE_IDS = 10_000  # maximum `k` of /v1/ids
MAX_PAIRS = 10_000
MAX_LIST_LENGTH = 10_000  # maximum length of `exclude` and of `candidates`
MAX_RESULTS = 1000


def _parse_id(value: Any) -> Any:
    """Convert `value` to an id. As in a record, 42, 42.0 and "42" are the same vertex."""
    errors: RowErrors = {}
    [text] = read_ids([value], "the id", "", errors)
    if errors:
        raise ValueError(errors[0])
    return text


Id = Annotated[str, Field(max_length=MAX_ID_BYTES), BeforeValidator(_parse_id)]
Count = Annotated[int, Field(ge=1, le=MAX_RESULTS)]
Component = Annotated[float, Field(ge=-1e30, le=1e30, allow_inf_nan=False)]


class ModelRequest(Section):
    model: str | None = Field(None, max_length=64)
    """The model: deepwalk, line, line1, line2 or line_joint. The response names the one used."""


class VectorsRequest(ModelRequest):
    ids: list[Id] = Field(min_length=1, max_length=MAX_IDS, fail_fast=True)


Relations = Annotated[list[Annotated[str, Field(max_length=64)]] | None, Field(max_length=64)]


class SimilarOptions(ModelRequest):
    k: Count = 10
    """The maximum number of results."""
    prefix: str = Field("", max_length=MAX_ID_BYTES)
    """Return only ids that start with this prefix."""
    exclude_neighbours: bool = False
    """Exclude the neighbours of `id`. A replica does not support this."""
    relations: Relations = None
    """With exclude_neighbours, the relations whose edges apply. By default, all relations."""
    exact: bool = False
    """Compare with every vertex, regardless of the graph's size."""


class SimilarToId(SimilarOptions):
    id: Id


class SimilarRequest(SimilarOptions):
    id: Id | None = None
    vector: list[Component] | None = Field(None, fail_fast=True)

    @model_validator(mode="after")
    def _validate_query(self) -> Self:
        if (self.id is None) == (self.vector is None):
            raise ValueError("specify either id or vector")
        if self.exclude_neighbours and self.id is None:
            raise ValueError("exclude_neighbours needs an id: a vector has no neighbours")
        return self


class RecommendOptions(Section):
    k: Count = 10
    """The maximum number of results."""
    prefix: str = Field("", max_length=MAX_ID_BYTES)
    """Return only ids that start with this prefix."""
    exact: bool = False
    """Score every vertex, regardless of the graph's size."""
    id: Id | None = None
    """The source vertex. If it is omitted or unknown, the results are the most popular targets."""
    relations: Relations = None
    """Exclude the neighbours of `id` through these relations. By default, all relations."""


class RecommendRequest(RecommendOptions):
    recent: list[Id] = Field([], max_length=MAX_IDS, fail_fast=True)
    """Recently viewed ids, oldest first. They affect the scores and are excluded from results."""
    exclude: list[Id] = Field([], max_length=MAX_LIST_LENGTH, fail_fast=True)
    """Ids to exclude from the results."""
    candidates: list[Id] | None = Field(None, max_length=MAX_LIST_LENGTH, fail_fast=True)
    """Rank only these ids."""


def _parse_pair(value: Any) -> Any:
    if isinstance(value, dict) and "src" in value and "dst" in value:
        return value["src"], value["dst"]
    return value


class ScoreRequest(ModelRequest):
    pairs: list[Annotated[tuple[Id, Id], BeforeValidator(_parse_pair)]] = Field(
        min_length=1, max_length=MAX_PAIRS, fail_fast=True
    )
    """Candidate links, each as [src, dst] or as an object with src and dst."""


class SnapshotRequest(Section):
    """An empty request. Settings fix the directory and format, which `latest` readers rely on."""


class Error(DocumentedModel):
    detail: str
    """The error message."""


class UnknownIdsError(Error):
    unknown: list[str]


class SurprisesResult(QueryResult):
    surprises: list[dict[str, Any]]


class Status(DocumentedModel):
    space_id: str | None
    models: dict[str, int]
    """The length of each model's vectors."""
    problems: list[str]
    """The reasons that the process is not ready."""
    figures: ServerStatistics
    as_of: float
