"""A whole row as one value in vector registers, for use inside kernels.

Numba's own loops would keep a running sum of rows in memory, and use only half of a 512-bit
register. These intrinsics give LLVM one vector as long as the row, which it splits to fit the CPU.
"""

import operator
import platform
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model
from numba.np.arrayobj import populate_array

from ripplewalk.engine.runtime.half import REBIAS

# The first parameter of an intrinsic is Numba's typing context, which callers omit.
intrinsic: Callable[..., Any] = extending.intrinsic

LANES = 16  # float32 values in a 512-bit register. Rows are zero-padded to a multiple of it.
_FLAGS = ("contract",)
_INT = ir.IntType(32)
_ELEMENT_TYPES = ir.HalfType(), ir.FloatType(), _INT


class SimdRow(types.Type):
    def __init__(self, length: int) -> None:
        self.length = length
        self.llvm = ir.VectorType(ir.FloatType(), length)
        super().__init__(f"Row{length}")


@register_model(SimdRow)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: SimdRow) -> None:
        super().__init__(manager, row, row.llvm)


def _get_row_address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, row: SimdRow
) -> Any:
    # The offset is in floats, because LLVM rounds the size of a vector up to a power of two.
    data = context.make_array(array_type)(context, builder, array).data
    first = builder.gep(data, [builder.mul(index, index.type(row.length))])
    return builder.bitcast(
        first, ir.VectorType(context.get_data_type(array_type.dtype), row.length).as_pointer()
    )


def _has_float16_instructions(context: Any) -> bool:
    """Whether the CPU converts float16. If not, LLVM would call a routine that may be missing."""
    _, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or platform.machine() in ("aarch64", "arm64")


def _widen_to_float32(context: Any, builder: Any, halves: Any) -> Any:
    """Convert the bits of IEEE float16 values to float32."""
    half, floats, ints = (
        ir.VectorType(element_type, halves.type.count) for element_type in _ELEMENT_TYPES
    )
    if _has_float16_instructions(context):
        return builder.fpext(builder.bitcast(halves, half), floats)
    bits = builder.shl(builder.sext(halves, ints), ints(13))  # as in half.to_float32
    scaled = builder.bitcast(builder.and_(bits, ints(0x8FFFE000)), floats)
    return builder.fmul(scaled, floats(float(REBIAS)))


def _narrow_to_float16(context: Any, builder: Any, values: Any) -> Any:
    """Round float32 values to the nearest float16, and return their bits."""
    half, floats, ints = (
        ir.VectorType(element_type, values.type.count) for element_type in _ELEMENT_TYPES
    )
    shorts = ir.VectorType(ir.IntType(16), values.type.count)
    if _has_float16_instructions(context):
        return builder.bitcast(builder.fptrunc(values, half), shorts)
    bits = builder.bitcast(builder.fmul(values, floats(float(1 / REBIAS))), ints)
    magnitude = builder.and_(bits, ints(0x7FFFFFFF))
    is_odd = builder.and_(builder.lshr(magnitude, ints(13)), ints(1))  # round half to even
    magnitude = builder.lshr(builder.add(builder.add(magnitude, is_odd), ints(0xFFF)), ints(13))
    infinity = ints(0x7C00)
    magnitude = builder.select(builder.icmp_unsigned("<", magnitude, infinity), magnitude, infinity)
    sign = builder.and_(builder.lshr(bits, ints(16)), ints(0x8000))
    return builder.trunc(builder.or_(sign, magnitude), shorts)


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(left, right, ir.VectorType(_INT, len(lanes))(lanes))


def _broadcast_scalar(builder: Any, template: Any, number: Any) -> Any:
    first = builder.insert_element(template, number, _INT(0))
    return _shuffle_lanes(builder, first, first, [0] * template.type.count)


def _split_vector(builder: Any, value: Any, length: int) -> list[Any]:
    starts = range(0, value.type.count, length)
    return [
        _shuffle_lanes(builder, value, value, range(offset, offset + length)) for offset in starts
    ]


@intrinsic
def load_row(_: Any, array: Any, index: Any, lane_groups: Any) -> Any:
    """Read a row of a C-ordered array of float32 or float16. Numba has no float16 arrays, so
    those are passed as uint16.

    The tuple `lane_groups` has one item per LANES values of a row. Its length is part of its type,
    which makes the row's length a compile-time constant.
    """
    row = SimdRow(LANES * len(lane_groups))

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = builder.load(
            _get_row_address(context, builder, array, args[0], args[1], row), align=2
        )
        return _widen_to_float32(context, builder, value) if array.dtype == types.uint16 else value

    return row(array, types.intp, lane_groups), generate_code


