"""A stream is a Philox key. A draw's counter is (step, example, position)."""

import hashlib
import math
import struct

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from singa_py.kernels.random import philox
from singa_py.kernels.runtime.program import Program, aligned
from singa_py.random import distributions
from singa_py.random.arguments import LARGEST_INT, Shape, sizes, whole, wholes

_LAST_WORD = 2**32 - 1  # a step and an example each fill one word of the counter
_LAST_START = 2**60  # leaves room in an int64 for the number of any value's first word
_PIECE = 65536  # values made at a time: enough to share among threads, and few enough for a cache


class Stream:
    """Random values with no state: the same call always gives the same NumPy array.

    A draw holds positions `start`, `start + 1`, ... of one `step` and `example`, in row-major
    order. These three may be arrays. They broadcast, and their axes come before `shape`.
    All distributions read the same words, so `split` a stream for each use.
    """

    def __init__(self, seed: int) -> None:
        seed = whole("a seed", seed, 0, 2**64 - 1)
        self.key: philox.Key = (seed & 0xFFFFFFFF, seed >> 32)

    def split(self, purpose: str | int) -> "Stream":
        """An independent stream, the same every time for the same name or index."""
        if isinstance(purpose, str):
            label = purpose.encode()
        else:  # UTF-8 never has the byte 0xFF, so an index cannot collide with a name.
            label = struct.pack("<BQ", 0xFF, whole("a stream's index", purpose, 0, 2**64 - 1))
        digest = hashlib.sha256(struct.pack("<II", *self.key) + label).digest()
        return Stream(int.from_bytes(digest[:8], "little"))

    def uniform(
        self, shape: Shape, low: float = 0.0, high: float = 1.0, *, dtype: DTypeLike = np.float32,
        step: ArrayLike = 0, example: ArrayLike = 0, start: ArrayLike = 0,
    ) -> np.ndarray:  # fmt: skip
        """Values from [low, high), also after rounding. Equal bounds give that number."""
        return self._draw(distributions.Uniform(low, high, dtype), shape, step, example, start)

    def normal(
        self, shape: Shape, mean: float = 0.0, std: float = 1.0, *, dtype: DTypeLike = np.float32,
        step: ArrayLike = 0, example: ArrayLike = 0, start: ArrayLike = 0,
    ) -> np.ndarray:  # fmt: skip
        """Gaussian values with the standard deviation `std`."""
        return self._draw(distributions.Normal(mean, std, dtype), shape, step, example, start)

    def exponential(
        self, shape: Shape, lam: float = 1.0, *, dtype: DTypeLike = np.float32,
        step: ArrayLike = 0, example: ArrayLike = 0, start: ArrayLike = 0,
    ) -> np.ndarray:  # fmt: skip
        """-ln(1 - u) / lam for uniform u. `lam` is the rate, so the mean is 1 / lam."""
        return self._draw(distributions.Exponential(lam, dtype), shape, step, example, start)

    def bernoulli(
        self, shape: Shape, p: float = 0.5, *,
        step: ArrayLike = 0, example: ArrayLike = 0, start: ArrayLike = 0,
    ) -> np.ndarray:  # fmt: skip
        """Booleans, each true with probability `p`."""
        return self._draw(distributions.Bernoulli(p), shape, step, example, start)

    def integers(
        self, shape: Shape, low: int, high: int, *,
        step: ArrayLike = 0, example: ArrayLike = 0, start: ArrayLike = 0,
    ) -> np.ndarray:  # fmt: skip
        """Equally likely int64 values from `low` to `high - 1`."""
        return self._draw(distributions.Integers(low, high), shape, step, example, start)

    def permutation(
        self, size: int, start: int = 0, stop: int | None = None, *, step: int = 0, example: int = 0
    ) -> np.ndarray:
        """Entries `start` to `stop` of a shuffle of range(size), chosen by `step` and `example`."""
        size = whole("size", size, 0, LARGEST_INT)
        stop = size if stop is None else whole("stop", stop, 0, size)
        start = whole("start", start, 0, stop)
        step, example = whole("step", step, 0, _LAST_WORD), whole("example", example, 0, _LAST_WORD)
        out, program = np.empty(stop - start, np.int64), Program()
        philox.shuffle(program, out, size, self.key, step, start, example)
        program.run()
        return out

    def _draw(
        self, distribution: distributions.Distribution, shape: Shape,
        step: ArrayLike, example: ArrayLike, start: ArrayLike,
    ) -> np.ndarray:  # fmt: skip
        shape = sizes(shape)
        steps, examples, starts = np.broadcast_arrays(
            wholes("step", step, _LAST_WORD),
            wholes("example", example, _LAST_WORD),
            wholes("start", start, _LAST_START),
        )
        counters = np.stack([steps, examples, starts], axis=-1).reshape(-1, 3)
        count = math.prod(shape)
        out = aligned((len(counters), count), distribution.dtype.type)
        for column in range(0, count if out.size else 0, _PIECE):
            rows, moved = max(1, _PIECE // count), counters + np.array([0, 0, column])
            for row in range(0, len(out), rows):
                piece = out[row : row + rows, column : column + _PIECE]
                piece[...] = distribution.draw(self.key, moved[row : row + rows], piece.shape[1])
        return out.reshape(starts.shape + shape)
