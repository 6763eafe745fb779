"""The evaluation target: a state with its stored vectors, or an edge file to train on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from ripplewalk.engine.events import Events
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.saved_settings import merge_saved_settings, serialize_settings
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.evaluate.embedding import Embedding, load_state_embeddings, train_embeddings
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.files.edges import read_edges
from ripplewalk.stream.support.memory_guard import get_memory_limit
from ripplewalk.stream.support.reject_log import RejectLog


class EvaluationTarget(ExitStack):
    """A read-only context manager, so a daemon may run on the same state concurrently."""

    def __init__(self, settings: Settings, edges_path: Path | None, columns: str | None) -> None:
        super().__init__()
        self._edges_path, self._columns = edges_path, columns
        self._reader = (
            None if edges_path else self.enter_context(StateReader.open_state(settings.state))
        )
        if self._reader:
            saved = serialize_settings(self._reader.settings)
            settings = merge_saved_settings(settings, saved, settings.state, retrain=True)
        self.settings = settings
        self._memory_limit = get_memory_limit(settings.memory)
        self.has_event_order = edges_path is not None  # a state does not record the order of events
        self.rejects = RejectLog("line")

    @cached_property
    def history(self) -> History:
        if reader := self._reader:
            return History.from_edges(
                reader.vertex_ids, reader.read_edges(), reader.settings.graph.directed
            )
        assert self._edges_path
        return self.read_history(self._edges_path)

    def read_history(self, path: Path, known_ids: Sequence[str] = ()) -> History:
        return History.from_events(self._read_events(path), self.settings.graph.directed, known_ids)

    def load_embeddings(self) -> Iterator[Embedding]:
        """Yield the vectors of the full graph, one model at a time."""
        return (
            load_state_embeddings(self._reader)
            if self._reader
            else self.train_on_history(self.history)
        )

    def train_on_history(self, history: History, ignore_order: bool = False) -> Iterator[Embedding]:
        return train_embeddings(
            history, self.settings.get_engine_settings(), self._memory_limit, ignore_order
        )

    def _read_events(self, path: Path) -> Iterator[Events]:
        for batch in read_edges(path, self.settings.input, self.settings.graph, self._columns):
            self.rejects.log_rejects(batch)
            yield batch.events
