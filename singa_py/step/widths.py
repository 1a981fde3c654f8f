"""How the size of a pass follows the tokens of a data set, whose sequences may be long."""

from collections.abc import Callable

from singa_py.data.feed import Dataset
from singa_py.data.ragged import ColumnLengths, RaggedRows
from singa_py.nn.model import Model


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
