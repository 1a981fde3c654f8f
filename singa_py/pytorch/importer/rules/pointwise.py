"""Arithmetic, activations and comparisons"""

import math
from collections.abc import Callable
from typing import Any

import torch

from singa_py.pytorch.importer.rules.shapes import truncated
from singa_py.pytorch.importer.rules.table import AtenCall, formula, rule
from singa_py.pytorch.importer.values.tensors import LazyTensor, Operand, constant, pointwise, where


def _as_tensor(call: AtenCall, x: Operand) -> LazyTensor:
    return x if isinstance(x, LazyTensor) else constant(call.writer, float(x))


def _log1p(x: LazyTensor) -> LazyTensor:
    """The second term makes up for what rounding 1 + x has lost."""
    whole = x + 1
    lost = ((x - (whole - 1)) / whole).detach()
    return whole.map("log") + where(x.map("abs") < 0.5, lost, 0)


def _expm1(x: LazyTensor) -> LazyTensor:
    return (x * 0.5).map("tanh") * (x.map("exp") + 1)


def _asinh(x: LazyTensor) -> LazyTensor:
    """Of numbers from 0."""
    return _log1p(x + x * x / ((x * x + 1).map("sqrt") + 1))


def _round(x: LazyTensor) -> LazyTensor:
    """Halves go to the even neighbour."""
    below = x.map("floor")
    rest, is_odd = x - below, below - (below * 0.5).map("floor") * 2
    return below + where(rest.eq(0.5), is_odd, rest > 0.5)


def _atan(x: LazyTensor) -> LazyTensor:
    """The angle is halved three times, after which five terms of its series are enough."""
    x = x.map("maximum", -1e10).map("minimum", 1e10)
    for _ in range(3):
        x = x / ((x * x + 1).map("sqrt") + 1)
    square = x * x
    return x * ((((square * (8 / 9) - 8 / 7) * square + 8 / 5) * square - 8 / 3) * square + 8)


def _asin(x: LazyTensor) -> LazyTensor:
    return _atan(x / (((1 - x) * (1 + x)).map("sqrt") + 1)) * 2


_UNARY: dict[str, Callable[[LazyTensor], LazyTensor]] = {
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.map("sqrt"),
    "square": lambda x: x * x,
    "sign sgn": lambda x: (x > 0) - (x < 0),
    "ceil": lambda x: -(-x).map("floor"),
    "trunc": truncated,
    "round.default": _round,
    "exp2": lambda x: (x * 0.6931471805599453).map("exp"),
    "expm1": _expm1,
    "log2": lambda x: x.map("log") / 0.6931471805599453,
    "log10": lambda x: x.map("log") / 2.302585092994046,
    "log1p": _log1p,
    "log_sigmoid": lambda x: -(-x).map("softplus"),
    "erfc": lambda x: 1 - x.map("erf"),
    "tan": lambda x: x.map("sin") / x.map("cos"),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "cosh": lambda x: (x.map("exp") + (-x).map("exp")) * 0.5,
    "atanh": lambda x: (_log1p(x) - _log1p(-x)) * 0.5,
    "asinh": lambda x: where(x < 0, -_asinh(where(x < 0, -x, 0)), _asinh(where(x < 0, 0, x))),
    "atan": _atan,
    "asin": _asin,
    "acos": lambda x: math.pi / 2 - _asin(x),
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: x.map("abs").eq(math.inf),
    "logical_not": lambda x: x.eq(0),
}
_AS_IN_GRAPH = (
    "abs cos erf exp floor hardsigmoid hardswish log relu relu6 sigmoid silu sin sqrt tanh"
)

