"""Helpers that emit LLVM IR, for the intrinsics of the CPU and of the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from singa_py.kernels.lang.target import WIDTH

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def emit_shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))


def emit_splat(builder: Any, scalar: Any, width: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, I32(0))
    return emit_shuffle(builder, single, single, [0] * width)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def emit_load(builder: Any, pointer: Any, width: int = WIDTH) -> Any:
    return builder.load(builder.bitcast(pointer, ir.VectorType(F32, width).as_pointer()), align=4)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)


def emit_prefetch(builder: Any, pointer: Any, for_writing: bool = False) -> None:
    purpose, second_level, data = I32(int(for_writing)), I32(2), I32(1)
    pointer = builder.bitcast(pointer, F32.as_pointer())  # the function is declared for one type
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, purpose, second_level, data)


def comparison(symbol: str) -> Callable[..., Any]:
    """A function that emits the comparison of two floats. As in Python, only != holds for NaN."""
    compare = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return lambda builder, a, b: compare(builder, symbol, a, b)
