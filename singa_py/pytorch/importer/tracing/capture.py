"""Captures one mode of a module with `torch.export`, with a symbolic batch size.

Export stops at the first place where Python reads a tensor's value. To go on, and find every
problem at once, the module first runs on real examples, and the trace is given the values that it
read then. The translator accepts such a read only if the tensor turns out to be a constant.
"""

import contextlib
import copy
import io
import itertools
import logging
import random
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._functorch import config as functorch_config
from torch.fx import config as fx_config
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from singa_py.pytorch.importer import problems
from singa_py.pytorch.importer.problems import ImportRefused, Place, Problem, Unsupported
from singa_py.pytorch.importer.tracing import stand_ins
from singa_py.pytorch.importer.tracing.calling import (
    borrowed,
    call_module,
    restoring_attributes,
    results_in,
)
from singa_py.tracebacks import users_traceback

TRACED_ROWS = 3  # PyTorch takes a size of 0 or 1 for a constant
USE_WHERE = "Compute both branches, and choose with torch.where or a mask"

_READERS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero"}
_READERS |= {"numpy", "__array__", "equal", "allclose"}
_LOSSES = ("_loss", "cross_entropy", "_with_logits", "kl_div")


class ValueRead(NamedTuple):
    """Python code has looked at the values of some tensors."""

    place: Place | None
    reader: Callable[..., Any]
    tensors: int
    answer: Any


class Captured(NamedTuple):
    exported: torch.export.ExportedProgram
    """Its inputs are the arguments in order. It returns the results, and then what was read."""
    results: list[str]
    reads: list[ValueRead]
    places: list[Place | None]
    """A node's `custom` metadata has an index into these."""
    batch_fixed_by: tuple[Place | None, str] | None
    """The function of PyTorch's, if any, that took the batch size for a constant."""


class _Reading(TorchFunctionMode):
    """Records what Python reads from tensors, by the line that reads it."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[Any, deque[Any]] = defaultdict(deque)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in _READERS:
            self.answers[problems.current_place(), func.__name__].append(result)
        return result


def _pair_selected_rows(args: Any) -> None:
    """A loss compares the lengths of `x[y > 0]` and `y[y > 0]`, which export takes for two unknown
    numbers. The translator makes sure that the masks are the same."""
    sizes = [x.size(0) for x in args if isinstance(x, torch.Tensor) and x.ndim]
    for a, b in itertools.pairwise(filter(has_free_unbacked_symbols, sizes)):
        torch._check(a == b)  # type: ignore[no-untyped-call]


class _Tracing(TorchFunctionMode):
    """Repeats the answers of `_Reading`, and marks each node with the user's line."""

    def __init__(self, answers: dict[Any, deque[Any]]) -> None:
        super().__init__()
        self._answers = answers
        self.reads: list[ValueRead] = []
        self.tensors: list[torch.Tensor] = []
        self.places: dict[Place | None, int] = {}
        self.batch: Any = None
        self.fixed_by: tuple[Place | None, str] | None = None

    @property
    def is_batch_fixed(self) -> bool:
        return bool(self.batch.node.expr.is_number)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            func = torch.Tensor.detach  # export cannot follow `.data`
        elif func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            func, args = torch.Tensor.copy_, (args[0].detach(), args[1])
        place = problems.current_place()
        if func.__name__ in _READERS:
            known = self._answers[place, func.__name__]
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            self.reads.append(ValueRead(place, func, len(tensors), known[0] if known else False))
            self.tensors += [x.clone() for x in tensors]
            return known.popleft() if known else False
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "generator"}
        if func.__name__.endswith(_LOSSES):
            _pair_selected_rows(args)
        was_free = not self.is_batch_fixed
        with fx_traceback.annotate({"place": self.places.setdefault(place, len(self.places))}):
            result = stand_ins.TRACEABLE.get(func.__name__, func)(*args, **kwargs)
        if was_free and self.is_batch_fixed:
            self.fixed_by = place, func.__name__
        return result


class _Traced(torch.nn.Module):
    """The module as a function from a list of tensors to a list of tensors."""

    def __init__(self, module: torch.nn.Module, run: Callable[[Any], list[torch.Tensor]]) -> None:
        super().__init__()
        self.module, self.run = module, run

    def forward(self, columns: list[torch.Tensor]) -> list[torch.Tensor]:
        for column in columns[1:]:
            torch._check(column.size(0) == columns[0].size(0))  # type: ignore[no-untyped-call]
        return self.run(columns)


@contextlib.contextmanager
def _assignments_as_copies(module: torch.nn.Module) -> Iterator[None]:
    """Export drops `self.buffer = value` in a submodule, but follows a change in place."""
    parts = list(module.modules())
    before = [(part, name, x) for part in parts for name, x in part._buffers.items()]
    with restoring_attributes(parts):
        yield
        for part, name, old in before:
            new = part._buffers.get(name)
            if new is not old and new is not None and old is not None and new.shape == old.shape:
                old.copy_(new.detach())


