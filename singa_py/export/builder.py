"""An ONNX graph under construction."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from singa_py.graph.op import Shape

OPSET = 17  # the oldest opset with LayerNormalization, so that most runtimes accept it
BATCH = "batch"
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the tensors' names and shapes


class NotExportable(ValueError):
    """The model has no ONNX form. The message says why, and what to do."""


class Value(NamedTuple):
    """A tensor with the free batch axis, and the shape of one example."""

    name: str
    shape: Shape


class Initializer(NamedTuple):
    """A tensor that all examples share, which has no batch axis."""

    array: np.ndarray
    label: str = "constant"

    @classmethod
    def whole(cls, number: int) -> "Initializer":
        return cls(np.array(number, np.int64))

    @property
    def shape(self) -> Shape:
        return self.array.shape


Operand = Value | Initializer
Argument = Operand | str | float | Sequence[int]
"""A string names a node's result. A number is stored as float32, and a list as int64."""


class Builder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._stored: dict[tuple[str, Shape, bytes], tuple[str, np.ndarray]] = {}
        self._uses: Counter[str] = Counter()

    def input(self, name: str, dtype: type, shape: Shape, time: str | None = None) -> Value:
        """With `time`, the first axis of `shape` may have any size, and has that name."""
        if any(name == given.name for given in self._inputs):
            raise NotExportable(f"the column {name!r} has the name of another input. Rename it.")
        self._inputs.append(_declared(name, dtype, shape, time))
        return Value(name, shape)

    def output(
        self, name: str, value: Value, dtype: type = np.float32, time: str | None = None
    ) -> None:
        if any(name == given.name for given in self._inputs):
            raise NotExportable(f"the column {name!r} has the name of an output. Rename it.")
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(_declared(name, dtype, value.shape, time))

    def add(self, kind: str, *arguments: Argument, **attributes: Any) -> str:
        """Add a node, and return the name of its first result."""
        names, result = [self._name(x) for x in arguments], self._new_name(kind)
        self._nodes.append(helper.make_node(kind, names, [result], result, **attributes))
        return result

    def reshape(self, x: Value | str, shape: Shape) -> Value:
        if isinstance(x, Value) and x.shape == shape:
            return x
        return Value(self.add("Reshape", x, [-1, *shape]), shape)

    def model(self, metadata: Mapping[str, str]) -> onnx.ModelProto:
        size = sum(array.nbytes for _, array in self._stored.values())
        size += sum(node.ByteSize() for node in self._nodes)
        size += sum(len(text.encode()) for text in metadata.values())
        if size > _MOST_BYTES:
            raise NotExportable(
                f"it takes {size:,} bytes, and an ONNX file holds at most {_MOST_BYTES:,}. "
                "Train a smaller model, or use the run's model.safetensors."
            )
        tensors = [numpy_helper.from_array(array, name) for name, array in self._stored.values()]
        model = helper.make_model_gen_version(
            helper.make_graph(self._nodes, "model", self._inputs, self._outputs, tensors),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="singa-py",
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def _name(self, argument: Argument) -> str:
        match argument:
            case Value(name=name) | str(name):
                return name
            case Initializer(array, label):
                # Keyed by content, so that a tensor that several layers use is stored once.
                key = array.dtype.str, array.shape, hashlib.sha256(np.ravel(array).data).digest()
                if key not in self._stored:
                    self._stored[key] = self._new_name(label), array
                return self._stored[key][0]
        dtype = np.int64 if isinstance(argument, Sequence) else np.float32
        return self._name(Initializer(np.array(argument, dtype)))

    def _new_name(self, label: str) -> str:
        self._uses[label] += 1
        return f"/{label}/{self._uses[label]}"


def _declared(name: str, dtype: type, shape: Shape, time: str | None) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    axes: list[str | int] = [BATCH, time, *shape[1:]] if time else [BATCH, *shape]
    return helper.make_tensor_value_info(name, kind, axes)


def signature(declared: onnx.ValueInfoProto) -> str:
    """Such as "x: float32 (batch, 64)"."""
    tensor = declared.type.tensor_type
    sizes = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{declared.name}: {helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({sizes})"
