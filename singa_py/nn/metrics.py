"""Metric sums: all that is added over grains besides gradients, as one float64 array.

The array begins with the model's terms (the loss, its weight and the metrics). Then come the
weighted sums of each running statistic, and last the weight of each of those sums.
"""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from singa_py.kernels.pointwise.sums import metric_sums
from singa_py.kernels.runtime.program import Program, ceil_div
from singa_py.nn.declarations import Declarations

DIVISORS = ("weight", "metric_weight")
RECORDED = {
    *("step", "lr", "gradient_norm", "validation", "test", "grains", "seconds", "worker_seconds"),
    *("count", "notes"),
}
"""The keys that stand beside a model's metrics in metrics.jsonl, result.json and `evaluate`."""
SCORED = re.compile(r"mae|pairs|auc|baseline_accuracy|by_class|confusion|top_[0-9]+_accuracy")
"""The keys that `evaluate` adds if the model has an output and the data says what it means."""


def sums_by_grain(
    program: Program, terms: Sequence[np.ndarray], rows: int, grain: int
) -> np.ndarray:
    """An array (terms, grains), which `program` fills with each term's sum over each grain."""
    program.name_calls("metrics")
    sums = np.empty((len(terms), ceil_div(rows, grain)))
    for out, term in zip(sums, terms, strict=True):
        # The terms of a single grain may have any batch size.
        metric_sums(program, out, term, grain if rows > grain else len(term))
    return sums


class MetricLayout:
    """Where things lie in one model's metric sums, and what they mean."""

    def __init__(self, names: list[str], declarations: Declarations) -> None:
        self.names = names
        self.metric_names = [name for name in names if name not in DIVISORS]
        self.weight_index = names.index("weight")
        self.rmse_unit = 1.0
        """The size of one unit of the model's targets, in the user's units."""
        self.target_units: dict[str, float] = {}
        """Likewise for each of several targets, by the name of its rmse."""
        self._running = declarations.of_kind("running")
        self._spans = declarations.spans("running")
        self._weights_start = len(names) + declarations.size("running")
        self.size = self._weights_start + len(self._running)

    def make(
        self, terms: Sequence[float], statistics: Iterable[tuple[str, np.ndarray, int]] = ()
    ) -> np.ndarray:
        """Each of `statistics` is a running tensor's name, a value for it and that one's weight."""
        sums = np.zeros(self.size)
        sums[: len(self.names)] = terms
        for name, value, weight in statistics:
            sums[len(self.names) :][self._spans[name]] += value.ravel().astype(np.float64) * weight
            sums[self._weights_start + list(self._running).index(name)] += weight
        return sums

    def weight(self, sums: np.ndarray | Sequence[float]) -> float:
        """What the loss and the gradient are divided by. A fully masked batch has a loss of 0."""
        return float(sums[self.weight_index]) or 1.0

    def metrics(self, sums: np.ndarray) -> dict[str, float]:
        """The mean of each term. A term named rmse holds squares, and is given as their root."""
        terms = dict(zip(self.names, sums[: len(self.names)].tolist(), strict=True))
        divisor = terms.get("metric_weight", terms["weight"]) or 1.0
        means = {name: terms[name] / divisor for name in self.metric_names}
        means["loss"] = terms["loss"] / self.weight(sums)
        for name, unit in {"rmse": self.rmse_unit, **self.target_units}.items():
            if means.get(name, 0) > 0:
                means[name] = math.sqrt(means[name]) * unit
        return means

    def move_running(self, running: np.ndarray, sums: np.ndarray, all_the_way: bool) -> None:
        """Move each running tensor towards the weighted mean of a step's statistics, in place."""
        statistics, weights = sums[len(self.names) :], sums[self._weights_start :]
        for (name, span), weight in zip(self._spans.items(), weights, strict=True):
            if weight:
                way = statistics[span] / weight - running[span]
                share = 1.0 if all_the_way else self._running[name].momentum
                running[span] = running[span] + share * way
