"""A graph gives the same bits from a frozen weight of 16 bits as from its float32."""

import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Ids, Parameter
from singa_py.graph.computation import separate_graph
from singa_py.graph.lengths import Lengths
from tests.reference import assert_same_bits, normal

WEIGHT = normal(0, 9, 6).astype(np.float16)
IDS = np.array([8, 0, 3, 3, 1])


def ragged(table, w, trained):
    ids = Ids.of(IDS, Lengths([2, 3]))
    scores = g.linear(g.embedding(table, ids) * trained, w)
    return g.sum_batch(g.sum(g.tanh(scores)))


def batched_with_other_operands(table, w, trained):
    other = g.reshape(g.concat([trained] * 9), WEIGHT.shape)
    return g.sum(g.tanh(w) * other + g.tanh(other))


def evaluated_itself(table, w, trained):
    assert_same_bits(g.current_graph().get_value(w), WEIGHT.astype(np.float32))
    return g.sum(w * trained)


@pytest.mark.parametrize("model", [ragged, batched_with_other_operands, evaluated_itself])
def test_value_and_gradient(model):
    outcomes = []
    for dtype in np.float16, np.float32:
        stored = WEIGHT.astype(dtype)
        stored.flags.writeable = False
        frozen, trained = Parameter._over(stored, const=True), Parameter(normal(1, 6))
        with separate_graph() as graph:
            loss = model(frozen, graph.add_parameters(frozen), graph.add_parameters(trained))
            value = graph.forward(loss)
            graph.backward(loss)
        outcomes.append(np.append(value, trained.gradient))
    assert_same_bits(*outcomes)
