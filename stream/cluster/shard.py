"""A shard in its own process, with its own kernels, thread count and memory limit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ripplewalk.engine.cluster.shard import Shard
from ripplewalk.engine.cluster.transport import Transport
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.runtime.thread_pool import count_usable_cores
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.stored_shard import ShardStore
from ripplewalk.stream.cluster.connect import connect_to_ray
from ripplewalk.stream.cluster.search import ShardSearch
from ripplewalk.stream.support.kernels import load_kernels_with_lock
from ripplewalk.stream.support.memory_guard import MemoryGuard, MemorySettings, get_memory_limit


class MemoryUsage(NamedTuple):
    used_bytes: int
    limit: int
    headroom: int


class ShardProcess:
    def __init__(self, memory: MemorySettings) -> None:
        self._memory_settings, self._has_kernels = memory, False

    def create_engine(self, settings: EngineSettings, _: int, create_partition: Any) -> Engine:
        """Ignore the coordinator's memory limit, which may be derived from another machine."""
        limit = get_memory_limit(self._memory_settings)
        if not settings.cluster.address:  # all shards and the coordinator are on this machine
            shard_count = settings.cluster.shards
            limit = min(limit, get_memory_limit(MemorySettings()) // (shard_count + 1))
            thread_count = settings.threads or max(count_usable_cores() // shard_count, 1)
            settings = settings.model_copy(update={"threads": thread_count})
        if not self._has_kernels:
            load_kernels_with_lock(settings)
            self._has_kernels = True
        self._guard = MemoryGuard(limit, engine := Engine(settings, limit, create_partition))
        return engine

    def get_memory_usage(self) -> MemoryUsage:
        return MemoryUsage(self._guard.used_bytes, self._guard.limit, self._guard.headroom)


def create_process_shard(memory: MemorySettings) -> Shard:
    process = ShardProcess(memory)
    shard = Shard(ShardSearch, ShardStore, create_engine=process.create_engine)
    shard.register_services(process)
    return shard


class RayConnector:
    """The `Connect` function for Ray. It also reports unavailable shards while a state opens."""

    def __init__(self, memory: MemorySettings) -> None:
        self._create_shard = partial(create_process_shard, memory)
        self._transport: Transport | None = None

    def __call__(self, settings: EngineSettings, _: Callable[[], Any]) -> Transport:
        self._transport = connect_to_ray(settings, self._create_shard)
        return self._transport

    def get_error_messages(self) -> list[str]:
        """Return an error message for each unavailable shard. Thread-safe."""
        return list(self._transport.get_shard_errors().values()) if self._transport else []
