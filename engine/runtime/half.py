"""Converts float16, the storage type of vectors, to float32, the computation type."""

import numpy as np

HALF = np.dtype("<f2")
# A float16's bits, shifted left by 13, read as a float32 that is smaller by this factor: the two
# types' exponent biases differ by 112.
REBIAS = np.float32(2.0**112)
_SIGN_AND_MAGNITUDE = np.uint32(0x8FFFE000).view(np.int32)
_EXPONENT = 0x7C00


def to_float32(values: np.ndarray) -> np.ndarray:
    """Equivalent to `astype(np.float32)`, which is several times slower for float16."""
    if values.dtype != HALF or not is_all_finite(values):
        return values.astype(np.float32)
    bits = values.view(np.int16).astype(np.int32, order="C")  # sign-extends
    bits <<= 13
    bits &= _SIGN_AND_MAGNITUDE
    floats = bits.view(np.float32)
    floats *= REBIAS
    return floats


def is_all_finite(values: np.ndarray) -> bool:
    if values.dtype != HALF:
        return bool(np.isfinite(values).all())
    return bool((values.view(np.uint16) & _EXPONENT).max(initial=0) != _EXPONENT)
