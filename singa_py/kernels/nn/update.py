"""The last two passes over a step's gradient: its mean and norm, then the fused update."""

from collections.abc import Callable

import numpy as np

from singa_py.kernels.indexing.rows import ROWS_AHEAD, prefetch_row
from singa_py.kernels.indexing.sparse import Rows
from singa_py.kernels.lang import LANES, WIDTH, Bytes, Doubles, Floats, Ints, Vector, inline
from singa_py.kernels.lang.simd import (
    add_lanes,
    fma,
    load,
    load_lanes,
    magnitude,
    prefetch,
    select,
    splat,
    splat_lanes,
    sqrt,
    stack_floats,
    store,
)
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split

# Updater state decays towards subnormals, which are slow. Below this it is flushed to zero.
_TINY = 1e-35
_MOST_STATES = 2
_AHEAD = 1024  # floats: the CPU's own prefetching stops at the end of each page
NUMBERS = 10
"""The length of a rule's `numbers`: the gradient's factor, the weight decay, the rate, five
coefficients, and the gradient's low and high bounds. Unequal bounds apply before the factor."""
_CHUNK = 128  # the elements of a table that share a mark
_BOTH_STATES = _MOST_STATES * _CHUNK
_FIRST_ROW = np.zeros(1, np.int64)


@Kernel
def _divide_and_square(
    task: int, share: int, blocks: int, edges: Ints, x: Floats, divisor: float, out: Doubles
) -> None:
    for block in range(task * share, min(blocks, (task + 1) * share)):
        stop, total = edges[block + 1], splat_lanes(0.0)
        for i in range(edges[block], stop, LANES):
            prefetch(x + (i + _AHEAD))
            value = load_lanes(x + i, stop - i) / divisor
            store(x + i, value, stop - i)
            total = fma(value, value, total)
        out[block] = add_lanes(total)


def divide_and_square(
    program: Program, squares: np.ndarray, x: np.ndarray, edges: np.ndarray, divisor: float
) -> None:
    """x /= divisor, and the sum of squares of each block x[edges[i]:edges[i + 1]]."""
    fits = len(edges) == len(squares) + 1 and edges[0] == 0 and edges[-1] == x.size
    require(fits and contiguous(squares, x, edges), "divide_and_square", squares, x, edges)
    tasks, share = split(len(squares), x.size // max(1, len(squares)))
    program.call(_divide_and_square, tasks, share, len(squares), edges, x, divisor, squares)


@inline
def _flush(state: Vector) -> Vector:
    return select(magnitude(state) < _TINY, 0.0, state)


@inline
def _read(numbers: Doubles) -> tuple[float, ...]:
    n = numbers
    return n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9]


def new_marks(size: int) -> np.ndarray:
    """For `Rule.of_table`. Fill them with 0 again whenever something else writes the states."""
    return np.zeros(ceil_div(size, _CHUNK), np.uint8)


_Numbers = tuple[float, ...]
_Updated = tuple[Vector, Vector, Vector]


