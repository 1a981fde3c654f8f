"""Stand-ins for what a trace cannot follow, or follows only by fixing the batch size."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from singa_py.pytorch.importer.problems import is_users


def _length(x: Any) -> Any:
    return x.size(0) if isinstance(x, torch.Tensor) and x.ndim else len(x)


class _SymbolicWhole(type):
    """Stands for `int`, as in Swin's `int(windows.shape[0] / windows_per_image)`."""

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int)

    def __call__(cls, *args: Any) -> Any:
        if len(args) != 1 or not isinstance(x := args[0], (torch.SymInt, torch.SymFloat)):
            return int(*args)
        if len(symbols := x.node.expr.free_symbols) == 1:
            (batch,), environment = symbols, x.node.shape_env
            each = int(x.node.expr.subs(batch, 1))
            if all(int(x.node.expr.subs(batch, n)) == each * n for n in (2, 3, 1009)):
                return environment.create_symintnode(each * batch, hint=int(x.node.hint))
        return int(x)


class _SymbolicReal(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, float)

    def __call__(cls, x: Any = 0.0) -> Any:
        return torch.sym_float(x) if isinstance(x, torch.SymInt) else float(x)  # type: ignore[no-untyped-call]


def _range(*bounds: Any) -> Any:
    """For `x[range(len(x)), labels]`."""
    is_symbolic = any(isinstance(bound, torch.SymInt) for bound in bounds)
    return torch.arange(*bounds) if is_symbolic else range(*bounds)


LEN: dict[str, Any] = {"len": _length}
BUILTINS = LEN | {
    "int": _SymbolicWhole("int", (), {}),
    "float": _SymbolicReal("float", (), {}),
    "range": _range,
}
"""For a second try, because code may also use these as types."""


@contextlib.contextmanager
def shadowed(
    module: torch.nn.Module, builtins: Mapping[str, Any], files: Collection[str]
) -> Iterator[None]:
    """Python's own `len`, `int` and the like need plain numbers. So they are hidden in each file
    that defines a `forward`, and in `files`."""
    spaces = [getattr(type(part).forward, "__globals__", {}) for part in module.modules()]
    loaded = [getattr(x, "__dict__", {}) for x in list(sys.modules.values()) if files]
    added = []
    for names in spaces + [x for x in loaded if x.get("__file__") in files]:
        for name, stand_in in builtins.items():
            if name not in names and is_users(names.get("__file__") or ""):
                names[name] = stand_in
                added.append((names, name))
    try:
        yield
    finally:
        for names, name in added:
            del names[name]


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.flatten()[indices.flatten()]
    shape = list((input.narrow(dim, 0, 1) + indices).shape)
    indices, shape[dim] = indices.expand(shape), input.size(dim)
    return input.expand(shape).gather(dim, indices)


def _gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Any:
    """Without PyTorch's check that no variance is negative, which reads values."""
    var = var if isinstance(var, torch.Tensor) else torch.full_like(input, var)
    var = var if var.ndim == input.ndim else var[..., None]
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = 0.5 * (var.log() + (input - target).square() / var) + full * 0.9189385332046727
    return losses if reduction == "none" else getattr(losses, reduction)()


def _recurrent_shapes(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states, directions = initial if isinstance(initial, list) else [initial], 1 + options[-2]
    output = x.new_empty(*x.shape[:2], directions * states[0].size(2))
    return output, *(state.new_empty(state.shape) for state in states)


def _in_one_piece(name: str) -> Callable[..., Any]:
    """PyTorch finds a recurrent layer's shapes by tracing every step, which takes minutes for long
    sequences. So the trace gets an op of ours, with the same name and arguments."""
    schema = str(getattr(torch.ops.aten, name).input._schema)
    return _own_op(name, schema[schema.index("(") :], _recurrent_shapes)


def _own_op(name: str, schema: str, shapes: Callable[..., Any]) -> Callable[..., Any]:
    own = f"{NAMESPACE}::{name}"
    torch.library.define(own, schema, tags=[torch.Tag.nondeterministic_seeded])
    torch.library.register_fake(own, shapes)
    return getattr(getattr(torch.ops, NAMESPACE), name)  # type: ignore[no-any-return]


def _packed_shapes(x: torch.Tensor, _: Any, initial: Any, *options: Any) -> list[torch.Tensor]:
    return list(_recurrent_shapes(x, initial, options[-1], True))


NAMESPACE = "singa_py"
TRACEABLE: dict[str, Callable[..., Any]] = {
    "gaussian_nll_loss": _gaussian_nll_loss,
    "_packed_layer": _own_op(
        "_packed_layer",
        "(Tensor x, Tensor lengths, Tensor[] initial, Tensor[] weights, str kind, bool has_biases, "
        "bool bidirectional) -> Tensor[]",
        _packed_shapes,
    ),
    "take_along_dim": _take_along_dim,
    **{name: _in_one_piece(name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
"""What a trace calls in place of the functions of PyTorch's with these names."""
