"""Draws the next character or token from a model's scores, in the same way on any machine."""

import math
from dataclasses import dataclass

import numpy as np

from singa_py.errors import JobError
from singa_py.kernels.pointwise import doubles
from singa_py.random import Stream


def _best_first(scores: np.ndarray) -> np.ndarray:
    """The ids by falling score, and by rising id among equal scores.

    NumPy's stable argsort of a large vocabulary would slow each token by a third. It is faster to
    sort integers that have the score's order in their upper half and the id in their lower.
    """
    # Unlike negating, subtracting gives both zeros one sign. A NaN score counts as -inf.
    bits = np.fmin(0 - scores, np.inf, dtype=np.float32).view(np.int32).astype(np.int64)
    in_order = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    ids: np.ndarray = np.sort(in_order << 32 | np.arange(len(scores))) & 0xFFFFFFFF
    return ids


def draw(scores: np.ndarray, temperature: float, top_k: int | None, uniform: float) -> int:
    """Pick an id from softmax(scores / temperature) of the top k, by `uniform` in [0, 1)."""
    if temperature == 0:
        return int(scores.argmax())
    best_first = _best_first(scores)[:top_k]
    ordered = scores[best_first].astype(np.float64)
    with np.errstate(over="ignore"):
        weights = doubles.exp((ordered - ordered[0]) / temperature)
    totals = np.cumsum(weights)  # unlike a sum, it has only one possible order
    return int(best_first[totals.searchsorted(uniform * totals[-1])])


@dataclass(frozen=True)
class Sampler:
    """Draws up to `length` ids. A temperature of 0 takes the likeliest."""

    length: int
    temperature: float = 0.0
    top_k: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value, is_right, rule in (
            ("length", self.length, self.length >= 0, "at least 0"),
            (
                "temperature",
                self.temperature,
                0 <= self.temperature < math.inf,
                "finite and at least 0",
            ),
            ("top-k", self.top_k, self.top_k is None or self.top_k >= 1, "at least 1"),
            ("seed", self.seed, 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
        ):
            if not is_right:
                raise JobError(f"The {name} must be {rule}, not {value}.")

    def draw(self, scores: np.ndarray, number: int) -> int:
        """The id after `number` others."""
        uniform = Stream(self.seed).split("sample").uniform(1, dtype=np.float64, start=number)
        return draw(scores, self.temperature, self.top_k, uniform.item())
