"""Attention and recurrence on ragged values, against each example alone as an ordinary value."""

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Ids, Parameter
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input, RaggedInput
from singa_py.graph.lengths import Lengths
from singa_py.graph.plan.capture import capture
from singa_py.graph.plan.fusion import optimise
from singa_py.kernels.nn.attention import Dropout
from singa_py.kernels.runtime.threads import set_threads
from tests.kernels.runtime.poison import poisoning
from tests.reference import assert_same_bits, normal

WIDTH, UNITS, LONGEST, GRAIN = 8, 19, 60, 4
BATCHES = [
    [3, 1, 7, 2, 7, 4, 53, 1, 5, 9, 2, 6, 3, 8],
    [1] * 14,
    [2, 9, 4, 4, 1, 6, 3, 8, 2, 5, 7, 1, 3, 17],
]


class Operands:
    """`x` (time, WIDTH) and a vector `v` (UNITS,), whose gradients reach learned gains."""

    def __init__(self, parameters, x, v, first):
        self._parameters, self.dropout = parameters, Dropout(0.3, (1, 2), np.array([5, first]))
        self.x, self.v = x * self.weight(WIDTH), v * self.weight(UNITS)

    def weight(self, *shape, name=""):
        if (shape, name) not in self._parameters:
            self._parameters[shape, name] = Parameter(normal(len(self._parameters), *shape) / 3)
        return g.current_graph().add_parameters(self._parameters[shape, name])

    def recur(self, op, gates, **options):
        sums = gates * UNITS
        weights = self.weight(sums, WIDTH), self.weight(sums, UNITS), self.weight(sums)
        return op(self.x, *weights, self.weight(sums, name="hh"), **options)

    def projected(self, width):
        return g.linear(self.x, self.weight(width, WIDTH))

    def rows(self):
        return g.reshape(self.v[: 2 * WIDTH], (2, WIDTH))


CASES = {
    "lstm": lambda o: o.recur(g.lstm, 4),
    "lstm in reverse, with cells": lambda o: o.recur(
        g.lstm, 4, state=o.v, cell=o.v * o.v, reverse=True, with_cells=True
    ),
    "gru from a learned state": lambda o: o.recur(g.gru, 3, state=o.weight(UNITS, name="state")),
    "gru in reverse": lambda o: o.recur(g.gru, 3, state=o.v, reverse=True)[0],
    "causal attention": lambda o: g.attention(o.projected(16), 2, kv_heads=1, rotary=50),
    "full attention": lambda o: g.attention(o.projected(12), 2, False, dropout=o.dropout),
    "ragged keys": lambda o: g.attention((o.rows(), o.x, o.x[:, ::-1]), 2, False),
    "learned queries": lambda o: g.attention((o.weight(3, WIDTH), o.x, o.x), 2, False),
    "ragged queries": lambda o: g.attention((o.x, o.rows(), o.rows()), 2, False, lengths=[2]),
}


def data(counts):
    return normal(len(counts), sum(counts), WIDTH), normal(1, len(counts), UNITS)


def eager(case, parameters, counts, examples, is_ragged=True):
    """The values of a slice of the examples, and their gradients."""
    (x, v), starts = data(counts), np.cumsum([0, *counts])
    x = x[starts[examples.start] : starts[min(examples.stop, len(counts))]]
    with separate_graph() as cg:
        time = Lengths(counts[examples], LONGEST) if is_ragged else len(x)
        nodes = cg.add_input((time, WIDTH), x), apply(Input(v[examples]))
        y = CASES[case](Operands(parameters, *nodes, examples.start))
        cg.backward(g.sum_batch(g.sum(g.tanh(y))))
        value = cg.get_value(y).ravel()
    gradients = [parameter.gradient.copy() for parameter in parameters.values()]
    for parameter in parameters.values():
        parameter.zero_gradient()
    return value, gradients


@pytest.mark.parametrize("case", CASES)
def test_each_example_has_the_value_and_gradient_that_it_has_alone(case):
    parameters, counts = {}, BATCHES[0]
    value, gradients = eager(case, parameters, counts, slice(0, len(counts)))
    alone = [eager(case, parameters, counts, slice(i, i + 1), False) for i in range(len(counts))]
    values, each = zip(*alone, strict=True)
    assert_same_bits(value, np.concatenate(values))
    for gradient, parts in zip(gradients, zip(*each, strict=True), strict=True):
        np.testing.assert_allclose(gradient, sum(parts), rtol=1e-4, atol=2e-5)
    assert gradients[0].any()


