"""Dropout and noise. Draws are counter-based, so any worker can make any example's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.leaves import Constant
from singa_py.graph.op import SameDim
from singa_py.graph.ops import Dim, Expression, Program, Result, apply
from singa_py.graph.ops.pointwise.arithmetic import mul
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.random import philox
from singa_py.kernels.random.gaussian import make_gaussian
from singa_py.random import Stream


@dataclass
class Noise(SameDim):
    stream: Stream
    counter: np.ndarray
    is_gaussian: bool
    name = "noise"
    is_differentiable = False
    draws_by_place = True

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out = program.buffer(*inputs[0].shape)
        philox.uniform(program, out, self.stream.key, self.counter)
        if self.is_gaussian:
            angles = program.buffer(*out.shape)
            philox.uniform(program, angles, self.stream.split("angles").key, self.counter)
            make_gaussian(program, out, angles)
        return Result(out)


@dataclass
class _DropoutMask(Noise):
    keep: float
    name = "dropout_mask"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        mask = super().forward(program, inputs).value
        elementwise.value_if_below.into(program, mask, mask, self.keep, _scale(self.keep))
        return Result(mask)


def dropout(x: Expression, p: float, stream: Stream, counter: np.ndarray) -> Expression:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    `counter` holds the step, and the place in the global batch of the first example of `x`.
    """
    return mul(x, apply(_DropoutMask(stream, counter, is_gaussian=False, keep=1 - p), x))


def noise_like(x: Expression, stream: Stream, counter: np.ndarray, gaussian: bool) -> Expression:
    """Standard normal values, or uniform ones from [0, 1). `counter` is as for `dropout`."""
    return apply(Noise(stream, counter, gaussian), x)


class ExampleDraws:
    """Dropout masks for the many small nodes of one example, sliced in turn from large draws."""

    _BULK = 8192

    def __init__(self, stream: Stream, counter: np.ndarray) -> None:
        self._stream, self._counter = stream, counter
        self._bulks, self._used, self._draws = 0, 0, np.empty(0, np.float32)
        self._masks: dict[float, np.ndarray] = {}  # of the whole bulk, for each probability

    def mask(self, dim: Dim, p: float) -> Expression:
        count = dim.batch * dim.size
        if self._used + count > len(self._draws):
            self._draws, program = np.empty(max(count, self._BULK), np.float32), Program()
            key = self._stream.split(str(self._bulks)).key
            philox.uniform(program, self._draws[None], key, self._counter)
            program.run()
            self._bulks, self._used, self._masks = self._bulks + 1, 0, {}
        if p not in self._masks:
            self._masks[p] = (self._draws < 1 - p) * np.float32(_scale(1 - p))
        start, self._used = self._used, self._used + count
        return apply(Constant(self._masks[p][start : self._used].reshape(dim.batch, *dim.shape)))


def _scale(keep: float) -> float:
    return 1 / keep if keep else 0.0
