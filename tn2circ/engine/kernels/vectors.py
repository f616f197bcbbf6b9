"""Pointers and SIMD vectors for numba, so that kernels are written as plain loops over them.

A vector fills one register. A float vector's exponents are a vector of equally wide integers.
"""

import contextlib
import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

# numba's own target, because its disk cache is keyed on that, and the padding must agree with it.
_FEATURES = numba.config.CPU_FEATURES
_HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)
VECTOR_BYTES = 64 if _HAS_AVX512 else 32
ZERO_EXPONENT = -(2**29)  # the exponent of 0: below any other, and safe to add twice

_FRACTION_BITS, _BIAS = {32: 23, 64: 52}, {32: 127, 64: 1023}
_EDITION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that runs without the GIL, and keep it on disk if that is allowed."""
    options = {"nogil": True, "error_model": "numpy"}
    # numba names its files after this, and would not notice that an upgrade changed a helper.
    function.__qualname__ += f"_{_EDITION:x}"
    try:
        compiled = numba.njit(function, cache=True, **options)
    except RuntimeError:  # numba found no folder that it may write to
        return numba.njit(function, **options)
    # A full disk or quota would otherwise fail the query.
    compiled._cache._guard_against_spurious_io_errors = lambda: contextlib.suppress(OSError)
    return compiled


def helper(function: Callable[..., Any], forceinline: bool = False) -> Any:
    """Compile a function that only kernels call."""
    no_wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", forceinline=forceinline, **no_wrappers)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper that is called for every row."""
    return helper(function, forceinline=True)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.count = dtype, 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _integers(vector: Vector) -> Vector:
    return Vector(types.int32 if vector.dtype.bitwidth == 32 else types.int64)


def _floats(vector: Vector) -> Vector:
    return Vector(types.float32 if vector.dtype.bitwidth == 32 else types.float64)


