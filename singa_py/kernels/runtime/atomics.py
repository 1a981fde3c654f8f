"""Atomic operations and spin waits, for threads and for processes that share memory."""

from typing import Any

from llvmlite import ir

from singa_py.kernels.lang.deferred import types
from singa_py.kernels.lang.emit import I32, I64, call_llvm
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.lang.target import IS_X86

APART = 16
"""The distance in words between counters with different writers, which avoids false sharing."""
_SPINS_BEFORE_YIELD = 64


@intrinsic(lambda word: types.int64(word))
def atomic_read(builder: Any, word: Any) -> Any:
    return builder.load_atomic(word, "acquire", 8)


@intrinsic(lambda word, value: types.void(word, types.int64))
def atomic_write(builder: Any, word: Any, value: Any) -> None:
    builder.store_atomic(value, word, "release", 8)


@intrinsic(lambda word, amount: types.int64(word, types.int64))
def atomic_add(builder: Any, word: Any, amount: Any) -> Any:
    """Add to the word, and return its previous value."""
    return builder.atomic_rmw("add", word, amount, "acq_rel")


@intrinsic(lambda spins: types.void(types.int64))
def spin_wait(builder: Any, spins: Any) -> None:
    """One iteration of a spin loop. A long wait yields the core, in case cores are scarce."""
    if IS_X86:
        call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with builder.if_then(builder.icmp_signed(">", spins, I64(_SPINS_BEFORE_YIELD))):
        call_llvm(builder, "sched_yield", I32)
