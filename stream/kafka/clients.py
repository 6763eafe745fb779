"""Create kafka-python clients with the configured TLS and SASL, and defaults against data loss."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.kafka.compat import ConnectionFailure, ConnectionManager, Throttle
from ripplewalk.stream.kafka.compat import close_producer as close_producer
from ripplewalk.stream.kafka.options import resolve_options
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

# kafka-python logs each retry as an error, ten times a second, and credentials at debug level.
# ClusterMonitor reports each distinct error once instead.
logging.getLogger("kafka").setLevel(logging.CRITICAL)

_COMMON_CONFIG = {
    "client_id": "ripplewalk",
    "bootstrap_timeout_ms": 10_000,
    "reconnect_backoff_max_ms": 1000,
    "metrics_enabled": False,
    "allow_auto_create_topics": False,
}
_CONSUMER_CONFIG = {
    "enable_auto_commit": False,
    "auto_offset_reset": "none",
    "isolation_level": "read_committed",
}
_PRODUCER_CONFIG = {"batch_size": 256 << 10}
_METADATA_TIMEOUT_SECONDS = 10
_RETRIED_WITHIN_SECONDS = 2  # equal to twice reconnect_backoff_max_ms


class UnreachableError(RipplewalkError):
    """Raised when no broker responds. The operation can be retried."""


class ClusterMonitor:
    """Exposes one client's cluster metadata and connection errors.

    kafka-python retries without reporting errors, and keeps its metadata private. This class
    accesses both through the `kafka_client` option.
    """

    def __init__(self) -> None:
        self._connections: Any = None
        self._metadata_received_at = time.monotonic()
        self._metadata_event = threading.Event()

    def __call__(self, **config: Any) -> Any:
        self._connections = ConnectionManager(self._record_metadata_response, **config)
        return self._connections.client

    @property
    def cluster(self) -> Any:
        """The client's kafka.cluster.ClusterMetadata."""
        return self._connections.cluster

    @property
    def metadata_age_seconds(self) -> float:
        """Seconds since the cluster last sent metadata, or since its last throttle ended: a
        throttled connection carries no requests."""
        ends = [throttle.ends_at for throttle in self._get_throttles()]
        return max(0, time.monotonic() - max([self._metadata_received_at, *ends]))

    def get_throttling_address(self, min_seconds: float) -> str | None:
        """Return the address of a broker whose active throttle is at least `min_seconds` long."""
        for throttle in self._get_throttles():
            if throttle.seconds >= min_seconds and throttle.ends_at > time.monotonic():
                return throttle.address
        return None

    def get_partitions(self, topics: Sequence[str], *optional: str) -> list[TopicPartition]:
        """Return the cached partitions without blocking. A missing topic triggers a metadata
        request, but an `optional` one is discovered only by the periodic metadata refresh."""
        self._connections.optional_topics = optional
        self.cluster.set_topics(topic_names := [*topics, *optional])
        partition_ids = {
            name: self.cluster.partitions_for_topic(name) or () for name in topic_names
        }
        if not all(partition_ids[topic] for topic in topics):
            # set_topics also requests an update, but an in-flight response can complete that one.
            self.cluster.request_update()
        return [
            TopicPartition(topic, partition_id)
            for topic in topic_names
            for partition_id in sorted(partition_ids[topic])
        ]

    def fetch_partitions(self, topic: str) -> list[TopicPartition]:
        """Wait for the metadata of `topic`, and return its partitions. Use this method instead of
        `partitions_for_topic`, which lists all topics and so reports a forbidden one as missing."""
        for _ in range(2):  # the first response may belong to a request that omitted `topic`
            if not self.get_partitions([topic]):
                self.refresh_metadata(time.monotonic(), _METADATA_TIMEOUT_SECONDS)
        return self.get_partitions([topic])

    def describe_missing_topic(self, topic: str) -> str:
        """Return an error message that explains why `topic` has no known partitions."""
        error = self._connections.topic_errors.get(topic, errors.NoError)
        if error is errors.TopicAuthorizationFailedError:
            return f"this client is not authorized to read topic {topic}"
        if error is errors.UnknownTopicOrPartitionError:
            return f"topic {topic} does not exist yet"
        if error is errors.NoError:
            return f"waiting for the metadata of topic {topic}"
        return f"topic {topic} is unavailable: {error.__name__}"

    def get_identity(self, topic: str) -> dict[str, str]:
        """Return the cluster id and topic id, if the brokers provide them."""
        ids = {"cluster": self.cluster.cluster_id, "topic_id": self.cluster.topic_id(topic)}
        return {key: str(value) for key, value in ids.items() if value}

    def refresh_metadata(self, since: float, timeout: float) -> None:
        """Wait for metadata newer than both the monotonic time `since` and the last connection."""
        self._metadata_event.clear()
        if self._metadata_received_at < max(since, self._connections.connected_at):
            self.cluster.request_update()
            while not self._metadata_event.wait(timeout):
                if self.metadata_age_seconds >= timeout:
                    cause = self.get_connection_error() or f"no metadata in {timeout:g} s"
                    raise errors.KafkaTimeoutError(cause)

    def get_connection_error(self, brokers: Iterable[int | str] | None = None) -> str | None:
        """Return the error of one of `brokers` that failed to connect or is unresponsive, or None.

        The default is every broker that the client still retries. A broker that failed once while
        others kept serving metadata is never retried, and does not count as an outage.
        """
        failures: dict[int | str, ConnectionFailure] = (
            self._connections.failures.copy() if self._connections else {}
        )
        if brokers is None:
            since = self._metadata_received_at - _RETRIED_WITHIN_SECONDS
            brokers = [node for node, failure in failures.items() if failure.failed_at > since]
        failure = next((failures[node] for node in brokers if node in failures), None)
        return f"{failure.address}: {describe_error(failure.error)}" if failure else None

    def close(self) -> None:
        if self._connections:
            self._connections.client.close()

    def _get_throttles(self) -> list[Throttle]:
        return list(self._connections.throttles.values()) if self._connections else []

    def _record_metadata_response(self) -> None:
        self._metadata_received_at = time.monotonic()
        self._metadata_event.set()