def _table_kernel(name: str, step: Callable[..., Vector], stored: int) -> Kernel:
    """A marked chunk is updated on scratch states, which are copied out if they cease to be 0."""

    def body(
        task: int, share: int, size: int, gradient: Floats, weights: Floats,
        first: Floats, second: Floats, numbers: Doubles, are_zero: Bytes,
    ) -> None:  # fmt: skip
        given, zeros = _read(numbers), stack_floats(_BOTH_STATES)
        for j in range(0, _BOTH_STATES, WIDTH):
            store(zeros + j, splat(0.0), WIDTH)
        for start in range(task * share, min(size, (task + 1) * share), _CHUNK):
            count, chunk, total = min(_CHUNK, size - start), start // _CHUNK, splat(0.0)
            a, b, is_marked = first + start, second + start, are_zero[chunk]
            if is_marked:
                a, b = zeros, zeros + _CHUNK
            reads_later = start + _AHEAD < size and not are_zero[chunk + _AHEAD // _CHUNK]
            for j in range(0, count, WIDTH):
                i = start + j
                prefetch(gradient + (i + _AHEAD))
                prefetch(weights + (i + _AHEAD))
                if reads_later:
                    prefetch(first + (i + _AHEAD))
                    prefetch(second + (i + _AHEAD))
                total = total + step(gradient + i, weights + i, a + j, b + j, count - j, given)
            are_zero[chunk] = add_lanes(total) == 0
            if is_marked and not are_zero[chunk]:
                for j in range(count):
                    first[start + j], a[j] = a[j], 0.0
                    if stored > 1:
                        second[start + j], b[j] = b[j], 0.0

    return Kernel(body, f"update.{name}_of_table")


class Rule:
    """An updater's formula as one pass over a tensor.

    The formula takes a weight, its clipped gradient, two state values, the rate and coefficients,
    and returns the new weight and state. Only the states that have names are stored. Weight decay
    is added to the gradient first or, if `decoupled`, shrinks the weight.

    A formula that has two forms chooses by its last argument, which is the constant `variant`.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., _Updated],
        *states: str,
        variant: bool = False,
        decoupled: bool = False,
    ) -> None:
        self.states, stored, apply = states, len(states), inline(formula)

        @inline
        def step(
            gradient: Floats, weights: Floats, first: Floats, second: Floats, count: int,
            numbers: _Numbers,
        ) -> Vector:  # fmt: skip
            """Update one vector. The result is 0 only in the lanes whose new states are all 0."""
            clip, decay, rate, coefficients = numbers[0], numbers[1], numbers[2], numbers[3:8]
            low, high = numbers[8], numbers[9]
            w, g = load(weights, count), load(gradient, count)
            if low < high:
                g = select(g < low, low, select(g > high, high, g))
            g = g * clip
            if decoupled:
                w = w * (1 - rate * decay)
            else:
                g = fma(w, decay, g)
            a, b = load(first, count), load(second, count)
            w, a, b = apply(w, g, a, b, rate, coefficients, variant)
            a, b = _flush(a), _flush(b)
            store(weights, w, count)
            if stored > 0:
                store(first, a, count)
            if stored > 1:
                store(second, b, count)
                return magnitude(a) + magnitude(b)
            return magnitude(a)

        def body(
            task: int, share: int, size: int, columns: int, ids: Ints, gradients: Floats,
            weights: Floats, first: Floats, second: Floats, numbers: Doubles,
        ) -> None:  # fmt: skip
            given, start, stop = _read(numbers), task * share, min(size, (task + 1) * share)
            last = (stop - 1) // columns
            for row in range(start // columns, last + 1):
                ahead = ids[min(last, row + ROWS_AHEAD)] * columns
                prefetch_row(weights + ahead, columns)
                if stored > 0:
                    prefetch_row(first + ahead, columns)
                if stored > 1:
                    prefetch_row(second + ahead, columns)
                gradient, place = gradients + row * columns, ids[row] * columns
                end = min(columns, stop - row * columns)
                for j in range(max(0, start - row * columns), end, WIDTH):
                    i, count = place + j, end - j
                    if count > _AHEAD:
                        prefetch(gradient + (j + _AHEAD))
                        prefetch(weights + (i + _AHEAD))
                        if stored > 0:
                            prefetch(first + (i + _AHEAD))
                        if stored > 1:
                            prefetch(second + (i + _AHEAD))
                    step(gradient + j, weights + i, first + i, second + i, count, given)

        self._kernel = Kernel(body, f"update.{name}")
        self._table_kernel = _table_kernel(name, step, stored)

    def of_table(
        self,
        program: Program,
        arrays: list[np.ndarray],
        gradient: np.ndarray,
        numbers: np.ndarray,
        marks: np.ndarray,
    ) -> None:
        """The same update of all weights, for a table of which many rows have had no gradient.

        It marks the chunks whose states are all zero, and from then on does not read those.
        """
        if program.on_gpu or not self.states:
            self(program, arrays, gradient, numbers)
            return
        size = gradient.size
        fits = len(arrays) == 1 + len(self.states) and all(x.size == size for x in arrays)
        fits = fits and numbers.size == NUMBERS and marks.size == ceil_div(size, _CHUNK)
        require(fits and contiguous(*arrays, gradient, numbers, marks), "of_table", *arrays, marks)
        tasks, share = split(size, len(arrays) + 1, multiple=_CHUNK)
        weights, *states = arrays
        stored = weights, states[0], states[-1]
        program.call(self._table_kernel, tasks, share, size, gradient, *stored, numbers, marks)

    def __call__(
        self,
        program: Program,
        arrays: list[np.ndarray],
        gradient: np.ndarray | Rows,
        numbers: np.ndarray,
    ) -> None:
        """Update flat `arrays`, the weights and then the states: all of them, or the given rows.

        `numbers` is read when the call runs.
        """
        ids, values = gradient if isinstance(gradient, Rows) else (_FIRST_ROW, gradient[None])
        columns, size = values.shape[1], arrays[0].size
        fits = len(arrays) == 1 + len(self.states) and all(x.size == size for x in arrays)
        fits = fits and len(ids) == len(values) and 0 <= ids.min() <= ids.max() < size // columns
        fits = fits and numbers.size == NUMBERS and contiguous(*arrays, ids, values, numbers)
        require(fits, self._kernel.name, *arrays, ids, values)
        tasks, share = split(values.size, len(arrays) + 1, multiple=LANES)
        arrays = arrays + arrays[:1] * (_MOST_STATES - len(self.states))
        program.call(
            self._kernel, tasks, share, values.size, columns, ids, values, *arrays, numbers
        )


def _sgd(w: Vector, g: Vector, a: Vector, b: Vector, rate: float, c: _Numbers, _: bool) -> _Updated:
    return fma(g, -rate, w), a, b


def _momentum(
    w: Vector, g: Vector, velocity: Vector, b: Vector, rate: float, c: _Numbers, of_moves: bool
) -> _Updated:
    velocity = fma(velocity, c[0], g * rate if of_moves else g)
    return w - velocity if of_moves else fma(velocity, -rate, w), velocity, b


def _nesterov(
    w: Vector, g: Vector, velocity: Vector, b: Vector, rate: float, c: _Numbers, of_moves: bool
) -> _Updated:
    term = g * rate if of_moves else g
    velocity = fma(velocity, c[0], term)
    ahead = fma(velocity, c[0], term)
    return w - ahead if of_moves else fma(ahead, -rate, w), velocity, b


@inline
def _root(square: Vector, eps: float, in_root: bool) -> Vector:
    return sqrt(square + eps) if in_root else sqrt(square) + eps


def _adagrad(
    w: Vector, g: Vector, squares: Vector, b: Vector, rate: float, c: _Numbers, in_root: bool
) -> _Updated:
    squares = fma(g, g, squares)
    return fma(g / _root(squares, c[0], in_root), -rate, w), squares, b


@inline
def _mean_square(mean: Vector, x: Vector, keep: float) -> Vector:
    return fma(x * (1 - keep), x, mean * keep)


def _rmsprop(
    w: Vector, g: Vector, square: Vector, velocity: Vector, rate: float, c: _Numbers, in_root: bool
) -> _Updated:
    alpha, eps, keep = c[:3]
    square = _mean_square(square, g, alpha)
    velocity = fma(velocity, keep, g / _root(square, eps, in_root))
    return fma(velocity, -rate, w), square, velocity


def _adadelta(
    w: Vector, g: Vector, square: Vector, moved: Vector, rate: float, c: _Numbers, _: bool
) -> _Updated:
    rho, eps = c[:2]
    square = _mean_square(square, g, rho)
    move = sqrt(moved + eps) / sqrt(square + eps) * g
    return fma(move, -rate, w), square, _mean_square(moved, move, rho)


def _adam(
    w: Vector, g: Vector, mean: Vector, square: Vector, rate: float, c: _Numbers, in_root: bool
) -> _Updated:
    beta1, beta2, eps, correction, root_correction = c
    mean, square = fma(g - mean, 1 - beta1, mean), _mean_square(square, g, beta2)
    if in_root:
        move = mean / sqrt(square * (root_correction * root_correction) + eps)
    else:
        move = mean / fma(sqrt(square), root_correction, eps)
    return fma(move, -rate / correction, w), mean, square


def _adamax(
    w: Vector, g: Vector, mean: Vector, peak: Vector, rate: float, c: _Numbers, after_max: bool
) -> _Updated:
    beta1, beta2, eps, correction = c[:4]
    mean, faded = fma(g - mean, 1 - beta1, mean), peak * beta2
    size = magnitude(g) if after_max else magnitude(g) + eps
    peak = select(size > faded, size, faded)
    peak = peak + eps if after_max else peak
    return fma(mean / peak, -rate / correction, w), mean, peak


sgd = Rule("sgd", _sgd)
momentum = Rule("momentum", _momentum, "velocity")
nesterov = Rule("nesterov", _nesterov, "velocity")
adagrad = Rule("adagrad", _adagrad, "squares")
rmsprop = Rule("rmsprop", _rmsprop, "square", "velocity")
adadelta = Rule("adadelta", _adadelta, "square", "moved")
adam = Rule("adam", _adam, "mean", "square")
adamw = Rule("adamw", _adam, "mean", "square", decoupled=True)
adamax = Rule("adamax", _adamax, "mean", "peak")
momentum_of_moves = Rule("momentum_of_moves", _momentum, "velocity", variant=True)
nesterov_of_moves = Rule("nesterov_of_moves", _nesterov, "velocity", variant=True)
adagrad_in_root = Rule("adagrad_in_root", _adagrad, "squares", variant=True)
rmsprop_in_root = Rule("rmsprop_in_root", _rmsprop, "square", "velocity", variant=True)
adam_in_root = Rule("adam_in_root", _adam, "mean", "square", variant=True)
adamw_in_root = Rule("adamw_in_root", _adam, "mean", "square", variant=True, decoupled=True)
adamax_after_max = Rule("adamax_after_max", _adamax, "mean", "peak", variant=True)
