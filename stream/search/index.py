"""An approximate nearest-neighbour index that holds two quantized faiss codes for each vector.

A search scans every coarse code (a bit per dimension, since memory bandwidth limits a scan), then
reranks the hits by their fine codes (four bits per dimension), which is cheaper than by vectors.

Training changes most vectors slightly and continuously, too often for a graph index such as HNSW.
A code takes under a microsecond to recompute in place. Codes only select candidates, so a stale
or partially written code can reduce recall but never produces a wrong score.
"""

# faiss's type stubs lack these indexes and the keyword forms of its constructors.
# mypy: disable-error-code="attr-defined, name-defined, call-arg, arg-type"

import faiss
import numpy as np

from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.engine.vectors.views import VectorView, is_candidate
from ripplewalk.stream.search.top_k import is_in_first_half

BLOCK_SIZE = 32  # faiss interleaves the codes of this many rows, so they are encoded together
BLOCKS_PER_STEP = 64  # blocks per encoding call: about 1 ms of work, which fits in the CPU cache
# The minimum size of a coarse code, so a low-dimensional vector gets several bits per dimension.
MIN_COARSE_BITS = 128
MIN_SCAN_DEPTH, MAX_SCAN_DEPTH = 4096, 262_144  # bounds on the hits that a scan passes to reranking
_FOUR_BITS = faiss.ScalarQuantizer.QT_4bit_uniform


