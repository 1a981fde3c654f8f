"""What a model written in Python is built from: its scope, initial values and layers."""

from singa_py.nn.image_layers import AvgPool2d, Conv2d, LocalResponseNorm, MaxPool2d
from singa_py.nn.initial import Constant, Normal, Uniform
from singa_py.nn.layers import BatchNorm, Embedding, LayerNorm, Linear
from singa_py.nn.scope import Scope
from singa_py.nn.sequence_layers import Attention, Gru, Lstm, Positions, Transformer

__all__ = [
    "Attention",
    "AvgPool2d",
    "BatchNorm",
    "Constant",
    "Conv2d",
    "Embedding",
    "Gru",
    "LayerNorm",
    "Linear",
    "LocalResponseNorm",
    "Lstm",
    "MaxPool2d",
    "Normal",
    "Positions",
    "Scope",
    "Transformer",
    "Uniform",
]
