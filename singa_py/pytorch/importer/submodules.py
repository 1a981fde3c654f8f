"""Finds what each submodule returns in evaluation, for `predict --layer`."""

import contextlib
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from singa_py.nn.scope import numbered
from singa_py.pytorch.importer.problems import Unsupported
from singa_py.pytorch.importer.values.aliases import Held
from singa_py.pytorch.importer.values.tensors import LazyTensor
from singa_py.pytorch.importer.values.writer import Emitted, ancestors


def _calls(node: Node) -> dict[str, tuple[str, str]]:
    """The path and class of each submodule that was running, under a key for that one call."""
    return dict(node.meta.get("nn_module_stack", {}))


def returning(node: Node) -> Iterator[str]:
    """The submodules that made this tensor, and outside of which it is read."""
    if not isinstance(node.meta.get("val"), torch.Tensor):
        return
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    if isinstance(source.target, torch._ops.HigherOrderOperator):
        return  # the part of the graph that it runs has the same tensor
    # To read only a tensor's size is no sign that it was returned.
    readers = [x for x in node.users if not isinstance(x.meta.get("val"), int | torch.SymInt)]
    for call, (path, _) in _calls(node).items():
        if "." in path and any(x.op == "output" or call not in _calls(x) for x in readers):
            yield path.removeprefix("module.")


def values_of(
    returned: Mapping[str, Sequence[Held]], available: Collection[Emitted], refused: Collection[str]
) -> dict[str, Emitted]:
    """Those with a row for each example, that read no tensor or column beyond the `available`.

    A value that needs one of the ops `refused` is left out too.
    """
    values = {}
    for name, x in numbered(returned):
        if isinstance(x, LazyTensor) and x.batch_axis is not None and x.divisor is None:
            with contextlib.suppress(Unsupported):
                values[name] = x.for_each_example().dense()
    lacking: set[Emitted] = set()
    for y in ancestors(values.values()):
        is_new = y not in available and ("name" in y.settings or "column" in y.settings)
        if is_new or y.problem or y.op in refused or not lacking.isdisjoint(y.operands):
            lacking.add(y)
    return {name: y for name, y in values.items() if y not in lacking}
