"""DeepWalk with hierarchical softmax: a vertex predicts its neighbours' Huffman codes.

Each bit of a code is a branch, left or right, at an inner node. A position is an index in a sample,
and an operand is a vector that a block trains (see sgd.py)."""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.model_specs import ModelSpec
from ripplewalk.engine.models import sgd
from ripplewalk.engine.models.base import ModelContext, SampleRate, TrainingState, WorkerState
from ripplewalk.engine.models.deepwalk import DeepWalk, Hyperparameters
from ripplewalk.engine.models.huffman import (
    ABSENT,
    ROOT,
    HuffmanTree,
    create_tree,
    get_branch_bit,
    update_leaf_counts,
)
from ripplewalk.engine.models.propagation import Flow
from ripplewalk.engine.models.smoothing import SmoothingPlan
from ripplewalk.engine.models.warm_start import IN_PLACE
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import kernel, routine
from ripplewalk.engine.vectors.table import CONTEXT, VERTEX, ModelParameters

RATES = sgd.OptimizerParameters(
    learning_rate=1.1, decay=0.006, sparse_decay=0.0, accumulator_decay=0.002
)
_MAX_BITS = 48  # maximum code length; only a count under 2**-33 of the total has a longer code
_MAX_VISITS = 20_000  # the mean visit count at which all counts are halved, to decay old visits


class _Buffers(NamedTuple):
    """The arrays in which one thread builds its blocks."""

    pattern: sgd.PairPattern
    block: np.ndarray
    scratch: sgd.ScratchBuffers
    operand_indices: np.ndarray  # [row of an inner node]: its operand index in this block, or 0
    # [operand, branch, position]: the weight of that position's prediction.
    branch_weights: np.ndarray
    spans: np.ndarray  # [operand, (first, last)]: the positions whose codes include the node
    max_distance: int  # the maximum distance between a position and one that it predicts


@routine
def _build_block(
    tree: HuffmanTree, sample: np.ndarray, pair_weights: np.ndarray, buffers: _Buffers
) -> None:
    """Build the block for one sample: its vertices, then each inner node on their codes, once."""
    pattern, block, _, operand_indices, branch_weights, spans, max_distance = buffers
    operand_count, pair_count = len(sample), 0
    for position, row in enumerate(sample):
        block[position] = row
        node = np.int64(2 * row)
        for _ in range(_MAX_BITS):
            if tree.parent[node] == ROOT:
                break
            branch_bit = get_branch_bit(tree, node)
            node = np.int64(tree.parent[node])
            if not operand_indices[node >> 1]:
                block[operand_count], operand_indices[node >> 1] = node >> 1, operand_count
                spans[operand_count, 0] = position
                operand_count += 1
            spans[operand_indices[node >> 1], 1] = position
            sums, position_weights = (
                branch_weights[operand_indices[node >> 1], branch_bit],
                pair_weights[position],
            )
            for other_position in range(len(position_weights)):
                sums[other_position] += position_weights[other_position]
    for operand in range(len(sample), operand_count):
        operand_indices[block[operand]] = 0
        left, right = branch_weights[operand, 0], branch_weights[operand, 1]
        first, stop = (
            max(spans[operand, 0] - max_distance, 0),
            min(spans[operand, 1] + max_distance + 1, len(sample)),
        )
        for other_position in range(np.uint64(first), np.uint64(stop)):
            pattern.pairs[pair_count, 0], pattern.pairs[pair_count, 1] = operand, other_position
            pattern.labels[0, pair_count], pattern.labels[1, pair_count] = (
                left[other_position],
                right[other_position],
            )
            pair_count += left[other_position] + right[other_position] > 0
            left[other_position] = right[other_position] = 0
    pattern.size[0], pattern.size[1] = operand_count, pair_count
    sgd.index_pattern(pattern)


@kernel
def _train_samples(
    parameters: ModelParameters,
    tree: HuffmanTree,
    samples: np.ndarray,
    pair_weights: np.ndarray,
    rates: sgd.OptimizerParameters,
    buffers: _Buffers,
    visits: np.ndarray,
) -> float:
    pattern, block, scratch = buffers.pattern, buffers.block, buffers.scratch
    loss = np.nan
    for index, sample in enumerate(samples):
        for row in sample:
            visits[row] += 1
        _build_block(tree, sample, pair_weights, buffers)
        sgd.score_block(parameters, pattern, block, scratch)
        if index == 0:
            loss = sgd.compute_block_loss(pattern, scratch.errors)
        # Inner nodes are updated before vertices. The reverse order scores two points lower on
        # sparse graphs.
        sgd.update_block(parameters, pattern, None, rates, scratch, True)
        sgd.mark_rows_dirty(parameters, block[: pattern.size[0]])
    return loss


