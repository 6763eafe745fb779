"""Compares queries on a sharded engine with a local engine that has the same graph and vectors."""

import random
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.shard_reads import ShardReader
from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.store.stored_shard import ShardStore
from ripplewalk.stream.cluster.search import ShardedNearestSearch, ShardSearch
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace
from tests.stream.web.spaces import create_backend, run_server
from tests.support.engines import create_test_engine
from tests.support.purchases import generate_purchases
from tests.support.states import (
    build_erase_event,
    build_remove_event,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)
from tests.support.unreliable import UnreliableTransport

SETTINGS = {"dimensions": 16, "models": ["line1", "line2"]}
SHARDS = 3
SEARCHES = [
    ("similar", {"id": "user:1"}),
    ("similar", {"id": "user:2", "prefix": "item:", "exclude_neighbours": True, "model": "line"}),
    ("similar", {"id": "item:3", "exclude_neighbours": True, "k": 30}),
    ("similar", {"vector": list(range(16)), "prefix": "user:1"}),
    ("similar", {"id": "user:1", "prefix": "nothing"}),
    ("recommend", {"id": "user:1", "prefix": "item:"}),
    ("recommend", {"recent": ["item:1", "item:9"], "exclude": ["item:17"]}),
    ("recommend", {"id": "user:4", "candidates": ["item:1", "item:2", "item:3", "gone"]}),
    ("recommend", {"id": "nobody"}),
]


def open_sharded_state(directory):
    def create_transport(*_):
        return UnreliableTransport(
            SHARDS, partial(Shard, ShardSearch, ShardStore), random.Random(0)
        )

    return open_test_pipeline(
        directory, connect=create_transport, cluster={"shards": SHARDS}, **SETTINGS
    )


def get_search_service(shard):
    return shard.services[ShardSearch.search_index]


def create_space(state):
    view, nearest = state.engine.view, partial(ShardedNearestSearch, state.engine.client)
    return EmbeddingSpace("s", view, view, state.engine.ranker.view, nearest)


@pytest.fixture(scope="module")
def spaces(tmp_path_factory):
    """Yield a sharded state and an equal local space, with one isolated and one erased vertex."""
    initial_batches = [
        Batch("shop", generate_purchases(3000, 300, 304), None, []),
        build_test_batch(("lone", "user:1")),
    ]
    with (
        closing(open_sharded_state(tmp_path_factory.mktemp("state"))) as state,
        closing(create_test_engine(**SETTINGS)) as local,
    ):
        for batches in (
            initial_batches,
            [build_test_batch(build_remove_event("lone", "user:1"), build_erase_event("user:9"))],
        ):
            for event_batch in batches:
                state.apply_batch(event_batch), local.apply_events(event_batch.events)
            train_until_idle(state)
        local.training_queue.dequeue_work(local.pending_count, 1)
        rows = np.flatnonzero(local.ids.generations[: local.ids.row_count])
        for name, column in state.engine.view.copy_rows(rows).columns.items():
            local.view.columns[name][rows] = column
        yield state, EmbeddingSpace("s", local.view, local.view, state.engine.ranker.view)


def send_request(client, path, body=None, **params):
    response = client.request("POST" if body else "GET", f"/v1/{path}", json=body, params=params)
    assert response.status_code == 200, response.text
    return {key: value for key, value in response.json().items() if key != "freshness"}


def test_exact_results_match_local_engine(spaces):
    state, local = spaces
    with (
        run_server(create_backend(create_space(state))) as client,
        run_server(create_backend(local)) as expected,
    ):
        for path, body in [
            *SEARCHES,
            ("vectors", {"ids": ["user:1", "item:2", "lone", "user:9"], "model": "line"}),
            ("score", {"pairs": [["user:1", "item:2"], ["user:9", "item:3"]], "model": "line2"}),
        ]:
            assert send_request(client, path, body) == send_request(expected, path, body)
        assert send_request(client, "map", id="user:1") == send_request(
            expected, "map", id="user:1"
        )
        sharded_response, local_response = (
            send_request(c, "neighbours", id="item:3", k=100) for c in (client, expected)
        )
        assert sorted(sharded_response["neighbours"]) == sorted(local_response["neighbours"])
        assert sharded_response["degree"] == len(sharded_response["neighbours"]) > 1


def test_indexed_query_runs_on_shards_with_few_small_requests(spaces, monkeypatch):
    state, local = spaces
    transport, calls = state.engine.client.transport, []

    def record_and_submit_read(shard, request, original=transport.submit_read):
        calls.append((request.method, result := original(shard, request)))
        return result

    monkeypatch.setattr(transport, "submit_read", record_and_submit_read)
    # 128 is less than the row count of a shard.
    monkeypatch.setattr("ripplewalk.stream.search.nearest.MIN_CANDIDATES", 128)
    with (
        run_server(create_backend(create_space(state)), exact_below=0) as client,
        run_server(create_backend(local)) as expected,
    ):
        for path, body in SEARCHES:
            calls.clear()
            response = send_request(client, path, body)
            assert response | {"exact": True} == send_request(expected, path, body)
            assert response["exact"] == ("candidates" in body)
            assert len(calls) <= 4 * SHARDS
            assert (
                sum(len(result) for method, result in calls if method is ShardReader.get_vectors)
                <= 40
            )
    assert all(get_search_service(shard)._search[1]._indexes for shard in transport.shards)


@pytest.mark.parametrize("exact_below", [0, 1000])
def test_query_fails_while_shard_is_unavailable_and_succeeds_after_reload(tmp_path, exact_below):
    request = {"vector": [1] * 16, "k": 100}
    with open_sharded_state(tmp_path) as state:
        queries = QueryService(create_space(state), exact_below=exact_below)
        assert queries.find_similar(**request).similar == []  # all shards are empty
        link, vertex_ids = state.engine.client, {str(number) for number in range(30)}
        state.apply_batch(
            build_test_batch(*((name, str(int(name) // 2)) for name in sorted(vertex_ids)))
        )
        train_until_idle(state)
        link.transport.restart_shard(1)
        with pytest.raises(ShardUnavailableError, match="shard 1"):
            queries.find_similar(**request)
        with pytest.raises(ShardUnavailableError, match="shard 1"):
            queries.recommend_links(recent=sorted(vertex_ids)[:16])
        state.run_maintenance()
        train_until_idle(state)
        assert {similar.id for similar in queries.find_similar(**request).similar} == vertex_ids


@pytest.mark.parametrize("endpoint", ["similar", "recommend"])
def test_reload_clears_index_failure(tmp_path, endpoint):
    with open_sharded_state(tmp_path) as state:
        state.apply_batch(
            build_test_batch(*((str(number), str(number // 2)) for number in range(1, 30)))
        )
        train_until_idle(state)
        queries = QueryService(create_space(state), exact_below=0)
        methods = {"similar": queries.find_similar, "recommend": queries.recommend_links}
        send_query = partial(methods[endpoint], "1")
        transport = state.engine.client.transport
        get_search_service(transport.shards[1])._get_searcher(0.5)[1]._problem = "index failed"
        send_query()
        assert queries.search.error_message == "shard 1: index failed"
        transport.restart_shard(1)
        state.run_maintenance()
        train_until_idle(state)
        assert not send_query().exact
        assert queries.search.error_message is None
