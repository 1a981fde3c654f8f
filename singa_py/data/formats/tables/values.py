"""Cells as numbers and dates. An ambiguous decimal mark or date order is an error."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import Cells, Sheet, matches, strings, without_missing
from singa_py.data.formats.tables.fields import DateOrder, Field, Spelling, rule_advice
from singa_py.data.sample import LARGEST
from singa_py.run.legacy import remark

OUT_OF_RANGE = "is not a finite float32. Replace the value, or list it in data.missing."
_MINUS = "\u2212"
_GROUPS = " '\xa0\u202f\u2019"
_CURRENCY = "[$€£¥]"
# This matches more than is parsed, so a column of prices is refused instead of made a category.
NUMBER_LIKE = (
    f"[-+({_MINUS}]?{_CURRENCY}? ?-?(?:[0-9]+(?:[.,{_GROUPS}][0-9]{{3}})*(?:[.,][0-9]*)?"
    f"|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?(?:[ \xa0]?(?:%|{_CURRENCY})|[-)])?"
)
_OTHER = {".": ",", ",": "."}
_EITHER = "[-+]?[1-9][0-9]{0,2}[%s][0-9]{3}"  # such as 1,234: decimals or thousands
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# English names, and those of other languages that begin with the same three letters.
_NAME = (
    f"(?i:{_MONTHS}|sept|janv|febr|january|february|march|april|june|july|august|september|october"
    "|november|december|januari?|janvier|janeiro|februari?|febrero|febbraio|mar[tz]|marts|mars"
    "|marzo|aprile|mayo|ju[nl](?:io?|ho)|august(?:us|i)|septi?embre|oct[ou]bre|novembr[eo]"
    "|noviembre|decembre)"
)
_GAP = "(?:[-/ ]|[.,] ?)"
DATE = (
    f"(?P<a>[0-9]{{4}}|[0-9][0-9]?|{_NAME}){_GAP}(?P<b>[0-9][0-9]?|{_NAME}){_GAP}"
    "(?P<c>[0-9]{4}|[0-9][0-9]?)(?:(?:T|,? )(?P<hour>[0-9][0-9]?):(?P<minute>[0-5][0-9])"
    "(?::(?P<second>[0-5][0-9]|60)(?:[.,][0-9]+)?)? ?(?P<half>[AaPp][Mm])? ?"
    "(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>[01][0-9]|2[0-3]):?(?P<minutes>[0-5][0-9])?)?)?"
)
_DATE_FORMATS = ("%y/%m/%d", "%Y/%m/%d")  # %Y comes last, because it reads 21 as the year 21
_DAY = 86_400


def number_pattern(mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]}{_GROUPS}][0-9]{{3}})+"
    return (
        f"[-+{_MINUS}]?(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
        "(?:[eE][-+]?[0-9]+)?"
    )


class Numbers:
    """Reads one file's numbers. `shown` is the training files' decimal mark for each separator."""

    def __init__(self, sheet: Sheet, spelling: Spelling, shown: Mapping[str, str | None]) -> None:
        self._missing, self._shown = spelling.missing, shown
        self.separator = (sheet.width > 1 and sheet.separator) or ""
        self.mark, self._evidence = spelling.decimal, f'data.decimal is "{spelling.decimal}"'
        if sheet.separator is None:
            self.mark, self._evidence = ".", "this format marks decimals with a point"
        self._missing_numbers = []
        for marker in spelling.missing:
            with contextlib.suppress(ValueError):
                self._missing_numbers.append(float(marker))

    def settle(self, columns: Sequence[Cells]) -> None:
        """Find the decimal mark from a chunk's columns of numbers, if it is still unknown."""
        if self.mark:
            return
        marked = [
            cells for cells in columns if pc.match_substring_regex(cells.text, "[.,]").true_count
        ]
        for cells in marked:
            fits = {mark: matches(cells.text, number_pattern(mark)) for mark in ".,"}
            if (telling := pc.xor(*fits.values())).true_count:
                self.mark = "." if fits["."].filter(telling)[0].as_py() else ","
                self._evidence = "{} has {}".format(*cells.first(telling))
                return
        # A file with decimal commas and points between thousands is not separated by commas.
        points_may_group = self.separator in (";", "\t") or (
            self.separator != "," and any(mark != "." for mark in self._shown.values())
        )
        may_group, usual = ".," if points_may_group else ",", self._shown.get(self.separator)
        for cells in marked:
            if usual and matches(cells.text, _EITHER % ".,").true_count:
                self.mark, self._evidence = usual, f'the training rows have "{usual}"'
                return
            if (doubtful := matches(cells.text, _EITHER % may_group)).true_count:
                advice = 'Set data.decimal to this file\'s decimal mark, "." or ","'
                if self._shown:
                    advice += ", or save it as the training files were saved"
                raise cells.error(doubtful, f"may have decimals or thousands. {advice}.")
            if matches(cells.text, _EITHER % ".").true_count:
                self.mark, self._evidence = ".", "earlier rows mark decimals with a point"

    def read(
        self, cells: Cells, text: pa.Array, advice: str = "", codes: Sequence[float] = ()
    ) -> np.ndarray:
        """Float64 values, with NaN for the missing and for the column's own `codes`."""
        text, values = without_missing(text, self._missing), None
        if self.mark != ",":
            with contextlib.suppress(pa.ArrowInvalid):
                values = text.cast(pa.float64())
        if values is None:
            values = self._respelled(cells, text, advice).cast(pa.float64())
        numbers = np.asarray(values)
        if codes := [*self._missing_numbers, *codes]:
            numbers = np.where(np.isin(numbers, codes), np.nan, numbers)
        if (wrong := abs(numbers) > LARGEST["float64"]).any():
            raise cells.error(wrong, OUT_OF_RANGE)
        return numbers

    def _respelled(self, cells: Cells, text: pa.Array, advice: str) -> pa.Array:
        mark = self.mark or "."
        if (wrong := pc.invert(matches(text, number_pattern(mark)))).true_count:
            if matches(text.filter(wrong), number_pattern(_OTHER[mark]))[0].as_py():
                problem = f"has the other decimal mark: {self._evidence}. Use one mark in a file."
                raise cells.error(wrong, problem)
            advice = (
                advice
                or f"If the column is not one of numbers, {rule_advice(cells.name, 'category')}."
            )
            raise cells.error(
                wrong,
                "is not a number. Correct it, remove units and rows of totals, or list it in "
                f"data.missing. {advice}",
            )
        text = pc.replace_substring_regex(text, f"[{_OTHER[mark]}{_GROUPS}]", "")
        return pc.replace_substring(pc.replace_substring(text, _MINUS, "-"), ",", ".")