class HierarchicalDeepWalk(DeepWalk):
    """Stores the vectors of the tree's inner nodes where context vectors would otherwise be."""

    hyperparameters = Hyperparameters(
        window=10, local_rate=SampleRate(0, 1.5), global_rate=SampleRate(1.5, 1.5), edge_weight=0.3
    )
    warm_start_plan = IN_PLACE
    smoothing_plan = SmoothingPlan((Flow(VERTEX, VERTEX),), 1.0, rows_per_refresh=60)

    def __init__(self, spec: ModelSpec, context: ModelContext) -> None:
        super().__init__(spec, context)
        self.tree = create_tree(context.table.capacity)
        self._visits = reserve_array(context.table.capacity, np.float64)
        self._row_count = 0
        self._buffers: dict[tuple[int, str], _Buffers] = {}

    def train_samples(self, layout_name: str, samples: np.ndarray, worker: WorkerState) -> float:
        pair_weights = self.layouts[layout_name].pair_weights
        if (key := (id(worker), layout_name)) not in self._buffers:
            self._buffers[key] = self._allocate_buffers(pair_weights)
        buffers = self._buffers[key]
        worker.updated_rows.append(samples)  # inner nodes are updated too, but are not published
        return _train_samples(
            self.parameters, self.tree, samples, pair_weights, RATES, buffers, self._visits
        )

    def prepare_round(self, work: np.ndarray, rng: np.ndarray) -> None:
        super().prepare_round(work, rng)
        if self.tree.counts[self.tree.root[0]] > _MAX_VISITS * self._row_count:
            self.tree.counts[: 2 * self._row_count] /= 2
            self._visits[: self._row_count] /= 2
        # Walks also visit vertices with no pending work, so update the counts of a random sample.
        sampled_rows = self.negatives.draw_rows(len(work), rng)
        rows = np.concatenate((work["row"], sampled_rows))
        self.update_degrees(rows, self.context.graph.get_degrees(rows))

    def update_degrees(self, rows: np.ndarray, degrees: np.ndarray) -> None:
        self._row_count = max(self._row_count, int(rows.max(initial=-1)) + 1)
        self._visits[rows[degrees == 0]] = 0
        # The degree approximates the visit count of a new vertex.
        update_leaf_counts(
            self.tree, self.parameters, rows.astype(np.int64), self._visits[rows] + degrees
        )

    def get_training_state(self) -> TrainingState:
        return {key: array.copy() for key, array in self._get_state_arrays(self._row_count).items()}

    def restore_state(self, state: TrainingState) -> None:
        if (visits := state.get("deepwalk.visits")) is not None:
            self._row_count = len(visits)
            for key, array in self._get_state_arrays(self._row_count).items():
                array[:] = state[key]
            leaves = np.flatnonzero(self.tree.parent[: 2 * self._row_count : 2] != ABSENT)
            self.update_degrees(leaves, self.context.graph.get_degrees(leaves))

    @staticmethod
    def get_referenced_rows(state: TrainingState) -> np.ndarray:
        return np.flatnonzero(state.get("deepwalk.parent", np.empty(0)) != ABSENT) // 2

    @staticmethod
    def renumber_rows(
        state: TrainingState, old_rows: np.ndarray, new_row: np.ndarray
    ) -> TrainingState:
        if "deepwalk.visits" not in state:
            return {}
        rows = old_rows[old_rows < len(state["deepwalk.visits"])]
        nodes = (2 * rows[:, None] + (0, 1)).ravel()

        def renumber_nodes(old_nodes: np.ndarray) -> np.ndarray:
            return np.where(
                old_nodes > 0, 2 * new_row[old_nodes >> 1] + (old_nodes & 1), old_nodes
            ).astype(old_nodes.dtype)

        return {
            "deepwalk.visits": state["deepwalk.visits"][rows],
            "deepwalk.parent": renumber_nodes(state["deepwalk.parent"][nodes]),
            "deepwalk.children": renumber_nodes(state["deepwalk.children"][rows]),
            "deepwalk.count": state["deepwalk.count"][nodes],
            "deepwalk.root": renumber_nodes(state["deepwalk.root"]),
        }

    def _allocate_buffers(self, pair_weights: np.ndarray) -> _Buffers:
        width = len(pair_weights)
        operand_count = width * (1 + _MAX_BITS)
        pattern = sgd.allocate_pattern(
            operand_count, int(np.count_nonzero(pair_weights)) * _MAX_BITS + 1
        )
        pattern.operands[:, 0] = np.arange(operand_count)
        pattern.operands[:width, 1], pattern.operands[width:, 1] = VERTEX, CONTEXT
        block, operand_indices = (
            np.zeros(operand_count, np.int32),
            reserve_array(len(self._visits), np.int32),
        )
        branch_weights, spans = (
            np.zeros((operand_count, 2, width), np.float32),
            np.zeros((operand_count, 2), np.int32),
        )
        max_distance = int(np.ptp(np.argwhere(pair_weights), axis=1).max())
        return _Buffers(
            pattern,
            block,
            sgd.allocate_scratch(pattern),
            operand_indices,
            branch_weights,
            spans,
            max_distance,
        )

    def _get_state_arrays(self, row_count: int) -> dict[str, np.ndarray]:
        return {
            "deepwalk.visits": self._visits[:row_count],
            "deepwalk.parent": self.tree.parent[: 2 * row_count],
            "deepwalk.children": self.tree.children[:row_count],
            "deepwalk.count": self.tree.counts[: 2 * row_count],
            "deepwalk.root": self.tree.root,
        }
