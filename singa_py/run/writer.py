"""Writes, merges and prunes checkpoints on a thread of its own.

The thread spends its time in hashing, copies and system calls, which all release the GIL.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from singa_py.run import checkpoints, durable, rows
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.files import Malformed
from singa_py.run.rows import Chain, Delta, RowFile

# In one turn a merge writes this many files for each file of the last save, so that it keeps up.
_MERGE_PACE = 8


class _Merge(NamedTuple):
    deltas: slice
    to_write: Iterator[RowFile]
    written: list[RowFile]


class Keep(NamedTuple):
    """Which checkpoints stay."""

    newest: int = 3
    every: int | None = None
    round_steps: int = 1
    """Steps count this many at a time, so a checkpoint may lie past the multiple that it is for."""

    def pruned(self, saved: dict[int, Path]) -> list[Path]:
        """`saved` has the newest first."""
        older = list(saved.items())[self.newest :]
        return [x for step, x in older if not self.every or step % self.every >= self.round_steps]


class Writer:
    """Extends the chain `deltas`. After a failure it writes nothing, as rows would be missing.

    A merge takes turns with saves, so that a save after a signal never waits for a whole merge.
    """

    def __init__(
        self,
        directory: Path,
        job_text: str,
        keep: Keep,
        deltas: Sequence[Delta],
        report: Callable[[str], None],
        check: durable.Check,
    ) -> None:
        self._directory, self._job_text, self._keep = directory, job_text, keep
        self._deltas, self._report, self._check = list(deltas), report, check
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._saving: Future[None] | None = None
        self._merge: _Merge | None = None
        self._is_closing = False
        self._failure: Exception | None = None
        self.save_seconds: float | None = None
        """What the last save took, with the merging since."""

    @property
    def is_saving(self) -> bool:
        return self._saving is not None and not self._saving.done()

    def save(self, checkpoint: Checkpoint, after: Sequence[Path]) -> None:
        """Start a save, which syncs the files `after` before it commits the checkpoint."""
        self.wait()
        action = f"save step {checkpoint.step} in"
        self._saving = self._submit(action, lambda: self._write(checkpoint, after))

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()
        self.check()

    def close(self) -> None:
        """Finish the current save, abandon any merge, and delete unreferenced row files."""
        self._is_closing = True
        self._thread.shutdown()
        if self._saving is not None:
            with suppress(OSError):
                self._sweep([])
        self.check()

    def _submit(self, action: str, task: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                if self._failure is None:
                    with durable.failure_stops_run(action, self._directory):
                        task()
            except Exception as error:
                self._failure = error

        return self._thread.submit(guarded)

    def _write(self, checkpoint: Checkpoint, after: Sequence[Path]) -> None:
        directory, began = self._directory, time.monotonic()
        for path in filter(Path.exists, after):
            durable.sync(path)
        if delta := tuple(
            rows.write_delta(directory, rows.in_order([checkpoint.rows]), self._check)
        ):
            self._deltas.append(delta)
        checkpoints.write(directory, checkpoint, self._job_text, self._deltas, self._check)
        for path in self._keep.pruned(checkpoints.newest_first(directory)):
            self._check()
            path.unlink()
        self._sweep(self._merge.written if self._merge else [])
        self.save_seconds = time.monotonic() - began
        if self._merge is None and (first := rows.first_to_merge(self._deltas)) is not None:
            stream = Chain(directory, tuple(self._deltas[first:])).merged()
            span = slice(first, len(self._deltas))
            self._merge = _Merge(span, rows.write_delta(directory, stream, self._check), [])
            self._queue_turn(self._merge)

    def _sweep(self, merged: list[RowFile]) -> None:
        rows.remove_all_but(
            self._directory, [*checkpoints.listed_files(self._directory), *merged], self._check
        )

    def _queue_turn(self, merge: _Merge) -> None:
        with suppress(RuntimeError):  # the executor refuses tasks once it is shutting down
            self._submit("merge the rows in", lambda: self._take_turn(merge))

    def _take_turn(self, merge: _Merge) -> None:
        """Write some files of a merge. Once all are written, the next checkpoint lists them."""
        began = time.monotonic()
        try:
            for _ in range(_MERGE_PACE * len(self._deltas[-1])):
                if self._is_closing:
                    return
                if (file := next(merge.to_write, None)) is None:
                    self._deltas[merge.deltas], self._merge = [tuple(merge.written)], None
                    return
                merge.written.append(file)
        except Malformed as error:
            # The run's state in memory is sound, and stopping would lose it. This merge stays
            # unfinished, so no other merge begins.
            self._report(
                f"The newest checkpoint in {self._directory} is damaged: {error}. Training goes "
                "on, but cannot resume from it or from later ones unless that file is restored."
            )
        else:
            self._queue_turn(merge)
        finally:
            self.save_seconds = (self.save_seconds or 0) + time.monotonic() - began
