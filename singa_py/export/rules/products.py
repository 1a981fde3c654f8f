"""Rules for matrix products."""

from singa_py.export.builder import Builder, Value
from singa_py.export.rules.call import OpCall, Rule, with_rank


def _linear(b: Builder, call: OpCall) -> str:
    # Gemm takes the weight as it is stored, so an embedding can share it.
    rows = b.add("Gemm", b.reshape(call.x, call.x.shape[-1:]), *call.weights, transB=1)
    return b.reshape(Value(rows, call.shape[-1:]), call.shape).name


def _matmul(b: Builder, call: OpCall) -> str:
    left, right = call.operands
    if isinstance(right, Value) and len(right.shape) == 1:
        right = b.reshape(right, (*right.shape, 1))
    rank = max(2, len(left.shape), len(right.shape))
    product = b.add("MatMul", with_rank(b, left, rank), with_rank(b, right, rank))
    return b.reshape(product, call.shape).name


RULES: dict[str, Rule] = {"linear": _linear, "matmul": _matmul}
