"""Which examples a step trains on."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from singa_py.random import Stream

_WINDOW = 4096  # positions shuffled in one call, because a call is slow next to a small batch


class Place(NamedTuple):
    """How far training has come: some epochs, and `done` of the `whole` of the next."""

    epochs: int
    done: int
    whole: int


@dataclass
class Batches:
    """The batch of a step is a pure function of the seed and the step, counted from 0."""

    examples: int
    batch: int
    shuffle: Stream | None
    drop_last: bool = False
    shift = 0
    """How many more steps these batches would have taken to where a branch began."""

    def __post_init__(self) -> None:
        whole, rest = divmod(self.examples, self.batch)
        self.per_epoch = whole + bool(rest and not self.drop_last)
        self._window: tuple[tuple[int, int] | None, np.ndarray] = None, np.empty(0, np.int64)

    def place(self, step: int) -> Place:
        """Where the batch of this step begins."""
        (epochs, number), (each, whole) = divmod(step, self.per_epoch), self._measure()
        return Place(epochs, number * each, whole)

    def step_at(self, place: Place) -> int:
        """The step whose batch holds a place, which other batches or examples may have reached."""
        each, whole = self._measure()
        return place.epochs * self.per_epoch + place.done * whole // place.whole // each

    def _measure(self) -> tuple[int, int]:
        """How far a batch goes, and how far an epoch."""
        return self.batch, self.examples

    def first_of_epoch(self, epoch: int) -> int:
        """The number of steps before this epoch, which counts from 0."""
        return epoch * self.per_epoch

    def size(self, step: int) -> int:
        """The last batch of an epoch may be short."""
        return min(self.batch, self.examples - step % self.per_epoch * self.batch)

    def ids(self, step: int, start: int, stop: int) -> np.ndarray:
        """The examples at places `start` to `stop` of the batch."""
        epoch, number = divmod(step, self.per_epoch)
        start, stop = number * self.batch + start, number * self.batch + stop
        if self.shuffle is None:
            return np.arange(start, stop)
        if self.batch > _WINDOW // 2:
            return self.shuffle.permutation(self.examples, start, stop, step=epoch)
        length = _WINDOW - _WINDOW % self.batch
        first = start - start % length
        if self._window[0] != (epoch, first):
            last = min(self.examples, first + length)
            order = self.shuffle.permutation(self.examples, first, last, step=epoch)
            order.flags.writeable = False
            self._window = (epoch, first), order
        return self._window[1][start - first : stop - first]


@dataclass
class Wrapping(Batches):
    """Reads in file order, starting after `skip` examples, and wraps around at the end."""

    skip: int = 0

    def size(self, step: int) -> int:
        return self.batch

    def ids(self, step: int, start: int, stop: int) -> np.ndarray:
        first = (self.skip + step * self.batch) % self.examples
        return (first + np.arange(start, stop)) % self.examples


@dataclass
class Lanes(Batches):
    """For text: each row of the batch reads consecutive windows from its own part of the text."""

    context: int = 1

    def __post_init__(self) -> None:
        self._share = (self.examples + self.context) // self.batch
        self.per_epoch = (
            self._share - 1
        ) // self.context  # the last target needs one more character

    def _measure(self) -> tuple[int, int]:
        return 1, self.per_epoch

    def size(self, step: int) -> int:
        return self.batch

    def ids(self, step: int, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop) * self._share + step % self.per_epoch * self.context


class Shifted(Batches):
    """A branch's batches: from step `first` on, those that lie `shift` steps further in `own`."""

    def __init__(self, own: Batches, first: int, shift: int) -> None:
        super().__init__(own.examples, own.batch, own.shuffle, own.drop_last)
        self._own, self._first, self.shift, self.per_epoch = own, first, shift, own.per_epoch

    def _shifted(self, step: int) -> int:
        return step + self.shift if step >= self._first else step

    def place(self, step: int) -> Place:
        return self._own.place(self._shifted(step))

    def first_of_epoch(self, epoch: int) -> int:
        return self._own.first_of_epoch(epoch) - self.shift

    def size(self, step: int) -> int:
        return self._own.size(self._shifted(step))

    def ids(self, step: int, start: int, stop: int) -> np.ndarray:
        return self._own.ids(self._shifted(step), start, stop)
