"""Ragged columns in the forms that a job's model and its loss take."""

import contextlib
from collections.abc import Callable

import numpy as np

from singa_py.column_names import MASK, TARGET
from singa_py.data.examples import Examples, mask_weights
from singa_py.data.loading import check_shapes
from singa_py.data.ragged import ColumnLengths, RaggedRows
from singa_py.errors import JobError
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Shape

Convert = Callable[[Examples], np.ndarray]


def make_lists_ragged(splits: dict[str, Examples], is_needed: bool) -> None:
    """Replace each column that is a list of sequences of several lengths.

    Unless it `is_needed`, one that holds anything but numbers stays a list.
    """
    for name in splits["train"].columns:
        lists = [x for own in splits.values() if isinstance(x := own.columns[name], list)]
        if len({_length(cell) for cells in lists for cell in cells} - {None}) < 2:
            continue
        with contextlib.nullcontext() if is_needed else contextlib.suppress(JobError):
            ragged = {
                split: own.with_column(name, own.ragged(name)) for split, own in splits.items()
            }
            check_shapes(ragged)
            splits |= ragged


def _length(cell: object) -> int | None:
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim):
        return len(cell)
    return None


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