def date_readings(text: pa.Array, is_loose: bool = False) -> dict[DateOrder, np.ndarray]:
    """Seconds since 1970 under each order, with NaN where a cell is not a date in that order.

    With `is_loose`, any word that begins like a month is one, and times such as 24:59 pass.
    """
    encoded = pc.dictionary_encode(text.fill_null(""))
    # Extracting is faster with any word in place of the months, which are checked below.
    found = pc.extract_regex(encoded.dictionary, f"^{DATE.replace(_NAME, '[A-Za-z]+')}$")
    parts = {
        f.name: pc.ascii_lower(pc.struct_field(found, f.name)).fill_null("") for f in found.type
    }
    # Many times of day share a date, so each distinct date is parsed once.
    days = pc.dictionary_encode(pc.binary_join_element_wise(*(parts[p] for p in "abc"), "/"))
    written, clock, seconds = (
        pc.split_pattern(days.dictionary, "/"),
        _clock(parts, is_loose),
        {},
    )
    names = f"(?:{_MONTHS}).*" if is_loose else _NAME
    for order in get_args(DateOrder):
        year, month, day = (pc.list_element(written, order.index(letter)) for letter in "ymd")
        # strptime's own month names depend on the locale, and lack "Sept".
        index = pc.index_in(pc.utf8_slice_codeunits(month, 0, 3), strings(_MONTHS.split("|")))
        month = pc.if_else(matches(month, names), pc.add(index, 1).cast(pa.string()), month)
        spelled = pc.binary_join_element_wise(year, month, day, "/")
        dates = pc.coalesce(*(pc.strptime(spelled, f, "s", True) for f in _DATE_FORMATS))
        # %y accepts the 1 of "1.2.3", and older versions of Arrow move 30 February into March.
        is_same_day = pc.equal(pc.day(dates).cast(pa.string()), pc.utf8_ltrim(day, "0"))
        dates = pc.if_else(pc.and_(is_same_day, matches(year, "..+")), dates, None)
        midnights = np.asarray(dates.cast(pa.int64()), np.float64)[days.indices]
        seconds[order] = (midnights + clock)[encoded.indices]
    return seconds


