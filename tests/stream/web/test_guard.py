import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.web import guard, schema
from tests.stream.web.spaces import FakeVectorView, create_backend, run_server
from tests.support.processes import wait_until

pytestmark = pytest.mark.fast

PUBLIC_PATHS = ["/metrics", "/healthz", "/readyz"]
PROTECTED_PATHS = [
    "/",
    "/docs",
    "/openapi.json",
    "/page/page.js",
    "/v1/status",
    "/v1/similar?id=user:0",
]
SPACE = EmbeddingSpace("s", FakeVectorView(50))


@pytest.fixture(scope="module")
def snapshots():
    return []


@pytest.fixture(scope="module")
def client(snapshots):
    with run_server(create_backend(SPACE, snapshot=lambda: snapshots.append(1) or {})) as client:
        yield client


def get_statuses(client, paths, **options):
    return {client.get(path, **options).status_code for path in paths}


@pytest.mark.parametrize("host", ["localhost:9464", "LOCALHOST", "127.0.0.1:80", "[::1]:9464"])
def test_loopback_needs_no_token(client, host):
    assert get_statuses(client, PUBLIC_PATHS + PROTECTED_PATHS, headers={"Host": host}) == {200}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:9464"},
        {"Host": "localhost.example"},
        {"Host": "[oops"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_cross_site_requests_are_rejected(client, snapshots, headers):
    assert get_statuses(client, PUBLIC_PATHS + PROTECTED_PATHS, headers=headers) == {403}
    assert client.post("/v1/snapshots", headers=headers).status_code == 403
    assert not snapshots


def test_cross_site_navigation_is_allowed_only_to_pages(client):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert client.get("/", headers=link).status_code == 200
    assert client.get("/v1/map", headers=link).status_code == 403


def test_requests_cannot_specify_file_paths(client, snapshots):
    response = client.post("/v1/snapshots", json={"folder": "elsewhere"})
    assert response.status_code == 422 and "folder" in response.json()["detail"]
    assert not snapshots
    assert client.get("/page/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_token_is_required_except_for_monitoring(host):
    with run_server(create_backend(SPACE), host=host, token="sécret\n") as client:
        assert get_statuses(client, PUBLIC_PATHS) == {200}
        for credential in ["", "Bearer", "Bearer secret", "Basic !", "Basic " + "e" * 7]:
            assert get_statuses(client, PROTECTED_PATHS, headers={"Authorization": credential}) == {
                401
            }
        proxied = {"Authorization": "Bearer sécret".encode(), "Host": "vectors.example"}
        assert get_statuses(client, PROTECTED_PATHS, headers=proxied) == {200}
        assert get_statuses(client, PROTECTED_PATHS, auth=("anyone", "sécret")) == {200}


def test_non_loopback_host_without_token_serves_only_monitoring():
    with run_server(create_backend(SPACE), host="0.0.0.0") as client:
        assert get_statuses(client, PUBLIC_PATHS, headers={"Host": "daemon:9464"}) == {200}
        assert get_statuses(client, PROTECTED_PATHS, headers={"Authorization": "Bearer x"}) == {403}
        assert "http.token" in client.get("/").json()["detail"]


def test_requests_exceeding_limits_are_rejected(client):
    json_headers = {"Content-Type": "application/json"}
    large = b" " * (schema.MAX_BODY_BYTES + 1)
    assert client.post("/v1/score", content=large, headers=json_headers).status_code == 413
    assert client.post("/v1/score", content=iter([large]), headers=json_headers).status_code == 413
    assert client.get("/v1/vectors", params={"id": ["x" * 1000] * 62}).status_code == 414
    for nested in (b"[" * 100_000, b"[" * 1001 + b"]" * 1001):
        assert client.post("/v1/score", content=nested, headers=json_headers).status_code == 400
    assert client.post("/v1/score", content=b"{}").status_code == 415


def test_concurrency_limit_returns_429_and_exempts_monitoring():
    release, blocked_calls = threading.Event(), []

    def block_until_released(_):
        blocked_calls.append(1)
        release.wait()
        return []

    with (
        run_server(create_backend(SPACE, surprises=block_until_released)) as client,
        ThreadPoolExecutor(guard.MAX_CONCURRENT_REQUESTS) as pool,
    ):
        try:
            pending_requests = [
                pool.submit(client.get, "/v1/surprises")
                for _ in range(guard.MAX_CONCURRENT_REQUESTS)
            ]
            wait_until(lambda: len(blocked_calls) == guard.MAX_CONCURRENT_REQUESTS)
            assert client.get("/v1/status").status_code == httpx.codes.TOO_MANY_REQUESTS
            assert get_statuses(client, PUBLIC_PATHS) == {200}
        finally:
            release.set()
        assert {future.result().status_code for future in pending_requests} == {200}
        assert client.get("/v1/status").status_code == 200
