"""Compares float16 conversions with NumPy's, with and without hardware conversion instructions."""

import os
import subprocess
import sys

import numpy as np
import pytest

from ripplewalk.engine.runtime.half import is_all_finite, to_float32

ALL_FLOAT16_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
ROUND_TRIP_SCRIPT = """
import numba, numpy as np
from ripplewalk.engine.runtime.simd import load_row, store_row

@numba.njit
def copy_rows(source, target):
    for row in range(len(source) // 16):
        store_row(target, row, load_row(source, row, (0,)))

bits = np.arange(1 << 16, dtype=np.uint16)
halves = bits[np.isfinite(bits.view("f2"))]
floats = np.empty(len(halves), "f4")
copy_rows(halves, floats)
assert np.array_equal(floats, halves.view("f2").astype("f4"))

ordinary = floats[abs(floats) >= 2**-14]
ties = (ordinary.view("u4") + 0x1000).view("f4")
for values in (floats, ties, ordinary * np.float32(1.0003), ordinary * np.float32(3)):
    stored = np.empty(len(values), "u2")
    copy_rows(values, stored)
    with np.errstate(over="ignore"):
        assert np.array_equal(stored, values.astype("f2").view("u2"))
"""


def test_to_float32_matches_numpy_for_every_float16():
    finite = ALL_FLOAT16_VALUES[np.isfinite(ALL_FLOAT16_VALUES)]
    for values in (finite, finite.reshape(-1, 16)[::3, :5], ALL_FLOAT16_VALUES):
        assert to_float32(values).tobytes() == values.astype(np.float32).tobytes()
    assert is_all_finite(finite)
    assert not any(
        is_all_finite(np.array([1, non_finite], np.float16)) for non_finite in (np.nan, -np.inf)
    )


@pytest.mark.parametrize("processor", [{}, {"NUMBA_CPU_NAME": "generic"}])
def test_kernel_float16_load_and_store_match_numpy(processor):
    subprocess.run(
        [sys.executable, "-c", ROUND_TRIP_SCRIPT], env=os.environ | processor, check=True
    )
