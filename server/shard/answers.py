"""Compares what workers push for audited work, so that the coordinator hears only the outcome.

The first value that arrives for a bucket of a subtree is variant 0, and any other value is a
further variant. Two tasks of one span agree if they sent the same variants to every shard.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from singa_py.step.protocol import Answers, Deviation, Push
from singa_py.tree import Span, subtrees

_Piece = tuple[Span, int]
"""A subtree and a bucket."""


class AnswerLog:
    """The answers to one piece of audited work, and to its repeats."""

    def __init__(self, work: int, buckets: int, tell: Callable[[Answers], None]) -> None:
        self._work, self._buckets, self._tell = work, buckets, tell
        self._digests = defaultdict[_Piece, list[bytes]](list)
        self._variants = defaultdict[int, dict[_Piece, int]](dict)
        """By task."""
        self._complete: set[int] = set()
        self._unreported: list[int] = []
        self._unrepeated: set[Span] = set()
        self._is_reduced = self._has_pushes = False

    def add(self, push: Push, arrays: Sequence[np.ndarray]) -> None:
        """Reports once every span has been repeated, and from then on each answer."""
        variants, piece = self._variants[push.task], (push.subtree, push.bucket)
        if piece in variants:
            return
        digest, known = _digest(arrays), self._digests[piece]
        if digest not in known:
            known.append(digest)
        variants[piece], self._has_pushes = known.index(digest), True
        if len(variants) < self._buckets * len([*subtrees(push.span, Span(0, push.work.leaves))]):
            return
        self._complete.add(push.task)
        self._unreported.append(push.task)
        if not self._is_reduced:
            self._unrepeated.add(push.span)
            return
        is_repeat = push.work.audit == "compared"
        if is_repeat:
            self._unrepeated.discard(push.span)
        if not (is_repeat and self._unrepeated):
            self._report()

    def report_reduced(self) -> None:
        """The sum is complete, so every answer that counts is known."""
        self._is_reduced = True
        self._report(partial=[task for task in self._variants if task not in self._complete])

    def report_if_stalled(self) -> None:
        """Call this at intervals. Some span may never be repeated, as when no worker is left."""
        if self._is_reduced and self._unreported and not self._has_pushes:
            self._report()
        self._has_pushes = False

    def _report(self, partial: Iterable[int] = ()) -> None:
        tasks, self._unreported = sorted(self._unreported), []
        deviations = [
            Deviation(task, *piece, variant)
            for task in tasks
            for piece, variant in self._variants[task].items()
            if variant
        ]
        self._tell(Answers(self._work, _consecutive(tasks), list(partial), deviations))


def _digest(arrays: Sequence[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return digest.digest()


def _consecutive(numbers: list[int]) -> list[Span]:
    """Ascending numbers as the fewest ranges."""
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        spans.append(Span(run[0], run[-1] + 1))
    return spans
