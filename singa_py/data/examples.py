"""A set of examples, and its columns in the forms that layers and losses take."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.data.files import DataFile
from singa_py.data.ragged import RaggedRows, flat, joined
from singa_py.data.shared import in_memory, is_large, shared
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError
from singa_py.graph.ids import extremes_of
from singa_py.graph.ops.nn.losses import IGNORED
from singa_py.mapped import release

Column = NDArray[Any] | list[Any] | SparseRows | RaggedRows

Unit = Literal["row", "line", "character"]

_SUM_TOLERANCE = 0.02  # of soft labels, which may be stored with two decimals or as float16
_LAST_EXACT_FLOAT = 2**24
_CHUNK_VALUES = 1 << 20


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
        return _Tokens(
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
        return replace(self, columns=columns, places=places, sources={}, names=names, starts=[])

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
class _Tokens(Examples):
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
        for start in range(0, len(indices), step := _chunk_rows(array)):
            yield array[indices[start : start + step]]
            release(array)

    return shared((len(indices), *array.shape[1:]), array.dtype, pieces)


def _chunk_rows(array: NDArray[Any]) -> int:
    return max(1, _CHUNK_VALUES // math.prod(array.shape[1:]))


def chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Consecutive slices of a column, so that a memory-mapped column is never copied whole."""
    step = _chunk_rows(array)
    for start in range(0, len(array), step):
        yield array[start : start + step]
        release(array)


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


def _is_fraction(values: NDArray[Any]) -> NDArray[np.bool_]:
    return values % 1 != 0 if values.dtype.kind == "f" else np.zeros(values.shape, np.bool_)


def integer_extremes(arrays: Iterable[NDArray[Any]]) -> tuple[int, ...] | None:
    """Values that include the arrays' lowest and highest. None if any value is a fraction."""
    extremes: list[int] = []
    for part in (part for array in arrays for part in chunks(array)):
        if _is_fraction(part).any():
            return None
        extremes += extremes_of(part)
    return tuple(extremes)


def _shaped(examples: Examples, name: str, shape: tuple[int, ...]) -> NDArray[Any] | None:
    """The column reshaped to examples of `shape`. None unless only axes of size 1 differ."""
    column = examples.array(name)
    fits = [n for n in column.shape[1:] if n > 1] == [n for n in shape if n > 1]
    return column.reshape(len(column), *shape) if fits else None


def class_labels(
    examples: Examples, classes: int, positions: tuple[int, ...] = (), ignored: int | None = None
) -> NDArray[np.int64]:
    """The targets as (N, *positions) class numbers. The `ignored` label becomes IGNORED."""
    y, labels = examples.y, _shaped(examples, TARGET, positions)
    if labels is None:
        wanted = f"class numbers of shape {positions}" if positions else "one class number"
        raise examples.files[TARGET].error(
            f"each example has targets of shape {y.shape[1:]}, but this loss takes {wanted}. "
            'Store class numbers, set model.loss = "mse" for quantities, or, for probabilities, '
            'model.loss = { type = "cross_entropy", soft_labels = true }.'
        )
    if (wrong := where_wrong(y, _is_fraction)) is not None:
        raise examples.error(
            TARGET,
            wrong,
            "the label {} is not a whole number. Check that this is the target, "
            'or set model.loss = "mse" to predict a quantity.',
        )
    wrong = where_wrong(y, lambda part: ((part < 0) | (part >= classes)) & (part != ignored))
    if wrong is not None:
        cure = "Number the classes from 0"
        if y[wrong][0] > 0:
            cure += f", or give the last layer {int(y.max()) + 1} units"
        elif y[wrong][0] == IGNORED:
            loss = f'{{ type = "cross_entropy", ignore_index = {IGNORED} }}'
            cure = f"If it marks what does not count, set model.loss = {loss}"
        problem = f"is out of range: the model has {classes} outputs, for labels 0 to {classes - 1}"
        raise examples.error(TARGET, wrong, f"the label {{}} {problem}. {cure}.")
    if ignored in (None, IGNORED):
        return converted(labels, np.int64)
    return converted(
        labels, np.int64, lambda x: np.where(x == ignored, IGNORED, x.astype(np.int64))
    )


