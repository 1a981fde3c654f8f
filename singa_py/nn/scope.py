"""What a model is given besides its batch: parameters, inputs and random streams, all by name."""

import copy
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from singa_py.graph import (
    Expression,
    Parameter,
    current_graph,
    leaves,
    mul,
    reshape,
    stop_gradient,
    where,
)
from singa_py.graph.computation import apply
from singa_py.graph.ids import Ids
from singa_py.graph.lengths import Lengths
from singa_py.graph.op import Dim
from singa_py.graph.ops.nn.noise import ExampleDraws, dropout, noise_like
from singa_py.graph.parameter import FrozenUse
from singa_py.kernels.matmul.sparse_product import SparseBatch
from singa_py.kernels.nn.attention import Dropout
from singa_py.nn.declarations import Declaration, Declarations, Kind
from singa_py.nn.initial import Constant, Initial
from singa_py.nn.tensor_settings import TensorSettings
from singa_py.random import Stream
from singa_py.tensor import SelectTensor, Table

_Made = TypeVar("_Made")
_PLAIN = TensorSettings()
_MEANS = {"normal": 0.0, "uniform": 0.5}


class Inputs(Protocol):
    """The current batch of examples. Its buffers may be refilled with another batch."""

    rows: int

    def floats(self, column: str | SelectTensor) -> np.ndarray: ...
    def ids(self, column: str) -> Ids: ...
    def lengths(self, column: str | SelectTensor) -> Lengths | None: ...
    def sparse(self, column: str) -> SparseBatch | None: ...
    def table(self) -> Table: ...


class Move(NamedTuple):
    """One grain's statistic for a running tensor, and how many values it covers."""

    name: str
    value: Expression
    weight: int


class LayerTrace(NamedTuple):
    """A layer's part of the graph, as the model's first call recorded it."""

    name: str
    kind: str
    nodes: range
    dim: Dim
    tensors: list[str]
    """The tensors that this layer declared."""


@dataclass
class ModelCall:
    """What all the scopes of one call of a model share."""

    inputs: Inputs
    declarations: Declarations
    parameters: dict[str, Parameter]
    facts: Mapping[str, Any]
    counter: np.ndarray | None
    """In training, the step and the first example's place in the global batch."""
    is_static: bool
    may_declare: bool
    nodes: dict[Parameter, Expression] = field(default_factory=dict)
    frozen_uses: dict[str, FrozenUse] = field(default_factory=dict)
    only_frozen: set[str] = field(default_factory=set)
    """While declaring: the tensors that have had no use but frozen ones."""
    frozen_first: set[str] = field(default_factory=set)
    """While declaring: the tensors that have had an unfrozen use after a frozen first one."""
    first_use_freezes: bool = False
    random_uses: Counter[str] = field(default_factory=Counter)
    """How often each scope has drawn for each purpose, so that each use gets its own stream."""
    draws: dict[tuple[str, int], ExampleDraws] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    visits: list[LayerTrace] = field(default_factory=list)
    settings: dict[str, TensorSettings] = field(default_factory=dict)
    """The layers' settings for single tensors, by each tensor's default name."""
    asked: list[str] = field(default_factory=list)
    """The default name of each tensor that was requested, in order."""
    made_once: dict[Hashable, Any] = field(default_factory=dict)
    grain: int | None = None
    """Set if the inputs may hold several grains."""
    steps_taken: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    """In evaluation, the steps that the model was trained for."""
    recorded: dict[str, list[Expression]] | None = None
    """The values of each named layer, if someone wants to look at one."""

    def freeze(self) -> None:
        """End the declaring. A tensor is frozen only if all its uses are."""
        for name in self.only_frozen:
            self.declarations[name] = self.declarations[name]._replace(kind="frozen")
            self.parameters[name]._sparse, self.parameters[name]._const = False, True

    def record(self, name: str, x: Expression) -> Expression:
        if self.recorded is not None:
            self.recorded.setdefault(name, []).append(x)
        return x

    def kept_as(self, name: str) -> str:
        name = self.settings.get(name, _PLAIN).name or name
        return self.declarations.ties.get(name, name)

    def data_node(self, array: np.ndarray) -> Expression:
        """A node that a plan refills. A dynamic graph gets a constant, which allows batching."""
        return apply(leaves.Input(array) if self.is_static else leaves.Constant(array))


