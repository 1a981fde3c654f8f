import math

import numpy as np
import pytest

from singa_py.kernels import elementwise, scalars
from tests.reference import assert_same_bits, run

# Every 1,009th float, of both signs.
FLOATS = np.arange(0, 2**32, 1009, dtype=np.uint32).view(np.float32)
FLOATS = FLOATS[np.isfinite(FLOATS)]
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("function", "exact", "low", "high", "bound"),
    [
        (elementwise.exp, np.exp, -87.33, 88.72, 1.5),
        (elementwise.log, np.log, 1e-45, INF, 1.5),
        (elementwise.tanh, np.tanh, -INF, INF, 3),
        (elementwise.sigmoid, lambda x: 1 / (1 + np.exp(-x)), -87, INF, 3),
    ],
)
def test_error_is_within_the_stated_bound(function, exact, low, high, bound):
    x = FLOATS[(low <= FLOATS) & (high >= FLOATS)]
    expected = exact(x.astype(np.float64))
    units = np.abs(run(function, x) - expected) / np.spacing(np.abs(expected).astype(np.float32))
    assert units.max() <= bound


@pytest.mark.parametrize(
    ("function", "cases"),
    [
        (elementwise.exp, [(0, 1), (-88, 0), (-INF, 0), (88.8, INF), (1e30, INF), (INF, INF)]),
        (elementwise.log, [(1, 0), (0, -INF), (-0.0, -INF), (INF, INF)]),
        (elementwise.tanh, [(0, 0), (-0.0, -0.0), (20, 1), (-INF, -1), (1e-40, 1e-40)]),
        (elementwise.sigmoid, [(0, 0.5), (INF, 1), (-INF, 0)]),
        (elementwise.relu, [(-0.0, 0), (-INF, 0), (1e-45, 1e-45)]),
    ],
)
def test_edges(function, cases):
    x, expected = np.float32(cases).T
    assert_same_bits(run(function, x), expected)
    assert np.isnan(run(function, np.float32([NAN]))).all()


def test_log_of_a_negative_number_is_nan():
    assert np.isnan(run(elementwise.log, np.float32([-1, -1e-45, -INF]))).all()


def test_scalar_functions_agree_with_libm():
    assert (
        max(abs(scalars.cos_pi(i / 999) - math.cos(math.pi * i / 999)) for i in range(1000)) < 1e-15
    )
    for exponent in (0, 1, 2, 77, 12345):
        assert scalars.power(0.999, exponent) == pytest.approx(0.999**exponent, rel=1e-11)
