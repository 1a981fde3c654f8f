import math

import numpy as np
import pytest

from singa_py.kernels.lang import scalars
from singa_py.kernels.pointwise import elementwise, slopes
from tests.reference import assert_same_bits, run

# Every 1,009th float, of both signs.
FLOATS = np.arange(0, 2**32, 1009, dtype=np.uint32).view(np.float32)
FLOATS = FLOATS[np.isfinite(FLOATS)]
INF, NAN = math.inf, math.nan
erf = np.vectorize(math.erf)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def units_off(ours, expected):
    return np.abs(ours - expected) / np.spacing(np.abs(expected).astype(np.float32))


@pytest.mark.parametrize(
    ("function", "exact", "low", "high", "bound"),
    [
        (elementwise.exp, np.exp, -87.33, 88.72, 1.5),
        (elementwise.log, np.log, 1e-45, INF, 1.5),
        (elementwise.tanh, np.tanh, -INF, INF, 3),
        (elementwise.sigmoid, lambda x: 1 / (1 + np.exp(-x)), -87, INF, 3),
        (elementwise.silu, lambda x: x * sigmoid(x), -87, INF, 4),
        (elementwise.softplus, lambda x: np.logaddexp(0, x), -87, INF, 3),
        (elementwise.erf, erf, -INF, INF, 2.5),
        (elementwise.sin, np.sin, -INF, INF, 2.5),
        (elementwise.cos, np.cos, -INF, INF, 2.5),
    ],
)
def test_error_is_within_the_stated_bound(function, exact, low, high, bound):
    x = FLOATS[(low <= FLOATS) & (high >= FLOATS)]
    expected = exact(x.astype(np.float64))
    assert units_off(run(function, x), expected).max() <= bound


@pytest.mark.parametrize(
    ("function", "cases"),
    [
        (elementwise.exp, [(0, 1), (-88, 0), (-INF, 0), (88.8, INF), (1e30, INF), (INF, INF)]),
        (elementwise.log, [(1, 0), (0, -INF), (-0.0, -INF), (INF, INF)]),
        (elementwise.tanh, [(0, 0), (-0.0, -0.0), (20, 1), (-INF, -1), (1e-40, 1e-40)]),
        (elementwise.sigmoid, [(0, 0.5), (INF, 1), (-INF, 0)]),
        (elementwise.gelu, [(0, 0), (-20, -0.0), (1e30, 1e30), (INF, INF)]),
        (elementwise.relu, [(-0.0, 0), (-INF, 0), (1e-45, 1e-45)]),
        (elementwise.silu, [(0, 0), (-0.0, -0.0), (-1e30, -0.0), (-INF, 0), (INF, INF)]),
        (elementwise.softplus, [(-INF, 0), (-1e30, 0), (20, 20), (3e38, 3e38), (INF, INF)]),
        (elementwise.erf, [(0, 0), (-0.0, -0.0), (5, 1), (3e38, 1), (INF, 1), (-INF, -1)]),
        (elementwise.sin, [(0, 0), (-0.0, -0.0), (-1e-45, -1e-45), (math.pi / 2, 1)]),
        (elementwise.cos, [(0, 1), (math.pi, -1)]),
    ],
)
def test_edges(function, cases):
    x, expected = np.float32(cases).T
    assert_same_bits(run(function, x), expected)
    assert np.isnan(run(function, np.float32([NAN]))).all()


def test_gelu_and_its_slope_are_within_the_stated_bounds():
    special = pytest.importorskip("scipy.special", reason="needs SciPy")
    x = FLOATS[(np.abs(FLOATS) > 1e-37) & (FLOATS > -12.9) & (FLOATS < 1e9)]
    exact = np.float64(x)
    below, density = special.ndtr(exact), np.exp(-(exact**2) / 2) / math.sqrt(2 * math.pi)
    assert (units_off(run(elementwise.gelu, x), exact * below) <= 8 + exact**2).all()
    assert np.abs(run(slopes.gelu, x)[1] - below - exact * density).max() <= 3e-7
    scale = 2 * math.sqrt(2 / math.pi)
    gate = special.expit(scale * (exact + 0.044715 * exact**3))
    slope = gate + exact * gate * (1 - gate) * scale * (1 + 3 * 0.044715 * exact**2)
    assert np.abs(run(elementwise.tanh_gelu, x) / exact - gate).max() <= 2e-7
    assert np.abs(run(slopes.tanh_gelu, x)[1] - slope).max() <= 2e-6