@contextlib.contextmanager
def _quiet_export() -> Iterator[None]:
    """A failure gets our own message. Export would also log it, and print the graph so far."""
    level, without_traces = logging.root.manager.disable, fx_config.do_not_emit_stack_traces
    fx_config.do_not_emit_stack_traces = True  # they are slow, and show only `forward`
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stderr(io.StringIO()),
            torch.backends.opt_einsum.flags(enabled=False),  # it is not on every machine
        ):
            yield
    finally:
        logging.disable(level)
        fx_config.do_not_emit_stack_traces = without_traces


def _python_generators() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def _read_eagerly(
    module: torch.nn.Module, given: Mapping[str, torch.Tensor], own_loss: bool
) -> tuple[dict[Any, deque[Any]], list[Problem]]:
    home, generators = problems.place_of_module(module), _python_generators()
    try:
        with _Reading() as reading:
            returned = call_module(module, {name: x.clone() for name, x in given.items()})
        results_in(returned, own_loss)
    except Unsupported as error:
        place = problems.place_of_error(error) or home
        raise ImportRefused([Problem(place, error.what, error.cure)]) from None
    except Exception as error:
        shapes = [f"{k}: {str(x.dtype)[6:]} {tuple(x.shape)}" for k, x in given.items()]
        what = (
            f"in PyTorch, the module fails on {', '.join(shapes)} with {problems.first_line(error)}"
        )
        cure = "Make it fit the data, for a batch of any size"
        raise ImportRefused(
            [Problem(problems.place_of_error(error) or home, what, cure)], users_traceback(error)
        ) from error
    if generators == _python_generators():
        return reading.answers, []
    what = "forward draws from Python's or NumPy's random numbers, which a trace would fix"
    return reading.answers, [Problem(home, what, "Draw with torch.rand, and use torch.where")]


def capture(
    module: torch.nn.Module, given: Mapping[str, torch.Tensor], training: bool, own_loss: bool
) -> tuple[Captured, list[Problem]]:
    """`given` has `TRACED_ROWS` examples for each argument."""
    with borrowed(module, training):
        answers, found = _read_eagerly(module, given, own_loss)

    def trace(shadows: Mapping[str, Any], files: Collection[str] = ()) -> tuple[Captured, bool]:
        tracing = _Tracing(defaultdict(deque, {key: copy.copy(x) for key, x in answers.items()}))
        with (
            borrowed(module, training),
            stand_ins.shadowed(module, shadows, files),
            _quiet_export(),
        ):
            return _exported(module, given, own_loss, tracing), tracing.is_batch_fixed

    try:
        captured, is_batch_fixed = trace(stand_ins.LEN)
    except Exception as error:
        found.append(_export_problem(module, error))
        try:  # with real values beside the fake ones, export gets past a shape that needs them
            with functorch_config.patch(fake_tensor_propagate_real_tensors=True):
                return trace(stand_ins.LEN)[0], found
        except Exception:
            raise ImportRefused(found) from error
    if is_batch_fixed:
        with contextlib.suppress(Exception):
            files = {place.file for place in captured.places if place}
            again, is_batch_fixed = trace(stand_ins.BUILTINS, files)
            captured = captured if is_batch_fixed else again
    return captured, found


def _exported(
    module: torch.nn.Module, given: Mapping[str, torch.Tensor], own_loss: bool, tracing: _Tracing
) -> Captured:
    names: list[str] = []

    def run(columns: list[torch.Tensor]) -> list[torch.Tensor]:
        tracing.batch = columns[0].size(0)
        with _assignments_as_copies(module), fx_traceback.preserve_node_meta(), tracing:
            returned = call_module(module, dict(zip(given, columns, strict=True)))
        results = results_in(returned, own_loss)
        names[:] = results
        return [*results.values(), *tracing.tensors]

    columns = [x.clone() for x in given.values()]
    sizes = [{0: torch.export.Dim.AUTO} for _ in columns]
    exported = torch.export.export(_Traced(module, run), (columns,), dynamic_shapes=(sizes,))
    return Captured(exported, names, tracing.reads, list(tracing.places), tracing.fixed_by)


def _export_problem(module: torch.nn.Module, error: Exception) -> Problem:
    place = problems.place_of_error(error) or problems.place_of_module(module)
    if "DataDependent" in type(error).__name__ or "DynamicOutputShape" in type(error).__name__:
        return Problem(place, "a shape or a branch depends on a tensor's values", USE_WHERE)
    what = f"torch.export cannot trace the module: {problems.first_line(error)}"
    return Problem(place, what, "Write this part with tensor ops alone")
