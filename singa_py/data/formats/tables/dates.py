"""Cells as dates, in a column whose order of day and month must be beyond doubt."""

import re
from collections.abc import Mapping
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import Cells, as_numpy, matches, rule, texts
from singa_py.data.formats.tables.fields import DateOrder

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_NAME = f"(?i:(?:{_MONTHS})[a-z]*)"
_GAP = "(?:[-/ ]|[.,] ?)"
DATE = (
    f"(?P<a>[0-9]{{4}}|[0-9][0-9]?|{_NAME}){_GAP}(?P<b>[0-9][0-9]?|{_NAME}){_GAP}"
    "(?P<c>[0-9]{4}|[0-9][0-9]?)(?:(?:T|,? )(?P<hour>[0-9][0-9]?):(?P<minute>[0-5][0-9])"
    "(?::(?P<second>[0-6][0-9])(?:[.,][0-9]+)?)? ?(?P<half>[AaPp][Mm])? ?"
    "(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>[0-9][0-9]):?(?P<minutes>[0-9][0-9])?)?)?"
)
_DAY = 86_400
_LAST_SHORT_YEAR = 68  # as in POSIX, 68 is 2068 and 69 is 1969


def _whole(text: pa.Array) -> np.ndarray:
    """0 for what is absent, and a month's number for its name."""
    months = pc.index_in(
        pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, 3)), texts(_MONTHS.split("|"))
    )
    digits = pc.if_else(pc.ascii_is_decimal(text), text, "0").cast(pa.int64())
    return as_numpy(pc.add(digits, pc.add(months.fill_null(-1), 1)))


def readings(text: pa.Array) -> dict[DateOrder, np.ndarray]:
    """Seconds since 1970 under each order, with NaN where a cell is no date in it."""
    encoded = pc.dictionary_encode(text.fill_null(""))
    found = pc.extract_regex(encoded.dictionary, f"^{DATE}$")
    parts = {
        f.name: part.fill_null("") for f, part in zip(found.type, found.flatten(), strict=True)
    }
    n = {name: _whole(part) for name, part in parts.items()}
    digits = {
        name: as_numpy(pc.binary_length(parts[name])) * as_numpy(pc.ascii_is_decimal(parts[name]))
        for name in "abc"
    }
    half = as_numpy(pc.ascii_lower(parts["half"]))
    hour = np.where(half == "", n["hour"], n["hour"] % 12 + 12 * (half == "pm"))
    zone = (n["hours"] * 60 + n["minutes"]) * np.where(as_numpy(parts["sign"]) == "-", -1, 1)
    clock = (hour * 60 + n["minute"] - zone) * 60 + n["second"]
    seconds = {}
    for order in get_args(DateOrder):
        y, m, d = ("abc"[order.index(letter)] for letter in "ymd")
        year = n[y] + (digits[y] == 2) * np.where(n[y] > _LAST_SHORT_YEAR, 1900, 2000)
        month = ((year - 1970) * 12 + n[m] - 1).astype("datetime64[M]")
        day = month.astype("datetime64[D]") + (n[d] - 1)
        valid = (digits[y] >= 2) & (digits[m] <= 2) & (n[m] >= 1) & (n[m] <= 12) & (hour <= 24)
        valid &= np.isin(digits[d], (1, 2)) & (day.astype("datetime64[M]") == month)
        each = np.where(valid, day.astype(np.int64) * _DAY + clock, np.nan)
        seconds[order] = each[as_numpy(encoded.indices)]
    return seconds


def _shape(date: str) -> str:
    """Of its first two parts, as "n/n", "y-n" or "n-m". An order says nothing of other shapes."""
    for part, letter in ("[A-Za-z]+", "m"), ("[0-9]{4}", "y"), ("[0-9]+", "n"):
        date = re.sub(part, letter, date)
    return date[:3]


class Dates:
    """Reads one column of one file. `shown` settles the order where its cells allow several."""

    def __init__(self, stated: DateOrder | None, shown: Mapping[str, DateOrder | None]) -> None:
        self._stated, self._shown = stated, shown
        self.orders: list[DateOrder] = [stated] if stated else list(get_args(DateOrder))
        self.shape = ""

    def read(self, cells: Cells, text: pa.Array) -> np.ndarray:
        """Seconds since 1970, with NaN for the missing."""
        seconds, present = readings(text), as_numpy(text.is_valid())
        spelling = "not spelled like the others"
        if self._stated:
            # A date that begins with its whole year, as those of Parquet do, has one reading.
            is_plain = as_numpy(matches(text, "[0-9]{4}.*").fill_null(False))
            seconds[self._stated] = np.where(is_plain, seconds["ymd"], seconds[self._stated])
            spelling = f"not in the order {self._stated} that the job states"
        wrong = {order: np.isnan(seconds[order]) & present for order in self.orders}
        if not (orders := [order for order in self.orders if not wrong[order].any()]):
            raise cells.error(
                min(wrong.values(), key=np.count_nonzero),
                f"is not a date, or {spelling}. Write it as 2024-01-31, list it "
                f"in data.missing, or {rule(cells.name, 'category')}.",
            )
        if not self.shape and present.any():
            self.shape = _shape(text[int(present.argmax())].as_py())
        usual = self._shown.get(self.shape)
        self.orders = [usual] if usual and usual in orders else orders
        for other in self.orders[1:]:
            if (differs := present & (seconds[other] != seconds[orders[0]])).any():
                raise cells.error(
                    differs,
                    f"may be in the order {orders[0]} or {other}. Write dates as 2024-01-31, or "
                    f'set {cells.name!r} = {{ type = "date", order = "{other}" }} in '
                    "[data.columns], with the right order.",
                )
        return seconds[self.orders[0]]


def date_parts(seconds: np.ndarray) -> list[np.ndarray]:
    """Those that `DATE_PARTS` names."""
    is_missing = np.isnan(seconds)
    days, clock = np.divmod(np.where(is_missing, 0, seconds).astype(np.int64), _DAY)
    month = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    parts = seconds / _DAY, month, (days + 3) % 7, clock / 3600
    return [np.where(is_missing, np.nan, part).astype(np.float32) for part in parts]
