"""exp, log, log1p, tanh and power of float64 arrays, from + - * / and integer work alone.

Each takes numbers or arrays of any shape and returns a new float64 array. A result is within 0.6
units in the last place, or 1 if it is subnormal, and is exact when float64 can hold the true
value. Zeros, infinities and NaN give what IEEE 754 asks for, without a warning.

Intermediate values are double-doubles: a pair of a float64 and its rounding error.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from singa_py.kernels.lang import Doubles, inline
from singa_py.kernels.runtime import Kernel, devices, split

Pair = tuple[float, float]

_COST = 32  # in floats touched, for sizing tasks
_LN2 = 0.6931471805599453
_LN2_HIGH = 0.6931471803691238  # 32 bits, so that its product with an exponent is exact
_LN2_LOW = 1.9082149292705877e-10
_THIRD = (1 / 3, 1 / (3 * 2**54))
_FIFTH = (1 / 5, -1 / (5 * 2**54))
_ATANH_TAIL = tuple(1 / n for n in range(29, 5, -2))
_EXP_TAIL = tuple(1 / math.factorial(n) for n in range(15, 2, -1))
_EXP_UNDERFLOW, _EXP_OVERFLOW = -746.0, 710.0
_ROUNDER = 1.5 * 2**52  # adding it leaves no bits for a fraction
_SMALLEST_NORMAL = 1 / 2**1022
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ALL_EVEN = float(2**53)  # every float64 from here up is an even integer
_SATURATING = float(2**64)  # a greater exponent takes every base but 1 to zero or infinity


@inline
def _exact_sum(a: float, b: float) -> Pair:
    total = a + b
    moved = total - a
    return total, (a - (total - moved)) + (b - moved)


@inline
def _halves(a: float) -> Pair:
    spread = a * (2**27 + 1)
    high = spread - (spread - a)
    return high, a - high


@inline
def _exact_product(a: float, b: float) -> Pair:
    product, (a1, a0), (b1, b0) = a * b, _halves(a), _halves(b)
    return product, ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0


@inline
def _add(a: Pair, b: Pair) -> Pair:
    total, lost = _exact_sum(a[0], b[0])
    return total, lost + (a[1] + b[1])


@inline
def _multiply(a: Pair, b: Pair) -> Pair:
    product, lost = _exact_product(a[0], b[0])
    return product, lost + (a[0] * b[1] + a[1] * b[0])


@inline
def _divide(a: Pair, b: Pair) -> Pair:
    quotient = a[0] / b[0]
    back, lost = _exact_product(quotient, b[0])
    return quotient, ((a[0] - back) - lost + a[1] - quotient * b[1]) / b[0]


@inline
def _polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


@inline
def _bits(x: float) -> int:
    return int(np.float64(x).view(np.int64))


@inline
def _scale(x: float, n: int) -> float:
    """x * 2 ** n. It takes two steps, since 2 ** n may not be a normal number."""
    first = np.int64((n >> 1) + 1023 << 52).view(np.float64)
    second = np.int64(n - (n >> 1) + 1023 << 52).view(np.float64)
    return float(x * first * second)


@inline
def _reduce(x: Pair) -> tuple[int, Pair]:
    """n and p such that exp(x) = 2 ** n * (1 + p)."""
    n = (x[0] * (1 / _LN2) + _ROUNDER) - _ROUNDER
    r, lost = _exact_sum(x[0] - n * _LN2_HIGH, x[1] - n * _LN2_LOW)
    half_square = _exact_product(r, 0.5 * r)
    tail = _polynomial(r, _EXP_TAIL) * (r * r * r)
    return int(n), _add(_add((r, lost + lost * r), half_square), (tail, 0.0))


@inline
def _exp_of_pair(x: Pair) -> float:
    if not _EXP_UNDERFLOW < x[0] < _EXP_OVERFLOW:
        return math.inf if x[0] > 0 else 0.0 if x[0] < 0 else math.nan
    n, p = _reduce(x)
    value, lost = _add((1.0, 0.0), p)
    return _scale(value + lost, n)


@inline
def log_as_pair(x: Pair) -> Pair:
    """For finite x > 0. Good to 68 bits, since `power` multiplies the error by up to 745."""
    lifted = 54 if x[0] < _SMALLEST_NORMAL else 0
    e = (_bits(_scale(x[0], lifted)) - _SQRT_HALF_BITS >> 52) - lifted
    # x = 2 ** e * (1 + f), and log(1 + f) = 2 atanh(s) = 2 s (1 + z / 3 + z * z / 5 + ...).
    f = _exact_sum(_scale(x[0], -e) - 1.0, _scale(x[1], -e))
    s = _divide(f, _add((2.0, 0.0), f))
    z = _multiply(s, s)
    series = _add(_FIFTH, (z[0] * _polynomial(z[0], _ATANH_TAIL), 0.0))
    series = _add((1.0, 0.0), _multiply(z, _add(_THIRD, _multiply(z, series))))
    value, lost = _add((e * _LN2_HIGH, e * _LN2_LOW), _multiply((2 * s[0], 2 * s[1]), series))
    return _exact_sum(value, lost)


@inline
def _log_of_pair(x: Pair) -> float:
    if not 0 < x[0] < math.inf:
        return math.inf if x[0] > 0 else -math.inf if x[0] == 0 else math.nan
    return log_as_pair(x)[0]


class _Function:
    """A kernel made from a formula of one or two numbers, applied with NumPy's broadcasting."""

    def __init__(self, formula: Callable[..., float]) -> None:
        arity, apply = formula.__code__.co_argcount, inline(formula)

        def body(task: int, share: int, size: int, out: Doubles, a: Doubles, b: Doubles) -> None:
            for i in range(task * share, min(size, (task + 1) * share)):
                out[i] = apply(*(a[i], b[i])[:arity])

        self._arity = arity
        self._kernel = Kernel(body, f"doubles.{formula.__name__}")

    def __call__(self, *operands: ArrayLike) -> np.ndarray:
        if len(operands) != self._arity:
            raise TypeError(f"{self._kernel.name} takes {self._arity} operands")
        arrays = np.broadcast_arrays(*operands)
        flat = [np.require(array, np.float64, ["C", "A"]) for array in arrays]
        out, program = np.empty(arrays[0].shape), devices.program()
        tasks, share = split(out.size, _COST)
        program.call(self._kernel, tasks, share, out.size, out, flat[0], flat[-1])
        program.run()
        return out