def test_the_slopes_of_silu_and_erf_are_within_the_stated_bounds():
    exact = np.float64(FLOATS)
    silu = sigmoid(exact) * (1 + exact * sigmoid(-exact))
    assert np.abs(run(slopes.silu, FLOATS)[1] - silu).max() <= 3e-7
    bell = np.exp(-(exact**2)) * 2 / math.sqrt(math.pi)
    assert np.abs(run(slopes.erf, FLOATS)[1] - bell).max() <= 3e-7
    for function, limits in (slopes.silu, [0, 1, NAN]), (slopes.erf, [0, 0, NAN]):
        np.testing.assert_array_equal(run(function, np.float32([-INF, INF, NAN]))[1], limits)


def test_elu_is_within_the_stated_bound():
    x, alpha = np.append(FLOATS[np.abs(FLOATS) > 1e-37], np.float32(-INF)), np.float32(1.7)
    exact = np.where(x > 0, x, alpha * np.expm1(np.float64(x).clip(max=0)))
    assert units_off(run(elementwise.elu, x, float(alpha)), exact).max() <= 3
    np.testing.assert_array_equal(run(elementwise.elu, np.float32([INF, NAN]), 1.0), [INF, NAN])


@pytest.mark.parametrize(
    ("function", "exact"), [(elementwise.sin, np.sin), (elementwise.cos, np.cos)]
)
def test_angles_next_to_a_multiple_of_a_quarter_turn(function, exact):
    # No float32 is closer to such a multiple than this one.
    closest = 16367173 * 2.0**72
    x = np.float32([*(np.arange(1, 2**18) * (math.pi / 2)), closest, 2 * closest, 3.4028235e38])
    ours = run(function, x)
    assert units_off(ours, exact(np.float64(x))).max() <= 2.5
    assert np.isnan(run(function, np.float32([INF, -INF]))).all()
    beside_large_ones = np.stack([x, x[::-1]], 1)
    assert_same_bits(run(function, beside_large_ones)[:, 0], ours)


@pytest.mark.parametrize("p", [-2.5, 0.125, 1.75])
def test_power_is_within_the_stated_bound(p):
    x = FLOATS[(FLOATS > 1e-14) & (FLOATS < 1e14)]
    units = units_off(run(elementwise.power, x, p), np.float64(x) ** p)
    assert (units <= 2 + 4 * np.abs(p * np.log(x))).all()


def test_log_of_a_negative_number_is_nan():
    assert np.isnan(run(elementwise.log, np.float32([-1, -1e-45, -INF]))).all()


def test_scalar_functions_agree_with_libm():
    assert (
        max(abs(scalars.cos_pi(i / 999) - math.cos(math.pi * i / 999)) for i in range(1000)) < 1e-15
    )
    for exponent in (0, 1, 2, 77, 12345):
        assert scalars.power(0.999, exponent) == pytest.approx(0.999**exponent, rel=1e-11)


def test_a_value_and_its_slope_keep_any_layout():
    x = np.linspace(-4, 4, 210, dtype=np.float32).reshape(5, 6, 7)
    for view in (x.transpose(2, 0, 1), x[:, ::2].T, np.broadcast_to(x[:, :1], x.shape)):
        value, slope = run(slopes.gelu, view)
        np.testing.assert_array_equal(value, run(elementwise.gelu, view))
        np.testing.assert_array_equal(slope, run(slopes.gelu, view.copy())[1])
