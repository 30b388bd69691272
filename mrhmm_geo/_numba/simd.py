"""A SIMD vector of float32 lanes as a numba scalar type, with its arithmetic, loads and stores.

Kernels that use this type are vectorized by construction and have no scalar remainder loop, so the
arithmetic of a pixel or block cannot depend on its position in a tile. `+ - * /` work lane by lane,
and a scalar operand is broadcast to every lane. LLVM maps the type to the CPU's registers.

A vector has `LANES` lanes, or `WIDE` lanes if it comes from a function with "wide" in its name. No
lane's value depends on the lane count, so `WIDE` affects the speed of inference but never a map.

Loads and stores take an array and an index tuple, and run along the last axis, which must be
contiguous. They check bounds only if `CHECK_BOUNDS` is set.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

from mrhmm_geo._numba import buffers
from mrhmm_geo._numba.jit import CHECK_BOUNDS, inline, kernel

LANES = 8
# `magic_tuple()[2]` is the list of CPU features by which numba keys its cached kernels.
WIDE = 16 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else LANES
Vector = Any

# The cast hides the first parameter of an intrinsic, the typing context, which callers omit.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

_INT32 = ir.IntType(32)


class VectorType(types.Type):
    """The numba type of a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"float32x{lanes}")
        self.lanes = lanes


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, _make_float_type(vector_type.lanes))


# Functions that take a `builder` run at compile time and emit LLVM instructions.


def _make_float_type(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)


def _make_int_type(lanes: int) -> Any:
    return ir.VectorType(_INT32, lanes)


def _emit_shuffle(builder: Any, indices: Sequence[int], *vectors: Any) -> Any:
    """Select the lanes at `indices` from one vector, or from the concatenation of two."""
    mask = _make_int_type(len(indices))(list(indices))
    return builder.shuffle_vector(vectors[0], vectors[-1], mask)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, lanes: int) -> Any:
    """Broadcast a scalar to `lanes` lanes. A vector is returned as it is."""
    if isinstance(value_type, VectorType):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    one_lane = builder.insert_element(_make_float_type(1)(None), scalar, _INT32(0))
    return _emit_shuffle(builder, [0] * lanes, one_lane)


def _emit_select_greater(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), if_true, if_false)


def _emit_select_equal(builder: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", a, b), if_true, if_false)


def _emit_to_bits(builder: Any, value: Any) -> Any:
    """Reinterpret each lane as an int32, and convert that integer to float32."""
    return builder.sitofp(builder.bitcast(value, _make_int_type(value.type.count)), value.type)


def _emit_from_bits(builder: Any, value: Any) -> Any:
    """Convert each lane to an int32, and reinterpret that integer as a float32."""
    return builder.bitcast(builder.fptosi(value, _make_int_type(value.type.count)), value.type)


def _wrap_llvm_intrinsic(name: str) -> Callable[..., Any]:
    """Return an emitter of calls to `llvm.<name>`, whose operands and result have one type."""

    def emit_call(builder: Any, *values: Any) -> Any:
        llvm_type = values[0].type
        signature = ir.FunctionType(llvm_type, [llvm_type] * len(values))
        full_name = f"llvm.{name}.v{llvm_type.count}f32"
        function = cgutils.get_or_insert_function(builder.module, signature, full_name)
        return builder.call(function, values)

    return emit_call


def _make_operation(emit: Callable[..., Any], min_lanes: int = LANES) -> Callable:
    """Make a numba function of vectors and scalars from `emit(builder, *vectors)`.

    Scalar operands are broadcast, to at least `min_lanes` lanes.
    """

    @intrinsic
    def apply_operation(typing_context: Any, *operands: Any) -> Any:
        lanes = max(getattr(operand, "lanes", min_lanes) for operand in operands)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, arguments[0]), operands, strict=True)
            return emit(builder, *(_emit_broadcast(context, builder, *p, lanes) for p in pairs))

        return VectorType(lanes)(types.StarArgTuple.from_types(operands)), generate_code

    return apply_operation


splat = _make_operation(lambda builder, value: value)
splat_wide = _make_operation(lambda builder, value: value, WIDE)
"""`splat(x)` and `splat_wide(x)` return a vector with the scalar `x` in every lane."""

fma = _make_operation(_wrap_llvm_intrinsic("fmuladd"))
"""`fma(a, b, c)` returns a * b + c, as a fused multiply-add if the CPU has one."""

select_greater = _make_operation(_emit_select_greater)
select_equal = _make_operation(_emit_select_equal)
"""`select_greater(a, b, x, y)` is `np.where(a > b, x, y)`, and `select_equal` tests a == b."""

sqrt = _make_operation(_wrap_llvm_intrinsic("sqrt"))
floor = _make_operation(_wrap_llvm_intrinsic("floor"))
maximum = _make_operation(lambda builder, a, b: _emit_select_greater(builder, a, b, a, b))
minimum = _make_operation(lambda builder, a, b: _emit_select_greater(builder, a, b, b, a))
_to_bits = _make_operation(_emit_to_bits)
_from_bits = _make_operation(_emit_from_bits)


