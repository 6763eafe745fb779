"""The steps that precede writing: locking the state directory, and creating or loading a state."""

import logging
import secrets
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.execution.base import BaseEngine, Changes
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.runtime.directories import lock_directory
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import migrations, schema
from ripplewalk.engine.store.marker import FORMAT_VERSION, SHARDS_DIRECTORY, read_phase, write_phase
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import CHUNK_ROWS, StateReader
from ripplewalk.engine.store.rewrite import (
    finish_rewrite,
    generate_required_pairs,
    rewrite_in_place,
    write_store,
)
from ripplewalk.engine.store.saved_settings import merge_saved_settings, serialize_settings
from ripplewalk.engine.store.schema import WORK
from ripplewalk.engine.store.shards import generate_token
from ripplewalk.engine.vectors.table import VectorTable

log = logging.getLogger(__name__)

_LOAD_CHUNK_ROWS = 1 << 16
# A free row uses as much memory as a vertex, so a state is renumbered when its free rows exceed
# both this fraction of all rows and this count.
_MAX_FREE_FRACTION, _MIN_FREE_ROWS = 0.25, 1024


class StateLockedError(RipplewalkError):
    """Another process holds the state's writer lock."""


@contextmanager
def lock_state(directory: Path) -> Iterator[None]:
    """Lock the state directory against other writers, creating it if it is missing."""
    with ExitStack() as stack:
        try:
            read_phase(directory)
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_directory(directory))
        except BlockingIOError:
            raise StateLockedError(
                f"the state in {directory} is in use by another process or Embedder, and allows "
                "only one writer. erase, export, backup and inspect can run concurrently with it"
            ) from None
        except OSError as error:
            raise RipplewalkError(f"cannot use {directory} for the state: {error}") from error
        yield


def create_origin(settings: EngineSettings, memory_limit: int) -> schema.Origin:
    """Create the origin of a new embedding space, whose vectors are comparable to no other's."""
    row_format = schema.get_row_format(VectorTable(settings, memory_limit).columns)
    return schema.Origin(
        uuid.uuid4().hex,
        serialize_settings(settings),
        [row_format],
        FORMAT_VERSION,
        secrets.token_bytes(32),
    )


def create_state(directory: Path, origin: schema.Origin) -> None:
    """Create an empty state. If interrupted, the phase remains "new" and creation is repeated."""
    write_phase(directory, "new")
    # An interrupted attempt may have created more shards.
    shutil.rmtree(directory / SHARDS_DIRECTORY, ignore_errors=True)
    head = schema.Head(checkpoint=schema.Checkpoint(token=generate_token()))
    write_store(directory, generate_required_pairs(origin, head))
    write_phase(directory, "live")


def prepare_state(directory: Path, settings: EngineSettings, memory_limit: int) -> EngineSettings:
    """Create the state, or rewrite one that has an older format or many free rows. Return
    `settings` with unset values taken from the saved settings."""
    if read_phase(directory) == "new":
        settings.require_shardable_settings()
        create_state(directory, create_origin(settings, memory_limit))
    finish_rewrite(directory)
    with StateReader.open_state(directory, shards=False) as reader:
        settings = merge_saved_settings(settings, reader.origin.settings, directory, retrain=False)
        needs_rewrite = migrations.start_migration(reader.origin, directory)
        free_row_count = reader.head.size - reader.head.vertices
        # A shard has no free rows once it has loaded.
        if not reader.is_sharded and free_row_count > max(
            _MAX_FREE_FRACTION * reader.head.size, _MIN_FREE_ROWS
        ):
            log.info("reclaiming the rows of %s removed vertices", f"{free_row_count:,}")
            needs_rewrite = True
        if needs_rewrite:
            rewrite_in_place(reader)
    return settings


def load_ids(reader: StateReader, engine: BaseEngine) -> None:
    for start in range(0, reader.head.size, _LOAD_CHUNK_ROWS):
        rows = np.arange(start, min(start + _LOAD_CHUNK_ROWS, reader.head.size))
        engine.ids.assign_rows(rows, reader.generations[rows], reader.vertex_ids[rows].tolist())


def load_engine(reader: StateReader, engine: Engine) -> np.ndarray:
    """Load the state into an empty `engine`. Return a mask of the rows with stored vectors."""
    row_count, columns = reader.head.size, engine.view.columns
    valid_tables = reader.get_valid_tables() & columns.keys()
    chunks = [
        slice(offset, min(offset + _LOAD_CHUNK_ROWS, row_count))
        for offset in range(0, row_count, _LOAD_CHUNK_ROWS)
    ]
    is_loaded = np.zeros(row_count, np.bool_)

    def prefault_pages(chunk: slice) -> slice:
        for name in valid_tables:
            columns[name][chunk] = 0
        return chunk

    # A page fault can cost more than reading the page's rows, so a thread prefaults the pages.
    with ThreadPoolExecutor(1, "prefault") as pool:
        prefaulted_chunks = pool.map(prefault_pages, chunks)
        load_ids(reader, engine)
        engine.graph.load_edges(row_count, reader.read_edge_blocks)
        for chunk in prefaulted_chunks:
            for start in range(chunk.start, chunk.stop, CHUNK_ROWS):
                stop = min(start + CHUNK_ROWS, chunk.stop)
                output_tables = {name: columns[name][start:stop] for name in valid_tables}
                is_loaded[start:stop] = reader.read_rows(start, stop, output_tables)
    for entry in reader.read_log():
        engine.replay_changes(
            Changes(reader.unpack_logged_edges(entry), work=np.frombuffer(entry.work, WORK))
        )
    reader.check_edge_count(engine.graph.edge_count)
    load_ranker(reader, engine.ranker)
    # An erased vertex's row may still be stored, so its generation must never be reused.
    engine.restore_state(
        reader.read_training_state(), is_loaded, valid_tables, reader.head.last_serial
    )
    return is_loaded
