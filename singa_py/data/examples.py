"""A set of examples in memory, and its targets in the forms that losses take."""

import hashlib
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from singa_py.data.files import DataFile


@dataclass(frozen=True, eq=False)
class Examples:
    """At least one example, all finite, in C-contiguous arrays whose first axis counts them."""

    x: NDArray[Any]  # uint8 if the file holds bytes, else float32; two axes or more
    y: NDArray[Any]  # int64 or float32
    x_file: DataFile
    y_file: DataFile
    # Where each example stands in its file: an array's row from 0, or a table's line from 1.
    places: NDArray[np.int64]
    unit: Literal["row", "line"]

    def __len__(self) -> int:
        return len(self.x)

    def take(self, indices: NDArray[np.intp]) -> "Examples":
        return replace(self, x=self.x[indices], y=self.y[indices], places=self.places[indices])

    def place(self, index: int) -> str:
        """Where the user finds an example, such as "line 12"."""
        return f"{self.unit} {self.places[index]}"


def class_labels(examples: Examples, classes: int) -> NDArray[np.int64]:
    """The targets as (N,) class numbers, each from 0 to `classes` - 1."""
    if examples.y.size != len(examples):
        raise examples.y_file.error(
            f"each example has targets of shape {examples.y.shape[1:]}, but this loss takes one "
            "class number. Store class numbers (the argmax of one-hot rows), "
            'or set model.loss = "mse".'
        )
    labels = examples.y.reshape(-1)
    wrong = (labels < 0) | (labels >= classes) | (labels % 1 != 0)
    if not wrong.any():
        return labels.astype(np.int64)
    index = int(wrong.argmax())
    label = labels[index]
    if label % 1:
        problem = (
            f"the label {label!s} is not a whole number. Check that this is the target, "
            'or set model.loss = "mse" to predict a quantity.'
        )
    else:
        cure = "Number the classes from 0"
        if label > 0:
            cure += f", or give the last layer {int(labels.max()) + 1} units"
        problem = (
            f"the label {int(label)} is out of range: the model has {classes} outputs, "
            f"for labels 0 to {classes - 1}. {cure}."
        )
    raise examples.y_file.error(f"{examples.place(index)}: {problem}")


def regression_targets(examples: Examples, width: int) -> NDArray[np.float32]:
    """The targets as (N, `width`) values."""
    found = math.prod(examples.y.shape[1:])
    if found != width:
        raise examples.y_file.error(
            f"each example has {found} target value(s), but the model has {width} output(s). "
            f"Give the last layer {found} unit(s), or, if the targets are class numbers, "
            'set model.loss = "cross_entropy".'
        )
    return examples.y.reshape(-1, width).astype(np.float32, copy=False)


def fingerprint(examples: Examples) -> str:
    """SHA-256 of the decoded values, whatever the path, compression, byte order or dialect."""
    digest = hashlib.sha256()
    # Labels are the same whether stored as integers or floats, as (N,) or as (N, 1).
    for array in (examples.x, examples.y.reshape(len(examples), -1).astype(np.float64)):
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).data)
    return digest.hexdigest()
