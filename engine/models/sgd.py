"""The training kernel of all models. Each model is a pattern of pairs applied to vertex blocks.

A block is a short list of vertices: a walk or some edge samples, then negatives that they share.
Its pattern lists which of their vectors (operands) form pairs, and each pair's weight as a
positive and as a negative. With s the dot product of a pair, the block's loss is

    sum of -positive * log(sigmoid(s)) - negative * log(sigmoid(-s))

All pairs are scored first. Then each operand in turn takes one AdaGrad step, regardless of its pair
count, using the current values of the operands that it is paired with.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.simd import (
    LANES,
    compute_partial_dot,
    load_row,
    prefetch,
    prefetch_row,
    reduce_row_sums,
    reduce_sum,
    store_row,
    zeros_like,
)
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, SPARSITY, ModelParameters

_PREFETCH_DISTANCE = 128
_ONE = np.uint64(1)  # unsigned indices avoid Numba's check for negative indices
Operand = tuple[int, int]  # one vector of a block: its position, and VERTEX or CONTEXT
Term = tuple[
    Operand, Operand, float
]  # a pair and its weight, which is negative for a negative pair


class OptimizerParameters(NamedTuple):
    learning_rate: float
    decay: float  # weight decay per unit of pair weight
    sparse_decay: float  # additional weight decay, in proportion to the vertex's sparsity
    accumulator_decay: (
        float  # the AdaGrad accumulator's decay per step, which bounds the step size below
    )


class PairPattern(NamedTuple):
    operands: np.ndarray  # [operand, (position, side)]
    pairs: np.ndarray  # [pair, (operand, operand)], sorted by the first operand
    labels: np.ndarray  # [(positive, negative), pair], padded with zeros to a multiple of LANES
    starts: np.ndarray  # [operand]: the offset of its entries in `incident_pairs`
    incident_pairs: np.ndarray  # [2 * pair, (the other operand, pair)]
    operand_weights: np.ndarray  # [operand]: the total weight of its pairs
    size: np.ndarray  # the operand count and the pair count


class ScratchBuffers(NamedTuple):
    slots: np.ndarray  # [operand]: the index of its vector in the table
    partials: np.ndarray
    errors: np.ndarray  # per pair, its score, later overwritten by the negated loss gradient


def allocate_pattern(operand_count: int, pair_count: int) -> PairPattern:
    return PairPattern(
        np.zeros((operand_count, 2), np.uint32),
        np.zeros((pair_count, 2), np.uint32),
        np.zeros((2, pair_count + LANES), np.float32),
        np.zeros(operand_count + 2, np.uint32),
        np.zeros((2 * pair_count, 2), np.uint32),
        np.zeros(operand_count, np.float32),
        np.array([operand_count, pair_count]),
    )


def build_pattern(terms: Iterable[Term]) -> PairPattern:
    first, second, weights = zip(*sorted(terms), strict=True)
    operand_indices = {operand: index for index, operand in enumerate(sorted({*first, *second}))}
    pattern = allocate_pattern(len(operand_indices), len(weights))
    pattern.operands[:] = list(operand_indices)
    pattern.pairs[:] = [
        (operand_indices[a], operand_indices[b]) for a, b in zip(first, second, strict=True)
    ]
    pattern.labels[:, : len(weights)] = np.outer((1, -1), weights).clip(min=0)
    index_pattern(pattern)
    return pattern


def allocate_scratch(pattern: PairPattern) -> ScratchBuffers:
    def allocate_aligned_matrix(row_count: int, width: int) -> np.ndarray:
        buffer = np.zeros(row_count * width + LANES, np.float32)
        return buffer[-buffer.ctypes.data // 4 % LANES :][: row_count * width].reshape(
            row_count, width
        )

    slots, pair_count = np.zeros(len(pattern.operands), np.uint32), pattern.labels.shape[1]
    return ScratchBuffers(
        slots, allocate_aligned_matrix(pair_count, LANES), allocate_aligned_matrix(1, pair_count)[0]
    )


@kernel
def index_pattern(pattern: PairPattern) -> None:
    """Build each operand's list of incident pairs from `pattern.pairs`."""
    operand_count, pair_count = pattern.size[0], pattern.size[1]
    for operand in range(operand_count):
        pattern.starts[operand + 2] = pattern.operand_weights[operand] = 0
    pattern.starts[1] = 0
    for pair in range(pair_count):
        for operand in pattern.pairs[pair]:
            pattern.starts[operand + 2] += 1
            pattern.operand_weights[operand] += pattern.labels[0, pair] + pattern.labels[1, pair]
    for operand in range(operand_count):
        pattern.starts[operand + 2] += pattern.starts[operand + 1]
    for pair in range(pair_count):
        for member in range(2):
            operand = pattern.pairs[pair, member]
            index = pattern.starts[operand + 1]
            pattern.incident_pairs[index, 0], pattern.incident_pairs[index, 1] = (
                pattern.pairs[pair, 1 - member],
                pair,
            )
            pattern.starts[operand + 1] += 1


