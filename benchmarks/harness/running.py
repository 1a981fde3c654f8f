"""Commands that train one job together, and the temporary run folder that shows how far it is."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from benchmarks.harness.command import BenchmarkError, Command, wait_for
from benchmarks.harness.run_folder import Folder


class Run:
    """Leaving its `with` block kills the commands and removes the folder."""

    def __init__(
        self,
        commands: Callable[[Path], Iterable[Sequence[str | Path]]],
        environment: Mapping[str, str] | None = None,
        *,
        within: Path | None = None,
        poll_seconds: float = 0.02,
        timeout: float = math.inf,
    ) -> None:
        """`commands` is given the run folder, beside which it may keep files."""
        self._poll_seconds, self._timeout = poll_seconds, timeout
        with ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=within))
            self.folder, self.began = Folder(Path(scratch, "run")), time.monotonic()
            self.commands = [
                stack.enter_context(Command(*words, environment=environment))
                for words in commands(self.folder.path)
            ]
            self._started = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._started.close()

    def send(self, number: int) -> None:
        for command in self.commands:
            command.send(number)

    def until(self, what: str, condition: Callable[[], object]) -> float:
        """Wait for `condition`, and return the time at which it became true."""

        def has_happened() -> bool:
            statuses = [command.process.poll() for command in self.commands]
            if condition():
                return True
            if any(statuses) or None not in statuses:
                raise BenchmarkError(f"the run ended before {what}")
            return False

        try:
            wait_for(what, has_happened, self._poll_seconds, self._timeout)
        except BenchmarkError as error:
            stories = (command.summary for command in self.commands)
            raise BenchmarkError("\n".join([error.message, *stories])) from None
        return time.monotonic()

    def until_lines(self, count: int) -> float:
        return self.until(f"line {count} of its metrics", lambda: self.folder.line_count >= count)

    def finish(self) -> None:
        self.until("its result", lambda: all(x.process.poll() == 0 for x in self.commands))
