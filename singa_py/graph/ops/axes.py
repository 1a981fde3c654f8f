"""Checks of the axes that users give. They exclude the batch, and count back if negative."""

import itertools
import operator
from collections.abc import Sequence

from singa_py.graph.computation import Expression, current_graph
from singa_py.graph.op import Dim, Shape


def dim_of(x: Expression) -> Dim:
    """`x.dim`, but with a clear error if `x` is not an expression of the current graph."""
    return current_graph().get_dimension(x)


def checked_axis(op: str, dim: Dim, axis: int, added: int = 0) -> int:
    """The axis counted from 0, among those of `dim` and `added` new ones."""
    count, axis = len(dim.shape) + added, operator.index(axis)
    if not -count <= axis < count:
        raise ValueError(f"{op} of {dim}: there is no axis {axis}")
    return axis % count


def checked_axes(op: str, dim: Dim, axes: Sequence[int]) -> tuple[int, ...]:
    checked = tuple(checked_axis(op, dim, axis) for axis in axes)
    if not checked or len(set(checked)) < len(checked):
        raise ValueError(f"{op} of {dim}: it needs one or more different axes, not {tuple(axes)}")
    return checked


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape | None:
    """What NumPy's broadcasting makes of the shapes, or None if they do not fit."""
    result: list[int] = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        result.append(max(sizes))
        if not set(sizes) <= {1, result[-1]}:
            return None
    return tuple(reversed(result))
