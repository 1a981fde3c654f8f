"""exp, log, tanh and sigmoid of float32 vectors, from + - * / and fma alone.

Libraries compute these differently on different CPUs. The bounds are in units in the last place.
"""

import math

from singa_py.kernels.simd import (
    Vector,
    exponent,
    fma,
    inline,
    magnitude,
    mantissa,
    power_of_two,
    select,
)

_LN2 = 0.6931471805599453
_LN2_HIGH = 0.693145751953125  # 15 bits, so that its product with an exponent is exact
_LN2_LOW = _LN2 - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves no bits for a fraction
_SMALLEST_NORMAL = 1 / 2**126
_EXP_UNDERFLOW, _EXP_OVERFLOW = -87.33654, 89.0


@inline
def _reduce(x: Vector) -> tuple[Vector, Vector]:
    """n and p such that exp(x) = 2 ** n * (1 + p)."""
    n = fma(x, 1 / _LN2, _ROUNDER) - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(series, r, 1 / 6), r, 1 / 2)
    return n, fma(series, r * r, r)


@inline
def exp(x: Vector) -> Vector:
    """Within 1.5 units. A result below the smallest normal number is +0."""
    in_range = x >= _EXP_UNDERFLOW
    n, p = _reduce(select(in_range, select(x > _EXP_OVERFLOW, _EXP_OVERFLOW, x), 0.0))
    half = fma(n, 0.5, _ROUNDER) - _ROUNDER  # 2 ** 128 is not a float, so scale twice
    result = (p + 1.0) * power_of_two(half) * power_of_two(n - half)
    return select(in_range, result, select(x != x, x, 0.0))


@inline
def log(x: Vector) -> Vector:
    """Within 1.5 units."""
    is_subnormal = x < _SMALLEST_NORMAL
    normal = select(is_subnormal, x * 2**24, x)
    m, e = mantissa(normal), exponent(normal) - select(is_subnormal, 24.0, 0.0)
    is_high = m > 1.4142135
    f, e = select(is_high, m * 0.5, m) - 1.0, select(is_high, e + 1.0, e)
    # log(1 + f) = 2 atanh(s), arranged so that the exact f carries most of it.
    s = f / (f + 2.0)
    z = s * s
    tail = fma(fma(fma(z, 2 / 9, 2 / 7), z, 2 / 5), z, 2 / 3) * z
    result = fma(e, _LN2_HIGH, f + fma(s, tail - f, e * _LN2_LOW))
    outside = select(x == 0.0, -math.inf, math.nan)
    return select(x > 0.0, select(x == math.inf, x, result), outside)


@inline
def tanh(x: Vector) -> Vector:
    """Within 3 units."""
    size = magnitude(x)
    n, p = _reduce(select(size < 10.0, size * 2.0, 20.0))
    scale = power_of_two(n)
    exp_minus_one = fma(scale, p, scale - 1.0)
    result = exp_minus_one / (exp_minus_one + 2.0)
    return select(x > 0.0, result, select(x < 0.0, -result, x))


@inline
def sigmoid(x: Vector) -> Vector:
    """Within 3 units, where the result is a normal number."""
    small = exp(-magnitude(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


@inline
def relu(x: Vector) -> Vector:
    return select(x <= 0.0, 0.0, x)
