"""Every implementation of the query methods must give the same results and exceptions."""

import shutil
from contextlib import ExitStack, closing

import numpy as np
import pytest

import ripplewalk
from ripplewalk import UnknownVertexError, UntrainedVertexError, UsageError
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.web import schema
from ripplewalk.stream.web.server import WebServer
from ripplewalk.stream.web.settings import HttpSettings
from tests.stream.web.spaces import create_backend
from tests.support.states import open_test_pipeline

pytestmark = [pytest.mark.fast, pytest.mark.filterwarnings("ignore:the result has 1 untrained")]

SPECIAL_IDS = ["a b", "50%20", "张三", "007", 'x?y&"z"', "two\nlines"]
EDGES = [
    *((f"user:{user}", f"item:{(user + step) % 8}") for user in range(12) for step in (0, 1, 3)),
    *((vertex_id, "item:0") for vertex_id in SPECIAL_IDS),
    ("1", "2"),
    ("2", "item:1"),
]
ALL_IDS = {vertex_id for edge in EDGES for vertex_id in edge} | {"isolated", "untrained"}


def populate_embedder(embedder):
    embedder.add_edges([*EDGES, ("erased", "item:2"), ("isolated", "item:3")])
    embedder.train_pending()
    embedder.remove_edges([("isolated", "item:3")])
    embedder.add_edges([("untrained", "item:4")])
    embedder.erase_vertices(["erased"])


@pytest.fixture(scope="module")
def state_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("contract") / "state"
    with ripplewalk.Embedder(directory, threads=1, dimensions=16) as embedder:
        populate_embedder(embedder)
    return directory


@pytest.fixture(scope="module")
def service(state_directory):
    """The source of the expected results: a QueryService on a live engine, as in a daemon."""
    directory = shutil.copytree(state_directory, state_directory.with_name("served"))
    with open_test_pipeline(directory) as pipeline:
        engine = pipeline.engine
        space = EmbeddingSpace("served", engine.view, engine.view, engine.ranker.view)
        with closing(QueryService(space)) as service:
            yield service


@pytest.fixture(scope="module", params=["memory", "read_only", "client"])
def open_queries(request, state_directory, service):
    """Return a function that opens one implementation on the graph, with the given `id_type`."""
    with ExitStack() as stack:
        if request.param == "client":
            backend = create_backend(service.space)
            server = stack.enter_context(WebServer(HttpSettings(port=0, token="secret"), backend))

        def open_implementation(id_type=str):
            if request.param == "client":
                return ripplewalk.Client(server.url, "secret", id_type=id_type)
            if request.param == "read_only":
                return ripplewalk.Embedder(state_directory, read_only=True, id_type=id_type)
            embedder = ripplewalk.Embedder(threads=1, dimensions=16, id_type=id_type)
            populate_embedder(embedder)
            return embedder

        yield open_implementation


@pytest.fixture(scope="module")
def queries(open_queries):
    with open_queries() as implementation:
        yield implementation


def assert_same_ranking(results, expected):
    assert len(results) > 0
    assert [result.id for result in results] == [result.id for result in expected]
    scores = [result.score for result in expected]
    assert [result.score for result in results] == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("model", [None, "line"])
def test_get_vectors_keeps_order_and_duplicates(queries, service, model):
    ids = ["user:3", *SPECIAL_IDS, "item:0", "user:3"]
    embeddings, expected = queries.get_vectors(ids, model), service.get_vectors(ids, model)
    assert (embeddings.ids, embeddings.model) == (ids, expected.model)
    assert embeddings.vectors.dtype == np.float32
    assert embeddings.vectors.tolist() == [vertex.vector for vertex in expected.vectors]


def test_get_vectors_without_ids_returns_all_vertices(queries):
    with pytest.warns(UserWarning, match="1 untrained vector"):
        embeddings = queries.get_vectors()
    assert sorted(embeddings.ids) == sorted(ALL_IDS)
    assert (embeddings.isolated, embeddings.untrained) == (["isolated"], ["untrained"])
    assert (embeddings.vectors == queries.get_vectors(embeddings.ids).vectors).all()


def test_get_vectors_with_empty_ids_returns_empty_matrix(queries):
    embeddings = queries.get_vectors([], model="line")
    assert (embeddings.ids, embeddings.vectors.shape, embeddings.model) == ([], (0, 32), "line")
    assert embeddings.space_id == queries.get_vectors(["1"]).space_id


def test_get_vectors_accepts_more_ids_than_one_request(queries):
    ids = ["user:1", "item:2", "a b"] * 350
    assert len(ids) > schema.MAX_IDS
    expected = np.tile(queries.get_vectors(ids[:3]).vectors, (350, 1))
    assert (queries.get_vectors(ids).vectors == expected).all()
    with pytest.raises(UnknownVertexError) as caught:
        queries.get_vectors(["first", *ids, "last", "first"])
    assert caught.value.ids == ["first", "last"]


