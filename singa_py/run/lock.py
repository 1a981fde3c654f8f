"""Keeps a run folder to one writer.

An flock refuses a second run at once. Some file systems have none, or only within a host, so a run
also holds a claim. It checks the claim before each write, as the folder may have been deleted or
taken over meanwhile.
"""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from singa_py import claims
from singa_py.errors import JobError, RunError
from singa_py.run.files import ALIVE, LOCK

SILENT_SECONDS = 10.0
"""A run on another host counts as killed when it has not touched its claim for this long."""
_POLL_SECONDS = 0.2


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._claim: claims.Claim | None = None
        self.was_abandoned = False

    def refuse_if_in_use(self, held: ExitStack) -> None:
        # Across hosts, NFS can lock only a file that is open for writing, and not the directory.
        # The file is never deleted: two runs could then each lock a file of that name.
        file = held.enter_context((self._folder / LOCK).open("ab"))
        try:
            claims.lock_if_possible(file, wait=False)
        except BlockingIOError:
            raise self._in_use() from None
        path = self._folder / ALIVE
        holder, touched = claims.read_holder(path), _touched(path)
        deadline = time.monotonic() + SILENT_SECONDS  # in case that host's clock is ahead
        while holder and claims.is_live(path, SILENT_SECONDS) and time.monotonic() < deadline:
            if claims.is_local(holder) or _touched(path) not in (touched, None):
                raise self._in_use()
            time.sleep(_POLL_SECONDS)
        self.was_abandoned = touched is not None

    def claim(self, held: ExitStack) -> None:
        if self.was_abandoned:
            (self._folder / ALIVE).unlink(missing_ok=True)
        try:
            self._claim = claims.Claim(self._folder / ALIVE)
        except FileExistsError:
            raise self._in_use() from None
        held.callback(self._claim.release)

    def check(self) -> None:
        """Raise unless the folder is still this run's."""
        if self._claim is None or not self._claim.is_held:
            raise RunError(
                f"{self._folder} was deleted, moved or taken over by another run, so this run "
                "writes nothing more there. Choose another folder with --out."
            )

    def _in_use(self) -> JobError:
        return JobError(
            f"{self._folder} is in use by another singa-py run. "
            "Wait for that run to end, or choose another folder with --out."
        )


def _touched(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None
