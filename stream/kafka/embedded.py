"""An in-process broker on loopback, for `demo`: librdkafka's mock cluster.

It stores records in memory, at most 5 MiB or 100,000 batches per partition, and has no admin
API.
"""

import ctypes
from contextlib import AbstractContextManager
from ctypes import c_char_p, c_int, c_int32, c_size_t, c_void_p
from importlib.util import find_spec
from typing import Any

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.kafka.settings import KafkaSettings

CLIENT_OPTIONS = {
    "api_version": [2, 3],  # the highest version that works with both the mock and kafka-python
    # The mock delays an empty fetch for this timeout even if a record arrives, unlike Kafka.
    "fetch_max_wait_ms": 50,
}

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "conf_new": (c_void_p,),
    "conf_set": (c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t),
    "new": (c_void_p, c_int, c_void_p, c_char_p, c_size_t),
    "destroy": (None, c_void_p),
    "mock_cluster_new": (c_void_p, c_void_p, c_int),
    "mock_cluster_destroy": (None, c_void_p),
    "mock_cluster_bootstraps": (c_char_p, c_void_p),
    "mock_topic_create": (c_int, c_void_p, c_char_p, c_int, c_int),
    "mock_group_initial_rebalance_delay_ms": (None, c_void_p, c_int32),
}


def _load_library() -> ctypes.CDLL:
    if not find_spec("confluent_kafka"):
        raise UsageError("the embedded broker is missing: run pip install 'ripplewalk[demo]'")
    from confluent_kafka import cimpl

    library = ctypes.CDLL(cimpl.__file__)  # symbols resolve to the librdkafka that it links to
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"rd_kafka_{name}")
        function.restype, function.argtypes = result, arguments
    return library


class EmbeddedBroker(AbstractContextManager):
    def __init__(self, brokers: int = 1) -> None:
        self.library = library = _load_library()
        config = library.rd_kafka_conf_new()
        library.rd_kafka_conf_set(config, b"log_level", b"0", None, 0)
        self._client = library.rd_kafka_new(0, config, None, 0)
        self.cluster = self._client and library.rd_kafka_mock_cluster_new(self._client, brokers)
        if not self.cluster:
            raise RipplewalkError("the embedded broker could not listen on loopback")
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(self.cluster, 0)
        self.brokers = library.rd_kafka_mock_cluster_bootstraps(self.cluster).decode().split(",")

    def create_topic(self, name: str, partitions: int = 1) -> None:
        if self.library.rd_kafka_mock_topic_create(self.cluster, name.encode(), partitions, 1):
            raise RipplewalkError(f"the embedded broker could not create topic {name}")

    def make_settings(self, **overrides: Any) -> KafkaSettings:
        """Return KafkaSettings that connect to this broker."""
        return KafkaSettings(brokers=self.brokers, options=CLIENT_OPTIONS, **overrides)

    def close(self) -> None:
        if self.cluster:
            self.library.rd_kafka_mock_cluster_destroy(self.cluster)
            self.library.rd_kafka_destroy(self._client)
            self.cluster = None

    def __exit__(self, *_: object) -> None:
        self.close()
