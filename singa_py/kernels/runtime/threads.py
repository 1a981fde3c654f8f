"""The loop that runs a table of kernel calls without the GIL, and its thread pool.

A call is over when its tasks are done, not when every thread has checked in, so a thread that is
asleep or descheduled delays nobody. Each thread starts on the same range of every call's tasks,
whose data its cache may still hold, and then steals the tasks that the others have left.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from singa_py.kernels.lang import Ints, inline
from singa_py.kernels.lang.deferred import cgutils, numba_types, types
from singa_py.kernels.lang.emit import I32, I64, call_llvm
from singa_py.kernels.lang.simd import intrinsic
from singa_py.kernels.lang.target import IS_ARM, IS_X86
from singa_py.kernels.runtime.atomics import APART, atomic_add, atomic_read, atomic_write, spin_wait
from singa_py.kernels.runtime.compiler import Kernel

# A row of the table: these words, then the kernel's arguments.
_ADDRESS, TASKS, _ROW_LENGTH, ROW_HEADER = range(4)
STOP_IF = 0
"""In place of an address: the walk ends here unless the row's argument points at 0."""
# Offsets in the threads' shared state, which ends with each thread's count of unclaimed tasks.
_CALLS, _ROW, _WALKING, _DONE, _UNCLAIMED = 0, 1, 2, APART, 2 * APART
_SPINS_BEFORE_SLEEP = 4000  # a millisecond or so: longer than Python takes between two programs


@intrinsic(lambda pointer: types.int64(pointer))
def _address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


@intrinsic(lambda address: numba_types.PointerType(types.int64)(types.int64))
def _ints_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic(lambda row, task: types.void(row, types.int64))
def invoke(builder: Any, row: Any, task: Any) -> None:
    function = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64])
    address = builder.inttoptr(builder.load(row), function.as_pointer())
    builder.call(address, [builder.gep(row, [I64(ROW_HEADER)]), task])


@intrinsic(lambda mode: types.int64(types.int64))
def _swap_float_mode(builder: Any, mode: Any) -> Any:
    """Set the floating-point control register, and return its previous value."""
    if IS_ARM:
        before = call_llvm(builder, "llvm.aarch64.get.fpcr", I64)
        call_llvm(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return before
    if not IS_X86:
        return mode
    register = cgutils.alloca_once(builder, I32)
    call_llvm(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), register)
    before = builder.zext(builder.load(register), I64)
    builder.store(builder.trunc(mode, I32), register)
    call_llvm(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), register)
    return before


# Round to nearest and keep subnormals, whatever another library has set on this thread.
_IEEE_MODE = 0x1F80 if IS_X86 else 0


