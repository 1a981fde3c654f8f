"""Keeps the batch size symbolic, where ordinary code would make a constant of it in a trace."""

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


LEN: dict[str, Any] = {"len": _length}
LEN_AND_INT = LEN | {"int": _SymbolicWhole("int", (), {})}
"""For a second try, because code may also use `int` as a type."""


@contextlib.contextmanager
def shadowed(
    module: torch.nn.Module, builtins: Mapping[str, Any], files: Collection[str]
) -> Iterator[None]:
    """Python's `len` and `int` must return plain numbers, so they are hidden from the user's code:
    in each file that defines a `forward`, and in `files`."""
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


def _recurrent_shapes(x: torch.Tensor, initial: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states, directions = initial if isinstance(initial, list) else [initial], 1 + options[-2]
    output = x.new_empty(*x.shape[:2], directions * states[0].size(2))
    return output, *(state.new_empty(state.shape) for state in states)


def _in_one_piece(name: str) -> Callable[..., Any]:
    """PyTorch finds a recurrent layer's shapes by tracing every step, which takes minutes for long
    sequences. So the trace gets an op of ours, with the same name and arguments."""
    schema = str(getattr(torch.ops.aten, name).input._schema)
    own, tags = f"{NAMESPACE}::{name}", [torch.Tag.nondeterministic_seeded]
    torch.library.define(own, schema[schema.index("(") :], tags=tags)
    torch.library.register_fake(own, _recurrent_shapes)

    def call(*args: Any) -> Any:
        is_packed = not isinstance(args[3], bool)
        return getattr(torch if is_packed else getattr(torch.ops, NAMESPACE), name)(*args)

    return call


NAMESPACE = "singa_py"
TRACEABLE: dict[str, Callable[..., Any]] = {
    "take_along_dim": _take_along_dim,
    **{name: _in_one_piece(name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}
"""What a trace calls in place of the functions of PyTorch's with these names."""
