"""The coordinator's link to the run folder and the terminal, and the rules for what is due when."""

import contextlib
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from singa_py.job import Training
from singa_py.job.building.description import describe
from singa_py.job.building.snapshots import next_snapshot, snapshot_path
from singa_py.kernels import NUMERICS
from singa_py.kernels.runtime.program import ceil_div
from singa_py.run import Checkpoint, RunFolder
from singa_py.run.tensors import write_snapshot
from singa_py.server.checkpoint.state import LoopState, StartState
from singa_py.server.reporting.announcements import count, describe_scores, introduction
from singa_py.server.reporting.profile import Profile
from singa_py.server.roster import NodeInfo, Roster
from singa_py.server.runtime.fused_steps import Taken
from singa_py.step.modes import steps_of
from singa_py.step.partition import BLOCK
from singa_py.step.protocol import TaskStats, Work
from singa_py.step.stopwatch import PHASES
from singa_py.step.update import norm_of

_LOG_EVERY = 100


class Display(Protocol):
    def start(self, steps_done: int) -> None: ...
    def advance(self, step: int, examples: int, loss: float) -> None: ...
    def say(self, text: str) -> None: ...
    def close(self) -> None: ...


def passes(before: int, step: int, every: int) -> bool:
    """Whether a multiple of `every` was reached. A round of mode "local" is many steps."""
    return step // every > before // every


