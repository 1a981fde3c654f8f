"""What all layers share. Formulas, initial distributions and tensor names are PyTorch's."""

import math
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from singa_py.graph import Expression, current_graph
from singa_py.graph.ids import Ids
from singa_py.graph.op import Shape
from singa_py.kernels.matmul.sparse_product import SparseBatch
from singa_py.nn.initial import Uniform
from singa_py.nn.scope import LayerTrace, Scope
from singa_py.nn.tensor_settings import TensorSettings

Name = Annotated[str, Meta(min_length=1)]
Size = Annotated[int, Meta(ge=1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]


class Layer(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A layer's settings, which are a job file's keys. `layer(scope, x)` adds its nodes."""

    name: Name | None = None
    """Unique; by default its position. It prefixes the layer's tensors in `model.safetensors`."""
    inputs: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    """Earlier layers, or columns such as `"x"`; by default the layer before. `add` and `concat`
    take several. The last layer feeds the loss."""
    tie: Name | None = None
    """An earlier layer, whose tensors this one uses wherever their names agree. The model file
    holds them under both names."""
    frozen: bool = False
    """Keeps its tensors at their initial values. A shared tensor still gets the gradient of the
    layers that are not frozen."""
    lr_scale: NonNegative = 1.0
    """Multiplies the updater's rate."""
    decay_scale: NonNegative = 1.0
    """Multiplies the weight decay."""
    tensors: dict[str, TensorSettings] | None = None
    """Settings for single tensors, such as `weight` and `bias`."""
    phase: Literal["train", "evaluation"] | None = None
    """The only phase in which the layer acts. In the other it passes on its first input, so it must
    keep that input's shape."""

    _joins: ClassVar[bool] = False
    """Whether it takes several inputs."""
    _reads_time: ClassVar[bool] = False
    """Whether its examples are (time, features)."""

    def __call__(self, scope: Scope, *inputs: Expression | Ids | SparseBatch) -> Expression:
        kind, first_node = str(self.__struct_config__.tag), len(current_graph()._nodes)
        if not inputs or not isinstance(scope, Scope):
            raise TypeError("call a layer as layer(scope, x)")
        if len(inputs) > 1 and not self._joins:
            raise ValueError(f"{kind} cannot take {len(inputs)} inputs")
        if self.name is not None:
            scales = {"lr_scale": self.lr_scale, "decay_scale": self.decay_scale}
            scope = scope.child(self.name, frozen=self.frozen, tie=self.tie, **scales)
        call, declared = scope._call, len(scope._call.declarations)
        call.settings |= {scope._prefix + name: x for name, x in (self.tensors or {}).items()}
        first_asked = len(call.asked)
        result = self._build_in_phase(scope, *inputs)
        if self.name is None and len(call.declarations) > declared:
            raise ValueError(f"{kind} has parameters, so it needs a name")
        if call.may_declare and self.name is not None:
            nodes = range(first_node, len(current_graph()._nodes))
            new = list(call.declarations)[declared:]
            call.visits.append(LayerTrace(scope._prefix[:-1], kind, nodes, result.dim, new))
            own = [name.removeprefix(scope._prefix) for name in call.asked[first_asked:]]
            if unknown := [name for name in self.tensors or () if name not in own]:
                raise ValueError(f"{kind} has no tensor {unknown[0]!r}; its tensors are {own}")
        if call.recorded is not None and self.name is not None:
            call.record(scope._prefix[:-1], result)
        return result

    def _build_in_phase(self, scope: Scope, *inputs: Any) -> Expression:
        if self.phase is None:
            return self._build(scope, *inputs)
        x, acts = inputs[0], (self.phase == "train") == scope.training
        # The model's first call builds the layer in either phase, to declare its tensors.
        result = self._build(scope, *inputs) if acts or scope._call.may_declare else x
        if not isinstance(x, Expression) or result.dim != x.dim:
            raise ValueError("a layer with a `phase` must keep the shape of a dense input")
        return result if acts else x

    def _build(self, scope: Scope, x: Expression) -> Expression:
        raise NotImplementedError


def weight_and_bias(scope: Scope, shape: Shape, bias: bool) -> tuple[Expression, Expression | None]:
    initial = Uniform(1 / math.sqrt(math.prod(shape[1:])))
    weight = scope.parameter("weight", shape, initial)
    return weight, scope.parameter("bias", shape[:1], initial) if bias else None
