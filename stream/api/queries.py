"""The query methods of `Embedder` and `Client`. Both validate arguments by the HTTP schema."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import batched
from typing import Any, Literal, NamedTuple
from uuid import UUID

import numpy as np
from pydantic import BaseModel, ValidationError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.api.embeddings import (
    Embeddings,
    IdType,
    convert_ids,
    map_ids,
    validate_id_type,
)
from ripplewalk.stream.query.errors import UnknownVertexError
from ripplewalk.stream.support.terminal import format_count, format_validation_message
from ripplewalk.stream.tables.columns import get_column_role
from ripplewalk.stream.web import schema

type QueryName = Literal["find_similar", "recommend_links", "score_links"]


class ScoredVertex(NamedTuple):
    """One result of `find_similar` or `recommend_links`."""

    id: Any
    score: float


class Queries(ABC):
    """As in a record, the ids 42, 42.0 and "42" in an argument are the same vertex."""

    def __init__(self, id_type: IdType) -> None:
        self._id_type = validate_id_type(id_type)

    @abstractmethod
    def _fetch_vectors(self, ids: list[str] | None, model: str | None) -> Embeddings:
        """Return the vectors of `ids` in order, or of all vertices for None. Raise
        UnknownVertexError with every unknown id."""

    @abstractmethod
    def _run_query(self, name: QueryName, request: BaseModel) -> Any:
        """Return the result of the `QueryService` method `name` for the fields of `request`."""

    def get_vectors(self, ids: Iterable[Any] | None = None, model: str | None = None) -> Embeddings:
        """Return the vectors of `ids` in that order, or of all vertices.

        `model` is deepwalk, line, line1, line2 or line_joint; by default, the first that is
        trained. Raises UnknownVertexError if any id is not in the graph.
        """
        model = _validate_request(schema.ModelRequest, model=model).model
        embeddings = self._fetch_vectors(None if ids is None else parse_ids(ids), model)
        if untrained_count := len(set(embeddings.untrained) - set(embeddings.isolated)):
            warnings.warn(
                f"the result has {format_count(untrained_count, 'untrained vector')} with random "
                "values, listed in `.untrained`: call train_pending, or wait for the daemon",
                stacklevel=2,
            )
        return map_ids(embeddings, partial(convert_ids, id_type=self._id_type))

    def find_similar(
        self,
        id: Any = None,
        k: int = 10,
        *,
        vector: Iterable[float] | None = None,
        model: str | None = None,
        prefix: str = "",
        exclude_neighbours: bool = False,
        relations: Iterable[str] | None = None,
        exact: bool = False,
    ) -> list[ScoredVertex]:
        """Return the `k` vertices with the highest cosine similarity to `id`, or to `vector`.

        `prefix` selects results by id. `exclude_neighbours` omits the neighbours of `id`, through
        `relations` if given. `exact` bypasses a daemon's approximate index. Raises
        UnknownVertexError or UntrainedVertexError if `id` has no trained vector.
        """
        request = _validate_request(
            schema.SimilarRequest,
            id=_to_scalar(id),
            k=_to_scalar(k),
            vector=None if vector is None else _to_list(vector),
            model=model,
            prefix=prefix,
            exclude_neighbours=exclude_neighbours,
            relations=None if relations is None else _to_list(relations),
            exact=exact,
        )
        return self._convert_results(self._run_query("find_similar", request).similar)

    def recommend_links(
        self,
        id: Any = None,
        k: int = 10,
        *,
        prefix: str = "",
        relations: Iterable[str] | None = None,
        recent: Iterable[Any] = (),
        exclude: Iterable[Any] = (),
        candidates: Iterable[Any] | None = None,
        exact: bool = False,
    ) -> list[ScoredVertex]:
        """Return the `k` most probable next links of `id`. An unknown id gets popular targets.

        `recent` has recently viewed ids, oldest first. They, `exclude`, and the neighbours of
        `id` (through `relations` if given) are omitted. `prefix` and `candidates` restrict the
        results, and `exact` scores every vertex rather than a shortlist.
        """
        request = _validate_request(
            schema.RecommendRequest,
            id=_to_scalar(id),
            k=_to_scalar(k),
            prefix=prefix,
            relations=None if relations is None else _to_list(relations),
            recent=_to_list(recent),
            exclude=_to_list(exclude),
            candidates=None if candidates is None else _to_list(candidates),
            exact=exact,
        )
        return self._convert_results(self._run_query("recommend_links", request).recommended)

    def score_links(
        self, pairs: Iterable[Sequence[Any]], model: str | None = None
    ) -> list[float | None]:
        """Return a score for each (src, dst) in `pairs`, higher for a more probable link.

        `pairs` may be a frame of two columns, or one whose names include src and dst or aliases.
        A pair with an unknown or untrained id gets None. Raises UnknownVertexError if every pair
        has an unknown id.
        """
        rows = zip(*_select_pair_columns(pairs), strict=True) if _is_frame(pairs) else pairs
        scores: list[float | None] = []
        unknown_ids: list[str] = []
        has_known_pair = False
        for chunk in batched(_to_list(rows), schema.MAX_PAIRS, strict=False):
            chunk_pairs = [pair if isinstance(pair, dict) else _to_list(pair) for pair in chunk]
            request = _validate_request(schema.ScoreRequest, pairs=chunk_pairs, model=model)
            try:
                scores += self._run_query("score_links", request).scores
                has_known_pair = True
            except UnknownVertexError as error:
                scores += [None] * len(chunk)
                unknown_ids += error.ids
        if unknown_ids and not has_known_pair:
            raise UnknownVertexError(list(dict.fromkeys(unknown_ids)))
        return scores

    def _convert_results(self, results: Sequence[Any]) -> list[ScoredVertex]:
        ids = convert_ids([result.id for result in results], self._id_type)
        return list(map(ScoredVertex, ids, (result.score for result in results), strict=True))


def _to_scalar(value: Any) -> Any:
    """Convert a NumPy scalar or a UUID to the JSON type that the schema accepts."""
    if isinstance(value, np.generic):
        return value.item()
    return str(value) if isinstance(value, UUID) else value


def _to_list(values: Any) -> list[Any]:
    """Return the elements of `values`. A string or another scalar is a list of one element."""
    if _is_frame(values):  # iteration would yield its labels or its columns
        raise UsageError(f"expected one column of values, not a {type(values).__name__}")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    return list(map(_to_scalar, values.to_pylist() if hasattr(values, "to_pylist") else values))


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def _select_pair_columns(frame: Any) -> list[list[Any]]:
    names = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
    name_by_role = {get_column_role(str(name)): name for name in names}
    if {"src", "dst"} <= name_by_role.keys():
        names = [name_by_role["src"], name_by_role["dst"]]
    elif len(names) != 2:
        raise UsageError(f"pairs must have two columns, or src and dst, but has {names}")
    return [_to_list(frame[name]) for name in names]


def parse_ids(ids: Iterable[Any]) -> list[str]:
    """Validate `ids` as a record's are validated, and return them as text."""
    return [
        vertex_id
        for chunk in batched(_to_list(ids), schema.MAX_IDS, strict=False)
        for vertex_id in _validate_request(schema.VectorsRequest, ids=chunk).ids
    ]


def _validate_request[Request: BaseModel](request_type: type[Request], **fields: Any) -> Request:
    try:
        return request_type(**fields)
    except ValidationError as error:
        details = error.errors()[0]
        message = format_validation_message(details["msg"])
        if details["loc"]:
            message = f"{details['loc'][0]}: {message} (got {repr(details['input'])[:100]})"
        raise UsageError(message) from None
