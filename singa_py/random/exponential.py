"""`random_exponential`, its parameter object, and the process's `Random` that it draws from."""

from dataclasses import dataclass
from typing import Self

from numpy.typing import DTypeLike

from singa_py.kernels.runtime import devices
from singa_py.random.arguments import Shape, float_dtype, sizes
from singa_py.random.sequential import Destination, Random, memory_of
from singa_py.tensor.context import Context, as_context, empty, gpu_of
from singa_py.tensor.strided import Tensor

_random = Random(0)


def seed(seed: int) -> None:
    """Restart the numbers of `random_exponential`. A process starts with the seed 0."""
    _random.seed(seed)


@dataclass(eq=False)
class RandomExponentialParam:
    """The arguments of `random_exponential`. Each setter changes this object and returns it."""

    lam: float = 1.0
    shape: Shape | None = None
    dtype: DTypeLike | None = None
    ctx: Context | str | None = None
    out: Destination | None = None

    def set_lam(self, lam: float) -> Self:
        self.lam = lam
        return self

    def set_shape(self, shape: Shape | None) -> Self:
        self.shape = shape
        return self

    def set_dtype(self, dtype: DTypeLike | None) -> Self:
        self.dtype = dtype
        return self

    def set_ctx(self, ctx: Context | str | None) -> Self:
        self.ctx = ctx
        return self

    def set_out(self, out: Destination | None) -> Self:
        self.out = out
        return self


def random_exponential(
    lam: float | RandomExponentialParam = 1.0,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    ctx: Context | str | None = None,
    out: Destination | None = None,
) -> Destination:
    """-ln(1 - u) / lam for uniform u, in a new tensor or in `out`, which is then returned.

    `lam` is the rate, so the mean is 1 / lam. A `RandomExponentialParam` may be passed alone.
    """
    if isinstance(lam, RandomExponentialParam):
        if any(argument is not None for argument in (shape, dtype, ctx, out)):
            raise ValueError("random_exponential takes a parameter object or arguments, not both")
        return random_exponential(lam.lam, lam.shape, lam.dtype, lam.ctx, lam.out)
    gpu = gpu_of(ctx := as_context(ctx))
    if out is None:
        if shape is None:
            raise ValueError("random_exponential needs a shape or an out")
        out = Tensor(empty(sizes(shape), float_dtype("float32" if dtype is None else dtype), ctx))
    memory = memory_of(out)
    if shape is not None and sizes(shape) != memory.shape:
        raise ValueError(f"random_exponential: the shape is {shape}, but out's is {memory.shape}")
    if dtype is not None and float_dtype(dtype) != memory.dtype:
        raise ValueError(f"random_exponential: the dtype is {dtype}, but out's is {memory.dtype}")
    with devices.using(gpu):
        _random.sample_exponential(memory, lam)
    return out
