"""How the leaves of a tree are split among workers: evenly, or by speeds and tokens."""

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

import numpy as np

from singa_py.job.building.training import TrainingSpec
from singa_py.tree import Span

Costs = np.ndarray | None
"""The tokens in each grain, or None if grains are to be dealt by their number."""
SAMPLES = 5
"""A time is the median of this many, so that a compilation or a brief pause does not move it."""
_ALIKE = 1.5  # speeds within this factor count as equal, as even spans make the fewest subtrees
_LEAST_GAIN = 1.05  # likewise, a split by tokens must end sooner by this factor
_THROTTLE_SECONDS = 0.25  # stalls this close together are a pattern; a CPU quota's are 0.1 apart


class Speed:
    """An estimate of the seconds that a worker takes for one grain."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=SAMPLES)
        self._trusts_next_sample, self._stalled_until = False, -math.inf
        self.seconds: float | None = None

    def measure(self, seconds: float) -> None:
        self._samples.extend([seconds] * (SAMPLES if self._trusts_next_sample else 1))
        self._trusts_next_sample = False
        if len(self._samples) == SAMPLES:
            self.seconds = sorted(self._samples)[SAMPLES // 2]

    def stall(self, since: float, until: float) -> None:
        """Note an overdue task. After two close together, the next time replaces the median."""
        self._trusts_next_sample |= 0 <= since - self._stalled_until < _THROTTLE_SECONDS
        self._stalled_until = until

    def retry(self) -> None:
        """Give the worker a normal share once, and take its speed from that task alone."""
        self._trusts_next_sample, self.seconds = True, None


def slowness(speeds: Sequence[Speed]) -> list[float]:
    """Each worker's time for a grain over the median's. It is 1 for a worker not yet measured."""
    known = [speed.seconds for speed in speeds if speed.seconds]
    if len(known) < 2:
        return [1.0] * len(speeds)
    usual = statistics.median_low(known)
    ratios = ((speed.seconds or usual) / usual for speed in speeds)
    return [1.0 if 1 / _ALIKE < ratio < _ALIKE else ratio for ratio in ratios]


def split_evenly(leaves: int, workers: int) -> list[Span]:
    """Consecutive spans, as even as can be. The first workers take what is left over."""
    each, extra = divmod(leaves, workers)
    return _spans([each + (worker < extra) for worker in range(workers)])


def split_by_speed(leaves: int, slownesses: Sequence[float]) -> list[Span]:
    """Split so that the last worker finishes soonest. A very slow one gets an empty span."""
    if min(slownesses) == max(slownesses):
        return split_evenly(leaves, len(slownesses))
    rate = sum(1 / slow for slow in slownesses)
    counts = [int(leaves / rate / slow) for slow in slownesses]
    ends = [((counts[worker] + 1) * slow, worker) for worker, slow in enumerate(slownesses)]
    heapq.heapify(ends)
    for _ in range(leaves - sum(counts)):
        end, worker = ends[0]
        counts[worker] += 1
        heapq.heapreplace(ends, (end + slownesses[worker], worker))
    return _spans(counts)


def grain_costs(training: TrainingSpec, step: int, split: str | None = None) -> Costs:
    """Of a step's batch, or of a split to evaluate. An uneven split needs memory to spare."""
    tokens = training.summary.tokens.get(split or "train")
    if tokens is None or training.fit.splits_evenly:
        return None
    if split is None:
        tokens = tokens[training.batches.ids(step, 0, training.batches.size(step))]
    return np.add.reduceat(tokens, np.arange(0, len(tokens), training.grain), dtype=np.int64)


def split_by_cost(costs: np.ndarray, slownesses: Sequence[float]) -> list[Span]:
    """Like `split_by_speed`, for leaves whose `costs` differ.

    Each worker in turn takes the leaves that come nearest to its share of what is left.
    """
    ends, start, spans = np.append(0, np.cumsum(costs)), 0, []
    rates_left = np.cumsum(1 / np.array(slownesses[::-1]))[::-1]
    for slow, rate in zip(slownesses, rates_left, strict=True):
        target = ends[start] + (ends[-1] - ends[start]) / slow / rate
        above = min(int(ends.searchsorted(target)), len(costs))
        below = max(start, above - 1)
        stop = below if target - ends[below] <= ends[above] - target else above
        spans.append(Span(start, stop))
        start = stop
    spans[-1] = Span(spans[-1].start, len(costs))  # with any leaves of no cost at the end

    def finish(spans: list[Span]) -> float:
        pairs = zip(spans, slownesses, strict=True)
        return max(float(ends[stop] - ends[start]) * slow for (start, stop), slow in pairs)

    by_count = split_by_speed(len(costs), slownesses)
    return spans if finish(spans) * _LEAST_GAIN < finish(by_count) else by_count


def _spans(counts: list[int]) -> list[Span]:
    return [Span(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
