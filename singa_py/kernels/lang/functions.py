"""exp, log and their relatives on float32 vectors, from + - * / and fma alone.

Math libraries compute these differently on different CPUs. Each docstring gives an error bound.
"""

import math

from singa_py.kernels.lang.simd import (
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
_PEAK_DENSITY = 0.3989422804014327  # 1 / sqrt(2 pi)
_GELU_LINEAR = 4 * _PEAK_DENSITY
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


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
    """Within 1.5 ulp. A result below the smallest normal number is +0."""
    in_range = x >= _EXP_UNDERFLOW
    n, p = _reduce(select(in_range, select(x > _EXP_OVERFLOW, _EXP_OVERFLOW, x), 0.0))
    half = fma(n, 0.5, _ROUNDER) - _ROUNDER  # 2 ** 128 is not a float, so scale twice
    result = (p + 1.0) * power_of_two(half) * power_of_two(n - half)
    return select(in_range, result, select(x != x, x, 0.0))


@inline
def log(x: Vector) -> Vector:
    """Within 1.5 ulp."""
    is_subnormal = x < _SMALLEST_NORMAL
    normal = select(is_subnormal, x * 2**24, x)
    m, e = mantissa(normal), exponent(normal) - select(is_subnormal, 24.0, 0.0)
    is_high = m > 1.4142135
    f, e = select(is_high, m * 0.5, m) - 1.0, select(is_high, e + 1.0, e)
    # log(1 + f) = 2 atanh(s), arranged so that f, which is exact, is the largest term.
    s = f / (f + 2.0)
    z = s * s
    tail = fma(fma(fma(z, 2 / 9, 2 / 7), z, 2 / 5), z, 2 / 3) * z
    result = fma(e, _LN2_HIGH, f + fma(s, tail - f, e * _LN2_LOW))
    outside = select(x == 0.0, -math.inf, math.nan)
    return select(x > 0.0, select(x == math.inf, x, result), outside)


@inline
def tanh(x: Vector) -> Vector:
    """Within 3 ulp."""
    size = magnitude(x)
    n, p = _reduce(select(size < 10.0, size * 2.0, 20.0))
    scale = power_of_two(n)
    exp_minus_one = fma(scale, p, scale - 1.0)
    result = exp_minus_one / (exp_minus_one + 2.0)
    return select(x > 0.0, result, select(x < 0.0, -result, x))


@inline
def sigmoid(x: Vector) -> Vector:
    """Within 3 ulp, where the result is a normal number."""
    small = exp(-magnitude(x))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


@inline
def relu(x: Vector) -> Vector:
    return select(x <= 0.0, 0.0, x)


@inline
def power(x: Vector, p: Vector) -> Vector:
    """x ** p for x >= 0 and p other than 0, within 2 + 4 |p log x| ulp."""
    return exp(p * log(x))


@inline
def _normal(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution's CDF at x, and exp(-x ** 2 / 2)."""
    # The tail beyond |x|, divided by the exponential, is nearly a polynomial in t. This minimax fit
    # has a relative error of 5e-8 until the exponential underflows.
    t = 1.0 / fma(magnitude(x), 0.25, 1.0)
    series = fma(fma(fma(t, 0.026535615, -0.15682723), t, 0.30459353), t, -0.2157058)
    series = fma(fma(fma(series, t, 0.20880467), t, 0.029827578), t, 0.1045705)
    series = fma(fma(series, t, 0.09839617), t, 0.09980494)
    half_square = x * x * -0.5
    in_range = half_square >= _EXP_UNDERFLOW
    n, p = _reduce(select(in_range, half_square, 0.0))
    bell = select(in_range, (p + 1.0) * power_of_two(n), 0.0)  # exp without the overflow checks
    tail = series * t * bell
    return select(x < 0.0, tail, 1.0 - tail), bell


@inline
def gelu(x: Vector) -> Vector:
    """x (1 + erf(x / sqrt 2)) / 2. Within 8 + x ** 2 ulp, where the result is a normal number."""
    return x * _normal(x)[0]


@inline
def gelu_slope(x: Vector) -> Vector:
    """The derivative of `gelu`, within 3e-7."""
    below, bell = _normal(x)
    return fma(x * _PEAK_DENSITY, bell, below)


@inline
def _tanh_gate(x: Vector) -> Vector:
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
    return sigmoid(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR))


@inline
def tanh_gelu(x: Vector) -> Vector:
    """x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x ** 3))) / 2, within 2e-7 |x|."""
    return x * _tanh_gate(x)


@inline
def tanh_gelu_slope(x: Vector) -> Vector:
    """The derivative of `tanh_gelu`, within 2e-6."""
    gate = _tanh_gate(x)
    return fma(gate * (1.0 - gate) * x, fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR), gate)
