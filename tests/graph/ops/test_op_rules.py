"""What the table of operations leaves out: orders of summation, ties, views, and bad calls."""

import operator

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Dim, Ids, Parameter
from singa_py.graph.computation import apply
from singa_py.graph.leaves import Input
from singa_py.graph.lowering import Values
from singa_py.kernels.runtime.program import Program
from tests.graph.ops.op_cases import Case
from tests.graph.ops.test_ops import evaluate
from tests.reference import assert_same_bits, chain, normal

INF, NAN = np.inf, np.nan


def constant(values):
    return g.current_graph().add_input(np.shape(values), values)


def zeros(*shape, batch=1):
    return g.current_graph().add_input(Dim(shape, batch), np.zeros((batch, *shape)))


def value_and_gradients(cg, function, *values):
    parameters = [Parameter(value) for value in values]
    out = function(*map(cg.add_parameters, parameters))
    cg.backward(g.sum(out))
    return [cg.get_value(out), *(parameter.gradient for parameter in parameters)]


def test_sums_go_by_lanes_along_the_last_axis_and_in_order_along_others(cg):
    x = normal(0, 48, 48)
    lanes = x[:, :16] + x[:, 16:32] + x[:, 32:]
    while lanes.shape[1] > 1:
        lanes = operator.add(*np.split(lanes, 2, axis=1))
    assert_same_bits(cg.forward(g.sum(constant(x), 1)), lanes[:, 0])
    assert_same_bits(cg.forward(g.sum(constant(x), 0)), np.add.accumulate(x)[-1])
    # The order follows the shape, not the layout in memory.
    assert_same_bits(cg.forward(g.sum(g.transpose(constant(x.T)), 1)), lanes[:, 0])


def test_a_shared_matrix_gets_one_chain_over_examples_and_rows():
    x, w = normal(0, 4, 3, 7), normal(1, 1, 7, 5)
    value, weights, (_, gradient) = evaluate(Case("", [], g.matmul, None), [x, w])
    assert_same_bits(value.reshape(12, 5), chain(x.reshape(12, 7), w[0]))
    assert_same_bits(gradient[0], chain(x.reshape(12, 7).T, weights.reshape(12, 5)))


def test_repeated_indices_add_in_position_order(cg):
    def picked(x):
        return g.take(x, [0, 0, 1, 0]) * constant([1e8, -1e8, 5, 1])

    assert value_and_gradients(cg, picked, [0, 0, 0])[1].tolist() == [1, 5, 0]


def calls(cg, build):
    """How many kernels the forward pass calls."""
    cg.renew()
    program, x = Program(), apply(Input(normal(0, 9, 4, 6)))
    Values().extend(program, cg._prefix(build(x)))
    words, count = program._words, 0
    while words:
        words, count = words[words[2] :], count + 1  # the third word is the length of a call
    return count


def test_views_copy_nothing_and_a_shared_matrix_takes_one_product(cg):
    assert calls(cg, lambda x: g.transpose(x[1:, ::-2])[None, 0]) == 0
    assert calls(cg, lambda x: zeros(5, 6) @ x[0]) == 1
    assert calls(cg, lambda x: x @ zeros(6, 5)) == 1


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (
            g.maximum,
            [[1, NAN, 1, 1], [1, 2, NAN, 3]],
            [[1, NAN, NAN, 3], [1, 1, 0, 0], [0, 0, 1, 1]],
        ),
        (
            g.minimum,
            [[1, NAN, 1, 1], [1, 2, NAN, 3]],
            [[1, NAN, NAN, 1], [1, 1, 0, 1], [0, 0, 1, 0]],
        ),
        (lambda x: g.clamp(x, 0, 1), [[-1, 0, 1, 2]], [[0, 0, 1, 1], [0, 1, 1, 0]]),
        (lambda x: g.clamp(x, high=1), [[-1, 2]], [[-1, 1], [1, 0]]),
        (g.max, [[1, 3, 3]], [[3], [0, 1, 0]]),
        (g.max, [[1, NAN, 3, NAN]], [[NAN], [0, 1, 0, 0]]),
        (g.max, [[-INF, -INF]], [[-INF], [1, 0]]),
        (g.abs, [[0, -2]], [[0, 2], [0, -1]]),
        (lambda x: x**1.5, [[0, 1]], [[0, 1], [0, 1.5]]),
        (lambda x: x**0, [[0, NAN]], [[1, 1], [0, 0]]),
        (lambda x: g.where(x > 0, x, NAN), [[-1, 2]], [[NAN, 2], [0, 1]]),
        (g.softmax, [[-1e30, -INF, -1e30]], [[0.5, 0, 0.5], [0, 0, 0]]),
        (g.log_softmax, [[1000, 0]], [[0, -1000], [-1, 1]]),
        (g.softmax, [[1, NAN]], [[NAN, NAN], [NAN, NAN]]),
    ],
)
def test_ties_and_edges(cg, function, values, expected):
    np.testing.assert_equal(value_and_gradients(cg, function, *values), expected)


