"""Assembles the daemon: the pipeline on Kafka, the HTTP server, metrics and the change feed."""

import gc
import json
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ripplewalk.engine.cluster.transport import ShardUnavailableError
from ripplewalk.engine.errors import RipplewalkError, ShutdownError
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.writer import MANIFEST
from ripplewalk.stream.changefeed.writer import ChangeFeedWriter
from ripplewalk.stream.cluster.search import select_nearest_search
from ripplewalk.stream.cluster.shard import RayConnector
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.metrics import DaemonMetrics
from ripplewalk.stream.daemon.progress import Progress
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.jobs.opening import open_configured_pipeline
from ripplewalk.stream.jobs.replay import STOPPED_EARLY_MESSAGE, Replay
from ripplewalk.stream.kafka.consumer.source import KafkaSource
from ripplewalk.stream.kafka.options import resolve_options
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from ripplewalk.stream.support.cutoff import Cutoff
from ripplewalk.stream.support.gil import SWITCH_INTERVAL_SECONDS
from ripplewalk.stream.support.kernels import load_kernels
from ripplewalk.stream.support.reject_log import RejectLog
from ripplewalk.stream.support.signals import StopSignal
from ripplewalk.stream.surprises.reporter import SurpriseReporter
from ripplewalk.stream.web.backend import Backend, create_registry
from ripplewalk.stream.web.server import WebServer

log = logging.getLogger(__name__)

_IDLE_DRAIN_SECONDS, _LAST_DRAIN_SECONDS = 0.25, 5  # timeouts for draining the change feed
_SNAPSHOT_POLL_SECONDS = 0.25


@dataclass
class Daemon:
    """The components of a running daemon."""

    url: str
    pipeline: Pipeline
    source: KafkaSource
    surprises: SurpriseReporter
    progress: Progress
    feed: ChangeFeedWriter | None

    def check_health(self, fail_if_blocked: bool = False) -> None:
        """Raise the change feed's error. With `fail_if_blocked`, also raise instead of waiting on
        a problem that only an operator can fix."""
        pipeline = self.pipeline
        is_waiting = pipeline.admission.refused_batch or pipeline.has_timed_out
        cause = self._get_memory_error() or "; ".join(self.source.paused_topics)
        if fail_if_blocked and cause and is_waiting and not pipeline.is_busy:
            raise ShutdownError(cause)
        if self.feed:
            self.feed.raise_if_failed()

    def is_idle(self) -> bool:
        """Return whether every event is read, trained and published."""
        return self.pipeline.is_idle() and (
            not self.feed or self.feed.drain_changes(_IDLE_DRAIN_SECONDS)
        )

    def get_health_errors(self) -> list[str]:
        problems = [*self.pipeline.engine.get_error_messages(), self._get_memory_error()]
        problems += [*self.source.error_messages, *(self.feed.problems if self.feed else [])]
        return list(filter(None, problems))

    def create_metrics(self) -> DaemonMetrics:
        return DaemonMetrics(self.pipeline, self.source, self.progress, self.get_health_errors)

    def request_snapshot(self) -> Future[Path | S3Path]:
        """Request a snapshot and return a future for its path. Thread-safe."""
        assert self.pipeline.schedule
        snapshot = self.pipeline.schedule.request_snapshot()
        self.source.interrupt_read()
        return snapshot

    def _get_memory_error(self) -> str | None:
        return self.pipeline.memory_limiter.error_message if self.pipeline.memory_limiter else None


def run_daemon(settings: Settings, until_idle: bool, cutoff: Cutoff | None) -> None:
    stop_signal, thread_failures = StopSignal(), _install_thread_failure_hook()
    exits_when_idle = until_idle or cutoff is not None
    with open_daemon(settings, cutoff, stop_signal.__bool__) as daemon:
        replay = Replay(daemon.pipeline, cutoff) if cutoff else None

        def is_finished() -> bool:
            daemon.check_health(fail_if_blocked=exits_when_idle)
            if thread_failures:
                raise ShutdownError(thread_failures[0])
            is_idle = exits_when_idle and daemon.is_idle()
            return is_idle and not (replay and replay.finish_interval(daemon.source.next_time))

        daemon.pipeline.run_until(is_finished)
        if replay and stop_signal:
            raise ShutdownError(STOPPED_EARLY_MESSAGE)


