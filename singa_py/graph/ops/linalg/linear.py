"""The product of dense or sparse inputs with a layer's weight."""

from collections.abc import Callable, Sequence

import numpy as np

from singa_py.graph.op import WeightProduct
from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.halves import is_half
from singa_py.kernels.matmul import row_product, skipping
from singa_py.kernels.matmul.product import grain_product, product
from singa_py.kernels.matmul.sparse_product import SparseBatch, sparse_grain_product, sparse_product
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.packed import unpacked

_SMALLEST_SKIPPED = 1 << 15  # with a smaller weight, finding the zeros costs what it saves


def _as_rows(program: Program, x: np.ndarray) -> np.ndarray:
    return row_major(program, x).reshape(-1, x.shape[-1])


def _as_matrix(program: Program, weight: np.ndarray) -> np.ndarray:
    """A product also reads a weight in place that is stored input-first."""
    return weight[0] if weight[0].flags.f_contiguous else _as_rows(unpacked(program), weight)


def _product_with(weight: np.ndarray, skips: bool) -> Callable[..., None]:
    return skipping.product if skips and not is_half(weight) else product


class _Linear(WeightProduct):
    name = "linear"
    takes_halves = (1,)
    postpones_shared_gradients = True

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        x, weight, *bias = inputs
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1] or weight.batch > 1:
            raise self.misfit(inputs, f"the weight must be one matrix of {x.shape[-1]} columns")
        if bias and bias[0] != Dim(weight.shape[:1]):
            raise self.misfit(inputs, f"the bias must be one vector of {weight.shape[0]}")
        return Dim((*x.shape[:-1], weight.shape[0]), x.batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        x, weight = _as_rows(program, inputs[0]), _as_matrix(program, inputs[1])
        out = program.buffer(len(x), len(weight))
        skips = self.zeros_in_input and weight.size >= _SMALLEST_SKIPPED
        term = row_major(program, inputs[2])[0] if len(inputs) > 2 else None
        if not (skips or self.relu) and row_product.suits(program, x, weight):
            row_product.row_product(program, out, x, weight, term)
        else:
            _product_with(weight, skips)(program, out, x, weight.T, term, self.relu)
        return Result(out.reshape(*inputs[0].shape[:-1], -1), (x, weight))

    def backward(self, back: Backward) -> Gradients:
        program = back.program
        given = back.inputs
        x, weight = back.saved or (_as_rows(program, given[0]), _as_matrix(program, given[1]))
        gradient = _as_rows(program, back.gradient)
        grain_rows = back.grain * len(x) // len(back.value)
        out = back.buffers()
        skips = self.zeros_in_gradient and weight.size >= _SMALLEST_SKIPPED
        if out[0] is not None:
            _product_with(weight, skips)(program, out[0].reshape(x.shape), gradient, weight)
        if out[1] is not None:
            if skips and skipping.pays_off(len(weight), grain_rows, x.shape[1]):
                skipping.grain_products(program, out[1][:, None], gradient.T, x[None], grain_rows)
            else:
                grain_product(program, out[1], gradient.T, x, grain_rows)
        if len(out) > 2 and out[2] is not None:
            sum_grains(program, out[2], gradient, grain_rows)
        return out


_LINEAR = _Linear()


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