def soft_labels(examples: Examples, *shape: int) -> NDArray[np.float32]:
    """The targets as (N, *shape) probabilities. A class number stands for a certain class."""
    if _shaped(examples, TARGET, shape[:-1]) is not None:
        return _one_hot(class_labels(examples, shape[-1], shape[:-1]), shape[-1])
    if (rows := _shaped(examples, TARGET, shape)) is None:
        raise examples.files[TARGET].error(
            f"each example has targets of shape {examples.y.shape[1:]}, but the model's output "
            f"has {shape}. Store a probability for each output, or change the last layer."
        )
    if (wrong := where_wrong(examples.y, lambda part: (part < 0) | (part > 1))) is not None:
        raise examples.error(TARGET, wrong, "{} is no probability. Store values from 0 to 1.")

    def is_off(part: NDArray[Any]) -> NDArray[np.bool_]:
        sums = part.sum(-1, np.float64)
        is_padding = (sums == 0) & (MASK in examples.columns)
        return np.asarray((abs(sums - 1) > _SUM_TOLERANCE) & ~is_padding)

    if (wrong := where_wrong(rows, is_off)) is not None:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        problem = (
            f"the probabilities add up to {rows[first].sum(dtype=np.float64):.4g}, not 1. Divide "
            'them by their sum, or use "binary_cross_entropy" if several classes may be true.'
        )
        marks = np.broadcast_to(wrong[..., None], rows.shape).reshape(examples.y.shape)
        raise examples.error(TARGET, marks, problem)
    return converted(rows, np.float32)


