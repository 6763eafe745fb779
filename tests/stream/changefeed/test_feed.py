"""Tests that run the change feed writer and replica in one process against a Kafka broker."""

import json
import time
import weakref
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
from kafka import errors
from kafka.cluster import ClusterMetadata
from kafka.protocol.producer import ProduceRequest
from prometheus_client import CollectorRegistry

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import REMOVE, Events
from ripplewalk.engine.vectors.views import is_candidate
from ripplewalk.stream.changefeed.settings import ChangesSettings
from ripplewalk.stream.changefeed.writer import ChangeFeedWriter
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.kafka.clients import make_producer
from ripplewalk.stream.replica.replica import Replica
from tests.stream.web.spaces import run_server
from tests.support.engines import apply_and_train, create_test_engine
from tests.support.feeds import compact_records, compute_cosine_distances, rebuild_vectors
from tests.support.processes import wait_until
from tests.support.purchases import GENRE_COUNT, generate_purchases
from tests.support.states import MEMORY_LIMIT, build_erase_event, build_ring_edges, build_test_batch

GRAPH = generate_block_model(120, 900)
DISTANCE = 0.02


class FeedHarness(ExitStack):
    """A change feed topic, with factories for its writers and replicas."""

    def __init__(self, broker, create=True):
        super().__init__()
        self.broker, self.topic = broker, broker.generate_unique_name("changes")
        self.kafka = broker.get_kafka_settings(options=broker.options | {"fetch_max_wait_ms": 20})
        if create:
            broker.create_topic(self.topic, 3, cleanup_policy="compact")

    def start_writer(self, engine, epoch=1, space="a", caught_up=lambda: True):
        settings = ChangesSettings(topic=self.topic, distance=DISTANCE, interval=0.02)
        elected = epoch if callable(epoch) else lambda: epoch
        feed = ChangeFeedWriter(
            settings, self.kafka, engine, space, CollectorRegistry(), elected, caught_up
        )
        return self.enter_context(closing(feed))

    def start_replica(self, memory=MEMORY_LIMIT):
        return self.enter_context(closing(Replica(self.kafka, self.topic, memory))).backend

    def read_records(self):
        return self.broker.read_records(self.topic)

    def produce_records(self, records):
        """Produce `records` again, as a superseded writer that is still running would."""
        with closing(make_producer(self.kafka)) as producer:
            for r in records:
                producer.send(self.topic, r.value, r.key, headers=r.headers, partition=r.partition)
            producer.flush(60)


@pytest.fixture
def harness(faulty_broker):
    with FeedHarness(faulty_broker) as instance:
        yield instance


def train_engine(edges, **settings):
    events = build_test_batch(*edges).events if isinstance(edges, list) else edges.to_events()
    return apply_and_train(create_test_engine(dimensions=16, **settings), events)


def get_vertex_ids(vectors):
    return set(vectors.ids.vertex_ids) - {None}


def is_published(records, engine):
    model, ids = rebuild_vectors(records), sorted(get_vertex_ids(engine.view))
    return sorted(model) == ids and all(
        compute_cosine_distances(
            [model[vertex][name] for vertex in ids],
            engine.view.get_embeddings(name, engine.ids.get_rows(ids)),
        ).max()
        <= DISTANCE
        for name in engine.settings.models
    )


def is_replicated(replica, engine):
    space, ids = replica.get_space(), sorted(get_vertex_ids(engine.view))
    return (
        space is not None
        and sorted(get_vertex_ids(space.vectors)) == ids
        and all(
            compute_cosine_distances(
                *(v.get_embeddings(name, v.ids.get_rows(ids)) for v in (space.vectors, engine.view))
            ).max()
            <= DISTANCE
            for name in engine.view.widths
        )
    )


def test_topic_and_replica_follow_adds_erases_and_reused_rows(harness):
    engine, rng = train_engine(GRAPH[:300]), np.random.default_rng(0)
    feed, replica = harness.start_writer(engine), harness.start_replica()
    for start in range(300, 900, 30):
        apply_and_train(engine, GRAPH[start : start + 30].to_events())
        erased_id, neighbour_id = map(str, rng.integers(120, size=2))
        apply_and_train(engine, build_test_batch(build_erase_event(erased_id)).events)
        apply_and_train(
            engine,
            build_test_batch(
                (f"张/{start}", neighbour_id), build_erase_event(f"张/{start - 60}")
            ).events,
        )
        if start % 90 == 0:
            assert feed.drain_changes(60)
    assert feed.drain_changes(60)
    records = harness.read_records()
    assert is_published(records, engine) and is_published(compact_records(records), engine)
    assert any(record.value is None for record in records)
    wait_until(
        lambda: is_replicated(replica, engine) and replica.get_statistics().lag == 0, "the replica"
    )

    apply_and_train(engine, build_test_batch(("0", "1", 1e-6)).events)
    assert feed.drain_changes(60) and len(harness.read_records()) - len(records) < 60


