"""Settings for the Kafka connection and the topics to read."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from ripplewalk.engine.settings import Section

_TOPIC_PATTERN = r"[A-Za-z0-9._-]{1,249}"


def _validate_topic(name: str) -> str:
    if not re.fullmatch(_TOPIC_PATTERN, name) or name in (".", ".."):
        raise ValueError("a topic's name is up to 249 letters, digits, dots, dashes or underscores")
    return name


def _validate_broker(address: str) -> str:
    match = re.fullmatch(r"(\w+://)?([\w.-]+|\[[\w:.%]+\])(:(?P<port>\d{1,5}))?", address)
    if not match or int(match["port"] or 0) > 65535:
        raise ValueError("expected one host:port for each broker")
    return address


def _validate_start_position(value: Any, validate: Any) -> Any:
    try:
        value = validate(value)
    except ValueError:
        raise ValueError(
            'expected earliest, a time such as 2026-03-01T00:00Z, or offsets such as {"edges:0": 7}'
        ) from None
    if isinstance(value, datetime):
        # A time without a time zone is ambiguous, which could drop or duplicate edges.
        if value.tzinfo is None:
            raise ValueError("expected a time with its zone, such as 2026-03-01T00:00Z")
        if not datetime(2000, 1, 1, tzinfo=UTC) < value <= datetime.now(UTC):
            raise ValueError("expected a time in the past, after the year 2000")
    if isinstance(value, dict) and not all(
        re.fullmatch(rf"{_TOPIC_PATTERN}:\d+", key) for key in value
    ):
        raise ValueError('expected keys of the form TOPIC:NUMBER, such as {"edges:0": 7}')
    return value


Topic = Annotated[str, AfterValidator(_validate_topic)]
Offsets = dict[str, Annotated[int, Field(ge=0, lt=2**63)]]
Start = Annotated[
    Literal["earliest"] | datetime | Offsets | None, WrapValidator(_validate_start_position)
]


class KafkaSettings(Section):
    brokers: list[Annotated[str, AfterValidator(_validate_broker)]] = Field(
        default=["localhost:9092"], min_length=1
    )
    """The bootstrap brokers, as host:port."""
    topics: list[Topic] = Field(default=["edges"], min_length=1)
    """The topics to read. `feed` writes to the first."""
    group: str = Field(default="ripplewalk", min_length=1)
    """The consumer group. It elects one writer among the daemons that read the same topics."""
    options: dict[str, Any] = Field(default={}, repr=False, exclude=True)
    """For kafka-python: TLS, SASL, api_version. A value may be {env: NAME} or {file: PATH}."""
    start: Start = None
    """The start position if none is stored: earliest, a time, or offsets by TOPIC:PARTITION.
    Unset means earliest, but a state that was seeded from a file must set it."""
    on_gap: Literal["stop", "skip"] = "stop"
    """When a stored position is no longer in Kafka: stop, or skip to the available records."""
    on_flood: Literal["pause", "skip"] = "pause"
    """When nearly all of a topic's records are rejected: pause it, or skip them."""
    allow_compacted: bool = False
    """Read a compacted topic of edges, although compaction deletes events. Implied by
    graph.repeats=replace."""
    dead_letters: Topic | None = None
    """A topic that receives the original bytes of each fully or partially rejected record."""
    erasures: Topic | None = None
    """The topic that `erase` writes to, and that is read if it exists. By default, the first of
    topics with the suffix -erasures."""

    @property
    def erasures_topic(self) -> str:
        return self.erasures or f"{self.topics[0][:240]}-erasures"

    @model_validator(mode="after")
    def _check_unique_topics(self) -> Self:
        if len(set(self.topics)) < len(self.topics):
            raise ValueError("topics lists the same topic twice")
        return self
