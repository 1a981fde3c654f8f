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
    shape = list(torch.broadcast_shapes(input.narrow(dim, 0, 1).shape, indices.shape))
    indices, shape[dim] = indices.expand(shape), input.size(dim)
    return input.expand(shape).gather(dim, indices)


TRACEABLE: dict[str, Callable[..., Any]] = {"take_along_dim": _take_along_dim}
"""PyTorch's own forms of these would fix the batch size."""
