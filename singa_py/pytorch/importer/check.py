"""The self-check: the program and the module must agree on results, gradients and statistics.

The module runs in eager PyTorch, so the check covers the capture as well as the rules.

- Weights are disturbed first, since a layer of zeros would hide all that lies behind it.
- PyTorch's random ops are given the numbers that ours draw, so dropout and noise stay on.
- A deep or badly conditioned model magnifies rounding. So the tolerance grows with how much
  PyTorch's own answer changes when its weights and inputs change in their last few bits.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from singa_py import graph
from singa_py.errors import JobError
from singa_py.graph.computation import separate_graph
from singa_py.pytorch.function import ModuleFunction
from singa_py.pytorch.importer import problems
from singa_py.pytorch.importer.problems import ImportRefused, Place, Problem
from singa_py.pytorch.importer.routines import CapturedCall, TranslatedMode
from singa_py.pytorch.importer.supplied_noise import SuppliedNoise, drawn
from singa_py.pytorch.importer.tracing.calling import (
    borrowed,
    call_module,
    named_tensors,
    results_in,
    state_of,
)
from singa_py.pytorch.importer.values.batch_sums import SUMMED_LOSS
from singa_py.pytorch.importer.values.layout import example_shape, per_example
from singa_py.pytorch.importer.values.writer import SampleInputs
from singa_py.pytorch.program import ModuleProgram

_TOLERANCE = 2e-5
"""Of an array's Euclidean norm, for a well conditioned model."""
_JITTER, _JITTER_MARGIN = 1e-6, 8
_POINTS = 3
"""A relu or a maximum may go the other way by chance. A wrong rule is wrong at every point."""
_GRADIENT_SCALE = 2.0**20
"""PyTorch's backward pass runs at this scale, which changes no digit unless a hook clips."""
_MANY_CALLS = 1_000_005
"""Past any warm-up. It is no round number, at which a module might print or save something."""

