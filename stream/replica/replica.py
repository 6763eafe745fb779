"""A read replica: consumes the change feed, and serves one complete space at a time."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from math import nan

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.model_specs import COMBINED
from ripplewalk.engine.ranker.query import RankerView
from ripplewalk.engine.vectors.scoring import LinkScorer
from ripplewalk.stream.changefeed.messages import StatusRecord, VertexRecord, decode_vertex
from ripplewalk.stream.changefeed.reader import FeedReader, FeedRecord, TopicLostError
from ripplewalk.stream.kafka.retry import RetryingWorker
from ripplewalk.stream.kafka.settings import KafkaSettings
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.replica.view import ReplicaView
from ripplewalk.stream.web.backend import Backend, create_registry

log = logging.getLogger(__name__)

_POLL_TIMEOUT_SECONDS = 0.25
_MEMORY_FRACTION = 0.8  # the fraction of the memory limit that all loaded spaces may use
# Kafka deletes a tombstone after a day by default, so a longer outage forces a full reread.
_MAX_OUTAGE_SECONDS = 3600

# A view's key: the space_id and each model's width, because a model can be enabled within a space.
ViewKey = tuple[str, frozenset[tuple[str, int]]]


class Replica:
    """Serves the last complete space while a new one is loading or Kafka is unavailable.
    After the topic is deleted it still serves, but is not ready until a new topic is complete."""

    def __init__(self, kafka: KafkaSettings, topic: str, memory_limit: int) -> None:
        self._kafka, self._topic, self._max_bytes = (
            kafka,
            topic,
            int(_MEMORY_FRACTION * memory_limit),
        )
        self._views: dict[ViewKey, ReplicaView] = {}
        self._space: EmbeddingSpace | None = None
        self._served_view: ReplicaView | None = None
        self._topic_id: object = None  # the id of the topic that `_served_view` was read from
        self._is_topic_lost = False
        self._applied_count = 0
        self._lag: int | None = None
        self._worker = RetryingWorker("change feed", self._consume_feed)
        self.backend = Backend(
            self._create_registry(), self._get_problems, self._get_statistics, lambda: self._space
        )
        self.check, self.close = self._worker.raise_if_failed, self._worker.close
        self._worker.start_thread()

    def _get_problems(self) -> list[str]:
        if self._space and not self._is_topic_lost:
            return []
        if self._lag == 0:
            return [f"waiting for a writer to publish a complete space to topic {self._topic}"]
        return [self._worker.error_message or f"catching up with topic {self._topic}"]

    def _get_statistics(self) -> ServerStatistics:
        vertices = len(served.ids) if (served := self._served_view) else 0
        return ServerStatistics("replica", vertices, events=self._applied_count, lag=self._lag)

    def _create_registry(self) -> CollectorRegistry:
        registry = create_registry()
        self._records = Counter(
            "ripplewalk_replica_records", "Change feed records read.", ["result"], registry=registry
        )

        def register_gauge(name: str, description: str, read: Callable[[], float]) -> None:
            Gauge(f"ripplewalk_{name}", description, registry=registry).set_function(read)

        register_gauge(
            "replica_lag", "Records not yet read.", lambda: nan if self._lag is None else self._lag
        )
        register_gauge(
            "replica_vertices", "Vertices served.", lambda: self._get_statistics().vertices
        )
        register_gauge(
            "replica_connected",
            "1 while Kafka is reachable.",
            lambda: not self._worker.error_message,
        )
        return registry

    def _consume_feed(self) -> None:
        try:
            self._read_topic()
        except TopicLostError:
            self._is_topic_lost = True
            raise
        finally:
            self._lag = None

    def _read_topic(self) -> None:
        self._views = {}
        with closing(FeedReader(self._kafka, self._topic)) as reader:
            last_contact_at = time.time()
            while not self._worker.closing.is_set():
                foreign_count = reader.foreign_record_count
                self._apply_changes(reader.poll_records(_POLL_TIMEOUT_SECONDS))
                self._records.labels("invalid").inc(reader.foreign_record_count - foreign_count)
                self._worker.report_error(reader.outage_message)
                self._lag = None if self._worker.error_message else reader.lag
                if (now := time.time()) > last_contact_at + _MAX_OUTAGE_SECONDS:
                    return
                last_contact_at = last_contact_at if self._lag is None else now
                if reader.is_caught_up and (status := reader.complete_status):
                    self._serve_space(status)
                    self._topic_id, self._is_topic_lost = reader.topic_id, False
                # The topic was recreated between two connections.
                elif reader.topic_id != self._topic_id:
                    self._is_topic_lost = True

    def _apply_changes(self, changes: list[FeedRecord]) -> None:
        current = [change for change in changes if not change.is_superseded]
        self._records.labels("deposed").inc(len(changes) - len(current))
        erased: set[str] = set()
        latest: dict[ViewKey, dict[str, VertexRecord]] = defaultdict(dict)
        epochs: dict[ViewKey, int] = defaultdict(int)
        for change in current:
            if change.id and change.value is None:
                erased.add(change.id)
                for vertices in latest.values():
                    vertices.pop(change.id, None)
            elif change.id and (vertex := self._decode_vertex(change)):
                widths = {model: len(data) // 4 for model, data in vertex.vectors.items()}
                key = vertex.space_id, frozenset(widths.items())
                latest[key][change.id] = vertex
                epochs[key] = max(epochs[key], change.writer_id.epoch)
        # A tombstone applies to every space, including one that is being replaced.
        for view in self._get_loaded_views():
            view.erase_vertices(list(erased))
        for key, vertices in latest.items():
            if vertices:
                self._put_vertices(key, vertices, epochs[key])
        self._applied_count += len(current)
        self._records.labels("applied").inc(len(current))

    def _get_loaded_views(self) -> set[ReplicaView]:
        """Return every loaded view. After a reconnect, the served one is not in `_views`."""
        return set(filter(None, (self._served_view, *self._views.values())))

    def _put_vertices(self, key: ViewKey, vertices: dict[str, VertexRecord], epoch: int) -> None:
        view = self._get_or_create_view(key)
        view.epoch = max(view.epoch, epoch)
        required_bytes = view.estimate_memory_bytes(vertices)
        while (
            required_bytes
            + sum(other.estimate_memory_bytes({}) for other in self._get_loaded_views() - {view})
            > self._max_bytes
        ):
            self._evict_superseded_view()
            if key not in self._views:
                return
        view.put_vertices(vertices)

    def _evict_superseded_view(self) -> None:
        """Free a view that a newer one will replace. The served view is evicted last.

        A space that a later writer has superseded becomes complete again only after a full
        republish, so no evicted record is needed later.
        """
        newest = max(self._views.values(), key=lambda view: view.epoch)
        if not (superseded := self._get_loaded_views() - {newest}):
            raise UsageError(f"more than {len(newest.ids):,} vertices do not fit in memory.limit")
        evicted = min(superseded, key=lambda view: view is self._served_view)
        self._views = {key: other for key, other in self._views.items() if other is not evicted}
        if evicted is self._served_view:
            self._served_view = self._space = None
            log.warning("two spaces exceed memory.limit: not ready until the new space is loaded")

    def _decode_vertex(self, change: FeedRecord) -> VertexRecord | None:
        try:
            return decode_vertex(change.value or b"")
        except ValueError:
            self._records.labels("invalid").inc()
            return None

    def _get_or_create_view(self, key: ViewKey) -> ReplicaView:
        if key not in self._views:
            self._views[key] = ReplicaView(dict(key[1]), self._max_bytes)
        return self._views[key]

    def _serve_space(self, status: StatusRecord) -> None:
        feed_widths = frozenset(item for item in status.widths.items() if item[0] not in COMBINED)
        key = status.space_id, feed_widths
        view = self._get_or_create_view(key)
        self._views = {key: view}
        view.scorer = LinkScorer(status.directed, view.contexts, status.link_model)
        view.widths = status.widths
        ranker = RankerView(view.activity, np.frombuffer(status.ranker, "<f4"))
        # Update the ranker in place, because a new Space makes the server rebuild its indexes.
        if self._served_view is view and self._space and self._space.ranker:
            self._space.ranker.light = ranker.light
        else:
            self._served_view, self._space = (
                view,
                EmbeddingSpace(status.space_id, view, ranker=ranker),
            )
            log.info("serving space %s, with %d vertices", status.space_id, len(view.ids))
