import numpy as np
import pytest

from ripplewalk.engine.cluster.placement import Placement, get_edge_shards, get_master_shards
from ripplewalk.stream.demo.block_model import generate_block_model

pytestmark = pytest.mark.fast


def place_graph(graph, shards):
    placement = Placement(np.zeros(len(graph.labels), np.int64), shards)
    return placement, placement.add_edges(graph.src, graph.dst, 0)


@pytest.mark.parametrize("shards", [2, 8, 9, 64])
def test_shard_has_replicas_of_its_masters_and_edge_endpoints(shards):
    graph = generate_block_model(2000, 8000, exponent=2.5)
    placement, new_replicas = place_graph(graph, shards)
    owners = get_edge_shards(placement.generations, graph.src, graph.dst, shards)
    expected = {*enumerate(get_master_shards(placement.generations, shards).tolist())}
    for endpoints in (graph.src, graph.dst):
        expected |= {*zip(endpoints.tolist(), owners.tolist(), strict=True)}
    assert sorted(map(tuple, new_replicas.tolist())) == sorted(expected)
    counts = [placement.has_replica(np.arange(2000), shard).sum() for shard in range(shards)]
    assert counts == placement.loads.tolist() == np.bincount(new_replicas[:, 1]).tolist()


def test_placement_colocates_communities_and_balances_load():
    graph = generate_block_model(8000, 32_000, 200, mixing=0.02).reorder_edges("community")
    placement, _ = place_graph(graph, 8)
    assert placement.loads.max() < 1.15 * placement.loads.mean()
    random_placement = Placement(np.random.default_rng(0).permutation(8000) + 1, 8)
    assert placement.loads.sum() < 0.75 * len(random_placement.add_edges(graph.src, graph.dst, 0))


def test_star_graph_is_balanced_across_shards():
    placement = Placement(np.zeros(4001, np.int64), 4)
    placement.add_edges(np.zeros(4000), np.arange(1, 4001), 0)
    assert placement.loads.max() < 1.1 * placement.loads.mean()
