"""Whole numbers that an op takes beside its operands: class labels, or rows of a table."""

import numpy as np
from numpy.typing import ArrayLike

from singa_py.graph.op import Dim


class Ids:
    """An int64 array (batch, *shape), and bounds that hold for whatever it is refilled with.

    Values in a graph are float32, so these are not nodes. An op keeps the array by reference and
    checks the bounds once, when its node is added; a plan then needs no check as it runs.
    """

    def __init__(self, array: np.ndarray, low: int, high: int) -> None:
        self.array, self.low, self.high = array, low, high

    @classmethod
    def of(cls, ids: "Ids | ArrayLike") -> "Ids":
        """A copy of an array whose first axis is the batch, or of one number for one example."""
        if isinstance(ids, Ids):
            return ids
        array = np.array(ids, ndmin=1, order="C")
        if array.dtype.kind not in "iub" or not array.size:
            raise ValueError(f"ids must be one or more whole numbers, not {array!r}")
        return cls(array.astype(np.int64), int(array.min()), int(array.max()))

    @property
    def dim(self) -> Dim:
        """The shape is () for one id an example."""
        return Dim(self.array.shape[1:], len(self.array))

    def check(self, op: str, count: int, lowest: int = 0) -> None:
        if self.low < lowest or self.high >= count:
            wrong = self.low if self.low < lowest else self.high
            raise IndexError(f"{op} got the id {wrong}, outside 0 to {count - 1}")
