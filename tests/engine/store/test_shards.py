"""Tests of a sharded state on disk: validation, erasure, backup, export and rebuild."""

import json
import random
import shutil

import numpy as np
import pytest

from ripplewalk.engine.cluster.placement import get_master_shards
from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import ADD
from ripplewalk.engine.pipeline.opening import rebuild_state
from ripplewalk.engine.runtime.directories import LOCK_FILE
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.snapshot.sources import capture_contents, export_snapshot
from ripplewalk.engine.snapshot.writer import write_snapshot
from ripplewalk.engine.store import opening, reader, schema
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.marker import is_backup
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.store.rocks import ROW, get_disk_bytes
from ripplewalk.engine.store.shards import get_shard_directory
from tests.support.states import (
    MEMORY_LIMIT,
    build_erase_event,
    build_remove_event,
    build_ring_edges,
    build_test_batch,
    get_edge_map,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
    write_trained_state,
)

SETTINGS = {"dimensions": 16, "models": ["line1"], "relations": ["liked"]}
SHARDED_SETTINGS = {"cluster": {"shards": 3}, **SETTINGS}
rng = random.Random(0)
EDGES = [
    *(
        (f"v{rng.randrange(200)}", f"v{rng.randrange(200)}", 1.0, float(index))
        for index in range(500)
    ),
    ("v1", "v2", 2.0, 7.0, ADD, "liked"),
    ("lone", "v1"),
    build_remove_event("lone", "v1"),
]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("made")
    write_trained_state(directory, EDGES, **SHARDED_SETTINGS)
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "state")


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path: path.read_bytes() for path in paths}


def append_edge(directory, vertex="new"):
    with open_test_pipeline(directory) as state:
        state.apply_batch(build_test_batch((vertex, "v1")))


def delete_shard(directory, spare_directory):
    shutil.rmtree(get_shard_directory(directory, 1))


def clear_shard(directory, spare_directory):
    delete_shard(directory, spare_directory)
    get_shard_directory(directory, 1).mkdir()


def replace_shard(directory, spare_directory, number=1):
    delete_shard(directory, spare_directory)
    shutil.copytree(get_shard_directory(spare_directory, number), get_shard_directory(directory, 1))


def use_wrong_shard(directory, spare_directory):
    replace_shard(directory, directory, 2)


def use_foreign_shard(directory, spare_directory):
    write_trained_state(spare_directory, build_ring_edges(5), **SHARDED_SETTINGS)
    replace_shard(directory, spare_directory)


def use_older_shard(directory, spare_directory):
    shutil.copytree(directory, spare_directory)
    append_edge(directory)
    replace_shard(directory, spare_directory)


def use_newer_shard(directory, spare_directory):
    append_edge(shutil.copytree(directory, spare_directory))
    replace_shard(directory, spare_directory)


def use_diverged_shard(directory, spare_directory):
    append_edge(shutil.copytree(directory, spare_directory), "other")
    append_edge(directory)
    replace_shard(directory, spare_directory)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (delete_shard, "missing or empty. Every node must mount"),
        (clear_shard, "missing or empty"),
        (use_wrong_shard, "contains shard 2"),
        (use_foreign_shard, "another state"),
        (use_older_shard, "is older than"),
        (use_newer_shard, "is newer than"),
        (use_diverged_shard, "a copy of the state"),
    ],
)
def test_mismatched_shard_is_rejected(directory, tmp_path, corrupt, cause):
    corrupt(directory, tmp_path / "spare")
    before = read_files(directory)
    with pytest.raises(RipplewalkError, match=f"shard 1 is invalid.*{cause}"):
        open_test_pipeline(directory)
    with pytest.raises(RipplewalkError, match=f"shard 1 is invalid.*{cause}"):
        create_backup(directory, tmp_path / "backup")
    assert read_files(directory) == before


def test_changing_shard_count_requires_rebuild(directory):
    with pytest.raises(UsageError, match=r"cluster\.shards is 2.*rebuild"):
        open_test_pipeline(directory, cluster={"shards": 2})


def test_interrupted_creation_is_repeated(tmp_path):
    opening.create_state(
        tmp_path, opening.create_origin(EngineSettings(cluster={"shards": 4}), MEMORY_LIMIT)
    )
    opening.write_phase(tmp_path, "new")
    assert len(write_trained_state(tmp_path, build_ring_edges(5), **SHARDED_SETTINGS)["line1"]) == 5
    assert not get_shard_directory(tmp_path, 3).exists()


def test_reader_delays_checkpoints_and_retries_if_one_completes(directory, monkeypatch):
    opened = []

    def read_unchecked(state_directory, shard, original=reader.open_shard_unchecked):
        opened.append(shard)
        if opened == [0, 1]:
            state.apply_batch(build_test_batch(*build_ring_edges(30, "w"), build_erase_event("v3")))
            assert not state.store.checkpointer.is_due()
            state.store.flush()
        return original(state_directory, shard)

    monkeypatch.setattr(reader, "open_shard_unchecked", read_unchecked)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._BUSY_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._TIME_FRACTION", np.inf)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._BYTES_PER_SECOND", np.inf)
    with open_test_pipeline(directory) as state, StateReader.open_state(directory) as stored:
        assert get_edge_map(stored) == get_edge_map(state)
        assert state.store.checkpointer.is_due()  # pending training keeps a checkpoint due
    assert opened == [0, 1, 2] * 2


