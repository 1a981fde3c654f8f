"""Examples from a pair of array files. IDX and .npy differ only in their headers."""

import io
import math
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.encoding import Encoding, Quantity
from singa_py.data.examples import Examples, converted
from singa_py.data.files import DataFile
from singa_py.data.sample import Sample, in_range, sample_rows
from singa_py.data.shared import shared
from singa_py.machine import granted_memory

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAX_AXES = 32
_MAX_GZIP_RATIO = 1032  # deflate can do no better
_CHUNK = 1 << 20  # values converted at a time, so that a float64 file is never held whole
_COPY_AGAIN = "Copy or download it again."


class _ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


class ArrayEncoding(Encoding, tag="arrays", frozen=True, kw_only=True):
    keep_integers: bool

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        if not 1 + need_targets <= len(files) <= 3:
            raise files[0].error(
                "this run reads arrays. Give the file of inputs, then the file of targets "
                "(not needed to predict), then the file of the mask if there is one."
            )
        x, y, mask = (*files, None, None)[:3]
        assert x is not None
        return standardised(read_arrays(x, y, mask, self.keep_integers, self.float64), self)


def standardised(examples: Examples, encoding: Encoding) -> Examples:
    if isinstance(encoding.target, Quantity) and TARGET in examples.columns:
        return encoding.target.applied_to(examples)
    return examples


def read_arrays(
    x_file: DataFile,
    y_file: DataFile | None,
    mask_file: DataFile | None = None,
    keep_integers: bool = False,
    float64: Collection[str] | None = (),
) -> Examples:
    """Inputs, targets and perhaps a mask, as `read_columns` gives them."""
    given = {INPUT: x_file, TARGET: y_file, MASK: mask_file}
    files = {name: file for name, file in given.items() if file}
    return read_columns(files, keep_integers, float64)


def read_columns(
    files: dict[str, DataFile], keep_integers: bool, float64: Collection[str] | None
) -> Examples:
    """Each column from an IDX or .npy file, plain or gzipped.

    With `keep_integers`, integer inputs stay integers, because they may be ids. The columns in
    `float64` are read as that. With None, those are whose differences float32 would lose.
    """

    def exact(stored: np.dtype[Any]) -> type:
        return np.int64 if np.can_cast(stored, np.int64) else np.float32

    def compact(stored: np.dtype[Any]) -> type:
        return np.uint8 if stored == np.uint8 else exact(stored) if keep_integers else np.float32

    def bytes_or_exact(stored: np.dtype[Any]) -> type:
        return np.uint8 if stored == np.uint8 else exact(stored)

    kept_as = {INPUT: compact, TARGET: exact, MASK: exact}
    columns = {}
    for name, file in files.items():
        column = None
        if name not in (float64 or ()):
            column = _read(file, kept_as.get(name, bytes_or_exact), may_give_up=float64 is None)
        columns[name] = _read(file, lambda _: np.float64) if column is None else column
    first = INPUT if INPUT in columns else next(iter(columns))
    count = len(columns[first])
    for name, column in columns.items():
        if len(column) != count:
            entries = "targets" if name == TARGET else "rows"
            raise files[name].error(
                f"holds {len(column):,} {entries}, but {files[first].path} holds {count:,} "
                f"examples. Give {first} and {name} files that belong together."
            )
    if INPUT in columns and columns[INPUT].ndim == 1:
        columns[INPUT] = columns[INPUT].reshape(-1, 1)
    return Examples(dict(columns), files, range(count), "row")


def stored_form(file: DataFile) -> tuple[np.dtype[Any], tuple[int, ...], bool]:
    """An array's type and shape in its file, and whether that file is IDX."""
    with file.open() as stream:
        is_idx = stream.read(2) == b"\0\0"
        stream.seek(0)
        shape, _, dtype = _header(file, stream)
    return dtype, shape, is_idx


def _read(
    file: DataFile, kept_as: Callable[[np.dtype[Any]], type], may_give_up: bool = False
) -> Any:
    """The array. With `may_give_up`, None if narrowing it would lose its differences."""
    with file.open() as stream:
        header = _header(file, stream)
        dtype: np.dtype[Any] = np.dtype(kept_as(header.dtype))
        _check_size(file, stream, header, dtype)
    may_lose = may_give_up and not np.can_cast(header.dtype, dtype)
    if may_lose and _sample(file, header).needs_float64().any():
        return None

    def pieces() -> Iterator[NDArray[Any]]:
        for start, stored in _stored_chunks(file, header):
            with np.errstate(over="ignore", invalid="ignore"):
                values = stored.astype(dtype, copy=False)
            _check_range(file, header, stored, values, start)
            yield values

    if header.fortran_order:
        return converted(shared(header.shape[::-1], dtype, pieces).T, dtype)
    return shared(header.shape, dtype, pieces)


