"""Tests of format migrations and of the state rewrite that reclaims free rows."""

import shutil
from itertools import count
from pathlib import Path

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.pipeline.opening import open_pipeline, rebuild_state
from ripplewalk.engine.runtime.directories import LOCK_FILE
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.backup import create_backup
from ripplewalk.engine.store.reader import StateReader
from tests.support.states import (
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_edge_map,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
)

FIXTURES = Path(__file__).parent / "fixtures"


def unpack_fixture(name, directory):
    shutil.unpack_archive(FIXTURES / f"{name}.tar.gz", directory, filter="data")
    return directory


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != LOCK_FILE)
    return {path: path.read_bytes() for path in paths}


def read_summary(directory):
    with StateReader.open_state(directory) as reader:
        ids, vectors, trained = reader.read_embeddings("line")
        metadata = (
            reader.space_id,
            reader.positions,
            reader.read_rejects(),
            reader.count_pending_vertices(),
        )
        return get_edge_map(reader), ids, vectors.ravel().tolist(), trained.tolist(), metadata


def round_summary(summary):
    """Return the expected summary of a format 1 state after its vectors are rounded to float16."""
    graph, ids, vectors, *metadata = summary
    return graph, ids, pytest.approx(vectors, rel=2**-10, abs=1e-7), *metadata


def test_format_1_times_are_converted_to_seconds_and_expire(tmp_path):
    """The fixture has format 1 times in seconds, ms and us. It must never be regenerated."""
    expected = {("a", "s"): (1, 1.7e9), ("a", "ms"): (1, 1.7e9 + 1), ("a", "us"): (1, 1.7e9 + 2)}
    with StateReader.open_state(unpack_fixture("format-1-times", tmp_path)) as reader:
        assert get_edge_map(reader) == expected
    with open_test_pipeline(tmp_path, graph={"expire_after": 60}) as pipeline:
        assert get_edge_map(pipeline) == expected
        pipeline.apply_batch(build_test_batch(*[("x", "y", 1.0, 1.75e9)] * 15))
        pipeline.store.expiry_clock.update_lags({})
        pipeline.expire_edges()
        assert list(get_edge_map(pipeline)) == [("x", "y")]


def test_reading_or_rejecting_format_1_modifies_no_files(tmp_path):
    old = unpack_fixture("format-1", tmp_path / "old")
    before = read_files(old)
    create_backup(old, tmp_path / "copy")
    assert read_summary(tmp_path / "copy") == round_summary(read_summary(old))
    with pytest.raises(UsageError, match="dimensions"):
        open_test_pipeline(old, dimensions=32)
    assert read_files(old) == before


class SimulatedCrash(BaseException):
    pass


def test_migration_interrupted_at_any_step_loses_no_data(tmp_path, monkeypatch):
    expected = round_summary(read_summary(unpack_fixture("format-1", tmp_path / "whole")))
    for last_step in count():
        directory, steps = unpack_fixture("format-1", tmp_path / str(last_step)), count()

        def inject_crash(operation, steps=steps, last_step=last_step):
            def run_operation_or_crash(*arguments, **options):
                if next(steps) >= last_step:
                    raise SimulatedCrash
                return operation(*arguments, **options)

            return run_operation_or_crash

        with monkeypatch.context() as patch:
            for name in ("unlink", "rename", "replace"):
                patch.setattr(Path, name, inject_crash(getattr(Path, name)))
            try:
                open_test_pipeline(directory).close()
                break
            except SimulatedCrash:
                pass
        assert read_summary(directory) == expected
        open_test_pipeline(directory).close()
        assert read_summary(directory) == expected
        assert all(path.is_file() for path in directory.iterdir())
    assert last_step > 10
    with StateReader.open_state(directory) as reader:
        assert reader.origin.format_version == 3


@pytest.mark.parametrize("objective", ["negative", "hierarchical"])
@pytest.mark.parametrize("checkpointed", [True, False])
def test_free_rows_are_reclaimed_on_open(tmp_path, objective, checkpointed):
    pipeline = open_test_pipeline(
        tmp_path, dimensions=16, deepwalk={"objective": objective, "walks": 2}
    )
    remaining_edges = [(f"v{index}", f"v{index + 100}", 2.0, 5.0) for index in range(50, 2900, 100)]
    pipeline.apply_batch(build_test_batch(*build_ring_edges(3000), *remaining_edges))
    train_until_idle(pipeline)
    pipeline.store.flush()
    pipeline.apply_batch(
        build_test_batch(
            *(build_erase_event(f"v{index}") for index in range(3000) if index % 100 != 50)
        )
    )
    pipeline.store.flush() if checkpointed else pipeline.store.commit_changes()
    before = get_edge_map(pipeline), get_vectors_by_model(pipeline), pipeline.store.origin.space_id
    pipeline.close()
    with open_test_pipeline(tmp_path) as pipeline:
        assert (
            get_edge_map(pipeline),
            get_vectors_by_model(pipeline),
            pipeline.store.origin.space_id,
        ) == before
        assert pipeline.engine.training_queue.pending_amounts[
            pipeline.engine.ids.get_rows(list(before[1]["line"]))
        ].all()
        train_until_idle(pipeline)
    with open_test_pipeline(tmp_path) as pipeline:
        assert (pipeline.engine.ids.row_count, get_edge_map(pipeline)) == (30, before[0])


def test_state_with_free_rows_opens_and_rebuilds_under_a_lower_memory_limit(tmp_path):
    with open_test_pipeline(tmp_path / "old") as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(5000)))
        pipeline.apply_batch(
            build_test_batch(*(build_erase_event(f"v{index}") for index in range(4990)))
        )
    settings, limit = EngineSettings(threads=1), 4 << 20  # 4 MiB holds about 1,500 vertices
    rebuild_state(tmp_path / "old", tmp_path / "new", settings, limit)
    for name in ("old", "new"):
        with open_pipeline(tmp_path / name, settings, limit) as pipeline:
            assert (len(pipeline.engine.ids), pipeline.engine.graph.edge_count) == (10, 9)


def test_backup_omits_a_vertex_whose_erase_is_only_in_the_log(tmp_path):
    secret = "Zq8#kW2!pL5@xN9$"
    with open_test_pipeline(tmp_path / "live") as pipeline:
        pipeline.apply_batch(build_test_batch(*build_ring_edges(20), (secret, "v0")))
        train_until_idle(pipeline)
        pipeline.store.flush()
        erased_values = [secret.encode(), pipeline.engine.table.columns["deepwalk"][20].tobytes()]
        create_backup(pipeline.store.directory, tmp_path / "before")
        pipeline.apply_batch(build_test_batch(build_erase_event(secret)))
        pipeline.store.commit_changes()
        create_backup(pipeline.store.directory, tmp_path / "after")
    for name, expected in (("before", [True, True]), ("after", [False, False])):
        data = b"".join(read_files(tmp_path / name).values())
        assert [value in data for value in erased_values] == expected
