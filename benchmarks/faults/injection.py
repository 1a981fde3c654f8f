"""A run of real processes, and the faults that can be injected into it.

Each fault's method returns once it has hit a run that was training, and else raises `Finished`.
"""

import errno
import json
import os
import random
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import psutil
from safetensors import safe_open

from benchmarks.harness.command import SINGA_PY, BenchmarkError, Command, wait_for
from benchmarks.harness.run_folder import Folder

Role = Literal["worker", "shard", "coordinator"]
"""Here "worker" means a process without a shard, and "shard" any shard's host but the first."""
_Value = TypeVar("_Value")


class Finished(Exception):
    """The run has no steps left for a fault to hit."""


class Layout(NamedTuple):
    name: str
    words: tuple[str, ...]
    processes: int
    shards: int


class FaultInjector:
    def __init__(
        self,
        layout: Layout,
        job: Path,
        steps: int,
        folder: Folder,
        flags: Sequence[str],
        rng: random.Random,
        started: ExitStack,
    ) -> None:
        self._layout, self._job, self._steps, self._folder = layout, job, steps, folder
        self._flags, self._rng, self._started = flags, rng, started
        self._joiners: list[Command] = []
        self._signalled: set[int] = set()
        self._start()

    def recover(self) -> None:
        """Wait until all processes are there, none of them signalled, and training goes on."""

        def is_whole() -> bool:
            pids = set(self._folder.pids.values())
            return len(pids - self._signalled) == len(pids) == self._size

        self._until("every process to be there", is_whole)
        # The metrics may still hold steps from before the fault, so wait until they grow.
        goal = self._folder.step + self._rng.randint(3, 40)
        self._until("training to go on", lambda: self._folder.step > goal)

    def finish(self) -> None:
        self.command.finish(0)
        # A joining worker that was still starting misses the end, and waits for cluster.timeout.
        self._end_joiners(0, 1, 2)

    def kill(self, role: Role) -> None:
        self._signal(role, signal.SIGKILL)

    def freeze(self, role: Role) -> None:
        self._signal(role, signal.SIGSTOP)

    def pause(self, role: Role) -> None:
        pid = self._signal(role, signal.SIGSTOP)
        time.sleep(self._rng.uniform(0.1, 1))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
            self._signalled.remove(pid)

    def join(self) -> None:
        where = ["--join", str(self._folder.path), "--preemptible"]
        self._joiners.append(self._run("worker", self._job, *where))
        self.recover()

    def leave(self) -> None:
        if not self._joiners:
            self.join()
        self.recover()
        joiner = self._joiners.pop()
        self._signalled.update(joiner.pids())
        joiner.process.terminate()
        joiner.finish(75, 0)
        self._require_live()

    def kill_in_a_save(self) -> None:
        self.recover()
        pid, saves = self._pick("coordinator"), self._folder.path / "checkpoints"

        def is_caught_writing() -> bool:
            if any(saves.rglob("*.partial")):
                _suspend(pid)
                if any(saves.rglob("*.partial")):
                    return True
                os.kill(pid, signal.SIGCONT)
            return False

        self._until("a save", is_caught_writing, pause=0)  # it may last under a millisecond
        self._inject(pid, signal.SIGKILL)

    def damage(self, part: Literal["checkpoint", "rows"]) -> None:
        """Spoil the newest checkpoint, and kill the coordinator so that it is needed."""
        self.recover()
        saves = self._folder.path / "checkpoints"
        self._until("a checkpoint", lambda: any(saves.glob("step-*.safetensors")))
        _suspend(pid := self._pick("coordinator"))
        path = newest = max(saves.glob("step-*.safetensors"))
        if part == "rows":
            with safe_open(newest, "numpy") as file:
                layer = json.loads(file.metadata()["rows"])[-1]
            path = saves / "rows" / f"{layer[0]['sha256']}.safetensors"
        content = bytearray(path.read_bytes())
        place = self._rng.randrange(len(content) // 2, len(content))
        content[place] ^= 1
        path.write_bytes(self._rng.choice([content, content[:place]]))
        report = f"{newest} is damaged"
        before = self._folder.faults.count(report)
        self._inject(pid, signal.SIGKILL)
        self._until("the damage to be reported", lambda: self._folder.faults.count(report) > before)

    def fill_the_disk(self) -> None:
        self.recover()
        ballast = self._folder.path.with_name("ballast")

        def has_failed() -> bool:
            """Refill the disk each time, since pruning checkpoints makes room."""
            try:
                with ballast.open("ab", buffering=0) as file:
                    while True:
                        file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
            return self.command.has_ended

        wait_for("the full disk to end the run", has_failed)
        ballast.unlink()
        self._resume_after(1, joiners_end_with=[1], last_message=os.strerror(errno.ENOSPC))

    def stop(self) -> None:
        """A stop signal to one process, but not to a joined worker, which would only leave."""
        self.recover()
        own = sorted({*self._folder.pids.values()} & {*self.command.pids()})
        self._require_live()
        number = self._rng.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
        self._inject(self._rng.choice(own), number)
        self._resume_after(75, joiners_end_with=[75], last_message="The same command resumes")

    def kill_the_command(self) -> None:
        self.recover()
        self.command.process.kill()
        for joiner in self._joiners:
            joiner.process.terminate()
        # A joined worker may see that the job is gone before it sees its own signal.
        self._resume_after(-signal.SIGKILL, joiners_end_with=[75, 1], last_message="")

    @property
    def _size(self) -> int:
        return self._layout.processes + len(self._joiners)

    def _run(self, *words: str | Path) -> Command:
        return self._started.enter_context(Command(*SINGA_PY, *words, *self._flags))

    def _start(self) -> None:
        self.command = self._run(*self._layout.words, self._job, "--out", self._folder.path)

    def _resume_after(self, status: int, joiners_end_with: list[int], last_message: str) -> None:
        self.command.finish(status, 0)
        if self.command.process.returncode == 0:
            raise Finished
        if last_message not in self.command.output.splitlines()[-1]:
            raise BenchmarkError(f"the last message does not say {last_message!r}")
        self._end_joiners(*joiners_end_with)
        self._start()
        self.recover()

    def _end_joiners(self, *statuses: int) -> None:
        while self._joiners:
            self._joiners.pop().finish(*statuses)

    def _require_live(self) -> None:
        if self.command.has_ended or self._folder.step >= self._steps:
            raise Finished

    def _until(
        self, what: str, condition: Callable[[], _Value | None], pause: float = 0.01
    ) -> _Value:
        def happened() -> _Value | None:
            self._require_live()
            return condition()

        return wait_for(what, happened, pause)

    def _pick(self, role: Role) -> int:
        shards = self._layout.shards
        places = {"coordinator": slice(1), "shard": slice(1, shards), "worker": slice(shards, None)}

        def sound() -> list[int]:
            pids = list(self._folder.pids.values())
            listed = pids[places[role]] if len(pids) >= self._layout.processes else []
            return [pid for pid in listed if pid not in self._signalled and psutil.pid_exists(pid)]

        return self._rng.choice(self._until(f"a {role} to signal", sound))

    def _signal(self, role: Role, number: signal.Signals) -> int:
        self._inject(pid := self._pick(role), number)
        self._require_live()
        return pid

    def _inject(self, pid: int, number: signal.Signals) -> None:
        self._signalled.add(pid)
        os.kill(pid, number)


def _suspend(pid: int) -> None:
    """Returns once no thread of it can write any more."""
    os.kill(pid, signal.SIGSTOP)

    def is_still() -> bool:
        threads = (psutil.Process(thread.id) for thread in psutil.Process(pid).threads())
        return all(thread.status() == psutil.STATUS_STOPPED for thread in threads)

    wait_for("a process to stop", is_still, pause=0.001)
