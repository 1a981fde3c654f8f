"""The coordinator's link to the run folder and the terminal, and the rules for what is due when."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import msgspec
import numpy as np

from singa_py.job import Training
from singa_py.job.description import describe
from singa_py.kernels import NUMERICS
from singa_py.kernels.program import ceil_div
from singa_py.nn.weights import Weights
from singa_py.run import RunFolder
from singa_py.server.layout import Layout
from singa_py.server.protocol import Commit, Effort, Hello
from singa_py.server.snapshots import History, Snapshot, from_checkpoint, to_checkpoint
from singa_py.workers.stopwatch import PHASES

_LOG_EVERY = 100
_CHECKPOINT_SECONDS = 30.0


class Display(Protocol):
    def start(self, steps_done: int) -> None: ...
    def advance(self, step: int, examples: int, loss: float) -> None: ...
    def say(self, text: str) -> None: ...
    def close(self) -> None: ...


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _describe(split: str, scores: Mapping[str, float]) -> str:
    figures = ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if name != "count")
    return f"{split}: {figures} on {_count(int(scores['count']), 'example')}"


class Recorder:
    """Steps here are as users count them: step N is done when N updates have been made."""

    def __init__(
        self,
        training: Training,
        weights: Weights,
        folder: RunFolder,
        display: Display,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._training, self.weights, self._folder = training, weights, folder
        self._display, self._clock = display, clock
        self.history = History()
        self._saved_step, self._numerics = 0, NUMERICS  # of the latest step
        self._saved_at = self._logged_at = clock()
        self._latest: dict[str, float] = {}
        self._grains: list[int] = []
        self._seconds: list[Counter[str]] = []

    def introduce(self, layout: Layout, hellos: list[Hello]) -> None:
        training, say = self._training, self._display.say
        processes = []
        for rank, hello in enumerate(hellos):
            role, number = layout.role(rank)
            processes.append({"role": role, "rank": number, "host": hello.host, "pid": hello.pid})
        self._folder.list_processes(processes)
        self._grains = [0] * layout.workers
        self._seconds = [Counter() for _ in self._grains]
        grains = ceil_div(training.batches.size(0), training.grain)
        for remark in training.remarks:
            say(remark)
        say(
            f"{_count(len(self.weights.trained), 'parameter')}, "
            f"{_count(training.batches.examples, 'example')}, {_count(training.steps, 'step')} "
            f"of {_count(grains, 'grain')}"
        )
        servers = f" and {_count(layout.servers, 'server')}" if layout.servers else ""
        say(
            f"{_count(layout.workers, 'worker')} of {_count(hellos[-1].threads, 'thread')}{servers}"
        )
        if training.job.train.steps and "train.epochs" in training.job.origin.overridden:
            say("train.epochs has no effect, because the job has train.steps.")
        if layout.workers > grains:
            say(
                f"{_count(layout.workers - grains, 'worker')} will stand by, as a step has only "
                f"{_count(grains, 'grain')}. A smaller train.grain makes more, and another model."
            )

    def resume(self) -> Snapshot:
        """The state to start from: the last good checkpoint, or the initial values."""
        checkpoint = self._folder.resume(self._display.say)
        start, self.history = from_checkpoint(self._training, self.weights, checkpoint)
        self._saved_step = start.step
        if checkpoint is not None:
            self._numerics = checkpoint.numerics
            self._display.say(f"resuming {self._folder.path} after step {checkpoint.step}")
            if checkpoint.numerics != NUMERICS:
                self._display.say(
                    f"This run was saved with numerics version {checkpoint.numerics} and goes on "
                    f"with {NUMERICS}, so its bits may differ from a run made with either alone."
                )
        self._display.start(self._saved_step)
        self._saved_at = self._logged_at = self._clock()
        return start

    def count_step(
        self, commit: Commit, tally: np.ndarray, norm: float, efforts: list[Effort]
    ) -> None:
        history, self._numerics = self.history, NUMERICS
        history.unlogged = tally if history.unlogged is None else history.unlogged + tally
        self._latest = {"lr": commit.rate, "gradient_norm": norm}
        for effort in efforts:
            self._grains[effort.worker] += effort.grains
            self._seconds[effort.worker].update(effort.seconds)
        examples = self._training.batches.size(commit.step)
        self._display.advance(
            commit.step + 1, examples, tally[0] / self._training.model.tallies.weight(tally)
        )

    def splits_due(self, step: int) -> list[str]:
        """All held-out sets at the end. Before it, the validation set, or the test set if asked."""
        training, every = self._training, self._training.job.train.eval_every
        held_out = [split for split in training.data if split != "train"]
        if step == training.steps:
            return held_out
        if every is None and "validation" in held_out and not training.job.train.early_stopping:
            every = training.batches.per_epoch
        return held_out[:1] if every and step % every == 0 else []

    def log_if_due(self, step: int, tallies: Mapping[str, np.ndarray]) -> None:
        training = self._training
        every = training.job.train.log_every or _LOG_EVERY
        if step % every and step < training.steps and not tallies:
            return
        assert self.history.unlogged is not None
        means, scores = training.model.tallies.metrics(self.history.unlogged), self._scores(tallies)
        now, workers = self._clock(), len(self._grains)
        seconds = {"wall": now - self._logged_at}
        seconds |= {phase: sum(own[phase] for own in self._seconds) / workers for phase in PHASES}
        self._folder.log(
            {"step": step, **means, **self._latest, **scores}
            | {"grains": self._grains, "seconds": {k: round(v, 6) for k, v in seconds.items()}}
            | {"worker_seconds": [{k: round(own[k], 6) for k in PHASES} for own in self._seconds]}
        )
        self.history.unlogged, self._logged_at = None, now
        self._grains, self._seconds = [0] * workers, [Counter() for _ in range(workers)]
        if step < training.steps:
            for split in scores:
                self._display.say(f"step {step} {_describe(split, scores[split])}")

    def checkpoint_due(self, step: int) -> bool:
        every = self._training.job.train.checkpoint_every
        return step % every == 0 if every else self._clock() - self._saved_at > _CHECKPOINT_SECONDS

    def save(self, snapshot: Snapshot) -> None:
        if snapshot.step > self._saved_step:
            self._folder.save(to_checkpoint(self._training, self.weights, snapshot, self.history))
            self._saved_step, self._saved_at = snapshot.step, self._clock()

    def stop(self, snapshot: Snapshot) -> None:
        # Ctrl-C also ends whatever reads our output, and the run is safe by now.
        with contextlib.suppress(OSError):
            self._display.close()
            self._display.say(
                f"stopped by a signal after step {snapshot.step}. The same command resumes."
            )

    def finish(self, kept: Snapshot, steps: int, tallies: Mapping[str, np.ndarray]) -> None:
        training, say, scores = self._training, self._display.say, self._scores(tallies)
        self._display.close()
        result: dict[str, Any] = {"steps": steps, "numerics": self._numerics, **scores}
        if training.job.train.early_stopping is not None:
            result["best_step"] = kept.step
            say(f"keeping the model of step {kept.step}, the best of {_count(steps, 'step')}")
        if (scaling := training.data["train"].scaling) is not None:
            result["normalize"] = {"shift": scaling.shift.tolist(), "scale": scaling.scale.tolist()}
        if training.job.data.format == "text":
            result["vocabulary"] = training.facts["vocabulary"]
        tensors = self.weights.tensors(kept.trained, kept.running)
        # PyTorch's state holds a tied tensor under each of its names.
        tensors |= {alias: tensors[name] for alias, name in self.weights.declarations.ties.items()}
        description = msgspec.to_builtins(describe(training))
        digest = self._folder.finish(tensors, description, result)["digest"]
        for split in scores:
            say(_describe(split, scores[split]))
        say(f"saved in {self._folder.path}")
        say(f"digest {digest}")

    def _scores(self, tallies: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
        training = self._training
        return {
            split: training.model.tallies.metrics(tallies[split]) | {"count": len(dataset)}
            for split, dataset in training.data.items()
            if split in tallies
        }
