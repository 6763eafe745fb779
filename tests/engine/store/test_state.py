import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.events import Reject
from ripplewalk.engine.graph import graph
from ripplewalk.engine.pipeline.opening import open_pipeline
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store import edge_columns, rejects, schema
from ripplewalk.engine.store.marker import FORMAT_VERSION
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.engine.training import queue
from tests.support.processes import wait_until
from tests.support.states import (
    MEMORY_LIMIT,
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_edge_map,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
    write_sample_state,
    write_trained_state,
)


def read_rejects(directory):
    with StateReader.open_state(directory) as reader:
        return list(reader.read_rejects().values())


def test_engine_dtypes_match_the_stored_format():
    assert (graph.EDGE, queue.WORK) == (edge_columns.EDGE, schema.WORK)


FIXTURES = Path(__file__).parent / "fixtures"


def test_restart_restores_every_table_with_no_pending_work(tmp_path):
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(150), position={"offset": 150}))
        train_until_idle(pipeline)
        tables = {name: table[:150].copy() for name, table in pipeline.engine.table.columns.items()}
        before = (
            get_edge_map(pipeline),
            pipeline.store.origin.space_id,
            pipeline.engine.stats.walk_count,
        )
    with open_test_pipeline(tmp_path) as pipeline:
        assert (
            get_edge_map(pipeline),
            pipeline.store.origin.space_id,
            pipeline.engine.stats.walk_count,
        ) == before
        assert pipeline.store.positions == {"edges:0": {"offset": 150}}
        assert (pipeline.engine.pending_count, pipeline.store.counters.applied) == (0, 150)
        for name, table in tables.items():
            np.testing.assert_array_equal(pipeline.engine.table.columns[name][:150], table)


def test_crash_keeps_commits_and_requeues_unstored_training(tmp_path):
    write_trained_state(tmp_path, build_ring_edges(30))
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(("v0", "v9"), position={"offset": 31}))
    assert pipeline.store.positions["edges:0"] == {"offset": 30}
    pipeline.store.commit_changes()
    train_until_idle(pipeline)
    pipeline.apply_batch(build_test_batch(("lost", "v1"), position={"offset": 32}))
    pipeline.close()
    with StateReader.open_state(tmp_path) as reader:
        assert reader.count_pending_vertices() == 2
    with open_test_pipeline(tmp_path) as pipeline:
        assert pipeline.store.positions["edges:0"] == {"offset": 31}
        assert (pipeline.engine.graph.edge_count, len(pipeline.engine.ids)) == (31, 30)
        pending_rows = np.flatnonzero(pipeline.engine.training_queue.pending_amounts[:30])
        assert [pipeline.engine.ids.vertex_ids[row] for row in pending_rows] == ["v0", "v9"]


def test_a_checkpoint_clears_only_work_done_before_it_began(tmp_path):
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(*build_ring_edges(30)))
    pipeline.store.commit_changes()
    pipeline.store.checkpointer.run_step()
    train_until_idle(pipeline)
    while not pipeline.store.head.checkpoint.finished_at:
        pipeline.store.checkpointer.run_step()
    pipeline.close()
    with open_test_pipeline(tmp_path) as pipeline:
        assert pipeline.engine.pending_count == 30


def test_reused_row_does_not_load_the_previous_vertex_vector(tmp_path):
    old = write_trained_state(tmp_path, build_ring_edges(10))["deepwalk"]["v9"]
    for event in (build_erase_event("v9"), ("heir", "v0")):
        pipeline = open_test_pipeline(tmp_path)
        pipeline.apply_batch(build_test_batch(event))
        pipeline.store.commit_changes()
        pipeline.close()
    with StateReader.open_state(tmp_path) as reader:
        ids, vectors, trained = reader.read_embeddings("deepwalk")
        assert (ids[9], trained[9], vectors[9].any()) == ("heir", False, False)
    with open_test_pipeline(tmp_path) as pipeline:
        assert get_vectors_by_model(pipeline)["deepwalk"]["heir"] != old
        assert pipeline.engine.view.trained_at[9] == 0


