"""An imported module as data: its tensors, and a list of our ops for each mode.

It is stored as JSON, and holds nothing that depends on PyTorch, the batch size or the weights.
"""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

VERSION = 1

Size = Annotated[int, Meta(ge=0, lt=2**31)]
TensorKind = Literal["dense", "sparse", "frozen", "running", "constant", "counter"]
"""A model declares the first four. A constant is a buffer whose values are folded into the
program, and a counter a buffer that only counts steps, as `num_batches_tracked` does."""


class _Strict(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class InputSpec(_Strict, frozen=True):
    dtype: Literal["float32", "int64", "bool"]
    shape: tuple[Size, ...]
    """Of one example."""


class TensorSpec(_Strict, frozen=True):
    shape: tuple[Size, ...]
    dtype: str
    kind: TensorKind
    names: tuple[str, ...]
    """Its keys in the state dict: several if it is tied, and none if it is not persistent."""
    momentum: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """How far a running tensor moves towards a step's value."""
    per_step: int = 0
    """What a step adds to a counter."""

    @property
    def is_declared(self) -> bool:
        return self.kind not in ("constant", "counter")


class StoredArray(_Strict, frozen=True):
    shape: tuple[Size, ...]
    data: bytes
    """Little-endian float32, row-major."""

    def __post_init__(self) -> None:
        if len(self.data) != 4 * math.prod(self.shape) or not self.data:
            raise ValueError(f"{len(self.data)} bytes are not a constant of shape {self.shape}")

    def as_example(self) -> np.ndarray:
        """A read-only array with a batch axis of 1."""
        array = np.frombuffer(self.data, "<f4").reshape(1, *self.shape).astype(np.float32)
        array.flags.writeable = False
        return array


class Instruction(_Strict, frozen=True):
    op: str
    """One of those in `instructions.py`."""
    inputs: tuple[Size | str | None, ...] = ()
    """An earlier instruction's position, a number as text (JSON has no infinity), or nothing."""
    settings: dict[str, Any] = {}
    layer: str | None = None
    """The submodule that it comes from."""


class Routine(_Strict, frozen=True):
    """What the module computes in one mode."""

    instructions: list[Instruction]
    results: dict[str, Size]
    """The positions of "output", "loss" and "weight", or of the submodules' values."""

    def __post_init__(self) -> None:
        for position, instruction in enumerate(self.instructions):
            if any(isinstance(x, int) and x >= position for x in instruction.inputs):
                raise ValueError(f"instruction {position} reads a later one")
        if max(self.results.values(), default=math.inf) >= len(self.instructions):
            raise ValueError("a result is missing")


class ModuleProgram(_Strict, frozen=True):
    version: int
    inputs: dict[str, InputSpec]
    """By column."""
    tensors: dict[str, TensorSpec]
    layers: dict[str, str]
    """The class of each submodule that instructions name."""
    own_loss: bool
    output_shape: tuple[Size, ...] | None
    """Of one example. None if the module returns only a loss."""
    output_columns: tuple[str, ...]
    """The columns that the output needs in evaluation."""
    crosses_examples: bool
    """Whether an example's loss depends on the rest of its grain, as under batch norm."""
    training: Routine
    evaluation: Routine
    constants: list[StoredArray]
    submodules: Routine | None = None
    """What each submodule returns in evaluation, by its name."""


class _Versioned(Struct):
    version: int


def encode(program: ModuleProgram) -> bytes:
    return msgspec.json.encode(program)


def decode(data: bytes) -> ModuleProgram:
    """Raises ValueError unless `data` is a program that this release can run."""
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) != VERSION:
            raise ValueError(
                f"it has version {version}, and this singa-py reads {VERSION}. Upgrade singa-py"
            )
        return msgspec.json.decode(data, type=ModuleProgram)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from error
