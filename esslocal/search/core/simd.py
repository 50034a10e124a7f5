"""Eight-lane SIMD vectors, for the loops that LLVM does not vectorize automatically.

In a kernel, a `Vector` is an LLVM vector, compiled for the host's instruction set. With the JIT
disabled it is a NumPy array, and the Python bodies below are the implementation. Arithmetic is
elementwise, with another `Vector` or with a scalar.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from esslocal.utils.jit import allocator, helper
from esslocal.utils.types import Array

LANE_COUNT = 8
BLOCK_SIZE = LANE_COUNT * LANE_COUNT
"""The element count of a square block of `LANE_COUNT` vectors."""
PREFETCH_DISTANCE = 2048
"""The number of elements by which `prefetch` should lead the reads, to hide memory latency."""
Vector = Array


@allocator
def allocate_aligned(count: int, dtype: Any) -> Array:
    """Allocate `count` uninitialized elements, aligned so that no vector spans two cache lines."""
    buffer = np.empty(count + BLOCK_SIZE, dtype)
    offset = -np.int64(buffer.ctypes.data) % 64 // buffer.itemsize
    return buffer[offset : offset + count]


def load_vector(array: Array, start: int) -> Vector:
    """Load a vector from a contiguous `array` at the flat index `start`.

    float32 is widened to float64. Compiled code does not check bounds.
    """
    vector = array.reshape(-1)[start + np.arange(LANE_COUNT)]
    return vector.astype(float) if array.dtype == np.float32 else vector


def store_vector(array: Array, start: int, vector: Vector) -> None:
    """Store `vector` at the flat index `start`. Floats stored as integers are truncated."""
    array.reshape(-1)[start + np.arange(LANE_COUNT)] = vector


def prefetch_element(array: Array, index: int) -> None:
    """Prefetch the element at the flat `index`, which may be out of bounds, into the CPU cache."""


def make_zero_vector(array: Array) -> Vector:
    """Return a vector of zeros with the dtype of `array`."""
    return np.zeros(LANE_COUNT, array.dtype)


def transpose_block(array: Array, start: int) -> None:
    """Transpose in place the block of `LANE_COUNT` vectors at the flat index `start`."""
    block = array.reshape(-1)[start : start + BLOCK_SIZE].reshape(LANE_COUNT, LANE_COUNT)
    block[:] = block.T.copy()


def maximum(vector: Vector, other: Any) -> Vector:
    """Return the elementwise maximum. A NaN in `vector` propagates."""
    return np.where(vector < other, other, vector).astype(vector.dtype)


def minimum(vector: Vector, other: Any) -> Vector:
    """Return the elementwise minimum. A NaN in `vector` propagates."""
    return np.where(vector > other, other, vector).astype(vector.dtype)


def select_in_range(vector: Vector, keys: Vector, span: tuple[int, int]) -> Vector:
    """Zero the lanes whose integer key is outside `span` = [start, stop), where start ≤ stop."""
    return np.where((span[0] <= keys) & (keys < span[1]), vector, 0)


def cumsum(vector: Vector) -> Vector:
    """Return the inclusive prefix sums of an integer vector."""
    return vector.cumsum()


def has_nonzero(vector: Vector) -> bool:
    """Return whether any lane of a float vector is nonzero."""
    return bool(vector.any())


@helper
def sum_lanes(vector: Vector) -> Any:
    """Return the sum of the lanes, added from first to last."""
    total = vector[0]
    for lane in range(1, LANE_COUNT):
        total += vector[lane]
    return total


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANE_COUNT))


def _register_lowering[Function](
    function: Callable[..., Any], first_type: Any, get_return_type: Callable[[Any], Any]
) -> Callable[[Function], Function]:
    """Return a decorator that registers the LLVM lowering of `function`.

    It applies when the first argument is a `first_type`. `get_return_type` maps that argument's
    dtype to the return type.
    """

    def infer_type(first: Any, second: Any = None, third: Any = None) -> Any:
        return get_return_type(first.dtype) if isinstance(first, first_type) else None

    type_callable(function)(lambda _: infer_type)
    return cast(
        Callable[[Function], Function], lower_builtin(function, first_type, types.VarArg(types.Any))
    )


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit the address of the vector in the array `arguments[0]` at the index `arguments[1]`."""
    array_type = signature.args[0]
    pointer = builder.gep(
        context.make_array(array_type)(context, builder, arguments[0]).data, arguments[1:2]
    )
    return builder.bitcast(
        pointer, context.get_value_type(_VectorType(array_type.dtype)).as_pointer()
    )


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(
        ir.VectorType(scalar.type, LANE_COUNT)(None), scalar, ir.IntType(32)(0)
    )
    return _emit_shuffle(builder, vector, vector, [0] * LANE_COUNT)


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), LANE_COUNT)(indices))


@_register_lowering(
    load_vector,
    types.Array,
    lambda dtype: _VectorType(types.float64 if dtype == types.float32 else dtype),
)
def _lower_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector = builder.load(_emit_address(context, builder, signature, arguments), align=1)
    return builder.fpext(vector, context.get_value_type(signature.return_type))  # Widens float32.


