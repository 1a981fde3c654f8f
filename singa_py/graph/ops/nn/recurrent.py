"""Recurrent layers over (time, features) examples, each direction of a layer as one op."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from singa_py.graph.lengths import Lengths
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.graph.ops.axes import dim_of
from singa_py.kernels.matmul.product import grain_product, product
from singa_py.kernels.nn.recurrence import (
    GRU,
    LSTM,
    Cell,
    LookedUp,
    SumGradients,
    kept_gradient,
    state_gradient,
)
from singa_py.kernels.nn.sequences import Steps, as_rows, for_each_example
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy, row_major
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.packed import unpacked
from singa_py.kernels.runtime.program import ceil_div

_HALVES = ("ih", "hh")
_INITIAL = ("state", "cell")


def _weight_gradients(
    tokens: Program,
    grain_rows: int,
    sums: np.ndarray,
    factors: np.ndarray,
    outs: list[tuple[np.ndarray, slice]],
) -> None:
    """Fill each array of `outs` with the gradient of the weights for its slice of the factors.

    `sums` is the gradient of the gates' sums. Like `factors`, it has a row for each token.
    """
    program = unpacked(tokens)
    start, stop = min(span.start for _, span in outs), max(span.stop for _, span in outs)
    # Made transposed, so that the larger operand is the one that is packed, and is read only once.
    parts = program.buffer(max(len(out) for out, _ in outs), stop - start, sums.shape[1])
    grain_product(tokens, parts, factors[:, start:stop].T, sums, grain_rows)
    for out, span in outs:
        own = parts[:, span.start - start : span.stop - start].mT
        if len(out) == len(own):
            copy(program, out.reshape(own.shape), own)
        else:  # a tied neighbour needed each grain's gradient
            sum_grains(program, out, row_major(program, own), 1)


def _bias_gradients(
    tokens: Program, grain_rows: int, grains: int, sums: np.ndarray, outs: list[np.ndarray]
) -> None:
    """Add up `sums` directly. The product with the factors starts from +0, and would lose a -0."""
    by_grain = tokens.buffer(grains, sums.shape[1])
    sum_grains(tokens, by_grain, sums, grain_rows)
    for out in outs:
        sum_grains(unpacked(tokens), out, by_grain, 1)


@dataclass(frozen=True)
class Recurrent(Op):
    name: str
    cell: Cell
    roles: tuple[str, ...]
    """The name of each input: x, weight_ih, weight_hh, and those of the others that it has."""
    reverse: bool
    with_cells: bool
    lengths: Lengths | None
    keeps_records: bool = True
    looked_up: LookedUp | None = field(default=None, compare=False)
    """Only a plan sets this."""
    reads_lengths = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight_ih, weight_hh, *others = inputs
        if len(x.shape) != 2:
            raise self.misfit(inputs, "it needs examples of (time, features)")
        if any(dim.lengths for dim in inputs[1:]):
            raise self.misfit(inputs, "only its first operand may be ragged")
        units = weight_hh.shape[-1]
        sums = self.cell.gate_count * units
        if weight_hh != Dim((sums, units)):
            raise self.misfit(inputs, f"weight_hh must be one matrix of {(sums, units)}")
        if weight_ih != Dim((sums, x.shape[1])):
            raise self.misfit(inputs, f"weight_ih must be one matrix of {(sums, x.shape[1])}")
        for role, dim in zip(self.roles[3:], others, strict=True):
            if role in _INITIAL and dim.shape != (units,):
                raise self.misfit(inputs, f"the initial {role} must be a vector of {units}")
            if role not in _INITIAL and dim != Dim((sums,)):
                raise self.misfit(inputs, f"a bias must be one vector of {sums}")
        batch = self.common_batch(inputs)
        if x.lengths and x.batch != batch:
            raise self.misfit(inputs, "the ragged operand needs the whole batch")
        return Dim((x.shape[0], units * (1 + self.with_cells)), batch)

    def _steps(self, program: Program, inputs: Sequence[np.ndarray]) -> Steps:
        if self.lengths is None:
            return Steps.even(max(map(len, inputs)), inputs[0].shape[1], self.reverse)
        return Steps.following(program, self.lengths, self.reverse)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        given, steps = dict(zip(self.roles, inputs, strict=True)), self._steps(program, inputs)
        weight_ih, weight_hh = (row_major(program, array[0]) for array in inputs[1:3])
        bias_ih, bias_hh = (
            row_major(program, given[role][0])[:, None]
            if role in given
            else np.full((len(weight_hh), 1), zero, np.float32)
            for role, zero in (("bias_ih", -0.0), ("bias_hh", 0.0))  # -0 + x is x
        )
        x = inputs[0] if self.lengths else for_each_example(inputs[0], steps.batch)
        out, factors, records = self.cell.forward(
            self.lengths.program(program) if self.lengths else program,
            steps,
            x,
            [weight_hh, bias_hh, weight_ih, bias_ih],
            given.get("state"),
            given.get(self._kept),
            with_cells=self.with_cells,
            keeps_records=self.keeps_records,
            looked_up=self.looked_up,
        )
        return Result(out.reshape(*x.shape[:2], -1), (weight_ih, weight_hh, factors, records))

    @property
    def _kept(self) -> str:
        """The input that begins what the records keep from step to step."""
        return "cell" if self.cell is LSTM else "state"

    def backward(self, back: Backward) -> Gradients:
        program, (weight_ih, weight_hh, factors, records) = back.program, back.saved
        steps, (examples, time, _) = self._steps(program, back.inputs), back.gradient.shape
        tokens = self.lengths.program(program, back.grain) if self.lengths else program
        sums = self.cell.backward(
            program, steps, as_rows(tokens, back.gradient), weight_hh, records
        )
        wanted = {role: i for i, role in enumerate(self.roles) if back.wanted[i]}
        out = {role: back.buffer(i) for role, i in wanted.items() if role.endswith(_HALVES)}
        if "x" in wanted:
            each = program.buffer(examples, time, weight_ih.shape[1])
            product(tokens, each.reshape(len(factors), -1), sums.of_input, weight_ih)
            out["x"] = back.over_batch(0, each)
        for role in _INITIAL:
            if role in wanted:
                each = self._initial_gradient(program, steps, role, sums, weight_hh)
                out[role] = back.over_batch(wanted[role], each)

        units, width = weight_hh.shape[1], factors.shape[1]
        spans = {"ih": slice(units + 1, width - 1), "hh": slice(0, units)}
        grain_rows = len(factors) if self.lengths else back.grain * time
        served = [(sums.of_input, _HALVES[:1]), (sums.of_state, _HALVES[1:])]
        for own, halves in [(sums.of_input, _HALVES)] if sums.are_one else served:
            if weights := [(out[f"weight_{x}"], spans[x]) for x in halves if f"weight_{x}" in out]:
                _weight_gradients(tokens, grain_rows, own, factors, weights)
            if biases := [out[f"bias_{x}"] for x in halves if f"bias_{x}" in out]:
                _bias_gradients(tokens, grain_rows, ceil_div(steps.batch, back.grain), own, biases)
        return [out.get(role) for role in self.roles]

    def _initial_gradient(
        self, program: Program, steps: Steps, role: str, sums: SumGradients, weight_hh: np.ndarray
    ) -> np.ndarray:
        parts = []
        if role == "state":
            parts.append(state_gradient(program, steps, sums.of_state, weight_hh))
        if role == self._kept:
            parts.append(kept_gradient(program, steps, sums.carried, weight_hh.shape[1]))
        return parts[0] if len(parts) == 1 else elementwise.add(program, *parts)

    def without_backward(self) -> Op:
        return replace(self, keeps_records=False)


def _apply_cell(
    kind: Cell,
    operands: Sequence[Expression],
    reverse: bool,
    with_cells: bool = False,
    **optional: Expression | None,
) -> Expression:
    given = {role: x for role, x in optional.items() if x is not None}
    roles, lengths = ("x", "weight_ih", "weight_hh", *given), dim_of(operands[0]).lengths
    op = Recurrent(kind.name, kind, roles, bool(reverse), bool(with_cells), lengths)
    return apply(op, *operands, *given.values())


def lstm(
    x: Expression,
    weight_ih: Expression,
    weight_hh: Expression,
    bias_ih: Expression | None = None,
    bias_hh: Expression | None = None,
    *,
    state: Expression | None = None,
    cell: Expression | None = None,
    reverse: bool = False,
    with_cells: bool = False,
) -> Expression:
    """The states (time, units) of an LSTM that reads (time, features).

    As in PyTorch, the weights have 4 * units rows, for the gates i, f, g and o. A step is

        i, f, g, o = linear(x[t], weight_ih, bias_ih) + linear(h, weight_hh, bias_hh)
        c = fma(sigmoid(f), c, sigmoid(i) * tanh(g))
        h = sigmoid(o) * tanh(c)

    h starts as `state` and c as `cell`, which are by default zeros. With `reverse` it reads each
    example from its end, so that the final state is at time 0. With `with_cells`, each row of the
    result is h and then c.

    The gradient of a weight or bias adds a grain's examples in order, each from time 0.
    """
    given = {"bias_ih": bias_ih, "bias_hh": bias_hh, "state": state, "cell": cell}
    return _apply_cell(LSTM, (x, weight_ih, weight_hh), reverse, with_cells, **given)


def gru(
    x: Expression,
    weight_ih: Expression,
    weight_hh: Expression,
    bias_ih: Expression | None = None,
    bias_hh: Expression | None = None,
    *,
    state: Expression | None = None,
    reverse: bool = False,
) -> Expression:
    """The states (time, units) of a GRU that reads (time, features).

    As in PyTorch, the weights have 3 * units rows, for the gates r, z and n. A step is

        xr, xz, xn = linear(x[t], weight_ih, bias_ih)
        hr, hz, hn = linear(h, weight_hh, bias_hh)
        n = tanh(fma(sigmoid(xr + hr), hn, xn))
        h = fma(sigmoid(xz + hz), h - n, n)

    `state`, `reverse` and the order of the gradients are as for `lstm`.
    """
    given = {"bias_ih": bias_ih, "bias_hh": bias_hh, "state": state}
    return _apply_cell(GRU, (x, weight_ih, weight_hh), reverse, False, **given)
