import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from singa_py import graph as g
from singa_py.graph import Parameter, current_graph
from singa_py.graph.ops.nn.noise import dropout
from singa_py.random import Stream
from tests.graph.ops.op_cases import CASES, conv_case, matmul_case, pool_case, same
from tests.reference import normal

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def is_ids(array):
    return array.dtype.kind == "i"


def evaluate(case, arrays):
    """The value, fixed weights for its elements, and the gradients of the weighted sum."""
    cg, tables = current_graph(), [Parameter(array) for array in arrays]
    cg.renew()
    out = case.ours(
        *(
            g.Ids.of(array) if is_ids(array) else cg.add_lookup(table, range(len(array)))
            for array, table in zip(arrays, tables, strict=True)
        )
    )
    weights = normal(99, out.dim.batch, *out.dim.shape)
    cg.backward(g.sum_batch(g.sum(g.mul(out, cg.add_input(out.dim, weights)))))
    return cg.get_value(out).reshape(weights.shape), weights, [t.gradient for t in tables]


def spread(seed, shape):
    """Evenly spread values in a random order, so that a small step crosses no tie and no kink."""
    order = np.random.default_rng(seed).permutation(np.prod(shape))
    return np.float32((order - len(order) // 2 + 0.5) * 3 / len(order)).reshape(shape)


def operands(case):
    return [x if isinstance(x, np.ndarray) else spread(i, x) for i, x in enumerate(case.shapes)]


def assert_matches_pytorch(case, arrays):
    torch = pytest.importorskip("torch", reason="needs the extra `peers`")
    value, weights, gradients = evaluate(case, arrays)
    leaves = [
        torch.tensor(x) if is_ids(x) else torch.tensor(np.float64(x), requires_grad=True)
        for x in arrays
    ]
    expected = case.theirs(torch, *leaves)
    assert value.shape == expected.shape
    np.testing.assert_allclose(value, expected.detach(), rtol=1e-5, atol=2e-5)
    (expected * torch.tensor(weights)).sum().backward()
    for gradient, leaf in zip(gradients, leaves, strict=True):
        if leaf.requires_grad:
            np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-5, atol=5e-5)


@every_case
def test_value_and_gradients_match_pytorch(case):
    assert_matches_pytorch(case, operands(case))


@every_case
def test_finite_differences_and_same_bits(case):
    arrays = operands(case)
    g.check_op(case.ours, *arrays, step=min(2**-10, 1.4 / arrays[0].size))  # half their spacing


@st.composite
def broadcasting(draw):
    """Two shapes, with the batch first, that broadcast."""
    sizes = draw(st.lists(st.integers(1, 3), max_size=3))

    def shape():
        own = sizes[draw(st.integers(0, len(sizes))) :]
        return [draw(st.sampled_from([size, 1])) for size in (3, *own)]

    return shape(), shape()


@settings(max_examples=100)
@given(broadcasting(), st.tuples(*[st.sampled_from([1, 2, 5])] * 3), st.booleans())
def test_any_broadcast_matches_pytorch(leading, sizes, vector):
    (left, right), (m, k, n) = leading, sizes
    for case in (
        matmul_case((*left, m, k), (right[0], k) if vector else (*right, k, n)),
        same("mul", [(*left, m, 1), (*right, 1, n)], operator.mul),
    ):
        arrays = operands(case)
        assert_matches_pytorch(case, arrays)
        if max(map(len, arrays)) > 1 and m == 2:
            g.check_op(case.ours, *arrays)


pairs = st.tuples(st.integers(1, 4), st.integers(1, 4))


@given(pairs, pairs, pairs, st.tuples(st.integers(0, 5), st.integers(0, 5)))
def test_any_window_matches_pytorch(kernel, stride, spare, padding):
    image = (3, kernel[0] + spare[0] - 1, kernel[1] + spare[1] - 1)
    pool_padding = tuple(min(pad, size // 2) for pad, size in zip(padding, kernel, strict=True))
    for case in (
        conv_case(image, (2, 3, *kernel), stride, padding),
        pool_case(image, kernel, stride, pool_padding),
    ):
        assert_matches_pytorch(case, operands(case))


def test_pooling_keeps_the_first_of_equals_and_passes_nan_on(cg):
    case = pool_case((2, 5, 5), 3, 2, 1)
    assert_matches_pytorch(case, [np.sign(operands(case)[0])])
    assert np.isnan(cg.forward(g.max_pool2d(cg.add_input((1, 2, 2), [1, np.nan, 5, 2]), 2)))


def test_dropout_depends_on_step_and_place_and_not_on_who_holds_the_example(cg):
    def masks(step, first, count, p=0.25):
        ones = cg.add_input(g.Dim((2000,), count), np.ones((count, 2000)))
        return cg.forward(dropout(ones, p, Stream(1), np.array([step, first])))

    whole = masks(3, 0, 8)
    assert set(np.unique(whole)) == {0, np.float32(4 / 3)}
    assert np.mean(whole == 0) == pytest.approx(0.25, abs=0.01)
    assert np.array_equal(masks(3, 5, 3), whole[5:])
    assert np.mean(masks(4, 0, 8) == whole) == pytest.approx(0.625, abs=0.02)
    assert np.mean(whole[:-1] == whole[1:]) == pytest.approx(0.625, abs=0.02)
    assert not masks(3, 0, 2, p=1).any()
