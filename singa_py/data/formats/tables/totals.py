"""Rows of totals at the end of a CSV file, which must not become examples."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singa_py.data.formats.tables.cells import Chunk, as_numpy, matches

_LABEL = "(?i: *(?:grand )?(?:totals?|sum):? *)"
_LAST_ROWS = 4
_OUTER_COLUMNS = 8  # at each side of a wide table


def totals_row(last: Chunk, is_whole_table: bool) -> int | None:
    """One of the last rows, if it alone is labelled as totals or it holds its columns' sums."""
    labels = last.columns[0]
    ends = range(max(0, len(labels) - _LAST_ROWS), len(labels))
    if matches(labels, _LABEL).true_count == 1:
        for row in ends:
            if re.fullmatch(_LABEL, labels[row].as_py()):
                return row
    if not is_whole_table:
        return None
    columns = last.columns[:_OUTER_COLUMNS] + last.columns[_OUTER_COLUMNS:][-_OUTER_COLUMNS:]
    for mark in ".,":
        numbers = [_numbers(column, mark) for column in columns]
        for row in ends:
            if _holds_sums(numbers, row):
                return row
    return None


def _numbers(column: pa.Array, mark: str) -> np.ndarray:
    """With 0 for what is not a number."""
    text = pc.replace_substring_regex(column, "[ '\xa0%s]" % ("," if mark == "." else "."), "")
    text = pc.replace_substring(text, ",", ".")
    is_number = matches(text, r"-?[0-9]{1,30}(?:\.[0-9]+)?")
    return as_numpy(pc.if_else(is_number, text, "0").cast(pa.float64()))


def _holds_sums(columns: list[np.ndarray], row: int) -> bool:
    terms = 0
    for column in columns:
        above = column[:row]
        total, count = above.sum(), np.count_nonzero(above)
        # A sum within reach of the column's values, or of few of them, may be met by chance.
        if count > 2 and abs(total) > 2 * abs(above).max():
            terms += count * (abs(column[row] - total) <= 1e-5 * abs(total))
    return terms >= 8
