"""Builds a pipeline on a state directory, or on a copy of its graph to train under other settings.
This is where local or sharded execution is chosen."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.transport import connect_in_process
from ripplewalk.engine.execution.base import BaseEngine
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.runtime.directories import write_directory_atomically
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import opening, saved_settings, schema
from ripplewalk.engine.store.base import Store
from ripplewalk.engine.store.marker import write_phase
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rewrite import generate_state_pairs, write_store
from ripplewalk.engine.store.sharded import Connect
from ripplewalk.engine.store.state_store import StateStore
from ripplewalk.engine.store.stored_shard import create_stored_shard


def open_pipeline(
    directory: Path,
    settings: EngineSettings,
    memory_limit: int,
    id_prefixes: Iterable[str] = (),
    relations: Iterable[str] = (),
    connect: Connect = connect_in_process,
) -> Pipeline:
    """Open or create the state in `directory`. `id_prefixes` lets an erase find unprefixed ids
    in rejects, and `relations` are the names that the mappings declare."""
    with ExitStack() as resources:
        resources.enter_context(opening.lock_state(directory))
        settings = opening.prepare_state(directory, settings, memory_limit)
        engine = resources.enter_context(closing(_create_engine(settings, memory_limit, connect)))
        store = StateStore(directory, engine, memory_limit, id_prefixes, relations)
        pipeline = Pipeline(engine, resources.enter_context(closing(store)))
        pipeline.resources = resources.pop_all()
    return pipeline


def open_memory_pipeline(
    settings: EngineSettings,
    memory_limit: int,
    id_prefixes: Iterable[str] = (),
    relations: Iterable[str] = (),
) -> Pipeline:
    """Create a pipeline that stores nothing. The arguments are those of `open_pipeline`."""
    engine = Engine(settings, memory_limit)
    pipeline = Pipeline(engine, Store(engine, id_prefixes))
    pipeline.resources.callback(engine.close)
    pipeline.store.origin = opening.create_origin(settings, memory_limit)
    pipeline.store.head.relations.declare_relations(relations)
    return pipeline


def _create_engine(settings: EngineSettings, memory_limit: int, connect: Connect) -> BaseEngine:
    if settings.cluster.shards > 1:
        return ShardedEngine(settings, memory_limit, connect(settings, create_stored_shard))
    return Engine(settings, memory_limit)


def rebuild_state(
    state_directory: Path,
    target: Path,
    settings: EngineSettings,
    memory_limit: int,
    report: Callable[[float, float | None], None] = lambda done, total: None,
    connect: Connect = connect_in_process,
) -> schema.Head:
    """Train a copy of the graph in `target`. Unset settings keep the old state's values."""
    with ExitStack() as resources:
        with StateReader.open_state(state_directory) as reader:
            reader.require_external_path(target)
            settings = saved_settings.merge_saved_settings(
                settings, reader.origin.settings, state_directory, retrain=True
            )
            staging_directory = resources.enter_context(
                write_directory_atomically(target, "rebuilt state", lambda _: False)
            )
            write_store(
                staging_directory,
                generate_state_pairs(reader, opening.create_origin(settings, memory_limit)),
            )
            write_phase(staging_directory, "live")
        with open_pipeline(staging_directory, settings, memory_limit, connect=connect) as pipeline:
            pipeline.train_pending_vertices(report)
    return reader.head
