"""Collects a routine's instructions. It runs each on a scratch graph to learn its shape."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from singa_py.graph import Expression, Ids, leaves
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.op import Dim, Shape
from singa_py.nn.declarations import Declarations
from singa_py.nn.initial import Loaded
from singa_py.nn.scope import ModelCall, Scope
from singa_py.pytorch.importer.problems import MixesExamples, Place, Problem, Unsupported
from singa_py.pytorch.instructions import PURE_OPS, Interpreter
from singa_py.pytorch.program import TensorSpec
from singa_py.random import Stream
from singa_py.tensor import Table

LARGEST_WHOLE = 2**24
"""Whole numbers and booleans are float32 in a graph, which is exact up to here."""
Extremes = Mapping[str, tuple[int, ...]]


class SampleInputs:
    """Arrays as the batch of a model."""

    def __init__(self, columns: Mapping[str, np.ndarray], extremes: Extremes) -> None:
        self.columns, self.extremes = columns, extremes
        self.rows = len(next(iter(columns.values())))

    def floats(self, column: Any) -> np.ndarray:
        array = np.ascontiguousarray(self.columns[column], np.float32)
        return array if array.ndim > 1 else array[:, None]

    def ids(self, column: str) -> Ids:
        return Ids(np.ascontiguousarray(self.columns[column]), self.extremes[column])

    def lengths(self, column: Any) -> None:
        return None

    def sparse(self, column: str) -> None:
        return None

    def table(self) -> Table:
        return Table()

    def scope(self, training: bool) -> Scope:
        counter = np.zeros(2, np.int64) if training else None
        return Scope(ModelCall(self, Declarations(), {}, {}, counter, True, True), Stream(0))


@dataclass(eq=False)
class Emitted:
    """An instruction, and what is known of its result."""

    writer: "Writer"
    op: str
    inputs: tuple["Emitted | float | None", ...]
    settings: dict[str, Any]
    shape: Shape
    """Of one example."""
    is_batched: bool = False
    """Whether the examples have values of their own, and do not share one."""
    needs_gradient: bool = False
    bound: float = 0.0
    """The largest size of the whole numbers that it can hold, or be made from."""
    array: np.ndarray | None = None
    """A constant's values, in PyTorch's type."""
    problem: Problem | None = None
    """Refuses the module, if a result turns out to need this instruction."""
    scratch: Any = None
    """Its node in the scratch graph."""
    pattern: Any = None
    """What it is a part of, for a later op that may replace the whole by something better."""
    position: int = field(init=False)
    place: Place = field(init=False)
    layer: str | None = field(init=False)

    def __post_init__(self) -> None:
        self.position = self.writer.count = self.writer.count + 1
        self.place, self.layer = self.writer.place, self.writer.layer

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> list["Emitted"]:
        return [x for x in self.inputs if isinstance(x, Emitted)]

    @property
    def unshaped(self) -> "Emitted":
        """The same elements in the same order, before any reshape."""
        return self.operands[0] if self.op == "reshape" else self

    def reshaped(self, shape: Iterable[int]) -> "Emitted":
        shape = tuple(shape) or (1,)
        for known in (self, self.unshaped):
            if known.shape == shape:
                return known
        return self.writer.emit("reshape", self.unshaped, shape=shape)

    def parts(self, axis: int, start: int, stop: int) -> list["Emitted"]:
        """A range along an axis, as pieces to be joined. Those of a concat are its own inputs."""
        if self.op != "concat" or self.settings["axis"] != axis:
            return [self.sliced(axis, start, stop)] if start < stop else []
        pieces, first = [], 0
        for x in self.operands:
            last = first + x.shape[axis]
            if max(start, first) < min(stop, last):
                pieces.append(x.sliced(axis, max(start, first) - first, min(stop, last) - first))
            first = last
        return pieces

    def sliced(self, axis: int, start: int, stop: int) -> "Emitted":
        length = self.shape[axis]
        if stop - start == length:
            return self
        if self.op == "concat" and self.settings["axis"] == axis:
            first = 0
            for x in self.operands:
                if first <= start and stop <= first + x.shape[axis]:
                    return x.sliced(axis, start - first, stop - first)
                first += x.shape[axis]
        return self.then("slice", axis=axis, start=start, stop=stop, step=1)

    def then(self, op: str, *others: "Emitted | float | None", **settings: Any) -> "Emitted":
        return self.writer.emit(op, self, *others, **settings)


class Draw(NamedTuple):
    """A random op of the module, as the self-check needs it to give PyTorch the same numbers."""

    kind: str
    """One of "uniform", "normal" and "attention"."""
    shape: Shape
    lead: int
    p: float = 0.0


def ancestors(roots: Iterable[Emitted], only_gradients: bool = False) -> list[Emitted]:
    """The roots and all that they need, in the order in which they were emitted."""
    found: set[Emitted] = set()
    pending = list(roots)
    while pending:
        if (x := pending.pop()) not in found and (x.needs_gradient or not only_gradients):
            found.add(x)
            pending += x.operands
    return sorted(found, key=lambda x: x.position)


class Writer:
    """Use it inside `separate_graph()`. Equal instructions are emitted once."""

    def __init__(self, inputs: SampleInputs, training: bool, place: Place) -> None:
        self.inputs, self.training, self.place = inputs, training, place
        self.layer: str | None = None
        self.count = 0
        self.draws: list[Draw] = []
        self.effects: list[Emitted] = []
        """The instructions that change running tensors or check ids, which no result reads."""
        self._interpreter = Interpreter(inputs.scope(training), constants=())
        self._known: dict[Any, Emitted] = {}

    def emit(self, op: str, *inputs: Emitted | float | None, **settings: Any) -> Emitted:
        inputs = tuple(x if x is None or isinstance(x, Emitted) else float(x) for x in inputs)
        key = op, *(x if isinstance(x, Emitted) else repr(x) for x in inputs), repr(settings)
        if key not in self._known:
            try:
                self._known[key] = self._new(op, inputs, settings)
            except IndexError as error:
                raise Unsupported(str(error), "Correct the data, or the layer's size") from error
            except ValueError as error:
                raise Unsupported(str(error)) from error
        return self._known[key]

    def _new(self, op: str, inputs: tuple[Emitted | float | None, ...], settings: Any) -> Emitted:
        operands = [x for x in inputs if isinstance(x, Emitted)]
        if any(x.op == "example_numbers" for x in operands):
            raise MixesExamples("uses an example's place in the batch")
        if op in PURE_OPS and all(x.array is not None for x in operands):
            return self.constant(_folded(op, inputs, settings))
        arguments = [self._scratch(x) if isinstance(x, Emitted) else x for x in inputs]
        value = self._interpreter.run(op, arguments, settings)
        needs_gradient = isinstance(value, Expression) and value._group.needs_gradient
        shape, batch = value.dim
        bound = _bound(op, inputs, settings)
        return Emitted(
            self, op, inputs, settings, shape, batch > 1, needs_gradient, bound, scratch=value
        )

    def _scratch(self, x: Emitted) -> Any:
        if x.scratch is None:
            rows = self.inputs.rows if x.is_batched else 1
            x.scratch = apply(leaves.Input(np.broadcast_to(np.float32(0), (rows, *x.shape))))
        return x.scratch

    def constant(self, array: Any) -> Emitted:
        array = np.array(array, order="C", ndmin=1, copy=None)
        key = array.dtype, array.shape, hashlib.sha256(array.data).digest()
        if key not in self._known:
            bound = float(np.abs(np.nan_to_num(array.astype(np.float32))).max(initial=0))
            self._known[key] = Emitted(self, "constant", (), {}, array.shape, False, False, bound)
            self._known[key].array = array
        return self._known[key]

    def column(self, name: str) -> Emitted:
        x = self.emit("input", column=name)
        x.bound = max(map(abs, self.inputs.extremes.get(name, (1,))))
        return x

    def tensor(self, name: str, spec: TensorSpec) -> Emitted:
        self._interpreter.declare(name, spec, Loaded())
        return self.emit("tensor", name=name)

    def ids(self, x: Emitted, count: int, user: str, ignores: bool = False) -> Emitted:
        """The elements of `x` as ids, in the same order but perhaps under another shape."""
        x = x.unshaped
        if x.op == "input" and x.settings["column"] in self.inputs.extremes:
            return self.emit("column_ids", **x.settings)
        if x.array is not None:
            if (key := ("constant_ids", x)) not in self._known:
                scratch = Ids.of(x.array[None].astype(np.int64))
                self._known[key] = Emitted(self, key[0], (x,), {}, x.shape, scratch=scratch)
            return self._known[key]
        return self.emit("computed_ids", x, count=count, user=user, ignores=ignores)

    def ones(self) -> Emitted:
        """A 1 for each example."""
        first = self.column(next(iter(self.inputs.columns)))
        return first.reshaped([first.size]).sliced(0, 0, 1).then("where", 1, 1)

    def for_each_example(self, x: Emitted) -> Emitted:
        return x if x.is_batched else x.then("mul", self.ones())

    def draw(self, draw: Draw) -> int:
        self.draws.append(draw)
        return len(self.draws) - 1

    def problem(self, error: Unsupported) -> Problem:
        return Problem(self.place, error.what, error.cure)

    def refused(
        self, problem: Problem | None, inputs: Sequence[Emitted], dim: Dim | None = None
    ) -> Emitted:
        """Stands for a result that cannot be computed, so that later problems are found too."""
        shape, batch = dim or Dim((1,))
        return Emitted(self, "refused", (*inputs,), {}, shape, batch > 1, problem=problem)


def _folded(op: str, inputs: Sequence[Any], settings: Mapping[str, Any]) -> np.ndarray:
    """An op of constants. Moving elements keeps their type, and arithmetic is that of a pass."""
    first = getattr(inputs[0], "array", np.empty(0))
    if op == "reshape":
        return first.reshape(settings["shape"])
    if op == "transpose":
        return first.transpose(settings["axes"])
    if op == "slice":
        span = slice(settings["start"], settings["stop"], settings["step"])
        return first[*[slice(None)] * settings["axis"], span]
    with separate_graph() as cg:
        arguments = [
            cg.add_input(x.shape, np.asarray(x.array)) if isinstance(x, Emitted) else x
            for x in inputs
        ]
        return cg.get_value(PURE_OPS[op](*arguments, **settings))


def _bound(op: str, inputs: Sequence[Any], settings: Mapping[str, Any]) -> float:
    bounds = [x.bound if isinstance(x, Emitted) else abs(x) for x in inputs if x is not None]
    bounds = [min(bound, 2.0**64) for bound in bounds if bound == bound]
    if op in ("less", "less_equal", "equal", "not_equal"):
        return 1.0
    if op in ("add", "sub"):
        return float(sum(bounds))
    if op == "mul":
        return float(math.prod(bounds))
    if op == "power":
        return float(bounds[0] ** min(8, bounds[1]))
    if op in ("matmul", "linear"):
        return float(bounds[0] * bounds[1] * inputs[0].shape[-1])
    if op in ("sum", "cumsum"):
        return float(bounds[0] * math.prod(np.take(inputs[0].shape, settings["axis"]).flat))
    if op == "add_at":
        return float(bounds[0] * inputs[0].shape[1])
    if op in ("take", "div"):
        return float(bounds[0]) if bounds else 0.0
    return float(max(bounds[op == "where" :], default=0.0))
