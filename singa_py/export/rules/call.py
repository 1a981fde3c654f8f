"""What a rule is given, and the steps that rules share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from singa_py.export.builder import Builder, Initializer, NotExportable, Operand, Value
from singa_py.export.time_axis import Time
from singa_py.graph.op import Shape


class OpCall(NamedTuple):
    """A graph node that depends on the examples. Its ids, if it has any, are the last operand."""

    op: Any
    operands: list[Operand]
    shape: Shape
    times: Sequence[Time | None] = ()
    """For the result and then each operand: its time axis if it is ragged. Such a value has an
    example for each token, of the shape (1, *rest)."""

    @property
    def time(self) -> Time:
        """The first of `times` that there is."""
        return next(time for time in self.times if time)

    @property
    def x(self) -> Value:
        """The first operand, for an op whose other operands are weights."""
        x = self.operands[0]
        if not isinstance(x, Value):
            raise NotExportable(f"the weights of its {self.op.name} depend on the examples.")
        return x

    @property
    def weights(self) -> list[Initializer]:
        weights = [x for x in self.operands[1:] if isinstance(x, Initializer)]
        if len(weights) < len(self.operands) - 1:
            raise NotExportable(f"the weights of its {self.op.name} depend on the examples.")
        return weights


Rule = Callable[[Builder, OpCall], str]
"""Adds ONNX nodes, and returns the name of the result, of shape (batch, *call.shape)."""


def each(rule: Callable[[str, Builder, OpCall], str], **kinds: str) -> dict[str, Rule]:
    return {name: functools.partial(rule, kind) for name, kind in kinds.items()}


def with_rank(b: Builder, x: Operand, rank: int) -> Operand:
    """Add leading axes, so that broadcasting cannot align an example's axis with a batch axis."""
    return b.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) if isinstance(x, Value) else x


def with_batch(b: Builder, x: Operand, batched: Value) -> Value:
    if isinstance(x, Value):
        return x
    shape = b.add("Concat", b.add("Shape", batched, end=1), x.shape, axis=0)
    return Value(b.add("Expand", x, shape), x.shape)
