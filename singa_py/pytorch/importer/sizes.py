"""PyTorch's symbolic sizes as whole numbers, in which `BATCH` stands for the batch size."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from singa_py.graph.op import Shape
from singa_py.pytorch.importer.problems import (
    MixesExamples,
    Place,
    Problem,
    ShapeFromValues,
    is_users,
)
from singa_py.pytorch.importer.values.layout import BATCH, has_batch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PROBES = (*range(2, 66), 128, 256, 1000, 1024, BATCH)


class Sizes:
    def __init__(self, inputs: Sequence[Any]) -> None:
        """`inputs` are the fake tensors of the module's arguments."""
        self._environment = inputs[0].fake_mode.shape_env
        self._batch = set(self._environment.backed_var_to_val)
        self.is_batch_fixed = not all(
            isinstance(x.shape[0], torch.SymInt) and x.shape[0].node.expr.free_symbols
            for x in inputs
        )
        self._learned: dict[Any, Any] = {}
        self._known: dict[Any, int] = {}

    def _at(self, expression: Any, batch: int) -> Any:
        learned = {
            symbol: x // BATCH * batch if isinstance(x, int) and has_batch(x) else x
            for symbol, x in self._learned.items()
        }
        return expression.subs(learned | dict.fromkeys(self._batch, batch))

    def is_known(self, size: Any) -> bool:
        symbols = size.node.expr.free_symbols if isinstance(size, SYMBOLIC) else set()
        return bool(symbols <= self._batch | self._learned.keys())

    def learn(self, size: Any, value: Any) -> None:
        """Export has made a symbol for a size that comes from values, but we know that size."""
        if not self.is_known(size) and size.node.expr.is_Symbol:
            self._learned[size.node.expr] = value

    def number(self, size: Any) -> Any:
        if not isinstance(size, SYMBOLIC):
            return size
        if (expression := size.node.expr) not in self._known:
            if not self.is_known(size):
                raise ShapeFromValues
            two, three, many = (self._at(expression, batch) for batch in (2, 3, BATCH))
            is_multiple = isinstance(size, torch.SymInt) and many * 6 == two * 3 * BATCH
            if not (two == three == many or (is_multiple and two * 3 == three * 2)):
                raise MixesExamples("picks some of them, or computes with their number")
            self._known[expression] = size.node.pytype(many)
        return self._known[expression]

    def as_operand(self, size: Any) -> tuple[float, int] | None:
        """(c, n) for a number that is c * batch ** n, where n is 1 or -1."""
        if isinstance(size, (torch.SymInt, torch.SymFloat)) and self.is_known(size):
            values = {batch: float(self._at(size.node.expr, batch)) for batch in (1, 2, 64, 4096)}
            for power in (1, -1):
                if values[1] and all(x == values[1] * n**power for n, x in values.items()):
                    return values[1], power
        return None

    def shape(self, x: Any) -> Shape:
        shape = tuple(map(self.number, x.shape))
        if sum(map(has_batch, shape)) > 1:
            raise MixesExamples(
                "pairs each example with every other",
                "Check its shapes: (batch,) and (batch, 1) broadcast to (batch, batch)",
            )
        return shape

    def problems(self, home: Place, fixed_by: tuple[Place | None, str] | None) -> Iterator[Problem]:
        """Where the user's code has relied on the size of the traced batch."""
        places = [
            Place(frame.filename, frame.lineno)
            for guard in self._environment.guards
            if (frame := guard.sloc.framework_loc)
            and is_users(getattr(frame, "filename", "<frozen"))
            if any(self._at(guard.expr, batch) == False for batch in _PROBES)  # noqa: E712 (SymPy)
        ]
        if fixed_by and not places:
            what = f"this use of {fixed_by[1]} holds only for one batch size"
            yield Problem(fixed_by[0] or home, what, "Check its shapes, or write it with other ops")
            return
        for place in places or [home] * self.is_batch_fixed:
            yield Problem(
                place,
                "this loops over the examples, or depends on how many there are",
                "Write it for a whole batch of any size, with x.size(0) or -1 in shapes",
            )
