"""The rows of `benchmarks.speed.ops`. Each module here holds the `ROWS` of one family of ops."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from singa_py.graph import Expression


class Each:
    """An operand of the shape (batch, ...), which gets a gradient as a layer's input does."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape


class Weight:
    """An operand that all examples share, and that gets a gradient."""

    def __init__(self, *shape: int) -> None:
        self.shape = shape


class Row(NamedTuple):
    name: str
    operands: Sequence[Each | Weight | np.ndarray]
    """An array (batch, ...) is data, which gets no gradient: floats, or int64 for `Ids`."""
    ours: Callable[..., Expression]
    theirs: Callable[..., torch.Tensor]
    """Takes the same operands as tensors, and gives the same result."""
    grain: int | None = None
    """By default the batch is one grain."""
    is_random: bool = False
    """If so, the two results are not compared."""


def all_rows() -> list[Row]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [row for name in names for row in importlib.import_module(f"{__name__}.{name}").ROWS]
