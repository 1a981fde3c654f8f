"""Lazy imports of numba, which a process never needs if it finds its kernels in the cache."""

import functools
import importlib
from collections.abc import Callable
from typing import Any


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


numba = _Module("numba")
types = _Module("numba.core.types")
cgutils = _Module("numba.core.cgutils")
caching = _Module("numba.core.caching")
arrayobj = _Module("numba.np.arrayobj")
extending = _Module("numba.extending")
numba_types = _Module("singa_py.kernels.lang.numba_types")


class Deferred:
    """A lazy `decorate(function)`, evaluated when compiled code or Python first uses it."""

    def __init__(self, function: Callable[..., Any], decorate: Callable[[Any], Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._decorate = function, decorate

    @functools.cached_property
    def decorated(self) -> Any:
        return self._decorate(self._function)

    @property
    def _numba_type_(self) -> Any:
        """The hook by which numba finds the type of an object that it does not know."""
        return numba_types.type_of(self.decorated)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.decorated(*arguments, **named)
