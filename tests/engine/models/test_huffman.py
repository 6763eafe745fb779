import heapq

import numpy as np

from ripplewalk.engine.events import ERASE, Events
from ripplewalk.engine.models.huffman import ABSENT, ROOT
from ripplewalk.stream.demo.block_model import generate_block_model
from tests.support.engines import apply_and_train, create_test_engine

SETTINGS = {"models": ["deepwalk"], "deepwalk": {"objective": "hierarchical", "walks": 4}}


def get_leaf_paths(engine):
    """Return each leaf's path of inner nodes, by traversing the tree from the root."""
    tree, leaf_paths = engine.models["deepwalk"].tree, {}
    stack = [(int(tree.root[0]), ROOT, ())]
    while stack:
        node, parent, path = stack.pop()
        assert tree.parent[node] == parent
        assert engine.graph.get_degrees([node // 2]) > 0
        if node % 2:
            stack += [(int(child), node, (*path, node)) for child in tree.children[node // 2]]
        else:
            leaf_paths[node // 2] = path
    assert set(leaf_paths) == set(
        np.flatnonzero(engine.graph.get_degrees(np.arange(engine.ids.row_count)))
    )
    assert (
        np.count_nonzero(tree.parent[: 2 * engine.ids.row_count] != ABSENT)
        == 2 * len(leaf_paths) - 1
    )
    return leaf_paths


def compute_code_length_ratio(engine):
    """Return the mean code length for the current visit counts, divided by the optimal length."""
    visits, codes = engine.get_training_state()["deepwalk.visits"], get_leaf_paths(engine)
    heap, optimal_length = sorted(visits[list(codes)]), 0
    while len(heap) > 1:
        merged = heapq.heappop(heap) + heapq.heappop(heap)
        heapq.heappush(heap, merged)
        optimal_length += merged
    return sum(visits[row] * len(path) for row, path in codes.items()) / optimal_length


def test_tree_stays_near_optimal_after_inserts_and_erases():
    graph, engine = (
        generate_block_model(1500, 6000, exponent=2.2).reorder_edges("arrival"),
        create_test_engine(**SETTINGS),
    )
    for start in range(0, len(graph), 200):
        apply_and_train(engine, graph[start : start + 200].to_events())
        assert compute_code_length_ratio(engine) < 1.06
    old_paths = get_leaf_paths(engine)
    apply_and_train(engine, Events.from_columns(["new"], ["7"]))
    assert (
        np.mean([get_leaf_paths(engine)[row] == old_paths[row] for row in list(old_paths)[::30]])
        > 0.9
    )
    for start in range(0, 600, 100):
        erased_ids = graph.get_vertex_ids()[start : start + 100]
        apply_and_train(engine, Events.from_columns(erased_ids, erased_ids, op=ERASE))
        assert compute_code_length_ratio(engine) < 1.06


def test_inner_node_vector_is_relocated_when_its_row_is_erased():
    engine = apply_and_train(
        create_test_engine(**SETTINGS), generate_block_model(200, 800).to_events()
    )
    model = engine.models["deepwalk"]
    row = int(model.tree.root[0]) // 2
    root, vertex_id = model.parameters.vectors[row, 1].copy(), engine.ids.vertex_ids[row]
    engine.apply_events(Events.from_columns([vertex_id], [vertex_id], op=ERASE))
    engine.deferred.flush()
    assert any((model.parameters.vectors[:200, 1] == root).all(axis=1))
