"""The manifest lists the settings that the vectors were trained with."""

from ripplewalk.engine.pipeline.opening import rebuild_state
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.snapshot.sources import export_snapshot
from tests.support.states import (
    MEMORY_LIMIT,
    build_ring_edges,
    open_test_pipeline,
    write_trained_state,
)


def export_walks(directory):
    manifest = export_snapshot(directory, directory.with_name("snapshot"))
    return manifest["settings"]["deepwalk"]["walks"], manifest["changed_settings"]


def test_manifest_keeps_the_trained_value_until_a_rebuild(tmp_path, caplog):
    directory = tmp_path / "state"
    write_trained_state(directory, build_ring_edges(5), deepwalk={"walks": 7})
    assert export_walks(directory) == (7, {})
    open_test_pipeline(directory, deepwalk={"walks": 9}).close()
    assert "deepwalk.walks is now 9, but the stored vectors were trained with 7" in caplog.text
    assert "ripplewalk rebuild" in caplog.text
    assert export_walks(directory) == (7, {"deepwalk.walks": [9]})
    # No vector was trained with walks=9.
    open_test_pipeline(directory, deepwalk={"walks": 7}).close()
    assert export_walks(directory) == (7, {})
    write_trained_state(directory, build_ring_edges(5, "w"), deepwalk={"walks": 9})
    open_test_pipeline(directory, deepwalk={"walks": 7}).close()
    assert export_walks(directory) == (7, {"deepwalk.walks": [9, 7]})
    rebuild_state(
        directory, tmp_path / "rebuilt", EngineSettings(deepwalk={"walks": 9}), MEMORY_LIMIT
    )
    assert export_walks(tmp_path / "rebuilt") == (9, {})


def test_value_that_trained_no_vector_is_not_recorded(tmp_path, caplog):
    directory = tmp_path / "state"
    open_test_pipeline(directory, models=["line1"], line={"samples": 5}).close()
    write_trained_state(directory, build_ring_edges(5), line={"samples": 6})
    changes = {"deepwalk": {"walks": 9}, "graph": {"repeats": "replace"}}
    write_trained_state(directory, build_ring_edges(5), models=["line1", "deepwalk"], **changes)
    assert export_walks(directory) == (9, {})
    assert "rebuild" not in caplog.text
