"""What a model predicted for each held-out example, beside the truth."""

from dataclasses import dataclass

import numpy as np

from singa_py.use.readout import Batch, Readout


@dataclass(frozen=True)
class Outcomes:
    """Each array has a row for each example."""

    readout: Readout
    actual: np.ndarray
    """A class's number, or for each output a flag or a value in the user's units."""
    predicted: np.ndarray
    claimed: np.ndarray
    """What calibration tests: a probability, or a predicted value. A column for each claim."""
    happened: np.ndarray
    """Whether each claim came true, or the true value."""
    errors: np.ndarray
    """Larger is worse: the root of the mean squared error, or minus the truth's probability."""
    weights: np.ndarray
    """0 for an example that does not count."""


class OutcomeRecorder:
    """Is given the batches of an evaluation in which each example has one prediction."""

    def __init__(self, readout: Readout) -> None:
        self._readout = readout
        self._parts: list[tuple[np.ndarray, ...]] = []

    def add(self, batch: Batch) -> None:
        outputs, targets, weights = batch
        readout, targets = self._readout, targets.reshape(len(weights), -1)
        if readout.kind == "values":
            actual, predicted = (readout.in_units(x).astype(float) for x in (targets, outputs[0]))
            errors = np.hypot.reduce(abs(actual - predicted), axis=1) / actual.shape[1] ** 0.5
            self._parts.append((actual, predicted, predicted, actual, errors, weights))
            return
        chances, predicted = outputs[1].astype(np.float64), readout.choices(outputs[0])
        if readout.kind == "flags":
            actual = targets > 0.5
            errors = -np.where(actual, chances, 1 - chances).min(1)
            self._parts.append((actual, predicted, chances, actual, errors, weights))
            return
        if readout.kind == "two classes":
            actual = (targets[:, 0] > 0.5).astype(np.int64)
        else:
            actual = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].astype(np.int64)
        weights, actual, rows = weights * (actual >= 0), actual.clip(0), np.arange(len(actual))
        named = np.ones_like(predicted) if chances.shape[1] == 2 else predicted
        claimed, happened = chances[rows, named][:, None], (actual == named)[:, None]
        errors = -chances[rows, actual]
        self._parts.append((actual, predicted, claimed, happened, errors, weights))

    def result(self) -> Outcomes | None:
        """None if the evaluation showed no example that counts."""
        if not any(part[-1].any() for part in self._parts):
            return None
        return Outcomes(self._readout, *map(np.concatenate, zip(*self._parts, strict=True)))


def visible(label: object) -> str:
    """Quote a label that would be invisible, such as a text model's space or newline."""
    text = str(label)
    return text if text.strip() and text.isprintable() else repr(text)
