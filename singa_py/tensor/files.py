"""One tensor in a safetensors file, whose metadata gives the format's version and the kind."""

import json
from os import PathLike
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from singa_py.tensor.coordinates import SparseTensor
from singa_py.tensor.strided import Tensor

_KEY = "singa_py_tensor"  # one key, since safetensors writes several in no fixed order
_VERSION = 1


def save(t: Tensor | SparseTensor, path: str | PathLike[str]) -> None:
    """Write the shape, dtype and values of a dense or sparse tensor. Strides are not kept."""
    if isinstance(t, SparseTensor):
        indices = np.array(t.indices, np.int64).reshape(t.ndim, t.n_element)
        shape = np.array(t.shape, np.int64)
        kind, arrays = "sparse", {"indices": indices, "values": t.values, "shape": shape}
    elif t.dtype.kind == "U":
        kind, arrays = "string", {"values": np.frombuffer(t.item().encode(), np.uint8)}
    else:
        values = np.asarray(t)
        kind, arrays = "dense" if values.shape == t.shape else "empty", {"values": values}
    # safetensors ignores strides.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = json.dumps({"version": _VERSION, "kind": kind})
    Path(path).write_bytes(safetensors.numpy.save(arrays, {_KEY: header}))


def load(path: str | PathLike[str]) -> Tensor | SparseTensor:
    """Read what `save` wrote. The file holds only data, so loading runs no code."""
    Path(path).open("rb").close()  # safetensors loses the reason why a file does not open
    try:
        with safe_open(path, framework="np") as file:
            header = json.loads((file.metadata() or {}).get(_KEY, "null"))
            match header:
                case {"version": version, "kind": kind} if version == _VERSION:
                    names = file.keys()
                    return _build(kind, {name: file.get_tensor(name) for name in names})
                case {"version": version} if version != _VERSION:
                    raise ValueError(f"its format is version {version}, and we read {_VERSION}")
            raise ValueError("it was not written by singa_py.tensor.save")
    except (SafetensorError, ValueError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"cannot load a tensor from {path}: {error}") from error


def _build(kind: str, arrays: dict[str, np.ndarray]) -> Tensor | SparseTensor:
    match kind, arrays:
        case "dense", {"values": values}:
            return Tensor(values)
        case "empty", {"values": values}:
            return Tensor(dtype=values.dtype)
        case "string", {"values": values}:
            return Tensor(np.array(values.tobytes().decode()))
        case "sparse", {"indices": indices, "values": values, "shape": shape}:
            return SparseTensor(indices, values, shape.tolist())
    raise ValueError(f"a tensor of kind {kind!r} is not made of {sorted(arrays)}")
