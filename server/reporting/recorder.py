"""Records a run in its folder and on the terminal, and knows at which steps what is due."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from singa_py.job import TrainingSpec
from singa_py.job.building.baselines import verdict
from singa_py.job.building.snapshots import next_snapshot, snapshot_path
from singa_py.kernels import NUMERICS
from singa_py.kernels.runtime.program import ceil_div
from singa_py.run import RunFolder
from singa_py.run.history.lengthening import Ending
from singa_py.run.tensors import write_snapshot
from singa_py.server.checkpoint.branching import first_checkpoint
from singa_py.server.checkpoint.state import LoopState, StartState
from singa_py.server.reporting.announcements import (
    count,
    describe_baseline,
    describe_scores,
    ignored_epochs,
    introduction,
)
from singa_py.server.reporting.profile import Profile
from singa_py.server.roster import NodeInfo, Roster
from singa_py.step.modes import state_names, steps_of
from singa_py.step.partition import BLOCK
from singa_py.step.protocol import TaskStats, Work
from singa_py.step.stopwatch import PHASES
from singa_py.step.update import Steps

_LOG_EVERY = 100
LEAST_SAVE_INTERVAL = 30.0
_INTERVAL_PER_SAVE_SECOND = 60  # so that saves cost under 2% of the time
_GUESSED_BYTES_PER_SECOND = 300e6  # of a save, until one has been timed


class Display(Protocol):
    def start(self, steps_done: int) -> None: ...
    def advance(self, step: int, examples: int, loss: float) -> None: ...
    def say(self, text: str) -> None: ...
    def close(self) -> None: ...


def crosses_multiple(before: int, step: int, every: int) -> bool:
    """Whether a multiple of `every` lies after `before` and up to `step`, as rounds skip steps."""
    return step // every > before // every


def save_interval(save_seconds: float) -> float:
    """The default seconds between checkpoints that each take this long."""
    return max(LEAST_SAVE_INTERVAL, _INTERVAL_PER_SAVE_SECOND * save_seconds)


class Recorder:
    """Steps here are as users count them: step N is done when N batches have counted."""

    def __init__(
        self,
        training: TrainingSpec,
        folder: RunFolder,
        display: Display,
        clock: Callable[[], float],
        validate_at: int | None = None,
        watch: Callable[[Mapping[str, object]], bool] | None = None,
    ) -> None:
        """The validation set is also evaluated on reaching the step `validate_at`.

        `watch` gets each line of metrics, and returns whether the run is to stop there.
        """
        self._watch, self.is_asked_to_stop = watch, False
        self._validate_at = validate_at or 0
        self._training, self.folder, self._display, self._clock = training, folder, display, clock
        self.say = display.say
        self._saved_step, self._numerics = 0, NUMERICS  # the version that took the latest step
        self._saved_at = self._logged_at = clock()
        self._save_pause = 0.0
        self._latest: dict[str, float] = {}
        self.profile, self._steps_counted = Profile(), 0
        self._workers, self._has_resumed = 1, False
        self._grains: Counter[int] = Counter()
        self._seconds: defaultdict[int, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(PHASES, 0.0)
        )
        declared = training.declarations
        self._dense_state_bytes = 4 * declared.size("dense") * len(state_names(training.job))
        folder.name_tensors(list(declared.of_kind("dense", "sparse")))
        blocks = [ceil_div(x.size, BLOCK) for x in declared.of_kind("dense").values()]
        self._first_blocks = np.cumsum([0, *blocks])[:-1]
        train = training.job.train
        self.held_out = [split for split in training.summary.sizes if split != "train"]
        usual = None if train.early_stopping else training.batches.per_epoch
        if "validation" in self.held_out:
            intervals = {"validation": train.eval_every or usual, "test": train.test_every}
        else:
            intervals = {"test": train.test_every or train.eval_every}
        self._eval_every = {x: every for x in self.held_out if (every := intervals[x])}

    def introduce(self, roster: Roster) -> None:
        self.list_processes(roster)
        for line in introduction(self._training, roster):
            self.say(line)
        if not self.folder.keeps_trail and (remark := ignored_epochs(self._training)):
            self.say(remark)

    def list_processes(self, roster: Roster) -> None:
        self._workers = 1 + max((worker.number for worker in roster.workers), default=0)
        self.folder.list_processes([_process(node) for node in _in_order(roster)])

    def write_status(self, step: int, roster: Roster, awaited: str) -> None:
        processes = []
        for node in _in_order(roster):
            health = "silent" if node.is_silent else "alive" if node.is_ready else "starting"
            speed = 1 / node.speed.seconds if node.speed.seconds else None
            processes.append(_process(node) | {"health": health, "grains_per_second": speed})
        is_whole = roster.has_shards and not any(node.is_silent for node in roster.shards)
        has_workers = any(x.is_ready and not x.is_silent for x in roster.workers)
        state = "training" if is_whole and has_workers else "waiting"
        self.folder.write_status(
            {"step": step, "steps": self._training.steps, "state": state}
            | {"waiting_for": awaited or None, "processes": processes}
        )

    def log_fault(self, steps_done: int | None, text: str) -> None:
        self.folder.log_fault(None if steps_done is None else steps_done + 1, text)

    def tell_fault(self, steps_done: int, text: str) -> None:
        self.log_fault(steps_done, text)
        self.say(f"step {steps_done + 1}: {text}")

    def tell_skipped(self, steps_done: int) -> None:
        self.tell_fault(steps_done, "skipped, as its loss or gradient is NaN or infinite")

    def resume(self, before: int | None = None) -> StartState:
        """The last good checkpoint of those up to step `before`, or else the initial values."""
        checkpoint = self.folder.resume(self.say, before)
        if begins_branch := checkpoint is None and self._training.branch:
            self.folder.describe_early(self._training.summary.describe)
            first = first_checkpoint(self._training, begins_branch)
            self.folder.begin_branch(first, begins_branch.parent)
            checkpoint = self.folder.resume(self.say)
        start = StartState(self._training, checkpoint)
        self._saved_step, has_resumed, self._has_resumed = start.step, self._has_resumed, True
        if (old := self.folder.earlier_steps) and not has_resumed:
            self.say(
                f"the run's length changes from {old:,} to {count(self._training.steps, 'step')}"
            )
            rule = self._training.job.train.early_stopping
            if rule and start.loop.standing.failures >= rule.patience:
                self.say("Early stopping has ended it, and does so again. A branch would go on.")
        if checkpoint is not None:
            self._numerics = checkpoint.numerics
            verb = "beginning" if begins_branch else "resuming"
            self.say(f"{verb} {self.folder.path} after step {checkpoint.step}")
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
        """Put the checkpoints after this step out of use."""
        self.folder.resume(self.say, before=after)

    def count_stats(self, stats: TaskStats) -> None:
        for step in stats.skipped:
            self.tell_skipped(step)
        self._grains[stats.worker] += stats.grains
        own = self._seconds[stats.worker]
        for phase, seconds in stats.seconds.items():
            own[phase] += seconds

    def count_steps(self, before: int, first: Work, steps: Steps) -> None:
        """Record the work `first` that follows step `before`, and any further steps in `steps`."""
        training, layout = self._training, self._training.metric_layout
        self._latest = {"lr": steps.last.rate, "gradient_norm": steps.last.norm}
        self._numerics = NUMERICS
        # A checksum of each tensor's gradient: the bits of its blocks' squares, added as integers.
        dense, *tables = (blocks.view(np.int64) for blocks in steps.squares)
        checksums = np.add.reduceat(dense, self._first_blocks, axis=1)
        if tables:
            checksums = np.column_stack([checksums, *(table.sum(axis=1) for table in tables)])
        batches, step = steps_of(training, first), before
        for i, terms in enumerate(steps.metrics[:, : len(layout.names)].tolist()):
            step += len(batches)
            examples = sum(training.batches.size(batch + i) for batch in batches)
            self.folder.record_step(
                step, first.step + i, first.group, first.version + i, steps.rates[i], checksums[i]
            )
            self._display.advance(step, examples, terms[0] / layout.weight(terms))
        self._steps_counted += step - before

    def next_due(self, step: int) -> int:
        """The next step after which something may be due, except for a checkpoint by time."""
        training, train = self._training, self._training.job.train
        intervals = [
            train.log_every or _LOG_EVERY,
            train.checkpoint_every,
            train.keep_every,
            training.plateau_every,
            *self._eval_every.values(),
        ]
        if train.early_stopping:
            intervals.append(train.early_stopping.every or training.batches.per_epoch)
        due = [step + every - step % every for every in intervals if every]
        return min(next_snapshot(train, step, training.steps), *due)

    def snapshot_due(self, before: int, step: int) -> bool:
        return next_snapshot(self._training.job.train, before, self._training.steps) <= step

    def snapshot(self, step: int, tensors: dict[str, np.ndarray]) -> None:
        if (path := snapshot_path(self._training.job.train, step)) and not self.folder.keeps_trail:
            tensors = self._training.as_saved(tensors, step)
            self.say(write_snapshot(Path(path), tensors, self.folder.check_held, self.folder.path))

    def splits_due(self, before: int, step: int) -> list[str]:
        """The sets to evaluate: all at the end, and before that each on its own interval."""
        if step == self._training.steps:
            return self.held_out
        due = self._usual_splits(before, step)
        if before < self._validate_at <= step and "validation" in self.held_out:
            return list(dict.fromkeys(["validation", *due]))
        return due

    def _usual_splits(self, before: int, step: int) -> list[str]:
        due = {x for x, every in self._eval_every.items() if crosses_multiple(before, step, every)}
        if self.plateau_due(before, step):
            due.add("validation")
        return [split for split in self.held_out if split in due]

    def plateau_due(self, before: int, step: int) -> bool:
        """Unlike early stopping, it has no check at the end, which a longer run would not make."""
        training, every = self._training, self._training.plateau_every
        if every is None or not crosses_multiple(before, step, every):
            return False
        warmup = training.job.updater.schedule.warmup_steps(training.batches.per_epoch)
        return training.schedule_offset + step >= warmup

    def log_if_due(
        self, before: int, step: int, loop: LoopState, evaluated: Mapping[str, np.ndarray]
    ) -> None:
        training = self._training
        every = training.job.train.log_every or _LOG_EVERY
        if not crosses_multiple(before, step, every) and step < training.steps and not evaluated:
            return
        assert loop.unlogged is not None
        means, scores = training.metric_layout.metrics(loop.unlogged), self._scores(evaluated)
        if not loop.unlogged.any():  # every step was skipped
            means = dict.fromkeys(means, math.nan)
        now, workers = self._clock(), range(max([self._workers - 1, *self._grains]) + 1)
        each = [self._seconds[worker] for worker in workers]
        seconds = {"wall": now - self._logged_at}
        seconds |= {phase: sum(own[phase] for own in each) / len(each) for phase in PHASES}
        line = (
            {"step": step, **means, **self._latest, **scores}
            | {"grains": [self._grains[worker] for worker in workers], "seconds": _round(seconds)}
            | {"worker_seconds": [_round(own) for own in each]}
        )
        self.folder.log(line)
        self.is_asked_to_stop = self._watch is not None and self._watch(line)
        if step == training.steps:
            loop.ending = self._ending(before, step, loop, line)
        loop.unlogged, self._logged_at = None, now
        self._grains.clear()
        self._seconds.clear()
        if step < training.steps:
            for split in scores:
                text = f"step {step} {describe_scores(split, scores[split])}"
                baseline = training.summary.baselines.get(split)
                self.say(f"{text} ({describe_baseline(baseline)})" if baseline else text)

    def _ending(self, before: int, step: int, loop: LoopState, line: dict[str, Any]) -> Ending:
        """What lengthening the run must undo."""
        train, splits = self._training.job.train, self._usual_splits(before, step)
        if train.early_stopping and "early_stopping" not in loop.usual:
            splits.append("validation")
        is_short = step - before < self._training.round_steps
        if splits or crosses_multiple(before, step, train.log_every or _LOG_EVERY):
            usual = {key: x for key, x in line.items() if key in splits or key not in self.held_out}
            return Ending(line, usual, loop.usual, is_short)
        return Ending(line, None, loop.usual | {"unlogged": loop.stored()["unlogged"]}, is_short)

    def checkpoint_due(self, before: int, step: int, is_collecting: bool) -> bool:
        """A checkpoint that is due by time waits until the one before it has been written."""
        train = self._training.job.train
        if train.keep_every and crosses_multiple(before, step, train.keep_every):
            return True
        if 0 < self._training.steps - step < self._training.round_steps:
            return True  # a longer run goes on from before the short last round
        if train.checkpoint_every:
            return crosses_multiple(before, step, train.checkpoint_every)
        interval = train.checkpoint_seconds or self._save_interval()
        is_due = self._clock() - self._saved_at > interval
        return is_due and not is_collecting and not self.folder.is_saving

    def _save_interval(self) -> float:
        """Writing counts in full, since its thread competes with training for cores and memory."""
        if (writing := self.folder.save_seconds) is None:
            writing = self._dense_state_bytes / _GUESSED_BYTES_PER_SECOND
        return save_interval(self._save_pause + writing)

    def begin_save(self, step: int) -> bool:
        """False if this step has been saved already."""
        if step <= self._saved_step:
            return False
        if step < self._training.steps:
            self.folder.describe_early(self._training.summary.describe)
        self._saved_step, self._saved_at = step, self._clock()
        return True

    def end_save(self) -> None:
        """Training goes on, while the checkpoint is written."""
        self._save_pause = self._clock() - self._saved_at

    def stop(self) -> None:
        self.folder.wait()
        after = f"after step {self._saved_step}" if self._has_resumed else "before training"
        # Ctrl-C also ends whatever reads our output, and the run is safe by now.
        with contextlib.suppress(OSError):
            self._display.close()
            self._show_profile()
            if not self.folder.keeps_trail:  # a replay's folder is temporary
                if self.is_asked_to_stop:
                    self.say(f"stopped by on_metrics {after}. The same call resumes.")
                else:
                    self.say(f"stopped by a signal {after}. The same command resumes.")

    def finish(
        self,
        tensors: dict[str, np.ndarray],
        kept: int,
        steps: int,
        evaluated: Mapping[str, np.ndarray],
    ) -> None:
        """`kept` is the step whose model `tensors` are, which early stopping may have chosen."""
        training, say, scores = self._training, self.say, self._scores(evaluated)
        self._display.close()
        self._show_profile()
        result: dict[str, Any] = {"steps": steps, "numerics": self._numerics, **scores}
        if training.job.train.early_stopping is not None:
            result["best_step"] = kept
            say(f"keeping the model of step {kept}, the best of {count(steps, 'step')}")
        if training.summary.baselines:
            result["baseline"] = training.summary.baselines
        result |= training.summary.result_fields
        self.snapshot(steps, tensors)
        tensors = training.as_saved(tensors, kept)
        digest = self.folder.finish(tensors, training.summary.describe(), result)["digest"]
        for split in scores:
            say(describe_scores(split, scores[split]))
            if baseline := training.summary.baselines.get(split):
                say(f"{split}: {describe_baseline(baseline)}")
                if remark := verdict(scores[split], baseline):
                    say(f"{split}: {remark}")
        if not self.folder.keeps_trail:
            say(f"saved in {self.folder.path}")
        say(f"digest {digest}")

    def _show_profile(self) -> None:
        if self._training.job.cluster.profile:
            for line in self.profile.tables(self._steps_counted):
                self.say(line)
            self.say(f"trace in {self.folder.write_trace(self.profile.trace())}")

    def _scores(self, evaluated: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
        return {
            split: self._training.metric_layout.metrics(evaluated[split]) | {"count": size}
            for split, size in self._training.summary.sizes.items()
            if split in evaluated
        }


def _in_order(roster: Roster) -> list[NodeInfo]:
    return sorted(roster.nodes.values(), key=lambda node: (node.role, node.number))


def _process(node: NodeInfo) -> dict[str, object]:
    return {"role": node.role, "rank": node.number, "host": node.hello.host, "pid": node.hello.pid}


def _round(seconds: Mapping[str, float]) -> dict[str, float]:
    return {phase: round(value, 6) for phase, value in seconds.items()}