_BINARY: dict[str, Callable[[LazyTensor, Any], LazyTensor]] = {
    "mul": lambda a, b: a * b,
    "hypot": lambda a, b: (a * a + b * b).map("sqrt"),
    "floor_divide": lambda a, b: (a / b).map("floor"),
    "remainder": lambda a, b: a - (a / b).map("floor") * b,
    "fmod": lambda a, b: a - truncated(a / b) * b,
    "eq": lambda a, b: a.eq(b),
    "ne": lambda a, b: a.ne(b),
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "logical_and": lambda a, b: where(a, b.ne(0), 0),
    "logical_or": lambda a, b: where(a, 1, b.ne(0)),
    "logical_xor": lambda a, b: a.eq(0).ne(b.eq(0)),
}

for _name in _AS_IN_GRAPH.split():
    rule(_name)(lambda call, x, op=_name: x.map(op))
for _name, _unary in _UNARY.items():
    rule(_name)(lambda call, x, function=_unary: function(x))
for _name, _binary in _BINARY.items():
    rule(_name)(lambda call, a, b, function=_binary: function(_as_tensor(call, a), b))


@rule("lt")
def _less(call: AtenCall, a: LazyTensor, b: Operand) -> LazyTensor:
    # Many models skip a layer `if torch.rand([]) < p`, which is no branch at all when p is 0.
    is_uniform = a.source.unshaped.pattern == "uniform"
    if is_uniform and not isinstance(b, LazyTensor) and b <= 0:
        return constant(call.writer, False).expand(*call.shape)
    return a < b


@rule("add")
def _add(call: AtenCall, a: Operand, b: Operand, alpha: float = 1) -> LazyTensor:
    result = _as_tensor(call, a) + b * alpha
    return result.ne(0) if call.dtype == torch.bool else result


@rule("sub")
def _sub(call: AtenCall, a: Operand, b: Operand, alpha: float = 1) -> LazyTensor:
    return _as_tensor(call, a) - b * alpha


@rule("rsub")
def _rsub(call: AtenCall, a: Operand, b: Operand, alpha: float = 1) -> LazyTensor:
    return _sub(call, b, a, alpha)


@rule("div")
def _div(call: AtenCall, a: Operand, b: Operand, rounding: str | None = None) -> LazyTensor:
    x = _as_tensor(call, a) / b
    return x if rounding is None else x.map("floor") if rounding == "floor" else truncated(x)


@rule("pow")
def _pow(call: AtenCall, x: Operand, exponent: Operand) -> LazyTensor:
    x, exponent = _as_tensor(call, x), _as_tensor(call, exponent)
    if exponent.number is not None:
        return x.map("power", exponent.number).expand(*call.shape)
    size = (where(x.eq(0), 1, x.map("abs")).map("log") * exponent).map("exp")
    is_odd = exponent - (exponent * 0.5).map("floor") * 2
    sign = where(x < 0, where(is_odd.eq(0), 1, where(is_odd.eq(1), -1, math.nan)), 1)
    at_zero = where(exponent > 0, 0, where(exponent < 0, math.inf, 1))
    result = where(x.eq(0), at_zero, size * sign)
    return result if call.dtype.is_floating_point else _round(result)


@rule("atan2")
def _atan2(call: AtenCall, y: LazyTensor, x: LazyTensor) -> LazyTensor:
    is_flat = y.map("abs") <= x.map("abs")
    larger = where(is_flat, x, y)
    angle = _atan(where(is_flat, y, x) / where(larger.eq(0), 1, larger))
    half_turn = where(y < 0, -math.pi, math.pi)
    return where(is_flat, angle + where(x < 0, half_turn, 0), half_turn * 0.5 - angle)


def _on_booleans(function: Callable[..., LazyTensor]) -> Callable[..., Any]:
    def apply(call: AtenCall, *operands: Operand) -> Any:
        """Of booleans."""
        tensors = [_as_tensor(call, x) for x in operands]
        return function(*tensors) if call.dtype == torch.bool else NotImplemented

    return apply