@intrinsic
def store_row(_: Any, array: Any, index: Any, row: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        value = (
            _narrow_to_float16(context, builder, args[2])
            if array.dtype == types.uint16
            else args[2]
        )
        builder.store(
            value, _get_row_address(context, builder, array, args[0], args[1], row), align=2
        )

    return types.void(array, types.intp, row), generate_code


def _emit_prefetch(context: Any, builder: Any, array_type: Any, array: Any, item: Any) -> None:
    data = context.make_array(array_type)(context, builder, array).data
    address = builder.bitcast(builder.gep(data, [item]), cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, _INT(0), _INT(3), _INT(1)])


@intrinsic
def prefetch(_: Any, array: Any, item: Any) -> Any:
    """Prefetch the cache line of an array element, given its flat index."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        _emit_prefetch(context, builder, array, *args)

    return types.void(array, types.intp), generate_code


@intrinsic
def prefetch_row(_: Any, array: Any, index: Any, lane_groups: Any) -> Any:
    """Prefetch a row for `load_row`, from its last cache line to its first."""
    length, values_per_cache_line = LANES * len(lane_groups), 512 // array.dtype.bitwidth

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        first = builder.mul(args[1], args[1].type(length))
        for item in reversed(range(0, length, values_per_cache_line)):
            _emit_prefetch(context, builder, array, args[0], builder.add(first, first.type(item)))

    return types.void(array, types.intp, lane_groups), generate_code


@intrinsic(prefer_literal=True)
def allocate_stack_array(_: Any, count: Any, dtype: Any) -> Any:
    """Allocate an array of constant length, which is valid until the calling function returns."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def generate_code(context: Any, builder: Any, *_: Any) -> Any:
        item_type, array = (
            context.get_data_type(array_type.dtype),
            context.make_array(array_type)(context, builder),
        )
        data = cgutils.alloca_once(builder, item_type, count.literal_value)
        item_size = context.get_abi_sizeof(item_type)
        shape, strides = ([cgutils.intp_t(number)] for number in (count.literal_value, item_size))
        populate_array(array, data, shape, strides, item_size, meminfo=None)
        return array._getvalue()

    return array_type(count, dtype), generate_code


@intrinsic
def compute_partial_dot(_: Any, left: Any, right: Any) -> Any:
    """Return LANES values that sum to the dot product."""

    def generate_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        add, multiply = (
            partial(instruction, flags=_FLAGS) for instruction in (builder.fadd, builder.fmul)
        )
        products = list(
            map(multiply, *(_split_vector(builder, value, LANES) for value in args), strict=True)
        )
        # Two accumulators halve the length of the dependency chain of additions.
        return reduce(add, (reduce(add, half) for half in (products[::2], products[1::2]) if half))

    return SimdRow(LANES)(left, right), generate_code


@intrinsic
def reduce_sum(_: Any, lane_group: Any) -> Any:
    """Sum LANES values."""

    def generate_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        while value.type.count > 1:
            value = builder.fadd(*_split_vector(builder, value, value.type.count // 2))
        return builder.extract_element(value, _INT(0))

    return types.float32(lane_group), generate_code


@intrinsic
def reduce_row_sums(_: Any, array: Any, first: Any) -> Any:
    """Sum each of LANES rows of LANES values, in a quarter of the steps of `reduce_sum`."""
    lane_group = SimdRow(LANES)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        start = _get_row_address(context, builder, array, args[0], args[1], lane_group)
        values = [
            builder.load(builder.gep(start, [_INT(offset)]), align=4) for offset in range(LANES)
        ]
        group_size = LANES
        while group_size > 1:
            group_size //= 2
            low = [offset for offset in range(2 * LANES) if not offset // group_size % 2]
            high = [offset + group_size for offset in low]
            values = [
                builder.fadd(
                    _shuffle_lanes(builder, a, b, low), _shuffle_lanes(builder, a, b, high)
                )
                for a, b in zip(values[::2], values[1::2], strict=True)
            ]
        return values[0]

    return lane_group(array, types.intp), generate_code


@intrinsic
def zeros_like(_: Any, row: Any) -> Any:
    return row(row), lambda *_: row.llvm(None)


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Overload an operator for a row on its left, and a row or a scalar on its right."""

    @intrinsic
    def apply_operator(_: Any, left: Any, right: Any) -> Any:
        def generate_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
            a, b = args
            b = b if isinstance(right, SimdRow) else _broadcast_scalar(builder, a, b)
            return getattr(builder, instruction)(a, b, flags=_FLAGS)

        return left(left, right if isinstance(right, SimdRow) else types.float32), generate_code

    @overload(operation, jit_options={"forceinline": True}, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        return (
            (lambda left, right: apply_operator(left, right)) if isinstance(left, SimdRow) else None
        )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
