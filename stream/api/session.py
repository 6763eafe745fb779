"""What an `Embedder` has open: a pipeline that it writes, or a state that it only reads."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.pipeline.opening import open_memory_pipeline, open_pipeline
from ripplewalk.engine.pipeline.source import TableSource
from ripplewalk.engine.snapshot import sources
from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.engine.snapshot.settings import parse_location
from ripplewalk.engine.snapshot.writer import write_snapshot
from ripplewalk.engine.store.marker import read_phase, write_phase
from ripplewalk.engine.store.ranker import load_ranker
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.api import ingestion
from ripplewalk.stream.api.embeddings import Embeddings
from ripplewalk.stream.api.spaces import read_embeddings
from ripplewalk.stream.api.worker import Task
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.query.stored import create_stored_space
from ripplewalk.stream.support.memory_guard import MemoryGuard, get_memory_limit
from ripplewalk.stream.tables.graph_files import load_graph_file
from ripplewalk.stream.tables.inputs import EdgeInput, read_edge_input

log = logging.getLogger(__name__)


class Session(ABC):
    """Not thread-safe: every method runs on the `SerialExecutor`'s thread."""

    @abstractmethod
    def open_service(self, needs_ranker: bool) -> AbstractContextManager[QueryService]: ...

    @abstractmethod
    def write_snapshot(
        self, target: Path | str, file_format: Format, context: bool, task: Task
    ) -> dict[str, Any]:
        """Write a snapshot to a directory or an S3 URL, and return its manifest."""

    @abstractmethod
    def close(self) -> None: ...

    def run_query(self, name: str, arguments: dict[str, Any]) -> Any:
        with self.open_service(name == "recommend_links") as service:
            return getattr(service, name)(**arguments)

    def read_embeddings(self, ids: list[str] | None, model: str | None) -> Embeddings:
        with self.open_service(False) as service:
            return read_embeddings(service.space, ids, service.resolve_model(model))

    def export_snapshot(self, location: str, file_format: Format, context: bool, task: Task) -> int:
        """Return the number of exported vertices that have pending training."""
        if file_format not in get_args(Format):
            raise UsageError(f"format is {file_format!r}, not one of {', '.join(get_args(Format))}")
        target = parse_location(location)
        return self.write_snapshot(target, file_format, context, task)["pending_vertices"]


