"""How examples get into a model's buffers: gathered, scaled, and for images cropped."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.examples import Column, pick
from singa_py.data.normalize import Scaling
from singa_py.data.ragged import ColumnLengths, RaggedRows, TimeAxis, holds_sequences
from singa_py.data.sparse import SparseRows
from singa_py.graph.ids import Ids
from singa_py.kernels.indexing.rows import gather_scaled, take_rows
from singa_py.kernels.matmul.sparse_product import SparseBatch
from singa_py.kernels.nn.pictures import crop_and_flip
from singa_py.kernels.random import philox
from singa_py.kernels.runtime import devices
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.random import Stream
from singa_py.tensor import SelectTensor, Table, Tensor, TensorContainer


class StillAList(ValueError):
    """The model reads a list of sequences as numbers, so it has to be made ragged first."""

    def __init__(self, column: str) -> None:
        super().__init__(
            f"the model read the list {column!r} with scope.input or scope.ids only after its "
            "first call. Read it in every call"
        )
        self.column = column


class Augmentation(NamedTuple):
    """Random crops and flips of images."""

    padding: int
    flip: bool
    stream: Stream


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split, as stored. Column x is scaled as it is used, unless it holds ids."""

    columns: dict[str, Column]
    scaling: Scaling | None
    extremes: dict[str, tuple[int, ...]]
    """The lowest and highest values of each column of whole numbers, over all splits."""
    augmentation: Augmentation | None = None
    """Applied to column x after scaling, and only in training."""

    time_axes: dict[str, TimeAxis] = field(default_factory=dict)
    """For each ragged column."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def ragged(self, name: str) -> RaggedRows:
        column = self.columns[name]
        assert isinstance(column, RaggedRows)
        return column

    @property
    def distinct_lengths(self) -> list[RaggedRows]:
        """One ragged column of each set whose lengths agree."""
        return [self.ragged(name) for name, axis in self.time_axes.items() if axis.like == name]

    def tokens(self) -> np.ndarray:
        """Each example's tokens, in all its sequences. The data must be ragged."""
        return functools.reduce(np.add, [column.counts for column in self.distinct_lengths])

    def fits_one_pass(self, chosen: np.ndarray, grain: int) -> bool:
        """Whether a plan for so many examples has room for the tokens of these."""
        return len(chosen) <= grain or all(
            column.counts[chosen].sum() <= column.capacity(len(chosen), grain)
            for column in self.distinct_lengths
        )

    def sample(self) -> np.ndarray:
        """What a static model is first called on: a usual example, twice.

        It takes more than one row to tell batches from shared values.
        """
        for name, axis in self.time_axes.items():
            return np.full(2, (self.ragged(name).counts == axis.usual).argmax())
        return np.zeros(2, np.int64)


