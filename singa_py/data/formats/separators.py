"""Guessing which character separates the cells on lines of text."""

from collections import Counter
from collections.abc import Iterable, Sequence


def most_common(counts: Iterable[int]) -> int:
    """The most frequent count, or the largest of several that tie."""
    seen = Counter(counts)
    return max(seen, key=lambda count: (seen[count], count), default=0)


def likely_separators(lines: Sequence[str], candidates: str) -> dict[str, list[int]]:
    """The candidates that split nearly the most lines into equally many cells, in the given order.

    Each comes with the indices of those lines. Quotes have no meaning here.
    """
    fitting, text = {}, "".join(lines)
    for mark in filter(text.__contains__, candidates):
        counts = {n: line.count(mark) for n, line in enumerate(lines) if line.strip(mark + " \t\n")}
        if usual := most_common(counts.values()):
            fitting[mark] = [n for n, count in counts.items() if count == usual]
    most = max(map(len, fitting.values()), default=0)
    return {mark: indices for mark, indices in fitting.items() if len(indices) >= 0.9 * most}
