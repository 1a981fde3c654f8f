"""What a rule is. Its key is an ATen op's name, or one overload's, such as "max.dim".

A *rule* takes an `AtenCall` and then the op's arguments, in the order of its schema but without
those for types and devices. It returns a tensor for each result, or None for one that it cannot
give. A *formula* writes an op in PyTorch itself, where PyTorch's decomposition does not serve.
Either may return NotImplemented.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from singa_py.graph.op import Shape
from singa_py.pytorch.importer.values.writer import Writer

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
FORMULAS: dict[str, Callable[..., Any]] = {}
READS_ONLY_SHAPE: set[str] = set()
"""The ops, such as `zeros_like`, whose result does not depend on their first tensor's values."""


class AtenCall(NamedTuple):
    writer: Writer
    shape_of: Callable[[Any], Shape]
    results: Sequence[torch.Tensor]
    """Fake tensors."""
    types: Sequence[torch.dtype]
    """Those of the tensors among the arguments."""
    unused: Collection[int]
    """The positions of the results that nothing reads."""

    @property
    def shape(self) -> Shape:
        return self.shape_of(self.results[0])

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype


def _adding_to(table: dict[str, Any], names: str) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        assert table.keys().isdisjoint(names.split()), names
        table.update(dict.fromkeys(names.split(), function))
        return function

    return add


def rule(names: str, reads_only_shape: bool = False) -> Callable[[_Function], _Function]:
    """The first line of the function's docstring states its limits, for the list of ops."""
    READS_ONLY_SHAPE.update(names.split() if reads_only_shape else ())
    return _adding_to(RULES, names)


def formula(names: str) -> Callable[[_Function], _Function]:
    return _adding_to(FORMULAS, names)
