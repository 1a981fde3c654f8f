"""Skipping zeros must not show in any bit."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from singa_py.kernels.matmul import skipping
from singa_py.kernels.runtime.threads import set_threads
from tests.reference import assert_same_bits, chain, normal, run, tree

sizes, depths, threads = st.integers(32, 110), st.integers(32, 300), st.integers(1, 3)


def with_zeros(seed, *shape):
    """Some of them are -0, and some rows have nothing else."""
    return normal(seed, *shape) * (normal(seed + 1, *shape) > 2 * normal(seed + 2, shape[0], 1))


@settings(max_examples=20)
@given(sizes, depths, sizes, st.booleans(), threads)
@example(530, 70, 200, True, 2)
def test_an_element_is_one_chain(m, k, n, b_transposed, threads):
    set_threads(threads)
    a, bias = with_zeros(1, m, k + 3)[:, 2:-1], normal(5, n)
    b = normal(4, n, k).T if b_transposed else normal(4, k, n)
    framed, expected = np.full((m + 2, n + 2), 7, np.float32), chain(a, b)
    run(skipping.product, framed[1:-1, 1:-1], a, b)
    assert_same_bits(framed, np.pad(expected, 1, constant_values=7))
    run(skipping.product, framed[1:-1, 1:-1], a, b, bias, relu=True)
    assert_same_bits(framed[1:-1, 1:-1], np.maximum(expected + bias, 0))


@settings(max_examples=20)
@given(sizes, depths, sizes, st.sampled_from([3, 32, 50, 64, 150]), threads)
@example(140, 352, 33, 32, 1)
@example(33, 256, 100, 128, 2)
@example(260, 448, 96, 32, 1)  # two chains in a panel
@example(520, 96, 96, 16, 1)
def test_grains_are_chains_added_by_the_tree(m, k, n, grain, threads):
    set_threads(threads)
    a, b = with_zeros(1, k, m).T, normal(4, 2, k, n)
    parts = np.array(
        [[chain(a[:, i : i + grain], x[i : i + grain]) for x in b] for i in range(0, k, grain)]
    )
    each, total = np.empty_like(parts), np.empty_like(parts[:1])
    run(skipping.grain_products, each, a, b, grain)
    run(skipping.grain_products, total, a, b, grain)
    assert_same_bits(each, parts)
    assert_same_bits(total[0], tree(parts))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_zero_times_what_is_not_finite_is_nan(value, order):
    a, b, out = np.zeros((32, 100), np.float32), normal(1, 100, 70).copy(order), normal(2, 32, 70)
    b[90, 69] = a[5, 0] = value
    run(skipping.product, out, a, b)
    finite = np.ones(out.shape, bool)
    finite[5] = finite[:, 69] = False
    assert np.isnan(out[:, 69]).all()
    np.testing.assert_array_equal(np.isfinite(out), finite)


def test_a_zero_term_clears_the_sign_of_an_underflow():
    a, b = np.zeros((32, 100), np.float32), np.full((100, 40), 1e-30, np.float32)
    a[3, 0] = a[4, 99] = -1e-30
    out = normal(1, 32, 40)
    run(skipping.product, out, a, b)
    assert np.flatnonzero(np.signbit(out).any(1)).tolist() == [4]
    assert_same_bits(out, chain(a, b))


def test_arrays_that_do_not_fit_never_reach_the_kernel():
    with pytest.raises(ValueError, match="skipping cannot work"):
        run(skipping.product, normal(0, 32, 32), normal(1, 32, 40), normal(2, 50, 32))