def test_erased_vertex_is_purged_from_all_shard_files(directory):
    with StateReader.open_state(directory) as stored:
        row = stored.vertex_ids.find_row("v1")
        name = schema.encode_key(ROW, row)
        [value] = dict(stored.edges_and_rows.scan_prefix(name)).values()
    assert any(value in data for data in read_files(directory).values())
    with open_test_pipeline(directory) as state:
        state.apply_batch(build_test_batch(build_erase_event("v1")))
    assert not any(value[12:] in data for data in read_files(directory).values())
    assert state.store.head.purged == 1
    with StateReader.open_state(directory) as stored:
        edges = np.concatenate(list(stored.read_edge_blocks()))
        assert row not in edges["src"] and row not in edges["dst"]


def test_backup_during_writes_matches_state(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.store.scans.CHUNK_EDGES", 50)  # splits each block
    monkeypatch.setattr("ripplewalk.engine.store.rewrite._BATCH_BYTES", 2000)
    monkeypatch.setattr("ripplewalk.engine.store.rewrite._FLUSH_BYTES", 20_000)
    copy = tmp_path / "backup"
    with open_test_pipeline(directory) as state:
        state.apply_batch(
            build_test_batch(
                build_erase_event("v3"),
                build_erase_event("v4"),
                *build_ring_edges(9, "w"),
                ("v5", "w1"),
            )
        )
        state.store.commit_changes()
        for _ in range(2):  # the second backup replaces the first backup
            create_backup(directory, copy)
        graph, vectors = get_edge_map(state), get_vectors_by_model(state)["line1"]
    assert is_backup(copy) and get_disk_bytes(copy) >= sum(map(len, read_files(copy).values()))
    (get_shard_directory(copy, 0) / "notes.txt").touch()
    assert not is_backup(copy)
    with open_test_pipeline(copy) as restored:
        assert (
            get_edge_map(restored) == graph
            and restored.store.origin.space_id == state.store.origin.space_id
        )
        restored_vectors = get_vectors_by_model(restored)["line1"]
        assert all(
            restored_vectors[vertex] == vectors[vertex] for vertex in vectors if vertex[0] == "v"
        )
        train_until_idle(restored)
        assert restored.engine.trained_at[restored.engine.ids.get_rows(["w1", "w2"])].all()


def test_snapshot_and_export_contain_master_vectors(directory, tmp_path):
    with open_test_pipeline(directory) as state:
        write_snapshot(
            tmp_path / "live", capture_contents(state.store), "npy", False, lambda *_: None
        )
        vectors = get_vectors_by_model(state)["line1"]
    export_snapshot(directory, tmp_path / "stored", edges=True)
    for name in ("live", "stored"):
        assert np.load(tmp_path / name / "line1.npy").tolist() == list(vectors.values())
        manifest = json.loads((tmp_path / name / "manifest.json").read_text())
        assert manifest["settings"]["cluster"] == {"shards": 3}


def test_rebuild_converts_between_shard_counts(tmp_path):
    old = tmp_path / "first"
    write_trained_state(old, EDGES, **SETTINGS)
    with open_test_pipeline(old) as state:
        state.apply_batch(build_test_batch(build_erase_event("v7")))
        graph, vertex_ids = get_edge_map(state), set(state.engine.ids.vertex_ids) - {None}
    connected_ids = {vertex for edge in graph if edge[0] != edge[1] for vertex in edge[:2]}
    for shards in (3, 2, 1):
        new = tmp_path / str(shards)
        rebuild_state(old, new, EngineSettings(threads=1, cluster={"shards": shards}), MEMORY_LIMIT)
        with StateReader.open_state(old := new) as stored:
            ids, _, trained = stored.read_embeddings("line1")
            assert get_edge_map(stored) == graph and set(ids) == vertex_ids
            assert set(np.array(ids)[trained]) == connected_ids
            assert stored.positions == state.store.positions
            assert len(set(stored.generations)) == len(ids)
            assert stored.head.last_serial >= stored.generations.max()
            totals = stored.compute_shard_totals() if shards > 1 else []
        with open_test_pipeline(new) as reopened:
            assert get_edge_map(reopened) == graph
            for shard, total in enumerate(totals):
                stats = reopened.engine.client.statuses[shard].stats
                assert (total["copies"], total["edges"]) == (stats.vertex_count, stats.edge_count)
                assert (
                    total["vertices"]
                    == (get_master_shards(stored.generations, shards) == shard).sum()
                )
                assert total["copies"] < 1.2 * min(other["copies"] for other in totals)
    assert not (new / "shards").exists()


def test_shard_directory_is_rejected_as_state(directory):
    with (
        pytest.raises(UsageError, match="is one shard of a state"),
        StateReader.open_state(directory / "shards/0"),
    ):
        pass
