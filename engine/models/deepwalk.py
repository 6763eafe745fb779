"""DeepWalk (Perozzi, Al-Rfou and Skiena, KDD 2014): a vertex predicts those near it on a walk.

Walks start only at vertices with pending training. To keep the rest of the graph consistent with
them, each walk is accompanied by edge samples: a random vertex and a few of its edges.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.model_specs import ModelSpec
from ripplewalk.engine.models.base import Model, ModelContext, SampleRate, WorkerState
from ripplewalk.engine.models.negative import NegativeParameters, NegativeSampling
from ripplewalk.engine.models.propagation import Flow
from ripplewalk.engine.models.sgd import OptimizerParameters
from ripplewalk.engine.models.smoothing import SmoothingPlan
from ripplewalk.engine.models.warm_start import ALTERNATING
from ripplewalk.engine.runtime.rng import draw_random_bit
from ripplewalk.engine.sampling.local import (
    EITHER,
    EdgeSampleParameters,
    WalkParameters,
    draw_walks,
)
from ripplewalk.engine.vectors.table import CONTEXT, VERTEX

EDGES_PER_SAMPLE = 3  # edges in an edge sample
SAMPLES_PER_BLOCK = 6
NEGATIVES = NegativeParameters(shared_per_vertex=0.7, count_per_vector=3, weight_ratio=1.7)
RATES = OptimizerParameters(
    learning_rate=1.0, decay=0.026, sparse_decay=0.0, accumulator_decay=0.003
)


class Hyperparameters(NamedTuple):
    """The window size and sample rates for one training objective."""

    window: int  # the default for deepwalk.window
    local_rate: SampleRate  # edge samples per walk, at the walk's start vertex
    global_rate: SampleRate  # edge samples per walk, at vertices drawn from the whole graph
    edge_weight: float  # the weight of a vertex in an edge sample, relative to one in a walk


class SampleLayout(NamedTuple):
    """The positive pairs and the block size of one sample type."""

    pair_weights: np.ndarray  # [a, b]: the weight with which position a predicts position b
    samples_per_block: int


def build_walk_layout(length: int, window: int) -> SampleLayout:
    """Weight each distance by the probability that word2vec's dynamic window includes it."""
    distance = abs(np.arange(length) - np.arange(length)[:, None])
    inclusion_count = np.maximum(window + 1 - distance, 0) * (distance > 0)
    return SampleLayout((inclusion_count / (window * (window + 1))).astype(np.float32), 1)


def build_edge_sample_layout(weight: float) -> SampleLayout:
    """Arrange an edge sample's vertices in a cycle, where each predicts the two adjacent ones.
    All of them are within two hops of each other."""
    successors = np.roll(np.eye(1 + EDGES_PER_SAMPLE, dtype=np.float32), 1, axis=1)
    return SampleLayout((successors + successors.T) / 2 * weight, SAMPLES_PER_BLOCK)


class DeepWalk(Model):
    """The base class that draws DeepWalk samples. A subclass implements the objective."""

    hyperparameters: Hyperparameters

    def __init__(self, spec: ModelSpec, context: ModelContext) -> None:
        super().__init__(spec, context)
        settings, unweighted = context.settings.deepwalk, context.settings.graph.unweighted
        self._walk_parameters = WalkParameters(
            settings.restart, settings.self_avoiding, settings.p, settings.q, unweighted
        )
        self._edge_parameters = EdgeSampleParameters(EITHER, 0, unweighted)
        self.layouts = {
            "walk": build_walk_layout(
                settings.length, settings.window or self.hyperparameters.window
            ),
            "edges": build_edge_sample_layout(self.hyperparameters.edge_weight),
        }

    @property
    def warm_start_accumulator(self) -> float:
        # Large initial steps add noise, which takes many walks to remove. So fewer walks get a
        # larger AdaGrad accumulator, and therefore a lower learning rate.
        return 280 / self.context.settings.deepwalk.walks

    def train_work_items(
        self, work: np.ndarray, idle_fraction: float, worker: WorkerState
    ) -> float:
        context, settings, hyperparameters = (
            self.context,
            self.context.settings.deepwalk,
            self.hyperparameters,
        )
        starts = self._expand_work(work, settings.walks, worker)
        walks = np.empty((len(starts), settings.length), np.int32)
        draw_walks(context.graph.adjacency, starts, self._walk_parameters, worker.rng, walks)
        worker.walk_count += len(walks)
        count = round(len(walks) * hyperparameters.global_rate.compute_rate(idle_fraction))
        global_centres = context.samplers.uniform.draw_rows(count, worker.rng)
        local_centres = self._expand_work(
            work, settings.walks * hyperparameters.local_rate.compute_rate(idle_fraction), worker
        )
        centres = np.concatenate((global_centres, local_centres))
        self.train_samples(
            "edges",
            self._draw_edge_samples(centres, EDGES_PER_SAMPLE, self._edge_parameters, worker),
            worker,
        )
        return self.train_samples("walk", walks, worker)

    @abstractmethod
    def train_samples(self, layout_name: str, samples: np.ndarray, worker: WorkerState) -> float:
        """Train on samples of one layout, and return a sample of the loss."""


class NegativeDeepWalk(DeepWalk):
    """Half of the samples swap the roles of vertex and context vectors. The positive pairs are
    unchanged, but both vectors of an existing vertex are then drawn as negatives, which separates
    them from new vertices.
    """

    hyperparameters = Hyperparameters(
        window=2, local_rate=SampleRate(0, 1.2), global_rate=SampleRate(4.2, 4.0), edge_weight=0.9
    )
    warm_start_plan = ALTERNATING
    smoothing_plan = SmoothingPlan(
        (Flow(VERTEX, VERTEX), Flow(CONTEXT, CONTEXT)), 1.0, rows_per_refresh=60
    )

    def __init__(self, spec: ModelSpec, context: ModelContext) -> None:
        super().__init__(spec, context)
        self._objectives = {
            name: [build_negative_sampling(layout, side) for side in (VERTEX, CONTEXT)]
            for name, layout in self.layouts.items()
        }

    def train_samples(self, layout_name: str, samples: np.ndarray, worker: WorkerState) -> float:
        first, middle = draw_random_bit(worker.rng), len(samples) // 2
        for half_index, chunk in enumerate((samples[:middle], samples[middle:])):
            objective = self._objectives[layout_name][half_index ^ first]
            loss = objective.train_samples(self.parameters, RATES, chunk, self.negatives, worker)
        return loss


def build_negative_sampling(layout: SampleLayout, side: int) -> NegativeSampling:
    pair_weights = layout.pair_weights
    positives = [
        ((a, side), (b, 1 - side), pair_weights[a, b])
        for a, b in np.argwhere(pair_weights).tolist()
    ]
    return NegativeSampling(positives, len(pair_weights), layout.samples_per_block, NEGATIVES)