def test_untrained_vertex_has_null_trained_at(harness):
    assert harness.start_writer(
        train_engine([*build_ring_edges(4), ("alone", "alone")])
    ).drain_changes(60)
    values = {
        record.key: json.loads(record.value) for record in harness.read_records() if record.key
    }
    assert [key for key, value in values.items() if not value["trained_at"]] == [b"alone"]
    assert {value["space_id"] for value in values.values()} == {"a"}


@pytest.mark.parametrize("directed", [False, True])
def test_replica_link_scores_match_writer(harness, directed):
    engine = train_engine(GRAPH, graph={"directed": directed})
    harness.start_writer(engine)
    replica_view = wait_until(harness.start_replica().get_space, "a space").vectors
    src, dst = GRAPH.get_vertex_ids()[:60], GRAPH.get_vertex_ids()[60:]
    assert (replica_view.widths, replica_view.scorer) == (engine.view.widths, engine.view.scorer)
    for name in replica_view.widths:
        actual, expected = (
            v.scorer.score_links(v, name, v.ids.get_rows(src), v.ids.get_rows(dst))
            for v in (replica_view, engine.view)
        )
        assert actual == pytest.approx(expected, abs=1e-6)


def test_new_writer_republishes_and_overwrites_superseded_records(harness):
    first = harness.start_writer(train_engine([*build_ring_edges(20), ("v0", "stray")]))
    assert first.drain_changes(60)
    old, replica = harness.read_records(), harness.start_replica()
    space = wait_until(replica.get_space, "a space")

    engine = train_engine(build_ring_edges(25), seed=2)
    second = harness.start_writer(engine, epoch=2)
    assert second.drain_changes(60) and is_published(
        compact_records(harness.read_records()), engine
    )
    wait_until(lambda: first.problems, "the first writer to detect the higher epoch")
    wait_until(lambda: is_replicated(replica, engine), "the replica")
    assert replica.get_space() is space

    harness.produce_records(old)

    def has_only_new_epoch():
        return all(
            dict(r.headers)["epoch"] == b"2" for r in compact_records(harness.read_records())
        )

    wait_until(has_only_new_epoch, "the repair")
    assert is_published(compact_records(harness.read_records()), engine)

    second.close()
    harness.produce_records(old)
    deposed = "ripplewalk_replica_records_total", {"result": "deposed"}
    wait_until(lambda: replica.registry.get_sample_value(*deposed) == 2 * len(old), "the records")
    assert is_replicated(replica, engine)


@pytest.mark.parametrize("vertex_count", [0, 20])
@pytest.mark.parametrize(
    "old_fields",
    [{"activity": None, "ranker": None, "directed": None}, {"activity": "AAAA", "ranker": "AAAA"}],
    ids=["missing fields", "different layout"],
)
def test_writer_republishes_older_feed_and_replica_waits_for_it(harness, old_fields, vertex_count):
    old_engine, engine = (
        train_engine(build_ring_edges(20)),
        train_engine(build_ring_edges(15), seed=2),
    )
    with FeedHarness(harness.broker, create=False) as template:
        harness.broker.create_topic(
            template.topic, 2
        )  # simulate a feed that was written before the third partition was added
        assert template.start_writer(old_engine).drain_changes(60)
        records = [record for record in template.read_records() if vertex_count or not record.key]

    def convert_to_old_format(record):
        fields = json.loads(record.value)
        fields |= {name: value for name, value in old_fields.items() if name in fields}
        value = json.dumps({name: value for name, value in fields.items() if value is not None})
        return SimpleNamespace(
            key=record.key, value=value.encode(), headers=record.headers, partition=record.partition
        )

    harness.produce_records(map(convert_to_old_format, records))
    with closing(Replica(harness.kafka, harness.topic, MEMORY_LIMIT)) as replica:
        backend = replica.backend
        wait_until(
            lambda: "waiting for a writer" in str(backend.get_problems()), "the end of the topic"
        )
        replica.check()
        assert backend.get_space() is None

        assert harness.start_writer(engine, epoch=2).drain_changes(60)
        wait_until(
            lambda: is_replicated(backend, engine) and not backend.get_problems(), "the new records"
        )
    remaining = compact_records(harness.read_records())
    assert is_published(remaining, engine)
    assert {dict(record.headers)["epoch"] for record in remaining} == {b"2"}
    assert {record.partition for record in remaining} == {0, 1}


