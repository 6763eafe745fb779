import math
import time

import numpy as np
import pytest

from ripplewalk.engine.events import ERASE, REMOVE, Events
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from tests.stream.web.spaces import FakeVectorView, create_backend, find_exact_nearest, run_server
from tests.support.engines import apply_and_train
from tests.support.processes import wait_until

GRAPH = generate_block_model(200, 1500, 4, mixing=0.05)
SPECIAL_IDS = [
    "a/b",
    "what?x=1&y",
    "100%",
    "%41",
    "a b",
    "a+b",
    "#",
    "张三",
    "007",
    " ",
    "<script>",
]


@pytest.fixture
def engine_and_client(new_engine):
    engine, space = new_engine(
        GRAPH.to_events(), Events.from_columns(SPECIAL_IDS, ["0"] * len(SPECIAL_IDS))
    )
    figures = ServerStatistics(lag=7, pending_vertices=2, freshness_seconds=0.25)
    with run_server(create_backend(space, figures=lambda: figures)) as client:
        yield engine, client


@pytest.fixture
def client(engine_and_client):
    return engine_and_client[1]


def get_similar_ids(client, **parameters):
    return [match["id"] for match in client.get("/v1/similar", params=parameters).json()["similar"]]


def test_vectors_match_published_values_and_include_freshness(engine_and_client):
    engine, client = engine_and_client
    for model in engine.view.widths:
        result = client.get("/v1/vectors", params={"id": SPECIAL_IDS, "model": model}).json()
        assert [vertex["id"] for vertex in result["vectors"]] == SPECIAL_IDS
        published = engine.view.get_embeddings(model, engine.ids.get_rows(SPECIAL_IDS))
        assert np.array_equal([vertex["vector"] for vertex in result["vectors"]], published)
    assert result["space_id"] == "s1"
    freshness = {"lag": 7, "pending_vertices": 2, "seconds": 0.25}
    assert result["freshness"] == freshness | {"as_of": pytest.approx(time.time(), abs=300)}
    assert result["vectors"][0]["trained_at"] == pytest.approx(time.time(), abs=300)
    assert all(len(get_similar_ids(client, id=id)) == 10 for id in SPECIAL_IDS)


def test_unknown_ids_are_reported(client):
    result = client.post("/v1/vectors", json={"ids": [42, "042", 42.0, "nobody"]}).json()
    assert [vertex["id"] for vertex in result["vectors"]] == ["42", "42"]
    assert result["unknown"] == ["042", "nobody"]
    for response in (
        client.get("/v1/vectors?id=nobody"),
        client.get("/v1/similar?id=nobody"),
        client.get("/v1/neighbours?id=nobody"),
        client.post("/v1/score", json={"pairs": [["1", "nobody"]]}),
    ):
        assert response.status_code == 404
        assert response.json() == {"detail": "unknown id 'nobody'", "unknown": ["nobody"]}


def test_similar_accepts_id_or_vector(engine_and_client):
    engine, client = engine_and_client
    rows = np.arange(engine.ids.row_count)
    matrix = engine.view.get_embeddings("line", rows)
    vector = matrix[engine.ids.get_rows(["5"])[0]]
    expected = [engine.ids.vertex_ids[row] for row in find_exact_nearest(matrix, vector, rows, 11)]
    assert get_similar_ids(client, id="5", model="line") == expected[1:]
    assert all(int(id) % 4 == 1 for id in expected)
    for scale in (1, 1e-60):
        body = {"vector": [scale * x for x in vector.tolist()], "model": "line", "k": 11}
        assert [
            n["id"] for n in client.post("/v1/similar", json=body).json()["similar"]
        ] == expected


def test_similar_filters_by_prefix_and_excludes_neighbours(client):
    linked = {str(v) for v in [*GRAPH.dst[GRAPH.src == 5], *GRAPH.src[GRAPH.dst == 5]]}
    result = client.get("/v1/neighbours?id=5").json()
    assert (set(result["neighbours"]), result["degree"]) == (linked, len(linked))
    all_ids = get_similar_ids(client, id="5", k=1000)
    expected = [id for id in all_ids if id.startswith("1") and id not in linked]
    assert get_similar_ids(client, id="5", prefix="1", exclude_neighbours=True) == expected[:10]


