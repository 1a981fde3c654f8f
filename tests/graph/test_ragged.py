"""A ragged value must act as its examples do alone, each as an ordinary value of its length."""

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Ids, Lengths, Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.ops.nn.kept_tokens import labelled_tokens
from singa_py.graph.ops.nn.noise import dropout
from singa_py.graph.plan.capture import capture
from singa_py.kernels.runtime import Program
from singa_py.random import Stream
from tests.reference import assert_same_bits, normal

WIDTH, CLASSES = 6, 5
COUNTS = [3, 1, 7, 2, 4]
CAPACITY, UNWRITTEN = 29, -12345.0  # no other size in a case is a multiple of this capacity


class Operands:
    """Nodes for a case: `x` (time, WIDTH), its `labels`, and a vector `v` for each example."""

    def __init__(self, parameters, tokens, labels, examples, counter):
        self._parameters, self.labels, self.counter = parameters, labels, counter
        self.x = g.embedding(self.table("tokens", CAPACITY - 1, WIDTH), tokens)
        self.v = g.embedding(self.table("examples", 20, WIDTH), examples)

    def table(self, name, *shape):
        if name not in self._parameters:
            self._parameters[name] = Parameter(normal(len(self._parameters), *shape))
        return self._parameters[name]

    def weight(self, *shape):
        return g.current_graph().add_parameters(self.table(shape, *shape))

    def repeated(self):
        if self.x.dim.lengths:
            return g.repeat_over_time(self.v, self.x)
        return g.stack([self.v] * self.x.dim.shape[0])

    def positions(self):
        return g.positions(self.x)

    def heads(self):
        return g.reshape(self.x, (self.x.dim.shape[0], 2, -1))


CASES = {
    "linear": lambda o: g.relu(g.linear(o.x, o.weight(9, WIDTH), o.weight(9))),
    "matmul": lambda o: o.x @ o.weight(WIDTH, 4),
    "matmul by a transposed weight": lambda o: o.x @ g.transpose(o.weight(4, WIDTH)),
    "matmul by a vector": lambda o: o.heads() @ o.weight(3),
    "shared operands": lambda o: g.gelu(o.x * o.weight(WIDTH) + o.weight(1)) - o.weight(1, WIDTH),
    "a vector for each example": lambda o: g.tanh(o.x * o.v) + o.v[None, :1],
    "where": lambda o: g.where(o.x > 0, o.v, o.x * o.x),
    "layer_norm": lambda o: g.layer_norm(o.heads(), o.weight(3), o.weight(3) * 2),
    "rms_norm": lambda o: g.silu(g.rms_norm(o.x, o.weight(WIDTH))),
    "cumsum": lambda o: g.cumsum(g.elu(o.heads()), 1),
    "huber_loss": lambda o: g.huber_loss(o.x, o.repeated()),
    "soft labels": lambda o: g.cross_entropy(o.x, g.softmax(o.repeated()), range(WIDTH), 0.1),
    "softmax": lambda o: g.softmax(o.heads(), 1),
    "softmax over time": lambda o: g.softmax(o.x, 0),
    "log_softmax over time": lambda o: g.log_softmax(o.x[:, 0], 0),
    "cross_entropy": lambda o: g.cross_entropy(o.x[:, :CLASSES], o.labels, label_smoothing=0.1),
    "is_correct": lambda o: o.x[:, 0] * g.is_correct(o.x[..., 1:], o.labels),
    "binary_cross_entropy": lambda o: g.binary_cross_entropy(o.x, o.x > 0.3),
    "dropout": lambda o: dropout(o.x[:, 1:], 0.4, Stream(3), o.counter),
    "positions": lambda o: o.x + g.embedding(o.table("positions", 9, WIDTH), o.positions()),
    "concat": lambda o: g.concat([o.x, o.repeated(), o.x[:, ::-2]], -1),
    "stack and transpose": lambda o: g.transpose(g.stack([o.x, o.x * o.x], 1), (0, 2, 1)),
    "take": lambda o: g.take(o.x, [5, 0, 5], axis=1),
    "first": lambda o: o.x[0],
    "last": lambda o: o.heads()[-1, :, 1:],
    "last number": lambda o: o.x[:, 2][..., -1],
    **{
        f"{name} {axes} {keepdims}": (
            lambda o, n=name, a=axes, k=keepdims: getattr(g, n)(o.heads(), a, k)
        )
        for name in ("sum", "mean", "max")
        for axes, keepdims in [(0, False), ((0, 2), True), (None, False), (-1, False)]
    },
}


