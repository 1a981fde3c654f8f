"""Translates a CPU kernel for the GPU, so that its formulas are written once.

A copy of the function gets other globals: the functions of `simd.py` become those of `vectors.py`,
the vector width becomes the size of a thread group, and each inline function is translated too.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from singa_py.kernels.gpu import primitives, vectors
from singa_py.kernels.gpu.primitives import block, thread
from singa_py.kernels.lang import simd
from singa_py.kernels.lang.deferred import Deferred
from singa_py.kernels.matmul import in_scratch
from singa_py.kernels.nn import attention_blocks, distributions
from singa_py.kernels.random import normal
from singa_py.kernels.runtime.compiler import called

_WIDTHS = ("WIDTH", "BUNDLE")
_REPLACEMENTS: dict[Any, Any] = {
    **dict.fromkeys([simd.load, simd.load_lanes, simd.load_bundle, simd.load_panel], vectors.load),
    **dict.fromkeys([simd.splat, simd.splat_lanes, simd.splat_bundle], primitives.single),
    np.float32: primitives.single,
    simd.double: primitives.double,
    simd.fma: primitives.fma,
    simd.select: primitives.select,
    simd.sqrt: primitives.sqrt,
    simd.magnitude: primitives.magnitude,
    simd.sync_lanes: primitives.sync_lanes,
    simd.stack_floats: primitives.stack_floats,
    simd.store: vectors.store,
    simd.keep_first: vectors.keep_first,
    simd.add_lanes: vectors.add_lanes,
    simd.prefetch: vectors.prefetch,
    simd.power_of_two: vectors.power_of_two,
    simd.exponent: vectors.exponent,
    simd.mantissa: vectors.mantissa,
    in_scratch.multiply: vectors.multiply,
    attention_blocks.transpose: vectors.transpose,
    distributions._largest: vectors.largest,
    normal._sqrt: primitives.double_sqrt,
}


class Translator:
    def __init__(self, decorate: Callable[[Any], Any]) -> None:
        """`decorate` makes a function that GPU code can call."""
        self._decorate = decorate
        self._known: dict[tuple[Deferred, int], Any] = {}

    def entry(
        self, function: Any, width: int, constants: Mapping[str, int], leading: tuple[int, ...]
    ) -> Callable[..., None]:
        """A kernel whose thread groups call `function(item, *leading, *arguments)` on each item."""
        body = self._copy(function, width, constants)

        def entry(
            items: int, groups_in_block: int, groups: int, arguments: tuple[int, ...]
        ) -> None:
            item = block() * groups_in_block + thread() // width
            while item < items:
                body(item, *(leading + arguments))
                item += groups

        return entry

    def _copy(self, function: Any, width: int, constants: Mapping[str, int]) -> Any:
        names, known = function.__code__.co_names, function.__globals__
        scope = {name: self._value(known[name], width, names) for name in names if name in known}
        scope |= {"__name__": function.__module__, **dict.fromkeys(_WIDTHS, width), **constants}
        cells = [CellType(self._value(x.cell_contents, width)) for x in function.__closure__ or ()]
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
        return self._decorate(copy)

    def _value(self, value: Any, width: int, names: tuple[str, ...] = ()) -> Any:
        if inspect.ismodule(value):
            module, members = ModuleType(value.__name__), vars(value)
            vars(module).update({x: self._value(members[x], width) for x in names if x in members})
            return module
        if callable(value):
            value = _REPLACEMENTS.get(value, value)
        if not isinstance(value, Deferred):
            return value
        if value._decorate not in (simd.inlined, called):
            raise TypeError(f"{value._function.__name__} is a CPU intrinsic with no GPU version")
        if (value, width) not in self._known:
            self._known[value, width] = self._copy(value._function, width, {})
        return self._known[value, width]
