"""Where a process's time goes."""

import time
from collections.abc import Callable

PHASES = ("compute", "input", "update", "communication", "waiting")


class Stopwatch:
    """Charges every moment to the phase that was last entered.

    Bursts also tell the time and sleep through it, so that the simulation can replace all three.
    """

    now, sleep = staticmethod(time.perf_counter), staticmethod(time.sleep)

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._phase, self._since = "waiting", self.now()
        self.timer: Callable[[str, float, float], None] | None = None
        """While profiling, it is called with each phase, its start and its stop."""

    def enter(self, phase: str) -> str:
        """Returns the phase that was left."""
        now = self.now()
        self._seconds[self._phase] += now - self._since
        if self.timer is not None:
            self.timer(self._phase, self._since, now)
        left, self._phase, self._since = self._phase, phase, now
        return left

    def count_as_waiting(self, seconds: float) -> None:
        """So much of the current phase was spent waiting, within a compiled call."""
        self._seconds[self._phase] -= seconds
        self._seconds["waiting"] += seconds

    def collect(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        self.enter(self._phase)
        seconds, self._seconds = self._seconds, dict.fromkeys(PHASES, 0.0)
        return seconds
