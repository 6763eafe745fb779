import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import psutil
import pytest
from prometheus_client import CollectorRegistry, Counter

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings
from tests.stream.web.spaces import FakeVectorView, create_backend, run_server


def test_monitoring_endpoints_report_metrics_health_and_readiness():
    registry, problems = CollectorRegistry(), ["the broker is down", "memory is short"]
    Counter("ripplewalk_walks", "Walks.", registry=registry).inc(3)
    with run_server(create_backend(None, registry=registry, problems=lambda: problems)) as client:
        assert "ripplewalk_walks_total 3.0" in client.get("/metrics").text
        assert client.get("/healthz").status_code == 200
        unready = client.get("/readyz")
        assert (unready.status_code, unready.text.splitlines()) == (503, problems)
        response = client.get("/v1/similar?id=a")
        assert response.status_code == 503 and "the broker is down" in response.text
        problems.clear()
        assert client.get("/readyz").status_code == 200
        assert client.get("/anything").status_code == 404


def test_standby_serves_only_status_until_elected():
    figures = [ServerStatistics("standby")]
    with run_server(
        create_backend(EmbeddingSpace("s", FakeVectorView(5)), figures=lambda: figures[-1])
    ) as client:
        for path in ("vectors", "similar", "recommend", "neighbours", "map"):
            response = client.get(f"/v1/{path}?id=user:0")
            assert response.status_code == 503 and "standby" in response.text
        assert client.get("/v1/status").json()["space_id"] == "s"
        figures.append(ServerStatistics("writer"))
        assert client.get("/v1/vectors?id=user:0").status_code == 200


def test_port_conflict_is_reported_and_close_releases_port():
    with WebServer(HttpSettings(port=0), create_backend(None)) as first:
        same_port = HttpSettings(port=first.port)
        with pytest.raises(RipplewalkError, match=rf"port {first.port}: .*in use.*http\.port"):
            WebServer(same_port, create_backend(None))
    WebServer(same_port, create_backend(None)).close()


def test_new_space_does_not_use_old_index():
    spaces = [EmbeddingSpace("old", FakeVectorView(3000))]
    with run_server(create_backend(None, space=lambda: spaces[-1]), exact_below=0) as client:
        assert client.get("/v1/similar?id=user:0").json()["space_id"] == "old"
        spaces.append(EmbeddingSpace("new", FakeVectorView(30, width=8)))
        body = client.get("/v1/similar?id=user:0&k=100").json()
        assert (body["space_id"], len(body["similar"])) == ("new", 29)


@pytest.mark.parametrize(
    ("method", "path", "named"),
    [
        ("GET", "/v1/similar?id=user:0&exclude_neighbours=true", "exclude_neighbours"),
        ("GET", "/v1/neighbours?id=user:0", "/v1/neighbours"),
        ("GET", "/v1/surprises", "/v1/surprises"),
        ("POST", "/v1/snapshots", "/v1/snapshots"),
    ],
)
def test_replica_returns_501_for_graph_queries(method, path, named):
    with run_server(create_backend(EmbeddingSpace("s", FakeVectorView(20)))) as client:
        response = client.request(method, path)
        assert response.status_code == 501
        assert response.json()["detail"].startswith(f"{named} needs the graph")


def test_server_import_does_not_load_faiss():
    code = "import sys, ripplewalk.stream.web.server; sys.exit('faiss' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /hea", b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"],
    ids=["no data", "partial header", "no body"],
)
def test_connection_limit_closes_idle_but_not_active_connections(sent, monkeypatch, caplog):
    monkeypatch.setattr("resource.getrlimit", lambda _: (160, 160))
    started, finish = Event(), Event()
    backend = create_backend(
        EmbeddingSpace("s", FakeVectorView(5)),
        snapshot=lambda: started.set() or {"done": finish.wait(60)},
    )
    with run_server(backend) as client, ThreadPoolExecutor(1) as pool, ExitStack() as idle:
        slow = pool.submit(client.post, "/v1/snapshots")
        idle.callback(finish.set)
        assert started.wait(60)
        address = client.base_url.host, client.base_url.port
        for _ in range(170):
            idle.enter_context(socket.create_connection(address)).sendall(sent)
        assert client.get("/healthz").status_code == client.get("/metrics").status_code == 200
        connections = [
            c for c in psutil.Process().net_connections() if c.laddr == address and c.raddr
        ]
        assert len(connections) <= 41
        finish.set()
        assert slow.result().json()["done"]
    assert len(caplog.records) == 1 and "closing the longest idle" in caplog.text
