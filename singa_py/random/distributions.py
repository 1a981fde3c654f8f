"""How each distribution turns Philox words into values.

A value takes a fixed number of words and rejects none, so it does not depend on its neighbours.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import DTypeLike

from singa_py.kernels.pointwise import doubles, elementwise
from singa_py.kernels.random import philox
from singa_py.kernels.random.normal import normal
from singa_py.kernels.runtime import devices
from singa_py.random.arguments import LARGEST_INT, finite, float_dtype, real, whole

_WORD = 0xFFFFFFFF


class Distribution(ABC):
    dtype: np.dtype

    @abstractmethod
    def draw(self, key: philox.Key, counters: np.ndarray, count: int) -> np.ndarray:
        """Values to be rounded to `dtype`. Row r starts at counters[r]: step, example, position."""


class _FromWords(Distribution):
    words_per_value: int

    @abstractmethod
    def values(self, words: np.ndarray) -> np.ndarray:
        """A value for each row of 32-bit words."""

    def draw(self, key: philox.Key, counters: np.ndarray, count: int) -> np.ndarray:
        width = self.words_per_value
        places = np.column_stack([counters[:, :2], *np.divmod(counters[:, 2] * width, 4)])
        words, program = np.empty((len(counters), count * width), np.int64), devices.program()
        philox.words(program, words, key, places)
        program.run()
        return self.values(words.reshape(-1, width)).reshape(-1, count)


def _fraction(words: np.ndarray) -> np.ndarray:
    """Multiples of 2 ** -53 from [0, 1): the top bits of each row's first two words."""
    fraction: np.ndarray = (words[:, 0] << 21 | words[:, 1] >> 11) * (1 / 2**53)
    return fraction


class Uniform(_FromWords):
    def __init__(self, low: float, high: float, dtype: DTypeLike) -> None:
        self.dtype = float_dtype(dtype)
        self.words_per_value = 2 if self.dtype == np.float64 else 1
        arithmetic = np.promote_types(self.dtype, np.float32)
        low, high = finite("low", low, self.dtype), finite("high", high, self.dtype)
        self._width = finite("high - low", high - low, arithmetic)
        self._low = float(arithmetic.type(low))
        self._least, self._most = self.dtype.type(low), self.dtype.type(high)
        if low != high:
            largest = np.finfo(self.dtype).max
            if float(self._least) < self._low:
                self._least = np.nextafter(self._least, largest)
            self._most = np.nextafter(self._most, -largest)
        if low > high or self._least > self._most:
            raise ValueError(f"no {self.dtype} lies in [{low}, {high})")

    def values(self, words: np.ndarray) -> np.ndarray:
        if self.dtype == np.float64:
            values: np.ndarray = _fraction(words) * self._width + self._low
        else:
            values, program = (words[:, 0] >> 8).astype(np.float32) / 2**24, devices.program()
            elementwise.multiply_add.into(program, values, values, self._width, self._low)
            program.run()
        # Rounding must not carry a value out of the interval.
        values[values < self._least] = self._least
        values[values > self._most] = self._most
        return values


class Normal(Distribution):
    """The cosine half of the Box-Muller transform. The tails reach 8.57 deviations."""

    def __init__(self, mean: float, std: float, dtype: DTypeLike) -> None:
        self.dtype = float_dtype(dtype)
        self._mean, self._std = finite("mean", mean, self.dtype), finite("std", std, self.dtype)
        if std < 0:
            raise ValueError(f"std is 0 or more, not {std}")

    def draw(self, key: philox.Key, counters: np.ndarray, count: int) -> np.ndarray:
        values, program = np.empty((len(counters), count)), devices.program()
        normal(program, values, key, counters, self._mean, self._std)
        program.run()
        return values


class Exponential(_FromWords):
    words_per_value = 2

    def __init__(self, lam: float, dtype: DTypeLike) -> None:
        self.dtype, self._lam = float_dtype(dtype), real("lam", lam)
        if lam <= 0:
            raise ValueError(f"lam is a rate above 0, not {lam}")

    def values(self, words: np.ndarray) -> np.ndarray:
        # 1 - u is exact. Subtracting from 0, unlike negating, never gives -0.
        values: np.ndarray = (0 - doubles.log(1 - _fraction(words))) / self._lam
        return values


class Bernoulli(_FromWords):
    dtype = np.dtype(bool)
    words_per_value = 2

    def __init__(self, p: float) -> None:
        self._p = real("p", p)
        if not 0 <= p <= 1:
            raise ValueError(f"p is a probability from 0 to 1, not {p}")

    def values(self, words: np.ndarray) -> np.ndarray:
        return _fraction(words) < self._p


class Integers(_FromWords):
    """low + floor(span * u) for a 128-bit u, so two values' chances differ by 2 ** -128 at most."""

    dtype = np.dtype(np.int64)
    words_per_value = 4

    def __init__(self, low: int, high: int) -> None:
        self._low = whole("low", low, -LARGEST_INT - 1, LARGEST_INT)
        self._span = whole("high", high, self._low + 1, LARGEST_INT + 1) - self._low

    def values(self, words: np.ndarray) -> np.ndarray:
        upper, lower = divmod(self._span, 2**32)
        carry = np.zeros(len(words), np.uint64)
        for word in words.view(np.uint64).T[::-1]:
            # (word * span + carry) >> 32, in parts that stay below 2 ** 64.
            carry = word * upper + (carry >> 32) + (word * lower + (carry & _WORD) >> 32)
        return carry.view(np.int64) + self._low
