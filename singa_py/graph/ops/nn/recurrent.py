"""Recurrent layers over (time, features) examples, each as one op."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.matmul.product import grain_product, product
from singa_py.kernels.nn.recurrence import GRU, LSTM, Cell
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.program import ceil_div


def _weight_gradients(
    back: Backward, sums: np.ndarray, factors: np.ndarray, outs: list[tuple[np.ndarray, slice]]
) -> None:
    """Fill each array of `outs` with the gradient of the weights for its slice of the factors.

    `sums` is the gradient of the gates' sums. Like `factors`, it has a row per example and time.
    """
    program, (_, time, count) = back.program, sums.shape
    start, stop = min(span.start for _, span in outs), max(span.stop for _, span in outs)
    left = factors[:, :time, start:stop].transpose(2, 0, 1)
    # Made transposed, so that the larger operand is the one that is packed, and is read only once.
    parts = program.buffer(max(len(out) for out, _ in outs), stop - start, count)
    grain_product(program, parts, left, sums.reshape(-1, count), back.grain * time)
    for out, span in outs:
        own = parts[:, span.start - start : span.stop - start].mT
        if len(out) == len(own):
            copy(program, out.reshape(own.shape), own)
        else:  # a tied neighbour needed each grain's gradient
            sum_grains(program, out, row_major(program, own), 1)


def _bias_gradients(back: Backward, sums: np.ndarray, outs: list[np.ndarray]) -> None:
    """Add up `sums` directly. The product with the factors starts from +0, and would lose a -0."""
    batch, time, count = sums.shape
    by_grain = back.program.buffer(ceil_div(batch, back.grain), count)
    sum_grains(back.program, by_grain, sums.reshape(-1, count), back.grain * time)
    for out in outs:
        sum_grains(back.program, out, by_grain, 1)


@dataclass(frozen=True)
class _Recurrent(Op):
    name: str
    cell: Cell
    biases: tuple[int, ...]
    """Which biases follow the weights among the inputs: 0 is bias_ih, and 1 is bias_hh."""
    keeps_records: bool = True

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
        sums, units = weight_hh.shape
        biases = [np.full(sums, zero, np.float32) for zero in (-0.0, 0.0)]  # -0 + x is x
        for half, bias in zip(self.biases, given, strict=True):
            biases[half] = bias
        weights = [weight_hh, biases[1][:, None], weight_ih, biases[0][:, None]]
        factors, records = self.cell.forward(program, inputs[0], weights, self.keeps_records)
        return Result(factors[:, 1:, :units], (weight_ih, weight_hh, factors, records))

    def backward(self, back: Backward) -> Gradients:
        program, (weight_ih, weight_hh, factors, records) = back.program, back.saved
        halves = self.cell.backward(program, back.gradient, weight_hh, records)
        out = back.buffers()
        if out[0] is not None:
            product(program, out[0], halves[0], weight_ih)
        units, width = weight_hh.shape[1], factors.shape[2]
        spans = slice(units + 1, width - 1), slice(0, units)
        for served in [(0, 1)] if halves[0] is halves[1] else [(0,), (1,)]:
            sums, of_biases = halves[served[0]], zip(self.biases, out[3:], strict=True)
            if weights := [(x, spans[i]) for i in served if (x := out[1 + i]) is not None]:
                _weight_gradients(back, sums, factors, weights)
            if biases := [x for i, x in of_biases if i in served and x is not None]:
                _bias_gradients(back, sums, biases)
        return out

    def without_backward(self) -> Op:
        return replace(self, keeps_records=False)


def _apply_cell(
    cell: Cell, operands: Sequence[Expression], *biases: Expression | None
) -> Expression:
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
    return _apply_cell(LSTM, (x, weight_ih, weight_hh), bias_ih, bias_hh)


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
    return _apply_cell(GRU, (x, weight_ih, weight_hh), bias_ih, bias_hh)