class CodeIndex:
    """An index that supports one updating thread and concurrent searching threads."""

    def __init__(self, vectors: VectorView, model: str) -> None:
        self._vectors, self._model = vectors, model
        self._codes = _Codes(vectors.widths[model], 0)
        # The generation of the vertex that is encoded in each row, or 0 if there is none.
        self._generations = np.zeros(0, np.int64)
        self._stale = np.zeros(0, bool)  # one flag per block
        self._priority_blocks = np.zeros(0, np.int64)  # blocks with a vertex that has no code yet
        self._cursor = 0
        self._change_cursor = 0
        self.mark_stale_blocks()
        while self.encode_stale_blocks():
            pass

    def mark_stale_blocks(self) -> None:
        rows, self._change_cursor = self._vectors.get_changed_rows(self._change_cursor)
        self._reserve_rows(self._vectors.ids.row_count)
        self._stale[rows // BLOCK_SIZE] = True
        # Unencoded vertices have priority: searches omit them, while stale codes are still usable.
        unencoded = rows[self._generations[rows] != self._vectors.ids.generations[rows]]
        self._priority_blocks = np.union1d(
            self._priority_blocks, unencoded[is_candidate(self._vectors, unencoded)] // BLOCK_SIZE
        )

    def encode_stale_blocks(self) -> bool:
        """Encode up to BLOCKS_PER_STEP stale blocks, round-robin. Return False if none exist."""
        blocks, self._priority_blocks = (
            self._priority_blocks[:BLOCKS_PER_STEP],
            self._priority_blocks[BLOCKS_PER_STEP:],
        )
        if not len(blocks):
            stale = np.flatnonzero(self._stale)
            if not len(stale):
                return False
            blocks = np.roll(stale, -np.searchsorted(stale, self._cursor))[:BLOCKS_PER_STEP]
            self._cursor = blocks[-1] + 1
        self._stale[blocks] = False
        rows = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
        last_row = self._vectors.ids.row_count - 1
        clamped_rows = np.minimum(rows, last_row).astype(np.int32)
        usable = is_candidate(self._vectors, clamped_rows) & (rows <= last_row)
        self._generations[rows] = self._vectors.ids.generations[clamped_rows] * usable
        self._codes.encode_blocks(
            blocks, l2_normalize(self._vectors.get_embeddings(self._model, clamped_rows)), usable
        )
        return True

    def find_candidates(
        self, query: np.ndarray, k: int, count: int, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Return up to `count` approximately nearest rows, which likely include the top `k`."""
        faiss.omp_set_num_threads(1)
        codes, query = self._codes, l2_normalize(query).astype(np.float32)
        depth = max(MIN_SCAN_DEPTH, 4 * count)
        while True:
            scanned = codes.scan_coarse_codes(query, depth, allowed)
            rows = codes.rerank_rows(query, scanned, count)
            has_converged = is_in_first_half(rows[:k], scanned, depth > MIN_SCAN_DEPTH)
            if has_converged or len(scanned) < depth or depth >= MAX_SCAN_DEPTH:
                return rows
            depth *= 4

    def find_nearest_in_subset(self, query: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` approximately nearest `rows`. Faster than a scan for few rows."""
        faiss.omp_set_num_threads(1)
        row_capacity = (
            len(self._stale) * BLOCK_SIZE
        )  # read before `_codes`, which `_reserve_rows` grows first
        return self._codes.rerank_rows(
            l2_normalize(query).astype(np.float32), rows[rows < row_capacity], count
        )

    def _reserve_rows(self, row_count: int) -> None:
        """Grow the codes by copying, because a concurrent search may be reading the old ones."""
        old_block_count = len(self._stale)
        if row_count <= old_block_count * BLOCK_SIZE:
            return
        block_count = max(-(-row_count // BLOCK_SIZE), old_block_count + old_block_count // 8)
        self._codes = self._codes.copy_with_capacity(block_count)
        self._generations = np.pad(
            self._generations, (0, (block_count - old_block_count) * BLOCK_SIZE)
        )
        self._stale = np.pad(self._stale, (0, block_count - old_block_count))


class _Codes:
    """The coarse and fine codes of unit vectors, for a fixed number of blocks."""

    def __init__(self, width: int, block_count: int) -> None:
        # The quantizer's range is three times a typical component, so it never needs retraining.
        value_limit = min(3 / width**0.5, 1)
        # Unit vectors have the same order by L2 distance as by cosine, but quantization error
        # affects a small distance far less.
        self._quantizer = faiss.IndexScalarQuantizer(width, _FOUR_BITS, faiss.METRIC_L2)
        self._quantizer.train(np.array([[-value_limit] * width, [value_limit] * width], np.float32))

        # A coarse bit is set if a component exceeds a threshold. The thresholds are evenly spaced,
        # so summing (query - threshold) over the set bits ranks vectors by distance.
        levels = -(-MIN_COARSE_BITS // width)
        self._thresholds = np.linspace(-value_limit, value_limit, levels + 2, dtype=np.float32)[
            1:-1, None
        ]
        nibbles = -(-levels * width // 8) * 2
        self._coarse = faiss.IndexPQFastScan(4 * nibbles, nibbles, 4, faiss.METRIC_INNER_PRODUCT)
        bits = np.float32(np.arange(16)[:, None] >> np.arange(4) & 1)
        faiss.copy_array_to_vector(np.tile(bits.ravel(), nibbles), self._coarse.pq.centroids)
        self._coarse.is_trained = True
        # `_coarse.add` would search for each nibble's centroid. This packs the same bytes faster.
        self._packer = faiss.IndexSQFastScan(nibbles, _FOUR_BITS, faiss.METRIC_L2)
        self._packer.train(np.array([[-0.5] * nibbles, [14.5] * nibbles], np.float32))

        self._coarse.codes.resize(block_count * self._coarse.get_block_stride())
        self._coarse.ntotal = self._coarse.ntotal2 = block_count * BLOCK_SIZE
        self._fine = np.zeros((block_count, BLOCK_SIZE, self._quantizer.code_size), np.uint8)
        self._usable = np.zeros((block_count, BLOCK_SIZE // 8), np.uint8)  # one bit per row
        self._all_usable = _create_bitmap_filter(self._usable.ravel())

    def copy_with_capacity(self, block_count: int) -> _Codes:
        resized = _Codes(self._quantizer.d, block_count)
        if old_block_count := len(self._usable):
            for new, old in zip(resized._get_tables(), self._get_tables(), strict=True):
                new[:old_block_count] = old
        return resized

    def encode_blocks(self, blocks: np.ndarray, vectors: np.ndarray, usable: np.ndarray) -> None:
        faiss.omp_set_num_threads(1)  # the OpenMP thread count is thread-local
        above = (vectors[:, None] > self._thresholds).reshape(len(vectors), -1)
        packed = np.packbits(above, axis=1, bitorder="little")
        self._packer.reset()
        self._packer.add(np.dstack([packed & 15, packed >> 4]).reshape(len(vectors), -1))
        usable = np.packbits(usable, bitorder="little")
        block_data = _get_block_view(self._packer), self._quantizer.sa_encode(vectors), usable
        for table, values in zip(self._get_tables(), block_data, strict=True):
            table[blocks] = values.reshape(-1, *table.shape[1:])

    def scan_coarse_codes(
        self, query: np.ndarray, count: int, allowed: np.ndarray | None
    ) -> np.ndarray:
        search_filter = self._all_usable
        if allowed is not None:
            bits, usable = np.packbits(allowed, bitorder="little"), self._usable.ravel()
            search_filter = _create_bitmap_filter(bits[: len(usable)] & usable[: len(bits)])
        bit_weights = np.zeros((1, self._coarse.d), np.float32)
        bit_weights[0, : self._thresholds.size * len(query)] = (query - self._thresholds).ravel()
        [rows] = self._coarse.search(bit_weights, count, params=search_filter)[1]
        return rows if rows[-1] >= 0 else rows[rows >= 0]

    def rerank_rows(self, query: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
        if not len(rows):
            return rows
        subset_index = faiss.clone_index(self._quantizer)
        subset_index.add_sa_codes(self._fine.reshape(-1, self._fine.shape[-1]).take(rows, 0))
        return rows[subset_index.search(query[None], min(count, len(rows)))[1][0]]

    def _get_tables(self) -> list[np.ndarray]:
        """Return every array of the index, shaped so that its first axis is the block."""
        return [_get_block_view(self._coarse), self._fine, self._usable]


def _get_block_view(index: faiss.IndexFastScan) -> np.ndarray:
    """Return a writable view of the codes of `index`, with the block as its first axis."""
    codes = faiss.rev_swig_ptr(index.codes.get(), index.codes.size())
    return codes.reshape(-1, index.get_block_stride())


def _create_bitmap_filter(bits: np.ndarray) -> faiss.SearchParameters:
    return faiss.SearchParameters(sel=faiss.IDSelectorBitmap(bits))