def evaluate(case, parameters, examples, is_ragged=True):
    """The values of these examples of COUNTS. Their gradients are added to the parameters'."""
    starts = np.cumsum([0, *COUNTS])
    tokens = np.arange(starts[examples.start], starts[examples.stop])
    lengths = Lengths(COUNTS[examples.start : examples.stop]) if is_ragged else None
    ids = [Ids.of(x if is_ragged else x[None], lengths) for x in (tokens, tokens % CLASSES)]
    with separate_graph() as cg:
        y = CASES[case](Operands(parameters, *ids, examples, np.array([4, examples.start])))
        cg.backward(g.sum_batch(g.sum(g.tanh(y))))
        return cg.get_value(y).ravel()


def gradients(parameters):
    found = [parameter.gradient.copy() for parameter in parameters.values()]
    for parameter in parameters.values():
        parameter.zero_gradient()
    return found


@pytest.mark.parametrize("case", CASES)
def test_an_op_on_ragged_values(case):
    parameters, singles = {}, [range(i, i + 1) for i in range(len(COUNTS))]
    together = evaluate(case, parameters, range(len(COUNTS)))
    ours = gradients(parameters)
    dense = np.concatenate([evaluate(case, parameters, x, is_ragged=False) for x in singles])
    np.testing.assert_allclose(together, dense, rtol=1e-5, atol=1e-6)
    for gradient, expected in zip(ours, gradients(parameters), strict=True):
        np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5)
    assert ours[0].any()
    assert_same_bits(together, np.concatenate([evaluate(case, parameters, x) for x in singles]))


@pytest.mark.parametrize("case", CASES)
def test_one_plan_serves_any_lengths_and_leaves_spare_rows_alone(case):
    """The plan takes COUNTS as two grains, after it was built on and run with other lengths."""
    parameters, grains = {}, [range(3), range(3, 5)]
    values, by_grain = [], []
    for grain in grains:
        values.append(evaluate(case, parameters, grain))
        by_grain.append(gradients(parameters))
    buffers = []

    def take_floats(count):
        buffers.append(np.empty(count, np.float32))
        return buffers[-1]

    lengths, rows = Lengths([6, 6, 1, 7, 7], 7, capacity=CAPACITY), np.arange(CAPACITY)[:, None]
    ids = [Ids(x, (0, x.max()), lengths=lengths) for x in (rows % (CAPACITY - 1), rows % CLASSES)]
    program, outs = Program(take_floats), {x: np.empty_like(x.value) for x in parameters.values()}
    with separate_graph():
        y = CASES[case](Operands(parameters, *ids, range(len(COUNTS)), np.array([4, 0])))
        _, value = capture(program, [g.sum(g.tanh(y)), y], 3, outs)
        is_ragged = y.dim.lengths is not None
    program.run()
    for buffer in buffers:
        buffer.fill(UNWRITTEN)
    lengths.refill(np.array(COUNTS))
    program.run()
    assert_same_bits(value[: sum(COUNTS) if is_ragged else None].ravel(), np.concatenate(values))
    for out, left, right in zip(outs.values(), *by_grain, strict=True):
        np.testing.assert_array_equal(out, left + right)
    of_tokens = [x.reshape(CAPACITY, -1) for x in buffers if x.size % CAPACITY == 0]
    assert of_tokens and all((x[sum(COUNTS) :] == UNWRITTEN).all() for x in of_tokens)


@pytest.mark.parametrize("is_planned", [False, True])
def test_scoring_only_labelled_tokens_gives_the_loss_of_scoring_all(is_planned):
    """Example 1 has no label. A plan is built on other lengths and labels than it runs on."""
    tokens = sum(COUNTS)
    wanted = np.where(np.arange(tokens) % 3, np.arange(tokens) % CLASSES, -100)
    table, weight = Parameter(normal(0, CAPACITY, WIDTH)), Parameter(normal(1, CLASSES, WIDTH))

    def run(picks):
        lengths, labels = Lengths(COUNTS), wanted[:, None]
        if is_planned:
            lengths = Lengths([6, 6, 1, 7, 7], 7, capacity=CAPACITY)
            labels = np.zeros((CAPACITY, 1), np.int64)
        ids = Ids(labels, (-100, 0, CLASSES - 1), lengths=lengths)
        program, outs = Program(), {x: np.empty_like(x.value) for x in (table, weight)}
        with separate_graph() as cg:
            x = g.embedding(table, Ids.of(range(lengths.capacity), lengths))
            x, ids = labelled_tokens(x, ids) if picks else (x, ids)
            loss = g.sum(g.cross_entropy(g.linear(x, cg.add_parameters(weight)), ids))
            (value,) = capture(program, [loss], 3, outs)
        if is_planned:
            lengths.refill(np.array(COUNTS))
            labels[:tokens, 0] = wanted
        program.run()
        return ids.lengths.counts.tolist(), [value, *outs.values()]

    (counts, ours), (_, expected) = run(picks=True), run(picks=False)
    assert counts == [2, 1, 5, 1, 3]
    for found, of_all in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(found, of_all)


