"""Translates one call of an ATen op: by folding it, by its rule, or through its decomposition."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from singa_py.graph.op import Dim
from singa_py.pytorch.importer import decomposing
from singa_py.pytorch.importer.decomposing import TracedCall, entry_for, name_of
from singa_py.pytorch.importer.problems import (
    MixesExamples,
    Problem,
    ShapeFromValues,
    Unsupported,
    first_line,
    inexact,
)
from singa_py.pytorch.importer.rules import RULES, attention
from singa_py.pytorch.importer.rules.table import READS_ONLY_SHAPE, AtenCall
from singa_py.pytorch.importer.selections import Selections
from singa_py.pytorch.importer.sizes import SYMBOLIC, Sizes
from singa_py.pytorch.importer.tracing.calling import as_array
from singa_py.pytorch.importer.values import batch_sums, folding
from singa_py.pytorch.importer.values.aliases import Binding, Held, Unknown
from singa_py.pytorch.importer.values.layout import example_shape, has_batch
from singa_py.pytorch.importer.values.tensors import LazyTensor, common_lead, constant
from singa_py.pytorch.importer.values.writer import LARGEST_WHOLE, Writer

_TYPES = (torch.float32, torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_UNREAD_ARGUMENTS = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_UNREAD_ARGUMENTS |= {"generator", "implicit", "copy", "cudnn_enabled", "cudnn_enable"}
_DEEPEST = 16


def tensors_in(values: Any) -> list[Any]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def storage_of(x: Any) -> int:
    return int(x.untyped_storage()._cdata) if x.layout == torch.strided else id(x)


def _by_schema(call: TracedCall) -> Iterator[tuple[Any, Any]]:
    """Each argument of the op's schema, with its value or its default."""
    for i, argument in enumerate(call.op._schema.arguments):
        given = call.kwargs.get(argument.name, argument.default_value)
        yield argument, call.args[i] if i < len(call.args) else given


def written_by(call: TracedCall) -> list[Any]:
    pairs = _by_schema(call)
    return tensors_in([x for of, x in pairs if of.alias_info and of.alias_info.is_write])


