"""A set of examples, which knows where in its files each of them is."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from singa_py.column_names import INPUT, TARGET
from singa_py.data.files import DataFile
from singa_py.data.ragged import RaggedRows, flat, joined
from singa_py.data.shared import in_memory, is_large, shared
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError
from singa_py.graph.ids import extremes_of
from singa_py.mapped import chunk_rows, chunks, release

Column = NDArray[Any] | list[Any] | SparseRows | RaggedRows

Unit = Literal["row", "line", "character"]


@dataclass(frozen=True, eq=False)
class Examples:
    """At least one example. Arrays are finite, and uint8, int64, float32 or float64.

    The ids of a text are narrower signed integers, which stand for int64.
    """

    columns: dict[str, Column]
    """The inputs are "x" and the targets "y", unless a model in Python wants others."""
    files: dict[str, DataFile]
    """Each column's file, for messages."""
    places: NDArray[np.int64] | range
    """Where each example is in its file: an array's row from 0, or a table's line from 1."""
    unit: Unit
    sources: dict[str, NDArray[Any]] = field(default_factory=dict)
    """For a column of overlapping windows, the flat array of ids that they view."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the user, such as the count of categories that training never saw."""
    names: list[str] = field(default_factory=list)
    """Each example's path, where an example is a file of its own."""
    starts: list[tuple[int, DataFile]] = field(default_factory=list)
    """Where a table is several files, the first example of each."""
    groups: NDArray[np.int64] | None = None
    """For the training set of a job with data.group: a number for each example's group."""
    times: NDArray[np.float64] | None = None
    """Likewise for data.time."""

    @staticmethod
    def of(columns: Mapping[str, Column], file: DataFile, **others: Any) -> "Examples":
        """Examples that messages locate by their row in one file."""
        rows = range(len(next(iter(columns.values()))))
        return Examples(dict(columns), dict.fromkeys(columns, file), rows, "row", **others)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def x(self) -> NDArray[Any]:
        return self.array(INPUT)

    @property
    def y(self) -> NDArray[Any]:
        return self.array(TARGET)

    def array(self, name: str) -> NDArray[Any]:
        column = self.columns[name]
        if isinstance(column, list):
            raise self.files[name].error(f"the column {name!r} is a list. Make it a NumPy array.")
        if isinstance(column, SparseRows):
            raise self.files[name].error("sparse inputs are not ids. Begin with a linear layer.")
        if isinstance(column, RaggedRows):
            raise self.files[name].error(
                f"the column {name!r} must have one shape in all examples."
            )
        return column

    def values(self, name: str) -> NDArray[Any]:
        """All that an array column holds, without the repeats of overlapping windows."""
        if isinstance(column := flat(self.sources.get(name, self.columns[name])), np.ndarray):
            return column
        return self.array(name)

    def ragged(self, name: str) -> RaggedRows:
        """A column as sequences. It may be a list of them, or an array of equally long ones."""
        if isinstance(column := self.columns[name], RaggedRows):
            return column

        def error(index: int, problem: str) -> JobError:
            return self.error_at(name, index, f"{name}: {problem}.")

        return joined(column if isinstance(column, list) else self.array(name), error)

    def tokens(self, name: str) -> "Examples":
        """A ragged column's tokens as examples, which messages find by example and position."""
        rows, file = self.ragged(name), {name: self.files[name]}
        firsts = [(int(rows.starts[start]), its_file) for start, its_file in self.starts]
        places = range(len(rows.values))
        return Tokens(
            {name: rows.values}, file, places, self.unit, starts=firsts, whole=self, rows=rows
        )

    def check_lengths(self, name: str, like: str) -> None:
        own, theirs = self.ragged(name).counts, self.ragged(like).counts
        if (wrong := own != theirs).any():
            at = int(wrong.argmax())
            problem = f"{name} has {own[at]} value(s), but {like} has {theirs[at]} token(s)"
            raise self.error_at(name, at, f"{problem}. Give one for each token.")

    def with_column(self, name: str, column: Column) -> "Examples":
        return replace(self, columns=self.columns | {name: column})

    def with_values(self, name: str, values: NDArray[Any]) -> "Examples":
        """With other values in an array column, or other tokens in a ragged one."""
        old = self.columns[name]
        new = old.with_values(values) if isinstance(old, RaggedRows) else values
        return self.with_column(name, new)

    def take(self, indices: NDArray[np.intp]) -> "Examples":
        columns = {name: pick(column, indices) for name, column in self.columns.items()}
        names = [self.names[i] for i in indices] if self.names else []
        if isinstance(own := self.places, range):
            places = converted(indices, np.int64, lambda part: own.start + part * own.step)
        else:
            places = _rows_of(own, indices)
        groups, times = (
            x if x is None else _rows_of(x, indices) for x in (self.groups, self.times)
        )
        taken = replace(self, columns=columns, places=places, groups=groups, times=times)
        return replace(taken, sources={}, names=names, starts=[])

    def place(self, index: int, with_file: bool = False) -> str:
        """Where the user finds an example, such as "line 12". One of several files may be named."""
        place = f"{self.unit} {self.places[index]}"
        if with_file and len(self.starts) > 1:
            place += f" of {[file for start, file in self.starts if start <= index][-1].path}"
        return place

    def error(self, name: str, wrong: NDArray[np.bool_], problem: str) -> JobError:
        """An error about the column's first `wrong` value, which replaces {} in `problem`."""
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        value = self.array(name)[first]
        shown = str(int(value) if value % 1 == 0 else value)
        return self.error_at(name, int(first[0]), problem.replace("{}", shown))

    def error_at(self, name: str, index: int, problem: str) -> JobError:
        begun = [self.files[name], *(file for start, file in self.starts if start <= index)]
        return begun[-1].error(f"{self.place(index)}: {problem}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Tokens(Examples):
    whole: Examples
    rows: RaggedRows

    def place(self, index: int, with_file: bool = False) -> str:
        example = int(self.rows.starts.searchsorted(index, "right")) - 1
        return f"{self.whole.place(example, with_file)}, token {index - self.rows.starts[example]}"


def float64_in(examples: Examples | None) -> list[str] | None:
    """The columns that are float64. None without examples, which leaves the choice to a reader."""
    if examples is None:
        return None
    return [name for name, x in examples.columns.items() if getattr(x, "dtype", "") == "float64"]


def pick(column: Column, indices: NDArray[np.intp]) -> Column:
    if isinstance(column, np.ndarray):
        return _rows_of(column, indices)
    if isinstance(column, RaggedRows):
        values = _rows_of(column.values, column.token_rows(indices))
        return RaggedRows.of(values, column.counts[indices])
    return [column[i] for i in indices] if isinstance(column, list) else column[indices]


def _rows_of(array: NDArray[Any], indices: NDArray[np.intp]) -> NDArray[Any]:
    def pieces() -> Iterator[NDArray[Any]]:
        for start in range(0, len(indices), step := chunk_rows(array)):
            yield array[indices[start : start + step]]
            release(array)

    return shared((len(indices), *array.shape[1:]), array.dtype, pieces)


def converted(
    array: NDArray[Any],
    dtype: DTypeLike,
    convert: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
) -> NDArray[Any]:
    """A contiguous array of `dtype`, from `convert` of each chunk. A large one is `shared`."""
    if convert is np.asarray and array.dtype == dtype and array.flags.c_contiguous:
        return array
    # What a program holds in memory, as for `predict`, is not worth a copy on disk.
    is_held = array.flags.writeable and is_large(array.size, array.dtype)
    make = in_memory if is_held else shared
    return make(array.shape, dtype, lambda: map(convert, chunks(array)))


def where_wrong(
    array: NDArray[Any], is_wrong: Callable[[NDArray[Any]], NDArray[np.bool_]]
) -> NDArray[np.bool_] | None:
    """`is_wrong(array)`, or None if no value is. Only the first case handles the array whole."""
    return is_wrong(array) if any(is_wrong(part).any() for part in chunks(array)) else None


def narrowed(examples: Examples, name: str) -> NDArray[np.float32]:
    """The column's values as float32. One that is too large for that is refused."""
    if isinstance(examples.columns[name], RaggedRows):
        examples = examples.tokens(name)
    values, largest = examples.array(name), np.finfo(np.float32).max
    if values.dtype == np.float64:
        wrong = where_wrong(values, lambda part: abs(part) > largest)
        if wrong is not None:
            raise examples.error(name, wrong, f"{name} is not a finite float32. Scale it down.")
    return converted(values, np.float32)


def is_fraction(values: NDArray[Any]) -> NDArray[np.bool_]:
    return values % 1 != 0 if values.dtype.kind == "f" else np.zeros(values.shape, np.bool_)


def integer_extremes(arrays: Iterable[NDArray[Any]]) -> tuple[int, ...] | None:
    """Values that include the arrays' lowest and highest. None if any value is a fraction."""
    extremes: list[int] = []
    for part in (part for array in arrays for part in chunks(array)):
        if is_fraction(part).any():
            return None
        extremes += extremes_of(part)
    return tuple(extremes)
