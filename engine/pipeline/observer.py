"""Callbacks through which monitors and outputs follow a pipeline, on the pipeline's thread."""

from typing import TYPE_CHECKING

from ripplewalk.engine.events import Batch

if TYPE_CHECKING:
    from ripplewalk.engine.execution.base import ApplyResult


class PipelineObserver:
    def handle_batch_start(self, batch: Batch) -> None:
        """Called before any event of `batch` is applied."""

    def handle_apply_result(self, batch: Batch, result: ApplyResult) -> None:
        """Called before training on `batch`, which is one step of the source's batch if the
        pipeline has a `step_size`. The call is repeated if it finds the engine unavailable."""

    def handle_erases(self, vertex_ids: list[str]) -> None:
        """Called once a source's batch that erased `vertex_ids` is applied, before its commit."""

    def handle_round_end(self) -> None:
        """Called after each training round."""

    def handle_iteration_end(self) -> None:
        """Called at the end of `Pipeline.run_iteration`."""
