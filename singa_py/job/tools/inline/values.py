"""A Python file that makes a function again, with the present value of all that it uses.

What can be imported is imported. All else is written out, in the order in which the function
reaches it, so that the text changes exactly when the function or one of those values does.
"""

import base64
import copyreg
import functools
import inspect
import math
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from singa_py.errors import JobError
from singa_py.graph import ComputationGraph, Expression, Parameter, define_op
from singa_py.job.sources.imports import is_users_module
from singa_py.job.tools.inline.classes import Call, taken_apart
from singa_py.job.tools.inline.functions import outside_names, text_of
from singa_py.tracebacks import Place

MAX_ARRAY_BYTES = 256 << 20
_HEADING = [
    "# Written by singa-py from a function that was defined inline, and the values that it used.",
    "import types",
]
_LITERALS = (type(None), bool, int, str, bytes)
_CURE = "Make it inside the function, or in a module that you import, or use plain data."


class Writer:
    """Each method that takes a value returns an expression for it, and may first add lines."""

    def __init__(self) -> None:
        self.lines = list(_HEADING)
        self.places: dict[int, Place] = {}
        """Where the user wrote a line, by its number."""
        self.classes: set[type] = set()
        """Those that the file defines."""
        self._section, self._array_bytes = "", 0
        self._variables: dict[int, tuple[str, object]] = {}
        """By id. It also holds each value, since the id of a freed one would be used again."""
        self._imported: dict[str, str] = {}
        self._assigned: set[str] = set()
        self._names: list[str] = []
        """The user's names that lead to the value at hand."""

    def write(self, section: str, function: object) -> None:
        """Add the function of the key `section`.python, under the name `section`."""
        self._section = section
        try:
            self.lines.append(f"{section} = {self._value(function)}")
        except RecursionError:
            del self._names[2:]
            raise self._refusal("is nested too deeply", _CURE) from None

    def _refusal(self, problem: str, cure: str) -> JobError:
        subject = ", which uses ".join(map(repr, self._names))
        subject = f"the function uses {subject}, which" if subject else "it"
        return JobError(f"{self._section}.python: {subject} {problem}. {cure}")

    def _named(self, name: str, value: object) -> str:
        self._names.append(name)
        text = self._value(value)
        self._names.pop()
        return text

    def _value(self, value: Any) -> str:
        kind = type(value)
        if kind in _LITERALS or value is Ellipsis:
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if kind is tuple:
            return f"({self._each(value)}{',' * (len(value) == 1)})"
        if kind is Call:
            keywords = [f"{key}={self._value(x)}" for key, x in (value.keywords or {}).items()]
            arguments = ", ".join([*map(self._value, value.arguments), *keywords])
            return f"{self._value(value.function)}({arguments})"
        if id(value) in self._variables:
            return self._variables[id(value)][0]
        try:
            return self._import_of(value) or self._written_out(value)
        except (JobError, RecursionError, MemoryError):
            raise
        except Exception as error:  # from an object's own code, which may raise anything
            what = f"the class {value.__name__}" if inspect.isclass(value) else f"a {kind.__name__}"
            problem = f"is or holds {what}, and that cannot be given to other processes ({error})"
            raise self._refusal(problem, _CURE) from None

    def _each(self, values: Iterable[object]) -> str:
        return ", ".join(map(self._value, values))

    def _variable(self, value: object, expression: str) -> str:
        if id(value) not in self._variables:  # a cycle may have led to it meanwhile
            self._variables[id(value)] = f"_{len(self._variables)}", value
            self.lines.append(f"{self._variables[id(value)][0]} = {expression}")
        return self._variables[id(value)][0]

    def _module(self, name: str) -> str:
        if name not in self._imported:
            self._imported[name] = f"_{name.replace('.', '_')}_{len(self._imported)}"
            self.lines.append(f"import {name} as {self._imported[name]}")
        return self._imported[name]

    def _import_of(self, value: Any) -> str | None:
        """By the shortest path, which is the public one, and outlasts the library's changes."""
        if inspect.ismodule(value):
            if not _can_import(value.__name__):
                raise TypeError("no file on sys.path holds it")
            return self._module(value.__name__)
        if not callable(value):
            return None
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        usual = "numpy" if isinstance(value, np.ufunc) else None
        home = getattr(value, "__module__", None) or usual
        if not isinstance(name, str) or not isinstance(home, str) or not _can_import(home):
            return None
        parts = home.split(".")
        for module in (".".join(parts[: end + 1]) for end in range(len(parts))):
            for path in name, name.rpartition(".")[2]:
                first, *rest = path.split(".")
                with suppress(KeyError, AttributeError):
                    if functools.reduce(getattr, rest, vars(sys.modules[module])[first]) is value:
                        return path if module == "builtins" else f"{self._module(module)}.{path}"
        return None

    def _written_out(self, value: Any) -> str:
        kind = type(value)
        if kind in (list, dict):  # made empty first, since it may hold itself
            variable = self._variable(value, repr(kind()))
            entries = self._each(value.items() if kind is dict else value)
            self.lines.append(f"{variable}.{'update' if kind is dict else 'extend'}([{entries}])")
            return variable
        if kind in (set, frozenset):  # whose order differs from process to process
            return self._variable(
                value, f"{kind.__name__}([{self._each(sorted(value, key=repr))}])"
            )
        if isinstance(value, Expression | Parameter | ComputationGraph):
            cure = "Ask the scope for parameters and inputs, inside the function."
            raise self._refusal("belongs to a graph of this process", cure)
        is_array = kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)
        if is_array and not value.dtype.hasobject and not value.dtype.fields and value.itemsize:
            return self._array(value)
        if call := _call_that_makes(value):
            return self._variable(value, self._value(call))
        if inspect.isfunction(value):
            return self._function(value)
        return self._class(value) if inspect.isclass(value) else self._instance(value)

    def _array(self, array: Any) -> str:
        self._array_bytes += array.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES:
            raise self._refusal(
                f"takes its arrays past {MAX_ARRAY_BYTES >> 20} MiB",
                "Give examples as data.train, or read a file inside the function.",
            )
        content = f"{self._module('base64')}.b64decode({base64.b64encode(array.tobytes())!r})"
        flat = f"{self._module('numpy')}.frombuffer({content}, {array.dtype.str!r})"
        if isinstance(array, np.generic):
            return f"{flat}[0]"
        return self._variable(array, f"{flat}.reshape({array.shape}).copy()")

    def _function(self, function: types.FunctionType) -> str:
        code, outer, cells = function.__code__, function.__globals__, function.__closure__ or ()
        maker = f"_code_{len(self._variables)}"
        text = text_of(code, maker)
        self.lines.append("")
        self.places |= {len(self.lines) + 1 + at: place for at, place in text.places.items()}
        self.lines += [*text.lines, ""]
        space = self._variable(outer, "{'__name__': __name__, '__builtins__': __builtins__}")
        closure = "".join(f"{self._variable(cell, 'types.CellType()')}, " for cell in cells)
        variable = self._variable(
            function, f"types.FunctionType({maker}(), {space}, closure=({closure}))"
        )
        free = {}
        for name, cell in zip(code.co_freevars, cells, strict=True):
            with suppress(ValueError):  # the variable has no value yet
                free[name] = cell.cell_contents
            if name in free:
                self._assign(f"{self._value(cell)}.cell_contents", name, free[name])
        for is_global, (name, *attributes) in outside_names(code):
            known = outer if is_global else free
            if name in known:
                if is_global:
                    self._assign(f"{space}[{name!r}]", name, known[name])
                self._follow(known[name], attributes)
        for key in "__defaults__", "__kwdefaults__":
            if defaults := getattr(function, key):
                self._assign(f"{variable}.{key}", f"the defaults of {code.co_name}", defaults)
        for key, member in vars(function).items():
            self._assign(f"{variable}.__dict__[{key!r}]", key, member)
        return variable

    def _assign(self, target: str, name: str, value: object) -> None:
        if target not in self._assigned:
            self._assigned.add(target)
            self.lines.append(f"{target} = {self._named(name, value)}")

    def _follow(self, module: object, attributes: list[str]) -> None:
        """For `a.b.c`: import submodules, and repeat a setting such as `config.WIDTH = 64`."""
        for name in attributes:
            if not inspect.ismodule(module) or not hasattr(module, name):
                return
            member = getattr(module, name)
            if inspect.ismodule(member):
                if member.__name__ == f"{module.__name__}.{name}":
                    self._module(member.__name__)
            elif not callable(member) and is_users_module(module):
                self._assign(f"{self._value(module)}.{name}", f"{module.__name__}.{name}", member)
            module = member

    def _class(self, kind: type) -> str:
        call, members = taken_apart(kind)
        self.classes.add(kind)
        variable = self._variable(kind, self._value(call))
        for name, member in members.items():
            self._assign(f"{variable}.{name}", f"{kind.__name__}.{name}", member)
            if isinstance(member, functools.cached_property):
                self.lines.append(f"{variable}.{name}.__set_name__({variable}, {name!r})")
        return variable

    def _instance(self, value: Any) -> str:
        """Any other object says how it is made, as it does for `copy.deepcopy`."""
        reduce = copyreg.dispatch_table.get(type(value))
        recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(recipe, str):  # the name of a constant
            home = getattr(value, "__module__", None) or type(value).__module__
            if not _can_import(home) or getattr(sys.modules[home], recipe, None) is not value:
                raise TypeError("its module is unknown")
            return f"{self._module(home)}.{recipe}"
        make, arguments, *rest = recipe
        state, items, pairs = (*rest, None, None, None)[:3]
        variable = self._variable(value, self._value(Call(make, arguments)))
        if state is not None and hasattr(value, "__setstate__") and not _has_fields(value):
            self.lines.append(f"{variable}.__setstate__({self._value(state)})")
        elif state is not None:
            for name, member in _attributes(value, state).items():
                text = self._named(name, member)
                self.lines.append(f"object.__setattr__({variable}, {name!r}, {text})")
        for item in items or ():
            self.lines.append(f"{variable}.append({self._value(item)})")
        for key, item in pairs or ():
            self.lines.append(f"{variable}[{self._value(key)}] = {self._value(item)}")
        return variable


