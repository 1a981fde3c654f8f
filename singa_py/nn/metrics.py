"""A tally holds all that is summed over grains besides gradients, as one float64 array.

First come the model's terms, then for each running tensor its weighted sum and that sum's weight.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from singa_py.kernels.pointwise.sums import metric_sums
from singa_py.kernels.runtime.program import Program, ceil_div
from singa_py.nn.declarations import Declarations

DIVISORS = ("weight", "metric_weight")


def sums_by_grain(
    program: Program, terms: Sequence[np.ndarray], rows: int, grain: int
) -> np.ndarray:
    """(terms, grains), which `program` fills with each term's sum over each grain of `rows`."""
    program.name_calls("metrics")
    sums = np.empty((len(terms), ceil_div(rows, grain)))
    for out, term in zip(sums, terms, strict=True):
        # The terms of a single grain may have any batch size.
        metric_sums(program, out, term, grain if rows > grain else len(term))
    return sums


class MetricLayout:
    """The layout of one model's tallies, and what they mean."""

    def __init__(self, names: list[str], declarations: Declarations) -> None:
        self.names = names
        self.metric_names = [name for name in names if name not in DIVISORS]
        self.rmse_unit = 1.0
        """What one unit of the model's targets is in the user's."""
        self._running = declarations.of_kind("running")
        self._spans = declarations.spans("running")
        self._weights_start = len(names) + declarations.size("running")
        self.size = self._weights_start + len(self._running)

    def make(
        self, sums: Sequence[float], moves: Iterable[tuple[str, np.ndarray, int]] = ()
    ) -> np.ndarray:
        metrics = np.zeros(self.size)
        metrics[: len(self.names)] = sums
        for name, value, weight in moves:
            metrics[len(self.names) :][self._spans[name]] += (
                value.ravel().astype(np.float64) * weight
            )
            metrics[self._weights_start + list(self._running).index(name)] += weight
        return metrics

    def weight(self, metrics: np.ndarray) -> float:
        """What the loss and the gradient are divided by. A batch all masked has a loss of 0."""
        return float(metrics[self.names.index("weight")]) or 1.0

    def metrics(self, metrics: np.ndarray) -> dict[str, float]:
        """The mean of each term. That of one named rmse is of squares, and is given as its root."""
        sums = dict(zip(self.names, metrics[: len(self.names)].tolist(), strict=True))
        divisor = sums.get("metric_weight", sums["weight"]) or 1.0
        means = {name: sums[name] / divisor for name in self.metric_names}
        means["loss"] = sums["loss"] / self.weight(metrics)
        if means.get("rmse", 0) > 0:
            means["rmse"] = math.sqrt(means["rmse"]) * self.rmse_unit
        return means

    def moved(
        self, running: np.ndarray, metrics: np.ndarray, all_the_way: bool = False
    ) -> np.ndarray:
        """The running tensors, each moved towards the weighted mean of a step's statistics."""
        sums, weights, moved = (
            metrics[len(self.names) :],
            metrics[self._weights_start :],
            running.copy(),
        )
        for (name, span), weight in zip(self._spans.items(), weights, strict=True):
            if weight:
                way = sums[span] / weight - running[span]
                share = 1.0 if all_the_way else self._running[name].momentum
                moved[span] = running[span] + share * way
        return moved
