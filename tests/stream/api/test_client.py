"""The behaviour of Client that Embedder lacks: paging, transport errors and the token."""

import doctest
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import ripplewalk
from ripplewalk import Client, RipplewalkError, UnsupportedQueryError, UsageError
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.web import schema
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings
from tests.stream.web.spaces import FakeVectorView, create_backend

pytestmark = pytest.mark.fast

TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    """Return a function that starts a server for `backend`, and returns a Client of it."""

    def connect_to_backend(backend):
        server = stack.enter_context(WebServer(HttpSettings(port=0), backend))
        return stack.enter_context(Client(server.url))

    return connect_to_backend


@pytest.fixture(scope="module")
def replica_url():
    vectors = FakeVectorView(10)
    vectors.reassign_row(0, "alice")
    vectors.reassign_row(1, "bob")
    backend = create_backend(EmbeddingSpace("s", vectors))
    with WebServer(HttpSettings(port=0, token=TOKEN), backend) as server:
        yield server.url


@pytest.fixture
def start_fake_server(stack):
    """Return a function that serves a fixed response, and returns its URL and its requests."""

    def start_server(status, body=b"", **headers):
        requests = []

        class Handler(BaseHTTPRequestHandler):
            def send_fixed_response(self):
                requests.append((self.requestline, dict(self.headers)))
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_response_only(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_CONNECT = send_fixed_response

        server = stack.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}", requests

    return start_server


def assert_query_fails(url, message, token=TOKEN, **options):
    with Client(url, token, **options) as client, pytest.raises(RipplewalkError) as caught:
        client.find_similar("alice")
    assert type(caught.value) is RipplewalkError
    assert caught.match(message)
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) + repr(client)


def test_docstring_example_runs(replica_url):
    source = Client.__doc__.replace('"http://localhost:9464"', "url, token")
    namespace = {"ripplewalk": ripplewalk, "url": replica_url, "token": TOKEN}
    example = doctest.DocTestParser().get_doctest(source, namespace, "Client", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_import_loads_no_engine_or_server_library():
    libraries = {"numba", "fastapi", "starlette", "rocksdict"}
    code = f"from ripplewalk import Client; import sys; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_all_vectors_span_pages_and_omit_vertices_deleted_meanwhile(connect, monkeypatch):
    monkeypatch.setattr(schema, "MAX_PAGE_IDS", 7)
    monkeypatch.setattr(schema, "MAX_IDS", 5)
    vectors, list_ids = FakeVectorView(23), QueryService.list_ids

    def list_ids_and_delete(*arguments):
        page = list_ids(*arguments)
        for row in range(6):  # the first chunk gets a 404, and the second lacks one id
            vectors.reassign_row(row, None)
        return page

    monkeypatch.setattr(QueryService, "list_ids", list_ids_and_delete)
    embeddings = connect(create_backend(EmbeddingSpace("s", vectors))).get_vectors()
    assert (embeddings.ids, embeddings.space_id) == (vectors.vertex_ids[6:].tolist(), "s")
    assert (embeddings.vectors == vectors.matrix[6:23]).all()


def test_empty_graph_gives_empty_embeddings(connect):
    embeddings = connect(create_backend(EmbeddingSpace("s", FakeVectorView(0)))).get_vectors()
    assert (embeddings.ids, embeddings.vectors.shape, embeddings.model) == ([], (0, 32), "m")


def test_long_ids_are_split_below_the_body_limit(connect):
    vectors, long_id = FakeVectorView(2), "\x01" * 1024
    vectors.reassign_row(1, long_id)
    embeddings = connect(create_backend(EmbeddingSpace("s", vectors))).get_vectors([long_id] * 400)
    assert np.array_equal(embeddings.vectors, vectors.matrix[[1] * 400])


@pytest.mark.parametrize(
    ("ids", "new_vertex_count"), [(["user:0"] * 1001, 3), (None, 3), (None, 0)]
)
def test_get_vectors_refuses_to_mix_spaces(connect, monkeypatch, ids, new_vertex_count):
    spaces = [EmbeddingSpace("old", FakeVectorView(3))]
    new_space = EmbeddingSpace("new", FakeVectorView(new_vertex_count))
    get_metadata = QueryService.get_metadata

    def get_metadata_and_replace_space(service):
        spaces.append(new_space)
        return get_metadata(service)

    monkeypatch.setattr(QueryService, "get_metadata", get_metadata_and_replace_space)
    client = connect(create_backend(None, space=lambda: spaces[-1]))
    with pytest.raises(RipplewalkError, match="changed from old to new"):
        client.get_vectors(ids)


def test_replica_raises_unsupported_query_error(replica_url):
    with (
        Client(f"{replica_url}/", f"{TOKEN}\n") as client,
        pytest.raises(UnsupportedQueryError, match=r"^exclude_neighbours needs the graph"),
    ):
        client.find_similar("alice", exclude_neighbours=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problems": lambda: ["no broker"]}, "no vectors yet: no broker"),
        ({"figures": lambda: ServerStatistics(role="standby")}, "this daemon is a standby"),
    ],
)
def test_unavailable_server_reports_its_reason(connect, options, message):
    client = connect(create_backend(None, **options))
    for ids in (None, [], ["alice"]):
        with pytest.raises(RipplewalkError, match=rf"is unavailable \(HTTP 503\): {message}"):
            client.get_vectors(ids)


