import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ripplewalk.stream.support import http_client

pytestmark = pytest.mark.fast


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        location = {"/redirect": "/target", "/loop": "/loop"}.get(self.path)
        self.send_response(307 if location else 200)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(b"x" * 100)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def send_get(url, **options):
    tls_context = http_client.create_tls_context(None)
    return http_client.send_request(url, tls_context, accept="*/*", max_bytes=10, **options)


def test_body_is_truncated_to_max_bytes(server):
    assert send_get(server.url) == (200, "OK", b"x" * 10)


def test_redirect_is_followed_without_credentials(server):
    credentials = {"basic_auth": ("user", "password"), "auth_headers": {"Pool-Id": "1"}}
    assert send_get(f"{server.url}/redirect", max_redirects=1, **credentials).status == 200
    sent = [(path, "Authorization" in keys, "Pool-Id" in keys) for path, keys in server.requests]
    assert sent == [("/redirect", True, True), ("/target", False, False)]


@pytest.mark.parametrize("max_redirects", [0, 3])
def test_redirects_stop_at_max_redirects(server, max_redirects):
    assert send_get(f"{server.url}/loop", max_redirects=max_redirects).status == 307
    assert len(server.requests) == max_redirects + 1


def test_timeout_is_named_in_the_error(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(http_client, "_TIMEOUT_SECONDS", 0.1)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(ConnectionError, match="timed out"),
    ):
        send_get(f"http://127.0.0.1:{listener.getsockname()[1]}")


def test_http_proxy_is_used_and_all_proxy_is_ignored(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "[::1]")
    monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
    monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
    send_get(f"{server.url}/target")
    assert server.requests[0][0] == f"{server.url}/target"  # a proxy receives the absolute URL
