"""Checks a column, and gives it the form that a loss or an embedding takes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from singa_py.column_names import MASK, TARGET
from singa_py.data.examples import Examples, Tokens, converted, is_fraction, narrowed, where_wrong
from singa_py.data.shared import shared
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.mapped import CHUNK_VALUES

_SUM_TOLERANCE = 0.02  # of soft labels, which may be stored with two decimals or as float16
_LAST_EXACT_FLOAT = 2**24


def _shaped(examples: Examples, name: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    """The column reshaped to examples of `shape`. None unless only axes of size 1 differ."""
    column = examples.array(name)
    fits = [n for n in column.shape[1:] if n > 1] == [n for n in shape if n > 1]
    return column.reshape(len(column), *shape) if fits else None


def class_labels(
    examples: Examples, classes: int, positions: tuple[int, ...] = (), ignored: int | None = None
) -> NDArray[np.int64]:
    """The targets as (N, *positions) class numbers. The `ignored` label becomes IGNORED."""
    y, labels = examples.y, _shaped(examples, TARGET, positions)
    if labels is None:
        wanted = f"class numbers of shape {positions}" if positions else "one class number"
        raise examples.files[TARGET].error(
            f"each example has targets of shape {y.shape[1:]}, but this loss takes {wanted}. "
            'Store class numbers, set model.loss = "mse" for quantities, or, for probabilities, '
            'model.loss = { type = "cross_entropy", soft_labels = true }.'
        )
    if (wrong := where_wrong(y, is_fraction)) is not None:
        raise examples.error(
            TARGET,
            wrong,
            "the label {} is not a whole number. Check that this is the target, "
            'or set model.loss = "mse" to predict a quantity.',
        )
    wrong = where_wrong(y, lambda part: ((part < 0) | (part >= classes)) & (part != ignored))
    if wrong is not None:
        cure = "Number the classes from 0"
        if y[wrong][0] > 0:
            cure += f", or give the last layer {int(y.max()) + 1} units"
        elif y[wrong][0] == IGNORED:
            loss = f'{{ type = "cross_entropy", ignore_index = {IGNORED} }}'
            cure = f"If it marks what does not count, set model.loss = {loss}"
        problem = f"is out of range: the model has {classes} outputs, for labels 0 to {classes - 1}"
        raise examples.error(TARGET, wrong, f"the label {{}} {problem}. {cure}.")
    if ignored in (None, IGNORED):
        return converted(labels, np.int64)
    return converted(
        labels, np.int64, lambda x: np.where(x == ignored, IGNORED, x.astype(np.int64))
    )


def soft_labels(examples: Examples, *shape: int) -> NDArray[np.float32]:
    """The targets as (N, *shape) probabilities. A class number stands for a certain class."""
    if _shaped(examples, TARGET, shape[:-1]) is not None:
        return _one_hot(class_labels(examples, shape[-1], shape[:-1]), shape[-1])
    if (rows := _shaped(examples, TARGET, shape)) is None:
        raise examples.files[TARGET].error(
            f"each example has targets of shape {examples.y.shape[1:]}, but the model's output "
            f"has {shape}. Store a probability for each output, or change the last layer."
        )
    if (wrong := where_wrong(examples.y, lambda part: (part < 0) | (part > 1))) is not None:
        raise examples.error(TARGET, wrong, "{} is no probability. Store values from 0 to 1.")

    def is_off(part: NDArray[Any]) -> NDArray[np.bool_]:
        sums = part.sum(-1, np.float64)
        is_padding = (sums == 0) & (MASK in examples.columns)
        return np.asarray((abs(sums - 1) > _SUM_TOLERANCE) & ~is_padding)

    if (wrong := where_wrong(rows, is_off)) is not None:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        problem = (
            f"the probabilities add up to {rows[first].sum(dtype=np.float64):.4g}, not 1. Divide "
            'them by their sum, or use "binary_cross_entropy" if several classes may be true.'
        )
        marks = np.broadcast_to(wrong[..., None], rows.shape).reshape(examples.y.shape)
        raise examples.error(TARGET, marks, problem)
    return converted(rows, np.float32)


def _one_hot(labels: NDArray[np.int64], classes: int) -> NDArray[np.float32]:
    def pieces() -> Iterator[NDArray[np.bool_]]:
        for start in range(0, labels.size, step := max(1, CHUNK_VALUES // classes)):
            yield labels.reshape(-1, 1)[start : start + step] == np.arange(classes)

    return shared((*labels.shape, classes), np.float32, pieces)


def regression_targets(examples: Examples, *shape: int) -> NDArray[np.float32]:
    """The targets as (N, *shape) values."""
    found, width = math.prod(examples.y.shape[1:]), math.prod(shape)
    if found != width:
        raise examples.files[TARGET].error(
            f"each example has {found} target value(s), but the model has {width} output(s). "
            f"Give the last layer {found} unit(s), or, if the targets are class numbers, "
            'set model.loss = "cross_entropy".'
        )
    if examples.y.ndim > 2 and len(shape) > 1 and _shaped(examples, TARGET, shape) is None:
        raise examples.files[TARGET].error(
            f"each example's targets have shape {examples.y.shape[1:]}, but the model's output "
            f"has {shape}. Store them in that shape."
        )
    return narrowed(examples, TARGET).reshape(-1, *shape)


def probabilities(examples: Examples, *shape: int) -> NDArray[np.float32]:
    targets = regression_targets(examples, *shape)
    if (wrong := where_wrong(examples.y, lambda part: (part < 0) | (part > 1))) is not None:
        raise examples.error(TARGET, wrong, "the target {} is not from 0 to 1. Store 0 or 1.")
    return targets


def mask_weights(examples: Examples, positions: tuple[int, ...]) -> NDArray[np.float32]:
    mask = _shaped(examples, MASK, positions or (1,))
    if mask is None:
        raise examples.files[MASK].error(
            f"each example's mask has shape {examples.array(MASK).shape[1:]}, but its loss has "
            f"{positions or 'one value'}. Give one weight for each value."
        )
    if (wrong := where_wrong(examples.array(MASK), lambda part: part < 0)) is not None:
        raise examples.error(MASK, wrong, "the mask {} is negative. Store 1 or 0, or a weight.")
    return narrowed(examples, MASK).reshape(mask.shape)


def row_ids(examples: Examples, name: str, rows: int | None) -> NDArray[np.int64]:
    """A column as ids for an embedding of `rows` rows. With None, any id from 0 is valid."""
    ids = examples.array(name)

    def is_inexact(part: NDArray[Any]) -> NDArray[np.bool_]:
        return is_fraction(part) | (part >= _LAST_EXACT_FLOAT)

    if ids.dtype.kind == "f" and (wrong := where_wrong(ids, is_inexact)) is not None:
        problem = (
            f"an embedding takes whole numbers, in floats below {_LAST_EXACT_FLOAT:,}, not {{}}"
        )
        cure = "Store the ids as integers in a .npy file"
        if isinstance(examples, Tokens):
            cure = "Write the ids as integers, or leave the embedding out if these are quantities"
        raise examples.error(name, wrong, f"{problem}. {cure}.")
    if (wrong := where_wrong(ids, lambda part: part < 0)) is not None:
        raise examples.error(name, wrong, "the id {} is negative. Number the ids from 0.")
    if rows is not None and (wrong := where_wrong(ids, lambda part: part >= rows)) is not None:
        cure = f"Give it rows = {int(ids.max()) + 1}"
        raise examples.error(
            name, wrong, f"the id {{}} is past an embedding of {rows} rows. {cure}."
        )
    return converted(ids, np.int64)
