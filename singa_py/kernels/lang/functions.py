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
_ERF_SLOPE = 1.1283791670955126  # at 0: 2 / sqrt(pi)
_SQRT2 = math.sqrt(2)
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
def exp_of_negative(x: Vector) -> Vector:
    """`exp` of x <= 0, which needs no checks for overflow. NaN gives 0."""
    in_range = x >= _EXP_UNDERFLOW
    n, p = _reduce(select(in_range, x, 0.0))
    return select(in_range, (p + 1.0) * power_of_two(n), 0.0)


@inline
def _exp_minus_one(x: Vector) -> Vector:
    """For |x| up to 87. It does not cancel near 0."""
    n, p = _reduce(x)
    scale = power_of_two(n)
    return fma(scale, p, scale - 1.0)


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
    exp_minus_one = _exp_minus_one(select(size < 10.0, size * 2.0, 20.0))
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
    bell = exp_of_negative(x * x * -0.5)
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


@inline
def _erf_tail(x: Vector) -> tuple[Vector, Vector]:
    """(1 - erf(|x|)) / 2, and exp(-x ** 2)."""
    return _normal(magnitude(x) * -_SQRT2)


@inline
def erf(x: Vector) -> Vector:
    """Within 2.5 ulp."""
    # Below 1 the tail would cancel. There erf(x) / x - 1 is this fit in x ** 2, to within 3e-9.
    z = x * x
    series = fma(fma(fma(z, 7.847259e-05, -0.0008008189), z, 0.005188099), z, -0.026853692)
    series = fma(fma(fma(series, z, 0.112835824), z, -0.37612626), z, 0.12837917)
    far = fma(_erf_tail(x)[0], -2.0, 1.0)
    return select(z < 1.0, fma(series, x, x), select(x < 0.0, -far, far))


@inline
def erf_slope(x: Vector) -> Vector:
    """The derivative of `erf`, within 3e-7."""
    return select(x == x, _erf_tail(x)[1] * _ERF_SLOPE, x)


@inline
def _logistic(x: Vector) -> tuple[Vector, Vector]:
    """sigmoid(x), and its derivative."""
    small = exp_of_negative(-magnitude(x))
    upper = 1.0 / (small + 1.0)
    return select(x < 0.0, small * upper, upper), small * upper * upper


@inline
def _scaled(x: Vector, factor: Vector) -> Vector:
    """x * factor, for a factor that vanishes faster than x grows. So infinity times 0 is 0."""
    return select(magnitude(x) == math.inf, select(factor == 0.0, 0.0, x), x * factor)


@inline
def silu(x: Vector) -> Vector:
    """x * sigmoid(x). Within 4 ulp for x above -87, and 0 where exp(x) is not a normal number."""
    return _scaled(x, _logistic(x)[0])


@inline
def silu_slope(x: Vector) -> Vector:
    """The derivative of `silu`, within 3e-7."""
    gate, its_slope = _logistic(x)
    return gate + _scaled(x, its_slope)


@inline
def elu(x: Vector, alpha: Vector) -> Vector:
    """x, or alpha * (exp(x) - 1) where x is negative. Within 3 ulp."""
    negative = select(x < 0.0, select(x > -20.0, x, -20.0), 0.0)
    return select(x < 0.0, _exp_minus_one(negative) * alpha, x)


@inline
def softplus(x: Vector) -> Vector:
    """log(1 + exp(x)). Within 3 ulp, where the result is a normal number."""
    # log(1 + f) = 2 atanh(s), as in `log`, but for any f from 0 to 1.
    f = exp_of_negative(-magnitude(x))
    s = f / (f + 2.0)
    z = s * s
    tail = fma(fma(fma(z, 2 / 15, 2 / 13), z, 2 / 11), z, 2 / 9)
    tail = fma(fma(fma(tail, z, 2 / 7), z, 2 / 5), z, 2 / 3) * z
    return relu(x) + fma(s, tail - f, f)
