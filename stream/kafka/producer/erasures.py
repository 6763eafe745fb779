"""The erasures topic, which delivers an erase to every daemon that reads the same edges.

It is a separate topic because the edge topics may have any format, may have other consumers, and
may not be writable by this client.
"""

import math
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec
from kafka import TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import ERASE, EndPositions, Events
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.clients import close_producer, describe_error, make_consumer
from ripplewalk.stream.kafka.producer.feeder import connect_producer
from ripplewalk.stream.kafka.settings import KafkaSettings

END_POSITIONS_HEADER = "ripplewalk-end-positions"
MAPPING = InputSettings(add=[], remove=[])
# An erasure must be retained longer than the edges before it, or a new state would restore its
# vertex. Unset configs take the broker's defaults, and a compacted topic rejects these records,
# which have no key.
_TOPIC_CONFIGS = {
    "cleanup.policy": "delete",
    "retention.bytes": "-1",
    "retention.ms": "-1",
    "message.timestamp.type": "CreateTime",
}
_IDS_PER_RECORD = 100


class ErasureReceipt(NamedTuple):
    timestamp: float  # the timestamp of every erasure record, in Unix seconds
    end_offset: int  # the offset after the last record


def send_erasures(
    settings: KafkaSettings,
    vertex_ids: Sequence[str],
    min_timestamp: float,
    end_positions: EndPositions,
) -> ErasureReceipt:
    """Block until the broker acknowledges the erasures. Their timestamp is the current time, or
    `min_timestamp` if that is later, as when a producer's clock is ahead of the local one."""
    topic = settings.erasures_topic
    lines = Encoder(MAPPING).encode_events(
        Events.from_columns(list(vertex_ids), list(vertex_ids), op=ERASE)
    )
    chunks = (
        lines[start : start + _IDS_PER_RECORD] for start in range(0, len(lines), _IDS_PER_RECORD)
    )
    producer, _ = connect_producer(
        settings, topic, linger_ms=5, partitions=1, configs=_TOPIC_CONFIGS
    )
    headers = [(END_POSITIONS_HEADER, msgspec.json.encode(end_positions))]
    timestamp = math.ceil(max(time.time(), min_timestamp) * 1000)
    try:
        futures = [
            producer.send(
                topic, b"\n".join(chunk), headers=headers, partition=0, timestamp_ms=timestamp
            )
            for chunk in chunks
        ]
        return ErasureReceipt(timestamp / 1000, max(future.get().offset for future in futures) + 1)
    except errors.KafkaError as error:
        raise RipplewalkError(f"cannot write to topic {topic}: {describe_error(error)}") from None
    finally:
        close_producer(producer)


def wait_for_erasure_commit(
    settings: KafkaSettings, receipt: ErasureReceipt, timeout: float
) -> bool:
    """Whether the group's writer commits an offset past the erasures before the timeout."""
    partition, deadline = TopicPartition(settings.erasures_topic, 0), time.monotonic() + timeout
    with closing(make_consumer(settings, group_id=settings.group)) as consumer:
        while time.monotonic() < deadline:
            with suppress(errors.KafkaError):
                if (consumer.committed(partition, timeout_ms=5000) or 0) >= receipt.end_offset:
                    return True
            time.sleep(0.1)
    return False