def test_standby_publishes_no_vertices_until_elected_and_caught_up(harness):
    first = harness.start_writer(train_engine(build_ring_edges(10)))
    assert first.drain_changes(60)
    first.close()
    before, flags = harness.read_records(), {"epoch": None, "caught up": False}
    engine = train_engine(build_ring_edges(5))
    calls = []
    standby = harness.start_writer(
        engine, lambda: flags["epoch"], caught_up=lambda: calls.append(1) or flags["caught up"]
    )
    assert not standby.drain_changes(60)
    flags["epoch"] = 2
    wait_until(lambda: len(harness.read_records()) > len(before), "the claim")
    call_count = len(calls)
    wait_until(lambda: len(calls) > call_count + 3, "more writer iterations")
    assert not standby.drain_changes(0) and len(rebuild_vectors(harness.read_records())) == 10
    apply_and_train(engine, build_test_batch(*build_ring_edges(8)).events)
    flags["caught up"] = True
    assert standby.drain_changes(60) and is_published(harness.read_records(), engine)
    assert {record.key for record in harness.read_records() if record.value is None} == {
        b"v8",
        b"v9",
    }


def test_replica_switches_space_only_when_new_space_is_complete(harness):
    old = train_engine(build_ring_edges(10))
    first, replica = harness.start_writer(old), harness.start_replica()
    wait_until(lambda: is_replicated(replica, old), "the first space")
    first.close()

    new = train_engine(build_ring_edges(10), seed=2)
    new.apply_events(build_test_batch(("untrained", "too")).events)
    second = harness.start_writer(new, epoch=2, space="b")
    assert second.drain_changes(60)
    sent = len(harness.read_records())
    wait_until(lambda: replica.get_statistics().events == sent, "half of the second space")
    assert (
        replica.get_space().id == "a" and is_replicated(replica, old) and not replica.get_problems()
    )
    late = harness.start_replica()
    wait_until(lambda: late.get_statistics().events == sent, "a replica that starts now")
    assert late.get_space() is None and late.get_problems()

    apply_and_train(new, build_test_batch().events)
    wait_until(lambda: is_replicated(replica, new) and is_replicated(late, new), "the second space")
    assert replica.get_space().id == late.get_space().id == "b"


def test_failed_send_and_outage_lose_no_records(harness):
    engine = train_engine(build_ring_edges(10))
    feed, replica = harness.start_writer(engine), harness.start_replica()
    assert feed.drain_changes(60)
    harness.broker.inject_errors(ProduceRequest, errors.TopicAuthorizationFailedError)
    apply_and_train(engine, build_test_batch(build_erase_event("v3")).events)
    assert feed.drain_changes(60) and is_published(harness.read_records(), engine)
    wait_until(lambda: is_replicated(replica, engine), "the replica")

    harness.broker.stop_broker()
    apply_and_train(engine, build_test_batch(build_erase_event("v7"), ("v0", "new")).events)
    wait_until(lambda: feed.problems and replica.get_statistics().lag is None, "the outage to show")
    assert not replica.get_problems()
    harness.broker.start_broker()
    wait_until(lambda: is_replicated(replica, engine) and not feed.problems, "the recovery")


@pytest.mark.parametrize("is_idle", [True, False])
def test_deleted_topic_is_reported_and_republished_after_recreation(harness, is_idle):
    engine = train_engine(build_ring_edges(10))
    feed, replica = harness.start_writer(engine), harness.start_replica()
    space = wait_until(replica.get_space, "a space")
    harness.broker.delete_topic(harness.topic)
    if not is_idle:  # the writer then blocks in a send
        apply_and_train(engine, build_test_batch(build_erase_event("v3"), ("v0", "new")).events)
    for get_problems in (lambda: feed.problems, replica.get_problems):
        wait_until(
            lambda get=get_problems: f"topic {harness.topic} does not exist" in str(get()),
            "the deletion to be reported",
        )
    assert replica.get_space() is space and replica.get_statistics().lag is None

    harness.broker.create_topic(harness.topic, 2)
    wait_until(lambda: not feed.problems and not replica.get_problems(), "the recovery")
    assert replica.get_space() is not space and is_replicated(replica, engine)
    assert feed.drain_changes(60) and is_published(harness.read_records(), engine)


