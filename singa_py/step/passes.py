"""What a pass of a model over some grains is given, what it returns, and how long texts size it.

An eager pass defines what a step means, and a planned one gives its bits.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from singa_py.data.feed import Dataset
from singa_py.data.ragged import ColumnLengths, RaggedRows
from singa_py.graph import Expression
from singa_py.kernels.indexing.sparse import Rows
from singa_py.nn.model import Model, Trace
from singa_py.nn.scope import Move

Hook = tuple[slice, Callable[[], None]]
"""A range of the dense gradient, and what to call once backward has finished it."""


class Selection(NamedTuple):
    """Some consecutive grains of examples."""

    dataset: Dataset
    rows: np.ndarray | range
    counter: tuple[int, int] | None = None
    """For random draws: the step, and the first example's place in its batch. None to evaluate."""
    split: str = "train"
    steps_taken: int | None = None
    """To evaluate during training: the steps that the model has taken."""

    def cut(self, start: int, stop: int) -> "Selection":
        counter = self.counter and (self.counter[0], self.counter[1] + start)
        return self._replace(rows=self.rows[start:stop], counter=counter)

    @property
    def chosen(self) -> np.ndarray:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


class Destination(NamedTuple):
    """Where a pass puts its dense gradient."""

    buffer: np.ndarray
    adds: bool = False
    """Whether each tensor's gradient is added to the buffer, which holds its left sibling's."""


class ReadOut(NamedTuple):
    """What to compute when predicting."""

    nodes: Callable[[Expression], list[Expression]]
    """Gives the wanted nodes from the model's output."""
    with_terms: bool
    """Whether the loss and the metrics are wanted too."""


class Computed(NamedTuple):
    """The result of a pass. Its arrays may be overwritten by the next pass."""

    sums: np.ndarray
    """(terms, grains): the sum of each of the model's terms in each grain."""
    values: list[np.ndarray]
    """Each (batch, *shape): the statistics of `moves`, or the nodes of a `ReadOut`.
    A ragged node has a row for each token instead."""
    moves: list[Move]
    tables: list[Rows]
    """In training, the gradient of each sparse table."""


def wanted_nodes(trace: Trace, read_out: ReadOut | None) -> list[Expression]:
    """The nodes whose values a pass returns."""
    if read_out is None:
        return [move.value for move in trace.moves]
    return [] if trace.output is None else read_out.nodes(trace.output)


def stretch(model: Model, dataset: Dataset, tokens: Callable[[RaggedRows], float]) -> float:
    """How many of the model's sample examples it takes to match `tokens` of each column."""
    ratios = [
        tokens(dataset.ragged(lengths.column)) * model.sample_rows / lengths.tokens
        for lengths in model.sample_lengths
        if isinstance(lengths, ColumnLengths) and lengths.column in dataset.time_axes
    ]
    return max([1.0, *ratios])


def evaluated_grains(model: Model, dataset: Dataset, usual_grains: int) -> int:
    """The grains of a data set that have about the tokens of so many grains of training."""
    # Rounding leaves a set that is like the training set its full width.
    longer = round(stretch(model, dataset, lambda column: len(column.values) / len(column)))
    return max(1, usual_grains // longer)
