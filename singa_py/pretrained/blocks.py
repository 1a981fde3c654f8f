"""The layers that families are written with. They know of freezing and LoRA, so no family does."""

import math
from collections.abc import Callable
from typing import Literal

from singa_py import graph
from singa_py.graph import Expression, Ids
from singa_py.graph.op import Shape
from singa_py.nn.initial import Constant, Initial, Loaded, Normal, Uniform
from singa_py.nn.layers import BatchNorm
from singa_py.nn.scope import LayerTrace, Scope
from singa_py.pretrained.tuning import Tuning, layer_of

Activation = Literal[
    "gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "quick_gelu", "relu", "silu", "swish"
]
_BATCH_NORM = BatchNorm()


def activate(name: Activation, x: Expression) -> Expression:
    match name:
        case "gelu":
            return graph.gelu(x)
        case "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast":
            return graph.gelu(x, "tanh")
        case "quick_gelu":
            return x * graph.sigmoid(x * 1.702)
        case "relu":
            return graph.relu(x)
        case "silu" | "swish":
            return graph.silu(x)


def _like_pytorch(shape: Shape) -> Uniform:
    return Uniform(1 / math.sqrt(math.prod(shape[1:])))


class Block:
    """A part of a model, named as in transformers' files. `block / name` is a part of it."""

    def __init__(self, scope: Scope, tuning: Tuning, deviation: float | None, path: str = ""):
        """A fresh layer's weights have that `deviation`, or with None those of PyTorch."""
        self.scope, self._tuning, self._deviation, self.path = scope, tuning, deviation, path

    def __truediv__(self, name: str) -> "Block":
        return Block(self.scope, self._tuning, self._deviation, self._full(name))

    def _full(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def _owner(self, name: str) -> tuple[Scope, str]:
        """The scope of a tensor's layer, and the tensor's name within that."""
        full = self._full(name)
        scope = self.scope.child(layer_of(full), frozen=self._tuning.is_frozen(full))
        return scope, full.rpartition(".")[2]

    def layer(self, name: str, kind: str, build: Callable[["Block"], Expression]) -> Expression:
        """Build a part, which gets one row in the model's table of layers."""
        call, nodes = self.scope._call, graph.current_graph()._nodes
        first_node, first_tensor = len(nodes), len(call.declarations)
        result = build(part := self / name)
        if call.may_declare:
            new, own = list(call.declarations)[first_tensor:], range(first_node, len(nodes))
            call.visits.append(LayerTrace(part.path, kind, own, result.dim, new))
        return part.recorded(result)

    def recorded(self, x: Expression) -> Expression:
        """Note `x` as this part's value, for `predict --layer`."""
        return self.scope._call.record(self.path, x)

    def tensor(self, name: str, shape: Shape, initial: Initial | None = None) -> Expression:
        """Without `initial`, the checkpoint must hold it."""
        scope, own = self._owner(name)
        return scope.parameter(own, shape, initial or Loaded())

    def is_trained(self, name: str) -> bool:
        return self.scope.training and not self._tuning.is_frozen(self._full(name))

    def embedding(self, name: str, ids: Ids, rows: int, width: int) -> Expression:
        scope, own = self._owner(f"{name}.weight")
        table = scope.table(own, (rows, width), Loaded())
        return (self / name).recorded(graph.embedding(table, ids))

    def linear(
        self, name: str, x: Expression, units: int, bias: bool = True, input_first: bool = False
    ) -> Expression:
        """With `input_first`, the weight is stored as (inputs, units)."""
        part, shape = self / name, (units, x.dim.shape[-1])
        of_weight, of_bias = None, None
        if part.path in self._tuning.fresh:
            of_weight = _like_pytorch(shape) if self._deviation is None else Normal(self._deviation)
            of_bias = Constant()
        weight = part.tensor("weight", shape[::-1] if input_first else shape, of_weight)
        shift = part.tensor("bias", (units,), of_bias) if bias else None
        y = graph.linear(x, weight.T if input_first else weight, shift)
        if (lora := self._tuning.adapter_for(part.path, is_linear=True)) is None:
            return part.recorded(y)
        down, up = part._adapter(shape, lora.rank)
        # The scale is applied to the few values between the two products.
        inner = graph.linear(part.dropout(x, lora.dropout), down) * lora.scale
        return part.recorded(y + graph.linear(inner, up))

    def convolution(
        self,
        name: str,
        x: Expression,
        channels: int,
        kernel: tuple[int, int],
        stride: int | tuple[int, int],
        padding: int = 0,
        bias: bool = False,
    ) -> Expression:
        part, shape = self / name, (channels, x.dim.shape[0], *kernel)
        filters = part.tensor("weight", shape)
        shift = part.tensor("bias", (channels,)) if bias else None
        y = graph.conv2d(x, filters, shift, stride, padding)
        if (lora := self._tuning.adapter_for(part.path, is_linear=False)) is None:
            return part.recorded(y)
        down, up = part._adapter(shape, lora.rank)
        inner = graph.conv2d(part.dropout(x, lora.dropout), down, None, stride, padding)
        return part.recorded(y + graph.conv2d(inner * lora.scale, up))

    def _adapter(self, shape: Shape, rank: int) -> tuple[Expression, Expression]:
        """A and B for a weight of this shape, with peft's shapes and initial values."""
        down, up = (rank, *shape[1:]), (shape[0], rank, *[1] * (len(shape) - 2))
        return (
            self.tensor("lora_A.weight", down, _like_pytorch(down)),
            self.tensor("lora_B.weight", up, Constant()),
        )

    def layer_norm(self, name: str, x: Expression, eps: float) -> Expression:
        part, shape = self / name, x.dim.shape[-1:]
        affine = part.tensor("weight", shape), part.tensor("bias", shape)
        return part.recorded(graph.layer_norm(x, *affine, eps))

    def rms_norm(self, name: str, x: Expression, eps: float) -> Expression:
        part = self / name
        return part.recorded(graph.rms_norm(x, part.tensor("weight", x.dim.shape[-1:]), eps))

    def batch_norm(self, name: str, x: Expression) -> Expression:
        """If its weight is frozen, it uses the checkpoint's statistics, and leaves them alone."""
        part, channels = self / name, x.dim.shape[:1]
        affine = part.tensor("weight", channels), part.tensor("bias", channels)
        return part.recorded(_BATCH_NORM.normalised(part._owner("weight")[0], x, *affine))

    def dropout(self, x: Expression, p: float) -> Expression:
        return self.scope.child(self.path).dropout(x, p)
