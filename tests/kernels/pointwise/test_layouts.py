"""Copies, element-wise formulas and sums, on views of any layout."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.kernels.pointwise import elementwise, sums
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime.threads import set_threads
from tests.reference import assert_same_bits, normal, run, tree

shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17, 35]), min_size=1, max_size=3)


def view(data, shape, seed):
    """An array of this shape, with its axes in any order and taken by any step."""
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    whole = normal(seed, *(shape[axis] * abs(steps[axis]) for axis in order))
    return whole.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]


@given(st.data(), shapes, st.integers(1, 3))
def test_copy(data, shape, threads):
    set_threads(threads)
    out, x = view(data, shape, 1), view(data, shape, 2)
    run(copy, out, x)
    assert_same_bits(out, x)


@pytest.mark.parametrize("flipped", [(), (2, 3)])
def test_copy_of_filters_between_any_orders_of_axes(flipped):
    set_threads(2)
    filters = np.flip(normal(1, 70, 21, 3, 3), flipped)
    for order in itertools.permutations(range(4)):
        turned, back = normal(2, *filters.transpose(order).shape), normal(3, *filters.shape)
        run(copy, turned, filters.transpose(order))
        run(copy, back, turned.transpose(np.argsort(order)))
        assert_same_bits(turned, filters.transpose(order))
        assert_same_bits(back, filters)


@given(st.data(), shapes, st.integers(1, 3))
def test_formulas_broadcast(data, shape, threads):
    set_threads(threads)
    narrower = [data.draw(st.sampled_from([1, size])) for size in shape]
    a, b, out = view(data, shape, 1), view(data, narrower, 2), view(data, shape, 3)
    run(elementwise.subtract.into, out, a, b)
    assert_same_bits(out, a - b)
    assert_same_bits(run(elementwise.multiply, b, a), b * a)


@given(st.integers(1, 70), st.sampled_from([1, 7, 33, 1100]), st.integers(1, 9), st.integers(1, 3))
def test_rows_add_in_order_and_grains_by_the_tree(rows, columns, grain, threads):
    set_threads(threads)
    x = normal(1, rows, columns)
    parts = np.stack([functools.reduce(np.add, x[i : i + grain]) for i in range(0, rows, grain)])
    each, total = np.empty_like(parts), np.empty_like(parts[:1])
    run(sums.sum_grains, each, x, grain)
    run(sums.sum_grains, total, x, grain)
    assert_same_bits(each, parts)
    assert_same_bits(total[0], tree(parts))


@given(st.integers(1, 200))
def test_a_long_sum_has_sixteen_lanes(columns):
    x, out = normal(1, 3, columns), np.empty(3, np.float32)
    run(sums.sum_each_row, out, x)
    lanes = functools.reduce(np.add, np.pad(x, [(0, 0), (0, -columns % 16)]).T.reshape(-1, 16, 3))
    for half in (8, 4, 2, 1):
        lanes = lanes[:half] + lanes[half:]
    assert_same_bits(out, lanes[0])


def test_a_remembered_call_works_on_other_arrays_of_that_layout():
    a, b, c = (normal(seed, 3, 29)[:, 2:9] for seed in range(3))
    for out, x, y in [(a, a, b), (c, a, b), (b, c, c), (a, b, a), (c, a, 2.0), (b, a, -3.0)]:
        expected = x - y
        run(elementwise.subtract.into, out, x, y)
        assert_same_bits(out, expected)
