"""Parts of an example."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.copies import copy
from singa_py.kernels.program import Program

Key = int | slice | EllipsisType | None


@dataclass(frozen=True)
class _View(Op):
    picks: tuple[int | range | None, ...]
    """Positions along each axis, and None for a new one. Unlike slices, equal ranges hash alike."""
    name = "index"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        shape = [1 if p is None else len(p) for p in self.picks if not isinstance(p, int)]
        if 0 in shape:
            raise self.misfit(inputs, "a slice is empty")
        return Dim(tuple(shape) or (1,), inputs[0].batch)

    def of(self, x: np.ndarray) -> np.ndarray:
        key = [
            slice(p.start, None if p.stop < 0 else p.stop, p.step) if isinstance(p, range) else p
            for p in self.picks
        ]
        part = x[:, *key]
        return part if part.ndim > 1 else part[:, None]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.of(inputs[0]))

    def backward(self, back: Backward) -> Gradients:
        out = back.buffer(0)
        copy(back.program, out, 0.0)
        copy(back.program, self.of(out), back.gradient)
        return [out]


def view(x: Expression, key: Key | tuple[Key, ...]) -> Expression:
    """`x[key]`, as NumPy's basic indexing of each example."""
    if isinstance(key, slice):
        return apply(_sliced(x._node.dim, key.start, key.stop, key.step), x)
    return apply(_parsed(dim_of(x), key), x)


@functools.lru_cache(maxsize=1024, typed=True)
def _sliced(dim: Dim, start: int | None, stop: int | None, step: int | None) -> _View:
    """Cutting gates apart is a third of the nodes of a recursive model."""
    return _parsed(dim, slice(start, stop, step))


def _parsed(dim: Dim, key: Key | tuple[Key, ...]) -> _View:
    keys = key if isinstance(key, tuple) else (key,)
    sizes = list(reversed(dim.shape))
    picks: list[int | range | None] = []
    for place, part in enumerate(keys):
        if part is None:
            picks.append(None)
        elif part is ...:
            later = [other for other in keys[place + 1 :] if other is not None]
            if any(other is ... for other in later):
                raise IndexError(f"index of {dim}: {key} has more than one ellipsis")
            picks += [range(sizes.pop()) for _ in range(len(sizes) - len(later))]
        elif not isinstance(part, (slice, int, np.integer)) or isinstance(part, bool):
            raise TypeError(f"index of {dim}: {part!r} is no whole number or slice; see `take`")
        else:
            try:
                picks.append(range(sizes.pop())[part])
            except IndexError:
                raise IndexError(f"index of {dim}: {key} is outside it") from None
    return _View((*picks, *map(range, reversed(sizes))))
