"""The query methods over HTTP, for a daemon or a replica."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import batched
from typing import Any, Self

import httpx
import numpy as np
from pydantic import BaseModel, ValidationError

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.api.embeddings import Embeddings, IdType
from ripplewalk.stream.api.queries import Queries, QueryName
from ripplewalk.stream.query import results
from ripplewalk.stream.query.errors import (
    UnknownVertexError,
    UnsupportedQueryError,
    UntrainedVertexError,
)
from ripplewalk.stream.query.models import select_model
from ripplewalk.stream.support.http_client import create_tls_context, get_proxy_url
from ripplewalk.stream.web import schema

_ENDPOINTS: dict[QueryName, tuple[str, type[BaseModel]]] = {
    "find_similar": ("/v1/similar", results.SimilarResult),
    "recommend_links": ("/v1/recommend", results.RecommendResult),
    "score_links": ("/v1/score", results.ScoreResult),
}
_ERRORS_BY_STATUS = {
    409: UntrainedVertexError,
    413: UsageError,
    422: UsageError,
    501: UnsupportedQueryError,
}
# The server closes an idle connection after 5 s. Reusing one at that moment would fail a request.
_KEEPALIVE_SECONDS = 2
_MAX_JSON_BYTES_PER_CHARACTER = 6  # an escape such as \u0001


class Client(Queries):
    """Queries a daemon or a replica, with the results and exceptions of `Embedder`. Thread-safe.

    `token` is the server's `http.token`. `id_type` is the type of the ids in results: str or int.
    `timeout` limits each wait for the server, in seconds; None disables it. A connection failure,
    a refused token or an unavailable server raises RipplewalkError, and is not retried.

    Redirects are not followed. Only an https URL uses the environment's proxy, because a proxy
    could read the token in plain HTTP. SSL_CERT_FILE names a file of trusted certificates.

    >>> with ripplewalk.Client("http://localhost:9464") as client:
    ...     embeddings = client.get_vectors(["alice", "bob"])
    ...     similar = client.find_similar("alice", k=3)
    >>> embeddings.ids, len(similar)
    (['alice', 'bob'], 3)
    """

    def __init__(
        self,
        url: str,
        token: str | None = None,
        *,
        id_type: IdType = str,
        timeout: float | None = 60.0,
    ) -> None:
        super().__init__(id_type)
        base_url = _parse_url(url)
        self._url, self._token = str(base_url).rstrip("/"), _parse_token(token)
        if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
            raise UsageError(f"timeout must be a positive number or None, not {timeout!r}")
        is_https = base_url.scheme == "https"
        try:
            self._http = httpx.Client(
                base_url=base_url,
                headers={b"Authorization": f"Bearer {self._token}".encode()} if self._token else {},
                timeout=timeout,
                limits=httpx.Limits(keepalive_expiry=_KEEPALIVE_SECONDS),
                verify=create_tls_context(None),
                trust_env=False,
                proxy=get_proxy_url("https", base_url.netloc.decode()) if is_https else None,
            )
        except ImportError, ValueError, httpx.InvalidURL:
            raise UsageError("HTTPS_PROXY must be the URL of an HTTP proxy") from None

    def close(self) -> None:
        """Close the connections. Further queries raise UsageError."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self._url}>"

    def _run_query(self, name: QueryName, request: BaseModel) -> Any:
        path, result_type = _ENDPOINTS[name]
        # A server of an earlier version refuses the fields that it lacks, so omit the defaults.
        body = request.model_dump(mode="json", exclude_defaults=True)
        return self._send_request(path, result_type, json=body)

    def _fetch_vectors(self, ids: list[str] | None, model: str | None) -> Embeddings:
        space_id = None

        def send_request[Result: results.QueryResult](
            path: str, result_type: type[Result], **options: Any
        ) -> Result:
            nonlocal space_id
            result = self._send_request(path, result_type, **options)
            if space_id not in (None, result.space_id):
                raise self._build_error(
                    f"the space_id of {self._url} changed from {space_id} to {result.space_id} "
                    "during get_vectors, so the vectors are not comparable: repeat the call"
                )
            space_id = result.space_id
            return result

        def list_ids(**parameters: Any) -> results.IdsResult:
            return send_request("/v1/ids", results.IdsResult, params=parameters)

        known_ids: list[str] = []
        isolated_ids: list[str] = []
        untrained_ids: list[str] = []
        unknown_ids: list[str] = []
        matrices = []
        for chunk in _split_ids(_collect_ids(list_ids) if ids is None else ids):
            try:
                body = {"ids": chunk, "model": model}
                result = send_request("/v1/vectors", results.VectorsResult, json=body)
            except UnknownVertexError as error:
                unknown_ids += error.ids
                continue
            model = result.model
            unknown_ids += result.unknown
            known_ids += [vertex.id for vertex in result.vectors]
            isolated_ids += [vertex.id for vertex in result.vectors if vertex.isolated]
            untrained_ids += [vertex.id for vertex in result.vectors if vertex.trained_at is None]
            matrices.append(np.array([vertex.vector for vertex in result.vectors], np.float32))
        if unknown_ids and ids is not None:
            raise UnknownVertexError(list(dict.fromkeys(unknown_ids)))
        # A listed id is unknown if it has since been deleted, or if the space has been replaced.
        # A 404 response has no space_id, so another request distinguishes the two.
        if unknown_ids or space_id is None:
            space_id = list_ids(k=1).space_id
        if not (matrices and model):
            widths = self._send_request("/v1/status", schema.Status).models
            model = select_model(model, widths)
            matrices = [np.empty((0, widths[model]), np.float32)]
        vectors = np.concatenate(matrices)
        return Embeddings(known_ids, vectors, model, space_id, isolated_ids, untrained_ids)

    def _send_request[Result: BaseModel](
        self, path: str, result_type: type[Result], **options: Any
    ) -> Result:
        """Send a POST if `options` has `json`, or else a GET, and parse the response."""
        if self._http.is_closed:
            raise UsageError("this Client is closed")
        try:
            response = self._http.request("POST" if "json" in options else "GET", path, **options)
        except httpx.TimeoutException:
            raise self._build_error(
                f"the request to {self._url}{path} timed out after {self._http.timeout.read:g} s: "
                "check the server, or increase timeout"
            ) from None
        except httpx.HTTPError as error:
            raise self._build_error(
                f"cannot query {self._url}: {str(error) or type(error).__name__}. Check that a "
                "daemon or a replica listens at that address"
            ) from None
        if response.status_code == 200:
            with suppress(ValidationError):
                return result_type.model_validate_json(response.content)
        raise self._convert_error_response(path, response)

    def _convert_error_response(self, path: str, response: httpx.Response) -> RipplewalkError:
        status = response.status_code
        if status == 401:
            cause = "refused the token" if self._token else "requires a token"
            return self._build_error(f"{self._url} {cause}: pass its http.token as token")
        if response.has_redirect_location:
            return self._build_error(
                f"{self._url} redirects to {response.headers['location']!r}. Client follows no "
                "redirect, to protect the token: pass the server's final address as url"
            )
        with suppress(ValidationError):
            if status == 404:
                body = schema.UnknownIdsError.model_validate_json(response.content)
                return UnknownVertexError(body.unknown)
            detail = schema.Error.model_validate_json(response.content).detail
            if status in _ERRORS_BY_STATUS:
                return _ERRORS_BY_STATUS[status](detail)
            if status >= 400:
                state = "is unavailable" if status in (429, 503) else "failed the request"
                return self._build_error(f"{self._url} {state} (HTTP {status}): {detail}")
        if status >= 500:  # from a reverse proxy, or an unhandled exception in the server
            return self._build_error(f"{self._url} is unavailable (HTTP {status}): check its logs")
        return self._build_error(
            f"{self._url}{path} returned HTTP {status} with an unexpected body: check that url is "
            "the base address of a ripplewalk daemon or replica, no older than this client"
        )

    def _build_error(self, message: str) -> RipplewalkError:
        """Redact the token from `message`, which can quote a server that echoes its request."""
        if self._token:
            message = re.sub(rf"(?<!\w){re.escape(self._token)}(?!\w)", "[token]", message)
        return RipplewalkError(message)