class ReadOnlySession(Session):
    """Opens the state for each call, so that no result has a vertex that was since erased."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with StateReader.open_state(directory, shards=False):
            pass  # a missing state fails here rather than at the first query

    @contextmanager
    def open_service(self, needs_ranker: bool) -> Iterator[QueryService]:
        with StateReader.open_state(self._directory) as reader:
            ranker = load_ranker(reader).view if needs_ranker else None
            yield QueryService(create_stored_space(reader, ranker))

    def write_snapshot(
        self, target: Path | str, file_format: Format, context: bool, task: Task
    ) -> dict[str, Any]:
        return sources.export_snapshot(
            self._directory, target, file_format, context, report=task.report_progress
        )

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class ValidatedChange:
    apply: Callable[[Task], None]
    table: EdgeInput | None = None  # None for a file of edges

    def count_isolated_vertices(self) -> int:
        """Return the number of vertices in a graph or a matrix that no edge names."""
        if not (self.table and self.table.vertex_ids):
            return 0
        isolated_ids = set(self.table.vertex_ids)
        for batch in self.table.batches:
            isolated_ids.difference_update(batch.events.src, batch.events.dst)
        return len(isolated_ids)


class WritableSession(Session):
    """A pipeline on the state in `directory`, or in memory for None. Shards run in this process."""

    def __init__(
        self, settings: Settings, directory: Path | None, trains_ranker: bool = True
    ) -> None:
        if directory is None and settings.cluster.shards > 1:
            raise UsageError("cluster.shards above 1 requires a state directory")
        self._settings, self._directory, self._trains_ranker = settings, directory, trains_ranker
        # Until its first change, a new graph can still take its direction from the input.
        self._is_new = directory is None or read_phase(directory) == "new"
        self._open_pipeline()

    def open_service(self, needs_ranker: bool) -> AbstractContextManager[QueryService]:
        return nullcontext(self._service)

    def validate_edges(
        self, edges: object, columns: str | None, op: int | None, task: Task
    ) -> ValidatedChange:
        """Read all of `edges`, and change nothing. An `op` applies to every row."""
        settings = self._settings
        if not self._is_new and self._pipeline.engine.settings.graph.directed:
            settings = _copy_as_directed(settings)
        if isinstance(edges, str | PathLike):
            path = Path(edges).expanduser()
            if (edges := load_graph_file(path, settings.input.encoding)) is None:
                return self._validate_file(path, settings, columns, op, task)
        table = read_edge_input(edges, settings.input, settings.graph, op=op, columns=columns)
        log.info("%s", table.description)

        def apply_table(task: Task) -> None:
            if table.directed and "directed" not in settings.graph.model_fields_set and op is None:
                self._recreate_as_directed()
            self._is_new &= not table.batches
            ingestion.apply_table(self._pipeline, self._settings, table.batches, task)

        return ValidatedChange(apply_table, table)

    def erase_vertices(self, ids: list[str], task: Task) -> None:
        self._is_new = False
        ingestion.apply_erases(self._pipeline, self._settings, ids, task)

    def train_pending(self, task: Task) -> None:
        self._pipeline.connect_source(TableSource(), (), lambda: task.is_stop_requested)
        self._pipeline.train_pending_vertices(task.report_progress)
        self._pipeline.store.write_checkpoint()

    def write_snapshot(
        self, target: Path | str, file_format: Format, context: bool, task: Task
    ) -> dict[str, Any]:
        store, report = self._pipeline.store, task.report_progress
        store.write_checkpoint()
        if self._directory:
            return sources.export_snapshot(
                self._directory, target, file_format, context, report=report
            )
        store.update_head()
        with sources.open_output_directory(target) as directory:
            contents = replace(sources.capture_contents(store), is_live=False)
            return write_snapshot(directory, contents, file_format, context, report)

    def close(self) -> None:
        with self._pipeline:
            self._finalizer.detach()

    def _validate_file(
        self, path: Path, settings: Settings, columns: str | None, op: int | None, task: Task
    ) -> ValidatedChange:
        batches = [] if op is None else ingestion.read_file_as_op(path, settings, columns, op, task)
        event_count = ingestion.validate_file(path, settings, columns, task) if op is None else 0

        def apply_file(task: Task) -> None:
            self._is_new = False
            if op is None:
                task.report_progress(0, event_count)
                ingestion.apply_file(self._pipeline, settings, path, columns, task)
            else:
                ingestion.apply_table(self._pipeline, settings, batches, task)

        return ValidatedChange(apply_file)

    def _open_pipeline(self) -> None:
        settings, limit = self._settings, get_memory_limit(self._settings.memory)
        engine_settings = settings.get_engine_settings()
        prefixes, relations = settings.input.get_prefixes(), settings.input.get_relations()
        if self._directory:
            pipeline = open_pipeline(self._directory, engine_settings, limit, prefixes, relations)
        else:
            pipeline = open_memory_pipeline(engine_settings, limit, prefixes, relations)
        engine = pipeline.engine
        if not self._trains_ranker:
            engine.ranker.disable_training()
        pipeline.memory_limiter = MemoryGuard(limit, engine)
        space_id = pipeline.store.origin.space_id
        self._service = QueryService(
            EmbeddingSpace(space_id, engine.view, engine.view, engine.ranker.view)
        )
        # Every call commits, so a session that is garbage-collected only has to unlock the state.
        self._pipeline, self._finalizer = pipeline, weakref.finalize(self, pipeline.resources.close)

    def _recreate_as_directed(self) -> None:
        if not self._is_new:
            raise UsageError(
                "the input is directed, but this graph is undirected. Pass graph={'directed': True}"
                " to a new Embedder, or graph={'directed': False} to ignore the direction"
            )
        if self._directory:
            write_phase(self._directory, "new")
        self._finalizer()
        self._settings = _copy_as_directed(self._settings)
        self._open_pipeline()


def _copy_as_directed(settings: Settings) -> Settings:
    graph = settings.graph.model_copy(update={"directed": True})
    return settings.model_copy(update={"graph": graph})
