"""Sparse examples from LIBSVM files."""

import math
import reprlib
from collections.abc import Sequence

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.formats.libsvm_text import NUMBER, Lines, read_lines
from singa_py.data.sparse import SparseRows

_SHOWN_CLASSES = 20
_LARGEST = float(np.finfo(np.float32).max)


class LibsvmEncoding(Encoding, tag="libsvm", frozen=True, kw_only=True):
    first_index: int
    features: int

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return self.encode(read_lines(files), need_targets)

    def encode(self, lines: Lines, need_targets: bool) -> Examples:
        x, notes = lines.x, list(lines.notes)
        features = x.features - self.first_index
        known, present = (features >= 0) & (features < self.features), x.values != 0
        if (unknown := present & ~known).any():
            row = x.row_of_each_entry()[unknown][0]
            notes.append(
                f"{np.count_nonzero(unknown):,} value(s) have an index outside training's "
                f"{self._indices}, and are not used. The first is on line {lines.numbers[row]} "
                f"of {lines.files[row].path}."
            )
        kept = np.flatnonzero(known & present)
        sparse = SparseRows(
            kept.searchsorted(x.starts), features[kept], x.values[kept], self.features
        )
        columns: dict[str, Column] = {INPUT: sparse}
        if need_targets:
            columns[TARGET] = self._targets(lines)
        files = dict.fromkeys(columns, lines.files[0])
        return Examples(columns, files, lines.numbers, "line", notes=notes)

    def describe(self) -> list[str]:
        lines = [f"{self.features:,} sparse features, with the indices {self._indices}."]
        if isinstance(self.target, Classes):
            labels = self.target.labels
            shown = ", ".join(labels[:_SHOWN_CLASSES]) + ", ..." * (len(labels) > _SHOWN_CLASSES)
            return [*lines, f"{len(labels):,} classes: {shown}"]
        return [*lines, "The label is a quantity."]

    @property
    def _indices(self) -> str:
        return f"{self.first_index} to {self.first_index + self.features - 1}"

    def _targets(self, lines: Lines) -> np.ndarray:
        if isinstance(self.target, Classes):
            numbers = {_meaning(label): i for i, label in enumerate(self.target.labels)}
            found = {label: numbers.get(_meaning(label), -1) for label in _spellings(lines)}
            y = np.array([found[label] for label in lines.labels], np.int64)
            if y[row := int(y.argmin())] < 0:
                raise lines.error(
                    row,
                    f"the label {reprlib.repr(lines.labels[row])} is one that training never saw. "
                    'Correct it, or, if the labels are quantities, set model.loss = "mse".',
                )
            return y
        scaling = self.target or Quantity(0.0, 1.0)
        return np.asarray((_quantities(lines) - scaling.shift) / scaling.scale, np.float32)


def _meaning(label: str) -> tuple[float, str]:
    """Equal for +1, 1 and 1.0. Numbers sort by value, and before words."""
    return (float(label), "") if NUMBER.fullmatch(label) else (math.inf, label)


def _spellings(lines: Lines) -> list[str]:
    """The labels as they are written, in the order in which they first come."""
    spellings = list(dict.fromkeys(lines.labels))
    for label in spellings:
        if not label or "," in label or not label.isprintable() or "\ufffd" in label:
            problem = f"starts with {reprlib.repr(label)}" if label else "has no label"
            cure = "Begin each line with one label, in UTF-8, as in: +1 3:0.5 17:1"
            raise lines.error(lines.labels.index(label), f"it {problem}. {cure}")
    return spellings


def _quantities(lines: Lines) -> np.ndarray:
    for label in _spellings(lines):
        if abs(_meaning(label)[0]) > _LARGEST:
            raise lines.error(
                lines.labels.index(label),
                f"the label {reprlib.repr(label)} is not a finite float32. Correct it, or, if the "
                'labels are classes, set model.loss = "cross_entropy".',
            )
    return np.array(list(map(float, lines.labels)))


def fit_classes(lines: Lines) -> Classes:
    """Each class keeps the spelling that it first has."""
    labels = {_meaning(label): label for label in reversed(_spellings(lines))}
    return Classes([labels[meaning] for meaning in sorted(labels)])


def fit_quantity(lines: Lines) -> Quantity:
    y = _quantities(lines)
    mean = math.fsum(y) / len(y)  # fsum is exact, so it has no order
    return Quantity(mean, math.sqrt(math.fsum((y - mean) * (y - mean)) / len(y)) or 1.0)


def fit(lines: Lines, target: Classes | Quantity | None) -> LibsvmEncoding:
    """Indices count from 1, unless the training rows have a 0."""
    if not len(indices := lines.x.features):
        raise lines.error(0, "no line has any index:value. Correct the file, or data.format.")
    first = min(1, int(indices.min()))
    return LibsvmEncoding(target=target, first_index=first, features=int(indices.max()) + 1 - first)
