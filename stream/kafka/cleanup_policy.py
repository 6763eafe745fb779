"""Read a topic's cleanup.policy, and reject a compacted edge topic."""

import logging
import time
from contextlib import closing

from kafka.errors import IncompatibleBrokerVersion, KafkaError, TopicAuthorizationFailedError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.kafka.clients import UnreachableError, describe_error, make_admin_client
from ripplewalk.stream.kafka.compat import fetch_topic_config
from ripplewalk.stream.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

_TIMEOUT_MS = 5000  # applies separately to the bootstrap and to the DescribeConfigs request
_MIN_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 300.0
_PERMANENT_ERRORS = (TopicAuthorizationFailedError, IncompatibleBrokerVersion)
_UNCHECKED_MESSAGE = "Continuing without checking its compaction"


def read_cleanup_policy(settings: KafkaSettings, topic: str) -> str | None:
    """Return the topic's cleanup.policy, or log a warning and return None if it is unreadable."""
    try:
        return _fetch_policy(settings, topic)
    except (KafkaError, UnreachableError) as error:
        _log_unreadable_policy(topic, error, _UNCHECKED_MESSAGE)
        return None


def _fetch_policy(settings: KafkaSettings, topic: str) -> str | None:
    with closing(make_admin_client(settings, bootstrap_timeout_ms=_TIMEOUT_MS)) as admin:
        return fetch_topic_config(admin, topic, _TIMEOUT_MS).get("cleanup.policy")


def _log_unreadable_policy(topic: str, error: Exception, consequence: str) -> None:
    cause = describe_error(error)
    if isinstance(error, TopicAuthorizationFailedError):
        cause = "this client lacks the DescribeConfigs permission"
    log.warning("cannot read cleanup.policy of topic %s (%s). %s", topic, cause, consequence)


class CompactionCheck:
    """Checks each edge topic once, and again if it is recreated with another topic id.

    A transient error is logged once, and the check is retried with exponential backoff.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._checked_topics: set[tuple[str, object]] = set()
        # Maps (topic, topic id) to the next retry time and the backoff delay.
        self._retries: dict[tuple[str, object], tuple[float, float]] = {}

    def check_topic(self, topic: str, topic_id: object) -> None:
        """Raise UsageError if `topic` is in kafka.topics and is compacted. `topic` must exist."""
        settings = self._settings
        is_exempt = settings.allow_compacted or topic not in settings.topics
        if is_exempt or (topic, topic_id) in self._checked_topics:
            return
        retry_at, delay = self._retries.get((topic, topic_id), (0.0, 0.0))
        if time.monotonic() < retry_at:
            return
        try:
            policy = _fetch_policy(settings, topic)
        except _PERMANENT_ERRORS as error:
            _log_unreadable_policy(topic, error, _UNCHECKED_MESSAGE)
            policy = None
        except (KafkaError, UnreachableError) as error:
            if not delay:
                _log_unreadable_policy(topic, error, "Continuing, and retrying the check later")
            delay = min(max(2 * delay, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
            self._retries[topic, topic_id] = time.monotonic() + delay, delay
            return
        if policy and "compact" in policy:
            raise UsageError(
                f"kafka.topics: {topic} has cleanup.policy={policy}. Compaction deletes all but"
                " the last record of each key, so the graph would lack events. Set the topic's"
                " cleanup.policy=delete; or graph.repeats=replace, if each record holds its"
                " edge's total weight; or kafka.allow_compacted=true to accept the loss"
            )
        self._checked_topics.add((topic, topic_id))
