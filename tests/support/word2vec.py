"""word2vec files that gensim wrote. gensim does not install on Python 3.14, so they are committed.

To regenerate them: make peers && .peers/bin/python -m tests.support.word2vec
"""

from pathlib import Path

import numpy as np

FIXTURE_DIRECTORY = Path(__file__).with_name("word2vec_files")
WORDS = ["007", "#a", "张三", "50%20"]
VECTORS = np.array(
    [[0.1, -2.5, 1e-7], [0, 1, -1], [1 / 3, 12345.678, -0.02], [3e12, 0.5, 10]], np.float32
)


def read_word2vec(path):
    """Return the words and vectors. This strict reader shares no code with the product's."""
    header, content = path.read_bytes().split(b"\n", 1)
    row_count, dimensions = map(int, header.split(b" "))
    words, vectors = [], np.empty((row_count, dimensions), np.float32)
    for vector in vectors:
        word, content = content.split(b" ", 1)
        words.append(word.decode())
        if path.suffix == ".bin":  # word2vec writes a newline after each vector; gensim does not
            vector[:] = np.frombuffer(content, "<f4", dimensions)
            content = content[vector.nbytes :].removeprefix(b"\n")
        else:
            line, content = content.split(b"\n", 1)
            vector[:] = [float(value) for value in line.split(b" ")]
    assert not content
    return words, vectors


def write_fixtures():
    from gensim.models import KeyedVectors

    keyed_vectors = KeyedVectors(VECTORS.shape[1])
    keyed_vectors.add_vectors(WORDS, VECTORS)
    FIXTURE_DIRECTORY.mkdir(exist_ok=True)
    keyed_vectors.save_word2vec_format(FIXTURE_DIRECTORY / "gensim.txt")
    keyed_vectors.save_word2vec_format(FIXTURE_DIRECTORY / "gensim.emb", write_header=False)
    keyed_vectors.save_word2vec_format(FIXTURE_DIRECTORY / "gensim.bin", binary=True)


if __name__ == "__main__":
    write_fixtures()
