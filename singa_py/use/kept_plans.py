"""Plans for a few examples, kept between calls of `predict`: making one takes longer than its run.

A plan is tied to its data set. So each has a data set of its own, into which examples are copied.
"""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import TypeGuard

import numpy as np

from singa_py.data.examples import Column
from singa_py.data.feed import Dataset
from singa_py.data.ragged import RaggedRows, flat
from singa_py.kernels.runtime import devices, threads
from singa_py.step.executor import Executor
from singa_py.step.passes import Computed, ReadOut
from singa_py.use.trained import Trained

_MOST_EXAMPLES = 32
_MOST_PLANS = 4  # each keeps its activations
_LEAST_TOKENS = 128
_Column = np.ndarray | RaggedRows


class _RaggedBuffer(RaggedRows):
    """A column that is refilled. A plan over it has room for as many tokens as `values` has."""

    def capacity(self, examples: int, grain: int) -> int:
        return len(self.values)


class KeptPlans:
    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self._kept: dict[Hashable, tuple[Executor, Dataset]] = {}

    def predict(self, dataset: Dataset, read_out: ReadOut) -> Iterator[tuple[np.ndarray, Computed]]:
        """As `Executor.predict`."""
        (model, weights), grain = self._trained.built_for(dataset), self._trained.grain
        columns = {name: x for name, x in dataset.columns.items() if _is_plain(x)}
        is_plain = model.is_static and len(columns) == len(dataset.columns)
        if not is_plain or len(dataset) > _MOST_EXAMPLES or devices.program().on_gpu:
            yield from Executor(model, weights, grain).predict(dataset, read_out)
            return
        key = read_out, threads.pool.threads, *(_form(dataset, *x) for x in columns.items())
        # A plan is taken out while it is in use, so that another thread makes its own.
        if (kept := self._kept.pop(key, None)) is None:
            buffers: dict[str, Column] = {name: _buffer_for(x) for name, x in columns.items()}
            kept = Executor(model, weights, grain), dataclasses.replace(dataset, columns=buffers)
        executor, own = kept
        for name, column in columns.items():
            if isinstance(column, RaggedRows):
                buffer = own.ragged(name)
                buffer.starts[:], buffer.counts[:] = column.starts, column.counts
            values = np.asarray(flat(column))
            np.asarray(flat(own.columns[name]))[: len(values)] = values
        yield from executor.predict(own, read_out)
        self._kept[key] = kept
        for oldest in list(self._kept)[:-_MOST_PLANS]:
            self._kept.pop(oldest, None)


def _is_plain(column: object) -> TypeGuard[_Column]:
    return isinstance(column, np.ndarray | RaggedRows)


def _room(column: RaggedRows) -> int:
    """Its tokens, rounded up to a power of two so that calls of similar size share a plan."""
    return max(_LEAST_TOKENS, 1 << (len(column.values) - 1).bit_length())


def _buffer_for(column: _Column) -> _Column:
    if isinstance(column, np.ndarray):
        return np.zeros(column.shape, column.dtype)
    values = np.zeros((_room(column), *column.shape[1:]), column.dtype)
    return _RaggedBuffer(values, column.starts.copy())


def _form(dataset: Dataset, name: str, column: _Column) -> Hashable:
    """All that a plan takes for granted about a column. It checks ids only by their extremes."""
    extremes = dataset.extremes.get(name, ())
    markers, ids = frozenset(x for x in extremes if x < 0), [x for x in extremes if x >= 0]
    room = _room(column) if isinstance(column, RaggedRows) else None
    bounds = markers, min(ids, default=None), max(ids, default=None)
    return name, column.shape, column.dtype, room, dataset.time_axes.get(name), bounds
