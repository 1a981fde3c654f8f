"""The tensors of a model, as its first call asks for them."""

import math
from typing import Literal, NamedTuple

import numpy as np

from singa_py.graph import Parameter
from singa_py.graph.op import Shape
from singa_py.nn.initial import Initial

Kind = Literal["dense", "sparse", "frozen", "running"]
"""A dense tensor is trained whole, and a sparse table only in the rows that a step touches.
A frozen tensor never changes. A running one moves towards each batch's statistics."""
TRAINED: tuple[Kind, ...] = ("dense", "sparse")


class Declaration(NamedTuple):
    shape: Shape
    initial: Initial
    kind: Kind
    lr_scale: float = 1.0
    decay_scale: float = 1.0
    momentum: float = 0.0
    """For a running tensor: how far it moves towards a step's statistics, from 0 to 1."""
    gradient_scale: float = 1.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        """The elements of one row."""
        return math.prod(self.shape[1:])

    def over(self, memory: np.ndarray) -> Parameter:
        return Parameter._over(memory, self.kind == "sparse", self.kind in ("frozen", "running"))


class Declarations(dict[str, Declaration]):
    def __init__(self) -> None:
        self.ties: dict[str, str] = {}
        """For tied tensors: each further name, with the name under which the tensor is kept."""

    def of_kind(self, *kinds: Kind) -> dict[str, Declaration]:
        """Ordered by kind, and then as the model asked for them."""
        return {name: found for kind in kinds for name, found in self.items() if found.kind == kind}

    def size(self, *kinds: Kind) -> int:
        return sum(found.size for found in self.of_kind(*kinds).values())

    def spans(self, *kinds: Kind) -> dict[str, slice]:
        """Where each tensor lies when those of these kinds are laid end to end."""
        spans, start = {}, 0
        for name, found in self.of_kind(*kinds).items():
            spans[name], start = slice(start, start + found.size), start + found.size
        return spans

    def views(self, flat: np.ndarray, *kinds: Kind) -> dict[str, np.ndarray]:
        spans = self.spans(*kinds)
        return {name: flat[span].reshape(self[name].shape) for name, span in spans.items()}
