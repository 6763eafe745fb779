"""The graph depends only on the events, not on batch size, expiry runs, shards or restarts."""

import math
import random
import statistics
from collections import defaultdict

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch
from tests.support.states import build_test_batch, get_edge_map, open_test_pipeline

WINDOW = 30
SETTINGS = {"models": ["line1"], "dimensions": 2}


class ReferenceGraph:
    """Applies one event at a time, and removes expired edges before each."""

    def __init__(self, directed, repeats):
        self.order_pair, self.is_summed = tuple if directed else sorted, repeats == "sum"
        self.edges, self.record_times = {}, defaultdict(dict)
        self.clocks = defaultdict(lambda: -math.inf)

    def apply_event(self, source, offset, src, dst, weight, time, op, relation):
        if op == ADD and not math.isnan(time):
            self.record_times[source].setdefault(offset, time)
            recent_times = sorted(list(self.record_times[source].values())[-15:])
            estimate = statistics.median_low(recent_times)
            for recent_time in recent_times:
                if estimate < recent_time <= estimate + WINDOW / 10:
                    estimate = recent_time
            if len(recent_times) >= 3:
                self.clocks[source] = max(self.clocks[source], estimate)
        key = (*self.order_pair((src, dst)), *([relation] if relation else []))
        if op == ERASE:
            self.edges = {key: edge for key, edge in self.edges.items() if src not in key[:2]}
        elif op == REMOVE:
            self.edges.pop(key, None)
        else:
            old_weight, old_time = self.edges.get(key, (0, math.nan))
            cutoff = np.nanmax([self.clocks[source], time, old_time]) - WINDOW
            if old_time < cutoff:
                self.edges[key] = weight, time
            elif not time < cutoff <= old_time:
                self.edges[key] = weight + self.is_summed * old_weight, np.fmax(time, old_time)

    def get_live_edges(self):
        cutoff = max(self.clocks.values()) - WINDOW
        return {
            key: (weight, None if math.isnan(time) else time)
            for key, (weight, time) in self.edges.items()
            if not time < cutoff
        }


def generate_events(rng, partition, has_erases):
    """Yield (offset, event). Times are out of order, jump or are missing, and some records have
    several events. Each edge is in one partition, and the vertex `hub` is in all."""
    offset, now = 0, 1000.0
    vertices = ["hub", *(f"{partition}/{index}" for index in range(5))]
    for _ in range(300):
        offset += rng.random() < 0.8
        now += rng.choices([0, 1, 40], [100, 100, 1])[0]
        time = now + rng.choices([0, -rng.randint(1, 45), 50, math.nan], [60, 35, 2, 1])[0]
        op = rng.choices([ADD, REMOVE, ERASE], [90, 8, has_erases])[0]
        src = rng.choice(vertices[1:])
        dst = src if op == ERASE else rng.choice(vertices)
        yield offset, (src, dst, rng.randint(1, 8), time, op, rng.choice(["", "bought"]))


def build_batch(source, records, is_kafka):
    events = build_test_batch(*(event for _, event in records)).events
    events.offset[:] = [offset for offset, _ in records]
    return Batch(source, events, None, timestamps=np.ones(len(events)) if is_kafka else None)


