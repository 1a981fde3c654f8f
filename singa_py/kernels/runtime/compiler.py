"""Turns a Python function into a C function `void f(int64 *arguments, int64 task)`.

One calling convention lets a single loop walk any table of calls, so a new model compiles nothing.
"""

import ctypes
import functools
import inspect
import operator
import struct
import threading
import time
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from singa_py.kernels.lang import target
from singa_py.kernels.lang.deferred import Deferred, numba, numba_types, types
from singa_py.kernels.lang.emit import I64
from singa_py.kernels.lang.simd import inlined
from singa_py.kernels.runtime import cache

Argument = np.ndarray | int | float

_Function = typing.TypeVar("_Function", bound=Callable[..., None])

_loading = threading.Lock()


def target_machine(
    triple: str = target.TRIPLE, cpu: str = target.CPU, features: str = target.FEATURES
) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _linker() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def _entry(name: str, body: Any) -> str:
    """The C entry point, as LLVM IR. If numba made it, it would optimise `body` a second time."""
    context, kinds = body.target_context, body.signature.args
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64]), name)
    builder, (words, task) = ir.IRBuilder(entry.append_basic_block()), entry.args
    arguments = [task]
    for place, kind in enumerate(kinds[1:]):
        pointer = context.get_value_type(kind).as_pointer()
        arguments.append(builder.load(builder.bitcast(builder.gep(words, [I64(place)]), pointer)))
    callee = context.declare_function(module, body.fndesc)
    context.call_conv.call_function(builder, callee, types.none, kinds, arguments)
    builder.ret_void()
    return str(module)


_word_at = ctypes.c_int64.from_address
_DATA = object.__basicsize__  # NumPy's ABI puts an array's data pointer right after the header


def address(array: np.ndarray) -> int:
    """A faster `array.ctypes.data`. Eager graphs take the address of every argument."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a kernel needs an array, not {type(array).__name__}")
    return _word_at(id(array) + _DATA).value


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    return numba_types.PointerType(getattr(types, typing.get_args(annotation)[1]))


def called(function: Callable[..., None]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_numba_type(x.annotation) for x in parameters)
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    # Unless it is stated, numba takes `forceinline` from the function that it is compiling.
    return numba.njit(signature, fastmath=False, forceinline=False, **options)(function)


def subroutine(function: _Function) -> _Function:
    """Compile `function` once, for arguments annotated as a kernel's are.

    Unlike `inline`, this makes no copy at each call, which keeps a large kernel quick to compile.
    """
    return typing.cast(_Function, Deferred(function, called))


def _packer(annotation: Any) -> Callable[[Any], int]:
    if annotation is int:
        return operator.index
    if annotation is float:
        return lambda number: int.from_bytes(struct.pack("<d", number), "little", signed=True)
    dtype = np.dtype(typing.get_args(annotation)[1])

    def pack(array: np.ndarray) -> int:
        if array.dtype is not dtype and array.dtype != dtype:
            raise TypeError(f"a kernel needs an array of {dtype}, not of {array.dtype}")
        return address(array)

    return pack


class Kernel:
    """A function of (task, *arguments), compiled when first used.

    The arguments are annotated as pointers, `int` or `float`. Tasks write disjoint outputs, so
    any thread may take any of them. A kernel cannot raise or allocate. By convention an argument
    named `share` is the number of items in a task, as `program.split` gives it.
    """

    loading_seconds: typing.ClassVar[float] = 0.0
    """The time that this process has spent compiling kernels or reading them from the cache."""
    before_compiling: typing.ClassVar[Callable[[], None] | None] = None
    """A callback that runs once, before the next kernel that is not in the cache is compiled."""

    def __init__(self, body: Callable[..., None], name: str | None = None) -> None:
        self.name = name or f"{body.__module__.rpartition('.')[2]}.{body.__name__.lstrip('_')}"
        self._body = body
        self._annotations = [x.annotation for x in inspect.signature(body).parameters.values()][1:]
        self._packers = [_packer(annotation) for annotation in self._annotations]

    def pack(self, arguments: tuple[Argument, ...]) -> list[int]:
        """The arguments as 64-bit words. An array is passed as its first element's address."""
        if len(arguments) != len(self._packers):
            raise ValueError(f"{self.name} takes {len(self._packers)} arguments")
        return list(map(operator.call, self._packers, arguments))

    @functools.cached_property
    def address(self) -> int:
        with _loading:
            began = time.perf_counter()
            code = cache.cached(self.name, self._compile)
            _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
            _linker().finalize_object()
            Kernel.loading_seconds += time.perf_counter() - began
            return int(_linker().get_function_address(self.name))

    @staticmethod
    def announce_compiling() -> None:
        if notify := Kernel.before_compiling:
            Kernel.before_compiling = None
            notify()

    def _compile(self) -> bytes:
        self.announce_compiling()
        return bytes(target_machine().emit_object(self.module()))

    def module(self) -> Any:
        """The optimised LLVM module, which exports the kernel alone and needs nothing of numba."""
        function = inlined(self._body)
        signature = (types.int64, *map(_numba_type, self._annotations))
        function.compile(signature)
        body = function.overloads[signature]
        module = llvm.parse_assembly(body.library.get_llvm_str())
        module.link_in(llvm.parse_assembly(_entry(self.name, body)))
        for symbol in (*module.functions, *module.global_variables):
            if symbol.name != self.name and not symbol.is_declaration:
                symbol.linkage = "internal"
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        tuning = llvm.create_pipeline_tuning_options()
        passes.run(module, llvm.create_pass_builder(target_machine(), tuning))
        needed = [function.name for function in module.functions if function.is_declaration]
        # numba keeps each exception that the code may raise as a constant.
        needed += ["an exception" for x in module.global_variables if "picklebuf" in x.name]
        if any(not name.startswith(("llvm.", "sched_yield")) for name in needed):
            raise TypeError(f"{self.name} can raise, allocate or call a library: it needs {needed}")
        return module