@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("case", [case for case in CASES if case.startswith(("lstm", "gru"))])
def test_a_plan_multiplies_each_row_of_a_small_table_once(case, is_ragged):
    parameters, table = {}, Parameter(normal(3, 9, WIDTH))
    counts = BATCHES[0] if is_ragged else [5] * len(BATCHES[0])
    ids = np.random.default_rng(0).integers(9, size=sum(counts))
    given = Ids.of(ids, Lengths(counts, LONGEST)) if is_ragged else Ids.of(ids.reshape(-1, 5))

    def model():
        x = g.embedding(table, given)
        operands = Operands(parameters, x, apply(Input(data(counts)[1])), 0)
        operands.x = x
        y = CASES[case](operands)
        return [g.sum(g.tanh(y)), y]

    with separate_graph() as cg:
        loss, y = model()
        cg.backward(g.sum_batch(loss))
        expected = cg.get_value(y).ravel()
    with separate_graph() as cg:
        optimise(cg._nodes, {model()[0]._number}, on_gpu=False)
        assert any(getattr(op, "looked_up", None) for op in cg._nodes.ops)
    gradients = {x: np.empty_like(x.value) for x in (table, *parameters.values())}

    def build(program):
        with separate_graph():
            return capture(program, model(), None, gradients)

    program, (_, value) = poisoning(build)
    program.run()
    assert_same_bits(value.ravel(), expected)
    for parameter, gradient in gradients.items():
        assert_same_bits(gradient, parameter.gradient)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_one_plan_gives_the_eager_bits_for_any_lengths(case, threads):
    parameters, lengths = {}, Lengths(BATCHES[1], LONGEST, capacity=120)
    eager(case, parameters, BATCHES[1], slice(0, 2))  # makes the parameters
    x, v = np.empty((120, 1, WIDTH), np.float32), data(BATCHES[0])[1]
    gradients = {parameter: np.empty_like(parameter.value) for parameter in parameters.values()}

    def build(program, gradients=gradients):
        with separate_graph():
            nodes = apply(RaggedInput(x, lengths)), apply(Input(v))
            y = CASES[case](Operands(parameters, *nodes, 0))
            return capture(program, [g.sum(g.tanh(y)), y], GRAIN, gradients)

    set_threads(threads)
    plans = poisoning(build), poisoning(lambda program: build(program, {}))
    for counts in BATCHES:
        x.fill(np.nan)
        x[: sum(counts), 0] = data(counts)[0]
        lengths.refill(np.array(counts))
        grains = [slice(i, i + GRAIN) for i in range(0, len(counts), GRAIN)]
        values, each = zip(*(eager(case, parameters, counts, own) for own in grains), strict=True)
        for program, (_, value) in plans:
            program.run()
            assert_same_bits(value.ravel()[: sum(map(len, values))], np.concatenate(values))
        for gradient, (a, b, c, d) in zip(gradients.values(), zip(*each, strict=True), strict=True):
            assert_same_bits(gradient, (a + b) + (c + d))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, y, w: g.attention((x, y, y), 1), "needs causal=False"),
        (lambda x, y, w: g.attention((x, x, y), 1, False), "a row for each key"),
        (lambda x, y, w: g.attention(x, 1, mask=x[:, 0]), "Ragged keys need no mask"),
        (lambda x, y, w: g.attention(x, 1, lengths=[1, 1]), "they have their own"),
        (lambda x, y, w: g.attention(w, 1, lengths=Ids.of(range(4), x.dim.lengths)), "one length"),
        (lambda x, y, w: g.gru(x, w, w[:, :1], state=y[:, 0]), "only its first operand"),
        (lambda x, y, w: g.gru(x, w, w[:, :1], state=w[0]), "initial state must be a vector of 1"),
    ],
)
def test_a_misfit_is_refused(cg, misuse, message):
    x, y = (cg.add_input((Lengths([1, 3], name=name), 3), np.ones(12)) for name in "ab")
    with pytest.raises(ValueError, match=message):
        misuse(x, y, cg.add_input((3, 3), np.ones(9)))