def test_neighbours_are_paginated(client):
    def get_page(**parameters):
        return client.get("/v1/neighbours", params={"id": "5", **parameters}).json()["neighbours"]

    assert [id for offset in range(0, 60, 4) for id in get_page(k=4, offset=offset)] == get_page()
    assert get_page(offset=10**30) == []


def test_map_positions_unsampled_vertex_in_its_cluster():
    vectors = FakeVectorView(1000)
    vectors.trained_at[999] = 0
    with run_server(create_backend(EmbeddingSpace("s", vectors))) as client:
        result = client.get("/v1/map", params={"id": [*vectors.vertex_ids[1:], "nobody"]}).json()
        assert client.get("/v1/map?id=nobody").json()["placed"] == []
    sampled = {id: position for id, *position in result["points"]}
    placed = {id: position for id, *position in result["placed"]}
    assert placed.keys() == set(vectors.vertex_ids[1:999]) - sampled.keys()
    for id, position in placed.items():
        nearest_id = min(sampled, key=lambda other: math.dist(sampled[other], position))
        assert int(nearest_id[5:]) % 5 == int(id[5:]) % 5


def test_untrained_vertex_is_flagged_and_erased_vertex_is_unknown(engine_and_client):
    engine, client = engine_and_client
    assert "9" in [id for id, *_ in client.get("/v1/map").json()["points"]]
    engine.apply_events(Events.from_columns(["new"], ["5"]))
    engine.apply_events(Events.from_columns(["9"], ["9"], op=ERASE))
    [vertex] = client.get("/v1/vectors?id=new").json()["vectors"]
    assert (vertex["trained_at"], vertex["pending"]) == (None, True)
    assert client.get("/v1/similar?id=new").status_code == 409
    assert not {"new", "9"} & set(get_similar_ids(client, id="5", k=1000))
    assert "9" not in [id for id, *_ in client.get("/v1/map").json()["points"]]
    result = client.post("/v1/score", json={"pairs": [["new", "5"], ["9", "5"], ["1", "5"]]}).json()
    assert [score is None for score in result["scores"]] == [True, True, False]
    assert (result["untrained"], result["unknown"]) == (["new"], ["9"])


@pytest.mark.parametrize("exact_below", [0, 1000])
@pytest.mark.parametrize("loss", [("twin", "5", REMOVE), ("5", "5", ERASE)])
def test_isolated_vertex_is_excluded_until_reconnected(new_engine, loss, exact_below):
    engine, space = new_engine(GRAPH.to_events(), Events.from_columns(["twin", "leaf"], ["5", "5"]))
    with run_server(create_backend(space), exact_below=exact_below) as client:

        def is_in_results():
            mapped = "twin" in [id for id, *_ in client.get("/v1/map").json()["points"]]
            return "twin" in get_similar_ids(client, id="leaf", k=3), mapped

        assert is_in_results() == (True, True)
        [before] = client.get("/v1/vectors?id=twin").json()["vectors"]
        apply_and_train(engine, Events.from_columns([loss[0]], [loss[1]], op=loss[2]))
        assert is_in_results() == (False, False)
        assert client.get("/v1/vectors?id=twin").json()["vectors"] == [before | {"isolated": True}]
        apply_and_train(engine, Events.from_columns(["twin", "leaf"], ["5", "5"]))
        wait_until(lambda: is_in_results() == (True, True), "the vertex to return")


def test_links_within_a_community_score_higher(client):
    within = [{"src": v, "dst": v + 4} for v in range(50)]
    across = [[v, v + 5] for v in range(50)]
    scores = client.post("/v1/score", json={"pairs": within + across}).json()["scores"]
    assert np.mean(np.subtract.outer(scores[:50], scores[50:]) > 0) > 0.9


