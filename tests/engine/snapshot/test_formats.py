import csv
import hashlib
import json
import re
import time
from urllib.parse import unquote

import numpy as np
import pyarrow.parquet as pq
import pytest

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.snapshot.formats import (
    WRITERS,
    Chunk,
    SnapshotLayout,
    SnapshotOutput,
    escape_cell,
    escape_word,
)
from ripplewalk.engine.snapshot.sources import export_snapshot
from tests.support import word2vec
from tests.support.states import (
    build_erase_event,
    build_ring_edges,
    build_test_batch,
    get_vectors_by_model,
    open_test_pipeline,
    train_until_idle,
    write_trained_state,
)

SPECIAL_IDS = [
    "007",
    "a b",
    "a%20b",
    "50%",
    "张三",
    "tab\t",
    "two\nlines",
    "cr\r",
    '"q",',
    "\u2028",
    "\x00",
]
SPECIAL_IDS += ["-1", "@ann", "=1+1", "'=1+1", "+cmd|x!A0", "x" * 1024]
MODELS = ["deepwalk", "line1", "line2", "line"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a state with special ids, a free row and an untrained vertex, and its vectors."""
    directory = tmp_path_factory.mktemp("source")
    with open_test_pipeline(directory) as pipeline:
        pipeline.apply_batch(
            build_test_batch(
                *build_ring_edges(20),
                *((name, "v0", 0.1) for name in SPECIAL_IDS),
                ("isolated", "isolated"),
            )
        )
        pipeline.apply_batch(build_test_batch(build_erase_event("v10"), position={"offset": 9}))
        train_until_idle(pipeline)
        return directory, get_vectors_by_model(pipeline)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr("ripplewalk.engine.store.reader.CHUNK_ROWS", 7)
    monkeypatch.setattr("ripplewalk.engine.snapshot.formats._ROW_GROUP_BYTES", 30_000)


def read_json(path):
    return json.loads(path.read_bytes())


def test_npy_export_matches_vectors(source, tmp_path):
    directory, expected = source
    export_snapshot(directory, tmp_path)
    ids = read_json(tmp_path / "ids.json")
    for model in MODELS:
        vectors = np.load(tmp_path / f"{model}.npy")
        assert vectors.dtype == np.float32
        assert dict(zip(ids, vectors.tolist(), strict=True)) == expected[model]
    assert read_json(tmp_path / "untrained.json") == ["isolated"]


@pytest.mark.parametrize(("name", "suffix"), [("word2vec", "txt"), ("word2vec-binary", "bin")])
def test_word2vec_export_matches_vectors(source, tmp_path, name, suffix):
    directory, expected = source
    export_snapshot(directory, tmp_path, name)
    for model in MODELS:
        words, vectors = word2vec.read_word2vec(tmp_path / f"{model}.{suffix}")
        ids = list(map(unquote, words))
        assert ids == read_json(tmp_path / "ids.json")
        assert dict(zip(ids, vectors.tolist(), strict=True)) == expected[model]
        assert {"007", "张三", "50%"} <= set(words)


@pytest.mark.parametrize("name", ["gensim.txt", "gensim.bin"])
def test_reference_reader_reads_files_written_by_gensim(name):
    words, vectors = word2vec.read_word2vec(word2vec.FIXTURE_DIRECTORY / name)
    assert words == word2vec.WORDS and (vectors == word2vec.VECTORS).all()


def test_word2vec_binary_matches_gensim_apart_from_newlines(tmp_path):
    words = word2vec.WORDS[:3]  # the last word would be percent-encoded
    chunk = Chunk(words, {"m": word2vec.VECTORS[:3]}, np.ones(3, np.int64), np.ones(3))
    WRITERS["word2vec-binary"](
        SnapshotOutput(tmp_path), SnapshotLayout(3, {"m": 3}, lambda: None), [chunk]
    )
    expected = (word2vec.FIXTURE_DIRECTORY / "gensim.bin").read_bytes().split(b"\n", 1)[1]
    expected = expected[: expected.index(b"50%20 ")]
    for word in words[1:]:
        expected = expected.replace(word.encode(), b"\n" + word.encode())
    assert (tmp_path / "m.bin").read_bytes() == b"3 3\n" + expected + b"\n"


def test_parquet_export_matches_vectors_and_metadata(source, tmp_path):
    directory, expected = source
    export_snapshot(directory, tmp_path, "parquet")
    assert pq.ParquetFile(tmp_path / "vectors.parquet").num_row_groups > 1
    rows = {row["id"]: row for row in pq.read_table(tmp_path / "vectors.parquet").to_pylist()}
    for model in MODELS:
        assert {name: row[model] for name, row in rows.items()} == expected[model]
    assert list(rows) == list(expected["line"])
    assert [rows[name]["degree"] for name in ("v0", "v9", "isolated")] == [
        2 + len(SPECIAL_IDS),
        1,
        0,
    ]
    assert rows["isolated"]["trained_at"] is None
    space_id = json.loads((tmp_path / "manifest.json").read_bytes())["space_id"]
    assert {row["space_id"] for row in rows.values()} == {space_id}
    assert 0 <= time.time() - rows["v0"]["trained_at"].timestamp() < 3600


def test_export_includes_context_vectors(source, tmp_path):
    manifest = export_snapshot(source[0], tmp_path, context=True)
    assert set(manifest["models"]) == {*MODELS, "deepwalk_context", "line2_context"}
    with open_test_pipeline(source[0]) as pipeline:
        rows = pipeline.engine.ids.get_rows(read_json(tmp_path / "ids.json"))
        expected = pipeline.engine.view.get_context_vectors("line2", rows)
    np.testing.assert_array_equal(np.load(tmp_path / "line2_context.npy"), expected)


def test_edges_csv_round_trips_and_escapes_formulas(source, tmp_path):
    export_snapshot(source[0], tmp_path, edges=True)
    with (tmp_path / "edges.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert (header, len(rows)) == (["src", "dst", "weight"], 19 + len(SPECIAL_IDS))
    cells = [dst for _, dst, weight in rows if weight == "0.1"]
    assert set(cells) - set(SPECIAL_IDS) == {"''=1+1", "'+cmd|x!A0"} and "=1+1" not in cells
    documented_pattern = r"(?s)^'(?='*(?:[=\t\r]|[-+@].*[^\w.-]))"
    assert [re.sub(documented_pattern, "", cell) for cell in cells] == SPECIAL_IDS


def test_escapes_are_reversible():
    rng = np.random.default_rng(0)
    ids = {"".join(rng.choice(list("%20a '=-(\n\u00a0"), rng.integers(1, 6))) for _ in range(5000)}
    assert all(unquote(escape_word(name)) == name for name in ids)
    assert all(escape_word(name).split() == [escape_word(name)] for name in ids)
    assert len(set(map(escape_cell, ids))) == len(ids)


def test_manifest_has_checksums_counts_and_positions(source, tmp_path):
    export_snapshot(source[0], tmp_path, edges=True)
    manifest = read_json(tmp_path / "manifest.json")
    assert manifest["checksums"] == {
        path.name: "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()
        for path in tmp_path.iterdir()
        if path.name != "manifest.json"
    }
    counts = [manifest[name] for name in ("vertices", "pending_vertices", "untrained_vertices")]
    assert counts == [20 + len(SPECIAL_IDS), 0, 1]
    assert manifest["positions"] == {"edges:0": {"offset": 9}}
    assert manifest["settings"]["dimensions"] == 128


@pytest.mark.parametrize("name", WRITERS)
def test_empty_state_exports_in_every_format(tmp_path, name):
    write_trained_state(tmp_path / "state", [])
    assert export_snapshot(tmp_path / "state", tmp_path / "out", name, edges=True)["vertices"] == 0
    if name == "npy":
        assert np.load(tmp_path / "out/line.npy").shape == (0, 256)
        assert read_json(tmp_path / "out/ids.json") == []


def test_export_overwrites_only_snapshot_directories(source, tmp_path):
    target = tmp_path / "out"
    export_snapshot(source[0], target)
    export_snapshot(source[0], target, "parquet")
    assert {path.name for path in target.iterdir()} == {
        "manifest.json",
        "ranker.npz",
        "vectors.parquet",
    }
    (target / "notes.txt").write_text("mine")
    for invalid_target in (target, target / "notes.txt", tmp_path, source[0], source[0] / "inside"):
        with pytest.raises(UsageError):
            export_snapshot(source[0], invalid_target)
    assert (target / "notes.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [target]


def test_failed_export_preserves_previous_snapshot(source, tmp_path):
    def raise_disk_full(done, total):
        assert read_json(tmp_path / "out/manifest.json") == before
        raise OSError(28, "No space left on device")

    before = export_snapshot(source[0], tmp_path / "out")
    with pytest.raises(RipplewalkError, match="No space left"):
        export_snapshot(source[0], tmp_path / "out", "parquet", report=raise_disk_full)
    assert read_json(tmp_path / "out/manifest.json") == before
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
