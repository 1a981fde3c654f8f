"""The largest element over each example's tokens, and its gradient."""

import numpy as np

from singa_py.kernels.lang import Floats, Ints
from singa_py.kernels.runtime import Kernel, Program, contiguous, require, split


@Kernel
def _largest(
    task: int, share: int, examples: int, columns: int,
    out: Floats, winners: Ints, x: Floats, starts: Ints,
) -> None:  # fmt: skip
    for example in range(task * share, min(examples, (task + 1) * share)):
        largest, best, first = out + example * columns, winners + example * columns, starts[example]
        for j in range(columns):
            largest[j], best[j] = x[first * columns + j], first
        for row in range(first + 1, starts[example + 1]):
            token = x + row * columns
            for j in range(columns):
                wins = (largest[j] == largest[j]) & (not token[j] <= largest[j])
                best[j] = row if wins else best[j]
                largest[j] = token[j] if wins else largest[j]


@Kernel
def _to_winners(
    task: int, share: int, examples: int, columns: int,
    out: Floats, winners: Ints, gradient: Floats, starts: Ints,
) -> None:  # fmt: skip
    for example in range(task * share, min(examples, (task + 1) * share)):
        for i in range(starts[example] * columns, starts[example + 1] * columns):
            out[i] = 0.0
        for j in range(columns):
            out[winners[example * columns + j] * columns + j] = gradient[example * columns + j]


def _sizes(each: np.ndarray, tokens: np.ndarray, starts: np.ndarray) -> tuple[int, ...]:
    examples, columns = len(starts) - 1, tokens[0].size
    fits = each.size == examples * columns and starts[-1] <= len(tokens)
    require(fits and contiguous(each, tokens, starts), "largest_in_runs", each, tokens, starts)
    return *split(examples, tokens.size // examples), examples, columns


def largest_in_runs(
    program: Program, out: np.ndarray, x: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """Each column's first NaN in each run of rows, or else its first largest element.

    Returns the rows of those elements.
    """
    winners, (tasks, *sizes) = np.zeros(out.size, np.int64), _sizes(out, x, starts)
    program.call(_largest, tasks, *sizes, out, winners, x, starts)
    return winners


def largest_gradient(
    program: Program, out: np.ndarray, gradient: np.ndarray, winners: np.ndarray, starts: np.ndarray
) -> None:
    tasks, *sizes = _sizes(gradient, out, starts)
    program.call(_to_winners, tasks, *sizes, out, winners, gradient, starts)
