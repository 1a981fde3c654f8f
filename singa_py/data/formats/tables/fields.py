"""Plain data about a table: the job's settings, the fitted columns and the stored splits."""

import functools
import reprlib
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from singa_py.column_names import STANDARD_COLUMNS
from singa_py.columns import printable
from singa_py.data.encoding import Classes, Encoding, Quantity, Targets
from singa_py.data.examples import Column, Examples, Unit
from singa_py.data.files import DataFile
from singa_py.data.ragged import RaggedRows
from singa_py.run.legacy import Legacy

Kind = Literal["number", "category", "id", "date", "text", "ignore"]
DateOrder = Literal["ymd", "dmy", "mdy"]
SheetName = str | int
Split = Literal["train", "validation", "test"]
Markers = tuple[str | int | float, ...]
TargetKind = Literal["classes", "quantity", "as it looks", "as stored"]
"""How to read the target. "as it looks" guesses. "as stored" makes classes of text only."""

Role = Literal["group", "time", "weight"]
"""The keys of [data] that name a column with a use other than that of an input or a target."""
ROLES: tuple[Role, ...] = get_args(Role)

DATE_PARTS = ("days", "month", "weekday", "hour")
FEWEST_IN_CLASS = 3  # whole numbers are guessed to be classes only if each has this many rows
_LISTED = 8
_ROLE_LINES = {
    "group": "Groups, each kept within one split: {}.",
    "time": "Time, of which the latest is held out: {}.",
    "weight": "Weights: {}.",
}


class ColumnRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How one column is read."""

    type: Annotated[Kind, Meta(description="What the column holds.")]
    units: Annotated[
        Annotated[int, Meta(ge=1, le=65536)] | None,
        Meta(description="For a category, an id or a text: embed it, in this many values."),
    ] = None
    order: Annotated[
        DateOrder | None, Meta(description="For a date: the order of year, month and day.")
    ] = None
    missing: Annotated[
        Markers, Meta(description="Cells that stand for a missing value in this column.")
    ] = ()
    strip: Annotated[
        str | tuple[str, ...],
        Meta(description='Text to remove from each cell, such as "$" or "kg", or a list of them.'),
    ] = ""


class Spelling(Struct, frozen=True):
    """The job's keys that say how its files are written. None means that the reader guesses."""

    header: bool | None = None
    decimal: str | None = None
    code_page: str | None = None
    missing: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    separator: str | None = None
    quotes: bool | None = None
    check_totals: bool | None = None
    sheet: SheetName | dict[Split, SheetName] | None = None
    """A sheet that is given by split is also that of each `DataFile`."""
    legacy: tuple[Legacy, ...] = ()


SPELLING_KEYS = tuple(name for name in Spelling.__struct_fields__ if name != "legacy")
"""The fields that are keys of a job's [data]."""


class Settings(Struct):
    """Every setting of a job that changes the prepared table."""

    spelling: Spelling
    targets: tuple[str | int, ...]
    rules: dict[str, ColumnRule]
    target_kinds: tuple[TargetKind, ...]
    shares: tuple[dict[str, float], int, bool] | None
    """With the seed, and whether they are stratified."""
    roles: dict[Role, str]
    texts: tuple[str, ...]
    """If any, the caller reads these columns by itself, and the table has no other inputs."""
    clips_targets: bool = False


class Field(Struct, frozen=True, omit_defaults=True):
    """A column that the model uses. The kind "whole" is a target of classes written as numbers."""

    name: str
    kind: Literal["number", "category", "id", "date", "text", "whole"]
    is_stated: bool = False
    order: DateOrder | None = None
    """The date order that the job states."""
    shown_orders: dict[str, DateOrder | None] = {}
    """The training files' date order for each shape of date. None where the files disagree."""
    means: tuple[float, ...] = ()
    """The mean of a number, or of each part of a date. It replaces a missing value."""
    constant_parts: tuple[int, ...] = ()
    """Indices into `means` of the inputs that never varied, so their weights are untrained."""
    has_flag: bool = False
    """Whether one more input flags a missing value."""
    categories: tuple[str, ...] = ()
    """Sorted by their bytes. A missing value is the category ""."""
    units: int | None = None
    """The size of its embedding, if any. Ids count from 1, and 0 is an unseen category."""
    missing: Markers = ()
    strip: str | tuple[str, ...] = ""
    features: tuple[int, ...] = ()
    """For a text: the hashes of the features that have ids, in ascending order."""
    was_empty: bool = False
    """For a text: whether any training row had none."""
    bounds: tuple[float, float] | None = None
    """For a target: those within which the training rows are held."""

    @property
    def id_names(self) -> tuple[str, ...] | tuple[int, ...]:
        """What the ids from 1 stand for, if the column is embedded."""
        return self.features or self.categories

    @property
    def missing_numbers(self) -> list[float]:
        """The markers that the job gives as numbers, which match any spelling."""
        return [marker for marker in self.missing if not isinstance(marker, str)]

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "date")

    @property
    def had_gaps(self) -> bool:
        return self.has_flag or self.was_empty or self.categories[:1] == ("",)

    @property
    def width(self) -> int:
        """How many values the column adds to x."""
        if self.is_numeric:
            return len(self.means) + self.has_flag
        return 0 if self.units else len(self.categories)

    @property
    def key(self) -> str:
        """The name of its column of ids, kept apart from standard columns and layer positions."""
        is_taken = self.name in STANDARD_COLUMNS or self.name.isdigit()
        return f"{self.name}_ids" if is_taken else self.name


