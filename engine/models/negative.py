"""Negative sampling, which DeepWalk and LINE share."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.models.base import WorkerState
from ripplewalk.engine.models.sgd import (
    Operand,
    OptimizerParameters,
    Term,
    allocate_scratch,
    build_pattern,
    train_blocks,
)
from ripplewalk.engine.sampling.weighted import WeightedSampler
from ripplewalk.engine.vectors.table import ModelParameters


class NegativeParameters(NamedTuple):
    shared_per_vertex: float  # negatives drawn for a block, per vertex in the block
    count_per_vector: int  # the number of the block's negatives that each vector is trained against
    weight_ratio: (
        float  # the total weight of a vector's negatives, divided by that of its positives
    )


class NegativeSampling:
    """Trains on samples of one layout: `width` vertices each, with the given positive pairs.
    A block holds `per_block` samples, and then the negatives that they share."""

    def __init__(
        self, positives: Sequence[Term], width: int, per_block: int, negatives: NegativeParameters
    ) -> None:
        self._per_block = per_block
        self._negative_count = max(
            round(negatives.shared_per_vertex * width * per_block), negatives.count_per_vector
        )
        terms = [
            ((start + a, a_side), (start + b, b_side), weight)
            for start in range(0, width * per_block, width)
            for (a, a_side), (b, b_side), weight in positives
        ]
        weights: defaultdict[tuple[Operand, int], float] = defaultdict(float)
        for operand, (_, side), weight in terms:
            weights[operand, side] += weight * negatives.weight_ratio / negatives.count_per_vector
        counter = count()
        terms += [
            (operand, (width * per_block + next(counter) % self._negative_count, side), -weight)
            for (operand, side), weight in weights.items()
            for _ in range(negatives.count_per_vector)
        ]
        self.pattern = build_pattern(terms)

    def build_blocks(
        self, samples: np.ndarray, sampler: WeightedSampler, rng: np.ndarray
    ) -> np.ndarray:
        """Group `samples` into blocks, padding the last with repeats, and append negatives."""
        block_count = -(-len(samples) // self._per_block)
        if padding_count := -len(samples) % self._per_block:
            samples = np.concatenate((samples, samples[np.arange(padding_count) % len(samples)]))
        negative_rows = sampler.draw_rows(block_count * self._negative_count, rng)
        return np.concatenate(
            (samples.reshape(block_count, -1), negative_rows.reshape(block_count, -1)), axis=1
        )

    def train_samples(
        self,
        parameters: ModelParameters,
        rates: OptimizerParameters,
        samples: np.ndarray,
        sampler: WeightedSampler,
        worker: WorkerState,
    ) -> float:
        if not len(samples):
            return np.nan
        if self not in worker.scratch:
            worker.scratch[self] = allocate_scratch(self.pattern)
        blocks = self.build_blocks(samples, sampler, worker.rng)
        worker.updated_rows.append(blocks)
        return train_blocks(parameters, self.pattern, blocks, rates, worker.scratch[self])
