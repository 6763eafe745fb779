import gzip

import numpy as np
import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.demo.block_model import ORDERS, generate_block_model

pytestmark = pytest.mark.fast


def get_pairs(graph):
    return {frozenset(pair) for pair in zip(graph.src.tolist(), graph.dst.tolist(), strict=True)}


def compute_degrees(graph):
    return np.bincount(np.concatenate([graph.src, graph.dst]), minlength=len(graph.labels))


@pytest.mark.parametrize("exponent", [None, 2.5])
def test_counts_and_mixing_match_parameters(exponent):
    graph = generate_block_model(1003, 8000, 5, mixing=0.2, exponent=exponent)
    assert len(get_pairs(graph)) == len(graph) == 8000
    assert (graph.src != graph.dst).all()
    assert len(compute_degrees(graph)) == 1003 and compute_degrees(graph).min() >= 1
    assert (graph.labels[graph.src] != graph.labels[graph.dst]).mean() == pytest.approx(0.2)


def test_power_law_exponent_creates_hubs():
    uniform, skewed = (
        compute_degrees(generate_block_model(4000, 20000, exponent=e)) for e in (None, 2.5)
    )
    assert uniform.max() < 4 * uniform.mean() and skewed.max() > 20 * skewed.mean()


def test_seed_determines_graph():
    assert get_pairs(generate_block_model(100, 400, seed=1)) == get_pairs(
        generate_block_model(100, 400, seed=1)
    )
    assert get_pairs(generate_block_model(100, 400, seed=1)) != get_pairs(
        generate_block_model(100, 400, seed=2)
    )


def test_orders_preserve_edges_and_change_vertex_arrival():
    graph = generate_block_model(1000, 10000)
    streams = {order: graph.reorder_edges(order) for order in ORDERS}
    assert all(get_pairs(stream) == get_pairs(graph) for stream in streams.values())
    early = {order: compute_degrees(stream[:2000]) > 0 for order, stream in streams.items()}
    assert early["shuffled"].sum() > 900 and early["arrival"].sum() < 500
    assert set(graph.labels[early["arrival"]]) == {0, 1, 2, 3}
    assert set(graph.labels[early["community"]]) == {0}


def test_files_and_events_use_same_vertex_ids(tmp_path):
    graph = generate_block_model(20, 40, 2)
    graph.write_tsv(tmp_path / "edges.tsv", tmp_path / "labels.tsv.gz")
    events = graph.to_events()
    lines = [f"{a}\t{b}" for a, b in zip(events.src, events.dst, strict=True)]
    assert (tmp_path / "edges.tsv").read_text().splitlines() == lines
    assert gzip.decompress((tmp_path / "labels.tsv.gz").read_bytes()).startswith(b"0\t0\n1\t1\n")


@pytest.mark.parametrize("sizes", [(10, 100, 2), (100, 10, 2), (3, 3, 2)])
def test_rejects_infeasible_graph_sizes(sizes):
    with pytest.raises(UsageError):
        generate_block_model(*sizes)
