"""Makes each call of a case, in float64, and compares the keys that its result names."""

import tempfile
from pathlib import Path

import numpy as np

from singa_py import tensor
from singa_py.tensor import SparseTensor, Tensor

FLOAT64 = {"dtype": "float64"}


def nested(data):
    return Tensor(data, **FLOAT64) if isinstance(data, list) else scalar(data)


def scalar(value):
    return tensor.scalar(value) if isinstance(value, str) else tensor.scalar(value, **FLOAT64)


def make(call, **arguments):
    """The case's argument names are ours, except where a branch below says otherwise."""
    for name in ("tensor", "template", "out"):
        if (given := arguments.get(name)) is not None:
            is_shape = isinstance(given, dict)
            arguments[name] = tensor.zeros(given["shape"], **FLOAT64) if is_shape else nested(given)
    source = arguments.pop("tensor", None)
    match call:
        case "empty":
            return Tensor(**FLOAT64)
        case "scalar":
            return scalar(*arguments.values())
        case "zeros" | "ones":
            return getattr(tensor, call)(*arguments.values(), **FLOAT64)
        case "from_nested":
            return Tensor(arguments["data"], **FLOAT64)
        case "from_tensor":
            return Tensor(source)
        case "view":
            return tensor.from_storage(**arguments, **FLOAT64)
        case "expand" | "expand_as" | "repeat_tensor":
            return getattr(tensor, call)(source, *arguments.values())
        case "to_sparse":
            return tensor.sparse(source)
        case "sparse_empty":
            return tensor.sparse(arguments["shape"], arguments.get("n", 1), **FLOAT64)
        case "to_dense" | "dense":
            out = arguments.pop("out", None)
            entries = tensor.sparse(**arguments, **FLOAT64) if source is None else source
            return tensor.dense(entries, out)
        case "load":
            with tempfile.TemporaryDirectory() as folder:
                tensor.save(source, Path(folder, "saved"))
                return tensor.load(Path(folder, "saved"))
    return getattr(tensor, call)(**arguments, **FLOAT64)


def describe(result):
    common = {
        "shape": list(result.shape),
        "n_element": result.n_element,
        "dtype": result.dtype.name,
    }
    if isinstance(result, SparseTensor):
        indices = [axis.tolist() for axis in result.indices]
        entries = {"indices": indices, "values": result.values}
        return common | entries | {"data": np.asarray(tensor.dense(result))}
    values = np.asarray(result)
    layout = {"strides": list(result.strides), "offset": result.offset}
    return common | layout | {"data": values, "sorted": np.sort(values, axis=None)}


def check_calls(case, play):
    """`play` takes a call's keys and describes its result."""
    inputs = case["inputs"]
    for call, expected in zip(inputs["calls"], case["expected"], strict=True):
        try:
            ours = play(**call)
        except (ValueError, IndexError, KeyError):
            if "error" in expected:
                continue
            raise
        assert "error" not in expected, f"{call} was not refused"
        compare(ours, expected, inputs.get("abs_tol", case.get("abs_tol", 1e-6)))


def compare(ours, expected, abs_tol=1e-6):
    for key, value in expected.items():
        if isinstance(ours[key], np.ndarray) and ours[key].dtype.kind != "U":
            value = np.array(value, np.float64)  # which also reads "nan" and "inf"
            assert ours[key].shape == value.shape or ours[key].size == value.size == 0, key
            np.testing.assert_allclose(ours[key].ravel(), value.ravel(), rtol=1e-5, atol=abs_tol)
        else:
            assert ours[key] == value, key


def check(case):
    check_calls(case, lambda **call: describe(make(**call)))
