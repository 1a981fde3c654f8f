"""Which examples a step trains on, and how they get into a plan's buffers."""

from dataclasses import dataclass

import numpy as np

from singa_py.data.normalize import Scaling
from singa_py.kernels.program import Program, aligned, ceil_div
from singa_py.kernels.rows import gather_scaled
from singa_py.random import Stream


@dataclass(frozen=True)
class Batches:
    """The batch of a step is a pure function of the seed and the step, counted from 0."""

    examples: int
    batch: int
    shuffle: Stream | None

    @property
    def per_epoch(self) -> int:
        return ceil_div(self.examples, self.batch)

    def size(self, step: int) -> int:
        """The last batch of an epoch may be short."""
        return min(self.batch, self.examples - step % self.per_epoch * self.batch)

    def ids(self, step: int, start: int, stop: int) -> np.ndarray:
        """The examples at places `start` to `stop` of the batch."""
        epoch, number = divmod(step, self.per_epoch)
        start, stop = number * self.batch + start, number * self.batch + stop
        if self.shuffle is None:
            return np.arange(start, stop)
        return self.shuffle.permutation(self.examples, start, stop, step=epoch)


@dataclass(frozen=True, eq=False)
class Dataset:
    """Examples as they were stored, to be scaled as they are used, and their targets."""

    x: np.ndarray
    y: np.ndarray
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.x)


class Feed:
    """Buffers `x` and `y` for a fixed number of examples."""

    def __init__(self, dataset: Dataset, rows: int) -> None:
        self.x = aligned((rows, *dataset.x.shape[1:]))
        self.y = np.zeros((rows, *dataset.y.shape[1:]), dataset.y.dtype)
        self._targets, self._ids, self._gather = dataset.y, np.zeros(rows, np.int64), Program()
        scaling = dataset.scaling.for_each_element(self.x[0].size)
        gather_scaled(self._gather, self.x, dataset.x, self._ids, *scaling)

    def load(self, ids: np.ndarray) -> None:
        self._targets.take(ids, axis=0, out=self.y)
        self._ids[:] = ids
        self._gather.run()