class TableSchema(Encoding, frozen=True, kw_only=True, dict=True):
    """A table's columns, with all that was fitted on its training rows."""

    spelling: Spelling
    names: list[str]
    """The names of all training columns. With no header they are column_0, column_1, ..."""
    has_header: bool
    inputs: list[Field]
    target_field: Field
    left_out: dict[str, str]
    """Why each of the other columns is not used."""
    marks: dict[str, str | None] = msgspec.field(default_factory=dict)
    """The training files' decimal mark for each separator. None where the files disagree."""
    other_targets: list[Field] = msgspec.field(default_factory=list)
    """Of several targets, those after `target_field`."""
    roles: dict[Role, Field] = msgspec.field(default_factory=dict)
    """A time of the kind "category" is a period, such as 2024-Q1."""
    texts: tuple[str, ...] = ()
    """Those of `Settings`, as the table spells them."""
    cure_for_gaps: ClassVar[str] = "list it in data.missing"

    @property
    def target_fields(self) -> list[Field]:
        return [self.target_field, *self.other_targets]

    @property
    def meanings(self) -> list[Classes | Quantity | None]:
        """What each target stands for."""
        if isinstance(self.target, Targets):
            return [each.meaning for each in self.target.each]
        return [self.target]

    @property
    def layouts(self) -> list[list[str]]:
        """What rows to predict may hold by position: all columns, or only those that they need."""
        targets = {field.name for field in self.target_fields}
        unneeded = targets | {field.name for role, field in self.roles.items() if role != "time"}
        return [[name for name in self.names if name not in x] for x in (set(), targets, unneeded)]

    @property
    def is_fitted(self) -> bool:
        return any(field.means or field.id_names for field in self.inputs)

    @property
    def width(self) -> int:
        return sum(field.width for field in self.inputs)

    @property
    def embedded(self) -> list[Field]:
        return [field for field in self.inputs if field.units]

    @property
    def is_measured(self) -> list[bool]:
        """For each value of x, whether it is a number or a date's part, rather than a flag."""
        return [at < len(field.means) for field in self.inputs for at in range(field.width)]

    def respelled(self, key: str, value: object) -> Self | None:
        if key not in Spelling.__struct_fields__:
            return None
        return replace(self, spelling=replace(self.spelling, **{key: value}))

    def input_name(self, position: int) -> str:
        for field in self.inputs:
            if position < field.width:
                break
            position -= field.width
        part = f" ({DATE_PARTS[position]})" if field.kind == "date" else ""
        return f"column {field.name!r}{part}"

    def target_name(self, position: int = 0) -> str:
        return f"column {self.target_fields[position].name!r}"

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        is_measured, fills = self._measures
        return np.where(is_measured & (rows != fills.astype(rows.dtype)), rows, np.nan)

    @functools.cached_property
    def _measures(self) -> tuple[np.ndarray, np.ndarray]:
        """`is_measured`, and the value that fills each input's gaps, or NaN if it had none."""
        fills = [
            field.means[at] if field.has_flag and at < len(field.means) else np.nan
            for field in self.inputs
            for at in range(field.width)
        ]
        return np.array(self.is_measured), np.array(fills)

    def describe(self) -> list[str]:
        groups: dict[str, list[str]] = {}
        for field in self.inputs:
            count = f"{len(field.id_names):,}"
            if field.is_numeric:
                heading, shown = f"{field.kind.title()}s", field.name
            elif field.kind == "text":
                heading, shown = "Texts", f"{field.key} ({count} features)"
            elif field.units:
                heading, shown = "Embedded", f"{field.key} ({count} values in {field.units} units)"
            else:
                heading, shown = "Categories, one-hot", f"{field.name} ({count})"
            groups.setdefault(heading, []).append(shown)
            if field.has_flag:
                groups.setdefault("Gaps filled with the mean and flagged", []).append(field.name)
        # Columns of numbers are no surprise, so only their list is shortened.
        lines = [
            f"{heading}: {_some(names) if heading == 'Numbers' else ', '.join(names)}."
            for heading, names in groups.items()
        ]
        lines += [f"Left out: {name} ({why})." for name, why in self.left_out.items()]
        lines += [_ROLE_LINES[role].format(field.name) for role, field in self.roles.items()]
        targets = {f.name: own for f, own in zip(self.target_fields, self.meanings, strict=True)}
        labels = {name: own.labels for name, own in targets.items() if isinstance(own, Classes)}
        one_hot = {field.name: field.categories for field in self.inputs if not field.units}
        for name, values in [*one_hot.items(), *labels.items()]:
            seen: dict[str, str] = {}
            for value in values:
                if (twin := seen.setdefault(folded(value).rstrip("."), value)) != value:
                    lines.append(f"Kept apart in {name}, though alike: {twin!r} and {value!r}.")
                    break
        lines += [f"Target: {name}, {_described(own)}." for name, own in targets.items()]
        return list(map(printable, lines))


