"""The layer that makes one value of a sequence."""

from typing import Literal

from singa_py import graph
from singa_py.graph import Expression
from singa_py.nn.layer import Layer
from singa_py.nn.scope import Scope


class TimePool(Layer, tag="time_pool", frozen=True):
    """One vector for each example of (time, features), whatever its length."""

    mode: Literal["mean", "max", "sum", "first", "last"] = "mean"
    """How the vectors of an example's times are combined, or which of them is kept."""
    _reads_time = True

    def _build(self, scope: Scope, x: Expression) -> Expression:
        if len(x.dim.shape) < 2:
            raise ValueError(f"time_pool of {x.dim}: it needs examples of (time, features)")
        if self.mode in ("first", "last"):
            return x[0 if self.mode == "first" else -1]
        return {"mean": graph.mean, "max": graph.max, "sum": graph.sum}[self.mode](x, 0)