def test_scores_are_asymmetric_on_a_directed_graph(new_engine):
    pairs = [[f"user{user}", f"item{(user + n) % 20}"] for user in range(40) for n in range(3)]
    _, space = new_engine(
        Events.from_columns(*map(list, zip(*pairs, strict=True))), graph={"directed": True}
    )
    with run_server(create_backend(space)) as client:
        forward, backward = (
            np.array(client.post("/v1/score", json={"pairs": requested}).json()["scores"])
            for requested in (pairs, [pair[::-1] for pair in pairs])
        )
        for model, directional in ("line", True), ("line1", False):
            result = client.post("/v1/score", json={"pairs": pairs, "model": model}).json()
            assert result["directional"] is directional
    assert (forward > backward).mean() > 0.9


def test_invalid_request_returns_422_with_cause(client):
    for path, body, cause in [
        ("similar", '{"id": "1", "k": 1001}', "body.k"),
        ("similar", '{"id": "1", "model": "word2vec"}', "available models: deepwalk"),
        ("similar", '{"id": "1", "kk": 3}', "body.kk"),
        ("similar", "{}", "either id or vector"),
        ("similar", '{"vector": [1, 2]}', "requires 128"),
        ("similar", '{"vector": [NaN]}', "body.vector.0"),
        ("similar", f'{{"vector": {[0] * 128}}}', "all zeros"),
        ("similar", '{"vector": [1], "exclude_neighbours": true}', "needs an id"),
        ("similar", '{"id": "\\ud800"}', "body.id"),
        ("similar", '{"\\ud800": 1}', "body"),
        ("vectors", '{"ids": [1.5]}', "an integer"),
        ("vectors", f'{{"ids": {[1] * 1001}}}', "at most 1000"),
        ("score", f'{{"pairs": {[[1, 2]] * 10_001}}}', "at most 10000"),
        ("score", '{"pairs": [["1"]]}', "body.pairs.0"),
        ("score", '{"pairs": ', "not valid JSON, at character 10"),
    ]:
        headers = {"Content-Type": "application/json"}
        response = client.post(f"/v1/{path}", content=body, headers=headers)
        assert response.status_code == 422, body
        assert cause in response.json()["detail"]
    assert "one id" in client.get("/v1/similar?id=1&id=2").json()["detail"]
    assert "query.idd" in client.get("/v1/similar?id=1&idd=2").json()["detail"]


def test_id_pages_list_each_vertex_once_while_rows_change():
    vectors = FakeVectorView(25)
    with run_server(create_backend(EmbeddingSpace("s", vectors))) as client:
        pages = [client.get("/v1/ids?k=10").json()]
        expected = [*vectors.vertex_ids[:10], *vectors.vertex_ids[20:]]
        for row in [3, *range(10, 20)]:
            vectors.reassign_row(row, None)
        while cursor := pages[-1]["next_cursor"]:
            pages.append(client.get("/v1/ids", params={"k": 10, "cursor": cursor}).json())
    assert [len(page["ids"]) for page in pages] == [10, 0, 5]
    assert [vertex_id for page in pages for vertex_id in page["ids"]] == expected


def test_id_listing_rejects_foreign_cursor_and_oversized_page():
    backend = create_backend(EmbeddingSpace("s", FakeVectorView(5)))
    with run_server(backend) as first, run_server(backend) as second:
        cursor = first.get("/v1/ids?k=2").json()["next_cursor"]
        response = second.get("/v1/ids", params={"cursor": cursor})
        assert response.status_code == 422 and "same daemon or replica" in response.text
        for query in ["k=0", "k=10001", "cursor=2", f"cursor={cursor}x"]:
            assert first.get(f"/v1/ids?{query}").status_code == 422
        last_page = first.get("/v1/ids", params={"cursor": cursor + "9" * 30}).json()
        assert (last_page["ids"], last_page["next_cursor"]) == ([], None)
