"""What each distribution gives: its formula at known words, its fit, and its refusals."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.random import Stream
from singa_py.random.distributions import Bernoulli, Exponential, Integers, Uniform

COUNT = 200_000
FLOATS = [np.float16, np.float32, np.float64]
ENDS = np.array([[0] * 4, [2**32 - 1] * 4])
WORDS = np.concatenate([ENDS, np.random.default_rng(0).integers(0, 2**32, (200, 4))])
U = np.array([((a << 32) + b >> 11) / 2**53 for a, b in WORDS[:, :2].tolist()])


@pytest.fixture
def stats():
    return pytest.importorskip("scipy.stats", reason="SciPy supplies the goodness-of-fit tests")


def test_each_formula():
    np.testing.assert_array_equal(Uniform(0, 1, np.float64).values(WORDS), U)
    np.testing.assert_array_equal(Bernoulli(0.3).values(WORDS), U < 0.3)
    np.testing.assert_allclose(Exponential(3, np.float64).values(WORDS), -np.log1p(-U) / 3, 1e-15)
    u, v = Stream(1).uniform((200, 2), dtype=np.float64).T
    normal = 1 + 2 * np.sqrt(-2 * np.log1p(-u)) * np.cos(np.pi * v)
    np.testing.assert_allclose(Stream(1).normal(200, 1, 2, dtype=np.float64), normal, 0, 1e-14)


def test_the_extreme_words_give_what_the_ends_should():
    assert Bernoulli(0).values(ENDS).tolist() == [False, False]
    assert Bernoulli(1).values(ENDS).tolist() == [True, True]
    assert not np.signbit(Exponential(1, np.float64).values(ENDS)).any()
    assert Integers(-(2**63), 2**63).values(ENDS).tolist() == [-(2**63), 2**63 - 1]


@given(st.lists(st.integers(-(2**63), 2**63), min_size=2, max_size=2, unique=True))
def test_an_integer_scales_all_128_bits(bounds):
    low, high = sorted(bounds)
    # Only the last bit tells on which side of the first boundary these two fall.
    boundary = min(-(-(2**128) // (high - low)), 2**128 - 1)
    numbers = [boundary - 1, boundary, 2**128 - 1, 3**80]
    words = np.array([[n >> shift & 2**32 - 1 for shift in (96, 64, 32, 0)] for n in numbers])
    expected = [low + ((high - low) * n >> 128) for n in numbers]
    assert Integers(low, high).values(words).tolist() == expected


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (1, 2), (-1, 0), (0.1, 0.3), (1000, 1001), (-65504, 65504)]
)
def test_the_interval_is_half_open_after_rounding(dtype, low, high):
    ends = Uniform(low, high, dtype).values(ENDS).astype(dtype)
    values = np.concatenate([ends, Stream(1).uniform(20_000, low, high, dtype=dtype)])
    assert values.dtype == dtype
    assert low <= float(values.min()) and float(values.max()) < high
    assert values.max() < dtype(high)


def test_a_draw_without_spread_is_constant():
    assert Stream(1).uniform(3, 2, 2).tolist() == Stream(1).normal(3, 2, 0).tolist() == [2] * 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "arguments", "law", "location_and_scale"),
    [
        ("uniform", (-2, 3), "uniform", (-2, 5)),
        ("normal", (1, 3), "norm", (1, 3)),
        ("exponential", (4,), "expon", (0, 0.25)),
    ],
)
def test_goodness_of_fit(stats, dtype, name, arguments, law, location_and_scale):
    values = getattr(Stream(1).split(name), name)(COUNT, *arguments, dtype=dtype)
    assert values.dtype == dtype
    law = getattr(stats, law)(*location_and_scale)
    assert stats.kstest(values.astype(float), law.cdf).pvalue > 0.001


def test_the_normal_tails(stats):
    edges = np.array([-np.inf, -3.5, -3, -2, 0, 2, 3, 3.5, np.inf])
    counts = np.histogram(Stream(2).normal(COUNT), edges)[0]
    assert stats.chisquare(counts, COUNT * np.diff(stats.norm.cdf(edges))).pvalue > 0.001


def test_bernoulli_fits(stats):
    assert stats.binomtest(Stream(3).bernoulli(COUNT, 0.03).sum(), COUNT, 0.03).pvalue > 0.001


@pytest.mark.parametrize(("low", "high"), [(-5, 7), (-(2**63), 2**62)])
def test_integers_fit_in_their_high_and_low_digits(stats, low, high):
    # A span of 3 * 2 ** 62 is where 64 bits, scaled or reduced, would favour a third of the values.
    offsets = (Stream(4).integers(COUNT, low, high) - low).view(np.uint64)
    for digit in (offsets // ((high - low) // 12), offsets % 12):
        assert stats.chisquare(np.bincount(digit.astype(int), minlength=12)).pvalue > 0.001


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"start": 1}),
        ({}, {"step": 1}),
        ({}, {"example": 1}),
        ({"step": 1}, {"example": 1}),
        ({}, {"start": 2**34}),
    ],
)
def test_neighbouring_counters_are_independent(stats, one, other):
    a, b = (Stream(5).integers(COUNT // 4, 0, 8, **counter) for counter in (one, other))
    assert stats.chisquare(np.bincount(8 * a + b, minlength=64)).pvalue > 0.001


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("uniform", {"low": 2}, r"no float32 lies in \[2.0, 1.0\)"),
        ("uniform", {"low": 1000.1, "high": 1000.2, "dtype": "float16"}, "no float16 lies"),
        ("uniform", {"high": 1e5, "dtype": "float16"}, "not a finite float16"),
        ("uniform", {"low": -3e38, "high": 3e38}, "high - low"),
        ("uniform", {"low": math.nan}, "low is a number"),
        ("uniform", {"high": "1"}, "high is a number"),
        ("uniform", {"dtype": np.int32}, "dtype is"),
        ("uniform", {"dtype": "real"}, "dtype is"),
        ("uniform", {"dtype": None}, "dtype is"),
        ("uniform", {"shape": (2, -1)}, "size of a shape"),
        ("uniform", {"shape": 2.0}, "size of a shape"),
        ("uniform", {"step": 2**32}, "step takes"),
        ("uniform", {"example": [0, -1]}, "example takes"),
        ("uniform", {"start": 0.5}, "start takes"),
        ("uniform", {"start": 2**70}, "start takes"),
        ("uniform", {"start": [0, 1], "example": [0, 1, 2]}, "broadcast"),
        ("normal", {"std": -1}, "std is"),
        ("normal", {"mean": math.inf}, "mean is"),
        ("exponential", {"lam": 0}, "lam is"),
        ("bernoulli", {"p": 1.01}, "p is"),
        ("bernoulli", {"p": -0.01}, "p is"),
        ("integers", {"low": 3, "high": 3}, "high is"),
        ("integers", {"low": 0, "high": 2**63 + 1}, "high is"),
        ("integers", {"low": 0.5, "high": 3}, "low is"),
    ],
)
def test_refusals(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(Stream(1), name)(**{"shape": 2} | arguments)
