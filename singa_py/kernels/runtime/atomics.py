"""Atomic operations and spin waits, for threads and for processes that share memory."""

from typing import Any

from llvmlite import ir

from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I32, I64, call_llvm
from singa_py.kernels.lang.simd import Lowering, intrinsic
from singa_py.kernels.lang.target import IS_X86

APART = 16
"""The distance in words between counters with different writers, which avoids false sharing."""
_SPINS_BEFORE_YIELD = 64


@intrinsic
def atomic_read(typing: Any, word: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "acquire", 8)

    return types.int64(word), emit


@intrinsic
def atomic_write(typing: Any, word: Any, value: Any) -> Lowering:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(word, types.int64), emit


@intrinsic
def atomic_add(typing: Any, word: Any, amount: Any) -> Lowering:
    """Add to the word, and return its previous value."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", *values, "acq_rel")

    return types.int64(word, types.int64), emit


@intrinsic
def spin_wait(typing: Any, spins: Any) -> Lowering:
    """One iteration of a spin loop. A long wait yields the core, in case cores are scarce."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(builder.icmp_signed(">", values[0], I64(_SPINS_BEFORE_YIELD))):
            call_llvm(builder, "sched_yield", I32)

    return types.void(types.int64), emit