def _make_shuffle(indices: Sequence[int]) -> Callable[..., Any]:
    """Make a function of two wide vectors that returns `concatenate([a, b])[indices]`."""
    return _make_operation(lambda builder, a, b: _emit_shuffle(builder, indices, a, b), WIDE)


shift_from_left = _make_shuffle(range(WIDE - 1, 2 * WIDE - 1))
"""`shift_from_left(previous, current)` returns the left neighbour of each lane of `current`."""

shift_from_right = _make_shuffle(range(1, WIDE + 1))
"""`shift_from_right(current, following)` returns the right neighbour of each lane of `current`."""

select_even = _make_shuffle(range(0, 2 * WIDE, 2))
select_odd = _make_shuffle(range(1, 2 * WIDE, 2))
"""These return the even and the odd lanes of the concatenation of two wide vectors."""

_INTERLEAVED_INDICES = [lane // 2 + lane % 2 * WIDE for lane in range(2 * WIDE)]
interleave_low = _make_shuffle(_INTERLEAVED_INDICES[:WIDE])
interleave_high = _make_shuffle(_INTERLEAVED_INDICES[WIDE:])
"""These return the first and the second half of a[0], b[0], a[1], b[1], ..."""


def _register_operator(python_operator: Any, emit: Callable[..., Any]) -> None:
    operation = _make_operation(emit)

    @overload(python_operator, jit_options={"forceinline": True})
    def get_implementation(a, b):  # type: ignore[no-untyped-def]  # numba compares the signatures
        if isinstance(a, VectorType) or isinstance(b, VectorType):
            return lambda a, b: operation(a, b)


for _name in "add", "sub", "mul":
    _register_operator(getattr(operator, _name), getattr(ir.IRBuilder, f"f{_name}"))
    _register_operator(getattr(operator, f"i{_name}"), getattr(ir.IRBuilder, f"f{_name}"))
_register_operator(operator.truediv, ir.IRBuilder.fdiv)


def round_up(count: int, lanes: int = LANES) -> int:
    """Round `count` up to a multiple of `lanes`."""
    return -(-count // lanes) * lanes


def pad_last_axis(array: np.ndarray, fill: float = 0.0) -> np.ndarray:
    """Return a float32 copy whose last axis is padded with `fill` to a multiple of `LANES`."""
    result = buffers.allocate_filled(
        (*array.shape[:-1], round_up(array.shape[-1])), fill, np.float32
    )
    result[..., : array.shape[-1]] = array
    return result


@kernel
def allocate_scratch(rows: int, columns: int) -> np.ndarray:
    """Allocate float32 zeros (rows, columns) on a cache line, which numba's arrays are not."""
    memory = np.zeros(rows * columns + 16, np.float32)
    start = (16 - np.int64(memory.ctypes.data) // 4) % 16
    return memory[start : start + rows * columns].reshape(rows, columns)


def _emit_address(
    context: Any,
    builder: Any,
    signature: Any,
    arguments: Any,
    count: int,
    check_bounds: bool = CHECK_BOUNDS,
) -> Any:
    """Return a pointer to `count` elements at `array[index]`, the first two of `arguments`."""
    array_type, index_types = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True)
    index = [context.cast(builder, *pair, types.intp) for pair in pairs]
    if check_bounds:
        shape = cgutils.unpack_tuple(builder, array.shape)
        last = builder.add(index[-1], context.get_constant(types.intp, count - 1))
        for position, size in zip([*index, last], [*shape, shape[-1]], strict=True):
            cgutils.do_boundscheck(context, builder, position, size)
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    element_type = context.get_data_type(array_type.dtype)
    return builder.bitcast(pointer, ir.VectorType(element_type, count).as_pointer())


def _make_loader(lanes: int, stride: int = 1) -> Callable[..., Any]:
    """Make a function that loads `lanes * stride` values and deinterleaves `stride` vectors."""
    vector_type = VectorType(lanes)
    return_type = vector_type if stride == 1 else types.UniTuple(vector_type, stride)

    @intrinsic
    def load_vectors(typing_context: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            count = lanes * stride
            address = _emit_address(context, builder, signature, arguments, count)
            values = builder.load(address, align=1)
            vectors = [
                _emit_shuffle(builder, range(start, count, stride), values)
                for start in range(stride)
            ]
            if array.dtype != types.float32:
                extend = builder.sext if getattr(array.dtype, "signed", False) else builder.zext
                vectors = [
                    builder.sitofp(extend(vector, _make_int_type(lanes)), _make_float_type(lanes))
                    for vector in vectors
                ]
            if stride == 1:
                return vectors[0]
            return context.make_tuple(builder, signature.return_type, vectors)

        return return_type(array, index), generate_code

    return load_vectors


load = _make_loader(LANES)
load_wide = _make_loader(WIDE)
"""`load(array, index)` returns a vector. Integers of 8 or 16 bits are converted to float32."""

load_wide_pairs = _make_loader(WIDE, 2)
"""Load 2 * `WIDE` values as the two vectors `values[0::2]` and `values[1::2]`."""

load_wide_quads = _make_loader(WIDE, 4)
"""Load 4 * `WIDE` values as the four vectors `values[0::4]` to `values[3::4]`."""

load_sixteen = _make_loader(2 * LANES)
"""Load a vector of 16 lanes on any CPU, as input for `extract_shifted`."""


@intrinsic
def extract_shifted(typing_context: Any, vector: Any) -> Any:
    """Return lanes [0:8], [1:9] and [2:10] of a vector of 16 lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = [_emit_shuffle(builder, range(n, n + LANES), *arguments) for n in range(3)]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(VectorType(LANES), 3)(vector), generate_code


@intrinsic
def store(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector to a float32 array, or truncate and saturate it for a uint8 array."""
    lanes = value.lanes

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, lanes)
        vector = arguments[2]
        if array.dtype != types.float32:
            integers = builder.fptosi(vector, _make_int_type(lanes))
            # LLVM turns a clamp and a truncation into a single pack instruction.
            for comparison, limit in (">", 0), ("<", 255):
                bound = _make_int_type(lanes)([limit] * lanes)
                in_range = builder.icmp_signed(comparison, integers, bound)
                integers = builder.select(in_range, integers, bound)
            vector = builder.trunc(integers, ir.VectorType(ir.IntType(8), lanes))
        builder.store(vector, address, align=1)

    return types.none(array, index, value), generate_code


@intrinsic
def load_scalar(typing_context: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` without numba's test for negative indices, which slows hot loops."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments, 1)
        return builder.extract_element(builder.load(address, align=1), _INT32(0))

    return array.dtype(array, index), generate_code


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]`. The index may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, 1, check_bounds=False)
        address = builder.bitcast(address, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants request a read, with maximum temporal locality, into the data cache.
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.none(array, index), generate_code


_MANTISSA_SCALE = float(1 << 23)
"""The value of the lowest exponent bit when a float32 is read as an integer."""


@inline
def compute_fast_exp(x: Vector) -> Vector:
    """Return exp(max(x, -30)) with a relative error below 2e-4.

    The lower limit keeps products of results from becoming subnormal, which is slow. With
    x / ln 2 = exponent + fraction, a cubic gives 2 ** fraction, and 2 ** exponent is built bitwise.
    """
    log2 = maximum(x, -30.0) * 1.442695
    exponent = floor(log2)
    fraction = log2 - exponent
    power = fma(fma(fma(0.0780245, fraction, 0.2260672), fraction, 0.6958335), fraction, 0.9999252)
    return power * _from_bits((exponent + 127.0) * _MANTISSA_SCALE)


@inline
def compute_fast_log(x: Vector) -> Vector:
    """Return log(x) of positive x with an absolute error below 2e-3.

    The bits of a float are a piecewise linear log2(x) + 127, which a polynomial corrects.
    """
    biased_log2 = _to_bits(x) * (1 / _MANTISSA_SCALE)
    fraction = biased_log2 - floor(biased_log2)
    polynomial = fma(fma(0.0821, fraction, -0.2391), fraction, 0.4387)
    correction = polynomial * fraction * (1.0 - fraction)
    return (biased_log2 - 127.0 + correction) * 0.6931472


@inline
def make_four_sums(initial: Vector) -> tuple[Vector, ...]:
    """Return four accumulators for `accumulate_four`, each equal to `initial`."""
    return initial, initial, initial, initial


@inline
def gather_four(array: np.ndarray, rows: tuple, column: int) -> tuple:
    """Return the scalars `array[row, column]` for each of four `rows`."""
    return (
        load_scalar(array, (rows[0], column)),
        load_scalar(array, (rows[1], column)),
        load_scalar(array, (rows[2], column)),
        load_scalar(array, (rows[3], column)),
    )


@inline
def load_four(array: np.ndarray, row: int, column: int) -> tuple:
    """Return the scalars `array[row, column : column + 4]`."""
    return (
        load_scalar(array, (row, column)),
        load_scalar(array, (row, column + 1)),
        load_scalar(array, (row, column + 2)),
        load_scalar(array, (row, column + 3)),
    )


@inline
def accumulate_four(sums: tuple, factors: tuple, x: Vector) -> tuple[Vector, ...]:
    """Return `sums[n] + factors[n] * x` for n in 0..3: the inner step of each matrix product."""
    a, b, c, d = factors
    return fma(a, x, sums[0]), fma(b, x, sums[1]), fma(c, x, sums[2]), fma(d, x, sums[3])


@inline
def suppress_masked_store(value: Vector) -> Vector:
    """Return `value` + 0, for a store that may write back some of the lanes that it loaded.

    Without the addition, LLVM emits a masked store, which is ten times slower on AMD processors.
    """
    return value + 0.0
