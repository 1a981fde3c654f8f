"""The layer lists of well-known models."""

from typing import Any

Layers = list[dict[str, Any]]

GPT2_TOKENS, GPT2_CONTEXT = 50_257, 1024


def gpt2_small() -> Layers:
    return [
        {"type": "embedding", "rows": GPT2_TOKENS, "units": 768, "std": 0.02, "name": "tokens"},
        {"type": "positions", "std": 0.01},
        *[{"type": "transformer", "heads": 12}] * 12,
        {"type": "layer_norm"},
        {"type": "linear", "units": GPT2_TOKENS, "bias": False, "tie": "tokens"},
    ]


def resnet18(classes: int) -> Layers:
    layers = [*_convolution(64, 7, stride=2), {"type": "relu"}]
    layers.append({"type": "max_pool2d", "kernel": 3, "stride": 2, "padding": 1, "name": "block0"})
    width = 64
    for number, filters in enumerate([64, 64, 128, 128, 256, 256, 512, 512], 1):
        shortcut, branch, stride = f"block{number - 1}", f"branch{number}", filters // width
        layers += [*_convolution(filters, 3, stride=stride), {"type": "relu"}]
        layers += _convolution(filters, 3, name=branch)
        if filters != width:
            source, shortcut = shortcut, f"shortcut{number}"
            layers += _convolution(filters, 1, name=shortcut, stride=stride, inputs=[source])
        layers.append({"type": "add", "inputs": [branch, shortcut]})
        layers.append({"type": "relu", "name": f"block{number}"})
        width = filters
    return [*layers, *_picture_head(classes)]


def mobilenet_block(channels: int, classes: int) -> Layers:
    """MobileNetV2's inverted residual block, under a small head."""
    wide = 6 * channels
    return [
        *_convolution(wide, 1),
        {"type": "relu6"},
        *_convolution(wide, 3, groups=wide),
        {"type": "relu6"},
        *_convolution(channels, 1, name="branch"),
        {"type": "add", "inputs": ["branch", "x"]},
        *_picture_head(classes),
    ]


def bidirectional_lstm(words: int, classes: int) -> Layers:
    return [
        {"type": "embedding", "rows": words, "units": 128},
        {"type": "lstm", "units": 256, "bidirectional": True, "last": True},
        {"type": "linear", "units": classes},
    ]


def _convolution(filters: int, kernel: int, name: str | None = None, **keys: Any) -> Layers:
    """A convolution that keeps the picture's size, and its batch norm, which takes the name."""
    shape = {"filters": filters, "kernel": kernel, "padding": kernel // 2, "bias": False}
    named = {"name": name} if name else {}
    return [{"type": "conv2d", **shape, **keys}, {"type": "batch_norm", **named}]


def _picture_head(classes: int) -> Layers:
    return [
        {"type": "adaptive_avg_pool2d", "size": 1},
        {"type": "flatten"},
        {"type": "linear", "units": classes},
    ]