def _clock(parts: dict[str, pa.Array], is_loose: bool) -> np.ndarray:
    """Seconds from the date's midnight in UTC, or NaN. strptime refuses 24:00 and 0:30 AM."""
    hour, minute, second, hours, minutes = (
        np.asarray(pc.utf8_lpad(parts[name], 1, "0").cast(pa.int64()))
        for name in ("hour", "minute", "second", "hours", "minutes")
    )
    is_am, is_pm = (np.asarray(pc.equal(parts["half"], half)) for half in ("am", "pm"))
    if is_loose:
        hour = np.where(is_am | is_pm, hour % 12, hour)
    hour = np.select([is_am & (hour == 12), is_pm & (hour < 12)], [0, hour + 12], hour)
    local = (hour * 60 + minute) * 60 + second
    zone = (hours * 60 + minutes) * np.where(pc.equal(parts["sign"], "-"), -60, 60)
    is_valid = (
        (hour <= 24 if is_loose else local <= _DAY)
        & ~(is_am & (hour > 12))
        & ~(is_pm & (hour > 23))
    )
    return np.where(is_valid, local - zone, np.nan)


def _shape(date: str) -> str:
    """The pattern of a date's first two parts, such as "n/n" or "y-n". Each has its own order."""
    for part, letter in ("[A-Za-z]+", "m"), ("[0-9]{4}", "y"), ("[0-9]+", "n"):
        date = re.sub(part, letter, date)
    return date[:3]


class Dates:
    """Reads one column of one file. `shown`, from the training files, resolves ambiguous orders."""

    def __init__(
        self, stated: DateOrder | None, shown: Mapping[str, DateOrder | None], spelling: Spelling
    ) -> None:
        self._stated, self._shown = stated, shown
        self._is_loose = "loose_dates" in spelling.legacy
        self.orders: list[DateOrder] = [stated] if stated else list(get_args(DateOrder))
        self.shape = ""

    def read(self, cells: Cells, text: pa.Array) -> np.ndarray:
        """Seconds since 1970, with NaN for the missing."""
        seconds, present = date_readings(text, self._is_loose), np.asarray(text.is_valid())
        spelling = "not spelled like the others"
        if self._stated:
            # A date that begins with a four-digit year, as in Parquet, is always year, month, day.
            is_plain = np.asarray(matches(text, "[0-9]{4}.*").fill_null(False))
            seconds[self._stated] = np.where(is_plain, seconds["ymd"], seconds[self._stated])
            spelling = f"not in the order {self._stated} that the job states"
        wrong = {order: np.isnan(seconds[order]) & present for order in self.orders}
        if not (orders := [order for order in self.orders if not wrong[order].any()]):
            raise cells.error(
                min(wrong.values(), key=np.count_nonzero),
                f"is not a date, or {spelling}. Write it as 2024-01-31, list it "
                f"in data.missing, or {rule_advice(cells.name, 'category')}.",
            )
        if self._is_loose and (np.isnan([*date_readings(text).values()]).all(0) & present).any():
            note = remark("loose_dates", f"column {cells.name!r} has malformed dates")
            cells.sheet.notes += [note] * (note not in cells.sheet.notes)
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


def numeric_inputs(field: Field, column: pa.Array) -> list[np.ndarray]:
    """The float64 inputs made from a column: a number itself, or a date's `DATE_PARTS`."""
    if field.kind != "date":
        return [np.asarray(column)]
    seconds = np.asarray(column)
    is_missing = np.isnan(seconds)
    days, clock = np.divmod(np.where(is_missing, 0, seconds).astype(np.int64), _DAY)
    month = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    parts = seconds / _DAY, month, (days + 3) % 7, clock / 3600
    return [np.where(is_missing, np.nan, part) for part in parts]
