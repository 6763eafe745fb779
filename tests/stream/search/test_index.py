import numpy as np
import pytest

from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.search.index import BLOCK_SIZE, BLOCKS_PER_STEP, CodeIndex, _Codes
from tests.stream.web.spaces import FakeVectorView

pytestmark = pytest.mark.fast

ROW_COUNT = 4 * BLOCK_SIZE * BLOCKS_PER_STEP


def get_first_candidate(index, vectors, row):
    return index.find_candidates(vectors.matrix[row], 1, 1, None)[0]


@pytest.mark.parametrize("width", [32, 100, 128, 256])
def test_coarse_scan_finds_vector_among_random_vectors(width):
    """One faiss index type packs the coarse codes and another reads them."""
    vectors = l2_normalize(np.random.default_rng(0).normal(size=(10 * BLOCK_SIZE, width))).astype(
        np.float32
    )
    codes = _Codes(width, 10)
    codes.encode_blocks(np.arange(10), vectors, np.ones(len(vectors), bool))
    assert [codes.scan_coarse_codes(vector, 1, None)[0] for vector in vectors] == list(
        range(len(vectors))
    )


def test_new_vertices_are_encoded_before_updated_vertices():
    vectors = FakeVectorView(ROW_COUNT)
    index = CodeIndex(vectors, "m")
    reused, added, moved = ROW_COUNT - 100, ROW_COUNT, ROW_COUNT // 2
    vectors.reassign_row(reused, "another")
    vectors.move_to_clusters(np.arange(ROW_COUNT), (np.arange(ROW_COUNT) + 1) % 5)
    vectors.add_vertices(1)
    index.mark_stale_blocks()
    index.encode_stale_blocks()
    assert [get_first_candidate(index, vectors, row) for row in (reused, added)] == [reused, added]
    assert get_first_candidate(index, vectors, moved) != moved


def test_encoding_is_round_robin_under_continuous_updates():
    vectors = FakeVectorView(ROW_COUNT)
    index = CodeIndex(vectors, "m")
    vectors.move_to_clusters(np.arange(ROW_COUNT), (np.arange(ROW_COUNT) + 1) % 5)
    for _ in range(4):
        vectors.changed[:ROW_COUNT] = vectors.clock = vectors.clock + 1
        index.mark_stale_blocks()
        assert index.encode_stale_blocks()
    assert all(get_first_candidate(index, vectors, row) == row for row in range(0, ROW_COUNT, 500))
    while index.encode_stale_blocks():
        pass
    index.mark_stale_blocks()
    assert not index.encode_stale_blocks()