def _stored_chunks(file: DataFile, header: _ArrayHeader) -> Iterator[tuple[int, NDArray[Any]]]:
    """The values as they are stored, each chunk with the position of its first."""
    count = math.prod(header.shape)
    with file.open() as stream:
        if _header(file, stream) != header:
            raise file.error("it changed while it was being read. Run the command again.")
        for start in range(0, count, _CHUNK):
            size = min(_CHUNK, count - start) * header.dtype.itemsize
            if len(data := stream.read(size)) < size:
                raise file.error(_truncated(header))
            yield start, np.frombuffer(data, header.dtype)
        # Reading to the end also makes gzip verify its checksum.
        if stream.read(1):
            raise file.error(
                f"more bytes follow the {header.shape} array that its header describes. "
                "Save one array per file, or copy it again."
            )


def _sample(file: DataFile, header: _ArrayHeader) -> Sample:
    sampled = _sampled_positions(header)
    positions, values = sampled.ravel(), np.empty(sampled.size)
    for start, stored in _stored_chunks(file, header):
        own = slice(*positions.searchsorted([start, start + _CHUNK]))
        values[own] = stored[positions[own] - start]
    rows = values.reshape(sampled.shape)
    return Sample(rows.T if header.fortran_order else rows)


def _header(file: DataFile, stream: io.BufferedIOBase) -> _ArrayHeader:
    magic = stream.read(4)
    if not magic:
        raise file.error(f"the file is empty. {_COPY_AGAIN}")
    if magic == np.lib.format.MAGIC_PREFIX[:4]:
        header = _npy_header(file, stream)
    elif len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_TYPES:
        sizes = stream.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise file.error(f"truncated inside its IDX header. {_COPY_AGAIN}")
        header = _ArrayHeader(
            struct.unpack(f">{magic[3]}I", sizes), False, np.dtype(_IDX_TYPES[magic[2]])
        )
    else:
        raise file.error(
            "this is neither an IDX nor a .npy file. Save each array with numpy.save; "
            'a CSV or .npz file is given alone, as in train = "file.csv".'
        )
    if header.dtype.kind not in "biuf":
        raise file.error(
            f"holds values of type {header.dtype}, not real numbers. "
            'Convert the array, as with astype("float32"), and save it again.'
        )
    if not 1 <= len(header.shape) <= _MAX_AXES or min(header.shape) < 1:
        raise file.error(
            f"holds no examples: its shape is {header.shape}. Save an array of "
            f"1 to {_MAX_AXES} axes, none empty, whose first axis counts the examples."
        )
    return header


def _npy_header(file: DataFile, stream: io.BufferedIOBase) -> _ArrayHeader:
    stream.seek(0)
    try:
        major, _ = np.lib.format.read_magic(stream)
        if major == 1:
            return _ArrayHeader(*np.lib.format.read_array_header_1_0(stream))
        return _ArrayHeader(*np.lib.format.read_array_header_2_0(stream))
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise file.error(f"its .npy header is truncated or damaged. {_COPY_AGAIN}") from None


def _check_size(
    file: DataFile, stream: io.BufferedIOBase, header: _ArrayHeader, dtype: np.dtype[Any]
) -> None:
    """Refuse a header that promises more than the file or the machine can hold."""
    count = math.prod(header.shape)
    ratio = 1 if isinstance(stream, io.BufferedReader) else _MAX_GZIP_RATIO
    if count * header.dtype.itemsize > file.path.stat().st_size * ratio:
        raise file.error(_truncated(header))
    needed = count * dtype.itemsize
    memory = granted_memory()
    if needed > memory:
        raise file.error(
            f"its {header.shape} array needs {needed:,} bytes of memory, and this machine "
            f"has {memory:,}. Use fewer examples."
        )


def _sampled_positions(header: _ArrayHeader) -> NDArray[np.int64]:
    """Where a sample's values are in the file, ascending: by row, or in Fortran order by column."""
    count, width = header.shape[0], math.prod(header.shape[1:])
    rows, columns = sample_rows(count, width), np.arange(width)
    if header.fortran_order:
        return np.asarray(columns[:, None] * count + rows)
    return np.asarray(rows[:, None] * width + columns)


def _check_range(
    file: DataFile, header: _ArrayHeader, stored: NDArray[Any], out: NDArray[Any], start: int
) -> None:
    """`out` holds the `stored` values, which begin at position `start` of the file's array."""
    if (fits := in_range(out)).all():
        return
    offset = int(fits.argmin())
    rows, position = header.shape[0], start + offset
    row = position % rows if header.fortran_order else position // math.prod(header.shape[1:])
    raise file.error(
        f"row {row}: {stored[offset]!s} is not a finite float32. "
        "Replace the value or remove the example (rows count from 0)."
    )


def _truncated(header: _ArrayHeader) -> str:
    return (
        f"truncated: the file is too short for the {header.shape} array of {header.dtype.name} "
        f"that its header describes. {_COPY_AGAIN}"
    )
