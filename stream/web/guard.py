"""Middleware that checks a request's origin, token and size, and limits concurrent requests."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ripplewalk.stream.decode.formats.nesting import MAX_NESTING_DEPTH, exceeds_nesting_limit
from ripplewalk.stream.web.schema import MAX_BODY_BYTES

MAX_QUERY_BYTES = 60_000
# The limit is below FastAPI's 40 worker threads, to reserve a thread for metrics and health checks.
MAX_CONCURRENT_REQUESTS = 32

MONITORING_PATHS = {"/metrics", "/healthz", "/readyz"}
PAGE_PATHS = {"/", "/docs"}
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RequestGuard:
    def __init__(self, app: ASGIApp, token: str | None, loopback: bool) -> None:
        self._app, self._token, self._loopback = app, token, loopback
        self._active_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        request = Request(scope, receive)
        try:
            _reject_cross_site_request(request)
            self._authorise_request(request)
            # Monitoring requests are unauthenticated, so they must not count towards the limits.
            if scope["path"] in MONITORING_PATHS:
                await self._app(scope, receive, send_with_headers)
            else:
                await self._run_within_limits(request, send_with_headers)
        except HTTPException as error:
            response = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
            await response(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass

    async def _run_within_limits(self, request: Request, send: Send) -> None:
        buffered_messages = [{"type": "http.request", "body": await _read_body(request)}]
        if self._active_requests >= MAX_CONCURRENT_REQUESTS:
            message = f"more than {MAX_CONCURRENT_REQUESTS} concurrent requests"
            raise HTTPException(429, message, {"Retry-After": "1"})

        async def receive() -> Message:
            return buffered_messages.pop() if buffered_messages else await request.receive()

        self._active_requests += 1
        try:
            await self._app(request.scope, receive, send)
        finally:
            self._active_requests -= 1

    def _authorise_request(self, request: Request) -> None:
        if self._token and hmac.compare_digest(_parse_credential(request), self._token.encode()):
            return
        is_monitoring = request.scope["path"] in MONITORING_PATHS
        if self._token and not is_monitoring:
            # The Basic scheme makes a browser prompt for the token as a password. The pages send
            # X-Requested-With, so that they display the 401 instead of prompting on every poll.
            scheme = "Bearer" if "x-requested-with" in request.headers else "Basic"
            challenge = {"WWW-Authenticate": f'{scheme} realm="ripplewalk", charset="UTF-8"'}
            raise HTTPException(401, "send http.token as Authorization: Bearer TOKEN", challenge)
        if not self._loopback and not is_monitoring:
            raise HTTPException(403, "http.token must be set when http.host is not loopback")
        # Prevents DNS rebinding: a site's name can resolve to 127.0.0.1, but Host keeps that name.
        if self._loopback and not _is_loopback_host(request.headers.get("host", "localhost")):
            raise HTTPException(403, "the Host header must be localhost or a loopback address")


def _reject_cross_site_request(request: Request) -> None:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_navigation = (
            request.method == "GET"
            and request.scope["path"] in PAGE_PATHS
            and headers.get("sec-fetch-dest") == "document"
        )
        is_cross_site = site not in ("same-origin", "none") and not is_navigation
    else:
        origin = headers.get("origin")
        is_cross_site = origin is not None and origin.partition("://")[2] != headers.get("host")
    if is_cross_site:
        raise HTTPException(403, "cross-site requests are not allowed")


def _parse_credential(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return b""


def _is_loopback_host(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


async def _read_body(request: Request) -> bytes:
    if len(request.scope["query_string"]) > MAX_QUERY_BYTES:
        raise HTTPException(414, f"query string exceeds {MAX_QUERY_BYTES:,} bytes: use POST")
    too_large = HTTPException(413, f"request body exceeds {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and media_type != "application/json":
        raise HTTPException(415, "send the body with Content-Type: application/json")
    if exceeds_nesting_limit(document := bytes(body)):
        raise HTTPException(400, f"the body is nested more than {MAX_NESTING_DEPTH:,} levels deep")
    return document
