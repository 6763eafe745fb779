"""The interface between the trainer and the models."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.graph.partition import GraphPartition
from ripplewalk.engine.model_specs import ModelSpec
from ripplewalk.engine.models.propagation import Neighbourhood
from ripplewalk.engine.models.rows import shrink_stale_rows
from ripplewalk.engine.models.sgd import ScratchBuffers
from ripplewalk.engine.models.smoothing import Smoother, SmoothingPlan
from ripplewalk.engine.models.steps import Step
from ripplewalk.engine.models.warm_start import WarmStartPlan, generate_warm_start_steps
from ripplewalk.engine.sampling.global_samplers import GlobalSamplers
from ripplewalk.engine.sampling.local import (
    EdgeSampleParameters,
    draw_edge_samples,
    expand_work_items,
)
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.table import VectorTable

# The minimum unweighted fraction of a neighbour mean. A mean moves a vector much further than an
# SGD step does, so one high-weight edge would otherwise override all of its low-weight edges.
_MIN_UNWEIGHTED_FRACTION = 1 / 3
# Arrays that are stored whole at each checkpoint, and not row by row.
TrainingState = dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelContext:
    """The engine state that all models share."""

    settings: EngineSettings
    graph: Graph
    partition: GraphPartition
    samplers: GlobalSamplers
    table: VectorTable


@dataclass
class WorkerState:
    """The thread-local state of one training thread."""

    rng: np.ndarray
    scratch: dict[object, ScratchBuffers] = field(
        default_factory=dict
    )  # keyed by the owning object
    walk_count: int = 0
    # Arrays of the rows whose vectors this thread has changed in the current round, with repeats.
    updated_rows: list[np.ndarray] = field(default_factory=list)


class SampleRate(NamedTuple):
    """A sample count that grows with the fraction of vertices that have no pending training.

    In a backlog every vertex is trained, and also appears in the other vertices' samples. In a live
    stream most are idle, and extra samples from the whole graph keep their vectors from drifting.
    """

    base_rate: float
    idle_rate: float

    def compute_rate(self, idle_fraction: float) -> float:
        return self.base_rate + self.idle_rate * idle_fraction


class Model(ABC):
    warm_start_plan: WarmStartPlan
    smoothing_plan: SmoothingPlan

    def __init__(self, spec: ModelSpec, context: ModelContext) -> None:
        self.spec, self.context = spec, context
        self.parameters = context.table.parameters[spec.name]
        self.negatives = context.samplers.negatives[spec.negative_power]
        unweighted = max(context.settings.graph.unweighted, _MIN_UNWEIGHTED_FRACTION)
        self._neighbourhood = Neighbourhood(context.graph.adjacency, unweighted)
        self.smoother = Smoother(
            self.parameters, self.smoothing_plan, self._neighbourhood, context.samplers
        )

    @property
    @abstractmethod
    def warm_start_accumulator(self) -> float:
        """AdaGrad's sum of squared gradients after a warm start."""

    def run_warm_start(self, sample: np.ndarray, mean_degree: float) -> Iterator[Step]:
        return generate_warm_start_steps(
            self.parameters,
            self.warm_start_plan,
            self.warm_start_accumulator,
            self._neighbourhood,
            sample,
            mean_degree,
        )

    @abstractmethod
    def train_work_items(
        self, work: np.ndarray, idle_fraction: float, worker: WorkerState
    ) -> float:
        """Train on the items in `work`, and return a sample of the loss, or NaN. Append updated
        rows to `worker.updated_rows`. Many threads run this concurrently, without locks."""

    def prepare_round(self, work: np.ndarray, rng: np.ndarray) -> None:
        """Prepare for a round, before its threads start."""
        shrink_stale_rows(self.parameters, work, 1 + self.spec.has_context)

    def update_degrees(self, rows: np.ndarray, degrees: np.ndarray) -> None:  # noqa: B027
        """Update the model for the distinct `rows` whose edges changed. The engine calls this
        before a training round or an erase."""

    def get_training_state(self) -> TrainingState:
        """Copy the model's stored state that is outside the vector table."""
        return {}

    def restore_state(self, state: TrainingState) -> None:  # noqa: B027
        """Load the result of `get_training_state`. `update_degrees` is then called for all rows."""

    @staticmethod
    def get_referenced_rows(state: TrainingState) -> np.ndarray:
        """Return the rows that a stored training state references, even if erased."""
        return np.empty(0, np.int64)

    @staticmethod
    def renumber_rows(
        state: TrainingState, old_rows: np.ndarray, new_row: np.ndarray
    ) -> TrainingState:
        """Return the model's part of a stored training state, compacted to `old_rows`."""
        return {}

    def _expand_work(
        self, work: np.ndarray, samples_per_refresh: float, worker: WorkerState
    ) -> np.ndarray:
        """List each work item's row about `samples_per_refresh` times per full refresh."""
        out = np.empty(int(work["amount"].sum() * samples_per_refresh) + 2, np.int32)
        return out[: expand_work_items(work, float(samples_per_refresh), worker.rng, out)]

    def _draw_edge_samples(
        self,
        centres: np.ndarray,
        edges_per_sample: int,
        parameters: EdgeSampleParameters,
        worker: WorkerState,
    ) -> np.ndarray:
        graph, out = (
            self.context.graph.adjacency,
            np.empty((len(centres), 1 + edges_per_sample), np.int32),
        )
        return out[: draw_edge_samples(graph, centres, parameters, worker.rng, out)]


def load_model_class(spec: ModelSpec) -> type[Model]:
    return pkgutil.resolve_name(f"ripplewalk.engine.models.{spec.trainer}")
