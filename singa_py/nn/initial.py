"""How a parameter starts. Each draws from a stream of the parameter's own name."""

from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import Shape
from singa_py.random import Stream


@dataclass(frozen=True)
class Uniform:
    """From -`bound` to `bound`."""

    bound: float

    def __call__(self, shape: Shape, stream: Stream) -> np.ndarray:
        return stream.uniform(shape, -self.bound, self.bound)


@dataclass(frozen=True)
class Normal:
    """Gaussian about 0."""

    std: float = 1.0

    def __call__(self, shape: Shape, stream: Stream) -> np.ndarray:
        return stream.normal(shape, std=self.std)


@dataclass(frozen=True)
class Constant:
    """One value everywhere."""

    value: float = 0.0

    def __call__(self, shape: Shape, stream: Stream) -> np.ndarray:
        return np.full(shape, self.value, np.float32)


Initial = Uniform | Normal | Constant
