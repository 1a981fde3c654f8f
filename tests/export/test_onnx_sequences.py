"""Attention and recurrence between ragged values and ordinary ones, in ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

from singa_py import graph as g
from singa_py.export.builder import Builder, NotExportable
from singa_py.export.model import translate
from singa_py.export.time_axis import ANY_TIME, Time
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input, RaggedInput
from singa_py.graph.lengths import Lengths
from tests.export.test_onnx_rules import shared
from tests.reference import normal

COUNTS = np.array([2, 5, 1])

# x is ragged, with 4 features, and y has examples of (3, 4).
CASES = {
    "ragged keys": lambda x, y: g.attention((y, x, x), 2, False, rotary=20),
    "learned queries": lambda x, y: g.attention((shared(2, 4), x, x), 2, False),
    "ragged queries": lambda x, y: g.attention((x, y, y), 2, False, lengths=[2], rotary=20),
    "lstm from a state": lambda x, y: g.lstm(
        x, shared(16, 4), shared(16, 4), state=y[0], cell=shared(4), reverse=True
    ),
}


def exported(function):
    """What ONNX Runtime and our graph make of the same inputs."""
    b, padded, y = Builder(), normal(0, 3, 7, 4), normal(1, 3, 3, 4)
    x = padded[np.arange(7) < COUNTS[:, None]][:, None]
    given = b.input("x", np.float32, (ANY_TIME, 4), "time")
    time = Time(b, "time", given, b.input("lengths", np.int64, ()))
    values = {id(x): time.tokens(given), id(y): b.input("y", np.float32, (3, 4))}
    with separate_graph() as graph:
        result = function(apply(RaggedInput(x, Lengths(COUNTS))), apply(Input(y)))
        b.output("result", *translate(b, [result], lambda a: values[id(a)], {}, lambda _: time))
        expected = graph.get_value(result)
    session = onnxruntime.InferenceSession(b.model({}).SerializeToString())
    (found,) = session.run(None, {"x": padded, "lengths": COUNTS, "y": y})
    return found.reshape(expected.shape), expected


@pytest.mark.parametrize("case", CASES)
def test_an_op_means_the_same_in_onnx(case):
    np.testing.assert_allclose(*exported(CASES[case]), rtol=1e-5, atol=1e-5)


def test_the_cells_of_a_ragged_lstm_are_refused():
    with pytest.raises(NotExportable, match="its lstm gives the cells of a ragged value"):
        exported(lambda x, y: g.lstm(x, shared(8, 4), shared(8, 2), with_cells=True))
