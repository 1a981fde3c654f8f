"""What a layer is given besides its input."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from singa_py.graph import Expression
from singa_py.graph.op import Shape
from singa_py.random import Stream


@dataclass(frozen=True)
class Scope:
    parameter: Callable[[str, Shape, float], Expression]
    """The layer's parameter of this name and shape, at first uniform within this bound."""
    stream: Stream
    address: np.ndarray | None
    """In training, the step and the first example's place in the global batch; else None."""