def test_missing_or_wrong_token_is_reported(replica_url):
    assert_query_fails(replica_url, "requires a token", None)
    assert_query_fails(replica_url, "refused the token", f"{TOKEN}é")


def test_connection_failure_and_timeout_are_reported():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert_query_fails(url, f"cannot query {url}: .*refused")
        listener.listen()
        assert_query_fails(url, "timed out after 0.05 s", timeout=0.05)


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html></html>", "HTTP 200 with an unexpected body"),
        (200, b'{"detail": "ok"}', "HTTP 200 with an unexpected body"),
        (404, b'{"detail": "Not Found"}', "HTTP 404 with an unexpected body"),
        (422, b'{"detail": []}', "HTTP 422 with an unexpected body"),
        (502, b"Bad Gateway", r"is unavailable \(HTTP 502\)"),
        (403, b'{"detail": "denied: Bearer %b"}' % TOKEN.encode(), r"denied: Bearer \[token\]"),
    ],
)
def test_foreign_server_is_reported(start_fake_server, status, body, message):
    assert_query_fails(start_fake_server(status, body)[0], message)


def test_redirect_is_not_followed(start_fake_server):
    target_url, target_requests = start_fake_server(200)
    url, requests = start_fake_server(307, Location=target_url)
    assert_query_fails(f"{url}/graph", f"redirects to '{target_url}'")
    assert [line for line, _ in requests] == ["POST /graph/v1/similar HTTP/1.1"]
    assert target_requests == []


def test_proxy_never_receives_the_token(start_fake_server, replica_url, monkeypatch):
    proxy_url, requests = start_fake_server(403)
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy_url)
    monkeypatch.setenv("no_proxy", "")
    with Client(replica_url, TOKEN) as client:
        assert client.get_vectors(["alice"]).ids == ["alice"]
    assert_query_fails(replica_url.replace("http:", "https:"), "cannot query .*403")
    [(request_line, headers)] = requests
    assert request_line.startswith("CONNECT ") and TOKEN not in str(headers)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "localhost:9464"}, "url must be an http or https address"),
        ({"url": None}, "url must be an http or https address"),
        ({"url": "http://localhost:99999"}, "url must be an http or https address"),
        ({"url": f"http://user:{TOKEN}@localhost"}, "no credentials"),
        ({"url": f"http://localhost?token={TOKEN}"}, "no credentials"),
        ({"token": f"{TOKEN}\nX: y"}, "printable"),
        ({"timeout": 0}, "timeout must be"),
        ({"id_type": float}, "id_type must be"),
    ],
)
def test_invalid_constructor_arguments_are_refused(options, message):
    with pytest.raises(UsageError, match=message) as caught:
        Client(**{"url": "http://localhost"} | options)
    assert TOKEN not in str(caught.value)