def test_maintenance_checkpoints_changes_and_then_is_idle(tmp_path, monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._IDLE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._TIME_FRACTION", 1e9)
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._BYTES_PER_SECOND", 1e18)
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(500)))
        train_until_idle(pipeline)
        wait_until(lambda: not pipeline.engine.is_learning)
        steps = sum(1 for _ in iter(pipeline.run_maintenance, False))
        assert steps > 4
        with StateReader.open_state(tmp_path) as reader:
            assert (reader.count_pending_vertices(), list(reader.read_log())) == (0, [])
            ids, vectors, _ = reader.read_embeddings("line")
        assert (
            dict(zip(ids, vectors.tolist(), strict=True)) == get_vectors_by_model(pipeline)["line"]
        )
        assert not pipeline.run_maintenance()
        pipeline.store.flush()
        assert pipeline.store.head.checkpoint.number == 1


def test_repeated_edge_does_not_grow_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.store.checkpoint._MIN_LOG_EDGES", 1000)
    with open_test_pipeline(tmp_path) as pipeline:
        for _ in range(100):
            pipeline.apply_batch(build_test_batch(*[("a", "b")] * 200))
            pipeline.run_maintenance()
            assert pipeline.store.head.log_stop - pipeline.store.head.checkpoint.log_start < 20
        assert pipeline.store.head.checkpoint.number > 5


@pytest.mark.parametrize("version", [1, 2, "2-shards"])
def test_each_format_loads_completely_and_resumes_training(version, tmp_path):
    """Each fixture is the output of `write_sample_state` in that format. It must never be
    regenerated after the format is released."""
    shutil.unpack_archive(FIXTURES / f"format-{version}.tar.gz", tmp_path, filter="data")
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text())
    with open_test_pipeline(tmp_path) as pipeline:
        assert (len(pipeline.engine.ids), pipeline.engine.graph.edge_count) == (13, 13)
        assert get_edge_map(pipeline)["v0", "v1"] == (1.5, 1000.0)
        assert get_edge_map(pipeline)["new", "v0"] == (2.0, None)
        assert (pipeline.store.positions, pipeline.store.counters.rejected) == (
            {"edges:0": {"offset": 17}},
            1,
        )
        for model, vector in expected.items():
            assert get_vectors_by_model(pipeline)[model]["张三"] == pytest.approx(vector, abs=1e-3)
        rows = pipeline.engine.ids.get_rows(["new", "v0", "v4", "v6"])
        assert pipeline.engine.view.is_pending(rows).all()
        recent_neighbours = pipeline.engine.ranker.activity.records["partners"][rows[1]]
        vertex_ids = pipeline.engine.ids.vertex_ids[recent_neighbours[recent_neighbours > 0] - 1]
        assert set(vertex_ids) == {"new", "张三", "v1", "v11"}
        train_until_idle(pipeline)
    with StateReader.open_state(tmp_path) as reader:
        marker = json.loads((tmp_path / "ripplewalk.json").read_text())
        assert reader.origin.format_version == marker["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("sample", ["fixture", "new"])
def test_format_2_keeps_relations_tombstones_and_the_rankers_weights(sample, tmp_path):
    if sample == "new":
        write_sample_state(tmp_path)
    else:
        shutil.unpack_archive(FIXTURES / "format-2.tar.gz", tmp_path, filter="data")
    with StateReader.open_state(tmp_path) as reader:
        [(_, ranker)] = reader.rocks.scan_prefix(schema.RANKER)
    with open_test_pipeline(tmp_path) as pipeline:
        graph = get_edge_map(pipeline)
        assert graph["v2", "v3"] == (1.5, 1002.0)
        assert (graph["v2", "v3", "liked"], graph["v7", "v8", "liked"]) == ((4, 1020), (3, 1030))
        weights = schema.unpack(ranker, type=schema.RankerState).parameters
        assert pipeline.engine.ranker.parameters.tobytes() == weights
        late = build_test_batch(("v5", "v0"), ("v5", "v1"), source="edges:1")
        late = replace(late, timestamps=np.array([1999.0, 2001.0]))
        assert pipeline.store.tombstones.find_outdated_events(late).tolist() == [True, False]


def test_non_finite_value_is_not_stored(tmp_path):
    finite_vectors = write_trained_state(tmp_path, build_ring_edges(10))
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(("v3", "v7")))
    train_until_idle(pipeline)
    pipeline.engine.table.columns["line2"][3, 1, 5] = np.inf
    with pytest.raises(RipplewalkError, match="line2 of the vertex 'v3' is not finite"), pipeline:
        pass
    with open_test_pipeline(tmp_path) as pipeline:
        assert get_vectors_by_model(pipeline) == finite_vectors
        assert pipeline.engine.graph.edge_count == 11


