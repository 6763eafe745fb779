"""A Huffman tree over the vertices that local swaps keep near optimal as visit counts change.

A swap moves two whole subtrees, so every code in them keeps its suffix, and their trained vectors
remain valid. Node 2 * row is a vertex's leaf. Node 2 * row + 1 is an inner node whose vector is
stored in that row: n leaves have n - 1 inner nodes, so the live rows can store all of them.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.simd import load_row, store_row
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, CONTEXT, ModelParameters

ABSENT, ROOT = 0, -1  # sentinel values of `parent`
_MARGIN = 1.15  # hysteresis: a swap needs a node's count to exceed its uncle's by this factor


class HuffmanTree(NamedTuple):
    parent: np.ndarray  # [node]
    children: np.ndarray  # [row of an inner node, 2]
    counts: np.ndarray  # [node]: the total visit count of the subtree's leaves
    root: np.ndarray  # a one-element array of the root node, or -1 if the tree is empty


def create_tree(capacity: int) -> HuffmanTree:
    parent, children = reserve_array(2 * capacity, np.int32), reserve_array((capacity, 2), np.int32)
    return HuffmanTree(parent, children, reserve_array(2 * capacity, np.float64), np.full(1, -1))


@inlined
def get_branch_bit(tree: HuffmanTree, node: int) -> int:
    """Return the index of `node` among its parent's children: one bit of a Huffman code."""
    return int(tree.children[tree.parent[node] >> 1, 1] == node)


@inlined
def _get_sibling(tree: HuffmanTree, node: int) -> int:
    return tree.children[tree.parent[node] >> 1, 1 - get_branch_bit(tree, node)]


@inlined
def _attach_node(tree: HuffmanTree, node: int, parent: int, side: int) -> None:
    tree.parent[node] = parent
    if parent == ROOT:
        tree.root[0] = node
    else:
        tree.children[parent >> 1, side] = node


@inlined
def _replace_node(tree: HuffmanTree, old_node: int, new_node: int) -> None:
    parent = tree.parent[old_node]
    _attach_node(tree, new_node, parent, 0 if parent == ROOT else get_branch_bit(tree, old_node))


@inlined
def _sum_children(tree: HuffmanTree, node: int) -> None:
    left, right = tree.children[node >> 1, 0], tree.children[node >> 1, 1]
    tree.counts[node] = tree.counts[left] + tree.counts[right]


@routine
def _swap_with_uncle(tree: HuffmanTree, node: int, uncle: int) -> bool:
    """Swap a node with its uncle if that reduces the mean code length."""
    if tree.counts[node] <= _MARGIN * tree.counts[uncle]:
        return False
    parent, side = tree.parent[node], get_branch_bit(tree, node)
    _replace_node(tree, uncle, node)
    _attach_node(tree, uncle, parent, side)
    _sum_children(tree, parent)
    return True


@routine
def _rebalance_path(tree: HuffmanTree, node: int) -> None:
    """Recompute the counts from an inner node up to the root, swapping where codes get shorter."""
    while node != ROOT:
        for side in range(2):
            child = np.int64(tree.children[node >> 1, side])
            if child & 1:
                left, right = tree.children[child >> 1, 0], tree.children[child >> 1, 1]
                heavier = np.int64(left if tree.counts[left] > tree.counts[right] else right)
                if _swap_with_uncle(tree, heavier, np.int64(_get_sibling(tree, child))):
                    break
        _sum_children(tree, node)
        node = tree.parent[node]


@routine
def _insert_leaf(tree: HuffmanTree, row: int) -> None:
    leaf, inner, node = 2 * row, 2 * row + 1, tree.root[0]
    if node < 0:
        _attach_node(tree, leaf, ROOT, 0)
        return
    while node & 1 and tree.counts[node] > 1.5 * tree.counts[leaf]:
        left, right = tree.children[node >> 1, 0], tree.children[node >> 1, 1]
        node = left if tree.counts[left] < tree.counts[right] else right
    _replace_node(tree, node, inner)
    _attach_node(tree, node, inner, 0)
    _attach_node(tree, leaf, inner, 1)
    _rebalance_path(tree, inner)


@routine
def _remove_leaf(tree: HuffmanTree, parameters: ModelParameters, row: int) -> None:
    leaf, inner_node, freed = 2 * row, 2 * row + 1, np.int64(tree.parent[2 * row])
    if freed == ROOT:
        tree.root[0], tree.parent[leaf] = -1, ABSENT
        return
    sibling = np.int64(_get_sibling(tree, leaf))
    _replace_node(tree, freed, sibling)
    tree.parent[leaf] = tree.parent[freed] = ABSENT
    if tree.parent[inner_node] != ABSENT:  # this row's inner node moves to the row that was freed
        _replace_node(tree, inner_node, freed)
        for side in range(2):
            _attach_node(tree, tree.children[row, side], freed, side)
        tree.counts[freed], tree.parent[inner_node] = tree.counts[inner_node], ABSENT
        sibling = freed if sibling == inner_node else sibling
        store_row(
            parameters.vectors,
            freed,
            load_row(parameters.vectors, inner_node, parameters.lane_groups),
        )
        parameters.scalars[freed >> 1, CONTEXT, ADAGRAD_ACCUMULATOR] = parameters.scalars[
            row, CONTEXT, ADAGRAD_ACCUMULATOR
        ]
        parameters.row_versions[freed >> 1] = parameters.current_version[0]
    _rebalance_path(tree, np.int64(tree.parent[sibling]))


@kernel
def update_leaf_counts(
    tree: HuffmanTree, parameters: ModelParameters, rows: np.ndarray, counts: np.ndarray
) -> None:
    """Set the leaf counts of `rows`. A new leaf is inserted, and a count of 0 removes a leaf."""
    for index, row in enumerate(rows):
        leaf = 2 * row
        is_in_tree = tree.parent[leaf] != ABSENT
        if is_in_tree and abs(counts[index] - tree.counts[leaf]) < 0.05 * counts[index]:
            continue
        tree.counts[leaf] = counts[index]
        if counts[index] == 0:
            if is_in_tree:
                _remove_leaf(tree, parameters, row)
        elif is_in_tree:
            _rebalance_path(tree, np.int64(tree.parent[leaf]))
        else:
            _insert_leaf(tree, row)
