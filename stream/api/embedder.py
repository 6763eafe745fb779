"""`Embedder`: a pipeline that stays open between Python calls."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NoReturn, Self

from pydantic import BaseModel

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import REMOVE
from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.stream.api.embeddings import Embeddings, IdType
from ripplewalk.stream.api.queries import Queries, QueryName, parse_ids
from ripplewalk.stream.api.session import ReadOnlySession, ValidatedChange, WritableSession
from ripplewalk.stream.api.worker import SerialExecutor, Task
from ripplewalk.stream.config.loader import build_settings
from ripplewalk.stream.support.terminal import format_count


class Embedder(Queries):
    """A graph and its vectors, which are updated as edges arrive.

    `config` is a settings file, and keyword arguments override it, with a dict for a section.
    If neither sets `state`, everything is in memory. With a state, each call is durable when it
    returns, and after `close` a daemon with `kafka.start` can take over. With `read_only`, each
    query reads what a daemon has stored by then. Results have ids of `id_type`, str or int.

    Methods are thread-safe and run one at a time. The object remains usable after Ctrl-C.

    >>> with ripplewalk.Embedder(state="state", dimensions=16, id_type=int) as embedder:
    ...     embedder.add_edges([(1, 2), (2, 3), (3, 1), (3, 4)])
    ...     embedder.train_pending()
    ...     embedder.export_snapshot("out")
    ...     sorted(result.id for result in embedder.find_similar(1, k=3))
    [2, 3, 4]
    >>> with ripplewalk.Embedder(state="state", read_only=True) as embedder:
    ...     embedder.get_vectors([1, 2], model="line").vectors.shape
    (2, 32)
    """

    def __init__(
        self,
        state: str | PathLike[str] | None = None,
        *,
        read_only: bool = False,
        id_type: IdType = str,
        config: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(id_type)
        overrides = settings if state is None else settings | {"state": fspath(state)}
        resolved_settings = build_settings(None if config is None else Path(config), overrides)
        has_state = "state" in resolved_settings.model_fields_set
        if read_only and not has_state:
            raise UsageError("read_only=True requires a state")
        directory = resolved_settings.state.expanduser().absolute() if has_state else None
        self._location = f"on {directory}" if directory else "in memory"
        self._executor = SerialExecutor()
        self._session = self._executor.run_task(
            lambda _: (
                ReadOnlySession(directory)
                if directory and read_only
                else WritableSession(resolved_settings, directory)
            ),
            "opening",
        )
        self._is_closed = False

    def __repr__(self) -> str:
        return f"<Embedder {self._location}{', closed' if self._is_closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle an Embedder: use a state, or pickle get_vectors()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Store the vectors, and unlock the state."""
        if not self._is_closed:
            self._is_closed = True
            try:
                self._executor.run_task(lambda _: self._session.close(), "closing")
            finally:
                self._executor.close()

    def add_edges(self, edges: object, *, columns: str | None = None) -> None:
        """Add `edges`, of any type that `embed_graph` accepts. `train_pending` trains them.

        `columns` gives each column's role in order, as in "src,-,dst". An invalid row raises
        UsageError and changes nothing. After Ctrl-C, either all rows or none are applied, as
        the exception's note says. A text or Parquet file resumes after the rows already added.
        """
        change = self._apply_edge_events(edges, columns, None)
        if isolated_count := change.count_isolated_vertices():
            vertices = format_count(isolated_count, "isolated vertex", "isolated vertices")
            warnings.warn(f"skipped {vertices}: only an edge creates a vertex", stacklevel=2)

    def remove_edges(self, edges: object, *, columns: str | None = None) -> None:
        """Remove `edges`, whatever their weights. An edge that does not exist is ignored."""
        self._apply_edge_events(edges, columns, REMOVE)

    def erase_vertices(self, ids: Iterable[Any]) -> None:
        """Delete each vertex with its edges and vectors. An unknown id is ignored.

        Each call compacts the state's files, so pass many ids at once. If the state has consumed
        from Kafka, the erases are also produced there, as by `ripplewalk erase`.
        """
        session, parsed_ids = self._require_writable(), parse_ids(ids)
        self._run_task(lambda task: session.erase_vertices(parsed_ids, task), "erasing")

    def train_pending(self) -> None:
        """Update the vectors around every change. After Ctrl-C, another call continues."""
        self._run_task(self._require_writable().train_pending, "training", " vertices")

    def export_snapshot(
        self, location: str | PathLike[str], *, format: Format = "npy", context: bool = False
    ) -> None:
        """Write all vectors to a directory or an s3:// URL, for `load_snapshot` and other tools.

        `format` is as for `ripplewalk export`, and `context` adds the context vectors.
        """
        pending_count = self._run_task(
            lambda task: self._session.export_snapshot(fspath(location), format, context, task),
            "exporting",
            " vertices",
        )
        if pending_count:
            vertices = format_count(pending_count, "vertex", "vertices")
            warnings.warn(f"the snapshot has {vertices} with pending training", stacklevel=2)

    def _apply_edge_events(
        self, edges: object, columns: str | None, op: int | None
    ) -> ValidatedChange:
        """Validate and then apply `edges`."""
        session = self._require_writable()
        with _annotate_interrupt("No edge was changed."):
            # An iterator, such as a database cursor, may be usable only on the caller's thread.
            edges = list(edges) if isinstance(edges, Iterator) else edges
            change = self._run_task(
                lambda task: session.validate_edges(edges, columns, op, task), "validating"
            )
        with _annotate_interrupt("All edges are still being applied: do not repeat the call."):
            self._run_task(change.apply, "applying", " edges")
        return change

    def _fetch_vectors(self, ids: list[str] | None, model: str | None) -> Embeddings:
        return self._run_task(lambda _: self._session.read_embeddings(ids, model))

    def _run_query(self, name: QueryName, request: BaseModel) -> Any:
        return self._run_task(lambda _: self._session.run_query(name, dict(request)))

    def _run_task[Result](
        self, operation: Callable[[Task], Result], label: str = "querying", unit: str = ""
    ) -> Result:
        if self._is_closed:
            raise UsageError("this Embedder is closed")
        return self._executor.run_task(operation, label, unit)

    def _require_writable(self) -> WritableSession:
        if not isinstance(self._session, WritableSession):
            raise UsageError("this Embedder was opened with read_only=True")
        return self._session


@contextmanager
def _annotate_interrupt(note: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(note)
        raise
