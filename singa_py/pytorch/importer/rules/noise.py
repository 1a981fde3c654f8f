"""Dropout and noise

All of it comes from our streams. Evaluation draws nothing: a draw there is its distribution's mean.
"""

from typing import Any

import numpy as np
import torch

from singa_py.graph.op import Shape
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.layout import example_shape, has_batch
from singa_py.pytorch.importer.values.tensors import LazyTensor, Operand, constant
from singa_py.pytorch.importer.values.writer import Draw, Emitted, Writer


def dropped(x: LazyTensor, p: float) -> LazyTensor:
    if not p or not x.writer.training:
        return x
    if p == 1:
        return x * 0  # PyTorch draws nothing for this
    draw = x.writer.draw(Draw("uniform", x.shape, x.lead))
    return x.like(x.for_each_example().dense().then("dropout", p=p, draw=draw))


@rule("dropout")
def _dropout(call: AtenCall, x: LazyTensor, p: float, training: bool) -> LazyTensor:
    return dropped(x, p) if training else x


def _drawn(writer: Writer, kind: str, shape: Shape, lead: int = 1) -> LazyTensor:
    if not writer.training:
        return constant(writer, 0.5 if kind == "uniform" else 0.0).expand(*shape)
    like: Emitted = writer.constant(np.zeros(example_shape(shape), np.float32))
    like = writer.for_each_example(like) if any(map(has_batch, shape)) else like
    source = like.then("noise", normal=kind == "normal", draw=writer.draw(Draw(kind, shape, lead)))
    source.pattern = kind
    return LazyTensor.over(source, shape, lead)


@rule("rand")
def _rand(call: AtenCall, _: Any) -> LazyTensor:
    return _drawn(call.writer, "uniform", call.shape)


@rule("randn")
def _randn(call: AtenCall, _: Any) -> LazyTensor:
    return _drawn(call.writer, "normal", call.shape)


@rule("rand_like")
def _rand_like(call: AtenCall, x: LazyTensor) -> LazyTensor:
    return _drawn(call.writer, "uniform", call.shape, x.lead)


@rule("randn_like")
def _randn_like(call: AtenCall, x: LazyTensor) -> LazyTensor:
    return _drawn(call.writer, "normal", call.shape, x.lead)


@rule("bernoulli")
def _bernoulli(call: AtenCall, x: LazyTensor, p: Operand | None = None) -> LazyTensor:
    p = x.detach() if p is None else p
    if not call.writer.training:
        return (p if isinstance(p, LazyTensor) else constant(call.writer, p)).expand(*call.shape)
    return _drawn(call.writer, "uniform", call.shape, x.lead) < p


# The self-check runs these in PyTorch too, so that both sides make the same draws.


@formula("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal(mean: Any = 0.0, std: Any = 1.0, **_: Any) -> torch.Tensor:
    return (mean + std * torch.randn_like(mean + std)).detach()  # type: ignore[no-any-return]


@formula("normal.float_float")
def _new_normal(mean: float, std: float, size: list[int], **_: Any) -> torch.Tensor:
    return mean + std * torch.randn(size)


@formula("normal_functional")
def _normal_like(x: torch.Tensor, mean: float = 0, std: float = 1, **_: Any) -> torch.Tensor:
    return mean + std * torch.randn_like(x)


@formula("uniform")
def _uniform(x: torch.Tensor, low: float = 0, high: float = 1, **_: Any) -> torch.Tensor:
    return low + (high - low) * torch.rand_like(x)


@formula("exponential")
def _exponential(x: torch.Tensor, rate: float = 1, **_: Any) -> torch.Tensor:
    return -torch.log(torch.rand_like(x) + 2.0**-25).clamp(max=-(2.0**-25)) / rate


@formula("randint.default randint.low")
def _randint(*bounds_and_size: Any, dtype: torch.dtype = torch.int64, **_: Any) -> torch.Tensor:
    low, high, size = (0, *bounds_and_size)[-3:]
    return (torch.rand(size) * (high - low)).floor().clamp(max=high - low - 1).add(low).to(dtype)


@formula("rrelu_with_noise")
def _rrelu(
    x: torch.Tensor,
    slopes: torch.Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    *_: Any,
) -> torch.Tensor:
    drawn = _uniform(x, low, high) if training else (low + high) / 2
    return x * slopes.copy_(torch.where(x > 0, 1.0, drawn))
