"""A stream is a Philox key. Its draws are addressed by (step, example, position)."""

import hashlib
import struct

import numpy as np

from singa_py.kernels import elementwise, philox
from singa_py.kernels.program import Program, aligned


class Stream:
    def __init__(self, seed: int) -> None:
        if not 0 <= seed < 2**64:
            raise ValueError(f"a seed is a whole number from 0 to 2**64 - 1, not {seed}")
        self.key: philox.Key = (seed & 0xFFFFFFFF, seed >> 32)

    def split(self, purpose: str) -> "Stream":
        """An independent stream, the same every time for the same purpose."""
        digest = hashlib.sha256(struct.pack("<II", *self.key) + purpose.encode()).digest()
        return Stream(int.from_bytes(digest[:8], "little"))

    def uniform(self, shape: tuple[int, ...], low: float = 0.0, high: float = 1.0) -> np.ndarray:
        out, program = aligned(shape), Program()
        philox.uniform(program, out[None], self.key, np.zeros(2, np.int64))
        elementwise.multiply_add.into(program, out, out, high - low, low)
        program.run()
        return out

    def permutation(
        self, size: int, start: int = 0, stop: int | None = None, *, step: int = 0
    ) -> np.ndarray:
        """Places `start` to `stop` of a random order of range(size), another for each `step`."""
        out, program = np.empty((size if stop is None else stop) - start, np.int64), Program()
        philox.shuffle(program, out, size, self.key, step, start)
        program.run()
        return out
