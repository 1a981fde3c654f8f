"""The module's parameters and buffers: which are trained, which move, and which are constants."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from singa_py.pytorch.importer.decomposing import name_of
from singa_py.pytorch.importer.exported import call_of, is_op, op_nodes, tensor_nodes
from singa_py.pytorch.importer.problems import Problem
from singa_py.pytorch.importer.tracing.calling import as_array, borrowed, named_tensors
from singa_py.pytorch.importer.tracing.capture import Captured
from singa_py.pytorch.importer.translator import storage_of, tensors_in, written_by
from singa_py.pytorch.importer.values.aliases import Binding, Unknown
from singa_py.pytorch.importer.values.batch_sums import taken
from singa_py.pytorch.importer.values.tensors import LazyTensor, constant
from singa_py.pytorch.importer.values.writer import Emitted, Writer, ancestors
from singa_py.pytorch.program import TensorKind, TensorSpec


class ModuleState:
    def __init__(self, module: torch.nn.Module, captures: Sequence[Captured]) -> None:
        """The first of `captures` is that of training."""
        self._tensors = named_tensors(module)
        self._by_id = {id(x): name for name, x in self._tensors.items()}
        every = [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
        self._main = {name: self._by_id[id(x)] for name, x in every}
        keys: dict[int, list[str]] = {id(x): [] for x in self._tensors.values()}
        for key, x in module.state_dict(keep_vars=True).items():
            keys.get(id(x), []).append(key)
        with borrowed(module, training=True):  # a module's own `train` may freeze some
            trained = {name for name, x in module.named_parameters() if x.requires_grad}
        moved, statistics = self._changed_buffers(captures)
        self.specs: dict[str, TensorSpec] = {}
        for name, x in self._tensors.items():
            kind: TensorKind = "running" if name in moved else "constant"
            is_weight = isinstance(x, torch.nn.Parameter) and x.is_floating_point()
            if is_weight or (name in statistics and name not in moved):
                kind = "dense" if name in trained else "frozen"
            per_step = self._steps_counted(name, captures) if kind == "running" else 0
            kind = "counter" if per_step else kind if x.numel() else "constant"
            dtype, momentum = str(x.dtype).removeprefix("torch."), float(kind == "running")
            self.specs[name] = TensorSpec(
                (*x.shape,), dtype, kind, (*keys[id(x)],), momentum, per_step
            )

    def _changed_buffers(self, captures: Sequence[Captured]) -> tuple[set[str], set[str]]:
        """The tensors that training changes, and those that are any norm's running statistics."""
        moved, statistics = set(), set()
        for captured in captures:
            nodes = tensor_nodes(captured).items()
            names = {storage_of(node.meta["val"]): self._main[name] for name, node in nodes}
            for node in op_nodes(captured):
                call, running = call_of(node), []
                if name_of(call.op) in ("batch_norm", "instance_norm"):
                    running = tensors_in(call.args[3:5])
                written = running if running and call.args[5] else written_by(call)
                statistics |= {names.get(storage_of(x), "") for x in running}
                if captured is captures[0] and torch.Tag.inplace_view not in call.op.tags:
                    moved |= {names.get(storage_of(x), "") for x in written}
        return moved, statistics

    def _steps_counted(self, name: str, captures: Sequence[Captured]) -> int:
        """What a step adds to a buffer that nothing reads, or 0 if it is no such counter."""
        if self._tensors[name].is_floating_point():
            return 0
        training, *others = (
            [
                user
                for own, x in tensor_nodes(each).items()
                if self._main[own] == name
                for user in x.users
            ]
            for each in captures
        )
        count = 0
        while training:
            node = training.pop()
            if not is_op(node, "add_") or type(node.args[1]) is not int or node.kwargs:
                return 0
            count += node.args[1]
            training += node.users
        return 0 if any(others) else count

    def binding(
        self, writer: Writer, known: dict[str, Binding], tensor: str | torch.Tensor
    ) -> Binding | None:
        """The value of a tensor of the module's. `known` has those of this graph so far."""
        name = self._main[tensor] if isinstance(tensor, str) else self._by_id.get(id(tensor))
        if name is not None and name not in known:
            spec, x = self.specs[name], self._tensors[name]
            if spec.is_declared:
                known[name] = Binding(LazyTensor.over(writer.tensor(name, spec), spec.shape))
            elif x.numel() and not x.is_complex():
                known[name] = Binding(constant(writer, as_array(x)))
            else:
                what = f"the tensor {name} is empty or complex, which is not supported"
                problem = Problem(writer.place, what, "Write the module without it")
                known[name] = Binding(Unknown(writer.refused(problem, [])))
        return None if name is None else known[name]

    def add_moves(self, writer: Writer, bindings: dict[str, Binding]) -> None:
        """Emit the new value of each buffer that training has changed in place."""
        for name, binding in bindings.items():
            value, spec = binding.read(), self.specs[name]
            if not spec.is_declared or value.source.unshaped.settings == {"name": name}:
                continue
            if isinstance(value, Unknown):
                writer.effects.append(value.source)
            elif spec.kind == "running":
                writer.effects.append(taken(value).dense().then("move", name=name))
            else:
                what = f"forward changes the parameter {name} in place"
                cure = "Use a parametrization, or a changed copy of it"
                problem = Problem(value.source.place, what, cure)
                writer.effects.append(writer.refused(problem, [value.source]))
        self._share_moves([x for x in writer.effects if x.op == "batch_norm"])

    def _share_moves(self, norms: list[Emitted]) -> None:
        """A batch norm that is called n times moves n times in PyTorch, and once in a step.

        That one move goes as far as the n together, and weights their statistics as they do.
        """
        for moved in dict.fromkeys(tuple(x.settings["moved"]) for x in norms):
            uses = [x for x in norms if tuple(x.settings["moved"]) == moved]
            whole, shares = 0.0, list[float]()
            for use in uses:
                shares = [*(share * (1 - use.pattern) for share in shares), use.pattern]
                whole += (1 - whole) * use.pattern
            distinct = dict.fromkeys(uses, 0.0)  # two calls on one input are one instruction
            for use, share in zip(uses, shares, strict=True):
                distinct[use] += share
            for use, share in distinct.items() if len(distinct) > 1 and whole else ():
                use.settings["share"] = share * len(distinct) / whole
            for name in moved:
                self.specs[name] = replace(self.specs[name], momentum=whole)

    def final_specs(self, objective: Emitted, live: Sequence[Emitted]) -> dict[str, TensorSpec]:
        """In the order of first use. A parameter that no gradient reaches is frozen."""
        readers = ("tensor", "embedding")
        reached = {x.settings["name"] for x in ancestors([objective], True) if x.op in readers}
        uses = [x for x in live if x.op in readers]
        specs = {
            name: self.specs[name] for name in (*(x.settings["name"] for x in uses), *self.specs)
        }
        dense = {x.settings["name"] for x in uses if x.pattern != "sparse"}
        for name, spec in specs.items():
            if spec.kind == "dense" and name not in reached & dense:
                specs[name] = replace(spec, kind="sparse" if name in reached else "frozen")
        return specs
