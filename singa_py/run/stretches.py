"""Walks several sorted streams in step, holding one piece of each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Stretch(NamedTuple):
    """Entries of one key, with rising ids. A stream gives them in the order of key, then id."""

    key: str
    ids: np.ndarray
    values: np.ndarray

    def part(self, start: int, stop: int | None = None) -> "Stretch":
        return Stretch(self.key, self.ids[start:stop], self.values[start:stop])


def side_by_side(streams: Sequence[Iterator[Stretch]]) -> Iterator[list[Stretch]]:
    """For one range of one key after another, what each stream has in it, which may be nothing."""

    def following(stream: Iterator[Stretch]) -> Stretch | None:
        return next((stretch for stretch in stream if len(stretch.ids)), None)

    heads = [following(stream) for stream in streams]
    while any(heads):
        first = min(filter(None, heads), key=lambda head: (head.key, head.ids[-1]))
        parts = [first.part(0, 0)] * len(heads)
        for i, head in enumerate(heads):
            if head and head.key == first.key:
                cut = int(np.searchsorted(head.ids, first.ids[-1], "right"))
                parts[i] = head.part(0, cut)
                heads[i] = head.part(cut) if cut < len(head.ids) else following(streams[i])
        yield parts