@inlined
def approximate_sigmoid(x: np.float32) -> np.float32:
    """A Pade approximation, within 0.0001, that compiles to vector instructions."""
    f = np.float32
    y = min(max(x * f(0.5), f(-4.97)), f(4.97))
    z = y * y
    numerator = y * (f(135135) + z * (f(17325) + z * (f(378) + z)))
    return f(0.5) + f(0.5) * numerator / (f(135135) + z * (f(62370) + z * (f(3150) + z * f(28))))


@inlined
def _get_slot(
    parameters: ModelParameters, pattern: PairPattern, block: np.ndarray, operand: int
) -> int:
    row = np.int64(block[pattern.operands[operand, 0]])
    return row * parameters.scalars.shape[1] + pattern.operands[operand, 1]


@inlined
def _prefetch_operand(
    parameters: ModelParameters, pattern: PairPattern, block: np.ndarray, iteration: np.uint64
) -> None:
    """Prefetch one operand's vector: even operands first, then odd ones. Reading both sides of a
    row in succession would trigger the hardware prefetcher, which then fetches far too much."""
    operand, operand_count = iteration + iteration, np.uint64(pattern.size[0])
    slot = _get_slot(
        parameters,
        pattern,
        block,
        operand if operand < operand_count else operand - (operand_count - _ONE | _ONE),
    )
    prefetch_row(parameters.vectors, slot, parameters.lane_groups)


