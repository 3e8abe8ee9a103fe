"""Fixed-width SIMD vectors for numba kernels.

Numba vectorises long loops by itself, but not an accumulator held in registers across a short
loop, which is most of the lasso solver. This module exposes LLVM's portable vector type, which
LLVM maps to the registers of the host processor. Vectors support `+`, `-`, `*`, `/` (also with a
scalar) and `abs`. There are no bounds checks, so allocate arrays with `allocate_padded`.

Integer vectors multiply in fixed point, as processors do. For int16, `*` gives the high half of the
product. For int32, each lane holds a pair of int16, and `*` gives the inner product of two pairs.

A function decorated with `intrinsic` is callable only inside a kernel. It receives numba *types*,
and returns a signature and a function that emits LLVM instructions for the *values*. Intrinsics
that match a NumPy function have its name (`maximum`, `minimum`).
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

from leafkit._jit import jit

intrinsic: Any = extending.intrinsic  # numba's own annotations miscount an intrinsic's arguments

#: Float32 lanes such that six vectors fill most of the processor's registers.
WIDE = 64 if binding.get_host_cpu_features().get("avx512f") else 16
_HAS_PAIRWISE_PRODUCT = binding.get_process_triple().startswith("x86")
CACHE_LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2**21

_compile = partial(jit, nogil=True, error_model="numpy", fastmath={"contract"}, _nrt=False)
#: Decorator for functions that allocate nothing. Their arrays are not reference-counted.
kernel = _compile()
#: Decorator for functions that only kernels call.
inlined = _compile(cache=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def allocate_padded(row_count: int, column_count: int, dtype: Any = np.float32) -> np.ndarray:
    """Allocate a zero matrix that starts on a cache line and is safe for 64-lane loads.

    Parameters
    ----------
    row_count, column_count : int
        The shape that the caller uses.
    dtype : data-type
        The element type.

    Returns
    -------
    ndarray of shape (row_count, padded_count)
        `column_count` is rounded up to a multiple of 64. Sixteen more columns stop the rows of a
        power-of-two matrix from sharing cache sets; 16-bit types get 32, a whole cache line.
    """
    itemsize = np.dtype(dtype).itemsize
    padded_count = -(-column_count // 64) * 64 + max(16, CACHE_LINE_BYTES // itemsize)
    size = row_count * padded_count
    # NumPy requests huge pages for buffers of two or more, but only aligned ranges get them.
    alignment = _HUGE_PAGE_BYTES if size * itemsize >= _HUGE_PAGE_BYTES else CACHE_LINE_BYTES
    buffer = np.zeros(size + 2 * alignment // itemsize, dtype)
    start = -buffer.ctypes.data % alignment // itemsize
    return buffer[start : start + size].reshape(row_count, padded_count)


class Vector(types.Type):
    """The numba type of `lanes` values of `dtype`."""

    #: The operators and the data model. No kernel names them, so the code hash finds them here.
    implementations: ClassVar[list[Any]] = []

    def __init__(self, dtype: types.Type, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _emit_pointer(context: Any, builder: Any, arg_types: Any, args: Any, vector: Vector) -> Any:
    """Emit a `vector` pointer to the element of the array `args[0]` at the index `args[1]`."""
    array = context.make_array(arg_types[0])(context, builder, args[0])
    typed_index = zip(cgutils.unpack_tuple(builder, args[1]), arg_types[1], strict=True)
    index = [context.cast(builder, *pair, types.intp) for pair in typed_index]
    pointer = cgutils.get_item_pointer(context, builder, arg_types[0], array, index)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _emit_shuffle(builder: Any, value: Any, lanes: list[int]) -> Any:
    """Emit the vector made of the given `lanes` of `value`."""
    order = ir.Constant(ir.VectorType(ir.IntType(32), len(lanes)), lanes)
    return builder.shuffle_vector(value, value, order)


def _emit_halves(builder: Any, value: Any) -> list:
    lanes = list(range(value.type.count))
    half = len(lanes) // 2
    return [_emit_shuffle(builder, value, part) for part in (lanes[:half], lanes[half:])]


def _emit_broadcast(context: Any, builder: Any, arg_types: Any, args: Any, vector: Vector) -> list:
    """Return `args` with each scalar repeated in all lanes of a `vector`."""
    vectors = []
    for value, value_type in zip(args, arg_types, strict=True):
        if not isinstance(value_type, Vector):
            scalar = context.cast(builder, value, value_type, vector.dtype)
            undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
            value = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
            value = _emit_shuffle(builder, value, [0] * vector.lanes)
        vectors.append(value)
    return vectors


def _emit_call(builder: Any, name: str, return_type: Any, args: list) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _is_integer(value: Any) -> bool:
    return isinstance(value.type.element, ir.IntType)


def _emit_greater(builder: Any, a: Any, b: Any) -> Any:
    return (builder.icmp_signed if _is_integer(a) else builder.fcmp_ordered)(">", a, b)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(_emit_greater(builder, a, b), a, b)


def _emit_sum(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b) if _is_integer(a) else builder.fadd(a, b, flags=["contract"])


def _emit_difference(builder: Any, a: Any, b: Any) -> Any:
    return builder.sub(a, b) if _is_integer(a) else builder.fsub(a, b, flags=["contract"])


def _emit_product(builder: Any, a: Any, b: Any) -> Any:
    if not _is_integer(a):
        return builder.fmul(a, b, flags=["contract"])
    count = a.type.count * a.type.element.width // 16
    narrow = ir.VectorType(ir.IntType(16), count)
    operands = [builder.bitcast(value, narrow) for value in (a, b)]

    def emit_wide_product(lanes: range) -> Any:
        wide = ir.VectorType(ir.IntType(32), len(lanes))
        factors = (_emit_shuffle(builder, operand, list(lanes)) for operand in operands)
        return builder.mul(*(builder.sext(factor, wide) for factor in factors))

    if a.type == narrow:
        products = emit_wide_product(range(count))
        return builder.trunc(builder.ashr(products, products.type(16)), narrow)
    even, odd = range(0, count, 2), range(1, count, 2)
    # The two forms are equal. LLVM makes `pmaddwd` of the first, and Arm's `smlal` of the second.
    if _HAS_PAIRWISE_PRODUCT:
        products = emit_wide_product(range(count))
        return builder.add(*(_emit_shuffle(builder, products, list(part)) for part in (even, odd)))
    return builder.add(emit_wide_product(even), emit_wide_product(odd))


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load `lanes` consecutive values, starting at `array[index]`; `index` is a tuple."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature.args, args, vector), align=1)

    return vector(array, index, lanes), emit_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in consecutive elements, starting at `array[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_pointer(context, builder, signature.args, args, vector), 1)

    return (types.void(array, index, vector), emit_code) if array.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def gather_vector(_: Any, row: Any, columns: Any, lanes: Any) -> Any:
    """Load `row[columns[:lanes]]` from two contiguous 1-D arrays.

    Scalar loads are faster than the gather instructions of AMD processors.
    """
    vector = Vector(row.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = context.make_array(row)(context, builder, args[0]).data
        indices = context.make_array(columns)(context, builder, args[1]).data
        result = context.get_value_type(vector)(None)
        for lane in map(ir.IntType(32), range(vector.lanes)):
            pointer = builder.gep(values, [builder.load(builder.gep(indices, [lane]))])
            result = builder.insert_element(result, builder.load(pointer), lane)
        return result

    return vector(row, columns, lanes), emit_code


@intrinsic
def convert_vector(_: Any, vector: Any, scalar_type: Any) -> Any:
    """Convert `vector` to a type such as `np.int16`. Floats round to the nearest integer."""
    result = Vector(scalar_type.instance_type, vector.lanes)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, target = args[0], context.get_value_type(result)
        is_wider = scalar_type.instance_type.bitwidth > vector.dtype.bitwidth
        match _is_integer(value), isinstance(result.dtype, types.Integer):
            case True, True:
                return (builder.sext if is_wider else builder.trunc)(value, target)
            case True, False:
                return builder.sitofp(value, target)
            case False, True:
                name = f"llvm.rint.v{vector.lanes}f{vector.dtype.bitwidth}"
                return builder.fptosi(_emit_call(builder, name, value.type, [value]), target)
        return (builder.fpext if is_wider else builder.fptrunc)(value, target)

    return result(vector, scalar_type), emit_code


@intrinsic
def prefetch_line(_: Any, array: Any, index: Any) -> Any:
    """Start to load the cache line of `array[index]` without waiting."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _emit_pointer(context, builder, signature.args, args, Vector(array.dtype, 1))
        options = [ir.IntType(32)(value) for value in (0, 3, 1)]  # read, keep in L1, data
        address = builder.bitcast(pointer, cgutils.voidptr_t)
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *options])

    return types.void(array, index), emit_code