@inline
def _take_tasks(shared: Ints, thread: int, threads: int) -> None:
    for turn in range(threads):
        owner = (thread + turn) % threads
        unclaimed = shared + (_UNCLAIMED + owner * APART)
        while atomic_read(unclaimed) > 0:
            left = atomic_add(unclaimed, -1)
            if left > 0:
                # The caller cannot move to the next row while this task is unfinished.
                row = _ints_at(shared[_ROW])
                invoke(row, (owner + 1) * row[TASKS] // threads - left)
                atomic_add(shared + _DONE, 1)


@inline
def _distribute(row: Ints, shared: Ints, threads: int) -> None:
    tasks = row[TASKS]
    shared[_ROW], shared[_DONE] = _address_of(row), 0
    for owner in range(threads):
        count = (owner + 1) * tasks // threads - owner * tasks // threads
        atomic_write(shared + (_UNCLAIMED + owner * APART), count)
    atomic_add(shared + _CALLS, 1)
    _take_tasks(shared, 0, threads)
    spins = 0
    while atomic_read(shared + _DONE) < tasks:
        spins += 1
        spin_wait(spins)


@Kernel
def _walk(threads: int, table: Ints, length: int, shared: Ints) -> None:
    callers_mode = _swap_float_mode(_IEEE_MODE)
    atomic_add(shared + _WALKING, threads - 1)
    start = 0
    while start < length:
        row = table + start
        if row[_ADDRESS] == STOP_IF:
            if _ints_at(row[ROW_HEADER])[0]:
                break
        elif threads > 1 and row[TASKS] > 1:
            _distribute(row, shared, threads)
        else:
            for task in range(row[TASKS]):
                invoke(row, task)
        start += row[_ROW_LENGTH]
    atomic_add(shared + _WALKING, 1 - threads)
    _swap_float_mode(callers_mode)


@Kernel
def walk_own_table(task: int, tables: Ints) -> None:
    """Run a whole table on one thread. `tables` has an address and a length for each task."""
    table, start = _ints_at(tables[2 * task]), 0
    while start < tables[2 * task + 1]:
        row = table + start
        for each in range(row[TASKS]):
            invoke(row, each)
        start += row[_ROW_LENGTH]


@Kernel
def _help(thread: int, shared: Ints, threads: int) -> None:
    _swap_float_mode(_IEEE_MODE)
    spins, seen = 0, -1
    while spins < _SPINS_BEFORE_SLEEP or atomic_read(shared + _WALKING):
        calls = atomic_read(shared + _CALLS)
        if calls != seen:
            _take_tasks(shared, thread, threads)
            spins, seen = 0, calls
        spins += 1
        spin_wait(spins)


@functools.cache
def _callable(kernel: Kernel) -> Callable[[Any, int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(kernel.address)


_WalkArguments = ctypes.c_int64 * 3


class ThreadPool:
    """A pool of `threads`, counting the caller of `walk`. The others sleep when idle."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._shared = np.zeros(_UNCLAIMED + threads * APART, np.int64)
        self._shared_address = self._shared.ctypes.data
        # These are reused, because creating them takes as long as a small call.
        self._arguments = _WalkArguments(0, 0, self._shared_address)
        self._arguments_address = ctypes.addressof(self._arguments)
        self._in_use = threading.Lock()
        self._sleepers: list[threading.Event] = []
        self._closed = False
        for thread in range(1, threads):
            threading.Thread(
                target=self._serve, args=(thread, _callable(_help)), daemon=True
            ).start()

    def _serve(self, thread: int, help_: Callable[[Any, int], None]) -> None:
        alarm = threading.Event()
        while not self._closed:
            # A walk may have begun while this thread waited for the GIL, and would not wake it.
            if not self._in_use.locked():
                self._sleepers.append(alarm)
                if not self._closed:
                    alarm.wait()
                alarm.clear()
            help_((ctypes.c_int64 * 2)(self._shared_address, self.threads), thread)

    @functools.cached_property
    def _walk(self) -> Callable[[Any, int], None]:
        return _callable(_walk)

    def walk(self, table_address: int, length: int) -> None:
        """Run a table. If the pool is busy, the caller runs the table on its own thread."""
        if not self._in_use.acquire(False):
            self._walk(_WalkArguments(table_address, length, self._shared_address), 1)
            return
        try:
            if self._sleepers:
                self._wake()
            self._arguments[0], self._arguments[1] = table_address, length
            self._walk(self._arguments_address, self.threads)
        finally:
            self._in_use.release()

    def _wake(self) -> None:
        while self._sleepers:
            self._sleepers.pop().set()

    def close(self) -> None:
        self._closed = True
        with self._in_use:
            self._wake()


pool = ThreadPool(1)
pool_lock = threading.RLock()
"""Held to replace `pool`, and by whoever needs the number of threads to stay as it is."""


def set_threads(threads: int) -> None:
    """Choose how many threads run this process's kernels. No result depends on it."""
    global pool
    with pool_lock:
        if threads != pool.threads:
            pool.close()
            pool = ThreadPool(threads)


@contextlib.contextmanager
def as_one_thread() -> Iterator[None]:
    """Calls that are appended inside the block are cut into tasks for a single thread."""
    global pool
    with pool_lock:
        before, pool = pool, ThreadPool(1)
        try:
            yield
        finally:
            pool = before
