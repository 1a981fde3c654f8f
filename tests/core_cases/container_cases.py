"""Fills a container from `data`, or loads it from `hex` and `rank`, and describes it."""

import io

import numpy as np
import pytest

from singa_py.tensor import TensorContainer
from tests.core_cases.tensor_cases import compare, describe


def build(inputs):
    assert inputs.get("dtype", "float32") == "float32"
    container = TensorContainer(pad=inputs.get("pad", True), rank=inputs.get("rank"))
    if "hex" in inputs:
        container.load_binary(io.BytesIO(bytes.fromhex(inputs["hex"])))
    elif "data" in inputs:
        container.resize(np.shape(inputs["data"]))
        container[...] = inputs["data"]
    else:
        container.resize(inputs["shape"], inputs.get("init"))
    return container


def check(case):
    expected = dict(case["expected"])
    if "error" in expected:
        with pytest.raises((ValueError, IndexError)):
            build(case["inputs"])
        return
    container, stream = build(case["inputs"]), io.BytesIO()
    container.save_binary(stream)
    if "hex" in expected:
        expected["hex"] = bytes.fromhex(expected["hex"])
    compare(describe(container) | {"hex": stream.getvalue(), "pitch": container.pitch}, expected)
    loaded = TensorContainer(rank=container.ndim)
    loaded.load_binary(io.BytesIO(stream.getvalue()))
    np.testing.assert_array_equal(loaded, container)
