"""The softmax loss of rows of scores, and whether their best score is the right one."""

import math

import numpy as np

from singa_py.kernels.compiler import Kernel
from singa_py.kernels.functions import exp, log
from singa_py.kernels.program import Program, split
from singa_py.kernels.simd import (
    LANES,
    Floats,
    Ints,
    add_lanes,
    inline,
    keep_first,
    load_lanes,
    splat_lanes,
    store,
)
from singa_py.kernels.strides import contiguous, require

_EXP_COST = 8  # in floats touched, for sizing tasks


@inline
def _first_largest(scores: Floats, classes: int) -> int:
    best, largest = 0, scores[0]
    for j in range(1, classes):
        if scores[j] > largest:
            best, largest = j, scores[j]
    return best


@Kernel
def _loss(
    task: int, share: int, rows: int, classes: int, x: Floats, labels: Ints,
    losses: Floats, slopes: Floats,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        scores, slope, label = x + row * classes, slopes + row * classes, labels[row]
        largest = scores[_first_largest(scores, classes)]
        lanes = splat_lanes(0.0)
        for j in range(0, classes, LANES):
            powers = keep_first(exp(load_lanes(scores + j, classes - j) - largest), classes - j)
            store(slope + j, powers, classes - j)
            lanes = lanes + powers
        total = add_lanes(lanes)
        for j in range(0, classes, LANES):
            store(slope + j, load_lanes(slope + j, classes - j) / total, classes - j)
        if 0 <= label < classes:
            slope[label] -= np.float32(1)
            store(losses + row, log(splat_lanes(total)) - (scores[label] - largest), 1)
        else:
            losses[row] = math.nan


@Kernel
def _hits(
    task: int, share: int, rows: int, classes: int, x: Floats, labels: Ints, out: Floats
) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        out[row] = _first_largest(x + row * classes, classes) == labels[row]


def softmax_loss(
    program: Program, losses: np.ndarray, slopes: np.ndarray, x: np.ndarray, labels: np.ndarray
) -> None:
    """-log softmax(x)[label] for each row of `x`, and in `slopes` its derivative by `x`."""
    rows, classes = labels.size, x.shape[-1]
    fits = losses.size == rows and slopes.size == x.size == rows * classes
    require(fits and contiguous(losses, slopes, x, labels), "softmax_loss", losses, x, labels)
    tasks, share = split(rows, _EXP_COST * classes)
    program.call(_loss, tasks, share, rows, classes, x, labels, losses, slopes)


def hits(program: Program, out: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
    """1 for each row whose first largest score is its label's, else 0."""
    rows, classes = labels.size, x.shape[-1]
    fits = out.size == rows and x.size == rows * classes
    require(fits and contiguous(out, x, labels), "hits", out, x, labels)
    tasks, share = split(rows, classes)
    program.call(_hits, tasks, share, rows, classes, x, labels, out)
