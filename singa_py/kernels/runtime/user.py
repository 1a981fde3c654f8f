"""A user's numba function on one example's arrays, as a kernel that a program can call.

Each process compiles it in memory, because a cache on disk could not track all its dependencies.
"""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from singa_py.kernels.lang import inline
from singa_py.kernels.lang.deferred import arrayobj, caching, extending, numba, types
from singa_py.kernels.lang.emit import F32, I64
from singa_py.kernels.lang.simd import Lowering, intrinsic
from singa_py.kernels.runtime.compiler import Argument, Kernel, address
from singa_py.kernels.runtime.program import Program, split
from singa_py.kernels.runtime.strides import contiguous, require

# A call's arguments are these words, then a record for each array.
_SHARE, _EXAMPLES, _FAILED, _RECORDS = range(4)
_ADDRESS, _STEP, _SIZE, _SHAPE = range(4)
_COST = 16  # a guess at the work for each float touched, for sizing tasks

_LOOSE_MATH = re.compile(
    r"\b(?:f[a-z]{3}|call)(?: nnan| ninf| nsz)* (?:fast|reassoc|arcp|contract|afn)\b"
)
_INEXACT = re.compile(r"llvm\.(?:exp|exp2|exp10|log|log2|log10|pow|a?(?:sin|cos|tan)\w*|fmuladd)\.")
# LLVM's exact operations, and numba's own handling of memory and exceptions.
_HARMLESS = re.compile(r"llvm\.|NRT_|_?Py|numba_(?:gil|do_raise|unpickle|runtime)")


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _reached(function: Any, seen: set[int]) -> Iterator[Any]:
    """`function` if it is jitted, and every numba function that it refers to, recursively."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if extending.is_jitted(function):
        yield function
    source = getattr(function, "py_func", function)
    names = list(_names(source.__code__))
    found = [source.__globals__.get(name) for name in names]
    found += inspect.getclosurevars(source).nonlocals.values()
    for value in found:
        if extending.is_jitted(value):
            yield from _reached(value, seen)
        elif inspect.ismodule(value):
            members = (vars(value).get(name) for name in names)
            found += [new for new in members if all(new is not old for old in found)]


def _refuse_unsafe_options(name: str, function: Any) -> None:
    for reached in _reached(function, set()):
        options = reached.targetoptions | {
            "cache": not isinstance(reached._cache, caching.NullCache)
        }
        for option, harm in [
            ("fastmath", "gives other bits on another CPU"),
            ("parallel", "gives other bits on another number of threads"),
            ("cache", "may load code that is out of date"),
        ]:
            if options.get(option):
                raise ValueError(f"{name}: remove {option} from {reached.__name__}, as it {harm}")


def _example_reader(kinds: Sequence[Any], starts: Sequence[int], shape_at: int) -> Any:
    """An intrinsic that builds one example's arrays from the records at `starts`."""

    def read(typing: Any, words: Any, example: Any) -> Lowering:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def word(place: int) -> Any:
                return builder.load(builder.gep(values[0], [I64(place)]))

            arrays = []
            for kind, start in zip(kinds, starts, strict=False):
                first = builder.inttoptr(word(start + _ADDRESS), F32.as_pointer())
                data = builder.gep(first, [builder.mul(values[1], word(start + _STEP))])
                shape = [word(start + shape_at + axis) for axis in range(kind.ndim)]
                strides = list(itertools.accumulate(shape[:0:-1], builder.mul, initial=I64(4)))
                array = context.make_array(kind)(context, builder)
                arrayobj.populate_array(
                    array, data, shape, strides[::-1], itemsize=I64(4), meminfo=None
                )
                arrays.append(array._getvalue())
            return context.make_tuple(builder, signature.return_type, arrays)

        return types.Tuple(kinds)(words, types.int64), emit

    return extending.intrinsic(read)


@intrinsic(lambda place, value: types.void(types.int64, types.int64))
def _write_word(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(place, I64.as_pointer()))