def test_writer_recreates_deleted_topic(admin_broker, monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.changefeed.reader._METADATA_MAX_AGE_MS", 200)
    engine = train_engine(build_ring_edges(10))
    with FeedHarness(admin_broker, create=False) as harness:
        feed, replica = harness.start_writer(engine), harness.start_replica()
        space = wait_until(replica.get_space, "a space")
        admin_broker.delete_topic(harness.topic)
        wait_until(
            lambda: replica.get_space() is not space and not replica.get_problems(), "a new copy"
        )
        assert (
            feed.drain_changes(60)
            and is_published(harness.read_records(), engine)
            and is_replicated(replica, engine)
        )


def test_replica_is_not_ready_while_recreated_topic_is_incomplete(harness):
    engine = train_engine(build_ring_edges(10))
    feed, replica = harness.start_writer(engine), harness.start_replica()
    wait_until(replica.get_space, "a space")
    feed.close()
    harness.broker.delete_topic(harness.topic)
    harness.broker.create_topic(harness.topic, 3)
    wait_until(lambda: "waiting for a writer" in str(replica.get_problems()), "the empty topic")
    harness.start_writer(engine, epoch=2)
    wait_until(lambda: not replica.get_problems(), "the recovery")
    assert is_replicated(replica, engine)


def test_topic_with_new_id_is_reread_and_republished(harness, monkeypatch, caplog):
    """The mock cluster has no topic ids, so they are patched into the clients' metadata."""
    monkeypatch.setattr("ripplewalk.stream.changefeed.reader._METADATA_MAX_AGE_MS", 200)
    monkeypatch.setattr(ClusterMetadata, "topic_id", lambda *_: "first")
    engine = train_engine(build_ring_edges(10))
    feed, replica = harness.start_writer(engine), harness.start_replica()
    space = wait_until(replica.get_space, "a space")
    assert feed.drain_changes(60)
    old_offsets = {(record.partition, record.offset) for record in harness.read_records()}
    monkeypatch.setattr(ClusterMetadata, "topic_id", lambda *_: "second")

    def read_new_records():
        return [r for r in harness.read_records() if (r.partition, r.offset) not in old_offsets]

    wait_until(lambda: is_published(read_new_records(), engine), "every vertex to be sent again")
    wait_until(
        lambda: replica.get_space() is not space and not replica.get_problems(), "a new copy"
    )
    assert caplog.text.count(f"topic {harness.topic} was deleted and recreated") == 2
    first_notice = next(record for record in read_new_records() if not record.key)
    assert not json.loads(first_notice.value)["complete"]


def advance_replica_clock(monkeypatch):
    """Advance the replicas' clock by two hours."""

    def get_advanced_time():
        clock.read = True
        return time.time() + 7200

    clock = SimpleNamespace(time=get_advanced_time, read=False)
    monkeypatch.setattr("ripplewalk.stream.replica.replica.time", clock)
    return clock


def test_replica_rereads_topic_after_long_outage(harness, monkeypatch):
    engine = train_engine(build_ring_edges(10))
    feed, replica = harness.start_writer(engine), harness.start_replica()
    space = wait_until(replica.get_space, "a space")
    feed.close()
    harness.broker.stop_broker()
    wait_until(lambda: replica.get_statistics().lag is None, "the outage to show")
    clock = advance_replica_clock(monkeypatch)
    wait_until(lambda: clock.read, "the replica to read the clock")
    assert replica.get_space() is space
    harness.broker.start_broker()
    wait_until(
        lambda: replica.get_space() is not space and is_replicated(replica, engine), "a fresh copy"
    )


@pytest.mark.parametrize("cause", ["reread", "a new space"])
def test_replica_evicts_old_space_when_memory_fits_only_one(harness, cause, monkeypatch, caplog):
    engine = train_engine(build_ring_edges(100))
    first, replica = (
        harness.start_writer(engine),
        harness.start_replica(memory=80_000),
    )  # one space uses 45,600 bytes
    with run_server(replica) as client:
        old = weakref.ref(wait_until(replica.get_space, "a space").vectors)
        assert client.get("/v1/similar?id=v0").status_code == 200
        first.close()
        if cause == "reread":
            advance_replica_clock(monkeypatch)
        else:
            harness.start_writer(
                engine := train_engine(build_ring_edges(100), seed=2), epoch=2, space="b"
            )
        wait_until(
            lambda: old() is None and is_replicated(replica, engine), "the old view to be freed"
        )
    assert "two spaces exceed memory.limit" in caplog.text


def test_replica_fails_when_space_exceeds_memory_limit(harness):
    harness.start_writer(train_engine(build_ring_edges(100)))
    replica = Replica(harness.kafka, harness.topic, 40_000)
    with closing(replica), pytest.raises(UsageError, match=r"do not fit in memory\.limit"):
        wait_until(replica.check, "the error")


def test_replica_tracks_isolated_flag(harness):
    engine = train_engine([*build_ring_edges(6), ("leaf", "v0")])
    harness.start_writer(engine)
    replica_view = wait_until(harness.start_replica().get_space, "a space").vectors
    leaf = replica_view.ids.get_rows(["leaf"])
    assert is_candidate(replica_view, leaf)
    apply_and_train(engine, Events.from_columns(["leaf"], ["v0"], op=REMOVE))
    wait_until(lambda: not is_candidate(replica_view, leaf), "the loss")
    assert replica_view.trained_at[leaf] and "leaf" in rebuild_vectors(harness.read_records())
    apply_and_train(engine, Events.from_columns(["leaf"], ["v0"]))
    wait_until(lambda: is_candidate(replica_view, leaf), "the return")


def test_idle_writer_repeats_status_record_in_each_partition(harness, monkeypatch):
    """A broker rolls a segment, which makes it compactable, only when a record arrives."""
    engine = train_engine(build_ring_edges(6))
    feed = harness.start_writer(engine)
    apply_and_train(engine, build_test_batch(build_erase_event("v3")).events)
    assert feed.drain_changes(60)
    ends = {record.partition: record.offset for record in harness.read_records()}
    monkeypatch.setattr("ripplewalk.stream.changefeed.writer.STATUS_INTERVAL_SECONDS", 0.1)

    def read_later_records():
        return [
            record
            for record in harness.read_records()
            if record.offset > ends[record.partition] + 1
        ]

    wait_until(
        lambda: {record.partition for record in read_later_records()} == {0, 1, 2},
        "more status records",
    )
    assert all(json.loads(record.value)["complete"] for record in read_later_records())


def test_topic_with_foreign_records_is_not_modified(harness):
    harness.broker.send_records([{"order": 1}], harness.topic, key=b"v1")
    with pytest.raises(UsageError, match="holds other data"):
        harness.start_writer(train_engine(build_ring_edges(4))).drain_changes(60)
    assert len(harness.read_records()) == 1


def test_topic_is_created_compacted_and_delete_policy_is_rejected(admin_broker):
    engine = train_engine(build_ring_edges(4))
    with FeedHarness(admin_broker, create=False) as harness:
        for epoch in (1, 2):  # the second writer finds an existing topic and checks its policy
            assert harness.start_writer(engine, epoch).drain_changes(60)
        assert is_published(harness.read_records(), engine)
    with (
        FeedHarness(admin_broker, create=False) as harness,
        closing(admin_broker.create_admin_client()) as admin,
    ):
        deleting = {"num_partitions": 1, "configs": {"cleanup.policy": "delete"}}
        admin.create_topics({harness.topic: deleting})
        with pytest.raises(UsageError, match=r"cleanup\.policy=delete"):
            harness.start_writer(engine).drain_changes(60)


def test_replica_recommendations_track_popularity(harness):
    engine = apply_and_train(
        create_test_engine(dimensions=16, models=["deepwalk"]), generate_purchases(6000)
    )
    feed, replica = harness.start_writer(engine), harness.start_replica()
    with run_server(replica) as client:

        def get_recommended_ids(**body):
            response = client.post("/v1/recommend", json={"k": 5, **body}).json()
            return [result["id"] for result in response.get("recommended", [])]

        wait_until(get_recommended_ids, "the replica")
        for ids in (
            get_recommended_ids(id="user:3", prefix="item:"),
            get_recommended_ids(recent=["item:3", "item:11"]),
        ):
            assert sum(int(id.removeprefix("item:")) % GENRE_COUNT == 3 for id in ids) >= 4
        assert (
            get_recommended_ids(exclude=get_recommended_ids()[:1], k=4) == get_recommended_ids()[1:]
        )

        apply_and_train(
            engine,
            Events.from_columns([f"user:{n}" for n in range(150)], ["item:0"] * 150),
            step=50,
        )
        assert feed.drain_changes(60)
        wait_until(lambda: get_recommended_ids(k=1) == ["item:0"], "the new top item")
        engine.apply_events(build_test_batch(build_erase_event("item:0")).events)
        wait_until(lambda: "item:0" not in get_recommended_ids(k=1000), "the erase")
