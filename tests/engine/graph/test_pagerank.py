import numpy as np
import pytest

from ripplewalk.engine.events import ADD, REMOVE
from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.graph.pagerank import DAMPING, PageRank
from ripplewalk.engine.settings import GraphSettings
from tests.engine.graph.test_graph import apply_changes

pytestmark = pytest.mark.fast


def solve_pagerank(graph, row_count):
    edges, links = graph.get_edges_in_range(0, row_count), np.zeros((row_count, row_count))
    links[edges["src"], edges["dst"]] = edges["src"] != edges["dst"]
    links = links if graph.directed else links + links.T
    transitions = links / np.maximum(links.sum(1, keepdims=True), 1)
    return np.linalg.solve(
        np.eye(row_count) - DAMPING * transitions.T, np.full(row_count, 1 - DAMPING)
    )


@pytest.mark.parametrize("directed", [False, True])
def test_incremental_ranks_match_exact_solution(directed):
    rng, row_count = np.random.default_rng(0), 80
    graph = Graph(GraphSettings(directed=directed), row_count, 1 << 22)
    pagerank, ranks = PageRank(graph.adjacency, row_count), np.full(row_count, 1 - DAMPING)
    for iteration in range(60):
        src, dst = (row_count * rng.random((2, 20)) ** 2).astype(int)
        delta = apply_changes(graph, src, dst, op=REMOVE if iteration % 3 == 2 else ADD)
        rows = pagerank.update_ranks(
            np.union1d(src, dst).astype(np.int32), delta.get_link_changes()
        )
        ranks[rows] = pagerank.get_ranks(rows)
        assert ranks == pytest.approx(solve_pagerank(graph, row_count), rel=0.05)
