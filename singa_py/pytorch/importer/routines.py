"""The instructions of one mode, training or evaluation, from its captured calls."""

import copy
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from singa_py.column_names import TARGET
from singa_py.graph.computation import separate_graph
from singa_py.pytorch.importer.exported import Walk
from singa_py.pytorch.importer.narrowing import narrowed
from singa_py.pytorch.importer.problems import ImportRefused, Place, Problem, Unsupported, inexact
from singa_py.pytorch.importer.state import ModuleState
from singa_py.pytorch.importer.submodules import values_of
from singa_py.pytorch.importer.tracing.capture import Captured
from singa_py.pytorch.importer.values.aliases import Binding, Held, Unknown
from singa_py.pytorch.importer.values.batch_sums import SUM, SUMMED_LOSS
from singa_py.pytorch.importer.values.layout import example_shape
from singa_py.pytorch.importer.values.tensors import LazyTensor
from singa_py.pytorch.importer.values.writer import (
    LARGEST_WHOLE,
    Emitted,
    SampleInputs,
    Writer,
    ancestors,
)
from singa_py.pytorch.program import Instruction, Routine, StoredArray

_BATCH_SUMS = ("sum_batch", "mean_batch", "bessel")


class CapturedCall(NamedTuple):
    captured: Captured
    columns: dict[str, str]
    """The column that each argument was given."""
    wanted: tuple[str, ...]
    """Which of "output" and "loss" are to come from this call."""


class TranslatedMode:
    def __init__(
        self, calls: Sequence[CapturedCall], state: ModuleState, writer: Writer, fuses: bool
    ) -> None:
        self.draws, self._writer = writer.draws, writer
        self.problems: list[Problem] = []
        self.results: dict[Any, Emitted] = {}
        self.output: LazyTensor | None = None
        self.losses_per_example = 0
        for captured, columns, wanted in calls:
            bindings: dict[str, Binding] = {}
            bind = functools.partial(state.binding, writer, bindings)
            walk = Walk(captured, writer, [*columns.values()], bind, fuses)
            self.problems += walk.problems
            if "output" in wanted and "output" in walk.results:
                self._add_output(walk.results["output"])
            if "loss" in wanted:
                self._add_loss(walk.results["loss"])
            if writer.training:
                state.add_moves(writer, bindings)
        self.for_output = ancestors([self.results["output"]] if "output" in self.results else [])
        needed = ancestors([*self.results.values(), *writer.effects])
        self.live = list(dict.fromkeys(self.for_output + needed))
        """What the output needs comes first, so that a prediction can stop before the loss."""
        self.problems += self._live_problems()
        # A prediction has only the columns that the output needs, and never invents a target.
        available = self.for_output or [x for x in self.live if x.settings.get("column") != TARGET]
        self._submodules = values_of(walk.returned, set(available), _BATCH_SUMS)

    @classmethod
    def of(
        cls,
        calls: Sequence[CapturedCall],
        state: ModuleState,
        inputs: SampleInputs,
        training: bool,
        home: Place,
    ) -> "TranslatedMode":
        def translated(fuses: bool) -> "TranslatedMode":
            writer = Writer(inputs, training, home)
            try:
                return cls(calls, state, writer, fuses)
            except Unsupported as error:  # from a result, and not from any one op
                raise ImportRefused([writer.problem(error)]) from None

        with separate_graph():
            mode = translated(fuses=True)
            # Weights that are dropped inside attention cannot also be used outside it.
            if any(x.op == "dropout" and mode.draws[x.settings["draw"]].p for x in mode.live):
                mode = translated(fuses=False)
        return mode

    def _add_output(self, output: Held) -> None:
        self.results["output"] = output.source
        if isinstance(output, Unknown):
            return
        if output.batch_axis is not None:
            self.output, self.results["output"] = output, output.for_each_example().dense()
        elif all(x.op != "refused" for x in ancestors([output.source])):
            what = "the module's output has no row for each example"
            cure = "Check its axes, and keep each example apart"
            self.problems.append(Problem(output.source.place, what, cure))

    def _add_loss(self, loss: Held) -> None:
        self.results["loss"] = loss.source
        if isinstance(loss, Unknown):
            return
        each = loss.dense([math.prod(example_shape(loss.shape))])
        self.losses_per_example = 0 if loss.batch_axis is None else each.size
        if loss.divisor == SUM:
            self.problems.append(Problem(loss.source.place, *SUMMED_LOSS))
        elif loss.batch_axis is None and each.size > 1:
            what, cure = f"the loss is {loss.shape}", "Return one number, or one for each example"
            self.problems.append(Problem(loss.source.place, what, cure))
        if each.size > 1:
            each = each.then("sum", axis=[0]).then("div", each.size)
        self.results["loss"] = self._writer.for_each_example(each)
        if loss.divisor and (weight := loss.divisor.weight):
            self.results["weight"] = self._writer.for_each_example(weight.reshaped([1]))

    def _live_problems(self) -> Iterator[Problem]:
        for x in self.live:
            if x.problem:
                yield x.problem
            is_large = any(y.op == "input" and y.bound > LARGEST_WHOLE for y in x.operands)
            if (is_large and x.op in ("equal", "not_equal")) or (
                x.op == "computed_ids" and x.settings["count"] > LARGEST_WHOLE + 1
            ):
                yield Problem(x.place, *inexact(LARGEST_WHOLE))
        for x in () if self._writer.training else self.for_output:
            if x.op in _BATCH_SUMS:
                what = "this mixes up the examples of a batch: a prediction depends on the others"
                cure = "Check its axes. In evaluation, use running statistics as batch norm does"
                yield Problem(x.place, what, cure)

    @property
    def crosses_examples(self) -> bool:
        return any(x.op in _BATCH_SUMS or x.settings.get("from_batch") for x in self.live)

    def first_uses(self) -> dict[str, Place]:
        """Where each tensor is first read."""
        places: dict[str, Place] = {}
        for user in self.live:
            for x in (user, *user.operands):
                if x.op == ("embedding" if x is user else "tensor"):
                    places.setdefault(x.settings["name"], user.place)
        return places

    def of_submodules(self, constants: dict[StoredArray, int]) -> Routine | None:
        """A routine of its own, as the usual one leaves out what its results do not need."""
        other = copy.copy(self)
        other.results, other.live = self._submodules, ancestors(self._submodules.values())
        return other.routine(constants, set()) if self._submodules else None

    def routine(self, constants: dict[StoredArray, int], layers: set[str]) -> Routine:
        """Adds to `constants`, which numbers those of the whole program."""
        read = {y for x in self.live if x.op != "constant_ids" for y in x.operands}
        read.update(self.results.values())
        kept = [x for x in self.live if x.op != "constant" or x in read]
        positions: dict[Emitted | None, int] = {x: i for i, x in enumerate(kept)}
        instructions = []
        for x in kept:
            layer = x.layer if x.layer in layers else None
            if x.op in ("constant", "constant_ids"):
                values = np.asarray((x.operands or [x])[0].array, "<f4").tobytes()
                number = constants.setdefault(StoredArray(x.shape, values), len(constants))
                instructions.append(Instruction(x.op, (), {"number": number}, layer))
                continue
            inputs = [repr(y) if isinstance(y, float) else positions.get(y) for y in x.inputs]
            instructions.append(Instruction(x.op, tuple(inputs), x.settings, layer))
        results = {name: positions[x] for name, x in self.results.items()}
        return narrowed(Routine(instructions, results), [x.shape for x in kept])