class UserKernel(Kernel):
    """`function`, compiled for arrays of these ranks. It may write only the first `outputs`."""

    def __init__(self, name: str, function: Any, ranks: Sequence[int], outputs: int) -> None:
        _refuse_unsafe_options(name, function)
        self.name = name
        kinds = [
            types.Array(types.float32, rank, "C", readonly=place >= outputs)
            for place, rank in enumerate(ranks)
        ]
        compile_ = numba.njit(tuple(kinds), fastmath=False, error_model="numpy", boundscheck=True)
        try:
            self.checked = checked = compile_(getattr(function, "py_func", function))
        except numba.NumbaError as error:
            raise TypeError(
                f"{name} does not compile for arrays of {ranks} axes: {error}"
            ) from None
        starts = list(itertools.accumulate((_SHAPE + rank for rank in ranks), initial=_RECORDS))
        arrays = _example_reader(kinds, starts, _SHAPE)
        flat_outputs = _example_reader([types.float32[::1]] * outputs, starts, _SIZE)

        def entry(words: Any, task: int) -> None:
            share = words[_SHARE]
            for example in range(task * share, min(words[_EXAMPLES], (task + 1) * share)):
                if not succeeds(arrays(words, example)):
                    _write_word(words[_FAILED], example)
                    for out in flat_outputs(words, example):
                        for i in range(len(out)):
                            out[i] = np.nan

        def attempt(example: tuple[np.ndarray, ...]) -> bool:
            try:
                checked(*example)
            except Exception:
                return False
            return True

        succeeds = inline(attempt)
        signature = types.void(types.CPointer(types.int64), types.int64)
        self._compiled = numba.cfunc(signature, fastmath=False, error_model="numpy")(entry)
        self.address = self._compiled.address
        if _LOOSE_MATH.search(self._compiled.inspect_llvm()):
            raise ValueError(
                f"{name} calls code with fastmath, which gives other bits on another CPU"
            )

    def pack(self, arguments: tuple[Argument, ...]) -> list[int]:
        return [address(x) if isinstance(x, np.ndarray) else int(x) for x in arguments]

    def library_calls(self) -> list[str]:
        """The functions that it calls in libm, BLAS or elsewhere, which differ between machines."""
        functions = llvm.parse_assembly(self._compiled.inspect_llvm()).functions
        needed = [function.name for function in functions if function.is_declaration]
        return [name for name in needed if _INEXACT.match(name) or not _HARMLESS.match(name)]


class UserFunction:
    """A function of one example's outputs and then its inputs, compiled for each mix of ranks."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        if not (inspect.isfunction(function) or extending.is_jitted(function)):
            raise TypeError(f"{name} must be a Python or numba.njit function, not {function!r}")
        _refuse_unsafe_options(name, function)
        self._name = name
        self._kernel = functools.cache(functools.partial(UserKernel, name, function))

    def __call__(
        self, program: Program, outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray]
    ) -> None:
        """Append the call. Each array has a row per example; an input of one row is broadcast."""
        arrays, examples = [*outputs, *inputs], len(outputs[0])
        fits = all(len(x) == examples for x in outputs) and {*map(len, inputs)} <= {1, examples}
        require(fits and contiguous(*arrays), self._name, *arrays)
        kernel = self._kernel(tuple(x.ndim - 1 for x in arrays), len(outputs))
        failed = np.full(1, -1, np.int64)
        records: list[Argument] = []
        for x in arrays:
            records += [x, x[0].size if len(x) > 1 else 0, x[0].size, *x.shape[1:]]
        tasks, share = split(examples, _COST * sum(x[0].size for x in arrays))
        program.call(kernel, tasks, share, examples, failed, *records)

        def raise_failure() -> None:
            example, failed[0] = int(failed[0]), -1
            if example < 0:
                return
            failure = RuntimeError(f"{self._name} failed on example {example}")
            try:
                # Only a call from Python can say what the exception was.
                kernel.checked(*(x[example % len(x)].copy() for x in arrays))
            except Exception as error:
                failure = RuntimeError(f"{failure}: {error!r}")
            raise failure

        program.after_each_run(raise_failure)
