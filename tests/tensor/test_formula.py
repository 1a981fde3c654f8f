"""Fused arithmetic, held to the bits of NumPy's float32 operations taken one at a time."""

import operator
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py import tensor
from singa_py.kernels.runtime import cache, threads
from singa_py.tensor import Formula, Tensor, TensorContainer

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
TREES = st.recursive(
    st.integers(0, 4), lambda tree: st.tuples(st.sampled_from(OPERATORS), tree, tree), max_leaves=12
)


def filled(shape, seed=0):
    c = TensorContainer(shape)
    c[...] = np.random.default_rng(seed).normal(size=shape)
    return c


def value(tree, leaves):
    if isinstance(tree, int):
        return leaves[tree]
    function, left, right = tree
    return function(value(left, leaves), value(right, leaves))


@given(TREES, st.sampled_from([(1,), (515,), (3, 257), (5, 1), (2, 3, 7), (2, 0)]))
def test_any_formula_on_any_layout(tree, shape):
    target = filled(shape)
    leaves = [
        target,
        Tensor(np.asfortranarray(filled(shape, 1))),
        filled((*shape, 2), 2)[..., 1],
        tensor.expand(filled((*shape[:-1], 1), 3), shape),
        np.float32(0.3),
    ]
    with np.errstate(all="ignore"):
        expected = -value(tree, [np.array(leaf) for leaf in leaves])
        target[...] = -value(tree, leaves)
    np.testing.assert_array_equal(target, expected)
    assert np.count_nonzero(target.storage) == np.count_nonzero(target)  # the padding is untouched


def test_updates_in_place():
    c, other = TensorContainer((2, 3), 6), tensor.ones(3, 2)
    memory = np.asarray(c)
    c += 2
    c -= other.T
    c *= 1 + other.T
    c /= np.full((2, 3), 4, np.float32)
    c[:, 1] = 1 / (2 - c[:, 0] * 0)
    assert memory.tolist() == [[3.5, 0.5, 3.5]] * 2


@pytest.mark.parametrize(
    "views",
    [
        lambda c: (c, c.T),
        lambda c: (c[1:], c[:-1]),
        lambda c: (c[:-1], c[1:]),
        lambda c: (c[0, 1:], c[0, :-1]),
    ],
)
def test_operands_are_read_before_an_overlapping_target_is_written(views):
    target, operand = views(filled((300, 300)))
    expected = np.array(operand) + 1
    target[...] = operand + 1
    np.testing.assert_array_equal(target, expected)


def test_a_target_that_overlaps_itself_is_updated_once():
    t = tensor.from_data([1], (3, 300))
    t += 1
    assert t.storage.tolist() == [2]


def test_long_formulas_nested_either_way():
    t = left = right = tensor.ones(3)
    for _ in range(500):
        left, right = left + t, t + right
    assert Tensor(left).tolist() == Tensor(right).tolist() == [501] * 3


def test_a_formula_reads_its_operands_when_evaluated():
    t = tensor.ones(2)
    formula = np.float32(2) * t
    t[0] = 5
    assert isinstance(formula, Formula)
    assert np.asarray(formula).tolist() == [10, 2]


def test_threads_share_the_strips(monkeypatch):
    a, pool = filled((201, 300)), threads.ThreadPool(3)
    expected = np.array(a) * np.array(a) + 1
    monkeypatch.setattr(threads, "pool", pool)
    try:
        a[...] = a * a + 1
    finally:
        pool.close()
    np.testing.assert_array_equal(a, expected)


def test_no_temporaries_and_nothing_to_compile(monkeypatch):
    a, b, c = (filled((1001, 1001), seed) for seed in range(3))
    c += 1
    monkeypatch.delattr(cache, "cached")

    def peak(a, b, c):
        tracemalloc.start()
        try:
            c[...] = (a + b.T) * (c - 2) / (a * a + 1)
            c[:, :500] += c[:, 500:1000] * 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(a, b, c) < 20_000
    assert peak(*map(np.asarray, (a, b, c))) > 4_000_000


def test_refused():
    c = TensorContainer((2, 3), 0)
    with pytest.raises(ValueError, match=r"add shapes \(2, 3\) and \(3, 2\)"):
        c + c.T
    for row in c[0], c[0] + 1:
        with pytest.raises(ValueError, match=r"assign shape \(3,\) to shape \(2, 3\)"):
            c[...] = row
    with pytest.raises(TypeError, match="float32, not float64"):
        c += np.ones((2, 3))
    with pytest.raises(TypeError, match="float32, not int8"):
        Tensor(2, 3, dtype="int8")[...] = c + 1
    with pytest.raises(ValueError, match="read-only"):
        Tensor(np.frombuffer(bytes(12), np.float32))[...] = c[0] + 1
    assert c.tolist() == [[0] * 3] * 2
