"""Leaves out the tokens that nothing reads, such as all but the class token in a last block."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from singa_py.graph.op import Shape
from singa_py.pytorch.program import Instruction, Routine

_ALONG_LAST_AXIS = {"layer_norm", "linear", "rms_norm"}
_POINTWISE = {
    *("add", "div", "mul", "sub", "dropout"),
    *("elu", "gelu", "hardswish", "leaky_relu", "relu", "sigmoid", "silu", "tanh"),
}

Rows = dict[str, Any]
"""The settings of a slice along an example's first axis."""


def narrowed(routine: Routine, shapes: Sequence[Shape]) -> Routine:
    """Moves each slice of rows up, past the instructions whose other rows nothing else needs."""
    wanted = _wanted_rows(routine, shapes)
    instructions: list[Instruction] = []
    moved_to: dict[int, int] = {}

    def append(instruction: Instruction) -> int:
        instructions.append(instruction)
        return len(instructions) - 1

    for position, instruction in enumerate(routine.instructions):
        first = instruction.inputs[0] if instruction.inputs else None
        if position not in wanted and isinstance(first, int) and first in wanted:
            moved_to[position] = moved_to[first]  # the slice itself, which is done by now
            continue
        inputs = [moved_to[x] if isinstance(x, int) else x for x in instruction.inputs]
        for place in _by_row(instruction, shapes, shapes[position]) if position in wanted else ():
            if instruction.inputs[place] not in wanted:
                rows = Instruction("slice", (inputs[place],), wanted[position], instruction.layer)
                inputs[place] = append(rows)
        moved_to[position] = append(replace(instruction, inputs=tuple(inputs)))
    return Routine(instructions, {name: moved_to[x] for name, x in routine.results.items()})


def _wanted_rows(routine: Routine, shapes: Sequence[Shape]) -> dict[int, Rows]:
    """The instructions that can be computed on just some rows, with those rows."""
    wanted: dict[int, Rows] = {}
    # What each use of a value reads of it. None stands for all of it.
    uses = defaultdict[int, list[Rows | None]](list, {x: [None] for x in routine.results.values()})
    for position, instruction in reversed([*enumerate(routine.instructions)]):
        rows, by_row = next(iter(uses[position]), None), list[int]()
        is_alike = rows is not None and all(use == rows for use in uses[position])
        if rows is not None and is_alike and _can_narrow(instruction, shapes[position], rows):
            wanted[position], by_row = rows, _by_row(instruction, shapes, shapes[position])
        elif instruction.op == "slice" and instruction.settings["axis"] == 0:
            rows, by_row = instruction.settings, [0]
        for place, x in enumerate(instruction.inputs):
            if isinstance(x, int):
                uses[x].append(rows if place in by_row else None)
    return wanted


def _can_narrow(instruction: Instruction, shape: Shape, rows: Rows) -> bool:
    if instruction.op == "dropout" and (rows["start"], rows["step"]) != (0, 1):
        return False  # draws go by position, so only the first rows would keep theirs
    return len(shape) > 1 and instruction.op in _ALONG_LAST_AXIS | _POINTWISE


def _by_row(instruction: Instruction, shapes: Sequence[Shape], shape: Shape) -> list[int]:
    """The places of the inputs that have a row for each of the result's, and are not broadcast."""
    if instruction.op in _ALONG_LAST_AXIS:
        return [0]
    return [
        place
        for place, x in enumerate(instruction.inputs)
        if isinstance(x, int) and (len(shapes[x]), shapes[x][0]) == (len(shape), shape[0])
    ]
