"""What the table of operations cannot show of norms, running sums and losses."""

import math

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Parameter
from singa_py.kernels.nn import group_norm
from tests.reference import assert_same_bits, normal


def batch(cg, values):
    return cg.add_input(g.Dim(values.shape[1:], len(values)), values)


def test_group_norm_keeps_its_precision_beside_a_large_mean(cg):
    x = normal(0, 2, 4, 300) + np.float32([1e4, 1e4, -3, 50])[:, None]
    groups = np.float64(x).reshape(2, 2, -1)
    exact = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    ours = cg.forward(g.group_norm(batch(cg, x), 2)).reshape(groups.shape)
    np.testing.assert_allclose(ours, exact, atol=1e-3)  # a float32 holds 1e4 to within 5e-4
    np.testing.assert_allclose(ours.std(-1), 1, rtol=1e-5)


def test_a_constant_group_gives_zeros_and_nan_stays_in_its_group(cg):
    x = np.full((1, 2, 70), 0.1, np.float32)
    x[0, 1, 69] = math.nan
    constant, spoiled = cg.forward(g.instance_norm(batch(cg, x)))
    assert not constant.any() and np.isnan(spoiled).all()


def test_group_norm_has_the_same_bits_in_pieces(cg, monkeypatch):
    def value_and_gradients():
        x, weight = Parameter(normal(0, 9, 4, 5)), Parameter(normal(1, 4))
        y = g.group_norm(cg.add_lookup(x, range(9)), 2, cg.add_parameters(weight))
        cg.backward(g.sum_batch(g.sum(g.sin(y))))
        return cg.get_value(y), x.gradient, weight.gradient

    whole = value_and_gradients()
    monkeypatch.setattr(group_norm, "_FLOATS_PER_THREAD", 1)
    for ours, expected in zip(value_and_gradients(), whole, strict=True):
        assert_same_bits(ours, expected)


def test_a_long_running_sum_is_rounded_once(cg):
    x = np.abs(normal(0, 3, 5000))
    assert_same_bits(cg.forward(g.cumsum(batch(cg, x))), np.float32(np.float64(x).cumsum(1)))


def test_no_gradient_passes_stop_gradient(cg):
    weight = Parameter([2.0, 3.0])
    x = cg.add_parameters(weight)
    cg.backward(g.sum(x * g.stop_gradient(x)))
    assert weight.gradient.tolist() == [2, 3]


def test_huber_loss_of_huge_errors_and_nan(cg):
    weight = Parameter([3e38, -math.inf, math.nan])
    loss = g.huber_loss(cg.add_parameters(weight), cg.add_input((3,), np.zeros(3)), 0.5)
    cg.backward(g.sum(loss))
    np.testing.assert_array_equal(cg.get_value(loss), np.float32([1.5e38, math.inf, math.nan]))
    np.testing.assert_array_equal(weight.gradient, [0.5, -0.5, math.nan])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: g.group_norm(x, 4), "6 channels do not divide into 4 groups"),
        (lambda x: g.group_norm(x, 0), "do not divide into 0 groups"),
        (lambda x: g.group_norm(x, 2, x[0]), "must each be one vector of 6"),
        (lambda x: g.instance_norm(x[:, 0]), "a group of one value"),
        (lambda x: g.rms_norm(x, eps=-1), "eps must be finite and not negative"),
        (lambda x: g.cumsum(x, 2), "there is no axis 2"),
        (lambda x: g.leaky_relu(x, x), "negative_slope must be a number"),
        (lambda x: g.elu(x, math.nan), "alpha must be finite"),
        (lambda x: g.softplus(x, 0), "beta must not be 0"),
        (lambda x: g.l1_loss(x, x[0]), "l1_loss of .* shapes must be equal"),
        (lambda x: g.huber_loss(x, x[:, :1]), "huber_loss of .* shapes must be equal"),
        (lambda x: g.huber_loss(x, x, 0), "delta must be finite and above 0"),
        (lambda x: g.cross_entropy(x, x[:, 0]), "cross_entropy of .* shapes must be equal"),
        (lambda x: g.cross_entropy(x, x, [1, 2]), "it has 2 class weights"),
    ],
)
def test_a_misuse_is_refused(cg, misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(batch(cg, normal(0, 2, 6, 3)))