def describe_error(error: BaseException) -> str:
    """Return the type and message of `error`, truncated to 300 characters."""
    type_name, message = type(error).__name__, str(error)
    if isinstance(error, RipplewalkError):
        return message
    return (message if type_name in message else f"{type_name}: {message}")[:300]


def make_consumer(
    settings: KafkaSettings, monitor: ClusterMonitor | None = None, **defaults: Any
) -> Any:
    """Return a KafkaConsumer with no group, no auto-commit and no automatic offset reset."""
    return _create_client(KafkaConsumer, settings, monitor, _CONSUMER_CONFIG | defaults)


def make_producer(
    settings: KafkaSettings, monitor: ClusterMonitor | None = None, **defaults: Any
) -> Any:
    """Return an idempotent KafkaProducer, whose retries neither duplicate nor reorder records."""
    return _create_client(KafkaProducer, settings, monitor, _PRODUCER_CONFIG | defaults)


def make_admin_client(settings: KafkaSettings, **defaults: Any) -> Any:
    return _create_client(KafkaAdminClient, settings, None, defaults)


def _create_client(
    client_class: Any,
    settings: KafkaSettings,
    monitor: ClusterMonitor | None,
    defaults: dict[str, Any],
) -> Any:
    """Create a client, or raise UnreachableError or UsageError. kafka.options overrides
    `defaults`."""
    monitor = monitor or ClusterMonitor()
    config = _COMMON_CONFIG | defaults | resolve_options(settings)
    config |= {"bootstrap_servers": settings.brokers, "kafka_client": monitor}
    try:
        return client_class(
            **{name: config[name] for name in config if name in client_class.DEFAULT_CONFIG}
        )
    except (errors.KafkaConfigurationError, errors.UnrecognizedBrokerVersion, ValueError) as error:
        monitor.close()
        raise UsageError(f"kafka.options: {describe_error(error)}") from None
    except errors.KafkaError as error:
        cause = (
            monitor.get_connection_error()
            or f"{', '.join(settings.brokers)}: {describe_error(error)}"
        )
        monitor.close()  # a failed constructor leaves its thread and sockets open
        raise UnreachableError(f"cannot reach Kafka at {cause}") from None


def ensure_topic(
    settings: KafkaSettings,
    name: str,
    partitions: int | None = None,
    configs: Mapping[str, str] | None = None,
) -> bool:
    """Create topic `name` unless it exists, and return whether it was created.

    The replication factor, and `partitions` if None, are the cluster's defaults. Raises
    RipplewalkError if the topic is unauthorized, or is missing and cannot be created.
    """
    with closing(make_admin_client(settings)) as admin:
        created = not _has_topic(admin, name) and _create_topic(admin, name, partitions, configs)
    if created:
        log.info("created topic %s", name)
    return created


def _has_topic(admin: Any, name: str) -> bool:
    try:
        [topic] = admin.describe_topics([name])
    except errors.KafkaError as error:
        raise RipplewalkError(f"cannot look up topic {name}: {describe_error(error)}") from None
    error_class = errors.for_code(topic["error_code"])
    if error_class is errors.TopicAuthorizationFailedError:  # Kafka hides whether the topic exists
        raise RipplewalkError(
            f"this client is not authorized to use topic {name}. Grant it Write on that topic"
        )
    # A topic that was just created has no leader yet.
    return error_class in (errors.NoError, errors.LeaderNotAvailableError)


def _create_topic(
    admin: Any, name: str, partitions: int | None, configs: Mapping[str, str] | None
) -> bool:
    """Create the topic. Return False if another client created it first."""
    new_topics = {name: {"num_partitions": partitions or -1, "configs": configs or {}}}
    try:
        # kafka-python's exception would embed the broker's message in a dump of the whole request.
        [topic] = admin.create_topics(new_topics, raise_errors=False)["topics"]
        error_class = errors.for_code(topic["error_code"])
        if error_class in (errors.NoError, errors.TopicAlreadyExistsError):
            admin.wait_for_topics([name])
            return error_class is errors.NoError
        cause = ": ".join(filter(None, [error_class.__name__, topic.get("error_message")]))
    except errors.KafkaError as error:
        cause = describe_error(error)
    raise RipplewalkError(
        f"topic {name} does not exist, and creating it failed ({cause})."
        " Create it, or grant this client the Create permission"
    )
