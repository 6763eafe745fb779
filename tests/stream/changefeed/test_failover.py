"""Failover tests that run daemons and replicas as separate processes against a Kafka broker."""

import csv
import json
import threading
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count

import numpy as np

from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.kafka.clients import make_producer
from tests.support.feeds import compact_records, compute_cosine_distances, rebuild_vectors

GRAPH = generate_block_model(100, 600)


def convert_to_records(graph):
    events = graph.to_events()
    return [{"src": src, "dst": dst} for src, dst in zip(events.src, events.dst, strict=True)]


@contextmanager
def run_periodically(work, interval_seconds):
    """Call `work(n)` every `interval_seconds` on a thread, and yield the list of its results."""
    stop, results = threading.Event(), []

    def run_loop():
        for number in count():
            results.append(work(number))
            if stop.wait(interval_seconds):
                return

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield results
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def assert_topic_matches(records, snapshot):
    model, ids = rebuild_vectors(records), json.loads((snapshot / "ids.json").read_text())
    assert sorted(model) == sorted(ids)
    for name in ("deepwalk", "line1", "line2"):
        sent = [model[vertex][name] for vertex in ids]
        assert compute_cosine_distances(sent, np.load(snapshot / f"{name}.npy")).max() <= 0.01


def test_replicas_keep_serving_during_failover(ripplewalk, admin_broker, tmp_path):
    broker, topic = admin_broker, admin_broker.generate_unique_name("changes")
    broker.create_topic(partitions=2)
    ripplewalk.settings |= broker.get_cli_settings() | {"changes.topic": topic, "dimensions": 16}
    replicas = [ripplewalk.start("serve") for _ in range(2)]
    replicas[0].wait_until(lambda: "does not exist" in replicas[0].get("/readyz")[1])

    first = convert_to_records(GRAPH)
    broker.send_records([*first, {"src": "0", "dst": "doomed"}], partition=0)
    writer = ripplewalk.start("run").wait_until_trained(601)
    writer.wait_until(
        lambda: all(server.get("/v1/vectors?id=doomed")[0] == 200 for server in replicas)
    )
    ripplewalk("backup", "spare")
    broker.send_records([{"src": "doomed", "op": "erase"}], partition=0)
    writer.wait_until(
        lambda: all(server.get("/v1/vectors?id=doomed")[0] == 404 for server in replicas)
    )
    standby = ripplewalk.start("run", "--state", "spare")
    standby.wait_until(lambda: standby.get_metrics().get("ripplewalk_standby") == 1, "standing by")

    def send_edges(number):
        edges = [first[7 * number % 600], {"src": f"new{number // 20}", "dst": str(number % 100)}]
        producer.send(broker.topic, json.dumps(edges).encode(), partition=number % 2).get()
        return edges

    def query_replica(number):
        replica = replicas[number % 2]
        status, text = replica.get("/v1/similar?id=0&k=3")
        erased = replica.get("/v1/vectors?id=doomed")[0]
        return status, json.loads(text).get("space_id"), erased, replica.get("/readyz")[0]

    def create_vertex_check(vertex):
        return lambda: all(server.get(f"/v1/vectors?id={vertex}")[0] == 200 for server in replicas)

    with (
        closing(make_producer(broker.get_kafka_settings())) as producer,
        run_periodically(query_replica, 0.05) as responses,
        run_periodically(send_edges, 0.02) as load,
    ):
        writer.wait_until(create_vertex_check("new1"), "the load to show")
        writer.kill()
        standby.wait_until(create_vertex_check(f"new{len(load) // 20 + 1}"), "the takeover")

    sent = [*first, *(edge for edges in load for edge in edges)]
    standby.wait_until_trained(len(sent) + 2)
    assert standby.stop() == 0
    ripplewalk("export", "snapshot", "--edges", "--state", "spare")
    with (tmp_path / "snapshot" / "edges.csv").open() as file:
        graph = {frozenset((e["src"], e["dst"])): float(e["weight"]) for e in csv.DictReader(file)}
    assert graph == Counter(frozenset(edge.values()) for edge in sent)
    space = json.loads((tmp_path / "snapshot" / "manifest.json").read_text())["space_id"]
    assert len(responses) > 2 and set(responses) == {(200, space, 404, 200)}
    records = broker.read_records(topic)
    assert_topic_matches(compact_records(records), tmp_path / "snapshot")
    assert len({dict(record.headers)["epoch"] for record in records}) == 2

    replica = replicas[0]
    replica.wait_until(lambda: replica.get_metrics()["ripplewalk_replica_lag"] == 0, "no lag")
    for path in ("similar?id=0&exclude_neighbours=true", "neighbours?id=0", "surprises"):
        status, text = replica.get(f"/v1/{path}")
        assert status == 501 and "needs the graph" in text
    assert replica.stop() == 0


def test_restart_after_crash_publishes_missed_changes(ripplewalk, broker, tmp_path):
    topic = broker.create_topic(broker.generate_unique_name("changes"), 2, cleanup_policy="compact")
    broker.create_topic()
    ripplewalk.settings |= broker.get_cli_settings() | {"changes.topic": topic, "dimensions": 16}
    broker.send_records(convert_to_records(GRAPH[:300]))
    # With this interval, the daemon publishes only its first pass before it is killed.
    daemon = ripplewalk.start("run", settings={"changes.interval": "1h"})
    daemon.wait_until(
        lambda: broker.read_records(topic) and broker.get_committed_offsets() == [300],
        "a first pass",
    )
    broker.send_records([*convert_to_records(GRAPH[300:]), {"src": "5", "op": "erase"}])
    daemon.wait_until(lambda: broker.get_committed_offsets() == [601], "the rest to be stored")
    daemon.kill()

    ripplewalk("run", "--until-idle", settings={"http.port": 0})
    ripplewalk("export", "snapshot")
    assert_topic_matches(broker.read_records(topic), tmp_path / "snapshot")


def test_replica_requires_topic(ripplewalk):
    assert "changes.topic" in ripplewalk("serve", status=2).stderr
