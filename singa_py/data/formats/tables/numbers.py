"""Cells as numbers, in a file whose decimal mark must be beyond doubt."""

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import (
    Cells,
    Sheet,
    as_numpy,
    matches,
    rule,
    without_missing,
)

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
            cure = cure or f"If the column is not one of numbers, {rule(cells.name, 'category')}."
            raise cells.error(
                wrong,
                "is not a number. Correct it, remove units and rows of totals, or list it in "
                f"data.missing. {cure}",
            )
        text = pc.replace_substring_regex(text, f"[{_OTHER[mark]}{_GROUPS}]", "")
        return pc.replace_substring(pc.replace_substring(text, _MINUS, "-"), ",", ".")