Values = dict[str, np.ndarray]
Findings = dict[tuple[str, str], np.ndarray]
"""Arrays by what they are, such as ("gradient", "fc.weight")."""


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """Euclidean. Infinities and NaN are at no distance from their like."""
    with np.errstate(invalid="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        return float(np.linalg.norm(np.where(is_same, 0, a.astype(np.float64) - b)))


def _size(x: np.ndarray) -> float:
    """Leaves out the huge numbers that stand for masked scores."""
    return float(np.linalg.norm(x[np.abs(x) < 1e8].astype(np.float64)))


def _numbers_of(module: torch.nn.Module) -> dict[tuple[torch.nn.Module, str], float]:
    """The attributes that are Python's numbers, by their submodule and name."""
    return {
        (part, name): x
        for part in module.modules()
        for name, x in (vars(type(part)) | vars(part)).items()
        if type(x) in (int, float)
    }


@dataclass
class Comparison:
    module: torch.nn.Module
    program: ModuleProgram
    inputs: SampleInputs
    calls: Sequence[CapturedCall]
    """That of training, and then those of evaluation."""
    training: TranslatedMode
    evaluation: TranslatedMode

    def run(self) -> None:
        self._home, self._function = (
            problems.place_of_module(self.module),
            ModuleFunction(self.program),
        )
        self._custom_backwards: list[Place] = []
        self._noise = drawn(self.training.draws, self.inputs)
        state = state_of(self.module)
        declared = {name: state[name] for name, x in self.program.tensors.items() if x.is_declared}
        try:
            self._check_calls_agree(declared)
            for training in (True, False):
                for point in range(_POINTS):
                    if not (wrong := self._disagreements(declared, training, point)):
                        break
                else:
                    raise ImportRefused([self._problem(wrong, training)])
            if self.program.own_loss and any(
                x.op == "sum_batch" for x in self.program.evaluation.instructions
            ):
                self._check_loss_is_mean()
        except JobError:
            raise
        except Exception as error:
            what = f"a step on the first examples fails with {problems.first_line(error)}"
            place = problems.place_of_error(error) or self._home
            raise ImportRefused([Problem(place, what, "Correct the module")]) from error

    def _disturbed(self, values: Values, point: int) -> Values:
        generator, disturbed = np.random.default_rng(point), {}
        for name, x in values.items():
            if x.dtype != np.float32:
                continue
            change = generator.random(x.shape, np.float32) - np.float32(0.5)
            if np.abs(x).max() > 1e-3:
                disturbed[name] = x * (1 + change / 4)
            elif x.size > max(x.shape, default=1):
                disturbed[name] = x + change / np.float32(np.sqrt(x[0].size))
            else:
                disturbed[name] = x + (1 + change) / 8
        return values | {name: np.asarray(x, np.float32) for name, x in disturbed.items()}

    def _disagreements(
        self, state: Values, training: bool, point: int
    ) -> dict[tuple[str, str], float]:
        """The relative error of each array that differs by more than rounding can explain."""
        values = self._disturbed(state, point)
        theirs = self._theirs(values, training)
        if any(np.isnan(x).any() for x in theirs.values()):
            values = state  # the module needs its weights as they are, such as a variance above 0
            theirs = self._theirs(values, training)
        ours = self._ours(values, training)
        errors = {key: _distance(ours[key].reshape(x.shape), x) for key, x in theirs.items()}
        allowed = {key: _TOLERANCE * _size(x) for key, x in theirs.items()}
        generator = np.random.default_rng(point)

        def jittered(arrays: Mapping[str, np.ndarray]) -> Values:
            return {
                name: np.asarray(x * generator.uniform(1 - _JITTER, 1 + _JITTER, x.shape), x.dtype)
                if x.dtype == np.float32
                else x
                for name, x in arrays.items()
            }

        for _ in range(2):
            if all(errors[key] <= allowed[key] for key in errors):
                break
            # Floats that are whole may be compared or used as indices, and must stay as they are.
            measured = {k: x for k, x in self.inputs.columns.items() if (x % 1).any()}
            nearby = self._theirs(jittered(values), training, jittered(measured))
            for key, x in theirs.items():
                allowed[key] += _JITTER_MARGIN * np.nan_to_num(_distance(nearby[key], x))
        return {
            key: error / (_size(theirs[key]) or 1)
            for key, error in errors.items()
            if not error <= allowed[key]
        }

    def _direction(self, shape: Sequence[int]) -> np.ndarray:
        """Stands for the gradient that the job's loss would give the output."""
        return np.random.default_rng(0).standard_normal(shape, np.float32)

    def _ours(self, values: Values, training: bool) -> Findings:
        found: Findings = {}
        with separate_graph() as cg:
            scope = self.inputs.scope(training)
            self._function.declare(scope)
            parameters, rows = scope._call.parameters, self.inputs.rows
            for name, x in values.items():
                parameters[name]._value = np.array(x, np.float32, ndmin=1)
            results = self._function(self.inputs.table(), scope)
            if "loss" in results:
                weight = (
                    float(cg.get_value(results["weight"]).sum()) if "weight" in results else rows
                )
                objective = graph.sum_batch(results["loss"]) / (weight or 1)
                found["loss", ""] = cg.get_value(objective)
            else:
                shape, batch = dim = results["output"].dim
                direction = cg.add_input(dim, self._direction((batch, *shape)))
                objective = graph.sum_batch(graph.sum(results["output"] * direction))
            if "output" in results:
                found["output", ""] = cg.get_value(results["output"])
            if training:
                cg.backward(objective)
            for name, spec in self.program.tensors.items() if training else ():
                moves = [cg.get_value(x.value).ravel() for x in scope._call.moves if x.name == name]
                if spec.kind == "running":
                    old = values[name].ravel()
                    found["new value", name] = old + spec.momentum * (
                        np.mean(moves or [old], 0) - old
                    )
                elif spec.is_declared:
                    found["gradient", name] = parameters[name].gradient
        return found

    def _results(
        self, training: bool, columns: Mapping[str, np.ndarray]
    ) -> dict[str, torch.Tensor]:
        """The module's loss, and its output with the examples first."""
        results: dict[str, torch.Tensor] = {}
        for _, bound, wanted in self.calls[:1] if training else self.calls[1:]:
            given = {name: torch.tensor(columns[column]) for name, column in bound.items()}
            with SuppliedNoise(self._noise if training else None):
                returned = results_in(call_module(self.module, given), "loss" in wanted)
            results |= {name: x for name, x in returned.items() if name in wanted}
        if like := (self.training if training else self.evaluation).output:
            before = np.prod([per_example(n) for n in like.shape[: like.batch_axis]], dtype=int)
            rows = len(next(iter(columns.values())))
            by_example = results["output"].reshape(before * like.lead, rows, -1).transpose(0, 1)
            results["output"] = by_example.reshape(rows, *example_shape(like.shape) or (1,)).float()
        if "loss" in results:
            results["loss"] = results["loss"].mean()
        return results

    def _theirs(self, values: Values, training: bool, columns: Values | None = None) -> Findings:
        with borrowed(self.module, training, values):
            results = self._results(training, {**self.inputs.columns, **(columns or {})})
            found = {(name, ""): x for name, x in results.items()}
            if training:
                tensors, specs = named_tensors(self.module), self.program.tensors
                found |= self._gradients(results, {k: x for k, x in tensors.items() if k in values})
                found |= {
                    ("new value", k): tensors[k] for k in values if specs[k].kind == "running"
                }
            return {key: np.array(x.detach().numpy(), np.float32) for key, x in found.items()}

    def _gradients(
        self, results: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]
    ) -> dict[tuple[str, str], torch.Tensor]:
        root = results["loss" if "loss" in results else "output"]
        trained = {
            k: x
            for k, x in tensors.items()
            if isinstance(x, torch.nn.Parameter) and x.requires_grad
        }
        if not root.requires_grad or not trained:
            return {}
        self._custom_backwards = list(_custom_backwards(root))
        direction = torch.tensor(1.0 if "loss" in results else self._direction(root.shape))
        # The backward pass of matrix_exp is the one that loses digits as its gradient grows.
        has_exp = any("MatrixExp" in node.name() for node in _backward_nodes(root))
        scale = 1.0 if has_exp else _GRADIENT_SCALE
        gradients = torch.autograd.grad(
            root, [*trained.values()], direction * scale, materialize_grads=True
        )
        pairs = zip(trained, gradients, strict=True)
        return {("gradient", name): x.to_dense() / scale for name, x in pairs}

    def _check_calls_agree(self, state: Values) -> None:
        """A program has no state but its tensors, so neither may the module."""
        values, specs = self._disturbed(state, 0), self.program.tensors
        moving = {name: x for name, x in state.items() if specs[name].kind != "frozen"}

        def outcome(given: Values) -> list[np.ndarray]:
            tensors = named_tensors(self.module)
            for name, x in given.items():
                tensors[name].data.copy_(torch.tensor(x))
            results = [*self._results(True, self.inputs.columns).values()]
            tensors = named_tensors(self.module)
            results += [tensors[name] for name in given if specs[name].kind == "running"]
            return [np.array(x.detach().numpy(), np.float32) for x in results]

        with borrowed(self.module, True):
            first = outcome(values)

        def is_as_at_first() -> bool:
            pairs = zip(outcome(values), first, strict=True)
            return not any(_distance(x, y) > _TOLERANCE * _size(y) for x, y in pairs)

        what = None
        with borrowed(self.module, True):
            outcome(values | self._disturbed(moving, 1))
            before = _numbers_of(self.module)
            if not is_as_at_first():
                what = "two calls of forward on the same examples give different results"
            counters = {k: x for k, x in _numbers_of(self.module).items() if before.get(k, x) != x}
            for (part, name), x in () if what else counters.items():
                setattr(part, name, x + (x - before[part, name]) * _MANY_CALLS)
                if not is_as_at_first():
                    what = f"forward changes the attribute {name!r}, and later calls depend on it"
                    break
        if what:
            cure = "Keep what changes between calls in a buffer, with no batch axis"
            raise ImportRefused([Problem(self._home, what, cure)])

    def _check_loss_is_mean(self) -> None:
        """A loss that is not linear in its sums is taken for a grain's mean, so it must be one."""
        losses = []
        for copies in (4, 8):
            columns = {k: np.concatenate([x[:2]] * copies) for k, x in self.inputs.columns.items()}
            with borrowed(self.module, False):
                losses.append(self._results(False, columns)["loss"].item())
        if abs(losses[1] - losses[0]) > abs(losses[0]) / 4:
            raise ImportRefused([Problem(self._home, *SUMMED_LOSS)])

    def _problem(self, wrong: Mapping[tuple[str, str], float], training: bool) -> Problem:
        """Names a result if one is wrong, and else the last tensor: backward went wrong there."""
        (kind, name), *_ = keys = list(wrong)
        kind, name = keys[-1] if name else (kind, name)
        error, mode = wrong[kind, name], "training" if training else "evaluation"
        subject = f"the {kind} of {name}" if name else f"the {kind} in {mode}"
        what = f"{subject} differs from PyTorch's by {error:.1e} of its size"
        if kind == "gradient" and self._custom_backwards:
            cure = "A backward of your own is not followed. Write y = g(x) + (f(x) - g(x)).detach()"
            return Problem(
                self._custom_backwards[0], what, f"{cure}, for f's value and g's gradient"
            )
        cure = "Remove any hook that changes gradients, or code that acts otherwise when traced"
        return Problem(
            self.training.first_uses().get(name, self._home),
            what,
            f"{cure}. If there is none, report this",
        )


def _backward_nodes(root: torch.Tensor) -> Iterator[torch.autograd.graph.Node]:
    seen, pending = set(), [root.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node


def _custom_backwards(root: torch.Tensor) -> Iterator[Place]:
    """Export keeps only the forward pass of an `autograd.Function`."""
    for node in _backward_nodes(root):
        with contextlib.suppress(AttributeError):
            place = problems.place_of_function(node._forward_cls.backward, "")  # type: ignore[attr-defined]
            if place.line:
                yield place
