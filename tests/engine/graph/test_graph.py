import math

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, ERASE, MAX_WEIGHT, REMOVE
from ripplewalk.engine.graph.allocator import UNIT_BYTES
from ripplewalk.engine.graph.graph import CREATED, OVERFLOWED, Graph
from ripplewalk.engine.settings import GraphSettings

pytestmark = pytest.mark.fast


def apply_changes(graph, src, dst, weight=1.0, op=ADD, time=np.nan):
    count = len(src)
    columns = np.full(count, weight, float), np.full(count, time), np.full(count, op, np.uint8)
    return graph.apply_events(np.array(src, np.int32), np.array(dst, np.int32), *columns)


def get_edge_weights(graph, row_count):
    return {
        (src, dst): weight
        for src, dst, weight, *_ in graph.get_edges_in_range(0, row_count).tolist()
    }


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("repeats", ["sum", "replace"])
def test_random_changes_match_reference_dict(directed, repeats):
    rng, row_count = np.random.default_rng(0), 400
    settings = GraphSettings(directed=directed, repeats=repeats)
    graph, expected, edge_times = Graph(settings, row_count, 1 << 24), {}, {}
    for iteration in range(40):
        # Low rows become hubs with hash indexes, and the graph alternately grows and shrinks.
        src, dst = (row_count * rng.random((2, 1000)) ** 3).astype(int)
        weights = rng.choice([1, 1, 1, 0.25, 1e9], 1000)
        removal_probability = 0.95 if iteration % 20 > 9 else 0.2
        ops = rng.choice(
            [REMOVE, ADD, ERASE], 1000, p=[removal_probability, 0.999 - removal_probability, 0.001]
        )
        times = np.where(rng.random(1000) < 0.5, rng.random(1000), np.nan)
        apply_changes(graph, src, dst, weights, ops, times)
        for a, b, weight, op, time in zip(src, dst, weights, ops, times, strict=True):
            pair = (a, b) if directed else (min(a, b), max(a, b))
            if op == ADD:
                edge_times[pair] = np.fmax(time, edge_times[pair]) if pair in expected else time
                expected[pair] = weight + (expected.get(pair, 0) if repeats == "sum" else 0)
            elif op == REMOVE:
                expected.pop(pair, None)
            else:
                expected = {
                    edge: edge_weight for edge, edge_weight in expected.items() if a not in edge
                }
        if iteration % 8 == 7:
            chunks = np.array_split(graph.get_edges_in_range(0, row_count), 3)
            graph = Graph(settings, row_count, 1 << 24)
            graph.load_edges(row_count, chunks.copy)
            graph.present[:] = True
        assert get_edge_weights(graph, row_count) == expected
        edges = graph.get_edges_in_range(0, row_count)
        pairs = edges[["src", "dst"]].tolist()
        np.testing.assert_array_equal(edges["time"], [edge_times[pair] for pair in pairs])
        assert (graph.edge_count, graph.total_weight) == (
            len(expected),
            math.fsum(expected.values()),
        )
        assert graph.get_weights(*np.array(list(expected)).T).tolist() == list(expected.values())
        hub_weights = [weight for (a, b), weight in expected.items() if a != b and 0 in (a, b)]
        assert graph.get_degrees([0]) == len(hub_weights)
        assert graph.get_strengths([0]) == pytest.approx(sum(hub_weights))


def test_removing_large_weight_leaves_no_rounding_error():
    graph = Graph(GraphSettings(), 4, 1 << 20)
    apply_changes(graph, [0, 0, 0], [1, 2, 3], [1e-6, 1e20, 2e-6])
    apply_changes(graph, [2], [0], op=REMOVE)
    assert graph.get_strengths([0]) == pytest.approx(3e-6, rel=1e-12)
    assert graph.total_weight == pytest.approx(3e-6, rel=1e-12)


def test_weight_sum_above_max_weight_is_rejected():
    graph = Graph(GraphSettings(), 2, 1 << 20)
    assert apply_changes(graph, [0, 0], [1, 1], MAX_WEIGHT).results.tolist() == [
        CREATED,
        OVERFLOWED,
    ]
    assert get_edge_weights(graph, 2) == {(0, 1): MAX_WEIGHT}


@pytest.mark.parametrize(
    ("weighted", "timed", "max_bytes"), [(False, False, 13), (False, True, 23), (True, True, 46)]
)
def test_edge_memory_depends_on_weights_and_timestamps(weighted, timed, max_bytes):
    rng, graph = np.random.default_rng(0), Graph(GraphSettings(repeats="replace"), 5000, 1 << 24)
    src, dst = rng.integers(0, 5000, (2, 50_000))
    apply_changes(graph, src, dst, 2 + rng.random(50_000) * weighted, time=1.0 if timed else np.nan)
    assert graph._arrays.pool.state["top"][0] * UNIT_BYTES < max_bytes * graph.edge_count


def test_freed_blocks_are_reused_for_other_list_sizes():
    graph, rows = Graph(GraphSettings(), 1200, 1 << 16), np.arange(1200)
    for _ in range(5):
        apply_changes(graph, rows[::2], rows[1::2])
        apply_changes(graph, rows[::2], rows[1::2], op=REMOVE)
        apply_changes(graph, 0 * rows[:600], rows[:600])
        apply_changes(graph, [0], [0], op=ERASE)
    assert graph.edge_count == 0
    with pytest.raises(MemoryError, match="memory limit"):
        apply_changes(graph, *np.triu_indices(200, 1))