@inlined
def score_block(
    parameters: ModelParameters, pattern: PairPattern, block: np.ndarray, scratch: ScratchBuffers
) -> None:
    vectors, lane_groups, slots = parameters.vectors, parameters.lane_groups, scratch.slots
    for operand in range(pattern.size[0]):
        slot = slots[operand] = _get_slot(parameters, pattern, block, operand)
        prefetch(parameters.scalars, 2 * slot)
    pair, pair_count = np.uint64(0), np.uint64(pattern.size[1])
    while pair < pair_count:
        operand = pattern.pairs[pair, 0]
        vector = load_row(vectors, slots[operand], lane_groups)
        while pair < pair_count and pattern.pairs[pair, 0] == operand:
            other_vector = load_row(vectors, slots[pattern.pairs[pair, 1]], lane_groups)
            store_row(scratch.partials, pair, compute_partial_dot(vector, other_vector))
            pair += _ONE
    for lane_group in range((pattern.size[1] + LANES - 1) // LANES):
        store_row(scratch.errors, lane_group, reduce_row_sums(scratch.partials, lane_group * LANES))


@routine
def compute_block_loss(pattern: PairPattern, scores: np.ndarray) -> float:
    """Return the loss per unit of pair weight."""
    loss = weight = 0.0
    for pair in range(pattern.size[1]):
        positive, negative, score = pattern.labels[0, pair], pattern.labels[1, pair], scores[pair]
        softplus = max(score, 0) + math.log1p(math.exp(-abs(score)))
        loss += (positive + negative) * softplus - positive * score
        weight += positive + negative
    return loss / weight


@inlined
def update_block(
    parameters: ModelParameters,
    pattern: PairPattern,
    next_block: np.ndarray | None,
    rates: OptimizerParameters,
    scratch: ScratchBuffers,
    backwards: bool,
) -> None:
    """Apply the updates for the block just scored, and prefetch the vectors of `next_block`."""
    vectors, lane_groups, scalars = (
        parameters.vectors,
        parameters.lane_groups,
        parameters.scalars.flat,
    )
    slots, errors = scratch.slots, scratch.errors
    positive, negative = pattern.labels[0], pattern.labels[1]
    for pair in range((pattern.size[1] + LANES - 1) // LANES * LANES):
        errors[pair] = positive[pair] - (positive[pair] + negative[pair]) * approximate_sigmoid(
            errors[pair]
        )
    rate, retained = np.float32(rates.learning_rate), np.float32(1 - rates.accumulator_decay)
    base_decay, sparse_decay = np.float32(rates.decay), np.float32(rates.sparse_decay)
    slot, step, shrink = slots[0], np.float32(0), np.float32(1)
    gradient = zeros_like(load_row(vectors, slot, lane_groups))
    operand_count = np.uint64(pattern.size[0])
    for iteration in range(operand_count):
        operand = operand_count - _ONE - iteration if backwards else iteration
        index, stop = np.uint64(pattern.starts[operand]), pattern.starts[operand + _ONE]
        if next_block is not None:
            _prefetch_operand(parameters, pattern, next_block, iteration)
        next_gradient = zeros_like(gradient)
        while index < stop:
            other_vector = load_row(vectors, slots[pattern.incident_pairs[index, 0]], lane_groups)
            next_gradient = next_gradient + other_vector * errors[pattern.incident_pairs[index, 1]]
            index += _ONE
        # The previous operand's update is written here, to hide the latency of its square root.
        store_row(vectors, slot, load_row(vectors, slot, lane_groups) * shrink + gradient * step)
        slot, gradient = slots[operand], next_gradient
        scalar_offset = 2 * np.int64(slot)
        accumulator = scalars[scalar_offset + ADAGRAD_ACCUMULATOR] * retained + reduce_sum(
            compute_partial_dot(gradient, gradient)
        )
        scalars[scalar_offset + ADAGRAD_ACCUMULATOR] = accumulator
        accumulator += np.float32(1e-6)
        # The CPU can execute the division and the square root in parallel.
        step = np.sqrt(accumulator) * (rate / accumulator)
        decay = pattern.operand_weights[operand] * (
            base_decay + sparse_decay * scalars[scalar_offset + SPARSITY]
        )
        shrink = max(np.float32(1) - step * decay, np.float32(0.5))
    store_row(vectors, slot, load_row(vectors, slot, lane_groups) * shrink + gradient * step)


@inlined
def mark_rows_dirty(parameters: ModelParameters, blocks: np.ndarray) -> None:
    """Mark the rows of `blocks` as dirty. One pass costs less than marking at each step."""
    rows, version = blocks.flat, parameters.current_version[0]
    for index in range(blocks.size):
        prefetch(parameters.row_versions, rows[min(index + _PREFETCH_DISTANCE, blocks.size - 1)])
        parameters.row_versions[np.uint32(rows[index])] = version


@kernel
def train_blocks(
    parameters: ModelParameters,
    pattern: PairPattern,
    blocks: np.ndarray,
    rates: OptimizerParameters,
    scratch: ScratchBuffers,
) -> float:
    """Train on each row of `blocks`. Return the loss of the first block, before its update."""
    loss = np.nan
    for index in range(len(blocks)):
        score_block(parameters, pattern, blocks[index], scratch)
        if index == 0:
            loss = compute_block_loss(pattern, scratch.errors)
        next_block = blocks[min(index + 1, len(blocks) - 1)]
        update_block(parameters, pattern, next_block, rates, scratch, False)
    mark_rows_dirty(parameters, blocks)
    return loss
