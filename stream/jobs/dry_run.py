"""`run --dry-run N`: print the events that the first records decode to, and store nothing."""

import json
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import partial

from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.support.reject_log import RejectLog

_OP_NAMES = {ADD: "add", REMOVE: "remove", ERASE: "erase"}
# An incorrect mapping rejects every record, so limit the rejects instead of reading the topic.
_MAX_REJECTS = 10_000


def print_first_events(
    settings: Settings, path: str | None, columns: str | None, remaining_count: int
) -> int:
    """Print up to `remaining_count` events as JSON Lines. Return the number of rejects."""
    reject_log = RejectLog("line" if path else "offset")
    with closing(
        _read_file(settings, path, columns) if path else _read_topics(settings)
    ) as batches:
        for batch in batches:
            events = batch.events[:remaining_count]
            remaining_count -= len(events)
            if not remaining_count:
                last_offset = events.offset[-1]
                batch = replace(
                    batch,
                    rejects=[reject for reject in batch.rejects if reject.offset <= last_offset],
                )
            reject_log.log_rejects(batch)
            _print_events(events)
            if not remaining_count or reject_log.count >= _MAX_REJECTS:
                break
    return reject_log.count


def _read_file(settings: Settings, path: str, columns: str | None) -> Generator[Batch]:
    from ripplewalk.stream.files.edges import read_edges

    yield from read_edges(path, settings.input, settings.graph, columns)


def _read_topics(settings: Settings) -> Generator[Batch]:
    from ripplewalk.stream.kafka.consumer.source import KafkaSource

    create_decoder = partial(Decoder, settings.input, settings.graph.ignore_ids)
    kafka = settings.kafka.model_copy(update={"allow_compacted": True})  # no graph is built
    with KafkaSource(kafka, create_decoder, {}, dry_run=True) as source:
        while not source.is_caught_up:
            if batch := source.read_batch(0.1):
                yield batch


def _print_events(events: Events) -> None:
    columns = (
        column.tolist() for column in (events.weight, events.time, events.op, events.relation)
    )
    for src, dst, weight, time, op, relation in zip(events.src, events.dst, *columns, strict=True):
        event = {"src": src} if op == ERASE else {"src": src, "dst": dst, "weight": weight}
        event |= {"relation": relation} if relation and op != ERASE else {}
        event |= {"op": _OP_NAMES[op]} if math.isnan(time) else {"time": time, "op": _OP_NAMES[op]}
        # Escape non-ASCII characters only if an id holds a terminal control character.
        print(json.dumps(event, ensure_ascii=not (src + dst).isprintable()))
