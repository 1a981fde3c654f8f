"""The methods of an expression, against NumPy on one example."""

import numpy as np
import pytest

from singa_py.graph import Dim
from singa_py.graph.computation import separate_graph

X = np.array([[0.5, 2.0, 1.5], [3.0, 0.25, 1.0]], np.float32)
AS_IN_NUMPY = [
    *(
        (name, *axis)
        for name in ("sum", "mean", "max", "min")
        for axis in [(), (0,), (-1,), ((0, 1),)]
    ),
    *[("reshape", 3, 2), ("reshape", (3, -1)), ("reshape", -1), ("flatten",), ("cumsum", 1)],
    *[("transpose",), ("transpose", 1, 0), ("transpose", (1, 0)), ("clip", 1, 2)],
]
SOFTMAX = np.exp(X) / np.exp(X).sum(-1, keepdims=True)
OTHERS = {
    **{name: getattr(np, name)(X) for name in ("exp", "log", "sqrt", "square", "sin", "cos")},
    **{"tanh": np.tanh(X), "sigmoid": 1 / (1 + np.exp(-X)), "abs": X, "relu": X},
    **{"softmax": SOFTMAX, "log_softmax": np.log(SOFTMAX)},
}


def computed(name, *arguments):
    with separate_graph() as graph:
        result = getattr(graph.add_input(Dim(X.shape), X), name)(*arguments)
        return graph.forward(result).reshape(result.dim.shape)


@pytest.mark.parametrize("call", AS_IN_NUMPY, ids=str)
def test_methods_that_arrays_have_too(call):
    expected = np.atleast_1d(getattr(X, call[0])(*call[1:]))
    np.testing.assert_allclose(computed(*call), expected, 1e-6, strict=True)


@pytest.mark.parametrize("name", OTHERS)
def test_methods_that_are_functions_in_numpy(name):
    np.testing.assert_allclose(computed(name), OTHERS[name], 1e-5, 1e-6)


def test_pytorchs_swap_of_two_axes_is_not_taken_for_an_order():
    with pytest.raises(ValueError, match=r"Use x\.T"):
        computed("transpose", 0, 1)
