"""LINE (Tang et al., WWW 2015): first order, second order, or both in one space.

Edges are sampled by weight, a few at a time at one vertex, and their gradients are not weighted.
Vertices with pending training get some of the samples. The rest go to vertices drawn by importance
from the whole graph, which is LINE's original objective and keeps those vectors from drifting.
"""

import numpy as np

from ripplewalk.engine.model_specs import ModelSpec
from ripplewalk.engine.models.base import Model, ModelContext, SampleRate, WorkerState
from ripplewalk.engine.models.negative import NegativeParameters, NegativeSampling
from ripplewalk.engine.models.propagation import Flow
from ripplewalk.engine.models.sgd import OptimizerParameters
from ripplewalk.engine.models.smoothing import SmoothingPlan
from ripplewalk.engine.models.warm_start import ALTERNATING, IN_PLACE, WarmStartPlan
from ripplewalk.engine.sampling.local import EITHER, IN, OUT, EdgeSampleParameters
from ripplewalk.engine.vectors.table import CONTEXT, SPARSITY, VERTEX

EDGES_PER_SAMPLE = 2  # edges sampled at one vertex
SAMPLES_PER_BLOCK = 16
LOCAL_RATE, GLOBAL_RATE = (
    SampleRate(0.05, idle_rate=0.8),
    SampleRate(0.95, idle_rate=1.8),
)  # both rates are multiples of line.samples
NEGATIVES = NegativeParameters(shared_per_vertex=0.25, count_per_vector=4, weight_ratio=0.85)
_TO_CONTEXT, _FROM_CONTEXT = Flow(VERTEX, CONTEXT, IN), Flow(CONTEXT, VERTEX, OUT)


class Line(Model):
    # For each pair type: the edge direction from the sample's centre, the centre's side, and the
    # neighbours' side.
    pairs: tuple[tuple[int, int, int], ...]
    rates: OptimizerParameters
    sample_fraction = 1.0  # the model's sample count, as a fraction of line.samples
    smoothing_plan = SmoothingPlan((Flow(VERTEX, VERTEX),), 2.0, rows_per_refresh=50)
    warm_start_accumulator = 10.0

    def __init__(self, spec: ModelSpec, context: ModelContext) -> None:
        super().__init__(spec, context)
        self.objectives, settings = [], context.settings
        for direction, centre, leaf in self.pairs:
            parameters = EdgeSampleParameters(
                direction, settings.line.expand_below, settings.graph.unweighted
            )
            edges = [
                ((0, centre), (1 + position, leaf), 1 / EDGES_PER_SAMPLE)
                for position in range(EDGES_PER_SAMPLE)
            ]
            self.objectives.append(
                (
                    parameters,
                    NegativeSampling(edges, 1 + EDGES_PER_SAMPLE, SAMPLES_PER_BLOCK, NEGATIVES),
                )
            )

    def update_degrees(self, rows: np.ndarray, degrees: np.ndarray) -> None:
        self.parameters.scalars[rows, :, SPARSITY] = (1 + degrees[:, None]) ** -0.5

    def train_work_items(
        self, work: np.ndarray, idle_fraction: float, worker: WorkerState
    ) -> float:
        samples_per_unit = (
            self.context.settings.line.samples
            * self.sample_fraction
            / EDGES_PER_SAMPLE
            / len(self.objectives)
        )
        global_count = round(
            float(work["amount"].sum()) * samples_per_unit * GLOBAL_RATE.compute_rate(idle_fraction)
        )
        for parameters, sampling in self.objectives:
            local_centres = self._expand_work(
                work, samples_per_unit * LOCAL_RATE.compute_rate(idle_fraction), worker
            )
            padding_count = -(global_count + len(local_centres)) % SAMPLES_PER_BLOCK
            global_centres = self.context.samplers.draw_rows_by_importance(
                global_count + padding_count, worker.rng
            )
            samples = self._draw_edge_samples(
                np.concatenate((global_centres, local_centres)),
                EDGES_PER_SAMPLE,
                parameters,
                worker,
            )
            loss = sampling.train_samples(
                self.parameters, self.rates, samples, self.negatives, worker
            )
        return loss


class FirstOrder(Line):
    pairs = ((EITHER, VERTEX, VERTEX),)
    rates = OptimizerParameters(
        learning_rate=0.8, decay=0.03, sparse_decay=0.01, accumulator_decay=0.001
    )
    warm_start_plan = IN_PLACE
    sample_fraction = 0.8  # first-order LINE has no context vectors to train


class SecondOrder(Line):
    # Edges are sampled from both endpoints, so that both vector types are drawn as negatives.
    pairs = ((OUT, VERTEX, CONTEXT), (IN, CONTEXT, VERTEX))
    rates = OptimizerParameters(
        learning_rate=1.1, decay=0.012, sparse_decay=0.06, accumulator_decay=0.001
    )
    # A context vector is the mean of its in-neighbours' vectors. A copy of its own vertex vector
    # would separate vertices that have the same neighbours but no edge between them.
    warm_start_plan = WarmStartPlan(
        (_TO_CONTEXT, _FROM_CONTEXT), (VERTEX,), final_flows=(_TO_CONTEXT,)
    )
    smoothing_plan = Line.smoothing_plan._replace(
        flows=(_FROM_CONTEXT,),
        rows_per_refresh=100,
        live_only_flows=((Flow(VERTEX, VERTEX), 0.06),),
    )


class Joint(Line):
    pairs = FirstOrder.pairs + SecondOrder.pairs
    rates = OptimizerParameters(
        learning_rate=1.1, decay=0.025, sparse_decay=0.07, accumulator_decay=0.001
    )
    warm_start_plan = ALTERNATING
