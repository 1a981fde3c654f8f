"""Initial values of parameters. Each draws from a stream that is split by the parameter's name.

`start` is a position in the whole parameter, or an array of them, as for a `Stream`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.op import Shape
from singa_py.random import Stream


@dataclass(frozen=True)
class Uniform:
    """From `mean - bound` to `mean + bound`."""

    bound: float
    mean: float = 0.0

    def __call__(self, shape: Shape, stream: Stream, start: ArrayLike = 0) -> np.ndarray:
        return stream.uniform(shape, self.mean - self.bound, self.mean + self.bound, start=start)


@dataclass(frozen=True)
class Normal:
    """Gaussian about `mean`."""

    std: float = 1.0
    mean: float = 0.0

    def __call__(self, shape: Shape, stream: Stream, start: ArrayLike = 0) -> np.ndarray:
        return stream.normal(shape, self.mean, self.std, start=start)


@dataclass(frozen=True)
class Constant:
    """One value everywhere."""

    value: float = 0.0

    def __call__(self, shape: Shape, stream: Stream, start: ArrayLike = 0) -> np.ndarray:
        return np.full((*np.shape(start), *shape), self.value, np.float32)


@dataclass(frozen=True)
class Loaded(Constant):
    """A placeholder for values that `model.init_from` must give."""


Initial = Uniform | Normal | Constant
