"""Builds the FastAPI application: query routes, monitoring, pages and error responses."""

from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client.exposition import choose_encoder

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.query.errors import (
    UnknownVertexError,
    UnsupportedQueryError,
    UntrainedVertexError,
)
from ripplewalk.stream.web import openapi, schema
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.routes import QueryServiceProvider, build_router

PAGE_DIRECTORY = Path(__file__).with_name("page")
_ERROR_STATUSES = {UntrainedVertexError: 409, UsageError: 422, UnsupportedQueryError: 501}


def build_app(backend: Backend, provider: QueryServiceProvider) -> FastAPI:
    app = FastAPI(
        title="ripplewalk",
        summary="Fresh graph embeddings from a stream of edges",
        version=version("ripplewalk"),
        openapi_url=None,  # the default route caches the document, but the examples change
        docs_url=None,  # the default pages load their scripts from a CDN
        redoc_url=None,
    )
    app.include_router(build_router(backend, provider))
    app.mount("/page", StaticFiles(directory=PAGE_DIRECTORY))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_swagger", "resources")]))

    @app.get("/", include_in_schema=False)
    async def get_index_page() -> Response:
        return FileResponse(PAGE_DIRECTORY / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def get_openapi_page() -> Response:
        return FileResponse(PAGE_DIRECTORY / "docs.html")

    @app.get("/openapi.json", include_in_schema=False)
    def get_openapi_document() -> Response:
        return JSONResponse(openapi.build_openapi_document(app.openapi(), backend.get_space()))

    @app.get("/metrics", name="metrics", tags=["monitoring"], response_class=PlainTextResponse)
    def get_metrics(request: Request) -> Response:
        """Return the metrics in Prometheus format."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(backend.registry), media_type=content_type)

    @app.get("/healthz", name="healthz", tags=["monitoring"], response_class=PlainTextResponse)
    async def check_liveness() -> str:
        """Return 200 while the process is running."""
        return "ok\n"

    @app.get(
        "/readyz",
        name="readyz",
        tags=["monitoring"],
        response_class=PlainTextResponse,
        responses={503: {"description": "Not ready.", "content": {"text/plain": {}}}},
    )
    def check_readiness() -> Response:
        """Return 200 if the process is ready, or 503 with one reason per line."""
        problems = provider.get_problems()
        return PlainTextResponse("\n".join(problems or ["ready"]) + "\n", 503 if problems else 200)

    @app.exception_handler(UnknownVertexError)
    async def handle_unknown_ids(_: Request, error: UnknownVertexError) -> Response:
        body = schema.UnknownIdsError(detail=str(error), unknown=error.ids)
        return JSONResponse(body.model_dump(), 404)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's default response echoes the input, which may be very large or invalid JSON.
        messages = [
            f"the body is not valid JSON, at character {violation['loc'][-1]}"
            if violation["type"] == "json_invalid"
            else f"{'.'.join(map(str, violation['loc']))[:100]}: {violation['msg']}"
            for violation in error.errors()[:5]
        ]
        return JSONResponse({"detail": "; ".join(messages)}, 422)

    @app.exception_handler(ShardUnavailableError)
    async def handle_shard_unavailable(_: Request, error: ShardUnavailableError) -> Response:
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})

    @app.exception_handler(RipplewalkError)
    async def handle_application_error(_: Request, error: RipplewalkError) -> Response:
        statuses = (code for base, code in _ERROR_STATUSES.items() if isinstance(error, base))
        return JSONResponse({"detail": str(error)}, next(statuses, 500))

    return app
