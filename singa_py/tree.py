"""The one order in which results are added across grains.

Neighbours are added pairwise by position, (0+1), (2+3), then those pairs, and so on. A node with
no sibling moves up unchanged. A node is named by the range of leaves under it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

_Term = TypeVar("_Term", float, np.ndarray)
_Value = TypeVar("_Value")


class Span(NamedTuple):
    """Leaves `start` up to, but not including, `stop`."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def halves(self) -> tuple["Span", "Span"]:
        """The children of a node that has more than one leaf."""
        middle = self.start + (1 << (self.size - 1).bit_length() - 1)
        return Span(self.start, middle), Span(middle, self.stop)

    def holds(self, other: "Span") -> bool:
        return self.start <= other.start and other.stop <= self.stop


def subtrees(run: Span, node: Span) -> Iterator[Span]:
    """The largest nodes under `node` that lie whole inside `run`, from left to right."""
    start, stop = max(run.start, node.start), min(run.stop, node.stop)
    while start < stop:
        # A node of 2^k leaves starts at a multiple of that, and only the last ones are cut short.
        offset = start - node.start
        size = offset & -offset or 1 << (node.size - 1).bit_length()
        while (end := min(start + size, node.stop)) > stop:
            size //= 2
        yield Span(start, end)
        start = end


def tree_sum(leaves: Sequence[_Term]) -> _Term:
    level = list(leaves)
    while len(level) > 1:
        lone = level[-1:] if len(level) % 2 else []
        level = [level[i - 1] + level[i] for i in range(1, len(level), 2)] + lone
    return level[0]


class PartialSums(Generic[_Value]):
    """Collects nodes in any order, adding each to its sibling as soon as both are there."""

    def __init__(self, leaves: int, add: Callable[[_Value, _Value], _Value]) -> None:
        """`add` takes the sums of two siblings."""
        self._root = Span(0, leaves)
        self._add = add
        self._held: dict[Span, _Value] = {}

    @property
    def total(self) -> _Value | None:
        return self._held.get(self._root)

    def covers(self, node: Span) -> bool:
        return any(span.holds(node) for span in self._held)

    def offer(self, node: Span, value: _Value) -> None:
        """Take a node's sum. One that is already covered is dropped: it would change nothing."""
        ancestors = [self._root]
        while ancestors[-1] != node:
            if ancestors[-1].size == 1 or not ancestors[-1].holds(node):
                raise ValueError(f"{node} is not a node of a tree of {self._root.size} leaves")
            left, right = ancestors[-1].halves()
            ancestors.append(left if left.holds(node) else right)
        if any(ancestor in self._held for ancestor in ancestors):
            return
        self._held[node] = value  # any nodes below it stay, but are never added to anything
        for parent in reversed(ancestors[:-1]):
            left, right = parent.halves()
            if left not in self._held or right not in self._held:
                break
            self._held[parent] = self._add(self._held.pop(left), self._held.pop(right))
