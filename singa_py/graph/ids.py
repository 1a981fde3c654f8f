"""Whole numbers that an op takes beside its operands: class labels, or rows of a table."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Dim


class IdError(IndexError):
    """An op that takes ids below `count` got ids with these `extremes`."""

    def __init__(self, message: str, count: int = 0, extremes: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.count, self.extremes = count, extremes


class Ids:
    """An int64 array (batch, *shape), and the `extremes` of all values that it may ever hold.

    Values in a graph are float32, so these are not nodes. An op keeps the array by reference and
    checks the extremes once, when its node is added; a plan then needs no check as it runs.
    With `lengths` they are ragged, and the array is laid out as a ragged value's is.
    """

    def __init__(
        self,
        array: np.ndarray,
        extremes: tuple[int, ...],
        is_data: bool = False,
        lengths: Lengths | None = None,
    ) -> None:
        self.array, self.extremes, self.lengths = array, extremes, lengths
        self.is_data = is_data or lengths is not None

    @classmethod
    def of(cls, ids: "Ids | ArrayLike", lengths: Lengths | None = None) -> "Ids":
        """A copy of an array whose first axis is the batch, or of one number for one example.

        With `lengths`, the first axis has the examples' tokens, end to end.
        """
        if isinstance(ids, Ids):
            return ids
        if type(ids) is int and lengths is None:
            return cls(np.array([ids], np.int64), (ids,))
        array = np.array(ids, ndmin=1, order="C")
        if array.dtype.kind not in "iub" or not array.size:
            raise ValueError(f"ids must be one or more whole numbers, not {array!r}")
        array = array.astype(np.int64)
        array.flags.writeable = False
        if lengths is None:
            return cls(array, extremes_of(array))
        if len(array) != lengths.capacity:
            raise ValueError(f"these lengths need {lengths.capacity} ids, not {len(array)}")
        return cls(array[:, None], extremes_of(array), lengths=lengths)

    @classmethod
    def joined(cls, parts: Sequence["Ids"]) -> "Ids":
        """The examples of all the parts, in order."""
        extremes = {number for part in parts for number in part.extremes}
        return cls(np.concatenate([part.array for part in parts]), tuple(sorted(extremes)))

    @property
    def dim(self) -> Dim:
        """The shape is () if each example has one id."""
        if self.lengths is not None:
            return Dim.ragged(self.lengths, self.array.shape[2:])
        return Dim(self.array.shape[1:], len(self.array))

    def check(self, op: str, count: int, allowed: int | None = None) -> None:
        for number in self.extremes or extremes_of(self.array):
            if not 0 <= number < count and number != allowed:
                problem = f"{op} got the id {number}, outside 0 to {count - 1}"
                raise IdError(problem, count, self.extremes)


def extremes_of(array: np.ndarray) -> tuple[int, ...]:
    """The two lowest values and the highest. The lowest may be a marker such as -100."""
    low, high = int(array.min()), int(array.max())
    return low, int(array.min(initial=high, where=array > low)) if low < 0 else low, high