def _install_thread_failure_hook() -> list[str]:
    """Return a list that receives a message for each uncaught exception in a thread."""
    failures: list[str] = []

    def record_failure(hook_arguments: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(hook_arguments)
        thread_name = hook_arguments.thread and hook_arguments.thread.name
        failures.append(f"the thread {thread_name} died: {hook_arguments.exc_value!r}")

    threading.excepthook = record_failure
    return failures


@contextmanager
def open_daemon(
    settings: Settings,
    cutoff: Cutoff | None = None,
    is_stop_requested: Callable[[], bool] = lambda: False,
) -> Iterator[Daemon]:
    resolve_options(settings.kafka)  # validate the Kafka options before opening the state
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    registry, http_state = create_registry(), _HttpState(RayConnector(settings.memory))
    backend = Backend(
        registry,
        http_state.get_problems,
        http_state.get_statistics,
        lambda: http_state.space,
        http_state.get_surprises,
        http_state.take_snapshot,
    )
    with ExitStack() as resources:
        # Start the HTTP server first, so that it serves health checks while a large state loads.
        web = resources.enter_context(WebServer(settings.http, backend))
        log.info("listening on %s", web.url)
        # Leave the consumer group only after the last write, so that two writers never overlap.
        kafka_resources = resources.enter_context(ExitStack())
        pipeline = resources.enter_context(open_configured_pipeline(settings, http_state.shards))
        engine, store, space_id = pipeline.engine, pipeline.store, pipeline.store.origin.space_id
        load_kernels(engine.settings, train=engine.settings.cluster.shards == 1)
        create_decoder = partial(Decoder, settings.input, settings.graph.ignore_ids)
        is_seeded = store.counters.applied > 0
        kafka_settings = settings.kafka
        if engine.settings.graph.repeats == "replace":  # only a pair's last record counts
            kafka_settings = kafka_settings.model_copy(update={"allow_compacted": True})
        source = KafkaSource(
            kafka_settings, create_decoder, store.positions, is_seeded, cutoff=cutoff
        )
        kafka_resources.enter_context(source)
        view = engine.view
        surprises = SurpriseReporter(settings.surprises, settings.kafka, view, space_id)
        progress, feed = Progress(pipeline), None
        observers = [RejectLog("offset"), resources.enter_context(closing(surprises)), progress]
        pipeline.connect_source(source, observers, is_stop_requested)
        kafka_resources.callback(pipeline.acknowledge_positions)
        if settings.changes.topic:
            feed = ChangeFeedWriter(
                settings.changes,
                settings.kafka,
                engine,
                space_id,
                registry,
                epoch=lambda: source.epoch,
                # Under constant load the lag may never reach zero, so also check the end offsets.
                caught_up=lambda: (
                    pipeline.is_caught_up or source.has_reached_election_offsets(store.positions)
                ),
            )
            resources.callback(feed.close)
        daemon = Daemon(web.url, pipeline, source, surprises, progress, feed)
        registry.register(daemon.create_metrics())
        gc.freeze()  # otherwise each full collection traverses every module and id
        nearest = select_nearest_search(engine)
        space = EmbeddingSpace(space_id, view, view, engine.ranker.view, nearest)
        http_state.space, http_state.daemon = space, daemon
        try:
            yield daemon
        finally:
            http_state.is_stopping = True
        if feed:
            feed.drain_changes(_LAST_DRAIN_SECONDS)


@dataclass
class _HttpState:
    """The daemon's state as the HTTP threads read it, also during start-up and shutdown."""

    shards: RayConnector
    daemon: Daemon | None = None
    space: EmbeddingSpace | None = None
    is_stopping: bool = False

    def get_problems(self) -> list[str]:
        if self.is_stopping:
            return ["stopping"]
        if self.daemon:
            return self.daemon.get_health_errors()
        return ["loading the state and the kernels", *self.shards.get_error_messages()]

    def get_statistics(self) -> ServerStatistics:
        if not (daemon := self.daemon):
            return ServerStatistics()
        progress, stats = daemon.progress, daemon.pipeline.engine.stats
        events, pending = progress.applied_and_pending_counts
        return ServerStatistics(
            role="standby" if daemon.source.is_standby else "writer",
            vertices=stats.vertex_count,
            edges=stats.edge_count,
            events=events,
            rejected=daemon.pipeline.store.counters.rejected,
            walks=stats.walk_count,
            lag=progress.lag,
            pending_vertices=pending,
            freshness_seconds=progress.freshness.recent_latency_seconds,
            link_auc=progress.link_auc.get_auc_by_model(),
            recommend_recall=progress.recall.get_recall_by_method(),
        )

    def get_surprises(self, max_count: int) -> list[dict[str, Any]]:
        return self.daemon.surprises.get_top_surprises(max_count) if self.daemon else []

    def take_snapshot(self) -> dict[str, Any]:
        if not self.daemon or self.is_stopping:
            raise RipplewalkError(
                f"no snapshot can be taken now: the daemon is {self.get_problems()[0]}"
            )
        snapshot = self.daemon.request_snapshot()
        while not wait([snapshot], _SNAPSHOT_POLL_SECONDS).done:
            if (
                shard_errors := self.shards.get_error_messages()
            ):  # the pipeline may be blocked on an unavailable shard
                raise ShardUnavailableError("; ".join(shard_errors))
        path = snapshot.result()
        return {"path": str(path), "manifest": json.loads((path / MANIFEST).read_bytes())}
