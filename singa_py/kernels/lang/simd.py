"""What kernels are written in: raw pointers and float vectors, as numba types over LLVM's.

Arithmetic carries no fast-math flags, so LLVM may neither reorder nor contract it. A scalar
beside a vector is rounded to float32 and copied to every lane.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, cast

from llvmlite import ir

from singa_py.kernels.lang.deferred import Deferred, cgutils, extending, numba, numba_types, types
from singa_py.kernels.lang.emit import (
    F32,
    I32,
    I64,
    call_llvm,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_shuffle,
    emit_splat,
    emit_store,
)
from singa_py.kernels.lang.target import TILE_COLUMNS, WIDTH

LANES = 16
"""The logical lanes of a long reduction, on every CPU."""

BUNDLE = 32
"""Floats that a kernel may treat as one vector, to keep several registers busy."""

# Annotations for kernels. Those of an entry point also say how its arguments are passed.
Floats: TypeAlias = Annotated[Any, "float32"]
Doubles: TypeAlias = Annotated[Any, "float64"]
Ints: TypeAlias = Annotated[Any, "int64"]
Bytes: TypeAlias = Annotated[Any, "uint8"]
Vector: TypeAlias = Any
Lowering: TypeAlias = tuple[Any, Callable[..., Any]]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(
        function,
        fastmath=False,
        error_model="numpy",
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def inline(function: _Function) -> _Function:
    """Compile `function` into the kernels that call it."""
    return cast(_Function, Deferred(function, inlined))


def intrinsic(signature: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of (builder, *values) that emits IR, so that kernels can call it.

    `signature` takes the types of a call's arguments, and gives its numba signature.
    """

    def register(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def define(typing: Any, *kinds: Any) -> Lowering:
            return signature(*kinds), lambda context, builder, _, values: emit(builder, *values)

        return extending.intrinsic(define)

    return lambda emit: Deferred(emit, register)


def _intrinsic_of_constants(define: Callable[..., Lowering]) -> Callable[..., Any]:
    """`define` takes its arguments' types, and returns a signature and a function that emits IR."""
    return Deferred(define, lambda function: extending.intrinsic(prefer_literal=True)(function))


def _primitive(emit: Callable[..., Any]) -> Callable[..., Vector]:
    """Turn a function that emits IR into a function of vectors that kernels can call."""
    arity = emit.__code__.co_argcount - 1
    return Deferred(emit, lambda function: numba_types.define(function, arity, emit))


@_primitive
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return emit_fma(builder, a, b, c)


@_primitive
def select(builder: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(mask, if_true, if_false)


@_primitive
def sqrt(builder: Any, x: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.v{x.type.count}f32", x.type, x)


@_primitive
def magnitude(builder: Any, x: Any) -> Any:
    return call_llvm(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x)


@_primitive
def power_of_two(builder: Any, n: Any) -> Any:
    """2 ** n for whole n from -126 to 127."""
    words = ir.VectorType(I32, n.type.count)
    biased = builder.add(builder.fptosi(n, words), words(127))
    return builder.bitcast(builder.shl(biased, words(23)), n.type)


@_primitive
def exponent(builder: Any, x: Any) -> Any:
    """The e of a positive, normal x = m * 2 ** e with 1 <= m < 2."""
    words = ir.VectorType(I32, x.type.count)
    biased = builder.lshr(builder.bitcast(x, words), words(23))
    return builder.sitofp(builder.sub(biased, words(127)), x.type)


@_primitive
def mantissa(builder: Any, x: Any) -> Any:
    """The m of a normal x = m * 2 ** e with 1 <= m < 2."""
    words = ir.VectorType(I32, x.type.count)
    fraction = builder.and_(builder.bitcast(x, words), words(0x007FFFFF))
    return builder.bitcast(builder.or_(fraction, words(0x3F800000)), x.type)


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    numbers = ir.VectorType(I32, width)(list(range(width)))
    return builder.icmp_signed("<", numbers, emit_splat(builder, builder.trunc(count, I32), width))


def _loader(width: int) -> Any:
    @intrinsic(lambda pointer, count: numba_types.VectorType(width)(pointer, types.int64))
    def load(builder: Any, pointer: Any, count: Any) -> Any:
        """Read a vector, or only `count` floats if that is fewer. The other lanes are +0."""
        vector = ir.VectorType(F32, width)
        result = cgutils.alloca_once(builder, vector)
        is_whole = builder.icmp_signed(">=", count, I64(width))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                builder.store(emit_load(builder, pointer, width), result)
            with part:
                mask = _first_lanes(builder, count, width)
                name = f"llvm.masked.load.v{width}f32.p0"
                loaded = call_llvm(builder, name, vector, pointer, I32(4), mask, vector(None))
                builder.store(loaded, result)
        return builder.load(result)

    return load


def _splatter(width: int) -> Any:
    @intrinsic(lambda scalar: numba_types.VectorType(width)(types.float32))
    def splat(builder: Any, scalar: Any) -> Any:
        return emit_splat(builder, scalar, width)

    return splat


load, load_lanes, load_bundle = _loader(WIDTH), _loader(LANES), _loader(BUNDLE)
splat, splat_lanes, splat_one = _splatter(WIDTH), _splatter(LANES), _splatter(1)
splat_bundle = _splatter(BUNDLE)


# Loads a row of a register tile, or of a packed panel.
load_panel = _loader(TILE_COLUMNS)


@intrinsic(lambda pointer, vector, count: types.void(pointer, vector, types.int64))
def store(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    """Write a vector, or only its first `count` lanes if that is fewer."""
    width = vector.type.count
    is_whole = builder.icmp_signed(">=", count, I64(width))
    with builder.if_else(is_whole, likely=True) as (whole, part):
        with whole:
            emit_store(builder, pointer, vector)
        with part:
            mask = _first_lanes(builder, count, width)
            name = f"llvm.masked.store.v{width}f32.p0"
            call_llvm(builder, name, ir.VoidType(), vector, pointer, I32(4), mask)


def _prefetcher(for_writing: bool) -> Any:
    @intrinsic(lambda pointer: types.void(pointer))
    def prefetch(builder: Any, pointer: Any) -> None:
        """Start fetching a cache line. An invalid address is harmless."""
        emit_prefetch(builder, pointer, for_writing)

    return prefetch


# Prefetching for a write also takes the line from other cores, so that the store need not wait.
prefetch, prefetch_for_write = _prefetcher(for_writing=False), _prefetcher(for_writing=True)


@intrinsic(lambda x: types.float64(types.float32))
def double(builder: Any, x: Any) -> Any:
    """One float32 as a float64. A GPU computes in float32 whenever either operand is one."""
    return builder.fpext(x, ir.DoubleType())


@inline
def sync_lanes() -> None:
    """Call before a lane reads another lane's memory. A no-op on the CPU, a barrier on a GPU."""


@intrinsic(lambda vector, count: vector(vector, types.int64))
def keep_first(builder: Any, vector: Any, count: Any) -> Any:
    """The first `count` lanes, and +0 in the others."""
    wanted = call_llvm(builder, "llvm.smin.i64", I64, count, I64(vector.type.count))
    mask = _first_lanes(builder, wanted, vector.type.count)
    return builder.select(mask, vector, vector.type(None))


@intrinsic(lambda vector: types.float32(vector))
def add_lanes(builder: Any, vector: Any) -> Any:
    """The sum of the lanes: the upper half is added to the lower until one is left."""
    while (half := vector.type.count // 2) > 0:
        lower = emit_shuffle(builder, vector, vector, range(half))
        vector = builder.fadd(lower, emit_shuffle(builder, vector, vector, range(half, 2 * half)))
    return builder.extract_element(vector, I32(0))


@intrinsic(lambda vectors: types.boolean(vectors))
def has_negative_zero(builder: Any, vectors: Any) -> Any:
    """Whether any vector of a tuple holds -0, whose bits are those of the smallest int32."""
    words, lanes = ir.VectorType(I32, WIDTH), ir.IntType(WIDTH)
    least = words(0)
    for vector in cgutils.unpack_tuple(builder, vectors):
        for start in range(0, vector.type.count, WIDTH):
            part = emit_shuffle(builder, vector, vector, range(start, start + WIDTH))
            name = f"llvm.smin.v{WIDTH}i32"
            least = call_llvm(builder, name, words, least, builder.bitcast(part, words))
    found = builder.icmp_signed("==", least, words(-(2**31)))
    return builder.icmp_signed("!=", builder.bitcast(found, lanes), lanes(0))


@_intrinsic_of_constants
def stack_floats(typing: Any, count: Any) -> Lowering:
    """Scratch for a constant number of floats, aligned to a cache line."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            scratch = builder.alloca(F32, size=I64(count.literal_value))
        scratch.align = 64
        return scratch

    return numba_types.PointerType(types.float32)(count), emit
