"""What a model written in Python is built from: its scope, initial values and layers."""

from singa_py.nn.image_layers import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    Conv1d,
    Conv2d,
    ConvTranspose1d,
    ConvTranspose2d,
    LocalResponseNorm,
    MaxPool1d,
    MaxPool2d,
    Pad,
    Upsample,
)
from singa_py.nn.initial import Constant, Normal, Uniform
from singa_py.nn.layers import (
    BatchNorm,
    Embedding,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    Linear,
    RmsNorm,
)
from singa_py.nn.recurrent_layers import Gru, Lstm
from singa_py.nn.scope import Scope
from singa_py.nn.sequence_layers import Attention, Positions, Transformer
from singa_py.nn.time_pool import TimePool

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "Attention",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "Constant",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Embedding",
    "GroupNorm",
    "Gru",
    "InstanceNorm",
    "LayerNorm",
    "Linear",
    "LocalResponseNorm",
    "Lstm",
    "MaxPool1d",
    "MaxPool2d",
    "Normal",
    "Pad",
    "Positions",
    "RmsNorm",
    "Scope",
    "TimePool",
    "Transformer",
    "Uniform",
    "Upsample",
]