@_register_lowering(store_vector, types.Array, lambda _: types.none)
def _lower_store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (array_type, _, vector_type), vector = signature.args, arguments[2]
    if vector_type.dtype != array_type.dtype:
        vector = builder.fptosi(vector, context.get_value_type(_VectorType(array_type.dtype)))
    builder.store(vector, _emit_address(context, builder, signature, arguments), align=1)
    return context.get_dummy_value()


@_register_lowering(prefetch_element, types.Array, lambda _: types.none)
def _lower_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = builder.bitcast(
        _emit_address(context, builder, signature, arguments), cgutils.voidptr_t
    )
    operands = [address, *map(ir.IntType(32), (0, 3, 1))]  # Read, high locality, data cache.
    function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands
    )
    return context.get_dummy_value()


@_register_lowering(make_zero_vector, types.Array, _VectorType)
def _lower_zero_vector(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return context.get_constant_null(signature.return_type)


@_register_lowering(transpose_block, types.Array, lambda _: types.none)
def _lower_transpose(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a transpose that swaps the off-diagonal sub-blocks of side 4, then 2, then 1."""
    base_address = _emit_address(context, builder, signature, arguments)
    addresses = [builder.gep(base_address, [ir.IntType(32)(row)]) for row in range(LANE_COUNT)]
    rows = [builder.load(address, align=1) for address in addresses]
    for side in (4, 2, 1):
        upper_indices = [
            lane + LANE_COUNT - side if lane & side else lane for lane in range(LANE_COUNT)
        ]
        rows = [
            _emit_shuffle(
                builder,
                rows[row & ~side],
                rows[row | side],
                [i + (row & side) for i in upper_indices],
            )
            for row in range(LANE_COUNT)
        ]
    for row, address in zip(rows, addresses, strict=True):
        builder.store(row, address, align=1)
    return context.get_dummy_value()


@_register_lowering(select_in_range, _VectorType, _VectorType)
def _lower_select_in_range(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector, keys, span = arguments
    _, key_type, span_type = signature.args
    start, stop = (
        _emit_broadcast(builder, context.cast(builder, limit, span_type.dtype, key_type.dtype))
        for limit in cgutils.unpack_tuple(builder, span)
    )
    inside = builder.icmp_unsigned("<", builder.sub(keys, start), builder.sub(stop, start))
    return builder.select(inside, vector, vector.type(None))


@_register_lowering(cumsum, _VectorType, _VectorType)
def _lower_cumsum(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a prefix sum: in blocks of 2, 4 and 8 lanes, add the first half's total to the rest."""
    vector = arguments[0]
    for half in (1, 2, 4):
        indices = [
            lane // half * half - 1 if lane & half else LANE_COUNT for lane in range(LANE_COUNT)
        ]
        vector = builder.add(vector, _emit_shuffle(builder, vector, vector.type(None), indices))
    return vector


@_register_lowering(has_nonzero, _VectorType, lambda _: types.boolean)
def _lower_has_nonzero(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    mask_type = ir.IntType(LANE_COUNT)
    is_nonzero = builder.fcmp_unordered("!=", arguments[0], arguments[0].type(None))
    return builder.icmp_unsigned("!=", builder.bitcast(is_nonzero, mask_type), mask_type(0))


@_register_lowering(operator.getitem, _VectorType, lambda dtype: dtype)
def _lower_getitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_element(*arguments)


def _register_binary_operation(
    function: Callable[..., Any], emit_integer: Any, emit_float: Any
) -> None:
    @_register_lowering(function, _VectorType, _VectorType)
    def lower_operation(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (vector, other), (vector_type, other_type) = arguments, signature.args
        if not isinstance(other_type, _VectorType):
            other = _emit_broadcast(
                builder, context.cast(builder, other, other_type, vector_type.dtype)
            )
        return (emit_float if vector_type.dtype in types.real_domain else emit_integer)(
            builder, vector, other
        )


def _emit_integer_select(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    """Emit a minimum or maximum. AVX2 has none for 64 bits, where a bytewise blend is fastest."""
    mask = builder.icmp_signed(comparison, first, second)
    if (
        first.type.element.width < 64
        or "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
    ):
        return builder.select(mask, second, first)
    byte_vector_type = ir.VectorType(ir.IntType(8), 8 * LANE_COUNT)
    signs, *pair = (
        builder.bitcast(operand, byte_vector_type)
        for operand in (builder.sext(mask, first.type), second, first)
    )
    return builder.bitcast(
        builder.select(builder.icmp_signed("<", signs, byte_vector_type(None)), *pair), first.type
    )


def _emit_float_select(comparison: str, builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, first, second), second, first)


_register_binary_operation(operator.add, ir.IRBuilder.add, ir.IRBuilder.fadd)
_register_binary_operation(operator.sub, ir.IRBuilder.sub, ir.IRBuilder.fsub)
_register_binary_operation(operator.mul, ir.IRBuilder.mul, ir.IRBuilder.fmul)
_register_binary_operation(
    maximum, partial(_emit_integer_select, "<"), partial(_emit_float_select, "<")
)
_register_binary_operation(
    minimum, partial(_emit_integer_select, ">"), partial(_emit_float_select, ">")
)
