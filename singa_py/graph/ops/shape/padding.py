"""Padding, by copies between views, so that the result lies in memory as its input does."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.op import Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.elementwise import add
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.strides import memory_order

_MODES = ("constant", "reflect", "replicate", "circular")

_Key = tuple[slice, ...]


def _pieces_along(mode: str, length: int, before: int, after: int) -> list[tuple[slice, slice]]:
    """The middle and then the borders of a padded axis, each with the part that it repeats."""
    end = before + length
    sources = {
        "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
        "replicate": (slice(1), slice(-1, None)),
        "circular": (slice(length - before, None), slice(after)),
    }
    pieces = [(slice(before, end), slice(None))]
    if before and mode in sources:
        pieces.append((slice(before), sources[mode][0]))
    if after and mode in sources:
        pieces.append((slice(end, None), sources[mode][1]))
    return pieces


def _sum_repeats(program: Program, part: np.ndarray, shape: Shape) -> np.ndarray:
    """Add `part` up to this shape, in row-major order along the axes that are longer."""
    repeats = [axis for axis, size in enumerate(shape) if size < part.shape[axis]]
    if not repeats:
        return part
    order = repeats + [axis for axis in memory_order(part) if axis not in repeats]
    terms = row_major(program, part.transpose(order)).reshape(-1, math.prod(shape))
    sums = program.buffer(*(shape[axis] for axis in order))
    sum_grains(program, sums.reshape(1, -1), terms, len(terms))
    return sums.transpose(np.argsort(order))


@dataclass(frozen=True)
class _Pad(Op):
    widths: tuple[tuple[int, int], ...]
    """Before and after each axis."""
    mode: str
    value: bytes
    """The bits of a float32, which tell 0 from -0."""
    name = "pad"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape, batch = inputs[0]
        for length, widths in zip(shape, self.widths, strict=True):
            most = {"reflect": length - 1, "circular": length}.get(self.mode, max(widths))
            if max(widths) > most:
                reason = f"{self.mode} padding of an axis of {length} is at most {most}"
                raise self.misfit(inputs, f"{reason}, not {max(widths)}")
        return Dim(self._padded(shape), batch)

    def _padded(self, shape: Shape) -> Shape:
        return tuple(map(operator.add, shape, map(sum, self.widths)))

    def _pieces(self, x: np.ndarray) -> Iterator[tuple[_Key, _Key]]:
        """Parts of the result with the parts of `x` that they repeat. The middle is first."""
        axes = zip(x.shape, [(0, 0), *self.widths], strict=True)
        for each in itertools.product(*(_pieces_along(self.mode, n, *sides) for n, sides in axes)):
            targets, sources = zip(*each, strict=True)
            yield targets, sources

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        (x,), order = inputs, memory_order(inputs[0])
        shape = len(x), *self._padded(x.shape[1:])
        out = program.buffer(*(shape[axis] for axis in order)).transpose(np.argsort(order))
        if self.mode == "constant":
            for axis, (before, after) in enumerate(self.widths, 1):
                start, _, end = np.split(out, [before, shape[axis] - after], axis)
                for border in filter(np.size, (start, end)):
                    copy(program, border, np.frombuffer(self.value, np.float32))
        for target, source in self._pieces(x):
            copy(program, out[target], x[source])
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        program, ((middle, _), *borders) = back.program, self._pieces(back.inputs[0])
        if not borders:
            return [back.gradient[middle]]
        out = program.buffer_like(back.gradient[middle])
        copy(program, out, back.gradient[middle])
        for target, source in borders:
            total = out[source]
            add.into(
                program, total, total, _sum_repeats(program, back.gradient[target], total.shape)
            )
        return [out]


def pad(
    x: Expression, padding: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Expression:
    """Lengthen axes. `padding` has the widths before and after each, from the last axis back.

    The borders hold `value`, or by `mode` repeat `x`: "reflect" mirrors it about its edge,
    "replicate" repeats the edge, and "circular" wraps around. A negative constant padding cuts.
    An element's gradient adds its own, and then those of the borders in row-major order.
    """
    dim, sides = dim_of(x), list(map(operator.index, padding))
    if mode not in _MODES:
        raise ValueError(f"pad: the mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if len(sides) % 2 or len(sides) > 2 * len(dim.shape):
        raise ValueError(f"pad of {dim}: it needs two widths for each padded axis, not {sides}")
    if mode != "constant" and (value or min(sides, default=0) < 0):
        raise ValueError(f"pad of {dim}: only constant padding takes a value or a negative width")
    if float(np.finfo(np.float32).max) < abs(value) < math.inf:
        raise ValueError(f"pad: the value {value} is too large for a float32")
    sides += [0] * (2 * len(dim.shape) - len(sides))
    widths = list(zip(sides[::2], sides[1::2], strict=True))[::-1]
    if min(sides) < 0:
        kept = [
            (max(0, -before), max(0, n + min(0, after)))
            for n, (before, after) in zip(dim.shape, widths, strict=True)
        ]
        if any(start >= stop for start, stop in kept):
            raise ValueError(f"pad of {dim}: {list(padding)} cuts away a whole axis")
        x = x[tuple(itertools.starmap(slice, kept))]
    if max(sides) <= 0:
        return x
    added = tuple((max(0, before), max(0, after)) for before, after in widths)
    return apply(_Pad(added, mode, np.float32(value).tobytes()), x)
