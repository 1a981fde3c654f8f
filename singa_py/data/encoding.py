"""What a loader fitted on the training rows. It is stored with the run, and reads new files."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Self

import numpy as np
from msgspec import Struct

from singa_py.column_names import TARGET
from singa_py.data.examples import Examples, converted
from singa_py.data.files import DataFile
from singa_py.mapped import chunks

_SHOWN_CLASSES = 20


class Classes(Struct, tag="classes", frozen=True):
    """Class number i stands for `labels[i]`, as the user wrote it."""

    labels: list[str]

    def describe(self) -> str:
        shown = ", ".join(self.labels[:_SHOWN_CLASSES])
        more = ", ..." if len(self.labels) > _SHOWN_CLASSES else ""
        return f"{len(self.labels):,} classes: {shown}{more}"


class Quantity(Struct, tag="quantity", frozen=True):
    """The model learns (y - shift) / scale."""

    shift: float
    scale: float

    @staticmethod
    def fit(y: np.ndarray) -> "Quantity":
        # Squares could overflow or vanish, and dividing by a power of two changes no digit.
        unit = math.ldexp(1, math.frexp(max(float(abs(part).max()) for part in chunks(y)))[1])

        def parts() -> Iterator[np.ndarray]:
            return (part.ravel() / np.float64(unit) for part in chunks(y))

        def mean_of(terms: Iterable[np.ndarray]) -> float:
            # fsum is exact, so the order of the terms does not matter.
            return math.fsum(itertools.chain.from_iterable(terms)) / y.size

        mean = mean_of(parts())
        deviation = math.sqrt(mean_of((part - mean) * (part - mean) for part in parts()))
        return Quantity(mean * unit, deviation * unit or 1.0)

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """What the model learns of `y`. A value too far out for a float32 is held at its limit."""
        with np.errstate(over="ignore"):
            standard = np.asarray((y - np.float64(self.shift)) / self.scale, np.float32)
        return np.nan_to_num(standard, copy=False)

    def applied_to(self, examples: Examples) -> Examples:
        values = converted(examples.values(TARGET), np.float32, self.standardised)
        return examples.with_values(TARGET, values)


class Target(Struct, frozen=True):
    """One of several targets."""

    name: str
    meaning: Classes | Quantity | None
    outputs: int
    """How many of the model's outputs are its own."""


class Targets(Struct, tag="targets", frozen=True):
    """y has a float for each target, and the model's outputs for them lie side by side."""

    each: list[Target]

    @property
    def outputs(self) -> int:
        return sum(target.outputs for target in self.each)


class Encoding(Struct, tag_field="format", frozen=True, kw_only=True):
    """Each format has a subclass. Its tag and fields are stored in a run's model.json."""

    target: Classes | Quantity | Targets | None = None
    """With None, the targets are used as they are stored."""
    float64: tuple[str, ...] = ()
    """The columns that stay float64 until they are scaled, as float32 would lose differences."""
    cure_for_gaps: ClassVar[str] = "replace it, or remove those examples"

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """One example for each input row, in order. "y" may be absent unless it is needed."""
        raise NotImplementedError

    def describe(self) -> list[str]:
        """What was inferred, as lines to print."""
        return []

    def respelled(self, key: str, value: object) -> Self | None:
        """For new files that differ in this key of [data]. None if the key cannot change."""
        return None

    def input_name(self, position: int) -> str:
        """What a message calls one of an example's values of x."""
        return f"x[{position}]"

    def target_name(self, position: int = 0) -> str:
        return "the target"

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """Rows of x, with NaN for the values that are not numbers from the data, such as flags."""
        return rows
