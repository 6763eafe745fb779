"""The kernels' random generator: SplitMix64, with its state in an array of one uint64."""

import numpy as np

from ripplewalk.engine.runtime.jit import inlined
from ripplewalk.engine.runtime.simd import allocate_stack_array

RANDOM_BATCH_SIZE = 256  # random numbers generated per batch, so that their generation vectorises
_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@inlined
def mix_bits(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inlined
def reserve_draws(rng: np.ndarray, count: int) -> np.uint64:
    """Reserve `count` draws for `get_reserved_draw`, so that a loop over them can vectorise."""
    start = rng[0]
    rng[0] += np.uint64(count) * _GAMMA
    return start


@inlined
def get_reserved_draw(start: np.uint64, draw_index: int) -> float:
    return (
        np.int64(mix_bits(start + np.uint64(draw_index + 1) * _GAMMA) >> np.uint64(11)) * 2.0**-53
    )


@inlined
def draw_uniform_float(rng: np.ndarray) -> float:
    """Draw a uniform random float from [0, 1)."""
    return get_reserved_draw(reserve_draws(rng, 1), 0)


@inlined
def fill_uniform_samples(rng: np.ndarray, out: np.ndarray) -> None:
    start = reserve_draws(rng, len(out))
    for index in range(len(out)):
        out[index] = get_reserved_draw(start, index)


@inlined
def shuffle_array(rng: np.ndarray, items: np.ndarray) -> None:
    start, swap_indices = (
        reserve_draws(rng, len(items)),
        allocate_stack_array(RANDOM_BATCH_SIZE, np.uint32),
    )
    for first in range(0, len(items), RANDOM_BATCH_SIZE):
        count = min(RANDOM_BATCH_SIZE, len(items) - first)
        for index in range(count):
            swap_indices[index] = get_reserved_draw(start, first + index) * (first + index + 1)
        for index in range(count):
            position, swap_index = np.uint64(first + index), swap_indices[index]
            items[position], items[swap_index] = items[swap_index], items[position]


def draw_random_bit(rng: np.ndarray) -> int:
    """Derive a 0 or a 1 from the generator's state, for Python code, without advancing it."""
    return int(rng[0]).bit_count() & 1
