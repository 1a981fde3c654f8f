"""What a job says about a table's columns, and what is fitted for each."""

import reprlib
import unicodedata
from difflib import get_close_matches
from typing import Annotated, Literal

from msgspec import Meta, Struct

from singa_py.column_names import STANDARD_COLUMNS
from singa_py.data.files import DataFile

Kind = Literal["number", "category", "id", "date", "ignore"]
DateOrder = Literal["ymd", "dmy", "mdy"]
Task = Literal["classes", "quantity"]
TargetKind = Task | Literal["as it looks", "as stored"]
"""Of a target. With the last, only text becomes classes."""

DATE_PARTS = ("days", "month", "weekday", "hour")
FEWEST_IN_CLASS = 3  # rows, for whole numbers to be guessed to be classes


class ColumnRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How one column is read."""

    type: Annotated[Kind, Meta(description="What the column holds.")]
    units: Annotated[
        Annotated[int, Meta(ge=1, le=65536)] | None,
        Meta(description="For a category or an id: embed it, in this many values."),
    ] = None
    order: Annotated[
        DateOrder | None, Meta(description="For a date: the order of year, month and day.")
    ] = None


class Spelling(Struct, frozen=True):
    """How a job's files are written, as far as the job says."""

    header: bool | None = None
    decimal: str | None = None
    code_page: str | None = None
    missing: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    separator: str | None = None


class Field(Struct, frozen=True, omit_defaults=True):
    """A column in use. A "whole" one is a target whose classes are written as numbers."""

    name: str
    kind: Literal["number", "category", "id", "date", "whole"]
    is_stated: bool = False
    order: DateOrder | None = None
    """Of a date, as the job states it."""
    shown_orders: dict[str, DateOrder | None] = {}
    """Of a date, by the shape of the training files' cells. None where those files disagree."""
    means: tuple[float, ...] = ()
    """Of a number, or of each part of a date. They stand in for a missing value."""
    constant_parts: tuple[int, ...] = ()
    """Those of the means from which training never differed, so that no model learned from them."""
    has_flag: bool = False
    """Whether an input after those says that the value was missing."""
    categories: tuple[str, ...] = ()
    """In the order of their bytes. A missing value is the category ""."""
    units: int | None = None
    """If it is embedded. Its ids count the categories from 1, and 0 is for an unseen one."""

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "date")

    @property
    def had_gaps(self) -> bool:
        return self.has_flag or self.categories[:1] == ("",)

    @property
    def width(self) -> int:
        """How many values of x it makes."""
        if self.is_numeric:
            return len(self.means) + self.has_flag
        return 0 if self.units else len(self.categories)

    @property
    def key(self) -> str:
        """The name of its column of ids, which must not be that of a layer's position."""
        return (
            f"{self.name}_ids"
            if self.name in STANDARD_COLUMNS or self.name.isdigit()
            else self.name
        )


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


def find_column(file: DataFile, names: list[str], name: str, wanted_by: str) -> int:
    """Case, spaces and underscores count only where they tell two columns apart."""
    if name in names:
        return names.index(name)
    alike = [index for index, other in enumerate(names) if folded(other) == folded(name)]
    if len(alike) == 1:
        return alike[0]
    nearest = get_close_matches(name, names, n=1, cutoff=0)[0]
    raise file.error(
        f"{wanted_by} the column {name!r}, which this table lacks; the nearest is "
        f"{reprlib.repr(nearest)}. Correct the name, or add the column."
    )
