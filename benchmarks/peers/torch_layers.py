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


class Add(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class Network(nn.Sequential):
    """Layers in order, some of which name their inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[str, list[str]] = {}

    def forward(self, x: Tensor) -> Tensor:
        wanted = [source for sources in self.inputs.values() for source in sources]
        kept = {"x": x}
        for name, module in self.named_children():
            x = module(*(kept[i] for i in self.inputs[name])) if name in self.inputs else module(x)
            if name in wanted:
                kept[name] = x
        return x


def torch_model(layers: Sequence[dict[str, Any]], example_shape: Sequence[int]) -> nn.Sequential:
    """A convolution takes examples shaped (C, H, W), and an embedding must state its rows."""
    model = Network()
    takes_ids = layers[0]["type"] == "embedding"
    probe = torch.zeros(1, *example_shape, dtype=torch.long if takes_ids else torch.float)
    probes = {"x": probe}
    for position, layer in enumerate(layers):
        name, operands = layer.get("name", str(position)), [probe]
        if "inputs" in layer:
            model.inputs[name] = layer["inputs"]
            operands = [probes[source] for source in layer["inputs"]]
        module = _module(layer, operands[0].shape[1:])
        module.requires_grad_(not layer.get("frozen", False))
        if "tie" in layer:
            module.weight = model.get_parameter(f"{layer['tie']}.weight")
        model.add_module(name, module)
        with torch.no_grad():
            probe = probes[name] = module.eval()(*operands)
    return model.train()


def _module(layer: dict[str, Any], shape: Sequence[int]) -> nn.Module:
    keys = "bias", "stride", "padding", "groups", "p", "sparse"
    options, std = {key: layer[key] for key in keys if key in layer}, layer.get("std", 1.0)
    match layer["type"]:
        case "linear":
            return nn.Linear(shape[-1], layer["units"], **options)
        case "conv2d":
            return nn.Conv2d(shape[0], layer["filters"], layer["kernel"], **options)
        case "max_pool2d":
            return nn.MaxPool2d(layer["kernel"], **options)
        case "adaptive_avg_pool2d":
            return nn.AdaptiveAvgPool2d(layer["size"])
        case "batch_norm":
            return nn.BatchNorm2d(shape[0])
        case "add":
            return Add()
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
        case "relu6":
            return nn.ReLU6()
        case "tanh":
            return nn.Tanh()
        case "sigmoid":
            return nn.Sigmoid()
        case "flatten":
            return nn.Flatten()
    raise ValueError(f"the PyTorch peer has no layer {layer['type']!r}")
