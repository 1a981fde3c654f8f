"""What a model's output means: classes with probabilities, or values in the user's units."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from singa_py import graph
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.formats.text import TextEncoding
from singa_py.graph import Expression
from singa_py.nn.losses import BinaryCrossEntropy, CrossEntropy, Loss


@dataclass(frozen=True)
class Readout:
    kind: Literal["classes", "two classes", "flags", "values"]
    """With "two classes", one score stands for the second. "flags" are independent yes-or-nos."""
    classes: list[Any] | None = None
    quantity: Quantity | None = None

    def nodes(self, output: Expression) -> list[Expression]:
        """The output, then its probabilities if it has any."""
        match self.kind:
            case "classes":
                return [output, graph.softmax(output)]
            case "two classes":
                return [output, graph.sigmoid(graph.concat([-output, output], -1))]
            case "flags":
                return [output, graph.sigmoid(output)]
        return [output]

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
        if self.kind == "values":
            return self.in_units(output[..., 0] if output.shape[-1] == 1 else output)
        choices = self.choices(output)
        return choices if self.classes is None else np.array(self.classes)[choices]


def readout_of(encoding: Encoding, loss: Loss | None, shape: tuple[int, ...]) -> Readout:
    """Choose the readout. A Python model has no `loss`, so its targets alone decide."""
    if loss is not None and not loss.reads_y:
        return Readout("values")
    target, width = encoding.target, shape[-1]
    labels = target.labels if isinstance(target, Classes) else None
    if isinstance(encoding, TextEncoding):
        labels = list(encoding.vocabulary)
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