class TestSettings:
    def test_unset_settings_keep_their_saved_values(self, tmp_path):
        initial_settings = {"dimensions": 16, "models": ["deepwalk"], "deepwalk": {"walks": 7}}
        write_trained_state(
            tmp_path,
            build_ring_edges(5),
            graph={"directed": True, "expire_after": 60},
            **initial_settings,
        )
        with open_test_pipeline(tmp_path, deepwalk={"window": 2}) as pipeline:
            settings = pipeline.engine.settings
        assert (settings.dimensions, settings.models) == (16, ["deepwalk"])
        assert (settings.deepwalk.walks, settings.deepwalk.window) == (7, 2)
        assert (settings.graph.directed, settings.graph.expire_after) == (True, None)

    def test_changed_default_does_not_affect_an_existing_state(self, tmp_path):
        class ChangedDefaults(EngineSettings):
            dimensions: int = 16

        write_trained_state(tmp_path, build_ring_edges(5))
        with open_pipeline(tmp_path, ChangedDefaults(threads=1), MEMORY_LIMIT) as pipeline:
            assert pipeline.engine.settings.dimensions == 128

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"dimensions": 16}, "dimensions is 16, but .* created with 128.*rebuild"),
            ({"graph": {"directed": True}}, "graph.directed is true, but .* created with false"),
            ({"deepwalk": {"objective": "hierarchical"}}, "deepwalk.objective is"),
        ],
    )
    def test_unsupported_change_is_rejected_with_the_setting_name(self, tmp_path, change, message):
        write_trained_state(tmp_path, build_ring_edges(5))
        with pytest.raises(UsageError, match=message):
            open_test_pipeline(tmp_path, **change)
        open_test_pipeline(tmp_path).close()

    def test_enabled_model_trains_from_the_stored_graph(self, tmp_path):
        cliques = [(f"{c}{i}", f"{c}{j}") for c in "ab" for i in range(8) for j in range(i)]
        old = write_trained_state(tmp_path, [*cliques, ("a0", "b0")], models=["deepwalk"])
        both = {"models": ["deepwalk", "line1"]}
        # Rows with the new model's table are written, but the checkpoint does not finish.
        pipeline = open_test_pipeline(tmp_path, **both)
        assert get_vectors_by_model(pipeline)["deepwalk"] == old["deepwalk"]
        for _ in range(5):
            pipeline.store.checkpointer.run_step()
        assert pipeline.store.head.checkpoint.number == 1
        pipeline.close()
        with StateReader.open_state(tmp_path) as reader:
            assert reader.count_pending_vertices() == 16
        with open_test_pipeline(tmp_path) as pipeline:
            assert pipeline.engine.pending_count == 16
            train_until_idle(pipeline)
        with StateReader.open_state(tmp_path) as reader:
            ids, vectors, trained = reader.read_embeddings("line1")
            assert reader.count_pending_vertices() == 0 and trained.all()
        similarities = vectors @ vectors.T - 1e9 * np.eye(16)
        assert [ids[row][0] for row in similarities.argmax(1)] == [name[0] for name in ids]

    def test_reenabled_model_is_retrained(self, tmp_path):
        old = write_trained_state(tmp_path, build_ring_edges(9))
        with open_test_pipeline(tmp_path, models=["line1"]) as pipeline:
            assert pipeline.engine.pending_count == 0
            assert get_vectors_by_model(pipeline) == {"line1": old["line1"]}
        with open_test_pipeline(tmp_path, models=["line1", "line2"]) as pipeline:
            assert pipeline.engine.pending_count == 9


