"""Float64 functions against 60 digits of decimal arithmetic."""

import decimal
import math
from decimal import Decimal

import numpy as np
import pytest

from singa_py.kernels.pointwise import doubles

COUNT = 600
RNG = np.random.default_rng(0)
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


def between(low, high):
    return RNG.uniform(low, high, COUNT)


def sizes(low, high):
    return np.ldexp(between(1, 2), RNG.integers(low, high, COUNT))


def signed(x):
    return x * RNG.choice([-1, 1], COUNT)


def with_exponents(x, low=-744, high=709):
    return x, between(low, high) / np.log(x)


TRUE = {
    "exp": Decimal.exp,
    "log": Decimal.ln,
    "log1p": lambda x: (1 + x).ln(),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "power": lambda x, y: (y * x.ln()).exp(),
}
ARGUMENTS = [
    *[("exp", [x]) for x in (between(-745, 709.7), between(-746, -700), between(-2, 2))],
    ("exp", [signed(sizes(-60, 0))]),
    *[("log", [x]) for x in (sizes(-1074, 1023), sizes(-1074, -1020), between(0.5, 2))],
    ("log", [1 + signed(sizes(-53, -2))]),
    *[("log1p", [x]) for x in (signed(sizes(-60, -1)), sizes(0, 1023), sizes(-53, -1) - 1)],
    *[("tanh", [x]) for x in (signed(sizes(-40, 5)), between(-1, 1), between(0.15, 0.2))],
    *[("power", with_exponents(x)) for x in (sizes(-1074, 1023), between(0.7, 1.42))],
    ("power", with_exponents(1 + signed(sizes(-52, -2)))),
    ("power", [between(0, 10), between(-10, 10)]),
]


def assert_same(ours, expected):
    np.testing.assert_array_equal(ours, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(ours[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize(("name", "arguments"), ARGUMENTS)
def test_the_error_bound(name, arguments):
    with decimal.localcontext(prec=60):
        for ours, *operands in zip(getattr(doubles, name)(*arguments), *arguments, strict=True):
            true = TRUE[name](*map(Decimal, operands))
            units = abs(Decimal(ours) - true) / Decimal(math.ulp(float(true)))
            assert units <= (0.6 if abs(ours) >= 2.0**-1022 else 1), operands


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("exp", [0.0, -0.0, 709.79, 1e308, -745.2, -745.1, -1e308, 5e-324]),
        ("log", [0.0, -0.0, 1.0, -1.0, -5e-324]),
        ("log1p", [0.0, -0.0, -1.0, -1.5, 5e-324, -1e-300]),
        ("tanh", [0.0, -0.0, 19.1, -1e308, 5e-324, -1e-300]),
    ],
)
def test_special_values(name, x):
    x = [*x, math.inf, -math.inf, math.nan]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    assert_same(getattr(doubles, name)(x), expected)


def test_special_powers():
    x = np.array([*SPECIAL, 4.0, -4.0, 0.25, -0.25])
    y = np.array([*SPECIAL, 2, -2, 3, -3, 0.5, -1.5, 2**53 - 1, 2**53, 1e308, -1e308, 5e-324])
    x, y = (np.ravel(grid) for grid in np.meshgrid(x, y))
    with np.errstate(all="ignore"):
        expected = np.power(x, y)
    assert_same(doubles.power(x, y), expected)


def test_a_power_that_float64_can_hold_is_exact():
    cases = [(b, n, b**n) for b in range(-300, 301) for n in range(54) if abs(b**n) <= 2**53]
    cases += [(b**4, n / 4, b**n) for b in range(1, 1500) for n in (1, 2, 3, 5)]
    cases += [(2, n, math.ldexp(1, n)) for n in range(-1074, 1024)]
    cases += [(x, 1, x) for x in (*signed(sizes(-1074, 1023)), np.finfo(float).max)]
    x, y, expected = np.array(cases, float).T
    assert_same(doubles.power(x, y), expected)
    assert doubles.power(-1.2, 3) == -doubles.power(1.2, 3) == pytest.approx(-1.728, 1e-15)


def test_any_shape_layout_and_dtype_gives_a_new_array():
    x = np.arange(6, dtype=np.float32).reshape(2, 3).T[::-1]
    assert_same(doubles.power(x, [[[2]], [[1]]]), np.float64([x * x, x]))
    assert_same(doubles.exp(0), np.array(1.0))
    assert doubles.log(np.empty((0, 3))).shape == (0, 3)
    zeros = np.zeros(3)
    assert not np.shares_memory(doubles.tanh(zeros), zeros)
    with pytest.raises(ValueError, match="broadcast"):
        doubles.power([1, 2], [1, 2, 3])