@pytest.mark.parametrize(
    "name", ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
)
def test_comparisons_agree_with_numpy(cg, name):
    x = np.float32([-1, -0.0, 0, 2, INF, NAN])
    ours = getattr(g, name)(constant(x[:, None]), constant(x))
    assert_same_bits(cg.forward(ours), np.float32(getattr(np, name)(x[:, None], x)))


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge])
def test_comparison_operators_take_a_number_on_either_side(cg, compare):
    x = np.float32([0, 1, 2])
    assert cg.forward(compare(constant(x), 1)).tolist() == compare(x, 1).tolist()
    assert cg.forward(compare(1, constant(x))).tolist() == compare(1, x).tolist()


def test_ops_are_equal_exactly_when_they_compute_the_same(cg):
    def ops(last):
        x, one = zeros(4, 4), abs(last)
        nodes = [
            *(x + x, x - x, x + one, one + x, x + 2, x * 0.0, x * -0.0, x * NAN, x @ x, x < x),
            *(x[: 3 + last % 2], x[:, :2], x[last % 4], x[::-1], g.take(x, [last % 4])),
            *(g.sum(x), g.sum(x, last), g.sum(x, last, True), g.max(x, last), g.gelu(x)),
            *(g.softmax(x, last), g.softmax(x, 0), g.log_softmax(x, last), g.gelu(x, "tanh")),
            *(g.concat([x, x], last), g.stack([x, x], 1), g.reshape(x, (-1 if last < 0 else 16,))),
        ]
        return [node._graph._nodes.ops[node._number] for node in nodes]

    assert len({*ops(-1), *ops(-1)}) == len(ops(-1))
    assert len({*ops(-1), *ops(1)}) == len(ops(1)) + 2  # x[3] is not x[1], nor their `take`


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x + zeros(2), ValueError, r"add of \(2, 3\) x batch 4 and \(2,\)"),
        (lambda x: x / zeros(3, batch=2), ValueError, "div .* batch sizes"),
        (lambda x: x * "2", TypeError, "mul .* str"),
        (lambda x: np.ones(3) * x, TypeError, "ndarray"),
        (lambda x: g.add(1, 2), TypeError, "takes an Expression"),
        (lambda x: x**x, TypeError, "must be a number"),
        (lambda x: x**INF, ValueError, "finite"),
        (lambda x: bool(x > 0), TypeError, "where"),
        (lambda x: g.clamp(x), ValueError, "bound"),
        (lambda x: g.gelu(x, "erf"), ValueError, "approximate"),
        (lambda x: x @ x, ValueError, r"matmul of \(2, 3\).*3 rows"),
        (lambda x: zeros(2, 1, 2) @ zeros(3, 2, 1), ValueError, "leading"),
        (lambda x: g.sum(x, 2), ValueError, "sum of .* no axis 2"),
        (lambda x: g.mean(x, (1, -1)), ValueError, "mean of .* different axes"),
        (lambda x: g.max(x, ()), ValueError, "one or more"),
        (lambda x: g.softmax(x, -3), ValueError, "no axis -3"),
        (lambda x: g.softmax([1, 2]), TypeError, "expected an Expression"),
        (lambda x: x[2], IndexError, "outside"),
        (lambda x: x[0, 0, 0], IndexError, "outside"),
        (lambda x: x[..., 0, ...], IndexError, "ellipsis"),
        (lambda x: x[1:1], ValueError, "empty"),
        (lambda x: x[[0, 1]], TypeError, "take"),
        (lambda x: g.take(x, [-3]), IndexError, "-3"),
        (lambda x: g.take(x, []), ValueError, "at least one"),
        (lambda x: g.take(x, Ids.of([0, 1, 2, 0])), IndexError, "id 2"),
        (lambda x: g.take(x, Ids.of([0, 1])), ValueError, "batch sizes"),
        (lambda x: g.reshape(x, (-1, 4)), ValueError, "do not fill"),
        (lambda x: g.reshape(x, (-1, -1, 6)), ValueError, "do not fill"),
        (lambda x: g.transpose(x, [0]), ValueError, "every axis"),
        (lambda x: g.concat([]), ValueError, "at least one"),
        (lambda x: g.concat([x, zeros(2, 2)]), ValueError, "only along axis 0"),
        (lambda x: g.stack([x, zeros(3)]), ValueError, "equal"),
    ],
)
def test_a_bad_call_is_refused_where_the_node_is_added(cg, build, error, message):
    with pytest.raises(error, match=message):
        build(zeros(2, 3, batch=4))