class Translator:
    """Knows the value of each fake tensor of one exported graph."""

    def __init__(self, writer: Writer, sizes: Sizes, fake_mode: Any, fuses: bool) -> None:
        self.writer, self.sizes, self._fake_mode, self._fuses = writer, sizes, fake_mode, fuses
        self.keeps_gradients, self.selections = True, Selections(sizes)
        self._bindings: dict[int, tuple[Any, Binding]] = {}
        self._open: list[str] = []
        """The op that the user called, and those of its decomposition that are under way."""

    def bind(self, fake: Any, binding: Binding) -> None:
        self._bindings[id(fake)] = fake, binding  # keeps the fake alive, and so its id its own

    def binding(self, x: Any) -> Binding:
        if id(x) not in self._bindings:
            real: Any = x.constant if isinstance(x, FakeTensor) else x
            self.bind(x, Binding(self.constant(real)))
        return self._bindings[id(x)][1]

    def constant(self, x: torch.Tensor) -> Held:
        if not x.numel() or x.is_complex():
            what = "a tensor with no elements" if not x.numel() else f"the type {x.dtype}"
            return Unknown(
                self.writer.refused(
                    self.writer.problem(Unsupported(f"{what} is not supported")), []
                )
            )
        return constant(self.writer, as_array(x))

    def translate(self, call: TracedCall, unused: Collection[int] = ()) -> None:
        """Bind the call's results. `unused` are the positions of those that nothing reads."""
        name = name_of(call.op)
        gives_values = tensors_in(call.result) or name in ("item", "_local_scalar_dense")
        if not gives_values and not written_by(call):
            return  # a size, or an assertion
        self._open.append(name)
        try:
            self._translate(call, name, unused)
        except Unsupported as error:
            self._refuse(call, self.writer.problem(error))
        except Exception as error:  # a form of the op that its rule or decomposition does not know
            what = f"this use of {self._open[0]} is not supported ({first_line(error)})"
            self._refuse(call, self.writer.problem(Unsupported(what)))
        finally:
            self._open.pop()

    def _translate(self, call: TracedCall, name: str, unused: Collection[int]) -> None:
        op, results = call.op, tensors_in(call.result)
        if torch.Tag.inplace_view in op.tags:  # such as unsqueeze_, which changes no element
            name = name.removesuffix("_")
            rule = RULES.get(name)
        else:
            rule = None if op._schema.is_mutable and name != "copy_" else entry_for(RULES, op)
        if name == "cat":
            parts = [x for x in call.args[0] if 0 not in [n for n in x.shape if isinstance(n, int)]]
            call = call._replace(args=(parts or call.args[0], *call.args[1:]))
        operands = [] if name in READS_ONLY_SHAPE else tensors_in((call.args, call.kwargs))
        values = [self.binding(x).read() for x in operands]
        if any(isinstance(x, Unknown) for x in values):
            return self._refuse(call, None) if rule else self._decompose(call)
        shapes = [self.sizes.shape(x) for x in results if all(map(self.sizes.is_known, x.shape))]
        is_view = bool(operands and results) and storage_of(results[0]) == storage_of(operands[0])
        is_pure = not (op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)
        is_constant = all(map(folding.is_constant, values)) and name not in READS_ONLY_SHAPE
        if is_pure and is_constant and not is_view and not self._mentions_batch(call):
            return self._fold(call)
        if rule and (adapted := self.selections.adapted(name, rule, operands, results, is_view)):
            rule = adapted
        elif len(self._open) == 1 and not any(map(self.selections.problem_of, operands)):
            rule = self.selections.starting(name, rule)
        if not results or (len(shapes) < len(results) and not rule and not op._can_decompose()):
            raise ShapeFromValues
        if any(x.source.array is None for x in values) or not is_pure:
            for x in results:
                if x.dtype not in _TYPES:
                    cure = "Keep tensors in float32, without .double(), .half() or autocast"
                    if x.is_complex():
                        cure = "Keep the real and the imaginary part in two tensors"
                    raise Unsupported(f"the type {x.dtype} is not supported", cure)
        if rule is None or not self._apply(call, name, rule, unused, is_view):
            self._decompose(call)

    def _mentions_batch(self, call: TracedCall) -> bool:
        sizes = [x for x in tree_leaves((call.args, call.kwargs)) if isinstance(x, SYMBOLIC)]
        return any(self.sizes.as_operand(x) or has_batch(self.sizes.number(x)) for x in sizes)

    def real(self, fake: Any) -> torch.Tensor | None:
        """The tensor itself, if it is a constant."""
        value = self.binding(fake).read()
        if not isinstance(value, LazyTensor) or not folding.is_constant(value):
            return None
        return torch.tensor(folding.values_of(value)).to(fake.dtype)

    def _fold(self, call: TracedCall) -> None:
        args = tree_map_only(torch.Tensor, self.real, (call.args, call.kwargs))
        args, kwargs = tree_map(self.sizes.number, args)
        gives_floats = any(x.dtype == torch.float32 for x in tensors_in(call.result))
        results = folding.fold(call.op, args, kwargs, gives_floats)
        for fake, real in zip(tree_leaves(call.result), tree_leaves(results), strict=True):
            if isinstance(fake, torch.Tensor):
                for size, value in zip(fake.shape, real.shape, strict=True):
                    self.sizes.learn(size, value)
                self.bind(fake, Binding(self.constant(real.to(fake.dtype))))
            else:
                self.sizes.learn(fake, real)

    def _arguments(self, call: TracedCall, name: str) -> list[Any]:
        """What a rule takes: the schema's arguments in order, with tensors as their values."""

        def value(x: Any, is_operand: bool) -> Any:
            if isinstance(x, torch.Tensor):
                return (
                    None
                    if name in READS_ONLY_SHAPE and x is call.args[0]
                    else self.binding(x).read()
                )
            if not (is_operand and (form := self.sizes.as_operand(x))):
                return self.sizes.number(x)
            # The batch size is a sum over the examples, which a loss may be divided by.
            factor, power = form
            count, rows = self.selections.count_in(x) or (constant(self.writer, 1), 1)
            each = replace(count, divisor=None) * (factor**power / rows)
            size = replace(each, divisor=batch_sums.SUM)
            return size if power == 1 else 1 / batch_sums.taken(size)

        return [
            tree_map(
                functools.partial(
                    value, is_operand=str(of.type) in ("Tensor", "number") and name != "arange"
                ),
                given,
            )
            for of, given in _by_schema(call)
            if of.name not in _UNREAD_ARGUMENTS
        ]

    def _apply(
        self, call: TracedCall, name: str, rule: Any, unused: Collection[int], is_view: bool
    ) -> bool:
        """False if the rule leaves this form of its op to the decomposition."""
        fakes, args = tensors_in(call.result), self._arguments(call, name)
        types = [x.dtype for x in tensors_in(call.args)]
        context = AtenCall(self.writer, self.sizes.shape, fakes, types, unused)

        def results_of(first: Any) -> list[Any]:
            returned = batch_sums.apply_rule(
                name, functools.partial(rule, context), [first, *args[1:]]
            )
            return list(returned) if isinstance(returned, (list, tuple)) else [returned]

        def result_of(position: int, first: LazyTensor) -> Any:
            return results_of(first)[position]

        results = results_of(args[0])
        if results[0] is NotImplemented:
            return False
        if self._fuses:
            attention.follow(name, args, results[0])
        for i, (fake, result) in enumerate(zip(fakes, results, strict=True)):
            if result is None:
                error = Unsupported(f"result {i + 1} of {self._open[0]} is not supported")
                self.bind(fake, Binding(self._stand_in(fake, call, self.writer.problem(error))))
                continue
            result = self._checked(fake, result, name)
            if name == "copy_":
                self.binding(call.args[0]).write(result)
                self.bind(fake, self.binding(call.args[0]))
            elif is_view:
                derive = functools.partial(result_of, i)
                self.bind(fake, Binding(result, self.binding(call.args[0]), derive))
            else:
                self.bind(fake, Binding(result))
        return True

    def _checked(self, fake: Any, result: LazyTensor, name: str) -> LazyTensor:
        for size, value in zip(fake.shape, result.shape, strict=False):
            self.sizes.learn(size, value)
        if result.shape != (shape := self.sizes.shape(fake)):
            raise ValueError(f"{name} gave the shape {result.shape}, not {shape}")
        if result.source.is_batched and result.batch_axis is None and result.divisor is None:
            raise MixesExamples("makes one value of them all")
        source = result.source
        if not fake.dtype.is_floating_point and fake.dtype != torch.bool and source.op != "input":
            largest = min(LARGEST_WHOLE, torch.iinfo(fake.dtype).max)
            if source.bound > largest and source.array is None and not source.problem:
                source.problem = Problem(self.writer.place, *inexact(largest))
        return result if self.keeps_gradients else result.detach()

    def _decompose(self, call: TracedCall) -> None:
        function, result = decomposing.decomposition_of(call.op), NotImplemented
        if function and len(self._open) < _DEEPEST:
            calls, result = decomposing.trace(function, call, self._fake_mode)
        if result is NotImplemented:
            cure = "Write it with the ops of docs/reference/torch-ops.md"
            raise Unsupported(f"the op {self._open[0]} is not supported", cure)
        for inner in calls:
            self.translate(inner)
        for fake, own in zip(tensors_in(call.result), tensors_in(result), strict=False):
            value = self.binding(own).read()
            for size, known in zip(fake.shape, getattr(value, "shape", ()), strict=False):
                self.sizes.learn(size, known)
            self.bind(fake, self.binding(own))

    def _refuse(self, call: TracedCall, problem: Problem | None) -> None:
        stand_ins = [
            (fake, self._stand_in(fake, call, problem)) for fake in tensors_in(call.result)
        ]
        for fake in written_by(call):
            value = self._stand_in(fake, call, problem)
            try:
                self.binding(fake).write(value)
            except Unsupported:
                self.binding(fake).root.write(Unknown(value.source))
        for fake, value in stand_ins:
            self.bind(fake, Binding(value))
        if not stand_ins and problem:
            self.writer.effects.append(self.writer.refused(problem, []))

    def _stand_in(self, fake: Any, call: TracedCall, problem: Problem | None) -> Held:
        values = [self.binding(x).read() for x in tensors_in((call.args, call.kwargs))]
        sources = [x.source for x in values]
        with contextlib.suppress(Unsupported):
            shape = self.sizes.shape(fake)
            sizes = [size for size in shape if has_batch(size)]
            lead = common_lead(
                x for x in values if isinstance(x, LazyTensor) and set(x.shape) & set(sizes)
            )
            if 0 not in shape and fake.dtype in _TYPES:
                dim = Dim(example_shape(shape) or (1,), 1 + len(sizes))
                return LazyTensor.over(self.writer.refused(problem, sources, dim), shape, lead)
        return Unknown(self.writer.refused(problem, sources))
