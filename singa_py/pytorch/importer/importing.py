"""From a module and a sample of its inputs to a program that has been checked against it."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from singa_py.graph.computation import separate_graph
from singa_py.graph.ids import extremes_of
from singa_py.pytorch import program as stored
from singa_py.pytorch.importer import calling
from singa_py.pytorch.importer.aliases import Binding, Held, Unknown
from singa_py.pytorch.importer.batch_sums import SUM
from singa_py.pytorch.importer.capture import TRACED_ROWS, Captured, capture
from singa_py.pytorch.importer.check import SUMMED_LOSS, Comparison
from singa_py.pytorch.importer.exported import Walk
from singa_py.pytorch.importer.layout import example_shape
from singa_py.pytorch.importer.narrowing import narrowed
from singa_py.pytorch.importer.problems import ImportRefused, Place, Problem, place_of_module
from singa_py.pytorch.importer.state import ModuleState
from singa_py.pytorch.importer.tensors import LazyTensor
from singa_py.pytorch.importer.writer import (
    LARGEST_WHOLE,
    Emitted,
    Extremes,
    SampleInputs,
    Writer,
    ancestors,
)
from singa_py.pytorch.program import InputSpec, Instruction, ModuleProgram, Routine, StoredArray

_BATCH_SUMS = ("sum_batch", "mean_batch", "bessel")


class _Source(NamedTuple):
    """A captured call, the columns that it was given, and which of its results are wanted."""

    captured: Captured
    columns: dict[str, str]
    wanted: tuple[str, ...]


class _Mode:
    """The instructions of training or of evaluation."""

    def __init__(
        self,
        sources: Sequence[_Source],
        state: ModuleState,
        writer: Writer,
        fuses: bool = True,
    ) -> None:
        self.writer, self.problems = writer, list[Problem]()
        self.results: dict[Any, Emitted] = {}
        self.output: LazyTensor | None = None
        for captured, columns, wanted in sources:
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
        # What the output needs comes first, so that a prediction can stop before the loss.
        first = ancestors([self.results["output"]] if "output" in self.results else [])
        self.live = list(
            dict.fromkeys(first + ancestors([*self.results.values(), *writer.effects]))
        )
        self.problems += [x.problem for x in self.live if x.problem]
        self.problems += self._inexact_columns()
        for x in first if not writer.training else ():
            if x.op in _BATCH_SUMS:
                what = "this mixes up the examples of a batch: a prediction depends on the others"
                cure = (
                    "Check its axes. In evaluation, use running statistics as nn.BatchNorm1d does"
                )
                self.problems.append(Problem(x.place, what, cure))

    def _refuse(self, place: Place, what: str, cure: str) -> None:
        self.problems.append(Problem(place, what, cure))

    def _follows_refusal(self, x: LazyTensor) -> bool:
        return any(source.op == "refused" for source in ancestors([x.source]))

    def _add_output(self, output: Held) -> None:
        self.results["output"] = output.source
        if isinstance(output, LazyTensor) and output.batch_axis is None and not self._follows_refusal(output):
            what = "the module's output has no row for each example"
            self._refuse(output.source.place, what, "Check its axes, and keep each example apart")
        elif isinstance(output, LazyTensor):
            self.output, self.results["output"] = output, output.for_each_example().dense()

    def _add_loss(self, loss: Held) -> None:
        self.results["loss"] = loss.source
        if isinstance(loss, Unknown):
            return
        each = loss.dense()
        if loss.divisor == SUM:
            self._refuse(each.place, *SUMMED_LOSS)
        elif loss.batch_axis is None and each.size > 1:
            what = f"the loss has the shape {loss.shape}"
            self._refuse(each.place, what, "Return one number, or one for each example")
        if each.size > 1:
            each = each.reshaped([each.size]).then("sum", axis=[0]).then("div", each.size)
        self.results["loss"] = self.writer.for_each_example(each.reshaped([1]))
        if loss.divisor and loss.divisor.weight:
            self.results["weight"] = self.writer.for_each_example(loss.divisor.weight.reshaped([1]))

    def _inexact_columns(self) -> Iterator[Problem]:
        for x in self.live:
            if x.op == "computed_ids" and x.settings["count"] > LARGEST_WHOLE:
                what = f"an index that the module computes must be below {LARGEST_WHOLE:,}"
                yield Problem(x.place, what, "Compute it in the data, as a column of its own")
            if x.op in ("equal", "not_equal", "floor") and any(
                y.op == "input" and y.bound > LARGEST_WHOLE for y in x.operands
            ):
                what = f"this column's whole numbers pass {LARGEST_WHOLE:,}, and are not exact"
                yield Problem(x.place, what, "Compute with them in the data")

    @property
    def has_split_dropout(self) -> bool:
        """Whether dropout that was fused into attention is also used outside it."""
        draws = self.writer.draws
        return any(x.op == "dropout" and draws[x.settings["draw"]].p for x in self.live)

    def routine(self, constants: dict[StoredArray, int], layers: set[str]) -> Routine:
        positions: dict[Emitted, int] = {}
        instructions = []
        read = {y for x in self.live if x.op != "constant_ids" for y in x.operands}
        for x in self.live:
            if x.op == "constant" and x not in read and x not in self.results.values():
                continue
            inputs = tuple(
                positions.get(y) if isinstance(y, Emitted) else None if y is None else repr(y)
                for y in x.inputs
            )
            settings = x.settings
            if x.op in ("constant", "constant_ids"):
                values = np.asarray((x.operands or [x])[0].array, "<f4")
                number = constants.setdefault(
                    StoredArray(x.shape, values.tobytes()), len(constants)
                )
                inputs, settings = (), {"number": number}
            positions[x] = len(instructions)
            instructions.append(
                Instruction(x.op, inputs, settings, x.layer if x.layer in layers else None)
            )
        results = {name: positions[x] for name, x in self.results.items()}
        return narrowed(Routine(instructions, results), [x.shape for x in positions])


def _translated(
    sources: Sequence[_Source],
    state: ModuleState,
    inputs: SampleInputs,
    training: bool,
    home: Place,
) -> _Mode:
    with separate_graph():
        mode = _Mode(sources, state, Writer(inputs, training, home))
        if mode.has_split_dropout:
            mode = _Mode(sources, state, Writer(inputs, training, home), fuses=False)
    return mode


def _repeated(sample: Mapping[str, np.ndarray], rows: int) -> dict[str, np.ndarray]:
    return {name: x[np.arange(rows) % len(x)] for name, x in sample.items()}


def _prepare(module: torch.nn.Module, given: dict[str, torch.Tensor]) -> None:
    """Give lazy modules their shapes, and refuse weights that we cannot hold."""
    home, tensors = place_of_module(module), calling.named_tensors(module)
    if any(map(torch.nn.parameter.is_lazy, tensors.values())):
        modes = [(part, part.training) for part in module.modules()]
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                calling.call_module(module.eval(), given)
        except Exception as error:
            what = f"its lazy layers cannot take their shapes from the data: {error}"
            raise ImportRefused([Problem(home, what, "Make the module fit the data")]) from error
        finally:
            for part, training in modes:
                part.training = training
    for name, x in module.named_parameters():
        if x.is_meta or torch.nn.parameter.is_lazy(x):
            what = f"the parameter {name} has no values"
            raise ImportRefused(
                [Problem(home, what, "Build the module on the CPU, with all sizes")]
            )
        if x.dtype != torch.float32 and (x.is_floating_point() or x.is_complex()):
            what = f"the parameter {name} has the type {x.dtype}, which is not supported"
            raise ImportRefused([Problem(home, what, "Call .float() on the module")])


def _sources(
    module: torch.nn.Module,
    columns: dict[str, str],
    traced: Mapping[str, np.ndarray],
    own_loss: bool,
) -> tuple[list[_Source], list[Problem]]:
    """Training, evaluation, and if that gives only a loss, evaluation without the targets."""

    def source(columns: dict[str, str], training: bool, *wanted: str) -> _Source:
        given = {name: torch.tensor(traced[column]) for name, column in columns.items()}
        captured, found = capture(module, given, training, "loss" in wanted)
        problems.extend(found)
        return _Source(captured, columns, wanted)

    problems: list[Problem] = []
    if not own_loss:
        return [source(columns, True, "output"), source(columns, False, "output")], problems
    sources = [source(columns, True, "loss"), source(columns, False, "output", "loss")]
    optional = [x.name for x in calling.arguments_of(module)[1:] if x.default is None]
    targets = [
        x for x in optional if {x, columns.get(x)} & set(calling.TARGET_NAMES) and x in columns
    ]
    if "output" not in sources[1].captured.results and targets:
        try:
            sources.append(
                source({k: x for k, x in columns.items() if k not in targets}, False, "output")
            )
        except ImportRefused:
            pass  # the module needs its targets, and so has no output
    return sources, problems


def import_module(
    module: torch.nn.Module,
    sample: Mapping[str, np.ndarray],
    own_loss: bool = False,
    extremes: Extremes | None = None,
) -> ModuleProgram:
    """Raises ImportRefused, with every problem that was found. The module is left as it was.

    `sample` has some examples of each column, as the module is to get them, and the program is
    checked on these. `extremes` are those of the whole data's columns of ids.
    """
    home, columns = place_of_module(module), calling.columns_for(module, sample, own_loss)
    sample = {column: np.asarray(sample[column]) for column in columns.values()}
    for column, x in sample.items():
        if x.dtype.name not in ("float32", "int64", "bool") or not x.size:
            what = f"the column {column!r} is {x.dtype} {x.shape}"
            raise ImportRefused([Problem(home, what, "Give float32, int64 or bool values")])
    extremes = {
        column: (extremes or {}).get(column) or extremes_of(x)
        for column, x in sample.items()
        if x.dtype == np.int64
    }
    traced = _repeated(sample, TRACED_ROWS)
    _prepare(module, {name: torch.tensor(traced[column]) for name, column in columns.items()})
    sources, problems = _sources(module, columns, traced, own_loss)
    state = ModuleState(module, [source.captured for source in sources])
    inputs = SampleInputs(traced, extremes)
    training = _translated(sources[:1], state, inputs, True, home)
    evaluation = _translated(sources[1:], state, inputs, False, home)
    if problems := problems + training.problems + evaluation.problems:
        raise ImportRefused(problems)
    program = _assembled(module, sample, state, training, evaluation)
    rows = max(TRACED_ROWS + 1, len(next(iter(sample.values()))))
    Comparison(
        module,
        program,
        SampleInputs(_repeated(sample, rows), extremes),
        [(source.columns, source.wanted) for source in sources],
        training.writer.draws,
        (training.output, evaluation.output),
        {
            x.settings["name"]: x.place
            for y in reversed(training.live)
            for x in [y]
            if x.op == "embedding"
        }
        | {
            x.settings["name"]: y.place
            for y in reversed(training.live)
            for x in y.operands
            if x.op == "tensor"
        },
    ).run()
    return program


def _assembled(
    module: torch.nn.Module,
    sample: Mapping[str, np.ndarray],
    state: ModuleState,
    training: _Mode,
    evaluation: _Mode,
) -> ModuleProgram:
    live, own_loss, output = (
        training.live + evaluation.live,
        "loss" in training.results,
        evaluation.output,
    )
    if (
        training.output
        and output
        and training.results["output"].shape != evaluation.results["output"].shape
    ):
        what = "the module's output has one shape in training, and another in evaluation"
        raise ImportRefused([Problem(place_of_module(module), what, "Return the same in both")])
    used = {x.layer for x in live if x.layer}
    outer = {name[:i] for name in used for i, letter in enumerate(name) if letter == "."}
    parts = dict(module.named_modules(remove_duplicate=False))
    layers = {name: type(x).__name__ for name, x in parts.items() if name in used - outer}
    needed = ancestors([evaluation.results["output"]] if output else [])
    read = {x.settings["column"] for x in needed if "column" in x.settings}
    constants: dict[StoredArray, int] = {}
    routines = [mode.routine(constants, set(layers)) for mode in (training, evaluation)]
    program = ModuleProgram(
        stored.VERSION,
        {column: InputSpec(x.dtype.name, x.shape[1:]) for column, x in sample.items()},  # type: ignore[arg-type]
        state.final_specs(training.results["loss" if own_loss else "output"], live),
        layers,
        own_loss,
        example_shape(output.shape) if output else None,
        tuple(column for column in sample if column in read),
        any(x.op in _BATCH_SUMS or x.settings.get("from_batch") for x in training.live),
        *routines,
        list(constants),
    )
    return stored.decode(stored.encode(program))  # what is checked is what will be read back
