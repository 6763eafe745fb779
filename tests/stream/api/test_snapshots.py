import json
import shutil
import tarfile
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from ripplewalk import RipplewalkError, UsageError, load_snapshot
from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.engine.snapshot.sources import export_snapshot
from tests.support.states import (
    build_erase_event,
    build_remove_event,
    build_test_batch,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
    write_trained_state,
)

pytestmark = pytest.mark.fast

FORMATS = get_args(Format)
SPECIAL_IDS = ["a b", "50%20", "张三", "007", " ", "two\nlines", "\ufeff", "\x85", "=1+1", "#"]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Return a directory with one snapshot for each format, and the vectors by model and id."""
    directory = tmp_path_factory.mktemp("exports")
    with open_test_pipeline(directory / "state", dimensions=16) as pipeline:
        edges = [(vertex_id, "hub") for vertex_id in [*SPECIAL_IDS, "isolated"]]
        pipeline.apply_batch(build_test_batch(*edges))
        train_until_idle(pipeline)
        pipeline.apply_batch(
            build_test_batch(build_remove_event("isolated", "hub"), ("untrained", "hub"))
        )
        expected = get_vectors_by_model(pipeline)
    for file_format in FORMATS:
        export_snapshot(directory / "state", directory / file_format, file_format, context=True)
    return directory, expected


@pytest.fixture
def snapshot_directory(exports, tmp_path):
    return shutil.copytree(exports[0] / "npy", tmp_path / "out")


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_format_round_trips(exports, file_format):
    directory = exports[0] / file_format
    space_id = json.loads((directory / "manifest.json").read_text())["space_id"]
    for model, expected in exports[1].items():
        embeddings = load_snapshot(str(directory), model)
        assert dict(zip(embeddings.ids, embeddings.vectors.tolist(), strict=True)) == expected
        assert (embeddings.model, embeddings.space_id) == (model, space_id)
        assert (embeddings.isolated, embeddings.untrained) == (["isolated"], ["untrained"])
        assert embeddings.vectors.dtype == np.float32 and embeddings.vectors.flags.writeable
    assert load_snapshot(directory).model == "deepwalk"
    expected_context = np.load(exports[0] / "npy" / "line2_context.npy")
    assert np.array_equal(load_snapshot(directory, "line2_context").vectors, expected_context)


def test_reads_every_format_of_release_0_2_0(tmp_path):
    with tarfile.open(Path(__file__).with_name("fixtures") / "snapshots-0.2.0.tar.gz") as archive:
        archive.extractall(tmp_path)
    expected_ids = json.loads((tmp_path / "npy" / "ids.json").read_bytes())
    for file_format in ("npy", "word2vec", "word2vec-binary", "parquet"):
        for model in ("line", "deepwalk_context"):
            embeddings = load_snapshot(tmp_path / file_format, model)
            assert (embeddings.ids, embeddings.untrained) == (expected_ids, ["new"])
            assert np.array_equal(embeddings.vectors, np.load(tmp_path / "npy" / f"{model}.npy"))


def test_integer_ids_and_empty_snapshots(tmp_path):
    write_trained_state(tmp_path / "state", [("-1", "20")], dimensions=16)
    export_snapshot(tmp_path / "state", tmp_path / "out")
    assert load_snapshot(tmp_path / "out", id_type=int).ids == [-1, 20]
    with open_test_pipeline(tmp_path / "state") as pipeline:
        pipeline.apply_batch(build_test_batch(build_erase_event("-1"), build_erase_event("20")))
    for file_format in FORMATS:
        export_snapshot(tmp_path / "state", tmp_path / "out", file_format)
        assert load_snapshot(tmp_path / "out").vectors.shape == (0, 16)


def test_snapshots_directory_resolves_to_latest(snapshot_directory, tmp_path):
    (tmp_path / "latest").symlink_to(snapshot_directory.name)
    expected = np.load(snapshot_directory / "deepwalk.npy")
    for path in (tmp_path, tmp_path / "latest"):
        assert np.array_equal(load_snapshot(path).vectors, expected)


def test_invalid_arguments_are_refused(snapshot_directory):
    with pytest.raises(UsageError, match="unknown model 'glove'; available models: deepwalk, "):
        load_snapshot(snapshot_directory, "glove")
    with pytest.raises(UsageError, match="'a b' is not a canonical integer"):
        load_snapshot(snapshot_directory, id_type=int)
    with pytest.raises(UsageError, match="id_type must be"):
        load_snapshot(snapshot_directory, id_type=float)


def test_path_that_is_not_a_snapshot_is_refused(snapshot_directory, exports, tmp_path):
    (tmp_path / "until-20270101T000000Z").mkdir()
    (snapshot_directory / "manifest.json").write_text('{"kind": "ripplewalk snap')
    for path, message in [
        (tmp_path / "missing", "does not exist"),
        (snapshot_directory / "deepwalk.npy", "is not a directory"),
        (exports[0] / "state", "it has no manifest.json"),
        (snapshot_directory, "manifest.json is truncated"),
        (tmp_path, "pass one, such as .*until-20270101T000000Z"),
        ("gs://bucket/out", "a local directory or s3://"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_snapshot(path)


@pytest.mark.parametrize(
    ("file_format", "name"),
    [
        ("npy", "deepwalk.npy"),
        ("npy", "ids.json"),
        ("word2vec", "deepwalk.txt"),
        ("word2vec-binary", "deepwalk.bin"),
        ("parquet", "vectors.parquet"),
    ],
)
def test_truncated_or_missing_file_is_named(exports, tmp_path, file_format, name):
    directory = shutil.copytree(exports[0] / file_format, tmp_path / "out")
    (directory / name).write_bytes((directory / name).read_bytes()[:-3])
    with pytest.raises(RipplewalkError, match=f"{name} does not match its checksum"):
        load_snapshot(directory)
    (directory / name).unlink()
    with pytest.raises(RipplewalkError, match=f"No such file.*{name}"):
        load_snapshot(directory)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "hdf5"}, "hdf5"),
        ({"vertices": 3}, r"declares shape \(3, 16\)"),
        ({"checksums": {}}, "does not list deepwalk.npy"),
    ],
)
def test_inconsistent_manifest_is_refused(snapshot_directory, fields, message):
    manifest_path = snapshot_directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | fields))
    with pytest.raises(RipplewalkError, match=message):
        load_snapshot(snapshot_directory)
