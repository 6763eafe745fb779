"""The event handling common to all engines: assign rows to ids, update the graph, train the ranker,
and enqueue training work.

A subclass holds the edges and the vectors, and trains: `Engine` in this process, and
`ShardedEngine` in its shards. One thread calls the methods here. Everything else reads an engine
through `view` and `stats`.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from ripplewalk.engine.events import ADD, ERASE, Events
from ripplewalk.engine.graph.compact_ids import CompactIdTable
from ripplewalk.engine.graph.graph import CHANGED, CREATED, EDGE, MISSING, OVERFLOWED, GraphDelta
from ripplewalk.engine.graph.ids import RowAssignment
from ripplewalk.engine.graph.relations import Relations, merge_relations
from ripplewalk.engine.models.base import TrainingState
from ripplewalk.engine.ranker.activity import LINK, build_links
from ripplewalk.engine.ranker.query import NO_ROWS, get_unit_vectors
from ripplewalk.engine.ranker.ranker import Ranker
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.training.initial_backlog import Phase
from ripplewalk.engine.training.queue import WORK
from ripplewalk.engine.training.refresh_policy import compute_required_work
from ripplewalk.engine.vectors.dirty_rows import DirtyRows
from ripplewalk.engine.vectors.live import LiveView

IDLE_THRESHOLD_SECONDS = 0.05  # minimum pause in training after which the engine counts as idle
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Changes:
    """An entry of the store's log. Edges and ids are final values, so replay is idempotent."""

    edges: np.ndarray = field(default_factory=lambda: np.empty(0, EDGE))
    vertices: list[RowAssignment] = field(default_factory=list)
    work: np.ndarray = field(default_factory=lambda: np.empty(0, WORK))
    links: np.ndarray = field(default_factory=lambda: np.empty(0, LINK))  # for the ranker

    @classmethod
    def concatenate(cls, chunks: list[Changes]) -> Changes:
        return cls(
            np.concatenate([chunk.edges for chunk in chunks]),
            [vertex for chunk in chunks for vertex in chunk.vertices],
            np.concatenate([chunk.work for chunk in chunks]),
            np.concatenate([chunk.links for chunk in chunks]),
        )


@dataclass(frozen=True)
class ApplyResult:
    """The result of `apply_events`."""

    events: Events
    changes: Changes
    src: np.ndarray  # each event's rows, or -1
    dst: np.ndarray
    is_created: np.ndarray  # for each event, whether it created its edge
    overflowed: np.ndarray  # the indices of events rejected because a sum would exceed MAX_WEIGHT
    missing_count: int  # the number of removals and erasures whose target did not exist
    sequence_number: (
        int  # the events are trained once `trained_sequence_number` has reached this value
    )


class EngineStats(NamedTuple):
    vertex_count: int
    edge_count: int
    total_weight: float
    walk_count: int
    loss: dict[str, float]
    free_row_count: int
    pending_bytes: int  # memory that the next round will allocate for newly added rows


class AnyGraph(Protocol):
    """The interface common to `Graph` and the sharded graph."""

    directed: bool
    present: np.ndarray
    relations: Relations

    @property
    def edge_count(self) -> int: ...

    def get_degrees(self, rows: np.ndarray, /) -> np.ndarray: ...

    def get_weights(self, src: np.ndarray, dst: np.ndarray, /) -> np.ndarray: ...

    def get_edges_in_range(self, start: int, stop: int, /) -> np.ndarray: ...


