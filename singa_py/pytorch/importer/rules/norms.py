"""Norms"""

import math
from typing import Any

import numpy as np
import torch

from singa_py.graph.ops.nn.norms import RMS_EPS
from singa_py.pytorch.importer.problems import MixesExamples, Unsupported
from singa_py.pytorch.importer.rules.images import weights_of
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor

Weight = LazyTensor | None


def _over_last_axes(
    op: str, x: LazyTensor, shape: list[int], eps: float, *weights: Weight
) -> LazyTensor:
    rows = x.reshape(*x.shape[: x.ndim - len(shape)], math.prod(shape))
    rows.example_axis(-1, "normalises")
    vectors = weights_of(*(weight and weight.reshape(-1) for weight in weights))
    return rows.like(rows.dense().then(op, *vectors, eps=eps), x.shape)


@rule("layer_norm")
def _layer_norm(
    call: AtenCall, x: LazyTensor, shape: list[int], weight: Weight, bias: Weight, eps: float
) -> LazyTensor:
    return _over_last_axes("layer_norm", x, shape, eps, weight, bias)


@rule("rms_norm")
def _rms_norm(
    call: AtenCall, x: LazyTensor, shape: list[int], weight: Weight, eps: float | None
) -> LazyTensor:
    return _over_last_axes("rms_norm", x, shape, RMS_EPS if eps is None else eps, weight)


@rule("group_norm")
def _group_norm(
    call: AtenCall, x: LazyTensor, groups: int, weight: Weight, bias: Weight, eps: float
) -> LazyTensor:
    if any(map(has_batch, x.shape[1:])):
        raise MixesExamples("normalises along the batch axis")
    # If an example has several images, their channels are laid end to end.
    count, channels = per_example(x.shape[0]), x.shape[1]
    vectors = weights_of(*(y and y.expand(count, channels).reshape(-1) for y in (weight, bias)))
    images = x.dense([count * channels, *x.shape[2:]])
    return x.like(images.then("group_norm", *vectors, groups=groups * count, eps=eps))


@formula("instance_norm")
def _instance_norm(x: torch.Tensor, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    mean, variance, from_input, momentum, eps, _ = options
    if not from_input:
        return torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)
    if mean is not None:
        own = torch.var_mean(x.detach().flatten(2), -1)
        for running, each in zip((variance, mean), own, strict=True):
            running.lerp_(each.mean(0), momentum)
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


@rule("batch_norm")
def _batch_norm(
    call: AtenCall, x: LazyTensor, weight: Weight, bias: Weight, *options: Any
) -> LazyTensor:
    """With a `momentum`. Its statistics are those of a grain."""
    *running, from_batch, momentum, eps = options
    writer, channels = call.writer, x.shape[1]
    x.example_axis(1, "takes channels")
    affine = [
        given or writer.constant(np.full(channels, neutral, np.float32))
        for given, neutral in zip(weights_of(weight, bias), (1, 0), strict=True)
    ]
    by_channel = (x.for_each_example() if from_batch else x).movedim(1, 0)
    statistics = [y for y in weights_of(*running) if y]
    settings: dict[str, Any] = {"eps": eps, "from_batch": from_batch}
    if from_batch and statistics and writer.training:
        if any(y.op != "tensor" for y in statistics):
            raise Unsupported("a batch norm's running statistics must be whole buffers")
        settings["moved"] = [y.settings["name"] for y in statistics]
    result = by_channel.dense().then("batch_norm", *affine, *statistics, **settings)
    if "moved" in settings:
        result.pattern = momentum
        writer.effects.append(result)
    return by_channel.like(result).movedim(0, 1)
