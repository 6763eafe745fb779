"""QueryService returns the same results from a stored state as from the live engine."""

from unittest.mock import Mock

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.query.errors import UnknownVertexError, UntrainedVertexError
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.query.stored import create_stored_space
from tests.support.states import (
    build_erase_event,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)


@pytest.fixture
def services(tmp_path, monkeypatch):
    """Yield a live service, a stored service and its reader, for a graph of several chunks."""
    monkeypatch.setattr("ripplewalk.stream.query.stored.CHUNK_ROWS", 64)
    with open_test_pipeline(tmp_path / "state", dimensions=16) as state:
        state.apply_batch(Batch("edges", generate_block_model(200, 1500).to_events(), None))
        state.apply_batch(build_test_batch(("loop", "loop"), build_erase_event("7")))
        train_until_idle(state)
        state.store.flush()
        view = state.engine.view
        with StateReader.open_state(tmp_path / "state") as reader:
            live = QueryService(
                EmbeddingSpace(reader.space_id, view, view, state.engine.ranker.view)
            )
            yield live, QueryService(create_stored_space(reader, load_ranker(reader).view)), reader


def drop_volatile_fields(value):
    if isinstance(value, list):
        return [drop_volatile_fields(item) for item in value]
    if isinstance(value, dict):
        names = value.keys() - {"freshness", "pending"}
        return {name: drop_volatile_fields(value[name]) for name in names}
    return value


def test_stored_results_equal_live_results(services):
    for run_query in (
        lambda service: service.get_vectors(["150", "7", "3", "loop", "150"], "line"),
        lambda service: service.find_similar("5", k=500),
        lambda service: service.find_similar("5", prefix="1", exclude_neighbours=True),
        lambda service: service.find_similar("5", prefix="no match"),
        lambda service: service.find_similar(vector=[1.0] * 16),
        lambda service: service.recommend_links("5", recent=["9", "7"], exclude=["13"]),
        lambda service: service.recommend_links("7", candidates=["190", "2", "60"]),
        lambda service: service.score_links([("199", "1"), ("7", "1"), ("loop", "1")], "line"),
    ):
        expected, actual = (run_query(service).model_dump() for service in services[:2])
        assert drop_volatile_fields(actual) == drop_volatile_fields(expected)
    expected, actual = (service.get_neighbours("5", 500) for service in services[:2])
    assert (actual.degree, set(actual.neighbours)) == (expected.degree, set(expected.neighbours))


def test_invalid_queries_raise_typed_errors(services):
    for service in services[:2]:
        with pytest.raises(UnknownVertexError, match="unknown id '7'"):
            service.find_similar("7")
        with pytest.raises(UntrainedVertexError):
            service.find_similar("loop")
        with pytest.raises(UsageError, match="word2vec"):
            service.find_similar("5", model="word2vec")


def test_stored_search_reads_each_chunk_once(services, monkeypatch):
    _, service, reader = services
    monkeypatch.setattr(reader, "read_vectors", read_vectors := Mock(wraps=reader.read_vectors))
    service.find_similar("5", k=1)
    row_count = sum(call.args[1] - call.args[0] for call in read_vectors.call_args_list)
    assert row_count <= reader.head.size + 2  # allow for the query row and the result row