class Recorder:
    """Steps here are as users count them: step N is done when N batches have counted."""

    def __init__(
        self,
        training: Training,
        folder: RunFolder,
        display: Display,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._training, self._folder, self._display, self._clock = training, folder, display, clock
        self.say, self.scratch = display.say, folder.scratch
        self.check_saves, self.recorded_order = folder.check_saves, folder.recorded_order
        self._saved_step, self._numerics = 0, NUMERICS  # of the latest step
        self._saved_at = self._logged_at = clock()
        self._latest: dict[str, float] = {}
        self.profile, self._steps_counted = Profile(), 0
        self._workers, self._has_resumed = 1, False
        self._grains: Counter[int] = Counter()
        self._seconds: defaultdict[int, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(PHASES, 0.0)
        )
        declared = training.model.declarations
        folder.name_tensors(list(declared.of_kind("dense", "sparse")))
        blocks = [ceil_div(x.size, BLOCK) for x in declared.of_kind("dense").values()]
        self._first_blocks = np.cumsum([0, *blocks])[:-1]
        train = training.job.train
        self._held_out = [x for x in training.data if x != "train"]
        usual = None if train.early_stopping else training.batches.per_epoch
        if "validation" in self._held_out:
            intervals = {"validation": train.eval_every or usual, "test": train.test_every}
        else:
            intervals = {"test": train.test_every or train.eval_every}
        self._eval_every = {x: every for x in self._held_out if (every := intervals[x])}

    def introduce(self, roster: Roster) -> None:
        self.list_processes(roster)
        for line in introduction(self._training, roster):
            self.say(line)

    def list_processes(self, roster: Roster) -> None:
        self._workers = 1 + max((worker.number for worker in roster.workers), default=0)
        self._folder.list_processes([_place(entry) for entry in _in_order(roster)])

    def show_status(self, step: int, roster: Roster) -> None:
        processes = [
            _place(entry)
            | {"health": "silent" if entry.is_silent else "alive" if entry.is_ready else "starting"}
            | {"grains_per_second": 1 / entry.speed.seconds if entry.speed.seconds else None}
            for entry in _in_order(roster)
        ]
        is_whole = roster.has_shards and not any(entry.is_silent for entry in roster.shards)
        has_workers = any(x.is_ready and not x.is_silent for x in roster.workers)
        state = "training" if is_whole and has_workers else "waiting"
        self._folder.write_status(
            {"step": step, "steps": self._training.steps, "state": state, "processes": processes}
        )

    def log_fault(self, steps_done: int | None, text: str) -> None:
        self._folder.log_fault(None if steps_done is None else steps_done + 1, text)

    def tell_fault(self, steps_done: int, text: str) -> None:
        self.log_fault(steps_done, text)
        self.say(f"step {steps_done + 1}: {text}")

    def tell_skipped(self, steps_done: int) -> None:
        self.tell_fault(steps_done, "skipped, as its loss or gradient is NaN or infinite")

    def resume(self, before: int | None = None) -> StartState:
        """From the last good checkpoint, of those up to step `before`, or the initial values."""
        checkpoint = self._folder.resume(self.say, before)
        start = StartState(self._training, checkpoint)
        self._saved_step, self._has_resumed = start.step, True
        if checkpoint is not None:
            self._numerics = checkpoint.numerics
            self.say(f"resuming {self._folder.path} after step {checkpoint.step}")
            if checkpoint.numerics != NUMERICS:
                self.say(
                    f"This run was saved with numerics version {checkpoint.numerics} and goes on "
                    f"with {NUMERICS}, so its bits may differ from a run made with either alone."
                )
        self._display.close()
        self._display.start(self._saved_step)
        self._saved_at = self._logged_at = self._clock()
        self._grains.clear()
        self._seconds.clear()
        return start

    def set_aside(self, after: int) -> None:
        self._folder.resume(self.say, before=after)

    def count_effort(self, stats: TaskStats) -> None:
        for step in stats.skipped:
            self.tell_skipped(step)
        self._grains[stats.worker] += stats.grains
        own = self._seconds[stats.worker]
        for phase, seconds in stats.seconds.items():
            own[phase] += seconds

    def count_step(
        self,
        work: Work,
        step: int,
        rate: float,
        metrics: np.ndarray,
        norm: float,
        squares: list[np.ndarray],
    ) -> None:
        """`squares` are of the blocks: dense, then by table. Their bits give a tensor its mark."""
        training, marks = self._training, self._dense_marks(squares[0])
        self._note_latest(rate, norm)
        if len(squares) > 1:
            marks = np.append(marks, [table.view(np.int64).sum() for table in squares[1:]])
        self._folder.record_step(step, work.step, work.group, work.version, rate, marks)
        steps = steps_of(training, work)
        examples = sum(map(training.batches.size, steps))
        self._steps_counted += len(steps)
        self._display.advance(
            step, examples, metrics.item(0) / training.model.metric_layout.weight(metrics)
        )

    def count_stride(self, first: int, taken: Taken) -> None:
        """As `count_step` for each of the steps after `first`, with fewer calls."""
        training, (rates, metric_layout, squares) = self._training, taken
        self._note_latest(rates[-1], norm_of([squares[-1]]))
        losses = (
            metric_layout[:, 0] / training.model.metric_layout.weight(metric_layout[0])
        ).tolist()
        steps = zip(rates, self._dense_marks(squares), losses, strict=True)
        for step, (rate, marks, loss) in enumerate(steps, first):
            self._folder.record_step(step + 1, step, 0, step, rate, marks)
            self._display.advance(step + 1, training.batches.batch, loss)
        self._steps_counted += len(rates)

    def _note_latest(self, rate: float, norm: float) -> None:
        self._latest, self._numerics = {"lr": rate, "gradient_norm": norm}, NUMERICS

    def _dense_marks(self, squares: np.ndarray) -> np.ndarray:
        return np.add.reduceat(squares.view(np.int64), self._first_blocks, axis=-1)

    def next_due(self, step: int) -> int:
        """The next step after which something may be due, but for a checkpoint by time."""
        training, train = self._training, self._training.job.train
        judged = train.early_stopping and (train.early_stopping.every or training.batches.per_epoch)
        evaluated = self._eval_every.values()
        intervals = train.log_every or _LOG_EVERY, *evaluated, train.checkpoint_every, judged
        due = [step + every - step % every for every in intervals if every]
        return min(next_snapshot(train, step, training.steps), *due)

    def snapshot_due(self, before: int, step: int) -> bool:
        return next_snapshot(self._training.job.train, before, self._training.steps) <= step

    def snapshot(self, step: int, tensors: dict[str, np.ndarray]) -> None:
        if (path := snapshot_path(self._training.job.train, step)) and not self._folder.keeps_trail:
            self.say(write_snapshot(Path(path), tensors))

    def splits_due(self, before: int, step: int) -> list[str]:
        """All held-out sets at the end. Before it, each on its own interval."""
        if step == self._training.steps:
            return self._held_out
        return [x for x, every in self._eval_every.items() if passes(before, step, every)]

    def log_if_due(
        self, before: int, step: int, history: LoopState, metric_layout: Mapping[str, np.ndarray]
    ) -> None:
        training = self._training
        every = training.job.train.log_every or _LOG_EVERY
        if not passes(before, step, every) and step < training.steps and not metric_layout:
            return
        assert history.unlogged is not None
        means, scores = (
            training.model.metric_layout.metrics(history.unlogged),
            self._scores(metric_layout),
        )
        if not history.unlogged.any():  # every step was skipped
            means = dict.fromkeys(means, math.nan)
        now, workers = self._clock(), range(max([self._workers - 1, *self._grains]) + 1)
        each = [self._seconds[worker] for worker in workers]
        seconds = {"wall": now - self._logged_at}
        seconds |= {phase: sum(own[phase] for own in each) / len(each) for phase in PHASES}
        self._folder.log(
            {"step": step, **means, **self._latest, **scores}
            | {"grains": [self._grains[worker] for worker in workers], "seconds": _round(seconds)}
            | {"worker_seconds": [_round(own) for own in each]}
        )
        history.unlogged, self._logged_at = None, now
        self._grains.clear()
        self._seconds.clear()
        if step < training.steps:
            for split in scores:
                self.say(f"step {step} {describe_scores(split, scores[split])}")

    def checkpoint_due(self, before: int, step: int, is_collecting: bool) -> bool:
        """One that is due by time waits for the last to be written."""
        train = self._training.job.train
        if train.checkpoint_every:
            return passes(before, step, train.checkpoint_every)
        is_due = self._clock() - self._saved_at > train.checkpoint_seconds
        return is_due and not is_collecting and not self._folder.is_saving

    def begin_save(self, step: int) -> bool:
        """False if this step has been saved."""
        if step <= self._saved_step:
            return False
        self._saved_step, self._saved_at = step, self._clock()
        return True

    def save(self, checkpoint: Checkpoint) -> None:
        self._folder.save(checkpoint)

    def stop(self) -> None:
        self._folder.wait()
        after = f"after step {self._saved_step}" if self._has_resumed else "before training"
        # Ctrl-C also ends whatever reads our output, and the run is safe by now.
        with contextlib.suppress(OSError):
            self._display.close()
            self._show_profile()
            if not self._folder.keeps_trail:  # a replay's folder is temporary
                self.say(f"stopped by a signal {after}. The same command resumes.")

    def finish(
        self,
        tensors: dict[str, np.ndarray],
        kept: int,
        steps: int,
        metric_layout: Mapping[str, np.ndarray],
    ) -> None:
        training, say, scores = self._training, self.say, self._scores(metric_layout)
        self._display.close()
        self._show_profile()
        result: dict[str, Any] = {"steps": steps, "numerics": self._numerics, **scores}
        if training.job.train.early_stopping is not None:
            result["best_step"] = kept
            say(f"keeping the model of step {kept}, the best of {count(steps, 'step')}")
        if (scaling := training.data["train"].scaling) is not None:
            result["normalize"] = {"shift": scaling.shift.tolist(), "scale": scaling.scale.tolist()}
        if training.job.data.format == "text":
            result["vocabulary"] = training.facts["vocabulary"]
        self.snapshot(steps, tensors)
        description = msgspec.to_builtins(describe(training))
        digest = self._folder.finish(tensors, description, result)["digest"]
        for split in scores:
            say(describe_scores(split, scores[split]))
        if not self._folder.keeps_trail:
            say(f"saved in {self._folder.path}")
        say(f"digest {digest}")

    def _show_profile(self) -> None:
        if self._training.job.cluster.profile:
            for line in self.profile.tables(self._steps_counted):
                self.say(line)
            self.say(f"trace in {self._folder.write_trace(self.profile.trace())}")

    def _scores(self, metric_layout: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
        training = self._training
        return {
            split: training.model.metric_layout.metrics(metric_layout[split])
            | {"count": len(dataset)}
            for split, dataset in training.data.items()
            if split in metric_layout
        }


def _in_order(roster: Roster) -> list[NodeInfo]:
    return sorted(roster.entries.values(), key=lambda entry: (entry.role, entry.number))


def _place(entry: NodeInfo) -> dict[str, object]:
    hello = entry.hello
    return {"role": entry.role, "rank": entry.number, "host": hello.host, "pid": hello.pid}


def _round(seconds: Mapping[str, float]) -> dict[str, float]:
    return {phase: round(value, 6) for phase, value in seconds.items()}
