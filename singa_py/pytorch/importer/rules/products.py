"""Matrix products"""

from dataclasses import replace
from typing import Any

import torch

from singa_py.graph.ops.axes import broadcast_shapes
from singa_py.pytorch.importer.rules import attention
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.batch_sums import SUM, taken
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.tensors import LazyTensor, common_lead, compact_shape

_SQUARINGS = 14


def _is_one_matrix(x: LazyTensor) -> bool:
    has_no_batch = not x.source.is_batched and not any(map(has_batch, x.shape[-2:]))
    return has_no_batch and all(map(x.repeats, range(x.ndim - 2)))


def _summed_over_examples(a: LazyTensor, b: LazyTensor) -> LazyTensor:
    """A product along the batch axis is the sum of each example's own."""
    common_lead([a, b])
    a, b = (LazyTensor.over(x.dense(), [*map(per_example, x.shape)]) for x in (a, b))
    return taken(replace(matmul(a, b), divisor=SUM))


def matmul(a: LazyTensor, b: LazyTensor, bias: LazyTensor | None = None) -> LazyTensor:
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(-1)).unflatten(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).unflatten(-2)
    if has_batch(a.shape[-1]):
        return _summed_over_examples(a, b) + (0 if bias is None else bias)
    leading = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    shape = (*leading, a.shape[-2], b.shape[-1])
    a, b = (x.expand(*leading, *x.shape[-2:]) for x in (a, b))
    if _is_one_matrix(b):
        outer = range(b.ndim - 2)
        if b.is_in_order and not b.mT.is_in_order:
            product = a.like(a.dense().then("matmul", b.dense(b.shape[-2:], outer)), shape)
            return product if bias is None else product + bias
        # Such as `x @ weight.T`, for which `linear` reads the weight as it lies.
        takes_bias = bias is not None and bias.shape == shape[-1:]
        own = bias.dense() if bias is not None and takes_bias else None
        product = a.like(a.dense().then("linear", b.mT.dense(b.mT.shape[-2:], outer), own), shape)
        return product if bias is None or takes_bias else product + bias
    lead, operands, repeated = common_lead([a, b]), [], set(range(len(leading)))
    for x in (a, b):
        axes = [axis for axis in range(len(leading)) if x.repeats(axis)]
        sizes = *compact_shape(leading, axes), *map(per_example, x.shape[-2:])
        operands.append(x.dense(sizes, axes))
        repeated.intersection_update(axes)
    product = LazyTensor.over(a.writer.emit("matmul", *operands), shape, lead, repeated)
    return product if bias is None else product + bias


@rule("matmul mm bmm mv dot vdot _sparse_mm.default")
def _matmul(call: AtenCall, a: LazyTensor, b: LazyTensor) -> LazyTensor:
    return attention.fused(a, b) or matmul(a, b)


@rule("linear")
def _linear(
    call: AtenCall, x: LazyTensor, weight: LazyTensor, bias: LazyTensor | None
) -> LazyTensor:
    if weight.ndim == 1:
        return matmul(x, weight) + (0 if bias is None else bias)
    return matmul(x, weight.mT, bias)


@rule("addmm")
def _addmm(
    call: AtenCall, bias: LazyTensor, a: LazyTensor, b: LazyTensor, beta: float, alpha: float
) -> Any:
    return matmul(a, b, bias) if beta == alpha == 1 else NotImplemented


@formula("bilinear")
def _bilinear(
    a: torch.Tensor, b: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    pairs = (a[..., :, None] * b[..., None, :]).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


@formula("cdist")
def _cdist(a: torch.Tensor, b: torch.Tensor, p: float = 2, _: Any = None) -> torch.Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], p, -1)  # type: ignore[no-any-return]


@formula("linalg_matrix_exp")
def _matrix_exp(x: torch.Tensor) -> torch.Tensor:
    """Of a matrix whose norm is at most 1,000."""
    # Scaling and squaring. The identity is added last, as it would round small terms away.
    x = x / 2**_SQUARINGS
    rest = x / 5
    for order in (4, 3, 2, 1):
        rest = (x + x @ rest) / order
    for _ in range(_SQUARINGS):
        rest = 2 * rest + rest @ rest
    return torch.add(rest, torch.eye(x.size(-1)))


@formula("linalg_householder_product")
def _householder_product(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    product = identity = torch.eye(*x.shape[-2:])
    vectors = x.tril(-1) + identity
    for i in reversed(range(scales.size(-1))):
        vector = vectors[..., i : i + 1]
        product = product - (scales[..., i, None, None] * vector) @ (vector.mT @ product)
    return product
