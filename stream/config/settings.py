"""The root settings model. Each package declares a section; field docstrings become the docs."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from ripplewalk.engine.settings import EngineSettings, LocalDirectory
from ripplewalk.engine.snapshot.settings import SnapshotSettings
from ripplewalk.stream.changefeed.settings import ChangesSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.support.memory_guard import MemorySettings
from ripplewalk.stream.surprises.settings import SurprisesSettings
from ripplewalk.stream.web.settings import HttpSettings


class Settings(EngineSettings):
    state: LocalDirectory = Path("state")
    """The RocksDB directory."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The minimum severity of logged messages."""
    memory: MemorySettings = MemorySettings()
    kafka: KafkaSettings = KafkaSettings()
    input: InputSettings = InputSettings()
    http: HttpSettings = HttpSettings()
    snapshots: SnapshotSettings = SnapshotSettings()
    changes: ChangesSettings = ChangesSettings()
    surprises: SurprisesSettings = SurprisesSettings()

    @model_validator(mode="after")
    def _validate_distinct_topics(self) -> Self:
        uses = dict.fromkeys(self.kafka.topics, "one of kafka.topics")
        for key, topic in {
            "kafka.erasures": self.kafka.erasures_topic,
            "kafka.dead_letters": self.kafka.dead_letters,
            "changes.topic": self.changes.topic,
            "surprises.topic": self.surprises.topic,
        }.items():
            if topic and uses.setdefault(topic, key) != key:
                raise ValueError(f"{key} must be a separate topic, but {topic} is {uses[topic]}")
        return self

    @model_validator(mode="after")
    def _validate_topic_mappings(self) -> Self:
        unused = self.input.topics.keys() - set(self.kafka.topics)
        unmapped = set(self.kafka.topics) - self.input.topics.keys()
        if unused and unmapped:
            raise ValueError(
                f"input.topics has a mapping for {min(unused)}, which is not in kafka.topics,"
                f" and no mapping for the subscribed topic {min(unmapped)}"
            )
        return self

    def get_engine_settings(self) -> EngineSettings:
        """Return only the engine's settings. Fields that were not set explicitly remain unset."""
        explicit_values = self.model_dump(
            include=set(EngineSettings.model_fields), exclude_unset=True
        )
        return EngineSettings.model_validate(explicit_values)
