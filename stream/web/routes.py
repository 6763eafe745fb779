"""The endpoints under /v1.

A handler's docstring is its OpenAPI description, and the route's `name` sets its operation id.
"""

import threading
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.concurrency import run_in_threadpool

from ripplewalk.stream.query import results
from ripplewalk.stream.query.errors import NO_GRAPH_MESSAGE, UnsupportedQueryError
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.web import schema
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.settings import HttpSettings


class QueryServiceProvider:
    """Provides the QueryService of the space that the backend currently serves."""

    def __init__(self, backend: Backend, settings: HttpSettings) -> None:
        self._backend, self._settings = backend, settings
        self._service: QueryService | None = None
        self._lock = threading.Lock()

    def __call__(self) -> QueryService:
        # A standby consumes no events, so it could return vertices that have since been erased.
        if self._backend.get_statistics().role == "standby":
            raise HTTPException(503, "this daemon is a standby: query the writer or a replica")
        with self._lock:
            space = self._backend.get_space()
            self._close_if_outdated(space)
            if space is None:
                reasons = "; ".join(self._backend.get_problems()) or "none have been received"
                raise HTTPException(503, f"no vectors yet: {reasons}", {"Retry-After": "1"})
            if not self._service:
                self._service = QueryService(
                    space,
                    self._backend.get_statistics,
                    self._settings.exact_below,
                    self._settings.index_share,
                )
            return self._service

    def release_outdated_service(self) -> None:
        """Free the memory of a space that is no longer served, without waiting for a query."""
        with self._lock:
            self._close_if_outdated(self._backend.get_space())

    def _close_if_outdated(self, space: EmbeddingSpace | None) -> None:
        if self._service and self._service.space is not space:
            self.close()

    def get_problems(self) -> list[str]:
        service = self._service
        index_errors = (
            [service.search.error_message] if service and service.search.error_message else []
        )
        return [*self._backend.get_problems(), *index_errors]

    def close(self) -> None:
        if self._service:
            self._service.close()
            self._service = None


async def _require_single_id(request: Request) -> None:
    """Reject a repeated `id` parameter. FastAPI would silently use only the last one."""
    if len(request.query_params.getlist("id")) > 1:
        raise HTTPException(422, "query.id: this endpoint accepts only one id")


def build_router(backend: Backend, provider: QueryServiceProvider) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["queries"])
    snapshot_lock = threading.Lock()

    @router.get("/vectors", name="vectors")
    def get_vectors(
        id: Annotated[list[schema.Id], Query(max_length=schema.MAX_IDS)], model: str | None = None
    ) -> results.VectorsResult:
        """Return the current vector of each `id`."""
        return provider().get_vectors(id, model)

    @router.post("/vectors", name="many_vectors")
    def post_vectors(request: schema.VectorsRequest) -> results.VectorsResult:
        """Return the current vectors of `ids`, for lists that are too long for a URL."""
        return provider().get_vectors(request.ids, request.model)

    @router.get("/ids", name="ids")
    def list_ids(
        k: Annotated[int, Query(ge=1, le=schema.MAX_PAGE_IDS)] = schema.MAX_IDS,
        cursor: Annotated[str | None, Query(max_length=64)] = None,
    ) -> results.IdsResult:
        """Return up to `k` vertex ids. For the next page, pass `next_cursor` as `cursor`."""
        return provider().list_ids(k, cursor)

    @router.get("/similar", name="similar", dependencies=[Depends(_require_single_id)])
    async def get_similar(request: Annotated[schema.SimilarToId, Query()]) -> results.SimilarResult:
        """Return the vertices with the highest cosine similarity to `id`."""
        return await post_similar(schema.SimilarRequest(**dict(request)))

    @router.post("/similar", name="similar_to_vector")
    async def post_similar(request: schema.SimilarRequest) -> results.SimilarResult:
        """Return the vertices with the highest cosine similarity to `vector` or `id`."""
        # FastAPI dispatches a sync handler to its thread pool twice: to run it, and to validate the
        # response. Each dispatch waits for a core during training, so this handler makes only one.
        return await run_in_threadpool(lambda: provider().find_similar(**dict(request)))

    @router.get("/recommend", name="recommend", dependencies=[Depends(_require_single_id)])
    async def get_recommendations(
        request: Annotated[schema.RecommendOptions, Query()],
    ) -> results.RecommendResult:
        """Return the most probable next links of `id`, excluding its neighbours."""
        return await post_recommendations(
            schema.RecommendRequest(**request.model_dump(exclude_unset=True))
        )

    @router.post("/recommend", name="recommend_after")
    async def post_recommendations(request: schema.RecommendRequest) -> results.RecommendResult:
        """Return the most probable next links of `id`, or of a session that viewed `recent`."""
        return await run_in_threadpool(lambda: provider().recommend_links(**dict(request)))

    @router.post("/score", name="score")
    def score_links(request: schema.ScoreRequest) -> results.ScoreResult:
        """Score the links in `pairs`. `directional` is true if the order of a pair matters."""
        return provider().score_links(request.pairs, request.model)

    @router.get("/neighbours", name="neighbours", dependencies=[Depends(_require_single_id)])
    def get_neighbours(
        id: schema.Id,
        k: schema.Count = 100,
        offset: Annotated[int, Query(ge=0)] = 0,
        relations: Annotated[schema.Relations, Query()] = None,
    ) -> results.NeighboursResult:
        """Return up to `k` neighbours of `id`, starting at `offset`.
        With `relations`, only edges of those relations are included."""
        return provider().get_neighbours(id, k, offset, relations)

    @router.get("/surprises", name="surprises")
    def get_surprises(k: schema.Count = 100) -> schema.SurprisesResult:
        """Return the `k` recent new edges with the lowest link scores, lowest first."""
        if backend.get_surprises is None:
            raise UnsupportedQueryError(NO_GRAPH_MESSAGE.format("/v1/surprises"))
        return schema.SurprisesResult(
            **provider().get_metadata(), surprises=backend.get_surprises(k)
        )

    @router.post("/snapshots", name="snapshot")
    def create_snapshot(request: schema.SnapshotRequest | None = None) -> dict[str, Any]:
        """Write a snapshot to the configured directory, and respond when it is complete."""
        if backend.create_snapshot is None:
            raise UnsupportedQueryError(NO_GRAPH_MESSAGE.format("/v1/snapshots"))
        metadata = provider().get_metadata()
        if not snapshot_lock.acquire(blocking=False):
            raise HTTPException(409, "a requested snapshot is still being written")
        try:
            return metadata | backend.create_snapshot()
        finally:
            snapshot_lock.release()

    @router.get("/map", name="sample_map")
    def get_map(
        id: Annotated[list[schema.Id], Query(default_factory=list, max_length=schema.MAX_IDS)],
        model: str | None = None,
    ) -> results.MapResult:
        """Return the page's 2-D coordinates for a sample of the vertices and for each `id`."""
        return provider().project_vertices(id, model)

    @router.get("/status", name="status")
    def get_status() -> schema.Status:
        """Return the models, the statistics and any reasons that the process is not ready."""
        space = backend.get_space()
        return schema.Status(
            space_id=space.id if space else None,
            models=dict(space.vectors.widths) if space else {},
            problems=provider.get_problems(),
            figures=backend.get_statistics(),
            as_of=time.time(),
        )

    return router
