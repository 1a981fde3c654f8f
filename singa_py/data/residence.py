"""Where a data set's bytes lie: in a process's own memory, or in files that it has mapped."""

import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from singa_py.data.feed import Dataset


class Residence:
    """Views of one array, such as a text's windows, count once. Lists of objects do not count."""

    def __init__(self, datasets: Iterable[Dataset]) -> None:
        owners = {id(x): x for dataset in datasets for x in map(_owner, _arrays(dataset))}.values()
        self._mappings = [owner for owner in owners if isinstance(owner, mmap.mmap)]
        self.mapped_bytes = sum(map(len, self._mappings))
        self.private_bytes = sum(x.nbytes for x in owners if isinstance(x, np.ndarray))

    def release(self) -> None:
        """Drop the mapped pages from this process. They return when they are read."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def _arrays(dataset: Dataset) -> Iterator[np.ndarray]:
    for column in dataset.columns.values():
        if not isinstance(column, list):
            parts = [column] if isinstance(column, np.ndarray) else vars(column).values()
            yield from (part for part in parts if isinstance(part, np.ndarray))


def _owner(array: np.ndarray) -> np.ndarray | mmap.mmap:
    """The mapping that an array is a view of, or else the widest array."""
    base: Any = array
    while base is not None and not isinstance(base, mmap.mmap):
        array = base if isinstance(base, np.ndarray) else array
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return array if base is None else base
