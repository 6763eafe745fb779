"""An in-process KafkaSource, with an in-memory state."""

import json
from collections import Counter

from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.kafka.consumer.source import KafkaSource
from tests.support.processes import wait_until


def make_edges(start, stop, src="src"):
    """Return records of distinct edges. `src` is the name of the source vertex field."""
    return [{src: f"a{index}", "dst": f"b{index % 7}"} for index in range(start, stop)]


def count_pairs(start, stop):
    return Counter((edge["src"], edge["dst"]) for edge in make_edges(start, stop))


def read_stored_graph(directory):
    """Return the weight of each sorted vertex pair in the state at `directory`."""
    with StateReader.open_state(directory) as state:
        weights = Counter()
        for block in state.read_edges():
            for src, dst, weight in block[["src", "dst", "weight"]].tolist():
                weights[tuple(sorted((state.vertex_ids[src], state.vertex_ids[dst])))] += weight
        return weights


class InMemoryState:
    """An in-memory substitute for the daemon's state. `open_source` simulates a daemon start."""

    def __init__(self):
        self.pairs = Counter()
        self.rejects = []
        self.positions = {}

    def open_source(self, kafka, mapping=None, **source_options):
        mapping = InputSettings(**mapping or {})
        self.source = KafkaSource(
            kafka, lambda topic: Decoder(mapping, (), topic), self.positions, **source_options
        )
        return self.source

    def apply_batch(self, batch):
        self.pairs.update(zip(batch.events.src, batch.events.dst, strict=True))
        self.rejects += batch.rejects
        self.positions[batch.source] = json.loads(json.dumps(batch.position))

    def drain_source(self):
        while batch := self.source.read_batch(0):
            self.apply_batch(batch)
        self.source.commit_positions(self.positions)

    def wait_until(self, condition, description="a condition"):
        def check_condition():
            self.drain_source()
            return condition()

        try:
            return wait_until(check_condition, description, timeout=60)
        except AssertionError as error:
            raise AssertionError(
                f"{error}: {self.source.error_messages} {self.positions}"
            ) from None

    def wait_for_error(self, substring):
        self.wait_until(
            lambda: any(substring in message for message in self.source.error_messages), substring
        )

    def wait_for_edge_count(self, count):
        self.wait_until(
            lambda: self.pairs.total() >= count and self.source.is_caught_up, f"{count} edges"
        )

    def read_all(self, kafka, mapping=None, **source_options):
        """Run a source until it has caught up or the circuit breaker has paused it."""
        with self.open_source(kafka, mapping, **source_options) as source:
            self.wait_until(lambda: source.is_caught_up or source.paused_topics, "the end")
            self.drain_source()
        return self

    @property
    def offsets(self):
        return [self.positions[source]["offset"] for source in sorted(self.positions)]