def _parse_url(url: str) -> httpx.URL:
    """The messages omit `url`, because it can contain a credential."""
    with suppress(httpx.InvalidURL, TypeError, ValueError):
        parsed = httpx.URL(url)
        if parsed.userinfo or parsed.query or parsed.fragment:
            raise UsageError("url must have no credentials, query or fragment: use token instead")
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) <= 65535:
            return parsed
    raise UsageError("url must be an http or https address, such as http://localhost:9464")


def _parse_token(token: str | None) -> str:
    """Strip whitespace, as the server does. httpx would quote an invalid header in its error."""
    if token is None:
        return ""
    if not isinstance(token, str) or not token.strip().isprintable():
        raise UsageError("token must be a string of printable characters")
    return token.strip()


def _collect_ids(list_ids: Callable[..., results.IdsResult]) -> list[str]:
    page = list_ids(k=schema.MAX_PAGE_IDS)
    ids = dict.fromkeys(page.ids)  # an id that is deleted and added again can be listed twice
    while page.next_cursor is not None:
        page = list_ids(k=schema.MAX_PAGE_IDS, cursor=page.next_cursor)
        ids |= dict.fromkeys(page.ids)
    return list(ids)


def _split_ids(ids: list[str]) -> Iterator[tuple[str, ...]]:
    """Split `ids` into chunks within the server's limits on the id count and the body size."""
    max_id_bytes = (max(map(len, ids), default=0) + 1) * _MAX_JSON_BYTES_PER_CHARACTER
    return batched(ids, min(schema.MAX_IDS, schema.MAX_BODY_BYTES // max_id_bytes), strict=False)