def numbered(values: Mapping[str, Sequence[_Made]]) -> Iterator[tuple[str, _Made]]:
    """Each layer's value by its name. Several values of one layer are NAME#1, NAME#2 and so on."""
    for name, own in values.items():
        for number, value in enumerate(own, 1):
            yield f"{name}#{number}" if len(own) > 1 else name, value


class Scope:
    """A named part of a model. The trainer makes the outermost one for each call."""

    def __init__(self, call: ModelCall, stream: Stream) -> None:
        self._call, self._stream = call, stream
        self._prefix, self._tie = "", ""
        self._frozen, self._lr_scale, self._decay_scale = False, 1.0, 1.0

    @property
    def training(self) -> bool:
        """False in evaluation."""
        return self._call.counter is not None

    @property
    def step(self) -> Expression:
        """The number of the step, from 0, as a node of one element that all examples share.

        In evaluation, prediction and an export, it is the number of steps that the model has taken.
        """
        call = self._call
        counter = call.steps_taken if call.counter is None else call.counter
        return self._once("step", lambda: apply(leaves.StepNumber(counter)))

    @property
    def facts(self) -> Mapping[str, Any]:
        """Metadata of the data set, such as its vocabulary."""
        return self._call.facts

    @property
    def stream(self) -> Stream:
        """This scope's stream for this step and grain. In evaluation it is always the same."""
        if self._call.is_static:
            raise RuntimeError("a static model is called once, so it cannot draw from scope.stream")
        step, first = (-1, 0) if self._call.counter is None else self._call.counter.tolist()
        return self._stream.split(f"step {step}, example {first}")

    def child(
        self,
        name: str,
        *,
        frozen: bool = False,
        lr_scale: float = 1.0,
        decay_scale: float = 1.0,
        tie: str | None = None,
    ) -> "Scope":
        """A scope whose tensors' names begin with `name` and a dot.

        The scales multiply the updater's rate and weight decay. With `tie`, it shares the tensors
        of that earlier child of this scope wherever their names agree.
        """
        if not (0 <= lr_scale < math.inf and 0 <= decay_scale < math.inf):
            raise ValueError(f"the scales of {name!r} must be finite and at least 0")
        child = copy.copy(self)
        child._prefix, child._stream = f"{self._prefix}{name}.", self._stream.split(name)
        child._tie = f"{self._prefix}{tie}." if tie else self._tie and f"{self._tie}{name}."
        child._frozen = self._frozen or frozen
        child._lr_scale = self._lr_scale * lr_scale
        child._decay_scale = self._decay_scale * decay_scale
        return child

    def record(self, name: str, x: Expression) -> Expression:
        """Give a value a name in this scope, by which `predict --layer` finds it. Returns `x`."""
        if not isinstance(x, Expression):
            raise TypeError(f"record takes a name and an Expression, not {type(x).__name__}")
        return self._call.record(self._prefix + name, x)

    def input(self, column: str | SelectTensor) -> Expression:
        """A column of the batch as a node, or a `SelectTensor` applied to each grain's columns."""
        array, lengths = self._call.inputs.floats(column), self._call.inputs.lengths(column)
        return apply(leaves.RaggedInput(array, lengths)) if lengths else self._call.data_node(array)

    def ids(self, column: str) -> Ids:
        """A column of whole numbers, as labels for `cross_entropy` or ids for `embedding`."""
        ids = self._call.inputs.ids(column)
        return Ids(ids.array, ids.extremes, self._call.is_static, ids.lengths)

    def parameter(self, name: str, shape: Sequence[int], initial: Initial) -> Expression:
        """The node of the parameter with this name. Asking twice gives the same one."""
        node = self._node(self._declare(name, shape, initial, "dense"))
        return node if node.dim.shape == tuple(shape) else reshape(node, shape)

    def table(
        self, name: str, shape: Sequence[int], initial: Initial, sparse: bool = False
    ) -> Parameter:
        """A parameter for look-ups. If it is `sparse`, a step handles only the touched rows."""
        kind: Kind = "sparse" if sparse else "dense"
        full = self._declare(name, shape, initial, kind)
        if (known := self._call.declarations[full].shape) != tuple(shape):
            raise ValueError(f"the table {full!r} has shape {known}, not {tuple(shape)}")
        return self._used(full)

    def dropout(self, x: Expression, p: float, example: int | None = None) -> Expression:
        """In training, zero each element with probability `p` and scale the others to match.

        `x` holds the whole batch, or with `example` belongs to that one example of it.
        """
        call = self._call
        if not 0 <= p <= 1:
            raise ValueError(f"dropout needs a probability from 0 to 1, not {p}")
        if call.counter is None or p == 0:
            return x
        if example is None:
            if x.dim.batch != call.inputs.rows:
                raise ValueError(f"dropout of {x.dim}, not the whole batch: say which `example`")
            use = call.random_uses[self._prefix]
            call.random_uses[self._prefix] += 1
            return dropout(x, p, self._stream.split(f"dropout{use or ''}"), call.counter)
        if call.is_static or not 0 <= example < call.inputs.rows:
            raise IndexError(f"dropout for example {example}: a dynamic model's batch must hold it")
        if (self._prefix, example) not in call.draws:
            counter = call.counter + np.array([0, example])
            call.draws[self._prefix, example] = ExampleDraws(self._stream.split("nodes"), counter)
        return mul(x, call.draws[self._prefix, example].mask(x.dim, p))

    def noise(
        self,
        like: Expression | Sequence[int],
        distribution: Literal["normal", "uniform"] = "normal",
    ) -> Expression:
        """Standard normal values, or uniform ones from [0, 1), for each example of the batch.

        They have the shape of an expression, or the given shape. Evaluation draws nothing, and
        gives the distribution's mean.
        """
        call, kind = self._call, f"{self._prefix}noise"
        if distribution not in _MEANS:
            raise ValueError(f"noise is 'normal' or 'uniform', not {distribution!r}")
        if not isinstance(like, Expression):
            like = current_graph().add_input(Dim(tuple(like), call.inputs.rows), [], [])
        if like.dim.batch != call.inputs.rows:
            raise ValueError(f"noise like {like.dim}: it needs the whole batch, or a shape")
        if call.counter is None:
            return where(stop_gradient(like), _MEANS[distribution], _MEANS[distribution])
        stream = self._stream.split(f"noise {call.random_uses[kind]}")
        call.random_uses[kind] += 1
        return noise_like(like, stream, call.counter, gaussian=distribution == "normal")

    def attention_dropout(self, p: float) -> Dropout | None:
        """The `dropout` for one call of `graph.attention`. It is None in evaluation."""
        call, kind = self._call, f"{self._prefix}attention"
        if not 0 <= p <= 1:
            raise ValueError(f"dropout needs a probability from 0 to 1, not {p}")
        if call.counter is None or p == 0:
            return None
        stream = self._stream.split(f"attention dropout {call.random_uses[kind]}")
        call.random_uses[kind] += 1
        return Dropout(p, stream.key, call.counter, call.inputs.rows if call.is_static else None)

    def _once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What depends on the data alone is made once a call, however many layers want it."""
        if key not in self._call.made_once:
            self._call.made_once[key] = make()
        made: _Made = self._call.made_once[key]
        return made

    def _column(self, name: str) -> Expression:
        """Like `input`, but asking twice gives the same node."""
        return self._once(("column", name), lambda: self.input(name))

    def _running(self, name: str, size: int, start: float, momentum: float) -> Expression:
        return self._node(self._declare(name, (size,), Constant(start), "running", momentum))

    def _grain_of(self, x: Expression) -> int | None:
        """The examples in a grain of `x`, if a pass may take several grains of it."""
        call, rows = self._call, self._call.inputs.rows
        return min(rows, call.grain or rows) if call.is_static and x.dim.batch == rows else None

    def _move(self, name: str, value: Expression, weight: int) -> None:
        self._call.moves.append(Move(self._call.kept_as(self._prefix + name), value, weight))

    def _used(self, name: str) -> Parameter:
        """The parameter as this scope uses it."""
        call, parameter = self._call, self._call.parameters[name]
        if not self._frozen or parameter._const:
            return parameter
        if name not in call.frozen_uses:
            call.frozen_uses[name] = FrozenUse(parameter)
        return call.frozen_uses[name]

    def _node(self, name: str) -> Expression:
        nodes, parameter = self._call.nodes, self._used(name)
        if parameter not in nodes:
            nodes[parameter] = current_graph().add_parameters(parameter)
        return nodes[parameter]

    def _declare(
        self, name: str, shape: Sequence[int], initial: Initial, kind: Kind, momentum: float = 0.0
    ) -> str:
        """Declare a tensor, or check it against its declaration. Returns its full name."""
        call, known = self._call, self._call.declarations
        full, sizes = self._prefix + name, tuple(map(operator.index, shape))
        own, partner = call.settings.get(full, _PLAIN), call.kept_as(self._tie + name)
        call.asked.append(full)
        if call.may_declare and self._tie and partner in known and not own.name:
            known.ties[full] = partner
        full, initial = call.kept_as(full), own.init.of(sizes) if own.init else initial
        lr_scale, decay_scale = self._lr_scale * own.lr_scale, self._decay_scale * own.decay_scale
        if full not in known:
            if not call.may_declare:
                raise ValueError(
                    f"the parameter {full!r} is new. Ask for every parameter on every call, "
                    "whether or not the examples use it"
                )
            if min(sizes, default=0) < 1 or not isinstance(initial, Initial):
                raise ValueError(f"{full!r} needs sizes from 1, and a Uniform, Normal or Constant")
            if self._frozen:
                call.only_frozen.add(full)
                kind = "frozen" if call.first_use_freezes else kind
            known[full] = Declaration(
                sizes, initial, kind, lr_scale, decay_scale, momentum, own.gradient_scale
            )
            # Zeros that take no memory: nothing is allocated until the whole model is known.
            call.parameters[full] = known[full].over(np.broadcast_to(np.float32(0), sizes))
        found = known[full]
        if not self._frozen and full in call.only_frozen:
            call.frozen_first.add(full)
        if not self._frozen and not call.first_use_freezes:
            call.only_frozen.discard(full)
            if found.kind == "frozen" and self.training:
                raise ValueError(
                    f"{full!r} was only frozen in the first call. Ask for it unfrozen on every "
                    "call, whether or not the examples use it so"
                )
        scales = [
            (lr_scale, found.lr_scale),
            (decay_scale, found.decay_scale),
            (own.gradient_scale, found.gradient_scale),
        ]
        rescales = any(asked not in (1, declared) for asked, declared in scales)
        if rescales or (not self._frozen and (kind, found.kind) == ("sparse", "dense")):
            raise ValueError(f"{full!r} is shared, so set sparse and scales where it is first used")
        if own.init and initial != found.initial:
            raise ValueError(f"{full!r} is shared, so set its init where it is first used")
        if found.kind != "frozen" and (kind == "running") != (found.kind == "running"):
            raise ValueError(f"{full!r} cannot be both a parameter and a running statistic")
        may_reshape = own.name and kind != "running" and math.prod(sizes) == found.size
        if found.shape != sizes and not may_reshape:
            raise ValueError(f"the parameter {full!r} has shape {known[full].shape}, not {sizes}")
        return full
