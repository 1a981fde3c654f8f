"""The product of dense or sparse inputs with a layer's weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.lengths import Lengths
from singa_py.graph.op import WeightProduct
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.halves import is_half
from singa_py.kernels.indexing.rows import take_rows
from singa_py.kernels.matmul import row_product, skipping
from singa_py.kernels.matmul.product import Epilogue, grain_product, product, product_without_twins
from singa_py.kernels.matmul.sparse_product import SparseBatch, sparse_grain_product, sparse_product
from singa_py.kernels.matmul.twins import Twins
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.slopes import WithSlope
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.packed import PackedProgram, unpacked

_SMALLEST_SKIPPED = 1 << 15  # with a smaller weight, finding the zeros costs what it saves


def _as_rows(program: Program, x: np.ndarray) -> np.ndarray:
    return row_major(program, x).reshape(-1, x.shape[-1])


def _as_matrix(program: Program, weight: np.ndarray) -> np.ndarray:
    """A product also reads a weight in place that is stored input-first."""
    return weight[0] if weight[0].flags.f_contiguous else _as_rows(unpacked(program), weight)


def _twins_in(program: PackedProgram, x: np.ndarray) -> Twins | None:
    rows = program.rows
    return rows.twins if isinstance(rows, Lengths) and len(x) == rows.capacity else None


def _may_skip(weight: np.ndarray) -> bool:
    return weight.size >= _SMALLEST_SKIPPED and not is_half(weight)


@dataclass(frozen=True, kw_only=True)
class Linear(WeightProduct):
    """Only a plan sets these options, which leave a pass over the values to a product."""

    activation: WithSlope | None = None
    """One that it first applies to its input."""
    has_residual: bool = False
    """Whether it adds a last input to its result. That input's gradient is left to another op."""

    name = "linear"
    takes_halves = (1,)
    postpones_shared_gradients = True
    adds_earlier = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight, *bias = inputs
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1] or weight.batch > 1:
            raise self.misfit(inputs, f"the weight must be one matrix of {x.shape[-1]} columns")
        if bias and bias[0] != Dim(weight.shape[:1]):
            raise self.misfit(inputs, f"the bias must be one vector of {weight.shape[0]}")
        return Dim((*x.shape[:-1], weight.shape[0]), x.batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        residual = _as_rows(program, inputs[-1]) if self.has_residual else None
        x, weight = _as_rows(program, inputs[0]), _as_matrix(program, inputs[1])
        slopes: list[np.ndarray] = []
        if self.activation:
            x, *slopes = self.activation(program, x)
        out = program.buffer(len(x), len(weight))
        skips = self.zeros_in_input and _may_skip(weight)
        has_bias = len(inputs) - self.has_residual > 2
        bias = row_major(program, inputs[2])[0] if has_bias else None
        if skips:
            skipping.product(program, out, x, weight.T, bias, self.relu)
        elif not self.relu and row_product.suits(program, x, weight):
            row_product.row_product(program, out, x, weight, bias)
        elif isinstance(program, PackedProgram) and (twins := _twins_in(program, x)):
            epilogue = Epilogue(bias, self.relu, residual)
            product_without_twins(program, out, x, weight.T, epilogue, twins)
            take_rows(program, out, out, twins.originals)
            residual = None
        else:
            product(program, out, x, weight.T, bias, self.relu, residual)
            residual = None
        if residual is not None:
            elementwise.add.into(program, out, out, residual)
        return Result(out.reshape(*inputs[0].shape[:-1], -1), (x, weight, *slopes))

    def backward(self, back: Backward) -> Gradients:
        program, given = back.program, back.inputs[: len(back.inputs) - self.has_residual]
        saved = back.saved or (_as_rows(program, given[0]), _as_matrix(program, given[1]))
        x, weight, slopes = saved[0], saved[1], saved[2] if self.activation else None
        gradient = _as_rows(program, back.gradient)
        grain_rows = back.grain * len(x) // len(back.value)
        out = [back.buffer(i) if back.wanted[i] else None for i in range(len(given))]
        skips = self.zeros_in_gradient and weight.size >= _SMALLEST_SKIPPED
        if out[0] is not None:
            of_x, earlier = out[0].reshape(x.shape), back.earlier
            if skips and _may_skip(weight):
                skipping.product(program, of_x, gradient, weight)
                if slopes is not None:
                    elementwise.multiply.into(program, of_x, of_x, slopes)
            elif slopes is None and earlier is not None and not program.on_gpu:
                product(program, of_x, gradient, weight, None, False, _as_rows(program, earlier))
                earlier = None
            else:
                product(program, of_x, gradient, weight, None, False, None, slopes)
            if earlier is not None:
                elementwise.add.into(program, out[0], earlier, out[0])
        if out[1] is not None:
            if skips and skipping.pays_off(len(weight), grain_rows, x.shape[1]):
                skipping.grain_products(program, out[1][:, None], gradient.T, x[None], grain_rows)
            else:
                grain_product(program, out[1], gradient.T, x, grain_rows)
        if len(out) > 2 and out[2] is not None:
            sum_grains(program, out[2], gradient, grain_rows)
        return out


_LINEAR = Linear()


def linear(x: Expression, weight: Expression, bias: Expression | None = None) -> Expression:
    """x @ weight.T + bias along the last axis, with the weight in PyTorch's layout."""
    return apply(_LINEAR, x, weight) if bias is None else apply(_LINEAR, x, weight, bias)


class _SparseLinear(Op):
    name = "sparse_linear"
    is_data = True

    def __init__(self, x: SparseBatch) -> None:
        self.x = x

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        (weight,) = inputs
        if weight.shape[1:] != (self.x.width,) or weight.batch > 1:
            raise self.misfit(inputs, f"the weight must be one matrix of {self.x.width} columns")
        return Dim(weight.shape[:1], self.x.rows)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        weight = row_major(program, inputs[0])[0]
        out = program.buffer(self.x.rows, len(weight))
        sparse_product(program, out, self.x, weight)
        return Result(out)

    def backward(self, back: Backward) -> Gradients:
        out, gradient = back.buffer(0), row_major(back.program, back.gradient)
        sparse_grain_product(back.program, out, gradient, self.x, back.grain)
        return [out]


def sparse_linear(x: SparseBatch, weight: Expression, bias: Expression | None) -> Expression:
    """x @ weight.T + bias. The graph holds `x` by reference, and never as a dense array."""
    product = apply(_SparseLinear(x), weight)
    return product if bias is None else product + bias
