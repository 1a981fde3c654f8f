"""Entries picked along an axis by each example's own positions."""

import numpy as np

from singa_py.kernels.lang import Floats, Ints
from singa_py.kernels.lang.simd import double
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split


@Kernel
def _pick(
    task: int, share: int, examples: int, outer: int, length: int, inner: int, count: int,
    out: Floats, x: Floats, x_step: int, ids: Ints, ids_step: int,
) -> None:  # fmt: skip
    for item in range(task * share, min(examples * outer, (task + 1) * share)):
        example = item // outer
        entries = x + (example * x_step + item % outer * length * inner)
        for i in range(count):
            position = ids[example * ids_step + i]
            if 0 <= position < length:
                target, source = out + (item * count + i) * inner, entries + position * inner
                for j in range(inner):
                    target[j] = source[j]


@Kernel
def _add_picked(
    task: int, share: int, examples: int, outer: int, length: int, inner: int, count: int,
    out: Floats, x: Floats, group: int, ids: Ints, ids_step: int,
) -> None:  # fmt: skip
    groups = (examples + group - 1) // group
    for item in range(task * share, min(groups * outer, (task + 1) * share)):
        entries, first = out + item * length * inner, item // outer * group
        for j in range(length * inner):
            entries[j] = 0.0
        for example in range(first, min(examples, first + group)):
            picked = x + (example * outer + item % outer) * count * inner
            for i in range(count):
                position = ids[example * ids_step + i]
                if 0 <= position < length:
                    target, source = entries + position * inner, picked + i * inner
                    for j in range(inner):
                        target[j] += source[j]


def _sizes(whole: np.ndarray, picked: np.ndarray, ids: np.ndarray) -> tuple[int, ...]:
    (_, outer, length, inner), examples, count = whole.shape, len(picked), ids[0].size
    fits = picked.size == examples * outer * count * inner and len(ids) in (1, examples)
    require(fits and contiguous(whole, picked, ids), "pick", whole, picked, ids)
    return examples, outer, length, inner, count


def _example_step(x: np.ndarray) -> int:
    return x.size // len(x) if len(x) > 1 else 0


def pick(program: Program, out: np.ndarray, x: np.ndarray, ids: np.ndarray) -> None:
    """out[e, :, i, :] = x[e, :, ids[e, i], :]. An `x` or `ids` of one row is broadcast over e."""
    require(len(x) in (1, len(out)), "pick", out, x)
    items = len(out) * x.shape[1]
    tasks, share = split(items, out.size // items)
    sources = x, _example_step(x), ids, _example_step(ids)
    program.call(_pick, tasks, share, *_sizes(x, out, ids), out, *sources)


def add_picked(
    program: Program, out: np.ndarray, x: np.ndarray, ids: np.ndarray, group: int = 1
) -> None:
    """From +0, out[e // group, :, ids[e, i], :] += x[e, :, i, :], in the order of e and then i."""
    require(len(out) == ceil_div(len(x), group), "add_picked", out, x)
    items = len(out) * out.shape[1]
    tasks, share = split(items, (out.size + x.size) // items)
    sources = x, group, ids, _example_step(ids)
    program.call(_add_picked, tasks, share, *_sizes(out, x, ids), out, *sources)


@Kernel
def _first_largest(task: int, share: int, rows: int, columns: int, out: Ints, x: Floats) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        entries = x + row * columns
        best, largest = 0, entries[0]
        for j in range(1, columns):
            if largest == largest and not entries[j] <= largest:
                best, largest = j, entries[j]
        out[row] = best


def first_largest(program: Program, x: np.ndarray) -> np.ndarray:
    """The index of each row's first NaN, or else of its first largest element."""
    require(contiguous(x), "first_largest", x)
    out = np.zeros(len(x), np.int64)
    tasks, share = split(*x.shape)
    program.call(_first_largest, tasks, share, *x.shape, out, x)
    return out


@Kernel
def _to_ids(task: int, share: int, size: int, out: Ints, x: Floats) -> None:
    for i in range(task * share, min(size, (task + 1) * share)):
        value = double(x[i])  # a GPU's float32 has no cast to an integer
        out[i] = np.int64(value) if -(2.0**62) < value < 2.0**62 else -1


def to_ids(program: Program, out: np.ndarray, x: np.ndarray) -> None:
    """Whole floats as integers. NaN and infinities become -1, which no table has a row for."""
    require(out.size == x.size and contiguous(out, x), "to_ids", out, x)
    tasks, share = split(x.size, 1)
    program.call(_to_ids, tasks, share, x.size, out, x)
