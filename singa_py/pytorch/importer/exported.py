"""Walks an exported graph, and hands each of its ops to the translator."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from singa_py.pytorch.importer.decomposing import TracedCall, name_of
from singa_py.pytorch.importer.problems import Place, Problem, Unsupported
from singa_py.pytorch.importer.sizes import Sizes
from singa_py.pytorch.importer.submodules import returning
from singa_py.pytorch.importer.tracing.capture import USE_WHERE, Captured
from singa_py.pytorch.importer.translator import Translator, tensors_in
from singa_py.pytorch.importer.values.aliases import Binding, Held, Unknown
from singa_py.pytorch.importer.values.layout import BATCH
from singa_py.pytorch.importer.values.tensors import LazyTensor
from singa_py.pytorch.importer.values.writer import Writer

_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
"""The ops that run a part of the graph under a setting, and the position of that part."""


def _fake(node: Node) -> Any:
    return node.meta.get("val")


def call_of(node: Node) -> TracedCall:
    args, kwargs = map_arg((node.args, dict(node.kwargs)), _fake)
    return TracedCall(node.target, args, dict(kwargs), _fake(node))


def _is_op(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def op_nodes(captured: Captured) -> Iterator[Node]:
    for part in captured.exported.graph_module.modules():
        if isinstance(part, GraphModule):
            yield from filter(_is_op, part.graph.nodes)


def tensor_nodes(captured: Captured) -> dict[str, Node]:
    """The placeholders of the module's parameters and buffers, by each of their names."""
    nodes = captured.exported.graph.find_nodes(op="placeholder")
    return {
        str(spec.target).removeprefix("module."): node
        for spec, node in zip(captured.exported.graph_signature.input_specs, nodes, strict=True)
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
    }


def _live_nodes(part: GraphModule) -> set[Node]:
    live: set[Node] = set()
    for node in reversed(part.graph.nodes):
        changes = _is_op(node) and node.target._schema.is_mutable
        if node.op == "output" or changes or not live.isdisjoint(node.users):
            live.add(node)
    return live


class Walk:
    """Translates a captured graph. `results` and `problems` are what comes of it."""

    def __init__(
        self,
        captured: Captured,
        writer: Writer,
        columns: list[str],
        bind_tensor: Callable[[str | torch.Tensor], Binding | None],
        fuses: bool,
    ) -> None:
        """`bind_tensor` gives the value of a tensor of the module's, from its name or itself."""
        self._captured, self._writer, self._home = captured, writer, writer.place
        exported = captured.exported
        nodes = exported.graph.find_nodes(op="placeholder")
        inputs = [_fake(node) for node in nodes[-len(columns) :]]
        sizes = Sizes(inputs)
        self._translator = translator = Translator(writer, sizes, inputs[0].fake_mode, fuses)
        self.problems = list(sizes.problems(self._home, captured.batch_fixed_by))
        for name, node in tensor_nodes(captured).items():
            if node.users and (binding := bind_tensor(name)):
                translator.bind(_fake(node), binding)
        for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True):
            if spec.kind == InputKind.CONSTANT_TENSOR:
                real: Any = exported.constants[str(spec.target)]
                translator.bind(
                    _fake(node), bind_tensor(real) or Binding(translator.constant(real))
                )
        for column, fake in zip(columns, inputs, strict=True):
            value: Held = LazyTensor.over(writer.column(column), (BATCH, *fake.shape[1:]))
            if sizes.is_batch_fixed:
                value = Unknown(writer.refused(None, []))
            translator.bind(fake, Binding(value))
        self.returned: dict[str, list[Held]] = {}
        """In evaluation: what each submodule returned, before any later op changed it in place."""
        outputs = self._walk(exported.graph_module)
        writer.place, writer.layer = self._home, None
        self.results: dict[str, Held] = {
            name: self._result(fake) for name, fake in zip(captured.results, outputs, strict=False)
        }
        self._check_reads(outputs[len(captured.results) :])

    def _result(self, fake: Any) -> Held:
        value = self._translator.binding(fake).read()
        if problem := self._translator.selections.problem_of(fake):
            return Unknown(self._writer.refused(problem, [value.source]))
        return value

    def _walk(self, part: GraphModule) -> list[Any]:
        translator, live = self._translator, _live_nodes(part)
        for node in part.graph.nodes:
            if node.op != "call_function":
                continue
            self._locate(node)
            if node.target is operator.getitem:
                whole, position = call_of(node).args
                if isinstance(_fake(node), torch.Tensor):
                    translator.bind(_fake(node), translator.binding(whole[position]))
            elif _is_op(node):
                used = {
                    user.args[1]
                    for user in node.users
                    if user in live and user.target is operator.getitem
                }
                unused = set(range(len(tensors_in(_fake(node))))) - used
                translator.translate(call_of(node), unused if node.users else ())
            elif node.target.__name__ in _REGIONS:
                self._walk_region(part, node)
            elif fakes := tensors_in(_fake(node)):
                what = f"torch.{node.target.__name__} is not supported"
                cure = (
                    USE_WHERE if "cond" in what else "Write it with tensor ops on the whole batch"
                )
                refused = self._writer.refused(Problem(self._writer.place, what, cure), [])
                for fake in fakes:
                    translator.bind(fake, Binding(Unknown(refused)))
            for name in () if self._writer.training else returning(node):
                with contextlib.suppress(Unsupported):
                    self.returned.setdefault(name, []).append(self._result(_fake(node)))
        return list(call_of(part.graph.output_node()).args[0] or ())

    def _walk_region(self, part: GraphModule, node: Any) -> None:
        translator, position = self._translator, _REGIONS[node.target.__name__]
        region = getattr(part, node.args[position].target)
        inside = region.graph.find_nodes(op="placeholder")
        for own, given in zip(inside, node.args[position + 1 :], strict=True):
            if isinstance(_fake(given), torch.Tensor):
                translator.bind(_fake(own), translator.binding(_fake(given)))
        before = translator.keeps_gradients
        if node.target.__name__ == "wrap_with_set_grad_enabled":
            translator.keeps_gradients = node.args[0]
        results = self._walk(region)
        translator.keeps_gradients = before
        for fake, own in zip(tensors_in(_fake(node)), tensors_in(results), strict=True):
            translator.bind(fake, translator.binding(own))

    def _locate(self, node: Node) -> None:
        stack = [x for x in node.meta.get("nn_module_stack", {}).values() if "." in x[0]]
        path, kind = stack[-1] if stack else ("", "")
        layer, number = (
            path.removeprefix("module.") or None,
            node.meta.get("custom", {}).get("place"),
        )
        place = None if number is None else self._captured.places[number]
        if place is None and layer:
            place = Place(f"the submodule {layer} ({kind.rpartition('.')[2]})")
        self._writer.place, self._writer.layer = place or self._home, layer

    def _check_reads(self, fakes: list[Any]) -> None:
        for read in self._captured.reads:
            own, fakes = fakes[: read.tensors], fakes[read.tensors :]
            reals = [self._translator.real(fake) for fake in own]
            if any(x is None for x in reals) or not np.allclose(read.reader(*reals), read.answer):
                what = "this reads a tensor's values in Python, so what follows depends on them"
                cure = f"Remove a check or a print. For a branch: {USE_WHERE.lower()}"
                self.problems.append(Problem(read.place or self._home, what, cure))


def is_op(node: Node, name: str) -> bool:
    return _is_op(node) and name_of(node.target) == name
