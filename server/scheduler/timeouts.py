"""How long the coordinator waits for things, from how long they have been taking."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

from singa_py.step.shares import SAMPLES

_KEPT = 2 * SAMPLES - 1
_GRACE_SECONDS, _FIRST_GRACE_SECONDS = 0.05, 5.0
_LEAST_SILENCE = 1.5
_LEAST_LOSS_SECONDS = 10.0


class Timeouts:
    """Durations are kept for each `kind` of work: the split that it evaluates, or None to train."""

    def __init__(self, frozen_after: float) -> None:
        self._frozen_after = frozen_after
        self._durations = defaultdict[str | None, deque[float]](lambda: deque(maxlen=_KEPT))
        self._transfers: deque[float] = deque(maxlen=_KEPT)
        """For each of the latest steps, the seconds that were not spent computing."""

    def record(self, kind: str | None, seconds: float, computing: float) -> None:
        self._durations[kind].append(seconds)
        if kind is None:
            self._transfers.append(seconds - computing)

    def usual(self, kind: str | None) -> float | None:
        durations = self._durations[kind]
        return statistics.median_high(durations) if len(durations) >= SAMPLES else None

    def overdue_after(self, kind: str | None, answered_in: Sequence[float]) -> float:
        """When a task gets a backup. At first, the answered tasks of its work are the measure."""
        if (usual := self.usual(kind)) is not None:
            return 2 * usual + _GRACE_SECONDS
        return 4 * max(answered_in) + _FIRST_GRACE_SECONDS if answered_in else self.lost_after(kind)

    def lost_after(self, kind: str | None) -> float:
        """If nobody has computed open work for this long, one of its messages must be lost."""
        durations = self._durations[kind] or self._durations[None]
        seconds = 4 * statistics.median_high(durations) if durations else 3 * self._frozen_after
        return max(_LEAST_LOSS_SECONDS, seconds)

    @property
    def least_transfer(self) -> float:
        return min(self._transfers, default=0.0)

    @property
    def silent_after(self) -> float:
        """When a process counts as silent. On a slow link, its heartbeats queue behind its data."""
        if not self._transfers:
            return self._frozen_after
        return max(_LEAST_SILENCE, 2 * statistics.median_high(self._transfers))
