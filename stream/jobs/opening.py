"""Opens a pipeline from the settings, with its snapshot schedule and memory limit."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.pipeline.opening import open_pipeline
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.snapshot.schedule import SnapshotScheduler
from ripplewalk.stream.cluster.connect import require_ray
from ripplewalk.stream.cluster.guard import create_memory_guard
from ripplewalk.stream.cluster.shard import RayConnector
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.support.memory_guard import get_memory_limit
from ripplewalk.stream.support.terminal import format_count

log = logging.getLogger(__name__)


@contextmanager
def open_configured_pipeline(
    settings: Settings, connector: RayConnector | None = None
) -> Iterator[Pipeline]:
    require_ray(settings.cluster.shards)  # fail before creating a sharded state
    limit, connect = get_memory_limit(settings.memory), connector or RayConnector(settings.memory)
    prefixes, relations = settings.input.get_prefixes(), settings.input.get_relations()
    with open_pipeline(
        settings.state, settings.get_engine_settings(), limit, prefixes, relations, connect
    ) as pipeline:
        schedule = SnapshotScheduler(pipeline.store, settings.snapshots)
        pipeline.schedule = pipeline.resources.enter_context(closing(schedule))
        pipeline.memory_limiter = create_memory_guard(limit, pipeline.engine)
        if settings.cluster.address and pipeline.engine.settings.cluster.shards == 1:
            log.warning("cluster.address is not used, because cluster.shards is 1")
        log.info("opened %s: %s", settings.state, format_summary(pipeline.engine))
        yield pipeline
    log.info("stored %s", format_summary(pipeline.engine))


def format_summary(engine: BaseEngine) -> str:
    vertices = format_count(engine.stats.vertex_count, "vertex", "vertices")
    edges = format_count(engine.stats.edge_count, "edge")
    return f"{vertices}, {edges}, {engine.pending_count:,} pending training"
