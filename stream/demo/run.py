"""The demo: a feeder, an embedded broker and the daemon, in one process."""

import socket
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ripplewalk.engine.events import Batch, Events
from ripplewalk.engine.snapshot.settings import SnapshotSettings
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.changefeed.settings import ChangesSettings
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.daemon.daemon import Daemon, open_daemon
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.files.edges import read_edges
from ripplewalk.stream.kafka.embedded import EmbeddedBroker
from ripplewalk.stream.kafka.producer.feeder import EventProducer
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.stored import create_stored_space
from ripplewalk.stream.support.reject_log import RejectLog
from ripplewalk.stream.support.signals import StopSignal
from ripplewalk.stream.support.terminal import escape_control_characters, show_progress
from ripplewalk.stream.surprises.settings import SurprisesSettings

_COMMUNITIES = ("amber", "birch", "coral", "dune", "elm", "fern")
_VERTEX_COUNT, _EDGE_COUNT, _DEFAULT_RATE = 1500, 15_000, 1000
_MAX_UNREAD_BYTES = 2 << 20  # the embedded broker retains only 5 MiB for each partition
_PRINTED_METRICS = (
    "events_total",
    "graph_vertices",
    "graph_edges",
    "consumer_lag",
    "pending_vertices",
    "walks_total",
    "loss",
    "link_auc",
)


def run_demo(
    user_settings: Settings,
    state: Path | None,
    file: str | None,
    columns: str | None,
    rate: int | None,
    stay: bool,
) -> int:
    """Run the demo, and return the number of rejected input lines."""
    batches: Iterable[Batch]
    if file:
        batches = read_edges(file, user_settings.input, user_settings.graph, columns)
        batches = chain(list(islice(batches, 1)), batches)  # fail early if the file is invalid
    else:
        batches, rate = [_generate_batch(user_settings.seed)], rate or _DEFAULT_RATE
    stop_signal = StopSignal()
    with EmbeddedBroker() as broker:
        settings = _build_isolated_settings(user_settings, broker, state)
        broker.create_topic(settings.kafka.topics[0])
        with open_daemon(settings, is_stop_requested=stop_signal.__bool__) as daemon:
            url = daemon.url
            description = (
                escape_control_characters(file)
                if file
                else f"{len(_COMMUNITIES)} planted communities"
            )
            print(f"Streaming {description} through Kafka. Watch at {url}/", flush=True)
            rejected_count = _stream_batches(batches, settings, daemon, rate)
            if not stop_signal:
                _print_metrics(daemon)
                _print_neighbours(daemon, generated=not file)
                _print_snapshot(daemon)
                print(f"\nThe state is in {settings.state}: pass it to any command as --state.")
            if stay and not stop_signal:
                print(f"The page stays up at {url}/ until you press Ctrl-C.", flush=True)
                daemon.pipeline.run_until(lambda: False)
    return rejected_count


def _generate_batch(seed: int) -> Batch:
    graph = generate_block_model(_VERTEX_COUNT, _EDGE_COUNT, len(_COMMUNITIES), seed=seed)
    vertex_ids = [f"{_COMMUNITIES[label]}-{vertex}" for vertex, label in enumerate(graph.labels)]
    events = Events.from_columns(
        [vertex_ids[vertex] for vertex in graph.src], [vertex_ids[vertex] for vertex in graph.dst]
    )
    return Batch("demo", events, None)


def _build_isolated_settings(
    user_settings: Settings, broker: EmbeddedBroker, state: Path | None
) -> Settings:
    """Keep the user's training settings, but not a production daemon's paths, topics or port."""
    directory = Path(tempfile.mkdtemp(prefix="ripplewalk-demo-"))
    http = user_settings.http
    if "port" not in http.model_fields_set and not _is_port_free(http.port):
        http = http.model_copy(update={"port": 0})
    overrides = {
        "state": state or directory / "state",
        "snapshots": SnapshotSettings(
            folder=directory / "snapshots", format=user_settings.snapshots.format
        ),
        "kafka": broker.make_settings(allow_compacted=True),  # the broker lacks DescribeConfigs
        "input": InputSettings(),  # the user's mapping is applied when the file is read
        "changes": ChangesSettings(),
        "surprises": SurprisesSettings(),
        "http": http,
    }
    return user_settings.model_copy(update=overrides)


