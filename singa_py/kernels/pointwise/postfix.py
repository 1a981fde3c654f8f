"""Any formula of + - * / over strided arrays, in one pass and one compiled kernel.

The kernel interprets a postfix program once for each strip of a row, so that what a formula
computes on the way never leaves the first-level cache. Each operation rounds to float32.
"""

from collections.abc import Sequence

import numpy as np

from singa_py.kernels.lang import WIDTH, Floats, Ints, inline
from singa_py.kernels.lang.simd import load, splat, stack_floats, store
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.copies import copy
from singa_py.kernels.runtime import Kernel, Program, ceil_div, devices, require, split
from singa_py.kernels.runtime.strides import memory_order, merge_axes

Step = np.ndarray | int
"""An array to push, or an operation on the top two values."""

ADD, SUBTRACT, MULTIPLY, DIVIDE = range(4)
SWAPPED = 4
"""Added to an operation whose right operand was pushed before its left."""

_PUSH = -1
_STRIP = 256
_DEEPEST = 24
_STACK = _STRIP * _DEEPEST
_OVERLAP_EFFORT = 1000  # NumPy answers "may overlap" when it cannot tell in this many steps


@inline
def _copy(to: Floats, to_stride: int, source: Floats, stride: int, count: int) -> None:
    if to_stride == 1 and stride <= 1:
        for i in range(0, count, WIDTH):
            store(to + i, load(source + i, count - i) if stride else splat(source[0]), count - i)
    else:
        for i in range(count):
            to[i * to_stride] = source[i * stride]


@inline
def _apply(operation: int, out: Floats, left: Floats, right: Floats, count: int) -> None:
    for i in range(0, count, WIDTH):
        a, b = load(left + i, WIDTH), load(right + i, WIDTH)
        if operation == ADD:
            result = a + b
        elif operation == SUBTRACT:
            result = a - b
        elif operation == MULTIPLY:
            result = a * b
        else:
            result = a / b
        store(out + i, result, WIDTH)


@inline
def _locate(place: Ints, shape: Ints, rank: int, row: int, column: int) -> int:
    """The offset of an element. `place` holds its array's offset from `out`, then its strides."""
    offset = place[0] + column * place[rank]
    for axis in range(rank - 2, -1, -1):
        offset += row % shape[axis] * place[axis + 1]
        row //= shape[axis]
    return offset  # type: ignore[no-any-return]


@Kernel
def _interpret(
    task: int, share: int, items: int, out: Floats, shape: Ints, rank: int, places: Ints,
    codes: Ints, length: int,
) -> None:  # fmt: skip
    stack, columns = stack_floats(_STACK), shape[rank - 1]
    strips = (columns + _STRIP - 1) // _STRIP
    for item in range(task * share, min(items, (task + 1) * share)):
        row, column = item // strips, item % strips * _STRIP
        count, free, place = min(_STRIP, columns - column), stack, places
        for number in range(length):
            code = codes[number]
            if code == _PUSH:
                place = place + (rank + 1)
                # Spare lanes hold ones, since leftovers could be subnormal, which is slow.
                store(free + (count - 1) // WIDTH * WIDTH, splat(1.0), WIDTH)
                _copy(free, 1, out + _locate(place, shape, rank, row, column), place[rank], count)
                free = free + _STRIP
            else:
                free = free + -_STRIP
                under = free + -_STRIP
                left, right = (free, under) if code >= SWAPPED else (under, free)
                _apply(code % SWAPPED, under, left, right, count)
        _copy(out + _locate(places, shape, rank, row, column), places[rank], stack, 1, count)


def _is_one_to_one(array: np.ndarray) -> bool:
    """Whether the strides prove that no two elements of `array` share memory."""
    reach = 0
    for axis in reversed(memory_order(array)):
        if array.shape[axis] > 1 and array.strides[axis] <= reach:
            return False
        reach += (array.shape[axis] - 1) * array.strides[axis]
    return True


def _is_disturbed(operand: np.ndarray, out: np.ndarray) -> bool:
    """Whether writing one element of `out` may change another element of `operand`."""
    is_same = operand.ctypes.data == out.ctypes.data and operand.strides == out.strides
    return not is_same and np.may_share_memory(operand, out, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def _call_by_call(program: Program, out: np.ndarray, steps: Sequence[Step]) -> None:
    formulas = elementwise.add, elementwise.subtract, elementwise.multiply, elementwise.divide
    stack: list[np.ndarray] = []
    for step in steps:
        if isinstance(step, np.ndarray):
            stack.append(step)
        else:
            pair = stack[-2:][:: -1 if step >= SWAPPED else 1]
            stack[-2:] = [formulas[step % SWAPPED](program, *pair)]
    copy(program, out, stack[0])
    program.run()


def evaluate(out: np.ndarray, steps: Sequence[Step]) -> None:
    """Write the value of `steps`, as if every operand were read before `out` is written.

    An operand has the shape of `out`, or no axes. Nothing of that size is allocated, unless `out`
    overlaps itself or a different view among the operands: then the result is staged once.
    """
    operands = [step for step in steps if isinstance(step, np.ndarray)]
    codes = np.array([_PUSH if isinstance(step, np.ndarray) else step for step in steps], np.int64)
    depths = np.cumsum(np.where(codes == _PUSH, 1, -1))
    fits = out.flags.writeable and depths.min() == depths[-1] == 1 and depths.max() <= _DEEPEST
    for x in (out, *operands):
        fits &= x.dtype == np.float32 and x.flags.aligned and min(x.strides, default=0) >= 0
        fits &= x.shape in (out.shape, ())
    require(bool(fits), "a formula", out, *operands)
    if out.size == 0:
        return
    program = devices.program_on(out, *operands)
    if not _is_one_to_one(out) or any(_is_disturbed(x, out) for x in operands):
        staged = np.empty(out.shape, np.float32)
        evaluate(staged, steps)
        out[...] = staged
        return
    if program.on_gpu:
        _call_by_call(program, out, steps)
        return
    out, *operands = merge_axes(out, *(np.broadcast_to(x, out.shape) for x in operands))
    places = np.array([(x.ctypes.data - out.ctypes.data, *x.strides) for x in (out, *operands)])
    items = out.size // out.shape[-1] * ceil_div(out.shape[-1], _STRIP)
    tasks, share = split(items, min(out.shape[-1], _STRIP) * len(operands))
    shape = np.array(out.shape)
    program.call(
        _interpret, tasks, share, items, out, shape, out.ndim, places // 4, codes, len(codes)
    )
    program.run()
