"""Examples that Python code made: named columns of arrays, or of any plain values."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from singa_py.data.encoding import Encoding
from singa_py.data.examples import Column, Examples, where_wrong
from singa_py.data.files import DataFile
from singa_py.data.fingerprints import plain_fingerprint
from singa_py.data.sample import in_range, needs_float64


class PythonEncoding(Encoding, tag="python", frozen=True):
    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        raise files[0].error(
            "this run's examples were made by data.python, so it reads no files. "
            "Give a dict of columns to the run that singa_py.load returns."
        )


def from_columns(given: object, file: DataFile, float64: Collection[str] | None) -> Examples:
    """The columns in `float64` become that. With None, those do that float32 does not serve."""
    if not isinstance(given, Mapping) or not given or not all(isinstance(n, str) for n in given):
        raise file.error('a split must be a dict of named columns, such as {"x": ..., "y": ...}.')
    columns = {name: _column(name, column, file, float64) for name, column in given.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        raise file.error(f"the columns have lengths {lengths}. Give each one entry per example.")
    for name, column in columns.items():
        if not isinstance(column, np.ndarray):
            continue
        if (wrong := where_wrong(column, lambda part: ~in_range(part))) is not None:
            row = np.argwhere(wrong)[0, 0]
            raise file.error(
                f"row {row} of the column {name!r} is not finite as a float32. Correct it."
            )
    return Examples.of(columns, file)


def _column(name: str, column: object, file: DataFile, float64: Collection[str] | None) -> Column:
    if isinstance(column, list | tuple):
        plain_fingerprint(f"the column {name!r}", column, file)
        return list(column)
    array = np.asarray(column)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise file.error(f"the column {name!r} must be a list, or an array of real numbers.")
    kept: type = np.float32 if array.dtype.kind == "f" else np.int64
    if array.dtype == np.uint8:
        kept = np.uint8
    if name in (float64 or ()) or (float64 is None and kept is np.float32 and needs_float64(array)):
        kept = np.float64
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, kept)
