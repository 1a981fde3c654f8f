"""A job's settings for a single tensor of a layer."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from singa_py.graph.op import Shape
from singa_py.nn import initial

# Products of these stay well within float32.
_Number = Annotated[float, Meta(ge=-1e9, le=1e9)]
_Scale = Annotated[float, Meta(ge=0)]


class _Init(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    def of(self, shape: Shape) -> initial.Initial:
        raise NotImplementedError


class ConstantInit(_Init, tag="constant", frozen=True):
    """One value everywhere."""

    value: _Number = 0.0
    """The value of every element."""

    def of(self, shape: Shape) -> initial.Initial:
        return initial.Constant(self.value)


class LoadedInit(_Init, tag="loaded", frozen=True):
    """The job is refused unless `model.init_from` gives the values."""

    def of(self, shape: Shape) -> initial.Initial:
        return initial.Loaded()


class _Drawn(_Init, frozen=True, kw_only=True):
    scale: _Number = 1.0
    """Multiplies each draw."""
    fan: Literal["in", "in_out"] | None = None
    """Divides each draw by sqrt(fan_in), or with `"in_out"` by sqrt(fan_in + fan_out). fan_out is
    the size of the first axis, and fan_in that of all the others."""

    def factor(self, shape: Shape) -> float:
        if self.fan is None:
            return self.scale
        if len(shape) < 2:
            raise ValueError(f"an init with `fan` needs a matrix, not the shape {shape}")
        rows = shape[0] if self.fan == "in_out" else 0
        return self.scale / math.sqrt(math.prod(shape[1:]) + rows)


class NormalInit(_Drawn, tag="normal", frozen=True, kw_only=True):
    """Gaussian draws."""

    mean: _Number = 0.0
    """Their mean."""
    std: Annotated[float, Meta(ge=0, le=1e9)] = 1.0
    """Their standard deviation."""

    def of(self, shape: Shape) -> initial.Initial:
        factor = self.factor(shape)
        return initial.Normal(self.std * abs(factor), self.mean * factor)


class UniformInit(_Drawn, tag="uniform", frozen=True, kw_only=True):
    """Uniform draws from a range."""

    low: _Number = -1.0
    """The start of the range."""
    high: _Number = 1.0
    """The end of the range."""

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ValueError("low is above high. Swap them.")

    def of(self, shape: Shape) -> initial.Initial:
        half = self.factor(shape) / 2
        return initial.Uniform((self.high - self.low) * abs(half), (self.high + self.low) * half)


class TensorSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Settings for one tensor. For a shared tensor, give them where it is first used."""

    name: Annotated[str, Meta(min_length=1)] | None = None
    """Its whole name, in `model.safetensors` and in `init_from`. Tensors of one name are one
    tensor, and must have equally many elements."""
    init: ConstantInit | NormalInit | UniformInit | LoadedInit | None = None
    """Its initial values, in place of the layer's default."""
    lr_scale: _Scale = 1.0
    """Multiplies the layer's `lr_scale`."""
    decay_scale: _Scale = 1.0
    """Multiplies the layer's `decay_scale`."""
    gradient_scale: _Scale = 1.0
    """Multiplies its gradient, after clipping and before the weight decay. The gradients of n uses
    add up, so 1/n gives their mean."""

    def __post_init__(self) -> None:
        if self.name == "__metadata__":
            raise ValueError("safetensors keeps the name __metadata__ for itself. Choose another.")