class Feed:
    """Gives a model buffers that hold the chosen examples. `load` refills all of them."""

    def __init__(
        self,
        dataset: Dataset,
        chosen: np.ndarray,
        grain: int,
        counter: np.ndarray | None = None,
        for_plan: bool = False,
    ) -> None:
        """In training, `counter` holds the step and the first example's place in its batch.

        Each `load` reads it again. With `for_plan`, the scaled inputs may stay on a GPU.
        """
        self._is_for_plan = for_plan
        self.rows, self._counter = len(chosen), counter
        self._dataset, self.chosen, self._grain = dataset, np.array(chosen, np.int64), grain
        self._lengths: dict[str, ColumnLengths] = {}
        self.program = Program()
        """Refills the buffers with the examples in `chosen`."""

    def load(self, chosen: np.ndarray) -> None:
        self.chosen[:] = chosen
        self.program.run()

    def lengths(self, column: str | SelectTensor) -> ColumnLengths | None:
        """None unless the column is ragged."""
        if not isinstance(column, str) or (axis := self._dataset.time_axes.get(column)) is None:
            return None
        if axis.like not in self._lengths:
            rows, capacity = self._dataset.ragged(axis.like), None
            counts = rows.counts[self.chosen]
            if self._is_for_plan:
                capacity = max(rows.capacity(self.rows, self._grain), int(counts.sum()))
            lengths = self._lengths[axis.like] = ColumnLengths(counts, axis, capacity)
            self.program.pause(lambda: lengths.refill(rows.counts[self.chosen]))
        return self._lengths[axis.like]

    def floats(self, column: str | SelectTensor) -> np.ndarray:
        """An array of (rows, *shape), or a ragged value's. A scalar example gets the shape (1,)."""
        if isinstance(column, SelectTensor):
            buffer = self._selected(column)
        elif lengths := self.lengths(column):
            scaling = self._dataset.scaling if column == INPUT else None
            buffer = self._tokens(column, lengths, np.float32, scaling)
        elif isinstance(self._dataset.columns.get(column), SparseRows):
            buffer = aligned(self._sparse_rows(column).shape)
            self._keep_filled(lambda: np.copyto(buffer, self._sparse_rows(column).dense()))
        elif column == INPUT and self._dataset.scaling is not None:
            buffer = self._scaled(self._array(column), self._dataset.scaling)
        else:
            buffer = self._copied(self._array(column), np.float32)
        return buffer if buffer.ndim > 1 else buffer[:, None]

    def sparse(self, column: str) -> SparseBatch | None:
        """None unless the column is sparse."""
        if not isinstance(stored := self._dataset.columns.get(column), SparseRows):
            return None
        batch = SparseBatch(self.rows, stored.width, self.rows * stored.longest)

        def refill() -> None:
            rows = self._sparse_rows(column)
            batch.fill(rows.starts, rows.features, rows.values)

        self._keep_filled(refill)
        return batch

    def ids(self, column: str) -> Ids:
        lengths, extremes = self.lengths(column), self._dataset.extremes
        array = self._dataset.ragged(column).values if lengths else self._array(column)
        if column not in extremes:
            raise ValueError(f"the column {column!r} does not hold whole numbers, so it has no ids")
        if lengths is None:
            return Ids(self._copied(array, np.int64), extremes[column])
        return Ids(self._tokens(column, lengths, np.int64), extremes[column], lengths=lengths)

    def table(self) -> Table:
        """A copy of the columns: a Tensor for an array, and a list for a list or for sequences."""
        table, scaling = Table(), self._dataset.scaling
        for name, column in self._dataset.columns.items():
            if isinstance(column, RaggedRows):
                is_scaled = name == INPUT and scaling is not None
                tokens = self.floats(name)[:, 0] if is_scaled else column.tokens_of(self.chosen)
                table[name] = RaggedRows.of(tokens, column.counts[self.chosen]).split()
            elif isinstance(column, SparseRows) or (name == INPUT and scaling is not None):
                table[name] = Tensor(self.floats(name))
            elif isinstance(column, list):
                table[name] = pick(column, self.chosen)
            else:
                dtype = np.int64 if column.dtype.kind == "i" else column.dtype
                table[name] = Tensor(column[self.chosen].astype(dtype, copy=False))
        return table

    def _array(self, name: str) -> np.ndarray:
        columns = self._dataset.columns
        column = columns.get(name)
        if holds_sequences(column):
            raise StillAList(name)
        if isinstance(column, list):
            raise ValueError(f"the column {name!r} is a list. Make it a NumPy array")
        if not isinstance(column, np.ndarray):
            arrays = [name for name in columns if isinstance(columns[name], np.ndarray)]
            raise ValueError(f"the data has no array column {name!r}; it has {arrays}")
        return column

    def _sparse_rows(self, name: str) -> SparseRows:
        column, scaling = self._dataset.columns[name], self._dataset.scaling
        assert isinstance(column, SparseRows)
        rows = column[self.chosen]
        if scaling is None:
            return rows
        scale = np.broadcast_to(scaling.scale, rows.width)[rows.features]
        return rows.with_values(scaling.clipped(rows.values / scale))

    def _keep_filled(self, refill: Callable[[], None]) -> None:
        refill()
        self.program.pause(refill)

    def _keep_filled_by(self, calls: Program) -> None:
        calls.run()
        if calls.needs_python:
            self.program.pause(calls.run)
        else:
            self.program.extend(calls)

    def _copied(self, column: np.ndarray, dtype: type) -> np.ndarray:
        buffer = aligned((self.rows, *column.shape[1:]), dtype)

        if column.dtype == dtype and column.flags.c_contiguous and column.size:
            # The kernel copies float32 rows bit for bit, so integers can be viewed as floats.
            out, table = (x.reshape(len(x), -1).view(np.float32) for x in (buffer, column))
            take_rows(program := Program(), out, table, self.chosen)
            self._keep_filled_by(program)
        else:
            self._keep_filled(lambda: np.copyto(buffer, column[self.chosen], "unsafe"))
        return buffer

    def _tokens(
        self, name: str, lengths: ColumnLengths, dtype: type, scaling: Scaling | None = None
    ) -> np.ndarray:
        column = self._dataset.ragged(name)
        shape = column.shape[1:]
        buffer: np.ndarray = np.zeros((lengths.capacity, 1, *shape), dtype)
        shift, scale = (x.reshape(shape) for x in scaling.spread(shape)) if scaling else (0, 1)

        @np.errstate(over="ignore", invalid="ignore")
        def refill() -> None:
            tokens = column.tokens_of(self.chosen)
            if scaling is not None:
                tokens = tokens if tokens.dtype == np.float64 else tokens.astype(np.float32)
                tokens = scaling.clipped((tokens - shift) / scale)
            np.copyto(buffer[: len(tokens), 0], tokens, "unsafe")

        self._keep_filled(refill)
        return buffer

    def _scaled(self, column: np.ndarray, scaling: Scaling) -> np.ndarray:
        # The kernel neither clips nor takes float64.
        is_plain = not scaling.soft_clip and np.float64 not in (column.dtype, scaling.shift.dtype)
        is_resident = is_plain and self._is_for_plan and devices.make_resident_if_small(column)
        program = devices.program() if is_resident else Program()
        buffer = program.buffer(self.rows, *column.shape[1:])
        spread = scaling.spread(column.shape[1:])
        if is_resident:
            devices.make_resident(*spread)
        if is_plain:
            gather_scaled(program, buffer, column, self.chosen, *spread)
        else:
            out = buffer.reshape(self.rows, -1)
            shift, scale = (x.astype(np.float64) for x in spread)

            @np.errstate(over="ignore")
            def refill() -> None:
                out[:] = scaling.clipped((column[self.chosen].reshape(out.shape) - shift) / scale)

            self._keep_filled(refill)
        buffer = self._cropped(program, buffer, scaling.crop_to)
        self._keep_filled_by(program)
        return buffer

    def _cropped(self, program: Program, images: np.ndarray, side: int | None) -> np.ndarray:
        """Random crops and flips in training. Otherwise the top left square of `side`, if any."""
        shape = (*images.shape[:-2], side, side) if side else images.shape
        if (augmentation := self._dataset.augmentation) and self._counter is not None:
            out, draws = program.buffer(*shape), program.buffer(self.rows, 3)
            philox.uniform(program, draws, augmentation.stream.key, self._counter)
            crop_and_flip(program, out, images, draws, augmentation.padding, augmentation.flip)
        elif side:
            out, draws = program.buffer(*shape), np.zeros((self.rows, 3), np.float32)
            crop_and_flip(program, out, images, draws, padding=0, flip=False)
        else:
            return images
        return out

    def _selected(self, selector: SelectTensor) -> np.ndarray:
        container = TensorContainer(pad=False)

        def refill() -> None:
            # A transformer sees one grain at a time, however many grains the feed holds.
            for start in range(0, self.rows, self._grain):
                chosen = self.chosen[start : start + self._grain]
                counter = None if self._counter is None else self._counter + np.array([0, start])
                grain = Feed(self._dataset, chosen, self._grain, counter)
                values = np.asarray(selector.forward(grain.table()))
                if not container.n_element:
                    container.resize((self.rows, *values.shape[1:]))
                if values.shape != (grain.rows, *container.shape[1:]):
                    raise ValueError(f"a transformer made {values.shape} of {grain.rows} examples")
                np.asarray(container)[start : start + grain.rows] = values

        self._keep_filled(refill)
        return np.asarray(container)
