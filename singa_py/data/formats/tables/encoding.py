"""All that was fitted on a table's training rows."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from singa_py.data import cache
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.examples import Examples, Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.fields import Field, Spelling, folded

_LISTED = 8


class StoredSplit(Struct, frozen=True):
    """One split in a folder, as a .npy file for its places and one for each column."""

    split: str
    columns: list[str]
    unit: Unit
    starts: list[int]
    """The first example of each of its files."""
    notes: list[str]

    def paths(self, folder: Path) -> list[Path]:
        return [folder / f"{self.split}.{n}.npy" for n in ("places", *range(len(self.columns)))]

    def open(self, folder: Path, files: Sequence[DataFile]) -> Examples:
        places, *arrays = (np.asarray(np.load(path, "r")) for path in self.paths(folder))
        return Examples(
            dict(zip(self.columns, arrays, strict=True)),
            dict.fromkeys(self.columns, files[0]),
            places,
            self.unit,
            notes=self.notes,
            starts=list(zip(self.starts, files, strict=True)),
        )


class TableEncoding(Encoding, tag="table", frozen=True, kw_only=True):
    spelling: Spelling
    names: list[str]
    """Of all the training table's columns. With no header they are column_0, column_1, ..."""
    has_header: bool
    inputs: list[Field]
    target_field: Field
    left_out: dict[str, str]
    """Why each of the other columns is not used."""
    marks: dict[str, str | None] = msgspec.field(default_factory=dict)
    """The training files' decimal mark, by their separator. None where those files disagree."""

    @property
    def is_fitted(self) -> bool:
        return any(field.means or field.categories for field in self.inputs)

    @property
    def width(self) -> int:
        """Of x."""
        return sum(field.width for field in self.inputs)

    @property
    def embedded(self) -> list[Field]:
        return [field for field in self.inputs if field.units]

    @property
    def is_measured(self) -> list[bool]:
        """For each value of x, whether it is a number or a date's part, rather than a flag."""
        return [at < len(field.means) for field in self.inputs for at in range(field.width)]

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """A quantity comes standardised. Targets that are not needed are not looked at."""
        from singa_py.data.formats.tables.parse import parse
        from singa_py.data.formats.tables.store import store

        with cache.scratch() as folder:
            parsed = parse(self, files, folder / "parsed", need_targets)
            return store(self, parsed, folder, "new").open(folder, files)

    def describe(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for field in self.inputs:
            count = f"{len(field.categories):,}"
            if field.is_numeric:
                heading, shown = f"{field.kind.title()}s", field.name
            elif field.units:
                heading, shown = "Embedded", f"{field.key} ({count} values in {field.units} units)"
            else:
                heading, shown = "Categories, one-hot", f"{field.name} ({count})"
            groups.setdefault(heading, []).append(shown)
            if field.has_flag:
                groups.setdefault("Gaps filled with the mean and flagged", []).append(field.name)
        # Numbers are what a column is expected to hold, so only the others are all named.
        lines = [
            f"{heading}: {_some(names) if heading == 'Numbers' else ', '.join(names)}."
            for heading, names in groups.items()
        ]
        lines += [f"Left out: {name} ({why})." for name, why in self.left_out.items()]
        labels = self.target.labels if isinstance(self.target, Classes) else []
        one_hot = {field.name: field.categories for field in self.inputs if not field.units}
        for name, values in [*one_hot.items(), (self.target_field.name, labels)]:
            seen: dict[str, str] = {}
            for value in values:
                if (twin := seen.setdefault(folded(value).rstrip("."), value)) != value:
                    lines.append(f"Kept apart in {name}, though alike: {twin!r} and {value!r}.")
                    break
        match self.target:
            case Classes(labels):
                meaning = f"{len(labels):,} classes ({_some(labels)})"
            case Quantity(shift, scale):
                meaning = f"a quantity (mean {shift:.4g}, deviation {scale:.4g})"
            case _:
                meaning = "numbers, used as they are"
        lines.append(f"Target: {self.target_field.name}, {meaning}.")
        # A cell must not be able to steer the terminal.
        return ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more
