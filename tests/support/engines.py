"""In-memory engines, for tests and benchmarks that need no store."""

from typing import Any

from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.transport import InProcessTransport
from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.settings import EngineSettings


def create_test_engine(memory: int = 1 << 28, **settings: Any) -> Engine:
    return Engine(EngineSettings.model_validate({"threads": 1, **settings}), memory)


def create_sharded_test_engine(
    shards: int, memory: int = 1 << 28, **settings: Any
) -> ShardedEngine:
    engine_settings = EngineSettings.model_validate(
        {"threads": 1, "cluster": {"shards": shards}, **settings}
    )
    transport = InProcessTransport(shards, Shard)
    for index, shard in enumerate(transport.shards):
        shard.start_engine(index, engine_settings, memory)
    return ShardedEngine(engine_settings, memory, transport)


def apply_and_train[AnyEngine: BaseEngine](
    engine: AnyEngine, events: Events, step: int | None = None
) -> AnyEngine:
    """Apply and train `events` as `run --input` does. `step` corresponds to `--step`."""
    count = max(len(events), 1)  # train the pending work even if `events` is empty
    for start in range(0, count, step := step or count):
        engine.apply_events(events[start : start + step])
        while engine.train_next_round():
            pass
    return engine