def _one_hot(labels: NDArray[np.int64], classes: int) -> NDArray[np.float32]:
    def pieces() -> Iterator[NDArray[np.bool_]]:
        for start in range(0, labels.size, step := max(1, _CHUNK_VALUES // classes)):
            yield labels.reshape(-1, 1)[start : start + step] == np.arange(classes)

    return shared((*labels.shape, classes), np.float32, pieces)


def regression_targets(examples: Examples, *shape: int) -> NDArray[np.float32]:
    """The targets as (N, *shape) values."""
    found, width = math.prod(examples.y.shape[1:]), math.prod(shape)
    if found != width:
        raise examples.files[TARGET].error(
            f"each example has {found} target value(s), but the model has {width} output(s). "
            f"Give the last layer {found} unit(s), or, if the targets are class numbers, "
            'set model.loss = "cross_entropy".'
        )
    if examples.y.ndim > 2 and len(shape) > 1 and _shaped(examples, TARGET, shape) is None:
        raise examples.files[TARGET].error(
            f"each example's targets have shape {examples.y.shape[1:]}, but the model's output "
            f"has {shape}. Store them in that shape."
        )
    return narrowed(examples, TARGET).reshape(-1, *shape)


def probabilities(examples: Examples, *shape: int) -> NDArray[np.float32]:
    targets = regression_targets(examples, *shape)
    if (wrong := where_wrong(examples.y, lambda part: (part < 0) | (part > 1))) is not None:
        raise examples.error(TARGET, wrong, "the target {} is not from 0 to 1. Store 0 or 1.")
    return targets


def mask_weights(examples: Examples, positions: tuple[int, ...]) -> NDArray[np.float32]:
    mask = _shaped(examples, MASK, positions or (1,))
    if mask is None:
        raise examples.files[MASK].error(
            f"each example's mask has shape {examples.array(MASK).shape[1:]}, but its loss has "
            f"{positions or 'one value'}. Give one weight for each value."
        )
    if (wrong := where_wrong(examples.array(MASK), lambda part: part < 0)) is not None:
        raise examples.error(MASK, wrong, "the mask {} is negative. Store 1 or 0, or a weight.")
    return narrowed(examples, MASK).reshape(mask.shape)


def row_ids(examples: Examples, name: str, rows: int | None) -> NDArray[np.int64]:
    """A column as ids for an embedding of `rows` rows. With None, any id from 0 is valid."""
    ids = examples.array(name)

    def is_inexact(part: NDArray[Any]) -> NDArray[np.bool_]:
        return _is_fraction(part) | (part >= _LAST_EXACT_FLOAT)

    if ids.dtype.kind == "f" and (wrong := where_wrong(ids, is_inexact)) is not None:
        problem = (
            f"an embedding takes whole numbers, in floats below {_LAST_EXACT_FLOAT:,}, not {{}}"
        )
        cure = "Store the ids as integers in a .npy file"
        if isinstance(examples, _Tokens):
            cure = "Write the ids as integers, or leave the embedding out if these are quantities"
        raise examples.error(name, wrong, f"{problem}. {cure}.")
    if (wrong := where_wrong(ids, lambda part: part < 0)) is not None:
        raise examples.error(name, wrong, "the id {} is negative. Number the ids from 0.")
    if rows is not None and (wrong := where_wrong(ids, lambda part: part >= rows)) is not None:
        cure = f"Give it rows = {int(ids.max()) + 1}"
        raise examples.error(
            name, wrong, f"the id {{}} is past an embedding of {rows} rows. {cure}."
        )
    return converted(ids, np.int64)


def fingerprint(examples: Examples) -> str:
    """SHA-256 of the decoded values, whatever the path, compression, byte order or dialect."""
    digest = hashlib.sha256()
    for name, column in sorted(examples.columns.items()):
        if name not in (INPUT, TARGET):
            digest.update(repr(name).encode())
        if name in examples.sources:
            digest.update(f"int64{examples.sources[name].shape}".encode())
            for chunk in chunks(examples.sources[name]):
                digest.update(np.ascontiguousarray(chunk, "<i8").data)
        elif name == TARGET and isinstance(column, np.ndarray):
            # Labels are the same whether stored as integers or floats, as (N,) or as (N, 1).
            digest.update(f"float64{len(column), column[0].size}".encode())
            for chunk in chunks(column):
                digest.update(np.ascontiguousarray(chunk, "<f8").data)
        else:
            add_to_digest(digest, column)
    return digest.hexdigest()


def add_to_digest(digest: "hashlib._Hash", value: object) -> None:
    """Raises TypeError for anything but arrays, numbers, text, and lists and dicts of them."""
    pending = [value]
    while pending:
        match pending.pop():
            case None | bool() | int() | float() | str() | bytes() as plain:
                digest.update(f"{plain!a},".encode())
            case list() | tuple() as items:
                digest.update(b"[%d" % len(items))
                pending += reversed(items)
            case dict() as entries:
                digest.update(b"{")
                pending.append(list(entries.items()))
            case RaggedRows() as sequences:
                pending += sequences.starts, sequences.values
            case SparseRows() as rows:
                pending += rows.width, rows.starts, rows.features, rows.values
            case np.ndarray() | np.generic() as array if array.dtype.kind in "biufSU":
                digest.update(f"{array.dtype.name}{array.shape}".encode())
                for part in chunks(np.asarray(array)) if array.size > _CHUNK_VALUES else [array]:
                    digest.update(np.ascontiguousarray(part, part.dtype.newbyteorder("<")).data)
            case other:
                raise TypeError(type(other).__name__)


def plain_fingerprint(what: str, value: object, file: DataFile) -> str:
    """The fingerprint of plain data. Any other value is refused, and `what` names it."""
    digest = hashlib.sha256()
    try:
        add_to_digest(digest, value)
    except TypeError as error:
        raise file.error(
            f"{what} holds a {error}, which has no fingerprint. "
            "Use numbers, strings and arrays, in lists, tuples and dicts."
        ) from None
    return digest.hexdigest()
