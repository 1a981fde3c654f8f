"""How leaves are shared out: evenly, or by the workers' measured speeds."""

import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

from singa_py.tree import Span

SAMPLES = 5
"""Times count by the median of this many, which a compilation or a hiccup does not move."""
_ALIKE = 1.5  # speeds within this factor count as equal, as even runs make the fewest nodes
_STUTTER_SECONDS = 0.25  # stalls so close together are no hiccups; a CPU quota makes one every 0.1


class Speed:
    """The seconds that a worker takes for a grain."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=SAMPLES)
        self._is_on_trial, self._stalled_until = False, -math.inf
        self.seconds: float | None = None

    def measure(self, seconds: float) -> None:
        self._samples.extend([seconds] * (SAMPLES if self._is_on_trial else 1))
        self._is_on_trial = False
        if len(self._samples) == SAMPLES:
            self.seconds = sorted(self._samples)[SAMPLES // 2]

    def stall(self, since: float, until: float) -> None:
        """A task was overdue. If the quick ones between stalls would hide it, go by it alone."""
        self._is_on_trial |= 0 <= since - self._stalled_until < _STUTTER_SECONDS
        self._stalled_until = until

    def retry(self) -> None:
        """Count as usual for one task, and go by that alone."""
        self._is_on_trial, self.seconds = True, None


def slowness(speeds: Sequence[Speed]) -> list[float]:
    """Each one's time for a grain, in units of the usual. One not yet measured is usual."""
    known = [speed.seconds for speed in speeds if speed.seconds]
    if len(known) < 2:
        return [1.0] * len(speeds)
    usual = statistics.median_low(known)
    ratios = ((speed.seconds or usual) / usual for speed in speeds)
    return [1.0 if 1 / _ALIKE < ratio < _ALIKE else ratio for ratio in ratios]


def even_runs(leaves: int, workers: int) -> list[Span]:
    """Consecutive runs, as even as can be. The first workers take what is left over."""
    each, extra = divmod(leaves, workers)
    return _runs([each + (worker < extra) for worker in range(workers)])


def runs_by_speed(leaves: int, slownesses: Sequence[float]) -> list[Span]:
    """The runs that end soonest. A worker too slow to shorten the whole gets an empty one."""
    if min(slownesses) == max(slownesses):
        return even_runs(leaves, len(slownesses))
    rate = sum(1 / slow for slow in slownesses)
    counts = [int(leaves / rate / slow) for slow in slownesses]
    ends = [((counts[worker] + 1) * slow, worker) for worker, slow in enumerate(slownesses)]
    heapq.heapify(ends)
    for _ in range(leaves - sum(counts)):
        end, worker = ends[0]
        counts[worker] += 1
        heapq.heapreplace(ends, (end + slownesses[worker], worker))
    return _runs(counts)


def _runs(counts: list[int]) -> list[Span]:
    return [Span(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