@_Function
def exp(x: float) -> float:
    return _exp_of_pair((x, 0.0))


@_Function
def log(x: float) -> float:
    return _log_of_pair((x, 0.0))


@_Function
def log1p(x: float) -> float:
    return x if abs(x) < 1 / 2**54 else _log_of_pair(_exact_sum(1.0, x))


@_Function
def tanh(x: float) -> float:
    if not abs(x) > 1 / 2**28:
        return x
    n, p = _reduce((2 * min(abs(x), 20.0), 0.0))
    scale = _scale(1.0, n)
    exp_minus_one = _add(_exact_sum(scale, -1.0), (scale * p[0], scale * p[1]))
    value, lost = _divide(exp_minus_one, _add(exp_minus_one, (2.0, 0.0)))
    return value + lost if x > 0 else -(value + lost)


@_Function
def power(x: float, y: float) -> float:
    if y == 0 or x == 1:
        return 1.0
    if x != x or y != y:
        return math.nan
    whole = int(min(abs(y), _ALL_EVEN))
    is_whole = whole == min(abs(y), _ALL_EVEN)
    if -math.inf < x < 0 and not is_whole:
        return math.nan
    if x == -1:
        size = 1.0
    elif x == 0 or abs(x) == math.inf or abs(y) > _SATURATING:
        size = math.inf if (abs(x) > 1) == (y > 0) else 0.0
    else:
        size = _exp_of_pair(_multiply((y, 0.0), log_as_pair((abs(x), 0.0))))
    return -size if _bits(x) < 0 and is_whole and whole & 1 else size
