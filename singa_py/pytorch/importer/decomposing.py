"""An op that has no rule is written with simpler ones, by our formula or by PyTorch's own."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from singa_py.pytorch.importer.rules.table import FORMULAS
from singa_py.pytorch.importer.tracing.stand_ins import NAMESPACE

_FUNCTIONAL_NAMES = {"normal_": "normal_functional"}


class TracedCall(NamedTuple):
    """An op on fake tensors, which have shapes and strides but no values."""

    op: Any
    args: Any
    kwargs: Any
    result: Any


def name_of(op: Any) -> str:
    name = str(op.overloadpacket.__name__)
    return name if op.namespace in ("aten", NAMESPACE) else f"{op.namespace}.{name}"


def entry_for(table: dict[str, Any], op: Any) -> Any:
    """A table's entry for one overload of an op, such as "max.dim", or else for all of them."""
    return table.get(f"{name_of(op)}.{op._overloadname}") or table.get(name_of(op))


def as_copy(op: Any) -> Callable[..., Any] | None:
    """An op that works in place, or has `out=`, as its plain form and then a copy."""
    name, outs = name_of(op), [x.name for x in op._schema.arguments if x.is_out]
    plain = _FUNCTIONAL_NAMES.get(name, name if outs else name.removesuffix("_"))
    if not (len(outs) == 1 or (plain != name and hasattr(torch.ops.aten, plain))):
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        target = kwargs.pop(outs[0]) if outs else args[0]
        if name == "bernoulli_" and len(args) == 1:
            args = (*args, 0.5)
        if name == "bernoulli_" and isinstance(args[1], torch.Tensor):
            args = (args[1].expand(target.shape),)
        return torch.ops.aten.copy_(target, getattr(torch.ops.aten, plain)(*args, **kwargs))

    return run


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    if formula := entry_for(FORMULAS, op):
        return formula  # type: ignore[no-any-return]
    if op._schema.is_mutable and (function := as_copy(op)):
        return function
    return op.decompose if op._can_decompose() else decomposition_table.get(op)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[TracedCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append(TracedCall(func, args, kwargs or {}, result))
        return result


def trace(
    function: Callable[..., Any], call: TracedCall, fake_mode: Any
) -> tuple[list[TracedCall], Any]:
    """The calls that `function` makes of the arguments of `call`, and what it returns.

    Below autograd, an op such as `linear` arrives whole, and so can still meet its rule.
    """
    with (
        fake_mode,
        # A failure gets our own message, so PyTorch need not log its traceback.
        patch.object(logging.getLogger(type(fake_mode).__module__), "disabled", True),
        enable_python_dispatcher(),
        torch._C._AutoDispatchBelowAutograd(),
        _Recording() as recording,
    ):
        result = function(*call.args, **call.kwargs)
    return recording.calls, result
