import pytest

from tests.stream.decode.registries import serve_registry


@pytest.fixture(autouse=True)
def disable_schema_retry_delays(monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.decode.registry.client._RETRY_DELAYS_SECONDS", (0, 0))


@pytest.fixture
def empty_registry():
    with serve_registry() as server:
        yield server
