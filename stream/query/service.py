"""Queries on one embedding space, whether its view is live, stored or a replica's.

Queries do not block the writer, so a row can be reassigned to another vertex during a query.
Each query therefore checks its rows' ids again after it has read their vectors.
"""

import secrets
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.vectors.views import NeighbourView
from ripplewalk.stream.query import results
from ripplewalk.stream.query.errors import (
    NO_GRAPH_MESSAGE,
    UnknownVertexError,
    UnsupportedQueryError,
    UntrainedVertexError,
)
from ripplewalk.stream.query.models import select_model
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.search.projection import Projection


class QueryService:
    """Answers queries; thread-safe. Arguments match the HTTP fields, without their limits.

    A search among `exact_below` or more vertices uses an index, which a background thread updates
    with `index_share` of one core until `close`. By default every search is exact.
    """

    def __init__(
        self,
        space: EmbeddingSpace,
        get_statistics: Callable[[], ServerStatistics] = ServerStatistics,
        exact_below: int = sys.maxsize,
        index_share: float = 1.0,
    ) -> None:
        self.space, self._vectors, self._get_statistics = space, space.vectors, get_statistics
        self.search = space.create_search(space.vectors, exact_below, index_share)
        self.close = self.search.close
        self._projections: dict[str, Projection] = {}
        # Row numbers differ between processes, so a cursor identifies the service that issued it.
        self._cursor_prefix = f"{secrets.token_hex(8)}-"
        if space.ranker:
            # Imported here because it loads Numba, which the other queries do not need.
            from ripplewalk.stream.search.recommend import Recommender

            self._recommender = Recommender(space.vectors, space.ranker, self.search)

    def get_metadata(self) -> dict[str, Any]:
        """Return the fields that every result has."""
        statistics = self._get_statistics()
        freshness = results.Freshness(
            as_of=time.time(),
            lag=statistics.lag,
            pending_vertices=statistics.pending_vertices,
            seconds=statistics.freshness_seconds,
        )
        return {"space_id": self.space.id, "freshness": freshness}

    def get_vectors(self, ids: list[str], model: str | None = None) -> results.VectorsResult:
        """Return the vectors of the known `ids`. At least one must be known."""
        model = self.resolve_model(model)
        rows = self._vectors.ids.get_rows(ids)
        known = np.flatnonzero(rows >= 0)
        # Read trained_at first: a client that cached an old vector with a new time would keep it.
        vertices = self._describe_vertices([ids[index] for index in known], rows[known])
        vectors = self._vectors.get_embeddings(model, rows[known])
        matches = [
            results.VertexVector(**vertex, vector=vector.tolist())
            for index, vertex, vector in zip(known, vertices, vectors, strict=True)
            if self._vectors.ids.vertex_ids[rows[index]] == ids[index]
        ]
        matched_ids = {vertex.id for vertex in matches}
        unknown = self._confirm_unknown_ids(id for id in ids if id not in matched_ids)
        if not matches:
            raise UnknownVertexError(unknown)
        return results.VectorsResult(
            **self.get_metadata(), model=model, vectors=matches, unknown=unknown
        )

    def list_ids(self, k: int, cursor: str | None = None) -> results.IdsResult:
        """Return up to `k` vertex ids, starting at the `next_cursor` of the previous page.

        A vertex keeps its row, so one that exists throughout a listing is returned exactly once.
        """
        ids, start = self._vectors.ids, 0
        if cursor is not None:
            row_text = cursor.removeprefix(self._cursor_prefix)
            if row_text == cursor or not row_text.isdecimal():
                raise UsageError(
                    "cursor was not issued by this process for its current space: restart the "
                    "listing, and request every page from the same daemon or replica"
                )
            start = int(row_text)
        # A page covers `k` rows, some of which may be free, so the work per call is bounded.
        page = ids.vertex_ids[start : start + k].tolist()
        return results.IdsResult(
            **self.get_metadata(),
            ids=[vertex_id for vertex_id in page if vertex_id is not None],
            next_cursor=f"{self._cursor_prefix}{start + k}" if start + k < ids.row_count else None,
        )

    def find_similar(
        self,
        id: str | None = None,
        *,
        vector: Sequence[float] | None = None,
        model: str | None = None,
        k: int = 10,
        prefix: str = "",
        exclude_neighbours: bool = False,
        relations: list[str] | None = None,
        exact: bool = False,
    ) -> results.SimilarResult:
        """Return the `k` vertices with the highest cosine similarity to `id`, or to `vector`."""
        model = self.resolve_model(model)
        vertex = excluded = None
        if relations is not None and not exclude_neighbours:
            raise UsageError("the relations parameter requires exclude_neighbours")
        if id is None:
            query = self._validate_vector(model, () if vector is None else vector)
        else:
            graph = self._require_graph("exclude_neighbours") if exclude_neighbours else None
            excluded = self._require_row(id)
            query = self._vectors.get_embeddings(model, excluded)[0]
            vertex = results.Vertex(**self._describe_vertices([id], excluded)[0])
            if graph is not None:
                with graph.lock:
                    excluded = np.append(
                        excluded, graph.get_neighbours(int(excluded[0]), relations)
                    )
            if self._vectors.ids.vertex_ids[excluded[0]] != id:
                raise UnknownVertexError(self._confirm_unknown_ids([id]))
            if vertex.trained_at is None:
                raise UntrainedVertexError(f"vertex {id!r} has no trained vector")
        rows, cosines, exact = self.search.find_nearest_rows(
            model, query, k, prefix=prefix, excluded_rows=excluded, exact=exact
        )
        matches = self._describe_vertices(self._vectors.ids.vertex_ids[rows].tolist(), rows)
        similar = [
            results.SimilarVertex(**match, score=cosine)
            for match, cosine in zip(matches, cosines.tolist(), strict=True)
            # A row that was reassigned during this query is free or untrained.
            if match["id"] is not None and match["trained_at"] and not match["isolated"]
        ]
        return results.SimilarResult(
            **self.get_metadata(), model=model, query=vertex, exact=exact, similar=similar
        )

    def recommend_links(
        self,
        id: str | None = None,
        *,
        k: int = 10,
        prefix: str = "",
        relations: list[str] | None = None,
        recent: Sequence[str] = (),
        exclude: Sequence[str] = (),
        candidates: Sequence[str] | None = None,
        exact: bool = False,
    ) -> results.RecommendResult:
        """Return the `k` most probable next links of `id`. An unknown `id` gets popular targets."""
        if not self.space.ranker:
            raise UnsupportedQueryError("recommendations require a ranker, but none is loaded")
        ids, graph = self._vectors.ids, self.space.graph
        unknown: list[str] = []

        def find_rows(vertex_ids: Sequence[str]) -> np.ndarray:
            rows = ids.get_rows(list(vertex_ids))
            unknown.extend(id for id, row in zip(vertex_ids, rows.tolist(), strict=True) if row < 0)
            return rows[rows >= 0]

        source_rows, recent_rows = find_rows([] if id is None else [id]), find_rows(recent)
        source = int(source_rows[0]) if len(source_rows) else None
        candidate_rows = None if candidates is None else find_rows(candidates)
        exclude_rows = ids.get_rows(list(exclude))
        excluded = [source_rows, recent_rows, exclude_rows[exclude_rows >= 0]]
        if graph and source is not None:
            with graph.lock:
                excluded.append(graph.get_neighbours(source, relations))
        last_generation = ids.last_generation
        query = self._recommender.build_query(source, recent_rows[::-1])
        if source is not None and ids.vertex_ids[source] != id:  # `id` was erased during this query
            return self.recommend_links(
                id,
                k=k,
                prefix=prefix,
                relations=relations,
                recent=recent,
                exclude=exclude,
                candidates=candidates,
                exact=exact,
            )
        rows, scores, exact = self._recommender.find_top_k(
            query, k, prefix, np.concatenate(excluded), candidate_rows, exact
        )
        matches = ids.vertex_ids[rows].tolist(), ids.generations[rows].tolist(), scores.tolist()
        recommended = [
            results.Recommendation(id=vertex_id, score=score)
            for vertex_id, generation, score in zip(*matches, strict=True)
            if vertex_id is not None and 0 < generation <= last_generation  # row not reassigned
        ]
        return results.RecommendResult(
            **self.get_metadata(),
            recommended=recommended,
            exact=exact,
            unknown=self._confirm_unknown_ids(unknown),
        )

    def score_links(
        self, pairs: Sequence[tuple[str, str]], model: str | None = None
    ) -> results.ScoreResult:
        """Score each (src, dst) in `pairs`. At least one pair must have two known ids."""
        scorer = self._vectors.scorer
        model = self.resolve_model(model or scorer.default_model)
        ids = [id for pair in pairs for id in pair]
        rows = self._vectors.ids.get_rows(ids)
        scores = np.full(len(pairs), np.nan)
        valid = (rows[0::2] >= 0) & (rows[1::2] >= 0)
        scores[valid] = scorer.score_links(
            self._vectors, model, rows[0::2][valid], rows[1::2][valid]
        )
        known = (rows >= 0) & (rows == self._vectors.ids.get_rows(ids))
        trained = known & (self._vectors.trained_at[rows.clip(min=0)] > 0)
        unknown = self._confirm_unknown_ids(ids[index] for index in np.flatnonzero(~known))
        if not (known[0::2] & known[1::2]).any():
            raise UnknownVertexError(unknown)
        return results.ScoreResult(
            **self.get_metadata(),
            model=model,
            directional=scorer.is_directional(model),
            scores=np.where(trained[0::2] & trained[1::2], scores, np.array(None)).tolist(),
            unknown=unknown,
            untrained=list(dict.fromkeys(ids[index] for index in np.flatnonzero(known & ~trained))),
        )

    def get_neighbours(
        self, id: str, k: int, offset: int = 0, relations: list[str] | None = None
    ) -> results.NeighboursResult:
        """Return up to `k` neighbours of `id`, starting at `offset`."""
        graph = self._require_graph("/v1/neighbours")
        with graph.lock:
            row = self._require_row(id)
            degree = int(graph.get_degrees(row)[0])
            rows = graph.get_neighbours(int(row[0]), relations)[offset : offset + k]
            neighbours = list(filter(None, self._vectors.ids.vertex_ids[rows]))
        return results.NeighboursResult(
            **self.get_metadata(), id=id, degree=degree, neighbours=neighbours
        )

    def project_vertices(self, ids: list[str], model: str | None = None) -> results.MapResult:
        """Return 2-D coordinates for a sample of the vertices, and for `ids`."""
        model = self.resolve_model(model)
        projection = self._projections.setdefault(model, Projection(self._vectors, model))
        points = projection.get_points()
        sampled = {id for id, _, _ in points}
        placed = projection.interpolate_points(
            [id for id in dict.fromkeys(ids) if id not in sampled]
        )
        return results.MapResult(**self.get_metadata(), model=model, points=points, placed=placed)

    def resolve_model(self, name: str | None) -> str:
        models = list(self._vectors.widths)
        return select_model(name, models)

    def _require_graph(self, feature: str) -> NeighbourView:
        if self.space.graph is None:
            raise UnsupportedQueryError(NO_GRAPH_MESSAGE.format(feature))
        return self.space.graph

    def _require_row(self, id: str) -> np.ndarray:
        """Return the row of `id`, in an array of length 1."""
        rows = self._vectors.ids.get_rows([id])
        if rows[0] < 0:
            raise UnknownVertexError(self._confirm_unknown_ids([id]))
        return rows

    def _confirm_unknown_ids(self, ids: Iterable[str]) -> list[str]:
        """Deduplicate ids that were not found. The writer holds the graph's lock until an erase is
        committed, so waiting for the lock ensures that we report no erase that a crash can undo."""
        if (unknown := list(dict.fromkeys(ids))) and self.space.graph:
            with self.space.graph.lock:
                pass
        return unknown

    def _describe_vertices(self, ids: list[str], rows: np.ndarray) -> list[dict[str, Any]]:
        """Return the fields of a `results.Vertex` for each of `ids`."""
        graph, isolated = self.space.graph, self._vectors.is_isolated(rows).tolist()
        pending = graph.is_pending(rows).tolist() if graph else [None] * len(rows)
        columns = ids, self._vectors.trained_at[rows].tolist(), isolated, pending
        return [
            {"id": id, "trained_at": trained_at or None, "isolated": isolated, "pending": pending}
            for id, trained_at, isolated, pending in zip(*columns, strict=True)
        ]

    def _validate_vector(self, model: str, vector: Sequence[float]) -> np.ndarray:
        """Return `vector` scaled to a maximum magnitude of 1, so that float32 can represent it."""
        width = self._vectors.widths[model]
        if len(vector) != width:
            raise UsageError(f"vector has length {len(vector)}, but model {model} requires {width}")
        if not any(vector):
            raise UsageError("vector is all zeros, so its cosine similarity is undefined")
        return np.array(vector) / np.abs(vector).max()
