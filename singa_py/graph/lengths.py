"""The lengths of a batch of sequences, which stand in a shape for the size of its time axis."""

from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from singa_py.kernels.matmul.twins import Twins
from singa_py.kernels.runtime.packed import PackedRows


class Lengths(PackedRows):
    """How many tokens each example has. A *ragged* value has the shape `(lengths, *rest)`.

    Its array is (capacity, 1, *rest), with the examples' tokens end to end. Each token thus looks
    like an example of one time step. Ragged values fit together if they have the same `Lengths`.

    `longest` bounds the length of any example in the data, and `name` stands for the axis in
    messages. Only the lengths of a plan, which are refilled, have a `capacity` to spare.
    """

    suffix_of: "Lengths | None" = None
    """The lengths of the whole examples, if these tokens are only the last of each."""
    twins: Twins | None = None
    """If given, these tokens equal their originals in every value, though not in its gradient."""

    def __init__(
        self,
        counts: ArrayLike,
        longest: int | None = None,
        name: str = "time",
        capacity: int | None = None,
    ) -> None:
        given = np.asarray(counts)
        if given.ndim != 1 or given.dtype.kind not in "iu" or not given.size or given.min() < 1:
            raise ValueError(f"lengths must be one or more whole numbers from 1, not {given!r}")
        super().__init__(given.astype(np.int64), longest or int(given.max()), capacity)
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            f"it needs examples of one size, but {self.name} differs from example to example. "
            "Pool over time first"
        )

    # Shape rules compute with sizes. One that tries to with this axis must fail, and say why.
    __index__ = __neg__ = __add__ = __radd__ = __sub__ = __rsub__ = _refuse
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _refuse
    __mod__ = __rmod__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
