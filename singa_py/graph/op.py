"""What the engine knows of an operation: its shape rule, its forward pass and its backward pass.

Ops compute nothing themselves. They append kernel calls to a program, which is run at once in
eager evaluation and many times in a plan. Their arrays have the shape (batch, *shape) and any
strides, so a layout such as channels-last passes from op to op without a copy.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np

from singa_py.graph.lengths import Lengths
from singa_py.kernels.pointwise.copies import row_major
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime.program import Program

Shape = tuple[int, ...]
Gradients = Sequence[np.ndarray | None]


class Dim(NamedTuple):
    """The shape of one example, and how many examples there are.

    In a ragged value's shape, the first size is its `Lengths`.
    """

    shape: Shape
    batch: int = 1

    @classmethod
    def ragged(cls, lengths: Lengths, rest: Shape) -> "Dim":
        return cls((cast(int, lengths), *rest), len(lengths.counts))

    @property
    def lengths(self) -> Lengths | None:
        """None unless the value is ragged."""
        first: object = self.shape[0] if self.shape else None
        return first if isinstance(first, Lengths) else None

    @property
    def of_tokens(self) -> "Dim":
        """The dimension of the value's array, in which a ragged value has an example a token."""
        lengths = self.lengths
        return self if lengths is None else Dim((1, *self.shape[1:]), lengths.capacity)

    @property
    def floats(self) -> int:
        """The number of elements in the value's array."""
        return self.of_tokens.batch * self.of_tokens.size

    @property
    def size(self) -> int:
        """The number of elements in one example."""
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.shape}" if self.batch == 1 else f"{self.shape} x batch {self.batch}"


class Result(NamedTuple):
    value: np.ndarray
    saved: tuple[np.ndarray, ...] = ()
    """Whatever else the backward pass needs."""


@dataclass
class Backward:
    """What an op is given to turn the gradient of its value into those of its inputs."""

    program: Program
    gradient: np.ndarray
    inputs: list[np.ndarray]
    value: np.ndarray
    saved: tuple[np.ndarray, ...]
    wanted: list[bool]
    grain: int
    """A sum over examples restarts after this many examples."""
    destinations: list[np.ndarray | None]
    earlier: np.ndarray | None = None
    """The first input's gradient from its other uses so far, for an op that `adds_earlier`."""

    def buffer(self, position: int) -> np.ndarray:
        """A contiguous buffer for an input's gradient.

        For an input that all examples share, the buffer has either a row for each grain, or one row
        for the sum of the grains by the tree.
        """
        destination = self.destinations[position]
        if destination is None:
            return self.program.buffer(*self.inputs[position].shape)
        return destination

    def buffers(self) -> list[np.ndarray | None]:
        """A `buffer` for each input whose gradient is wanted."""
        return [self.buffer(i) if wanted else None for i, wanted in enumerate(self.wanted)]

    def over_batch(self, position: int, each: np.ndarray) -> np.ndarray:
        """An input's gradient from each example's: summed over the batch if the input is shared."""
        if len(self.inputs[position]) == len(each):
            return each
        total = self.buffer(position)
        sum_grains(self.program, total, row_major(self.program, each), self.grain)
        return total


class Op(ABC):
    """Nodes are batched if their ops are equal, so equal ops must compute the same function."""

    name: str
    crosses_examples = False
    """Whether an example's value depends on the others in its batch."""
    draws_by_place = False
    """Whether an example's value depends on its place in the batch, as a random draw's does."""
    is_differentiable = True
    is_learned = False
    """Whether it is a leaf that takes a gradient."""
    is_data = False
    """Whether it holds a batch that a plan refills. A graph that has one is never batched."""
    reads_lengths = False
    """Whether it takes ragged operands itself. `ops/ragged.py` has the rules for other ops."""
    takes_halves: tuple[int, ...] = ()
    """The inputs that it widens itself, if they are frozen weights of 16 bits."""
    joins_operands = False
    """Whether its operands, each of batch 1, reach it as the rows of a single input."""
    postpones_shared_gradients = False
    """Whether `backward` can do without `value` and `saved`. The gradient of a weight is then
    taken once, from the rows of all the calls that use it."""
    adds_earlier = False
    """Whether `backward` adds `Backward.earlier` to its first input's gradient, to save a pass."""
    merge_key: Hashable = None
    """For an op that holds data of its one example, such as a label: a key for its other settings.
    Ops of one class with equal keys are batched, through `merged`."""

    @abstractmethod
    def dim(self, inputs: Sequence[Dim]) -> Dim:
        """The result's dimension. Raises ValueError if the inputs do not fit."""

    @abstractmethod
    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result: ...

    def backward(self, back: Backward) -> Gradients:
        """A gradient for each wanted input. No array that the op was given may be changed."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def merged(self, ops: Sequence[Self]) -> "Op":
        """One op for a batch whose row i is the example of ops[i]. See `merge_key`."""
        return self

    def without_backward(self) -> "Op":
        """A version of this op for inference, which may save less for the backward pass."""
        return self

    def new_value(self, program: Program, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """A contiguous buffer for the result of these inputs."""
        shape, batch = self.dim([Dim(x.shape[1:], len(x)) for x in inputs]).of_tokens
        return program.buffer(batch, *shape)

    def common_batch(self, inputs: Sequence[Dim]) -> int:
        batch = max(dim.batch for dim in inputs)
        if any(dim.batch not in (1, batch) for dim in inputs):
            raise self.misfit(inputs, "batch sizes must be equal, or 1")
        return batch

    def misfit(self, inputs: Sequence[Dim], reason: str) -> ValueError:
        return ValueError(f"{self.name} of {' and '.join(map(str, inputs))}: {reason}")


@dataclass(frozen=True, kw_only=True)
class WeightProduct(Op):
    """A product of its first input with a weight. Only a plan sets these options."""

    relu: bool = False
    """Whether it also applies a relu to its result."""
    zeros_in_input: bool = False
    zeros_in_gradient: bool = False
    """Whether these are expected to be largely zero, so that skipping zeros may be faster."""


class SameDim(Op):
    """An op whose result has the dimension of its first input."""

    def dim(self, inputs: Sequence[Dim]) -> Dim:
        return inputs[0]


class Identity(SameDim):
    """An op that passes its first input forward, and its gradient back."""

    def forward(self, program: Program, inputs: Sequence[np.ndarray]) -> Result:
        return Result(inputs[0])

    def backward(self, back: Backward) -> Gradients:
        return [back.gradient]
