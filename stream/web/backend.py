"""The HTTP server's data source. The daemon and a read replica each supply a Backend.

The server's threads call these functions concurrently with the owner's writes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector

from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics


def create_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


@dataclass(frozen=True)
class Backend:
    registry: CollectorRegistry
    # Returns the reasons that the process is not ready, or an empty list.
    get_problems: Callable[[], list[str]]
    # Returns the statistics. It is called for every response, so it must be fast.
    get_statistics: Callable[[], ServerStatistics]
    # Returns the served space, or None until there are vectors to serve.
    get_space: Callable[[], EmbeddingSpace | None]
    # Returns up to the given number of surprising recent edges, as JSON objects. None on a replica.
    get_surprises: Callable[[int], list[dict[str, Any]]] | None = None
    # Blocks until a new snapshot is complete, and returns its JSON description. None on a replica.
    create_snapshot: Callable[[], dict[str, Any]] | None = None
