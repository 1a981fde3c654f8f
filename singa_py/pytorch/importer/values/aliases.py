"""Changes in place. Our values never change, so a write makes a new one, for all that share it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.pytorch.importer.values.batch_sums import taken
from singa_py.pytorch.importer.values.layout import example_shape
from singa_py.pytorch.importer.values.tensors import LazyTensor, common_lead
from singa_py.pytorch.importer.values.writer import Emitted


class Unknown(NamedTuple):
    """A refused result whose shape is not that of a batch, so nothing more can be said of it."""

    source: Emitted


Held = LazyTensor | Unknown


class Binding:
    """The present value of a tensor. A view's is derived anew when its parent's changes."""

    def __init__(
        self,
        value: Held,
        parent: "Binding | None" = None,
        derive: Callable[[LazyTensor], LazyTensor] = lambda x: x,
    ) -> None:
        self._value, self._parent, self._derive = value, parent, derive
        self._derived_from = parent.read() if parent else None

    @property
    def root(self) -> "Binding":
        return self._parent.root if self._parent else self

    def read(self) -> Held:
        if self._parent and (whole := self._parent.read()) is not self._derived_from:
            self._value = whole if isinstance(whole, Unknown) else self._derive(whole)
            self._derived_from = whole
        return self._value

    def write(self, value: Held) -> None:
        if self._parent:
            whole = self._parent.read()
            if isinstance(whole, Unknown) or isinstance(value, Unknown):
                self._parent.write(
                    Unknown(value.source.writer.refused(None, [whole.source, value.source]))
                )
            else:
                self._parent.write(_written(whole, self._derive, value))
            self._derived_from = self._parent.read()
        self._value = value


def _written(
    whole: LazyTensor, derive: Callable[[LazyTensor], LazyTensor], part: LazyTensor
) -> LazyTensor:
    """`whole` with `part` in the place of its view. The view of their positions says where."""
    shape, writer = example_shape(whole.shape) or (1,), whole.writer
    every = np.arange(np.prod(shape)).reshape(shape)
    view = derive(whole.like(writer.constant(every)))
    positions = np.asarray(view.dense().array).ravel().astype(np.int64)
    if np.array_equal(positions, every.ravel()) and part.shape == whole.shape:
        return part
    whole, part = taken(whole), taken(part)
    common_lead([view, part])
    corners = [np.unravel_index(position, shape) for position in positions[[0, -1]]]
    box = [slice(int(first), int(last) + 1) for first, last in zip(*corners, strict=True)]
    if np.array_equal(positions, every[*box].ravel()):
        return whole.like(_framed(whole.dense(), part.dense(every[*box].shape), box, 0))
    sources = every.ravel().copy()
    sources[positions] = every.size + np.arange(len(positions))
    both = whole.dense([every.size]).then("concat", part.dense([len(positions)]), axis=0)
    ids = writer.ids(writer.constant(sources), both.size, "an assignment")
    return whole.like(both.then("take", ids, axis=0))


def _framed(whole: Emitted, part: Emitted, box: list[slice], axis: int) -> Emitted:
    """`whole`, with `part` in the `box`. The axes before `axis` have been cut to it already."""
    if whole.shape == part.shape:
        return part
    start, stop, length = box[axis].start, box[axis].stop, whole.shape[axis]

    middle = _framed(whole.sliced(axis, start, stop), part, box, axis + 1)
    parts = [*whole.parts(axis, 0, start), middle, *whole.parts(axis, stop, length)]
    return whole.writer.emit("concat", *parts, axis=axis) if len(parts) > 1 else middle
