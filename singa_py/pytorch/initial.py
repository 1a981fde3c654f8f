"""While a job builds a module, PyTorch's random numbers come from our streams.

PyTorch's own differ in their last bits between CPUs, since its vector code does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from singa_py.kernels.matmul.product import product
from singa_py.kernels.runtime.program import Program
from singa_py.random import Stream

Arguments = Mapping[str, Any]
Draw = Callable[[Stream, tuple[int, ...], Arguments], np.ndarray]


def _uniform(stream: Stream, shape: tuple[int, ...], given: Arguments) -> np.ndarray:
    return stream.uniform(shape, given.get("from", 0.0), given.get("to", 1.0))


def _normal(stream: Stream, shape: tuple[int, ...], given: Arguments) -> np.ndarray:
    mean, std = given.get("mean", 0.0), given.get("std", 1.0)
    if isinstance(mean, torch.Tensor) or isinstance(std, torch.Tensor):
        return np.asarray(stream.normal(shape) * _numbers(std) + _numbers(mean))
    return stream.normal(shape, mean, std)


def _bernoulli(stream: Stream, shape: tuple[int, ...], given: Arguments) -> np.ndarray:
    return np.asarray(
        stream.uniform(shape) < _numbers(given["p"] if "p" in given else given["self"])
    )


def _integers(stream: Stream, shape: tuple[int, ...], given: Arguments) -> np.ndarray:
    return stream.integers(shape, given.get("low", 0), int(given["high"]))


def _numbers(value: torch.Tensor | float) -> np.ndarray:
    return torch.as_tensor(value).detach().float().numpy()


_DRAWS: dict[str, Draw] = {
    **dict.fromkeys(["uniform_", "rand", "rand_like"], _uniform),
    **dict.fromkeys(["normal_", "normal", "randn", "randn_like"], _normal),
    **dict.fromkeys(["bernoulli_", "bernoulli"], _bernoulli),
    **dict.fromkeys(["randint", "randint_like"], _integers),
    "exponential_": lambda stream, shape, given: stream.exponential(shape, given["lambd"]),
    "randperm": lambda stream, shape, given: stream.permutation(*shape),
}


class DrawsFrom(TorchDispatchMode):
    """Within its `with` block, the nth random op takes the nth part of the stream.

    An op that is given a generator of its own keeps that generator's values.
    """

    def __init__(self, stream: Stream) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stream, self._count = stream, 0
        self._last_drawn = torch.empty(0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Arguments | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name == "linalg_qr" and self._is_from_orthogonal(args[0], result[0]):
            return tuple(map(torch.from_numpy, _qr(args[0].detach().numpy())))
        if name not in _DRAWS or result.is_meta:
            return result
        formal = func._schema.arguments
        given = {x.name: x.default_value for x in formal if x.has_default_value()}
        given |= dict(zip([x.name for x in formal], args, strict=False)) | dict(kwargs or {})
        if given.get("generator") is None and result.numel():
            stream, self._count = self._stream.split(self._count), self._count + 1
            values = _DRAWS[name](stream, tuple(result.shape), given)
            self._last_drawn = result.detach().copy_(torch.from_numpy(values))
        return result

    def _is_from_orthogonal(self, matrix: torch.Tensor, q: torch.Tensor) -> bool:
        """`nn.init.orthogonal_` factorises the values that it has just drawn, with LAPACK."""
        is_drawn = matrix.data_ptr() == self._last_drawn.data_ptr()
        return (
            is_drawn and matrix.dim() == 2 and (q.shape, q.dtype) == (matrix.shape, torch.float32)
        )


def _qr(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on independent columns, twice over so that rounding leaves them orthogonal."""
    basis = np.array(matrix.T, order="C")
    for done, row in enumerate(basis):
        for _ in range(2 if done else 0):
            row -= _product(_product(basis[:done], row[:, None]).T, basis[:done])[0]
        row /= np.float32(math.sqrt(_product(row[None], row[:, None]).item()))
    return basis.T, np.triu(_product(basis, matrix))


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out, program = np.empty((len(a), b.shape[1]), np.float32), Program()
    product(program, out, a, b)
    program.run()
    return out
