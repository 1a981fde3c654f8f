"""Rules for the ops between ragged values and values for each example."""

import math

from onnx import TensorProto

from singa_py.export.builder import Builder, Initializer, Value
from singa_py.export.rules.call import OpCall, Rule, with_batch


def _sum(b: Builder, call: OpCall) -> str:
    return b.add("ReduceSum", call.time.padded(call.x), [1])


def _max(b: Builder, call: OpCall) -> str:
    return b.add("ReduceMax", call.time.padded(call.x, -math.inf), axes=[1])


def _end(b: Builder, call: OpCall) -> str:
    rows = call.time.starts
    if call.op.is_last:
        rows = b.add("Add", rows, b.add("Sub", call.time.counts, Initializer.whole(1)))
    return b.add("Gather", call.x, rows)


def _counts(b: Builder, call: OpCall) -> str:
    return b.reshape(b.add("Cast", call.time.counts, to=TensorProto.FLOAT), (1,)).name


def _repeat(b: Builder, call: OpCall) -> str:
    each = with_batch(b, call.operands[0], Value(call.time.counts, ()))
    return b.reshape(b.add("Gather", each, call.time.examples), call.shape).name


RULES: dict[str, Rule] = {
    "sum_over_time": _sum,
    "max_over_time": _max,
    "end_of_time": _end,
    "token_counts": _counts,
    "repeat_over_time": _repeat,
}