def _described(meaning: Classes | Quantity | None) -> str:
    match meaning:
        case Classes(labels):
            return f"{len(labels):,} classes ({_some(labels)})"
        case Quantity(shift, scale):
            return f"a quantity (mean {shift:.4g}, deviation {scale:.4g})"
    return "numbers, used as they are"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


class StoredSplit(Struct, frozen=True):
    """One split on disk: a .npy file of the rows' places, and one for each column."""

    split: str
    columns: list[str]
    unit: Unit
    starts: list[int]
    """The index of the first example from each source file."""
    notes: list[str]
    roles: list[Role]
    """The training set's "group" or "time", whose file comes last."""
    texts: list[str] = msgspec.field(default_factory=list)
    """The ragged columns. Their files have where each row ends among the `tokens_path`'s ids."""

    def tokens_path(self, folder: Path, column: str) -> Path:
        return folder / f"{self.split}.{self.columns.index(column)}.tokens"

    def paths(self, folder: Path) -> list[Path]:
        names = ("places", *range(len(self.columns)), *self.roles)
        return [folder / f"{self.split}.{name}.npy" for name in names]

    def open(self, folder: Path, files: Sequence[DataFile]) -> Examples:
        places, *arrays = (np.asarray(np.load(path, "r")) for path in self.paths(folder))
        roles = dict(zip(self.roles, arrays[len(self.columns) :], strict=True))
        columns: dict[str, Column] = dict(zip(self.columns, arrays, strict=False))
        for name in self.texts:
            ids = np.asarray(np.memmap(self.tokens_path(folder, name), np.int32, "r"))
            columns[name] = RaggedRows(ids, np.append(0, arrays[self.columns.index(name)]))
        return Examples(
            columns,
            dict.fromkeys(self.columns, files[0]),
            places,
            self.unit,
            notes=self.notes,
            starts=list(zip(self.starts, files, strict=True)),
            groups=roles.get("group"),
            times=roles.get("time"),
        )


def folded(name: str) -> str:
    """A column name without differences of case, spacing, underscores or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def find_columns(file: DataFile, names: list[str], wanted: list[str], wanted_by: str) -> list[int]:
    """Case, spaces and underscores count only where they tell two columns apart."""
    found, alike = {name: at for at, name in enumerate(names)}, dict[str, list[int]]()
    if absent := [name for name in wanted if name not in found]:
        for at, name in enumerate(names):
            alike.setdefault(folded(name), []).append(at)
    for name in absent:
        if len(places := alike.get(folded(name), [])) != 1:
            nearest = get_close_matches(name, names, n=1, cutoff=0)[0]
            raise file.error(
                f"{wanted_by} the column {name!r}, which this table lacks; the nearest is "
                f"{reprlib.repr(nearest)}. Correct the name, or add the column."
            )
        found[name] = places[0]
    return [found[name] for name in wanted]


def rule_advice(name: str, kind: str) -> str:
    """The part of an error message that says how to state a column's kind."""
    return f'set {reprlib.repr(name)} = "{kind}" in [data.columns]'
