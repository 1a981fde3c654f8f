"""From a module and a sample of its inputs to a program that has been checked against it."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from singa_py.graph.ids import extremes_of
from singa_py.pytorch.importer.check import Comparison
from singa_py.pytorch.importer.problems import ImportRefused, Problem, place_of_module
from singa_py.pytorch.importer.routines import CapturedCall, TranslatedMode
from singa_py.pytorch.importer.state import ModuleState
from singa_py.pytorch.importer.tracing import calling
from singa_py.pytorch.importer.tracing.capture import TRACED_ROWS, capture
from singa_py.pytorch.importer.values.layout import example_shape
from singa_py.pytorch.importer.values.writer import Extremes, SampleInputs
from singa_py.pytorch.program import VERSION, InputSpec, ModuleProgram, StoredArray, decode, encode

Columns = Mapping[str, np.ndarray]


def import_module(
    module: torch.nn.Module,
    sample: Columns,
    own_loss: bool = False,
    extremes: Extremes | None = None,
) -> ModuleProgram:
    """Raises ImportRefused, with every problem that was found. The module is left as it was.

    `sample` has some examples of each column, as the module is to get them, and the program is
    checked on these. `extremes` are those of the whole data's columns of ids.
    """
    home, columns = place_of_module(module), calling.columns_for(module, sample, own_loss)
    has_targets = not set(sample).isdisjoint(calling.TARGET_NAMES)
    ignores_targets = has_targets and set(columns.values()).isdisjoint(calling.TARGET_NAMES)
    sample = {column: np.asarray(sample[column]) for column in columns.values()}
    for column, x in sample.items():
        if x.dtype.name not in ("float32", "int64", "bool") or not x.size:
            what = f"the column {column!r} is {x.dtype} {x.shape}"
            raise _refusal(module, what, "Give float32, int64 or bool values")
    extremes = {
        column: (extremes or {}).get(column) or extremes_of(x)
        for column, x in sample.items()
        if x.dtype == np.int64
    }
    traced = SampleInputs(_repeated(sample, TRACED_ROWS), extremes)
    _prepare(module, _arguments(columns, traced.columns))
    calls, problems = _captured_calls(module, columns, traced.columns, own_loss)
    state = ModuleState(module, [call.captured for call in calls])
    training = TranslatedMode.of(calls[:1], state, traced, True, home)
    evaluation = TranslatedMode.of(calls[1:], state, traced, False, home)
    if ignores_targets and training.losses_per_example > 1:
        what = (
            f"there is no model.loss, and forward gives {training.losses_per_example:,} numbers "
            "for each example without reading its target"
        )
        problems.append(
            Problem(home, what, "Set model.loss. If they are losses, return their mean")
        )
    if problems := problems + training.problems + evaluation.problems:
        raise ImportRefused(problems)
    # What is checked is what will be read back.
    program = decode(encode(_assembled(module, sample, state, training, evaluation)))
    rows = max(TRACED_ROWS + 1, len(next(iter(sample.values()))))
    inputs = SampleInputs(_repeated(sample, rows), extremes)
    Comparison(module, program, inputs, calls, training, evaluation).run()
    return program


def _refusal(module: torch.nn.Module, what: str, cure: str) -> ImportRefused:
    return ImportRefused([Problem(place_of_module(module), what, cure)])


def _repeated(sample: Columns, rows: int) -> Columns:
    return {name: x[np.arange(rows) % len(x)] for name, x in sample.items()}


def _arguments(columns: Mapping[str, str], sample: Columns) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(sample[column]) for name, column in columns.items()}


def _prepare(module: torch.nn.Module, given: dict[str, torch.Tensor]) -> None:
    """Give lazy modules their shapes, and refuse weights that we cannot hold."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise _refusal(module, "a TorchScript module cannot be traced", "Pass the one it came from")
    if any(map(torch.nn.parameter.is_lazy, calling.named_tensors(module).values())):
        modes = [(part, part.training) for part in module.modules()]
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                calling.call_module(module.eval(), given)
        except Exception as error:
            what = f"its lazy layers cannot take their shapes from the data: {error}"
            raise _refusal(module, what, "Make the module fit the data") from error
        finally:
            for part, training in modes:
                part.training = training
    for name, x in calling.named_tensors(module).items():
        if x.is_meta or torch.nn.parameter.is_lazy(x):
            what = f"the tensor {name} has no values"
            raise _refusal(module, what, "Build the module on the CPU, with all its sizes")
        is_weight = isinstance(x, torch.nn.Parameter) and (x.is_floating_point() or x.is_complex())
        if is_weight and x.dtype != torch.float32:
            what = f"the parameter {name} has the type {x.dtype}, which is not supported"
            raise _refusal(module, what, "Call .float() on the module")
        if x._post_accumulate_grad_hooks:
            what = f"the parameter {name} has a hook on its gradient, which is not followed"
            raise _refusal(module, what, "Remove the hook")
    for first, second in _overlapping(calling.named_tensors(module)):
        what = f"{first} and {second} are two tensors in the same memory, and would train apart"
        cure = "To tie them, use one Parameter in both places. For a copy, use .clone()"
        raise _refusal(module, what, cure)


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """Pairs of which a step changes both through one, as after `nn.Parameter(other.weight.t())`."""
    by_storage = defaultdict[int, list[str]](list)
    for name, x in tensors.items():
        if x.dtype == torch.float32 and x.layout == torch.strided and x.is_cpu:
            by_storage[x.untyped_storage().data_ptr()].append(name)
    for names in by_storage.values():
        arrays = {name: tensors[name].detach().numpy() for name in names}
        for a, b in itertools.combinations(names, 2):
            is_trained = tensors[a].requires_grad or tensors[b].requires_grad
            if is_trained and np.shares_memory(arrays[a], arrays[b]):
                yield a, b


