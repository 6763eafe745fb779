"""The steps of a pass over the whole graph, which the warm start and smoothing yield.

Each step must be applied to every row before the next is requested. Sums and neighbour means are
barriers across shards, so the shards compute the same result as one engine.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.models.propagation import Flow, Neighbourhood
from ripplewalk.engine.vectors.table import ModelParameters

RowStep = Callable[[np.ndarray], None]  # updates each row from its own vectors only


class MeanStep(NamedTuple):
    """Updates rows from the means of their neighbours' vectors."""

    neighbourhood: Neighbourhood
    weights: ModelParameters
    flow: Flow
    apply_local: RowStep  # updates rows whose edges are all local
    apply_means: Callable[[np.ndarray, np.ndarray], None]  # updates rows from precomputed means


@dataclass
class SumStep:
    """An all-reduce: the caller replaces `value` with its sum over all shards."""

    value: np.ndarray


Step = RowStep | MeanStep | SumStep


def sum_array_across_shards(value: np.ndarray) -> Generator[SumStep, None, np.ndarray]:
    yield (step := SumStep(value))
    return step.value
