import pytest

from ripplewalk.engine.events import Events
from ripplewalk.stream.query.space import EmbeddingSpace
from tests.stream.web.spaces import FakeVectorView, create_backend, run_server

pytestmark = pytest.mark.fast


def test_examples_use_currently_trained_vertices(new_engine):
    engine, space = new_engine(Events.from_columns(["two\nlines", "a&b"], ["a&b", "c"]))
    engine.apply_events(Events.from_columns(["untrained"], ["c"]))
    spaces = [None]
    with run_server(create_backend(None, space=lambda: spaces[-1])) as client:

        def get_example_ids():
            operation = client.get("/openapi.json").json()["paths"]["/v1/vectors"]["post"]
            return set(operation["requestBody"]["content"]["application/json"]["example"]["ids"])

        assert get_example_ids() == {"alice", "bob"}
        spaces.append(space)
        assert get_example_ids() == {"a&b", "c"}


@pytest.fixture(scope="module")
def replica():
    vectors = FakeVectorView(50)
    vectors.trained_at[2] = 0
    with run_server(create_backend(EmbeddingSpace("s", vectors)), token="secret") as client:
        client.headers["Authorization"] = "Bearer secret"
        yield client


@pytest.mark.parametrize(
    ("status", "method", "path", "options"),
    [
        (401, "get", "/v1/status", {"headers": {"Authorization": "Bearer other"}}),
        (404, "get", "/v1/vectors", {"params": {"id": "nobody"}}),
        (404, "post", "/v1/score", {"json": {"pairs": [["no", "body"]]}}),
        (409, "get", "/v1/similar", {"params": {"id": "user:2"}}),
        (415, "post", "/v1/similar", {"content": b"{}"}),
        (422, "get", "/v1/neighbours", {"params": {"id": "user:0", "offset": -1}}),
        (422, "post", "/v1/vectors", {"json": {}}),
        (501, "post", "/v1/snapshots", {}),
    ],
)
def test_error_responses_match_openapi_schema(replica, status, method, path, options):
    document = replica.get("/openapi.json").json()
    response = replica.request(method, path, **options)
    assert response.status_code == status
    response_spec = document["paths"][path][method]["responses"][str(status)]
    name = response_spec["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    fields = document["components"]["schemas"][name]["properties"]
    json_types = {str: "string", list: "array"}
    assert {key: json_types[type(value)] for key, value in response.json().items()} == {
        key: field["type"] for key, field in fields.items()
    }