rule("bitwise_and")(_on_booleans(lambda a, b: a * b))
rule("bitwise_or")(_on_booleans(lambda a, b: pointwise("maximum", a, b)))
rule("bitwise_xor")(_on_booleans(LazyTensor.ne))
rule("bitwise_not")(_on_booleans(lambda x: x.eq(0)))


@rule("where.self where.Scalar where.ScalarSelf where.ScalarOther")
def _where(call: AtenCall, condition: LazyTensor, a: Operand, b: Operand) -> LazyTensor:
    return where(condition, a, b)


@rule("masked_fill")
def _masked_fill(call: AtenCall, x: LazyTensor, mask: LazyTensor, value: Operand) -> LazyTensor:
    return where(mask, value, x)


def _extreme(op: str) -> Callable[..., LazyTensor]:
    def apply(call: AtenCall, a: LazyTensor, b: LazyTensor) -> LazyTensor:
        chosen = pointwise(op, a, b)
        if not chosen.source.needs_gradient:
            return chosen
        return where(a.eq(b), a * 0.5 + b * 0.5, chosen)  # PyTorch shares a tie's gradient

    return apply


rule("maximum")(_extreme("maximum"))
rule("minimum")(_extreme("minimum"))


@rule("clamp clamp_min")
def _clamp(
    call: AtenCall, x: LazyTensor, low: Operand | None, high: Operand | None = None
) -> LazyTensor:
    x = x if low is None else pointwise("maximum", x, low)
    return x if high is None else pointwise("minimum", x, high)


@rule("clamp_max")
def _clamp_max(call: AtenCall, x: LazyTensor, high: Operand) -> LazyTensor:
    return pointwise("minimum", x, high)


@rule("hardtanh")
def _hardtanh(call: AtenCall, x: LazyTensor, low: float, high: float) -> LazyTensor:
    if (low, high) == (0, 6):
        return x.map("relu6")
    return pointwise("minimum", high, pointwise("maximum", low, x))  # no gradient at either end


@rule("gelu")
def _gelu(call: AtenCall, x: LazyTensor, approximate: str) -> LazyTensor:
    return x.map("gelu", approximate=approximate)


@rule("leaky_relu")
def _leaky_relu(call: AtenCall, x: LazyTensor, slope: float) -> LazyTensor:
    return x.map("leaky_relu", slope)


@rule("elu")
def _elu(call: AtenCall, x: LazyTensor, alpha: float, scale: float, stretch: float) -> LazyTensor:
    below = x if stretch == 1 else where(x > 0, x, x * stretch)
    return below.map("elu", alpha) * scale if stretch > 0 else NotImplemented


@rule("celu")
def _celu(call: AtenCall, x: LazyTensor, alpha: float) -> LazyTensor:
    return _elu(call, x, alpha, 1, 1 / alpha)


@rule("softplus")
def _softplus(call: AtenCall, x: LazyTensor, beta: float, threshold: float) -> LazyTensor:
    smooth = x.map("softplus", beta)
    # From 17 on, the two sides are the same float32.
    return smooth if threshold >= 17 else where(x * beta > threshold, x, smooth)


@formula("fill")
def _fill(x: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(x.dtype).expand(x.shape).clone()
    return torch.full_like(x, value)


@formula("logaddexp")
def _logaddexp(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(a, b), -1).logsumexp(-1)  # type: ignore[no-untyped-call]


@formula("bucketize.Tensor")
def _bucketize(
    x: torch.Tensor, edges: torch.Tensor, out_int32: bool = False, right: bool = False
) -> torch.Tensor:
    return (x[..., None] >= edges if right else x[..., None] > edges).sum(-1)


@formula("searchsorted.Tensor")
def _searchsorted(edges: torch.Tensor, x: torch.Tensor, **options: Any) -> Any:
    if options.get("sorter") is not None:
        return NotImplemented
    right = options.get("right", False) or options.get("side") == "right"
    return _bucketize(x, edges.unsqueeze(-2), right=right)
