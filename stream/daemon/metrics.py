"""The daemon's Prometheus metrics. They are read at each scrape, at no cost to the pipeline."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ripplewalk.engine.cluster.client import ShardClient
from ripplewalk.engine.cluster.coordinator import ShardedEngine
from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError
from ripplewalk.engine.pipeline.pipeline import Pipeline
from ripplewalk.engine.store.rocks import get_disk_bytes
from ripplewalk.stream.cluster.shard import ShardProcess
from ripplewalk.stream.daemon.freshness import BUCKETS
from ripplewalk.stream.daemon.progress import Progress
from ripplewalk.stream.kafka.consumer.source import KafkaSource

# A scalar, or one sample per label value. A None sample is unknown and is omitted.
Samples = float | Mapping[str, float | None] | None


def _build_metric(
    name: str, description: str, samples: Samples, label: str | None = None
) -> Metric:
    metric_class = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = metric_class(f"ripplewalk_{name}", description, labels=[label] if label else [])
    for key, value in samples.items() if isinstance(samples, Mapping) else [("", samples)]:
        if value is not None:
            metric.add_metric([key] if label else [], float(value))
    return metric


def _collect_shard_metrics(client: ShardClient) -> Iterator[Metric]:
    statuses, unavailable = dict(enumerate(client.statuses)), client.transport.get_shard_errors()
    memories = {}
    for shard in client.shards:
        with suppress(ShardUnavailableError):
            [memories[shard]] = client.read_shards({shard: Request(ShardProcess.get_memory_usage)})

    def build_shard_metric[Item](
        name: str, description: str, source: dict[int, Item], get_value: Callable[[Item], float]
    ) -> Metric:
        samples = {str(shard): get_value(item) for shard, item in source.items()}
        return _build_metric(f"shard_{name}", description, samples, "shard")

    up = {str(shard): shard not in unavailable for shard in client.shards}
    yield _build_metric("shard_up", "1 while the shard is available.", up, "shard")
    yield build_shard_metric(
        "copies",
        "Vertex replicas in the shard.",
        statuses,
        lambda status: status.stats.vertex_count,
    )
    yield build_shard_metric(
        "edges", "Edges in the shard.", statuses, lambda status: status.stats.edge_count
    )
    yield build_shard_metric(
        "pending_copies",
        "Vertex replicas with pending training.",
        statuses,
        lambda status: status.pending_count,
    )
    yield build_shard_metric(
        "sent_bytes_total",
        "Vectors sent to other shards.",
        statuses,
        lambda status: status.sent_bytes,
    )
    yield build_shard_metric(
        "memory_bytes", "Resident memory.", memories, lambda memory: memory.used_bytes
    )
    yield build_shard_metric(
        "memory_limit_bytes", "The memory limit.", memories, lambda memory: memory.limit
    )
    yield build_shard_metric(
        "memory_headroom_bytes",
        "Memory left before reading stops.",
        memories,
        lambda memory: memory.headroom,
    )
    yield _build_metric(
        "shard_reloads_total", "The number of shard reloads.", client.load_count - 1
    )


class DaemonMetrics(Collector):
    def __init__(
        self,
        pipeline: Pipeline,
        source: KafkaSource,
        progress: Progress,
        problems: Callable[[], list],
    ) -> None:
        self._pipeline, self._source, self._progress = pipeline, source, progress
        self._get_problems = problems

    def collect(self) -> Iterator[Metric]:
        applied, pending = self._progress.applied_and_pending_counts
        yield from self._collect_graph_metrics(applied)
        yield from self._collect_training_metrics(pending)
        yield from self._collect_kafka_metrics()
        yield from self._collect_maintenance_metrics()
        if isinstance(engine := self._pipeline.engine, ShardedEngine):
            yield from _collect_shard_metrics(engine.client)

    def _collect_graph_metrics(self, applied: int) -> Iterator[Metric]:
        counters, stats = self._pipeline.store.counters, self._pipeline.engine.stats
        results = {"applied": applied, "rejected": counters.rejected, "ignored": counters.ignored}
        expired = {"edge": counters.expired_edges, "vertex": counters.expired_vertices}
        yield _build_metric(
            "events_total", "Events read since the state was created.", results, "result"
        )
        yield _build_metric(
            "missing_total", "Removals of absent edges or vertices.", counters.missing
        )
        yield _build_metric("outdated_total", "Events earlier than an erase.", counters.outdated)
        yield _build_metric(
            "expired_total", "Edges and vertices dropped by expiry.", expired, "kind"
        )
        yield _build_metric("graph_vertices", "Vertices in the graph.", stats.vertex_count)
        yield _build_metric("graph_edges", "Distinct edges in the graph.", stats.edge_count)

    def _collect_training_metrics(self, pending: int) -> Iterator[Metric]:
        stats, freshness = self._pipeline.engine.stats, self._progress.freshness
        yield _build_metric("pending_vertices", "Vertices with pending training.", pending)
        yield _build_metric("walks_total", "Random walks trained.", stats.walk_count)
        yield _build_metric("loss", "Recent mean training loss.", stats.loss, "model")
        yield _build_metric(
            "link_auc",
            "AUC of new edges against degree-matched non-edges, before training on them.",
            self._progress.link_auc.get_auc_by_model(),
            "model",
        )
        yield _build_metric(
            "recommend_recall",
            "The fraction of new edges whose target was in the top 20, before training.",
            self._progress.recall.get_recall_by_method(),
            "method",
        )
        yield _build_metric(
            "oldest_untrained_seconds",
            "How long the oldest untrained edge has waited.",
            freshness.oldest_pending_seconds,
        )
        bounds = [*(str(float(bound)) for bound in BUCKETS), "+Inf"]
        yield HistogramMetricFamily(
            "ripplewalk_freshness_seconds",
            "Latency from reading an edge until both of its endpoints are trained.",
            buckets=list(zip(bounds, accumulate(list(freshness.bucket_counts)), strict=True)),
            sum_value=freshness.latency_sum,
        )

    def _collect_kafka_metrics(self) -> Iterator[Metric]:
        source, lags = self._source, self._pipeline.admission.lags
        # If a partition's lag is unknown, the sum is only a lower bound, so omit a sum of 0.
        total_lag = sum(filter(None, lags.values())) or self._progress.lag
        yield _build_metric("consumer_lag", "Records not yet read, over all partitions.", total_lag)
        yield _build_metric("partition_lag", "Records not yet read.", lags, "partition")
        yield _build_metric("kafka_connected", "1 while the cluster responds.", source.is_connected)
        yield _build_metric(
            "paused_topics",
            "Topics paused by the reject circuit breaker.",
            len(source.paused_topics),
        )
        yield _build_metric("failed_commits_total", "Failed offset commits.", source.failed_commits)
        yield _build_metric("writer", "1 on the elected writer.", source.epoch is not None)
        yield _build_metric("standby", "1 while another daemon is the writer.", source.is_standby)

    def _collect_maintenance_metrics(self) -> Iterator[Metric]:
        pipeline = self._pipeline
        store, schedule, guard = pipeline.store, pipeline.schedule, pipeline.memory_limiter
        assert schedule and guard
        snapshots = {"written": schedule.written_count, "failed": schedule.failure_count}
        stalled_seconds = time.monotonic() - self._progress.last_iteration_at
        yield _build_metric("ready", "1 while /readyz passes.", not self._get_problems())
        yield _build_metric(
            "loop_stalled_seconds", "Time since the last pipeline iteration.", stalled_seconds
        )
        yield _build_metric("memory_limit_bytes", "The memory limit.", guard.limit)
        yield _build_metric(
            "memory_headroom_bytes", "Memory left before reading stops.", guard.headroom
        )
        yield _build_metric(
            "state_bytes", "The size of the state on disk.", get_disk_bytes(store.directory)
        )
        yield _build_metric(
            "last_sweep_timestamp_seconds",
            "When all trained vectors were last written to the state.",
            store.head.checkpoint.finished_at or None,
        )
        yield _build_metric("snapshots_total", "Snapshots since the start.", snapshots, "result")
        yield _build_metric(
            "last_snapshot_timestamp_seconds",
            "When the last snapshot was written.",
            schedule.last_written_at or None,
        )
