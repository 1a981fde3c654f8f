"""Apache SINGA's updaters and rates, as options of ours, against their formulas in float64."""

import msgspec
import numpy as np
import pytest

from singa_py.optim import AnyUpdater
from tests.reference import normal, run

M, D, RHO, B1, B2, DECAY = 0.8, 0.03, 0.7, 0.6, 0.9, 0.1


def sgd(g, r, h, u):
    h = M * h - r * g
    return h, h, u


def nesterov(g, r, h, u):
    new = M * h + r * g
    return -((1 + M) * new - M * h), new, u


def adagrad(g, r, h, u):
    h = h + g**2
    return -r * g / np.sqrt(h + D), h, u


def rmsprop(g, r, h, u):
    h = RHO * h + (1 - RHO) * g**2
    return -r * g / np.sqrt(h + D), h, u


def adadelta(g, r, h, u):
    h = RHO * h + (1 - RHO) * g**2
    x = g * np.sqrt(u + D) / np.sqrt(h + D)
    return -r * x, h, RHO * u + (1 - RHO) * x**2


def adam(g, r, h, u):
    h, u = B1 * h + (1 - B1) * g, B2 * u + (1 - B2) * g**2
    return -r * h / np.sqrt(u + D), h, u


def adamax(g, r, h, u):
    h, u = B1 * h + (1 - B1) * g, np.maximum(B2 * u, abs(g)) + D
    return -r * h / u, h, u


MOMENTS = {"betas": [B1, B2], "eps": D, "bias_correction": False}
UPDATERS = {
    sgd: {"momentum": M, "rate_in_momentum": True},
    nesterov: {"momentum": M, "rate_in_momentum": True},
    adagrad: {"eps": D, "eps_in_root": True},
    rmsprop: {"alpha": RHO, "eps": D, "eps_in_root": True},
    adadelta: {"rho": RHO, "eps": D},
    adam: {**MOMENTS, "eps_in_root": True},
    adamax: {**MOMENTS, "eps_after_max": True},
}


@pytest.mark.parametrize("bounds", [None, [-0.3, 0.7]], ids=["free", "clamped"])
@pytest.mark.parametrize("formula", UPDATERS, ids=lambda formula: formula.__name__)
def test_updater(formula, bounds):
    """The gradients are the sums of two tied uses, and the rate changes at every step."""
    keys = {"type": formula.__name__, "weight_decay": DECAY, "clip_value": bounds}
    updater, ours = msgspec.convert(keys | UPDATERS[formula], AnyUpdater), normal(0, 101)
    arrays = [ours, *(np.zeros_like(ours) for _ in updater.rule.states)]
    w, h, u = ours.astype(np.float64), 0, 0
    for step in range(30):
        total, rate = normal(step + 1, 101) / (1 + step % 7), 0.1 / (1 + step % 4)
        run(updater.rule, arrays, total, np.array(updater.numbers(0.5, rate, step + 1)))
        clamped = total.astype(np.float64).clip(*bounds or (-np.inf, np.inf))
        change, h, u = formula(clamped / 2 + DECAY * w, rate, h, u)
        w = w + change
    np.testing.assert_allclose(ours, w, rtol=2e-6, atol=2e-6)


def test_eps_in_the_root_goes_with_bias_correction_and_decoupled_decay():
    keys = {"type": "adamw", "eps": D, "eps_in_root": True, "weight_decay": DECAY}
    updater, w, g = msgspec.convert(keys, AnyUpdater), normal(0, 9), normal(1, 9)
    expected = w * (1 - 0.2 * DECAY) - 0.2 * g / np.sqrt(g**2 + D)
    run(updater.rule, [w, *np.zeros((2, 9), np.float32)], g, np.array(updater.numbers(1, 0.2, 1)))
    np.testing.assert_allclose(w, expected, atol=1e-6)


B = 0.01
RATES = {
    "fixed": ({"type": "constant"}, lambda t: B),
    "step": ({"type": "step", "step_size": 60, "gamma": 0.997}, lambda t: B * 0.997 ** (t // 60)),
    "linear": (
        {"type": "linear", "span": 70, "min_lr": 0.002},
        lambda t: (1 - t / 70) * B + t / 70 * 0.002,
    ),
    "rising": (
        {"type": "linear", "span": 70, "min_lr": 0.5},
        lambda t: (1 - t / 70) * B + t / 70 * 0.5,
    ),
    "exponential": ({"type": "exponential", "gamma": 0.5, "span": 70}, lambda t: B / 2 ** (t / 70)),
    "inverse": (
        {"type": "inverse", "gamma": 1e-4, "power": 0.75},
        lambda t: B * (1 + 1e-4 * t) ** -0.75,
    ),
    "inverse_t": ({"type": "inverse", "gamma": 1 / 30}, lambda t: B / (1 + t / 30)),
    "fixed_step": (
        {"type": "piecewise", "steps": [1, 60, 70], "rates": [B, 0.3, 0.004]},
        lambda t: B if t < 60 else 0.3 if t < 70 else 0.004,
    ),
}


@pytest.mark.parametrize("name", RATES)
def test_rate(name):
    keys, formula = RATES[name]
    schedule = msgspec.convert({"type": "sgd", "lr": B, "schedule": keys}, AnyUpdater).schedule
    steps = [0, 1, 59, 60, 69, 70, 71, 140, 9999]
    rates = [schedule.rate(B, t, 10_000) for t in steps]
    assert rates == pytest.approx([formula(t) for t in steps], rel=1e-13, abs=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clip_value": [1, 1]}, "must rise"),
        ({"clip_value": [-1, 1], "clip_norm": 1}, "Keep one"),
        ({"schedule": {"type": "piecewise", "steps": [1], "rates": []}}, "a rate for each step"),
    ],
)
def test_settings_that_disagree_are_refused(keys, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert({"type": "sgd", **keys}, AnyUpdater)
