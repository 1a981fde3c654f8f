"""Float64 functions of single numbers, from + - * / alone: `math` would use libm."""

import math


def power(base: float, exponent: int) -> float:
    """base ** exponent for a whole exponent >= 0, by squaring."""
    result = 1.0
    while exponent:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


def cos_pi(x: float) -> float:
    """cos(pi * x) for x in [0, 1], within 1e-15: the series of sin(pi * (1/2 - x))."""
    angle = math.pi * (0.5 - x)
    series = 1.0
    for n in range(22, 0, -2):
        series = 1.0 - series * angle * angle / (n * (n + 1))
    return angle * series
