"""Arrays that grow in place.

An array's address space is reserved once, at the maximum size that the memory limit allows, and the
OS allocates a page only when it is first written. So growth needs no pause and no copy, and any
thread may keep a reference.
"""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

# The number of rows per block in which ids, edges and ranker records are marked dirty and stored.
# The block size is part of the storage format.
BLOCK_ROWS = 64
_HUGE_PAGE = 2 << 20


def reserve_array(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return a page-aligned array of zeros that costs memory only where it is written."""
    count = shape if isinstance(shape, int) else math.prod(shape)
    byte_count = count * np.dtype(dtype).itemsize
    try:
        pages = mmap.mmap(-1, -(-byte_count // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(
            f"cannot reserve {byte_count:,} bytes of address space: {error.strerror}. Lower "
            "memory.limit, or check `ulimit -v`, `ulimit -d` and vm.overcommit_memory"
        ) from error
    # Huge pages speed up random reads. The first 2 MiB are excluded to save memory on small graphs.
    if byte_count > _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)


def sort_unique_rows(rows: np.ndarray) -> np.ndarray:
    """Sort and deduplicate `rows`. `np.unique` hashes first, which is far slower."""
    rows = np.sort(rows, axis=None)
    return rows[np.diff(rows, prepend=-1) > 0]
