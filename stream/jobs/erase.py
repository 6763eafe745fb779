"""The erase command, which must propagate each erase to every replica of the state."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

from ripplewalk.engine.erasure.tombstones import COMMAND_SOURCE
from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import ERASE, Batch, Events
from ripplewalk.engine.pipeline.source import TableSource
from ripplewalk.engine.store.marker import read_phase
from ripplewalk.engine.store.opening import StateLockedError
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.jobs.erase_forwarder import EraseForwarder
from ripplewalk.stream.jobs.opening import open_configured_pipeline
from ripplewalk.stream.kafka.consumer.cursor import index_by_partition
from ripplewalk.stream.kafka.consumer.end_positions import fetch_end_positions
from ripplewalk.stream.kafka.producer import erasures
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.terminal import show_progress

log = logging.getLogger(__name__)

_CONFIRM_TIMEOUT_SECONDS = 30


def erase_vertices(settings: Settings, ids: list[str]) -> list[str]:
    """Erase vertices, and return the ids that the local state did not contain."""
    kafka = settings.kafka
    if kafka.model_fields_set and read_phase(settings.state) == "new":
        log.info("there is no state in %s, so unknown ids cannot be reported", settings.state)
        _send_erases_and_wait(kafka, ids, 0)
        return []
    with StateReader.open_state(settings.state) as reader:
        known_ids = set(ids).intersection(reader.vertex_ids)
        uses_kafka = bool(kafka.model_fields_set or index_by_partition(reader.positions))
        max_timestamp = reader.max_timestamp
    with ExitStack() as stack:
        try:
            pipeline = stack.enter_context(open_configured_pipeline(settings))
        except StateLockedError as error:
            if not uses_kafka:
                raise RipplewalkError(
                    f"{error}. To reach a daemon, give erase the same kafka settings. A run from "
                    "a file or pipe must exit first"
                ) from None
            _send_erases_and_wait(kafka, ids, max_timestamp)
        else:
            batch = Batch(COMMAND_SOURCE, Events.from_columns(ids, ids, op=ERASE), None)
            forwarder = EraseForwarder(kafka, pipeline.store, COMMAND_SOURCE, uses_kafka)
            pipeline.connect_source(TableSource([batch]), [forwarder])
            pipeline.run_until(lambda: pipeline.is_caught_up)
            with show_progress("training", "vertices") as report:
                pipeline.train_pending_vertices(report)
    return [vertex_id for vertex_id in ids if vertex_id not in known_ids]


def _send_erases_and_wait(kafka: KafkaSettings, ids: Sequence[str], min_timestamp: float) -> None:
    receipt = erasures.send_erasures(kafka, ids, min_timestamp, fetch_end_positions(kafka))
    if not erasures.wait_for_erasure_commit(kafka, receipt, _CONFIRM_TIMEOUT_SECONDS):
        raise RipplewalkError(
            f"the erase is in topic {kafka.erasures_topic}, but the writer of group {kafka.group} "
            f"has not stored it in {_CONFIRM_TIMEOUT_SECONDS} s. It will after it reads the "
            "earlier edges. Check that it has the same kafka.topics, and may read that topic"
        )
