import threading
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.ranker.features import NO_SOURCE
from ripplewalk.engine.ranker.query import NO_ROWS
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.search.nearest import NearestNeighbourSearch
from ripplewalk.stream.search.recommend import Recommender
from tests.support.engines import apply_and_train, create_test_engine

GRAPH = generate_block_model(12_000, 60_000, 40, exponent=2.8)


@pytest.mark.parametrize("prefix", ["", "1"])
def test_shortlist_has_high_recall_while_edges_are_added(monkeypatch, prefix):
    monkeypatch.setattr("ripplewalk.stream.search.recommend._POPULAR_COUNT", 150)
    monkeypatch.setattr("ripplewalk.stream.search.recommend._SIMILAR_COUNT", 150)
    monkeypatch.setattr("ripplewalk.stream.search.recommend._POPULAR_POOL_SIZE", 1500)
    engine = apply_and_train(
        create_test_engine(models=["deepwalk"], dimensions=64), GRAPH[:59_000].to_events()
    )
    with closing(NearestNeighbourSearch(engine.view, 0, 0.5)) as nearest:
        recommender, recalls = Recommender(engine.view, engine.ranker.view, nearest), []
        for number, source in enumerate([NO_SOURCE, *range(0, 9000, 300)]):
            query = recommender.build_query(source, NO_ROWS)
            excluded = engine.view.get_neighbours(max(source, 0))
            approximate, exact = (
                recommender.find_top_k(query, 20, prefix, excluded, exact=is_exact)
                for is_exact in (False, True)
            )
            assert (
                exact.exact
                and not approximate.exact
                and not np.isin(approximate.rows, excluded).any()
            )
            assert all(name.startswith(prefix) for name in engine.ids.vertex_ids[approximate.rows])
            recalls.append(np.isin(exact.rows, approximate.rows).mean())
            apply_and_train(engine, GRAPH[59_000 + 30 * number :][:30].to_events())
    assert np.mean(recalls) > 0.95


def test_popularity_sort_retries_after_shard_was_unavailable(monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.search.recommend._MIN_SORT_INTERVAL", 0)
    monkeypatch.setattr("ripplewalk.stream.search.recommend._SORT_CPU_FRACTION", 1)
    monkeypatch.setattr(threading, "excepthook", excepthook := Mock())
    engine = apply_and_train(create_test_engine(models=["deepwalk"]), GRAPH[:200].to_events())
    recommender = Recommender(
        engine.view, engine.ranker.view, NearestNeighbourSearch(engine.view, 0, 0.5)
    )
    expected_order = recommender._get_popularity_order()
    apply_and_train(engine, GRAPH[200:205].to_events())
    monkeypatch.setattr(
        recommender,
        "_sort_by_popularity",
        sort := Mock(side_effect=ShardUnavailableError("shard is reloading")),
    )
    for _ in range(2):
        assert recommender._get_popularity_order() is expected_order
        for thread in threading.enumerate():
            if thread.name == "popularity":
                thread.join()
    assert (sort.call_count, excepthook.call_count) == (2, 0)
