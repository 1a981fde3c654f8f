"""Batched graphs against the same graphs taken node by node."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from singa_py import graph as g
from singa_py.graph import Dim, Index, Parameter
from singa_py.graph.batching.schedule import CallSchedule
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.op import Op, Result
from singa_py.graph.ops.nn.noise import dropout
from singa_py.kernels.runtime.threads import set_threads
from singa_py.random import Stream
from tests.reference import assert_same_bits, normal

MOVES = {
    "lookup": lambda m, x, y, n: m.cg.add_lookup(m.table, n % 5),
    "frozen row": lambda m, x, y, n: m.cg.add_const_lookup(m.table, n % 5),
    "constant": lambda m, x, y, n: m.cg.add_input((4,), normal(n, 4)),
    "bag": lambda m, x, y, n: g.sum_batch(m.cg.add_lookup(m.table, [n % 5, 1])),
    "linear": lambda m, x, y, n: g.tanh(g.linear(x, m.w, m.b)),
    "own weight": lambda m, x, y, n: g.linear(x, g.stack([g.tanh(y)] * 4)),
    "matmul": lambda m, x, y, n: g.matmul(m.w, x),
    "gate": lambda m, x, y, n: g.sigmoid(x) * y,
    "square": lambda m, x, y, n: g.tanh(x * x),
    "shift": lambda m, x, y, n: m.b - x,
    "derived": lambda m, x, y, n: x + g.tanh(m.b),
    "splice": lambda m, x, y, n: g.concat([x[2:], y[:2]]),
    "reverse": lambda m, x, y, n: x[::-1],
    "embedding": lambda m, x, y, n: g.sum(g.embedding(m.table, [[n % 5, 2]])) * x,
    "loss": lambda m, x, y, n: g.cross_entropy(x, n % 4, label_smoothing=n % 2 / 4) * y,
    "hit": lambda m, x, y, n: g.is_correct(x, n % 4) + y,
    "norm": lambda m, x, y, n: g.softmax(x) * 2.0 / (1.0 + g.exp(g.tanh(m.b))),
    "pair": lambda m, x, y, n: g.sum_batch(g.as_batch([x, y, x])),
}
GRAPHS = st.lists(
    st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 99), st.integers(0, 99)), max_size=8
)


class Model:
    """Three examples that make the same moves on different operands. Some nodes go unused."""

    def __init__(self, moves, batched=True, evaluate_every=None):
        self.table = Parameter(normal(1, 5, 4))
        weight, bias = Parameter(normal(2, 4, 4) / 2), Parameter(normal(3, 4))
        with separate_graph() as self.cg:
            if not batched:
                apply(Input(np.zeros((1, 1), np.float32)))
            self.w, self.b = map(self.cg.add_parameters, (weight, bias))
            nodes, ends = [], []
            for example in range(3):
                nodes.append(self.cg.add_lookup(self.table, example))
                for move, i, j in moves:
                    x, y = nodes[-1 - i % 2 % len(nodes)], nodes[j % len(nodes)]
                    nodes.append(MOVES[move](self, x, y, i + example))
                    if evaluate_every and len(nodes) % evaluate_every == 0:
                        self.cg.get_value(nodes[-1])
                ends.append(g.sum(nodes[-1]))
            loss = g.sum_batch(g.as_batch(ends))
            if evaluate_every:
                self.cg.get_value(g.sum(g.tanh(g.linear(nodes[0], self.w, self.b))))
            self.cg.backward(loss)
            self.values = [self.cg.get_value(node) for node in nodes]
        self.gradients = [p.gradient for p in (self.table, weight, bias)]


@settings(max_examples=150)
@given(GRAPHS)
def test_values_keep_their_bits_and_gradients_agree(moves):
    ours, single = Model(moves), Model(moves, batched=False)
    assert_same_bits(np.array(ours.values), np.array(single.values))
    for batched, expected in zip(ours.gradients, single.gradients, strict=True):
        np.testing.assert_allclose(batched, expected, atol=1e-5 * max(1, abs(expected).max()))


@settings(max_examples=100)
@given(GRAPHS, st.integers(1, 30), st.integers(1, 3))
def test_gradients_do_not_depend_on_earlier_evaluations_or_threads(moves, every, threads):
    expected = Model(moves).gradients
    set_threads(threads)
    for ours, whole in zip(Model(moves, evaluate_every=every).gradients, expected, strict=True):
        assert_same_bits(ours, whole)


def calls(cg):
    return Counter(call.op.name for call in CallSchedule(cg._nodes).calls)


def test_trees_take_one_call_for_each_height(cg):
    table, w = Parameter(normal(0, 9, 4)), cg.add_parameters(Parameter(normal(1, 4, 8)))

    def encode(tree):
        if isinstance(tree, int):
            return cg.add_lookup(table, tree) + cg.add_input((4,), normal(tree, 4))
        return g.tanh(g.linear(g.concat([encode(child) for child in tree]), w))

    for tree in [((0, 1), (2, 3)), (4, (5, (6, 7))), (8, 0), (1, 2), 1]:
        g.cross_entropy(encode(tree), len(str(tree)) % 4)
    assert calls(cg) == {
        **dict.fromkeys(["parameters", "lookup", "input", "add"], 1),
        **dict.fromkeys(["concat", "linear", "tanh"], 3),
        "cross_entropy": 1,
    }


def test_a_weights_gradient_is_one_chain_over_all_depths(cg):
    weight = Parameter([[1]])
    w = cg.add_parameters(weight)
    inputs = [cg.add_input(1), g.relu(cg.add_input(4097)), g.relu(g.relu(cg.add_input(4097)))]
    factors = map(cg.add_input, (0, 4097, -4097))
    terms = [g.linear(x, w) * factor for x, factor in zip(inputs, factors, strict=True)]
    cg.backward(g.sum_batch(g.as_batch(terms)))
    assert weight.gradient == 1  # fma(4097, 4097, -(4097 ** 2 rounded)); two products would give 0


def test_a_node_that_the_loss_does_not_use_adds_nothing(cg):
    table, weight = Parameter([[np.nan], [2]]), Parameter([[3]])
    w = cg.add_parameters(weight)
    _, used = (g.linear(cg.add_lookup(table, row), w) for row in (0, 1))
    cg.backward(used)
    assert (weight.gradient.tolist(), table.gradient.tolist()) == ([[2]], [[0], [3]])


def test_gradients_go_to_the_rows_that_made_the_values(cg):
    table, indices = Parameter([[1], [2], [3]]), [Index(0), Index(1)]
    rows = []
    for index in indices:
        rows.append(cg.add_lookup(table, index))
        cg.get_value(rows[-1])
        index.value = 99
    table.value = [[0], [0], [0]]
    cg.backward(rows[0] * rows[1])
    assert table.gradient.tolist() == [[2], [1], [0]]


def test_reverted_nodes_leave_their_batch(cg):
    table = Parameter([[1], [2], [3]])
    kept = g.square(cg.add_lookup(table, 0))
    cg.checkpoint()
    cg.forward(g.square(cg.add_lookup(table, 1)))
    cg.revert()
    loss = kept + g.square(cg.add_lookup(table, 2))
    cg.backward(loss)
    assert (cg.get_value(loss), table.gradient.tolist()) == (10, [[2], [0], [6]])


def test_a_chain_may_be_deeper_than_pythons_stack(cg):
    table = Parameter([[1]])
    early = cg.add_lookup(table, 0)
    total = g.relu(early)
    for _ in range(3000):
        total = total + early
    cg.backward(total)
    assert table.gradient == 3001


def test_draws_sums_over_examples_and_data_are_left_alone(cg):
    xs, counter = [cg.add_input((64,), np.ones(64)) for _ in range(2)], np.array([0, 0])
    first, second = (g.sum_batch(dropout(x, 0.5, Stream(1), counter)) for x in xs)
    assert_same_bits(cg.forward(second), cg.forward(first))
    assert (calls(cg)["dropout_mask"], calls(cg)["mul"], calls(cg)["sum_batch"]) == (2, 1, 2)
    apply(Input(np.ones((1, 64), np.float32)))
    assert calls(cg)["mul"] == 2


def test_an_op_without_a_hash_runs_alone(cg):
    @dataclass
    class Same(Op):
        name = "same"

        def dim(self, inputs):
            return inputs[0]

        def forward(self, program, inputs):
            return Result(inputs[0])

    assert cg.forward(apply(Same(), cg.add_input(1)) + apply(Same(), cg.add_input(2))) == 3
    assert calls(cg)["same"] == 2


def test_as_batch_keeps_the_order_and_refuses_misfits(cg):
    a, b = cg.add_input((2,), [1, 2]), cg.add_input((2,), [3, 4])
    assert cg.forward(g.as_batch([a, b, a])).tolist() == [[1, 2], [3, 4], [1, 2]]
    for misfits in ([], [a, cg.add_input(1)], [cg.add_input(Dim((1,), 2), [1, 2])]):
        with pytest.raises(ValueError, match="as_batch"):
            g.as_batch(misfits)


def test_a_failed_evaluation_leaves_earlier_values_and_can_be_repeated(cg):
    table, index = Parameter([[1], [2]]), Index(2)
    first = g.square(cg.add_lookup(table, 1))
    cg.get_value(first)
    total = first + g.square(cg.add_lookup(table, index)) + g.square(cg.add_lookup(table, 0))
    table.value = [[3], [5]]
    with pytest.raises(IndexError, match="row 2"):
        cg.get_value(total)
    index.value = 1
    assert cg.get_value(total) == 4 + 25 + 9


def test_each_label_of_a_batch_is_checked(cg):
    g.cross_entropy(cg.add_input((2,), [1, 2]), 1)
    with pytest.raises(IndexError, match="cross_entropy got the id 2"):
        g.cross_entropy(cg.add_input((2,), [1, 2]), 2)
