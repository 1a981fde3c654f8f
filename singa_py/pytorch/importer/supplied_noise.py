"""For the self-check, PyTorch's random ops are given the numbers that the program draws."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from singa_py.graph import Dim
from singa_py.graph.computation import separate_graph
from singa_py.pytorch.importer.decomposing import as_copy, entry_for, name_of
from singa_py.pytorch.importer.rules.table import FORMULAS
from singa_py.pytorch.importer.values.layout import has_batch, per_example
from singa_py.pytorch.importer.values.writer import Draw, SampleInputs
from singa_py.pytorch.instructions import Interpreter


def drawn(draws: Sequence[Draw], inputs: SampleInputs) -> list[np.ndarray]:
    """The numbers of each draw, in the order of PyTorch's elements."""
    arrays = []
    for number, (kind, shape, lead, p) in enumerate(draws):
        axis = next((i for i, size in enumerate(shape) if has_batch(size)), None)
        rows, sizes = 1 if axis is None else inputs.rows, [*map(per_example, shape)]
        with separate_graph() as cg:
            interpreter = Interpreter(inputs.scope(training=True), constants=())
            if kind == "attention":
                # With equal scores and the identity for values, the result shows what was kept.
                heads, (queries, keys) = math.prod(sizes[:-2]), sizes[-2:]
                parts = [cg.add_input(Dim((n, heads), rows), [], []) for n in (queries, keys)]
                parts.append(cg.add_input((keys, heads * keys), np.tile(np.eye(keys), heads)))
                settings = {"heads": heads, "causal": False, "p": p, "draw": number}
                kept: Any = interpreter.run("attention", [None, None, *parts], settings)
                by_head = cg.get_value(kept).reshape(rows, queries, heads, keys).swapaxes(1, 2)
                values = (by_head == 0).astype(np.float32)
            else:
                like = cg.add_input(Dim((math.prod(sizes),), rows), [], [])
                noise: Any = interpreter.run(
                    "noise", [like], {"normal": kind == "normal", "draw": number}
                )
                values = cg.get_value(noise)
        before = math.prod(sizes[:axis]) * lead if axis is not None else 1
        arrays.append(values.reshape(rows, before, -1).swapaxes(0, 1).ravel())
    return arrays


class SuppliedNoise(TorchDispatchMode):
    """Gives the random ops `arrays` in turn. With None, each gives its mean, as in evaluation."""

    def __init__(self, arrays: Sequence[np.ndarray] | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._pending = None if arrays is None else list(reversed(arrays))

    def _next(self, shape: Sequence[int], mean: float) -> torch.Tensor:
        if self._pending is None:
            return torch.full(shape, mean)
        if self._pending and self._pending[-1].size == math.prod(shape):
            return torch.tensor(self._pending.pop()).reshape(shape)
        # The program has no such draw, so the results will differ if it counts.
        return torch.rand(shape, generator=torch.Generator().manual_seed(0))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in ("rand", "randn", "rand_like", "randn_like"):
            return self._next(getattr(args[0], "shape", args[0]), 0.0 if "randn" in name else 0.5)
        if name == "bernoulli":
            x, p = args[0], args[1] if len(args) > 1 else args[0]
            kept = torch.zeros(x.shape) + p if self._pending is None else self._next(x.shape, 0) < p
            return kept.to(x.dtype)
        if torch.Tag.nondeterministic_seeded in func.tags:
            formula = entry_for(FORMULAS, func) or (func._schema.is_mutable and as_copy(func))
            if formula:
                with self:
                    return formula(*args, **kwargs)
        return func(*args, **kwargs)
