"""Finding the row of totals with which a spreadsheet may end."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import Chunk, matches

LABEL = "(?i: *(?:grand )?(?:totals?|sum):? *)"
LAST_ROWS = 4
_OUTER_COLUMNS = 8  # totals are checked in this many columns at each side


def labelled_row(last: Chunk) -> int | None:
    """A row near the end that is the only one to begin with a word such as "total"."""
    labels = last.columns[0]
    if matches(labels, LABEL).true_count != 1:
        return None
    return next((row for row in _ends(last) if re.fullmatch(LABEL, labels[row].as_py())), None)


def totals_row(opening: Chunk, last: Chunk) -> int | None:
    """A row near the end that holds the sums of columns. A labelled one needs less evidence."""
    is_whole_table, labelled = opening is last, labelled_row(last)
    if labelled is None and not is_whole_table:
        return None
    for mark in ".,":
        numbers = [_numbers(column, mark) for column in _outer(last)]
        if labelled is not None:
            for column, early in zip(numbers, _outer(opening), strict=True):
                above = column[:labelled] if is_whole_table else _numbers(early, mark)
                if _may_be_sum(column[labelled], above, is_whole_table):
                    return labelled
        if is_whole_table:
            for row in _ends(last):
                if _holds_sums(numbers, row):
                    return row
    return None


def _ends(chunk: Chunk) -> range:
    return range(len(chunk.places))[-LAST_ROWS:]


def _outer(chunk: Chunk) -> list[pa.Array]:
    return chunk.columns[:_OUTER_COLUMNS] + chunk.columns[_OUTER_COLUMNS:][-_OUTER_COLUMNS:]


def _may_be_sum(cell: float, above: np.ndarray, is_all_above: bool) -> bool:
    total = above.sum()
    # A sum that is no larger than its terms could be any example's value.
    if abs(total) <= abs(above).max(initial=0):
        return False
    if is_all_above:
        return bool(abs(cell - total) <= 0.01 * abs(total))  # the terms may have been rounded
    return bool(cell / total >= 0.99)


def _numbers(column: pa.Array, mark: str) -> np.ndarray:
    """The column's numbers under a decimal mark, with 0 for other cells."""
    text = pc.replace_substring_regex(column, "[ '\xa0%s]" % ("," if mark == "." else "."), "")
    text = pc.replace_substring(text, ",", ".")
    is_number = matches(text, r"-?[0-9]{1,30}(?:\.[0-9]+)?")
    return np.asarray(pc.if_else(is_number, text, "0").cast(pa.float64()))


def _holds_sums(columns: list[np.ndarray], row: int) -> bool:
    terms = 0
    for column in columns:
        above = column[:row]
        total, count = above.sum(), np.count_nonzero(above)
        # A cell may equal the sum by chance, if the sum is small or has few terms.
        if count > 2 and abs(total) > 2 * abs(above).max():
            terms += count * (abs(column[row] - total) <= 1e-5 * abs(total))
    return terms >= 8
