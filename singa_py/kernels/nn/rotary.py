"""The tables of rotary positions, which have the same bits on every machine."""

import decimal
import functools
import math

import numpy as np

from singa_py.kernels.lang.scalars import cos_pi

_DIGITS = 30


@functools.lru_cache(maxsize=64)
def frequencies_for(base: float, size: int) -> tuple[float, ...]:
    """base ** (-2 i / size) for each pair i. Unlike libm, `decimal` rounds exp and ln correctly."""
    with decimal.localcontext(decimal.Context(_DIGITS, decimal.ROUND_HALF_EVEN)):
        logarithm = decimal.Decimal(base).ln()
        return tuple(float((logarithm * (-2 * i) / size).exp()) for i in range(size // 2))


@functools.lru_cache(maxsize=16)
def angles_for(frequencies: tuple[float, ...], positions: int) -> np.ndarray:
    """The cosine and sine of each position times each frequency, as (positions, 2, pairs).

    That product is a float32, as it was when pretrained models learned their weights.
    """
    radians = np.arange(positions, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)
    half_turns = radians.astype(np.float64)[:, None] / math.pi - np.array([[0.0], [0.5]])
    folded = np.abs(half_turns - 2 * np.rint(half_turns / 2))
    table = np.array(cos_pi(folded), np.float32)
    table.flags.writeable = False
    return table
