"""A stateful generator, for code that has no step or example to use as a counter."""

import threading
from collections.abc import Callable

import numpy as np

from singa_py.kernels.runtime import devices
from singa_py.random.arguments import Shape, real, sizes
from singa_py.random.stream import Stream
from singa_py.tensor.context import Context, as_context, empty
from singa_py.tensor.strided import Tensor

Destination = Tensor | np.ndarray


def memory_of(dst: Destination) -> np.ndarray:
    if not isinstance(dst, Destination):
        raise ValueError(f"a destination is a tensor or an array, not {type(dst).__name__}")
    return np.asarray(dst)


class Random:
    """A stream and a count of draws: draw n comes from `Stream(seed).split(n)`.

    A destination is filled in row-major order, whatever its strides. A refused call does not count.
    """

    def __init__(self, seed: int = 0) -> None:
        self._drawing = threading.Lock()
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Start again, as `Random(seed)` would."""
        with self._drawing:
            self._stream, self._draws = Stream(seed), 0

    def sample_uniform(self, dst: Destination, a: float = 0.0, b: float = 1.0) -> None:
        """Fill `dst` from [a, b)."""
        self._fill(dst, Stream.uniform, a, b)

    def sample_gaussian(self, dst: Destination, mu: float = 0.0, sigma: float = 1.0) -> None:
        """Fill `dst` with the mean `mu` and deviation `sigma`. If `sigma <= 0`, with `mu` alone."""
        std = max(0.0, real("sigma", sigma))
        self._fill(dst, Stream.normal, mu, std, counts=std > 0)

    def sample_exponential(self, dst: Destination, lam: float = 1.0) -> None:
        """Fill `dst` with exponential values of the rate `lam`."""
        self._fill(dst, Stream.exponential, lam)

    def uniform(self, shape: Shape, ctx: Context | str | None = None) -> Tensor:
        """A new float32 tensor from [0, 1)."""
        result = Tensor(empty(sizes(shape), np.float32, as_context(ctx)))
        self.sample_uniform(result)
        return result

    def gaussian(self, shape: Shape, ctx: Context | str | None = None) -> Tensor:
        """A new float32 tensor of standard normal values."""
        result = Tensor(empty(sizes(shape), np.float32, as_context(ctx)))
        self.sample_gaussian(result)
        return result

    def _fill(
        self, dst: Destination, draw: Callable[..., np.ndarray], *settings: float,
        counts: bool = True,
    ) -> None:  # fmt: skip
        memory = memory_of(dst)
        with self._drawing, devices.using(devices.home(memory)):
            stream = self._stream.split(self._draws)
            memory[...] = draw(stream, memory.shape, *settings, dtype=memory.dtype)
            self._draws += counts
