"""Produces to Kafka the erases that were applied directly to a state. Otherwise a standby or a new
state, which reads only Kafka, would restore those vertices."""

import numpy as np

from ripplewalk.engine.errors import RipplewalkError, ShutdownError
from ripplewalk.engine.events import ERASE, Batch, Events
from ripplewalk.engine.pipeline.observer import PipelineObserver
from ripplewalk.engine.store.base import Store
from ripplewalk.stream.kafka.settings import KafkaSettings


class EraseForwarder(PipelineObserver):
    def __init__(
        self, kafka: KafkaSettings, store: Store, source: str, is_required: bool = False
    ) -> None:
        """Tombstones record the produced timestamp under `source`. Unless `is_required`, erases
        are forwarded only if the state has read from Kafka."""
        self._kafka, self._store, self._source = kafka, store, source
        self._is_required = is_required

    def handle_erases(self, vertex_ids: list[str]) -> None:
        store = self._store
        # Imported here because the Kafka client is slow to load.
        from ripplewalk.stream.kafka.consumer.cursor import index_by_partition
        from ripplewalk.stream.kafka.consumer.end_positions import fetch_end_positions
        from ripplewalk.stream.kafka.producer import erasures

        if not (self._is_required or index_by_partition(store.positions)):
            return
        try:
            end_positions = fetch_end_positions(self._kafka)
            sent = erasures.send_erasures(
                self._kafka, vertex_ids, store.history.max_timestamp, end_positions
            )
        except RipplewalkError as error:
            raise ShutdownError(
                f"{error}. The erase is applied here, but a standby or a new state "
                "would undo it: run `ripplewalk erase` with the daemon's kafka settings once Kafka "
                "is reachable"
            ) from None
        store.tombstones.add_erases(
            Batch(
                self._source,
                Events.from_columns(vertex_ids, vertex_ids, op=ERASE),
                None,
                timestamps=np.full(len(vertex_ids), sent.timestamp),
                end_positions={sent.timestamp: end_positions},
            )
        )
