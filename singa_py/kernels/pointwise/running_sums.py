"""Running sums along an axis. They are kept in float64, as PyTorch's are on a CPU."""

import numpy as np

from singa_py.kernels.lang import Floats, inline
from singa_py.kernels.lang.simd import double
from singa_py.kernels.runtime import Kernel, Program, ceil_div, contiguous, require, split

_LINES = 4  # summed side by side, as each addition must wait for the one before it


@inline
def _start(line: int, lines: int, length: int, inner: int) -> int:
    """Where a line begins. Past the last line, that one is summed again."""
    line = min(line, lines - 1)
    return line // inner * length * inner + line % inner


@Kernel
def _along_lines(
    task: int, share: int, count: int, length: int, inner: int, backwards: int,
    out: Floats, x: Floats,
) -> None:  # fmt: skip
    for line in range(task * share * _LINES, min(count, (task + 1) * share * _LINES), _LINES):
        a, b = _start(line, count, length, inner), _start(line + 1, count, length, inner)
        c, d = _start(line + 2, count, length, inner), _start(line + 3, count, length, inner)
        of_a = of_b = of_c = of_d = 0.0
        for position in range(length):
            i = (length - 1 - position if backwards else position) * inner
            of_a, of_b = of_a + double(x[a + i]), of_b + double(x[b + i])
            of_c, of_d = of_c + double(x[c + i]), of_d + double(x[d + i])
            out[a + i], out[b + i], out[c + i], out[d + i] = of_a, of_b, of_c, of_d


def running_sums(program: Program, x: np.ndarray, axis: int, backwards: bool) -> np.ndarray:
    """The sum of each element and those before it along `axis`, or of those after it."""
    require(contiguous(x), "running_sums", x)
    out, length = program.buffer(*x.shape), x.shape[axis]
    lines, inner = x.size // length, x[(0,) * (axis + 1)].size
    tasks, share = split(ceil_div(lines, _LINES), _LINES * length)
    program.call(_along_lines, tasks, share, lines, length, inner, backwards, out, x)
    return out