def _is_port_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _stream_batches(
    batches: Iterable[Batch], settings: Settings, daemon: Daemon, rate: int | None
) -> int:
    """Run the pipeline until a feeder thread has sent all `batches` and they are trained."""
    stop_event = threading.Event()
    total = len(batches[0].events) if isinstance(batches, list) else None
    with ThreadPoolExecutor(1, "feeder") as pool, show_progress("streaming", "edges") as report:
        feeder_future = pool.submit(_feed_batches, batches, settings, daemon, rate, stop_event)

        def is_finished() -> bool:
            daemon.check_health(fail_if_blocked=True)
            report(daemon.progress.applied_and_pending_counts[0], total)
            return feeder_future.done() and bool(feeder_future.exception() or daemon.is_idle())

        try:
            daemon.pipeline.run_until(is_finished)
        finally:
            stop_event.set()
        return feeder_future.result()


def _feed_batches(
    batches: Iterable[Batch],
    settings: Settings,
    daemon: Daemon,
    rate: int | None,
    stop_event: threading.Event,
) -> int:
    edges_per_record = min(max(1, rate // 50), 500) if rate else 500
    rejects, counters, unread_bytes = RejectLog("line"), daemon.pipeline.store.counters, 0
    encoder = Encoder(settings.input, settings.kafka.topics[0])
    with EventProducer(
        settings.kafka, encoder, settings.graph.directed, edges_per_record, rate
    ) as feeder:

        def wait_until_read() -> None:
            feeder.flush()
            while counters.applied + counters.rejected + counters.ignored < feeder.delivered_count:
                if stop_event.wait(0.01):
                    return

        for batch in batches:
            rejects.log_rejects(batch)
            if stop_event.is_set():
                break
            for start in range(0, len(batch.events), edges_per_record):
                events = batch.events[start : start + edges_per_record]
                feeder.send_events(events)
                unread_bytes += 100 * len(events) + len("".join(events.src + events.dst).encode())
                if unread_bytes >= _MAX_UNREAD_BYTES:
                    wait_until_read()
                    unread_bytes = 0
                if stop_event.is_set():
                    return rejects.count
        wait_until_read()
    return rejects.count


def _print_metrics(daemon: Daemon) -> None:
    print("\nFrom /metrics:")
    samples = [sample for metric in daemon.create_metrics().collect() for sample in metric.samples]
    for name, labels, value, *_ in samples:
        if name.removeprefix("ripplewalk_") in _PRINTED_METRICS:
            label = "".join(f'{{{key}="{text}"}}' for key, text in labels.items())
            print(f"  {name}{label} {value:.{0 if value.is_integer() else 3}f}")
    if trained := sum(daemon.progress.freshness.bucket_counts):
        mean = 1000 * daemon.progress.freshness.latency_sum / trained
        print(f"  On average, an edge was trained {mean:,.1f} ms after it was read.")


def _print_neighbours(daemon: Daemon, generated: bool) -> None:
    store, view = daemon.pipeline.store, daemon.pipeline.engine.view
    store.flush()
    vertex_ids, trained_at = view.ids.vertex_ids, view.trained_at
    rows = np.flatnonzero(trained_at[: len(vertex_ids)])
    print("\nNearest vertices" + (" (each id starts with its community):" if generated else ":"))
    with StateReader.open_state(store.directory) as reader:
        service = QueryService(create_stored_space(reader))
        for vertex in filter(None, (vertex_ids[row] for row in rows[:: len(rows) // 4 + 1])):
            matches = service.find_similar(vertex, k=5).similar
            nearest = ", ".join(f"{match.id} {match.score:.2f}" for match in matches)
            print(escape_control_characters(f"  {vertex}: {nearest}"))


def _print_snapshot(daemon: Daemon) -> None:
    future = daemon.request_snapshot()
    while not future.done():
        daemon.pipeline.run_iteration()
    directory = Path(str(future.result()))  # the demo's snapshot directory is local, never a URL
    print(f"\nA snapshot, in {directory}:")
    for file in sorted(directory.iterdir()):
        print(f"  {file.name:<16}{file.stat().st_size:>12,} bytes")
