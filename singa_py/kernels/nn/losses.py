"""Losses, and whether a prediction is right. A label that names no class is ignored."""

import numpy as np

from singa_py.kernels.lang import LANES, Floats, Ints, Vector, inline
from singa_py.kernels.lang.functions import exp, log, relu, sigmoid
from singa_py.kernels.lang.simd import (
    add_lanes,
    fma,
    keep_first,
    load_lanes,
    magnitude,
    select,
    splat_lanes,
    store,
    sync_lanes,
)
from singa_py.kernels.pointwise.elementwise import Elementwise
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split

_EXP_COST = 8  # in floats touched, for sizing tasks
_SEARCHED_TOGETHER = 128


@inline
def _first_largest(scores: Floats, classes: int) -> int:
    best, largest = 0, scores[0]
    for start in range(1, classes, _SEARCHED_TOGETHER):
        chunk, count = scores + start, min(_SEARCHED_TOGETHER, classes - start)
        # Few chunks of a vocabulary have a larger score, and this loop runs in vectors.
        has_larger = count < _SEARCHED_TOGETHER
        for j in range(0 if has_larger else count):
            has_larger |= chunk[j] > largest
        for j in range(count if has_larger else 0):
            if chunk[j] > largest:
                best, largest = start + j, chunk[j]
    return best


@Kernel
def _softmax_loss(
    task: int, share: int, rows: int, classes: int, x: Floats, labels: Ints, weights: Floats,
    smoothing: float, losses: Floats, slopes: Floats,
) -> None:  # fmt: skip
    for row in range(task * share, min(rows, (task + 1) * share)):
        scores, slope, label = x + row * classes, slopes + row * classes, labels[row]
        if not 0 <= label < classes:
            losses[row] = 0
            for j in range(0, classes, LANES):
                store(slope + j, splat_lanes(0.0), classes - j)
            continue
        largest = scores[_first_largest(scores, classes)]
        lanes = splat_lanes(0.0)
        for j in range(0, classes, LANES):
            powers = keep_first(exp(load_lanes(scores + j, classes - j) - largest), classes - j)
            store(slope + j, powers, classes - j)
            lanes = lanes + powers
        total = add_lanes(lanes)
        log_total = log(splat_lanes(total))
        # The target gives the label `own`, and smoothing spreads the rest over all classes.
        own = np.float32(1 - smoothing) * weights[label]
        loss, mass = (log_total - (scores[label] - largest)) * own, own
        if smoothing:
            spread, surprise = splat_lanes(0.0), splat_lanes(0.0)
            for j in range(0, classes, LANES):
                target = load_lanes(weights + j, classes - j) * (smoothing / classes)
                negative_log = log_total - (load_lanes(scores + j, classes - j) - largest)
                spread, surprise = spread + target, fma(target, negative_log, surprise)
            loss, mass = loss + add_lanes(surprise), mass + add_lanes(spread)
        store(losses + row, loss, 1)
        for j in range(0, classes, LANES):
            target = load_lanes(weights + j, classes - j) * (smoothing / classes)
            store(
                slope + j,
                fma(load_lanes(slope + j, classes - j) / total, mass, -target),
                classes - j,
            )
        sync_lanes()
        store(slope + label, splat_lanes(slope[label] - own), 1)


@Kernel
def _label_weights(
    task: int, share: int, rows: int, classes: int, labels: Ints, weights: Floats, out: Floats
) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        out[row] = weights[labels[row]] if 0 <= labels[row] < classes else 0


@Kernel
def _hits(
    task: int, share: int, rows: int, classes: int, x: Floats, labels: Ints, out: Floats
) -> None:
    for row in range(task * share, min(rows, (task + 1) * share)):
        out[row] = _first_largest(x + row * classes, classes) == labels[row]


def softmax_loss(
    program: Program,
    losses: np.ndarray,
    slopes: np.ndarray,
    x: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    smoothing: float,
) -> None:
    """The cross-entropy of each row of `x`, and in `slopes` its derivative by `x`."""
    rows, classes = labels.size, x.shape[-1]
    fits = losses.size == rows and slopes.size == x.size == rows * classes == rows * weights.size
    require(fits and contiguous(losses, slopes, x, labels, weights), "softmax_loss", x, labels)
    tasks, share = split(rows, _EXP_COST * max(classes, LANES))
    inputs = x, labels, weights, smoothing
    program.call(_softmax_loss, tasks, share, rows, classes, *inputs, losses, slopes)


def label_weights(
    program: Program, out: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> None:
    """The weight of each label's class."""
    fits = out.size == labels.size and contiguous(out, labels, weights)
    require(fits, "label_weights", out, labels, weights)
    tasks, share = split(labels.size, 1)
    program.call(_label_weights, tasks, share, labels.size, weights.size, labels, weights, out)


def hits(program: Program, out: np.ndarray, x: np.ndarray, labels: np.ndarray) -> None:
    """1 for each row whose first largest score is its label's, else 0."""
    rows, classes = labels.size, x.shape[-1]
    fits = out.size == rows and x.size == rows * classes
    require(fits and contiguous(out, x, labels), "hits", out, x, labels)
    tasks, share = split(rows, classes)
    program.call(_hits, tasks, share, rows, classes, x, labels, out)


@Elementwise
def logistic_loss(x: Vector, y: Vector, positive_weight: Vector) -> Vector:
    """-(positive_weight * y * log sigmoid(x) + (1 - y) * log sigmoid(-x))"""
    small = exp(-magnitude(x))
    rounded = small + 1.0
    # log(1 + small), corrected for the rounding error of the sum.
    tail = log(rounded) + (small - (rounded - 1.0)) / rounded
    return fma(positive_weight * y, relu(-x) + tail, (1.0 - y) * (relu(x) + tail))


@Elementwise
def logistic_slope(x: Vector, y: Vector, positive_weight: Vector) -> Vector:
    return fma(1.0 - y, sigmoid(x), -(positive_weight * y * sigmoid(-x)))


@Elementwise
def huber_loss(output: Vector, target: Vector, delta: Vector) -> Vector:
    size = magnitude(output - target)
    return select(size < delta, size * size * 0.5, (size - delta * 0.5) * delta)


@Elementwise
def huber_slope(output: Vector, target: Vector, delta: Vector) -> Vector:
    error = output - target
    return select(error > delta, delta, select(error < -delta, -delta, error))
