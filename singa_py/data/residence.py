"""Where a data set's bytes lie: in a process's own memory, or in files that it has mapped."""

from collections.abc import Iterable, Iterator

import numpy as np

from singa_py.data.feed import Dataset
from singa_py.mapped import owner_of, release

_MAPPED_AT_ONCE = 2 << 20  # reading one byte of a file may map this much around it


class Residence:
    """Views of one array, such as a text's windows, count once. Lists of objects do not count."""

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        self._mapped: list[tuple[np.ndarray, int]] = []
        """A view of each mapping, and the mapping's bytes."""
        self.private_bytes = 0
        for array in {id(owner_of(x)): x for data in datasets for x in _arrays(data)}.values():
            if isinstance(owner := owner_of(array), np.ndarray):
                self.private_bytes += owner.nbytes
            else:
                self._mapped.append((array, len(owner)))
        self.mapped_bytes = sum(size for _, size in self._mapped)

    def mapped_by(self, rows: int) -> int:
        """The most bytes that reading so many rows of each column maps."""
        return sum(min(size, rows * (x[:1].nbytes + _MAPPED_AT_ONCE)) for x, size in self._mapped)

    def release(self) -> None:
        for array, _ in self._mapped:
            release(array)


def _arrays(dataset: Dataset) -> Iterator[np.ndarray]:
    for column in dataset.columns.values():
        if not isinstance(column, list):
            parts = [column] if isinstance(column, np.ndarray) else vars(column).values()
            yield from (part for part in parts if isinstance(part, np.ndarray))