class BaseEngine(ABC):
    graph: AnyGraph
    view: LiveView
    row_bytes: int  # the vector table's bytes per vertex, or per replica
    # Whether a failure can discard the training since the last checkpoint while this process runs.
    can_lose_training = False

    def __init__(self, settings: EngineSettings, dirty: DirtyRows) -> None:
        self.settings, self.dirty = settings, dirty
        self.ids = CompactIdTable(len(dirty.row_versions))
        self.ranker = Ranker(settings, len(dirty.row_versions))
        self._retired: list[int] = []  # erased rows that a snapshot may still be copying
        self._pins: set[object] = set()
        self._last_round_time = -math.inf

    @property
    @abstractmethod
    def pending_count(self) -> int:
        """The number of vertices with pending training."""

    @property
    @abstractmethod
    def phase(self) -> Phase: ...

    @property
    @abstractmethod
    def sequence_number(self) -> int:
        """The sequence number of the latest `enqueue_work` call."""

    @property
    @abstractmethod
    def trained_sequence_number(self) -> int:
        """All work up to this sequence number has been trained."""

    @property
    @abstractmethod
    def stats(self) -> EngineStats: ...

    @property
    def is_new(self) -> bool:
        """Whether the embedding space is uninitialised, so that no vector is usable yet."""
        return self.phase == Phase.NEW

    @property
    def is_learning(self) -> bool:
        """Whether training is pending or ran recently. A stream's queue is often briefly empty."""
        return (
            self.pending_count > 0
            or time.monotonic() < self._last_round_time + IDLE_THRESHOLD_SECONDS
        )

    def apply_events(self, events: Events, clock: np.ndarray | None = None) -> ApplyResult:
        """Apply `events`. `clock` is each event's expiry clock, from `EventClock.observe_batch`."""
        clock = np.full(len(events), -np.inf) if clock is None else clock
        with self.view.lock:
            # src and dst are interleaved, so a vertex's row does not depend on batch boundaries.
            vertex_ids = [""] * (2 * len(events))
            vertex_ids[::2], vertex_ids[1::2] = events.src, events.dst
            rows, vertices = self._intern_ids(vertex_ids, np.repeat(events.op == ADD, 2))
            src, dst = rows[::2], rows[1::2]
            relations = self.graph.relations.assign_relation_numbers(events)
            columns = src, dst, events.weight, events.time, events.op, relations, clock
            delta = self.update_graph(get_new_rows(vertices), columns)
            results = delta.results
            erased = np.unique(src[(events.op == ERASE) & (results == CHANGED)])
            changes = self._process_delta(delta, vertices, erased)
        added = (events.op == ADD) & (results <= CREATED)
        changes = self._train_ranker(changes, delta, src[added], dst[added])
        self.ranker.observe_order(changes.links, events.time)
        overflowed, missing = np.flatnonzero(results == OVERFLOWED), int((results == MISSING).sum())
        created = results == CREATED
        return ApplyResult(
            events, changes, src, dst, created, overflowed, missing, self.sequence_number
        )

    def expire_edges(self, now: float) -> Changes | None:
        """Remove a batch of the edges that have expired at event time `now`, and any vertex left
        with no edges. Return None once no expired edge remains."""
        with self.view.lock:
            if not self.settings.graph.expire_after or not (
                delta := self.remove_expired_edges(now)
            ):
                return None
            if not len(delta.edges):
                return Changes()
            changes = self._process_delta(delta, [], NO_ROWS)
        return self._train_ranker(changes, delta, NO_ROWS, NO_ROWS)

    def train_next_round(self) -> bool:
        """Train one short round. Return False if no work was pending."""
        if not self.pending_count:
            return False
        self.ranker.end_backlog(
            self._iter_edges, self.graph.edge_count, self.ids.row_count, self.is_linked
        )
        self.train_round()
        self.dirty.advance_version()
        self._last_round_time = time.monotonic()
        return True

    @contextmanager
    def pin_rows(self) -> Iterator[None]:
        """Defer freeing the rows of erased vertices, for a reader that holds a copy of the ids."""
        with self.view.lock:
            self._free_retired_rows()  # prevents consecutive snapshots from pinning rows forever
            self._pins.add(pin := object())
        try:
            yield
        finally:
            self._pins.remove(pin)  # unlocked, because an unavailable shard blocks the view lock

    def run_with_retry[Result](self, job: Callable[[], Result]) -> Result:
        """Run a job that reads `view`. If part of the engine is unavailable, recover and repeat."""
        return job()

    def get_error_messages(self) -> list[str]:
        """Return a message for each part of the engine that is unavailable. Thread-safe."""
        return []

    def recover_shards(self) -> None:  # noqa: B027
        """Reload any part of the engine that has restarted. Call periodically, even while idle."""

    def mark_changes_committed(self) -> None:  # noqa: B027
        """Record that every applied change is committed to the store's log."""

    def is_linked(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """Whether each pair of rows has an edge, in either direction."""
        linked = self.graph.get_weights(src, dst) > 0
        return linked | (self.graph.get_weights(dst, src) > 0) if self.graph.directed else linked

    def get_unit_vectors(self, rows: np.ndarray) -> np.ndarray:
        return get_unit_vectors(self.view, rows)

    def restore_ids(self, last_generation: int) -> np.ndarray:
        """Return a mask of the rows in use. Call after the stored ids are assigned."""
        self.ids.last_generation = last_generation
        present = self.graph.present[: self.ids.row_count] = (
            self.ids.generations[: self.ids.row_count] > 0
        )
        self.ids.free_rows = np.flatnonzero(~present)[::-1].tolist()
        return present

    @abstractmethod
    def update_graph(self, added_rows: np.ndarray, columns: tuple[np.ndarray, ...]) -> GraphDelta:
        """Initialise the vectors of `added_rows`, and pass `columns` to `Graph.apply_events`."""

    @abstractmethod
    def remove_expired_edges(self, now: float) -> GraphDelta | None:
        """Remove a batch of expired edges. Return None if none remain."""

    def reset_recreated_rows(self, recreated_rows: np.ndarray) -> None:  # noqa: B027
        """Reset `recreated_rows`, whose vertices were erased and re-added in the same batch."""

    @abstractmethod
    def clear_rows(self, rows: list[int]) -> None:
        """Zero `rows` before they are freed."""

    @abstractmethod
    def enqueue_work(self, work: np.ndarray) -> np.ndarray:
        """Enqueue the items in `work` for training. Return those that a restart must re-enqueue."""

    @abstractmethod
    def get_pending_work_total(self) -> float:
        """Return the total pending work, in full refreshes."""

    @abstractmethod
    def train_round(self) -> None: ...

    @abstractmethod
    def get_training_state(self) -> TrainingState:
        """Copy the state that is stored as whole arrays rather than row by row."""

    @abstractmethod
    def close(self) -> None: ...

    def _intern_ids(
        self, vertex_ids: list[str], create_mask: np.ndarray
    ) -> tuple[np.ndarray, list[RowAssignment]]:
        return self.ids.intern_ids(vertex_ids, create_mask)

    def _train_ranker(
        self, changes: Changes, delta: GraphDelta, src: np.ndarray, dst: np.ndarray
    ) -> Changes:
        """Train the ranker. `src` and `dst` are the endpoints of the successful ADD events."""
        links = build_links(delta.edges, delta.old_weights, delta.new_weights, src, dst)
        get_vectors = None if self.is_new else self.get_unit_vectors
        self.ranker.learn_links(links, self.ids.row_count, self.is_linked, get_vectors)
        return replace(changes, links=links)

    def _iter_edges(self) -> Iterator[np.ndarray]:
        for start in range(0, self.ids.row_count, _CHUNK_ROWS):
            yield merge_relations(self.graph.get_edges_in_range(start, start + _CHUNK_ROWS))

    def _process_delta(
        self, delta: GraphDelta, vertices: list[RowAssignment], erased: np.ndarray
    ) -> Changes:
        """Update the ids, the vectors and the training queue after a graph change."""
        if len(endpoints := delta.get_removed_endpoints()):
            isolated = endpoints[self.graph.get_degrees(endpoints) == 0]
            # An isolated vertex is not trained, but the index and change feed must see the change.
            self.dirty.mark_rows_dirty(isolated)
            if self.settings.graph.expire_after:  # an edgeless vertex has no timestamp to expire
                edgeless = isolated[~self.is_linked(isolated, isolated)]
                self.graph.present[edgeless] = False
                erased = np.union1d(erased, edgeless)
        if len(erased):
            retired = self._retire_rows(erased)
            self.reset_recreated_rows(get_new_rows(retired))
            vertices = vertices + retired
        self._free_retired_rows()
        untrained_count = self.pending_count + len(vertices)
        work = self.enqueue_work(compute_required_work(delta, len(self.ids), untrained_count))
        self.dirty.advance_version()
        return Changes(delta.edges, vertices, work)

    def _retire_rows(self, erased: np.ndarray) -> list[RowAssignment]:
        """Remove erased vertices' ids. A re-added id keeps its row, with a new generation."""
        is_recreated = self.graph.present[erased]
        self._retired += erased[~is_recreated].tolist()
        self.dirty.mark_rows_dirty(erased)
        vertex_ids = self.ids.vertex_ids[erased]
        vertex_ids[~is_recreated] = None
        return self.ids.assign_new_generations(erased.tolist(), vertex_ids.tolist())

    def _free_retired_rows(self) -> None:
        if self._retired and not self._pins:
            self.clear_rows(self._retired)
            self.ids.free_rows += self._retired
            self._retired = []


def get_new_rows(vertices: list[RowAssignment]) -> np.ndarray:
    return np.array([row for row, generation, _ in vertices if generation], np.int64)
