from contextlib import closing

import numpy as np
import pytest

from ripplewalk.stream.search.nearest import NearestNeighbourSearch
from ripplewalk.stream.search.top_k import is_in_first_half
from tests.stream.web.spaces import FakeVectorView, find_exact_nearest
from tests.support.processes import wait_until

INDEXED = 100, 1


def measure_recall(nearest, vectors, queries):
    hits = 0
    for query in vectors.matrix[queries]:
        result = nearest.find_nearest_rows("m", query, 10)
        assert not result.exact
        expected = find_exact_nearest(vectors.matrix, query, np.arange(vectors.row_count), 10)
        hits += len(set(result.rows) & set(expected))
    return hits / (10 * len(queries))


def test_small_graph_uses_exact_search():
    vectors = FakeVectorView(5000)
    query = vectors.matrix[7]
    result = NearestNeighbourSearch(vectors, 20_000, 0.04).find_nearest_rows("m", query, 25)
    assert result.exact
    assert result.rows.tolist() == find_exact_nearest(vectors.matrix, query, np.arange(5000), 25)
    assert result.scores[0] == pytest.approx(1)


@pytest.mark.parametrize(("width", "spread"), [(128, 0.5), (128, 0.02), (3, 0.5), (2048, 0.5)])
def test_index_has_high_recall(width, spread):
    vectors = FakeVectorView(3001 if width > 128 else 20_001, width, spread=spread)
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        assert measure_recall(nearest, vectors, range(10)) >= 0.95


@pytest.mark.parametrize("width", [9, 50, 130])
def test_scan_depth_increases_for_large_cluster(width):
    vectors = FakeVectorView(40_000, width, clusters=1, spread=0.5)
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        assert measure_recall(nearest, vectors, range(20)) >= 0.95


def test_single_outlier_expands_candidate_list_only_once():
    candidates = np.arange(100)
    one_late, two_late = np.r_[:9, 99], np.r_[:8, 98, 99]
    assert [
        is_in_first_half(one_late, candidates, is_expanded) for is_expanded in (False, True)
    ] == [
        False,
        True,
    ]
    assert not is_in_first_half(two_late, candidates, True)


@pytest.mark.parametrize("count", [1, 60, 3000])
def test_index_omits_excluded_rows(count):
    vectors = FakeVectorView(10_000)
    query = vectors.matrix[0]
    expected = find_exact_nearest(vectors.matrix, query, np.arange(10_000), count + 10)
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        result = nearest.find_nearest_rows("m", query, 10, excluded_rows=np.array(expected[:count]))
    assert (result.rows.tolist(), result.exact) == (expected[count:], False)


def test_index_tracks_updated_and_new_vertices():
    vectors = FakeVectorView(20_000, clusters=20)
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        assert measure_recall(nearest, vectors, range(10)) >= 0.95
        vectors.move_to_clusters(np.arange(20_000), vectors.rng.integers(20, size=20_000))
        vectors.add_vertices(10_000)
        wait_until(
            lambda: measure_recall(nearest, vectors, range(0, 30_000, 2999)) >= 0.98, timeout=60
        )


@pytest.mark.parametrize("settings", [(20_000, 0.04), INDEXED])
def test_filters_apply_when_only_distant_vertices_match(settings):
    vectors = FakeVectorView(10_000)
    query = vectors.matrix[0]
    cluster = np.arange(0, 10_000, 5)
    with closing(NearestNeighbourSearch(vectors, *settings)) as nearest:
        rows = [row for row in range(1, 10_000, 2) if row % 5]
        for _ in range(3):
            result = nearest.find_nearest_rows(
                "m", query, 10, prefix="item:", excluded_rows=cluster
            ).rows.tolist()
            assert result == find_exact_nearest(vectors.matrix, query, rows, 10)
            erased, renamed, untrained = result[:3]
            vectors.reassign_row(erased, None)
            vectors.reassign_row(renamed, "user:new")
            vectors.trained_at[untrained] = 0
            rows = [row for row in rows if row not in result[:3]]
        assert not len(nearest.find_nearest_rows("m", query, 10, prefix="shop:").rows)


def test_index_failure_is_reported_and_search_falls_back_to_exact():
    vectors = FakeVectorView(2000)
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        nearest.find_nearest_rows("m", vectors.matrix[0], 1)
        vectors.get_changed_rows = None
        assert "index failed" in wait_until(lambda: nearest.error_message)
        vectors.add_vertices(1)
        assert nearest.find_nearest_rows("m", vectors.matrix[2000], 1).rows.tolist() == [2000]


def test_search_returns_k_results_after_cluster_is_erased():
    vectors = FakeVectorView(5000)
    query = vectors.matrix[0].copy()
    with closing(NearestNeighbourSearch(vectors, *INDEXED)) as nearest:
        nearest.find_nearest_rows("m", query, 10)
        for row in range(0, 5000, 5):
            vectors.reassign_row(row, None)
        remaining = np.flatnonzero(vectors.generations)
        result = nearest.find_nearest_rows("m", query, 10).rows.tolist()
        assert result == find_exact_nearest(vectors.matrix, query, remaining, 10)
