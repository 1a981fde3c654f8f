"""Which examples a step trains on."""

from dataclasses import dataclass

import numpy as np

from singa_py.kernels.program import ceil_div
from singa_py.random import Stream


@dataclass(frozen=True)
class Batches:
    """The batch of a step is a pure function of the seed and the step, counted from 0."""

    examples: int
    batch: int
    shuffle: Stream | None
    drop_last: bool = False

    @property
    def per_epoch(self) -> int:
        if self.drop_last:
            return self.examples // self.batch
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
