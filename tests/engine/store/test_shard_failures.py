"""Tests of shard failures during snapshots, purges and checkpoints."""

import random
import threading

import pytest

from ripplewalk.engine.cluster.transport import Request, ShardUnavailableError
from ripplewalk.engine.snapshot.sources import capture_contents
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import RocksStore
from ripplewalk.engine.store.stored_shard import ShardStore
from tests.support.states import (
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)
from tests.support.unreliable import UnreliableTransport


@pytest.fixture
def state(tmp_path):
    def create_transport(_, create_shard):
        return UnreliableTransport(2, create_shard, random.Random(0))

    settings = {"dimensions": 16, "models": ["line1"], "cluster": {"shards": 2}}
    with open_test_pipeline(tmp_path, connect=create_transport, **settings) as state:
        state.apply_batch(build_test_batch(*build_ring_edges(20)))
        train_until_idle(state)
        state.store.flush()
        yield state


def test_snapshot_fails_if_reload_drops_erased_vertex(state):
    with state.engine.pin_rows():
        contents = capture_contents(state.store)
        state.apply_batch(build_test_batch(build_erase_event("v3")))
        state.engine.client.transport.restart_shard(0)
        state.run_maintenance()
        with pytest.raises(ShardUnavailableError, match="were reloaded"):
            list(contents.chunks)


def test_flush_purges_despite_shard_failure(state, monkeypatch):
    transport, shards_to_fail = state.engine.client.transport, [1]

    def submit_read_or_fail(shard, request, original=transport.submit_read):
        if request.method is ShardStore.poll_compaction and shards_to_fail:
            transport.restart_shard(shards_to_fail.pop())
            raise ShardUnavailableError("shard 1 has restarted")
        return original(shard, request)

    monkeypatch.setattr(transport, "submit_read", submit_read_or_fail)
    state.apply_batch(build_test_batch(build_erase_event("v3")))
    state.store.flush()
    assert not shards_to_fail and state.store.head.purged == 1


def test_purge_ignores_earlier_compaction(state, monkeypatch):
    shard, can_finish, calls = state.engine.client.transport.shards[0], threading.Event(), []
    monkeypatch.setattr(RocksStore, "compact_files", lambda _: calls.append(can_finish.wait()))
    shard.execute_request(Request(ShardStore.start_compaction))
    shard.execute_request(Request(ShardStore.start_compaction))
    can_finish.set()
    assert shard.execute_request(Request(ShardStore.poll_compaction, 30)) and len(calls) == 2


def test_training_resumes_if_shard_fails_before_checkpoint(state):
    state.apply_batch(build_test_batch(*build_ring_edges(5, "w")))
    shards_to_fail = [0]

    def fail_shard_after_training(*_):
        if shards_to_fail and not state.engine.pending_count:
            state.engine.client.transport.restart_shard(shards_to_fail.pop())

    state.train_pending_vertices(fail_shard_after_training)
    with StateReader.open_state(state.store.directory) as stored:
        assert not shards_to_fail and stored.read_embeddings("line1")[2].all()