@pytest.mark.parametrize("seed", range(8))
def test_graph_equals_reference_for_any_batching(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("ripplewalk.engine.store.stored_shard.gc.collect", lambda: 0)
    # Tombstones have their own rules for out-of-order events, which the reference omits.
    monkeypatch.setattr(
        "ripplewalk.engine.erasure.tombstones.Tombstones.find_outdated_events",
        lambda _, batch: np.zeros(len(batch.events), bool),
    )
    rng, is_kafka = random.Random(seed), seed >= 4
    graph_settings = {"directed": seed % 2 == 1, "repeats": "replace" if seed % 4 == 3 else "sum"}
    sources = [f"edges:{index}" for index in range(3 if is_kafka else 1)]
    streams = {source: list(generate_events(rng, source, not is_kafka)) for source in sources}
    reference = ReferenceGraph(**graph_settings)
    for source, records in streams.items():
        for offset, event in records:
            reference.apply_event(source, offset, *event)
    expected_edges = reference.get_live_edges()

    for max_batch_size, expiry_probability, shard_count in (999, 0, 1), (4, 1, 1), (40, 0.5, 2):
        directory = tmp_path / str(max_batch_size)
        settings = SETTINGS | {"graph": graph_settings | {"expire_after": WINDOW}}
        settings |= {"cluster": {"shards": shard_count}, "relations": ["bought"]}
        pipeline, unread = open_test_pipeline(directory, **settings), dict(streams)
        while lags := {source: len(records) for source, records in unread.items() if records}:
            pipeline.store.expiry_clock.update_lags(lags if is_kafka else {})
            if rng.random() < expiry_probability:
                pipeline.expire_edges(rng.choice([0, math.inf]))
            [source] = rng.choices(list(lags), [4**index for index in range(len(lags))])
            batch_size = rng.randint(1, max_batch_size)
            records, unread[source] = unread[source][:batch_size], unread[source][batch_size:]
            pipeline.apply_batch(build_batch(source, records, is_kafka))
            # A commit never splits a record.
            is_boundary = all(
                not remaining
                or len(remaining) == 300
                or streams[name][-len(remaining) - 1][0] != remaining[0][0]
                for name, remaining in unread.items()
            )
            if is_boundary and rng.random() < max_batch_size / 200:
                pipeline.store.commit_changes()
                pipeline.close()
                pipeline = open_test_pipeline(directory, **settings)
        pipeline.store.expiry_clock.update_lags({})
        pipeline.expire_edges()
        edges, vertices = get_edge_map(pipeline), set(pipeline.engine.ids.vertex_ids) - {None}
        pipeline.close()
        assert edges == expected_edges
        assert vertices == {vertex for key in expected_edges for vertex in key[:2]}


@pytest.mark.parametrize(
    ("weights_and_times", "expected"),
    [
        ([(100, 0), (1, 100)], (1, 100)),
        ([(1, 100), (100, 0)], (1, 100)),
        ([(100, 0), (10, 30), (1, 60)], (111, 60)),
        ([(100, 0), (10, 4e9), (1, 1)], (111, 4e9)),
    ],
    ids=["gap", "late event", "no gap", "future time"],
)
def test_weight_restarts_after_a_gap_longer_than_the_window(tmp_path, weights_and_times, expected):
    with open_test_pipeline(tmp_path, graph={"expire_after": WINDOW}, **SETTINGS) as pipeline:
        pipeline.apply_batch(
            build_test_batch(*(("a", "b", *values) for values in weights_and_times))
        )
        assert get_edge_map(pipeline) == {("a", "b"): expected}


@pytest.mark.parametrize("runs_expiry", [False, True])
@pytest.mark.parametrize("is_kafka", [False, True])
def test_late_source_does_not_revive_an_expired_weight(tmp_path, is_kafka, runs_expiry):
    settings = SETTINGS | {"graph": {"expire_after": WINDOW}}
    events = [("a", "b", 100, 0), *(("c", "d", 1, time) for time in range(41))]
    with open_test_pipeline(tmp_path, **settings) as pipeline:
        pipeline.apply_batch(build_batch("edges:0", list(enumerate(events)), is_kafka))
        pipeline.store.expiry_clock.update_lags({})
        if runs_expiry:
            pipeline.expire_edges()
    with open_test_pipeline(tmp_path, **settings) as pipeline:
        pipeline.apply_batch(build_batch("edges:1", [(0, ("a", "b", 1, 20))], is_kafka))
        assert get_edge_map(pipeline)["a", "b"] == (1, 20)


@pytest.mark.parametrize("runs_expiry", [False, True])
def test_removal_of_an_expired_relation_falls_back_to_the_unnamed_edge(tmp_path, runs_expiry):
    settings = SETTINGS | {"graph": {"expire_after": WINDOW}}
    with open_test_pipeline(tmp_path, **settings) as pipeline:
        pipeline.apply_batch(build_test_batch(("a", "b")))
    with open_test_pipeline(tmp_path, relations=["bought"], **settings) as pipeline:
        pipeline.apply_batch(
            build_test_batch(
                ("a", "b", 1, 0, ADD, "bought"), *(("c", "d", 1, time) for time in range(41))
            )
        )
        if runs_expiry:
            pipeline.expire_edges()
        pipeline.apply_batch(build_test_batch(("a", "b", 1, 40, REMOVE, "bought")))
        pipeline.expire_edges()
        assert list(get_edge_map(pipeline)) == [("c", "d")]