class TestRejects:
    def test_weight_overflow_rejects_only_that_event(self, tmp_path):
        with open_test_pipeline(tmp_path) as pipeline:
            pipeline.apply_batch(build_test_batch(("a", "b", 9e29), ("a", "b", 9e29), ("b", "c")))
            assert (pipeline.store.counters.applied, pipeline.store.counters.rejected) == (2, 1)
        [reject] = read_rejects(tmp_path)
        assert reject.offset == 1 and "sum" in reject.reason

    @pytest.mark.parametrize("size", [3, 50_000])
    def test_only_the_newest_of_many_rejects_are_stored(self, tmp_path, size):
        raw = b"x" * size
        for start in range(0, 24_000, 8000):
            with open_test_pipeline(tmp_path) as pipeline:
                new_rejects = [
                    Reject(index, "bad \ud800", raw) for index in range(start, start + 8000)
                ]
                pipeline.apply_batch(build_test_batch(rejects=new_rejects))
        kept = read_rejects(tmp_path)
        assert pipeline.store.counters.rejected == 24_000
        assert [reject.offset for reject in kept] == list(range(24_000 - len(kept), 24_000))
        assert 1000 < len(kept) <= rejects.MAX_REJECTS
        assert sum(reject.byte_count for reject in kept) <= rejects.MAX_BYTES

    def test_erase_deletes_rejects_that_contain_the_id(self, tmp_path):
        raws = [b'{"user":7}', b'{"user":77}', rb'{"src":"\u5f20\u4e09"}', "x 张三".encode(), b"{"]
        with open_test_pipeline(tmp_path) as pipeline:
            pipeline.apply_batch(
                build_test_batch(
                    rejects=[Reject(index, "bad", raw) for index, raw in enumerate(raws)]
                )
            )
        with open_test_pipeline(tmp_path, id_prefixes=["u"]) as pipeline:
            pipeline.apply_batch(
                build_test_batch(
                    build_erase_event("u7"),
                    build_erase_event("张三"),
                    rejects=[Reject(5, "id '7'", b"")],
                )
            )
        assert [reject.offset for reject in read_rejects(tmp_path)] == [1, 4]

    def test_erase_keeps_a_reject_whose_unquoted_reason_contains_the_id(self, tmp_path):
        reject = Reject(1, "the edge's weight must be above 0", b"bob carl -1")
        with open_test_pipeline(tmp_path) as pipeline:
            pipeline.apply_batch(
                build_test_batch(
                    build_erase_event("0"), build_erase_event("weight"), rejects=[reject]
                )
            )
        assert len(read_rejects(tmp_path)) == 1

    def test_bulk_erase_reads_each_reject_once(self, tmp_path, monkeypatch):
        ids = [f"{index}.*" if index % 2 else f"é\\E(long|{index})" for index in range(3000)]
        kept = [Reject(index, "bad", b"\xff" + name.encode()) for index, name in enumerate(ids)]
        text, reads = rejects.StoredReject.text.fget, []
        with open_test_pipeline(tmp_path) as pipeline:
            pipeline.apply_batch(build_test_batch(rejects=kept))
            counted = property(lambda reject: reads.append(1) or text(reject))
            monkeypatch.setattr(rejects.StoredReject, "text", counted)
            pipeline.apply_batch(build_test_batch(*map(build_erase_event, ids[10:])))
        assert len(reads) <= 2 * len(kept)  # allows one more read per reject
        assert [reject.offset for reject in read_rejects(tmp_path)] == list(range(10))


@pytest.mark.parametrize("next_action", ["stop", "crash", "run on"])
def test_erased_vertex_is_purged_from_the_files(tmp_path, next_action):
    secret = "Zq8#kW2!pL5@xN9$"

    def read_files():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(
            build_test_batch(
                *build_ring_edges(20), (secret, "v0"), rejects=[Reject(1, "bad", secret.encode())]
            )
        )
        train_until_idle(pipeline)
        erased_values = [secret.encode(), pipeline.engine.table.columns["deepwalk"][20].tobytes()]
    assert all(value in read_files() for value in erased_values)
    pipeline = open_test_pipeline(tmp_path)
    pipeline.apply_batch(build_test_batch(build_erase_event(secret)))
    if next_action == "crash":
        pipeline.store.commit_changes()
        pipeline.close()
        pipeline = open_test_pipeline(tmp_path)
    if next_action == "run on":
        train_until_idle(pipeline)
        wait_until(lambda: not pipeline.run_maintenance() and pipeline.store.head.purged)
    else:
        pipeline.store.flush()
    pipeline.close()
    assert not any(value in read_files() for value in erased_values)
