"""Plays a case of `random_exponential`: a list of calls, given uniform draws, or moments."""

import numpy as np
import pytest

from singa_py import random
from singa_py.random.distributions import Exponential
from singa_py.tensor import Tensor


def call(arguments):
    arguments = {name: value for name, value in arguments.items() if name != "abs_tol"}
    if spec := arguments.get("out"):
        arguments["out"] = Tensor(np.zeros(spec["shape"], spec.get("dtype", "float32")))
    try:
        result = random.random_exponential(**arguments)
    except ValueError:
        return {"error": True}
    values = np.asarray(result, np.float64)
    moments = {"mean": values.mean(), "std": values.std()} if values.size else {}
    return moments | {
        "error": False,
        "shape": list(result.shape),
        "dtype": result.dtype.name,
        "returns_out": result is arguments.get("out"),
    }


def transform(lam, u):
    """What a stream makes of the words that stand for each u."""
    bits = (np.array(u, np.float64) * 2**53).astype(np.int64).ravel()
    words = np.stack([bits >> 21, bits % 2**21 << 11], axis=1)
    return Exponential(lam, np.float64).values(words).reshape(np.shape(u))


def compare(result, expected, tolerance):
    for key, value in expected.items():
        is_measured = key in ("mean", "std")
        assert result.get(key) == (pytest.approx(value, **tolerance) if is_measured else value), key


def check(case):
    inputs, expected = case["inputs"], case["expected"]
    absolute = inputs.get("abs_tol", case.get("abs_tol"))
    tolerance = {"rel": 1e-5, "abs": 1e-6} if absolute is None else {"abs": absolute}
    random.seed(1)
    if "u" in inputs:
        ours = transform(inputs.get("lam", 1.0), inputs["u"])
        assert ours == pytest.approx(np.array(expected), **tolerance)
    elif "calls" in inputs:
        for arguments, wanted in zip(inputs["calls"], expected, strict=True):
            compare(call(arguments), wanted, tolerance)
    else:
        compare(call(inputs), expected, tolerance)
