"""What a model's output means: classes with probabilities, or values in the user's units."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from singa_py import graph
from singa_py.data.encoding import Classes, Encoding, Quantity, Targets
from singa_py.data.formats.text import TextEncoding
from singa_py.graph import Expression
from singa_py.job.building.targets import with_heads
from singa_py.nn.losses import BinaryCrossEntropy, CrossEntropy, HeadLosses, Loss

Batch = tuple[list[np.ndarray], np.ndarray, np.ndarray]
"""The model's outputs, the targets, and a weight for each position."""


@dataclass(frozen=True)
class Readout:
    kind: Literal["classes", "two classes", "flags", "values", "targets"]
    """With "two classes", one score stands for the second. "flags" are independent yes-or-nos."""
    classes: list[Any] | None = None
    quantity: Quantity | None = None
    parts: tuple["Part", ...] = ()
    """With "targets", one for each. `classes` then has their classes as (target, label)."""

    def nodes(self, output: Expression) -> list[Expression]:
        """The output, then its probabilities if it has any."""
        match self.kind:
            case "classes":
                return [output, graph.softmax(output)]
            case "two classes":
                return [output, graph.sigmoid(graph.concat([-output, output], -1))]
            case "flags":
                return [output, graph.sigmoid(output)]
        chances = [x for part in self.parts for x in part.readout.nodes(output[part.outputs])[1:]]
        return [output, graph.concat(chances, -1)] if chances else [output]

    def choices(self, output: np.ndarray) -> np.ndarray:
        """The predicted class numbers, by the same rule as the accuracy in training."""
        if self.kind == "classes":
            return np.asarray(output.argmax(-1))
        return ((output if self.kind == "flags" else output[..., 0]) > 0).astype(np.int64)

    def in_units(self, values: np.ndarray) -> np.ndarray:
        if self.quantity is None:
            return values.copy()
        return values.astype(np.float64) * self.quantity.scale + self.quantity.shift

    def predictions(self, output: np.ndarray) -> np.ndarray:
        if self.parts:
            each = [part.readout.predictions(output[:, part.outputs]) for part in self.parts]
            is_mixed = len({values.dtype.kind == "f" for values in each}) > 1
            return np.stack([values.astype(object) if is_mixed else values for values in each], 1)
        if self.kind == "values":
            return self.in_units(output[..., 0] if output.shape[-1] == 1 else output)
        choices = self.choices(output)
        return choices if self.classes is None else np.array(self.classes)[choices]


@dataclass(frozen=True)
class Part:
    """One of several targets."""

    name: str
    readout: Readout
    column: int
    """Of y, and of the predictions."""
    outputs: slice
    chances: slice

    def of(self, batch: Batch) -> Batch:
        (output, *chances), targets, weights = batch
        own = [x[:, self.chances] for x in chances if self.readout.classes]
        return [output[:, self.outputs], *own], targets[:, self.column], weights


def readout_of(encoding: Encoding, loss: Loss | None, shape: tuple[int, ...]) -> Readout:
    """Choose the readout. A Python model has no `loss`, so its targets alone decide."""
    if loss is not None and not loss.reads_y:
        return Readout("values")
    if isinstance(encoding.target, Targets):
        return _of_several(encoding.target, loss and with_heads(loss, encoding), shape)
    if isinstance(encoding, TextEncoding):
        return _of_one(Classes(list(encoding.vocabulary)), loss, shape[-1])
    return _of_one(encoding.target, loss, shape[-1])


def _of_several(targets: Targets, loss: Loss | None, shape: tuple[int, ...]) -> Readout:
    widths = [target.outputs for target in targets.each]
    if shape != (sum(widths),):  # a model in Python, which may have one score for two classes
        widths = [1 if width == 2 else width for width in widths]
    if shape != (sum(widths),):
        return Readout("values")
    parts, classes, start = [], list[Any](), 0
    for at, (target, width) in enumerate(zip(targets.each, widths, strict=True)):
        own_loss = loss.heads[at].loss if isinstance(loss, HeadLosses) else None
        readout, first = _of_one(target.meaning, own_loss, width), len(classes)
        classes += [(target.name, label) for label in readout.classes or ()]
        outputs, chances = slice(start, start := start + width), slice(first, len(classes))
        parts.append(Part(target.name, readout, at, outputs, chances))
    return Readout("targets", classes or None, parts=tuple(parts))


def _of_one(target: Classes | Quantity | None, loss: Loss | None, width: int) -> Readout:
    labels = target.labels if isinstance(target, Classes) else None
    by_labels = loss is None and labels is not None
    kind: Literal["classes", "two classes"]
    if isinstance(loss, CrossEntropy) or (by_labels and width > 1):
        kind, count = "classes", width
    elif (isinstance(loss, BinaryCrossEntropy) or by_labels) and width == 1:
        kind, count = "two classes", 2
    elif isinstance(loss, BinaryCrossEntropy):
        return Readout("flags")
    else:
        return Readout("values", quantity=target if isinstance(target, Quantity) else None)
    if labels is None:
        return Readout(kind, list(range(count)))
    return Readout(kind, [*labels[:count], *(f"(unused {i})" for i in range(len(labels), count))])
