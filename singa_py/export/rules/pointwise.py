"""Rules for ops that work on each element alone."""

import math

import numpy as np
from onnx import TensorProto

from singa_py.export.builder import Builder, Initializer, Operand, Value
from singa_py.export.rules.call import OpCall, Rule, each, with_rank


def _broadcast(b: Builder, call: OpCall) -> list[Operand]:
    operands = [with_rank(b, x, len(call.shape)) for x in call.operands]
    for place, bits in enumerate(call.op.numbers):
        if bits is not None:
            operands.insert(place, Initializer(np.frombuffer(bits, np.float32)))
    return operands


def _unary(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x)


def _binary(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, *_broadcast(b, call))


def _comparison(kind: str, b: Builder, call: OpCall) -> str:
    return b.add("Cast", _binary(kind, b, call), to=TensorProto.FLOAT)


def _not_equal(b: Builder, call: OpCall) -> str:
    return b.add("Sub", 1.0, _comparison("Equal", b, call))


def _where(b: Builder, call: OpCall) -> str:
    condition, chosen, other = _broadcast(b, call)
    return b.add("Where", b.add("Equal", condition, 0.0), other, chosen)


def _gated(b: Builder, x: Value, gate: str) -> str:
    return b.add("Mul", b.add("Mul", x, b.add("Add", gate, 1.0)), 0.5)


def _gelu(b: Builder, call: OpCall) -> str:
    return _gated(b, call.x, b.add("Erf", b.add("Div", call.x, math.sqrt(2))))


def _tanh_gelu(b: Builder, call: OpCall) -> str:
    cubic = b.add("Add", call.x, b.add("Mul", b.add("Pow", call.x, 3.0), 0.044715))
    return _gated(b, call.x, b.add("Tanh", b.add("Mul", cubic, math.sqrt(2 / math.pi))))


def _silu(b: Builder, call: OpCall) -> str:
    return b.add("Mul", call.x, b.add("Sigmoid", call.x))


def _with_alpha(kind: str, b: Builder, call: OpCall) -> str:
    return b.add(kind, call.x, alpha=np.frombuffer(call.op.numbers[1], np.float32).item())


def _huber_loss(b: Builder, call: OpCall) -> str:
    output, target, delta = _broadcast(b, call)
    size = b.add("Abs", b.add("Sub", output, target))
    limited = b.add("Min", size, delta)
    return b.add("Mul", limited, b.add("Sub", size, b.add("Mul", limited, 0.5)))


RULES: dict[str, Rule] = {
    **each(_unary, relu="Relu", tanh="Tanh", sigmoid="Sigmoid"),
    **each(_unary, exp="Exp", log="Log", sqrt="Sqrt", abs="Abs"),
    **each(_unary, sin="Sin", cos="Cos", erf="Erf", softplus="Softplus", stop_gradient="Identity"),
    **each(_unary, floor="Floor", hardswish="HardSwish", as_ids="Identity"),
    **each(_with_alpha, leaky_relu="LeakyRelu", elu="Elu"),
    **each(_binary, add="Add", sub="Sub", mul="Mul", div="Div", power="Pow"),
    **each(_binary, maximum="Max", minimum="Min"),
    **each(_comparison, less="Less", less_equal="LessOrEqual", equal="Equal"),
    "not_equal": _not_equal,
    "relu6": lambda b, call: b.add("Clip", call.x, 0.0, 6.0),
    "hardsigmoid": lambda b, call: b.add("HardSigmoid", call.x, alpha=1 / 6),
    "where": _where,
    "silu": _silu,
    "huber_loss": _huber_loss,
    "gelu": _gelu,
    "tanh_gelu": _tanh_gelu,
}