def _captured_calls(
    module: torch.nn.Module, columns: dict[str, str], sample: Columns, own_loss: bool
) -> tuple[list[CapturedCall], list[Problem]]:
    """Training, evaluation, and if that gives only a loss, evaluation without the targets."""
    calls: list[CapturedCall] = []
    problems: list[Problem] = []

    def add(columns: dict[str, str], training: bool, *wanted: str) -> None:
        captured, found = capture(module, _arguments(columns, sample), training, "loss" in wanted)
        calls.append(CapturedCall(captured, columns, wanted))
        problems.extend(found)

    add(columns, True, "loss" if own_loss else "output")
    add(columns, False, "output", *(["loss"] if own_loss else []))
    optional = [x.name for x in calling.arguments_of(module)[1:] if x.default is None]
    without_targets = {
        name: column
        for name, column in columns.items()
        if name not in optional or {name, column}.isdisjoint(calling.TARGET_NAMES)
    }
    if "output" not in calls[1].captured.results and without_targets != columns:
        with contextlib.suppress(ImportRefused):  # it needs its targets, and so has no output
            add(without_targets, False, "output")
    return calls, problems


def _layers(module: torch.nn.Module, used: set[str]) -> dict[str, str]:
    """The classes of the innermost submodules that compute something."""
    outer = {name[:i] for name in used for i, letter in enumerate(name) if letter == "."}
    parts = module.named_modules(remove_duplicate=False)
    return {name: type(part).__name__ for name, part in parts if name in used and name not in outer}


def _assembled(
    module: torch.nn.Module,
    sample: Mapping[str, Any],
    state: ModuleState,
    training: TranslatedMode,
    evaluation: TranslatedMode,
) -> ModuleProgram:
    shapes = [example_shape(x.output.shape) for x in (training, evaluation) if x.output]
    if len(set(shapes)) > 1:
        what = f"an example's output is {shapes[0]} in training, and {shapes[1]} in evaluation"
        raise _refusal(module, what, "Return one shape in both")
    live, own_loss = training.live + evaluation.live, "loss" in training.results
    layers = _layers(module, {x.layer for x in live if x.layer})
    read = {x.settings.get("column") for x in evaluation.for_output}
    constants: dict[StoredArray, int] = {}
    return ModuleProgram(
        version=VERSION,
        inputs={column: InputSpec(x.dtype.name, x.shape[1:]) for column, x in sample.items()},
        tensors=state.final_specs(training.results["loss" if own_loss else "output"], live),
        layers=layers,
        own_loss=own_loss,
        output_shape=shapes[-1] if shapes else None,
        output_columns=tuple(column for column in sample if column in read),
        crosses_examples=training.crosses_examples,
        training=training.routine(constants, set(layers)),
        evaluation=evaluation.routine(constants, set(layers)),
        submodules=evaluation.of_submodules(constants),
        constants=list(constants),
    )
