"""Multi-head self-attention, between its two projections."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.op import Backward, Dim, Gradients, Op, Result
from singa_py.kernels.attention import attend, attention_gradient
from singa_py.kernels.copies import row_major
from singa_py.kernels.program import Program


@dataclass(frozen=True)
class _Attention(Op):
    heads: int
    causal: bool
    name = "attention"

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        ((shape, batch),) = inputs
        if len(shape) != 2 or shape[1] % 3:
            raise self.misfit(inputs, "it needs examples of (time, 3 * width)")
        if self.heads < 1 or shape[1] // 3 % self.heads:
            raise self.misfit(inputs, f"a width of {shape[1] // 3} is not {self.heads} equal heads")
        return Dim((shape[0], shape[1] // 3), batch)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        qkv = row_major(program, inputs[0])
        out, weights = attend(program, qkv, self.heads, self.causal)
        return Result(out, (qkv, weights))

    def backward(self, back: Backward) -> Gradients:
        gradient, (qkv, weights) = row_major(back.program, back.gradient), back.saved
        return [attention_gradient(back.program, gradient, qkv, weights, self.causal)]


def attention(qkv: Expression, heads: int, causal: bool = True) -> Expression:
    """Self-attention from (time, 3 * width) to (time, width), as in `nn.MultiheadAttention`.

    A row of `qkv` holds the queries, keys and values, each cut into `heads` equal parts. For each
    head, position i attends to every position j, or if `causal` to those up to i:

        s[j] = q[i] @ k[j]
        e[j] = exp((s[j] - max(s)) * (1 / sqrt(width / heads)))
        out[i] = (e / sum(e)) @ v

    The products are chains in order, and the sum is in lanes. The gradients of keys and values
    are chains from the last position back. A masked position takes no part, even if it is NaN.
    """
    return apply(_Attention(operator.index(heads), bool(causal)), qkv)
