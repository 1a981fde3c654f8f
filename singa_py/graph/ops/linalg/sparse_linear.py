"""The product of sparse inputs with a layer's weight."""

from collections.abc import Sequence

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.matmul.sparse_product import SparseBatch, sparse_grain_product, sparse_product
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.runtime.program import Program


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
