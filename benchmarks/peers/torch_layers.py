"""A job's list of layers in PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Lstm(nn.Module):
    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(features, units, batch_first=True)

    def forward(self, x: Tensor) -> Any:
        return self.lstm(x)[0]


class Positions(nn.Module):
    def __init__(self, shape: Sequence[int], std: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(*shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight


class Block(nn.Module):
    """GPT's, around the fused attention: `nn.TransformerEncoderLayer` makes more copies."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Any:
        parts = self.qkv(x).view(*x.shape[:2], 3, self.heads, -1).unbind(2)
        queries, keys, values = (part.transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.feed_forward(x)


def torch_model(layers: Sequence[dict[str, Any]], example_shape: Sequence[int]) -> nn.Sequential:
    """A convolution takes examples shaped (C, H, W), and an embedding must state its rows."""
    model = nn.Sequential()
    takes_ids = layers[0]["type"] == "embedding"
    probe = torch.zeros(1, *example_shape, dtype=torch.long if takes_ids else torch.float)
    for position, layer in enumerate(layers):
        module = _module(layer, probe.shape[1:])
        module.requires_grad_(not layer.get("frozen", False))
        if "tie" in layer:
            module.weight = model.get_parameter(f"{layer['tie']}.weight")
        model.add_module(layer.get("name", str(position)), module)
        probe = module(probe)
    return model


def _module(layer: dict[str, Any], shape: Sequence[int]) -> nn.Module:
    keys = "bias", "stride", "padding", "p", "sparse"
    options, std = {key: layer[key] for key in keys if key in layer}, layer.get("std", 1.0)
    match layer["type"]:
        case "linear":
            return nn.Linear(shape[-1], layer["units"], **options)
        case "conv2d":
            return nn.Conv2d(shape[0], layer["filters"], layer["kernel"], **options)
        case "max_pool2d":
            return nn.MaxPool2d(layer["kernel"], **options)
        case "embedding":
            table = nn.Embedding(layer["rows"], layer["units"], **options)
            table.weight.detach().mul_(std)
            return table
        case "lstm":
            return Lstm(shape[-1], layer["units"])
        case "positions":
            return Positions(shape, std)
        case "transformer":
            return Block(shape[-1], layer["heads"])
        case "layer_norm":
            return nn.LayerNorm(shape[-1])
        case "dropout":
            return nn.Dropout(**options)
        case "relu":
            return nn.ReLU()
        case "tanh":
            return nn.Tanh()
        case "sigmoid":
            return nn.Sigmoid()
        case "flatten":
            return nn.Flatten()
    raise ValueError(f"the PyTorch peer has no layer {layer['type']!r}")
