"""Computes nodes of the tree: the summed gradient and tally of some grains."""

import numpy as np

from singa_py.errors import RunError
from singa_py.job import Training
from singa_py.kernels import elementwise
from singa_py.kernels.program import Program, aligned
from singa_py.kernels.sparse import sum_rows
from singa_py.nn.weights import Weights
from singa_py.tree import Span
from singa_py.workers.passes import EagerPasses, Outcome, PlannedPasses, Task
from singa_py.workers.stopwatch import Stopwatch


class Sums:
    """A node's dense gradient, its sparse tables' and its tally."""

    def __init__(self, dense: np.ndarray, outcome: Outcome) -> None:
        self.dense, (self.tally, self.tables) = dense, outcome

    def add(self, right: "Sums", out: np.ndarray | None = None) -> "Sums":
        """The parent of two siblings. Its dense gradient overwrites `out`, or else this one's."""
        out = self.dense if out is None else out
        if out.size:
            program = Program()
            elementwise.add.into(program, out, self.dense, right.dense)
            program.run()
        tables = [sum_rows(pair) for pair in zip(self.tables, right.tables, strict=True)]
        return Sums(out, Outcome(self.tally + right.tally, tables))


class Nodes:
    def __init__(self, training: Training, weights: Weights, stopwatch: Stopwatch) -> None:
        model = training.model
        self._training, self._stopwatch = training, stopwatch
        self._passes = (PlannedPasses if model.is_static else EagerPasses)(
            training, weights, stopwatch
        )
        self._slots: list[np.ndarray] = []
        self._most_grains = model.grains_per_pass(training.grain)

    def train(self, step: int, node: Span, slot: int = 0) -> Sums:
        """The dense gradient lasts until this slot, or a lower one, is used again."""
        if node.size > self._most_grains:
            left, right = node.halves()
            return self.train(step, left, slot).add(self.train(step, right, slot + 1))
        while len(self._slots) <= slot:
            self._slots.append(aligned((self._training.model.declarations.size("dense"),)))
        self._stopwatch.enter("input")
        batches, dense = self._training.batches, self._slots[slot]
        start, stop = self._examples(node, batches.size(step))
        task = Task("train", batches.ids(step, start, stop), (step, start), dense)
        return Sums(dense, self._run(task, f"step {step + 1}"))

    def evaluate(self, split: str, node: Span) -> np.ndarray:
        """The tally of a node over the split's grains, in file order."""
        if node.size > self._most_grains:
            left, right = (self.evaluate(split, half) for half in node.halves())
            left += right
            return left
        self._stopwatch.enter("input")
        chosen = np.arange(*self._examples(node, len(self._training.data[split])))
        return self._run(Task(split, chosen), f"evaluating on the {split} set").tally

    def _examples(self, node: Span, count: int) -> tuple[int, int]:
        return node.start * self._training.grain, min(count, node.stop * self._training.grain)

    def _run(self, task: Task, when: str) -> Outcome:
        try:
            return self._passes.run(task)
        except Exception as error:
            if self._training.code is None or isinstance(error, MemoryError):
                raise
            raise RunError(f"{when}: {self._training.code.describe(error)}") from error
