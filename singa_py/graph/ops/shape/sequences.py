"""The ways from a ragged value to one value for each example, and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Shape
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.indexing.rows import add_rows, take_rows
from singa_py.kernels.indexing.segments import largest_gradient, largest_in_runs
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import sum_grains


@dataclass(frozen=True)
class _OverTime(Op):
    """From (lengths, *rest) to (1, *rest)."""

    lengths: Lengths
    reads_lengths = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((1, *inputs[0].shape[1:]), inputs[0].batch)

    def arrays(self, program: Program, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A buffer for the result, and the tokens as contiguous rows."""
        out = program.buffer(len(self.lengths.counts), *x.shape[1:])
        return out, row_major(self.lengths.program(program), x)


class SumOverTime(_OverTime):
    name = "sum_over_time"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out, x = self.arrays(program, inputs[0])
        sum_grains(self.lengths.program(program, grain=1), out, x, len(x))
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        out, gradient = back.buffer(0), row_major(back.program, back.gradient)
        take_rows(self.lengths.program(back.program), out, gradient, self.lengths.examples)
        return [out]


class MaxOverTime(_OverTime):
    name = "max_over_time"

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out, x = self.arrays(program, inputs[0])
        return Result(out, (largest_in_runs(program, out, x, self.lengths.starts),))

    def backward(self, back: Backward) -> Gradients:
        out, gradient = back.buffer(0), row_major(back.program, back.gradient)
        largest_gradient(back.program, out, gradient, back.saved[0], self.lengths.starts)
        return [out]


@dataclass(frozen=True)
class EndOfTime(_OverTime):
    """Each example's first token, or its last."""

    is_last: bool
    name = "end_of_time"

    def _rows(self) -> np.ndarray:
        return self.lengths.lasts if self.is_last else self.lengths.starts[:-1]

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        out, x = self.arrays(program, inputs[0])
        take_rows(program, out, x, self._rows())
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        program, out, rows = back.program, back.buffer(0), self._rows()
        copy(self.lengths.program(program), out, 0.0)
        add_rows(program, out[None], rows, row_major(program, back.gradient), len(rows))
        return [out]


class TokenCounts(_OverTime):
    """Each example's length, as a float."""

    name = "token_counts"
    is_differentiable = False

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return Dim((1,), inputs[0].batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(self.lengths.float_counts)


@dataclass(frozen=True)
class RepeatOverTime(Op):
    """Gives each token its example's value, under the shape `rest`."""

    lengths: Lengths
    rest: Shape
    name = "repeat_over_time"
    reads_lengths = True
    is_data = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        dim = Dim.ragged(self.lengths, self.rest)
        if inputs[0].batch not in (1, dim.batch):
            raise self.misfit([*inputs, dim], "batch sizes must be equal, or 1")
        return dim

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, examples = row_major(program, inputs[0]), self.lengths.examples
        out = program.buffer(len(examples), 1, *self.rest)
        rows = examples if len(x) > 1 else np.zeros_like(examples)
        take_rows(self.lengths.program(program), out, x, rows)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        out, is_shared = back.buffer(0), len(back.inputs[0]) == 1
        program = self.lengths.program(back.program, back.grain if is_shared else 1)
        sum_grains(program, out, row_major(program, back.gradient), len(back.gradient))
        return [out]


def repeat_over_time(x: Expression, like: Expression) -> Expression:
    """A ragged value with the lengths of `like`, in which each token has its example's `x`.

    Element-wise ops do this by themselves. The gradient adds an example's tokens in order.
    """
    dim, lengths = dim_of(x), dim_of(like).lengths
    if lengths is None or dim.lengths is not None:
        raise ValueError(f"repeat_over_time of {dim} and {like.dim}: only the second may be ragged")
    return apply(RepeatOverTime(lengths, dim.shape), x)


def positions(x: Expression, start: int = 0) -> Ids:
    """Each token's place in its example, from `start`, as ids for `embedding`. Time is axis 0."""
    dim = dim_of(x)
    if (lengths := dim.lengths) is None:
        return Ids.of([range(start, start + dim.shape[0])])
    extremes = start, start + lengths.longest - 1
    return Ids(lengths.positions_from(start)[:, None], extremes, True, lengths)
