"""Tests of relation names, states that predate a relation, and relations in backups and exports."""

import numpy as np
import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ADD
from ripplewalk.engine.snapshot.sources import export_snapshot
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    build_erase_event,
    build_remove_event,
    build_test_batch,
    get_edge_map,
    open_test_pipeline,
)

pytestmark = pytest.mark.fast

SMALL_SETTINGS = {"dimensions": 16, "models": ["line1"]}
RELATIONS = ["bought", "wished"]


def make_add_event(src, dst, relation="", weight=1.0, time=np.nan):
    return src, dst, weight, time, ADD, relation


def test_edges_that_predate_a_relation_can_be_removed_by_its_name(tmp_path):
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(build_test_batch(make_add_event("a", "b"), make_add_event("a", "c")))
    with open_test_pipeline(tmp_path, relations=["wished"]) as pipeline:
        pipeline.apply_batch(
            build_test_batch(
                make_add_event("a", "b", "wished"), build_remove_event("a", "b", "wished")
            )
        )
        assert set(get_edge_map(pipeline)) == {("a", "b"), ("a", "c")}
    with open_test_pipeline(tmp_path, relations=["wished"]) as pipeline:
        pipeline.apply_batch(build_test_batch(build_remove_event("c", "a", "wished")))
        assert set(get_edge_map(pipeline)) == {("a", "b")}


def test_removal_by_relation_keeps_unnamed_edges_added_after_its_declaration(tmp_path):
    with open_test_pipeline(tmp_path, relations=["wished"], **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(build_test_batch(make_add_event("a", "b")))
    with open_test_pipeline(tmp_path, relations=["wished"]) as pipeline:
        assert (
            pipeline.apply_batch(
                build_test_batch(build_remove_event("a", "b", "wished"))
            ).missing_count
            == 1
        )
        assert set(get_edge_map(pipeline)) == {("a", "b")}


def test_single_relation_uses_no_extra_memory(tmp_path):
    used_memory = []
    for relation in ("", "bought"):
        with open_test_pipeline(
            tmp_path / f"-{relation}", relations=RELATIONS[::-1], **SMALL_SETTINGS
        ) as pipeline:
            pipeline.apply_batch(
                build_test_batch(
                    build_erase_event("x"),
                    *(make_add_event("hub", str(index), relation) for index in range(99)),
                )
            )
            used_memory.append(pipeline.engine.graph._arrays.pool.state["top"][0])
    assert used_memory[0] == used_memory[1]


def test_31_relations_are_supported_and_a_32nd_is_rejected(tmp_path):
    relation_names = [f"r{index}" for index in range(31)]
    edges = [
        make_add_event("hub", str(index), name)
        for index in range(9)
        for name in ("", *relation_names)
    ]
    with open_test_pipeline(tmp_path, relations=relation_names, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(build_test_batch(*edges, build_remove_event("hub", "3", "r30")))
    with pytest.raises(UsageError, match=r"cannot add relation 'more': .* at most 31"):
        open_test_pipeline(tmp_path, relations=["more"])
    with open_test_pipeline(tmp_path) as pipeline:
        assert len(get_edge_map(pipeline)) == len(edges) - 1
        assert len(pipeline.engine.view.get_neighbours(0, ["r30"])) == 8


def test_ranker_keeps_a_pair_until_its_last_relation_is_removed(tmp_path):
    with open_test_pipeline(tmp_path, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(
            build_test_batch(make_add_event("a", "b", "bought"), make_add_event("a", "b", "wished"))
        )
        for relation, is_linked in (("wished", True), ("bought", False)):
            pipeline.apply_batch(build_test_batch(build_remove_event("a", "b", relation)))
            assert pipeline.engine.ranker.view.has_edges(slice(2)).tolist() == [is_linked] * 2


def test_a_backup_and_an_export_keep_relations_from_blocks_and_from_the_log(tmp_path):
    with open_test_pipeline(tmp_path / "state", relations=RELATIONS, **SMALL_SETTINGS) as pipeline:
        pipeline.apply_batch(
            build_test_batch(
                ("gone", "a"),
                make_add_event("a", "b", "wished", 2, 7),
                make_add_event("a", "c", "wished"),
            )
        )
    pipeline = open_test_pipeline(tmp_path / "state")
    pipeline.apply_batch(
        build_test_batch(
            build_erase_event("gone"),
            make_add_event("b", "a", "bought", 5, 9),
            make_add_event("a", "b"),
        )
    )
    pipeline.store.commit_changes()
    expected = get_edge_map(pipeline)
    pipeline.close()
    create_backup(tmp_path / "state", tmp_path / "copy")
    with open_test_pipeline(tmp_path / "copy") as pipeline:
        assert get_edge_map(pipeline) == expected
        assert pipeline.engine.graph.edge_count == 2
    with StateReader.open_state(tmp_path / "state") as reader:
        assert np.concatenate(list(reader.read_edges()))[0].item()[2:4] == (8, 9)
        assert reader.compute_relation_totals()["wished"] == {"edges": 2, "total_weight": 3}
    manifest = export_snapshot(tmp_path / "state", tmp_path / "out", edges=True)
    assert (manifest["relations"], manifest["edges"]) == (["", "wished", "bought"], 2)
    lines = (tmp_path / "out/edges.csv").read_text().split()
    assert lines == [
        "src,dst,weight,relation",
        "a,b,1.0,",
        "a,b,2.0,wished",
        "a,b,5.0,bought",
        "a,c,1.0,wished",
    ]
