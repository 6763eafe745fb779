"""Kafka ingestion throughput against a plain kafka-python loop, latency, and idle CPU usage.

    python -m benchmarks.consuming [--edges N] [--brokers HOST:PORT]

With --brokers it leaves topics named ripplewalk-benchmark-* on that cluster.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from kafka import TopicPartition

from ripplewalk.engine.events import Batch, Events
from ripplewalk.engine.pipeline.opening import open_pipeline
from ripplewalk.engine.pipeline.pipeline import COMMIT_SECONDS
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.encoder import Encoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.kafka.clients import ensure_topic, make_consumer, make_producer
from ripplewalk.stream.kafka.consumer.source import KafkaSource
from ripplewalk.stream.kafka.embedded import EmbeddedBroker
from ripplewalk.stream.kafka.producer.feeder import EventProducer
from ripplewalk.stream.kafka.settings import KafkaSettings

EDGES_PER_PARTITION = 50_000  # stays below the embedded broker's 5 MiB partition retention limit
EDGES_PER_RECORD = 1000

# Creates a topic with the given partition count, and returns the settings that consume it.
TopicFactory = Callable[[int], KafkaSettings]


@contextmanager
def open_topic_factory(brokers: str | None) -> Iterator[TopicFactory]:
    with ExitStack() as stack:
        embedded = None if brokers else stack.enter_context(EmbeddedBroker())

        def create_topic(partitions: int) -> KafkaSettings:
            name = f"ripplewalk-benchmark-{uuid.uuid4().hex[:8]}"
            if embedded:
                embedded.create_topic(name, partitions)
                addresses, options = embedded.brokers, {"api_version": [2, 3]}
            else:
                addresses, options = str(brokers).split(","), {}
            kafka = KafkaSettings(brokers=addresses, topics=[name], group=name, options=options)
            ensure_topic(kafka, name, partitions)
            return kafka

        yield create_topic


def open_source(kafka: KafkaSettings) -> KafkaSource:
    return KafkaSource(kafka, lambda _: Decoder(InputSettings()), {})


class ThroughputMeter:
    """Measures throughput from the first batch of records, to exclude the connection time."""

    def __init__(self) -> None:
        self.count = 0
        self._start = (0, 0.0, 0.0)

    def add_records(self, count: int) -> None:
        if count and not self.count:
            self._start = (count, time.perf_counter(), time.process_time())
        self.count += count

    def get_rates(self) -> np.ndarray:
        """Return edges per second of wall time and of CPU time."""
        initial_count, wall, cpu = self._start
        elapsed = np.array([time.perf_counter() - wall, time.process_time() - cpu])
        return (self.count - initial_count) / elapsed


def fill_topic(kafka: KafkaSettings, events: Events, edges_per_record: int) -> None:
    with EventProducer(
        kafka, Encoder(InputSettings()), directed=False, pack=edges_per_record
    ) as feeder:
        feeder.send_events(events)
        feeder.flush()


def measure_plain_consumer(kafka: KafkaSettings, edge_count: int) -> np.ndarray:
    """Measure a loop that only counts records, with the same poll size as ripplewalk."""
    meter, topic = ThroughputMeter(), kafka.topics[0]
    consumer_options = {"max_poll_records": sys.maxsize, "fetch_max_bytes": 2 << 20}
    with closing(make_consumer(kafka, None, **consumer_options)) as consumer:
        consumer.assign([TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic)])
        consumer.seek_to_beginning()
        while meter.count < edge_count:
            meter.add_records(sum(map(len, consumer.poll(1000).values())))
        return meter.get_rates()


def measure_ingestion(kafka: KafkaSettings, edge_count: int) -> np.ndarray:
    """Measure ingestion as the daemon performs it for a backlog, with training deferred."""
    meter = ThroughputMeter()
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(
            open_pipeline(Path(directory, "state"), EngineSettings(threads=1), 4 << 30)
        ) as pipeline,
    ):
        pipeline.apply_batch(Batch("warm-up", Events.from_columns(["a"], ["b"]), None))
        with open_source(kafka) as source:
            next_commit_time = 0.0
            while meter.count < edge_count:
                if batch := source.read_batch(1):
                    meter.add_records(len(batch.events))
                    pipeline.apply_batch(batch)
                if time.monotonic() >= next_commit_time or meter.count >= edge_count:
                    pipeline.store.commit_changes()
                    next_commit_time = time.monotonic() + COMMIT_SECONDS
            return meter.get_rates()


def measure_throughput(create_topic: TopicFactory, edge_count: int) -> None:
    events = generate_block_model(edge_count // 10, edge_count).to_events()
    single, batched = (create_topic(-(-edge_count // EDGES_PER_PARTITION)) for _ in range(2))
    fill_topic(single, events, 1)
    fill_topic(batched, events, EDGES_PER_RECORD)
    baseline_rates, ingestion_rates = (
        measure_plain_consumer(single, edge_count),
        measure_ingestion(single, edge_count),
    )
    print(f"{'edges a second':35}{'by the clock':>14}{'by CPU time':>14}")
    for name, (wall, cpu), format_spec in (
        ("bare loop, one edge a record", baseline_rates, ",.0f"),
        ("into graph and store, one a record", ingestion_rates, ",.0f"),
        ("  as a fraction of the bare loop", ingestion_rates / baseline_rates, ".0%"),
        (
            f"into graph and store, {EDGES_PER_RECORD} a record",
            measure_ingestion(batched, edge_count),
            ",.0f",
        ),
    ):
        print(f"{name:37}{wall:>12{format_spec}}{cpu:>14{format_spec}}")


def measure_latency(kafka: KafkaSettings, sample_count: int, embedded: bool) -> None:
    if embedded:  # new records do not complete this broker's pending fetch, so poll frequently
        kafka = kafka.model_copy(update={"options": kafka.options | {"fetch_max_wait_ms": 1}})
    latencies = []
    with open_source(kafka) as source, closing(make_producer(kafka)) as producer:
        for pause in np.random.default_rng(0).uniform(0.005, 0.02, sample_count + 1):
            time.sleep(pause)
            start = time.perf_counter()
            producer.send(kafka.topics[0], b'{"src":"a","dst":"b"}')
            while not ((batch := source.read_batch(1)) and batch.events):
                pass
            latencies.append(1000 * (time.perf_counter() - start))
    median, p99 = np.percentile(latencies[1:], [50, 99])
    print(f"from send() to the daemon's loop: median {median:.1f} ms, p99 {p99:.1f} ms")


def measure_idle_cpu(kafka: KafkaSettings, seconds: float) -> None:
    fill_topic(kafka, generate_block_model(100, 500).to_events(), 1)
    settings = {"brokers": kafka.brokers, "topics": kafka.topics, "group": kafka.group}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "ripplewalk", "run", "--set", "http.port=0"]
        command += ["--set", f"kafka={settings | {'options': kafka.options}}"]
        daemon = psutil.Popen(command, cwd=directory, stderr=subprocess.PIPE, text=True)
        try:
            if not any("elected" in line for line in daemon.stderr):
                raise SystemExit("the daemon exited before it was elected")
            time.sleep(5)
            start_cpu = sum(daemon.cpu_times()[:2])
            time.sleep(seconds)
            cpu_fraction = (sum(daemon.cpu_times()[:2]) - start_cpu) / seconds
        finally:
            daemon.terminate()
            daemon.wait()
    print(f"idle daemon CPU usage: {cpu_fraction:.2%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=500_000)
    parser.add_argument("--samples", type=int, default=500, help="number of latency samples")
    parser.add_argument("--idle", type=float, default=20, help="idle measurement time, in seconds")
    parser.add_argument("--brokers", help="a real cluster, instead of the embedded broker")
    args = parser.parse_args()
    gc.set_threshold(50_000)  # use the CLI's GC threshold, also for the plain consumer loop
    with open_topic_factory(args.brokers) as create_topic:
        if args.edges:
            measure_throughput(create_topic, args.edges)
        if args.samples:
            measure_latency(create_topic(4), args.samples, embedded=not args.brokers)
        if args.idle:
            measure_idle_cpu(create_topic(4), args.idle)


if __name__ == "__main__":
    main()
