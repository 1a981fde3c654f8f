"""Ragged columns in the forms that a job's model and its loss take."""

from collections.abc import Callable, Collection

import numpy as np

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.examples import Examples, converted, narrowed
from singa_py.data.formats.sequences.load import SequenceEncoding
from singa_py.data.forms import mask_weights
from singa_py.data.loading import Source, lost_differences
from singa_py.data.ragged import ColumnLengths, RaggedRows, is_sequence
from singa_py.data.sample import needs_float64
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Shape

Convert = Callable[[Examples], np.ndarray]


def has_mixed_lengths(splits: dict[str, Examples], name: str) -> bool:
    """Whether a column is a list of sequences that differ in length."""
    lists = [x for own in splits.values() if isinstance(x := own.columns[name], list)]
    return len({len(cell) for cells in lists for cell in cells if is_sequence(cell)}) > 1


def choose_floats(
    source: Source, name: str, quantities: Collection[str], was_wide: bool, centres_x: bool
) -> None:
    """Sequences are read exactly. This makes one float32, unless it is x and needs float64.

    Integers may be ids, so they stay, unless the column is one of the `quantities`. `was_wide`
    says that x was float64 in the run that the job starts from.
    """
    splits, train = source.splits, source.splits["train"]
    is_ragged = isinstance(train.columns[name], RaggedRows)
    if not is_ragged and not isinstance(source.encoding, SequenceEncoding):
        return
    if name not in quantities and all(x.values(name).dtype != np.float64 for x in splits.values()):
        return
    is_wide = needs_float64(train.values(name))
    if is_wide and not (name == INPUT and centres_x):
        cure = ' Or set data.normalize = "standard".' if name == INPUT else ""
        train.notes.append(lost_differences(name) + cure)
    for split, examples in splits.items():
        if name == INPUT and (is_wide or was_wide):
            values = converted(examples.values(name), np.float64)
        else:
            values = narrowed(examples, name)
        splits[split] = examples.with_values(name, values)


def column_of(lengths: Lengths | None) -> str | None:
    """The column whose lengths a model's output has, if it is ragged."""
    if lengths is not None and not isinstance(lengths, ColumnLengths):
        raise ValueError("a ragged output must have the lengths of one of the data's columns")
    return None if lengths is None else lengths.column


def each_token(examples: Examples, name: str, convert: Convert) -> RaggedRows:
    """`convert` takes the tokens as if they were examples."""
    return examples.ragged(name).with_values(convert(examples.tokens(name)))


def like_output(
    examples: Examples, name: str, like: str | None, convert: Convert
) -> np.ndarray | RaggedRows:
    """Targets or their mask: for each token of the column `like`, or else for each example."""
    column, what = examples.columns[name], "target" if name == TARGET else name
    if like is None:
        if not isinstance(column, RaggedRows):
            return convert(examples)
        if (column.counts != column.counts[0]).any():
            raise examples.files[name].error(
                f"there is a {what} for each token, but the model gives one result for an example. "
                "Remove its time_pool or `last`, or give each example one."
            )
        whole = column.values.reshape(len(column), -1, *column.shape[1:])
        return convert(examples.with_column(name, whole))
    if isinstance(column, np.ndarray) and column.ndim == 1:
        raise examples.files[name].error(
            f"each example has one {what}, but the model gives a result for each token. Put "
            '{ type = "time_pool" } before the last linear layer, or last = true on an lstm or gru.'
        )
    examples = examples.with_column(name, examples.ragged(name))
    examples.check_lengths(name, like)
    return each_token(examples, name, convert)


def mask_for(examples: Examples, like: str | None, shape: Shape) -> np.ndarray | RaggedRows:
    """The mask, in the shape of the loss of an output of `shape`."""
    positions = shape[:-1]

    def weights(own: Examples) -> np.ndarray:
        mask = mask_weights(own, positions)
        return mask if like is None else mask.reshape(-1, *positions)

    return like_output(examples, MASK, like, weights)
