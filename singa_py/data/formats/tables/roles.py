"""The columns of groups, times and weights."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import Cells, Sheet, is_missing
from singa_py.data.formats.tables.fields import Role

# Beyond these, a weighted gradient would overflow or vanish as a float32.
LEAST_WEIGHT, MOST_WEIGHT = 1e-18, 1e18
_PERIOD = "^(?P<year>[0-9]{4})[-/ ]?[QqWwMmHh]?(?P<part>[0-9][0-9]?)$"


def role_key(role: Role) -> str:
    """The role's name among parsed columns. A time may be an input too, under its own name."""
    return f" {role}"  # no name of a table's column begins with a space


def periods(cells: Cells, text: pa.Array) -> np.ndarray:
    """Months, quarters or weeks such as 2024-03, as numbers in their order. NaN if missing."""
    found = pc.extract_regex(text, _PERIOD)
    if (wrong := pc.and_not(text.is_valid(), found.is_valid())).true_count:
        raise cells.error(
            wrong,
            "is no time. Give data.time a column of dates, of numbers, or of periods such as "
            "2024-03 or 2024-Q1.",
        )
    year, part = (np.asarray(pc.struct_field(found, at).cast(pa.float64())) for at in (0, 1))
    return np.asarray(year * 100 + part)


def check_role(sheet: Sheet, role: Role, name: str, column: pa.Array, places: pa.Array) -> None:
    """Every example needs its group, time and weight."""
    problems = [(is_missing(column), f"the {role} is missing. Fill it in, or remove the row.")]
    if role == "weight":
        weights, most = np.asarray(column), f"{MOST_WEIGHT:g}"
        problems += [
            (weights < 0, "the weight is negative. Give 0 for a row that must not count."),
            (weights > MOST_WEIGHT, f"the weight is above the limit of {most}. Scale them down."),
        ]
    for wrong, problem in problems:
        if wrong.any():
            place = f"{sheet.unit} {places[int(wrong.argmax())]}, column {name!r}"
            raise sheet.file.error(f"{place}: {problem}")
