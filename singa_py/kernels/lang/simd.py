"""What kernels are written in: raw pointers and float vectors, as numba types over LLVM's.

Arithmetic carries no fast-math flags, so LLVM may neither reorder nor contract it. A scalar
beside a vector is rounded to float32 and copied to every lane.
"""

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


def intrinsic(define: Callable[..., Lowering]) -> Callable[..., Any]:
    """`define` takes its arguments' types, and returns a signature and a function that emits IR."""
    return Deferred(define, lambda function: extending.intrinsic(function))


def _intrinsic_of_constants(define: Callable[..., Lowering]) -> Callable[..., Any]:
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
    @intrinsic
    def load(typing: Any, pointer: Any, count: Any) -> Lowering:
        """Read a vector, or only `count` floats if that is fewer. The other lanes are +0."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            source, wanted = values
            vector = ir.VectorType(F32, width)
            result = cgutils.alloca_once(builder, vector)
            is_whole = builder.icmp_signed(">=", wanted, I64(width))
            with builder.if_else(is_whole, likely=True) as (whole, part):
                with whole:
                    builder.store(emit_load(builder, source, width), result)
                with part:
                    mask = _first_lanes(builder, wanted, width)
                    name = f"llvm.masked.load.v{width}f32.p0"
                    loaded = call_llvm(builder, name, vector, source, I32(4), mask, vector(None))
                    builder.store(loaded, result)
            return builder.load(result)

        return numba_types.VectorType(width)(pointer, types.int64), emit

    return load


def _splatter(width: int) -> Any:
    @intrinsic
    def splat(typing: Any, scalar: Any) -> Lowering:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit_splat(builder, values[0], width)

        return numba_types.VectorType(width)(types.float32), emit

    return splat


load, load_lanes, load_bundle = _loader(WIDTH), _loader(LANES), _loader(BUNDLE)
splat, splat_lanes, splat_one = _splatter(WIDTH), _splatter(LANES), _splatter(1)
splat_bundle = _splatter(BUNDLE)


# Loads a row of a register tile, or of a packed panel.
load_panel = _loader(TILE_COLUMNS)


@intrinsic
def store(typing: Any, pointer: Any, vector: Any, count: Any) -> Lowering:
    """Write a vector, or only its first `count` lanes if that is fewer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target, value, wanted = values
        is_whole = builder.icmp_signed(">=", wanted, I64(vector.width))
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                emit_store(builder, target, value)
            with part:
                mask = _first_lanes(builder, wanted, vector.width)
                name = f"llvm.masked.store.v{vector.width}f32.p0"
                call_llvm(builder, name, ir.VoidType(), value, target, I32(4), mask)

    return types.void(pointer, vector, types.int64), emit


def _prefetcher(for_writing: bool) -> Any:
    @intrinsic
    def prefetch(typing: Any, pointer: Any) -> Lowering:
        """Start fetching a cache line. An invalid address is harmless."""

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            purpose, second_level, data = I32(int(for_writing)), I32(2), I32(1)
            call_llvm(
                builder, "llvm.prefetch.p0", ir.VoidType(), *values, purpose, second_level, data
            )

        return types.void(pointer), emit

    return prefetch


# Prefetching for a write also takes the line from other cores, so that the store need not wait.
prefetch, prefetch_for_write = _prefetcher(for_writing=False), _prefetcher(for_writing=True)


@inline
def sync_lanes() -> None:
    """Call before a lane reads another lane's memory. A no-op on the CPU, a barrier on a GPU."""


@intrinsic
def keep_first(typing: Any, vector: Any, count: Any) -> Lowering:
    """The first `count` lanes, and +0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, wanted = values
        wanted = call_llvm(builder, "llvm.smin.i64", I64, wanted, I64(vector.width))
        return builder.select(_first_lanes(builder, wanted, vector.width), value, value.type(None))

    return vector(vector, types.int64), emit


@intrinsic
def add_lanes(typing: Any, vector: Any) -> Lowering:
    """The sum of the lanes: the upper half is added to the lower until one is left."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            lower = emit_shuffle(builder, value, value, range(half))
            value = builder.fadd(lower, emit_shuffle(builder, value, value, range(half, 2 * half)))
        return builder.extract_element(value, I32(0))

    return types.float32(vector), emit


@intrinsic
def has_negative_zero(typing: Any, vectors: Any) -> Lowering:
    """Whether any vector of a tuple holds -0, whose bits are those of the smallest int32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, lanes = ir.VectorType(I32, WIDTH), ir.IntType(WIDTH)
        least = words(0)
        for vector in cgutils.unpack_tuple(builder, values[0]):
            for start in range(0, vector.type.count, WIDTH):
                part = emit_shuffle(builder, vector, vector, range(start, start + WIDTH))
                name = f"llvm.smin.v{WIDTH}i32"
                least = call_llvm(builder, name, words, least, builder.bitcast(part, words))
        found = builder.icmp_signed("==", least, words(-(2**31)))
        return builder.icmp_signed("!=", builder.bitcast(found, lanes), lanes(0))

    return types.boolean(vectors), emit


@_intrinsic_of_constants
def stack_floats(typing: Any, count: Any) -> Lowering:
    """Scratch for a constant number of floats, aligned to a cache line."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            scratch = builder.alloca(F32, size=I64(count.literal_value))
        scratch.align = 64
        return scratch

    return numba_types.PointerType(types.float32)(count), emit
