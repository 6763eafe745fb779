import numpy as np
import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.snapshot.formats import WRITERS, Chunk, SnapshotLayout, SnapshotOutput
from ripplewalk.stream.evaluate.external_vectors import read_external_vectors
from tests.support import word2vec

pytestmark = pytest.mark.fast

VECTORS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
FILES = {
    "npy": "m.npy",
    "word2vec": "m.txt",
    "word2vec-binary": "m.bin",
    "parquet": "vectors.parquet",
}


@pytest.mark.parametrize("file_format", FILES)
def test_every_snapshot_format_round_trips(tmp_path, file_format):
    ids = ["007", "a b", "张三", "50%20"]
    chunk = Chunk(ids, {"m": VECTORS}, np.ones(4, np.int64), np.ones(4))
    WRITERS[file_format](
        SnapshotOutput(tmp_path), SnapshotLayout(4, {"m": 3}, lambda: None), [chunk]
    )
    (tmp_path / "manifest.json").touch()
    [embedding] = read_external_vectors(tmp_path / FILES[file_format])
    assert embedding.ids == ids and (embedding.vectors == VECTORS).all()


@pytest.mark.parametrize("name", ["gensim.txt", "gensim.emb", "gensim.bin"])
def test_reads_files_written_by_gensim(name):
    [embedding] = read_external_vectors(word2vec.FIXTURE_DIRECTORY / name)
    assert embedding.ids == word2vec.WORDS and (embedding.vectors == word2vec.VECTORS).all()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.txt", b"a 1 2\nb 1\n", "number of columns"),
        ("v.txt", b"a 1 2\nb 1 nan\n", "'b' is not finite"),
        ("v.txt", b"a 1 2\na 1 3\n", "duplicate ids"),
        ("v.txt", b"3 2\na 1 2\n", "declares shape 3 by 2"),
        ("v.txt", b"", "empty"),
        ("v.csv", b"a,1,2\n", "space-separated"),
        ("v.bin", b"2 1\na \0\0\0\0\nb \0", "ends after 1 of 2"),
        ("v.bin", b"a \0\0\0\0", "first line"),
        ("v.bin", b"1 1\na \0\0\0\0\nb \0\0\0\0\n", "more than the 1 "),
        ("v.npy", b"", "v.npy"),
        ("v.parquet", b"no", "v.parquet"),
    ],
)
def test_invalid_file_error_reports_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_external_vectors(tmp_path / name)


def test_rejects_ids_json_that_is_not_a_list(tmp_path):
    np.save(tmp_path / "v.npy", VECTORS[:2])
    (tmp_path / "ids.json").write_text('{"a": 1, "b": 0}')
    with pytest.raises(UsageError, match="must be a list"):
        read_external_vectors(tmp_path / "v.npy")
