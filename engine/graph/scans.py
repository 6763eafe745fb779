"""Vector instructions over LANES values of a neighbour list, for use inside kernels.

Each intrinsic loads LANES values beginning at index `start`, even if `count` is smaller.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ripplewalk.engine.runtime.simd import LANES, intrinsic

_INT, _LONG = ir.IntType(32), ir.IntType(64)


def _load_vector(context: Any, builder: Any, array_type: Any, array: Any, start: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.load(builder.bitcast(builder.gep(data, [start]), vector.as_pointer()), align=4)


def _shuffle_lanes(builder: Any, values: Any, lanes: list[int]) -> Any:
    """Permute the lanes of `values`. The lane index LANES selects a zero."""
    return builder.shuffle_vector(values, values.type(None), ir.VectorType(_INT, LANES)(lanes))


def _broadcast_scalar(builder: Any, number: Any) -> Any:
    vector = ir.VectorType(number.type, LANES)(None)
    return _shuffle_lanes(builder, builder.insert_element(vector, number, _INT(0)), [0] * LANES)


def _find_first_true(builder: Any, flags: Any, max_index: Any) -> Any:
    bits = builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _LONG)
    return builder.cttz(builder.or_(bits, builder.shl(_LONG(1), max_index)), cgutils.true_bit)


def _compute_prefix_sums(builder: Any, values: Any, count: Any) -> Any:
    """Compute prefix sums, treating the values from index `count` on as zeros."""
    lanes = ir.VectorType(_INT, LANES)(list(range(LANES)))
    is_active = builder.icmp_signed(
        "<", lanes, _broadcast_scalar(builder, builder.trunc(count, _INT))
    )
    values = builder.select(is_active, values, values.type(None))
    # In each step, the upper half of every lane group adds the last sum of the lower half.
    for half in (1, 2, 4, 8):
        sources = [(lane & -half) - 1 if lane & half else LANES for lane in range(LANES)]
        values = builder.fadd(values, _shuffle_lanes(builder, values, sources))
    return values


@intrinsic
def find_first_equal_lane(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Find the first of LANES int32 values that equals `value`, or else return LANES."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values, target = (
            _load_vector(context, builder, array, *args[:2]),
            builder.trunc(args[2], _INT),
        )
        equal = builder.icmp_signed("==", values, _broadcast_scalar(builder, target))
        return _find_first_true(builder, equal, _LONG(LANES))

    return types.int64(array, types.intp, types.int64), generate_code


@intrinsic
def sum_lanes(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Sum `count` float64 values, or LANES if that is fewer."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        sums = _compute_prefix_sums(
            builder, _load_vector(context, builder, array, *args[:2]), args[2]
        )
        return builder.extract_element(sums, _INT(LANES - 1))

    return types.float64(array, types.intp, types.int64), generate_code


@intrinsic
def select_lane_by_weight(_: Any, array: Any, start: Any, count: Any, uniform: Any) -> Any:
    """Select an index among the values that `sum_lanes` sums, by weight. `uniform` is in [0, 1)."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        count, max_count = args[2], _LONG(LANES)
        sums = _compute_prefix_sums(
            builder, _load_vector(context, builder, array, *args[:2]), count
        )
        limit = builder.fmul(
            _shuffle_lanes(builder, sums, [LANES - 1] * LANES), _broadcast_scalar(builder, args[3])
        )
        count = builder.select(builder.icmp_signed("<", count, max_count), count, max_count)
        last = builder.sub(count, _LONG(1))
        return _find_first_true(builder, builder.fcmp_ordered(">", sums, limit), last)

    return types.int64(array, types.intp, types.int64, types.float64), generate_code
