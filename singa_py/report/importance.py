"""How much a model relies on each column of a table: its score when that column is shuffled."""

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.encoding import Quantity
from singa_py.data.examples import Examples, pick
from singa_py.data.feed import Dataset
from singa_py.data.formats.tables.fields import Field
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.random import Stream
from singa_py.step.executor import Executor
from singa_py.step.passes import ReadOut, Selection
from singa_py.use.conform import conform
from singa_py.use.trained import Trained

_MOST_ROWS, _FEWEST_ROWS, _SHUFFLES = 2000, 100, 5
_MULTIPLY_ADDS = 2 * 10**11  # in all; a few seconds of one core
_MOST_COLUMNS = 2000
_OUTPUT = ReadOut(lambda output: [output], with_terms=False)


class ColumnImportance(NamedTuple):
    name: str
    rise: float
    """Of the metric, as the mean over the shuffles."""
    deviation: float | None
    """Among the shuffles, if there are several."""


@dataclass(frozen=True)
class Importance:
    metric: str
    score: float
    """With no column shuffled."""
    rows: int
    shuffles: int
    columns: list[ColumnImportance]
    """The most important first."""
    unused: dict[str, str]
    """Why the model does not read each of the other columns."""


def importance_of(trained: Trained, examples: Examples) -> Importance | str:
    """The same run always gives the same figures, as the shuffles come from its seed."""
    table, stream = trained.description.encoding, Stream(trained.job.seed).split("importance")
    if not isinstance(table, TableEncoding):
        return "Left out, as the model's inputs are not the columns of a table."
    if len(examples) < 2:
        return "Left out, as there is only one held-out row."
    # A row takes about one multiply-add for each parameter, except those of embeddings.
    dense = (x.size for name, x in trained.tensors.items() if "embedding" not in name)
    affordable = _MULTIPLY_ADDS // (max(1, sum(dense)) * len(table.inputs))
    if affordable < _FEWEST_ROWS or len(table.inputs) > _MOST_COLUMNS:
        return f"Left out, as {len(table.inputs):,} columns would take this model too long."
    count = min(len(examples), _MOST_ROWS, affordable)
    shuffles = min(_SHUFFLES, affordable // count)
    examples = examples.take(np.sort(stream.split("rows").permutation(len(examples), 0, count)))
    with trained.explaining(examples):
        scorer = _Scorer(trained, examples)
        score, columns = scorer.score(), []
        starts = itertools.accumulate((field.width for field in table.inputs), initial=0)
        for field, start in zip(table.inputs, starts, strict=False):
            orders = (stream.permutation(count, step=number) for number in range(shuffles))
            rises = [scorer.shuffled(field, start, order) - score for order in orders]
            if not np.isfinite(rises).all():
                return f"Left out, as the {scorer.metric} is not finite."
            deviation = statistics.pstdev(rises) if shuffles > 1 else None
            columns.append(ColumnImportance(field.name, statistics.fmean(rises), deviation))
    columns.sort(key=lambda column: -column.rise)
    return Importance(scorer.metric, score, count, shuffles, columns, table.left_out)


class _Scorer:
    """Arrays are shuffled in place, so that one plan of the model serves every column."""

    def __init__(self, trained: Trained, examples: Examples) -> None:
        given = conform(trained.description, trained.loss, examples, with_targets=True)
        copies = {n: x.copy() if isinstance(x, np.ndarray) else x for n, x in given.columns.items()}
        self._dataset = dataclasses.replace(given, columns=copies)
        model, weights = trained.built_for(self._dataset)
        self._executor, self._layout = Executor(model, weights, trained.grain), model.metric_layout
        target = trained.description.encoding.target
        is_quantity = isinstance(target, Quantity) and model.output_shape == (1,)
        self._unit = target.scale if isinstance(target, Quantity) else 1.0
        # A few wild rows can make up most of the rmse, and would then decide the columns' order.
        self.metric = "mae" if is_quantity and trained.job.model.reads_y else "loss"

    def score(self, dataset: Dataset | None = None) -> float:
        dataset = dataset or self._dataset
        if self.metric == "loss":
            sums = self._executor.evaluate(Selection(dataset, range(len(dataset))))
            return self._layout.metrics(sums)["loss"]
        outputs = [x.values[0].copy() for _, x in self._executor.predict(dataset, _OUTPUT)]
        y, mask = (np.asarray(dataset.columns.get(x, 1), np.float64) for x in (TARGET, MASK))
        errors = abs(np.concatenate(outputs).ravel() - y.ravel())
        weights = np.broadcast_to(mask.ravel(), len(errors))
        return math.fsum(errors * weights) / (math.fsum(weights) or 1.0) * self._unit

    def shuffled(self, field: Field, start: int, order: np.ndarray) -> float:
        """The score with all that the model gets from one of the user's columns in this order."""
        columns = self._dataset.columns
        values = columns[INPUT if field.width else field.key]
        if not isinstance(values, np.ndarray):
            moved = columns | {field.key: pick(values, order)}
            return self.score(dataclasses.replace(self._dataset, columns=moved))
        own = values[:, start : start + field.width] if field.width else values
        original = own.copy()
        own[...] = original[order]
        score = self.score()
        own[...] = original
        return score
