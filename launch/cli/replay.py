"""`singa-py replay`: trains a run again in a temporary folder, and compares the results."""

import functools
import itertools
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import numpy as np

from singa_py.data.files import system_path
from singa_py.errors import JobError, RunError, UserError
from singa_py.job import Training, load_job, prepare
from singa_py.job.spec.identity import identity
from singa_py.job.spec.load import is_copy_of
from singa_py.kernels import NUMERICS
from singa_py.launch.exits import STOPPED, Failure, ignore_stop_signals, on_stop_signal
from singa_py.launch.mpi import Mpirun
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run
from singa_py.run import checkpoints, digest, stored_job, trail
from singa_py.run.checkpoints import Checkpoint
from singa_py.run.comparison import compare_checkpoints, compare_tensors
from singa_py.run.divergence import find_divergence
from singa_py.run.files import CHECKPOINTS, JOB, METRICS, PARENT, REPLAYED_TRAIL, TRAIL, Malformed
from singa_py.run.history.kept import split_step
from singa_py.run.history.parent import ancestry, copied_step
from singa_py.run.view import RunView, read_finished


class _Stopped(UserError):
    status = STOPPED


def _stop(_: object = None) -> NoReturn:
    raise _Stopped("the replay was stopped by a signal before it could compare anything.")


def replay(
    path: Path, start: int, end: int | None, overrides: Sequence[str], mpirun: Mpirun | None
) -> int | Failure:
    """Train from `start` to `end`, or to the result. Status 0 means the same state came out."""
    run_spec = RunSpec(str(path / JOB), list(overrides), "", replay=True)
    if mpirun and mpirun.rank:  # only the coordinator's rank has a folder, and gives the verdict
        outcome = run(run_spec, mpirun)
        return 0 if outcome == STOPPED else outcome
    on_stop_signal(_stop)
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    scratch = Path(tempfile.mkdtemp(prefix="singa-py-replay-"))
    try:
        own = _Replay(RunView(path), start, end, run_spec, scratch / "own")
        # The other ranks of an MPI replay take part in one run only.
        for ancestor in () if start or mpirun else _ancestors(path, run_spec, scratch):
            if outcome := ancestor.run(None):
                return outcome
        return own.run(mpirun)
    finally:
        ignore_stop_signals()
        shutil.rmtree(scratch, ignore_errors=True)


def _ancestors(branch: Path, run_spec: RunSpec, scratch: Path) -> Iterator["_Replay"]:
    """The replays that lead to a branch's first step, the oldest first, as far as they can be made.

    Each must reach the checkpoint that its branch has a copy of.
    """
    copy, names = branch / PARENT, ancestry(branch)
    if not names or (step := copied_step(copy)) is None:
        return
    named, source = system_path(names[0]), RunView(copy)
    original = split_step(named)[0]
    # Only the original has the parent's own inputs and parent.
    home = original if (original / JOB).exists() and is_copy_of(copy, named) else copy
    yield from _ancestors(home, run_spec, scratch / PARENT)
    overrides = [*run_spec.overrides, f"train.steps={source.job['train']['steps']}"]
    spec = run_spec._replace(job_file=str(home / JOB), overrides=overrides)
    try:
        yield _Replay(source, 0, step, spec, scratch / "ancestor", name=str(original))
    except JobError as error:
        reason = str(error).splitlines()[0]
        print(f"The steps up to {named} cannot be replayed, so they are taken as kept. {reason}")


