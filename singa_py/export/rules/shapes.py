"""Rules for ops that reduce, move or pick elements."""

import math

import numpy as np

from singa_py.export.builder import Builder, Initializer, Value
from singa_py.export.rules.call import OpCall, Rule, with_batch


def _sum(b: Builder, call: OpCall) -> str:
    return b.reshape(b.add("ReduceSum", call.x, call.op.axes), call.shape).name


def _max(b: Builder, call: OpCall) -> str:
    return b.reshape(b.add("ReduceMax", call.x, axes=call.op.axes), call.shape).name


def _cumsum(b: Builder, call: OpCall) -> str:
    return b.add("CumSum", call.x, Initializer.whole(call.op.axis + 1))


def _reshape(b: Builder, call: OpCall) -> str:
    return b.reshape(call.x, call.shape).name


def _transpose(b: Builder, call: OpCall) -> str:
    return b.add("Transpose", call.x, perm=[0, *(axis + 1 for axis in call.op.axes)])


def _parts(b: Builder, call: OpCall) -> list[Value]:
    batched = next(x for x in call.operands if isinstance(x, Value))
    return [with_batch(b, x, batched) for x in call.operands]


def _concat(b: Builder, call: OpCall) -> str:
    return b.add("Concat", *_parts(b, call), axis=call.op.axis + 1)


def _stack(b: Builder, call: OpCall) -> str:
    axis = call.op.axis + 1
    return b.add("Concat", *(b.add("Unsqueeze", x, [axis]) for x in _parts(b, call)), axis=axis)


def _index(b: Builder, call: OpCall) -> str:
    picks = [range(p, p + 1) if isinstance(p, int) else p for p in call.op.picks if p is not None]
    # A range that runs backwards through 0 stops below it, which ONNX would count from the end.
    stops = [p.stop if p.stop >= 0 else np.iinfo(np.int64).min for p in picks]
    starts, axes, steps = [p.start for p in picks], range(-len(picks), 0), [p.step for p in picks]
    return b.reshape(b.add("Slice", call.x, starts, stops, axes, steps), call.shape).name


def _take(b: Builder, call: OpCall) -> str:
    axis, (x, *ids) = call.op.axis, call.operands
    if not ids or isinstance(ids[0], Initializer):
        taken = b.add("Gather", x, ids[0] if ids else call.op.indices, axis=axis + 1)
        return b.reshape(taken, call.shape).name
    around = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    rows = b.add("Transpose", b.reshape(with_batch(b, x, ids[0]), around), perm=[0, 2, 1, 3])
    taken = b.add("GatherND", rows, b.reshape(ids[0], (math.prod(ids[0].shape), 1)), batch_dims=1)
    return b.reshape(b.add("Transpose", taken, perm=[0, 2, 1, 3]), call.shape).name


def _add_at(b: Builder, call: OpCall) -> str:
    x, ids = call.operands
    places = (1, x.shape[1], 1)
    ids = (
        b.reshape(ids, places) if isinstance(ids, Value) else Initializer(ids.array.reshape(places))
    )
    zeros = with_batch(b, Initializer(np.zeros(call.shape, np.float32)), call.x)
    spread = b.add("Expand", ids, b.add("Shape", x))
    return b.add("ScatterElements", zeros, spread, x, axis=2, reduction="add")


def _embedding(b: Builder, call: OpCall) -> str:
    table, ids = call.operands
    rows = Value(b.add("Gather", table, ids), ids.shape + table.shape[1:])
    return b.reshape(rows, call.shape).name


RULES: dict[str, Rule] = {
    "sum": _sum,
    "max": _max,
    "cumsum": _cumsum,
    "reshape": _reshape,
    "transpose": _transpose,
    "concat": _concat,
    "stack": _stack,
    "index": _index,
    "take": _take,
    "add_at": _add_at,
    "embedding": _embedding,
    "const_embedding": _embedding,
}
