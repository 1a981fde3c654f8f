"""How many faults a command survives, and what it says about them."""

from collections import Counter

from singa_py.errors import RunError
from singa_py.launch.exits import STOPPED, Failure, say

RESUMES = "The same command resumes from the last checkpoint."
_MOST_WITHOUT_PROGRESS = 5


def stopped_unsaved(cause: str) -> Failure:
    return Failure(STOPPED, f"stopped by a signal, and could not save: {cause}. {RESUMES}")


class Restarts:
    """Each method announces the recovery from `cause`, or returns the failure that forbids it."""

    def __init__(self, most: int) -> None:
        self._most, self._used = most, 0
        self._without_progress: Counter[str] = Counter()
        self._first_cause: str | None = None

    def roll_back(self, cause: str) -> Failure | None:
        """For a process that held state, without which the run goes back to a checkpoint."""
        if self._used == self._most:
            return self._give_up(cause, f"cluster.max_restarts ({self._most}) allows no more")
        self._used += 1
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Going back to the last checkpoint (restart {self._used} of {self._most}).")
        return None

    def replace(self, cause: str, lineage: str, made_progress: bool) -> Failure | None:
        """For a worker that held none. That is free, unless its successors achieve nothing."""
        self._without_progress[lineage] = 0 if made_progress else self._without_progress[lineage] + 1
        if self._without_progress[lineage] == _MOST_WITHOUT_PROGRESS:
            return self._give_up(cause, f"{_MOST_WITHOUT_PROGRESS} in a row have got no further")
        self._first_cause = self._first_cause or cause
        say(f"{cause}. Starting another.")
        return None

    def _give_up(self, cause: str, reason: str) -> Failure:
        first = f" The first fault: {self._first_cause}." if self._first_cause else ""
        return Failure(RunError.status, f"{cause}, and {reason}.{first} {RESUMES}")