def _has_fields(value: object) -> bool:
    """Whether its state is a list of fields, as that of a frozen dataclass with slots is."""
    return getattr(type(value).__getstate__, "__module__", None) == "dataclasses"


def _attributes(value: Any, state: Any) -> dict[str, Any]:
    if _has_fields(value):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _can_import(name: str) -> bool:
    """Whether another process would find the module. `sys.modules` does not show that."""
    top = name.partition(".")[0]
    if top == "__main__" or name not in sys.modules:
        return False
    return any(finder.find_spec(top, None) for finder in sys.meta_path)


def _call_that_makes(value: Any) -> Call | None:
    """For objects whose own recipes are missing, private to their library, or pickles."""
    kind = type(value)
    if kind in (staticmethod, classmethod):
        return Call(kind, (value.__func__,))
    if kind is property:
        return Call(kind, (value.fget, value.fset, value.fdel))
    if kind is functools.cached_property:
        return Call(kind, (value.func,))
    if kind is types.MethodType and inspect.isfunction(value.__func__):
        return Call(value.__func__.__get__, (value.__self__,))
    if isinstance(value, msgspec.Struct):  # a layer, whose class may gain settings
        stated = {x.name: getattr(value, x.name) for x in msgspec.structs.fields(value)}
        usual = {x.name: repr(x.default) for x in msgspec.structs.fields(value)}
        return Call(kind, (), {key: x for key, x in stated.items() if repr(x) != usual[key]})
    if kind.__name__ == "_lru_cache_wrapper":
        cache: Any = Call(functools.lru_cache, (), value.cache_parameters())
        return Call(cache, (value.__wrapped__,))
    if kind.__name__ == "CPUDispatcher":
        jit: Any = Call(sys.modules["numba"].jit, (), value.targetoptions)
        return Call(jit, (value.py_func,))
    if kind.__module__ == "torch" and kind.__name__ == "Tensor":
        return Call(sys.modules["torch"].from_numpy, (value.numpy(force=True),))
    if inspect.isfunction(value) and "definition" in vars(value):
        return (
            Call(define_op, vars(value)["definition"])
            if value.__module__ == define_op.__module__
            else None
        )
    return None