def _call(builder: Any, name: str, result: Any, vector: Any, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name` for the LLVM type `vector`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, fastmath=("reassoc",) if "fadd" in name else ())


def _splat(builder: Any, vector: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, ir.Undefined), scalar, cgutils.int32_t(0))
    zeros = ir.Constant(ir.VectorType(cgutils.int32_t, vector.count), None)
    return builder.shuffle_vector(first, first, zeros)


def _load(builder: Any, vector: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4, typ=vector)


def _store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def _constant(like: Any, value: int) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


@intrinsic
def at(_: Any, memory: Any, offset: Any) -> Any:
    """Return a pointer `offset` entries into a contiguous array, or past another pointer."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = arguments[0]
        if isinstance(memory, types.Array):
            start = context.make_array(memory)(context, builder, start).data
        return builder.gep(start, [arguments[1]])

    return types.CPointer(memory.dtype)(memory, types.int64), generate


@intrinsic
def lanes(_: Any, memory: Any) -> Any:
    """Return how many entries of this memory fill a vector."""
    count = Vector(memory.dtype).count
    return types.int64(memory), lambda context, *_: context.get_constant(types.int64, count)


@intrinsic
def float_bits(_: Any, memory: Any) -> Any:
    """Return the number of fraction bits, and the exponent bias, of this memory's floats."""
    bits, result = memory.dtype.bitwidth, types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [context.get_constant(types.int64, n) for n in (_FRACTION_BITS[bits], _BIAS[bits])]
        return context.make_tuple(builder, result, values)

    return result(memory), generate


@intrinsic
def load(_: Any, pointer: Any, offset: Any) -> Any:
    vector = Vector(pointer.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.gep(arguments[0], [arguments[1]])
        return _load(builder, context.get_value_type(vector), address)

    return vector(pointer, types.int64), generate


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _store(builder, arguments[2], builder.gep(arguments[0], [arguments[1]]))

    return types.void(pointer, types.int64, Vector(pointer.dtype)), generate


@intrinsic
def filled(_: Any, like: Any, scalar: Any) -> Any:
    """Return a vector of `scalar`, with the dtype of a pointer or of another vector."""
    vector = Vector(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _splat(builder, context.get_value_type(vector), arguments[1])

    return vector(like, like.dtype), generate


def _elementwise(emit: Callable[[Any, Any, Any, bool], Any]) -> Any:
    """Return the intrinsic of a vector and another, or a scalar."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            x, y = arguments
            y = y if isinstance(b, Vector) else _splat(builder, x.type, y)
            return emit(builder, x, y, isinstance(a.dtype, types.Float))

        return a(a, a if isinstance(b, Vector) else a.dtype), generate

    return apply


def _overload(python_operator: Any, name: str) -> None:
    def emit(builder: Any, x: Any, y: Any, is_float: bool) -> Any:
        if is_float:
            return getattr(builder, f"f{name}")(x, y, flags=("contract",))
        return getattr(builder, name)(x, y)

    apply = _elementwise(emit)
    overload(python_operator)(
        lambda a, b: (lambda a, b: apply(a, b)) if type(a) is Vector else None
    )


_overload(operator.add, "add")
_overload(operator.sub, "sub")
_overload(operator.mul, "mul")
maximum = _elementwise(lambda builder, x, y, _: _call(builder, "smax", x.type, x.type, x, y))
minimum = _elementwise(lambda builder, x, y, _: _call(builder, "smin", x.type, x.type, x, y))
unsigned_minimum = _elementwise(
    lambda builder, x, y, _: _call(builder, "umin", x.type, x.type, x, y)
)
shift_right = _elementwise(lambda builder, x, y, _: builder.ashr(x, y))


def _reduction(name: str) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (x,) = arguments
            start = [ir.Constant(x.type.element, -0.0)] if name == "fadd" else []
            return _call(builder, f"vector.reduce.{name}", x.type.element, x.type, *start, x)

        return vector.dtype(vector), generate

    return reduce


largest, unsigned_smallest = _reduction("smax"), _reduction("umin")
total, integer_total = _reduction("fadd"), _reduction("add")


def _magnitudes(builder: Any, integers: Any, floats: Any) -> Any:
    bits = builder.bitcast(floats, integers)
    return builder.and_(bits, _constant(bits, 2 ** (integers.element.width - 1) - 1))


@intrinsic
def magnitudes(_: Any, floats: Any) -> Any:
    """Return the bits of the absolute values, as integers that sort as they do."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _magnitudes(builder, context.get_value_type(signature.return_type), arguments[0])

    return _integers(floats)(floats), generate


@intrinsic
def exponents(_: Any, floats: Any) -> Any:
    """Return floor(log2 |x|), kept where 2**-exponent is normal; `ZERO_EXPONENT` for 0."""
    width = floats.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = _magnitudes(builder, context.get_value_type(signature.return_type), arguments[0])
        biased = builder.lshr(bits, _constant(bits, _FRACTION_BITS[width]))
        biased = _call(
            builder, "smin", bits.type, bits.type, biased, _constant(bits, 2 * _BIAS[width] - 1)
        )
        is_zero = builder.icmp_signed("==", bits, _constant(bits, 0))
        exponent = builder.sub(biased, _constant(bits, _BIAS[width]))
        return builder.select(is_zero, _constant(bits, ZERO_EXPONENT), exponent)

    return _integers(floats)(floats), generate


@intrinsic
def powers(_: Any, integers: Any) -> Any:
    """Return 2**n: 0 below the normal range, and the largest power of two above it."""
    width = integers.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (n,) = arguments
        for name, bound in (("smax", -_BIAS[width]), ("smin", _BIAS[width])):
            n = _call(builder, name, n.type, n.type, n, _constant(n, bound))
        biased = builder.add(n, _constant(n, _BIAS[width]))
        bits = builder.shl(biased, _constant(n, _FRACTION_BITS[width]))
        return builder.bitcast(bits, context.get_value_type(signature.return_type))

    return _floats(integers)(integers), generate


@intrinsic
def tile(_: Any, out: Any, rows: Any, step: Any, matrix: Any, depth: Any, pitch: Any) -> Any:
    """Set out[i, :] = sum over k of rows[i][k * step] * matrix[k, :], for a tuple of rows.

    `out` and `matrix` are `pitch` wide, a whole number of vectors. Sums stay in registers.
    """
    vector = Vector(out.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, rows, step, matrix, depth, pitch = arguments
        kind, number = context.get_value_type(vector), cgutils.intp_t
        starts = cgutils.unpack_tuple(builder, rows)
        column = cgutils.alloca_once_value(builder, number(0))

        def entry(base: Any, row: Any, first: Any, j: int) -> Any:
            offset = builder.add(
                builder.mul(row, pitch), builder.add(first, number(j * kind.count))
            )
            return builder.gep(base, [offset])

        for width in (4, 3, 2, 1) if _HAS_AVX512 else (3, 2, 1):
            left = builder.sub(pitch, builder.load(column))
            with cgutils.for_range(builder, builder.sdiv(left, number(width * kind.count))):
                first, zero = builder.load(column), ir.Constant(kind, None)
                sums = [
                    [cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in starts
                ]
                with cgutils.for_range(builder, depth) as loop:
                    b = [
                        _load(builder, kind, entry(matrix, loop.index, first, j))
                        for j in range(width)
                    ]
                    for start, row_sums in zip(starts, sums, strict=True):
                        scalar = builder.load(builder.gep(start, [builder.mul(loop.index, step)]))
                        a = _splat(builder, kind, scalar)
                        for part, slot in zip(b, row_sums, strict=True):
                            added = _call(
                                builder, "fmuladd", kind, kind, a, part, builder.load(slot)
                            )
                            builder.store(added, slot)
                for i, row_sums in enumerate(sums):
                    for j, slot in enumerate(row_sums):
                        _store(builder, builder.load(slot), entry(out, number(i), first, j))
                builder.store(builder.add(first, number(width * kind.count)), column)

    return types.void(out, rows, types.int64, matrix, types.int64, types.int64), generate
