"""Convolutions, padding, resizing and batch norm, at the sizes of well-known networks' layers."""

from typing import Any

import torch
from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row, Weight
from singa_py import graph
from singa_py.graph import Expression


def _convolution(name: str, kind: str, x: Each, filters: Weight, **options: Any) -> Row:
    return Row(
        f"{kind}, {name}",
        [x, filters],
        lambda x, w: getattr(graph, kind)(x, w, **options),
        lambda x, w: getattr(functional, kind)(x, w, **options),
    )


def _of_images(name: str, kind: str, x: Each, *arguments: Any, **options: Any) -> Row:
    theirs = functional.interpolate if kind == "upsample" else getattr(functional, kind)
    return Row(
        f"{kind}, {name}",
        [x],
        lambda x: getattr(graph, kind)(x, *arguments, **options),
        lambda x: theirs(x, *arguments, **options),
    )


def _batch_norm(from_batch: bool) -> Row:
    channels = 144
    running = torch.stack([torch.zeros(channels), torch.ones(channels)])

    def ours(x: Expression, weight: Expression, bias: Expression) -> Expression:
        constant = graph.current_graph().add_input((2, channels), running.numpy())
        moments = graph.batch_moments(x) if from_batch else constant
        return graph.relu6(graph.batch_norm(x, weight, bias, moments, from_batch=from_batch))

    def theirs(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        mean, variance = (None, None) if from_batch else running
        out = functional.batch_norm(x, mean, variance, weight, bias, from_batch)
        return functional.relu6(out, inplace=True)

    name = f"batch_norm and relu6, {'batch' if from_batch else 'frozen'} statistics"
    return Row(name, [Each(8, channels, 28, 28), Weight(channels), Weight(channels)], ours, theirs)


_IMAGES, _WIDE, _SIGNALS = Each(8, 64, 28, 28), Each(8, 144, 28, 28), Each(8, 128, 256)
_DEPTHWISE: dict[str, Any] = {"filters": Weight(144, 1, 3, 3), "padding": 1, "groups": 144}

ROWS = [
    _convolution("depthwise 3x3", "conv2d", _WIDE, **_DEPTHWISE),
    _convolution("depthwise 3x3, stride 2", "conv2d", _WIDE, **_DEPTHWISE, stride=2),
    _convolution(
        "depthwise 7x7", "conv2d", Each(8, 192, 14, 14), Weight(192, 1, 7, 7), padding=3, groups=192
    ),
    _convolution("4 groups", "conv2d", _IMAGES, Weight(64, 16, 3, 3), padding=1, groups=4),
    _convolution(
        "32 groups", "conv2d", Each(4, 128, 28, 28), Weight(128, 4, 3, 3), padding=1, groups=32
    ),
    _convolution("dilated", "conv2d", _IMAGES, Weight(64, 64, 3, 3), padding=2, dilation=2),
    _convolution("kernel 5", "conv1d", _SIGNALS, Weight(128, 128, 5), padding=2),
    _convolution("depthwise", "conv1d", _SIGNALS, Weight(128, 1, 15), padding=7, groups=128),
    _convolution(
        "4x4, stride 2",
        "conv_transpose2d",
        Each(8, 64, 14, 14),
        Weight(64, 32, 4, 4),
        stride=2,
        padding=1,
    ),
    _convolution("stride 4", "conv_transpose1d", _SIGNALS, Weight(128, 64, 8), stride=4, padding=2),
    _of_images("constant", "pad", _IMAGES, (1, 1, 1, 1)),
    _of_images("reflect", "pad", _IMAGES, (3, 3, 3, 3), "reflect"),
    _of_images("replicate", "pad", _IMAGES, (3, 3, 3, 3), "replicate"),
    _of_images("nearest", "upsample", _IMAGES, scale_factor=2),
    _of_images("bilinear", "upsample", _IMAGES, scale_factor=2, mode="bilinear"),
    _of_images("to 1x1", "adaptive_avg_pool2d", Each(16, 512, 7, 7), 1),
    _of_images("to 6x6", "adaptive_avg_pool2d", _IMAGES, 6),
    _of_images("to 6x6", "adaptive_max_pool2d", _IMAGES, 6),
    _of_images("kernel 2", "max_pool1d", _SIGNALS, 2),
    _of_images("kernel 2", "avg_pool1d", _SIGNALS, 2),
    _of_images("linear", "upsample", _SIGNALS, scale_factor=2, mode="linear"),
    Row("relu6", [_WIDE], graph.relu6, functional.relu6),
    _batch_norm(from_batch=True),
    _batch_norm(from_batch=False),
]
