"""The coordinator's link to the run folder and the terminal, and the rules for what is due when."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from singa_py.job import Training
from singa_py.kernels import NUMERICS
from singa_py.kernels.program import ceil_div
from singa_py.nn.weights import Weights
from singa_py.run import Checkpoint, RunFolder
from singa_py.server.layout import Layout
from singa_py.server.protocol import Commit, Effort, Hello

_LOG_EVERY = 100
_CHECKPOINT_SECONDS = 30.0


class Display(Protocol):
    def start(self, steps_done: int) -> None: ...
    def advance(self, step: int, examples: int, loss: float) -> None: ...
    def say(self, text: str) -> None: ...


class Snapshot(NamedTuple):
    """The flat trained weights, then each of the updater's states, after `step` steps."""

    step: int
    arrays: list[np.ndarray]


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
        self._training, self._weights, self._folder = training, weights, folder
        self._display, self._clock = display, clock
        self._prefixes = ["model/", *(f"updater/{n}/" for n in training.job.updater.state_names)]
        self._saved_step = 0
        self._saved_at = self._logged_at = clock()
        # What a checkpoint must hold for the metrics to come out the same after a resume.
        self._unlogged: np.ndarray | None = None
        self._scores: dict[str, dict[str, float]] = {}
        self._latest: dict[str, float] = {}
        self._grains: list[int] = []
        self._seconds: Counter[str] = Counter()

    @property
    def frozen(self) -> np.ndarray:
        return self._weights.frozen

    def introduce(self, layout: Layout, hellos: list[Hello]) -> None:
        training, say = self._training, self._display.say
        processes = []
        for rank, hello in enumerate(hellos):
            role, number = layout.role(rank)
            processes.append({"role": role, "rank": number, "host": hello.host, "pid": hello.pid})
        self._folder.list_processes(processes)
        self._grains = [0] * layout.workers
        grains = ceil_div(training.batches.size(0), training.grain)
        say(
            f"{_count(len(self._weights.trained), 'parameter')}, "
            f"{_count(training.batches.examples, 'example')}, {_count(training.steps, 'step')} "
            f"of {_count(grains, 'grain')}"
        )
        servers = f" and {_count(layout.servers, 'server')}" if layout.servers else ""
        say(
            f"{_count(layout.workers, 'worker')} of {_count(hellos[-1].threads, 'thread')}{servers}"
        )
        if layout.workers > grains:
            say(
                f"{_count(layout.workers - grains, 'worker')} will stand by, as a step has only "
                f"{_count(grains, 'grain')}. A smaller train.grain makes more, and another model."
            )

    def resume(self) -> Snapshot:
        """The state to start from: the last good checkpoint, or the initial values."""
        weights, checkpoint = self._weights, self._folder.resume(self._display.say)
        states = [np.zeros_like(weights.trained) for _ in self._prefixes[1:]]
        if checkpoint is None:
            weights.load(self._training.initial)
        else:
            for name, view in self._named([weights.trained, *states]).items():
                view[...] = checkpoint.tensors[name]
            unlogged, self._scores = checkpoint.progress["unlogged"], checkpoint.progress["scores"]
            self._unlogged = None if unlogged is None else np.array(unlogged)
            self._saved_step = checkpoint.step
            self._display.say(f"resuming {self._folder.path} after step {checkpoint.step}")
            if checkpoint.numerics != NUMERICS:
                self._display.say(
                    f"This run was saved with numerics version {checkpoint.numerics} and goes on "
                    f"with {NUMERICS}, so its bits may differ from a run made with either alone."
                )
        self._display.start(self._saved_step)
        self._saved_at = self._logged_at = self._clock()
        return Snapshot(self._saved_step, [weights.trained, *states])

    def count_step(
        self, commit: Commit, tally: np.ndarray, norm: float, efforts: list[Effort]
    ) -> None:
        self._unlogged = tally if self._unlogged is None else self._unlogged + tally
        self._latest = {"lr": commit.rate, "gradient_norm": norm}
        for effort in efforts:
            self._grains[effort.worker] += effort.grains
            self._seconds.update(effort.seconds)
        examples = self._training.batches.size(commit.step)
        self._display.advance(commit.step + 1, examples, tally[0] / tally[-1])

    def splits_due(self, step: int) -> list[str]:
        """All held-out sets at the end. Before it, the validation set, or the test set if asked."""
        training, every = self._training, self._training.job.train.eval_every
        held_out = [split for split in training.data if split != "train"]
        if step == training.steps:
            return held_out
        if every is None and "validation" in held_out:
            every = training.batches.per_epoch
        return held_out[:1] if every and step % every == 0 else []

    def log_if_due(self, step: int, tallies: Mapping[str, np.ndarray]) -> None:
        training = self._training
        every = training.job.train.log_every or _LOG_EVERY
        if step % every and step < training.steps and not tallies:
            return
        assert self._unlogged is not None
        self._scores = {
            split: self._metrics(tally) | {"count": len(training.data[split])}
            for split, tally in tallies.items()
        }
        now, workers = self._clock(), len(self._grains)
        seconds = {"wall": now - self._logged_at}
        seconds |= {phase: total / workers for phase, total in self._seconds.items()}
        self._folder.log(
            {"step": step, **self._metrics(self._unlogged), **self._latest, **self._scores}
            | {"grains": self._grains, "seconds": {k: round(v, 6) for k, v in seconds.items()}}
        )
        self._unlogged, self._logged_at = None, now
        self._grains, self._seconds = [0] * workers, Counter()
        if step < training.steps:
            for split, scores in self._scores.items():
                self._display.say(f"step {step} {_describe(split, scores)}")

    def checkpoint_due(self, step: int) -> bool:
        every = self._training.job.train.checkpoint_every
        return step % every == 0 if every else self._clock() - self._saved_at > _CHECKPOINT_SECONDS

    def save(self, snapshot: Snapshot) -> None:
        if snapshot.step > self._saved_step:
            unlogged = None if self._unlogged is None else self._unlogged.tolist()
            progress = {"unlogged": unlogged, "scores": self._scores}
            tensors = self._named(snapshot.arrays)
            self._folder.save(Checkpoint(snapshot.step, NUMERICS, tensors, progress))
            self._saved_step, self._saved_at = snapshot.step, self._clock()

    def stop(self, snapshot: Snapshot) -> None:
        self._display.say(
            f"stopped by a signal after step {snapshot.step}. The same command resumes."
        )

    def finish(self, snapshot: Snapshot) -> None:
        shift, scale = self._training.data["train"].scaling
        result: dict[str, Any] = {"steps": snapshot.step, "numerics": NUMERICS, **self._scores}
        result["normalize"] = {"shift": shift.tolist(), "scale": scale.tolist()}
        tensors = self._weights.name(snapshot.arrays[0]) | self._weights.name(self.frozen, True)
        digest = self._folder.finish(tensors, result)["digest"]
        for split, scores in self._scores.items():
            self._display.say(_describe(split, scores))
        self._display.say(f"saved in {self._folder.path}")
        self._display.say(f"digest {digest}")

    def _metrics(self, tally: np.ndarray) -> dict[str, float]:
        return self._training.loss.metrics((tally[:-1] / tally[-1]).tolist())

    def _named(self, arrays: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Views of a snapshot's arrays, and of the frozen weights, as a checkpoint names them."""
        groups = [*zip(self._prefixes, map(self._weights.name, arrays), strict=True)]
        groups.append((self._prefixes[0], self._weights.name(self.frozen, frozen=True)))
        return {prefix + name: view for prefix, views in groups for name, view in views.items()}
