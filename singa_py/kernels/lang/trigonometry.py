"""sin and cos of every float32, from + - * and fma alone.

An angle is first reduced to q quarter turns and a rest of at most about pi / 4. A float32 can lie
within 2 ** -29 of a multiple of pi / 2, so that needs far more bits of pi than a float32 has.
"""

import math

from singa_py.kernels.lang.simd import Vector, add_lanes, fma, inline, magnitude, select

# pi / 2 as a sum of three float32, which is enough for angles up to _LARGE.
_HALF_PI_HIGH, _HALF_PI_MIDDLE, _HALF_PI_LOW = (
    1.5707963705062866,
    -4.371138828673793e-8,
    -1.7151245e-15,
)
_LARGE = 2.0**17
# The digits of 1 / (2 pi) after the point, in base 2 ** 24.
_TURN_DIGITS = 0x28BE60, 0xDB9391, 0x054A7F, 0x09D5F4, 0x7D4D37, 0x7036D8, 0xA5664F, 0x10E410
_NO_FRACTION = 2.0**23  # from here on every float32 is whole
_COARSE, _FINE = 1 / 2**18, 1 / 2**37

_Parts = tuple[Vector, Vector, Vector]
"""A sum of a multiple of _COARSE, a multiple of _FINE, and what is left."""


@inline
def _nearest(x: Vector, unit: float) -> Vector:
    """The nearest multiple of a power of two, for |x| up to 2 ** 22 units."""
    rounder = 1.5 * _NO_FRACTION * unit
    return (x + rounder) - rounder


@inline
def _plus_fraction(total: _Parts, x: Vector) -> _Parts:
    """Add x less its nearest whole number. The first two parts stay exact for 16 terms."""
    rounder = select(x < 0.0, -_NO_FRACTION, _NO_FRACTION)
    fraction = x - select(magnitude(x) < _NO_FRACTION, (x + rounder) - rounder, x)
    coarse = _nearest(fraction, _COARSE)
    fine = _nearest(fraction - coarse, _FINE)
    return total[0] + coarse, total[1] + fine, total[2] + (fraction - coarse - fine)


@inline
def _reduce_large(x: Vector) -> tuple[Vector, Vector]:
    """Payne and Hanek's method: multiply exactly by 1 / (2 pi), and drop the whole turns."""
    zero = x * 0.0  # NaN for an infinite angle
    turns = zero, zero, zero
    for digit in _TURN_DIGITS:
        x = x * (1 / 2**24)
        product = x * digit
        turns = _plus_fraction(_plus_fraction(turns, product), fma(x, digit, -product))
    quarters = _nearest(turns[0] * 4.0, 1.0)
    rest = fma(turns[2], 4.0, fma(turns[1], 4.0, fma(turns[0], 4.0, -quarters)))
    return quarters, fma(rest, _HALF_PI_HIGH, rest * _HALF_PI_MIDDLE)


@inline
def _reduce(x: Vector) -> tuple[Vector, Vector]:
    """q and r such that x >= 0 is q pi / 2 + r, up to whole turns."""
    quarters = _nearest(x * (2 / math.pi), 1.0)
    rest = fma(quarters, -_HALF_PI_MIDDLE, fma(quarters, -_HALF_PI_HIGH, x))
    rest = fma(quarters, -_HALF_PI_LOW, rest)
    is_large = x > _LARGE
    # Each lane selects by its own angle, so its result does not depend on its neighbours.
    if add_lanes(select(is_large, 1.0, 0.0)) > 0.0:
        its_quarters, its_rest = _reduce_large(x)
        return select(is_large, its_quarters, quarters), select(is_large, its_rest, rest)
    return quarters, rest


@inline
def _sin_after_quarters(quarters: Vector, rest: Vector) -> Vector:
    """sin(quarters * pi / 2 + rest), by Taylor's series for the rest."""
    z = rest * rest
    odd = fma(fma(fma(z, 1 / 362880, -1 / 5040), z, 1 / 120), z, -1 / 6)
    even = fma(fma(fma(z, -1 / 3628800, 1 / 40320), z, -1 / 720), z, 1 / 24)
    sine, cosine = fma(odd, z * rest, rest), fma(fma(even, z, -0.5), z, 1.0)
    quadrant = quarters - _nearest(quarters, 4.0)  # from -2 to 2
    size = magnitude(quadrant)
    return select(size == 1.0, cosine * quadrant, sine * (1.0 - size))


@inline
def sin(x: Vector) -> Vector:
    """Within 2.5 ulp."""
    quarters, rest = _reduce(magnitude(x))
    result = _sin_after_quarters(quarters, rest)
    return select(x > 0.0, result, select(x < 0.0, -result, x))


@inline
def cos(x: Vector) -> Vector:
    """Within 2.5 ulp."""
    quarters, rest = _reduce(magnitude(x))
    return _sin_after_quarters(quarters + 1.0, rest)