@pytest.mark.parametrize(
    "options",
    [
        {"id": "user:0"},
        {"id": "a b", "k": 3, "prefix": "item:", "model": "line", "exact": True},
        {"id": "user:0", "k": 100, "exclude_neighbours": True},
        {"id": "user:0", "k": 100, "exclude_neighbours": True, "relations": []},
        {"vector": [index / 7 for index in range(16)], "k": 4},
    ],
)
def test_find_similar_matches_service(queries, service, options):
    assert_same_ranking(queries.find_similar(**options), service.find_similar(**options).similar)


@pytest.mark.parametrize(
    "options",
    [
        {"id": "user:0", "prefix": "item:"},
        {"id": "nobody", "k": 3},
        {"recent": ["item:1", "item:2"], "exclude": ["item:3"], "prefix": "item:"},
        {"id": "user:1", "candidates": ["item:6", "item:7", "nobody"]},
    ],
)
def test_recommend_links_matches_service(queries, service, options):
    expected = service.recommend_links(**options).recommended
    assert_same_ranking(queries.recommend_links(**options), expected)


def test_recommend_links_with_empty_candidates_returns_nothing(queries):
    assert queries.recommend_links("user:0", candidates=[]) == []


def test_score_links_gives_none_for_unknown_and_untrained_ids(queries, service):
    pairs = [("user:0", "item:0"), ("user:0", "nobody"), ("untrained", "item:0"), ("张三", "1")]
    scores = queries.score_links(pairs)
    assert [score is None for score in scores] == [False, True, True, False]
    assert scores == pytest.approx(service.score_links(pairs).scores)


@pytest.mark.parametrize(
    ("method", "arguments", "unknown_ids"),
    [
        ("get_vectors", ["user:0", "nobody", "erased"], ["nobody", "erased"]),
        ("get_vectors", [7, 7], ["7"]),
        ("find_similar", "erased", ["erased"]),
        ("score_links", [("user:0", "no"), ("body", "no")], ["no", "body"]),
    ],
)
def test_unknown_ids_raise_unknown_vertex_error(queries, method, arguments, unknown_ids):
    with pytest.raises(UnknownVertexError) as caught:
        getattr(queries, method)(arguments)
    assert caught.value.ids == unknown_ids
    assert str(caught.value) == str(UnknownVertexError(unknown_ids))


@pytest.mark.parametrize(
    ("method", "options", "error_type"),
    [
        ("find_similar", {"id": "untrained"}, UntrainedVertexError),
        ("find_similar", {"id": "user:0", "model": "glove"}, UsageError),
        ("find_similar", {"vector": [1.0, 2.0]}, UsageError),
        ("find_similar", {"vector": [0.0] * 16}, UsageError),
        ("find_similar", {"id": "user:0", "relations": [""]}, UsageError),
        ("recommend_links", {"id": "user:0", "relations": ["bought"]}, UsageError),
        ("get_vectors", {"ids": ["nobody"], "model": "glove"}, UsageError),
        ("get_vectors", {"ids": [], "model": "glove"}, UsageError),
        ("score_links", {"pairs": [("1", "2")], "model": "glove"}, UsageError),
    ],
)
def test_query_errors_match_service(queries, service, method, options, error_type):
    with pytest.raises(error_type) as expected:
        getattr(service, method)(**options)
    with pytest.raises(error_type) as caught:
        getattr(queries, method)(**options)
    assert str(caught.value) == str(expected.value)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("find_similar", {}, "either id or vector"),
        ("find_similar", {"id": "user:0", "k": 0}, "^k: "),
        ("find_similar", {"vector": [np.nan] * 16}, "^vector: "),
        ("get_vectors", {"ids": [None]}, "^ids: "),
        ("get_vectors", {"ids": ["\ud800"]}, "^ids: "),
        ("score_links", {"pairs": [("1", "2", "3")]}, "^pairs: "),
    ],
)
def test_invalid_arguments_raise_usage_error(queries, method, options, message):
    with pytest.raises(UsageError, match=message):
        getattr(queries, method)(**options)


def test_id_type_int_converts_results_and_close_ends_queries(open_queries):
    with open_queries(int) as queries:
        assert queries.get_vectors(np.array([2, 1])).ids == [2, 1]
        assert [result.id for result in queries.find_similar(1, prefix="2")] == [2]
        with pytest.raises(UsageError, match="'007' is not a canonical integer"):
            queries.get_vectors(["007"])
    with pytest.raises(UsageError, match="is closed"):
        queries.get_vectors([1])
