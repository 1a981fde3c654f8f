"""Recurrent layers over (time, features) examples, each as one op."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.copies import copy, row_major
from singa_py.kernels.product import grain_product, product
from singa_py.kernels.program import Program, ceil_div
from singa_py.kernels.recurrence import GRU, LSTM, Cell, History
from singa_py.kernels.sums import sum_grains


def _weight_gradient(back: Backward, position: int, sums: np.ndarray, x: np.ndarray) -> np.ndarray:
    """From the gradient of x @ weight.T, a row for each step of each example."""
    out = back.buffer(position)
    # Made transposed, so that the larger operand is the one that is packed, and is read only once.
    transposed = back.program.buffer(*out.swapaxes(1, 2).shape)
    grain_product(back.program, transposed, x.transpose(2, 0, 1), sums, back.grain * x.shape[1])
    copy(back.program, out, transposed.swapaxes(1, 2))
    return out


@dataclass(frozen=True)
class _Recurrent(Op):
    name: str
    cell: Cell
    biases: tuple[int, ...]
    """Which of them follow the weights: 0 is bias_ih, and 1 bias_hh."""

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight_ih, weight_hh, *biases = inputs
        if len(x.shape) != 2:
            raise self.misfit(inputs, "it needs examples of (time, features)")
        units = weight_hh.shape[-1]
        sums = self.cell.gate_count * units
        if weight_hh != Dim((sums, units)):
            raise self.misfit(inputs, f"weight_hh must be one matrix of {(sums, units)}")
        if weight_ih != Dim((sums, x.shape[1])):
            raise self.misfit(inputs, f"weight_ih must be one matrix of {(sums, x.shape[1])}")
        if any(bias != Dim((sums,)) for bias in biases):
            raise self.misfit(inputs, f"a bias must be one vector of {sums}")
        return Dim((x.shape[0], units), x.batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        weight_ih, weight_hh, *given = (row_major(program, array[0]) for array in inputs[1:])
        biases = dict(zip(self.biases, given, strict=True))
        history = self.cell.forward(
            program, inputs[0], weight_ih, weight_hh, biases.get(0), biases.get(1)
        )
        return Result(history.states[:, 1:], (weight_ih, weight_hh, *history))

    def backward(self, back: Backward) -> Gradients:
        program, x, (weight_ih, weight_hh, *rest) = back.program, back.inputs[0], back.saved
        history = History(*rest)
        halves = self.cell.backward(program, back.gradient, weight_hh, history)
        rows = [half.reshape(-1, len(weight_hh)) for half in halves]
        out: list[np.ndarray | None] = [None] * len(back.inputs)
        if back.wanted[0]:
            out[0] = of_x = program.buffer(*x.shape)
            product(program, of_x, halves[0], weight_ih)
        for half, factor in enumerate((x, history.states[:, :-1])):
            if back.wanted[1 + half]:
                out[1 + half] = _weight_gradient(back, 1 + half, rows[half], factor)
        by_grain = None
        for position, half in enumerate(self.biases, start=3):
            if back.wanted[position]:
                if by_grain is None or halves[0] is not halves[1]:
                    by_grain = program.buffer(ceil_div(len(x), back.grain), len(weight_hh))
                    sum_grains(program, by_grain, rows[half], back.grain * x.shape[1])
                out[position] = total = back.buffer(position)
                sum_grains(program, total, by_grain, 1)
        return out


def _recur(cell: Cell, operands: Sequence[Expression], *biases: Expression | None) -> Expression:
    given = {half: bias for half, bias in enumerate(biases) if bias is not None}
    return apply(_Recurrent(cell.name, cell, tuple(given)), *operands, *given.values())


def lstm(
    x: Expression,
    weight_ih: Expression,
    weight_hh: Expression,
    bias_ih: Expression | None = None,
    bias_hh: Expression | None = None,
) -> Expression:
    """The states (time, units) of an LSTM that reads (time, features), from h = c = 0.

    As in PyTorch, the weights have 4 * units rows, for the gates i, f, g and o. A step is

        i, f, g, o = linear(x[t], weight_ih, bias_ih) + linear(h, weight_hh, bias_hh)
        c = fma(sigmoid(f), c, sigmoid(i) * tanh(g))
        h = sigmoid(o) * tanh(c)

    The gradient of a weight or bias adds a grain's examples in order, each from its first step.
    """
    return _recur(LSTM, (x, weight_ih, weight_hh), bias_ih, bias_hh)


def gru(
    x: Expression,
    weight_ih: Expression,
    weight_hh: Expression,
    bias_ih: Expression | None = None,
    bias_hh: Expression | None = None,
) -> Expression:
    """The states (time, units) of a GRU that reads (time, features), from h = 0.

    As in PyTorch, the weights have 3 * units rows, for the gates r, z and n. A step is

        xr, xz, xn = linear(x[t], weight_ih, bias_ih)
        hr, hz, hn = linear(h, weight_hh, bias_hh)
        n = tanh(fma(sigmoid(xr + hr), hn, xn))
        h = fma(sigmoid(xz + hz), h - n, n)

    The gradient of a weight or bias adds a grain's examples in order, each from its first step.
    """
    return _recur(GRU, (x, weight_ih, weight_hh), bias_ih, bias_hh)
