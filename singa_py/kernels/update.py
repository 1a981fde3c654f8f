"""The last two passes over a step's gradient: its mean and norm, then the fused update."""

from collections.abc import Callable

import numpy as np

from singa_py.kernels.compiler import Kernel
from singa_py.kernels.program import Program, split
from singa_py.kernels.simd import (
    LANES,
    Doubles,
    Floats,
    Ints,
    Vector,
    add_lanes,
    fma,
    inline,
    load,
    load_lanes,
    magnitude,
    select,
    splat_lanes,
    sqrt,
    store,
)
from singa_py.kernels.strides import contiguous, require
from singa_py.kernels.target import WIDTH

# State decays towards subnormals, which are slow. Far above them it has ceased to matter.
_TINY = 1e-35
_MOST_STATES = 2
_COEFFICIENTS = 6


@Kernel
def _divide_and_square(
    task: int, share: int, blocks: int, edges: Ints, x: Floats, divisor: float, out: Doubles
) -> None:
    for block in range(task * share, min(blocks, (task + 1) * share)):
        stop, total = edges[block + 1], splat_lanes(0.0)
        for i in range(edges[block], stop, LANES):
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


class Rule:
    """An updater's formula as one pass over the parameters.

    The formula takes a weight, its gradient (clipped, with weight decay added), two state values
    and the step's coefficients, and returns the new weight and state. Only the first `states`
    of the two are stored.
    """

    def __init__(self, formula: Callable[..., tuple[Vector, Vector, Vector]], states: int) -> None:
        self.states, apply = states, inline(formula)

        def body(
            task: int, share: int, size: int, weights: Floats, gradients: Floats,
            first: Floats, second: Floats, clip: float, decay: float,
            c0: float, c1: float, c2: float, c3: float, c4: float, c5: float,
        ) -> None:  # fmt: skip
            stop = min(size, (task + 1) * share)
            for i in range(task * share, stop, WIDTH):
                count = stop - i
                w = load(weights + i, count)
                g = fma(w, decay, load(gradients + i, count) * clip)
                a, b = load(first + i, count), load(second + i, count)
                w, a, b = apply(w, g, a, b, (c0, c1, c2, c3, c4, c5))
                store(weights + i, w, count)
                if states > 0:
                    store(first + i, _flush(a), count)
                if states > 1:
                    store(second + i, _flush(b), count)

        self.kernel = Kernel(body, f"update.{formula.__name__}")

    def __call__(
        self,
        program: Program,
        weights: np.ndarray,
        gradients: np.ndarray,
        state: list[np.ndarray],
        clip: float,
        decay: float,
        coefficients: tuple[float, ...],
    ) -> None:
        arrays = weights, gradients, *state
        fits = len(state) == self.states and all(x.shape == weights.shape for x in arrays)
        require(fits and contiguous(*arrays), self.kernel.name, *arrays)
        tasks, share = split(weights.size, len(arrays), multiple=LANES)
        unused_state = [gradients] * (_MOST_STATES - self.states)
        numbers = clip, decay, *coefficients, *[0.0] * (_COEFFICIENTS - len(coefficients))
        program.call(self.kernel, tasks, share, weights.size, *arrays, *unused_state, *numbers)


def _rule(states: int) -> Callable[[Callable[..., tuple[Vector, Vector, Vector]]], Rule]:
    return lambda formula: Rule(formula, states)


_Numbers = tuple[float, ...]
_Updated = tuple[Vector, Vector, Vector]


@_rule(states=0)
def sgd(w: Vector, g: Vector, a: Vector, b: Vector, numbers: _Numbers) -> _Updated:
    return fma(g, -numbers[0], w), a, b


@_rule(states=1)
def momentum(w: Vector, g: Vector, velocity: Vector, b: Vector, numbers: _Numbers) -> _Updated:
    rate, keep = numbers[:2]
    velocity = fma(velocity, keep, g)
    return fma(velocity, -rate, w), velocity, b


@_rule(states=1)
def adagrad(w: Vector, g: Vector, squares: Vector, b: Vector, numbers: _Numbers) -> _Updated:
    rate, eps = numbers[:2]
    squares = fma(g, g, squares)
    return fma(g / (sqrt(squares) + eps), -rate, w), squares, b


@_rule(states=2)
def adam(w: Vector, g: Vector, mean: Vector, square: Vector, numbers: _Numbers) -> _Updated:
    rate, beta1, beta2, eps, root_correction = numbers[:5]
    mean = fma(g - mean, 1 - beta1, mean)
    square = fma(g * (1 - beta2), g, square * beta2)
    return fma(mean / fma(sqrt(square), root_correction, eps), -rate, w), mean, square
