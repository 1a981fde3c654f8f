"""Functions of single float32 numbers for a user's kernels, with the bits of the graph's own.

Those of `math` and NumPy call the system's libm, which differs from machine to machine.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from singa_py.kernels.lang import functions, simd
from singa_py.kernels.lang.deferred import Deferred, numba
from singa_py.kernels.lang.simd import add_lanes, splat_one

__all__ = ["exp", "fma", "log", "sigmoid", "tanh"]

_Function = TypeVar("_Function", bound=Callable[..., float])


def _compiled(function: _Function) -> _Function:
    return cast(_Function, Deferred(function, lambda f: numba.njit(f, forceinline=True)))


@_compiled
def exp(x: float) -> float:
    """e ** x."""
    y: float = add_lanes(functions.exp(splat_one(x)))
    return y


@_compiled
def log(x: float) -> float:
    """The natural logarithm."""
    y: float = add_lanes(functions.log(splat_one(x)))
    return y


@_compiled
def tanh(x: float) -> float:
    """The hyperbolic tangent."""
    y: float = add_lanes(functions.tanh(splat_one(x)))
    return y


@_compiled
def sigmoid(x: float) -> float:
    """1 / (1 + exp(-x))."""
    y: float = add_lanes(functions.sigmoid(splat_one(x)))
    return y


@_compiled
def fma(a: float, b: float, c: float) -> float:
    """a * b + c, rounded once."""
    y: float = add_lanes(simd.fma(splat_one(a), b, c))
    return y
