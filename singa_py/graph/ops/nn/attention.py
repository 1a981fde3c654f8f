"""Multi-head self-attention, between its two projections."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.graph.ops import Backward, Dim, Expression, Gradients, Op, Program, Result, apply
from singa_py.kernels.matmul.product import batched_product, spaced_rows
from singa_py.kernels.nn.attention import mix, mix_transposed, weigh, weigh_gradient
from singa_py.kernels.pointwise.copies import row_major


def _row_products(program: Program, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = spaced_rows(program, *a.shape[:3], a.shape[2])
    batched_product(program, out, a, b.swapaxes(2, 3))
    return out


def _scale(queries: np.ndarray) -> float:
    return 1 / math.sqrt(queries.shape[3])  # IEEE 754 fixes a square root's bits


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

    def _by_head(self, x: np.ndarray, parts: int) -> np.ndarray:
        """Contiguous (batch, time, parts * width) as a view (parts, batch, heads, time, size)."""
        return x.reshape(*x.shape[:2], parts, self.heads, -1).transpose(2, 0, 3, 1, 4)

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        qkv = row_major(program, inputs[0])
        queries, keys, values = self._by_head(qkv, 3)
        weights = _row_products(program, queries, keys)
        weigh(program, weights, _scale(queries), self.causal)
        out = program.buffer(*qkv.shape[:2], qkv.shape[2] // 3)
        mix(program, self._by_head(out, 1)[0], weights, values, self.causal)
        return Result(out, (queries, keys, values, weights))

    def backward(self, back: Backward) -> Gradients:
        program, (queries, keys, values, weights) = back.program, back.saved
        (gradient,) = self._by_head(row_major(program, back.gradient), 1)
        out = program.buffer(*back.inputs[0].shape)
        of_queries, of_keys, of_values = self._by_head(out, 3)
        mix_transposed(program, of_values, weights, gradient, self.causal)
        of_scores = _row_products(program, gradient, values)
        weigh_gradient(program, of_scores, weights, _scale(queries), self.causal)
        mix(program, of_queries, of_scores, keys, self.causal)
        mix_transposed(program, of_keys, of_scores, queries, self.causal)
        return [out]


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
