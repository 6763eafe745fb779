"""Tests of the Ray transport and a sharded daemon. They share one multi-node cluster."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.cluster.connect import connect_to_ray
from ripplewalk.stream.support.gil import SWITCH_INTERVAL_SECONDS
from ripplewalk.stream.support.signals import StopSignal
from tests.support.cluster_faults import FaultInjector
from tests.support.crashes import CrashTestRun, CrashTestStream
from tests.support.fake_shard import FakeShard
from tests.support.feeds import compute_cosine_distances, rebuild_vectors
from tests.support.processes import wait_until
from tests.support.ray_cluster import ROOT, RayCluster, find_actor_processes


@pytest.fixture(scope="module")
def cluster():
    with (
        closing(RayCluster(node_count=2, cpu_count=2)) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in cluster.environment.items():
            patch.setenv(name, value)
        yield cluster


@pytest.fixture
def connect_transport(cluster, monkeypatch):
    monkeypatch.setattr(StopSignal, "is_requested", False)
    settings = EngineSettings(cluster={"shards": 2, "address": cluster.address})
    return lambda: closing(connect_to_ray(settings, FakeShard))


def load_shards(transport):
    transport.reconnect_shards()
    transport.gather_results(
        [transport.submit_request(shard, Request(FakeShard.load_shard)) for shard in (0, 1)]
    )
    transport.mark_shards_loaded()


def call_shard(transport, shard, method, *args):
    return transport.gather_results([transport.submit_request(shard, Request(method, *args))])[0]


def read_items(transport, shard):
    with ThreadPoolExecutor() as query:
        return query.submit(
            lambda: transport.gather_results(
                [transport.submit_read(shard, Request(FakeShard.get_items))]
            )
        ).result()[0]


def test_requests_run_in_order_and_do_not_block_reads(cluster, connect_transport, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    with connect_transport() as transport:
        load_shards(transport)
        assert signal.getsignal(signal.SIGTERM) == handler
        assert (
            call_shard(transport, 0, FakeShard.get_process_info)["switch"]
            == SWITCH_INTERVAL_SECONDS
        )
        assert [len(find_actor_processes(node)) for node in cluster.nodes] == [1, 1]

        parts = transport.submit_scatter(
            0, Request(FakeShard.echo_parts_after, tmp_path / "go", ["mine", "yours"])
        )
        transport.submit_request(1, Request(FakeShard.add_items, parts[1]))
        transport.submit_request(1, Request(FakeShard.add_items, "later"))
        assert read_items(transport, 0) == read_items(transport, 1) == []
        (tmp_path / "go").touch()
        assert call_shard(transport, 1, FakeShard.get_items) == ["yours", "later"]

        # An error reaches the caller even if its own call is never gathered.
        transport.submit_request(0, Request(FakeShard.raise_usage_error))
        with pytest.raises(UsageError, match=r"^shard 0: model not found$") as raised:
            call_shard(
                transport,
                1,
                FakeShard.add_items,
                transport.submit_scatter(0, Request(FakeShard.echo_parts, [1, 2]))[1],
            )
        assert type(raised.value) is UsageError

        transport.reconnect_shards()
        (lock := tmp_path / "lock").touch()
        loading = transport.submit_request(1, Request(FakeShard.load_shard, lock))
        expected_errors = {1: "shard 1 is unavailable: directory is locked by another process"}
        wait_until(lambda: transport.get_shard_errors() == expected_errors)
        lock.unlink()
        transport.gather_results([loading])


def test_result_arrives_when_transfer_exceeds_poll_interval(connect_transport, monkeypatch):
    with connect_transport() as transport:
        load_shards(transport)
        monkeypatch.setattr("ripplewalk.stream.cluster.transport._POLL_SECONDS", 0.001)
        sent = np.arange(4 << 20)
        assert np.array_equal(call_shard(transport, 0, FakeShard.echo_parts, sent), sent)


def test_full_disk_and_unexpected_errors_are_not_retryable(cluster):
    from ray import exceptions

    from ripplewalk.stream.cluster.calls import RemoteCall, translate_error

    failed = RemoteCall(None, 1)
    full = translate_error(failed, exceptions.OutOfDiskError())
    assert type(full) is RipplewalkError and "no space for a result of shard 1" in str(full)
    assert translate_error(failed, bug := exceptions.UnserializableException("trace")) is bug
    killed = translate_error(failed, exceptions.OutOfMemoryError(""))
    assert isinstance(killed, ShardUnavailableError) and "out of memory" in str(killed)


def test_unresponsive_or_restarted_shard_is_reported_and_rejects_requests(connect_transport, capfd):
    with connect_transport() as transport:
        load_shards(transport)
        call_shard(transport, 1, FakeShard.add_items, "kept")
        pid = call_shard(transport, 1, FakeShard.get_process_info)["pid"]

        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(ShardUnavailableError, match="shard 1 is unavailable: not responding"):
            read_items(transport, 1)
        assert read_items(transport, 0) == []
        StopSignal.is_requested = True
        with pytest.raises(RipplewalkError, match="stopped while shard 1 is unavailable"):
            transport.gather_results(
                [transport.submit_read(1, Request(FakeShard.get_items))]
            )  # without the stop signal, the engine's thread would keep waiting
        StopSignal.is_requested = False
        os.kill(pid, signal.SIGCONT)
        wait_until(lambda: not transport.get_shard_errors())
        assert read_items(transport, 1) == ["kept"] and not transport.is_reload_required()

        os.kill(pid, signal.SIGKILL)
        wait_until(transport.is_reload_required)
        assert transport.get_shard_errors() == {1: "shard 1 is unavailable: process restarted"}
        with pytest.raises(ShardUnavailableError, match="shard 1 is unavailable"):
            call_shard(
                transport,
                0,
                FakeShard.add_items,
                transport.submit_scatter(1, Request(FakeShard.echo_parts, [1, 2]))[0],
            )
        transport.reconnect_shards()
        with pytest.raises(
            ShardUnavailableError, match="shard 1 is unavailable: reload in progress"
        ):
            read_items(transport, 0)
        load_shards(transport)
        assert read_items(transport, 1) == [] and not transport.get_shard_errors()
    assert capfd.readouterr().out == ""


def test_node_with_different_build_is_rejected(connect_transport, monkeypatch):
    connect_transport().thing.close()  # Ray is imported only once its environment is set
    monkeypatch.setattr("ripplewalk.stream.cluster.build.version", lambda _: "9.9")
    expected_error = (
        r"shard 0 cannot start on its node: "
        r"build mismatch: shard has ripplewalk 0\..*which has 9\.9 "
    )
    with connect_transport() as transport, pytest.raises(RipplewalkError, match=expected_error):
        transport.reconnect_shards()


def test_daemon_recovers_from_kills_and_reports_unavailable_shard(cluster, admin_broker, tmp_path):
    broker, stream = admin_broker, CrashTestStream(0)
    with ExitStack() as stack:
        run = CrashTestRun(stream, tmp_path, 5, stack, broker)
        feed = broker.generate_unique_name("changes")
        run.command.settings |= {"changes.topic": feed, "dimensions": 16, "snapshots.every": "1h"}
        run.command.settings["http.exact_below"] = 0  # force queries to use the shard indexes
        chaos, replica = FaultInjector(cluster, run, shards=2, seed=0), run.command.start("serve")
        daemon, parts = chaos.daemon, iter(run.chunks)
        chaos.deliver_records(next(parts))
        chaos.wait_for_recovery()
        daemon.wait_until(lambda: broker.get_committed_offsets() == [chaos.sent_count], "a commit")
        metrics, ids = daemon.get_metrics(), {"ids": [str(vertex) for vertex in range(100)]}

        def get_shard_metrics(name):
            return [metrics[f'ripplewalk_shard_{name}{{shard="{shard}"}}'] for shard in (0, 1)]

        assert sum(get_shard_metrics("edges")) == metrics["ripplewalk_graph_edges"]
        assert sum(get_shard_metrics("copies")) > metrics["ripplewalk_graph_vertices"]
        assert (
            min(get_shard_metrics("sent_bytes_total")) > 0
            and min(get_shard_metrics("memory_bytes")) > 1 << 20
        )
        operations_doc = (ROOT / "docs/operations.md").read_text()
        exported = {name.split("{")[0] for name in metrics if "_shard_" in name}
        alert_metrics = re.findall(
            r"ripplewalk_shard_\w+", (ROOT / "docker/alerts.yml").read_text()
        )
        assert all(name in operations_doc for name in exported) and exported >= set(alert_metrics)
        assert daemon.post("/v1/vectors", ids)[0] == 200
        searches = [f"/v1/{name}?id={run.chunks[0][0]['src']}" for name in ("similar", "recommend")]
        assert all('"score"' in daemon.get(search)[1] for search in searches)

        suspended_actor, committed = cluster.list_actors()[0], broker.get_committed_offsets()
        suspended_actor.suspend()
        daemon.wait_until(
            lambda: "is unavailable" in daemon.get("/readyz")[1], "/readyz to name a shard"
        )
        chaos.deliver_records(next(parts))
        metrics = daemon.get_metrics()
        assert sorted(get_shard_metrics("up")) == [0, 1]
        expected_message = f"shard {get_shard_metrics('up').index(0)} is unavailable"
        responses = [daemon.post("/v1/vectors", ids), daemon.post("/v1/snapshots", {})]
        for status, text in (*map(daemon.get, ["/readyz", *searches]), *responses):
            assert status == 503 and expected_message in text
        assert broker.get_committed_offsets() == committed
        suspended_actor.kill()
        chaos.wait_for_recovery()
        assert daemon.get_metrics()["ripplewalk_shard_reloads_total"] >= 1

        for target in ("coordinator", "node", "actor"):  # the feed must survive a shard failure
            chaos.inject_fault(target, next(parts))
            chaos.wait_for_recovery()
        chaos.daemon.wait_until(lambda: replica.get("/readyz")[0] == 200, "the replica")
        assert chaos.daemon.stop() == 0 and "SIGTERM" not in chaos.daemon.log
        run.command("export", "stopped")
        stored = json.loads((tmp_path / "stopped/ids.json").read_text())
        sent = rebuild_vectors(broker.read_records(feed))
        assert sent.keys() == set(stored)
        vectors = np.load(tmp_path / "stopped/deepwalk.npy")
        assert (
            compute_cosine_distances([sent[id]["deepwalk"] for id in stored], vectors).max() <= 0.01
        )
        replica.wait_until(
            lambda: replica.get_metrics()["ripplewalk_replica_vertices"] == len(stored)
        )
        assert run.verify_state()[0] == []
