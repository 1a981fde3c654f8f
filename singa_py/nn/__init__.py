"""Layers and losses, and the model that they make."""

from singa_py.nn.layers import AnyLayer as AnyLayer
from singa_py.nn.losses import LossName as LossName

__all__: list[str] = []
