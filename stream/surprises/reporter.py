"""Sends the scores of new edges to the /v1/surprises list, a topic and a file."""

from typing import Any

import msgspec

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import Batch
from ripplewalk.engine.execution.base import ApplyResult
from ripplewalk.engine.monitor.surprises import (
    LowestScores,
    QuantileFilter,
    score_new_edges,
    serialize_scored_edges,
)
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.vectors.views import GraphView
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.surprises.settings import SurprisesSettings

_encoder = msgspec.json.Encoder()


class SurpriseReporter(PipelineObserver):
    """Reports surprising edges. `kafka` is None for file input, which uses no broker."""

    def __init__(
        self,
        settings: SurprisesSettings,
        kafka: KafkaSettings | None,
        view: GraphView,
        space_id: str,
    ) -> None:
        self._view = view
        self._space = {"space_id": space_id}
        self._path, self._min_degree = settings.file, settings.min_degree
        self._lowest = LowestScores(settings.window)
        self._tail = QuantileFilter(settings.share)
        self._append_lines(b"")  # an invalid path fails before any input is read
        self._topic = None
        if settings.topic and kafka:
            from ripplewalk.stream.surprises.topic import SurpriseProducer

            self._topic = SurpriseProducer(kafka, settings.topic)

    def handle_apply_result(self, batch: Batch, result: ApplyResult) -> None:
        if not batch.events or not len(scored := score_new_edges(self._view, batch.source, result)):
            return
        if self._path:
            self._append_lines(_encoder.encode_lines(serialize_scored_edges(self._view, scored)))
        scored = scored[scored["degrees"].min(axis=1) >= self._min_degree]
        self._lowest.add_records(scored)
        if self._topic:
            for edge in serialize_scored_edges(self._view, self._tail.select_records(scored)):
                self._topic.enqueue_record(_encoder.encode(edge | self._space))

    def get_top_surprises(self, max_count: int) -> list[dict[str, Any]]:
        """Return up to `max_count` recent edges, most surprising first. Thread-safe."""
        return serialize_scored_edges(self._view, self._lowest.get_records())[:max_count]

    def close(self) -> None:
        if self._topic:
            self._topic.close()

    def _append_lines(self, lines: bytes) -> None:
        # Reopened for each write, so that the file can be rotated while the daemon runs.
        if self._path:
            try:
                with self._path.open("ab") as file:
                    file.write(lines)
            except OSError as error:
                raise RipplewalkError(f"cannot write surprises.file: {error}") from None