def test_an_input_gives_its_tokens_back():
    values = normal(0, 4, 3)
    with separate_graph() as cg:
        x = cg.add_input((Lengths([1, 3]), 3), values)
        assert str(x.dim) == "(time, 3) x batch 2"
        assert_same_bits(cg.get_value(x), values)
        assert_same_bits(cg.get_value(x[-1]), values[[0, 3]])


def test_the_largest_over_time_is_the_first_of_equals_or_a_nan():
    table = Parameter([[1, 0], [2, np.nan], [2, 5], [7, 7]])
    with separate_graph() as cg:
        largest = g.max(g.embedding(table, Ids.of(range(4), Lengths([3, 1]))), 0)
        cg.backward(g.sum_batch(g.sum(largest)))
        np.testing.assert_array_equal(cg.get_value(largest), [[2, np.nan], [7, 7]])
    np.testing.assert_array_equal(table.gradient, [[0, 0], [1, 1], [0, 0], [1, 1]])


MIXES = "must stay the first"
REFUSED = [
    (lambda x, y: g.sum_batch(x), "sum_batch of .* cannot take a ragged value"),
    (lambda x, y: g.batch_moments(x), "batch_moments of .* cannot take a ragged value"),
    (lambda x, y: g.as_batch([x, x]), "as_batch of .* cannot take a ragged value"),
    (lambda x, y: g.transpose(x), f"transpose of .*{MIXES}"),
    (lambda x, y: g.concat([x, x]), f"concat of .*{MIXES}"),
    (lambda x, y: g.stack([x, x]), f"stack of .*{MIXES}"),
    (lambda x, y: g.reshape(x, [-1]), f"reshape of .*{MIXES}"),
    (lambda x, y: g.layer_norm(x[:, 0]), f"layer_norm of .*{MIXES}"),
    (lambda x, y: g.cumsum(x, 0), f"cumsum of .*{MIXES}"),
    (lambda x, y: g.instance_norm(x), "group_norm of .* cannot take a ragged value"),
    (lambda x, y: g.group_norm(x, 1), "group_norm of .* cannot take a ragged value"),
    (lambda x, y: x[:, 0] + x[:, :1], f"add of .*{MIXES}"),
    (lambda x, y: x[:, 0] * x, f"mul of .*{MIXES}"),
    (lambda x, y: x + y, r"add of \(time, 4\) x batch 2 and \(other, 4\)"),
    (lambda x, y: x @ g.stack([y[0]] * 4), "matmul of .* for all examples"),
    (lambda x, y: g.cross_entropy(x, [[0, 1], [1, 0]]), "cross_entropy of .* a label for each row"),
    (lambda x, y: x[1], "index of .* takes only"),
    (lambda x, y: x[::-1], "index of .* takes only"),
    (lambda x, y: x[None], "index of .* takes only"),
    (lambda x, y: g.take(x, [0]), "take of .* after time"),
    (lambda x, y: g.take(y[0], g.positions(x)), "take of .* ragged ids"),
    (lambda x, y: g.embedding(Parameter(np.ones((2, 3))), g.positions(x)), "id 2, outside 0 to 1"),
    (lambda x, y: labelled_tokens(x, g.positions(y)), "one label for each token"),
    (lambda x, y: g.repeat_over_time(x, y), "only the second may be ragged"),
    (lambda x, y: g.sum(x, 0) / x.dim.size, "time differs from example to example"),
    (lambda x, y: Lengths([2, 0]), "whole numbers from 1"),
    (lambda x, y: Ids.of([1, 2], x.dim.lengths), "need 4 ids, not 2"),
]


@pytest.mark.parametrize(("misuse", "message"), REFUSED)
def test_what_ragged_values_cannot_do_is_refused_by_name(misuse, message):
    with separate_graph() as cg:
        x = cg.add_input((Lengths([1, 3]), 4), np.ones(16))
        y = cg.add_input((Lengths([1, 3], name="other"), 4), np.ones(16))
        with pytest.raises((ValueError, IndexError), match=message):
            misuse(x, y)