@intrinsic
def get_lane(_: Any, vector: Any, lane: Any) -> Any:
    """Return the value of `vector` in the lane with the index `lane`."""
    return vector.dtype(vector, lane), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def split_vector(_: Any, vector: Any) -> Any:
    """Return the first and the second half of the lanes of `vector`."""
    halves = types.UniTuple(Vector(vector.dtype, vector.lanes // 2), 2)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_tuple(builder, halves, _emit_halves(builder, args[0]))

    return halves(vector), emit_code


@intrinsic(prefer_literal=True)
def make_zero_vector(_: Any, array: Any, lanes: Any) -> Any:
    """Return a vector of `lanes` zeros with the element type of `array`."""
    vector = Vector(array.dtype, lanes.literal_value)
    return vector(array, lanes), lambda context, *_: context.get_value_type(vector)(None)


def make_lanewise(emit: Callable) -> Any:
    """Make a binary intrinsic for two vectors, or a vector and a scalar.

    Parameters
    ----------
    emit : callable
        `emit(builder, a, b)` emits the operation for two LLVM vectors.

    Returns
    -------
    intrinsic
    """

    @intrinsic
    def apply_lanewise(_: Any, a: Any, b: Any) -> Any:
        vector = a if isinstance(a, Vector) else b

        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *_emit_broadcast(context, builder, signature.args, args, vector))

        return vector(a, b), emit_code

    return apply_lanewise


def _make_reduction(emit: Callable) -> Any:
    """Make an intrinsic that reduces a vector to a scalar, combining halves with `emit`."""

    @intrinsic
    def reduce_lanes(_: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while value.type.count > 1:
                value = emit(builder, *_emit_halves(builder, value))
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), emit_code

    return reduce_lanes


maximum = make_lanewise(_emit_maximum)
minimum = make_lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
reduce_max, reduce_sum = _make_reduction(_emit_maximum), _make_reduction(_emit_sum)


def _emit_absolute(builder: Any, value: Any) -> Any:
    if _is_integer(value):
        return _emit_maximum(builder, value, builder.sub(value.type(None), value))
    name = f"llvm.fabs.v{value.type.count}{value.type.element.intrinsic_name}"
    return _emit_call(builder, name, value.type, [value])


def _register_operators(emit: Callable, *operators: Callable) -> None:
    """Implement the Python `operators` for vectors with the LLVM operation `emit`.

    numba's `overload` would compile a function for each operator and each pair of types.
    """

    def infer_type(a: Any, b: Any = None) -> Any:
        return next((operand for operand in (a, b) if isinstance(operand, Vector)), None)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        return emit(builder, *_emit_broadcast(context, builder, signature.args, args, vector))

    for function in operators:
        extending.type_callable(function)(lambda _: infer_type)
        for operands in [Vector], [Vector, Vector], [Vector, types.Number], [types.Number, Vector]:
            extending.lower_builtin(function, *operands)(emit_code)
    Vector.implementations.append((operators, infer_type, emit_code))


_register_operators(_emit_sum, operator.add, operator.iadd)
_register_operators(_emit_difference, operator.sub, operator.isub)
_register_operators(_emit_product, operator.mul, operator.imul)
_register_operators(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
_register_operators(_emit_absolute, abs)
Vector.implementations.append(_VectorModel)


@intrinsic
def find_lane(_: Any, vector: Any, value: Any) -> Any:
    """Return the index of the first lane that equals `value`, or the lane count if none does."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _emit_broadcast(context, builder, signature.args, args, vector)
        bits = builder.bitcast(builder.fcmp_ordered("==", *operands), ir.IntType(vector.lanes))
        return builder.zext(builder.cttz(bits, cgutils.false_bit), ir.IntType(64))

    return types.int64(vector, value), emit_code


@intrinsic
def find_greater(_: Any, vector: Any, value: Any) -> Any:
    """Return a mask whose bit `i` is set if lane `i` of a 64-lane `vector` exceeds `value`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _emit_broadcast(context, builder, signature.args, args, vector)
        return builder.bitcast(_emit_greater(builder, *operands), ir.IntType(64))

    return types.int64(vector, value), emit_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of the integer `mask`."""
    return mask(mask), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


@intrinsic
def select_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if a > b else if_false` in each lane. All but `a` may be scalars."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = _emit_broadcast(context, builder, signature.args, args, a)
        return builder.select(_emit_greater(builder, left, right), *choices)

    return a(a, b, if_true, if_false), emit_code


@kernel
def add_product(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, rows: int, depth: int, columns: int, beta: float
) -> None:
    """Compute `out = beta * out + a[:rows, :depth] @ b[:depth, :columns]`.

    Unlike BLAS, this reads padded rows without a copy, and the result for one row depends neither
    on the other rows nor on the thread count.

    Parameters
    ----------
    a, b, out : ndarray
        Matrices from `allocate_padded`. Rows are processed six at a time, so `a` and `out` need
        `rows` rounded up to a multiple of six.
    rows, depth, columns : int
        The dimensions of the product.
    beta : float
        The factor on the previous `out`; with 0, `out` is overwritten.
    """
    for x in range(0, columns, WIDE):
        for y in range(0, rows, 6):
            s0 = s1 = s2 = s3 = s4 = s5 = make_zero_vector(b, WIDE)
            for z in range(depth):
                row = load_vector(b, (z, x), WIDE)
                s0 += row * a[y, z]
                s1 += row * a[y + 1, z]
                s2 += row * a[y + 2, z]
                s3 += row * a[y + 3, z]
                s4 += row * a[y + 4, z]
                s5 += row * a[y + 5, z]
            for i, tile in enumerate((s0, s1, s2, s3, s4, s5)):
                store_vector(
                    out,
                    (y + i, x),
                    load_vector(out, (y + i, x), WIDE) * beta + tile if beta else tile,
                )
