"""The end positions that the erase command attaches to its records. Every record before them
precedes the erase, even if its producer's clock gave it a later timestamp."""

import logging
from contextlib import closing, suppress
from typing import Annotated

import msgspec
from kafka import errors

from ripplewalk.engine.events import EndPositions
from ripplewalk.stream.kafka.clients import ClusterMonitor, describe_error, make_consumer
from ripplewalk.stream.kafka.consumer.cursor import format_source
from ripplewalk.stream.kafka.consumer.offset_resolver import query_offsets
from ripplewalk.stream.kafka.consumer.records import Records
from ripplewalk.stream.kafka.producer.erasures import END_POSITIONS_HEADER
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)


class _EndPosition(msgspec.Struct, omit_defaults=True):
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    cluster: str | None = None
    topic_id: str | None = None


def fetch_end_positions(settings: KafkaSettings) -> EndPositions:
    """Return the end position of each partition of `settings.topics`. A topic whose request
    fails is logged and omitted."""
    monitor, end_positions = ClusterMonitor(), {}
    # The high watermark, unlike the last stable offset, also covers open transactions.
    with closing(make_consumer(settings, monitor, isolation_level="read_uncommitted")) as consumer:
        for topic in settings.topics:
            try:
                end_offsets = query_offsets(consumer.end_offsets, monitor.fetch_partitions(topic))
            except errors.KafkaError as error:
                log.warning(
                    "cannot read the end offsets of topic %s (%s), so only record timestamps "
                    "order this erase",
                    topic,
                    describe_error(error),
                )
                continue
            identity = monitor.get_identity(topic)
            for partition, offset in end_offsets.items():
                end_positions[format_source(partition)] = {"offset": offset, **identity}
    return end_positions


def parse_end_positions(records: Records) -> dict[float, EndPositions]:
    """Return the end positions in the headers of `records`, by record timestamp."""
    end_positions = {}
    headers = dict(
        zip(
            records.ordering_times.tolist(),
            records.get_header_values(END_POSITIONS_HEADER),
            strict=True,
        )
    )
    for timestamp, header in headers.items():
        if header:
            with suppress(msgspec.DecodeError):  # another producer may set an invalid header
                positions = msgspec.json.decode(header, type=dict[str, _EndPosition])
                end_positions[timestamp] = msgspec.to_builtins(positions)
    return end_positions
