"""Cells as numbers, in a file whose decimal mark must be beyond doubt."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import (
    Cells,
    Sheet,
    as_numpy,
    matches,
    rule_advice,
    string_array,
    without_missing,
)
from singa_py.data.formats.tables.fields import DateOrder

_MINUS = "\u2212"
_GROUPS = " '\xa0\u202f\u2019"
_CURRENCY = "[$€£¥]"
# Wider than what is read, so that a column of prices is refused rather than made a category.
NUMBER_LIKE = (
    f"[-+({_MINUS}]?{_CURRENCY}? ?-?(?:[0-9]+(?:[.,{_GROUPS}][0-9]{{3}})*(?:[.,][0-9]*)?"
    f"|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?(?:[ \xa0]?(?:%|{_CURRENCY})|[-)])?"
)
_OTHER = {".": ",", ",": "."}
_EITHER = "[-+]?[1-9][0-9]{0,2}[%s][0-9]{3}"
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


def _pattern(mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_GROUPS}][0-9]{{3}})+"
    return (
        f"[-+{_MINUS}]?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        "(?:[eE][-+]?[0-9]+)?"
    )


class Numbers:
    """Reads one file's numbers. `shown` has the marks of training's files, by their separator."""

    def __init__(
        self,
        sheet: Sheet,
        stated: str | None,
        missing: Sequence[str],
        shown: Mapping[str, str | None],
    ) -> None:
        self._missing, self._shown = missing, shown
        self.separator = (sheet.width > 1 and sheet.separator) or ""
        self.mark = stated
        self._evidence = f'data.decimal is "{stated}"'
        if sheet.separator is None:
            self.mark, self._evidence = ".", "this format marks decimals with a point"
        self._missing_numbers = []
        for marker in missing:
            with contextlib.suppress(ValueError):
                self._missing_numbers.append(float(marker))

    def settle(self, columns: Sequence[Cells]) -> None:
        """Find the mark in a chunk's columns of numbers, unless it is known or they have none."""
        if self.mark:
            return
        marked = [
            cells for cells in columns if pc.match_substring_regex(cells.text, "[.,]").true_count
        ]
        for cells in marked:
            fits = {mark: matches(cells.text, _pattern(mark)) for mark in ".,"}
            if (telling := pc.xor(*fits.values())).true_count:
                self.mark = "." if fits["."].filter(telling)[0].as_py() else ","
                self._evidence = "{} has {}".format(*cells.first(telling))
                return
        # Where decimals have commas and thousands points, something else separates the columns.
        points_may_group = self.separator in (";", "\t") or (
            self.separator != "," and any(mark != "." for mark in self._shown.values())
        )
        may_group, usual = ".," if points_may_group else ",", self._shown.get(self.separator)
        for cells in marked:
            if usual and matches(cells.text, _EITHER % ".,").true_count:
                self.mark, self._evidence = usual, f'the training rows have "{usual}"'
                return
            if (doubtful := matches(cells.text, _EITHER % may_group)).true_count:
                raise cells.error(
                    doubtful,
                    "may have decimals or thousands. Set data.decimal to this file's decimal "
                    'mark, "." or ","'
                    + ", or save it as the training files were saved" * bool(self._shown)
                    + ".",
                )
            if matches(cells.text, _EITHER % ".").true_count:
                self.mark, self._evidence = ".", "earlier rows mark decimals with a point"

    def read(self, cells: Cells, text: pa.Array, cure: str = "") -> np.ndarray:
        """Float64 values that fit a float32, with NaN for the missing."""
        text, values = without_missing(text, self._missing), None
        if self.mark != ",":
            with contextlib.suppress(pa.ArrowInvalid):
                values = text.cast(pa.float64())
        if values is None:
            values = self._respelled(cells, text, cure).cast(pa.float64())
        numbers = as_numpy(values)
        if self._missing_numbers:
            numbers = np.where(np.isin(numbers, self._missing_numbers), np.nan, numbers)
        with np.errstate(over="ignore"):
            if (wrong := np.isinf(numbers.astype(np.float32))).any():
                cure = "Replace the value, or list it in data.missing."
                raise cells.error(wrong, f"is not a finite float32. {cure}")
        return numbers

    def _respelled(self, cells: Cells, text: pa.Array, cure: str) -> pa.Array:
        mark = self.mark or "."
        if (wrong := pc.invert(matches(text, _pattern(mark)))).true_count:
            if matches(text.filter(wrong), _pattern(_OTHER[mark]))[0].as_py():
                problem = f"has the other decimal mark: {self._evidence}. Use one mark in a file."
                raise cells.error(wrong, problem)
            cure = (
                cure
                or f"If the column is not one of numbers, {rule_advice(cells.name, 'category')}."
            )
            raise cells.error(
                wrong,
                "is not a number. Correct it, remove units and rows of totals, or list it in "
                f"data.missing. {cure}",
            )
        text = pc.replace_substring_regex(text, f"[{_OTHER[mark]}{_GROUPS}]", "")
        return pc.replace_substring(pc.replace_substring(text, _MINUS, "-"), ",", ".")


def _whole(text: pa.Array) -> np.ndarray:
    """0 for what is absent, and a month's number for its name."""
    months = pc.index_in(
        pc.ascii_lower(pc.utf8_slice_codeunits(text, 0, 3)), string_array(_MONTHS.split("|"))
    )
    digits = pc.if_else(pc.ascii_is_decimal(text), text, "0").cast(pa.int64())
    return as_numpy(pc.add(digits, pc.add(months.fill_null(-1), 1)))


def date_readings(text: pa.Array) -> dict[DateOrder, np.ndarray]:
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
        seconds, present = date_readings(text), as_numpy(text.is_valid())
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
                f"in data.missing, or {rule_advice(cells.name, 'category')}.",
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