class _Replay:
    """Copies all that it needs first, since a running job may prune checkpoints or roll back."""

    def __init__(
        self,
        source: RunView,
        start: int,
        end: int | None,
        run_spec: RunSpec,
        scratch: Path,
        name: str = "",
    ) -> None:
        parent = source.job.get("train", {}).get("branch_from")
        self._start = start or (parent and split_step(parent)[1]) or 0
        self._source, self._name, self._out = source, name or source.path, scratch / "run"
        if end is None and not source.is_finished:
            if not source.saved:
                raise JobError(f"{source.path} has no checkpoint to reach. Train it further.")
            end = max(source.saved)
        if end is not None and end <= start:
            raise JobError(f"--from {start}: the replay ends at step {end}. Name an earlier step.")
        if end is not None and end <= self._start:
            raise JobError(
                f"{source.path} has no steps of its own up to step {end}: it is a branch."
            )
        self._run_spec = run_spec._replace(out=str(self._out), stop_at=end)
        (self._out / CHECKPOINTS).mkdir(parents=True)
        if start:
            self._copy_checkpoint(start, self._out / CHECKPOINTS)
        self._goal: Checkpoint | str
        if end is None:
            finished = read_finished(source.path)
            self._goal = finished.result["digest"]
            self._end, self._numerics = finished.result["steps"], finished.result["numerics"]
        else:
            self._goal = self._copy_checkpoint(end, scratch)
            self._end, self._numerics = end, self._goal.numerics
        for name in (JOB, TRAIL):
            with suppress(FileNotFoundError):
                shutil.copyfile(source.path / name, self._out / name)
        self._check_order()
        self._check_job()

    def run(self, mpirun: Mpirun | None) -> int | Failure:
        steps = f"steps {self._start + 1:,} to {self._end:,} of {self._name}"
        print(f"replaying {steps}", flush=True)
        outcome = run(self._run_spec, mpirun)
        on_stop_signal(_stop)
        if isinstance(outcome, Failure):
            if outcome.status == RunError.status:
                print(*self._divergence(), sep="\n")
            return outcome
        replayed = RunView(self._out)
        if not replayed.is_finished and self._run_spec.stop_at not in replayed.saved:
            _stop()
        if (mismatch := self._mismatch(replayed)) is None:
            goal = f"digest {self._goal}" if isinstance(self._goal, str) else "state"
            print(f"The replay of {steps} reached the recorded {goal}")
            return 0
        print("The record against the replay:", *self._divergence(), mismatch, sep="\n")
        message = f"the replay of {steps} did not reach what the run recorded."
        if self._numerics != NUMERICS:
            message += f" It has numerics version {self._numerics}, and this singa-py {NUMERICS}."
        return Failure(RunError.status, message)

    def _mismatch(self, replayed: RunView) -> str | None:
        if isinstance(self._goal, str):
            model = read_finished(self._out).tensors
            if digest(model) == self._goal:
                return None
            differences = compare_tensors(read_finished(self._source.path).tensors, model)
            return f"Final models: {differences.describe()}."
        if self._end not in replayed.saved:
            return f"The replay stopped early, after step {max(replayed.saved):,}."
        state = replayed.checkpoint(self._end)
        differences = compare_checkpoints(self._goal, state, replayed.mode, self._initial)
        heading = f"Checkpoints of step {self._end:,}"
        return f"{heading}: {differences.describe()}." if differences.found else None

    def _divergence(self) -> list[str]:
        trails = self._out / TRAIL, self._out / REPLAYED_TRAIL
        logs = self._source.path / METRICS, self._out / METRICS
        return find_divergence(trails, logs, self._source.mode == "local", self._start).lines

    def _copy_checkpoint(self, step: int, directory: Path) -> Checkpoint:
        source = self._source
        if step not in source.saved:
            kept = ", ".join(map(str, sorted(source.saved))) or "none"
            raise JobError(
                f"{source.path} has no checkpoint of step {step}. Name one that it kept: {kept}."
            )
        try:
            return checkpoints.copy(source.saved[step], directory)
        except Malformed as error:
            raise JobError(
                f"Checkpoint {source.saved[step]} is damaged: {error}. "
                "Choose another with --from or --to."
            ) from None

    def _check_order(self) -> None:
        if self._source.mode != "async":
            return
        updates = trail.order(self._out / TRAIL, self._start)
        known = self._start + sum(1 for _ in itertools.islice(updates, self._end - self._start))
        if known < self._end:
            raise JobError(
                f"{self._source.path / TRAIL} lacks step {known + 1}, and an async run needs its "
                "recorded order. Restore that file, or choose other steps with --from and --to."
            )

    def _check_job(self) -> None:
        ours = identity(self._prepare().record)
        if differences := stored_job.differences(identity(self._source.job), ours):
            raise JobError(
                f"This is not the job that {self._source.path} ran:\n{differences}"
                "Give it the files that it had, as with --set data.root=FOLDER, and change no "
                "key that decides the result."
            )

    def _prepare(self) -> Training:
        job = load_job(Path(self._run_spec.job_file), self._run_spec.overrides)
        try:
            return prepare(job)
        except JobError as error:
            raise JobError(
                f"{error}\nA replay needs the run's data. If that has moved, use --set "
                "data.root=FOLDER. If it was arrays that the run has no copy of, save them and use "
                "--set data.train.x=FILE.npy."
            ) from error

    @functools.cached_property
    def _training(self) -> Training:
        """Loaded again only if needed, so that no second copy of the data is held in training."""
        return self._prepare()

    def _initial(self, name: str, ids: np.ndarray) -> np.ndarray:
        return self._training.initial_rows(name, ids)
