"""gensim's skip-gram. `benchmarks.retrain` runs this module in the peers' environment:

python -m benchmarks.word2vec INPUT.npz OUTPUT.npz OPTIONS_JSON
"""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from gensim.models import Word2Vec


def train_word2vec(
    walks: np.ndarray,
    vertex_count: int,
    options: dict[str, Any],
    visit_counts: np.ndarray | None = None,
) -> dict[str, Any]:
    words = np.arange(vertex_count).astype(str).astype(object)

    class Sentences:
        def __iter__(self) -> Iterator[list[str]]:
            return (words[walk].tolist() for walk in walks)

    model = Word2Vec(min_count=0, sg=1, **options)
    if visit_counts is not None:
        model.build_vocab_from_freq(dict(zip(words, visit_counts.tolist(), strict=True)))
    else:
        model.build_vocab(Sentences())
    start_time = time.process_time()
    model.train(Sentences(), total_examples=len(walks), epochs=1)
    cpu_seconds = time.process_time() - start_time
    vectors = np.zeros((vertex_count, model.vector_size), np.float32)
    vectors[list(map(int, model.wv.index_to_key))] = model.wv.vectors
    return {"vectors": vectors, "cpu_seconds": cpu_seconds}


if __name__ == "__main__":
    input_path, output_path, options_json = sys.argv[1:]
    with np.load(input_path) as arrays:
        np.savez(output_path, **train_word2vec(**arrays, options=json.loads(options_json)))
